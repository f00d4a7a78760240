"""Slices, new axes, coefficients, shapes, reductions along any axes, and optional operands.

Values are compared with the body in NumPy, and gradients with its central differences.
"""

import inspect
import math

import numpy as np
import pytest
import scipy.special

import fastact as fa

from ..support import as_tuple, assert_same_bits, for_each_dtype, random_normal


def create_arrays(*shapes):
    return [random_normal(shape, np.float64, seed, std=1) for seed, shape in enumerate(shapes)]


def assert_matches_body(fused, body, *arrays):
    expected = as_tuple(body(*arrays))
    for actual, value in zip(as_tuple(fused(*arrays)), expected, strict=True):
        np.testing.assert_allclose(actual, value, 1e-11, 1e-12, strict=True)
    grad_outputs = tuple(random_normal(np.shape(y), np.float64, seed=20) for y in expected)
    names = tuple(inspect.signature(body).parameters)[: len(arrays)]
    dy = grad_outputs if len(grad_outputs) > 1 else grad_outputs[0]
    for k, gradient in enumerate(as_tuple(fused.backward(dy, *arrays, wrt=names))):
        direction = random_normal(np.shape(arrays[k]), np.float64, seed=30)
        totals = []
        for step in (1e-7, -1e-7):
            outputs = as_tuple(body(*arrays[:k], arrays[k] + step * direction, *arrays[k + 1 :]))
            totals.append(sum(np.sum(y * dy) for y, dy in zip(outputs, grad_outputs, strict=True)))
        assert np.shape(gradient) == np.shape(arrays[k])
        difference = (totals[0] - totals[1]) / 2e-7
        assert np.sum(gradient * direction) == pytest.approx(difference, rel=1e-5, abs=1e-5)


def rotate_half(x):
    half = x.shape[-1] // 2
    return np.concatenate([-x[..., half:], x[..., :half]], axis=-1)


def rope(x, cos, sin):
    return x * cos + rotate_half(x) * sin


def split_gate(x):
    gate, up = np.split(x, 2, axis=-1)
    return gate * scipy.special.expit(gate) * up


def interleaved_gate(x):
    return np.tanh(x[..., ::2]) * (x[..., 1::2] + 1)


def rope_by_stacking(x, cos, sin):
    even, odd = x[..., ::2], x[..., 1::2]
    return np.stack([even * cos - odd * sin, even * sin + odd * cos], axis=-1).reshape(x.shape)


def rope_by_assignment(x, cos, sin):
    y = np.empty_like(x)
    y[..., 0::2] = x[..., 0::2] * cos - x[..., 1::2] * sin
    y[..., 1::2] = x[..., 0::2] * sin + x[..., 1::2] * cos
    return y


def partial_rope(x, cos, sin):
    width = cos.shape[-1]
    return np.concatenate([rope(x[..., :width], cos, sin), x[..., width:]], axis=-1)


def pade(x, numerator, denominator):
    return np.polyval(numerator[::-1], x) / (1 + abs(denominator[0] * x + denominator[-1] * x**2))


def batch_norm(x, weight, bias):
    mean, variance = x.mean(axis=(0, 2, 3), keepdims=True), x.var(axis=(0, 2, 3))
    y = (x - mean) / np.sqrt(variance[:, None, None] + 1e-5)
    return y * weight[:, None, None] + bias.reshape(1, -1, 1, 1), variance


def group_norm(x, weight, bias):
    axes = tuple(range(2, x.ndim))
    y = (x - x.mean(axes, keepdims=True)) / (x.std(axes, keepdims=True) + 1e-5)
    return np.tanh(y * weight[..., None, None] + bias[..., None, None])


def normalize_then_gate(x, bias):
    value, gate = np.split((x + bias) / x.std(-1, keepdims=True), 2, axis=-1)
    return value * gate


def scale_by_lengths(x):
    rows, columns = x.shape
    return x * rows / np.sqrt(columns) + x.size + x.ndim + columns // 3


# A body, and the shapes of its arguments in each call. Later calls find the earlier calls' plans.
CASES = {
    "split gate": (split_gate, [(3, 8)], [(70,)], [(2, 0)], [(3, 2)]),
    "interleaved gate": (interleaved_gate, [(3, 140)], [(2,)]),
    "unused part": (lambda x: x[..., 1::3] ** 2, [(2, 9)]),
    "rope": (rope, [(2, 3, 8), (3, 8), (3, 8)], [(2, 3, 8), (3, 1), (3, 8)]),
    "stacking": (rope_by_stacking, [(2, 3, 8), (3, 4), (3, 4)]),
    "assignment": (rope_by_assignment, [(2, 3, 8), (3, 4), (3, 4)]),
    "partial rope": (partial_rope, [(3, 16), (3, 4), (3, 4)], [(3, 12), (3, 6), (3, 6)]),
    "concatenation": (lambda x: np.concatenate([np.sin(x), x], 1), [(3, 5)], [(3, 1)]),
    "repeat": (lambda x, c: x * np.repeat(c, 2, axis=-1), [(3, 8), (4,)]),
    "broadcast part": (lambda x, g: x * g[..., :1] + g[..., 1:], [(3, 5), (3, 2)]),
    "whole and parts": (normalize_then_gate, [(3, 8), (8,)]),
    "reduced part": (lambda x: x[..., ::2] - x[..., 1::2].max(-1, keepdims=True), [(3, 8)]),
    "coefficients": (pade, [(3, 8), (4,), (2,)], [(3, 8), (3,), (3,)], [(), (4,), (2,)]),
    "last-axis index": (lambda z: z[..., 0] * z[..., 1], [(3, 4, 2)]),
    "new axis": (lambda x, c: np.exp(-((x[..., None] - c) ** 2)), [(3, 4), (5,)], [(4,), (4,)]),
    "reduced new axis": (lambda x, c: np.cos(x[..., None] * c).sum(-1) + x, [(3, 4), (5,)]),
    "batch norm": (batch_norm, [(2, 3, 4, 5), (3,), (3,)], [(1, 3, 1, 5), (3,), (1,)]),
    "group norm": (group_norm, [(2, 2, 3, 4, 5), (2, 3), (2, 3)], [(2, 2, 3, 4, 5), (2, 3), (1,)]),
    "all axes": (lambda x: (x - x.mean()) / abs(x).max(), [(3, 4)], [(2, 3, 4)]),
    "first axis": (lambda x, w: np.linalg.norm(x, axis=0) * w, [(3, 4), (4,)], [(3,), (3,)]),
    "filled reduction": (lambda x: np.full_like(x, x.mean(0)), [(3, 4)]),
    "lengths": (scale_by_lengths, [(3, 8)], [(5, 7)]),
    "specialized length": (lambda x: x / math.sqrt(x.shape[-1]) + len(x), [(3, 8)], [(2, 5)]),
}


@pytest.mark.parametrize("name", CASES)
def test_body_matches_numpy(to_backend, name):
    body, *calls = CASES[name]
    fused = to_backend(fa.fuse(body))
    for shapes in calls:
        assert_matches_body(fused, body, *create_arrays(*shapes))


def test_built_ins_along_other_axes():
    (x,) = create_arrays((3, 4, 6))
    softmax = fa.fuse(lambda x: fa.softmax(x, axis=(0, 1)) + fa.logsumexp(x, axis=(1, 0)))
    expected = scipy.special.softmax(x, (0, 1)) + scipy.special.logsumexp(x, (0, 1))
    np.testing.assert_allclose(softmax(x), expected)
    expected = (x[..., :3] + 1) * scipy.special.expit(x[..., 3:] + 1)
    np.testing.assert_allclose(fa.fuse(lambda x: fa.glu(x + 1))(x), expected)


def test_new_lengths_build_no_plan(record_plans):
    for body in (scale_by_lengths, rotate_half, lambda x: x.sum(axis=0)):
        fused = fa.fuse(body)
        fused(np.ones((3, 8)))
        assert record_plans(lambda fused=fused: fused(np.ones((5, 12)))) == []


def test_gradients_of_chunks_come_from_one_kernel(record_plans):
    x, numerator, denominator = create_arrays((3, 8), (4,), (2,))
    (plan,) = record_plans(lambda: fa.fuse(pade).backward(x, x, numerator, denominator))
    assert len(plan.launches) == 1


def test_elementwise_derivative():
    x, c = create_arrays((5,), (3,))
    polynomial = fa.fuse(lambda x, c=None: np.polyval(c, x))
    np.testing.assert_allclose(polynomial.grad(x, c), np.polyval(np.polyder(c), x))
    with pytest.raises(TypeError, match="use backward"):
        fa.fuse(rotate_half).grad(np.ones(4))


def test_grad_output_broadcasts_over_a_concatenation():
    fused, x = fa.fuse(rotate_half), np.ones((3, 8))
    for dy in (2.0, np.full((3, 1), 2.0), np.array(2.0)):
        assert fused.backward(dy, x).tolist() == [[2] * 4 + [-2] * 4] * 3
    with pytest.raises(ValueError, match="do not broadcast"):
        fused.backward(np.ones((3, 2)), x)


def test_out_may_overlap_a_split_input():
    def deinterleave(x):
        return np.concatenate([x[..., ::2], x[..., 1::2]], axis=-1)

    for body in (rotate_half, deinterleave):
        fused = fa.fuse(body)
        for _ in range(2):  # the slow path, and then the fast one
            (x,) = create_arrays((3, 600))
            expected = body(x)
            assert fused(x, out=x) is x
            assert_same_bits(x, expected)
    with pytest.raises(ValueError, match=r"out must have shape \(3, 600\)"):
        fused(x, out=np.empty((3, 300)))
    with pytest.raises(ValueError, match=r"out must have shape \(3,\)"):
        fa.fuse(lambda x, c: x * c[0]).backward(1.0, x, np.ones(3), wrt="c", out=np.ones(2))


@for_each_dtype
def test_interleaved_operands_match_separate_arrays(to_backend, dtype):
    interleaved = to_backend(fa.fuse(lambda x: fa.silu(x[..., ::2]) * x[..., 1::2]))
    separate = to_backend(fa.fuse(lambda gate, up: fa.silu(gate) * up))
    wide = random_normal((3, 9000), dtype)
    for x in (wide, wide[:, :204], wide[0, :6], np.asfortranarray(wide[:, :64])):
        halves = x[..., ::2].copy(), x[..., 1::2].copy()
        assert_same_bits(interleaved(x), separate(*halves))
        expected = np.stack(separate.backward(halves[0], *halves), -1).reshape(x.shape)
        assert_same_bits(interleaved.backward(halves[0], x), expected)


@pytest.mark.parametrize("count", [3, 4])
def test_wider_groups_of_interleaved_operands(count):
    def reverse_groups(x):
        return np.stack([x[..., k::count] for k in range(count)][::-1], -1).reshape(x.shape)

    fused = fa.fuse(reverse_groups)
    for x in create_arrays((3, 5004), (3, 5004)), [random_normal((7, 12), np.float16)]:
        for array in (x[0], x[0][:, :12]):
            assert_same_bits(fused(array), reverse_groups(array))


# A body, shapes for which it is valid, shapes for which it is not, and the error.
INVALID_SHAPES = [
    (split_gate, [(3, 8)], [(3, 7)], "multiple of 2; got shape \\(3, 7\\)"),
    (split_gate, [(3, 8)], [(3, 1)], "length 1 cannot be split into 2"),
    (split_gate, [(3, 8)], [()], "at least one axis"),
    (rope, [(3, 8), (8,), (8,)], [(3, 8), (2,), (8,)], "do not broadcast"),
    (lambda x, c: x * c[2], [(4,), (3,)], [(4,), (2,)], "index 2 is out of bounds"),
    (lambda x, w: x * w[:, None], [(3, 4), (3,)], [(3, 4), ()], "too many indices"),
    (lambda x: x * x.shape[2], [(2, 3, 4)], [(2, 3)], "out of range"),
    (lambda x: x.sum(axis=(0, 2)), [(2, 3, 4)], [(2, 3)], "axis 2 is out of bounds"),
    (lambda x, y: np.concatenate([x, y], -1), [(3, 4)] * 2, [(3, 4), (1, 4)], "equal shapes"),
    (lambda x, y: np.concatenate([x, y], -1), [(3, 4)] * 2, [(3, 4), (3, 1)], "do not broadcast"),
    (lambda x, y: x * y.sum((0, 1)), [(3, 4)] * 2, [(3, 4), (1, 4)], "all of the reduction axes"),
]


@pytest.mark.parametrize(
    ("body", "valid", "invalid", "message"), INVALID_SHAPES, ids=range(len(INVALID_SHAPES))
)
def test_invalid_shapes_do_not_reuse_a_plan(body, valid, invalid, message):
    fused, arrays = fa.fuse(body), create_arrays(*valid)
    np.testing.assert_allclose(fused(*arrays), body(*arrays))
    with pytest.raises((ValueError, IndexError), match=message):
        fused(*create_arrays(*invalid))


def modify_a_slice(x):
    y = x * 2
    half = y[..., ::2]
    half += 1
    return y


UNSUPPORTED_BODIES = [
    (lambda x: np.sort(x), "sort.*compute it outside"),
    (lambda x: x[x > 0], "np.where"),
    (lambda x: x[..., [0, 1]], "indexing with an array, a list"),
    (lambda x: x[1:], "any axis but the last"),
    (lambda x: np.split(x, 2)[0], "only the last axis"),
    (lambda x: x.reshape(4, 2, -1), "reshape outside"),
    (lambda x: np.stack([x, x], -1), "np.stack"),
    (lambda x: x * x[..., ::2], "differ in length"),
    (lambda x: x[..., 1:], "64 equal parts"),
    (lambda x: x[..., ::2] * x[..., :32], "contiguous parts and with a step"),
    (lambda x: x.sum(0, keepdims=True) + x.sum(1, keepdims=True), "for each set of axes"),
    (lambda x: x[..., None] * x, "two different shapes"),
    (lambda x: fa.softmax(x)[..., ::2], "whole last axis that is also split"),
    (lambda x: np.concatenate([x.sum(-1, keepdims=True)] * 2, -1), "return a tuple"),
    (modify_a_slice, "shares memory"),
]


@pytest.mark.parametrize(
    ("body", "message"), UNSUPPORTED_BODIES, ids=range(len(UNSUPPORTED_BODIES))
)
def test_unsupported_body_error_names_a_remedy(body, message):
    with pytest.raises(TypeError, match=message):
        fa.fuse(body)(np.ones((4, 64)))


def test_optional_operand(record_plans):
    def add_bias(x, bias=None):
        return np.tanh(x if bias is None else x + bias)

    fused, (x, bias) = fa.fuse(add_bias), create_arrays((3, 4), (2, 1, 4))
    for arguments in ([x], [x, bias], [x, 0.5]):
        assert_matches_body(fused, add_bias, *arguments)
    assert record_plans(lambda: fused(x, 0.25)) == []
    assert [fused(x, value)[0, 0] for value in (1, 2)] == pytest.approx(np.tanh(x[0, 0] + [1, 2]))
    assert fused(np.float32([1]), np.ones(1)).dtype == np.float32
    with pytest.raises(ValueError, match="wrt must name"):
        fused.backward(x, x, wrt="bias")


def test_optional_axes_are_an_option():
    fused, x = fa.fuse(lambda x, axis=None: x.sum(axis)), np.ones((2, 3, 4))
    for axis in (None, 1, (0, 1), (0, 2), np.int64(2)):
        np.testing.assert_array_equal(fused(x, axis), x.sum(axis), strict=True)


def test_optional_float_is_an_option_if_the_body_needs_its_value():
    def cap_logits(x, cap=None):
        return x * math.sqrt(cap) if cap else x

    fused = fa.fuse(cap_logits)
    assert [fused(1.0, cap) for cap in (4.0, 9.0, 0.0, None, 4.0)] == [2, 3, 1, 1, 2]
    assert fa.fuse(lambda x: fused(x, 16.0))(1.0) == 4
    with pytest.raises(TypeError, match="`if`"):
        fused(1.0, np.ones(2))


@pytest.mark.parametrize(
    ("body", "shapes"),
    [
        (lambda x, running: 0.9 * running + 0.1 * x.mean(0), [(1, 4), (4,)]),
        (lambda x, r: x.mean(1) * r, [(2, 1, 4), (4,)]),
        (lambda x, r: x.mean((0, 2, 3)) * 0.1 + r, [(1, 3, 1, 1), (3,)]),
        (lambda x, w: (x * w).sum() * w, [(1,), ()]),
    ],
)
def test_first_call_removes_reduced_axes_of_length_one(body, shapes):
    fused, arrays = fa.fuse(body), create_arrays(*shapes)
    assert_matches_body(fused, body, *arrays)
    gradients = fused.backward(np.ones_like(body(*arrays)), *arrays)
    assert [np.shape(gradient) for gradient in gradients] == shapes


def test_a_length_is_an_integer_in_keys_text_and_shifts():
    def body(x):
        length = x.shape[-1]
        return x * {8: 2}.get(length, 1) + {"d8": 3}.get(f"d{x.shape[0]:d}", 0) + (x.shape[1] >> 1)

    fused = fa.fuse(body)
    for shape in ((8, 4, 8), (2, 6, 4)):
        assert_matches_body(fused, body, *create_arrays(shape))


def test_norm_and_std_have_a_zero_gradient_at_zero():
    dy = np.ones((1, 2))
    by_norm = fa.fuse(lambda x: x / (np.linalg.norm(x, axis=-1, keepdims=True) + 0.5))
    by_std = fa.fuse(lambda x: x / (x.std(-1, keepdims=True) + 0.5))
    assert by_norm.backward(dy, 0 * dy).tolist() == by_std.backward(dy, dy).tolist() == [[2, 2]]
