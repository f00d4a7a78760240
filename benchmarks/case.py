"""`Case`, one comparison in a benchmark suite, and `measure_case`, which verifies and times it.

A case compares a *subject*, normally a fastact call, with one or more *baselines*. A baseline may
have several *implementations*, such as with and without `out=`; its fastest one is reported.
"""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import fastact as fa
from fastact.costs.timing import time_calls, time_interleaved

from .baselines import Call, convert_to_float64, flatten_outputs

type LabeledCalls = Iterable[tuple[str, Call]]


def pair_outputs(actual: Any, expected: Any) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the corresponding outputs in float64, after checking that dtype and shape match."""
    for pair in zip(flatten_outputs(actual), flatten_outputs(expected), strict=True):
        first, second = ((str(x.dtype).removeprefix("torch."), tuple(x.shape)) for x in pair)
        assert first == second, f"an output's dtype and shape are {first}, expected {second}"
        yield convert_to_float64(pair[0]), convert_to_float64(pair[1])


def assert_close(actual: Any, expected: Any, rtol: float = 1e-4, atol: float = 1e-4) -> None:
    """Compare the outputs element by element."""
    for pair in pair_outputs(actual, expected):
        np.testing.assert_allclose(*pair, rtol=rtol, atol=atol)


def assert_close_in_norm(actual: Any, expected: Any, rtol: float) -> None:
    """Compare the outputs by relative L2 error, which suits 16-bit results and long sums."""
    for output, expected_output in pair_outputs(actual, expected):
        error = np.linalg.norm(output - expected_output) / np.linalg.norm(expected_output)
        assert error <= rtol, f"an output's relative error is {error:.2g}, above rtol={rtol}"


@dataclass
class Case:
    name: str
    # Returns (label, call) pairs: the subject, then the baselines, whose labels may repeat. It runs
    # only if the case is selected, so allocate and compile here.
    create_calls: Callable[[], LabeledCalls] = tuple
    element_count: int = 1  # times are reported per element; 1 reports them per call
    target: str = ""  # the goal, displayed beside the measurement
    # Asserts that (baseline result, subject result) agree. None if they compute different things.
    verify: Callable[[Any, Any], None] | None = assert_close
    measure_ulp_error: Callable[[Any], float] | None = None  # the maximum error of a result
    ulp_bound: float = 0  # "accurate_ratio" counts only the implementations within this error
    measure_metrics: Callable[[], dict] = dict  # other measurements, such as compile time
    tags: dict = field(default_factory=dict)  # saved in the record, for the suite's summary
    clock: Callable[[Any, int], float] = time_calls  # (call, repeat count) -> seconds
    context: Callable[[], AbstractContextManager] = nullcontext  # active during the measurement
    uses_all_cpus: bool = False  # overrides --threads


def compute_speedup(times: Sequence[float], baseline_times: Sequence[float]) -> float:
    """Return the median of the per-round ratios, which is stable even where the times drift."""
    return statistics.median(b / a for a, b in zip(times, baseline_times, strict=True))


def measure_case(case: Case, round_count: int) -> dict:
    """Verify and time `case`, and return its record. With `round_count=0`, only verify it.

    In the record, "ratio" is the subject's speedup over the fastest baseline, and "libraries" maps
    each label to its fastest implementation's ns per element, "ratio" and "ulp" error.
    """
    with case.context():
        metrics = case.measure_metrics() if round_count else {}
        record = {"case": case.name, **case.tags, **metrics}
        if not (labeled_calls := list(case.create_calls())):
            return record
        labels, calls = zip(*labeled_calls, strict=True)
        ulp_errors = _verify_calls(case, labeled_calls)
        if not round_count:
            return record
        # Let one library's worker threads stop spinning before the next library is timed.
        pause = 0.02 if fa.get_num_threads() > 1 else 0
        times = time_interleaved(
            dict(enumerate(calls)), round_count, case.clock, lambda: time.sleep(pause)
        )

    speedups = [compute_speedup(times[0], times[index]) for index in times]
    libraries = {}
    for label in dict.fromkeys(labels):
        seconds, index = min((statistics.median(times[k]), k) for k in times if labels[k] == label)
        nanoseconds = float(f"{seconds / case.element_count * 1e9:.3g}")
        libraries[label] = {"ns": nanoseconds, "ratio": speedups[index]}
        if ulp_errors:
            libraries[label]["ulp"] = float(f"{ulp_errors[index]:.3g}")
    speedup = min(libraries[label]["ratio"] for label in labels[1:])
    for library in libraries.values():
        library["ratio"] = round(library["ratio"], 2)
    record |= {"ratio": round(speedup, 2), "time_ratio": round(1 / speedup, 2)}
    accurate = [speedups[k] for k, error in enumerate(ulp_errors) if k and error <= case.ulp_bound]
    if accurate:
        record["accurate_ratio"] = round(min(accurate), 2)
    return record | {"libraries": libraries}


def _verify_calls(case: Case, labeled_calls: LabeledCalls) -> list[float]:
    """Run each call once and verify it. Return the ULP errors, if the case measures them."""
    ulp_errors = []
    for index, (label, call) in enumerate(labeled_calls):
        result = call()
        if case.measure_ulp_error:
            ulp_errors.append(min(1e30, float(case.measure_ulp_error(result))))  # JSON has no inf
        if index == 0:
            expected = result
        elif case.verify:
            try:
                case.verify(result, expected)
            except AssertionError as error:
                error.add_note(f"baseline {label!r} differs from the subject in {case.name!r}")
                raise
    return ulp_errors


def create_input(*shape: int, seed: int = 0) -> np.ndarray:
    """Return the suites' default input: float32, normal, with standard deviation 2."""
    return 2 * np.random.default_rng(seed).standard_normal(shape, np.float32)


@contextmanager
def run_background_load() -> Iterator[None]:
    """Keep one core busy in another process, which exits after 10 minutes if it is orphaned."""
    spin = "import time\nend = time.time() + 600\nwhile time.time() < end: pass"
    with subprocess.Popen([sys.executable, "-c", spin]) as process:
        try:
            yield
        finally:
            process.kill()
