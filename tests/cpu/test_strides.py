"""Strided layouts on the CPU, at sizes around the thresholds between code paths."""

import ctypes
import mmap
import sys

import numpy as np
import pytest

import fastact as fa

from ..support import assert_same_bits, for_each_dtype, random_normal

COLUMN_COUNTS = [1, 2, 3, 7, 8, 17, 31, 32, 33, 49, 64, 65, 100, 129, 300, 1025, 2049, 4099]


def generate_layouts(x):
    """Yield copies of `x` with padded, stepped, reversed and transposed layouts."""
    rows, columns = x.shape
    for base_shape, index in [
        ((rows, columns + 5), np.s_[:, 3:-2]),
        ((rows, 2 * columns), np.s_[:, 1::2]),
        ((rows, 3 * columns), np.s_[::-1, ::3]),
        ((rows, columns), np.s_[:, ::-1]),
    ]:
        for order in "CF":
            view = np.zeros(base_shape, x.dtype, order)[index]
            view[...] = x
            yield view


@for_each_dtype
@pytest.mark.parametrize("columns", COLUMN_COUNTS)
def test_elementwise(dtype, columns):
    x = random_normal((5 + 9000 // columns, columns), dtype)
    expected = fa.gelu(x)
    for view, out in zip(generate_layouts(x), generate_layouts(x * 0), strict=True):
        assert_same_bits(fa.gelu(view, out=np.empty_like(x)), expected)
        assert_same_bits(fa.gelu(x, out=out), expected)
        assert_same_bits(fa.gelu(view, out=view), expected)
        assert np.count_nonzero(out.base) == np.count_nonzero(expected)  # no write outside the view
    for up in (x[:1], x[:, :1], x[0, 0]):
        assert_same_bits(fa.reglu(x, up), fa.reglu(x, np.broadcast_to(up, x.shape).copy()))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("columns", COLUMN_COUNTS)
def test_inner_and_outer_reductions_are_bit_identical(dtype, columns):
    x = random_normal((70, columns), dtype)
    for f in (fa.softmax, fa.log_softmax):
        expected = np.stack([f(row) for row in x])
        for view in (x, *generate_layouts(x)):
            assert_same_bits(f(view), expected)


@fa.fuse
def softmax_if_max_exceeds_gain(x, gain):
    row_max = x.max(-1, keepdims=True)
    return np.where(row_max > gain, fa.softmax(x * gain), x - row_max), row_max


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize(
    "columns", [pytest.param(128, marks=pytest.mark.platforms), 200, 513, 2048, 2049, 4096, 4097]
)
def test_batched_rows_have_separate_accumulators(dtype, columns):
    """A batch ends after every 19 rows. The strided copy is processed one row at a time."""
    x, gain = random_normal((3, 20, columns), dtype)[:, 1:], random_normal((3, 19, 1), dtype) * 4
    strided = x.repeat(2, axis=-1)[..., ::2]
    batched, row_by_row = (softmax_if_max_exceeds_gain(view, gain) for view in (x, strided))
    for actual, expected in zip(batched, row_by_row, strict=True):
        assert_same_bits(actual, expected)
    expected = fa.softmax(strided, scale=gain, causal=True)
    assert_same_bits(fa.softmax(x, scale=gain, causal=True, out=x), expected)


def test_reduction_invariant_value_fills_strided_output():
    row_sum = fa.fuse(lambda x: x.sum(-1, keepdims=True))
    x, dy = random_normal((3, 200)), random_normal((3, 1))
    for out in generate_layouts(x):
        assert_same_bits(row_sum.backward(dy, x, out=out), np.broadcast_to(dy, x.shape))


@pytest.mark.parametrize("thread_count", [1, 3])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize(
    "shape",
    [
        pytest.param((1025, 9), marks=pytest.mark.platforms),
        (26_214, 10),
        (3, 9000, 20),
        (600_001, 3),
    ],
)
def test_long_columns_of_a_narrow_array(set_threads, thread_count, dtype, shape):
    """Reducing along columns produces the same bits as reducing the transposed array's rows."""

    def compute_results(x, dy, axis):
        labels = np.full(np.delete(x.shape, axis), x.shape[axis] - 2)
        scale = np.linspace(0.5, 2, labels.size).reshape(np.expand_dims(labels, axis).shape)
        return [
            fa.softmax(y := x.copy(), axis, out=y),
            fa.softmax(x, axis, scale=scale, mask=dy > -2),
            fa.log_softmax.backward(dy, x, axis),
            fa.logsumexp(x, axis, keepdims=True),
            fa.softmax_cross_entropy.value_and_grad(x, labels, axis)[1],
        ]

    set_threads(thread_count)
    x, dy = random_normal(shape, dtype), random_normal(shape, dtype, seed=1)
    transposed_results = compute_results(x.mT.copy(), dy.mT.copy(), -1)
    for actual, expected in zip(compute_results(x, dy, -2), transposed_results, strict=True):
        assert_same_bits(actual, expected.mT)


def test_strided_rows_too_long_to_stage():
    x = random_normal((9000, 40))  # one row per lane, in chunks
    assert_same_bits(fa.softmax(x, 0), fa.softmax(x.T.copy()).T)
    x = random_normal((2, 600_002))[:, ::2]  # lanes within one row, in chunks
    assert_same_bits(fa.softmax(x, causal=True), fa.softmax(x.copy(), causal=True))


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@for_each_dtype
def test_no_out_of_bounds_reads(dtype):
    """The arrays border on protected pages, so an out-of-bounds read crashes the process."""
    page = mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, 10 * page), np.uint8)
    for start in (0, 9 * page):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + start), page, 0) == 0
    readable = memory[page:-page].view(dtype)
    readable[...] = random_normal(readable.shape, dtype)
    for length in (1, 3, 8, 9, 31, 32, 33, 70):
        for block in (readable[: 35 * length], readable[-35 * length :]):
            block = block.reshape(35, length)
            for x in (block, block.T, block[:, ::-1], block[:, (length - 1) % 2 :: 2]):
                out = np.empty(x.shape, dtype)
                assert_same_bits(fa.gelu(x, out=out), fa.gelu(x.copy()))
                assert_same_bits(fa.softmax(x, out=out), fa.softmax(x.copy()))
