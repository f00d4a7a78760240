"""Elementwise and gated activations: the ULP bounds and exact guarantees of docs/accuracy.md."""

import csv
import json
import re
from functools import cache

import numpy as np
import pytest

import fastact as fa
from fastact.accuracy.references import GATES, REFERENCES
from fastact.accuracy.ulp import (
    DTYPES,
    Expected,
    compute_expected,
    get_compute_dtype,
    get_ulp_bound,
    get_underflow_threshold,
    sample_inputs,
)

from ..support import (
    ROOT,
    assert_equal,
    assert_within_ulps,
    for_each_activation,
    for_each_dtype,
    for_each_name_and_dtype,
    random_normal,
)

inf, nan = np.inf, np.nan


def generate_inputs(dtype, thorough=True):
    count = 480 if dtype.itemsize == 8 else 120_000  # mpmath is slow
    return sample_inputs(dtype, count if thorough else count // 4)


@cache
def compute_default_expected(name, form, dtype):
    return compute_expected(name, form, generate_inputs(dtype), dtype)


def generate_factors(x, seed):
    """Return grad_outputs or multipliers like x, over a wide range of magnitudes."""
    sizes = 2.0 ** np.random.default_rng(seed).integers(-6, 7, x.shape)
    return (random_normal(x.shape, float, seed, std=1) * sizes).astype(x.dtype)


@for_each_name_and_dtype(REFERENCES)
def test_value_grad_and_backward(api, name, dtype):
    f, x = api.get(name), generate_inputs(dtype)
    derivative, dy = compute_default_expected(name, "grad", dtype), generate_factors(x, 1)
    assert_within_ulps(
        get_ulp_bound("value", dtype),
        f(x),
        compute_default_expected(name, "value", dtype),
        dtype,
        x,
    )
    assert_within_ulps(get_ulp_bound("grad", dtype), f.grad(x), derivative, dtype, x)
    for form, actual in zip(("value", "grad"), f.value_and_grad(x), strict=True):
        assert_within_ulps(
            get_ulp_bound(form, dtype),
            actual,
            compute_default_expected(name, form, dtype),
            dtype,
            x,
        )
    # The bound applies where both factors are finite.
    is_finite = abs(derivative.value) <= np.finfo(get_compute_dtype(dtype)).max
    expected = Expected(*(part[is_finite] for part in derivative.scale_by(dy)))
    assert_within_ulps(
        get_ulp_bound("backward", dtype),
        f.backward(dy, x)[is_finite],
        expected,
        dtype,
        x[is_finite],
    )


@for_each_dtype
@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        (name, given)
        for name, reference in REFERENCES.items()
        for given in reference.test_parameters
    ],
    ids=str,
)
def test_other_parameters(api, name, parameters, dtype):
    f, x = api.get(name), generate_inputs(dtype, thorough=False)
    for form, function in (("value", f), ("grad", f.grad)):
        expected = compute_expected(name, form, x, dtype, **parameters)
        assert_within_ulps(
            get_ulp_bound(form, dtype), function(x, **parameters), expected, dtype, x
        )


@for_each_dtype
@pytest.mark.parametrize("name", [name for name, r in REFERENCES.items() if r.from_output])
def test_backward_from_output(api, name, dtype):
    f = api.get(name)
    y = f(generate_inputs(dtype))
    dy = generate_factors(y, 2)
    expected = compute_expected(name, "from_output", y, dtype).scale_by(dy)
    assert_within_ulps(
        get_ulp_bound("backward", dtype), f.backward_from_output(dy, y), expected, dtype, y
    )


def check_gated(api, name, gate_name, dtype, **options):
    f, gate = api.get(name), generate_inputs(dtype)
    value, derivative = (
        compute_default_expected(gate_name, form, dtype) for form in ("value", "grad")
    )
    up, dy = generate_factors(gate, 3), generate_factors(gate, 4)
    assert_within_ulps(
        get_ulp_bound("gated", dtype), f(gate, up, **options), value.scale_by(up), dtype, gate
    )
    dgate, dup = f.backward(dy, gate, up, **options)
    assert_within_ulps(
        get_ulp_bound("gated_backward", dtype),
        dgate,
        derivative.scale_by(up).scale_by(dy),
        dtype,
        gate,
    )
    assert_within_ulps(get_ulp_bound("gated_backward", dtype), dup, value.scale_by(dy), dtype, gate)


@for_each_name_and_dtype(GATES)
def test_gated(api, name, dtype):
    check_gated(api, name, GATES[name], dtype)


@for_each_dtype
def test_geglu_with_tanh(api, dtype):
    check_gated(api, "geglu", "gelu_tanh", dtype, approximate="tanh")


@pytest.mark.platforms
@for_each_dtype
def test_glu(api, dtype):
    b = generate_inputs(dtype)
    value, derivative = (
        compute_default_expected("sigmoid", form, dtype) for form in ("value", "grad")
    )
    a, dy = generate_factors(b, 5), generate_factors(b, 6)
    x = np.stack([a, b])
    assert_within_ulps(
        get_ulp_bound("gated", dtype), api.glu(x, axis=0)[0], value.scale_by(a), dtype, b
    )
    da, db = api.glu.backward(dy[None], x, dim=0)
    assert_within_ulps(get_ulp_bound("gated_backward", dtype), da, value.scale_by(dy), dtype, b)
    assert_within_ulps(
        get_ulp_bound("gated_backward", dtype), db, derivative.scale_by(a).scale_by(dy), dtype, b
    )


@for_each_activation
def test_grad_matches_finite_differences(api, name):
    f, h = api.get(name), 1e-6
    x = np.linspace(-8, 8, 641) + 0.0123  # avoids every breakpoint
    for parameters in ({}, *REFERENCES[name].test_parameters):
        if all(abs(value) > 0.1 and abs(value) < 10 for value in parameters.values()):
            derivative = (f(x + h, **parameters) - f(x - h, **parameters)) / (2 * h)
            np.testing.assert_allclose(f.grad(x, **parameters), derivative, rtol=1e-6, atol=1e-7)


def load_hard_inputs():
    with (ROOT / "tests/accuracy/hard_inputs.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("row", load_hard_inputs(), ids=lambda row: "-".join(row.values()))
def test_inputs_that_other_libraries_get_wrong(api, row):
    f = api.get(row["function"].replace("(approximate=tanh)", "_tanh"))
    dtype, expected = np.dtype(row["dtype"]), np.array([row["expected"]], float)
    x = np.array([row["x"]], float).astype(dtype)
    actual = (f.grad if row["form"] == "grad" else f)(x)
    if np.isfinite(x[0]):
        exact = Expected(expected, abs(expected), 0 * expected)
        # The tanh form of GELU rounds its argument, which costs 30 ULP in the tail.
        limit = (
            30
            if "tanh)" in row["function"] and row["form"] == "value"
            else get_ulp_bound(row["form"], dtype)
        )
        assert_within_ulps(limit, actual, exact, dtype, x)
    else:
        assert_equal(actual, expected)


@pytest.mark.parametrize(
    ("name", "x", "parameters"),
    [
        ("softplus", np.float64(-0.06792543471098622), {"beta": 0.35}),
        ("softplus", np.float32(-0.0013875823), {"beta": 11}),
        ("swish", np.float64(-91200), {"beta": 2**-7}),
        ("swish", np.float32(-11400), {"beta": 2**-7}),
        ("tanh_shrink", np.float32(1e-3), {}),
        ("tanh_shrink", np.float32(-0.1744049), {}),
        ("squareplus", np.float32(-1e6), {}),
        ("sqrt_softplus", np.float32(-150), {}),
    ],
)
def test_hard_inputs_and_parameters(api, name, x, parameters):
    x = np.array([x])
    expected = compute_expected(name, "value", x, x.dtype, **parameters)
    assert_within_ulps(4, api.get(name)(x, **parameters), expected, x.dtype, x)


def test_recorded_worst_inputs(api):
    """The inputs at which the exhaustive sweep found each largest error."""
    results = json.loads((ROOT / "kernels" / "tools" / "accuracy.json").read_text(encoding="utf-8"))
    records = [record for record in results["records"] if record["library"] == "fastact"]
    assert {record["name"] for record in records} == set(REFERENCES)
    for record in records:
        name, form, dtype = record["name"], record["form"], np.dtype(record["dtype"])
        f, x = api.get(name), np.array([record["x"]]).astype(dtype)
        joint, _, form = form.rpartition(" ")
        actual = (f.value_and_grad(x) if joint else (f(x), f.grad(x)))[form == "grad"]
        assert_within_ulps(
            get_ulp_bound(form, dtype), actual, compute_expected(name, form, x, dtype), dtype, x
        )


@pytest.mark.parametrize(
    ("name", "end"), [("silu", -708), ("mish", -708), ("gelu_tanh", -21.15), ("gelu", -37.6)]
)
def test_float64_near_left_tail_underflow(api, name, end):
    x, f = end * np.linspace(0.998, 1.002, 150), api.get(name)
    for form, actual in (("value", f(x)), ("grad", f.grad(x))):
        assert_within_ulps(
            get_ulp_bound(form, x.dtype),
            actual,
            compute_expected(name, form, x, x.dtype),
            x.dtype,
            x,
        )


@for_each_dtype
@for_each_activation
def test_infinity_yields_the_limit_and_nan_propagates(api, name, dtype):
    f, reference = api.get(name), REFERENCES[name]
    x, huge = np.array([-inf, inf, nan]).astype(dtype), np.array([-1e30, 1e30])
    for parameters in ({}, *reference.test_parameters):
        for form, function in (("value", f), ("grad", f.grad)):
            if (name, form) == ("snake", "grad"):  # it oscillates, and has no limit
                continue
            limit = compute_expected(name, form, huge, np.dtype(float), **parameters).value
            limit = np.where(abs(limit) > 1e10, np.copysign(inf, limit), limit)
            limit = np.where(abs(limit) < 1e-10, 0, limit).astype(float)
            assert_equal(function(x, **parameters), [*limit.astype(dtype), nan])
    assert_equal(f.value_and_grad(x), [f(x), f.grad(x)])
    one = np.ones(3, dtype)
    assert np.isnan(f.grad(x)[2])
    assert np.isnan(f.backward(one, x)[2])
    if reference.from_output:
        assert np.isnan(f.backward_from_output(one, x)[2])
    if name != "step":
        assert np.isnan(f.backward(x[2:], one[2:] * 0.75))


@pytest.mark.platforms
@for_each_dtype
def test_ranges_and_symmetry_are_exact(api, dtype):
    x = sample_inputs(dtype, 400_000)
    sigmoid, tanh = api.sigmoid(x).astype(float), api.tanh(x).astype(float)
    assert sigmoid.min() == 0 and sigmoid.max() == 1
    assert abs(tanh).max() == 1
    assert api.softplus(x).astype(float).min() == 0
    for odd in (api.tanh, api.softsign):
        assert_equal(odd(-x), -odd(x))
        assert np.signbit(odd(np.array([-0.0]).astype(dtype)).astype(float))


@for_each_activation
def test_documented_range(name):
    """The minimum and maximum equal the range's numeric ends, to their two decimals."""
    f, x = fa.get(name), np.append(np.linspace(-5, 5, 10_001), [-1e6, 1e6])
    y, ends = f(x), f.summary.range[1:-1].replace("−", "-").replace("∞", "inf").split(", ")
    for end, extremum in zip(ends, (y.min(), y.max()), strict=True):
        if re.fullmatch(r"-?[\d.]+", end):
            assert float(end) == pytest.approx(extremum, abs=0.005)
        elif end.endswith("inf"):
            assert abs(extremum) >= 1000


@for_each_dtype
def test_clipping_functions_are_exact(api, dtype):
    x = sample_inputs(dtype, 100_000)
    x = x[abs(x.astype(float)) >= get_underflow_threshold(dtype)]  # tests/cpu covers subnormals
    x_wide = x.astype(float)
    assert_equal(api.identity(x), x)
    assert_equal(api.relu(x), np.maximum(x_wide, 0))
    assert_equal(api.relu6(x), np.clip(x_wide, 0, 6))
    assert_equal(api.hard_tanh(x, -0.5, 2), np.clip(x_wide, -0.5, 2))
    ends = np.array([-3, 3]).astype(dtype)
    assert_equal(api.hard_sigmoid(ends), [0, 1])
    assert_equal(api.hard_swish(ends), [0, 3])


@pytest.mark.parametrize(
    ("name", "parameters", "x", "derivatives"),
    [
        ("relu", {}, [0], [0]),
        ("leaky_relu", {"negative_slope": 0.25}, [0], [0.25]),
        ("elu", {"alpha": 2}, [0], [2]),
        ("celu", {"alpha": 2}, [0], [1]),
        ("relu6", {}, [0, 6], [0, 0]),
        ("hard_tanh", {}, [-1, 1], [0, 0]),
        ("hard_sigmoid", {}, [-3, 3], [0, 0]),
        ("hard_swish", {}, [-3, 3], [0, 1]),
        ("hard_shrink", {}, [-0.5, 0.5], [0, 0]),
        ("soft_shrink", {}, [-0.5, 0.5], [0, 0]),
        ("threshold", {"threshold": 2}, [2], [0]),
    ],
)
@for_each_dtype
def test_derivatives_at_breakpoints_match_pytorch(api, name, parameters, x, derivatives, dtype):
    assert_equal(api.get(name).grad(np.array(x).astype(dtype), **parameters), derivatives)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        *((name, {}) for name in ("step", "relu", "relu6", "hard_tanh", "hard_sigmoid")),
        *((name, {}) for name in ("hard_swish", "squared_relu", "threshold")),
        *((name, {}) for name in ("sparse_plus", "sparse_sigmoid")),
        ("leaky_relu", {"negative_slope": 0}),
        ("linear", {"slope": 0}),
        ("elu", {"alpha": 0}),
        ("swish", {"scale": 0}),
    ],
)
def test_constant_segments_absorb_an_infinite_grad_output(api, name, parameters):
    dy, x = np.float32([inf, -inf]), np.float32([-4, -inf])
    assert_equal(api.get(name).backward(dy, x, **parameters), [0, 0])
    assert_equal(api.get(name)(x, **parameters), [-1, -1] if name == "hard_tanh" else [0, 0])


def test_snake_phase_is_accurate_where_alpha_times_x_is_exact(api):
    x = sample_inputs(np.float32, 8000)
    x = x[abs(x) < 1e38]
    derivative = compute_expected("snake", "grad", x, x.dtype)
    assert_within_ulps(
        8,
        api.snake.grad(x),
        derivative._replace(abs_tolerance=0 * derivative.abs_tolerance),
        x.dtype,
        x,
    )


@pytest.mark.platforms
def test_squareplus_with_zero_b_is_relu(api):
    x = np.float32([-3, -1e-30, 0, 1e-30, 3])
    assert_equal(api.squareplus(x, b=0), np.maximum(x, 0))
    assert_equal(api.squareplus.grad(x, b=0), x > 0)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("number", [65536.0, 65537])  # float16 and bfloat16 cannot represent them
def test_scalar_with_16_bit_array_uses_the_compute_dtype(api, number, dtype):
    x = np.array([-20, *np.linspace(-6, -1, 500)]).astype(dtype)
    value, derivative = (
        compute_expected("gelu", form, x, dtype).scale_by(number) for form in ("value", "grad")
    )
    assert_within_ulps(0.6, api.gelu.backward(number, x), derivative, dtype, x)
    assert_within_ulps(0.6, api.geglu(x, number), value, dtype, x)
    assert_within_ulps(
        0.6, api.geglu.backward(np.ones_like(x), x, number, wrt="gate"), derivative, dtype, x
    )
    y = api.sigmoid(x)
    derivative = compute_expected("sigmoid", "from_output", y, dtype).scale_by(number)
    assert_within_ulps(0.6, api.sigmoid.backward_from_output(number, y), derivative, dtype, y)


def test_parameters_outside_the_guaranteed_range(api):
    x = np.float32([-inf, -3e38, -2, 0, 2, 3e38, inf])
    np.testing.assert_allclose(api.swish(x, beta=0), x / 2, rtol=2e-7)
    assert_equal(api.hard_sigmoid(x, slope=0, offset=0.25), [0.25] * 7)
    ends = np.float32([-inf, inf])
    for tiny in (1e-37, 1e-44):
        assert_equal([api.swish(ends, tiny), api.softplus(ends, tiny)], [[0, inf]] * 2)
        assert_equal(api.softplus.grad(ends, tiny), [0, 1])
    for big in (1e10, 3e38):
        np.testing.assert_allclose(api.swish(x, beta=big), np.maximum(x, 0), rtol=1e-6)
        np.testing.assert_allclose(
            api.softplus(x, beta=big), np.maximum(x, 0), rtol=1e-6, atol=1e-9
        )
    np.testing.assert_allclose(api.softplus(x[2:5], beta=1e-20), np.log(2) * 1e20, rtol=1e-6)
    assert_equal(api.softplus.grad(np.float16([-1, 0, 1]), beta=3e38), [0, 0.5, 1])
    np.testing.assert_allclose(api.celu(x[2:], alpha=1e30), x[2:], rtol=1e-6)


@for_each_dtype
@pytest.mark.parametrize("weight_shape", [(), (1,), (5,), (3, 1, 1), (2, 1, 4, 1), (2, 3, 4, 5)])
def test_prelu(api, weight_shape, dtype):
    x, dy = random_normal((2, 3, 4, 5), dtype), random_normal((2, 3, 4, 5), dtype, seed=1)
    weight = random_normal(weight_shape, float, seed=2)
    x_wide, slope = x.astype(np.longdouble), weight.astype(get_compute_dtype(dtype))
    slope = np.where(x_wide > 0, 1, slope).astype(np.longdouble)
    exact = Expected(slope, abs(slope), 0 * slope)
    dx, dweight = api.prelu.backward(dy, x, weight)
    assert_within_ulps(
        get_ulp_bound("value", dtype), api.prelu(x, weight), exact.scale_by(x), dtype, x
    )
    assert_within_ulps(get_ulp_bound("grad", dtype), api.prelu.grad(x, weight), exact, dtype, x)
    assert_within_ulps(get_ulp_bound("backward", dtype), dx, exact.scale_by(dy), dtype, x)
    terms = np.minimum(x_wide, 0) * dy.astype(np.longdouble)
    axes = tuple(k for k, n in enumerate((1,) * (4 - weight.ndim) + weight_shape) if n == 1)
    total, size = (array.sum(axes).reshape(-1) for array in (terms, abs(terms)))
    assert np.shape(dweight) == weight_shape
    assert_within_ulps(
        2, np.ravel(dweight), Expected(total, size, 0 * size), get_compute_dtype(dtype), total
    )
