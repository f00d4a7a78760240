"""Cases specific to the CPU back end: unaligned, byte-swapped and huge arrays, and threading."""

import tracemalloc

import numpy as np
import pytest

import fastact as fa
from fastact.accuracy.ulp import DTYPES, bfloat16
from fastact_kernels.llvm import jit

from ..accuracy import test_accuracy
from ..support import assert_equal, assert_same_bits, for_each_dtype, random_normal, run_python


@pytest.mark.parametrize("f", [fa.gelu, fa.softmax, fa.logsumexp, fa.glu])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("row_count", [3, 3000])
def test_unaligned_and_byte_swapped(f, dtype, row_count):
    x = random_normal((row_count, 100), dtype)
    expected = f(x)

    def copy_unaligned(source):
        array = np.zeros(source.nbytes + 1, np.uint8)[1:].view(dtype).reshape(source.shape)
        array[...] = source
        return array

    def copy_byte_swapped(source):
        return source.astype(source.dtype.newbyteorder())

    for copy in (copy_unaligned, copy_byte_swapped) * 2:  # the repeat takes the fast path
        assert_same_bits(f(copy(x)), expected)
        assert_equal(f(x, out=copy(expected * 0)), expected)


@for_each_dtype
def test_subnormals_pass_through_clipping_functions(dtype):
    x = np.arange(1, 100, dtype=f"u{dtype.itemsize}").view(dtype)
    for f in (fa.identity, fa.relu, fa.relu6, fa.hard_tanh):
        assert_same_bits(f(x), x)


@pytest.mark.platforms
@pytest.mark.parametrize("thread_count", [2, 3, 8])
def test_results_are_independent_of_thread_count(set_threads, thread_count):
    x = random_normal((701, 1031))
    calls = [
        lambda: fa.gelu(x),
        lambda: fa.gelu(x[:, 3:700]),
        lambda: fa.gelu(x.ravel()[::-2]),
        lambda: fa.sigmoid(x.astype(np.int32)),
        lambda: fa.swiglu.backward(x[0], x, x[:, :1])[1],
        lambda: fa.softmax(x, causal=True),
        lambda: fa.log_softmax(x, 0),
        lambda: fa.prelu.backward(x, x, x[0])[1],
    ]
    set_threads(1)
    expected = [call() for call in calls]
    set_threads(thread_count)
    for call, serial_result in zip(calls * 2, expected * 2, strict=True):
        assert_same_bits(call(), serial_result)


@for_each_dtype
@pytest.mark.parametrize("length", [2**15, 50_257, 2**17 + 70, 2**18 + 1])
def test_long_row_is_independent_of_thread_count(set_threads, dtype, length):
    x, dy = random_normal(2 * length, dtype), random_normal(length, dtype, seed=1)
    row = x[:length]
    calls = [
        lambda: fa.softmax(row),
        lambda: fa.softmax(y := row.copy(), out=y),
        lambda: fa.softmax(x[::2], mask=dy > -2),
        lambda: fa.log_softmax.backward(dy, row),
        lambda: fa.logsumexp(row),
        lambda: fa.softmax_cross_entropy.value_and_grad(row, length - 3)[1],
        lambda: fa.prelu.backward(dy, row, 0.25)[1],
    ]
    set_threads(1)
    expected = [call() for call in calls]
    for thread_count in (2, 5):
        set_threads(thread_count)
        for call, serial_result in zip(calls, expected, strict=True):
            assert_same_bits(call(), serial_result)


@pytest.mark.parametrize("shift", [-5, 5])
def test_large_partial_overlap(set_threads, shift):
    set_threads(2)
    for _ in range(2):
        memory = random_normal(2**20 + 10)
        x, out = memory[5:-5], memory[5 + shift :][: 2**20]
        expected = fa.tanh(x.copy())
        assert_same_bits(fa.tanh(x, out=out), expected)


@for_each_dtype
def test_nontemporal_stores(dtype):
    block, repeats = random_normal(4099, dtype), 2**25 // (4096 * dtype.itemsize)
    x = np.tile(block, repeats)
    out = np.empty(x.size + 1, dtype)[1:]
    assert np.array_equal(fa.silu(x, out=out), np.tile(fa.silu(block), repeats))
    dup = fa.reglu.backward(x, x, x, out=(out, None))[1]  # two outputs with different alignments
    assert np.array_equal(dup, np.tile(fa.reglu(block, block), repeats))


def test_more_than_two_billion_elements():
    x = np.zeros(2**31 + 70, np.float16)  # 4 GB
    x[-70:] = np.arange(-35, 35)
    fa.relu(x, out=x)
    assert_equal(x[-70:], np.maximum(np.arange(-35, 35), 0))
    assert fa.logsumexp(x) == np.float16(np.log(2**31 + np.exp(np.arange(35.0)).sum()))


@pytest.mark.parametrize(
    "call",
    [
        lambda x, out: fa.gelu(x.T, out=out),
        lambda x, out: fa.gelu(x[::-1, ::-1], out=out),
        lambda x, out: fa.gelu(x.view(">f4"), out=out),
        lambda x, out: fa.gelu(out[:, ::2], out=out[:, 1::2]),
        lambda x, out: fa.tanh.backward(x.view(np.int16)[:, ::2], x[0], out=out),
        lambda x, out: fa.softmax(x, 0, out=out),
        lambda x, out: fa.softmax(x, mask=x[0] > 0, causal=True, out=out),
        lambda x, out: fa.softmax(x[:, 1:], None, out=out[:, 1:]),
        lambda x, out: fa.softmax.backward(out, x, out=out),
        lambda x, out: fa.prelu.backward(x, x, x[0], out=(out, None)),
        lambda x, out: fa.maxout(x.T, out=out[:, :512]),
        lambda x, out: fa.glu.backward(x[:, :512], x, out=out),
    ],
)
@pytest.mark.parametrize("thread_count", [1, 2])
def test_allocates_no_large_temporary(set_threads, thread_count, call):
    set_threads(thread_count)
    x, out = random_normal((1024, 1024)), random_normal((1024, 1024))
    call(x, out)
    tracemalloc.start()
    call(x, out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 8


def test_new_parameters_and_shapes_compile_nothing(set_threads, monkeypatch):
    set_threads(1)
    fa.swish(random_normal(3)), fa.softmax(random_normal(3))
    monkeypatch.setattr(jit, "_load_object_code", None)  # fails any compilation or cache hit
    for k, shape in enumerate([(5, 7), (1000,), (70, 3, 40)], 2):
        fa.swish(random_normal(shape).T, beta=k, scale=1 / k)
        fa.softmax(random_normal(shape), 0, scale=k)
    fa.softmax(random_normal((9, 9)), causal=True)


@pytest.mark.parametrize(("first_alpha", "second_alpha"), [(1.0, 2.0), (2.0, 1.0)])
def test_default_and_general_parameter_kernels_compile_together(first_alpha, second_alpha):
    code = """
        import sys, numpy as np, fastact as fa
        from fastact_kernels.llvm import jit
        x = np.ones(3, np.float16)
        fa.elu(x, float(sys.argv[1]))
        jit._load_object_code = None
        fa.elu(x, float(sys.argv[2]))
    """
    run_python(code, str(first_alpha), str(second_alpha))


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
@pytest.mark.parametrize("name", ["gelu", "gelu_tanh", "mish", "sigmoid", "tanh", "softplus"])
def test_accuracy_without_tables(name, dtype, without_tables):
    test_accuracy.test_value_grad_and_backward(fa, name, dtype)


@pytest.mark.platforms
def test_bfloat16_products_round_to_nearest_even():
    x = np.arange(2**16, dtype=np.uint16).view(bfloat16)
    with np.errstate(all="ignore"):
        assert_equal(fa.linear(x, 1.5), (x.astype(np.float32) * 1.5).astype(bfloat16))
        # Rounding a float32 NaN with a full payload must not carry into the sign bit.
        assert np.isnan(fa.prelu(x[-300:], np.uint32([2**31 - 1]).view(np.float32))).all()


def test_int8_operand_with_float16_operand():
    x, dy = np.arange(-40, 40, dtype=np.int8), random_normal(80, np.float16)
    np.testing.assert_allclose(fa.gelu.backward(dy, x), dy * fa.gelu.grad(x), rtol=1e-3, atol=1e-7)
    assert_same_bits(fa.gelu.backward(x, dy), fa.gelu.backward(x.astype(np.float16), dy))
