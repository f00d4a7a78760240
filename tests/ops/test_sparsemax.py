"""sparsemax, against the sort-based definition in extended precision."""

import numpy as np
import pytest

import fastact as fa
from fastact._frontend.definition import Data, Out
from fastact._ops.registry import define_op
from fastact.accuracy.ulp import get_compute_dtype
from fastact_kernels.ir.graph import minimum, row_max
from fastact_kernels.ir.reduction_fixed_point import MAX_ITERATIONS, row_fixed_point

from ..support import (
    assert_equal,
    assert_same_bits,
    for_each_dtype,
    random_normal,
    wrap_for_backend,
)

inf, nan = np.inf, np.nan
ULP_BOUND = 16


def compute_reference(x, axis=-1):
    z = np.moveaxis(x.astype(float).astype(np.longdouble), axis, -1)
    z = np.maximum(z - z.max(-1, keepdims=True), -2)
    descending = -np.sort(-z)
    candidates = (descending.cumsum(-1) - 1) / np.arange(1, z.shape[-1] + 1)
    threshold = candidates.max(-1, keepdims=True)
    # The cumulative sum's error grows with the length. One Newton step removes it.
    excess = np.maximum(z - threshold, 0).sum(-1, keepdims=True) - 1
    threshold += excess / (z >= threshold).sum(-1, keepdims=True)
    return np.moveaxis(np.maximum(z - threshold, 0), -1, axis)


def check_sparsemax(api, x, axis=-1):
    actual, expected = api.sparsemax(x, axis), compute_reference(x, axis)
    assert (actual.dtype, actual.shape) == (x.dtype, x.shape)
    largest = expected.max(axis, keepdims=True).astype(get_compute_dtype(x.dtype))
    tolerance = ULP_BOUND * np.spacing(largest).astype(np.longdouble)
    # Rounding is monotonic, so this also bounds a 16-bit result.
    low, high = ((expected + d).astype(float).astype(x.dtype) for d in (-tolerance, tolerance))
    assert ((low <= actual) & (actual <= high) & (actual >= 0)).all()
    is_far = x.astype(float) + 1.001 < x.astype(float).max(axis, keepdims=True)
    assert not actual[is_far].any()
    return actual


def create_mixed_rows(row_count, length, dtype=np.float32):
    """Adjacent rows have different scales, and so need different numbers of iterations."""
    scales = np.resize([30, 1e-3, 1, 0, 0.1, 3, 0.01], (row_count, 1))
    return (random_normal((row_count, length), float, std=1) * scales).astype(dtype)


def create_slow_row(length):
    """Return logits for which each Newton step removes a single element from the support."""
    logits, gap = [0.0, 0.0], 2.0**-50
    while len(logits) < length and logits[-1] > -1:
        count = len(logits)
        threshold = (sum(logits) - 1) / count
        logits.append(threshold - gap)
        gap *= count + 2
    return np.pad(logits, (0, length - len(logits)), constant_values=-2)


@for_each_dtype
def test_error_bound(api, dtype):
    for length in [5, 1000]:
        x = create_mixed_rows(37, length, dtype)
        check_sparsemax(api, x)
    check_sparsemax(api, x.T.copy(), axis=0)


@pytest.mark.parametrize("length", [1, 24, 5000, 40_000, 300_000])
def test_result_is_independent_of_batch_and_layout(api, length):
    x = create_mixed_rows(35 if length <= 5000 else 3, length)
    expected = check_sparsemax(api, x)
    assert_same_bits(api.sparsemax(x[::-1].copy())[::-1], expected)
    assert_same_bits(api.sparsemax(x[1]), expected[1])
    assert_same_bits(api.sparsemax(x.T.copy(), axis=0).T, expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_ties_offsets_and_slow_convergence(api, dtype):
    slow, uniform = create_slow_row(1000), np.linspace(-1, 0, 1000)
    rows = [slow, slow[::-1], uniform, -(uniform**2), -(0.97 ** np.arange(1000)), uniform.round(1)]
    # 998 ties just above an iterate make the Newton step round to 0, far from the root.
    rows += [np.r_[0, -0.1, np.full(998, -0.55 - k * np.finfo(dtype).eps)] for k in (1, 30, 300)]
    rows += [uniform + 1e6, uniform - 1e7, uniform * np.finfo(dtype).max]
    rows += [np.sign(uniform + 0.5) * np.finfo(dtype).max]
    check_sparsemax(api, np.array(rows).astype(dtype))


@for_each_dtype
def test_special_values(api, dtype):
    x = [[0, -inf, 0, -1, -inf], [3, 2, 0, 0, 0], [7, 7, 7, 7, 0], [0, nan, 1, 2, 9]]
    x = np.array([*x, [0, inf, 1, 2, 3], [-inf] * 5]).astype(dtype)
    expected = [[0.5, 0, 0.5, 0, 0], [1, 0, 0, 0, 0], [0.25] * 4 + [0], *[[nan] * 5] * 3]
    assert_equal(api.sparsemax(x), expected)


def test_backward_ignores_dy_outside_the_support(api):
    x = np.float32([[0, -inf, 0, -1, -5], [0, nan, 1, 2, 9]])
    dy, expected = np.float32([[3, nan, 1, inf, 5]] * 2), [[1, 0, -1, 0, 0], [nan] * 5]
    assert_equal(api.sparsemax.backward(dy, x), expected)
    assert_equal(api.sparsemax.backward_from_output(dy, api.sparsemax(x)), expected)


def test_several_axes_empty_arrays_and_in_place(api):
    x = random_normal((4, 3, 6), std=0.3)
    expected = compute_reference(x.transpose(1, 0, 2).reshape(3, -1)).reshape(3, 4, 6)
    np.testing.assert_allclose(api.sparsemax(x, (0, 2)), expected.transpose(1, 0, 2), atol=1e-6)
    for shape in [(0, 5), (5, 0)]:
        assert api.sparsemax(np.empty(shape, np.float32)).shape == shape
    x = create_mixed_rows(37, 1000)
    expected = api.sparsemax(x)
    assert_same_bits(api.sparsemax(x, out=x), expected)


def test_fused_function_with_several_iterations(api):
    def combine(x, w):
        return fa.sparsemax(np.tanh(x) + fa.sparsemax(x)) * fa.sparsemax(w)

    x, function = random_normal((9, 40), float, std=0.3), wrap_for_backend(api, fa.fuse(combine))
    for w in (x[::-1].copy(), x[:, :1].copy()):  # the second has rows of one element
        expected = compute_reference(np.tanh(x) + compute_reference(x)) * compute_reference(w)
        np.testing.assert_allclose(function(x, w), expected.astype(float), atol=1e-14)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_split_row_is_independent_of_the_thread_count(dtype):
    length, original_count = 2**19 + 3, fa.get_num_threads()
    rows = [*create_mixed_rows(4, length), create_slow_row(length), np.full(length, -0.9)]
    rows[-1][:2] = 0, -0.89
    try:
        for x in np.array(rows).astype(dtype):
            fa.set_num_threads(1)
            expected = check_sparsemax(fa, x)
            fa.set_num_threads(2)
            assert_same_bits(fa.sparsemax(x), expected)
    finally:
        fa.set_num_threads(original_count)


def test_iteration_stops_at_the_limit(api):
    @define_op("", "", "", register=False)
    def count_up(x: Data, *, out: Out = None):
        return row_fixed_point(lambda state: row_max(minimum(state + x * 0 + 1, x)), 0, x)

    x = np.float32([[3, 1], [1e9, 0], [-1, -1], [0, 70]])
    assert_equal(wrap_for_backend(api, count_up)(x), [[3], [MAX_ITERATIONS], [0], [70]])
