"""erf, erfc, the normal distribution function Φ (`ndtr`) and its logarithm, for any argument."""

import math
from typing import NamedTuple

from ..ir.graph import DOUBLE, Node, Operand, copysign, fma, minimum, select_unlikely, where
from . import coefficients as fitted
from . import restricted
from .logarithmic import log_of_sum
from .restricted import LOG2_E, evaluate_polynomial, get_coefficients, power_of_two

INV_SQRT_2PI = 0.3989422804014327
_SQRT_2PI_PARTS = 2.5066282746310007, -1.8328579980459167e-16  # its rounded value, and the rest


class GaussianTail(NamedTuple):
    """The integral of a Gaussian from a to ∞, as exp(−rate·a²)·numerator/denominator.

    numerator = 1 + a·q and denominator = slope·a·numerator + p, for polynomials q and p in a.
    p/numerator is the small remainder of the inverse Mills ratio, so the rounding errors of both
    polynomials lose influence as a grows. Methods that return a pair return (mantissa, power of
    two), whose product the caller can fuse into an fma.
    """

    a: Node  # |x|, clamped where the tail underflows
    rate: float  # a power of two
    slope: float
    q: Operand
    p: Operand

    @property
    def numerator(self) -> Node:
        return fma(self.a, self.q, 1)

    @property
    def a_numerator(self) -> Node:
        """a·numerator, with one rounding fewer."""
        return fma(self.a * self.a, self.q, self.a)

    @property
    def denominator(self) -> Node:
        return fma(self.a_numerator, self.slope, self.p)

    def compute_ratio(self) -> tuple[Node, Node, Node]:
        """Return (ratio, residual, inverse): numerator/denominator is ratio + residual·inverse."""
        linear = self.slope * self.a
        inverse = 1 / fma(linear, self.numerator, self.p)
        ratio = self.numerator * inverse
        # numerator − ratio·denominator, from their terms, which avoids the rounding of both.
        t = fma(-ratio, linear, 1)
        return ratio, fma(self.a * self.q, t, fma(-ratio, self.p, t)), inverse

    def integral(self, correction: Node | None = None) -> tuple[Node, Node]:
        """The tail itself. `correction` is a tiny term to add to numerator/denominator."""
        if self.a.precision.name == "half":
            return self.multiply_by_gaussian(self.numerator / self.denominator)
        ratio, residual, inverse = self.compute_ratio()
        if correction is None:
            return self.multiply_by_gaussian(ratio, residual * inverse)
        # `correction` is too large to skip the exponential's mantissa, as `low` does.
        low = fma(residual, inverse, self.multiply_by_gaussian(correction)[0])
        return self.multiply_by_gaussian(ratio, low)

    def a_integral(self) -> tuple[Node, Node]:
        """a times the tail."""
        ratio, low = self.a_numerator / self.denominator, None
        if self.a.precision == DOUBLE:  # it cannot be tested exhaustively, so it needs a margin
            low = fma(-ratio, self.denominator, self.a_numerator) / self.denominator
        return self.multiply_by_gaussian(ratio, low)

    def multiply_by_gaussian(self, factor: Node, low: Node | None = None) -> tuple[Node, Node]:
        """(factor + low)·exp(−rate·a²), where `low` is of the size of factor's rounding error."""
        a, rate = self.a, self.rate
        if a.precision.hardware_exp2:
            return factor, restricted.exp_fraction(a * a, -rate).power
        n, power = power_of_two(a * a, -LOG2_E * rate)
        # r = a² + n·ln 2/rate. The first fma uses the exact a²: rounding it would cost 80 ULP.
        ln2_high, *ln2_low = get_coefficients(fitted.SHORT_LN2, a)
        r = fma(a, a, n * (ln2_high / rate))
        if ln2_low:
            r = fma(n, ln2_low[0] / rate, r)
        series = restricted.get_exp_series(a.precision, tight=True)
        expm1 = r * evaluate_polynomial(r, [c * (-rate) ** k for k, c in enumerate(series, 1)])
        if low is None:
            return fma(factor, expm1, factor), power
        return factor + fma(factor, expm1, low), power

    def density(self, peak: Operand) -> Node:
        """peak·exp(−rate·a²)."""
        mantissa, power = self.multiply_by_gaussian(self.a.graph.constant(peak))
        return mantissa * power


def _build_tail(x: Node, rate: float, *tables: fitted.Table) -> GaussianTail:
    (slope,), q, p = (get_coefficients(table, x) for table in tables)
    a = minimum(abs(x), math.sqrt(restricted.get_exp_limit(x) / rate))
    return GaussianTail(a, rate, slope, evaluate_polynomial(a, q), evaluate_polynomial(a, p))


def normal_tail(x: Node) -> GaussianTail:
    """Φ(−|x|)."""
    return _build_tail(x, 0.5, fitted.NORMAL_TAIL_SLOPE, fitted.NORMAL_TAIL_Q, fitted.NORMAL_TAIL_P)


def erfc_tail(x: Node) -> GaussianTail:
    """erfc |x|."""
    return _build_tail(x, 1.0, fitted.ERFC_SLOPE, fitted.ERFC_Q, fitted.ERFC_P)


def ndtr(x: Node, x_low: Node | None = None) -> Node:
    """Φ(x + x_low). `x_low` is x's rounding error, which the left tail amplifies. 2.83 ULP."""
    correction = None if x_low is None else where(x < 0, x_low * INV_SQRT_2PI, 0)
    mantissa, power = normal_tail(x).integral(correction)
    return where(x < 0, mantissa * power, fma(-mantissa, power, 1))


def _is_beyond_left_tail(x: Node) -> Node:
    """Whether x is so negative that `normal_tail` clamps it."""
    return x < -math.sqrt(2 * restricted.get_exp_limit(x))


def _mills_remainder(a: Node, term_count: int) -> Node:
    """φ(a)/Φ(−a) − a for a large a, by Laplace's continued fraction 1/(a + 2/(a + 3/…))."""
    remainder = term_count / a
    for k in range(term_count - 1, 0, -1):
        remainder = k / (a + remainder)
    return remainder


def _inverse_mills_ratio(a: Node) -> Node:
    """φ(a)/Φ(−a) for an a that `normal_tail` clamps."""
    return a + _mills_remainder(a, 6 if a.precision == DOUBLE else 4)


def log_ndtr(x: Node) -> Node:
    """log(Φ(x)·exp(x²/2)) − x²/2 for x ≤ 0, and log1p(−Φ(−x)) from 1.5. 3.22 ULP.

    In between, log1p would amplify the error of Φ beyond the bound, so a polynomial replaces it.
    """
    tail, is_left = normal_tail(x), x <= 0
    ratio, residual, inverse = tail.compute_ratio()
    mantissa, power = tail.multiply_by_gaussian(ratio, residual * inverse)
    # The clamp keeps the quotient normal. Beyond it, the logarithm is negligible beside x²/2.
    far_ratio = INV_SQRT_2PI / _inverse_mills_ratio(minimum(abs(x), 2.0**60))
    left = select_unlikely(_is_beyond_left_tail(x), far_ratio, fma(residual, inverse, ratio))
    logarithm = log_of_sum(where(is_left, 0, 1), where(is_left, left, -(mantissa * power)))
    central = evaluate_polynomial(tail.a - 1, get_coefficients(fitted.LOG_NDTR, x))
    return where(is_left, fma(-0.5 * x, x, logarithm), where(x < 1.5, central, logarithm))


def log_ndtr_derivative(x: Node) -> Node:
    """φ(x)/Φ(x). For a negative x, their factor exp(−x²/2) cancels."""
    tail, is_left = normal_tail(x), x < 0
    # Both are multiplied by the tail's denominator, so that one division suffices.
    density = where(is_left, INV_SQRT_2PI, tail.density(INV_SQRT_2PI))
    complement = fma(density * (-1 / INV_SQRT_2PI), tail.numerator, tail.denominator)
    near = density * tail.denominator / where(is_left, tail.numerator, complement)
    return select_unlikely(_is_beyond_left_tail(x), _inverse_mills_ratio(abs(x)), near)


def log_ndtr_second_derivative(x: Node) -> Node:
    """−h·(h + x) for h = φ(x)/Φ(x). For a negative x, the terms of h + x cancel before rounding."""
    tail, far = normal_tail(x), minimum(abs(x), 2.0**60)
    slope_error = (tail.slope - _SQRT_2PI_PARTS[0] - _SQRT_2PI_PARTS[1]) * INV_SQRT_2PI
    left = fma(tail.a, slope_error, INV_SQRT_2PI * tail.p / tail.numerator)
    derivative = log_ndtr_derivative(x)
    near = derivative * where(x < 0, left, derivative + tail.a)
    # The cancellation amplifies the error of the tail's fit by x², so the fraction starts earlier.
    start, term_count = (12, 14) if x.precision == DOUBLE else (4, 13)
    remainder = _mills_remainder(far, term_count)
    return -select_unlikely(x < -start, (far + remainder) * remainder, near)


def erfc(x: Node) -> Node:
    """erfc x, using erfc(−x) = 2 − erfc x. 2.96 ULP."""
    mantissa, power = erfc_tail(x).integral()
    return where(x < 0, fma(-mantissa, power, 2), mantissa * power)


def erf(x: Node) -> Node:
    """±expm1(log erfc |x|), with one polynomial for the logarithm. 3.45 ULP."""
    a = minimum(abs(x), 6 if x.precision == DOUBLE else 4)  # from there, erf rounds to 1
    exponent = fma(a, evaluate_polynomial(a, get_coefficients(fitted.ERF_EXPONENT, x)), a)
    return copysign(restricted.expm1_unclamped(-exponent), x)
