"""The benchmark runner's measurement and report, on a fake clock."""

import json
import subprocess
import sys

import numpy as np
import pytest

from benchmarks import report
from benchmarks.__main__ import PACKAGES
from benchmarks.case import Case, measure_case

from ..support import ROOT


def create_case(*labeled_seconds, **fields):
    """Each call returns its own fake duration, in an array."""
    calls = [(label, lambda s=seconds: np.array(s)) for label, seconds in labeled_seconds]
    return Case("case", lambda: calls, clock=lambda call, count: float(call()) * count, **fields)


def test_record_has_fastest_implementation_of_each_baseline(tmp_path):
    case = create_case(
        ("fastact", 1e-3), ("A", 4e-3), ("A", 2e-3), ("B", 3e-3),
        element_count=1000, verify=None, ulp_bound=2.5, tags={"dtype": "float32"},
        measure_ulp_error=lambda result: 9 if result < 4e-3 else 2,
    )  # fmt: skip
    record = measure_case(case, 3)
    assert (record["ratio"], record["time_ratio"], record["accurate_ratio"]) == (2, 0.5, 4)
    assert record["libraries"]["A"] == {"ns": 2000, "ratio": 2, "ulp": 9}
    table = report.build_report("", [case], [record])
    assert dict(zip(table.header, table.rows[0], strict=True))["A"] == "2.00 µs [9]"
    report.save_records(tmp_path / "records.json", "CPU", [record])
    assert json.loads((tmp_path / "records.json").read_text())["rows"] == [record]


@pytest.mark.parametrize("baseline_result", [2.0, np.float32(1), [1.0]])
def test_baseline_with_different_result_is_rejected(baseline_result):
    with pytest.raises(AssertionError, match="baseline 'A' differs"):
        measure_case(create_case(("fastact", 1.0), ("A", baseline_result)), 0)


def test_lists_suites_without_site_packages():
    command = [sys.executable, "-S", "-m", "benchmarks"]
    listing = subprocess.check_output(command, cwd=ROOT, text=True)
    for name, package in PACKAGES.items():
        assert name in listing and (ROOT / "benchmarks" / package / f"{name}.py").is_file()
