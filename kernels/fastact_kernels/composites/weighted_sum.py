"""log |Σ b·eᵃ| along a row, and the sum's sign, as in `scipy.special.logsumexp(a, b=b)`.

The weights b may have either sign. Where b is 0, a is ignored, even if it is NaN.
"""

import math
from collections.abc import Sequence

from ..ir import graph
from ..ir.graph import Node, custom_vjp, defer_call, equal, row_max, row_sum, where
from ..math.restricted import exp_of_difference
from .mathematical import EXP, LOG
from .selections import SIGN


def _compute_sum(a: Node, b: Node) -> tuple[Node, Node, Node]:
    """Return (a_max, total, its rounding error), where Σ b·eᵃ = e^a_max·(total + error)."""
    a = graph.cache_between_passes(where(equal(b, 0), -math.inf, a))
    a_max = row_max(a)
    is_max = equal(a, a_max)
    # Multiply by the square root twice: e^(a − a_max) may underflow where its product does not.
    root = defer_call(exp_of_difference, a * 0.5, a_max * 0.5)
    others = row_sum(where(is_max, 0, b * root * root))
    # Infinite terms of opposite signs must yield NaN, whatever the sum of their weights.
    unit = where(equal(a_max, math.inf), math.inf, where(equal(a_max, -math.inf), 0, 1))
    maxima = row_sum(where(is_max, b * unit, 0))
    total = maxima + others
    error = where(abs(maxima) >= abs(others), (maxima - total) + others, (others - total) + maxima)
    return a_max, total, error


def _weigh(b: Node, term: Node) -> Node:
    """b·term, but 0 where b is 0. Its derivative with respect to b is `term` even there."""
    return custom_vjp(where(equal(b, 0), 0, b * term), _weigh_backward, b, term)


def _weigh_backward(dy: Node, b: Node, term: Node) -> Sequence[Node]:
    return dy * term, _weigh(b, dy)


def _total_backward(dy: Node, a: Node, b: Node, a_max: Node) -> Sequence[Node]:
    db = EXP(a - a_max) * dy
    return _weigh(b, db), db, -_weigh(b, db)


def _log_backward(dy: Node, a: Node, b: Node) -> Sequence[Node]:
    a_max, total, _ = _compute_sum(a, b)
    total = custom_vjp(total, _total_backward, a, b, a_max)  # for second derivatives
    return _total_backward(dy / total, a, b, a_max)[:2]


def log(a: Node, b: Node, absolute: bool = False) -> Node:
    a_max, total, error = _compute_sum(a, b)
    argument = abs(total) if absolute else total
    is_finite_nonzero = (abs(argument) > 0) & (abs(argument) < math.inf)
    value = a_max + (LOG(argument) + where(is_finite_nonzero, error / total, 0))
    return custom_vjp(value, _log_backward, a, b)


def log_of_magnitude(a: Node, b: Node) -> Node:
    return log(a, b, absolute=True)


def _sign_backward(dy: Node, a: Node, b: Node) -> Sequence[None]:
    return None, None


def sign(a: Node, b: Node) -> Node:
    return custom_vjp(SIGN(_compute_sum(a, b)[1]), _sign_backward, a, b)
