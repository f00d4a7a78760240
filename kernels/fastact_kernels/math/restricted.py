"""Building blocks for exp, tanh, the sigmoid σ and log1p, each valid on a restricted domain.

The activations clamp their arguments to the domain in each docstring, which saves the special cases
of exponential.py and logarithmic.py. `rate` is a multiplier of the argument, as in e^(rate·x).
Unless `Precision.hardware_exp2` is set, results have the same bits on every instruction set.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..ir import graph
from ..ir.graph import DOUBLE, Node, Operand, copysign, equal, fma, isnan, maximum, minimum, where
from ..ir.ops import Op
from . import coefficients as fitted

# A literal, because a value computed at import would depend on the current rounding mode.
LOG2_E = 1.4426950408889634


def evaluate_polynomial(x: Node, coefficients: Sequence[Operand]) -> Operand:
    """Evaluate by Horner's rule. The constant term comes first."""
    total: Operand = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def get_coefficients(table: fitted.Table, x: Node) -> tuple[float, ...]:
    """Return the entry for the precision of `x`. Without a 16-bit entry, float32's is used."""
    return table.get(x.precision.name) or table["single"]


def get_wide_coefficients(table: fitted.Table, x: Node) -> tuple[float, ...]:
    """Like `get_coefficients`, but 16-bit results always use float32's entry."""
    return table["double" if x.precision == DOUBLE else "single"]


def subtract_multiple(x: Node, n: Node, parts: Sequence[float]) -> Node:
    """Return x − n·Σ parts, one part at a time (Cody-Waite argument reduction)."""
    for part in parts:
        x = fma(n, -part, x)
    return x


def attach_sign(magnitude: Node, x: Node) -> Node:
    """A cheaper copysign, for a `magnitude` whose sign bit is clear."""
    return graph.bit_or(magnitude, copysign(0, x))


def scale_by(x: Node, factor: Node) -> Node:
    """Return factor·x for a parameter `factor`. If that is 0, an infinite x yields 0."""
    if factor.is_constant(1):
        return x
    return graph.select_unlikely(equal(factor, 0), where(isnan(x), x, 0), factor * x)


def is_extreme(parameter: Node) -> Node:
    """Whether the reciprocal or a multiple of `parameter` may overflow."""
    return (abs(parameter) < 2.0**-100) | (abs(parameter) > 2.0**100)


def call_with_rate(f: Callable[[Node, Operand], Node], x: Node, rate: Node) -> Node:
    """Return f(x, rate), a function of rate·x, or f(rate·x, 1) if `rate` is extreme.

    f clamps x to limit/rate, which overflows for a tiny rate. Multiples of a huge rate overflow.
    """
    from_product = f(scale_by(x, rate), 1.0)
    if x.precision.hardware_exp2:  # a 16-bit result tolerates the product's rounding error
        return from_product
    return graph.select_unlikely(is_extreme(rate), from_product, f(x, rate))


def get_exp_limit(x: Node) -> float:
    """Return the "exp limit", the largest argument of the exponentials here. e^−limit is 0."""
    return x.precision.exponent_bias * math.log(2)


def get_expm1_limit(x: Node) -> float:
    """Return a limit such that e^−limit − 1 rounds to −1."""
    return (x.precision.mantissa_bits + 3) * math.log(2)


def power_of_two(x: Node, rate: Operand, shift: int = 0, unit: float = 1.0) -> tuple[Node, Node]:
    """Return n·unit and 2^(n + shift), where n·unit is the multiple of `unit` nearest to x·rate.

    Adding the magic number rounds, and puts the biased exponent in the lowest bits of the sum.
    """
    bits = x.precision.mantissa_bits
    magic = (1.5 * 2**bits + x.precision.exponent_bias + shift) * unit
    rounded = fma(x, rate, magic)
    return rounded - magic, graph.shift_left(rounded, bits)


def get_exp_series(precision: graph.Precision, tight: bool = False) -> tuple[float, ...]:
    """Return the coefficients of P in eʳ = 1 + r·P(r). See `exp_below_limit` for `tight`."""
    if tight and precision.name == "single":
        return (1, *fitted.EXPM1[precision.name])
    return fitted.EXP[precision.name]


def scale_series(half_power: Node, r: Node, series: Sequence[float]) -> Node:
    """Return 2ⁿ·(1 + r·P(r)), given 2ⁿ⁻¹ and P's coefficients.

    The polynomial is doubled, as 2ⁿ would overflow before the result does. It then exceeds 1, so
    the product is never a subnormal number, which is slow on x86.
    """
    return half_power * evaluate_polynomial(r, [2 * c for c in (1, *series)])


def _exp(x: Node, ln2_parts: Sequence[float], tight: bool = False, shift: int = 0) -> Node:
    x = maximum(x, (1 - shift) * math.log(2) - get_exp_limit(x))
    n, half_power = power_of_two(x, LOG2_E, shift - 1)
    r = subtract_multiple(x, n, ln2_parts)
    return scale_series(half_power, r, get_exp_series(x.precision, tight))


def exp_below_limit(x: Node, tight: bool = False) -> Node:
    """eˣ for x ≤ the exp limit. Results under about 1.4 times the smallest normal number are 0.

    In float32, `tight` adds a term, which reduces the error from 2 ULP to 1.
    """
    if x.precision.hardware_exp2:
        return exp_fraction(x, 1.0).power
    return _exp(x, get_coefficients(fitted.LN2, x), tight)


def exp_clamped(x: Node) -> Node:
    """e^min(x, the exp limit), which is finite."""
    return exp_below_limit(minimum(x, get_exp_limit(x)))


def exp_of_difference(x: Node, x_max: Node, shift: int = 0) -> Node:
    """2^shift·e^−d for d = x_max − x ≥ 0.

    Rounding d costs up to d ULP, so float32 omits the low part of ln 2, which costs d/20 ULP.
    """
    ln2_parts = get_coefficients(fitted.LN2, x)
    return _exp(x - x_max, ln2_parts if x.precision == DOUBLE else ln2_parts[:1], shift=shift)


def expm1_of_negative(x: Node) -> Node:
    """eˣ − 1 for x ≤ 0. For a positive x up to the exp limit, x is perturbed by 0.05 ULP."""
    return expm1_unclamped(maximum(x, -get_expm1_limit(x)))


def expm1_unclamped(x: Node) -> Node:
    """`expm1_of_negative` for |x| < the exp limit."""
    n, power = power_of_two(x, LOG2_E)
    r = fma(n, -math.log(2), x)
    series = 1, *get_coefficients(fitted.EXPM1, x)
    return fma(power * r, evaluate_polynomial(r, series), power - 1)


class ExpFraction(NamedTuple):
    """An exponential as power·numerator/denominator: half the cost if the caller divides too."""

    power: Node
    numerator: Operand
    denominator: Operand
    numerator_terms: tuple[Operand, Node] | None = None  # before their sum is rounded; larger first


def _split_exp(
    x: Node, rate: Operand, shift: int, unit: float, split_rate: bool
) -> tuple[Node, Operand, Node]:
    """Return (power, even, odd), such that 2^shift·e^(rate·x) = power·(even + odd)/(even − odd).

    `even` (about 2.9·unit) and `odd` are scaled by `unit`, a power of two, at no cost.
    `split_rate` represents rate/ln 2 as a sum of two floats, which a large |x| needs.
    """
    high, *low = (part * unit for part in get_coefficients(fitted.LOG2_E, x))
    rate = x.graph.constant(rate)
    n, power = power_of_two(x, rate * high, shift, unit)
    odd = fma(x, rate * high, -n)
    if low and split_rate:
        odd = fma(x, fma(rate, low[0], fma(rate, high, -(rate * high))), odd)
    series = get_coefficients(fitted.EXP_EVEN_PART, x)
    even = evaluate_polynomial(odd * odd, [c * unit ** (1 - 2 * k) for k, c in enumerate(series)])
    return power, even, odd


def exp_fraction(x: Node, rate: Operand, shift: int = 0, unit: float = 0.5) -> ExpFraction:
    """2^shift·e^(rate·x), for results within e^±(exp limit). rate·x is never rounded."""
    if x.precision.hardware_exp2:
        exponent = fma(x, rate * LOG2_E, shift) if shift else x * (rate * LOG2_E)
        return ExpFraction(graph.apply_op(Op.EXP2, exponent), 1.0, 1.0)
    power, even, odd = _split_exp(x, rate, shift, unit, split_rate=True)
    return ExpFraction(power, even + odd, even - odd, (even, odd))


def _tanh_fraction(a: Node, rate: Operand, split_rate: bool) -> tuple[Node, Node, Node]:
    """Return the numerator and denominator of tanh(rate·a), and denominator − numerator.

    tanh a = (e^2a − 1)/(e^2a + 1). With e^2a = s·(even + odd)/(even − odd), h = (s − 1)/2 and
    t = even + odd, that is (h·t + odd)/(h·t + even). Near a = 0, h is 0 and nothing cancels.
    The quotient never exceeds 1, as odd < even.
    """
    half_power, even, odd = _split_exp(a, 2 * rate, -1, 1.0, split_rate)
    h, t = half_power - 0.5, even + odd
    return fma(h, t, odd), fma(h, t, even), even - odd


def tanh_of_magnitude(a: Node, divisor: Operand = 1.0) -> Node:
    """tanh(a/divisor) for a ≥ 0 and a positive `divisor` that is not extreme."""
    saturation = (a.precision.mantissa_bits + 5) * math.log(2) / 2 * divisor
    numerator, denominator, _ = _tanh_fraction(minimum(a, saturation), 1 / divisor, False)
    return numerator / denominator


def tanh_and_derivative_of_magnitude(a: Node) -> tuple[Node, Node]:
    """t = tanh a and (1 − t)·(1 + t) for a ≥ 0, from one exponential and one division."""
    limit = (a.precision.exponent_bias - 7) * math.log(2) / 2  # keeps 1/denominator normal
    numerator, denominator, difference = _tanh_fraction(minimum(a, limit), 1.0, split_rate=True)
    inverse = 1 / denominator
    estimate, complement = numerator * inverse, difference * inverse
    t = fma(fma(-estimate, denominator, numerator), inverse, estimate)
    return t, where(a > limit, 0, fma(complement, t, complement))


def tanh_shrink_of_magnitude(a: Node) -> tuple[Node, Node]:
    """a − tanh a and tanh a for a ≥ 0: a polynomial below 1, else (a − 1) + 2/(e^2a + 1).

    Unlike `tanh_of_magnitude`, this tanh is accurate enough to be squared.
    """
    square = a * a
    cube, series = a * square, get_coefficients(fitted.TANH_SHRINK, a)
    small = fma(cube, 0.25, cube * evaluate_polynomial(square, series))  # cube/4 is not rounded
    power, numerator, denominator, _ = exp_fraction(minimum(a, 20), 2.0)
    tail = denominator / fma(power, numerator, denominator)
    return where(a < 1, small, fma(tail, 2, a - 1)), where(a < 1, a - small, fma(tail, -2, 1))


def _sigmoid_fraction(x: Node, rate: Operand, extra_binades: int, unit: float) -> tuple[Node, Node]:
    """Return the numerator (about 2.9·unit) and denominator of σ(rate·x) = 1/(1 + e^(−rate·x))."""
    if not x.precision.hardware_exp2:  # the instruction saturates without a clamp
        x = where(x * rate > get_exp_limit(x) / 2, get_exp_limit(x) / 2 / rate, x)
    exp = exp_fraction(x, -rate, -extra_binades, unit)
    numerator = x.graph.constant(exp.denominator * 2.0**-extra_binades)
    # float64 cannot be tested exhaustively, so it avoids one rounding for a wider safety margin.
    if (terms := exp.numerator_terms) and x.precision == DOUBLE:
        return numerator, fma(exp.power, terms[0], fma(exp.power, terms[1], numerator))
    return numerator, fma(exp.power, exp.numerator, numerator)


def sigmoid(x: Node, rate: Operand = 1.0) -> Node:
    """σ(rate·x). The denominator overflows, yielding 0, before the result becomes subnormal."""
    if not x.precision.hardware_exp2:
        x = where(x * rate < -get_exp_limit(x), -get_exp_limit(x) / rate, x)
    numerator, denominator = _sigmoid_fraction(x, rate, extra_binades=0, unit=2)
    return numerator / denominator


def multiply_by_sigmoid(factor: Node, x: Node, rate: Operand = 1.0, extra_binades: int = 0) -> Node:
    """factor·σ(rate·x), or 0 where σ is more than `extra_binades` below the normal range."""
    # This unit keeps the numerator under 1, so that its product with `factor` cannot overflow.
    numerator, denominator = _sigmoid_fraction(x, rate, extra_binades, unit=1 / 4)
    is_zero = x * rate < -get_exp_limit(x) - extra_binades * math.log(2)
    if x.precision.hardware_exp2:
        is_zero = equal(denominator, math.inf)
    return where(is_zero, 0, numerator * factor / denominator)


def _exp_neg_abs(x: Node, rate: Operand, extra_binades: int = 0) -> tuple[Node, Operand]:
    """Return the numerator and denominator of e^−|rate·x|, for rate > 0.

    The numerator is 0 where the quotient is more than `extra_binades` below the normal range.
    """
    limit = get_exp_limit(x) + extra_binades * math.log(2)
    a = abs(x) if x.precision.hardware_exp2 else minimum(abs(x), limit / rate)
    power, numerator, denominator, _ = exp_fraction(a, -rate, extra_binades)
    return power * numerator, denominator * 2.0**extra_binades


def sigmoid_derivative(x: Node, rate: float = 1.0) -> Node:
    """σ′(rate·x) = e/(1 + e)² with e = e^−|rate·x|, which is accurate in both tails."""
    numerator, denominator = _exp_neg_abs(x, rate)
    total = numerator + denominator
    return numerator * denominator / (total * total)


def sigmoid_tail(x: Node, extra_binades: int = 0) -> Node:
    """σ(−|x|), from which σ(x) and σ′(x) both follow without cancellation."""
    numerator, denominator = _exp_neg_abs(x, 1.0, extra_binades)
    return numerator / (numerator + denominator)


def approximate_gate(z: Node, k: Node) -> tuple[Node, Node]:
    """Return σ(z) and `gated_derivative` for `hardware_exp2`, which may flush both to 0."""
    exp = exp_fraction(maximum(z, -get_exp_limit(z)), -1.0).power
    gate = 1 / (1 + exp)
    return gate, fma(k * gate, exp * gate, gate)


def gated_derivative(z: Node, k: Node, extra_binades: int = 0) -> Node:
    """σ(z) + k·σ′(z) for a finite k. With k = x·dz/dx, it is the derivative of x·σ(z)."""
    if z.precision.hardware_exp2:
        return approximate_gate(z, k)[1]
    small, large = _exp_neg_abs(z, 1.0, extra_binades)
    total = small + large
    gate, complement = where(z < 0, small, large), where(z < 0, large, small)  # both times `total`
    return gate * fma(k, complement, total) / (total * total)


def log_ratio_remainder(w: Node) -> Node:
    """b in log((1 + w/2)/(1 − w/2)) = w + w·b, for 0 ≤ w ≤ 2/3."""
    square = fma(w, w, 2.0**-100)  # the addend prevents a slow subnormal
    return square * evaluate_polynomial(square, get_coefficients(fitted.LOG_OF_RATIO, w))


def _reduce_log1p_exp(x: Node, rate: Operand) -> Node:
    """Return w such that (1 + w/2)/(1 − w/2) = 1 + e^−|rate·x|, using a single division."""
    numerator, denominator = _exp_neg_abs(x, rate)
    return numerator / fma(numerator, 0.5, denominator)


def softplus_tail(x: Node) -> Node:
    """softplus(−|x|) = log(1 + e^−|x|)."""
    w = _reduce_log1p_exp(x, 1.0)
    return fma(w, log_ratio_remainder(w), w)


def add_softplus_tail(base: Node, x: Node, rate: Node) -> Node:
    """Return base + log(1 + e^−|rate·x|)/rate for rate > 0.

    Rounding the logarithm or 1/rate separately would exceed the error bound near x = 0.
    """
    w, inverse = call_with_rate(_reduce_log1p_exp, x, rate), 1 / rate
    remainder, inverse_low = log_ratio_remainder(w), fma(-inverse, rate, 1) * inverse
    fast = fma(w, inverse, fma(w, fma(remainder, inverse, inverse_low), base))
    return graph.select_unlikely(equal(inverse, math.inf), base + fma(w, remainder, w) / rate, fast)


def log1p_of_positive(x: Node) -> Node:
    """log(1 + x) for 0 ≤ x < 2¹⁰⁰, as n·ln 2 + log(1 + f) with 1 + x = 2ⁿ·(1 + f)."""
    bits, bias = x.precision.mantissa_bits, x.precision.exponent_bias
    n = graph.bit_or(graph.shift_right(1 + x, bits), 2.0**bits) - (2.0**bits + bias)
    _, inverse_power = power_of_two(n, -1.0)
    f = fma(x, inverse_power, inverse_power - 1)
    w = f / fma(f, 0.5, 1)
    return fma(n, math.log(2), fma(w, log_ratio_remainder(w), w))
