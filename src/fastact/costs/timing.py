"""Time calls on a noisy machine, in short interleaved bursts, so that noise affects all equally.

A batch is consecutive calls between two clock readings. A burst is a few batches, of which the
fastest counts. A round is one burst of every call.

The gate's worker runs this file with another version of fastact, so it must not import fastact.
"""

import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence

Call = Callable[[], object]
Timer = Callable[[Call, int], float]  # (call, repeat_count) -> total seconds

BATCH_SECONDS = 2e-4  # far above the clock's resolution, and far below a scheduler time slice
BATCH_COUNT = 5
NOISE_TOLERANCE = 0.15
_SLOW_CALL_SECONDS = 0.005
_PREEMPTIBLE_SECONDS = 1e-3  # a shorter batch usually fits between two preemptions
_CPU_TIME_RESOLUTION = 0.016 if sys.platform == "win32" else 0


def time_calls(call: Call, repeat_count: int) -> float:
    start = time.perf_counter()
    for _ in range(repeat_count):
        call()
    return time.perf_counter() - start


class Burst:
    """Times `call` for about 1 ms, or once if it is slow. The constructor warms `call` up."""

    def __init__(self, call: Call, timer: Timer = time_calls) -> None:
        self._call, self._timer = call, timer
        call()
        call_seconds = timer(call, 1)
        if call_seconds < _SLOW_CALL_SECONDS:
            call_seconds = min(timer(call, 1) for _ in range(3))
        self._repeat_count = max(1, round(BATCH_SECONDS / max(call_seconds, 1e-7)))
        self._batch_count = BATCH_COUNT if call_seconds < _SLOW_CALL_SECONDS else 1

    def measure_seconds(self) -> float:
        """Return the time per call in the fastest batch, since interruptions only add time."""
        batches = [self._timer(self._call, self._repeat_count) for _ in range(self._batch_count)]
        return min(batches) / self._repeat_count


def time_interleaved[Key: Hashable](
    calls: Mapping[Key, Call],
    rounds: int,
    timer: Timer = time_calls,
    on_progress: Callable[[], None] = lambda: None,
) -> dict[Key, list[float]]:
    """Return each call's seconds in each round. `on_progress` runs `rounds + 1` times per call."""
    bursts = {}
    for key, call in calls.items():
        bursts[key] = Burst(call, timer)
        on_progress()
    times: dict[Key, list[float]] = {key: [] for key in calls}
    for round_index in range(rounds):
        for key in reversed(bursts) if round_index % 2 else bursts:
            times[key].append(bursts[key].measure_seconds())
            on_progress()
    return times


def is_unstable(round_seconds: Sequence[float]) -> bool:
    return statistics.median(round_seconds) > (1 + NOISE_TOLERANCE) * min(round_seconds)


class PreemptionDetector:
    """A timer that also records CPU time.

    On a shared core a long call is preempted equally in every round, which `is_unstable` misses.
    """

    def __init__(self) -> None:
        self._batches: dict[Call, list[tuple[float, float]]] = defaultdict(list)

    def time_calls(self, call: Call, repeat_count: int) -> float:
        cpu_start = time.process_time()
        wall_seconds = time_calls(call, repeat_count)
        self._batches[call].append((wall_seconds, time.process_time() - cpu_start))
        return wall_seconds

    def was_preempted(self, call: Call) -> bool:
        if not (batches := self._batches[call]):
            return False
        wall_seconds, cpu_seconds = zip(*batches, strict=True)
        lost_seconds = sum(wall_seconds) - sum(cpu_seconds) - _CPU_TIME_RESOLUTION
        is_preemptible = statistics.median(wall_seconds) > _PREEMPTIBLE_SECONDS
        return bool(is_preemptible and lost_seconds > NOISE_TOLERANCE * sum(cpu_seconds))
