"""Functions that reduce over a row: the softmax family, cross-entropy, max and maxout.

A row is the set of elements that are reduced together. Each function has a hand-written backward
pass, attached with `custom_vjp`. z denotes logits, and dy the gradient of the result.
"""

import math
from collections.abc import Sequence

from ..ir import graph
from ..ir.graph import Node, Operand, custom_vjp, defer_call, equal, row_max, row_sum, where
from ..ir.ops import Op
from ..math.restricted import exp_clamped, exp_of_difference, log1p_of_positive

# Exponentials are scaled by 2^this: billions of terms that underflow can have a normal sum.
EXP_SCALE_LOG2 = 32


def scaled_exp_shifted(z: Node, z_max: Node) -> Node:
    return exp_of_difference(z, z_max, EXP_SCALE_LOG2)


def _scale_gradient(dz: Node, scale: Node) -> Node:
    """Return dz·scale. The kernel skips the product if `scale` is 1, as it usually is."""
    return graph.apply_op(Op.SELECT_IF_ONE, scale, dz, dz * scale)


def logits(x: Node, scale: Node, bias: Node | None = None) -> Node:
    """scale·x + bias, but −inf wherever x or `bias` is −inf."""
    if bias is None:
        z = graph.apply_op(Op.SELECT_IF_ONE, scale, x, where(equal(x, -math.inf), x, x * scale))
        return custom_vjp(z, _logits_backward, x, scale)
    z = where(equal(x, -math.inf) | equal(bias, -math.inf), -math.inf, graph.fma(x, scale, bias))
    return custom_vjp(z, _logits_backward, x, scale, bias)


def _logits_backward(dz: Node, x: Node, scale: Node, *bias: Node) -> Sequence[Node]:
    return _scale_gradient(dz, scale), where(equal(dz, 0), 0, dz * x), *[dz] * len(bias)


def _compute_softmax_factors(z: Node) -> tuple[Node, Node]:
    """Return e^(z − max z), and the reciprocal of its sum."""
    z = graph.cache_between_passes(z)
    exp_shifted = defer_call(exp_of_difference, z, row_max(z))
    return exp_shifted, 1 / row_sum(exp_shifted, short_sum_length=4)


def _count(mask: Node) -> Node:
    return row_sum(where(mask, 1, 0), short_sum_length=4)


def sum_other_exponentials(z: Node, z_max: Node) -> Node:
    """Σ e^(z − z_max) − 1. The maximum's term, 1, is never added, so small terms are not lost."""
    is_max = equal(z, z_max)
    terms = where(is_max, 0, defer_call(scaled_exp_shifted, z, z_max))
    others = row_sum(terms, short_sum_length=4) * 2.0**-EXP_SCALE_LOG2
    return others + graph.maximum(_count(is_max) - 1, 0)


def logsumexp_shifted(z: Node, z_max: Node) -> Node:
    return defer_call(log1p_of_positive, sum_other_exponentials(z, z_max))


def _softmax(z: Node) -> Node:
    exp_shifted, inverse_sum = _compute_softmax_factors(z)
    return exp_shifted * inverse_sum


def _softmax_vjp(dy: Node, y: Node) -> Node:
    return y * (dy - row_sum(dy * y))


def _softmax_backward(dy: Node, z: Node) -> Sequence[Node]:
    return [_softmax_vjp(dy, _softmax(z))]


def softmax(z: Node) -> Node:
    return custom_vjp(_softmax(z), _softmax_backward, z)


def softmax_backward_from_output(dy: Node, y: Node, scale: Node) -> Node:
    return _scale_gradient(_softmax_vjp(dy, y), scale)


def _log_softmax_backward(dy: Node, z: Node) -> Sequence[Node]:
    exp_shifted, inverse_sum = _compute_softmax_factors(z)
    return [dy - exp_shifted * (inverse_sum * row_sum(dy))]


def log_softmax(z: Node) -> Node:
    cached = graph.cache_between_passes(z)
    z_max = row_max(cached)
    nan_if_infinite = z_max - z_max
    value = (cached - z_max) - (logsumexp_shifted(cached, z_max) + nan_if_infinite)
    return custom_vjp(value, _log_softmax_backward, z)


def log_softmax_backward_from_output(dy: Node, y: Node, scale: Node) -> Node:
    return _scale_gradient(dy - defer_call(exp_clamped, y) * row_sum(dy), scale)


def _logsumexp_backward(dy: Node, z: Node) -> Sequence[Node]:
    return [dy * _softmax(z)]


def logsumexp(z: Node) -> Node:
    cached = graph.cache_between_passes(z)
    z_max = row_max(cached)
    return custom_vjp(z_max + logsumexp_shifted(cached, z_max), _logsumexp_backward, z)


class _CrossEntropy:
    """The terms that the loss and its gradient share. A negative label marks a row to ignore.

    The label's exponential is excluded from the sum, so that a loss near 0 is accurate. The label
    is only compared with the row index, so an invalid label cannot read out of bounds.
    """

    def __init__(self, z: Node, label: Node, smoothing: Node) -> None:
        self.z, self.class_count = graph.cache_between_passes(z), graph.row_length(z)
        self.label = label
        self.smoothing = None if smoothing.is_constant(0) else smoothing  # None saves a reduction
        self.is_label, self.z_max = equal(graph.row_index(z), label), row_max(self.z)
        self.z_label = row_max(where(self.is_label, self.z, -math.inf))
        self.exp = defer_call(scaled_exp_shifted, self.z, self.z_max)
        self.exp_label = defer_call(scaled_exp_shifted, self.z_label, self.z_max)
        # `row_max` skips NaN, so the product with 0 carries a NaN at the label into this sum.
        self.exp_others = row_sum(where(self.is_label, self.exp * 0, self.exp), short_sum_length=4)

    def _check_label(self, row_value: Node) -> Node:
        return where(self.label < self.class_count, row_value, math.nan)

    def compute_loss(self) -> Node:
        scaled = self.exp_others + (self.exp_label - 2.0**EXP_SCALE_LOG2)
        log_sum = defer_call(log1p_of_positive, graph.maximum(scaled * 2.0**-EXP_SCALE_LOG2, 0))
        gap = self.z_max - self.z_label
        if (s := self.smoothing) is not None:
            mean_gap = row_sum(self.z_max - self.z) / self.class_count
            gap = where(s < 1, (1 - s) * gap, 0) + where(s > 0, s * mean_gap, 0)
        return where(self.label < 0, 0, self._check_label(gap + log_sum))

    def compute_gradient(self, dy: Node) -> Node:
        inverse_sum = self._check_label(1 / (self.exp_others + self.exp_label))
        at_label, elsewhere = -(self.exp_others * inverse_sum), self.exp * inverse_sum
        if (s := self.smoothing) is not None:
            uniform = s / self.class_count
            direct = self.exp_label * inverse_sum - ((1 - s) + uniform)  # accurate for p < 1/2
            at_label = where(self.exp_label < self.exp_others, direct, at_label + (s - uniform))
            elsewhere = elsewhere - uniform
        return where(self.label < 0, 0, where(self.is_label, at_label, elsewhere) * dy)


def _cross_entropy_backward(dy: Node, *inputs: Node) -> Sequence[Node | None]:
    return _CrossEntropy(*inputs).compute_gradient(dy), None, None


def softmax_cross_entropy(z: Node, label: Node, smoothing: Node) -> Node:
    loss = _CrossEntropy(z, label, smoothing).compute_loss()
    return custom_vjp(loss, _cross_entropy_backward, z, label, smoothing)


def _has_nan(x: Node) -> Node:
    return row_max(where(graph.isnan(x), 1, 0)) > 0


def _propagate_row_nan(x: Node, result: Node) -> Node:
    return where(_has_nan(x), math.nan, result)


def _amax_backward(dy: Node, x: Node) -> Sequence[Node]:
    is_max = equal(x, row_max(x))
    return [where(is_max | _has_nan(x), _propagate_row_nan(x, dy / _count(is_max)), 0)]


def amax(x: Node) -> Node:
    """The row's maximum, or NaN, as in NumPy. Ties split the gradient evenly, as in PyTorch."""
    return custom_vjp(_propagate_row_nan(x, row_max(x)), _amax_backward, x)


def _maxout_backward(dy: Node, x: Node) -> Sequence[Node]:
    x, negated_index = graph.cache_between_passes(x), -graph.row_index(x)  # the IR has no row_min
    first = row_max(where(equal(x, row_max(x)), negated_index, -math.inf))
    return [_propagate_row_nan(x, where(equal(negated_index, first), dy, 0))]


def maxout(x: Node) -> Node:
    """Like `amax`, but the first maximum receives the whole gradient."""
    return custom_vjp(_propagate_row_nan(x, row_max(x)), _maxout_backward, x)


def _select_by_larger(a: Node, b: Node, if_a: Operand, if_b: Operand) -> Node:
    return where(a >= b, if_a, where(b > a, if_b, math.nan))


def _maxout_of_pair_backward(dy: Node, a: Node, b: Node) -> Sequence[Node]:
    return _select_by_larger(a, b, dy, 0), _select_by_larger(a, b, 0, dy)


def maxout_of_pair(a: Node, b: Node) -> Node:
    """`maxout` for pieces=2, the default. Two strided arrays are several times faster than rows."""
    return custom_vjp(_select_by_larger(a, b, a, b), _maxout_of_pair_backward, a, b)
