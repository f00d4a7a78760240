"""log, log2 and log1p for any argument, and functions such as logit that are built on them.

Integer arithmetic on the argument's bits writes it as 2⁻ⁿ·(1 + f) with √½ < 1 + f ≤ √2, and a
polynomial approximates log(1 + f). Arguments that are not positive normal numbers take a slow path.
"""

import math
from collections.abc import Callable

from ..ir import graph
from ..ir.graph import DOUBLE, Node, equal, fma, maximum, sqrt, where
from . import coefficients as fitted
from . import restricted
from .restricted import LOG2_E, attach_sign, evaluate_polynomial, get_coefficients

_HUGE = 2.0**60  # 1 + _HUGE rounds to _HUGE in float64, and its square is finite in float32
# logaddexp scales its smaller term by 2^this, as a subnormal term affects a barely normal sum.
_SCALE_LOG2 = 16

_ReducedLog = Callable[[Node, Node], Node]  # `_log_reduced` or `_log2_reduced`


def get_exponent_unit(x: Node) -> float:
    """Return the increase of `leading_integer(x)` when x doubles."""
    return 2.0 ** (x.precision.mantissa_bits % 32)


def _compute_shift(x: Node) -> Node:
    """Return a bit pattern with n in the exponent field, such that 2ⁿ·x is nearest to 1."""
    sign_and_exponent_mask = -math.inf
    return graph.bit_and(graph.bits_sub(math.sqrt(2), x), sign_and_exponent_mask)


def _needs_slow_path(x: Node) -> Node:
    """Whether x is anything but a positive number well inside the normal range."""
    limit = (x.precision.exponent_bias - 2) * get_exponent_unit(x)
    return abs(graph.leading_integer(_compute_shift(x))) > limit


def _add_log_series(f: Node, leading: Node) -> Node:
    """leading + (log(1 + f) − f)."""
    series = get_coefficients(fitted.LOG_NEAR_ONE, f)
    if f.precision != DOUBLE:
        return fma(f, f * evaluate_polynomial(f, series), leading)
    # The division saves a dozen terms. As w = f − w·f/2, its error affects only a small correction.
    half = 0.5 * f
    w = f / (1 + half)
    return fma(w, fma(w * w, evaluate_polynomial(w * w, series), -half), leading)


def _log_reduced(f: Node, n: Node) -> Node:
    """log(2⁻ⁿ·(1 + f)), with n multiplied by `get_exponent_unit`. f = −0 yields −0."""
    return _add_log_series(f, fma(n, -math.log(2) / get_exponent_unit(f), f))


def _log2_reduced(f: Node, n: Node) -> Node:
    """`_log_reduced` in base 2."""
    return fma(_add_log_series(f, f), LOG2_E, n * (-1 / get_exponent_unit(f)))


def _log_fast(
    x: Node, extra_shift: Node | None = None, evaluate: _ReducedLog = _log_reduced
) -> Node:
    shift = _compute_shift(x)
    n = graph.leading_integer(shift)
    return evaluate(graph.bits_add(x, shift) - 1, n if extra_shift is None else n + extra_shift)


def _log_slow(x: Node, evaluate: _ReducedLog = _log_reduced) -> Node:
    is_small = x < 1 / _HUGE  # scaling these up makes subnormal numbers normal
    extra_shift = where(is_small, math.log2(_HUGE) * get_exponent_unit(x), 0)
    finite = _log_fast(where(is_small, x * _HUGE, x), extra_shift, evaluate)
    special = where(x < 0, math.nan, where(equal(x, 0), -math.inf, x))
    return where((x > 0) & (x < math.inf), finite, special)


def log_of_sum(base: Node, term: Node) -> Node:
    """log(base + term) for a `base` of 0 or 1, and a sum well inside the normal range.

    As in `_log1p_fast`, the rounded sum determines only n.
    """
    shift = _compute_shift(base + term)
    scale = graph.bits_add(1, shift)
    f = fma(term, scale, -fma(-base, scale, 1))
    return _log_reduced(f, graph.leading_integer(shift))


def _log1p_fast(x: Node) -> Node:
    """The rounded 1 + x determines only n. f = 2ⁿ·x − (1 − 2ⁿ) keeps all the bits of x."""
    shift = _compute_shift(1 + x)
    scale = graph.bits_add(1, shift)
    return _log_reduced(fma(x, scale, -(1 - scale)), graph.leading_integer(shift))


def log(x: Node) -> Node:
    """1.57 ULP."""
    return graph.select_unlikely(_needs_slow_path(x), _log_slow(x), _log_fast(x))


def log2(x: Node) -> Node:
    """Exact for a power of two. 2.11 ULP."""
    slow, fast = _log_slow(x, _log2_reduced), _log_fast(x, evaluate=_log2_reduced)
    return graph.select_unlikely(_needs_slow_path(x), slow, fast)


def log1p(x: Node) -> Node:
    """1.79 ULP."""
    return graph.select_unlikely(_needs_slow_path(1 + x), _log_slow(1 + x), _log1p_fast(x))


def log_derivative(x: Node, scale: graph.Operand = 1.0) -> Node:
    """The derivative of scale·log x."""
    return where(x < 0, math.nan, graph.full_div(scale, x))


def scaled_log(x: Node, scale: Node) -> Node:
    """scale·log x, which is SciPy's xlogy(scale, x): 0 where `scale` is 0, unless x is NaN."""
    return where(equal(scale, 0) & ~graph.isnan(x), 0, scale * log(x))


def scaled_log_derivative(x: Node, scale: Node) -> Node:
    return where(equal(scale, 0) & ~graph.isnan(x), 0, log_derivative(x, scale))


def logit(p: Node) -> Node:
    """±log1p((1 − 2s)/s) for s = min(p, 1 − p), which does not cancel at p = 1/2. 2.39 ULP."""
    s = where(p < 1 - p, p, 1 - p)
    magnitude = graph.select_unlikely(s < 1 / _HUGE, -_log_slow(s), _log1p_fast(fma(s, -2, 1) / s))
    return attach_sign(magnitude, p - 0.5)


def logit_derivative(p: Node) -> Node:
    scaled = p * _HUGE  # p·(1 − p) may be subnormal
    product = fma(-p, scaled, scaled)
    return where(product < 0, math.nan, _HUGE / abs(product))


def arcsinh(x: Node) -> Node:
    """log1p(a + a²/(1 + √(1 + a²))) for a = |x|, or log 2a if a is huge. 2.57 ULP."""
    a = abs(x)
    fast = _log1p_fast(fma(a, a / (1 + sqrt(fma(a, a, 1))), a))
    huge = where(a < math.inf, _log_fast(a, a.graph.constant(-get_exponent_unit(a))), a)
    return attach_sign(graph.select_unlikely(a > _HUGE, huge, fast), x)


def arcsinh_derivative(x: Node) -> Node:
    a = abs(x)
    return 1 / where(a > _HUGE, a, sqrt(fma(a, a, 1)))


def arctanh(x: Node) -> Node:
    """log1p(2a + 2a²/(1 − a))/2 for a = |x|. 2.54 ULP."""
    a = abs(x)
    fast = 0.5 * _log1p_fast(fma(a + a, a / (1 - a), a + a))
    return attach_sign(graph.select_unlikely(a >= 1, where(a > 1, math.nan, math.inf), fast), x)


def arctanh_derivative(x: Node) -> Node:
    return where(abs(x) > 1, math.nan, 1 / fma(-x, x, 1))


def _exp_neg_distance(a: Node, b: Node, always_exact: bool) -> tuple[Node, Node, Node]:
    """Return (n, d, error), such that e^−|a − b| = (1 + error)·2^−`_SCALE_LOG2`·n/d.

    `error` is the rounding error of the difference. Unless `always_exact`, it is valid only where
    |min(a, b)| ≥ |max(a, b)| (Fast2Sum instead of 2Sum).
    """
    larger, smaller = where(a > b, a, b), where(a > b, b, a)
    difference = where(equal(a, b), 0, smaller - larger)  # ∞ − ∞ would be NaN
    rounded_larger = smaller - difference
    error = rounded_larger - larger
    if always_exact:
        error += smaller - (difference + rounded_larger)
    clamped = maximum(difference, -restricted.get_exp_limit(a) - _SCALE_LOG2 * math.log(2))
    power, numerator, denominator, _ = restricted.exp_fraction(clamped, 1.0, _SCALE_LOG2)
    return power * numerator, a.graph.constant(denominator), where(abs(error) < 1, error, 0)


def logaddexp(a: Node, b: Node) -> Node:
    """max(a, b) + log1p(e^−|a − b|). 3.26 ULP on samples of float32.

    The terms cancel where eᵃ + eᵇ is near 1, so the error is in ULP of the second term if that
    exceeds the result.
    """
    # Where `error` is invalid, it is negligible beside max(a, b).
    numerator, denominator, error = _exp_neg_distance(a, b, always_exact=False)
    scaled_w = numerator / fma(numerator, 2.0 ** (-_SCALE_LOG2 - 1), denominator)
    remainder = restricted.log_ratio_remainder(scaled_w * 2.0**-_SCALE_LOG2) + error
    return fma(fma(scaled_w, remainder, scaled_w), 2.0**-_SCALE_LOG2, where(a > b, a, b))


def logaddexp_derivatives(a: Node, b: Node) -> tuple[Node, Node]:
    """eᵃ/(eᵃ + eᵇ) and eᵇ/(eᵃ + eᵇ)."""
    numerator, denominator, error = _exp_neg_distance(a, b, always_exact=True)
    numerator *= 2.0**-_SCALE_LOG2
    inverse = 1 / (numerator + denominator)
    large, small = denominator * inverse, fma(numerator, error, numerator) * inverse
    return where(a > b, large, small), where(a > b, small, large)
