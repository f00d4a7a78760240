"""The gate's decisions on simulated trials, and end-to-end runs with very large slowdowns.

benchmarks/suites/gate_trials.py measures its error rates under real noise.
"""

import itertools
import json
import math
import os
import random
import shutil
import subprocess
import sys
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
from msgspec import UNSET
from msgspec.structs import replace

from benchmarks.suites.gate_trials import commit_all, inject_slowdown, run_fastact, write_files
from fastact.cli import check, main
from fastact.costs import probes, results
from fastact.costs.hardware import detect_machine
from fastact.gate import baseline, decision, progress
from fastact.gate.decision import run_trials
from fastact.gate.report import build_report

from ..support import ROOT

CASES = [f"f{index}" for index in range(100)]
V1_RESULTS = results.load_results(ROOT / "tests" / "data" / "bench-v1.json")
IDENTITY_ONLY = ["--functions", "identity", "--dtype", "float32"]


def get_verdicts(get_ratio):
    """Return the verdicts other than "fine", given `get_ratio(case, trial_index)`."""

    def run_trial(cases, trial_index):
        return {case: get_ratio(case, trial_index) for case in cases}

    suspects = run_trials(run_trial, CASES, threshold=0.07).suspects
    return {s.case: s.verdict for s in suspects if s.verdict != "fine"}


@pytest.mark.parametrize("seed", range(20))
def test_one_slow_case_is_found_among_noisy_ones(seed):
    rng = random.Random(seed)

    def get_ratio(case, _):
        outlier = rng.choice([0.6, 1.6]) if rng.random() < 0.1 else 1
        return rng.lognormvariate(0, 0.025) * outlier * (1.15 if case == "f7" else 1)

    assert get_verdicts(get_ratio) == {"f7": "slower"}


def test_slowdown_of_all_cases_is_detected():
    assert list(get_verdicts(lambda case, trial: 1.15).values()) == ["slower"] * len(CASES)


def test_transient_noise_during_screening_is_not_a_regression():
    assert get_verdicts(lambda case, trial: 2 if trial < 4 else 1) == {}


def test_inconclusive_trials_do_not_pass():
    assert set(get_verdicts(lambda case, trial: 1.2 if trial % 3 else 1).values()) == {"unclear"}


def test_json_has_every_case_with_its_verdict_ratio_and_confidence():
    ratios = {"same": [0.98, 1], "slow": [1.2], "once": [2, 1, 1, 1, 1], "busy": [math.nan]}
    ratios["close"] = [1.2, 1.2, 1]

    def run_trial(cases, trial_index):
        return {case: ratios[case][trial_index % len(ratios[case])] for case in cases}

    outcome = run_trials(run_trial, list(ratios), 0.07)
    report = build_report(outcome, 0.07, {"added": ["new"]}, {"broken": "failed: 1 / 0"})
    document = json.loads(report.format_json())
    assert (document["verdict"], document["exit_status"]) == ("slower", 1)
    assert list(document["cases"][0]) == ["name", "verdict", "ratio", "confidence", "trials"]
    assert [tuple(case.values()) for case in document["cases"]] == [
        ("same", "fine", pytest.approx(0.99), 3 / 4, 2),
        ("slow", "slower", 1.2, 127 / 128, 7),
        ("once", "fine", 1, 7 / 8, 3),
        ("busy", "noisy", None, None, 0),
        ("close", "unclear", 1.2, pytest.approx(0.8684, abs=1e-4), 20),  # 13 of 20
    ]
    expected = [{"name": "new", "reason": "added"}, {"name": "broken", "reason": "failed: 1 / 0"}]
    assert document["not_compared"] == expected


@pytest.mark.parametrize(
    ("arguments", "error", "status", "message"),
    [
        ("--threshold x --format json", None, 2, "--threshold must be"),
        ("--format=JSON --unknown", None, 2, "unrecognized arguments"),
        ("--format json missing.json", None, 2, "missing.json: No such file"),
        ("--format json a.json", KeyboardInterrupt, 130, "interrupted"),
        ("--format json a.json", ZeroDivisionError, 2, "Traceback"),
    ],
)
def test_json_is_printed_after_an_error(monkeypatch, capsys, arguments, error, status, message):
    if error:
        monkeypatch.setattr(check, "load_results", mock.Mock(side_effect=error))
    assert main(["check", *arguments.split()]) == status
    document = json.loads(capsys.readouterr().out)
    assert (document["verdict"], document["exit_status"]) == ("inconclusive", status)
    assert message in document["summary"] and document["cases"] == []


def test_a_long_trial_names_the_running_case(monkeypatch, capsys):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(progress, "time", clock)
    now = 0
    log = progress.ProgressLog()
    for now in range(12):
        log.report_case(f"case {now}")
    assert capsys.readouterr() == ("", "[  5 s] running case 5\n[ 10 s] running case 10\n")


@pytest.fixture
def checkout(tmp_path):
    ignore = shutil.ignore_patterns("__pycache__")
    for directory in ("src", "kernels"):
        shutil.copytree(ROOT / directory, tmp_path / directory, ignore=ignore)
    commit_all(tmp_path)
    return tmp_path


def test_base_ref_measures_the_working_tree_against_the_ref(checkout):
    inject_slowdown(checkout, 10_000, "identity")
    options = [*IDENTITY_ONLY, "--threshold", "400%"]
    process = run_fastact(checkout, "check", "--base-ref", "HEAD", *options)
    assert process.returncode == 1, process.stderr
    assert "1 of 2 cases" in process.stdout and "identity forward (float32" in process.stdout
    assert "99.2%" in process.stdout


PUBLIC_API_ONLY = """
import numpy as np

def set_num_threads(count): pass

def identity(x, *, out=None): np.copyto(out, x)

identity.grad = identity

def get(name):
    if name != "identity":
        raise ValueError(name)
    return identity
"""


def test_worker_needs_only_the_public_api(tmp_path, monkeypatch, capsys):
    """An older fastact has other private modules and fewer functions. This stub has no modules."""
    write_files(tmp_path, {"src/fastact/__init__.py": PUBLIC_API_ONLY})
    commit_all(tmp_path)
    monkeypatch.chdir(tmp_path)
    options = [*IDENTITY_ONLY, "--functions", "relu", "--threshold", "1000"]
    assert main(["check", "--base-ref", "HEAD", *options]) == 0
    expected = "OK: 0 of 2 cases regressed by more than 1000%; 1 not in both versions"
    assert expected in capsys.readouterr().out


def test_base_ref_after_a_regular_install(checkout, tmp_path_factory):
    installed = tmp_path_factory.mktemp("environment") / "site-packages"
    for package in ("src/fastact", "kernels/fastact_kernels"):
        shutil.copytree(ROOT / package, installed / package.partition("/")[2])
    shutil.copy(ROOT / "pyproject.toml", checkout)
    commit_all(checkout)
    arguments = ["check", "--base-ref", "HEAD", *IDENTITY_ONLY, "--threshold", "900"]
    process = subprocess.run(
        [sys.executable, "-P", "-m", "fastact", *arguments],
        cwd=checkout,
        env=os.environ | {"PYTHONPATH": str(installed)},
        capture_output=True,
        encoding="utf-8",
    )
    assert process.returncode == 0 and process.stdout.startswith("\nOK: 0 of 2 "), process


def test_measurement_errors_exit_with_status_2(checkout):
    def get_error(*arguments):
        process = run_fastact(checkout, "check", *arguments, *IDENTITY_ONLY)
        (error,) = [line for line in process.stderr.splitlines() if not line.startswith("[")]
        assert process.returncode == 2
        return error

    assert "does not know the ref" in get_error("--base-ref", "no-such-ref")
    assert "No such file" in get_error("--base-python", "/no/python")
    init_file = checkout / "src" / "fastact" / "__init__.py"
    for addition, message in [
        ("1 / 0", "ZeroDivisionError"),
        ("get = int", "nothing was measured"),
    ]:
        original = init_file.read_text("utf-8")
        init_file.write_text(f"{original}\n{addition}\n", "utf-8")
        commit_all(checkout)
        init_file.write_text(original, "utf-8")
        assert message in get_error("--base-ref", "HEAD")


@pytest.mark.platforms
def test_base_python():
    options = [*IDENTITY_ONLY, "--threshold", "900"]
    process = run_fastact(ROOT, "check", "--base-python", sys.executable, *options)
    assert process.returncode == 0 and process.stdout.startswith("\nOK: 0 of 2 "), process


def test_saved_baselines(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(decision, "SCREENING_TRIALS", 1)
    monkeypatch.setattr(decision, "CONFIDENCE", 0.5)

    def check(machine, turns, *arguments):
        measurements = [replace(m, turns_per_element=turns) for m in V1_RESULTS.measurements]
        saved = replace(V1_RESULTS, machine=machine, measurements=measurements)
        results.save_results(saved, tmp_path / "baseline.json")
        status = main(["check", str(tmp_path / "baseline.json"), *arguments])
        return status, "".join(capsys.readouterr())

    this_machine = detect_machine()
    assert check(this_machine, 1e6, *IDENTITY_ONLY)[0] == 0
    status, output = check(this_machine, 1e-6, *IDENTITY_ONLY)
    assert status == 1 and "2 of 2 cases" in output
    status, output = check(replace(this_machine, cpu="Another"), 1e6)
    assert status == 2 and "other hardware" in output
    status, output = check(this_machine, 1e6, "--functions", "mish")
    assert status == 2 and "no measurement with function mish" in output


IDLE_TURNS = {"vector": 10_000, "cache": 17_000}


@pytest.fixture
def check_simulated(tmp_path, monkeypatch, capsys):
    """Run `check` against a file, with a worker whose times are computed and not measured.

    `get_contention(trial_index, request_index)` is the factor on the kernels and on `probe_name`.
    """

    def run_check(get_contention, slowdown=1, probe_name="vector", saved_turns=IDLE_TURNS):
        first = V1_RESULTS.measurements[0]
        changes = {"elements": 1024, "turns_per_element": 1.0}
        measurements = [replace(first, function=name, **changes) for name in ("relu", "tanh")]
        saved = replace(V1_RESULTS, measurements=measurements, idle_probe_turns=saved_turns)
        saved.machine = detect_machine()
        results.save_results(saved, tmp_path / "baseline.json")

        def start_workers(sides, cases, trial_index):
            request_indices = itertools.count()

            def answer_request(request):
                factor = get_contention(trial_index, next(request_indices))
                if isinstance(request, int):
                    return 1024 * slowdown * factor
                turns = IDLE_TURNS | {probe_name: IDLE_TURNS[probe_name] * factor}
                return {"clock": probes.CLOCK_ITERATIONS, **turns}

            return nullcontext(([SimpleNamespace(exchange=answer_request)], range(len(cases))))

        monkeypatch.setattr(baseline, "start_workers", start_workers)
        fake_time = SimpleNamespace(monotonic=itertools.count(step=0.1).__next__)
        monkeypatch.setattr(baseline, "time", fake_time)
        status = main(["check", str(tmp_path / "baseline.json")])
        return status, " ".join(capsys.readouterr().out.split())

    return run_check


@pytest.mark.parametrize("probe_name", IDLE_TURNS)
def test_sustained_contention_is_not_a_regression(check_simulated, probe_name):
    status, output = check_simulated(lambda *_: 1.4, probe_name=probe_name)
    assert status == 2 and "the machine is too noisy for 2 of 2 cases" in output


@pytest.mark.parametrize(("slowdown", "expected"), [(1, "OK: 0 of 2"), (1.2, "SLOWER: 2 of 2")])
@pytest.mark.parametrize(
    "get_contention",
    [
        pytest.param(lambda *_: 1, id="idle"),
        pytest.param(lambda trial, _: 1.4 if trial < 10 else 1, id="first ten trials"),
        pytest.param(lambda _, request: 1.4 if request < 40 else 1, id="most of each trial"),
    ],
)
def test_samples_without_contention_decide(check_simulated, get_contention, slowdown, expected):
    status, output = check_simulated(get_contention, slowdown)
    assert status == (slowdown > 1) and output.startswith(expected)


@pytest.mark.parametrize(("slowdown", "expected_status"), [(0.7, 0), (1.2, 2), (10, 1)])
def test_a_contended_sample_is_a_bound(check_simulated, slowdown, expected_status):
    assert check_simulated(lambda *_: 1.4, slowdown)[0] == expected_status


def test_a_baseline_saved_under_contention_does_not_pass(check_simulated):
    status, output = check_simulated(lambda *_: 1, saved_turns=IDLE_TURNS | {"vector": 14_000})
    assert status == 2 and "saved under contention (probes +40%)" in output


def test_a_baseline_without_probes_uses_the_least_contended_samples(check_simulated):
    status, output = check_simulated(
        lambda trial, _: 1.4 if 0 < trial < 10 else 1, saved_turns=UNSET
    )
    assert status == 0 and "has no idle_probe_turns" in output


def test_the_example_workflow_compares_with_the_merge_commits_first_parent():
    workflow = (ROOT / "docs/examples/github-actions.yml").read_text("utf-8")
    assert "fastact check --base-ref HEAD^1 " in workflow
