"""Dry-run the GPU check-up's stages on the emulator. The timings are meaningless here."""

import csv
import itertools
import json
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import special

import fastact as fa
from benchmarks.layer_definitions import LAYERS
from benchmarks.suites import gpu_checkup, gpu_layers, gpu_stages
from fastact.cli import main
from fastact.costs import calls, gpu, measure
from fastact.costs.gpu import GpuTimer
from fastact.costs.hardware import detect_machine
from fastact.costs.results import Selection
from fastact.costs.timing import time_calls

from ..support import ROOT, as_tuple

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")


@pytest.fixture
def config(emulator, precompilation, cupy, tmp_path, monkeypatch):
    # The emulator has no device-to-device copy.
    monkeypatch.setattr(
        GpuTimer, "make_copy_call", lambda _, source, to: partial(fa.identity, source, out=to)
    )
    # Nor has it a memory pool.
    memory_pool = SimpleNamespace(malloc=cupy.cuda.get_allocator())
    monkeypatch.setattr(cupy.cuda, "MemoryPool", lambda: memory_pool)
    monkeypatch.setattr(gpu, "GRAPH_CALL_COUNT", 2)
    return gpu_stages.CheckupConfig(
        tmp_path,
        bench_options=("--functions", "gelu", "swiglu", "softmax", "--quick"),
        bench_sizes=("2048",),
        array_bytes=4096,
        small_elements=(1024,),
        softmax_rows=(100,),
        load_array_library=lambda: (
            np,
            special,
            lambda kernel_name: lambda function: function,
            cupy.asnumpy,
        ),
        convert_to_tensor=lambda array: pytest.importorskip("torch").from_numpy(
            cupy.asnumpy(array)
        ),
        torch_device="cpu",
        torch_compiler="eager",
        layer_dtype="float32",
        layer_elements=4096,
        layer_pattern="rms_norm 1024|interleaved|cross_entropy 32000",
        layer_workers=1,
        layer_clock=time_calls,
    )


def read_timed_libraries(config, function):
    with (config.output_directory / "peers.csv").open() as file:
        return [row["library"] for row in csv.DictReader(file) if row["function"] == function]


def test_every_stage_has_a_timeout_and_its_file():
    assert {"gpu", *gpu_checkup.STAGE_TIMEOUTS} == set(gpu_stages.STAGES)
    tests = [stage for name, stage in gpu_stages.STAGES.items() if name.startswith("test-")]
    assert [(ROOT / stage.args[0]).is_file() for stage in tests] == [True] * 4


@pytest.mark.parametrize(
    ("stage", "baselines"),
    [
        ("cupy", ["CuPy", "cupy.fuse"]),
        ("torch", ["PyTorch", "fastact on tensors"]),
        ("torch-compile", ["torch.compile"]),
        ("small-calls", ["CuPy", "cupy.fuse", "PyTorch", "fastact on tensors"]),
    ],
)
def test_stage_times_each_baseline(config, stage, baselines):
    if stage != "cupy":
        pytest.importorskip("torch")
    gpu_stages.STAGES[stage](config)
    assert read_timed_libraries(config, "gelu") == ["fastact", *baselines] * 2


def test_layers_stage_times_each_baseline(config):
    pytest.importorskip("torch")
    gpu_stages.STAGES["layers"](config)
    with (config.output_directory / "layers.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert [row["library"] for row in rows] == ["fastact", "PyTorch", "torch.compile"] * 6
    assert [row["mode"] for row in rows] == ["training"] * 9 + ["forward"] * 9
    assert max(float(row["error"]) for row in rows) < 1e-5


def test_every_layer_matches_its_reference(config):
    """On the CPU, so that a wrong pair of definitions costs no time on a GPU."""
    pytest.importorskip("torch")
    for layer in {layer.name: layer for layer in reversed(LAYERS)}.values():
        case = gpu_layers.LayerComparison(config, layer, is_training=True)
        del case.functions["torch.compile"]
        assert case.prepare_calls()["fastact"][1] < 1e-5, layer.label


def test_baseline_that_promotes_float16_is_omitted(config, monkeypatch, capsys):
    monkeypatch.setattr(np, "tanh", partial(np.tanh, dtype=np.float32))
    with pytest.raises(SystemExit, match="2 calls failed"):
        gpu_stages.STAGES["cupy"](config)
    assert "returned float32, expected float16" in capsys.readouterr().out
    assert read_timed_libraries(config, "tanh") == ["fastact", "fastact", "CuPy", "cupy.fuse"]


@pytest.mark.parametrize("stage", ["round-trip", "openmax"])
def test_stages_that_only_check(config, stage):
    if stage == "round-trip":
        pytest.importorskip("torch")
    gpu_stages.STAGES[stage](config)


@pytest.mark.parametrize(("stage", "size"), [("costs", "cache"), ("costs-bfloat16", "2048")])
def test_the_cost_table(config, emulator, stage, size):
    config.bench_sizes, emulator.launch_hook = (size,), lambda *_: None
    gpu_stages.STAGES[stage](config)
    costs = json.loads((config.output_directory / f"{stage}.json").read_text(encoding="utf-8"))
    assert costs["machine"]["gpu"].startswith("host emulator")
    assert {each["implementation"] for each in costs["measurements"]} == {"fastact", "copy"}
    assert {(each["device"], each["size"]) for each in costs["measurements"]} == {("cuda", size)}


@pytest.mark.parametrize("options", [[], ["--device", "cuda", "cpu"]])
def test_bench_shows_the_cpu_and_the_gpu(config, emulator, capsys, set_threads, options):
    emulator.launch_hook = lambda *_: None
    assert main(["bench", "--quick", "--functions", "relu", "--dtype", "float32", *options]) == 0
    stdout, stderr = capsys.readouterr()
    assert stdout.splitlines()[2].split()[:4] == ["Your", "CPU", "Your", "GPU"] and not stderr


@pytest.mark.parametrize(("name", "form"), [("gelu", "forward"), ("rms_norm", "derivative")])
def test_graph_replay_runs_the_kernel_without_a_launch(config, emulator, cupy, name, form):
    timer, function = GpuTimer(), calls.select_form(fa.get(name), form)
    case = form, "float32", 2048
    inputs, out = calls.make_operands(fa.get(name), calls.BufferPool(cupy.asarray), *case)
    replay = timer.capture_graph(partial(function, *inputs, out=out))
    fa.tanh(inputs[0], out=inputs[0])  # so that the warm-up call's output is stale
    emulator.launches.clear()
    replay()
    assert emulator.launches == []
    expected = as_tuple(function(*map(cupy.asnumpy, inputs)))
    for actual_array, expected_array in zip(as_tuple(out), expected, strict=True):
        np.testing.assert_allclose(cupy.asnumpy(actual_array), expected_array, atol=1e-4)


def test_in_cache_time_is_per_kernel_and_only_it_uses_a_graph(config, emulator, cupy, monkeypatch):
    """With a fake clock, on which every kernel takes 30 µs and every launch from Python 50 µs."""
    kernel_runs = []
    emulator.launch_hook = lambda *_: kernel_runs.append(None)

    def record_event(event):
        event.time = len(kernel_runs) * 30e-6 + len(emulator.launches) * 50e-6 + next(ticks) * 1e-12

    ticks = itertools.count()
    monkeypatch.setattr(cupy.cuda.Event, "record", record_event)
    monkeypatch.setattr(gpu, "GRAPH_CALL_COUNT", 5)
    monkeypatch.setattr(measure.probes, "make_probes", lambda _: {"clock": lambda: None})
    timer = measure.CaseTimer(detect_machine(), 1, GpuTimer())
    selection = Selection(["gelu"], ["float32"], ["cache", "2048"])
    in_cache, _, direct, _ = timer.measure_selection(selection, False, lambda fraction: None)
    microseconds = [m.ns_per_element * m.elements / 1000 for m in (in_cache, direct)]
    assert microseconds == pytest.approx([30, 80], rel=1e-3)
    assert in_cache.elements * 8 == pytest.approx(2**20 / 3, rel=0.03)
