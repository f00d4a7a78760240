"""`f.grad.grad`: the bound and guarantees of docs/accuracy.md, and fused functions."""

import json
import pickle

import numpy as np
import pytest

import fastact as fa
from fastact.accuracy.arithmetic import FLOAT64, MPMATH
from fastact.accuracy.functions import get_function_under_test
from fastact.accuracy.references import ALL_REFERENCES, MATH, REFERENCES
from fastact.accuracy.second_references import SECOND_DERIVATIVES, zero
from fastact.accuracy.ulp import (
    DTYPES,
    compute_expected,
    get_ulp_bound,
    restrict_to_domain,
    sample_inputs,
)

from ..support import ROOT, assert_equal, assert_within_ulps

inf, nan = np.inf, np.nan
FORM, NAMES = "grad.grad", [*REFERENCES, *MATH]
RECORDS = json.loads((ROOT / "kernels" / "tools" / "accuracy.json").read_text("utf-8"))["second"]
BREAKPOINTS = [-3, -1, -0.5, 0, 0.5, 1, 3, 6, 10]
ZEROS = [0.707107, 0.92, 2**0.5, -(2**0.5), 1.42, 1.4906, -2.256, 2.39936, -2.39936]


def generate_inputs(name, dtype, count):
    """A sample, the breakpoints and zeros with their neighbors, and the recorded worst inputs."""
    worst = [r["x"] for r in RECORDS if (r["name"], r["dtype"]) == (name, dtype.name)]
    hard = np.array(BREAKPOINTS + ZEROS + worst).astype(dtype)
    x = np.concatenate([sample_inputs(dtype, count), hard, np.nextafter(hard, hard * 0)])
    return restrict_to_domain(ALL_REFERENCES[name].domain, x) if dtype.itemsize == 8 else x


def check_bound(name, dtype, wrap=lambda function: function, **parameters):
    x = generate_inputs(name, dtype, 48 if dtype.itemsize == 8 else 16_000)  # mpmath is slow
    actual = wrap(get_function_under_test(name)).grad.grad(x, **parameters)
    expected = compute_expected(name, FORM, x, dtype, **parameters)
    assert_within_ulps(get_ulp_bound(FORM, dtype), actual, expected, dtype, x)


@pytest.mark.parametrize("name", NAMES)
def test_reference_is_the_derivative_of_the_first_derivative(name):
    assert name in SECOND_DERIVATIVES, "add it to fastact/accuracy/second_references.py"
    reference, step = ALL_REFERENCES[name], MPMATH.number(2) ** -40
    for parameters in (reference.defaults, *reference.test_parameters[-1:]):
        parameters = {k: MPMATH.number(v) for k, v in (reference.defaults | parameters).items()}
        for x in restrict_to_domain(
            reference.domain, np.array([-400.3, -2.2, -0.4, 0.21, 0.9, 4.7])
        ):
            x = MPMATH.number(x)
            after, before = (
                reference.derivative(MPMATH, x + h, **parameters) for h in (step, -step)
            )
            expected = float((after - before) / (2 * step))
            actual = float(SECOND_DERIVATIVES[name](MPMATH, x, **parameters))
            assert actual == pytest.approx(expected, rel=1e-14, abs=1e-20)


def test_every_second_derivative_has_a_recorded_error():
    assert {record["name"] for record in RECORDS} == set(NAMES), "run kernels.tools.sweep_accuracy"


@pytest.mark.parametrize("name", NAMES)
def test_bound(name):
    """The 16-bit dtypes share their formulas, so each function takes one of them."""
    dtypes = [DTYPES[2], DTYPES[3], DTYPES[NAMES.index(name) % 2]]
    for dtype in dtypes[:1] if SECOND_DERIVATIVES[name] is zero else dtypes:
        check_bound(name, dtype)


@pytest.mark.parametrize("name", [name for name in REFERENCES if REFERENCES[name].test_parameters])
def test_bound_with_other_parameters(name):
    for parameters in REFERENCES[name].test_parameters:
        for dtype in DTYPES[2 : 3 if SECOND_DERIVATIVES[name] is zero else 4]:
            check_bound(name, dtype, **parameters)


@pytest.mark.parametrize("name", NAMES)
def test_infinity_yields_the_limit_and_nan_propagates(name):
    reference, actual = ALL_REFERENCES[name], get_function_under_test(name).grad.grad
    with np.errstate(all="ignore"):
        limits = SECOND_DERIVATIVES[name](FLOAT64, np.array([-1e30, 1e30]), **reference.defaults)
        expected = np.float32([nan, nan] if name in ("snake", "np.sin", "np.cos") else limits)
    actual = actual(np.float32([-inf, inf, nan]))
    np.testing.assert_allclose(actual, [*expected, nan], rtol=1e-7, atol=1e-40)


def test_fused_function_with_a_broadcast_parameter_and_a_changing_global():
    state = {"gain": 2.0}
    function = fa.fuse(lambda x, alpha=1.0: state["gain"] * x * np.sin(alpha * x))
    x, alpha = np.linspace(-3, 3, 7), np.array([[0.5], [2.0]])
    expected = 2 * alpha * np.cos(alpha * x) - alpha**2 * x * np.sin(alpha * x)
    for state["gain"] in (2.0, 2.0, 5.0):
        np.testing.assert_allclose(function.grad.grad(x, alpha), state["gain"] * expected, 1e-14)


@pytest.mark.parametrize(
    ("body", "x", "expected"),
    [
        (lambda x: 3 * x, [1, inf, nan], [0, 0, nan]),
        (lambda x: x * np.tanh(np.exp(x)), [200, -200], [0, 0]),  # saturation absorbs an overflow
        (lambda x: np.sqrt(fa.relu(x)), [-1, 4], [0, -1 / 32]),
        (lambda x: np.where(x > 0, np.log(x), x * x), [-1, 0, 2], [2, 2, -0.25]),
        (lambda x: fa.hard_swish(x) * x, [-1.5], [-0.5]),  # hard_swish′ is 0 there, but not f″
        (lambda x: abs(x) + np.clip(x, -1, 1), [-1, 0, 1], [0, 0, 0]),
        # The outer function's second derivative underflows, but its product with e²ˣ does not.
        (lambda x: np.log(1 + np.exp(x)), [60], [0]),
        (lambda x: np.arcsinh(np.exp(x)), [60], [0]),
        (lambda x: np.sqrt(np.exp(x)) * np.exp(-40), [80], [0.25]),
        (lambda x: np.exp(x) ** 0.25 * np.exp(-20), [80], [0.0625]),
    ],
)
def test_fused_special_values(body, x, expected):
    np.testing.assert_allclose(fa.fuse(body).grad.grad(np.float32(x)), expected, 1e-4, 3e-7)


@pytest.mark.parametrize(
    ("body", "x", "exact"),
    [
        (lambda x: fa.sigmoid(np.log(x)), 0, -2),
        (lambda x: np.sqrt(x) ** 4, 0, 2),
        (lambda x: np.cos(np.sqrt(x)), 0, 1 / 12),
        (lambda x: np.exp(2 * np.log(x)), 0, 2),
        (lambda x: np.log(np.exp(x)) ** 2, 100, 2),
        (lambda x: np.log(np.exp(x)) ** 2, -120, 2),
        (lambda x: x * x / (1 + 1 / np.sqrt(x)) ** 2 / x, 0, 2),
    ],
)
def test_indeterminate_form_is_correct_or_not_finite(body, x, exact):
    actual = fa.fuse(body).grad.grad(np.float32(x))
    assert not np.isfinite(actual) or actual == pytest.approx(exact, rel=1e-5)


def test_derivatives_in_a_fused_body():
    x = np.linspace(-4, 4, 9)
    expected = fa.mish.grad.grad(x)
    assert_equal(fa.fuse(lambda x: fa.mish.grad(x)).grad(x), expected)
    second = fa.fuse(lambda x: fa.mish.grad.grad(x))
    assert_equal(second(x), expected)
    with pytest.raises(TypeError, match="mish has no third derivative"):
        second.grad(x)


def test_function_with_a_reduction_is_rejected():
    with pytest.raises(TypeError, match=r"grad\.grad: .* has no elementwise derivative"):
        fa.fuse(lambda x: x / np.sum(x, axis=-1, keepdims=True)).grad.grad(np.ones(3))


@fa.fuse
def cube(x):
    return x**3


@pytest.mark.parametrize("function", [fa.gelu, fa.get("laplace"), cube], ids=str)
def test_pickle_and_docstring(function):
    second = function.grad.grad
    assert pickle.loads(pickle.dumps(second)) is second
    assert second.__doc__.startswith(f"{function.name}.grad.grad(x") and "f″(x)" in second.__doc__
    assert not hasattr(second, "grad")


def test_containers():
    pd, xr, da = map(pytest.importorskip, ["pandas", "xarray", "dask.array"])
    x = np.array([-1.0, 0.5, 2.0])
    expected = fa.tanh.grad.grad(x)
    for container in (pd.Series(x), xr.DataArray(x), da.from_array(x, 2), np.ma.array(x)):
        result = fa.tanh.grad.grad(container)
        assert type(result) is type(container)
        assert_equal(result, expected)


def test_newton_iteration_in_njit():
    numba = pytest.importorskip("numba")

    @numba.njit
    def find_minimum(x):
        for _ in range(8):
            x -= fa.silu.grad(x) / fa.silu.grad.grad(x)
        return x

    assert find_minimum(-1.0) == pytest.approx(-1.278464542761074, rel=1e-14)  # −1 − W(1/e)
