"""RMSNorm and LayerNorm before their weight and bias, with hand-written backward rules."""

from collections.abc import Sequence

from ..ir import graph
from ..ir.graph import Node, custom_vjp, fma, row_length, row_max, row_sum, sqrt, where


def _mean(x: Node) -> Node:
    return row_sum(x, short_sum_length=16) * (1 / row_length(x))


def _propagate_no_gradient(dy: Node, x: Node) -> Sequence[None]:
    return [None]


def _inverse_root(mean_square: Node, eps: Node) -> Node:
    """Return 1/√(mean_square + eps). If the squares overflow, that is NaN and not a silent 0."""
    total = mean_square + eps
    # Without a gradient, as the terms g and −g would swamp the root's in a second derivative.
    nan_if_infinite = custom_vjp(total - total, _propagate_no_gradient, total)
    return 1 / sqrt(total) + nan_if_infinite


def _rms_norm_backward(dy: Node, x: Node, eps: Node) -> Sequence[Node | None]:
    scale = _inverse_root(_mean(x * x), eps)
    return fma(x * scale, -(_mean(dy * x) * scale), dy) * scale, None


def rms_norm(x: Node, eps: Node) -> Node:
    return custom_vjp(x * _inverse_root(_mean(x * x), eps), _rms_norm_backward, x, eps)


class _Standardized:
    """(x − mean)/√(variance + eps), by the corrected two-pass algorithm.

    The first pass finds a shift near the mean. The second finds the mean and the variance of the
    shifted row, so the shift's rounding error does not reach the result.
    """

    def __init__(self, x: Node, eps: Node) -> None:
        # A constant row is shifted to exactly 0, even if its sum is rounded or overflows.
        mean, largest = _mean(x), row_max(x)
        tolerance = graph.defer_call(
            lambda x: abs(x) * 2.0 ** (3 - x.precision.mantissa_bits), largest
        )
        is_distinct = (abs(mean - largest) > tolerance) & (mean - mean < 1)
        self.shifted = x - where(is_distinct, mean, largest)
        self.offset = _mean(self.shifted)
        variance = graph.maximum(_mean(self.shifted * self.shifted) - self.offset * self.offset, 0)
        self.scale = _inverse_root(variance, eps)
        self.value = fma(self.shifted, self.scale, -(self.offset * self.scale))


def _layer_norm_backward(dy: Node, x: Node, eps: Node) -> Sequence[Node | None]:
    row, dy_mean = _Standardized(x, eps), _mean(dy)
    projection = (_mean(dy * row.shifted) - row.offset * dy_mean) * row.scale  # mean(dy·value)
    return fma(row.value, -projection, dy - dy_mean) * row.scale, None


def layer_norm(x: Node, eps: Node) -> Node:
    return custom_vjp(_Standardized(x, eps).value, _layer_norm_backward, x, eps)
