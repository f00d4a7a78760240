"""Fused functions that slice, index or measure their arguments, on other libraries' arrays."""

import dask.array as da
import numba
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numba.core.errors import TypingError

import fastact as fa

from ..frontend.test_fuse_shapes import CASES, create_arrays
from ..support import as_tuple, assert_same_bits

FUSED = {name: fa.fuse(body) for name, (body, *_) in CASES.items()}


@pytest.mark.parametrize(
    "name", ["rope", "coefficients", "new axis", "batch norm", "lengths", "specialized length"]
)
def test_dask_blocks_do_not_change_the_result(name):
    fused, arrays = FUSED[name], create_arrays(*CASES[name][1])
    lazy, dy = [da.from_array(array, chunks=2) for array in arrays], fused(*arrays)
    actual = *as_tuple(fused(*lazy)), *as_tuple(fused.backward(dy, *lazy))
    expected = *as_tuple(dy), *as_tuple(fused.backward(dy, *arrays))
    for result, value in zip(actual, expected, strict=True):
        assert result.shape == value.shape
        np.testing.assert_allclose(result.compute(scheduler="sync"), value, 1e-10, 1e-12)


def test_pandas_keeps_the_labels_of_unsplit_axes():
    x, cos, sin = create_arrays((3, 4), (4,), (4,))
    frame = pd.DataFrame(x, index=[*"pqr"], columns=[*"abcd"])
    gate = FUSED["split gate"]
    pd.testing.assert_frame_equal(y := gate(frame), pd.DataFrame(gate(x), frame.index))
    expected = pd.DataFrame(gate.backward(y.values, x), frame.index, frame.columns)
    pd.testing.assert_frame_equal(gate.backward(y[::-1], frame), expected)
    reordered = pd.Series(cos, frame.columns)[::-1]
    assert_same_bits(FUSED["rope"](frame, reordered, sin), FUSED["rope"](x, cos, sin))
    mixed = frame.astype({"a": np.float32})
    np.testing.assert_allclose(FUSED["lengths"](mixed), FUSED["lengths"](x), 1e-6)
    column_sums = fa.fuse(lambda x: x.sum(axis=0))(frame)
    pd.testing.assert_series_equal(column_sums, frame.sum())
    with pytest.raises(TypeError, match=r"numerator cannot have labels.*np\.asarray\(numerator\)"):
        FUSED["coefficients"](frame, reordered, sin)


def test_xarray_axis_numbers_are_those_of_the_data():
    x, weight = create_arrays((2, 3, 4, 6), (3,))
    array = xr.DataArray(x, {"c": [*"rgb"], "w": range(6)}, [*"nchw"])
    y, variance = FUSED["batch norm"](array, weight, weight)
    xr.testing.assert_allclose(variance, array.var([*"nhw"]))
    xr.testing.assert_equal(y, array.copy(data=FUSED["batch norm"](x, weight, weight)[0]))
    gated = FUSED["interleaved gate"](array)
    assert (gated.dims, list(gated.coords)) == (array.dims, ["c"])
    assert_same_bits(gated, FUSED["interleaved gate"](x))
    labelled_weight = xr.DataArray(weight, dims="c")
    with pytest.raises(TypeError, match="weight cannot have labels"):
        FUSED["batch norm"](array, labelled_weight, weight)
    with pytest.raises(TypeError, match="refers to axes by position"):
        fa.fuse(lambda x, w: x * w.sum(axis=0))(array, labelled_weight)
    with pytest.raises(TypeError, match="cannot be a Dataset"):
        FUSED["interleaved gate"](array.to_dataset(name="x"))


def test_masks_follow_the_slices():
    x, cos, sin = create_arrays((2, 4), (4,), (4,))
    masked = np.ma.masked_invalid(np.where([[0, 1, 0, 0], [0] * 4], np.nan, x))
    assert FUSED["split gate"](masked).mask.tolist() == [[0, 1], [0, 0]]
    assert FUSED["interleaved gate"](masked).mask.tolist() == [[1, 0], [0, 0]]
    is_masked = FUSED["rope"](masked, cos, sin).mask
    assert is_masked.tolist() == [[0, 1, 0, 1], [0] * 4]
    dx, dcos, _ = FUSED["rope"].backward(1.0, masked, cos, sin)
    assert dx.mask.tolist() == is_masked.tolist()
    np.testing.assert_allclose(dcos, np.where(is_masked, 0, x).sum(0))
    assert FUSED["new axis"](masked, cos).mask.tolist() == np.dstack([masked.mask] * 4).tolist()
    gradients = FUSED["coefficients"].backward(1.0, masked, cos, sin)
    expected = FUSED["coefficients"].backward(~masked.mask, x, cos, sin)
    np.testing.assert_allclose(gradients[1:], expected[1:])
    with pytest.raises(TypeError, match="must read all parts of x"):
        fa.fuse(lambda x: x[..., ::2])(masked)


def test_njit():
    gate, basis, pade = FUSED["split gate"], FUSED["new axis"], FUSED["coefficients"]
    scale = fa.fuse(lambda x, factor=None: x if factor is None else x * factor)

    @numba.njit
    def call_all(x, c):
        return gate(x), gate.backward(gate(x), x), basis(x, c), scale(x), scale(x, x), scale(x, 2)

    x, c = create_arrays((3, 8), (5,))
    for actual, expected in zip(call_all(x, c), call_all.py_func(x, c), strict=True):
        assert_same_bits(actual, expected)
    with pytest.raises(ValueError, match="must divide the length"):
        call_all(np.ones((3, 7)), c)
    with pytest.raises(TypingError, match="not known in advance"):
        numba.njit(lambda x, c: pade(x, c, c))(x, c)


@pytest.mark.parametrize("name", ["rope", "coefficients", "new axis", "batch norm"])
def test_autograd(name):
    torch = pytest.importorskip("torch")
    tensors = [torch.tensor(x, requires_grad=True) for x in create_arrays(*CASES[name][1])]
    assert torch.autograd.gradcheck(FUSED[name], tensors, fast_mode=True)
