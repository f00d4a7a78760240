"""√(a² + b²) and its derivative. Where the sum is out of range, a slow path scales a and b."""

import math

from ..ir.gradients import is_infinite
from ..ir.graph import Node, fma, select_unlikely, sqrt, where


def _sum_squares(a: Node, b: Node) -> Node:
    return fma(a, a, b * b)


def _needs_scaling(total: Node) -> Node:
    """Whether the sum of squares is infinite, NaN, or so small that a subnormal square matters."""
    tiny = 2.0 ** (4 + total.precision.mantissa_bits - total.precision.exponent_bias)
    return ~((total > tiny) & (total < math.inf))


def _compute_scale(total: Node, exponent: int = 1) -> Node:
    """Return s^exponent, for a power of two s that makes the larger square a normal number."""
    scale = 2.0 ** (exponent * 3 * (total.precision.exponent_bias + 1) // 4)
    return where(total < 1, scale, 1 / scale)


def hypot(a: Node, b: Node) -> Node:
    """As in C, an infinite argument yields infinity even if the other is NaN."""
    total = _sum_squares(a, b)
    scale = _compute_scale(total)
    scaled = sqrt(_sum_squares(a * scale, b * scale)) * _compute_scale(total, exponent=-1)
    slow = where(is_infinite(a) | is_infinite(b), math.inf, scaled)
    return select_unlikely(_needs_scaling(total), slow, sqrt(total))


def hypot_derivative(index: int, a: Node, b: Node) -> Node:
    """The argument at `index`, divided by hypot(a, b). It is NaN at the origin, as in PyTorch."""
    total, argument = _sum_squares(a, b), (a, b)[index]
    scale = _compute_scale(total)
    root = sqrt(_sum_squares(a * scale, b * scale))
    # Scaling a small argument down would underflow, so then the quotient is scaled instead.
    slow = where(total < 1, argument * scale / root, argument / root * scale)
    return select_unlikely(_needs_scaling(total), slow, argument / sqrt(total))
