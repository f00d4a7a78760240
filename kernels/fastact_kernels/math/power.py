"""aᵇ as e^(b·log|a|), with the special cases of C's pow, and its derivatives."""

import math

from ..ir import graph
from ..ir.graph import Node, copysign, equal, floor, isnan, select_unlikely, where
from .exponential import exp_of_product
from .logarithmic import log


def power(a: Node, b: Node) -> Node:
    """b amplifies the logarithm's rounding error: 1.7 + 2·|log₂ aᵇ| ULP on samples of float32."""
    logarithm, is_integer = log(abs(a)), equal(floor(b), b)
    fast = exp_of_product(b, logarithm)
    magnitude = where(equal(b, 0) | equal(logarithm, 0), 1, fast)  # NaN⁰ and 1^NaN are 1
    is_complex = (a < 0) & (a > -math.inf) & ~is_integer
    is_odd = equal(b - 2 * floor(0.5 * b), 1) & is_integer
    special = where(is_complex, math.nan, where(is_odd, copysign(magnitude, a), magnitude))
    return select_unlikely((a <= 0) | isnan(b * logarithm), special, fast)


def base_derivative(a: Node, b: Node) -> Node:
    """b·aᵇ⁻¹, and 0 where b is 0. The fast path is b·aᵇ/a, which reuses the value."""
    value = power(a, b)
    tiny, product = 2.0 ** (12 - a.precision.exponent_bias), abs(b * value)
    is_fast = (abs(value) > tiny) & (product > tiny) & (product < math.inf) & (abs(a) < math.inf)
    # aᵇ⁻¹ may be out of range where b·aᵇ⁻¹ is not, so multiply by its square root twice.
    root = where(equal(b, 1), 1, exp_of_product(0.5 * (b - 1), log(abs(a))))
    is_even = equal(2 * floor(0.5 * b), b)
    derivative = graph.bit_xor(b * root * root, where(is_even, copysign(0, a), 0))
    special = where(isnan(value), value, where(equal(b, 0), 0, derivative))
    return select_unlikely(~is_fast, special, graph.full_div(b * value, a))


def exponent_derivative(a: Node, b: Node) -> Node:
    """aᵇ·log a, and 0 where a is 0 and b ≥ 0, as in PyTorch."""
    value = power(a, b)
    is_zero = equal(value, 0) | (equal(a, 0) & equal(b, 0))
    return where(a < 0, math.nan, where(is_zero, 0, value * log(abs(a))))
