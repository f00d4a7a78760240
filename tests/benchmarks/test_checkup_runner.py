"""The GPU check-up isolates its stages from each other's failures. These tests need no GPU."""

import subprocess
import sys

import pytest

from benchmarks.suites.gpu_checkup import Stage, run_stages

from ..support import ROOT

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it uses process groups")


def create_stage(code, timeout=120):
    return Stage([sys.executable, "-c", code], timeout)


def create_stage_without_package(package, name, directory):
    return create_stage(
        f"import sys; sys.modules[{package!r}] = None; from benchmarks.suites import gpu_stages;"
        f"gpu_stages.require_gpu = str; gpu_stages.run_named_stage({name!r}, {str(directory)!r})"
    )


def test_crash_hang_or_missing_package_does_not_stop_later_stages(tmp_path):
    stages = {
        "crash": create_stage("import os; os.kill(os.getpid(), 9)"),
        "hang": create_stage("import time; time.sleep(600)", timeout=0.3),
        "error": create_stage("1 / 0"),
        "trip": create_stage_without_package("torch", "round-trip", tmp_path),
        "costs": create_stage_without_package("msgspec", "costs", tmp_path),
        "tests": create_stage_without_package("hypothesis", "test-rows", tmp_path),
        "last": create_stage("import fastact; print(fastact.__file__)"),
    }
    outcomes = list(run_stages(stages, tmp_path, 600).values())
    assert outcomes == ["FAILED", "TIMED OUT", "FAILED", *["skipped"] * 3, "passed"]
    lines = (tmp_path / "summary.txt").read_text().splitlines()
    reasons = ["Killed", "", "ZeroDivisionError", "torch", "msgspec", "hypothesis", str(ROOT)]
    for reason, line in zip(reasons, lines, strict=True):
        assert reason in line


def test_no_stage_starts_after_total_timeout(tmp_path):
    stages = {"long": create_stage("import time; time.sleep(600)"), "late": create_stage("pass")}
    assert set(run_stages(stages, tmp_path, 0.2).values()) == {"TIMED OUT"}
    assert (tmp_path / "summary.txt").read_text().endswith("not started\n")


def test_starts_without_site_packages(tmp_path):
    command = [sys.executable, "-S", "-m", "benchmarks", "gpu_checkup", tmp_path, "--seconds", "0"]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert process.stdout.splitlines()[1].startswith("layers (0 s)"), process.stderr
