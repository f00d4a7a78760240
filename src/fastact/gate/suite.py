"""Trials of a project's own pytest-benchmark suite. suite_worker.py runs it for each side."""

import statistics
from collections.abc import Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

from .._files import UserError
from .process import WorkerProcess, select_core
from .progress import ProgressLog
from .sides import Project, SourceTree

TEARDOWN_TIMEOUT_SECONDS = 10


def _translate_arguments(side: SourceTree, arguments: Sequence[str]) -> list[str]:
    """Return the pytest arguments (`path` or `path::test`) for `side`, omitting missing paths."""
    parts = [argument.partition("::") for argument in arguments]
    paths = [(side.translate_path(Path(path).expanduser()), "".join(test)) for path, *test in parts]
    return [f"{path}{test}" for path, test in paths if path.exists()]


def _receive_test_names(worker: WorkerProcess) -> list[str]:
    reply = worker.receive()
    if reply["errors"]:
        raise UserError(f"the suite fails to load in {worker.side.label}: {reply['errors'][0]}")
    return list(reply["tests"])


class BenchmarkSuite:
    """The first trial discovers the benchmarks, and records which cannot be compared."""

    def __init__(
        self,
        project: Project,
        paths: Sequence[str],
        temporary_directory: Path,
        progress: ProgressLog,
    ) -> None:
        if not find_spec("pytest_benchmark"):
            raise UserError("--suite needs pytest-benchmark: pip install pytest-benchmark")
        self._cache_directory = str(temporary_directory / "pytest")
        self._progress = progress
        sides = project.base, project.head
        self._arguments = {side: _translate_arguments(side, paths) for side in sides}
        if missing := [path for path in paths if not _translate_arguments(project.head, [path])]:
            raise UserError(f"--suite {missing[0]}: there is no such file or directory")
        if not self._arguments[project.base]:
            message = f"--base-ref {project.base.label} has no {paths[0]}; pass a ref that has it"
            raise UserError(f"nothing was compared: {message}")
        # A "skipped" test is skipped on either side, or never calls `benchmark`.
        self.excluded: dict[str, list[str]] = {"added": [], "removed": [], "skipped": []}
        self.failures: dict[str, str] = {}

    def run_trial(self, names: Sequence[str], trial_index: int) -> dict[str, float]:
        """Return head time / base time for the tests in `names`, or for all if it is empty."""
        with ExitStack() as cleanup:
            workers = [WorkerProcess(side, "suite_worker.py", cleanup) for side in self._arguments]
            setup = {"core": select_core(trial_index), "cache_directory": self._cache_directory}
            for worker, (side, arguments) in zip(workers, self._arguments.items(), strict=True):
                worker.send({"arguments": arguments, "root": str(side.root), **setup})
            base_names, head_names = map(_receive_test_names, workers)
            if not names:
                self.excluded["added"] = [name for name in head_names if name not in base_names]
                self.excluded["removed"] = [name for name in base_names if name not in head_names]
            elif missing := [n for n in names if n not in base_names or n not in head_names]:
                raise UserError(f"{missing[0]} is not collected in every run; give it a fixed id")
            selected = names or head_names  # an added benchmark runs too, as it might fail
            workers[0].exchange([name for name in selected if name in base_names])
            workers[1].exchange(selected)
            ratios = {}
            for name in selected:
                owners = workers if name in base_names else workers[1:]
                ratios[name] = self._run_test(name, owners, trial_index)
            for worker in workers:
                worker.side.check_imports(worker.exchange("resume"))
            for worker in workers:
                worker.wait_for_exit(TEARDOWN_TIMEOUT_SECONDS)
        untimed = [name for name, ratio in ratios.items() if ratio is None]
        if not names:
            reported = {*self.excluded["added"], *self.failures}
            self.excluded["skipped"] = [name for name in untimed if name not in reported]
        elif untimed:
            reason = self.failures.get(untimed[0], "was not timed")
            raise UserError(f"{untimed[0]} passed in the first trial, and then {reason}")
        return {name: ratio for name, ratio in ratios.items() if ratio is not None}

    def _run_test(self, name: str, workers: list[WorkerProcess], trial_index: int) -> float | None:
        """Resume the workers alternately, and return the median ratio of paired time slices."""
        times: dict[WorkerProcess, list[float]] = {worker: [] for worker in workers}
        queue = workers[::-1] if trial_index % 2 else workers[:]
        while queue:
            self._progress.report_case(name)
            worker = queue.pop(0)
            is_head = worker is workers[-1]  # its failure takes precedence
            reply = worker.exchange("resume", f", in {name}")
            if reply["seconds"]:
                times[worker].append(reply["seconds"])
            if "failure" not in reply:  # only a test's last slice has this key
                queue.append(worker)
            elif reply["failure"] is not None and (is_head or name not in self.failures):
                self.failures[name] = f"failed in {worker.side.label}: {reply['failure']}"
        if name in self.failures or len(workers) < 2 or not all(times.values()):
            return None
        base_times, head_times = times.values()
        return statistics.median(h / b for b, h in zip(base_times, head_times, strict=False))
