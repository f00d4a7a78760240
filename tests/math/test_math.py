"""NumPy's and SciPy's functions as kernels: values, derivatives and special cases."""

import json
import math
from fractions import Fraction

import mpmath
import numpy as np
import pytest
import scipy.special

from fastact.accuracy.arithmetic import FLOAT64
from fastact.accuracy.functions import get_function_under_test
from fastact.accuracy.references import MATH
from fastact.accuracy.ulp import (
    DTYPES,
    bfloat16,
    compute_expected,
    compute_ulp_errors,
    get_compute_dtype,
    get_ulp_bound,
    get_underflow_threshold,
    restrict_to_domain,
    sample_inputs,
)

from ..support import (
    ROOT,
    assert_equal,
    assert_same_bits,
    assert_within_ulps,
    for_each_name_and_dtype,
    random_normal,
    wrap_for_backend,
)

inf, nan = np.inf, np.nan
F32, F64 = DTYPES[2:]
for_each_function = pytest.mark.parametrize("name", MATH)
# float16 is omitted: it uses the same code as bfloat16, over a narrower exponent range.
PRECISIONS = [np.dtype(bfloat16), F32, F64]
for_each_precision = pytest.mark.parametrize("dtype", PRECISIONS, ids=str)
for_each_wide_dtype = pytest.mark.parametrize("dtype", [F32, F64], ids=str)


def get_forms(api, name):
    """Return the function and its derivatives, keyed by the `form` of `compute_expected`."""
    f = wrap_for_backend(api, get_function_under_test(name))
    if name in MATH:
        return {"value": f, "grad": f.grad}
    return {
        "value": f,
        "grad": lambda a, b: f.backward(np.ones_like(a), a, b)[0],
        "b": lambda a, b: f.backward(np.ones_like(a), a, b)[1],
    }


def generate_inputs(dtype):
    x = sample_inputs(dtype, 240 if dtype == F64 else 40_000)  # mpmath is slow
    if dtype.itemsize == 2:
        return x
    info = np.finfo(dtype)
    subnormal = info.smallest_subnormal * np.array([1, 3, 1000, 2**22 + 1])
    overflow = np.outer([1, math.log(2)], info.maxexp + np.array([-1, -0.3, -1e-3, 0.3, 0.6, 9]))
    edges = np.concatenate([subnormal, overflow.ravel(), [0.4999, 0.5, 0.5001, 2.5, 1e-20]])
    return np.concatenate([x, edges.astype(dtype), -edges.astype(dtype)])


def assert_same_numbers(actual, expected):
    """Like `assert_equal`, but also compare the signs of zeros."""
    assert_equal(actual, expected)
    assert_equal(*(np.signbit(y.astype(float))[expected == 0] for y in (actual, expected)))


@for_each_name_and_dtype(MATH, PRECISIONS)
def test_value_and_derivative(api, name, dtype):
    x = (
        restrict_to_domain(MATH[name].domain, generate_inputs(dtype))
        if dtype == F64
        else generate_inputs(dtype)
    )
    for form, f in get_forms(api, name).items():
        assert_within_ulps(
            get_ulp_bound(form, dtype), f(x), compute_expected(name, form, x, dtype), dtype, x
        )


@for_each_precision
@for_each_function
def test_special_arguments(api, name, dtype):
    reference, f = MATH[name], get_forms(api, name)
    low, high = reference.domain
    x = np.array([nan, -nan, inf, -inf, 0.0, -0.0, low, high, low - 2.0**-7, low - 1e30, high + 1])
    with np.errstate(all="ignore"):
        value, derivative = (g(FLOAT64, x) for g in (reference.value, reference.derivative))
    assert_same_numbers(f["value"](x.astype(dtype)), value.astype(dtype))
    actual = f["grad"](x.astype(dtype)).astype(float)
    np.testing.assert_allclose(actual, derivative.astype(dtype).astype(float), rtol=3e-7)


@for_each_wide_dtype
def test_exact_results(api, dtype):
    info, x = (
        np.finfo(dtype),
        np.concatenate([generate_inputs(dtype), np.arange(-9, 9, 0.5, dtype)]),
    )
    with np.errstate(invalid="ignore"):
        for name in ("floor", "ceil", "trunc", "rint", "sqrt"):
            assert_same_numbers(get_forms(api, f"np.{name}")["value"](x), getattr(np, name)(x))
    integers = np.arange(info.minexp + 1, info.maxexp)
    assert_equal(
        get_forms(api, "np.exp2")["value"](integers.astype(dtype)), np.ldexp(1.0, integers)
    )
    integers = np.arange(info.minexp - info.nmant, info.maxexp)
    assert_equal(get_forms(api, "np.log2")["value"](np.ldexp(dtype.type(1), integers)), integers)
    assert_equal(get_forms(api, "np.log")["value"](np.ones(1, dtype)), [0])


def find_hardest_angles(dtype):
    """Return, for many binades, the float that is about the closest to a multiple of π/2."""
    info, angles = np.finfo(dtype), []
    with mpmath.workprec(1400):
        quarter = Fraction(int(mpmath.ldexp(mpmath.pi, 1299)), 2**1300)
    for exponent in range(-info.nmant, info.maxexp - info.nmant - 1, 1 if dtype == F32 else 7):
        quarters = Fraction(2) ** exponent / quarter
        angles.append(
            math.ldexp(quarters.limit_denominator(2 ** (info.nmant + 1)).denominator, exponent)
        )
    return np.array(angles, dtype)


@for_each_wide_dtype
@pytest.mark.parametrize("name", ["np.sin", "np.cos"])
def test_angles_near_multiples_of_a_quarter_turn(api, name, dtype):
    x = find_hardest_angles(dtype)
    x = np.concatenate([x, -x[::5]])
    expected = compute_expected(name, "value", x, dtype)
    assert abs(expected.value).min() < np.finfo(dtype).eps / 16
    assert_within_ulps(4, get_forms(api, name)["value"](x), expected, dtype, x)


@pytest.mark.parametrize("name", ["np.sin", "np.cos"])
def test_huge_angle_does_not_affect_other_lanes(api, name):
    f, x = get_forms(api, name)["value"], random_normal(200)
    mixed = np.where(np.arange(200) % 7 == 3, np.float32(1e30), x)
    assert_same_bits(f(mixed), np.where(mixed == x, f(x), f(mixed[3:4])))


def test_recorded_worst_inputs(api):
    results = json.loads((ROOT / "kernels" / "tools" / "accuracy.json").read_text(encoding="utf-8"))
    assert {record["name"] for record in results["math"]} == set(MATH)
    for record in results["math"]:
        name, form, dtype = record["name"], record["form"], np.dtype(record["dtype"])
        if dtype.itemsize > 2:  # test_value_and_derivative covers every 16-bit input
            x = np.array([record["x"]], dtype)
            actual = get_forms(api, name)[form](x)
            assert_within_ulps(
                get_ulp_bound(form, dtype), actual, compute_expected(name, form, x, dtype), dtype, x
            )


def generate_logaddexp_pairs(dtype, count):
    rng, a = np.random.default_rng(0), sample_inputs(get_compute_dtype(dtype), count).astype(float)
    gap = rng.uniform(0, 40, a.size)
    p, tiny = rng.uniform(0, 1, a.size), get_underflow_threshold(dtype) / 1024
    pairs = [
        (a, rng.permutation(a)),
        (a, a + rng.normal(0, 2, a.size)),
        (np.exp(-gap) * rng.uniform(-2, 2, a.size), -gap),  # a − b is rounded, and it matters
        (tiny * 2000 * (1 + p), math.log(tiny) - gap / 4),  # eᵇ is subnormal, and it matters
        (np.log(p), np.log1p(-p)),  # the result is almost 0
    ]
    return concatenate_finite_pairs(pairs, dtype)


def generate_power_pairs(dtype, count):
    rng, info = np.random.default_rng(0), np.finfo(get_compute_dtype(dtype))
    a = sample_inputs(info.dtype, count).astype(float)
    a = a[(a != 0) & (abs(a) != 1)]
    near_one = rng.uniform(0.5, 2, a.size)
    binades = rng.uniform(-1.1, 1.1, a.size) * info.maxexp
    pairs = [
        (abs(a), rng.normal(0, 2, a.size)),
        (abs(a), binades / np.log2(abs(a))),
        (near_one, binades / np.log2(near_one)),
        (a, rng.integers(-9, 10, a.size)),
    ]
    a, b = concatenate_finite_pairs(pairs, dtype)
    return a[a != 0], b[a != 0]


def concatenate_finite_pairs(pairs, dtype):
    with np.errstate(over="ignore"):
        a, b = np.concatenate(pairs, axis=1).astype(dtype)
    is_finite = np.isfinite(a) & np.isfinite(b)
    return a[is_finite], b[is_finite]


def measure_pair_errors(api, name, a, b):
    for form, f in get_forms(api, name).items():
        expected = compute_expected(name, form, a, a.dtype, b=b)
        yield form, compute_ulp_errors(f(a, b), expected, a.dtype)


def measure_logaddexp_errors(api, dtype, count):
    return measure_pair_errors(api, "np.logaddexp", *generate_logaddexp_pairs(dtype, count))


def measure_power_errors(api, dtype, count):
    """Yield the errors after subtracting the 2·|log₂ aᵇ| ULP of tolerance exception 6."""
    for form, f in get_forms(api, "np.power").items():
        a, b = generate_power_pairs(dtype, count)
        if form == "b":  # ∂/∂b needs a logarithm, and is a product that needs a finite aᵇ
            is_finite = (
                abs(compute_expected("np.power", "value", a, dtype, b=b).value)
                < np.finfo(get_compute_dtype(dtype)).max
            )
            a, b = abs(a[is_finite]), b[is_finite]
        binades = abs(b.astype(float) * np.log2(abs(a.astype(float))))
        errors = compute_ulp_errors(
            f(a, b), compute_expected("np.power", form, a, dtype, b=b), dtype
        )
        yield form, errors - (2 * np.minimum(binades, 1100) if dtype.itemsize > 2 else 0)


def measure_hypot_errors(api, dtype, count):
    rng, a = np.random.default_rng(0), sample_inputs(get_compute_dtype(dtype), count).astype(float)
    with np.errstate(over="ignore"):
        pairs = [(a, rng.permutation(a)), (a, a * rng.normal(0, 1, a.size))]
    a, b = concatenate_finite_pairs(pairs, dtype)
    is_origin = (a == 0) & (b == 0)
    return measure_pair_errors(api, "np.hypot", a[~is_origin], b[~is_origin])


def measure_xlogy_errors(api, dtype, count):
    rng, a = np.random.default_rng(0), sample_inputs(get_compute_dtype(dtype), count).astype(float)
    pairs = [(a, abs(a)), (rng.permutation(a), abs(a)), (a, rng.uniform(0.5, 2, a.size))]
    a, b = concatenate_finite_pairs(pairs, dtype)
    return measure_pair_errors(api, "special.xlogy", a[b > 0], b[b > 0])


@for_each_precision
@pytest.mark.parametrize(
    "measure",
    [measure_logaddexp_errors, measure_power_errors, measure_hypot_errors, measure_xlogy_errors],
)
def test_binary_values_and_derivatives(api, measure, dtype):
    for form, errors in measure(api, dtype, 160 if dtype == F64 else 20_000):
        assert errors.max() <= get_ulp_bound("value" if form == "value" else "grad", dtype), form


def for_each_name_and_dtype(numbers, dtype):
    return [grid.ravel().astype(dtype) for grid in np.meshgrid(numbers, numbers)]


@for_each_precision
def test_special_cases_of_power(api, dtype):
    magnitudes = [0.0, 0.25, 1, 2, 3, 2.5, 2.0**70, inf, nan]
    a, b = for_each_name_and_dtype(magnitudes + [-m for m in magnitudes], dtype)
    f = get_forms(api, "np.power")
    with np.errstate(all="ignore"):
        expected = np.array(
            [np.power(*pair) for pair in zip(a.astype(float), b.astype(float), strict=True)]
        )
        expected = expected.astype(dtype).astype(float)
    actual = f["value"](a, b).astype(float)
    exact = ~np.isfinite(expected) | (expected == 0) | (abs(expected) == 1)
    assert_same_numbers(actual[exact], expected[exact])
    np.testing.assert_allclose(
        actual, expected, rtol=1e-2 if dtype.itemsize == 2 else 1e-4, atol=1e-35
    )
    for form in ("grad", "b"):
        assert np.isnan(f[form](a, b)[np.isnan(expected)]).all()


@for_each_precision
def test_power_gradients_at_special_values_match_pytorch(api, dtype):
    table = [  # a, b, ∂/∂a, ∂/∂b
        (0, 0, 0, 0),
        (0, 0.5, inf, 0),
        (0, 1, 1, 0),
        (0, 2, 0, 0),
        (0, -1, -inf, -inf),
        (1, 0, 0, 0),
        (1, 3, 3, 0),
        (-1, 0, 0, nan),
        (-1, 2, -2, nan),
        (inf, 1, 1, inf),
        (-inf, 2, -inf, nan),
        (-inf, 3, inf, nan),
    ]
    a, b, base_gradient, exponent_gradient = np.array(table).T.astype(dtype)
    f = get_forms(api, "np.power")
    assert_equal(f["grad"](a, b), base_gradient)
    assert_equal(f["b"](a, b), exponent_gradient)


@for_each_precision
def test_special_cases_of_logaddexp(api, dtype):
    a, b = for_each_name_and_dtype([-inf, -3e38, 3e38, inf, nan], dtype)
    f = get_forms(api, "np.logaddexp")
    with np.errstate(all="ignore"):
        assert_equal(f["value"](a, b), np.logaddexp(a.astype(float), b.astype(float)))
        expected = np.select([a > b, a < b, a == b], [1, 0, 0.5], nan)
    tolerance = {"rtol": 2e-7, "atol": 0}
    np.testing.assert_allclose(f["grad"](a, b).astype(float), expected, **tolerance)
    np.testing.assert_allclose(f["b"](a, b).astype(float), 1 - expected, **tolerance)


@for_each_precision
def test_special_cases_of_hypot_and_xlogy(api, dtype):
    a, b = for_each_name_and_dtype([-inf, -1, -0.0, 0.0, 1, inf, nan], dtype)
    for name, function in (("np.hypot", np.hypot), ("special.xlogy", scipy.special.xlogy)):
        expected = function(a.astype(float), b.astype(float)).astype(dtype)
        assert_same_numbers(get_forms(api, name)["value"](a, b), expected)
    table = [  # a, b, and ∂/∂a and ∂/∂b of hypot and of xlogy
        (0, 0, nan, nan, -inf, 0),
        (0, 1, 0, 1, 0, 0),
        (0, -1, 0, -1, nan, 0),
        (1, 0, 1, 0, -inf, inf),
        (1, inf, 0, nan, inf, 0),
        (0, nan, nan, nan, nan, nan),
    ]
    a, b, *gradients = np.array(table).T.astype(dtype)
    forms = [(name, form) for name in ("np.hypot", "special.xlogy") for form in ("grad", "b")]
    for (name, form), expected in zip(forms, gradients, strict=True):
        assert_equal(get_forms(api, name)[form](a, b), expected)
