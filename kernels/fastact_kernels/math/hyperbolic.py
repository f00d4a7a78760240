"""sinh and cosh for any argument, without a division.

For |x| = n·ln 2 + r, the addition theorems combine sinh and cosh of n·ln 2, which are sums of two
powers of two, with the odd and even parts of the polynomial for eʳ − 1.
"""

import math

from ..ir.graph import Node, bits_sub, fma, minimum
from . import coefficients as fitted
from .restricted import (
    LOG2_E,
    attach_sign,
    evaluate_polynomial,
    get_wide_coefficients,
    power_of_two,
    subtract_multiple,
)


def _compute_magnitudes(x: Node) -> tuple[Node, Node]:
    """Return sinh |x| and cosh x."""
    bias = x.precision.exponent_bias
    a = minimum(abs(x), (bias + 2.25) * math.log(2))  # from there, both overflow
    n, power = power_of_two(a, LOG2_E, shift=-2)  # 2ⁿ⁻¹ would overflow before the results do
    # 2⁻ⁿ⁻², by negating the exponent field. The clamp applies only where this term is negligible.
    inverse_power = bits_sub(2.0 ** (bias - 4), minimum(power, 2.0**40))
    half_sinh, half_cosh = power - inverse_power, power + inverse_power  # of n·ln 2

    r = subtract_multiple(a, n, get_wide_coefficients(fitted.SHORT_LN2, x))
    square, series = r * r, [2 * c for c in get_wide_coefficients(fitted.EXPM1, x)]
    even = square * evaluate_polynomial(square, series[::2])  # 2·(cosh r − 1)
    odd = fma(r * square, evaluate_polynomial(square, series[1::2]), r + r)  # 2·sinh r
    return (
        fma(half_sinh, 2, fma(half_cosh, odd, half_sinh * even)),
        fma(half_cosh, 2, fma(half_sinh, odd, half_cosh * even)),
    )


def sinh(x: Node) -> Node:
    """1.53 ULP."""
    return attach_sign(_compute_magnitudes(x)[0], x)


def cosh(x: Node) -> Node:
    """2.08 ULP."""
    return _compute_magnitudes(x)[1]
