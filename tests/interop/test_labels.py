"""Label alignment in pandas and xarray, and the dtypes and variables of the outputs."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal, assert_series_equal

import fastact as fa

from ..support import assert_same_bits, random_normal
from .container_cases import for_each_case

NAN = np.nan
LEVELS = pd.MultiIndex.from_product([[0, 1], [0, 1]], names=["a", "b"])
SERIES = pd.Series([1.0, 2, 3, 4], LEVELS)
# Both keep each label's value. The second has the index tuples of SERIES, with swapped level names.
for_each_level_swap = pytest.mark.parametrize(
    "swap", [lambda s: s.swaplevel(), lambda s: s.swaplevel().sort_index()], ids=["rows", "tuples"]
)


def to_xarray(series):
    coords = xr.Coordinates.from_pandas_multiindex(series.index, "z")
    return xr.DataArray(series.to_numpy(copy=True), coords, "z")


@pytest.fixture(params=["index", "columns", "xarray"])
def wrap(request):
    return {"index": pd.Series.copy, "columns": lambda s: s.to_frame().T, "xarray": to_xarray}[
        request.param
    ]


def flatten(result):
    return np.ravel(result).tolist()


@for_each_level_swap
def test_levels_are_matched_by_name(wrap, swap):
    x, other = wrap(SERIES), wrap(swap(SERIES))
    assert flatten(fa.reglu(x, other)) == [1, 4, 9, 16]
    assert flatten(fa.softmax(x, mask=wrap(swap(SERIES == 2)))) == [0, 1, 0, 0]
    assert flatten(fa.softmax.backward(other, x)) == flatten(fa.softmax.backward(x, x))
    dx, dweight = fa.prelu.backward(1.0, -x, other)
    assert flatten(dx) == [1, 2, 3, 4] and flatten(dweight) == flatten(-other)


def test_out_is_matched_by_level_name(wrap):
    out = wrap(SERIES.swaplevel() * 0)
    assert flatten(fa.relu(wrap(SERIES), out=out)) == [1, 2, 3, 4]
    with pytest.raises(ValueError, match="relu: out must have the result's labels"):
        fa.relu(wrap(SERIES), out=wrap(SERIES.swaplevel().sort_index()))


def test_a_weight_gradient_is_written_in_the_order_of_the_weight(wrap):
    weight = wrap(SERIES[::-1])
    for out in (weight * 0, np.zeros(weight.shape)):
        assert fa.prelu.backward(1.0, wrap(-SERIES), weight, out=(None, out))[1] is out
        assert flatten(out) == [-4, -3, -2, -1]
    with pytest.raises(TypeError, match="out must have dtype float64"):
        fa.prelu.backward(1.0, wrap(-SERIES), weight, out=(None, np.zeros(weight.shape, int)))


def test_an_operand_broadcasts_along_its_missing_levels(wrap):
    levels = pd.MultiIndex.from_product([[0, 1]] * 3, names=list("abc"))
    x = wrap(pd.Series(-np.arange(8.0), levels))
    weight = SERIES.rename_axis(["c", "a"])
    dx, dweight = fa.prelu.backward(1.0, x, wrap(weight))
    assert flatten(dx) == [1, 3, 1, 3, 2, 4, 2, 4] and flatten(dweight) == [-2, -10, -4, -12]
    assert flatten(fa.softmax(x * 0, mask=wrap(weight == 3))) == [0, 0.5, 0, 0.5, 0, 0, 0, 0]
    with pytest.raises(ValueError, match="mask must have index levels among"):
        fa.softmax(wrap(SERIES), mask=wrap(SERIES.rename_axis(["b", "c"]) > 1))


def test_the_gradient_of_a_reordered_weight_stays_lazy():
    weight = to_xarray(SERIES[::-1])
    _, dweight = fa.prelu.backward(1.0, to_xarray(-SERIES[:3]).chunk(2), weight)
    assert dweight.chunks and flatten(dweight.compute()) == [0, -3, -2, -1]


@pytest.mark.parametrize(
    "other",
    [
        SERIES.swaplevel()[:3],
        pd.Series([10.0, 20, 30], pd.Index([1, 0, 5], name="b")),
        pd.Series([10.0], pd.Index([1], name="a")),
        SERIES.rename_axis(["b", "c"])[::-1],
        SERIES.rename_axis(["c", "d"]),
    ],
)
def test_levels_join_as_in_pandas(other):
    assert_series_equal(fa.reglu(SERIES, other), SERIES * other)
    assert_series_equal(fa.reglu(other, SERIES), other * SERIES)


def test_levels_that_cannot_be_joined():
    with pytest.raises(ValueError, match="reglu: cannot join"):
        fa.reglu(SERIES, pd.Series([1.0, 2]))
    with pytest.raises(ValueError, match="reglu: up must have the index levels"):
        fa.reglu(to_xarray(SERIES), to_xarray(SERIES.rename_axis(["b", "c"])))


@pytest.mark.parametrize("dtype", ["float16", "float32", "Float32", "float32[pyarrow]"])
def test_aligned_frames_keep_their_precision(dtype):
    gate = pd.DataFrame([[1.0, 2], [3, 4]], list("uv"), list("ab")).astype(dtype)
    y = fa.reglu(gate, gate.set_axis(list("vw")).set_axis(list("bc"), axis=1))
    assert set(y.dtypes) == set(gate.dtypes)
    assert y.loc["v", "b"] == 4 and y.isna().sum().sum() == 8


def test_missing_labels_in_integer_and_boolean_operands():
    for up in (pd.Series([1]), pd.Series([True])):
        assert_series_equal(fa.reglu(pd.Series([2.0, 3]), up), pd.Series([2, NAN]))


@for_each_case
def test_arrow_dtypes_are_kept(case):
    def wrap(array):
        dtype = "int64[pyarrow]" if array.dtype.kind == "i" else "float32[pyarrow]"
        return (pd.Series if array.ndim == 1 else pd.DataFrame)(array).astype(dtype)

    arrays = case.create_arrays()
    results = case(*map(wrap, arrays))
    outs = tuple(wrap(np.zeros(item.shape)) for item in results)
    case(*map(wrap, arrays), out=outs if len(outs) > 1 else outs[0])
    for actual, expected in zip(results + outs, case(*arrays) * 2, strict=True):
        assert set(np.ravel(actual.dtypes)) == {pd.api.types.pandas_dtype("float32[pyarrow]")}
        assert_same_bits(actual.to_numpy(np.float32), expected)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("columns", [0, 1, 2])
def test_arrow_nulls_and_nans_remain_distinct(dtype, columns):
    import pyarrow as pa

    array = pa.array(np.array([-1, NAN, 5, 2], dtype), mask=np.array([0, 0, 1, 0], bool))
    x = pd.Series(pd.arrays.ArrowExtensionArray(array))
    x = pd.DataFrame(dict.fromkeys(range(columns), x)) if columns else x
    for y in (fa.relu(x), fa.relu(x, out=x)):
        actual = pa.array(y[columns - 1] if columns else y)
        assert actual.type == array.type
        assert actual.is_null().to_pylist() == [False, False, True, False]
        assert_array_equal(actual.to_numpy(zero_copy_only=False), [0, NAN, NAN, 2])


def test_arrow_integers_and_mixed_frames():
    dtypes = {"i": "int8[pyarrow]", "b": "bool[pyarrow]", "f": "float32[pyarrow]", "n": "Float64"}
    frame = pd.DataFrame(
        {k: pd.array([True if k == "b" else 1, None], dtypes[k]) for k in dtypes}
    ).assign(p=1.0)
    expected = frame.astype(dict.fromkeys("ib", "float64[pyarrow]"))
    assert_frame_equal(fa.relu(frame), expected)
    assert_frame_equal(fa.relu(frame, out=expected * 0), expected)
    total = pd.Series([1 + np.log(5), 1], dtype="float64[pyarrow]")
    assert_series_equal(fa.logsumexp(frame), total)


@pytest.mark.parametrize("x", [pd.Series([-1, 2], list("ab"), name="v"), pd.DataFrame([[-1, 2]])])
def test_the_elementwise_fast_path_keeps_labels_and_attrs(x):
    x.attrs["unit"] = "V"
    y = fa.leaky_relu(x, 0.5)
    assert y.equals(x.where(x > 0, x / 2).astype(float)) and y.attrs == x.attrs
    assert getattr(y, "name", None) == getattr(x, "name", None)


DATASET = xr.Dataset(
    {
        "score": (("label", "time"), random_normal((4, 2), float)),
        "gain": ("time", np.float32([2, 3]), {"unit": "V"}),
        "count": 7,
        "site": "north",
    },
    {"label": list("abcd"), "time": [10, 20]},
)


def test_logsumexp_of_a_dataset_keeps_the_same_variables_as_sum():
    numbers = DATASET.drop_vars("site")
    for dim in ("label", "time", ("label", "time"), ["time", "label"]):
        expected = np.log(np.exp(numbers).sum(dim))
        xr.testing.assert_allclose(fa.logsumexp(numbers, dim=dim), expected)
    for dim in ("lable", ("label", "lable")):
        with pytest.raises(ValueError, match=r"logsumexp: dim must be one of .* got 'lable'"):
            fa.logsumexp(DATASET, dim=dim)


@pytest.mark.parametrize("f", [fa.logsumexp, fa.softmax, fa.log_softmax, fa.glu, fa.maxout])
def test_a_variable_without_the_dimension_passes_through(f):
    y = f(DATASET, dim="label")
    xr.testing.assert_identical(y.score, f(DATASET.score, dim="label"))
    others = ["gain", "count", "site"]
    xr.testing.assert_identical(y[others], DATASET[others])

    dy = y.assign(gain=y.gain * 5, count=0.5)
    dx = f.backward(dy.isel(time=[1, 0]), DATASET, dim="label")
    assert_allclose(dx.score, f.backward(dy.score, DATASET.score, dim="label"))
    assert_same_bits(dx.gain, np.float32([10, 15]))
    assert dx["count"] == 0.5
    assert_same_bits(f.backward(2.0, DATASET, dim="label").gain, np.float32([2, 2]))
