"""Decorators that define a built-in function, and the registry of the public ones.

A built-in's body maps IR nodes to an IR node, and its annotations (`Data`, `Parameter`, …) assign
each argument a role. Kernels, derivatives and the docstring are generated from that definition.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Any

from fastact_kernels.composites.piecewise import mark_undefined
from fastact_kernels.ir.composite import CompositeOp
from fastact_kernels.ir.graph import Node, isnan, where
from fastact_kernels.ir.ops import Op
from fastact_kernels.runtime.plan import Comparison

from .._dispatch.function import Function
from .._frontend.definition import (
    ELEMENTWISE_MODES,
    DerivativeMode,
    OpDefinition,
    ParameterConstraint,
    Summary,
)
from .._frontend.error_bounds import ELEMENTWISE

REGISTRY: dict[str, Function[...]] = {}  # in order of definition


def require_positive(name: str) -> ParameterConstraint:
    return ParameterConstraint(name, Comparison.GREATER, 0.0, "must be positive")


def require_nonzero(name: str) -> ParameterConstraint:
    return ParameterConstraint(name, Comparison.LESS | Comparison.GREATER, 0.0, "must not be 0")


def require_nonnegative(name: str, message: str = "must not be negative") -> ParameterConstraint:
    return ParameterConstraint(name, Comparison.GREATER | Comparison.EQUAL, 0.0, message)


def require_at_most(name: str, bound: float | str) -> ParameterConstraint:
    """`bound` is a number, or the name of another parameter."""
    other, message = bound if isinstance(bound, str) else float(bound), f"must not exceed {bound}"
    return ParameterConstraint(name, Comparison.LESS | Comparison.EQUAL, other, message)


def require_sign_preserving(name: str) -> ParameterConstraint:
    """A constraint for `backward_from_output`, which infers the sign of x from y."""
    message = "must not be negative, or y does not determine the sign of x (use backward)"
    return require_nonnegative(name, message)


def _create_function(definition: OpDefinition, register: bool) -> Any:
    # pickle looks the function up in this module.
    module = "fastact" if register else definition.body.__module__
    function: Function[...] = Function(definition, module)
    if register:
        REGISTRY[function.name] = function
    return function


def define_op[**P](
    *summary: str, modes: tuple[DerivativeMode, ...] = (DerivativeMode.BACKWARD,),
    register: bool = True, **fields: Any,
) -> Callable[[Callable[P, Any]], Function[P]]:  # fmt: skip
    """Define a built-in. `summary` is its value, derivative and range, as text for the docs.

    `fields` are those of `OpDefinition`. Pass `register=False` unless `fastact` exports it.
    """
    if "from_output" in fields:
        modes += (DerivativeMode.BACKWARD_FROM_OUTPUT,)
    return lambda body: _create_function(
        OpDefinition(body.__name__, body, modes, Summary(*summary), **fields), register
    )


def define_activation[**P](
    *summary: str, invertible: CompositeOp | None = None, **fields: Any
) -> Callable[[Callable[P, Node]], Function[P]]:
    """Define an elementwise function of `x`. See `define_op` for `summary` and `fields`.

    The body either calls a `CompositeOp`, which has its own derivative, or is differentiated
    automatically. Pass that composite op as `invertible` if it supports `backward_from_output`.
    """
    fields = {"folds_defaults": True, "error_bounds": ELEMENTWISE, **fields}
    if invertible:
        fields["from_output"] = invertible.backward_from_output

    def decorate(body: Callable[P, Node]) -> Function[P]:
        @wraps(body)
        def propagate_nan(*args: P.args, **kwargs: P.kwargs) -> Node:
            x: Any = kwargs["x"]
            y = body(*args, **kwargs)
            # A comparison in the body discards NaN, so restore it.
            return y if y.op is Op.CALL else where(isnan(x), mark_undefined(x), y)

        return define_op(*summary, modes=ELEMENTWISE_MODES, **fields)(propagate_nan)

    return decorate


def define_variant[**P](
    function: Function[P], name: str, *summary: str, register: bool = True, **fields: Any
) -> Function[P]:
    """Define a function that reuses the body of `function`, with other `defaults` and `doc`."""
    definition = replace(function.schema.definition, name=name, summary=Summary(*summary), **fields)
    variant: Function[P] = _create_function(definition, register)
    return variant
