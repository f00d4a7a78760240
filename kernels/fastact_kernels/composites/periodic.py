"""The snake activation, x + sin²(alpha·x)/alpha.

With u = 2·alpha·x, that is (u + 1 − cos u)/(2·alpha). For alpha = 0 it is the limit, x.
"""

import math

import numpy as np

from ..ir.composite import CompositeOp
from ..ir.graph import Node, clip, fma, full_div, where
from ..math.restricted import evaluate_polynomial, scale_by
from ..math.trigonometric import ReducedAngle, cos, evaluate_reduced

_TINY = 2.0**-60  # at this |u|, u² is negligible beside u, but is still a normal number


def _compute_phase(x: Node, alpha: Node) -> Node:
    """Return u, clamped to be finite. Rounding has destroyed its phase long before it overflows."""
    largest, half = float(np.finfo(x.precision.dtype).max), scale_by(x, alpha)
    return clip(half + half, -largest, largest)


def _versine(angle: ReducedAngle, offset: int = 0) -> Node:
    integer, fraction = angle.versine(offset)
    return integer + fraction


def snake(x: Node, alpha: Node) -> Node:
    u = _compute_phase(x, alpha)

    def evaluate_fast(angle: ReducedAngle) -> Node:
        integer, fraction = angle.versine()  # for u < 0 the terms cancel, but u + integer is exact
        return full_div(0.5 * ((u + integer) + fraction), alpha)

    def evaluate_huge(angle: ReducedAngle) -> Node:
        return x + full_div(0.5 * _versine(angle), alpha)

    return where(abs(u) < _TINY, x, evaluate_reduced(evaluate_fast, u, evaluate_huge))


def snake_derivative(x: Node, alpha: Node) -> Node:
    """1 + sin u, as 1 − cos(u + π/2), which is accurate near its zeros."""
    return evaluate_reduced(lambda angle: _versine(angle, offset=1), _compute_phase(x, alpha))


def snake_alpha_derivative(x: Node, alpha: Node) -> Node:
    """(sin u − (1 − cos u)/u)·x/alpha."""
    u = _compute_phase(x, alpha)
    factor = evaluate_reduced(lambda angle: angle.sin() - _versine(angle) / u, u)
    return where(abs(u) < _TINY, x * x, full_div(factor * x, alpha))


def _compute_cosine(x: Node, alpha: Node) -> Node:
    """cos u, or NaN for an infinite x, where it has no limit unless alpha is 0."""
    return cos(_compute_phase(x, alpha)) + scale_by(where(abs(x) < math.inf, 0, x), alpha) * 0


def snake_alpha_second_derivative(x: Node, alpha: Node) -> Node:
    """4x³·g″(u) for g(u) = (1 − cos u)/u. The closed form cancels near 0, unlike g″'s series."""
    u = _compute_phase(x, alpha)

    def evaluate_closed_form(angle: ReducedAngle) -> Node:
        return fma(_versine(angle) / u - angle.sin(), 2 / u, angle.cos()) / u

    series = [(-1) ** k * (2 * k + 1) * 2 * k / math.factorial(2 * k + 2) for k in range(1, 10)]
    near_zero = u * evaluate_polynomial(u * u, series)
    return 4 * where(abs(u) < 1, near_zero, evaluate_reduced(evaluate_closed_form, u)) * x * x * x


SNAKE = CompositeOp(
    "snake",
    snake,
    snake_derivative,
    parameter_derivatives=(snake_alpha_derivative,),
    saturates=False,
    second_derivative=lambda x, alpha: 2 * alpha * _compute_cosine(x, alpha),
    parameter_second_derivatives={
        (0, 1): lambda x, alpha: 2 * _compute_cosine(x, alpha) * x,
        (1, 1): snake_alpha_second_derivative,
    },
)
