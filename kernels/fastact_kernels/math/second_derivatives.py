"""The second derivatives of the mathematical functions.

One that decays like a power of x is a pair of factors, f′ and f″/f′; see `composite.Factors`.
"""

import math

from ..ir.graph import Node, copysign, equal, full_div, isnan, where
from . import gaussian, logarithmic, power
from .exponential import exp2
from .gaussian import GaussianTail
from .logarithmic import log


def exp2_second_derivative(x: Node) -> Node:
    """ln² 2·2ˣ, which is finite for over a binade after 2ˣ overflows."""
    is_large = x > x.precision.exponent_bias
    return math.log(2) ** 2 * where(is_large, 4, 1) * exp2(where(is_large, x - 2, x))


def _differentiate_density(tail: GaussianTail, x: Node, peak: float) -> Node:
    """The derivative of `tail.density(peak)`."""
    return tail.density(copysign(tail.a, x) * (-2 * tail.rate * peak))


def erf_second_derivative(x: Node, sign: int = 1) -> Node:
    return _differentiate_density(gaussian.erfc_tail(x), x, sign * 2 / math.sqrt(math.pi))


def ndtr_second_derivative(x: Node) -> Node:
    return _differentiate_density(gaussian.normal_tail(x), x, gaussian.INV_SQRT_2PI)


def divide_by_square_plus_one(x: Node) -> Node:
    """x/(x² + 1)."""
    return where(abs(x) > 2.0**60, full_div(1, x), x / (x * x + 1))


def logit_derivative_ratio(p: Node) -> Node:
    return (2 * p - 1) * logarithmic.logit_derivative(p)


def logaddexp_second_derivative(a: Node, b: Node) -> Node:
    a_derivative, b_derivative = logarithmic.logaddexp_derivatives(a, b)
    return a_derivative * b_derivative


def _is_large(a: Node) -> Node:
    return (abs(a) > 1) & (abs(a) < math.inf)


def power_first_factor(a: Node, b: Node) -> Node:
    """b·(b − 1)·aᵇ⁻², without `power_second_factor`."""
    whole = where(equal(b, 0) & ~isnan(a), 0, b * power.base_derivative(a, b - 1))
    return where(_is_large(a), power.base_derivative(a, b), whole)


def power_second_factor(a: Node, b: Node) -> Node:
    return where(_is_large(a), full_div(b - 1, a), 1)


def power_mixed_derivative(a: Node, b: Node) -> Node:
    """aᵇ⁻¹·(1 + b·log a)."""
    result = power.power(a, b - 1) + b * power.exponent_derivative(a, b - 1)
    return where(equal(a, 0) & (b <= 1), math.nan, result)


def power_exponent_second_derivative(a: Node, b: Node) -> Node:
    first = power.exponent_derivative(a, b)
    return where(equal(first, 0), 0, first * log(abs(a)))
