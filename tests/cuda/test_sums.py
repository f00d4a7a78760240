"""Compensated float32 row sums, and the online softmax of 16-bit rows."""

import math

import numpy as np
import pytest

import fastact as fa
from fastact.accuracy.ulp import DTYPES

from ..ops.test_rows import SoftmaxReference, check_all_modes
from ..support import assert_equal, assert_same_bits, random_normal

inf, nan = np.inf, np.nan
F16, BF16, F32, _ = DTYPES
LENGTH = 60_000  # more 16-bit elements than a block holds


@pytest.fixture
def without_clusters(emulator, emulated_api):
    emulator.properties["major"] = 8
    return emulated_api


@pytest.fixture(params=[0, 8], ids=["whole", "split"])
def streamed(request, emulator, without_clusters):
    """The API on a GPU that streams every row here."""
    emulator.properties["multiProcessorCount"] = request.param
    yield without_clusters
    assert all(name.endswith("_streamed") for name, _ in emulator.launches)
    assert any(grid[1] > 1 for _, grid in emulator.launches) == (request.param > 1)


def check_values(api, x, **options):
    with np.errstate(invalid="ignore"):
        rows = SoftmaxReference(x, **options)
    rows.check_softmax(api.softmax(x, **options))
    rows.check_log_softmax(api.log_softmax(x, **options))
    return rows


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_increasing_decreasing_and_tied_maxima(streamed, dtype):
    ramp, one_hot = np.linspace(-12, 3, LENGTH + 1), np.full(LENGTH + 1, -20.0)
    one_hot[-1] = 0
    x = np.array([ramp, ramp[::-1], ramp.round(), one_hot, ramp * 4000]).astype(dtype)
    check_values(streamed, x).check_logsumexp(streamed.logsumexp(x, keepdims=True))


def test_tiles_that_are_all_minus_infinity(streamed):
    x = np.full((4, LENGTH), -inf, BF16)
    x[0, 0], x[1, -1], x[2, 4000:4003], x[3, -4000:] = 1, -3e38, 7, random_normal(4000)
    check_values(streamed, x).check_logsumexp(streamed.logsumexp(x, keepdims=True))


def test_special_rows(streamed):
    x = np.full((5, LENGTH), -inf, F16)
    x[1:, -4000:] = random_normal(4000)
    x[1, 100], x[2, 100], x[3, -1], x[4, [100, -1]] = nan, inf, inf, (nan, inf)
    assert np.isnan(streamed.softmax(x)).all()
    assert np.isnan(streamed.log_softmax(x)).all()
    assert_equal(streamed.logsumexp(x), [-inf, nan, inf, inf, nan])


def test_masks_and_gradients(streamed):
    x, mask = random_normal((3, LENGTH), F16), random_normal((3, LENGTH), seed=1) > -1
    mask[1, :7000] = mask[2] = False
    x[~mask] = nan
    with np.errstate(invalid="ignore"):
        check_all_modes(streamed, x, scale=0.3, mask=mask, causal=True)


def test_outer_axis_and_two_reduction_axes(streamed):
    check_values(streamed, random_normal((2100, 34), F16), axis=0)
    check_values(streamed, random_normal((500, 3, 101), F16), axis=(0, 2))


def compute_scale_gradients(api, dy, x, axis):
    """A float32 gradient shows the last bit of a 16-bit row's sum."""
    scale = np.ones_like(x, F32).take([0], axis)
    return api.softmax.backward(dy, x, axis, scale, wrt="scale").ravel()


def create_sparse_rows(row_count, length):
    """Few logits are finite, so that their rounding errors do not average out."""
    x, dy = random_normal((2, row_count, length), F16)
    x /= 4
    x[:, np.arange(length) % (length // 12) > 8] = -inf
    return dy, x


def test_splitting_a_row_changes_no_bit(emulator, without_clusters):
    emulator.properties["multiProcessorCount"] = 2
    dy, x = create_sparse_rows(12, LENGTH)
    batched = compute_scale_gradients(without_clusters, dy, x, 1)
    in_pairs = [
        compute_scale_gradients(without_clusters, dy[k : k + 2], x[k : k + 2], 1)
        for k in range(0, 12, 2)
    ]
    assert {grid[1] for _, grid in emulator.launches} > {1}
    assert_same_bits(batched, np.concatenate(in_pairs))


def check_batch_independence(api, length):
    """Each row starts at another alignment. Transposed, neighbouring rows are adjacent."""
    dy, x = create_sparse_rows(8, length)
    batched = compute_scale_gradients(api, dy, x, 1)
    alone = [compute_scale_gradients(api, dy[[k]], x[[k]], 1) for k in range(8)]
    assert_same_bits(np.concatenate(alone), batched)
    assert_same_bits(compute_scale_gradients(api, dy.T.copy(), x.T.copy(), 0), batched)


@pytest.mark.parametrize("length", [125, 1001, 20_001])
def test_a_resident_16_bit_row_does_not_depend_on_its_batch_or_layout(api, length):
    check_batch_independence(api, length)


def test_an_online_softmax_does_not_depend_on_its_batch_or_layout(emulator, without_clusters):
    check_batch_independence(without_clusters, LENGTH + 1)
    assert all("IS_ONLINE = true" in source for source in emulator.compiled_sources)


row_sum = fa.fuse(lambda x: x.sum(-1))


@pytest.mark.parametrize("length", [7, 300, 70_000])
def test_float32_sums_keep_twice_the_precision_and_a_wide_range(gpu, cupy, length):
    x = np.tile(random_normal(length), (6, 1))
    x[0] = 0.1
    x[1, [0, -1]] = 2**18, -(2**18)
    x[2], x[2, :3] = 0, (3e38, 3e38, -3e38)
    expected = [*map(math.fsum, x[:3].astype(float)), inf, nan, nan]
    x[3, 2], x[4, 2], x[5, [1, -1]] = inf, nan, (inf, -inf)
    np.testing.assert_allclose(cupy.asnumpy(row_sum(cupy.asarray(x))), expected, rtol=2**-23)
