"""The softmax family and maxout, against plain NumPy in extended precision."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastact.accuracy.ulp import (
    DTYPES,
    compute_ulp_size,
    get_compute_dtype,
    get_underflow_threshold,
)

from ..support import assert_equal, assert_same_bits, for_each_dtype, random_normal

inf, nan = np.inf, np.nan
F32 = np.dtype(np.float32)


class SoftmaxReference:
    """The exact softmax `y` of the logits z, and checks against the documented ULP bounds.

    `gap` is max(z) − z, or inf for a masked element. The bounds grow with it.
    """

    def __init__(self, x, axis=-1, scale=1.0, mask=None, causal=False):
        self.dtype, self.axis = x.dtype, axis
        compute_dtype = get_compute_dtype(x.dtype)
        self.scale = np.asarray(scale).astype(compute_dtype).astype(np.longdouble)
        z, self.is_included = x.astype(np.longdouble), np.ones(x.shape, bool)
        z = np.multiply(z, self.scale, out=z, where=z != -inf)
        if mask is not None and mask.dtype == bool:
            self.is_included &= mask
        elif mask is not None:
            z = z + mask.astype(compute_dtype)
        if causal:
            self.is_included &= np.tri(*x.shape[-2:], x.shape[-1] - x.shape[-2], bool)
        z = np.where(self.is_included, z.astype(compute_dtype), -inf).astype(np.longdouble)
        self.row_max = z.max(axis, keepdims=True)
        with np.errstate(all="ignore"):
            self.gap = np.where(self.is_included, self.row_max - z, inf)
            ties = self.sum(self.gap == 0) - 1
            other_terms = self.sum(np.where(self.gap == 0, 0, np.exp(-self.gap))) + ties
            self.log_sum = np.log1p(other_terms)
            self.log_y = np.where(self.is_included, -self.gap - self.log_sum, -inf)
            # exp(log_y) would be too coarse where longdouble is float64, as on Windows.
            self.y = np.where(self.is_included, np.exp(-self.gap) / (1 + other_terms), 0)
        self.finite_gap = np.where(np.isfinite(self.gap), self.gap, 0)

    def sum(self, terms):
        return terms.sum(self.axis, keepdims=True)

    def check(self, actual, expected, max_ulps, ulp_of=None):
        """Allow `max_ulps` ULP of `ulp_of` (default: `expected`), plus a 16-bit rounding."""
        assert (actual.dtype, actual.shape) == (self.dtype, expected.shape)
        finite = np.isfinite(expected)
        assert_equal(actual[~finite], expected[~finite])
        tolerance = max_ulps * compute_ulp_size(
            expected if ulp_of is None else ulp_of, get_compute_dtype(self.dtype)
        )
        if self.dtype.itemsize == 2:
            tolerance = tolerance + compute_ulp_size(expected, self.dtype) / 2
        error = abs(actual[finite].astype(float) - expected[finite])
        assert np.all(error <= tolerance[finite] + get_underflow_threshold(self.dtype))

    def check_softmax(self, actual):
        self.check(actual, self.y, 8 + self.finite_gap)
        assert not actual[np.isinf(self.gap)].astype(float).any()

    @property
    def log_softmax_tolerance(self):
        second_gap = np.where(self.gap > 0, self.gap, inf).min(self.axis, keepdims=True)
        return 8 + np.where(self.gap == 0, np.minimum(second_gap, 1e3), 0)

    def check_log_softmax(self, actual):
        self.check(actual, self.log_y, self.log_softmax_tolerance)

    def check_logsumexp(self, actual):
        expected = self.row_max + self.log_sum
        self.check(actual, expected, 4, np.maximum(np.maximum(abs(expected), abs(self.row_max)), 1))

    def check_backward(self, actual, dy, log, y=None):
        y, dy = self.y if y is None else y, np.where(self.is_included, dy.astype(float), 0)
        if log:
            expected, magnitude = (
                dy - y * self.sum(dy.astype(y.dtype)),
                abs(dy) + y * self.sum(abs(dy)),
            )
        else:
            expected, magnitude = y * (dy - self.sum(dy * y)), y * (abs(dy) + self.sum(abs(dy * y)))
        max_ulps = 16 + self.finite_gap.max(self.axis, keepdims=True)
        self.check(actual, self.scale * expected, max_ulps, abs(self.scale) * magnitude)


def check_all_modes(api, x, **options):
    reference, dy = SoftmaxReference(x, **options), random_normal(x.shape, x.dtype, seed=9, std=1)
    y, log_y = api.softmax(x, **options), api.log_softmax(x, **options)
    reference.check_softmax(y)
    reference.check_log_softmax(log_y)
    reference.check_backward(api.softmax.backward(dy, x, **options), dy, log=False)
    reference.check_backward(api.log_softmax.backward(dy, x, **options), dy, log=True)
    actual = api.softmax.backward_from_output(dy, y, **options)
    reference.check_backward(actual, dy, log=False, y=y.astype(float).astype(np.longdouble))
    actual = api.log_softmax.backward_from_output(dy, log_y, **options)
    reference.check_backward(
        actual, dy, log=True, y=np.exp(log_y.astype(float).astype(np.longdouble))
    )


def test_softmax_at_every_width(api):
    for width in range(1, 1101):
        x = random_normal((3, width), seed=width)
        actual = api.softmax(x)
        SoftmaxReference(x).check_softmax(actual)
        assert abs(actual.sum(-1, dtype=float) - 1).max() < 1e-6


@pytest.mark.platforms
@for_each_dtype
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((70, 10), -1),
        ((5, 513), -1),
        ((129, 67), 0),
        ((3, 40, 35), 1),
        ((4, 5, 6), None),
        ((4, 5, 6), (0, 2)),
    ],
)
def test_every_derivative_mode(api, shape, axis, dtype):
    x, dy = random_normal(shape, dtype, std=5), random_normal((), dtype, seed=3)
    check_all_modes(api, x, axis=axis, scale=0.3)
    reference = SoftmaxReference(x, axis)
    reference.check_logsumexp(api.logsumexp(x, axis, keepdims=True))
    assert np.shape(api.logsumexp(x, axis)) == np.shape(reference.y.sum(axis))
    dy = random_normal(np.shape(reference.y.sum(axis)), dtype, seed=3)
    expected = dy.astype(float).reshape(reference.row_max.shape) * reference.y
    reference.check(
        api.logsumexp.backward(dy, x, axis), expected, 16 + reference.gap.max(axis, keepdims=True)
    )


@pytest.mark.parametrize(
    "shape", [(2, 70, 70), (1, 90), (40, 6), (6, 40), (70, 3, 3), (100, 5)], ids=str
)
@pytest.mark.parametrize("mask_dtype", [None, bool, np.float32])
def test_causal_and_masks(api, shape, mask_dtype):
    mask = None if mask_dtype is None else random_normal(shape[-1], seed=1)
    mask = mask > -2 if mask_dtype is bool else mask
    x = random_normal(shape)
    check_all_modes(api, x, scale=0.125, mask=mask, causal=True)
    check_all_modes(api, np.asfortranarray(x), mask=mask, causal=True)


@for_each_dtype
def test_masks_of_any_shape_and_dtype_do_not_promote_the_output(api, dtype):
    x = random_normal((2, 37, 45), dtype)
    for shape in [(), (45,), (37, 1), (2, 1, 45), x.shape]:
        for mask in (random_normal(shape, seed=1) > -1, random_normal(shape, float, seed=1)):
            SoftmaxReference(x, mask=mask).check_softmax(
                api.softmax(x, mask=mask, scale=np.float64(1))
            )
    SoftmaxReference(x, 1, mask=mask).check_softmax(api.softmax(x, dim=1, mask=mask))


@pytest.mark.parametrize(
    ("shape", "axis"), [((1, 2**20 + 3), 1), ((300_001, 3), 0), ((40_000, 33), 0)]
)
def test_long_rows_sum_to_one(api, shape, axis):
    for x in (random_normal(shape), np.full(shape, 0.1, np.float32)):
        reference, y = SoftmaxReference(x, axis), api.softmax(x, axis)
        reference.check_softmax(y)
        assert abs(y.sum(axis, dtype=float) - 1).max() < 1e-6
        reference.check_logsumexp(api.logsumexp(x, axis, keepdims=True))


@pytest.mark.parametrize("dtype", [F32, np.dtype(float)], ids=str)
@pytest.mark.parametrize("width", [2**16, 2**16 + 1, 70_031])
def test_long_rows_in_place(api, width, dtype):
    x, mask = random_normal((3, width), dtype), random_normal(width, seed=1) > -3
    for options in ({}, {"causal": True, "scale": 0.5}, {"mask": mask}):
        padded = np.pad(x, ((0, 0), (0, 40)))
        actual = api.softmax(padded[:, :width], out=padded[:, :width], **options)
        SoftmaxReference(x, **options).check_softmax(actual)
        assert not padded[:, width:].any()
        assert_same_bits(actual, api.softmax(x.repeat(2, 1)[:, ::2], **options))


@pytest.mark.parametrize(("dtype", "gap"), [(F32, 87.1), (F32, 90), (np.dtype(float), 709)])
def test_many_terms_that_would_each_underflow(api, dtype, gap):
    x = np.append(0, np.full(100_000, -gap)).astype(dtype)
    SoftmaxReference(x).check_log_softmax(api.log_softmax(x))


def test_a_subnormal_scale(api):
    x = np.float32([0, 3e38, -inf])
    SoftmaxReference(x, scale=1e-38).check_softmax(api.softmax(x, scale=1e-38))


def test_long_float64_row_with_one_dominant_element(api):
    x = np.full(200_000, -37.0)
    x[0] = 0
    check_all_modes(api, x)


@pytest.mark.platforms
@for_each_dtype
@pytest.mark.parametrize("copies", [1, 50])
def test_special_rows_do_not_affect_other_rows(api, dtype, copies):
    x = np.array([[0, nan, 1], [0, inf, 1], [-inf] * 3, [0, -inf, 0], [nan, inf, -inf]]).astype(
        dtype
    )
    x = np.tile(x, (copies, 1))
    nan_row, log_half = [nan] * 3, np.array(-np.log(2)).astype(dtype)
    assert_equal(api.softmax(x), [nan_row, nan_row, nan_row, [0.5, 0, 0.5], nan_row] * copies)
    actual = api.log_softmax(x).astype(float)
    np.testing.assert_allclose(
        actual, [nan_row, nan_row, nan_row, [log_half, -inf, log_half], nan_row] * copies, rtol=1e-6
    )
    actual = api.logsumexp(x).astype(float)
    np.testing.assert_allclose(actual, [nan, inf, -inf, -float(log_half), nan] * copies, rtol=1e-6)


def test_masked_elements_are_ignored_even_if_nan(api):
    x = np.float32([[1, nan, 1, inf], [nan, nan, 0, 0]])
    mask = np.array([[True, False, True, False], [False] * 4])
    assert_equal(api.softmax(x, mask=mask), [[0.5, 0, 0.5, 0], [0] * 4])
    assert_equal(api.log_softmax(x, mask=mask)[~mask], [-inf] * 6)
    dy = np.float32([[1, nan, 3, inf], [nan] * 4])
    assert_equal(api.softmax.backward(dy, x, mask=mask), [[-0.5, 0, 0.5, 0], [0] * 4])
    assert_equal(api.log_softmax.backward(dy, x, mask=mask), [[-1, 0, 1, 0], [0] * 4])
    assert_equal(api.softmax(np.float32([[nan], [5]]), causal=True), [[0], [1]])


@for_each_dtype
@pytest.mark.parametrize("scale", [0.0, -0.5])
def test_minus_infinity_is_excluded_for_any_scale(api, scale, dtype):
    x = np.array([[1, 2, -inf]]).astype(dtype)
    check_all_modes(api, x, scale=scale)
    check_all_modes(api, x, scale=scale, mask=np.float32([0, 1, 0]))
    assert_equal(api.softmax(x, scale=0.0), [[0.5, 0.5, 0]])


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
def test_a_float64_mask_saturates_in_the_compute_dtype(api, dtype):
    x, lowest = random_normal((2, 4), dtype), np.finfo(float).min
    for mask in (np.full(4, lowest), np.array(lowest), lowest, float(lowest)):
        assert_equal(api.softmax(x, mask=mask), np.full((2, 4), 0.25))
        assert_equal(api.softmax.backward(np.ones_like(x), x, mask=mask), np.zeros((2, 4)))
        np.testing.assert_allclose(api.log_softmax(x, mask=mask).astype(float), -np.log(4), 5e-3)
    assert_equal(api.softmax(x, mask=np.array([lowest, 0, -inf, lowest])), [[0, 1, 0, 0]] * 2)
    assert np.isnan(api.softmax(x, mask=np.full(4, -inf))).all()


@pytest.mark.platforms
def test_options_may_be_positional(api):
    x, mask = random_normal((3, 5)), random_normal(5) > -1
    reference = SoftmaxReference(x, -1, 0.5, mask, True)
    SoftmaxReference(x, -1, 0.5).check_softmax(api.softmax(x, -1, 0.5))
    reference.check_log_softmax(api.log_softmax(x, -1, 0.5, mask, True))
    reference.check_backward(api.softmax.backward(x, x, -1, 0.5, mask, True), x, log=False)


@pytest.mark.parametrize("dtype", [DTYPES[0], F32], ids=str)
@pytest.mark.parametrize(
    ("axis", "shape"), [(-1, (3, 40, 1)), (-1, (3, 1, 1)), (1, (35,)), (-1, ())], ids=str
)
def test_a_scale_for_each_row_and_its_gradient(api, axis, shape, dtype):
    x, dy = random_normal((3, 40, 35), dtype), random_normal((3, 40, 35), dtype, seed=1)
    x[0, 0, 0], scale = -inf, random_normal(shape, seed=2, std=1)
    check_all_modes(api, x, axis=axis, scale=scale)
    reference, wide_dy = SoftmaxReference(x, axis, scale), dy.astype(float)
    finite_x = np.where(np.isfinite(x), x, 0).astype(float)
    terms = finite_x * reference.y * (wide_dy - reference.sum(wide_dy * reference.y))
    magnitudes = (
        abs(finite_x) * reference.y * (abs(wide_dy) + reference.sum(abs(wide_dy) * reference.y))
    )
    axes = tuple(k for k, n in enumerate((1,) * (3 - len(shape)) + shape) if n == 1)
    actual = api.softmax.backward(dy, x, axis, scale, wrt="scale")
    assert (actual.shape, actual.dtype) == (shape, F32)
    assert np.all(
        abs(actual.ravel() - terms.sum(axes).ravel())
        <= 16 * compute_ulp_size(magnitudes.sum(axes).ravel(), F32)
    )


def test_a_scale_must_not_vary_along_its_row(api):
    with pytest.raises(ValueError, match="scale"):
        api.softmax(random_normal((3, 5)), scale=random_normal(5))


@for_each_dtype
@pytest.mark.parametrize("mask_dtype", [bool, float])
def test_logsumexp_under_a_mask(api, mask_dtype, dtype):
    x, mask = random_normal((37, 45), dtype), random_normal((37, 45), float, seed=1)
    if mask_dtype is bool:
        mask = mask > -1
        x[~mask] = nan
    for axis in (0, 1):
        reference = SoftmaxReference(x, axis, mask=mask)
        reference.check_logsumexp(api.logsumexp(x, axis, True, mask=mask))
        actual = api.logsumexp.backward(np.ones(x.shape[1 - axis], dtype), x, axis, mask=mask)
        reference.check(actual, reference.y, 16 + reference.finite_gap)


def test_logsumexp_of_a_fully_masked_row(api):
    x, mask = np.float32([[1, nan], [2, nan]]), np.array([[False, False], [True, False]])
    assert_equal(api.logsumexp(x, mask=mask), [-inf, 2])
    assert_equal(api.logsumexp.backward(np.float32([5, 5]), x, mask=mask), [[0, 0], [5, 0]])


def test_large_gradients_cause_no_intermediate_overflow(api):
    dy = np.full(2**16, 1e34, F32)
    assert not api.softmax.backward(dy, np.zeros_like(dy)).any()


def test_extreme_logits(api):
    x = np.float32([[3e38, -3e38, 3e38], [-3e38, -3e38, -3.1e38], [0, -20, -200]])
    SoftmaxReference(x).check_softmax(api.softmax(x))
    SoftmaxReference(x).check_logsumexp(api.logsumexp(x, keepdims=True))
    np.testing.assert_allclose(api.log_softmax(x)[2, 0], -2.0611536e-9, rtol=1e-6)


@pytest.mark.parametrize("dtype", [F32, np.dtype(float)], ids=str)
@pytest.mark.parametrize("width", [10, 100, 1500])
def test_a_row_does_not_depend_on_its_batch(api, width, dtype):
    x = random_normal((70, width), dtype)
    for f in (api.softmax, api.log_softmax, api.logsumexp):
        assert_same_bits(f(x[3:4]), f(x)[3:4])


def test_empty_and_zero_dimensional(api):
    assert api.softmax(np.zeros((0, 4), F32)).shape == (0, 4)
    assert api.log_softmax(np.zeros((4, 0), F32)).shape == (4, 0)
    assert_equal(api.logsumexp(np.zeros((2, 0), F32)), [-inf, -inf])
    assert_equal(api.softmax(np.array(3, F32)), 1)
    assert_equal(api.logsumexp(np.array(3, F32)), 3)
    assert_equal(api.prelu.backward(*np.zeros((2, 0, 3), F32), np.ones(3))[1], [0, 0, 0])
    assert api.maxout(np.zeros((3, 0), F32)).shape == (3, 0)


@given(
    shape=st.lists(st.integers(1, 40), min_size=1, max_size=3).filter(lambda s: np.prod(s) < 2000),
    pieces=st.sampled_from([1, 2, 3, 5, 70]),
    axis=st.integers(0, 2),
    dtype=st.sampled_from([np.float16, np.float32]),
)
def test_maxout_sends_the_gradient_to_the_first_maximum(api, shape, pieces, axis, dtype):
    axis %= len(shape)
    groups = (
        random_normal((*shape[: axis + 1], pieces, *shape[axis + 1 :])).round().astype(dtype)
    )  # ties
    x, dy = (
        groups.reshape(*shape[:axis], -1, *shape[axis + 1 :]),
        random_normal(shape, dtype, seed=1),
    )
    assert_equal(api.maxout(x, pieces, axis), groups.max(axis + 1))
    expected = np.zeros_like(groups)
    first = groups.argmax(axis + 1, keepdims=True)
    np.put_along_axis(expected, first, np.expand_dims(dy, axis + 1), axis + 1)
    assert_equal(api.maxout.backward(dy, x, pieces, axis), expected.reshape(x.shape))


@pytest.mark.platforms
def test_maxout_propagates_nan_and_infinity(api):
    x = np.float32([1, nan, 3, -inf, -inf, -inf])
    assert_equal(api.maxout(x, 3), [nan, -inf])
    assert_equal(api.maxout.backward(np.float32([1, 2]), x, 3), [nan, nan, nan, 2, 0, 0])
    x = np.float32([1, nan, nan, 1, -inf, -inf, 2, inf])
    assert_equal(api.maxout(x), [nan, nan, -inf, inf])
    assert_equal(api.maxout.backward(np.float32([1, 2, 3, inf]), x), [*[nan] * 4, 3, 0, 0, inf])
