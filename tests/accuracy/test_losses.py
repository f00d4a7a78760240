"""The two cross-entropies, against their definitions in extended precision."""

import numpy as np
import pytest

import fastact as fa
from fastact.accuracy.ulp import (
    Expected,
    compute_expected,
    get_compute_dtype,
    get_ulp_bound,
    sample_inputs,
)

from ..ops.test_rows import SoftmaxReference
from ..support import assert_equal, assert_within_ulps, for_each_dtype, random_normal

inf, nan = np.inf, np.nan


def check_softmax_loss(api, x, labels, axis=-1, smoothing=0.0):
    """The loss is log_softmax weighted by the targets, and has the same bounds."""
    f, reference, options = (
        api.softmax_cross_entropy,
        SoftmaxReference(x, axis),
        {"label_smoothing": smoothing},
    )
    class_count, smoothing = x.shape[axis], np.longdouble(get_compute_dtype(x.dtype)(smoothing))
    is_label = np.moveaxis(labels[..., None] == np.arange(class_count), -1, axis)
    targets = (1 - smoothing) * is_label + smoothing / class_count
    loss = -reference.sum(targets * np.where(targets > 0, reference.log_y, 0)).squeeze(axis)
    loss_ulps = np.where(is_label, reference.log_softmax_tolerance, 0).max(axis)
    # y − 1 would cancel, even in extended precision.
    gradient = (
        np.where(is_label, np.expm1(reference.log_y) + smoothing, reference.y)
        - smoothing / class_count
    )
    size = abs(gradient) + smoothing * (is_label + 1 / class_count)
    gradient_ulps = 16 + reference.finite_gap.max(axis, keepdims=True)

    reference.check(f(x, labels, axis, **options), loss, loss_ulps)
    actual_loss, actual_gradient = f.value_and_grad(x, labels, axis, **options)
    reference.check(actual_loss, loss, loss_ulps)
    reference.check(actual_gradient, gradient, gradient_ulps, size)
    dy = random_normal(labels.shape, x.dtype, seed=4)
    factor = np.expand_dims(dy.astype(float), axis)
    actual = f.backward(dy, x, labels, axis, **options)
    reference.check(actual, factor * gradient, gradient_ulps, abs(factor) * size)


@for_each_dtype
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_softmax_loss_along_any_axis(api, smoothing, dtype):
    rng = np.random.default_rng(0)
    for shape, axis in [((70, 10), -1), ((5, 1031), -1), ((129, 67), 0), ((3, 40, 35), 1)]:
        x = random_normal(shape, dtype, std=6)
        argmax = x.astype(float).argmax(axis)
        labels = np.where(
            rng.random(argmax.shape) < 0.5, argmax, rng.integers(0, shape[axis], argmax.shape)
        )
        check_softmax_loss(api, x, labels, axis, smoothing)


@pytest.mark.platforms
def test_softmax_loss_at_the_extremes(api):
    check_softmax_loss(api, random_normal((2, 50_257)), np.array([0, 50_256]))
    check_softmax_loss(api, random_normal((3, 1)), np.array([0, 0, 0]))
    check_softmax_loss(api, random_normal((3, 7)), np.array([0, 3, 6]), smoothing=1.0)
    check_softmax_loss(api, np.float32([[1e30, 1e30, -1e30], [-300, 0, -100]]), np.array([1, 0]))


@pytest.mark.parametrize("label_dtype", [np.uint8, np.int16, np.int32, np.uint64])
def test_labels_of_any_integer_type(api, label_dtype):
    check_softmax_loss(api, random_normal((4, 300)), np.array([0, 255, 128, 7], label_dtype))


@for_each_dtype
def test_near_zero_loss_and_gradient_are_accurate(api, dtype):
    x = np.array([[0, -20], [-60, 7], [12, 3]]).astype(dtype)
    check_softmax_loss(api, x, np.array([0, 1, 0]))
    if dtype != np.float16:
        loss, gradient = api.softmax_cross_entropy.value_and_grad(x[:1], np.array([0]))
        actual = np.append(loss, gradient).astype(float)
        np.testing.assert_allclose(actual, [2.06e-9, -2.06e-9, 2.06e-9], rtol=5e-3)


@for_each_dtype
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_negative_label_yields_zero_for_any_logits(api, smoothing, dtype):
    f, options = api.softmax_cross_entropy, {"label_smoothing": smoothing}
    x = np.array([[nan, 1, 2], [inf, 0, 0], [-inf] * 3, [1, 2, 3], [nan, 1, 2]]).astype(dtype)
    labels, dy = np.array([-1, -100, -1, -(2**40), 1]), np.array([nan, inf, 1, 1, 1]).astype(dtype)
    loss, gradient = f.value_and_grad(x, labels, **options)
    assert_equal([loss, f(x, labels, **options)], [[0, 0, 0, 0, nan]] * 2)
    assert_equal(
        [gradient, f.backward(dy, x, labels, **options)], [[[0] * 3] * 4 + [[nan] * 3]] * 2
    )


@pytest.mark.parametrize("label", [3, 2**24 + 1, 2**32, 2**63 - 1])
def test_out_of_range_label(api, label):
    f, x, labels = api.softmax_cross_entropy, random_normal((40, 3)), np.array([0] * 39 + [label])
    loss, gradient = np.full(40, 7, np.float32), np.full_like(x, 7)
    calls = [
        lambda: f(x, labels, out=loss),
        lambda: f.backward(np.ones_like(loss), x, labels, out=gradient),
        lambda: f.value_and_grad(x, labels, out=(loss, gradient)),
    ]
    for call in calls * 2:  # the second call uses the cached execution plan
        if api is fa:
            with pytest.raises(ValueError, match="label"):
                call()
            assert (loss == 7).all() and (gradient == 7).all()
        else:
            results = call()
            for actual in results if isinstance(results, tuple) else [results]:
                assert np.isnan(actual[-1]).all() and np.isfinite(actual[:-1]).all()


def test_class_count_limit(api):
    f, labels = api.softmax_cross_entropy, np.empty(0, int)
    assert f(np.empty((0, 2**24), np.float32), labels).shape == (0,)
    with pytest.raises(ValueError, match="at most 16777216 classes"):
        f(np.empty((0, 2**24 + 1), np.float32), labels)


@for_each_dtype
def test_softmax_loss_of_infinite_logits(api, dtype):
    x = np.array([[0, -inf, 1], [0, -inf, 0]]).astype(dtype)
    check_softmax_loss(api, x, np.array([0, 1]))
    check_softmax_loss(api, x, np.array([0, 1]), smoothing=0.1)
    x = np.array([[-inf] * 3, [0, inf, 1], [0, inf, 1], [nan, 0, 1]]).astype(dtype)
    for actual in api.softmax_cross_entropy.value_and_grad(x, np.array([0, 0, 1, 0])):
        assert np.isnan(actual).all()  # as for log_softmax


def test_softmax_loss_rejects_invalid_arguments(api):
    f, x = api.softmax_cross_entropy, random_normal((2, 3))
    with pytest.raises(TypeError, match="labels"):
        f(x, np.float32([0, 1]))
    with pytest.raises(ValueError, match="labels"):
        f(x, np.array([0, 1, 2]))
    for smoothing in (-0.1, 1.1, nan):
        with pytest.raises(ValueError, match="label_smoothing"):
            f(x, np.array([0, 1]), label_smoothing=smoothing)


def add_expected(a, b):
    return Expected(*(first + second for first, second in zip(a, b, strict=True)))


@for_each_dtype
def test_sigmoid_loss(api, dtype):
    """It is −t·log σ(x) − (1 − t)·log σ(−x), and the two terms of its gradient may cancel."""
    f, x = api.sigmoid_cross_entropy, sample_inputs(dtype, 480 if dtype.itemsize == 8 else 60_000)
    value, derivative = (
        [compute_expected("log_sigmoid", form, z, dtype) for z in (x, -x)]
        for form in ("value", "grad")
    )
    rng, dy = np.random.default_rng(0), random_normal(x.shape, dtype, seed=1)
    soft = np.where(
        rng.random(x.shape) < 0.5, rng.random(x.shape), rng.choice([0, 1e-4, 1], x.shape)
    )
    for targets in (soft, soft > 0.5):
        t = targets.astype(get_compute_dtype(dtype)).astype(np.longdouble)
        loss = add_expected(value[0].scale_by(-t), value[1].scale_by(t - 1))
        gradient = add_expected(derivative[0].scale_by(-t), derivative[1].scale_by(1 - t))
        actual_loss, actual_gradient = f.value_and_grad(x, targets)
        assert_within_ulps(get_ulp_bound("value", dtype), f(x, targets), loss, dtype, x)
        assert_within_ulps(get_ulp_bound("value", dtype), actual_loss, loss, dtype, x)
        assert_within_ulps(get_ulp_bound("grad", dtype), actual_gradient, gradient, dtype, x)
        assert_within_ulps(
            get_ulp_bound("backward", dtype),
            f.backward(dy, x, targets),
            gradient.scale_by(dy),
            dtype,
            x,
        )


@for_each_dtype
def test_sigmoid_loss_of_special_logits(api, dtype):
    x = np.array([-inf, inf, nan] * 3).astype(dtype)
    loss, gradient = api.sigmoid_cross_entropy.value_and_grad(x, np.repeat([0, 1, 0.5], 3))
    assert_equal(loss, [0, inf, nan, inf, 0, nan, inf, inf, nan])
    assert_equal(gradient, [0, 1, nan, -1, 0, nan, -0.5, 0.5, nan])


@pytest.mark.platforms
def test_sigmoid_loss_broadcasts(api):
    x, targets = np.zeros((2, 1), np.float32), np.array([[0, 1, 1, 1]] * 2)
    loss, gradient = api.sigmoid_cross_entropy.value_and_grad(x, targets)
    np.testing.assert_allclose(loss, np.full((2, 4), np.log(2), np.float32), rtol=3e-7, strict=True)
    assert_equal(gradient, [[-1], [-1]])
    assert_equal(api.sigmoid_cross_entropy.backward(np.ones_like(loss), x, targets), gradient)
    assert_equal(api.sigmoid_cross_entropy.value_and_grad(x, True)[1], [[-0.5], [-0.5]])


def test_logits_and_targets_reject_mutual_broadcasting():
    fa.sigmoid_cross_entropy(np.zeros((3, 3)), np.ones(3))
    with pytest.raises(ValueError, match=r"\(3, 1\)"):
        fa.sigmoid_cross_entropy(np.zeros((3, 1)), np.ones(3))
