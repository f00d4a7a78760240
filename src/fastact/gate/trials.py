"""Trials of activations: start a worker.py for each side, and return head time / base time.

Memory layout and code placement bias a process's times for its whole lifetime, so an independent
sample needs new processes.
"""

import statistics
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import msgspec

from ..costs.results import CostCase
from .process import WorkerProcess, select_core
from .sides import Side

ROUND_COUNT = 9


@contextmanager
def start_workers(
    sides: Sequence[Side], cases: Sequence[CostCase], trial_index: int
) -> Iterator[tuple[list[WorkerProcess], list[int]]]:
    """Yield warmed-up workers, and the indices of the `cases` that all of them support."""
    core = select_core(trial_index) if all(case.threads == 1 for case in cases) else None
    with ExitStack() as cleanup:
        workers = [WorkerProcess(side, "worker.py", cleanup) for side in sides]
        for worker in workers:
            worker.send({"cases": msgspec.to_builtins(cases), "core": core})
        indices = set(range(len(cases)))
        for worker in workers:
            reply = worker.receive()
            worker.side.check_imports(reply["modules"])
            indices &= set(reply["indices"])
        yield workers, sorted(indices)


def run_interleaved_trial(
    sides: tuple[Side, Side], cases: Sequence[CostCase], trial_index: int
) -> dict[CostCase, float]:
    """Alternate between base and head, one burst of about a millisecond at a time."""
    with start_workers(sides, cases, trial_index) as ((base, head), indices):
        ratios: dict[int, list[float]] = {index: [] for index in indices}
        for round_index in range(trial_index, trial_index + ROUND_COUNT):
            order = (head, base) if round_index % 2 else (base, head)
            for index in indices:
                seconds = {worker: worker.exchange(index) for worker in order}
                ratios[index].append(seconds[head] / seconds[base])
    return {cases[index]: statistics.median(ratios[index]) for index in indices}
