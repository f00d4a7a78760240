"""A script that runs a pytest-benchmark suite in time slices, each started by the gate's suite.py.

pytest-benchmark does the timing, with each test's own options. This plugin pauses it between
rounds, so that base and head alternate about every millisecond. It must not import fastact.

    request                     reply
    the setup (see `main`)      {"tests": the collected names, "errors": the collection errors}
    the names to run            {"seconds": None}
    "resume"                    {"seconds": the slice's fastest call}, and at a test's end "failure"
    "resume", after all tests   each imported module's file
"""

import itertools
import os
import runpy
import sys
import time
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from pathlib import Path
from typing import Any

import pytest

SLICE_SECONDS = 1e-3
# These override the project's options. A test's marker overrides them.
OPTIONS = ["--benchmark-only", "--benchmark-enable", "--benchmark-min-time=0.0002"]
OPTIONS += ["--benchmark-max-time=0.05", "--benchmark-min-rounds=5", "-qq", "--no-summary"]
OPTIONS += ["--benchmark-warmup=on", "--benchmark-warmup-iterations=1"]  # a first call may compile
# xdist, coverage, and saving or comparing results, which no command-line option turns off.
DISABLED_OPTIONS: dict[str, object] = {"numprocesses": 0, "dist": "no", "benchmark_compare": []}
DISABLED_OPTIONS |= dict.fromkeys(f"benchmark_{name}" for name in ("save", "autosave", "json"))
DISABLED_OPTIONS |= {"benchmark_compare_fail": None, "benchmark_histogram": [], "no_cov": True}
# Results whose work has not run when the function returns: a description, and how to run it.
LAZY_RESULTS: dict[type | tuple[type, ...], tuple[str, str]] = {
    Coroutine: ("a coroutine", "await it, as with asyncio.run()"),
    AsyncGenerator: ("an async generator", "consume it with `async for`"),
    Generator: ("a generator", "consume it, as with list()"),
    (map, filter, itertools.starmap): ("a lazy iterator", "consume it, as with list()"),
}

_worker_channel = runpy.run_path(str(Path(__file__).with_name("worker_channel.py")))


def _summarize_failure(report: Any) -> str:
    if crash := getattr(report.longrepr, "reprcrash", None):
        return str(crash.message).partition("\n")[0]
    lines = report.longreprtext.splitlines()
    errors = [line[1:].strip() for line in lines if line.startswith("E ")]
    return str((errors or lines or ["no error message"])[-1])


class TimeSlicingPlugin:
    def __init__(self, channel: Any, root: Path, core: int | None) -> None:
        self._channel, self._root, self._core = channel, root, core
        self._call_seconds: list[float] = []  # for each round of the current slice
        self._slice_deadline: float | None = None
        self._failure: str | None = None  # of the current test
        self._checked_fixture: object = None
        self.collection_errors: list[str] = []

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_main(self, config: Any) -> Generator[None, Any, Any]:
        vars(config.option).update(DISABLED_OPTIONS)
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_benchmark_generate_machine_info(self) -> dict[str, str]:
        return {}  # the default takes a second

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            self.collection_errors.append(f"{report.nodeid}: {_summarize_failure(report)}")

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.failed and self._failure is None:
            self._failure = _summarize_failure(report)

    def _get_test_name(self, item: Any) -> str:
        """Unlike `item.nodeid`, this is independent of pytest's rootdir."""
        path = Path(os.path.relpath(item.path, self._root)).as_posix()
        return f"{path}::{item.nodeid.partition('::')[2]}"

    def _end_slice(self, **fields: object) -> None:
        """Report the slice's time, and block until the gate resumes this process."""
        self._channel.exchange({"seconds": min(self._call_seconds, default=None), **fields})
        self._call_seconds, self._slice_deadline = [], None
        if self._core is not None:  # migrate without pinning: a benchmark may use every core
            allowed_cores = os.sched_getaffinity(0)
            os.sched_setaffinity(0, [self._core])
            os.sched_setaffinity(0, allowed_cores)

    def _reject_lazy_result(self, result: object) -> None:
        for lazy_type, (description, remedy) in LAZY_RESULTS.items():
            if issubclass(type(result), lazy_type):
                if isinstance(result, Coroutine):
                    result.close()  # or it warns that it was never awaited
                self._failure = (  # even if the test is xfail, or catches the exception
                    f"the benchmarked function returned {description}, whose work was not "
                    f"timed: {remedy}, inside that function"
                )
                pytest.fail(self._failure)

    def _wrap_make_runner(self, make_runner: Callable[..., Any]) -> Callable[..., Any]:
        def make_sliced_runner(fixture: Any, function: Any, *rest: Any) -> Callable[[Any], Any]:
            def call_and_check(*args: Any, **kwargs: Any) -> Any:
                self._reject_lazy_result(result := function(*args, **kwargs))
                return result

            plain_runner = make_runner(fixture, function, *rest)

            def run_round(loops: range | None) -> Any:
                # Only the first round is checked: a wrapper adds time, and an additional call
                # would change the state that a `pedantic` benchmark depends on.
                runner = plain_runner
                if self._checked_fixture is not fixture:
                    self._checked_fixture = fixture
                    runner = make_runner(fixture, call_and_check, *rest)
                if self._slice_deadline and time.perf_counter() > self._slice_deadline:
                    self._end_slice()
                self._slice_deadline = self._slice_deadline or time.perf_counter() + SLICE_SECONDS
                timing = runner(loops)  # seconds, or (seconds, result) if `loops` is None
                self._call_seconds.append(timing / len(loops) if loops else timing[0])
                return timing

            return run_round

        return make_sliced_runner

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: Any) -> bool:
        from pytest_benchmark.fixture import BenchmarkFixture

        fixture_class: Any = BenchmarkFixture
        fixture_class._make_runner = self._wrap_make_runner(fixture_class._make_runner)
        benchmarks = [i for i in session.items if "benchmark" in getattr(i, "fixturenames", ())]
        items = {self._get_test_name(item): item for item in benchmarks}
        names = self._channel.exchange({"tests": list(items), "errors": self.collection_errors})
        self._end_slice()
        for item, next_item in itertools.pairwise([*(items[name] for name in names), None]):
            self._failure = None
            session.config.hook.pytest_runtest_protocol(item=item, nextitem=next_item)
            self._end_slice(failure=self._failure)
        self._channel.send(_worker_channel["get_module_files"]())
        return True


def main() -> None:
    channel = _worker_channel["WorkerChannel"]()
    setup = channel.receive()
    os.environ.pop("PYTEST_XDIST_WORKER", None)  # it disables pytest-benchmark
    plugin = TimeSlicingPlugin(channel, Path(setup["root"]), setup["core"])
    directory = setup["cache_directory"]  # so that nothing is written to the checkout
    options = [*OPTIONS, f"--benchmark-storage={directory}", "-o", f"cache_dir={directory}"]
    status = pytest.main([*options, *setup["arguments"]], plugins=[plugin])
    sys.exit(plugin.collection_errors[0] if plugin.collection_errors else int(status))


if __name__ == "__main__":
    main()
