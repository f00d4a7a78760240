"""Gradient values for autodiff.py, with masks that decide whether 0·∞ is 0 or NaN.

A zero absorbs an infinite factor in two cases:
- It is structural: the unselected arm of a `where`, or a constant piece of a piecewise function.
- It is the derivative of a saturated function, and the infinity is an overflow, as in tanh(eˣ).
Any other 0·∞ is NaN. For example, in σ(log x) at x = 0, the pole of log offsets σ's saturation.

The masks are evaluated only if a plain product was NaN; see zero_absorbing.py.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import NamedTuple

from .graph import Node, apply_op, equal, toposort, where
from .ops import REDUCTIONS, Op

OptionalMask = Node | None  # None is false everywhere


def is_infinite(x: Node) -> Node:
    return equal(abs(x), math.inf)


def _union(*masks: OptionalMask) -> OptionalMask:
    present = list(dict.fromkeys(mask for mask in masks if mask is not None))
    return reduce(operator.or_, present) if present else None


def _intersect(masks: Iterable[OptionalMask]) -> OptionalMask:
    distinct = list(dict.fromkeys(masks))
    present = [mask for mask in distinct if mask is not None]
    return reduce(operator.and_, present) if len(present) == len(distinct) else None


def _subtract(mask: OptionalMask, excluded: OptionalMask) -> OptionalMask:
    return mask if mask is None or excluded is None else mask & ~excluded


def _find_structural_zero(value: Node) -> OptionalMask:
    """Return where `value` is the constant 0, or a `where` that selects it."""
    if value.is_constant(0):
        return equal(value, 0)
    if value.op is Op.WHERE and value.args[2].is_constant(0):
        return ~value.args[0]
    return value.args[0] if value.op is Op.WHERE and value.args[1].is_constant(0) else None


class Factor(NamedTuple):
    """A local derivative, with the same masks as `Gradient`."""

    value: Node
    saturated: OptionalMask = None
    pole: OptionalMask = None
    structural_zero: OptionalMask = None


class Gradient(NamedTuple):
    """The gradient with respect to one node, and the causes of its zeros and infinities."""

    value: Node
    # Outside this mask the gradient is 0, even after a product with NaN. None is true everywhere.
    active: Node | None = None
    structural_zero: OptionalMask = None
    saturated: OptionalMask = None  # where it is 0 because a function has reached its limit
    pole: OptionalMask = None  # where an infinite value is not known to be an overflow
    may_overflow: bool = False

    @classmethod
    def from_value(cls, value: Node, active: Node | None = None) -> Gradient:
        """Wrap a value of unknown origin, such as the caller's grad_output."""
        return cls(value, active, pole=None if value.op is Op.CONSTANT else is_infinite(value))

    @classmethod
    def from_custom_vjp(cls, value: Node, active: Node | None, argument: Node) -> Gradient:
        """Wrap the result of a backward rule. The softmax family saturates at a logit of −∞."""
        is_selection = value.op is Op.WHERE and value.args[2].is_constant(0)
        gradient = cls.from_value(value, active)._replace(saturated=is_infinite(argument))
        return gradient.mark_structural_zero(~value.args[0] if is_selection else None)

    def to_dense(self) -> Node:
        return self.value if self.active is None else where(self.active, self.value, 0)

    def restrict(self, mask: Node) -> Gradient:
        return self._replace(active=mask if self.active is None else self.active & mask)

    def mark_structural_zero(self, mask: OptionalMask) -> Gradient:
        return self._replace(structural_zero=_union(self.structural_zero, mask))


def add_gradients(terms: Sequence[Gradient]) -> Gradient:
    """Return the sum, which is active wherever any term is."""
    active_masks = list(dict.fromkeys(term.active for term in terms))
    active = active_masks[0]
    if len(active_masks) > 1:
        masks = [mask for mask in active_masks if mask is not None]
        is_always_active = None in active_masks or any(~mask in masks for mask in masks)
        active = None if is_always_active else _union(*masks)
        terms = [
            term if term.active is None
            else term._replace(value=term.to_dense()).mark_structural_zero(~term.active)
            for term in terms
        ]  # fmt: skip
    saturated = None
    if any(term.saturated is not None for term in terms):
        saturated = _intersect(_union(term.structural_zero, term.saturated) for term in terms)
    return Gradient(
        reduce(operator.add, (term.value for term in terms)),
        active,
        _intersect(term.structural_zero for term in terms),
        saturated,
        _union(*(term.pole for term in terms)),
        any(term.may_overflow for term in terms),
    )


def _find_argument_at_pole(call: Node) -> OptionalMask:
    return _union(*(equal(call.args[0], pole) for pole in call.payload[0].poles))


class GradientMultiplier:
    """Multiplies gradients by local derivatives. Without `zero_absorbing`, products are plain."""

    def __init__(self, zero_absorbing: bool) -> None:
        self._zero_absorbing = zero_absorbing
        self._poles: dict[Node, OptionalMask] = {}
        self._saturations: dict[Node, OptionalMask] = {}

    def _find_saturation(self, root: Node) -> OptionalMask:
        """Return where a product is 0 because one factor is a saturated function's derivative."""
        masks = self._saturations
        for node in toposort([root], stop_at=masks):
            if node in masks:
                continue
            masks[node] = None
            if node.op in (Op.MUL, Op.MUL_ZERO_ABSORBING, Op.NEG):
                masks[node] = _union(*(masks[arg] for arg in node.args[:2]))
            elif node.op is Op.ADD:
                masks[node] = _intersect(masks[arg] for arg in node.args)
            elif node.op is Op.CALL and node.payload[1] not in ("value", "chain"):
                masks[node] = equal(node, 0) if node.payload[0].saturates else None
        return masks[root]

    def _find_pole(self, root: Node) -> OptionalMask:
        """Return where a value of the forward pass depends on a pole, such as 1/0 or log 0."""
        poles = self._poles
        for node in toposort([root], stop_at=poles):
            if node in poles:
                continue
            is_opaque = node.is_mask or node.op in (*REDUCTIONS, Op.ROW_LENGTH, Op.CUSTOM_VJP)
            masks = [] if is_opaque else [poles[arg] for arg in node.args]
            if node.op is Op.DIV and node.args[1].op is not Op.CONSTANT:
                masks.append(equal(node.args[1], 0))
            elif node.op is Op.CALL and node.payload[1] != "chain":
                masks.append(_intersect([_find_argument_at_pole(node), is_infinite(node)]))
            elif node.op is Op.CUSTOM_VJP:
                masks.append(is_infinite(node))
            poles[node] = _union(*masks)
        return poles[root]

    def multiply_by_derivative(self, gradient: Gradient, call: Node, derivative: Node) -> Gradient:
        """Multiply by a derivative of the smooth composite op that `call` evaluates."""
        saturated = equal(derivative, 0) if call.payload[0].saturates else None
        pole = _union(_find_argument_at_pole(call), *map(self._find_pole, call.args))
        return self.multiply(gradient, Factor(derivative, saturated, pole))

    def multiply(self, gradient: Gradient, factor: Factor | Node | int) -> Gradient:
        """Multiply by a `Factor`, a node of the forward pass, or the integer −1."""
        dy = gradient.value
        if isinstance(factor, int):
            return gradient._replace(value=-dy)
        value = factor if isinstance(factor, Node) else factor.value
        is_finite_nonzero = value.op is Op.CONSTANT and 0 < abs(value.payload) < 2.0**100
        if is_finite_nonzero or not self._zero_absorbing:
            return gradient._replace(value=dy * value)
        if isinstance(factor, Node):
            masks = self._find_saturation(value), self._find_pole(value)
            factor = Factor(value, *masks, _find_structural_zero(value))
        absorbs = _union(
            gradient.structural_zero,
            _subtract(gradient.saturated, factor.pole),
            None if dy.op is Op.CONSTANT else factor.structural_zero,
            _subtract(factor.saturated, gradient.pole) if gradient.may_overflow else None,
        )
        return Gradient(
            dy * value if absorbs is None else apply_op(Op.MUL_ZERO_ABSORBING, dy, value, absorbs),
            gradient.active,
            _union(gradient.structural_zero, factor.structural_zero),
            _union(gradient.saturated, factor.saturated),
            _union(gradient.pole, factor.pole),
            may_overflow=True,
        )
