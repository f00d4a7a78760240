"""Trials of the head against a result file, which was measured under a different machine load.

The probes of costs/probes.py run around every sample to detect contention. A contended sample is
only an upper bound of a case's time: it can show that the case passes, but not that it is slower.
"""

import math
import statistics
import time
from collections.abc import Sequence

from ..costs import probes
from ..costs.probes import ProbeTurns, Sample, convert_to_turns
from ..costs.results import CostCase, Measurement, Results
from .process import WorkerProcess
from .sides import Side
from .trials import start_workers

SAMPLE_COUNT = 5  # for each case in a trial
RESAMPLING_TIMEOUT_SECONDS = 2.0  # for each trial, to replace contended samples
MAX_CONTENTION_FACTOR = 5  # a larger ratio is not attributed to contention


class SavedBaseline:
    def __init__(self, saved: Results, head: Side, threshold: float) -> None:
        self._measurements = {m.case: m for m in saved.measurements}
        self._l2_bytes = saved.machine.l2_bytes
        self._head, self._threshold = head, threshold
        saved_turns = saved.idle_probe_turns or {}
        has_probes = set(saved_turns) >= set(probes.CONTENTION_PROBES)
        self._saved_idle_turns = saved_turns if has_probes else {}
        self._observed_idle_turns: ProbeTurns = {}
        self._samples: list[Sample] = []  # of every case and trial

    def run_trial(self, cases: Sequence[CostCase], trial_index: int) -> dict[CostCase, float]:
        """Return each case's time / saved time, or NaN if contention may explain an excess."""
        with start_workers([self._head], cases, trial_index) as ((worker,), indices):
            samples: dict[int, list[Sample]] = {index: [] for index in indices}
            for _ in range(SAMPLE_COUNT):
                self._sample_round(worker, cases, samples)
            idle_turns = self._saved_idle_turns or self._update_observed_idle_turns()
            deadline = time.monotonic() + RESAMPLING_TIMEOUT_SECONDS
            while True:
                ratios = {i: self._estimate_ratio(samples[i], idle_turns) for i in indices}
                pending = {i: samples[i] for i in indices if math.isnan(ratios[i])}
                if not pending or time.monotonic() >= deadline:
                    return {cases[index]: ratio for index, ratio in ratios.items()}
                self._sample_round(worker, cases, pending)

    def _update_observed_idle_turns(self) -> ProbeTurns:
        """Keep the lowest estimate so far, which a long period of contention must not raise."""
        self._observed_idle_turns = {
            name: min(turns, self._observed_idle_turns.get(name, turns))
            for name, turns in probes.estimate_idle_turns(self._samples).items()
        }
        return self._observed_idle_turns

    def _sample_round(
        self, worker: WorkerProcess, cases: Sequence[CostCase], samples: dict[int, list[Sample]]
    ) -> None:
        """Append one sample, between two readings of the probes, to each list in `samples`."""
        request = {"l2_bytes": self._l2_bytes}
        before = worker.exchange(request)
        for index, case_samples in samples.items():
            seconds, after = worker.exchange(index), worker.exchange(request)
            clock_seconds = min(before["clock"], after["clock"])
            ratio = self._compute_ratio(self._measurements[cases[index]], seconds, clock_seconds)
            probe_turns = {
                name: convert_to_turns(max(before[name], after[name]), clock_seconds)
                for name in probes.CONTENTION_PROBES
            }
            case_samples.append(sample := Sample(ratio, probe_turns))
            self._samples.append(sample)
            before = after

    def _compute_ratio(self, saved: Measurement, seconds: float, clock_seconds: float) -> float:
        """Within L2 a case's time scales with the CPU frequency, so it is compared in turns."""
        if saved.elements * saved.bytes_per_element > self._l2_bytes:
            return seconds / saved.elements * 1e9 / saved.ns_per_element
        return convert_to_turns(seconds, clock_seconds) / saved.elements / saved.turns_per_element

    def _estimate_ratio(self, samples: Sequence[Sample], idle_turns: ProbeTurns) -> float:
        idle_ratios = [s.time for s in samples if not probes.is_contended(s, idle_turns)]
        if len(idle_ratios) > SAMPLE_COUNT // 2:
            return statistics.median(idle_ratios)
        ratios = sorted(sample.time for sample in samples)
        upper_bound, limit = ratios[SAMPLE_COUNT // 2], 1 + self._threshold
        is_conclusive = upper_bound <= limit or ratios[0] > limit * MAX_CONTENTION_FACTOR
        return upper_bound if is_conclusive else math.nan

    def find_error(self) -> str:
        """After the trials, return why the saved times may conceal a slowdown, or ""."""
        if not (self._saved_idle_turns and self._samples):
            return ""
        idle_turns = probes.estimate_idle_turns(self._samples)
        slowdown = probes.compute_slowdown(self._saved_idle_turns, idle_turns)
        if slowdown <= max(self._threshold, 2 * probes.CONTENTION_TOLERANCE):
            return ""
        return f"the baseline was saved under contention (probes {slowdown:+.0%}), so save it again"

    def list_warnings(self, cases: Sequence[CostCase]) -> list[str]:
        warnings = []
        if not self._saved_idle_turns:
            warnings.append(
                "The baseline has no idle_probe_turns, so contention that lasts for the whole "
                "check is reported as a slowdown: save it again."
            )
        if noisy_count := sum(self._measurements[case].noisy for case in cases):
            warnings.append(f"Noisy in the baseline, which may conceal a slowdown: {noisy_count}.")
        return warnings
