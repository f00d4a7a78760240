"""The cost table of `bench` and `compare`, from synthetic and recorded times."""

import json
import re

import pytest
from msgspec.structs import replace

import fastact as fa
from fastact.cli import main
from fastact.costs import charts, gpu, measure, overview, recorded, render, results, tables
from fastact.costs.overview import COMMON_FUNCTIONS, CostOverview

from ..support import ROOT

V1_RESULTS = results.load_results(ROOT / "tests" / "data" / "bench-v1.json")
H100 = "NVIDIA H100 80GB HBM3 (sm_90, 79 GiB, device 0 of 1, CuPy 14.2.0)"


def make_results(times, version="9.0", created="2030", **fields):
    """`times` maps "function dtype device size" to nanoseconds. Derivatives take 3× as long."""
    measurements = []
    for key, time in times.items():
        case = dict(zip(("function", "dtype", "device", "size"), key.split(), strict=True))
        for form, factor in (("forward", 1), ("derivative", 3)):
            changes = case | fields | {"form": form, "ns_per_element": time * factor}
            measurements.append(replace(V1_RESULTS.measurements[0], **changes))
    return replace(
        V1_RESULTS, measurements=measurements, versions={"fastact": version}, created=created,
        machine=replace(V1_RESULTS.machine, gpu=H100),
    )  # fmt: skip


CPU_TIMES = {
    "sigmoid float16 cpu cache": 0.4,
    "relu float16 cpu cache": 0.05,
    "sigmoid float32 cpu cache": 0.2,
    "relu float32 cpu cache": 0.1,
}
GPU_TIMES = {key.replace("cpu", "cuda"): time / 50 for key, time in CPU_TIMES.items()}


@pytest.fixture
def set_recorded(monkeypatch):
    def set_recorded(*files):
        monkeypatch.setattr(overview, "load_recorded_files", lambda: dict(enumerate(files)))

    return set_recorded


@pytest.fixture
def run_cli(capsys):
    def run_cli(*arguments):
        assert main(list(map(str, arguments))) == 0
        return capsys.readouterr().out.splitlines()

    return run_cli


def test_dtypes_share_one_unit_and_rows_are_sorted_by_cost(set_recorded):
    set_recorded(make_results(GPU_TIMES, "0.5"))
    table = CostOverview(make_results(CPU_TIMES)).build_table()
    assert table.column_groups == [("Your CPU", "AVX2", 2), ("H100", "in L2", 2)]
    assert table.header == ["activation", "FP32", "FP16", "FP32", "FP16"]
    assert table.rows == [["relu", *["1.0×", "0.5×"] * 2], ["sigmoid", *["2.0×", "4.0×"] * 2]]
    assert table.summary_rows == [
        ["ReLU, ps per element", "100", "50", "2.0", "1.0"],
        ["speedup over FP32", "", "1.0×", "", "1.0×"],
        ["speedup over your CPU", "1.0×", "1.0×", "50×", "50×"],
    ]
    assert table.note.endswith("Measured with fastact 9.0 on Your CPU; 0.5 on H100.")
    derivatives = CostOverview(make_results(CPU_TIMES), form="derivative").build_table()
    assert derivatives.rows[1][:3] == ["sigmoid", "6.0×", "12×"]


def test_speedups_over_fp32_and_numpy(set_recorded):
    set_recorded()
    measured = make_results(CPU_TIMES | {"sigmoid float16 cpu cache": 0.025})
    numpy_times = {"relu float32 cpu cache": 0.2, "sigmoid float32 cpu cache": 3.6}
    measured.measurements += make_results(numpy_times, implementation="NumPy").measurements
    expected = [["speedup over FP32", "", "4.0×"], ["speedup over NumPy", "6.0×", ""]]
    assert CostOverview(measured).build_table().summary_rows[1:] == expected


def test_noisy_times_and_lookup_tables_are_explained(set_recorded):
    set_recorded()

    def build_table(key, **fields):
        measured = make_results(CPU_TIMES)
        measured.measurements += make_results({key: CPU_TIMES[key]}, **fields).measurements
        table = CostOverview(measured).build_table()
        return table.rows[1][1:], table.note

    cells, note = build_table("sigmoid float16 cpu cache", table=True)
    assert cells == ["2.0×", "4.0×"] and "lookup table on Your CPU" in note and "~" not in note
    cells, note = build_table("sigmoid float16 cpu cache", noisy=True)
    assert cells == ["2.0×", "~4.0×"] and "~ is approximate" in note and "lookup" not in note
    assert build_table("relu float32 cpu cache", noisy=True)[0] == ["~2.0×", "~4.0×"]


def test_recorded_gpu_uses_its_newest_file_and_labels_data_in_dram(set_recorded):
    in_dram = {key.replace("cache", "memory"): time for key, time in GPU_TIMES.items()}
    old, new = make_results(in_dram, "0.3"), make_results(GPU_TIMES | in_dram, "0.4")
    for files, size, detail, version in [
        ([old], "cache", "in DRAM", "0.3"),
        ([old, new], "cache", "in L2", "0.4"),
        ([old, new], "memory", "in DRAM", "0.4"),
    ]:
        set_recorded(*files)
        table = CostOverview(size=size).build_table()
        assert table.column_groups == [("H100", detail, 2)]
        assert table.note.endswith(f"fastact {version} on H100.")


def test_file_without_relu_is_relative_to_identity(run_cli):
    lines = run_cli("compare", ROOT / "tests" / "data" / "bench-v1.json")
    assert next(line for line in lines if line.startswith("sigmoid")).split()[1] == "4.2×"
    assert "so its 1× is identity" in "".join(lines)


def test_compare_shows_the_recorded_times(run_cli):
    lines = run_cli("compare")
    names = re.split(r"\s{2,}", lines[2].strip())
    assert {"Zen 1", "Zen 3", "Zen 5", "Xeon", "H100"} <= set(names)
    document = json.loads((recorded.DIRECTORY / "epyc-zen1-avx2.json").read_text())
    times = {
        (m["function"], m["dtype"]): m["ns_per_element"]
        for m in document["measurements"]
        if (m["form"], m["size"], m["implementation"]) == ("forward", "cache", "fastact")
    }
    expected = [
        f"{times['gelu', d] / times['relu', 'float32']:.1f}×" for d in ("float32", "float16")
    ]
    assert next(line for line in lines if line.startswith("gelu ")).split()[1:3] == expected


@pytest.fixture
def widest_results(monkeypatch):
    """Every function on a CPU and a GPU, with every mark and note. `bench` returns them too."""
    times = {
        f"{name} {dtype} {device} cache": 0.1 if name == "relu" else 0.99
        for name in fa.names()
        for dtype in ("float32", "float16")
        for device in ("cpu", "cuda")
    }
    measured = make_results(times, noisy=True, table=True)
    monkeypatch.setattr(measure, "run_benchmark", lambda *_, **__: measured)
    monkeypatch.setattr(gpu, "has_gpu", lambda: True)
    return measured


def test_cpu_and_gpu_beside_all_recorded_machines_fit_one_screen(widest_results, run_cli, tmp_path):
    results.save_results(widest_results, path := tmp_path / "mine.json")
    lines = run_cli("compare", path)
    assert len(lines) <= 50 and max(map(len, lines)) <= 120
    assert re.search("Your CPU +Your GPU +Zen 1 .* H100", lines[2])
    assert set(COMMON_FUNCTIONS) < {line.split()[0] for line in lines if line}
    assert run_cli("bench") == lines
    assert set(fa.names()) < {line.split()[0] for line in run_cli("bench", "--all") if line}


def test_machines_wrap_as_whole_columns_in_a_narrow_terminal(widest_results):
    table = CostOverview(widest_results).build_table()
    lines = list(render._format_grouped_table(table, 80))
    cells = [cell for line in lines if line.startswith("gelu ") for cell in line.split()[1:]]
    assert max(map(len, lines)) <= 80 and ["gelu", *cells] in table.rows


def test_markdown_names_each_machine(set_recorded, run_cli):
    set_recorded(make_results(CPU_TIMES | GPU_TIMES))
    lines = run_cli("compare", "--format", "markdown")
    assert "| activation | Zen 1 (AVX2) FP32 | FP16 | H100 (in L2) FP32 | FP16 |" in lines
    assert "| speedup over Zen 1 | 1.0× | 1.0× | 50× | 50× |" in lines


def test_chart_has_the_cells_of_the_table(set_recorded, monkeypatch):
    set_recorded()
    figures = []
    monkeypatch.setattr(charts, "_save_figure", lambda figure, path: figures.append(figure))
    charts.draw_overviews([CostOverview(make_results(CPU_TIMES))], None)
    (axes,) = figures[0].axes
    (row_y,) = [text.get_position()[1] for text in axes.texts if text.get_text() == "sigmoid"]
    row = [text.get_text() for text in axes.texts if text.get_position()[1] == row_y]
    assert row == ["sigmoid", "2.0×", "4.0×"]
    assert len({patch.get_facecolor() for patch in axes.patches}) == 4


def test_files_with_both_devices_are_compared_on_each():
    faster_gpu = {key: time / 2 for key, time in GPU_TIMES.items()}
    files = {
        "old": make_results(CPU_TIMES | GPU_TIMES),
        "new": make_results(CPU_TIMES | faster_gpu),
    }
    speedups = {c.title: c.format_mean_speedup("new") for c in tables.compare_files(files)}
    assert speedups["float32, in cache"] == "same"
    assert speedups["float32, in cache, GPU"] == "2.00× faster"


@pytest.mark.parametrize(
    ("description", "expected"),
    [(H100, "H100"), ("NVIDIA GeForce RTX 4090 (sm_89)", "RTX 4090"), ("Tesla T4 (sm_75)", "T4")],
)
def test_common_name_of_a_gpu(description, expected):
    machine = replace(V1_RESULTS.machine, gpu=description)
    assert recorded.get_common_name(machine, "cuda") == expected
