"""Masked arrays, matrices, memory maps, pandas, xarray and PyTorch."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.special
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import fastact as fa

from ..support import assert_same_bits, random_normal
from .container_cases import ROWS, attention, for_each_case, four_outputs, rms_norm

NAN = np.nan


def get_dims(array):
    return ["row"] if array.shape == ROWS else ["row", "column"][-array.ndim :]


def to_pandas(array):
    """An axis of length 1 gets the default index, as it does from a reduction with keepdims."""
    pairs = zip(get_dims(array), array.shape, strict=True)
    labels = [[f"{dim[0]}{k}" for k in range(n)] if n > 1 else None for dim, n in pairs]
    return (pd.Series if array.ndim == 1 else pd.DataFrame)(array, *labels)


def to_xarray(array):
    pairs = zip(get_dims(array), array.shape, strict=True)
    return xr.DataArray(
        array, {dim: np.arange(n) * 10 for dim, n in pairs if n > 1}, get_dims(array)
    )


@pytest.fixture(params=["masked", "pandas", "xarray", "torch"])
def wrap(request):
    if request.param == "torch":
        return pytest.importorskip("torch").from_numpy
    return {"masked": np.ma.array, "pandas": to_pandas, "xarray": to_xarray}[request.param]


@for_each_case
def test_outputs_have_the_container_type_and_the_same_bits(case, wrap):
    arrays = case.create_arrays()
    references = case(*arrays)
    outs = tuple(wrap(np.zeros_like(item)) for item in references)
    for actual, expected, out in zip(case(*map(wrap, arrays)), references, outs, strict=True):
        assert type(actual) is type(out)
        assert_same_bits(actual, expected)

    outs = tuple(item * np.float32(0) for item in case(*map(wrap, arrays)))
    returned = case(*map(wrap, arrays), out=outs if len(outs) > 1 else outs[0])
    for actual, out, expected in zip(returned, outs, references, strict=True):
        assert actual is out
        assert_same_bits(out, expected)


def test_in_place_and_invalid_out(wrap):
    x = wrap(np.float32([[-1, 2]]))
    for invalid_out, error in [(np.zeros((1, 2)), TypeError), (np.zeros((2, 2), "f4"), ValueError)]:
        with pytest.raises(error, match="relu: out must have"):
            fa.relu(x, out=(out := wrap(invalid_out)))
        assert not np.asarray(out).any()
    assert fa.relu(x, out=x) is x
    assert_array_equal(x, [[0, 2]])
    assert fa.relu(np.float32([[3, -3]]), out=x) is x
    assert_array_equal(x, [[3, 0]])


def test_only_the_mask_is_a_container(wrap):
    keep = wrap(np.array([True, False, True]))
    assert_array_equal(fa.softmax(np.zeros(3), mask=keep), [0.5, 0, 0.5])


def test_errors_name_the_function(wrap):
    x = wrap(np.zeros((2, 3)))
    with pytest.raises(TypeError, match=r"^softmax: x must"):
        fa.softmax(wrap(np.zeros(3, complex)))
    with pytest.raises(ValueError, match=r"^glu: the axis must have an even length"):
        fa.glu(x)
    with pytest.raises(ValueError, match=r"^softmax: mask must broadcast"):
        fa.softmax(x, mask=np.ones(4, bool))
    with pytest.raises(TypeError, match=r"^elu: alpha must be a real number"):
        fa.elu(np.zeros(3), x)
    with pytest.raises(TypeError, match=r"^swiglu\.backward: out must be a tuple of 2"):
        fa.swiglu.backward(x, x, x, out=x)


def create_masked(*values):
    """Each None becomes a masked element whose data is NaN."""
    return np.ma.masked_invalid(np.array(values, float))


def assert_masked(actual, *values):
    expected = create_masked(*values)
    assert_array_equal(actual.mask, expected.mask)
    assert_allclose(actual.filled(0), expected.filled(0), 1e-15)


@for_each_case
def test_masked_values_do_not_affect_unmasked_outputs(case):
    plain = case.create_arrays("float64")
    for k, array in enumerate(plain):
        mask, runs = np.arange(array.size).reshape(array.shape) == 1, []
        for masked_value in (np.nan, -3.0) if array.dtype.kind == "f" else (99, 0):
            masked_x = np.ma.array(np.where(mask, masked_value, array), mask=mask)
            runs.append(case(*plain[:k], masked_x, *plain[k + 1 :]))
        for first, second in zip(*runs, strict=True):
            assert not np.isnan(first.filled(0)).any()
            assert first.tolist() == second.tolist()


def test_a_masked_entry_masks_its_row_without_a_mask_argument():
    x, dy, weight = (random_normal(shape, float, k) for k, shape in enumerate([(3, 4), (3, 4), 4]))
    masked_x = np.ma.masked_invalid(np.where(np.eye(3, 4, 3), NAN, x))
    assert rms_norm(weight, masked_x).tolist() == [[None] * 4, *rms_norm(weight, x[1:]).tolist()]
    dweight, dx = rms_norm.backward(dy, weight, masked_x)
    expected_dweight, expected_dx = rms_norm.backward(dy[1:], weight, x[1:])
    assert_masked(dweight, *expected_dweight)
    assert_masked(dx, [None] * 4, *expected_dx)
    squares, tanh_bias, sums, _ = four_outputs(masked_x, weight)
    assert squares.mask.sum() == 1 and not tanh_bias.mask.any() and sums.mask.tolist() == [1, 0, 0]
    losses = scipy.special.logsumexp(x, 1) - x[:, 2]
    labels = np.ma.masked_equal([2, 99, 2], 99)
    assert_masked(fa.softmax_cross_entropy(masked_x, labels), None, None, losses[2])


def test_summed_gradients_skip_masked_entries():
    dgate, dup = fa.reglu.backward(
        1.0, create_masked([1, None], [2, None], [None, None]), create_masked(5, 6)
    )
    assert_masked(dgate, [5, None], [5, None], [None, None])
    assert_masked(dup, 3, None)
    x, bias = create_masked([0, None, 0], [None] * 3), np.zeros(3)
    assert_masked(fa.logsumexp.backward(1.0, x, mask=bias, wrt="mask"), 0.5, None, 0.5)
    with pytest.raises(TypeError, match="cannot be summed over masked entries; use backward"):
        fa.sigmoid_cross_entropy.value_and_grad(bias, x)


def test_masks_combine_and_are_not_shared():
    x = create_masked(1, None, -3)
    x.fill_value = -999
    assert_masked(fa.relu.backward(create_masked([None], [2]), x), [None] * 3, [2, None, 0])
    y = fa.relu(x)
    y[0] = np.ma.masked
    assert not x.mask[0] and y.fill_value == -999
    assert fa.relu(np.ma.masked) is np.ma.masked
    with pytest.raises(TypeError, match="relu: out must be a masked or nullable array"):
        fa.relu(x, out=np.zeros(3))


@pytest.mark.parametrize(
    "mask", [None, np.ones(3, bool), np.zeros(3)], ids=["none", "bool", "float"]
)
def test_the_softmax_family_excludes_masked_entries(mask):
    x, dy, (p, q) = create_masked(1, None, 2), np.array([3, NAN, 5]), scipy.special.softmax([1, 2])
    assert_masked(fa.softmax(x, mask=mask), p, None, q)
    assert_masked(fa.softmax(create_masked(None, None, None), mask=mask), None, None, None)
    assert_masked(fa.log_softmax.backward(dy, x, mask=mask), 3 - 8 * p, None, 5 - 8 * q)
    y = fa.log_softmax(x, mask=mask)
    assert_masked(fa.log_softmax.backward_from_output(dy, y, mask=mask), 3 - 8 * p, None, 5 - 8 * q)
    # A masked dy counts as 0, but its element is still part of the row.
    dx = fa.log_softmax.backward(create_masked(3, None, 0), np.zeros(3), mask=mask)
    assert_masked(dx, 2, None, -1)


def test_masked_entries_in_reductions_and_splits():
    x = create_masked([0, None, 0, None], [None] * 4, [None, None, 3, 0])
    assert_masked(fa.logsumexp(x), np.log(2), None, np.logaddexp(3, 0))
    assert fa.logsumexp(x[1]) is np.ma.masked
    assert_masked(
        fa.logsumexp.backward(create_masked(2, None), x[::2]), [1, None, 1, None], [None] * 4
    )
    assert_masked(fa.maxout(x), [0, 0], [None, None], [None, 3])
    assert_masked(fa.maxout.backward([7, 8], x[2]), None, None, 8, 0)
    assert_masked(fa.glu(create_masked(4, 1, 0, None)), 2, None)
    assert_masked(fa.glu.backward(1.0, create_masked(4, 1, 0, None)), 0.5, None, 1, None)
    dx, dweight = fa.prelu.backward(
        create_masked(1, 1, None), create_masked(-2, None, -4), np.array([0.5])
    )
    assert_masked(dx, 0.5, None, None)
    assert_masked(dweight, -2)


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_matrix():
    x = random_normal((2, 4))
    matrix = np.matrix(x)
    for f in (fa.relu, fa.softmax, fa.glu):
        assert type(f(matrix)) is np.matrix
        assert_same_bits(f(matrix), f(x))
    total = fa.logsumexp(matrix)
    assert type(total) is np.matrix and total.shape == matrix.sum(1).shape
    assert fa.softmax_cross_entropy(matrix, np.matrix([[0], [1]])).shape == total.shape
    assert fa.logsumexp(matrix, None) == fa.logsumexp(x, None)
    assert_same_bits(fa.logsumexp.backward(total, matrix), fa.logsumexp.backward(total.A1, x))


@pytest.mark.parametrize("f", [fa.gelu, fa.softmax])
def test_memory_maps_are_not_loaded(f, tmp_path):
    x = random_normal((1000, 1000))
    np.save(tmp_path / "x.npy", x)
    expected, source = f(x), np.load(tmp_path / "x.npy", mmap_mode="r")
    out = np.lib.format.open_memmap(tmp_path / "y.npy", "w+", x.dtype, x.shape)
    tracemalloc.start()
    assert f(source, out=out) is out
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    out.flush()
    assert peak < x.nbytes / 10
    assert_same_bits(np.load(tmp_path / "y.npy"), expected)
    assert type(f(source)) is np.ndarray


def test_pandas_aligns_like_its_ufuncs():
    gate, up = (
        pd.Series([1.0, 2, 3], list("cab"), name="v"),
        pd.Series([4.0, 5], list("ad"), name="v"),
    )
    pd.testing.assert_series_equal(fa.reglu(gate, up), np.multiply(gate, up))
    a, b = to_pandas(abs(random_normal((3, 3)))), to_pandas(random_normal((2, 4))).iloc[::-1, ::-1]
    pd.testing.assert_frame_equal(fa.reglu(a, b), np.multiply(a, b).astype(np.float32))
    pd.testing.assert_frame_equal(fa.reglu(a, b.iloc[0]), (a * b.iloc[0]).astype(np.float32))
    a.attrs["unit"] = "V"
    assert fa.relu(a).attrs == a.attrs
    with pytest.raises(ValueError, match="relu: out must have the result's labels"):
        fa.relu(a, out=a.iloc[::-1])


def test_pandas_aligns_dy_masks_and_weights_by_label():
    x = pd.DataFrame([[0.0, 0, -1], [-2, -2, -4]], list("uv"), list("cab"))
    keep = pd.Series([False, True, True, True], list("baze"))
    with pytest.raises(ValueError, match=r"softmax: mask is missing the data's labels \['c'\]"):
        fa.softmax(x, mask=keep)
    y = fa.softmax(x, "columns", mask=keep.rename({"e": "c"}))
    pd.testing.assert_frame_equal(y, pd.DataFrame([[0.5, 0.5, 0.0]] * 2, x.index, x.columns))
    pd.testing.assert_series_equal(fa.logsumexp(x), np.log(np.exp(x).sum(axis=1)))
    dx = fa.logsumexp.backward(pd.Series([0.0, 1], list("vu")), x)
    assert_allclose(dx.sum(axis=1), [1, 0])
    pd.testing.assert_frame_equal(
        fa.maxout(x, 3), x.max(axis=1).to_frame(), check_column_type=False
    )
    weight = pd.Series([1.0, 2, 3, 4], list("abcd"))
    dx, dweight = fa.prelu.backward(1.0, x, weight)
    assert dx.loc["v"].to_dict() == {"c": 3, "a": 1, "b": 2}
    assert dweight.to_dict() == {"a": -2, "b": -5, "c": -2, "d": 0}


def test_fused_reductions_and_scales_align_by_label():
    values, weights = random_normal((4, 6), float), random_normal(6, float, 1)
    for wrap in (to_pandas, to_xarray):
        x, weight = wrap(values), wrap(weights)
        assert rms_norm(weight[::-1], x).equals(rms_norm(weight, x))
        dweight, _ = rms_norm.backward(x[::-1], weight[::-1], x)
        assert dweight[::-1].equals(rms_norm.backward(x, weight, x)[0])
        assert attention(x, weight[::-1]).equals(attention(x, weight))
        scale = wrap(values[:, 0])[::-1]
        assert_allclose(
            fa.softmax(x, scale=scale), scipy.special.softmax(values * values[:, :1], 1)
        )
        dscale = fa.softmax.backward(x, x, scale=scale, wrt="scale")
        plain = fa.softmax.backward(values, values, scale=values[:, :1], wrt="scale")
        assert dscale[::-1].equals(wrap(plain[:, 0]))
        losses = fa.softmax_cross_entropy(x, wrap(np.arange(4))[::-1])
        assert_allclose(losses, scipy.special.logsumexp(values, 1) - values.diagonal())
        with pytest.raises(ValueError, match="rms_norm: weight is missing the data's labels"):
            rms_norm(weight[1:], x)
        with pytest.raises(ValueError, match="rms_norm: weight has 6 labels along the reduction"):
            rms_norm(weight, wrap(values[:, :5]))


def test_a_gradient_has_its_operands_labels_after_a_join():
    gate, up = pd.Series([1.0, 2], list("ba")), pd.Series([4.0, 5, 6], list("abc"))
    for wrap in (pd.Series, xr.DataArray):
        dgate, dup = fa.reglu.backward(1.0, wrap(gate), wrap(up))
        assert dgate.equals(wrap(pd.Series([5.0, 4], gate.index)))
        assert_array_equal(dup[:2], [2, 1])


def test_boolean_data_and_a_one_item_tuple_output():
    apply_mask = fa.fuse(lambda x, keep: (np.where(~keep, 0, x),))
    (y,) = apply_mask(pd.Series([1.0, 2]), pd.Series([True, False])[::-1])
    assert y.tolist() == [1, 0]


def test_a_container_is_rejected_as_a_scalar_parameter():
    with pytest.raises(TypeError, match="elu: alpha must be a real number, got MaskedArray"):
        fa.elu(np.zeros(2), np.ma.array(0.5, mask=True))


def test_types_that_override_array_ufunc_are_rejected_by_name():
    import astropy.units
    import dask.array as da
    import dask.dataframe as dd
    import polars as pl

    metres, series = np.ones(2) * astropy.units.m, pd.Series([1.0, 2])
    operands = {
        "astropy": metres,
        "polars": pl.Series([0.0, None]),
        "dask": dd.from_pandas(series, 1),
    }
    for library, operand in operands.items():
        for gate in (np.ones(2), series, np.ma.ones(2), da.ones(2), xr.DataArray(series)):
            with pytest.raises(TypeError, match=rf"reglu: up is a {library}\.(Quantity|Series)"):
                fa.reglu(gate, operand)
    for container in (
        xr.DataArray(metres),
        da.from_array(metres, asarray=False),
        np.ma.array(metres),
    ):
        with pytest.raises(TypeError, match=r"relu: x is a astropy\.Quantity"):
            fa.relu(container)


def test_pandas_dtypes():
    frame = pd.DataFrame(
        {
            "f": np.float32([-1, 1, NAN]),
            "i": [1, -2, 3],
            "n": pd.array([1, None, -3], "Float32"),
            "b": pd.array([True, None, False], "boolean"),
        }
    )
    expected = frame.astype({"i": float, "b": "Float64"}).clip(lower=0)
    pd.testing.assert_frame_equal(fa.relu(frame), expected)
    y = fa.softmax(frame)
    assert y.iloc[0].sum() == pytest.approx(1) and y.iloc[1].isna().tolist() == [0, 0, 1, 1]
    assert_allclose(y.iloc[1, :2].to_numpy(float), scipy.special.softmax([1, -2]))
    assert np.isnan(y.iloc[2].to_numpy(float, na_value=NAN)).all()  # NaN is not NA
    column = frame["n"].copy()
    pd.testing.assert_series_equal(fa.relu(column, out=column), expected["n"])
    assert fa.logsumexp(frame["n"][1:2]) is pd.NA
    for dtype in (str, "category", "Sparse[int]"):
        with pytest.raises(TypeError, match="relu: x must have a dense real dtype"):
            fa.relu(frame["i"].astype(dtype))


def test_xarray_aligns_like_its_ufuncs():
    gate = to_xarray(abs(random_normal((3, 4)))).assign_coords(run=1).rename("v")
    other = xr.DataArray(random_normal((2, 3)), {"column": [30, 10]}, ["column", "time"], "v")
    xr.testing.assert_identical(fa.reglu(gate, other), np.multiply(gate, other))
    with xr.set_options(arithmetic_join="outer"):
        xr.testing.assert_identical(fa.reglu(gate, other), np.multiply(gate, other))
    gate.attrs["unit"] = "V"
    for same in (gate, gate.variable, gate.to_dataset().assign_attrs(title="t")):
        xr.testing.assert_identical(fa.relu(same), same)


def test_datasets():
    data = xr.Dataset({"a": ("k", [0.0, 0]), "b": ("k", [1.0, 1])}, {"k": [5, 6], "spare": [1]})
    keep = xr.Dataset({"a": data.k == 5, "b": data.k == 6})
    xr.testing.assert_identical(
        fa.softmax(data, "k", mask=keep), (keep * 1.0).assign_coords(spare=[1])
    )
    assert list(fa.reglu(data, data[["b"]])) == ["b"]
    with pytest.raises(ValueError, match="softmax: mask must have the data's variable 'b'"):
        fa.softmax(data, mask=keep[["a"]])


def test_xarray_dimensions_by_name():
    x = to_xarray(random_normal((4, 6), float)).assign_coords(tag=("row", list("abcd")))
    keep, e = (x.row != 10)[::-1], np.exp(x)
    xr.testing.assert_allclose(fa.softmax(x, dim="row"), e / e.sum("row"))
    kept = e * (x.row != 10)
    xr.testing.assert_allclose(fa.softmax(x, "row", mask=keep), kept / kept.sum("row"))
    xr.testing.assert_allclose(fa.logsumexp(x, dim="row"), np.log(e.sum("row")))
    xr.testing.assert_allclose(fa.logsumexp(x, dim=("column", "row")), np.log(e.sum()))
    xr.testing.assert_allclose(fa.logsumexp.backward(x.row, x), x.row * e / e.sum("column"))
    assert set(fa.glu(x, dim="row").coords) == {"column"}
    out = xr.zeros_like(x).T
    fa.softmax(x, dim="row", out=out)
    xr.testing.assert_allclose(out.T, e / e.sum("row"))
    _, dweight = fa.prelu.backward(1.0, x, keep * 1.0)
    xr.testing.assert_allclose(dweight, x.clip(max=0).sum("column")[::-1])
    with pytest.raises(ValueError, match=r"softmax: dim must be one of \('row', 'column'\)"):
        fa.softmax(x, dim="time")
    with pytest.raises(
        ValueError, match=r"softmax\.backward: dy is missing the data's labels \[0\]"
    ):
        fa.softmax.backward(x[1:], x)
