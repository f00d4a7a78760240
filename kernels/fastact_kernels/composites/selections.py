"""NumPy's maximum, minimum, clip and sign. Ties split the gradient as in PyTorch."""

import math
from collections.abc import Callable
from functools import partial

from ..ir.graph import Node, equal, maximum, minimum, where
from ..ir.ops import Op
from .piecewise import define_piecewise, indicator, propagate_nan, zero_derivative


def _select_extremum(select: Callable[[Node, Node], Node], a: Node, b: Node) -> Node:
    """The IR's min and max propagate only a's NaN. The test of b folds away if b is a constant."""
    if a.op is Op.CONSTANT and not math.isnan(a.payload):
        a, b = b, a
    return propagate_nan(b, select(a, b))


_maximum, _minimum = partial(_select_extremum, maximum), partial(_select_extremum, minimum)


def _maximum_derivative(a: Node, b: Node) -> Node:
    """∂max(a, b)/∂a."""
    return propagate_nan(a, propagate_nan(b, where(a < b, 0, where(equal(a, b), 0.5, 1))))


def _minimum_derivative(a: Node, b: Node) -> Node:
    return _maximum_derivative(b, a)


def _clip(x: Node, low: Node, high: Node) -> Node:
    return _minimum(_maximum(x, low), high)


def _is_clipped_low(x: Node, low: Node) -> Node:
    """An infinite bound means no bound, so it does not clip an infinite x."""
    return (x <= low) & (low > -math.inf)


def _is_clipped_high(x: Node, high: Node) -> Node:
    return (x >= high) & (high < math.inf)


MAXIMUM = define_piecewise("maximum", _maximum, _maximum_derivative, _minimum_derivative)
MINIMUM = define_piecewise("minimum", _minimum, _minimum_derivative, _maximum_derivative)
# At a bound, PyTorch's ∂/∂x is 0 for scalar bounds (CLIP), and 1/2 for tensors (CLIP_TO_ARRAYS).
# If low > high the result is `high`, as in NumPy.
CLIP = define_piecewise(
    "clip",
    _clip,
    lambda x, low, high: indicator(x, ~_is_clipped_low(x, low) & ~_is_clipped_high(x, high)),
    lambda x, low, high: indicator(x, _is_clipped_low(x, low) & (low < high)),
    lambda x, low, high: indicator(x, _is_clipped_high(x, high) | (high <= low)),
)
CLIP_TO_ARRAYS = define_piecewise(
    "clip_to_arrays",
    _clip,
    lambda x, low, high: where(
        low < high,
        _maximum_derivative(x, low) * _minimum_derivative(x, high),
        indicator(x, equal(x, low) & equal(x, high)),
    ),
    lambda x, low, high: where(
        low < high, _maximum_derivative(low, x), indicator(x, (x < low) & equal(low, high))
    ),
    lambda x, low, high: where(
        low < high, _minimum_derivative(high, x), indicator(x, (x > high) | (high < low))
    ),
)
SIGN = define_piecewise(
    "sign", lambda x: propagate_nan(x, where(x > 0, 1, where(x < 0, -1, 0))), zero_derivative
)
