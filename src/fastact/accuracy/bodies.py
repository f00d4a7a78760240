"""Build a reference for a user's fused function, by interpreting its graph in higher precision.

A composite op (such as tanh) is evaluated by its entry in references.py, and a primitive operation
by its `Op.numpy_function`. The argument `m` is the namespace of math functions to compute with:
`FLOAT64` for NumPy arrays, or `MPMATH` for one arbitrary-precision number.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from fastact_kernels.composites.mathematical import SCALED_LOG
from fastact_kernels.composites.rounding import ROUNDINGS
from fastact_kernels.ir.graph import Node, rewrite, toposort
from fastact_kernels.ir.ops import Op

from .arithmetic import ARGUMENT_LIMIT, FLOAT64, MPMATH, Arithmetic, Real
from .references import ALL_REFERENCES, ReferenceFunction
from .second_references import SECOND_DERIVATIVES

_NEAR_INFINITY = 1e150  # substitutes for infinity, and has a finite square
# MPMATH.exp clamps its argument to ±ARGUMENT_LIMIT. Results near that limit count as ±inf or 0.
_OVERFLOW = MPMATH.exp(ARGUMENT_LIMIT - 100)
_UNDERFLOW = 1 / _OVERFLOW


class NoReferenceError(Exception):
    """A function has no reference. The message is the reason."""


def _find_scaled_log_reference(part: str | int) -> ReferenceFunction | None:
    """`SCALED_LOG` is xlogy with its arguments swapped, and so its derivatives too."""
    xlogy = ALL_REFERENCES["special.xlogy"]
    parts = {"value": xlogy.value, "derivative": xlogy.parameter_derivatives["b"]}
    function = (parts | {0: xlogy.derivative}).get(part)
    return None if function is None else lambda m, x, scale: function(m, scale, x)


def _find_second_reference(name: str, part: tuple[int, int, int]) -> ReferenceFunction | None:
    """The first factor's reference is the whole second derivative, so that of any other is 1."""
    keys = SECOND_DERIVATIVES.keys() & {name, f"np.{name}", f"special.{name}"}
    if not keys or part[:2] != (0, 0):
        return None
    return (lambda m, *args: 1) if part[2] else SECOND_DERIVATIVES[min(keys)]


def _find_reference(call: Node) -> ReferenceFunction | None:
    """Return the reference for the value or derivative that the `Op.CALL` node computes."""
    composite, part = call.payload  # see ir/composite.py; an integer `part` is a parameter's index
    if isinstance(part, tuple):
        return _find_second_reference(composite.name, part)
    if composite is SCALED_LOG:
        return _find_scaled_log_reference(part)
    for prefix in ("", "np.", "special."):  # an activation, a NumPy function or a SciPy function
        if reference := ALL_REFERENCES.get(prefix + composite.name):
            parts = {"value": reference.value, "derivative": reference.derivative}
            return (parts | dict(enumerate(reference.parameter_derivatives.values()))).get(part)
    return None


def _inline_piecewise(node: Node, *args: Node) -> Node | None:
    """Decompose a piecewise op that has no reference: its primitives are not approximations."""
    if node.op is not Op.CALL or _find_reference(node):
        return None
    composite, part = node.payload
    # A cast in ROUNDINGS decomposes only in a graph with a compute dtype, and this graph has none.
    if not composite.is_piecewise or composite in ROUNDINGS.values():
        raise NoReferenceError(f"there is no reference for {composite.name} in a fused function")
    return args[0].graph.constant(composite.get_function(part)(*args))


def _evaluate_primitive(function: Callable[..., Real], m: Arithmetic, *args: Real) -> Real:
    """Prefer m's function of the same name. Python's operators accept mpmath's numbers as well."""
    return getattr(m, function.__name__, function)(*args)


def _evaluate_composite(reference: ReferenceFunction, m: Arithmetic, *args: Real) -> Real:
    """Extend a reference, which requires finite arguments, to NaN and to its limits at infinity."""
    if m is MPMATH and all(abs(arg) < _OVERFLOW for arg in args):
        return reference(m, *args)
    x, *parameters = args if m is FLOAT64 else map(np.float64, args)
    y = reference(FLOAT64, x, *parameters)
    if np.isfinite(x).all():
        return y
    limit = reference(FLOAT64, np.clip(x, -_NEAR_INFINITY, _NEAR_INFINITY), *parameters)
    return np.where(np.isnan(x), x, np.where(np.isinf(x) & np.isnan(y), limit, y))


def _evaluate_in_mpmath(operation: ReferenceFunction, args: Sequence[Real]) -> Real:
    """Apply `operation` in mpmath, with IEEE's overflow, underflow and NaN.

    Outside a function's domain, mpmath raises or returns a complex number, so use float64 there.
    """
    try:
        y = operation(MPMATH, *args)
    except (ZeroDivisionError, TypeError):  # TypeError: a NumPy function that MPMATH does not have
        y = None
    if y is None or y.imag:
        y = operation(FLOAT64, *map(np.float64, args))
    y = y.item() if isinstance(y, np.ndarray | np.generic) else y
    if isinstance(y, bool):
        return y
    y = MPMATH.number(y)
    return y * np.inf if abs(y) > _OVERFLOW else y * 0 if abs(y) < _UNDERFLOW else y


def build_reference(output: Node, inputs: Sequence[Node]) -> ReferenceFunction:
    """Return `f(m, *values)`, which evaluates `output` given a value for each of `inputs`.

    Keyword arguments are matched to `inputs` by position, not by name.
    """
    (root,) = rewrite([output], output.graph, _inline_piecewise)
    order, operations = toposort([root]), {}
    for node in order:
        if node.op is Op.CALL and (reference := _find_reference(node)):
            operations[node] = partial(_evaluate_composite, reference)
        elif node.op.numpy_function:
            operations[node] = partial(_evaluate_primitive, node.op.numpy_function)
        elif node.op not in (Op.INPUT, Op.CONSTANT):
            raise NoReferenceError(f"there is no reference for its operation '{node.op}'")

    @np.errstate(all="ignore")
    def interpret(m: Arithmetic, *positional: Real, **named: Real) -> Real:
        values = dict(zip(inputs, [*positional, *named.values()], strict=True))
        for node in order:
            args = [values[arg] for arg in node.args]
            if node.op is Op.CONSTANT:
                values[node] = (np.float64 if m is FLOAT64 else m.number)(node.payload)
            elif operation := operations.get(node):
                values[node] = (
                    operation(m, *args) if m is FLOAT64 else _evaluate_in_mpmath(operation, args)
                )
        return values[root]

    return interpret
