"""fastact.special against SciPy, and against SciPy's own installed tests."""

import copy
import inspect
import pickle
import sys

import astropy.table
import astropy.units
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
import scipy.special
import xarray as xr
from numpy.testing import assert_allclose

import fastact as fa
from fastact import special
from fastact.accuracy.ulp import bfloat16

from ..support import random_normal, run_python

for_each_ufunc = pytest.mark.parametrize("name", ["expit", "log_expit", "softplus", "logit"])
for_each_row_function = pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
X = random_normal((3, 4), float)
# These expect subnormal results, which fastact may flush to 0.
EXPECTED_FAILURES = {"TestLogExpit::test_basic_float32", "TestLogExpit::test_basic_float64"}


def test_scipy_test_suite():
    pytest.importorskip("scipy.special.tests.test_logsumexp")
    stdout = run_python("""
        import os, types, pytest, scipy.special
        from fastact import special
        from scipy.special.tests import test_basic, test_logit, test_logsumexp, test_ndtr

        class SubstitutePlugin:
            def pytest_runtest_setup(self, item):
                replacements = {name: getattr(special, name) for name in special.__all__}
                module = types.SimpleNamespace(**vars(scipy.special) | replacements)
                vars(item.module).update(replacements, special=module, sc=module, cephes=module)
            def pytest_runtest_logreport(self, report):
                if report.when == "call":
                    print("outcome", report.outcome, report.nodeid.partition("::")[2])

        erf_tests = [f"TestCephes::test_{name}" for name in ("erf", "erf_symmetry", "erfc")]
        erf_tests += [f"TestErf::test_{name}" for name in ("erf", "erf_nan_inf", "erfc_nan_inf")]
        erf_tests += ["TestErf::test_erfc_consistent"]
        selection = {
            test_basic: ["TestSoftplus", *erf_tests],
            test_ndtr: ["test_ndtr"],
            test_logit: ["TestLogit", "TestExpit", "TestLogExpit"],
            test_logsumexp: ["TestLogSumExp", "TestSoftmax", "TestLogSoftmax"],
        }
        nodes = [f"{m.__file__}::{name}" for m, names in selection.items() for name in names]
        skip_complex = "not gh22601"
        options = ["-p", "no:terminal", "-p", "no:cacheprovider", "-p", "no:benchmark"]
        # Use SciPy's fixtures and not this project's config, wherever SciPy is installed.
        options += ["-c", os.devnull, "--confcutdir", scipy.__path__[0]]
        pytest.main([*nodes, "-k", skip_complex, *options], [SubstitutePlugin()])
    """)
    outcomes = [line.split()[1:3] for line in stdout.splitlines() if line.startswith("outcome")]
    assert {test for outcome, test in outcomes if outcome == "failed"} == EXPECTED_FAILURES
    assert sum(outcome == "passed" for outcome, _ in outcomes) > 80


def test_log_expit_differs_only_for_subnormal_results():
    for dtype, rtol in [(np.float32, 5e-7), (np.float64, 1e-15)]:
        x = np.linspace(-800, 800, 5000, dtype=dtype)
        tiny = 1024 * np.finfo(dtype).smallest_normal
        assert_allclose(special.log_expit(x), scipy.special.log_expit(x), rtol, tiny)


def assert_like_scipy(name, call):
    actual, expected = call(getattr(special, name)), call(getattr(scipy.special, name))
    assert type(actual) is type(expected)
    assert_allclose(
        actual, expected, 100 * np.finfo(np.asarray(actual).dtype).eps, 1e-15, strict=True
    )


@for_each_ufunc
@pytest.mark.parametrize(
    "call",
    [
        lambda f: f(0.5),
        lambda f: f([1, 2]),
        lambda f: f(pd.DataFrame(X)),
        lambda f: f(pd.Series(X[0], dtype=np.longdouble)),
        lambda f: f(pd.Series(X[0]), out=np.zeros(4)),
        lambda f: f(xr.DataArray(X), out=np.zeros((3, 4))),
        lambda f: f(X, dtype=np.float32),
        lambda f: f([1, 2], dtype="f4"),
        lambda f: f(X, out=(np.zeros((3, 4)),)),
        lambda f: f(X, out=np.zeros((2, 3, 4), np.float32)),
        lambda f: f(X.astype(np.longdouble)),
        lambda f: f(X, dtype=np.longdouble),
        lambda f: f(X, order="F"),
    ],
)
def test_ufunc_arguments(name, call):
    assert_like_scipy(name, call)


@for_each_ufunc
def test_where(name):
    # SciPy 1.17's own expit and log_expit write to the wrong elements when given `where`.
    f, full = getattr(special, name), getattr(scipy.special, name)(X)
    assert_allclose(f(X, out=np.ones((3, 4)), where=X[0] > 0), np.where(X[0] > 0, full, 1))
    assert_allclose(f(y := X.copy(), out=y, where=X > 0), np.where(X > 0, full, X))
    assert_allclose(f(X[0], where=X > 0)[0, X[0] > 0], full[0, X[0] > 0])


def test_positional_and_incompatible_out():
    out = np.zeros_like(X)
    assert special.expit(X, out) is out and out.all()
    with pytest.raises(TypeError, match="expit: out must"):
        special.expit(X, np.zeros((3, 4), int))
    with pytest.raises(ValueError, match="expit: out must"):
        special.expit(X, np.zeros(4, np.float32))


@for_each_row_function
@pytest.mark.parametrize(
    "call",
    [
        lambda f: f(X),
        lambda f: f(X, 0),
        lambda f: f(X.astype(np.float32), axis=(0, 1)),
        lambda f: f(pd.DataFrame(X), axis=1),
        lambda f: f(X + 1j),
        lambda f: f([1j, 2]),
        lambda f: f(X.astype(np.longdouble), -1),
    ],
)
def test_row_arguments(name, call):
    assert_like_scipy(name, call)


@pytest.mark.parametrize("dtype, rtol", [(np.float32, 5e-7), (np.float64, 5e-14)])
def test_error_functions_and_logit_on_a_grid(dtype, rtol):
    line, unit = np.linspace(-9, 9, 2001, dtype=dtype), np.linspace(-0.1, 1.1, 2001, dtype=dtype)
    for name, x in [("erf", line), ("erfc", line), ("ndtr", line), ("logit", unit)]:
        expected = getattr(scipy.special, name)(x.astype(float))
        assert_allclose(getattr(special, name)(x), expected, rtol, 1e-34)


@pytest.mark.parametrize("return_sign", [False, True])
@pytest.mark.parametrize(
    "a, b, options",
    [
        (X, X[::-1], {}),
        (X, X[0], {"axis": 1}),
        (X, X[:, :1], {"axis": 1, "keepdims": True}),
        (X[0], X, {"axis": 0}),
        (random_normal((2, 3, 1), float), X, {"axis": (0, 2)}),
        (X.astype("f4"), -2, {"axis": -1}),
        (2, X[0].astype("f4"), {}),
        (2.0, 3.0, {"keepdims": True}),
        (2.0, 3.0, {}),
        (pd.DataFrame(X), X > 0, {"axis": 1}),
        ([1, 2], [2, -1], {}),
        (X, None, {"axis": 0}),
        (X, X + 1j, {}),
    ],
)
def test_weights(a, b, options, return_sign):
    assert_like_scipy("logsumexp", lambda f: f(a, b=b, return_sign=return_sign, **options))


def test_weights_with_special_values():
    values, weights = [-np.inf, 0, 2, np.inf, np.nan], [-2, 0, 1, 2, np.nan]
    a, b = np.reshape(np.meshgrid(values, values, weights, weights), (2, 2, -1))
    with np.errstate(all="ignore"):
        total = np.where(b == 0, 0, b * np.exp(a)).sum(0)
        expected = np.log(abs(total)), np.sign(total)
    assert_allclose(special.logsumexp(a, 0, b, return_sign=True), expected, 1e-15, 1e-15)
    assert_allclose(
        special.logsumexp(a.T.copy(), 1, b.T.copy(), False, True), expected, 1e-15, 1e-15
    )


def test_weights_keep_small_terms():
    assert special.logsumexp([0, -40], b=[1, -1]) == pytest.approx(-np.exp(-40), 1e-14, 0)
    a, b = np.float32([0, -110]), np.float32([1e-30, 1e30])
    assert special.logsumexp(a, b=b) == pytest.approx(np.log(1e30) - 110, 1e-6)
    assert special.logsumexp(np.ma.masked_invalid([0, np.nan]), b=[1, 5]) == 0


@pytest.mark.parametrize("name", special.__all__)
def test_inside_a_fused_body(name):
    options = {"axis": -1} if name in ("softmax", "log_softmax", "logsumexp") else {}
    x = scipy.special.expit(X)
    fused = fa.fuse(lambda x: 2 * getattr(special, name)(x, **options))
    assert_allclose(fused(x), 2 * getattr(scipy.special, name)(x, **options), 1e-14)


def test_weights_inside_a_fused_body():
    def body(a, b, use_scipy=False):
        logsumexp = (scipy.special if use_scipy else special).logsumexp
        log_magnitude, sign = logsumexp(a, -1, b, keepdims=True, return_sign=True)
        return a * sign - log_magnitude

    fused, b, step = fa.fuse(body), X[0], 1e-6 * np.eye(4)
    assert_allclose(fused(X, b), body(X, b, True), 1e-13)
    derivatives = [(body(X, b + h, True) - body(X, b - h, True)).sum() / 2e-6 for h in step]
    assert_allclose(fused.backward(np.ones((3, 4)), X, b, wrt="b"), derivatives, 1e-6)


@for_each_row_function
def test_signatures(name):
    actual, expected = (
        inspect.signature(getattr(module, name)) for module in (special, scipy.special)
    )
    parameters = [
        [(p.name, p.kind, p.default) for p in s.parameters.values()] for s in (actual, expected)
    ]
    assert parameters[0] == parameters[1]


def test_only_the_fallback_needs_scipy(monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy.special", None)
    assert special.expit(np.float16(0)).dtype == np.float16
    assert special.logsumexp(0, b=-1, return_sign=True) == (0, -1)
    assert special.logsumexp(1.0, keepdims=True).shape == (1,)
    with pytest.raises(TypeError, match="must be a dense array of real numbers"):
        special.softmax(["a"])
    with pytest.raises(ImportError, match=r"logsumexp: .* SciPy is not installed"):
        special.logsumexp(X, b=2j)


class ArraySubclass(np.ndarray):
    pass


class SeriesSubclass(pd.Series):
    @property
    def _constructor(self):
        return SeriesSubclass


class WithArrayWrap:
    def __init__(self, values):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        return self.values

    def __array_wrap__(self, values, context=None, return_scalar=False):
        return WithArrayWrap(values)


class WithArrayUfunc(WithArrayWrap):
    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        return WithArrayUfunc(ufunc(*(getattr(x, "values", x) for x in inputs), **kwargs))


PERCENT = astropy.units.percent
CONTAINERS = {
    "quantity": lambda x: x * PERCENT,
    "quantity in xarray": lambda x: xr.DataArray(x * PERCENT),
    "column": astropy.table.Column,
    "polars": lambda x: pl.Series([*x, None]),
    "dask series": lambda x: dd.from_pandas(pd.Series(x), 2),
    "dask frame": lambda x: dd.from_pandas(pd.DataFrame({"x": x}), 2),
    "index": pd.Index,
    "extension array": lambda x: pd.array([*x, None]),
    "nullable series": lambda x: pd.Series([*x, None], dtype="Float64"),
    "arrow series": lambda x: pd.Series([*x, None], dtype="float64[pyarrow]"),
    "sparse series": lambda x: pd.Series(x, dtype="Sparse[float]"),
    "sparse frame": lambda x: pd.DataFrame({"x": x}, dtype="Sparse[float]"),
    "array subclass": lambda x: x.view(ArraySubclass),
    "series subclass": SeriesSubclass,
    "__array_wrap__": WithArrayWrap,
    "__array_ufunc__": WithArrayUfunc,
    "range": lambda x: range(3),
}


@pytest.mark.filterwarnings("ignore:invalid value")  # SciPy also computes the masked NA entries
@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize(
    "name, keywords", [*((name, {}) for name in special.__all__), ("expit", {"dtype": "f4"})]
)
def test_result_type_matches_scipy(container, name, keywords):
    x = CONTAINERS[container](50 * X[0])
    try:
        expected = getattr(scipy.special, name)(x, **keywords)
    except TypeError:
        with pytest.raises(TypeError):
            getattr(special, name)(x, **keywords)
        return
    actual = getattr(special, name)(x, **keywords)
    assert type(actual) is type(expected)
    assert getattr(actual, "dtype", None) == getattr(expected, "dtype", None)
    assert_allclose(np.asarray(actual), np.asarray(expected), 1e-6, 1e-15)


def test_units_are_converted_and_not_dropped():
    assert_allclose(special.softplus([50.0] * PERCENT).value, 0.97408, 1e-5)
    inside_dask = da.from_array([50.0] * PERCENT, asarray=False)
    assert_allclose(special.softplus(inside_dask).compute(), 0.97408, 1e-5)
    out = special.softplus(np.array([0.5]), out=[0.0] * PERCENT)
    assert_allclose(out.to_value(PERCENT), 97.408, 1e-5)


def test_masked_out_of_another_dtype_receives_the_mask():
    out = np.ma.array(np.float32([9, 9]), mask=[True, False])
    assert special.expit(np.ma.array([0.0, 0], mask=[False, True]), out).tolist() == [0.5, None]


def test_softmax_respects_the_mask_of_a_subclass():
    column = astropy.table.MaskedColumn([0.0, 50, 0], mask=[False, True, False])
    assert special.softmax(column).tolist() == [0.5, None, 0.5]


def test_supported_containers_need_no_scipy(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setitem(sys.modules, "scipy.special", None)
    half = np.zeros(2, np.float16)
    lazy = da.from_array(half)
    tensor = torch.zeros(2, dtype=torch.bfloat16)
    for x in (pd.Series(half), xr.DataArray(lazy), lazy, np.ma.array(half), tensor, bfloat16(0)):
        y = special.expit(x)
        assert type(y) is type(x) and y.dtype == x.dtype
    out = np.ones(2).view(ArraySubclass)
    assert special.expit(out * 0, out, where=[True, False]).tolist() == [0.5, 1]


@pytest.mark.parametrize("name", ["expit", "log_expit"])
def test_pandas_apply_makes_one_call_per_column(name, monkeypatch):
    f, calls = getattr(special, name), []
    frame = pd.DataFrame(X).astype({0: "Float64", 1: "float32"})
    pd.testing.assert_frame_equal(frame.apply(f), frame.apply(getattr(scipy.special, name)))
    function = f._function
    monkeypatch.setattr(f, "_function", lambda x: calls.append(x) or function(x))
    assert_allclose(frame[2].apply(f), getattr(scipy.special, name)(X[:, 2]))
    assert len(calls) == 1


def test_expit_pickles_by_name_and_has_a_signature():
    assert pickle.loads(pickle.dumps(special.expit)) is special.expit
    assert copy.deepcopy(special.expit) is special.expit
    assert list(inspect.signature(special.expit).parameters) == ["x", "out", "kwargs"]
    assert da.zeros(2).map_blocks(special.expit).compute().tolist() == [0.5, 0.5]
