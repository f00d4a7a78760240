"""Composite ops: elementwise functions with hand-written derivatives, like `jax.custom_jvp`.

Calling one adds a single `Op.CALL` node with the payload (composite op, part). The part selects one
of the op's functions: "value", "derivative", "from_output", "chain", a parameter's index for the
derivative with respect to it, or (i, j, k) for factor k of the second derivative with respect to
arguments i and j. decompose.py replaces the node by that function's operations.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import NamedTuple

from .graph import Node, Operand, apply_op, equal, isnan, select_unlikely, where
from .ops import Op

Part = str | int | tuple[int, int, int]
# One function, or several whose product is the result. Autodiff multiplies a gradient by each in
# turn: log″ = −1/x² underflows at x = 10³⁰ in float32, but its product with a gradient may not.
Factors = Callable[..., Node] | tuple[Callable[..., Node], ...]


class InterpolationRange(NamedTuple):
    """For an activation f = x·g(x): in float32, g and f′ are 0 below `low` and 1 above `high`.

    In between, one cubic approximates them on each interval of width `step`, a power of two.
    """

    low: float
    high: float
    step: float


@dataclass(frozen=True, eq=False)
class CompositeOp:
    """Each function takes the nodes x and then the parameters, once the compute dtype is known."""

    name: str
    value: Callable[..., Node]
    derivative: Callable[..., Node]  # ∂f/∂x
    from_output: Callable[..., Node] | None = None  # ∂f/∂x as a function of y = f(x) instead of x
    is_piecewise: bool = False  # a derivative of 0 is exact, and never the result of underflow
    parameter_derivatives: tuple[Callable[..., Node], ...] = ()  # ∂f/∂p for each parameter p
    can_flatten: bool = True  # a parameter of 0 may make f constant in x; see `chain`
    # A derivative of 0 means that f has reached its limit, so gradients.py may treat 0·∞ as 0.
    saturates: bool = True
    poles: tuple[float, ...] = ()  # the x at which the value or the derivative is infinite
    # Set for functions so expensive that a back end may interpolate a table instead.
    value_range: InterpolationRange | None = None
    derivative_range: InterpolationRange | None = None
    # Set if computing both together is cheaper than `value` and `derivative`.
    value_and_derivative: Callable[..., tuple[Node, Node]] | None = None
    # ∂²f/∂x². If it is None, autodiff differentiates the functions for the first derivatives, which
    # then must not need the compute dtype.
    second_derivative: Factors | None = None
    # With `second_derivative`, the others that are not 0, by argument indices i ≤ j. x has index 0.
    parameter_second_derivatives: Mapping[tuple[int, int], Factors] = field(default_factory=dict)

    def __call__(self, x: Operand, *parameters: Operand) -> Node:
        return self.call("value", x, *parameters)

    def call(self, part: Part, *args: Operand) -> Node:
        return apply_op(Op.CALL, *args, payload=(self, part))

    def get_function(self, part: Part) -> Callable[..., Node]:
        if isinstance(part, tuple):
            return self.get_second_derivative_factors(*part[:2])[part[2]]
        return self.parameter_derivatives[part] if isinstance(part, int) else getattr(self, part)

    def get_second_derivative_factors(self, i: int, j: int) -> tuple[Callable[..., Node], ...]:
        """Return the factors for argument indices i ≤ j, or () if that second derivative is 0."""
        factors = self.parameter_second_derivatives.get((i, j)) if j else self.second_derivative
        return (factors,) if callable(factors) else factors or ()

    @cached_property
    def joint(self) -> CompositeOp:
        """The variant for a graph that needs both the value and the derivative.

        Its `value` and `derivative` share nodes if `value_and_derivative` is set. Otherwise it is
        a copy, so that a back end can still distinguish it from `self` by identity.
        """
        if (both := self.value_and_derivative) is None:
            return replace(self)
        return replace(
            self, value=lambda *args: both(*args)[0], derivative=lambda *args: both(*args)[1]
        )

    def backward_from_output(self, dy: Node, y: Node, *parameters: Node) -> Node:
        return self.call("chain", dy, self.call("from_output", y, *parameters), *parameters)

    def chain(self, dy: Node, derivative: Node, *parameters: Node) -> Node:
        """The chain rule's dy·derivative, but 0 where f is constant, even if dy is infinite."""
        if self.is_piecewise:
            return _chain_piecewise(dy, derivative)
        product = dy * derivative
        if not (parameters and self.can_flatten):
            return product
        may_be_constant = reduce(operator.or_, (equal(parameter, 0) for parameter in parameters))
        # Where the derivative is 0, an infinite dy gives 0, but a NaN dy still propagates.
        checked = where(equal(derivative, 0), where(isnan(dy), dy, 0), product)
        return select_unlikely(may_be_constant, checked, product)


def _chain_piecewise(dy: Node, derivative: Node) -> Node:
    """Move the product into the arms of `where`, so that it folds away for derivatives 0 and 1."""
    if derivative.op is Op.WHERE:
        mask, if_true, if_false = derivative.args
        if mask.op is not Op.ISNAN:  # the ISNAN arm is NaN, and so is dy·NaN
            if_true = _chain_piecewise(dy, if_true)
        return where(mask, if_true, _chain_piecewise(dy, if_false))
    if derivative.op is Op.CONSTANT:
        return dy * derivative if derivative.payload else derivative
    return where(equal(derivative, 0), 0, dy * derivative)
