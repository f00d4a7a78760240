"""rms_norm and layer_norm against their definitions in extended precision, within their bounds."""

import numpy as np
import pytest

import fastact as fa
from fastact.accuracy.ulp import compute_ulp_size
from fastact_kernels.ir.program import get_compute_dtype

from ..support import assert_equal, assert_same_bits, for_each_dtype, random_normal

for_each_norm = pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])


def assert_within_bound(actual, expected, magnitude, bound):
    """`bound` is in ULP of `magnitude` in the compute dtype. A 16-bit output adds one rounding."""
    tolerance = bound * compute_ulp_size(magnitude, get_compute_dtype(actual.dtype))
    if actual.itemsize == 2:
        tolerance = tolerance + compute_ulp_size(abs(expected) + tolerance, actual.dtype) / 2
    assert actual.shape == expected.shape
    assert np.max(abs(actual.astype(float) - expected) / tolerance) <= 1


def check_norm(function, is_centered, dy, x, weight, eps, axis):
    """The bounds of tolerance exception 8 in docs/accuracy.md. `weight` is also the bias."""
    weights = (weight, weight) if is_centered else (weight,)
    y = function(x, *weights, eps=eps, axis=axis)
    dx, *dweights = function.backward(dy, x, *weights, eps=eps, axis=axis)
    eps = get_compute_dtype(x.dtype).type(eps)
    dy, x, weight = (array.astype(float).astype(np.longdouble) for array in (dy, x, weight))

    def mean(array):
        return array.mean(axis, keepdims=True)

    for _ in range(2 * is_centered):  # the second time removes the first's rounding error
        x = x - mean(x)
    scale, g = 1 / np.sqrt(mean(x * x) + eps), dy * weight
    unit, size = x * scale, abs(x * scale) + is_centered
    assert_within_bound(y, (unit + is_centered) * weight, (size + is_centered) * abs(weight), 8)
    expected = scale * (g - is_centered * mean(g) - unit * mean(g * unit))
    assert_within_bound(dx, expected, scale * (abs(g) + size * mean(abs(g) * size)), 16)
    batch_axes = tuple(k for k in range(x.ndim) if k != axis % x.ndim)
    for actual, terms, sizes in zip(dweights, (dy * unit, dy), (dy * size, dy), strict=False):
        assert_within_bound(actual.ravel(), terms.sum(batch_axes), abs(sizes).sum(batch_axes), 16)


@for_each_dtype
@for_each_norm
def test_error_bounds(api, name, dtype):
    dy, x = random_normal((2, 70, 200), float)
    x[1] += 1000  # the variance must not cancel
    x[2] *= 1e-4  # eps dominates
    x[3, 5] = 20_000
    x[4] = abs(x[4])
    weight = random_normal(200, dtype, seed=1, std=1)
    check_norm(
        api.get(name), name == "layer_norm", dy.astype(dtype), x.astype(dtype), weight, 1e-5, -1
    )


@for_each_norm
@pytest.mark.parametrize(
    ("shape", "axis"), [((300, 3), 1), ((3, 70_001), 1), ((2, 24, 150), 1), ((900, 40), 0)], ids=str
)
def test_error_bounds_for_other_rows(name, shape, axis):
    dy, x = random_normal((2, *shape))
    weight = random_normal((shape[axis],) + (1,) * (len(shape) - axis - 1), seed=1)
    for offset in (0, 1e5):
        check_norm(
            fa.get(name), name == "layer_norm", dy, x + np.float32(offset), weight, 1e-5, axis
        )


@pytest.mark.parametrize("length", [1, 3, 200, 100_003])
def test_a_constant_row_yields_exactly_the_bias(length):
    constants = np.float32([0, 0.1, -1 / 3, 1e-30, 12345.678, 1e25, 3e38, -3e38])
    weight, bias = random_normal((2, length))
    y = fa.layer_norm(np.repeat(constants[:, None], length, 1), weight, bias)
    assert_equal(y, np.broadcast_to(bias, y.shape))


@for_each_norm
def test_non_finite_rows_are_nan_and_others_are_unaffected(name):
    x = random_normal((5, 40))
    expected = fa.get(name)(x)[4]
    x[:4, 7] = np.nan, np.inf, -np.inf, 1e30  # the last one's square overflows
    y = fa.get(name)(x)
    assert np.isnan(y[:4]).all()
    assert_same_bits(y[4], expected)


def test_weights_do_not_affect_the_dtype_and_absent_ones_have_no_gradient():
    x, weight = random_normal((4, 6), np.float16), random_normal(6, np.float64)
    assert fa.layer_norm(x, weight, weight).dtype == np.float16
    assert fa.layer_norm.backward(x, x).shape == x.shape
    assert fa.layer_norm(3.0, bias=2.0) == 2  # a row of one element
    dx, dbias = fa.layer_norm.backward(x, x, None, weight)
    assert (dx.dtype, dbias.dtype) == (np.float16, np.float32)
    np.testing.assert_allclose(dbias, x.astype(float).sum(0), rtol=1e-6)
    with pytest.raises(ValueError, match="wrt must name"):
        fa.layer_norm.backward(x, x, None, weight, wrt="weight")


def test_each_weight_shape_gets_its_own_gradient_in_any_order():
    dy, x = random_normal((2, 3, 4, 6), np.float64)
    unit, shapes = fa.layer_norm(x), [(6,), (1,), (3, 1, 6), (4, 1), (3, 4, 6), ()]
    for weight_shape, bias_shape in [
        *zip(shapes, shapes, strict=True),
        ((3, 1, 6), (3, 1, 1)),
        ((6,), (1,)),
    ]:
        weight, bias = np.ones(weight_shape), np.ones(bias_shape)
        dx, *gradients = fa.layer_norm.backward(dy, x, weight, bias)
        np.testing.assert_allclose(dx, fa.layer_norm.backward(dy, x), atol=1e-13)
        for actual, terms, like in zip(gradients, (dy * unit, dy), (weight, bias), strict=True):
            index = np.broadcast_to(np.arange(like.size).reshape(like.shape), x.shape)
            expected = np.bincount(index.ravel(), terms.ravel()).reshape(like.shape)
            np.testing.assert_allclose(actual, expected, atol=1e-12, strict=True)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"weight": np.ones(5)}, ValueError, r"weight must broadcast to shape \(4, 6\)"),
        ({"weight": np.ones((2, 4, 6))}, ValueError, "weight must broadcast"),
        ({"eps": -1}, ValueError, "eps must not be negative"),
        ({"axis": (0, 1)}, TypeError, "axis must be an integer"),
        ({"axis": None}, TypeError, "axis must be an integer"),
    ],
)
def test_invalid_arguments(arguments, error, message):
    fa.rms_norm(np.ones((4, 6)), np.ones(6))  # a cached plan must not accept them
    with pytest.raises(error, match=message):
        fa.rms_norm(np.ones((4, 6)), **{"weight": np.ones(6)} | arguments)


def test_inside_a_fused_function():
    function = fa.fuse(lambda x, bias: fa.layer_norm(2 * x, bias=bias) + fa.rms_norm(x))
    dy, x = random_normal((2, 4, 6), np.float64)
    np.testing.assert_allclose(function(x, x[0]), fa.layer_norm(2 * x) + x[0] + fa.rms_norm(x))
    dx, dbias = function.backward(dy, x, x[0])
    expected = 2 * fa.layer_norm.backward(dy, 2 * x) + fa.rms_norm.backward(dy, x)
    np.testing.assert_allclose(dx, expected)
    np.testing.assert_allclose(dbias, dy.sum(0))


@pytest.mark.parametrize("length", [5, 32, 100, 128, 161, 300, 1100, 9000, 40_001])
def test_a_row_has_the_same_bits_in_every_layout(set_threads, length):
    dy, x = random_normal((2, 35 if length < 40_000 else 4, length))

    def run(dy, x):
        return np.stack([fa.layer_norm(x), fa.layer_norm.backward(dy, x)])

    set_threads(2)
    expected = run(dy, x)
    assert_same_bits(run(*map(np.asfortranarray, (dy, x))), expected)
    assert_same_bits(run(*(np.repeat(each, 2, 1)[:, ::2] for each in (dy, x))), expected)
    assert_same_bits(run(dy[1], x[1]), expected[:, 1])


def test_normalized_shape_is_not_mistaken_for_a_weight():
    x = np.float32([[3, -4], [1, 1]])
    for shape in ((2,), [2], (2, 2)):
        with pytest.raises(TypeError, match="omit PyTorch's normalized_shape"):
            fa.rms_norm(x, shape)
    for weight in (2, (2.0,), [2, 2]):
        np.testing.assert_allclose(fa.rms_norm(x, weight), 2 * fa.rms_norm(x), rtol=1e-6)
