"""Find an accuracy case's largest error, on given inputs or on every float32.

The reference is too slow for 2³² inputs. So `sweep_float32` evaluates it at five points in each
block of consecutive floats. A cubic through four of them yields an upper bound on the block's
errors, if the fifth point confirms the cubic. Only blocks that may contain the maximum are then
compared with the reference in full.
"""

from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any, NamedTuple

import numba
import numpy as np

from . import ulp
from .cases import AccuracyCase
from .ulp import Array

F32 = np.dtype(np.float32)
OVERFLOW = np.float64(2.0**128)  # substitutes for float32's infinity
BLOCK_SIZE = 1024
BLOCKS_PER_CALL = 64
INTERPOLATION_POINTS = np.array([0, 256, 768, 1023, 512])  # the last one checks the cubic
CUBIC_TOLERANCE = 2.0**-34  # relative; a thousandth of a ULP
RESOLUTION = 0.005  # of the reported maximum, in ULP
_jit: Callable[[Any], Any] = numba.njit(boundscheck=False, error_model="numpy")


class WorstError(NamedTuple):
    error: float  # in ULP; infinite for an unexpected or missing NaN
    inputs: tuple[float, ...]
    actual: float
    expected: float


@_jit
def _compute_max_distances(actual: Array, cubics: Array) -> Array:
    """Return each block's largest distance from its cubic."""
    distances = np.empty(len(actual), np.float32)
    for block in range(len(actual)):
        c0, c1, c2, c3 = cubics[block]
        largest = np.int32(0)
        for k in range(np.int32(BLOCK_SIZE)):
            t, value = np.float64(np.int32(k)), np.float64(actual[block, k])
            value = OVERFLOW if value > OVERFLOW else -OVERFLOW if value < -OVERFLOW else value
            distance = np.float32(value - (c0 + t * (c1 + t * (c2 + t * c3))))
            # Compare bit patterns, so that NaN is the largest distance.
            largest = max(largest, np.int32(np.float32(abs(distance)).view(np.int32)))
        distances[block] = np.int32(largest).view(np.float32)
    return distances


@_jit
def _compute_max_sinusoid_errors(
    actual: Array, values: Array, derivatives: Array, cosines: Array, sines: Array
) -> Array:
    """Return each block's largest ULP error from value·cos t + derivative·sin t, rounded up."""
    errors = np.empty(len(actual), np.float32)
    for block in range(len(actual)):
        largest = np.int32(0)
        for k in range(BLOCK_SIZE):
            expected = values[block] * cosines[k] + derivatives[block] * sines[k]
            bits = np.float64(abs(expected) * (1 - 1e-9)).view(np.int64)
            binade = np.int64(bits & 0x7FF0000000000000).view(np.float64)
            error = np.float32((abs(actual[block, k] - expected) + 1e-15) * 2.0**23 / binade)
            largest = max(largest, np.int32(np.float32(abs(error)).view(np.int32)))
        errors[block] = np.int32(largest).view(np.float32)
    return errors


def _run_blocks(case: AccuracyCase, starts: Array) -> Iterator[tuple[slice, Array]]:
    """Yield slices of `starts`, the first bit patterns of consecutive blocks, and their results."""
    offsets = np.arange(BLOCKS_PER_CALL * BLOCK_SIZE, dtype=np.uint32).reshape(-1, BLOCK_SIZE)
    for k in range(0, len(starts), BLOCKS_PER_CALL):
        yield slice(k, k + BLOCKS_PER_CALL), case.run((offsets + starts[k]).view(F32))


def _bound_sinusoid_errors(case: AccuracyCase, starts: Array) -> Array:
    """`_bound_errors` for a sinusoid at |x| ≥ 1, where a block may span many periods."""
    x = starts.view(F32)
    if case.name == "snake":  # its second derivative is 2·cos 2x
        phase, frequency = 2 * x.astype(float), 2
        value, derivative = 2 * np.cos(phase), -2 * np.sin(phase)
    else:
        value, frequency = ulp.compute_expected(case.name, "value", x, F32).value, 1
        derivative = ulp.compute_expected(case.name, "grad", x, F32).value
        for _ in range(case.form.count("grad")):
            value, derivative = derivative, -value
    t = frequency * np.arange(BLOCK_SIZE) * float(np.spacing(x[0]))
    basis = np.cos(t), np.sin(t)
    bounds = [
        _compute_max_sinusoid_errors(actual, value[blocks], derivative[blocks], *basis)
        for blocks, actual in _run_blocks(case, starts)
    ]
    return np.nan_to_num(np.concatenate(bounds), nan=np.inf, posinf=np.inf)


def _bound_by_predicate(is_valid: Callable[..., Array], case: AccuracyCase, starts: Array) -> Array:
    passed = [is_valid(actual).all(axis=1) for _, actual in _run_blocks(case, starts)]
    return np.where(np.concatenate(passed), 0, np.inf)


def _bound_errors(case: AccuracyCase, starts: Array) -> Array:
    """Return an upper bound on the ULP error in each block of one binade."""
    is_sinusoid = case.name in ("np.sin", "np.cos") or case[:2] == ("snake", "grad.grad")
    if is_sinusoid and abs(starts.view(F32)[0]) >= 1:
        return _bound_sinusoid_errors(case, starts)
    expected = case.expected((INTERPOLATION_POINTS[:, None] + starts).astype(np.uint32).view(F32))
    if np.isnan(expected.value).all():  # outside the domain
        return _bound_by_predicate(np.isnan, case, starts)
    if (case.name, case.form) == ("snake", "grad") and expected.abs_tolerance.min() >= 2:
        return _bound_by_predicate(lambda y: (y >= 0) & (y <= 2), case, starts)  # any phase
    values = np.clip(expected.value, -OVERFLOW, OVERFLOW)
    powers = np.vander(INTERPOLATION_POINTS.astype(float), 4, increasing=True)
    cubics = np.linalg.inv(powers[:4]) @ (values[:4] - values[0])
    cubics[0] += values[0]
    tolerance = CUBIC_TOLERANCE * np.maximum(expected.unit[4], ulp.get_underflow_threshold(F32))
    is_confirmed = abs(powers[4] @ cubics - values[4]) <= tolerance
    cubics = np.ascontiguousarray(cubics.T)
    distances = [
        _compute_max_distances(y, cubics[blocks]) for blocks, y in _run_blocks(case, starts)
    ]
    excess = np.maximum(np.concatenate(distances) - expected.abs_tolerance.min(0), 0)
    bounds = excess / ulp.compute_ulp_size(expected.unit.min(0), F32)
    return np.where(is_confirmed & ~np.isnan(bounds), bounds, np.inf)


def find_worst_error(case: AccuracyCase, *arrays: Array) -> WorstError:
    results, chunk_size = case.run(*arrays), 2**13  # the reference's temporaries stay in the cache

    def search_chunk(start: int) -> WorstError:
        actual, *inputs = (array[start : start + chunk_size] for array in (results, *arrays))
        expected = case.expected(*inputs)
        errors = ulp.compute_ulp_errors(actual, expected, arrays[0].dtype)
        k = errors.argmax()
        point = tuple(float(array[k]) for array in inputs)
        return WorstError(float(errors[k]), point, float(actual[k]), float(expected.value[k]))

    return max(map(search_chunk, range(0, len(results), chunk_size)), key=attrgetter("error"))


@np.errstate(all="ignore")
def sweep_float32(
    case: AccuracyCase, progress: Callable[[float], None] = lambda fraction: None
) -> WorstError:
    """`progress` is called after each step, with that step's fraction of the total work."""
    magnitudes = np.arange(0, 0x7F800000, BLOCK_SIZE, dtype=np.uint32)
    starts = np.concatenate([magnitudes, magnitudes + np.uint32(2**31)])
    binades, binade_bounds = starts.reshape(-1, 2**23 // BLOCK_SIZE), []
    for binade in binades:
        binade_bounds.append(_bound_errors(case, binade))
        progress(0.5 / len(binades))
    bounds = np.concatenate(binade_bounds)
    order, worst = np.argsort(-bounds), WorstError(-1, (), 0, 0)
    for blocks in order.reshape(-1, BLOCKS_PER_CALL):
        if bounds[blocks[0]] <= worst.error + RESOLUTION:
            break
        bits = starts[blocks, None] + np.arange(BLOCK_SIZE, dtype=np.uint32)
        worst = max(worst, find_worst_error(case, bits.ravel().view(F32)), key=attrgetter("error"))
        progress(0.5 * BLOCKS_PER_CALL / len(order))
    # A built-in must return NaN for every NaN. The unit tests cover the two infinities.
    for sign in (0, 2**31) if case.bound else ():
        actual = case.run(np.arange(sign + 0x7F800001, sign + 2**31).astype(np.uint32).view(F32))
        if (numbers := actual[~np.isnan(actual)]).size:
            return WorstError(np.inf, (np.nan,), float(numbers[0]), np.nan)
    return worst
