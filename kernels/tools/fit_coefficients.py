"""Fit every polynomial coefficient, and write fastact_kernels/math/coefficients.py.

    python kernels/tools/fit_coefficients.py

Each fit minimizes the largest weighted error on Chebyshev points. Coefficients are rounded to the
compute dtype one at a time, and the remaining ones are refitted to compensate. `main` lists what
each table approximates.
"""

import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import mpmath as mp
import numpy as np
from scipy.optimize import linprog

mp.mp.dps = 50
OUTPUT = Path(__file__).parents[1] / "fastact_kernels" / "math" / "coefficients.py"
DTYPES = {"half": np.float32, "single": np.float32, "double": np.float64}
# A reduced argument may exceed its nominal range by this factor, as the multiplier is rounded.
OVERSHOOT = mp.mpf("1.0002")

Coefficients = list[mp.mpf]
# Linearizes the error at a point: returns (offset, gradient) for offset + gradient·coefficients.
LinearError = Callable[[mp.mpf, Coefficients], tuple[mp.mpf, list[mp.mpf]]]


class Fit(NamedTuple):
    values: Coefficients
    error: float | None = None


def round_to_precision(value: mp.mpf, precision: str) -> mp.mpf:
    return mp.mpf(float(DTYPES[precision](float(value))))


def make_chebyshev_points(low: mp.mpf, high: mp.mpf, count: int = 240) -> list[mp.mpf]:
    return [
        low + (high - low) * mp.sin(mp.pi * (k + 0.01) / (2 * count - 2)) ** 2 for k in range(count)
    ]


def solve_minimax_step(errors: list[mp.mpf], columns: list[list[mp.mpf]]) -> Coefficients:
    """Return the step that minimizes max |errors + Σ step[i]·columns[i]|.

    Monomials are too ill-conditioned for a float64 solver, so Gram-Schmidt orthonormalizes them.
    """
    basis: list[list[mp.mpf]] = []
    triangle = mp.zeros(len(columns))
    for i, column in enumerate(columns):
        for j, earlier in enumerate(basis):
            triangle[j, i] = projection = mp.fdot(column, earlier)
            column = [c - projection * e for c, e in zip(column, earlier, strict=True)]
        triangle[i, i] = norm = mp.norm(column)
        basis.append([c / norm for c in column])
    size = max(map(abs, errors))
    matrix = np.array(basis, dtype=float).T
    expected = np.array([e / size for e in errors], dtype=float)
    ones = np.ones((len(errors), 1))
    solution = linprog(
        [0] * len(columns) + [1],
        A_ub=np.block([[matrix, -ones], [-matrix, -ones]]),
        b_ub=np.concatenate([-expected, expected]),
        bounds=(None, None),
    )
    step = [size * value for value in solution.x[:-1]]
    for i in reversed(range(len(step))):
        later = mp.fsum(triangle[i, j] * step[j] for j in range(i + 1, len(step)))
        step[i] = (step[i] - later) / triangle[i, i]
    return step


def fit_minimax(
    error: LinearError, points: list[mp.mpf], start: Coefficients, precision: str
) -> Fit:
    values = list(start)

    def evaluate() -> tuple[list[mp.mpf], list[list[mp.mpf]]]:
        rows = [error(x, values) for x in points]
        errors = [offset + mp.fdot(gradient, values) for offset, gradient in rows]
        return errors, [gradient for _, gradient in rows]

    for first_free in range(len(values)):
        for _ in range(1 if first_free else 8):
            errors, rows = evaluate()
            columns = [[row[i] for row in rows] for i in range(first_free, len(values))]
            for i, change in enumerate(solve_minimax_step(errors, columns), first_free):
                values[i] += change
        values[first_free] = round_to_precision(values[first_free], precision)
    return Fit(values, float(max(map(abs, evaluate()[0]))))


def fit_polynomial(
    target: Callable[[mp.mpf], mp.mpf], fixed: Callable[[mp.mpf], mp.mpf] | None,
    powers: range, points: list[mp.mpf], precision: str,
) -> Fit:  # fmt: skip
    """Fit fixed(x) + Σ cₖ·xᵏ to target(x), minimizing the relative error."""

    def error(x: mp.mpf, _: Coefficients) -> tuple[mp.mpf, list[mp.mpf]]:
        expected = target(x)
        return (fixed(x) if fixed else 0) / expected - 1, [x**k / expected for k in powers]

    return fit_minimax(error, points, [mp.mpf(0)] * len(powers), precision)


def split_constant(value: mp.mpf, precision: str, high: mp.mpf | None = None) -> Fit:
    """Split a constant into high + low. One part is enough for 16-bit results."""
    if precision == "half":
        return Fit([round_to_precision(value, precision)])
    high = high or round_to_precision(value, precision)
    return Fit([high, round_to_precision(value - high, precision)])


def split_short_ln2(precision: str) -> Fit:
    bits = 16 if precision == "single" else 42
    return split_constant(mp.ln2, precision, mp.nint(mp.ln2 * 2**bits) / 2**bits)


EXP_POINTS = make_chebyshev_points(-mp.ln2 / 2 * OVERSHOOT, mp.ln2 / 2 * OVERSHOOT)


def fit_exp(precision: str) -> Fit:
    degree = {"half": 4, "single": 5, "double": 11}[precision]
    return fit_polynomial(mp.exp, lambda _: 1, range(1, degree + 1), EXP_POINTS, precision)


def fit_expm1(precision: str) -> Fit:
    degree = {"half": 4, "single": 6, "double": 11}[precision]
    return fit_polynomial(mp.expm1, lambda r: r, range(2, degree + 1), EXP_POINTS, precision)


def fit_exp_even_part(precision: str) -> Fit:
    terms = {"half": 2, "single": 3, "double": 6}[precision]
    points = make_chebyshev_points(mp.mpf(0), (OVERSHOOT / 2) ** 2)

    def even_part(square: mp.mpf) -> mp.mpf:
        return mp.sqrt(square) * mp.coth(mp.sqrt(square) * mp.ln2 / 2)

    return fit_polynomial(even_part, None, range(terms), points, precision)


def fit_log_of_ratio(precision: str) -> Fit:
    terms = {"half": 2, "single": 4, "double": 10}[precision]
    points = make_chebyshev_points(mp.mpf(0), mp.mpf(4) / 9 * OVERSHOOT)

    def over_w(square: mp.mpf) -> mp.mpf:
        return 2 * mp.atanh(mp.sqrt(square) / 2) / mp.sqrt(square)

    return fit_polynomial(over_w, lambda _: 1, range(1, terms + 1), points, precision)


def fit_gaussian_tail(precision: str, rate: float, at_zero: int) -> tuple[Fit, Fit, Fit]:
    """erfc(√rate·a)·exp(rate·a²)/P(0) ≈ Q/(slope·a·Q + P), with Q(0) = 1 and P(0) = `at_zero`."""
    q_terms, p_terms = {"half": (3, 2), "single": (4, 4), "double": (10, 10)}[precision]
    slope = round_to_precision(at_zero * mp.sqrt(rate * mp.pi), precision)
    limit = mp.sqrt(mp.ln2 / rate * (np.finfo(DTYPES[precision]).maxexp - 1))
    # The points are denser near 0, where the curvature is largest.
    points = [4 * t / (1 - t) for t in make_chebyshev_points(mp.mpf(0), limit / (4 + limit))]
    expected = {a: mp.erfc(mp.sqrt(rate) * a) * mp.exp(rate * a * a) / at_zero for a in points}

    def error(a: mp.mpf, values: Coefficients) -> tuple[mp.mpf, list[mp.mpf]]:
        q = mp.polyval([*values[:q_terms][::-1], 1], a)
        per_q = 1 - expected[a] * slope * a
        gradient = [per_q * a**k for k in range(1, q_terms + 1)]
        gradient += [-expected[a] * a**k for k in range(1, p_terms + 1)]
        return (per_q - at_zero * expected[a]) / q, [term / q for term in gradient]

    start = [1 / mp.factorial(k + 1) for k in range(q_terms)] + [mp.mpf(0)] * p_terms
    values, max_error = fit_minimax(error, points, start, precision)
    p = [mp.mpf(at_zero), *values[q_terms:]]
    return Fit([slope]), Fit(values[:q_terms], max_error), Fit(p, max_error)


def fit_exp2_on_interval(low: str, high: str, degree: int, precision: str) -> Fit:
    points = make_chebyshev_points(mp.mpf(low), mp.mpf(high))
    return fit_polynomial(lambda f: 2**f, lambda _: 1, range(1, degree + 1), points, precision)


def fit_exp2(precision: str) -> Fit:
    return fit_exp2_on_interval("-0.5", "0.5", {"single": 5, "double": 11}[precision], precision)


def fit_exp2_of_fraction(dtype: str) -> Fit:
    return fit_exp2_on_interval("0", "1", {"bfloat16": 3, "float16": 4}[dtype], "half")


def fit_exp2_of_gelu(precision: str) -> Fit:
    """In the AVX-512 GELU, the exponent's nonlinear terms extend the interval down by 0.046."""
    return fit_exp2_on_interval("-0.546", "0.5", 6, precision)


def fit_rational_tanh(precision: str) -> tuple[Fit, Fit, Fit]:
    end = mp.mpf(4.625)  # from here, tanh rounds to 1 in float16

    def error(x: mp.mpf, values: Coefficients) -> tuple[mp.mpf, list[mp.mpf]]:
        denominator, ratio = mp.polyval(values[:1:-1], x * x), x / mp.tanh(x)
        gradient = [ratio, ratio * x**2, -1, -(x**2), -(x**4)]
        return ratio * x**4 / denominator, [term / denominator for term in gradient]

    start = [mp.mpf(c) for c in (945, 105, 945, 420, 15)]  # its Padé approximant
    values, max_error = fit_minimax(error, make_chebyshev_points(mp.mpf(0), end), start, precision)
    return Fit([end]), Fit(values[:2], max_error), Fit(values[2:], max_error)


def fit_log_near_one(precision: str) -> Fit:
    """float32 needs few enough terms to avoid the division that float64 uses."""
    low, high = (mp.sqrt(0.5) - 1) * OVERSHOOT, (mp.sqrt(2) - 1) * OVERSHOOT
    if precision == "single":
        points = make_chebyshev_points(low, high)
        return fit_polynomial(mp.log1p, lambda f: f, range(2, 10), points, precision)
    points = make_chebyshev_points(mp.mpf(0), high / (1 + high / 2))
    powers = range(3, 17, 2)
    return fit_polynomial(lambda w: 2 * mp.atanh(w / 2), lambda w: w, powers, points, precision)


def fit_arctan(precision: str) -> Fit:
    terms = {"single": 8, "double": 19}[precision]
    points = [mp.sqrt(square) for square in make_chebyshev_points(mp.mpf(0), mp.mpf(1))]
    return fit_polynomial(mp.atan, lambda z: z, range(3, 2 * terms + 3, 2), points, precision)


def make_angle_points(precision: str) -> list[mp.mpf]:
    """Return points in [0, π/4], extended by the 0.043 that float32's rounded 2/π adds at 2²⁰."""
    overshoot = mp.mpf("1.055") if precision == "single" else OVERSHOOT
    return make_chebyshev_points(mp.mpf(0), mp.pi / 4 * overshoot)


def fit_sine(precision: str) -> Fit:
    powers = range(3, {"single": 9, "double": 15}[precision], 2)
    return fit_polynomial(mp.sin, lambda r: r, powers, make_angle_points(precision), precision)


def fit_cosine(precision: str) -> Fit:
    powers = range(2, {"single": 8, "double": 16}[precision], 2)
    return fit_polynomial(mp.cos, lambda _: 1, powers, make_angle_points(precision), precision)


def fit_versine(precision: str) -> Fit:
    powers = range(2, {"single": 10, "double": 16}[precision], 2)
    points = make_angle_points(precision)
    return fit_polynomial(lambda r: 1 - mp.cos(r), None, powers, points, precision)


def fit_expm1_minus_x(precision: str) -> Fit:
    powers = range(3, {"single": 8, "double": 13}[precision])
    return fit_polynomial(
        lambda r: mp.expm1(r) - r, lambda r: r * r / 2, powers, EXP_POINTS, precision
    )


def fit_tanh_shrink(precision: str) -> Fit:
    powers = range(3, {"single": 19, "double": 37}[precision], 2)
    points = [mp.sqrt(square) for square in make_chebyshev_points(mp.mpf(0), mp.mpf(1))]
    return fit_polynomial(lambda a: a - mp.tanh(a), lambda a: a**3 / 4, powers, points, precision)


def split_half_pi(precision: str) -> Fit:
    """The parts are rounded down, so all are positive, and subtracting 0·part preserves −0."""
    parts: Coefficients = []
    with mp.workdps(100):
        for _ in range(3):
            rest = mp.pi / 2 - mp.fsum(parts)
            parts.append(mp.fadd(rest, 0, prec=np.finfo(DTYPES[precision]).nmant + 1, rounding="d"))
    return Fit(parts)


def compute_turn_digits(precision: str) -> Fit:
    """Compute the digits of 1/2π that the largest float needs, and four more."""
    info, digits = np.finfo(DTYPES[precision]), []
    with mp.workprec(2 * info.maxexp + 500):
        base = mp.mpf(2) ** (info.nmant + 1)
        rest = 1 / (2 * mp.pi)
        for _ in range((info.maxexp + 1) // (info.nmant + 1) + 5):
            digits.append(mp.nint(rest) / base)
            rest = (rest - mp.nint(rest)) * base
    return Fit(digits)


def fit_erf_exponent(precision: str) -> Fit:
    terms, saturated = {"single": (8, 4), "double": (23, 6)}[precision]
    points = make_chebyshev_points(mp.mpf(0), mp.mpf(saturated))
    # An error in the exponent changes erf by erfc times as much. In the tail that weight would
    # leave the polynomial unconstrained, so it has a lower bound.
    floor = 64 * float(np.finfo(DTYPES[precision]).eps)
    expected = {a: (-mp.log(mp.erfc(a)), max(mp.erfc(a) / mp.erf(a), floor)) for a in points}

    def error(a: mp.mpf, _: Coefficients) -> tuple[mp.mpf, list[mp.mpf]]:
        exponent, weight = expected[a]
        return (a - exponent) * weight, [a**k * weight for k in range(1, terms + 1)]

    return fit_minimax(error, points, [mp.mpf(0)] * terms, precision)


def fit_log_ndtr(precision: str) -> Fit:
    """x − 1 is exact from x = 1/2, and the terms cancel only a little at x = 1.5."""
    powers = range({"single": 10, "double": 20}[precision])
    points = make_chebyshev_points(mp.mpf(-1), mp.mpf(0.5))
    return fit_polynomial(lambda t: mp.log(mp.ncdf(t + 1)), None, powers, points, precision)


def format_table(name: str, description: str, fits: dict[str, Fit]) -> str:
    lines = [f"# {description}", f"{name}: Table = {{"]
    for precision, (values, error) in fits.items():
        if error is not None:
            lines.append(f"    # relative error {error:.1e}")
        numbers = tuple(map(float, values))
        lines += textwrap.wrap(
            f'"{precision}": {numbers},', 100, initial_indent=" " * 4, subsequent_indent=" " * 8,
            break_on_hyphens=False,
        )  # fmt: skip
    return "\n".join([*lines, "}"])


def main() -> None:
    tails = {precision: fit_gaussian_tail(precision, 0.5, 2) for precision in DTYPES}
    erfcs = {precision: fit_gaussian_tail(precision, 1, 1) for precision in DTYPES}
    tables: list[tuple[str, str, Callable[[str], Fit]]] = [
        ("LN2", "ln 2 in parts", lambda p: split_constant(mp.ln2, p)),
        ("SHORT_LN2", "ln 2 in parts; the first times any exponent is exact", split_short_ln2),
        ("LOG2_E", "1/ln 2 in parts", lambda p: split_constant(1 / mp.ln2, p)),
        ("EXP", "exp r = 1 + r·P(r), |r| ≤ ln 2/2", fit_exp),
        ("EXPM1", "exp r − 1 = r + r²·P(r), |r| ≤ ln 2/2", fit_expm1),
        ("EXP_EVEN_PART", "2^f = (P(f²) + f)/(P(f²) − f), |f| ≤ 1/2", fit_exp_even_part),
        ("LOG_OF_RATIO", "log((1 + w/2)/(1 − w/2)) = w + w³·P(w²), 0 ≤ w ≤ 2/3", fit_log_of_ratio),
        ("NORMAL_TAIL_SLOPE", "Φ(−a)·exp(a²/2) = Q/(slope·a·Q + P)", lambda p: tails[p][0]),
        ("NORMAL_TAIL_Q", "Q(a) = 1 + a·(this polynomial)", lambda p: tails[p][1]),
        ("NORMAL_TAIL_P", "P(a)", lambda p: tails[p][2]),
        ("ERFC_SLOPE", "erfc(a)·exp(a²) = Q/(slope·a·Q + P)", lambda p: erfcs[p][0]),
        ("ERFC_Q", "Q(a) = 1 + a·(this polynomial)", lambda p: erfcs[p][1]),
        ("ERFC_P", "P(a)", lambda p: erfcs[p][2]),
    ]
    log_formula = "log(1 + f), √½ ≤ 1 + f ≤ √2: f + f²·P(f); double: w + w³·P(w²), w = f/(1 + f/2)"
    turn_formula = "1/2π = Σ digit[k]·2^(p − k·p), for numbers of p bits; |digit| ≤ 1/2"
    # For these, 16-bit results use the coefficients of float32.
    wide_tables: list[tuple[str, str, Callable[[str], Fit]]] = [
        ("EXP2", "2^f = 1 + f·P(f), |f| ≤ 1/2", fit_exp2),
        ("LOG_NEAR_ONE", log_formula, fit_log_near_one),
        ("ARCTAN", "arctan z = z + z³·P(z²), |z| ≤ 1", fit_arctan),
        ("SINE", "sin r = r + r³·P(r²), |r| ≤ π/4", fit_sine),
        ("COSINE", "cos r = 1 + r²·P(r²), |r| ≤ π/4", fit_cosine),
        ("HALF_PI", "π/2 in parts", split_half_pi),
        ("TURN_DIGITS", turn_formula, compute_turn_digits),
        ("ERF_EXPONENT", "erf a = 1 − exp(−a − a·P(a)), until it rounds to 1", fit_erf_exponent),
        ("VERSINE", "1 − cos r = r²·P(r²), |r| ≤ π/4", fit_versine),
        ("EXPM1_MINUS_X", "exp r − 1 − r = r²/2 + r³·P(r), |r| ≤ ln 2/2", fit_expm1_minus_x),
        ("TANH_SHRINK", "a − tanh a = a³/4 + a³·P(a²), |a| ≤ 1", fit_tanh_shrink),
        ("LOG_NDTR", "log Φ(x) = P(x − 1), 0 ≤ x ≤ 1.5", fit_log_ndtr),
    ]
    header = (
        '"""Written by kernels/tools/fit_coefficients.py: do not edit. Constant terms first."""'
        "\n\n# fmt: off\nTable = dict[str, tuple[float, ...]]"
    )
    narrow_tables = [("EXP2_OF_FRACTION", "2^f = 1 + f·P(f), 0 ≤ f ≤ 1", fit_exp2_of_fraction)]
    saturation, numerator, denominator = fit_rational_tanh("half")
    tanh_tables = [
        ("TANH_SATURATION", "tanh x = x·(P(x²) + x⁴)/Q(x²), up to this |x|", lambda _: saturation),
        ("TANH_NUMERATOR", "P", lambda _: numerator),
        ("TANH_DENOMINATOR", "Q", lambda _: denominator),
    ]
    groups = (
        (tables, DTYPES),
        (wide_tables, ("single", "double")),
        (narrow_tables, ("bfloat16", "float16")),
        (tanh_tables, ("half",)),
        ([("EXP2_OF_GELU", "2^f = 1 + f·P(f), −0.546 ≤ f ≤ 1/2", fit_exp2_of_gelu)], ("single",)),
    )
    parts = [
        format_table(name, description, {key: fit(key) for key in keys})
        for group, keys in groups
        for name, description, fit in group
    ]
    OUTPUT.write_text("\n\n".join([header, *parts]) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
