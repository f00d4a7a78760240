"""Index measurements, and arrange them as the tables of `--full`, and of a comparison of files.

Here a relative cost is a time over that of `identity`'s forward form in the same `Configuration`.
"""

import csv
import io
import statistics
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import astuple

from .measure import get_function
from .render import MISSING, NOISY_MARK, Table, format_number, format_ratio
from .results import FASTACT, FORMS, Measurement, Results
from .textbook import TEXTBOOK_COSTS

_MIN_SIGNIFICANT_RATIO = 1.03  # two runs of the same code differ by this much
_FORM_SYMBOLS = {"forward": "f", "derivative": "f′"}
_SIZE_LABELS = {"cache": "in cache", "memory": "out of cache"}
DTYPE_LABELS = {"float32": "FP32", "float16": "FP16", "bfloat16": "BF16", "float64": "FP64"}
_FULL_CELL_DESCRIPTION = "ns per element ± spread, and cost relative to identity"


def deduplicate[Item: Hashable](items: Iterable[Item]) -> list[Item]:
    return list(dict.fromkeys(items))


class Configuration(NamedTuple):
    """The fields of a case that are constant within a table's column."""

    dtype: str
    device: str
    threads: int
    size: str
    implementation: str

    @property
    def device_label(self) -> str:
        threads = "1 thread" if self.threads == 1 else f"{self.threads} threads"
        return "GPU" if self.device == "cuda" else threads

    @property
    def label(self) -> str:
        return f"{self.dtype}, {self.device_label}"

    @property
    def size_label(self) -> str:
        return _SIZE_LABELS.get(self.size, f"{self.size} elements")


def _get_configuration(m: Measurement) -> Configuration:
    return Configuration(m.dtype, m.device, m.threads, m.size, m.implementation)


class CostIndex:
    """The measurements of one result file, by configuration, function and form."""

    def __init__(self, results: Results) -> None:
        self._measurements: dict[tuple[Configuration, str, str], Measurement] = {
            (_get_configuration(m), m.function, m.form): m for m in results.measurements
        }
        self.functions = deduplicate(m.function for m in results.measurements)
        self.configs = deduplicate(map(_get_configuration, results.measurements))
        self.fastact_configs = [c for c in self.configs if c.implementation == FASTACT]

    def get(self, config: Configuration, name: str, form: str = "forward") -> Measurement | None:
        return self._measurements.get((config, name, form))

    def get_relative_cost(
        self, config: Configuration, name: str, form: str = "forward"
    ) -> float | None:
        record, identity = self.get(config, name, form), self.get(config, "identity")
        return record.ns_per_element / identity.ns_per_element if record and identity else None

    def get_copy_fraction(self, config: Configuration, record: Measurement) -> float | None:
        """Return the bandwidth of `record` over that of a GPU memcpy, if one was measured."""
        copy = self.get(config._replace(implementation="copy"), "identity")
        return record.bytes_per_ns / copy.bytes_per_ns if copy else None

    def format_noisy_mark(self, config: Configuration, name: str, form: str) -> str:
        """Return a cell's prefix. A relative cost is noisy if either of its times is."""
        if not (record := self.get(config, name, form)):
            return ""
        identity = self.get(config, "identity") or record
        return NOISY_MARK * (record.noisy or identity.noisy)

    def format_cost(self, config: Configuration, name: str, form: str) -> str:
        key = config, name, form
        return self.format_noisy_mark(*key) + format_ratio(self.get_relative_cost(*key))

    def format_full_cell(self, config: Configuration, name: str, form: str) -> str:
        key = config, name, form
        if not (record := self.get(*key)):
            return MISSING
        text = f"{self.format_noisy_mark(*key)}{format_number(record.ns_per_element)}"
        text += f"±{record.spread:.0%} {format_ratio(self.get_relative_cost(*key)):>5}"
        if copy_fraction := self.get_copy_fraction(config, record):
            text += f" {record.bytes_per_ns:.0f} GB/s {copy_fraction:.0%}"
        return text


def explain_noisy_mark(cells: Iterable[str]) -> list[str]:
    """Return a note, if one of `cells` has the mark."""
    is_used = any(NOISY_MARK in cell for cell in cells)
    return [f"{NOISY_MARK} is approximate: the machine was busy."] * is_used


def _build_table(title: str, columns: list[str], rows: list[list[str]], *notes: str) -> Table:
    """Each row starts with a function's name."""
    noise_notes = explain_noisy_mark(cell for row in rows for cell in row[1:])
    return Table(title, ["activation", *columns], rows, "\n".join([*notes, *noise_notes]))


def _label_form_columns(labels: Iterable[str]) -> list[str]:
    return [column for label in labels for column in (f"{label} f", "f′")]


def _format_textbook_cost(name: str) -> str:
    return f"{TEXTBOOK_COSTS[name]}×" if name in TEXTBOOK_COSTS else MISSING


def describe_environment(results: Results) -> str:
    libraries = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    return f"{results.describe_devices()}; {libraries}"


def build_definitions_table(names: Sequence[str]) -> Table:
    rows = []
    for name in names:
        summary = getattr(get_function(name), "summary", None)  # a user's function has none
        rows.append([name, *((summary.definition, summary.range) if summary else [MISSING] * 2)])
    return Table("Activations", ["activation", "definition", "range"], rows, text_column_count=3)


def _build_times_table(costs: CostIndex, configs: Sequence[Configuration]) -> Table:
    """`configs` differ only in their size."""
    keys = [(config, form) for config in configs for form in FORMS]
    title = f"{configs[0].label}: {_FULL_CELL_DESCRIPTION}"
    if configs[0].device == "cuda":
        title += ", GB/s and its percentage of a memcpy's"
    columns = [f"{_FORM_SYMBOLS[form]} {config.size_label}" for config, form in keys]
    rows = [
        [name, *(costs.format_full_cell(config, name, form) for config, form in keys)]
        for name in costs.functions
        if any(costs.get(config, name, form) for config, form in keys)
    ]
    notes = []
    for config in configs:
        if identity := costs.get(config, "identity"):
            kibibytes = identity.elements * identity.bytes_per_element / 1024
            size = f"{kibibytes:g} KiB" if kibibytes < 1024 else f"{kibibytes / 1024:g} MiB"
            notes += [f"{config.size_label}: {identity.elements} elements, {size} with the output"]
    note = "; ".join(notes)
    records = (costs.get(config, name, form) for name in costs.functions for config, form in keys)
    if lookups := deduplicate(record.function for record in records if record and record.table):
        note += f"\nWith a lookup table in f or f′: {', '.join(lookups)}."
    return _build_table(title, columns, rows, note)


def _build_baselines_table(costs: CostIndex, configs: Sequence[Configuration]) -> Table:
    """`configs` differ only in their implementation, and the first is fastact's."""

    def format_costs(config: Configuration, name: str) -> str:
        cell = " ".join(f"{costs.format_cost(config, name, form):>5}" for form in FORMS)
        return cell if costs.get(config, name) else MISSING

    rows = [
        [name, _format_textbook_cost(name), *(format_costs(c, name) for c in configs)]
        for name in costs.functions
        if any(costs.get(config, name) for config in configs[1:])
    ]
    identities = filter(None, (costs.get(config, "identity") for config in configs))
    times = ", ".join(f"{m.implementation} {format_number(m.ns_per_element)}" for m in identities)
    title = f"{configs[0].label}, in cache: cost of f and f′ relative to each column's identity"
    columns = ["textbook", *(config.implementation for config in configs)]
    return _build_table(title, columns, rows, f"identity, in ns per element: {times}")


def build_full_tables(results: Results) -> Iterator[Table]:
    """Yield `bench --full`'s tables for each dtype and thread count."""
    costs = CostIndex(results)
    for label in deduplicate(config.label for config in costs.fastact_configs):
        yield _build_times_table(costs, [c for c in costs.fastact_configs if c.label == label])
        in_cache = [c for c in costs.configs if (c.label, c.size) == (label, "cache")]
        if len(in_cache) > 1 and in_cache[0].device == "cpu":
            yield _build_baselines_table(costs, in_cache)


def _format_speedup(speedup: float) -> str:
    factor, direction = max(speedup, 1 / speedup), "faster" if speedup > 1 else "slower"
    return "same" if factor < _MIN_SIGNIFICANT_RATIO else f"{format_number(factor)}× {direction}"


class FileComparison:
    """Result files side by side at one dtype and size. The first is the reference."""

    def __init__(self, files: dict[str, tuple[CostIndex, Configuration]], suffix: str = "") -> None:
        self.files = files  # by label
        self.reference_label, (_, first) = next(iter(files.items()))
        self.title = f"{first.dtype}, {first.size_label}{suffix}"
        self.functions = deduplicate(
            name for costs, c in files.values() for name in costs.functions if costs.get(c, name)
        )

    def get(self, label: str, name: str, form: str = "forward") -> Measurement | None:
        costs, config = self.files[label]
        return costs.get(config, name, form)

    def compute_speedup(self, label: str, name: str, form: str) -> float | None:
        reference, record = self.get(self.reference_label, name, form), self.get(label, name, form)
        return reference.ns_per_element / record.ns_per_element if reference and record else None

    def compute_speedups(self, label: str) -> dict[str, float]:
        return {
            f"{name} {_FORM_SYMBOLS[form]}": speedup
            for name in self.functions
            for form in FORMS
            if (speedup := self.compute_speedup(label, name, form))
        }

    def format_mean_speedup(self, label: str) -> str:
        speedups = self.compute_speedups(label).values()
        return _format_speedup(statistics.geometric_mean(speedups)) if speedups else MISSING

    def build_table(self, is_full: bool) -> Table:
        def format_cell(label: str, name: str, form: str) -> str:
            costs, config = self.files[label]
            if is_full or not (record := costs.get(config, name, form)):
                return costs.format_full_cell(config, name, form)
            text = f"{format_number(record.ns_per_element)} ns"
            speedup = self.compute_speedup(label, name, form)
            if speedup and label != self.reference_label:
                text = _format_speedup(speedup)
            return NOISY_MARK * record.noisy + text

        rows = [
            [name, *(format_cell(label, name, form) for label in self.files for form in FORMS)]
            for name in self.functions
        ]
        description = f"time per element, and speed against {self.reference_label}"
        title = f"{self.title}: {_FULL_CELL_DESCRIPTION if is_full else description}"
        devices = "; ".join(f"{label}: {c.device_label}" for label, (_, c) in self.files.items())
        return _build_table(title, _label_form_columns(self.files), rows, devices)


def compare_files(files: dict[str, Results]) -> Iterator[FileComparison]:
    """Yield a comparison for each dtype and size, with each file at its lowest thread count.

    A file with both devices contributes its CPU, and the GPUs then have their own comparison.
    """
    indexes = {label: CostIndex(results) for label, results in files.items()}
    for key in deduplicate((c.dtype, c.size) for i in indexes.values() for c in i.fastact_configs):
        matches, gpu_matches = {}, {}
        for label, costs in indexes.items():
            if configs := sorted(c for c in costs.fastact_configs if (c.dtype, c.size) == key):
                matches[label] = costs, configs[0]
                if configs[-1].device == "cuda":
                    gpu_matches[label] = costs, configs[-1]
        yield FileComparison(matches)
        if any(matches[label][1].device == "cpu" for label in gpu_matches):
            yield FileComparison(gpu_matches, ", GPU")


def _build_speedup_table(comparisons: list[FileComparison]) -> Table:
    rows = []
    for comparison in comparisons:
        reference_label, *labels = comparison.files
        for label in labels:
            if speedups := comparison.compute_speedups(label):
                row = [comparison.title, label, comparison.format_mean_speedup(label)]
                extremes = (select(speedups, key=speedups.__getitem__) for select in (max, min))
                cells = [f"{name}: {_format_speedup(speedups[name])}" for name in extremes]
                rows.append([*row, reference_label, *cells])
    header = ["in", "file", "is", "than", "at best", "at worst"]
    note = "The geometric mean of f and f′, over the functions that both files have."
    note = note if rows else "The files have no dtype, size and function in common."
    return Table("Which is faster", header, rows, note, text_column_count=len(header))


def build_comparison_tables(files: dict[str, Results], is_full: bool) -> Iterator[Table]:
    """Yield `compare`'s tables. The summary is last, so that it stays on the screen."""
    rows = [[label, describe_environment(file), file.created[:10]] for label, file in files.items()]
    header = ["file", "hardware and libraries", "measured"]
    yield Table("Machines", header, rows, text_column_count=3)
    comparisons = list(compare_files(files))
    for comparison in comparisons:
        yield comparison.build_table(is_full or len(comparison.files) == 1)
    if len(files) > 1:
        yield _build_speedup_table(comparisons)


def format_csv(files: dict[str, Results]) -> str:
    def escape_formula(value: object) -> object:
        """A spreadsheet would evaluate text that starts like a formula."""
        is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if is_formula else value

    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow(["machine", *Measurement.__struct_fields__, "relative_to_identity"])
    for label, results in files.items():
        costs = CostIndex(results)
        for m in results.measurements:
            cost = costs.get_relative_cost(_get_configuration(m), m.function, m.form)
            writer.writerow(map(escape_formula, [label, *astuple(m), cost and round(cost, 3)]))
    return output.getvalue()
