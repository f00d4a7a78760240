"""Column results: the pass that writes dx also sums a weight's gradient, in every loop."""

import numpy as np
import pytest

import fastact as fa
from benchmarks.layer_definitions import FUSED_FUNCTIONS, NORM_EPS, dynamic_tanh, rms_norm
from fastact.accuracy.ulp import DTYPES, compute_ulp_size

from ..support import assert_equal, assert_same_bits, random_normal

F16, BF16, F32, F64 = DTYPES


def assert_is_sum(actual, terms, axis, dtype, magnitudes=None):
    """Within 16 ULP of the sum of the terms' magnitudes; 0.6 for 16-bit data."""
    magnitudes = abs(terms) if magnitudes is None else magnitudes
    tolerance = (0.6 if dtype.itemsize == 2 else 16) * compute_ulp_size(magnitudes.sum(axis), dtype)
    assert np.all(abs(actual.astype(float).ravel() - terms.sum(axis).ravel()) <= tolerance.ravel())


def check_layer_norm(backward, shape, dtype, order="C"):
    x, dy = (np.asarray(random_normal(shape, dtype, seed), order=order) for seed in range(2))
    weight, bias = random_normal((2, shape[-1]), dtype, seed=2)
    dx, dweight, dbias = backward(dy, x, weight, bias)
    x, dy, weight = (array.astype(float).astype(np.longdouble) for array in (x, dy, weight))
    x, dy = x.reshape(-1, shape[-1]), dy.reshape(-1, shape[-1])
    deviation = np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    y, g = (x - x.mean(-1, keepdims=True)) / deviation, dy * weight
    expected = (g - g.mean(-1, keepdims=True) - y * (g * y).mean(-1, keepdims=True)) / deviation
    error = abs(dx.astype(float).reshape(x.shape) - expected)
    assert np.all(error <= 4 * compute_ulp_size(abs(g).max(-1, keepdims=True) / deviation, dtype))
    assert_is_sum(dweight, dy * y, 0, dtype, magnitudes=abs(dy) * (abs(y) + 1))
    assert_is_sum(dbias, dy, 0, dtype)


@pytest.mark.parametrize(
    ("shape", "dtype", "order"),
    [
        ((700, 24), BF16, "C"),  # several rows in a warp
        ((5, 61, 197), F16, "C"),  # staged through shared memory
        ((150, 1536), F32, "C"),
        ((40, 300), F64, "F"),
        ((19, 20_000), BF16, "C"),  # a cluster
    ],
    ids=str,
)
def test_layer_norm(to_backend, shape, dtype, order):
    check_layer_norm(to_backend(FUSED_FUNCTIONS["layer_norm"]).backward, shape, dtype, order)


@pytest.mark.parametrize("shape", [(2, 30_001), (37, 30_001)], ids=["split", "persistent"])
def test_streamed_rows(emulator, shape):
    from .mirror import Mirror

    emulator.properties["major"] = 8
    check_layer_norm(Mirror(FUSED_FUNCTIONS["layer_norm"]).backward, shape, F32)
    assert emulator.launches[0][0].endswith("_streamed")


def test_column_sums_fit_the_shared_memory_of_small_gpus(emulator):
    from .mirror import Mirror

    emulator.properties |= {"major": 7, "sharedMemPerBlockOptin": 64 * 1024}
    (x, dy), (a, b) = random_normal((2, 64, 64), F64), random_normal((2, 64), F64, seed=1)
    _, da, db = Mirror(fa.fuse(lambda x, a, b: np.tanh(x * a + b))).backward(dy, x, a, b)
    terms = dy / np.cosh(x.astype(np.longdouble) * a + b) ** 2
    assert_is_sum(da, terms * x, 0, F64)
    assert_is_sum(db, terms, 0, F64)


def test_the_inputs_are_read_by_one_launch(emulator):
    from .mirror import Mirror

    x, weight = random_normal((70, 512)), random_normal(512)
    Mirror(FUSED_FUNCTIONS["layer_norm"]).backward(x, x, weight, weight)
    assert ["column_sum" in name for name, _ in emulator.launches] == [False, True]


def test_in_place_and_one_gradient_at_a_time(to_backend):
    backward = to_backend(rms_norm).backward
    (x, dy), weight = random_normal((2, 70, 512)), random_normal(512, seed=1)
    dx, dweight = backward(dy, x, weight)
    np.testing.assert_allclose(backward(dy, x, weight, wrt="weight"), dweight, atol=1e-4)
    assert_same_bits(backward(dy, x, weight, wrt="x"), dx)
    strided = np.zeros(1024, F32)[::-2]
    backward(dy, x, weight, out=(dy, strided))
    assert_same_bits(dy, dx)
    assert_same_bits(strided, dweight)


def test_empty_batches_and_values_that_are_not_finite(to_backend):
    backward = to_backend(rms_norm).backward
    (x, dy), weight = random_normal((2, 70, 512)), random_normal(512, seed=1)
    assert_equal(backward(dy[:0], x[:0], weight)[1], np.zeros(512))
    x[:, :3], dy[3, 0], dy[60, 1], dy[[5, 50], 2] = 1, np.inf, np.nan, (np.inf, -np.inf)
    dweight = backward(dy, x, weight)[1]
    assert_equal(dweight[:3], [np.inf, np.nan, np.nan])
    assert np.isfinite(dweight[3:]).all()


def test_many_equal_terms_do_not_accumulate_an_error(to_backend):
    x, dy = np.ones((50_000, 8), F32), np.full((50_000, 8), 0.1, F32)
    _, dweight = to_backend(rms_norm).backward(dy, x, x[0], eps=0.0)
    np.testing.assert_allclose(dweight, dy.sum(0, float), rtol=2**-23)


def test_no_call_depends_on_an_earlier_shape_of_the_weight(to_backend):
    """Only a weight that is broadcast along every batch axis is a column result."""
    backward = to_backend(fa.fuse(rms_norm.__wrapped__)).backward
    x, dy = random_normal((2, 6, 5, 40))
    terms = dy * x / np.sqrt(np.mean(x * x, -1, float, keepdims=True) + NORM_EPS)
    for shape, axes in [((5, 40), 0), ((40,), (0, 1)), ((6, 1, 40), 1), ((40,), (0, 1))]:
        assert_is_sum(backward(dy, x, random_normal(shape))[1], terms, axes, F32)


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_scalar_and_weight_gradients_share_a_pass(to_backend, dtype):
    (x, dy), (weight, bias) = (
        random_normal((2, 300, 64), dtype),
        random_normal((2, 64), dtype, seed=1),
    )
    alpha = np.full(1, 0.5, dtype)
    dx, dalpha, dweight, dbias = to_backend(dynamic_tanh).backward(dy, x, alpha, weight, bias)
    x, dy, weight = (array.astype(float) for array in (x, dy, weight))
    derivative = dy * weight / np.cosh(0.5 * x) ** 2
    assert_is_sum(dx, 0.5 * derivative[None], 0, dtype)
    assert_is_sum(dalpha, derivative * x, None, dtype)
    assert_is_sum(dweight, dy * np.tanh(0.5 * x), 0, dtype)
    assert_is_sum(dbias, dy, 0, dtype)


@pytest.mark.parametrize("side", [7, 14, 16])
def test_prelu_on_images(api, side):
    x, dy = random_normal((2, 9, 5, side, side), F16)
    weight = random_normal((5, 1, 1), F16, seed=1)
    dx, dweight = api.prelu.backward(dy, x, weight)
    assert_equal(dx, np.where(x > 0, dy, (dy.astype(F32) * weight).astype(F16)))
    assert_is_sum(dweight, dy.astype(float) * np.minimum(x, 0), (0, 2, 3), F16)
