"""The cost table of `bench` and `compare`: activations as rows, and machines as columns.

All dtypes of a machine share one unit, the time of its ReLU in the first dtype. So two cells of a
machine are in the ratio of their times.
"""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from .lookup import is_user_function
from .recorded import get_common_name, load_recorded_files
from .render import MISSING, NOISY_MARK, ColumnGroup, Table, format_ratio
from .results import FASTACT, Measurement, Results
from .tables import DTYPE_LABELS, Configuration, CostIndex, deduplicate, explain_noisy_mark

# The rows if there are more functions than these. With them, the table has at most 50 lines.
COMMON_FUNCTIONS = (
    *("identity", "relu", "step", "relu6", "leaky_relu", "prelu", "squared_relu", "hard_tanh"),
    *("hard_sigmoid", "hard_swish", "softsign", "sigmoid", "tanh", "elu", "selu", "softplus"),
    *("log_sigmoid", "softcap", "squareplus", "silu", "gelu", "gelu_tanh", "mish", "xielu"),
    *("snake", "glu", "reglu", "swiglu", "geglu", "maxout", "softmax", "log_softmax"),
)
_UNIT_FUNCTIONS = ("relu", "identity")  # in order of preference


class Series(NamedTuple):
    """One machine's times in one dtype, all from one file."""

    results: Results
    costs: CostIndex
    config: Configuration

    def get(self, name: str, form: str = "forward") -> Measurement | None:
        return self.costs.get(self.config, name, form)


class MachineColumn(NamedTuple):
    name: str
    series: dict[str, Series]  # by dtype, in the table's order
    is_recorded: bool

    @property
    def first(self) -> Series:
        return next(iter(self.series.values()))

    @property
    def unit(self) -> Measurement | None:
        """The measurement that costs 1×. A file from `--functions` may have no ReLU."""
        return next(filter(None, map(self.first.get, _UNIT_FUNCTIONS)), None)

    @property
    def detail(self) -> str:
        config = self.first.config
        if config.device == "cuda":
            return {"cache": "in L2", "memory": "in DRAM"}.get(config.size, "GPU")
        instruction_set = self.first.results.machine.instruction_set
        return instruction_set if config.threads == 1 else config.device_label


def _list_series(results: Results) -> list[Series]:
    costs = CostIndex(results)
    return [Series(results, costs, config) for config in costs.fastact_configs]


def _select_dtypes(series: dict[str, Series], dtypes: Iterable[str]) -> dict[str, Series]:
    return {dtype: series[dtype] for dtype in dtypes if dtype in series}


def _list_user_columns(results: Results, size: str) -> list[MachineColumn]:
    groups: dict[tuple[str, int], dict[str, Series]] = defaultdict(dict)
    for series in _list_series(results):
        if (config := series.config).size == size:
            groups[config.device, config.threads][config.dtype] = series
    return [
        MachineColumn(
            "Your GPU" if device == "cuda" else "Your CPU",
            _select_dtypes(groups[device, threads], DTYPE_LABELS),
            is_recorded=False,
        )
        for device, threads in sorted(groups)
    ]


def _list_recorded_columns(size: str, dtypes: Sequence[str]) -> list[MachineColumn]:
    """A machine's newest file takes precedence. A machine without `dtypes[0]` is omitted."""
    machines: dict[tuple[str, str], dict[str, dict[str, Series]]] = {}  # then by size and dtype
    for results in load_recorded_files().values():
        for series in _list_series(results):
            if (config := series.config).threads == 1:
                key = config.device, get_common_name(results.machine, config.device)
                machines.setdefault(key, defaultdict(dict))[config.size][config.dtype] = series
    columns = []
    for (device, name), by_size in machines.items():
        is_fallback = (device, size) == ("cuda", "cache") and size not in by_size
        if dtypes[0] in (by_dtype := by_size["memory" if is_fallback else size]):
            columns.append(MachineColumn(name, _select_dtypes(by_dtype, dtypes), is_recorded=True))

    def get_sort_key(column: MachineColumn) -> tuple[str, ...]:
        """The CPUs by vendor and name, and then the GPUs."""
        return column.first.config.device, column.first.results.machine.cpu, column.name

    return sorted(columns, key=get_sort_key)


def _compute_geometric_mean(ratios: Iterable[float | None]) -> float | None:
    values = list(filter(None, ratios))
    return statistics.geometric_mean(values) if values else None


def _divide_times(top: Measurement | None, bottom: Measurement | None) -> float | None:
    return top.ns_per_element / bottom.ns_per_element if top and bottom else None


class CostOverview:
    """The machine of `results`, if any, beside the recorded machines, at one size and form."""

    def __init__(
        self,
        results: Results | None = None,
        size: str = "cache",
        form: str = "forward",
        shows_all: bool = False,
    ) -> None:
        self.form = form
        user_columns = _list_user_columns(results, size) if results else []
        measured = {dtype for column in user_columns for dtype in column.series}
        self._dtypes = [d for d in DTYPE_LABELS if d in (measured or ("float32", "float16"))]
        self.columns = [*user_columns, *_list_recorded_columns(size, self._dtypes)]
        self.cells = [(column, dtype) for column in self.columns for dtype in column.series]
        names = deduplicate(
            name
            for column in user_columns or self.columns
            for series in column.series.values()
            for name in series.costs.functions
            if series.get(name, form)
        )
        shown = names
        if len(names) > len(COMMON_FUNCTIONS) and not shows_all:
            shown = [name for name in names if name in COMMON_FUNCTIONS or is_user_function(name)]
        self._has_omissions = not shows_all and set(shown) >= set(COMMON_FUNCTIONS)
        self.functions = sorted(shown, key=self._compute_mean_cost)

    def get(self, column: MachineColumn, dtype: str, name: str) -> Measurement | None:
        return column.series[dtype].get(name, self.form) if dtype in column.series else None

    def get_cost(self, column: MachineColumn, dtype: str, name: str) -> float | None:
        return _divide_times(self.get(column, dtype, name), column.unit)

    def _compute_mean_cost(self, name: str) -> float:
        costs = (self.get_cost(column, dtype, name) for column, dtype in self.cells)
        return _compute_geometric_mean(costs) or 0

    def format_cost(self, column: MachineColumn, dtype: str, name: str) -> str:
        record, unit = self.get(column, dtype, name), column.unit
        is_noisy = bool(record and unit and (record.noisy or unit.noisy))
        return NOISY_MARK * is_noisy + format_ratio(_divide_times(record, unit))

    @property
    def title(self) -> str:
        subject = "Time" if self.form == "forward" else "Time of the derivative"
        dtype, size = DTYPE_LABELS[self._dtypes[0]], self.columns[0].first.config.size_label
        if len({column.first.config.size for column in self.columns}) > 1:
            size += " unless stated"
        return f"{subject} relative to the machine's {dtype} ReLU, {size}. Lower is faster."

    def build_summary_rows(self) -> list[list[str]]:
        """Return the rows below the activations. A row that would be empty is omitted."""
        reference = self.columns[0]

        def format_relu_time(column: MachineColumn, dtype: str) -> str:
            if not (record := column.series[dtype].get("relu")):
                return MISSING
            picoseconds = record.ns_per_element * 1000
            return f"{picoseconds:.0f}" if picoseconds >= 10 else f"{picoseconds:.1f}"

        def format_speedup(
            column: MachineColumn, dtype: str, get_baseline: Callable[[str], Measurement | None]
        ) -> str:
            speedup = _compute_geometric_mean(
                _divide_times(get_baseline(name), self.get(column, dtype, name))
                for name in self.functions
            )
            return format_ratio(speedup) if speedup else ""

        def compare_with_first_dtype(column: MachineColumn, dtype: str) -> str:
            if dtype == (first := self._dtypes[0]):
                return ""
            return format_speedup(column, dtype, lambda name: self.get(column, first, name))

        def compare_with_reference(column: MachineColumn, dtype: str) -> str:
            if len(self.columns) == 1:
                return ""
            return format_speedup(column, dtype, lambda name: self.get(reference, dtype, name))

        def compare_with_numpy(column: MachineColumn, dtype: str) -> str:
            if dtype != "float32":  # NumPy has no SIMD loops for the 16-bit dtypes
                return ""
            _, costs, config = column.series[dtype]
            config = config._replace(implementation="NumPy")
            return format_speedup(column, dtype, lambda name: costs.get(config, name, self.form))

        formatters = {
            "ReLU, ps per element": format_relu_time,
            f"speedup over {DTYPE_LABELS[self._dtypes[0]]}": compare_with_first_dtype,
            f"speedup over {reference.name.replace('Your', 'your')}": compare_with_reference,
            "speedup over NumPy": compare_with_numpy,
        }
        rows = [[label, *(f(*cell) for cell in self.cells)] for label, f in formatters.items()]
        return [row for row in rows if any(row[1:])]

    def _list_caveats(self) -> list[str]:
        keys = [(column, dtype, name) for column, dtype in self.cells for name in self.functions]
        caveats = explain_noisy_mark(self.format_cost(*key) for key in keys)
        records = [(key[0].name, record) for key in keys if (record := self.get(*key))]
        if names := deduplicate(name for name, m in records if m.table and "16" in m.dtype):
            caveats.append(f"Smooth 16-bit functions read a lookup table on {', '.join(names)}.")
        return caveats + deduplicate(
            f"{column.name} has no time for ReLU, so its 1× is identity."
            for column in self.columns
            if column.unit and column.unit.function != "relu"
        )

    def _list_sources(self) -> list[str]:
        """Return the user's hardware, and the version of fastact that each machine measured."""
        hardware, versions = {}, defaultdict(list)
        for column, dtype in self.cells:
            results, _, config = column.series[dtype]
            versions[results.versions.get(FASTACT, "(version unknown)")].append(column.name)
            if not column.is_recorded:
                hardware[column.name] = results.machine.get_device_name(config.device)
        sources = (f"{key} on {', '.join(deduplicate(names))}" for key, names in versions.items())
        lines = [f"{name}: {description}." for name, description in hardware.items()]
        return [*lines, f"Measured with fastact {'; '.join(sources)}."]

    def list_notes(self) -> list[str]:
        method = "Speedups are geometric means over the rows. A CPU uses one thread unless stated."
        return list(filter(None, [method, " ".join(self._list_caveats()), *self._list_sources()]))

    def build_table(self) -> Table:
        rows = [
            [name, *(self.format_cost(column, dtype, name) for column, dtype in self.cells)]
            for name in self.functions
        ]
        notes = self.list_notes()
        if self._has_omissions:
            notes[0] += " --all shows every function."
        return Table(
            self.title,
            ["activation", *(DTYPE_LABELS[dtype] for _, dtype in self.cells)],
            rows,
            "\n".join(notes),
            column_groups=[ColumnGroup(c.name, c.detail, len(c.series)) for c in self.columns],
            summary_rows=self.build_summary_rows(),
        )
