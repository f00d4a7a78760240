"""Array-valued parameters, derivatives with respect to parameters, and summed gradients."""

from functools import cache

import numpy as np
import pytest

import fastact as fa
from fastact.accuracy.arithmetic import FLOAT64
from fastact.accuracy.references import GATES, REFERENCES
from fastact.accuracy.ulp import (
    DTYPES,
    Expected,
    compute_expected,
    compute_ulp_errors,
    get_compute_dtype,
    get_ulp_bound,
    sample_inputs,
)

from ..support import (
    assert_equal,
    assert_within_ulps,
    for_each_dtype,
    random_normal,
    wrap_for_backend,
)

inf, nan = np.inf, np.nan
# float16 runs the same code as bfloat16, with a smaller exponent range.
for_each_precision = pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
for_each_wide_dtype = pytest.mark.parametrize("dtype", DTYPES[2:], ids=str)
LEARNABLE = ["swish", "snake", "xielu"]
NAMES = [name for name, reference in REFERENCES.items() if reference.parameter_derivatives]


@cache
def get_array_parameter_function(name):
    """Return the function, wrapped in `fa.fuse` if it accepts only a scalar parameter itself."""
    if name in LEARNABLE:
        return fa.get(name)
    bodies = {
        "alpha": lambda x, alpha=1.0: fa.get(name)(x, alpha),
        "beta": lambda x, beta=1.0: fa.get(name)(x, beta),
        "b": lambda x, b=1.0: fa.get(name)(x, b),
        "cap": lambda x, cap=1.0: fa.get(name)(x, cap),
    }
    return fa.fuse(bodies[next(iter(REFERENCES[name].defaults))])


def compute_all_outputs(api, name, x, parameters):
    f = wrap_for_backend(api, get_array_parameter_function(name))
    derivatives = f.backward(np.ones_like(x), x, **parameters, wrt=("x", *parameters))
    outputs = f(x, **parameters), *derivatives
    return dict(zip(["value", "grad", *parameters], outputs, strict=True))


def tile_parameters(name, parameter_sets, x):
    """Return parameter arrays of the shape of `x`, whose elements cycle through the sets."""
    dtype = get_compute_dtype(x.dtype)
    return {
        key: np.resize([item.get(key, default) for item in parameter_sets], x.shape).astype(dtype)
        for key, default in REFERENCES[name].defaults.items()
    }


def create_inputs(dtype):
    return sample_inputs(dtype, 320 if dtype.itemsize == 8 else 60_000)  # mpmath is slow


def check_all_outputs(api, name, x, parameters):
    for output, actual in compute_all_outputs(api, name, x, parameters).items():
        assert actual.dtype == parameters.get(output, x).dtype
        max_ulps = get_ulp_bound("value" if output == "value" else "grad", x.dtype)
        expected = compute_expected(name, output, x, x.dtype, **parameters)
        assert compute_ulp_errors(actual, expected, x.dtype).max() <= max_ulps, output


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, dtype) for name in NAMES for dtype in DTYPES[1 if name in LEARNABLE else 2 :]],
    ids=str,
)
def test_value_and_every_derivative(api, name, dtype):
    x = create_inputs(dtype)
    check_all_outputs(
        api, name, x, tile_parameters(name, [{}, *REFERENCES[name].test_parameters], x)
    )


@for_each_precision
@pytest.mark.parametrize("name", LEARNABLE)
def test_parameters_of_zero(api, name, dtype):
    x, keys = create_inputs(dtype)[::5], REFERENCES[name].defaults
    x = x[abs(x.astype(float)) < 1e15]  # so that x² is finite, which a scale of 0 multiplies
    parameter_sets = [{}, dict.fromkeys(keys, 0), *({key: 0} for key in keys)]
    check_all_outputs(api, name, x, tile_parameters(name, parameter_sets, x))


@pytest.mark.parametrize("name", NAMES)
def test_reference_derivatives_match_finite_differences(name):
    x, h, reference = np.linspace(-8, 8, 65) + 0.0123, 1e-6, REFERENCES[name]
    parameters = {key: 1.1 * value for key, value in reference.defaults.items()}
    for key, exact_derivative in reference.parameter_derivatives.items():
        above, below = (
            reference.value(FLOAT64, x, **parameters | {key: parameters[key] + step})
            for step in (h, -h)
        )
        derivative = (above - below) / (2 * h)
        np.testing.assert_allclose(
            exact_derivative(FLOAT64, x, **parameters), derivative, atol=1e-7
        )


@for_each_wide_dtype
@pytest.mark.parametrize(
    ("name", "parameters", "limits"),  # at −∞ and ∞, for each output that has them
    [
        ("squareplus", {}, {"b": [0, 0]}),
        ("softcap", {}, {"cap": [-1, 1]}),
        ("softcap", {"cap": 2.0**-110}, {"value": [-(2.0**-110), 2.0**-110], "grad": [0, 0]}),
        ("snake", {"alpha": 0}, {"value": [-inf, inf], "grad": [1, 1], "alpha": [inf, inf]}),
        ("xielu", {}, {"alpha_n": [inf, 0]}),
        ("xielu", {"alpha_p": 0, "alpha_n": 0.5}, {"value": [-0.5, inf], "grad": [0, 0.5]}),
        ("elu", {}, {"alpha": [-1, 0]}),
        ("celu", {}, {"alpha": [-1, 0]}),
        ("softplus", {}, {"beta": [0, 0]}),
        ("swish", {}, {"beta": [0, 0], "scale": [0, inf]}),
    ],
)
def test_infinity_returns_the_limit_and_nan_propagates(api, name, parameters, limits, dtype):
    x = np.array([-inf, inf, nan]).astype(dtype)
    for output, actual in compute_all_outputs(
        api, name, x, tile_parameters(name, [parameters], x)
    ).items():
        assert np.isnan(actual[2])
        if output in limits:
            assert_equal(actual[:2], limits[output])


def assert_summed(max_ulps, actual, terms, shape, dtype):
    """Measure the error in ULP of the sum of the terms' magnitudes."""
    full = (1,) * (terms.value.ndim - len(shape)) + shape
    axes = tuple(axis for axis, length in enumerate(full) if length == 1)
    total = Expected(*(part.sum(axes).reshape(-1) for part in terms))
    assert np.shape(actual) == shape
    assert compute_ulp_errors(np.ravel(actual), total, dtype).max() <= max_ulps


def compute_broadcast_expected(name, output, x, dtype, **parameters):
    """`compute_expected`, for operands that broadcast."""
    x, *arrays = np.broadcast_arrays(x, *parameters.values())
    flat = {key: array.ravel() for key, array in zip(parameters, arrays, strict=True)}
    expected = compute_expected(name, output, x.ravel(), dtype, **flat)
    return Expected(*(part.reshape(x.shape) for part in expected))


@pytest.mark.parametrize("dtype", [DTYPES[0], DTYPES[2]], ids=str)
@pytest.mark.parametrize("name", LEARNABLE)
def test_a_parameter_gradient_is_summed_to_its_shape(api, name, dtype):
    x, dy = (random_normal((7, 5, 37), dtype, seed) for seed in range(2))
    f = api.get(name)
    shapes = dict(zip(REFERENCES[name].defaults, [(5, 1), (37,), ()], strict=False))
    parameters = {
        key: np.asarray(1 + random_normal(shape, std=0.2)) for key, shape in shapes.items()
    }
    expected = compute_broadcast_expected(name, "value", x, dtype, **parameters)
    assert_within_ulps(get_ulp_bound("value", dtype), f(x, **parameters), expected, dtype, x)
    dx, *gradients = f.backward(dy, x, **parameters, wrt=("x", *parameters))
    derivative = compute_broadcast_expected(name, "grad", x, dtype, **parameters)
    assert_within_ulps(get_ulp_bound("backward", dtype), dx, derivative.scale_by(dy), dtype, x)
    for (key, shape), actual in zip(shapes.items(), gradients, strict=True):
        terms = compute_broadcast_expected(name, key, x, dtype, **parameters).scale_by(dy)
        assert actual.dtype == np.float32
        assert_summed(get_ulp_bound("backward", dtype), actual, terms, shape, dtype)


def test_swish_learns_its_beta(api):
    x, true_beta, beta = (
        random_normal((200, 3)),
        np.float32([0.5, 1.3, 1.702]),
        np.ones(3, np.float32),
    )
    y = x / (1 + np.exp(-true_beta * x))
    for _ in range(60):
        dy = (api.swish(x, beta) - y) / len(x)
        beta -= 4 * api.swish.backward(dy, x, beta, wrt="beta") * beta**3
    np.testing.assert_allclose(beta, true_beta, rtol=1e-3)


@pytest.mark.platforms
@for_each_dtype
def test_prelu_dweight_has_the_compute_dtype_unless_the_weight_is_16_bit(api, dtype):
    ones = np.ones((300, 300), dtype)
    dx, dweight = api.prelu.backward(ones, -ones, np.float32([0.25]))
    assert (dx.dtype, dweight.dtype) == (dtype, get_compute_dtype(dtype))
    assert_equal(dweight, [-90_000])
    assert api.prelu.backward(ones, -ones, ones[0])[1].dtype == dtype


@pytest.mark.parametrize("dtype", [DTYPES[0], DTYPES[2]], ids=str)
@pytest.mark.parametrize("shapes", [((4, 1, 37), (9, 37)), ((4, 9, 37), ())], ids=str)
@pytest.mark.parametrize("name", GATES)
def test_gated_gradients_are_summed_over_broadcasts(api, name, shapes, dtype):
    gate, up = (random_normal(shape, dtype, seed) for seed, shape in enumerate(shapes))
    dy = random_normal((4, 9, 37), dtype, seed=2)
    value, derivative = (
        compute_expected(GATES[name], output, gate, dtype) for output in ("value", "grad")
    )
    gradients = api.get(name).backward(dy, gate, up)
    terms = derivative.scale_by(up).scale_by(dy), value.scale_by(dy)
    for actual, expected, shape in zip(gradients, terms, shapes, strict=True):
        assert actual.dtype == dtype
        assert_summed(get_ulp_bound("gated_backward", dtype), actual, expected, shape, dtype)
