"""Any strided view produces the same results as its contiguous copy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastact.accuracy.ulp import DTYPES, bfloat16

from ..support import assert_equal, assert_same_bits, for_each_dtype, random_normal

dtypes = st.sampled_from(DTYPES)
shapes = st.lists(st.sampled_from([0, 1, 1, 2, 3, 7, 33, 70]), max_size=4).map(tuple)
shapes = shapes.filter(lambda shape: np.prod(shape) < 6000)


@st.composite
def views(draw, shape, dtype, may_broadcast=True):
    """Draw a view of `shape` that may be transposed, stepped, reversed, offset and broadcast."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 1, 2, -1, -3])) for _ in shape]
    lengths = [1 if may_broadcast and n and draw(st.integers(0, 5)) == 0 else n for n in shape]
    margin = draw(st.integers(0, 3))
    padded = [n * abs(step) + margin for n, step in zip(lengths, steps, strict=True)]
    base = random_normal([padded[k] for k in order], dtype, seed=draw(st.integers(0, 99)))
    view = base.transpose(np.argsort(order))
    view = view[(*(slice(margin, None) for _ in shape), ...)]
    view = view[(*(slice(None, None, step) for step in steps), ...)]
    return np.broadcast_to(view, shape) if tuple(lengths) != shape else view


def copy_dense(array):
    return np.array(array, order="C")


@given(st.data(), shapes, dtypes)
def test_elementwise_views(api, data, shape, dtype):
    dy, x, up = (data.draw(views(shape, dtype)) for _ in range(3))
    out = data.draw(views(shape, dtype, may_broadcast=False))
    assert_same_bits(api.gelu(x), api.gelu(copy_dense(x)))
    assert api.elu.backward(dy, x, 0.5, out=out) is out
    assert_same_bits(out, api.elu.backward(copy_dense(dy), copy_dense(x), 0.5))
    expected = api.swiglu.backward(*map(copy_dense, (dy, x, up)))
    actual = api.swiglu.backward(dy, x, up, out=(None, out))
    for pair in zip(actual, expected, strict=True):
        assert_same_bits(*pair)


@given(st.data(), shapes.filter(len), st.sampled_from([np.float16, np.float32]))
def test_row_views(api, data, shape, dtype):
    dy, x, mask = (data.draw(views(shape, dtype)) for _ in range(3))
    out = data.draw(views(shape, dtype, may_broadcast=False))
    axes = st.integers(0, len(shape) - 1)
    axis = data.draw(axes | st.none() | st.sets(axes).map(tuple))
    tolerances = {"rtol": 2 * np.finfo(dtype).eps, "atol": 1e-7}
    api.softmax(x, axis, mask=mask, out=out)
    expected = api.softmax(copy_dense(x), axis, mask=copy_dense(mask))
    np.testing.assert_allclose(out, expected, **tolerances)
    expected = api.softmax.backward(copy_dense(dy), copy_dense(x), axis)
    np.testing.assert_allclose(api.softmax.backward(dy, x, axis), expected, **tolerances)
    expected = api.logsumexp(copy_dense(x), axis)
    np.testing.assert_allclose(api.logsumexp(x, axis), expected, **tolerances)


@given(st.data(), st.integers(1, 300), st.sampled_from(["tanh", "softmax", "glu", "maxout"]))
def test_overlapping_output_matches_copied_input(api, data, length, name):
    memory, f = random_normal(2000), api.get(name)

    def draw_slice(count):
        start, step = data.draw(st.integers(0, 40)), data.draw(st.sampled_from([1, 1, 2, -1]))
        return memory[start : start + count * abs(step)][::step]

    x, out = draw_slice(2 * length), draw_slice(length if name in ("glu", "maxout") else 2 * length)
    expected = f(x.copy())
    for _ in range(2):  # the second call takes the fast path
        original = memory.copy()
        assert_same_bits(f(x, out=out), expected)
        memory[:] = original


@for_each_dtype
def test_in_place(api, dtype):
    def check_in_place(f, *arrays, overwrite):
        expected, copies = f(*arrays), [array.copy() for array in arrays]
        is_tuple = isinstance(expected, tuple)
        out = tuple(copies[k] for k in overwrite)
        for _ in range(2):  # the second call takes the fast path
            for copy, original in zip(copies, arrays, strict=True):
                copy[...] = original
            f(*copies, out=out if is_tuple else out[0])
        for pair in zip(out, expected if is_tuple else [expected], strict=True):
            assert_same_bits(*pair)

    dy, x, up = random_normal((3, 40, 70), dtype)
    check_in_place(api.gelu, x, overwrite=[0])
    check_in_place(api.softmax, x, overwrite=[0])
    check_in_place(api.softmax.backward, dy, x, overwrite=[0])
    check_in_place(api.softmax.backward, dy, x, overwrite=[1])
    check_in_place(api.swiglu.backward, dy, x, up, overwrite=[2, 1])
    check_in_place(api.glu.backward, dy[:, :35], x, overwrite=[1])
    check_in_place(api.maxout.backward, dy[:, :35], x, overwrite=[1])
    check_in_place(api.prelu.backward, dy, x, up[0], overwrite=[1, 2])


@for_each_dtype
def test_result_is_independent_of_position_and_neighbours(api, dtype):
    x = random_normal(700, dtype, std=40)
    for f in (api.gelu, lambda x: api.celu(x, -0.5)):
        expected = f(x)
        for start, stop in [(0, 1), (5, 6), (1, 34), (3, 700), (63, 129)]:
            assert_same_bits(f(x[start:stop]), expected[start:stop])


def test_broadcasting_and_promotion(api):
    dy, x = random_normal((5, 1), np.float16), random_normal(7, np.float32)
    promoted = [copy_dense(array).astype(np.float32) for array in np.broadcast_arrays(dy, x)]
    assert_same_bits(api.tanh.backward(dy, x), api.tanh.backward(*promoted))
    assert api.tanh.backward(2.0, dy).dtype == np.float16
    assert api.tanh.backward(np.float64(2), dy).dtype == np.float64
    assert api.swiglu(dy, dy.astype(bfloat16)).dtype == np.float32
    assert api.swiglu(x, np.arange(7)).dtype == np.float64
    wide = random_normal((5, 7), float)
    assert_same_bits(api.softmax.backward(wide, x), api.softmax.backward(wide, x.astype(float)))


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint16, np.int64])
def test_integers_and_booleans_promote_to_float64(api, dtype):
    x = np.arange(12).reshape(3, 4).astype(dtype)
    for f in (api.sigmoid, api.softmax, api.maxout, api.glu):
        assert_same_bits(f(x), f(x.astype(float)))


def test_only_the_output_is_written(api):
    for length in (1, 31, 33, 100):
        for f in (api.sigmoid, api.softmax):
            memory = np.full((3, length + 70), 7, np.float32)
            f(random_normal((3, length)), out=memory[:, 35:-35])
            assert_equal(memory[:, :35], np.full((3, 35), 7))
            assert_equal(memory[:, -35:], np.full((3, 35), 7))
