"""Regenerate the docs' tables and images from the committed results, and the reference and stub.

    python -m kernels.tools.write_docs

In a Markdown page, a generated section lies between `<!-- generated: NAME -->` and `<!-- end -->`.
"""

import csv
import json
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from msgspec.structs import replace

from benchmarks.baselines import BASELINE_MODULES
from benchmarks.report import MIN_TIED_SPEEDUP
from benchmarks.suites import activations, fused, layers
from fastact import cli
from fastact.accuracy.references import MATH, REFERENCES
from fastact.accuracy.second_references import SECOND_DERIVATIVES, zero
from fastact.accuracy.ulp import DTYPES
from fastact.costs import charts, recorded, results
from fastact.costs.overview import CostOverview
from fastact.costs.render import MISSING, Table, format_markdown

from . import claims, reference, stub

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "benchmarks" / "results"
IMAGES = ROOT / "docs" / "images"
FEATURED_MACHINE = "epyc-zen5-avx512"  # for the README's table and picture
TRAINING_MACHINE = "epyc-zen3-avx2"  # it has every suite's results
GPU_RUN = "NVIDIA H100, fastact 0.3.0"  # of h100-peers.csv, which does not record them
MIN_VERSION = (0, 3)  # results of older versions of fastact are kept, but not shown
HEADLINE_CASES = ("relu", "sigmoid", "tanh", "silu", "elu", "softplus", "gelu", "gelu_tanh", "mish")
HEADLINE_CASES += ("swiglu", "softmax")

type Sections = dict[str, list[Table]]  # by the NAME of the generated section


def load_json(path: Path) -> dict:
    return json.loads(path.read_text("utf-8"))


def is_recent(versions: dict[str, str]) -> bool:
    return tuple(map(int, versions["fastact"].split(".")[:2])) >= MIN_VERSION


def load_cost_results() -> dict[str, results.Results]:
    """Return each recorded machine's newest file, after the measurements of its older ones."""
    machines = {}
    for file in recorded.load_recorded_files().values():
        for device in {m.device for m in file.measurements}:
            name = recorded.get_common_name(file.machine, device)
            older = machines[name].measurements if name in machines else []
            newer = [m for m in file.measurements if m.device == device]
            machines[name] = replace(file, measurements=older + newer)
    return {column.name: machines[column.name] for column in CostOverview().columns}


def load_runs(suite: str) -> dict[str, dict]:
    """Return the saved runs of a benchmark suite, by machine."""
    runs = {path.stem: load_json(path) for path in sorted((RESULTS / suite).glob("*.json"))}
    return {machine: run for machine, run in runs.items() if is_recent(run["versions"])}


def build_accuracy_sections() -> Sections:
    sweep, records = load_json(ROOT / "kernels" / "tools" / "accuracy.json"), defaultdict(list)
    for record in sweep["records"] + sweep["math"] + sweep["second"]:
        records[record["name"], record["form"], record["library"], record["dtype"]].append(record)

    def format_worst_error(name: str, mode: str, library: str, dtype: str) -> str:
        if not (candidates := records[name, mode, library, dtype]):
            return MISSING
        worst = max(candidates, key=lambda r: math.inf if r["ulp"] is None else r["ulp"])
        error, digits = worst["ulp"], 9 if (library, dtype) == ("fastact", "float32") else 4
        text = "NaN" if error is None else f"{error:.2f}" if error < 100 else f"{error:.2g}"
        text += f" at {worst['x']:.{digits}g}" if error != 0 else ""
        return re.sub(r"e\+?(-?)0?", r"e\1", text)

    def build_section(
        names: Iterable[str], columns: dict, forms: tuple[str, ...] = ("value", "grad")
    ) -> list[Table]:
        """`columns` maps each heading to (library, dtype)."""
        rows = []
        for name in names:
            for form in forms:
                symbol = ("f", "f′", "f″")[form.count("grad")]
                cells = [format_worst_error(name, form, *column) for column in columns.values()]
                if set(cells) != {MISSING}:
                    rows.append([f"{name} {symbol}", *cells])
        return [Table("", ["ULP", *columns], rows)]

    by_dtype = {name: ("fastact", name) for name in ("float32", "float16", "bfloat16", "float64")}
    curved = [name for name in REFERENCES | MATH if SECOND_DERIVATIVES[name] is not zero]
    by_baseline = {library: (library, "float32") for library in BASELINE_MODULES}
    return {
        "ours": build_section(REFERENCES, by_dtype),
        "joint": build_section(REFERENCES, by_dtype, ("joint value", "joint grad")),
        "second": build_section(curved, by_dtype, ("grad.grad",)),
        "math": build_section(MATH, by_dtype),
        "baselines": build_section(REFERENCES, by_baseline),
    }


def build_cost_sections() -> Sections:
    return {
        "overview": [CostOverview().build_table()],
        "claims": [claims.build_claims_table(load_cost_results())],
    }


def build_headline_table(run: dict) -> Table:
    records, rows = {record["case"]: record for record in run["rows"]}, []
    for name in HEADLINE_CASES:
        libraries = dict(records[name]["libraries"])
        subject, xnnpack = libraries.pop("fastact"), libraries.pop("XNNPACK", None)
        fastest = min(libraries, key=lambda library: libraries[library]["ratio"])
        rows.append([
            name, f"{subject['ns']:.2f}", f"{libraries[fastest]['ratio']:.2f}× {fastest}",
            f"{xnnpack['ratio']:.2f}×" if xnnpack else MISSING,
        ])  # fmt: skip
    header = ["float32, 2¹⁸ elements, one thread", "ns per element"]
    header += ["speedup over the best of NumPy/SciPy, PyTorch, JAX, ONNX Runtime", "over XNNPACK"]
    cases, count, mean, slower_count, _ = activations.build_summary(run["rows"]).rows[0]
    note = f"{describe_run(run)}. Over {cases}: {mean} the fastest baseline (geometric mean); "
    return Table("", header, rows, f"{note}slower in {slower_count} of {count}.")


def describe_run(run: dict) -> str:
    return f"{run['hardware']}, fastact {run['versions']['fastact']}"


def build_training_table() -> Table:
    """Summarize the fused functions, the layers and the GPU, with one row per group of cases."""
    speedups: dict[tuple[str, str], list[float]] = defaultdict(list)
    for suite, label in (("fused", ""), ("untuned", ""), ("published", "published ")):
        for record in load_runs(suite)[TRAINING_MACHINE]["rows"]:
            if not record.get("is_gate"):
                name = f"CPU: {label}fused functions, {record['case'].split()[1]}"
                speedups[name, "best of jax.jit, torch.compile, numexpr"].append(record["ratio"])
    run = load_runs("layers")[TRAINING_MACHINE]
    for record in run["rows"]:
        name, _, baseline = record["group"].partition(" vs ")
        if baseline == "PyTorch":
            speedups[f"CPU: {name}", baseline].append(record["ratio"])
    for name, case in load_gpu_cases().items():
        group = "GPU: softmax" if "softmax" in name else "GPU: elementwise and gated, forward"
        ratios = [float(case[library]["time / ours"]) for library in ("PyTorch", "torch.compile")]
        speedups[group, "best of PyTorch, torch.compile"].append(min(ratios))
    summaries = statistics.geometric_mean, min, max
    rows = [
        [*labels, *(f"{summarize(ratios):.2f}×" for summarize in summaries)]
        for labels, ratios in speedups.items()
    ]
    header = ["training and GPU", "speedup over", "geometric mean", "worst", "best"]
    note = f"CPU: one thread of an {describe_run(run)}. GPU: {GPU_RUN}."
    return Table("", header, rows, note, text_column_count=2)


def add_environment(table: Table, run: dict) -> Table:
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    return table._replace(title=run["hardware"], note=versions)


def sort_large_cases(run: dict) -> list[dict]:
    """Return the records that the summary covers, lowest speedup first."""
    large = (r for r in run["rows"] if r["elements"] >= activations.MIN_SUMMARY_ELEMENTS)
    return sorted(large, key=lambda record: record["ratio"])


def build_slower_cases_table(run: dict) -> Table:
    cells = defaultdict(list)
    for record in sort_large_cases(run):
        if record["ratio"] < MIN_TIED_SPEEDUP:
            name, _, variation = record["case"].partition(", ")
            cells[name].append(f"{variation or 'default'} ({record['ratio']:.2f}×)")
    rows = [[name, "; ".join(variations)] for name, variations in cells.items()]
    return Table("", ["function", "slower cases, worst first"], rows, text_column_count=2)


def build_fused_tables(run: dict) -> list[Table]:
    """Return the speedups by function and dtype, and their summary."""
    cells = defaultdict(lambda: defaultdict(list))
    for record in run["rows"]:
        name = record["case"].split()[0] + ", over two arrays" * record.get("is_gate", False)
        cells[name][record["dtype"]].append(f"{record['ratio']:.2f}×")
    rows = [[name, *map(", ".join, by_dtype.values())] for name, by_dtype in cells.items()]
    speedups = Table("", ["forward, backward", *map(str, DTYPES)], rows)
    return [add_environment(speedups, run), fused.build_summary(run["rows"])._replace(title="")]


def build_speed_sections() -> Sections:
    runs, layers_run = load_runs("activations"), load_runs("layers")[TRAINING_MACHINE]
    summaries = [add_environment(activations.build_summary(r["rows"]), r) for r in runs.values()]
    return {
        "summary": summaries,
        "slower": [build_slower_cases_table(runs[TRAINING_MACHINE])],
        **{
            suite: build_fused_tables(load_runs(suite)[TRAINING_MACHINE])
            for suite in ("fused", "untuned", "published")
        },
        "layers": [add_environment(layers.build_summary(layers_run["rows"]), layers_run)],
    }


def load_gpu_cases() -> dict[str, dict[str, dict]]:
    """Return the large cases of the GPU check-up's peers.csv, by name and library."""
    cases = defaultdict(dict)
    with (RESULTS / "gpu" / "h100-peers.csv").open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            if int(row["elements"]) > 2**20:
                suffix = f", rows of {int(row['row']):,}" if row["function"] == "softmax" else ""
                cases[f"{row['dtype']} {row['function']}{suffix}"].setdefault(row["library"], row)
    return cases


def build_gpu_table() -> Table:
    baselines, cases = ["PyTorch", "torch.compile", "CuPy", "cupy.fuse"], load_gpu_cases()

    def format_cells(case: dict[str, dict]) -> Iterator[str]:
        yield f"{float(case['fastact']['share of copy']):.0%}"
        for name in baselines:
            yield f"{float(case[name]['time / ours']):.2f}×" if name in case else MISSING

    header = ["case", "share of the copy rate", *(f"speedup over {name}" for name in baselines)]
    return Table("", header, [[name, *format_cells(case)] for name, case in cases.items()])


def generate_pages() -> Iterator[tuple[Path, str]]:
    """Yield the path and up-to-date text of every fully or partly generated file."""
    headline = build_headline_table(load_runs("activations")[FEATURED_MACHINE])
    pages = {
        "README.md": {"headline": [headline, build_training_table()]},
        "docs/accuracy.md": build_accuracy_sections(),
        "docs/costs.md": build_cost_sections(),
        "docs/cuda.md": {"baselines": [build_gpu_table()]},
        "docs/speed.md": build_speed_sections(),
    }
    for page, sections in pages.items():
        text = (ROOT / page).read_text("utf-8")
        for name, section in sections.items():
            before, marker, rest = text.partition(f"<!-- generated: {name} -->\n")
            if "<!-- end -->" not in rest:
                raise ValueError(f"{page} needs <!-- generated: {name} --> and then <!-- end -->")
            after = rest[rest.index("<!-- end -->") :]
            text = f"{before}{marker}\n{format_markdown(section)}\n\n{after}"
        yield ROOT / page, text
    for generator in (reference, stub):
        yield generator.PATH, generator.generate_text()


def plot_speedups(run: dict, path: Path) -> None:
    from matplotlib.figure import Figure

    records = sort_large_cases(run)
    figure = Figure(figsize=(8, 3.2), dpi=110, layout="constrained")
    axes = figure.subplots()
    for exponential, label in ((True, "with an exponential"), (False, "without")):
        bars = {k: r["ratio"] - 1 for k, r in enumerate(records) if r["exponential"] == exponential}
        axes.bar(list(bars), list(bars.values()), 1, bottom=1, label=label)
    axes.axhline(1, color="k", linewidth=0.8)
    axes.set(yscale="log", xlim=(-1, len(records)), title=run["hardware"])
    axes.set_xlabel("every case from 4,096 elements, worst first")
    axes.set_ylabel("speedup over the fastest baseline")
    low, high = records[0]["ratio"] / 2, records[-1]["ratio"] * 1.2
    ticks = [tick for tick in (0.25, 0.5, 1, 2, 4, 8, 16, 32) if low < tick < high]
    axes.set_yticks(ticks, [f"{tick:g}×" for tick in ticks])
    axes.minorticks_off()
    axes.legend(frameon=False)
    figure.savefig(path)


def main() -> None:
    for path, text in generate_pages():
        path.write_text(text, "utf-8")
    cli.main(["plot", "--output", str(IMAGES / "activations.png")])
    charts.draw_overviews([CostOverview()], IMAGES / "costs.png")
    plot_speedups(load_runs("activations")[FEATURED_MACHINE], IMAGES / "speedups.png")


if __name__ == "__main__":
    main()
