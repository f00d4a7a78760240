"""The NumPy and SciPy functions that `fastact.fuse` supports, implemented on IR nodes.

The tracer looks a function up by name in `UFUNCS`, `FUNCTIONS` or `REDUCTIONS`. A node is either
a float or a *mask* (a boolean). As in NumPy, a mask counts as 0 or 1 in arithmetic.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastact_kernels.composites import mathematical, rows, selections, sigmoidal
from fastact_kernels.ir import graph
from fastact_kernels.ir.gradients import is_infinite
from fastact_kernels.ir.graph import Node, copysign, equal, isnan, where
from fastact_kernels.ir.ops import Op

from .definition import TracerBase
from .schema import find_operand_names

NodeFunction = Callable[..., Node]


class UnsupportedOperationError(Exception):
    """Its two arguments are the operation and the remedy, as for `TraceContext.reject`."""


def as_number(node: Node) -> Node:
    return where(node, 1, 0) if node.is_mask else node


def as_mask(node: Node) -> Node:
    """Return the truth value of `node`. NaN is true, as in NumPy."""
    return node if node.is_mask else ~equal(node, 0)


def broadcast_against(value: Node, *operands: Node) -> Node:
    """Return `value` broadcast against `operands`, including those that it does not read."""
    used = graph.toposort([value], stop_at=operands)  # usually avoids traversing the whole graph
    for operand in operands:
        if operand in used or operand.op is Op.CONSTANT:
            continue
        if not find_operand_names([operand]) <= find_operand_names([value]):
            value = graph.apply_op(Op.BROADCAST_LIKE, value, as_number(operand))
    return value


def _accept_masks(
    function: NodeFunction, mask_function: NodeFunction | None = None
) -> NodeFunction:
    """Wrap `function` to accept masks. If all operands are masks, `mask_function` replaces it."""

    def wrapper(*nodes: Node) -> Node:
        if mask_function and all(node.is_mask for node in nodes):
            return mask_function(*nodes)
        return function(*map(as_number, nodes))

    return wrapper


def _reject_masks(*_: Node) -> Node:
    raise UnsupportedOperationError("subtracting or negating booleans", "use ~ or ^, as in NumPy")


def _require_masks(function: NodeFunction) -> NodeFunction:
    def wrapper(*nodes: Node) -> Node:
        if not all(node.is_mask for node in nodes):
            remedy = "compare first, in parentheses: (x > 0) & (x < 1)"
            raise UnsupportedOperationError("&, |, ^ or ~ on numbers", remedy)
        return function(*nodes)

    return wrapper


def _xor(a: Node, b: Node) -> Node:
    return (a | b) & ~(a & b)


def _identity(x: Node) -> Node:
    return x


def _square(x: Node) -> Node:
    return x * x


def _rsqrt(x: Node) -> Node:
    """x^−½ as IEEE's pow defines it: unlike sqrt, it treats −0 as +0 and −∞ as +∞."""
    return 1 / mathematical.SQRT(where(equal(x, -math.inf), math.inf, x + 0.0))


# Constant exponents that do not need the general `pow`.
_SPECIAL_POWERS: dict[float, NodeFunction] = {
    -2: lambda x: _square(1 / x),
    -1: lambda x: 1 / x,
    -0.5: _rsqrt,
    0: lambda x: broadcast_against(x.graph.constant(1), x),
    0.5: mathematical.SQRT,  # as in NumPy
    1: _identity,
    2: _square,
    3: lambda x: _square(x) * x,
    4: lambda x: _square(_square(x)),
}


def _power(base: Node, exponent: Node) -> Node:
    if base.is_constant(2):
        return mathematical.EXP2(exponent)
    if exponent.op is Op.CONSTANT and exponent.payload in _SPECIAL_POWERS:
        return _SPECIAL_POWERS[exponent.payload](base)
    return mathematical.POWER(base, exponent)


_FLOAT_UFUNCS: dict[str, NodeFunction] = {
    "positive": _identity,
    "divide": operator.truediv,
    "reciprocal": lambda x: 1 / x,
    "square": _square,
    "power": _power,
    "fabs": abs,
    "copysign": copysign,
    "sign": selections.SIGN,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": equal,
    "not_equal": lambda a, b: ~equal(a, b),
    "isnan": isnan,
    "isinf": is_infinite,
    "isfinite": lambda x: abs(x) < math.inf,
    "tanh": sigmoidal.TANH,
    "xlogy": lambda x, y: mathematical.SCALED_LOG(y, x),
    "expit": sigmoidal.SIGMOID,
    "log_expit": sigmoidal.LOG_SIGMOID,
    **{op.name: op for op in mathematical.ALL if op is not mathematical.POWER},
}
UFUNCS: dict[str, NodeFunction] = {
    **{name: _accept_masks(function) for name, function in _FLOAT_UFUNCS.items()},
    "add": _accept_masks(operator.add, operator.or_),
    "multiply": _accept_masks(operator.mul, operator.and_),
    "subtract": _accept_masks(operator.sub, _reject_masks),
    "negative": _accept_masks(operator.neg, _reject_masks),
    "absolute": _accept_masks(abs, _identity),
    "floor": _accept_masks(mathematical.FLOOR, _identity),
    "ceil": _accept_masks(mathematical.CEIL, _identity),
    "trunc": _accept_masks(mathematical.TRUNC, _identity),
    "maximum": _accept_masks(selections.MAXIMUM, operator.or_),
    "minimum": _accept_masks(selections.MINIMUM, operator.and_),
    "bitwise_and": _require_masks(operator.and_),
    "bitwise_or": _require_masks(operator.or_),
    "bitwise_xor": _require_masks(_xor),
    "invert": _require_masks(operator.invert),
    "logical_and": lambda a, b: as_mask(a) & as_mask(b),
    "logical_or": lambda a, b: as_mask(a) | as_mask(b),
    "logical_xor": lambda a, b: _xor(as_mask(a), as_mask(b)),
    "logical_not": lambda a: ~as_mask(a),
}


def _where(condition: Node, a: Node, b: Node) -> Node:
    selected = where(as_mask(condition), as_number(a), as_number(b))
    return as_mask(selected) if a.is_mask and b.is_mask else selected


def _bind_clip(
    a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Sequence[Any]:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    if low is None and high is None:
        return _identity, a
    # At a tie, PyTorch splits the gradient with a tensor bound, but not with a scalar bound.
    has_data_bound = any(isinstance(b, TracerBase) and b._is_data() for b in (low, high))
    clip = selections.CLIP_TO_ARRAYS if has_data_bound else selections.CLIP
    if low is None:
        minimum = selections.MINIMUM if has_data_bound else lambda a, high: clip(a, -math.inf, high)
        return _accept_masks(minimum, operator.and_), a, high
    if high is None:
        maximum = selections.MAXIMUM if has_data_bound else lambda a, low: clip(a, low, math.inf)
        return _accept_masks(maximum, operator.or_), a, low
    return _accept_masks(clip, lambda a, low, high: (a | low) & high), a, low, high


def truncate(x: Node) -> Node:
    return mathematical.TRUNC(x)


def _compute_power_of_ten(exponent: Node) -> Node:
    """10^exponent for an integer exponent ≥ 0. Unlike `_power`, it is exact if representable."""
    product = exponent.graph.constant(1)
    for k in reversed(range(9)):  # the bits of the exponent; from 309, the product overflows
        has_bit = exponent >= 2**k
        product = product * where(has_bit, float(10 ** (2**k)), 1)
        exponent = where(has_bit, exponent - 2**k, exponent)
    return product


def _round(x: Node, decimals: Node) -> Node:
    """NumPy's algorithm: scale by a power of ten, round half to even, and undo the scaling."""
    rint = mathematical.RINT
    if decimals.is_constant(0):
        return rint(x)
    if decimals.op is Op.CONSTANT:
        scale = 10.0 ** abs(decimals.payload) if abs(decimals.payload) <= 308 else math.inf
        return rint(x * scale) / scale if decimals.payload > 0 else rint(x / scale) * scale
    power = _compute_power_of_ten(abs(decimals))
    multiplier, divisor = where(decimals < 0, 1, power), where(decimals < 0, power, 1)
    return rint(x * multiplier / divisor) * divisor / multiplier


def _bind_round(a: Any, decimals: Any = 0) -> Sequence[Any]:
    return _accept_masks(_round), a, decimals


def round_example(example: Any, *ndigits: Any) -> Any:
    """Python's `round`, extended to arrays, which NumPy does not support it for."""
    return (np.round if isinstance(example, np.ndarray) else round)(example, *ndigits)


def _stop_gradient(x: Node) -> Node:
    return x if x.is_mask else graph.custom_vjp(x, _get_no_gradients)


def _get_no_gradients(_: Node) -> Sequence[Node]:
    """The backward rule of a `custom_vjp` that has no differentiable inputs."""
    return ()


def trace_stop_gradient(tracer: Any) -> Any:
    """Return a tracer for `fastact.stop_gradient`, which in NumPy would be `tracer` itself."""
    result = tracer._context.apply(_stop_gradient, tracer, example=tracer._example)
    result._is_aliased = tracer._is_aliased = True
    return result


def _full_like(like: Node, value: Node) -> Node:
    # `broadcast_against` would skip `like` if `value` is a reduction of it.
    filled = graph.apply_op(Op.BROADCAST_LIKE, as_number(value), as_number(like))
    return as_mask(filled) if like.is_mask else filled


# Each entry has NumPy's signature, and returns a `NodeFunction` followed by its operands.
FUNCTIONS: dict[str, Callable[..., Sequence[Any]]] = {
    "where": lambda condition, x, y, /: (_where, condition, x, y),
    "clip": _bind_clip,
    **dict.fromkeys(["round", "around"], _bind_round),
    "copy": lambda a: (_identity, a),
    "zeros_like": lambda a: (_full_like, a, 0),
    "ones_like": lambda a: (_full_like, a, 1),
    "full_like": lambda a, fill_value: (_full_like, a, fill_value),
}


def _sum(x: Node) -> Node:
    """Nonnegative terms cannot cancel, so the back end may use a faster summation for them."""
    is_square = x.op is Op.MUL and x.args[0] is x.args[1]
    is_exponential = x.op is Op.CALL and x.payload == (mathematical.EXP, "value")
    return graph.row_sum(x, short_sum_length=16 if is_square else 4 if is_exponential else 0)


def _mean(x: Node) -> Node:
    return _sum(x) / graph.row_length(x)


def _degrees_of_freedom(x: Node, ddof: Node) -> Node:
    return selections.MAXIMUM(graph.row_length(x) - ddof, 0)


def _variance_backward(g: Node, x: Node, ddof: Node) -> Sequence[Node | None]:
    """The deviations sum to 0, so no gradient propagates through the mean."""
    return (x - _mean(x)) * (2 * g / _degrees_of_freedom(x, ddof)), None


def _variance(x: Node, ddof: Node | None = None) -> Node:
    if ddof is None:
        ddof = x.graph.constant(0)
    value = _sum(_square(x - _mean(x))) / _degrees_of_freedom(x, ddof)
    return graph.custom_vjp(value, _variance_backward, x, ddof)


def _preserve_masks(function: NodeFunction) -> NodeFunction:
    return _accept_masks(function, lambda x: as_mask(function(as_number(x))))


REDUCTIONS: dict[str, NodeFunction] = {
    "sum": _accept_masks(_sum),
    "mean": _accept_masks(_mean),
    "var": _accept_masks(_variance),
    **dict.fromkeys(["max", "amax"], _preserve_masks(rows.amax)),
    **dict.fromkeys(["min", "amin"], _preserve_masks(lambda x: -rows.amax(-x))),
}

_VIEW_REMEDY = "do that outside the function, and pass the views"
_REMEDIES = {
    "tan": "write np.sin(x) / np.cos(x)",
    "log10": "write np.log(x) / np.log(10)",
    **dict.fromkeys(["hstack", "roll"], "use np.concatenate of slices, with axis=-1"),
    **dict.fromkeys(["flip", "T", "transpose"], _VIEW_REMEDY),
    **dict.fromkeys(["dot", "matmul", "einsum"], "compute it outside and pass the result"),
}


def get_remedy(name: str) -> str:
    """Return the advice for an unsupported function or attribute, for an error message."""
    if name in _REMEDIES:
        return _REMEDIES[name]
    supported = {*FUNCTIONS, *REDUCTIONS, "maximum", "minimum", "sign", "tanh", "xlogy"}
    supported.update(op.name for op in mathematical.ALL)
    names = ", ".join(sorted(supported))
    return f"compute it outside, or write it with arithmetic, fastact's activations and {names}"
