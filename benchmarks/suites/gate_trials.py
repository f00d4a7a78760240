"""Measure the false positives and false negatives of `fastact check` on this machine.

Each trial runs the gate on identical code, or on code with an injected slowdown. Every fourth run
has a background load. The modes are:

suite        `check --suite` on three benchmarks; the slowdown is extra layers in the one with
             matmuls, which are large enough for BLAS to use its threads
interleaved  `check --base-ref` on a clone of HEAD, with a busy-wait added to one activation
baseline     `check FILE` against a new saved baseline, with the same busy-wait. Without
             --all-functions, every fifth run also has a trial that slows every function.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

from fastact.costs.measure import CORE_FUNCTIONS

from ..case import run_background_load

ROOT = Path(__file__).resolve().parents[2]
CHECK_ARGUMENTS = {
    "suite": "--base-ref HEAD --suite bench",
    "interleaved": "--base-ref HEAD --functions sigmoid gelu --dtype float32 --sizes cache",
    "baseline": "baseline.json",
}
SLOWED_NAMES = {  # each run slows one of these, in rotation
    "suite": ("test_matmul",),
    "interleaved": ("sigmoid",),
    "baseline": ("sigmoid", "gelu", "tanh", "softplus", "silu"),
}
# Appended to fastact/__init__.py.
SLOWDOWN_SOURCE = """
import functools, time, timeit

def _slow_down(function, overhead_seconds, clock=time.perf_counter):
    @functools.wraps(function, updated=())
    def slowed(x, *, out):
        start = clock()
        function(x, out=out)
        deadline = start + (clock() - start) * (1 + {percent} / 100) - overhead_seconds
        if deadline > start + 0.05:  # the call compiled its kernel
            return
        while clock() < deadline:
            pass

    return slowed

def _time_call(function):
    return min(timeit.repeat(functools.partial(function, None, out=None), number=100)) / 100

def _do_nothing(x, *, out):
    pass

# The wrapper's overhead counts towards the injected percentage.
_overhead_seconds = _time_call(_slow_down(_do_nothing, 1)) - _time_call(_do_nothing)

def get(name, _get=get):
    function = _get(name)
    if name not in {names!r}:
        return function
    slowed = _slow_down(function, _overhead_seconds)
    slowed.name = name
    slowed.grad = _slow_down(function.grad, _overhead_seconds) if {with_grad} else function.grad
    return slowed
"""
LAYER_COUNT = 20  # so the slowdown of `suite` is a multiple of 5%
MODEL_SOURCE = """
import numpy as np

def run_layers(x, weight):
    for _ in range({layer_count}):
        x = np.maximum(x @ weight, -1)
    return x

def recur(state):
    for _ in range(100):
        state = np.tanh(state) + 0.5
    return state

def count(words):
    return {{word: words.count(word) for word in words}}
"""
SUITE_SOURCE = """
import numpy as np
import model

def test_matmul(benchmark):
    x, weight = np.random.default_rng(0).standard_normal((2, 128, 128), np.float32)
    benchmark(model.run_layers, x, weight / 10)

def test_recur(benchmark):
    benchmark(model.recur, np.linspace(-2, 2, 4096, dtype=np.float32))

def test_count(benchmark):
    benchmark(model.count, [str(k % 50) for k in range(100)])
"""


def inject_slowdown(tree: Path, percent: int, *names: str, with_grad: bool = False) -> None:
    """Slow down the activations `names` in the checkout `tree`, and `.grad` too if `with_grad`."""
    with (tree / "src/fastact/__init__.py").open("a", encoding="utf-8") as file:
        file.write(SLOWDOWN_SOURCE.format(percent=percent, names=names, with_grad=with_grad))


def write_files(tree: Path, files: dict[str, str]) -> None:
    for name, text in files.items():
        (tree / name).parent.mkdir(parents=True, exist_ok=True)
        (tree / name).write_text(text, "utf-8")


def commit_all(tree: Path) -> None:
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "base"]):
        subprocess.run([*git, *arguments], cwd=tree, check=True, capture_output=True)


def run_fastact(tree: Path, *arguments: str) -> subprocess.CompletedProcess:
    """Run the `fastact` command in `tree`, importing its sources as an editable install would."""
    directories = [root / name for root in (tree, ROOT) for name in ("src", "kernels")]
    environment = {"PYTHONPATH": os.pathsep.join(map(str, directories))}
    # Other plugins would only make each trial slower to start.
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    environment["PYTEST_PLUGINS"] = "pytest_benchmark.plugin"
    command = [sys.executable, "-P", "-m", "fastact", *arguments]
    return subprocess.run(
        command, cwd=tree, env=os.environ | environment, capture_output=True, encoding="utf-8"
    )


class TrialOutcome(NamedTuple):
    status: int
    expected_slowdowns: list[float]  # the reported percentages of the slowed cases
    unexpected_count: int  # unchanged cases reported as slower
    seconds: float


def run_trial(tree: Path, options: argparse.Namespace, names: tuple[str, ...]) -> TrialOutcome:
    """Run `fastact check` in `tree`, with a temporary slowdown in the functions `names`."""
    with_grad = len(names) > 1
    if options.mode == "suite" and names:
        layer_count = LAYER_COUNT * (100 + options.percent) // 100
        write_files(tree, {"src/model.py": MODEL_SOURCE.format(layer_count=layer_count)})
    elif names:
        inject_slowdown(tree, options.percent, *names, with_grad=with_grad)
    start = time.monotonic()
    arguments = [*CHECK_ARGUMENTS[options.mode].split(), "--threads", options.threads]
    process = run_fastact(tree, "check", *arguments, "--format", "json")
    seconds = time.monotonic() - start
    subprocess.run(["git", "checkout", "--quiet", "src"], cwd=tree, check=True)
    report = json.loads(process.stdout)
    percents = {c["name"]: (c["ratio"] - 1) * 100 for c in report["cases"] if c["ratio"]}
    slower = [case["name"] for case in report["cases"] if case["verdict"] == "slower"]
    changes = [f"{name} {percents[name]:+.1f}%" for name in (slower or percents)][:4]
    print(f"    {seconds:.0f} s: {report['summary']}", *changes, sep="; ", flush=True)
    suffix = "" if with_grad or options.mode == "suite" else " forward"
    expected = [
        round(percents[case], 1)
        for case in slower
        if any(re.search(rf"\b{name}{suffix}\b", case) for name in names)
    ]
    return TrialOutcome(process.returncode, expected, len(slower) - len(expected), seconds)


def summarize_outcomes(label: str, outcomes: list[TrialOutcome]) -> str:
    statuses = Counter(outcome.status for outcome in outcomes)
    slowdowns = [slowdown for outcome in outcomes for slowdown in outcome.expected_slowdowns]
    parts = [f"status {status} in {statuses[status]} of {len(outcomes)}" for status in range(3)]
    if slowdowns:
        parts.append(
            f"detected in {sum(bool(outcome.expected_slowdowns) for outcome in outcomes)} "
            f"({len(slowdowns)} cases, measured as {min(slowdowns)} to {max(slowdowns)}%, "
            f"median {statistics.median(slowdowns):.1f}%)"
        )
    unexpected_count = sum(outcome.unexpected_count for outcome in outcomes)
    seconds = statistics.median(outcome.seconds for outcome in outcomes)
    parts += [f"unchanged cases reported: {unexpected_count}", f"median {seconds:.0f} s per run"]
    return f"{label}: {'; '.join(parts)}"


def list_trials(options: argparse.Namespace, run_index: int) -> dict[str, tuple[str, ...]]:
    """Return the names of the functions to slow down in each trial of a run."""
    names = SLOWED_NAMES[options.mode]
    trials = {"identical": (), "one slowed": (names[run_index % len(names)],)}
    if options.mode == "baseline" and run_index % 5 == 4 and not options.all_functions:
        trials["all slowed"] = CORE_FUNCTIONS
    return trials


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--mode", choices=CHECK_ARGUMENTS, default="suite")
    add("--runs", type=int, default=20)
    add("--percent", type=int, help="the injected slowdown; default: 15, or 20 with `baseline`")
    add("--threads", default="1", metavar="N", help="passed to `fastact check`")
    add("--all-functions", action="store_true", help="with `baseline`: not only those of --quick")
    add("--runs-per-baseline", type=int, default=1, metavar="COUNT")


def run(options: argparse.Namespace) -> int:
    if options.percent is None:
        options.percent = 20 if options.mode == "baseline" else 15
    if options.mode == "suite" and LAYER_COUNT * options.percent % 100:
        sys.exit(f"--percent must be a multiple of 5 with --mode suite, got {options.percent}")
    outcomes = defaultdict(list)
    with tempfile.TemporaryDirectory() as directory:
        tree = Path(directory)
        if options.mode == "suite":
            model_source = MODEL_SOURCE.format(layer_count=LAYER_COUNT)
            write_files(tree, {"src/model.py": model_source, "bench/test_model.py": SUITE_SOURCE})
            commit_all(tree)
        else:
            subprocess.run(["git", "clone", "--quiet", ROOT, tree], check=True)
        for run_index in range(options.runs):
            load = f"{os.getloadavg()[0]:.1f}" if hasattr(os, "getloadavg") else "unknown"
            has_load = run_index % 4 == 3
            suffix = ", with a background load" * has_load
            print(f"run {run_index + 1}, load average {load}{suffix}", flush=True)
            if options.mode == "baseline" and run_index % options.runs_per_baseline == 0:
                selection = ["--sizes", "cache"] if options.all_functions else ["--quick"]
                selection += ["--device", "cpu", "--threads", options.threads]
                run_fastact(tree, "bench", *selection, "--json", "baseline.json").check_returncode()
            with run_background_load() if has_load else nullcontext():
                for label, names in list_trials(options, run_index).items():
                    outcomes[label].append(run_trial(tree, options, names))
    print(*(summarize_outcomes(*item) for item in outcomes.items()), sep="\n")
    return 0
