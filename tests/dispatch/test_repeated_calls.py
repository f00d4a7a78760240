"""The fast path: once a dispatch key is cached, no new shape, layout or scalar reaches Python."""

import functools
import gc
import inspect
import pickle
import sys
import tracemalloc

import cloudpickle
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastact as fa
from fastact._dispatch.dispatcher import Dispatcher

from ..support import assert_same_bits, random_normal, run_python

X = random_normal((6, 8))
# Functions of an array x, an `out` of its shape or None, and a scalar p.
CALLS = {
    "value": lambda x, out, p: fa.elu(x, alpha=p, out=out),
    "backward": lambda x, out, p: fa.tanh.backward(x, x=x[::-1], out=out),
    "two outputs": lambda x, out, p: fa.swiglu.backward(x, x[0], x, out=(None, out))[0],
    "reduction": lambda x, out, p: fa.softmax(x, dim=(0, 1), scale=p, mask=x[0] > 0, out=out),
    "causal": lambda x, out, p: fa.log_softmax(x, causal=True, out=out),
    "split axis": lambda x, out, p: fa.glu.backward(x[:, : x.shape[1] // 2], x, out=out),
    "summed gradient": lambda x, out, p: fa.prelu.backward(x, x, x[1], out=(out, None))[1],
    "labels": lambda x, out, p: fa.softmax_cross_entropy(x, np.arange(len(x)) % 3),
    "0-d output": lambda x, out, p: fa.logsumexp(x, None),
    "Python scalar": lambda x, out, p: fa.gelu(p),
    "list": lambda x, out, p: fa.gelu(x[0].tolist()),
    "NumPy scalar": lambda x, out, p: fa.elu(x[0, 1], np.float32(p)),
    "0-d parameter": lambda x, out, p: fa.swish(x, np.array(p)),
    "scalar and array": lambda x, out, p: fa.silu.backward(p, x, out=out),
    "scalar weight": lambda x, out, p: fa.prelu(x, p, out=out),
}
for_each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@for_each_call
@pytest.mark.parametrize("has_out", [False, True])
def test_new_shapes_strides_and_scalars_stay_on_the_fast_path(call, has_out, monkeypatch):
    def run_call(x, number):
        return call(x, np.empty_like(x) if has_out else None, number)

    def fail_slow_path(self, arguments):
        pytest.fail("the call took the slow path")

    unpickled = pickle.loads(pickle.dumps(random_normal((9, 4), seed=2)))
    inputs = [
        random_normal((3, 70), seed=1),
        random_normal((40, 20))[::-3, ::2],
        random_normal((12, 5)).T,
        unpickled,
    ]
    expected = [run_call(np.array(x), 0.3 + k) for k, x in enumerate(inputs[:1])]
    monkeypatch.setattr(Dispatcher, "call", fail_slow_path)
    expected += [run_call(np.array(x), 1.3 + k) for k, x in enumerate(inputs[1:])]
    for k, (x, reference) in enumerate(zip(inputs, expected, strict=True)):
        actual = run_call(x, 0.3 + k)
        assert type(actual) is type(reference)
        np.testing.assert_allclose(actual, reference, rtol=1e-6)


@pytest.mark.parametrize("order", "CF")
def test_output_follows_input_memory_order(order):
    for shape in [(70,), (), (4, 0), (5, 9), (1, 1), (2, 1, 3), (300, 301)]:
        x = np.array(random_normal(shape), order=order)
        y = fa.softsign(x)
        assert_same_bits(y, x / (1 + abs(x)))
        assert y.flags.f_contiguous == x.flags.f_contiguous
    x = random_normal((3, 4, 5, 6)).transpose(2, 0, 3, 1)
    assert fa.relu(x).strides == fa.softmax(x).strides == x.strides


def test_invalid_calls_raise_after_valid_ones_are_cached():
    out = np.empty_like(X)
    for _ in range(2):
        fa.relu(X, out=out), fa.softmax(X, 1), fa.maxout(X, 2), fa.reglu(X, X.copy())
    with pytest.raises(TypeError, match="axis must be an integer"):
        fa.softmax(X, 1.0)
    with pytest.raises(TypeError, match="pieces must be an integer"):
        fa.maxout(X, 2.0)
    with pytest.raises(ValueError, match="must have shape"):
        fa.relu(X, out=np.empty((8, 6), X.dtype))
    with pytest.raises(ValueError, match="do not broadcast"):
        fa.reglu(X, X.reshape(8, 6).copy())
    out.flags.writeable = False
    with pytest.raises(ValueError, match="writeable"):
        fa.relu(X, out=out)


def test_overlap_is_detected_after_disjoint_calls():
    for length in (40, 40, 41, 80, 40):  # out starts at element 40
        memory = random_normal(200)
        expected = fa.tanh(memory[:length].copy())
        assert_same_bits(fa.tanh(memory[:length], out=memory[40:][:length]), expected)
    for shift in (4, 4, 2, 0, 4):  # interleaved views, which overlap for only some shifts
        memory = random_normal((50, 8))
        expected = fa.tanh(memory[:, :4].copy())
        assert_same_bits(fa.tanh(memory[:, :4], out=memory[:, shift:][:, :4]), expected)


def test_out_is_returned_even_if_it_is_a_view_of_x():
    x = X.copy()
    for out in (x, x[:], x, x[:]):
        assert fa.relu(out=out, x=x) is out


class FloatSubclass(float):
    pass


@pytest.mark.parametrize("cls", [float, np.float64, np.float32, np.float16, FloatSubclass])
def test_signed_zeros_are_distinct_parameters(cls):
    for zero in (0.0, -0.0, 0.0):
        assert_same_bits(fa.hard_tanh(-abs(X) - 1, cls(zero)), np.full_like(X, zero))
        dx = fa.softmax.backward(np.float32([1, 0]), np.float32([0, 0]), scale=cls(zero))
        assert_same_bits(dx, np.float32([zero, -zero]))


def test_scalar_operand_with_arrays_of_any_size():
    for size in (1, 1, 70, 1, 5, 200):
        x = random_normal(size)
        assert_same_bits(fa.reglu(x, 3.0), np.maximum(x, 0) * 3)
        assert_same_bits(fa.reglu(x, np.float64(3)), np.maximum(x.astype(float), 0) * 3)


def test_one_array_as_both_data_and_parameter():
    array = np.array(-1.0)
    for value in (-1.0, -2.0):
        array[()] = value
        assert fa.leaky_relu(array, array) == value * value


def test_wrapper_of_a_compiled_function_pickles():
    expected = fa.elu(X)
    wrapper = functools.wraps(fa.elu)(lambda x: fa.elu(x))
    assert_same_bits(cloudpickle.loads(cloudpickle.dumps(wrapper))(X), expected)
    assert inspect.signature(fa.elu._call).parameters


def test_long_tuple_of_axes():
    x = random_normal((1,) * 20 + (3,))
    for _ in range(2):
        assert_same_bits(fa.softmax(x, tuple(range(21))), fa.softmax(x))


def test_invalid_scalar_raises_after_valid_ones():
    for invalid in (0.0, -1.0, 1e-50, 1e39, np.nan):
        fa.softplus(X, 2.0)
        with pytest.raises(ValueError, match="beta must be"):
            fa.softplus(X, invalid)


def create_view_strategy(memory):
    """Generate 5 × 4 views of `memory`, with any offset and strides of either sign."""
    strides = st.tuples(st.sampled_from([-9, -4, 4, 8, 16]), st.sampled_from([-1, 1, 2, 37]))
    return st.builds(
        lambda start, strides: np.ndarray((5, 4), "f", memory, 4 * start, [4 * s for s in strides]),
        st.integers(60, 80), strides.filter(lambda s: abs(s[0]) >= 4 * s[1] or s[1] > 9),
    )  # fmt: skip


@given(st.data())
def test_planner_detects_every_overlap(data):
    memory = random_normal(300)
    x, out = data.draw(create_view_strategy(memory)), data.draw(create_view_strategy(memory))
    for f in (fa.tanh, fa.softmax):
        f(X, out=np.empty_like(X))
        expected = f(x.copy())
        assert_same_bits(f(x, out=out), expected)


def test_interleaved_halves_stay_on_the_fast_path(monkeypatch):
    x = random_normal((7, 12))
    expected = fa.swiglu(x[:, :6], x[:, 6:], out=np.empty((7, 6), x.dtype))
    monkeypatch.setattr(Dispatcher, "call", None)
    assert_same_bits(fa.swiglu(x[:, :6], x[:, 6:], out=x[:, 6:]), expected)


@pytest.mark.platforms
def test_cache_entries_are_added_while_other_threads_call():
    run_python("""
        import itertools, sys, numpy as np, fastact as fa
        from concurrent.futures import ThreadPoolExecutor
        sys.setswitchinterval(1e-5)
        x = -np.ones(70)
        keys = list(itertools.product([float, int, np.float32, np.int8], "dfqb"))
        def check_call(k):
            cls, dtype = keys[k % len(keys)]
            return (fa.leaky_relu(x.astype(dtype), cls(k % 99)) == -(k % 99)).all()
        with ThreadPoolExecutor(5) as executor:
            assert all(executor.map(check_call, range(5000)))
    """)


@pytest.mark.platforms
@for_each_call
def test_no_reference_leaks(call):
    x, out, number = X.copy(), np.empty_like(X), float("0.75")
    watched = x, out, x.dtype, np.dtype(float), number
    call(x, out, number), call(x, None, number)
    gc.collect()
    counts = list(map(sys.getrefcount, watched))
    tracemalloc.start()
    for _ in range(2000):
        call(x, out, number), call(x, None, number)
    allocated = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert list(map(sys.getrefcount, watched)) == counts
    assert allocated < 20_000


@pytest.mark.skipif(sys.platform != "linux", reason="reads the resident size from /proc")
def test_row_kernels_free_their_scratch_memory():
    """tracemalloc does not see `malloc`. Each of these calls allocates about 200 kB with it."""
    growth = run_python("""
        import numpy as np, fastact as fa
        def get_resident_bytes():
            return int(open("/proc/self/statm").read().split()[1]) * 4096
        long, tall = np.ones((1, 50_000), "f"), np.ones((700, 64), "f")
        def run_calls(count):
            for _ in range(count):
                fa.softmax(long), fa.softmax(tall, 0)
                fa.prelu.backward(tall.T, tall.T, long[0, :700])
        run_calls(10)
        before = get_resident_bytes()
        run_calls(300)
        print(get_resident_bytes() - before)
    """)
    assert int(growth) < 5e6
