"""Summed gradients on the CPU: every tiling adds each term once, in a reproducible order."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastact as fa

from ..support import assert_equal, assert_same_bits, for_each_dtype, random_normal


@fa.fuse
def affine(x, weight, bias):
    return x * weight + bias


@fa.fuse
def scaled_by_row_sum(x, weight, bias):
    return x * weight * np.sum(x, axis=-1, keepdims=True) + bias


def sum_to_shape(terms, shape):
    padded = (1,) * (terms.ndim - len(shape)) + shape
    return terms.sum(tuple(k for k, n in enumerate(padded) if n == 1)).reshape(shape)


def create_integers(shape, seed, dtype, layout="C"):
    """All sums of their products are exact, so any order must produce the same result."""
    array = np.random.default_rng(seed).integers(-2, 3, shape).astype(dtype)
    if layout == "strided":
        return np.repeat(array, 2, -1)[..., ::2]
    if layout == "padded":  # so that no axes coalesce
        return np.pad(array, 1)[(slice(1, -1),) * len(shape)]
    return (
        np.flip(np.flip(array).copy()) if layout == "reversed" else np.asarray(array, order=layout)
    )


# Around the vector width, and the thresholds for tiles, shared accumulators and blocks.
LENGTHS = st.sampled_from([0, 1, 2, 3, 9, 31, 64, 130, 256, 300, 1024, 2048, 2049, 4224, 70_001])
SHAPES = (
    st.lists(LENGTHS, min_size=1, max_size=4)
    .map(tuple)
    .filter(lambda shape: math.prod(max(n, 1) for n in shape) <= 300_000)
)
LAYOUTS = st.sampled_from(["C", "C", "F", "strided", "padded", "reversed"])
DTYPES = st.sampled_from([np.float32, np.float64])


@settings(max_examples=250)
@given(SHAPES, st.data(), LAYOUTS, LAYOUTS, DTYPES)
def test_elementwise_sums_are_exact(shape, data, x_layout, dy_layout, dtype):
    weight_shape = tuple(n if data.draw(st.booleans()) else 1 for n in shape)
    bias_shape = data.draw(st.sampled_from([weight_shape, weight_shape, (1,)]))
    dy, x = create_integers(shape, 0, dtype, dy_layout), create_integers(shape, 1, dtype, x_layout)
    weight, bias = create_integers(weight_shape, 2, dtype), np.zeros(bias_shape, dtype)
    dx, dweight, dbias = affine.backward(dy, x, weight, bias)
    assert_equal(dx, dy * weight)
    assert_equal(dweight, sum_to_shape(dy * x, weight_shape))
    assert_equal(dbias, sum_to_shape(dy, bias_shape))


@given(SHAPES, LAYOUTS, LAYOUTS)
def test_column_sums_are_exact(shape, x_layout, dy_layout):
    dy, x = create_integers(shape, 0, float, dy_layout), create_integers(shape, 1, float, x_layout)
    weight = create_integers(shape[-1:], 2, float)
    dx, dweight, dbias = scaled_by_row_sum.backward(dy, x, weight, weight)
    total = x.sum(-1, keepdims=True)
    assert_equal(dx, dy * weight * total + (dy * weight * x).sum(-1, keepdims=True))
    assert_equal(dweight, sum_to_shape(dy * x * total, weight.shape))
    assert_equal(dbias, sum_to_shape(dy, weight.shape))


@for_each_dtype
def test_strided_out_and_in_place_dx(dtype):
    dy, x = (create_integers((40, 256), seed, dtype) for seed in range(2))
    weight, out = create_integers((256,), 2, dtype), np.full((256, 3), 7, dtype)
    expected = [dy * weight, *(terms.astype(float).sum(0) for terms in (dy * x, dy))]
    affine.backward(dy, x, weight, weight, out=(dy, out[:, 0], out[::-1, 2]))
    for actual, each in zip((dy, out[:, 0], out[::-1, 2]), expected, strict=True):
        assert_equal(actual, each)
    assert_equal(out[:, 1], np.full(256, 7))


SUMMED_SHAPES = [
    ((4000, 64), (64,)), ((300, 1024), (1024,)), ((9, 40_000), (40_000,)), ((300_000,), (1,)),
    ((70, 5, 30, 30), (5, 1, 1)),
]  # fmt: skip


@pytest.mark.parametrize(("shape", "weight_shape"), SUMMED_SHAPES, ids=str)
def test_sums_do_not_depend_on_the_thread_count(set_threads, shape, weight_shape):
    dy, x, weight = random_normal(shape), random_normal(shape, seed=1), random_normal(weight_shape)
    dy.flat[::7] *= 2.0**40  # so that the order of the float64 sums matters too
    for function in (affine, fa.layer_norm):
        results = []
        for thread_count in (1, 2, 5):
            set_threads(thread_count)
            results.append(function.backward(dy, x, weight, weight))
        for first, *others in zip(*results, strict=True):
            for other in others:
                assert_same_bits(other, first)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("shape", "weight_shape"), SUMMED_SHAPES, ids=str)
def test_summation_error_does_not_grow(shape, weight_shape, dtype):
    """Equal terms round in one direction, which is the worst ordinary case for a running sum."""
    dy, weight = np.full(shape, 0.1, dtype), np.ones(weight_shape, dtype)
    expected = dtype(0.1) * dtype(dy.size // weight.size)
    dbias = affine.backward(dy, dy, weight, weight)[2]
    assert np.all(abs(dbias - expected) <= 2 * np.spacing(expected))


@pytest.mark.parametrize("function", [affine, scaled_by_row_sum, fa.layer_norm], ids=str)
def test_one_kernel_computes_all_gradients(record_plans, function):
    x = random_normal((8, 40), np.float16)
    (plan,) = record_plans(lambda: function.backward(x, x, x[0], x[1].astype(np.float32)))
    assert len(plan.launches) == 1 and plan.array_count == plan.input_count + 3


def test_a_causal_mask_reaches_every_tile():
    function = fa.fuse(lambda x, bias: fa.softmax(x + bias, causal=True))
    (dy, x), bias = random_normal((2, 70, 70), float), random_normal(70, float)
    expected = fa.softmax.backward(dy, x + bias, causal=True)
    for order in "CF":
        dx, dbias = function.backward(np.asarray(dy, order=order), np.asarray(x, order=order), bias)
        np.testing.assert_allclose(dx, expected, atol=1e-14)
        np.testing.assert_allclose(dbias, expected.sum(0), atol=1e-13)
