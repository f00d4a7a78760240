"""exp, exp2 and expm1 for any argument. Subnormal results may be flushed to 0.

Each function writes eˣ as 2ⁿ·eʳ with |r| ≤ ln 2/2, and approximates eʳ by a polynomial.
"""

import math

from ..ir.graph import Node, apply_op, clip, fma, minimum, select_unlikely
from ..ir.ops import Op
from . import coefficients as fitted
from . import restricted
from .restricted import (
    LOG2_E,
    evaluate_polynomial,
    get_coefficients,
    get_wide_coefficients,
    power_of_two,
)


def _clamp_argument(x: Node, binade_width: float = math.log(2)) -> Node:
    """Clamp x so that 2ⁿ⁻¹ is 0 at the lower end, and the result overflows at the upper end."""
    bias = x.precision.exponent_bias
    return clip(x, (1 - bias) * binade_width, (bias + 1.25) * binade_width)


def exp(x: Node) -> Node:
    """eˣ. 1.99 ULP."""
    if x.precision.hardware_exp2:  # the instruction saturates without a clamp
        return restricted.exp_below_limit(x)
    return restricted.exp_below_limit(minimum(x, (x.precision.exponent_bias + 1.25) * math.log(2)))


def exp2(x: Node) -> Node:
    """2ˣ, exact for an integer x. 1.95 ULP."""
    if x.precision.hardware_exp2:
        return apply_op(Op.EXP2, x)
    x = _clamp_argument(x, binade_width=1)
    n, half_power = power_of_two(x, 1.0, shift=-1)
    return restricted.scale_series(half_power, x - n, get_coefficients(fitted.EXP2, x))


def exp2_derivative(x: Node) -> Node:
    """ln 2·2ˣ, which is finite for half a binade after 2ˣ overflows."""
    is_last_binade = x > x.precision.exponent_bias
    return select_unlikely(is_last_binade, 2 * math.log(2) * exp2(x - 1), math.log(2) * exp2(x))


def exp_of_product(a: Node, b: Node) -> Node:
    """e^(a·b), without the error of up to |a·b| ULP that rounding the product would add."""
    if a.precision.hardware_exp2:
        return exp(a * b)
    n, half_power = power_of_two(_clamp_argument(a * b), LOG2_E, shift=-1)
    high, low = get_wide_coefficients(fitted.SHORT_LN2, a)
    # |r| would exceed 0.5 only if the product was clamped.
    r = clip(fma(n, -low, fma(a, b, n * -high)), -0.5, 0.5)
    return restricted.scale_series(half_power, r, restricted.get_exp_series(a.precision))


def expm1_minus_x(x: Node) -> Node:
    """eˣ − 1 − x for −`get_exp_limit` < x ≤ 1. The linear terms cancel before any rounding."""
    n, power = power_of_two(x, LOG2_E)
    high, low = get_wide_coefficients(fitted.LN2, x)
    r = fma(n, -high, x)
    series = evaluate_polynomial(r, get_coefficients(fitted.EXPM1_MINUS_X, x))
    remainder = fma(0.5 * r, r, fma(r * r, r * series, n * -low))
    return fma(power, remainder, fma(power, r, (power - 1) - x))


def expm1_and_exp(x: Node) -> tuple[Node, Node]:
    """eˣ − 1 = 2ⁿ·(eʳ − 1) + (2ⁿ − 1), and eˣ from the same terms. 2.01 ULP."""
    x = _clamp_argument(x)
    n, half_power = power_of_two(x, LOG2_E, shift=-1)
    r = restricted.subtract_multiple(x, n, get_wide_coefficients(fitted.SHORT_LN2, x))
    expm1_r = r * evaluate_polynomial(r, (1, *get_wide_coefficients(fitted.EXPM1, x)))
    half = fma(half_power, expm1_r, -(0.5 - half_power))  # subtracting 0 keeps the sign of −0
    return half + half, half_power * fma(expm1_r, 2, 2)
