"""Run every test and benchmark that needs a real GPU, within 9 minutes.

Each stage has its own process and timeout, and writes its results to DIRECTORY as it runs. The exit
status is 1 if a stage failed or timed out, and 2 if every stage was skipped.
"""

# Import only the standard library, so that this starts whatever package is missing. The stages
# themselves are in gpu_stages.py.
import argparse
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
TOTAL_TIMEOUT = 530  # all timeouts are in seconds
INTERRUPT_TIMEOUT = 5  # lets an interrupted pytest report its failures so far
SKIPPED_STATUS = 77  # a skipped stage exits with this, after printing the reason
# In order of priority, because their sum exceeds TOTAL_TIMEOUT.
STAGE_TIMEOUTS = {
    "layers": 200,
    "costs": 240,
    "torch": 75,
    "small-calls": 45,
    "test-backend": 90,
    "round-trip": 30,
    "test-accuracy": 120,
    "test-rows": 75,
    "cupy": 60,
    "test-layouts": 75,
    "openmax": 30,
    "torch-compile": 120,
    "costs-bfloat16": 120,
}


class Stage(NamedTuple):
    command: Sequence[str]
    timeout: float


def _kill_process_group(process: subprocess.Popen) -> None:
    """Kill the process and its descendants, which could otherwise keep GPU memory allocated."""
    for signal_number in (signal.SIGINT, signal.SIGKILL):
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal_number)
            process.wait(INTERRUPT_TIMEOUT)


def run_stage(stage: Stage, log_path: Path) -> tuple[str, str]:
    """Return the stage's outcome and the last line of its output."""
    paths = [str(ROOT / "src"), str(ROOT / "kernels"), os.environ.get("PYTHONPATH")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    environment |= {"PYTHONFAULTHANDLER": "1", "PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1"}
    with log_path.open("ab") as file:
        log_offset = file.tell()
        process = subprocess.Popen(
            stage.command, stdin=subprocess.DEVNULL, stdout=file, stderr=file,
            cwd=ROOT, env=environment, start_new_session=True,
        )  # fmt: skip
    try:
        status = process.wait(stage.timeout)
    except subprocess.TimeoutExpired:
        return "TIMED OUT", ""
    finally:
        _kill_process_group(process)
    if status < 0:
        return "FAILED", signal.strsignal(-status)
    output = log_path.read_bytes()[log_offset:].decode(errors="replace")
    last_line = output.strip().rpartition("\n")[2]
    return {0: "passed", SKIPPED_STATUS: "skipped"}.get(status, "FAILED"), last_line


def run_stages(stages: Mapping[str, Stage], directory: Path, timeout: float) -> dict[str, str]:
    """Run the stages in order within a total of `timeout` seconds, and return their outcomes."""

    def append_line(file_name: str, line: str) -> None:
        with (directory / file_name).open("a", encoding="utf-8") as file:
            print(line, file=file)

    directory.mkdir(parents=True, exist_ok=True)
    deadline, outcomes = time.monotonic() + timeout, {}
    for name, stage in stages.items():
        start, outcome, detail = time.monotonic(), "TIMED OUT", "not started"
        if start < deadline:
            append_line("log.txt", f"\n===== {name} =====")
            stage = stage._replace(timeout=min(stage.timeout, deadline - start))
            outcome, detail = run_stage(stage, directory / "log.txt")
        outcomes[name] = outcome
        line = f"{name} ({time.monotonic() - start:.0f} s): {outcome}"
        line += f": {detail}" if detail else ""
        append_line("summary.txt", line)
        print(line, flush=True)
    return outcomes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("directory", type=Path, nargs="?", default=Path("build/gpu-checkup"), metavar="DIRECTORY")
    add("--stages", nargs="+", choices=STAGE_TIMEOUTS, default=STAGE_TIMEOUTS)
    add("--seconds", type=float, default=TOTAL_TIMEOUT, help="the timeout for all stages together")


def run(options: argparse.Namespace) -> int:
    directory = options.directory.resolve()
    timeouts = {"gpu": 30} | {name: STAGE_TIMEOUTS[name] for name in options.stages}
    stages = {
        name: Stage([sys.executable, "-m", f"{__package__}.gpu_stages", name, directory], timeout)
        for name, timeout in timeouts.items()
    }
    outcomes = set(run_stages(stages, directory, options.seconds).values())
    if outcomes - {"passed", "skipped"}:
        return 1
    return 0 if "passed" in outcomes else 2
