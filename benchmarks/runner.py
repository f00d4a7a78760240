"""Run a suite of cases: parse the common options, measure in a child process, and report.

Besides `generate_cases(options)`, the suite's module may define:

- `ROUND_COUNT`, the default of --rounds;
- `configure(options)`, which runs first and may set environment variables for the child process;
- `build_summary(records)`, which returns a table to print below the report.
"""

import argparse
import multiprocessing
import os
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path
from types import ModuleType

import fastact as fa
from fastact._files import UserError, check_writable
from fastact.costs import hardware, render

from . import report
from .case import Case, measure_case

THREAD_COUNT_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
THREAD_COUNT_VARIABLES += ("VECLIB_MAXIMUM_THREADS", "NUMEXPR_NUM_THREADS")


def parse_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def parse_pattern(text: str) -> re.Pattern:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"invalid regular expression {text!r}: {error}") from None


def add_common_arguments(parser: argparse.ArgumentParser, round_count: int) -> None:
    add = parser.add_argument
    add("--filter", type=parse_pattern, default="", metavar="REGEX", help="select cases by name")
    add("--threads", type=parse_count, default=1, help="for every library (default: 1)")
    add("--rounds", type=parse_count, default=round_count, help=f"default: {round_count}")
    add("--output", type=Path, metavar="FILE", help="save the records as JSON")
    add("--sort", action="store_true", help="report the lowest speedups first")
    add("--list", action="store_true", help="print the names of the selected cases, and exit")
    add("--check", action="store_true", help="run and verify each call once, without timing")


def select_cases(suite: ModuleType, options: argparse.Namespace) -> list[Case]:
    return [case for case in suite.generate_cases(options) if options.filter.search(case.name)]


def measure_cases(
    module_name: str, options: argparse.Namespace, uses_all_cpus: bool, thread_count: int
) -> list[dict]:
    """The child process's entry point. Cases hold closures, so it generates them again."""
    if hasattr(os, "sched_setaffinity"):  # before JAX is loaded, which sizes its pool by this
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-thread_count:])
    records = []
    for case in select_cases(import_module(module_name), options):
        if case.uses_all_cpus == uses_all_cpus:
            fa.set_num_threads(thread_count)
            records.append(measure_case(case, 0 if options.check else options.rounds))
            print(f"{records[-1].get('ratio', 'ok'):>6}  {case.name}", file=sys.stderr, flush=True)
    return records


def run_suite(suite: ModuleType, parser: argparse.ArgumentParser, arguments: list[str]) -> int:
    add_common_arguments(parser, getattr(suite, "ROUND_COUNT", 7))
    options, machine = parser.parse_args(arguments), hardware.detect_machine()
    options.hardware = machine.hardware + f", {options.threads} threads" * (options.threads > 1)
    try:
        if hasattr(suite, "configure"):
            suite.configure(options)
        if options.output:
            check_writable(options.output)
    except (UserError, ValueError) as error:
        parser.error(str(error))
    if not (cases := select_cases(suite, options)):
        parser.error(f"no case matches --filter {options.filter.pattern!r}; see --list")
    if options.list:
        print(*(case.name for case in cases), sep="\n")
        return 0

    # Most libraries size their thread pools once, so each thread count gets a new process.
    records = []
    for uses_all_cpus in sorted({case.uses_all_cpus for case in cases}):
        thread_count = machine.cpus if uses_all_cpus else options.threads
        os.environ.update(dict.fromkeys(THREAD_COUNT_VARIABLES, str(thread_count)))
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
            job = suite.__name__, options, uses_all_cpus, thread_count
            records += executor.submit(measure_cases, *job).result()
    if options.check:
        return 0

    if options.output:
        report.save_records(options.output, options.hardware, records)
    if options.sort:
        records.sort(key=lambda record: record.get("ratio", 0))
    tables = [report.build_report(options.hardware, cases, records)]
    if hasattr(suite, "build_summary"):
        tables.append(suite.build_summary(records))
    render.print_tables(tables)
    return 0
