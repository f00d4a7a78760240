"""Sparsemax: max(z − τ, 0), where z = x − max x and the threshold τ makes the row sum to 1.

τ is the root of the *excess* Σ max(z − τ, 0) − 1, which is convex, decreasing and piecewise linear.
Its slope is minus the size of the *support*, the elements above τ. Newton's method from τ = −1
therefore increases monotonically. Each step divides excess·size by at least 4, so the number of
passes is at most logarithmic in the row length and the precision. It is typically 3 to 10.
"""

import math
from collections.abc import Sequence
from functools import partial

from ..ir.graph import Node, custom_vjp, defer_call, fma, isnan, maximum, row_max, row_sum, where
from ..ir.reduction_fixed_point import row_fixed_point


def _count(mask: Node) -> Node:
    return row_sum(where(mask, 1, 0), short_sum_length=16)


def _subtract_clamped(z: Node, threshold: Node) -> Node:
    """max(z − threshold, 0), or NaN. x86 needs an instruction more for a maximum with 0."""
    return maximum(z, threshold) - threshold


def _take_newton_step(threshold: Node, excess: Node, support_size: Node) -> Node:
    epsilon = 2.0**-threshold.precision.mantissa_bits
    step = excess / support_size
    # A step's rounding error could overshoot the root by many ULP of τ, so shorten a long step.
    newton = fma(step, where(step * -5 > threshold, 1, 1 - 8 * epsilon), threshold)
    # Many ties just above τ make the step round to 0 far from the root, so advance at least 1 ULP.
    advanced = maximum(newton, threshold * (1 - epsilon / 2))
    return where(excess <= 2 * epsilon, threshold, advanced)  # a NaN excess propagates


def _improve_threshold(z: Node, threshold: Node) -> Node:
    excess = row_sum(_subtract_clamped(z, threshold), short_sum_length=16) - 1
    return defer_call(_take_newton_step, threshold, excess, _count(z > threshold))


def _sparsemax(x: Node) -> Node:
    z = x - row_max(x)
    return _subtract_clamped(z, row_fixed_point(partial(_improve_threshold, z), -1, z))


def sparsemax_backward_from_output(dy: Node, y: Node) -> Node:
    is_zero = y <= 0  # false for NaN, so that a NaN row has a NaN gradient
    mean = row_sum(where(is_zero, 0, dy)) / _count(~is_zero)
    return where(is_zero, 0, where(isnan(y), math.nan, dy - mean))


def _sparsemax_backward(dy: Node, x: Node) -> Sequence[Node]:
    return [sparsemax_backward_from_output(dy, sparsemax(x))]


def sparsemax(x: Node) -> Node:
    return custom_vjp(_sparsemax(x), _sparsemax_backward, x)
