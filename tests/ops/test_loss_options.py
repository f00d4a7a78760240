"""The losses' reductions, weights, ignored labels and probabilities, against plain NumPy."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import fastact as fa
from fastact._dispatch.specialization import list_specializations
from fastact._dispatch.validation import ValidatedCall
from fastact.accuracy.array_references import ARRAY_REFERENCES
from fastact.accuracy.ulp import DTYPES, get_compute_dtype

from ..support import assert_equal, assert_same_bits, random_normal
from .test_rows import SoftmaxReference

inf, nan = np.inf, np.nan
compute_softmax_loss = ARRAY_REFERENCES["softmax_cross_entropy"].value
compute_sigmoid_loss = ARRAY_REFERENCES["sigmoid_cross_entropy"].value
LOGITS = random_normal((6, 5), float)
LABELS = np.array([0, 4, 2, -100, 2, 1])
WEIGHT = np.array([0.5, 2, 1, 0, 3])
PROBABILITIES = abs(random_normal((6, 5), float, seed=1)) / 8  # the rows need not sum to 1
FLOAT16, BFLOAT16, FLOAT32, _ = DTYPES


def compute_numerical_gradient(function, x, dy, step=1e-6):
    deltas = step * np.eye(x.size).reshape(-1, *x.shape)
    differences = [np.sum(dy * (function(x + d) - function(x - d))) for d in deltas]
    return np.reshape(differences, x.shape) / (2 * step)


def assert_close(actual, expected, dtype):
    tolerance = {"float16": 1e-3, "bfloat16": 8e-3, "float32": 2e-6}.get(np.dtype(dtype).name, 1e-7)
    assert (actual.dtype, actual.shape) == (dtype, np.shape(expected))
    np.testing.assert_allclose(actual.astype(float), expected, tolerance, 1e-6)


def check_loss(function, reference, x, targets, mode, **options):
    """Compare `mode` of a reduced loss with `reference`, which is differentiated numerically."""

    def evaluate_reference(logits):
        return reference(logits, targets, **options)

    loss = evaluate_reference(x.astype(float))
    loss_dtype = get_compute_dtype(x.dtype)
    dy = random_normal(np.shape(loss), loss_dtype, seed=2) if mode == "backward" else np.ones(())
    gradient = compute_numerical_gradient(evaluate_reference, x.astype(float), dy.astype(float))
    if mode == "value":
        assert_close(function(x, targets, **options), loss, loss_dtype)
    elif mode == "backward":
        assert_close(function.backward(dy, x, targets, **options), gradient, x.dtype)
    else:
        actual_loss, actual_gradient = function.value_and_grad(x, targets, **options)
        assert_close(actual_loss, loss, loss_dtype)
        assert_close(actual_gradient, gradient, x.dtype)


# Each combination compiles its own kernels. test_losses_against_torch.py has all of them.
@pytest.mark.parametrize(
    ("labels", "dtype", "mode", "options"),
    [
        (LABELS, FLOAT16, "backward", {"reduction": "mean", "ignore_index": 2}),
        (LABELS, FLOAT32, "value", {"reduction": "sum", "weight": WEIGHT, "label_smoothing": 0.25}),
        (PROBABILITIES, BFLOAT16, "value_and_grad", {"reduction": "sum", "label_smoothing": 0.25}),
    ],
)
def test_softmax_loss(api, labels, dtype, mode, options):
    x = LOGITS.astype(dtype)
    check_loss(api.softmax_cross_entropy, compute_softmax_loss, x, labels, mode, **options)


@pytest.mark.parametrize(
    ("dtype", "mode", "options"),
    [
        (FLOAT16, "value_and_grad", {"reduction": "sum"}),
        (BFLOAT16, "backward", {"reduction": "mean", "pos_weight": WEIGHT}),
    ],
)
def test_sigmoid_loss(api, dtype, mode, options):
    x, targets = LOGITS.astype(dtype), PROBABILITIES > 0.3
    check_loss(api.sigmoid_cross_entropy, compute_sigmoid_loss, x, targets, mode, **options)


def test_weighted_mean_for_any_axis_and_batch_shape(api):
    # The square shapes would also broadcast against `weight` along the wrong axis.
    for shape, axis in [((2, 5, 5), 1), ((5, 5), 0), ((1, 5), 1), ((6, 5), 1)]:
        x = random_normal(shape, float)
        labels = np.asarray(random_normal(shape, seed=1).argmax(axis))
        labels.flat[1:2] = 255
        check_loss(
            api.softmax_cross_entropy, compute_softmax_loss, x, labels, "value_and_grad", axis=axis,
            reduction="mean", weight=WEIGHT + 1, ignore_index=255,
        )  # fmt: skip


def test_sigmoid_mean_with_broadcast_logits(api):
    check_loss(
        api.sigmoid_cross_entropy, compute_sigmoid_loss, LOGITS[:, :1], PROBABILITIES,
        "value_and_grad", reduction="mean", pos_weight=3.0,
    )  # fmt: skip


@pytest.mark.parametrize("row_count", [6, 0])
def test_mean_of_no_rows_is_nan_with_a_zero_gradient(api, row_count):
    x, labels = np.full((row_count, 5), nan), np.full(row_count, 255)
    options = {"reduction": "mean", "weight": WEIGHT, "ignore_index": 255}
    loss, gradient = api.softmax_cross_entropy.value_and_grad(x, labels, **options)
    assert_equal(loss, nan)
    assert_equal(gradient, np.zeros(x.shape))
    assert_equal(api.sigmoid_cross_entropy(x[:0], x[:0], "mean"), nan)


def test_large_mean_is_accurate_and_works_in_place(api):
    x = random_normal((30_000, 5))
    labels = np.resize(LABELS, len(x))
    loss, gradient = api.softmax_cross_entropy.value_and_grad(x, labels, reduction="mean")
    expected = compute_softmax_loss(x.astype(float), labels, reduction="mean")
    np.testing.assert_allclose(loss, expected, 3e-7)
    out = np.empty((), np.float32), x
    api.softmax_cross_entropy.value_and_grad(x, labels, reduction="mean", out=out)
    assert_same_bits(out[0], loss)
    assert_same_bits(x, gradient)


def test_probabilities_at_the_extremes(api):
    x = np.float32([[0, -20, -inf], [0, 0, -inf], [0, nan, 1], [0, inf, 1]])
    targets = np.float32([[1, 0, 0], [0.5, 0, 0.5], [1, 0, 0], [1, 0, 0]])
    loss, gradient = api.softmax_cross_entropy.value_and_grad(x, targets)
    tiny = np.exp(-20)
    np.testing.assert_allclose(loss, [tiny, inf, nan, nan], 1e-6)
    np.testing.assert_allclose(gradient, [[-tiny, tiny, 0], [0, 0.5, -0.5], *[[nan] * 3] * 2], 1e-6)


def test_error_bound_with_probabilities(api):
    x, targets = random_normal((200, 100), std=6), abs(random_normal((200, 100), seed=1)) ** 4
    reference, exact_targets = SoftmaxReference(x, -1), targets.astype(np.longdouble)
    loss, gradient = api.softmax_cross_entropy.value_and_grad(x, targets)
    ulps = 16 + reference.finite_gap.max(-1, keepdims=True)
    reference.check(loss, -(exact_targets * reference.log_y).sum(-1), ulps[:, 0])
    predicted = reference.y * exact_targets.sum(-1, keepdims=True)
    reference.check(gradient, predicted - exact_targets, ulps, predicted + exact_targets)


def test_pos_weight_at_infinite_logits(api):
    x, targets = np.float32([-inf, inf, -inf, inf, nan]), np.float32([0, 1, 1, 0, 0])
    loss, gradient = api.sigmoid_cross_entropy.value_and_grad(x, targets, pos_weight=3.0)
    assert_equal([loss, gradient], [[0, 0, inf, inf, nan], [0, 0, -3, 1, nan]])


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("weight", [None, WEIGHT])
def test_one_kernel_reads_the_logits(reduction, weight):
    function = fa.softmax_cross_entropy.value_and_grad
    arguments = function.schema.bind((LOGITS, LABELS), {"reduction": reduction, "weight": weight})
    call = ValidatedCall(function.schema, arguments)
    plan = function.dispatcher.get_plan(call.traced_op, list_specializations(call, False)[-1])
    assert sum(0 in launch.buffer_indices for launch in plan.launches) == 1


@pytest.mark.parametrize(
    ("labels", "options", "error", "message"),
    [
        (LABELS, {"reduction": "avg"}, ValueError, "reduction must be .* got 'avg'"),
        (LABELS, {"ignore_index": 1.5}, ValueError, "ignore_index must be .* got 1.5"),
        (LABELS, {"ignore_index": 10**400}, ValueError, "ignore_index must be"),
        (LABELS, {"weight": WEIGHT[:1]}, ValueError, r"weight must have shape \(5,\), got \(1,\)"),
        (LABELS, {"weight": WEIGHT[None]}, ValueError, "weight must be 1-d"),
        (LABELS + 5, {"ignore_index": 9}, ValueError, "less than the 5 classes, got 7"),
        (PROBABILITIES, {"ignore_index": 0}, ValueError, "ignore_index=0 needs integer labels"),
        (PROBABILITIES[0], {}, TypeError, r"probabilities of shape \(6, 5\)"),
        (1.0, {}, TypeError, "labels must be integers"),
    ],
)
def test_invalid_options(labels, options, error, message):
    with pytest.raises(error, match=message):
        fa.softmax_cross_entropy(LOGITS, labels, **options)


def test_invalid_uses_of_a_reduced_loss():
    with pytest.raises(ValueError, match=r"dy must be a scalar.*\(6,\)"):
        fa.softmax_cross_entropy.backward(np.ones(6), LOGITS, LABELS, reduction="sum")
    with pytest.raises(ValueError, match="wrt must name"):
        fa.softmax_cross_entropy.backward(np.ones(6), LOGITS, LABELS, wrt="labels")
    with pytest.raises(TypeError, match='reduction="none"'):
        fa.fuse(lambda x, t: fa.sigmoid_cross_entropy(x, t, "mean"))(LOGITS, PROBABILITIES)


@pytest.mark.parametrize("labels", [LABELS, PROBABILITIES], ids=["indices", "probabilities"])
def test_containers_align_the_labels_and_class_weights(labels):
    function, options = fa.softmax_cross_entropy.value_and_grad, {"reduction": "mean"}
    expected_loss, expected_gradient = function(LOGITS, labels, weight=WEIGHT, **options)
    reference_loss = compute_softmax_loss(LOGITS, labels, weight=WEIGHT, **options)
    np.testing.assert_allclose(expected_loss, reference_loss)
    frame, weight = pd.DataFrame(LOGITS), pd.Series(WEIGHT)[::-1]
    pandas_labels = (pd.Series if labels.ndim == 1 else pd.DataFrame)(labels)[::-1]
    dims = ["row", "class"]
    array = xr.DataArray(LOGITS, dims=dims).T
    named_labels = xr.DataArray(labels, dims=dims[: labels.ndim])
    named_weight = xr.DataArray(WEIGHT, dims="class")
    loss, gradient = function(array, named_labels, "class", weight=named_weight, **options)
    for actual in [(loss, gradient.T), function(frame, pandas_labels, weight=weight, **options)]:
        np.testing.assert_allclose(actual[0], expected_loss)
        np.testing.assert_allclose(actual[1], expected_gradient, atol=1e-16)


def test_reduced_loss_skips_masked_rows():
    x, options = np.ma.masked_invalid(np.r_[LOGITS, [[0, nan, 0, 0, 0]]]), {"weight": WEIGHT}
    function = fa.softmax_cross_entropy.value_and_grad
    loss, gradient = function(x, np.r_[LABELS, 0], reduction="mean", **options)
    expected_loss, expected_gradient = function(LOGITS, LABELS, reduction="mean", **options)
    assert loss == expected_loss and gradient.mask[-1].all()
    assert_equal(gradient[:-1].filled(nan), expected_gradient)
    with pytest.raises(ValueError, match='reduction must be "none"'):
        fa.sigmoid_cross_entropy(x, 1.0, "mean")


@pytest.mark.parametrize(
    ("function", "targets", "options"),
    [
        (fa.softmax_cross_entropy, LABELS, {"weight": WEIGHT}),
        (fa.sigmoid_cross_entropy, PROBABILITIES, {"pos_weight": WEIGHT}),
    ],
)
def test_dask_sums_over_chunks_and_refuses_a_mean(function, targets, options):
    for reduction, chunks in [("sum", (4, 2)), ("mean", -1)]:
        lazy = da.from_array(LOGITS, chunks)
        expected = function.value_and_grad(LOGITS, targets, reduction=reduction, **options)
        actual = function.value_and_grad(lazy, targets, reduction=reduction, **options)
        assert actual[0].shape == ()
        for result, expected_result in zip(da.compute(*actual), expected, strict=True):
            np.testing.assert_allclose(result, expected_result, strict=True)
    with pytest.raises(ValueError, match='use reduction="sum"'):
        function(da.from_array(LOGITS, 2), targets, reduction="mean", **options)
