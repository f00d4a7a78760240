"""Format the records of `case.measure_case` as tables, and save them as JSON."""

import json
import statistics
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from fastact._files import write_atomically
from fastact.costs import hardware
from fastact.costs.render import MISSING, Table, format_number

from .case import Case

BASELINE_DISTRIBUTIONS = ("scipy", "torch", "jax", "onnxruntime", "ai-edge-litert", "numexpr")
MIN_TIED_SPEEDUP = 0.95  # a lower speedup counts as slower than the baseline
RATIO_COLUMNS = {"ratio": "speedup", "time_ratio": "time ratio", "accurate_ratio": "accurate"}
SUMMARY_TITLE = "Speedup over the fastest baseline of each case"
SUMMARY_HEADER = [
    "cases",
    "count",
    "geometric mean",
    f"slower (below {MIN_TIED_SPEEDUP}×)",
    "worst",
]


def format_timing(library: dict) -> str:
    units = (("s", 1e9), ("ms", 1e6), ("µs", 1e3))
    unit, scale = next((pair for pair in units if library["ns"] >= pair[1]), ("ns", 1))
    error = f" [{library['ulp']:.2g}]" if "ulp" in library else ""
    return f"{format_number(library['ns'] / scale)} {unit}{error}"


def build_report(title: str, cases: Sequence[Case], records: Sequence[dict]) -> Table:
    """Return a table with one row per record, and only the columns that some record fills."""
    cases_by_name, rows = {case.name: case for case in cases}, []
    for record in records:
        case = cases_by_name[record["case"]]
        row = {"case": case.name}
        row |= {name: f"{record[key]:.2f}×" for key, name in RATIO_COLUMNS.items() if key in record}
        if case.target:
            row["target"] = case.target
        if libraries := record.get("libraries"):
            row["per"] = "call" if case.element_count == 1 else "element"
            row |= {label: format_timing(library) for label, library in libraries.items()}
        other_keys = {"case", "libraries", *RATIO_COLUMNS, *case.tags}
        rows.append(row | {key: str(record[key]) for key in record if key not in other_keys})
    columns = dict.fromkeys(column for row in rows for column in row)
    leading = [name for name in ("case", *RATIO_COLUMNS.values(), "target") if name in columns]
    header = list(dict.fromkeys([*leading, *columns]))
    note = "speedup: the fastest baseline's time over the subject's; time ratio: its inverse"
    if "accurate" in columns:
        note += "\naccurate: the speedup over baselines within fastact's bound; [n]: error in ULP"
    return Table(title, header, [[row.get(name, MISSING) for name in header] for row in rows], note)


def summarize_speedups(name: str, speedups: Sequence[float]) -> list[str]:
    """Return one row for `SUMMARY_HEADER`."""
    mean = statistics.geometric_mean(speedups)
    slower_count = sum(speedup < MIN_TIED_SPEEDUP for speedup in speedups)
    return [name, str(len(speedups)), f"{mean:.2f}×", str(slower_count), f"{min(speedups):.2f}×"]


def save_records(path: Path, hardware_description: str, records: Sequence[dict]) -> None:
    """Write one record per line, so that diffs of result files are readable."""
    versions = hardware.get_versions()
    for distribution in BASELINE_DISTRIBUTIONS:
        with suppress(PackageNotFoundError):
            versions[distribution] = version(distribution)
    header = json.dumps({"hardware": hardware_description, "versions": versions}).removesuffix("}")
    rows = ",\n".join(map(json.dumps, records))
    write_atomically(path, f'{header}, "rows": [\n{rows}\n]}}\n'.encode())
