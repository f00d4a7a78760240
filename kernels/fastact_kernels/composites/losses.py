"""The options of the two cross-entropies: class weights, probabilities as targets, and reductions.

z denotes logits, and dy the gradient of the result. A negative label marks a row to ignore.
"""

import math
from collections.abc import Sequence

from ..ir import graph
from ..ir.gradients import is_infinite
from ..ir.graph import Node, custom_vjp, defer_call, equal, row_length, row_max, row_sum, where
from ..ir.ops import Op
from . import rows
from .sigmoidal import BINARY_CROSS_ENTROPY


def batch_sum(x: Node) -> Node:
    """The sum over all rows, or over all elements in an elementwise function.

    Only a body's result may be differentiated through it, and not a sum that the rows read back.
    """
    return graph.apply_op(Op.BATCH_SUM, x)


def select_label_weight(label: Node, class_weight: Node | None) -> Node:
    """Return the weight of a row's class, or 0 for an ignored row."""
    if class_weight is None:
        return where(label < 0, 0, 1)
    is_label = equal(graph.row_index(label), label)
    return row_sum(where(is_label, class_weight, 0), short_sum_length=16)


def _soft_gradient(z: Node, target: Node) -> Node:
    """softmax(z)·Σ target − target, without cancellation at a confident, correct prediction."""
    cached = graph.cache_between_passes(z)
    z_max, target_sum = row_max(cached), row_sum(target)
    others = rows.sum_other_exponentials(cached, z_max)
    inverse_sum = 1 / (1 + others) + (z_max - z_max)  # NaN for an infinite maximum
    factor = target_sum * inverse_sum * 2.0**-rows.EXP_SCALE_LOG2
    at_max = ((target_sum - target) - target * others) * inverse_sum
    elsewhere = defer_call(rows.scaled_exp_shifted, cached, z_max) * factor - target
    gradient = where(equal(cached, z_max), at_max, elsewhere)
    return custom_vjp(gradient, _soft_gradient_backward, z, target)


def _soft_gradient_backward(dy: Node, z: Node, target: Node) -> Sequence[Node]:
    p = rows.softmax(z)
    mean = row_sum(dy * p)
    return p * (dy - mean) * row_sum(target), mean - dy


def _soft_cross_entropy_backward(dy: Node, z: Node, target: Node) -> Sequence[Node]:
    return _soft_gradient(z, target) * dy, rows.log_softmax(z) * -dy


def _soft_cross_entropy(z: Node, target: Node) -> Node:
    """−Σ target·log_softmax(z). A target of 0 contributes 0, even at a logit of −inf."""
    cached = graph.cache_between_passes(z)
    z_max = row_max(cached)
    gap = row_sum(where(equal(target, 0), 0, target * (z_max - cached)))
    log_sum = rows.logsumexp_shifted(cached, z_max) + (z_max - z_max)
    return custom_vjp(gap + row_sum(target) * log_sum, _soft_cross_entropy_backward, z, target)


def cross_entropy_of_probabilities(
    z: Node, target: Node, smoothing: Node, class_weight: Node | None
) -> Node:
    target = graph.fma(target, 1 - smoothing, smoothing / row_length(z))
    return _soft_cross_entropy(z, target if class_weight is None else target * class_weight)


def cross_entropy_of_labels(
    z: Node, label: Node, smoothing: Node, class_weight: Node | None
) -> Node:
    if class_weight is None:
        return rows.softmax_cross_entropy(z, label, smoothing)
    loss = rows.softmax_cross_entropy(z, label, z.graph.constant(0))
    loss *= select_label_weight(label, class_weight)
    smoothed = _soft_cross_entropy(z, class_weight) * (smoothing / row_length(z))
    smoothed *= where(label < row_length(z), 1, math.nan)  # a GPU's labels are not validated
    loss = where(smoothing < 1, loss * (1 - smoothing), 0) + where(smoothing > 0, smoothed, 0)
    return where(label < 0, 0, loss)


def binary_cross_entropy(z: Node, target: Node, positive_weight: Node | None) -> Node:
    if positive_weight is None:
        return BINARY_CROSS_ENTROPY(z, target)

    def scale_loss(label: float, weight: Node) -> Node:
        loss = BINARY_CROSS_ENTROPY(z, label)
        return where(equal(weight, 0) & is_infinite(loss), 0, loss) * weight

    return scale_loss(1, target * positive_weight) + scale_loss(0, 1 - target)
