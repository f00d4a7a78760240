"""Check for slowdowns. Exit status: 0 if none, 1 if slower, 2 if inconclusive."""

import sys
import tempfile
from argparse import ArgumentError, ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from .._files import UserError
from ..costs import lookup
from ..costs.results import CostCase, Results, Selection, load_results
from ..gate.decision import Decision, TrialRunner, run_trials
from ..gate.progress import ProgressLog
from ..gate.report import GateReport, build_report
from ..gate.sides import Project, Side
from ..gate.suite import BenchmarkSuite
from ..gate.trials import run_interleaved_trial
from . import options, output

# docs/regression-gate.md has the measured error rates at these thresholds.
INTERLEAVED_THRESHOLD = 0.07
BASELINE_THRESHOLD = 0.10


def _parse_threshold(text: str) -> float:
    with suppress(ValueError):
        if 1 <= (percent := float(text.removesuffix("%"))) <= 1000:
            return percent / 100
    raise UserError(f"--threshold must be a percentage from 1 to 1000, such as 10%, got {text!r}")


def add_arguments(parser: ArgumentParser) -> None:
    base = parser.add_mutually_exclusive_group()
    help_text = "compare with this file from `fastact bench --json`"
    base.add_argument("baseline", nargs="?", type=options.parse_path, help=help_text)
    base.add_argument("--base-ref", metavar="REF", help="compare the working tree with this ref")
    help_text = "compare with the fastact of this interpreter or virtual environment"
    base.add_argument("--base-python", metavar="PATH", type=options.parse_path, help=help_text)
    help_text = "with --base-ref: run these pytest-benchmark tests instead of the activations"
    parser.add_argument("--suite", nargs="+", action="extend", metavar="PATH", help=help_text)
    options.add_selection(parser, "cache", "thread counts, or all; with --suite, BLAS threads")
    help_text = f"the largest slowdown that passes; default: {INTERLEAVED_THRESHOLD * 100:g}, "
    help_text += f"or {BASELINE_THRESHOLD * 100:g} against a file"
    parser.add_argument("--threshold", type=_parse_threshold, metavar="PERCENT", help=help_text)
    options.add_format(parser, "json")


def report_error(argv: Sequence[str], exit_status: int, message: str) -> None:
    """With `--format json`, print the error as a report. `argv` may have failed to parse."""
    parser = ArgumentParser(add_help=False, exit_on_error=False)
    parser.add_argument("--format", type=str.lower)
    with suppress(ArgumentError):
        if parser.parse_known_args(argv)[0].format == "json":
            print(GateReport(exit_status, message).format_json())


def run_command(arguments: Namespace) -> int:
    if arguments.suite and arguments.base_ref is None:
        raise UserError("--suite needs --base-ref REF, the git ref to compare with")
    if (arguments.baseline, arguments.base_ref, arguments.base_python) == (None, None, None):
        raise UserError("check needs --base-ref, --base-python, or a file before the options")
    default_threshold = BASELINE_THRESHOLD if arguments.baseline else INTERLEAVED_THRESHOLD
    check = _check_suite if arguments.suite else _check_activations
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        threshold = arguments.threshold or default_threshold
        report = check(arguments, threshold, Path(directory), ProgressLog())
    if arguments.format == "json":
        print(report.format_json())
    else:
        output.print_tables(report.tables, arguments.format)
    return report.exit_status


def _run_with_progress(
    run_trial: TrialRunner[Any], cases: Sequence[Any], threshold: float, progress: ProgressLog
) -> Decision[Any]:
    def report_and_run(cases: Sequence[Any], trial_index: int) -> dict[Any, float]:
        progress.report_trial(trial_index, len(cases))
        return run_trial(cases, trial_index)

    return run_trials(report_and_run, cases, threshold)


def _check_suite(
    arguments: Namespace, threshold: float, temporary_directory: Path, progress: ProgressLog
) -> GateReport:
    for option in ("functions", "dtype", "sizes"):
        if getattr(arguments, option):
            raise UserError(f"--{option} selects activations; remove it or --suite")
    thread_count, *other_counts = options.parse_selection(arguments, Selection(())).threads
    if other_counts:
        raise UserError(f"--suite takes one --threads count, got {' '.join(arguments.threads)}")
    project = Project(arguments.base_ref, temporary_directory)
    for side in (project.base, project.head):
        side.set_thread_count(thread_count)
    suite = BenchmarkSuite(project, arguments.suite, temporary_directory, progress)
    decision = _run_with_progress(suite.run_trial, [], threshold, progress)
    if not (decision.screened or suite.failures or any(suite.excluded.values())):
        raise UserError(f"no test in {' '.join(arguments.suite)} uses the benchmark fixture")
    notes = [f"BLAS and OpenMP threads: {thread_count}."]
    return build_report(decision, threshold, suite.excluded, suite.failures, warnings=notes)


def _check_activations(
    arguments: Namespace, threshold: float, temporary_directory: Path, progress: ProgressLog
) -> GateReport:
    from ..costs import hardware, measure
    from ..gate.baseline import SavedBaseline

    machine = hardware.detect_machine()
    if arguments.baseline:
        saved, cases = _load_baseline(arguments, machine.hardware)
        baseline = SavedBaseline(saved, Side("this environment"), threshold)
        decision = _run_with_progress(baseline.run_trial, cases, threshold, progress)
        baseline_error, warnings = baseline.find_error(), baseline.list_warnings(cases)
    else:
        selection = options.parse_selection(arguments, Selection(measure.list_functions()))
        sides = _create_sides(arguments, selection.functions, temporary_directory)
        cases = measure.list_cases(selection, machine)
        run_trial = partial(run_interleaved_trial, sides)
        decision = _run_with_progress(run_trial, cases, threshold, progress)
        baseline_error, warnings = "", []
    missing = list(dict.fromkeys(case.function for case in cases if case not in decision.screened))
    if not decision.screened:
        raise UserError(
            f"nothing was measured: one version does not have {', '.join(missing)}; "
            "pass --functions that both versions have"
        )
    excluded = {"not in both versions": missing}
    return build_report(decision, threshold, excluded, {}, baseline_error, warnings)


def _create_sides(
    arguments: Namespace, names: Sequence[str], temporary_directory: Path
) -> tuple[Side, Side]:
    """Return the base and the head. Raise if both would time the same code for one of `names`."""
    if python := arguments.base_python:
        if python.is_dir():  # a virtual environment
            python /= "Scripts/python.exe" if sys.platform == "win32" else "bin/python"
        return Side(str(python), str(python)), Side("this environment")
    project = Project(arguments.base_ref, temporary_directory)
    if not (project.root / "src/fastact").is_dir():
        for name in names:
            is_user_function = lookup.is_user_function(name)
            if not (is_user_function and project.is_source(lookup.get_source_path(name))):
                raise UserError(
                    f"{name} is not defined in the checkout {project.root}; "
                    "pass --suite PATH, or --functions file.py:name"
                )
    elif not (project.base.root / "src/fastact").is_dir():
        raise UserError(f"--base-ref {arguments.base_ref} has no src/fastact; pass a later ref")
    return project.base, project.head


def _load_baseline(arguments: Namespace, hardware: str) -> tuple[Results, list[CostCase]]:
    """Return the baseline file's contents, and the cases in it that the options select."""
    saved = load_results(path := arguments.baseline)
    if saved.machine.hardware != hardware:
        raise UserError(
            f"{path} is from other hardware: {saved.machine.hardware}, but this is {hardware}; "
            "use --base-ref or --base-python, or save a baseline on this machine"
        )
    if not (cases := [m.case for m in saved.measurements if m.is_fastact_on_cpu]):
        raise UserError(f"{path} has no CPU measurements of fastact; save it with --device cpu")
    # Memory bandwidth varies with the host's load, so "memory" is a default only if it is alone.
    default = Selection((), (), sorted({case.size for case in cases} - {"memory"}), ())
    selection = options.parse_selection(arguments, default)
    fields = "function", "dtype", "size", "threads"
    for field, values in zip(fields, selection[: len(fields)], strict=True):
        cases = [case for case in cases if not values or getattr(case, field) in values]
        available = {getattr(case, field) for case in cases}
        if missing := [value for value in values if value not in available]:
            raise UserError(
                f"{path} has no measurement with {field} {missing[0]}; "
                "select other cases, or save a baseline that has it"
            )
    user_names = [case.function for case in cases if lookup.is_user_function(case.function)]
    if user_names and not arguments.functions:  # a result file must not select code to run
        raise UserError(
            f"{path} has {user_names[0]}, which is run only on request; name it in --functions"
        )
    return saved, cases
