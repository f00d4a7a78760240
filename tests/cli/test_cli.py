"""The bench, compare, plot, source and info commands. No assertion depends on a measured time."""

import csv
import io
import os

import pytest

from fastact.cli import bench, main
from fastact.costs import gpu, measure, recorded, results
from fastact.costs.hardware import detect_machine

from ..support import ROOT, run_python

V1_FILE = ROOT / "tests" / "data" / "bench-v1.json"
RUN_AS_MODULE = "import runpy; runpy.run_module('fastact', run_name='__main__')"
SMALL_SELECTION = ["--device", "cpu", "--quick", "--functions", "sigmoid", "--dtype", "float32"]
SMALL_SELECTION += ["--sizes", "cache"]


@pytest.fixture(autouse=True)
def disable_retries(monkeypatch):
    monkeypatch.setattr(measure, "MAX_ATTEMPTS", 1)


@pytest.fixture
def run_cli(capsys, set_threads):
    """Return a function that runs a command, and returns stdout, or stderr for status 2."""

    def run_cli(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        stdout, stderr = capsys.readouterr()
        if status == 2:
            assert not stdout and stderr.startswith("fastact: ") and stderr.count("\n") == 1
        return stderr if status == 2 else stdout

    return run_cli


def test_bench_prints_saves_and_draws(run_cli, tmp_path):
    saved, chart = tmp_path / "my results.json", tmp_path / "costs.PNG"
    options = ["--threads", "1,2", "--two-exp-tanh", "--full", "--json", saved, "--plot", chart]
    stdout = run_cli("bench", *SMALL_SELECTION, "4k,100", *options)
    definition = ["σ(x) = 1/(1 + e⁻ˣ)", "(0, 1)"]
    for expected in (*definition, "f′ in cache", "2 threads", "libm", "10×", "tanh_two_exp"):
        assert expected in stdout
    loaded = results.load_results(saved)
    assert {m.implementation for m in loaded.measurements} == {"fastact", "NumPy", "libm"}
    assert {m.size for m in loaded.measurements} == {"cache", "4096", "100"}
    first = loaded.measurements[0]
    assert first.elements * first.bytes_per_element == loaded.machine.l2_bytes / 2
    assert chart.read_bytes().startswith(b"\x89PNG")
    assert sorted(tmp_path.iterdir()) == [chart, saved]


def test_bench_can_time_every_function(run_cli, monkeypatch):
    monkeypatch.setattr(bench, "ROUND_COUNT", 1)
    options = ["--device", "cpu", "--dtype", "FP32", "--sizes", "3", "2^11", "--format", "csv"]
    stdout = run_cli("bench", *options)
    rows = list(csv.DictReader(io.StringIO(stdout)))
    assert len(rows) == 4 * len(measure.list_functions())
    assert rows[0]["function"] == "identity" and float(rows[0]["relative_to_identity"]) == 1


def test_failure_of_a_gpu_is_fatal_only_if_it_was_requested(capsys, monkeypatch, set_threads):
    def raise_out_of_memory():
        raise MemoryError("out of device memory")

    monkeypatch.setattr(gpu, "has_gpu", lambda: True)
    monkeypatch.setattr(measure, "GpuTimer", raise_out_of_memory)
    command = ["bench", "--quick", "--functions", "relu", "--dtype", "float32", "--sizes", "64"]
    assert main(command) == 0
    stdout, stderr = capsys.readouterr()
    assert "Your CPU" in stdout and "Your GPU" not in stdout
    assert "the GPU was not measured (MemoryError: out of device memory)" in stderr
    assert main([*command, "--device", "cpu,cuda"]) == 2


@pytest.mark.platforms
def test_bench_narrower_in_an_ascii_locale(tmp_path):
    options = ["--narrower", "--full", "--json", str(saved := tmp_path / "results.json")]
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0"}
    stdout = run_python(
        RUN_AS_MODULE, "bench", *SMALL_SELECTION, *options, "--format=markdown", **ascii_only
    )
    assert "σ(x)" in stdout and results.load_results(saved).machine == detect_machine()
    narrower = measure.list_narrower_instruction_sets(detect_machine())
    assert all(f"| fastact {name} |" in stdout for name in narrower)


@pytest.mark.platforms
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "required: COMMAND"),
        ("bench --functions sigmod", "did you mean 'sigmoid'"),
        (
            "bench --dtype int8",
            "--dtype must be one of float16, bfloat16, float32, float64, got 'int8'",
        ),
        *(
            (f"bench --sizes {size}", "--sizes must be")
            for size in ("0", "1e15", "2^99", "1.5", "big", "4,096")
        ),
        ("bench --threads 0", "--threads must be"),
        ("bench --json /no/such/directory/x.json", "there is no directory"),
        ("bench --json .", "it is a directory"),
        ("bench --plot x.txt", "must end in"),
        ("plot softmax --output x.png", "no curve"),
        ("source gelu.forward", "no derivative mode 'forward'"),
        ("compare missing.json", "missing.json: No such file"),
        ("check --functions gelu a.json", "a file before the options"),
        ("check ~baseline.json", "No such file"),
        ("bench --json -", "argument --json: '-' is not supported"),
        ("bench --dtype ,", "--dtype needs at least one value, got ','"),
        ("bench --device cuda --threads 2", "--threads applies only to the CPU"),
        ("bench --device tpu", "--device must be cpu, cuda or both of them, got 'tpu'"),
        ("compare --size 4096", "--size 4096 was not measured; pass one of cache, memory"),
        ("compare --size memory --full", "--size does not apply"),
        ("check --base-ref HEAD --threshold 0.1", "a percentage"),
    ],
)
def test_invalid_argument_prints_one_line(run_cli, arguments, message):
    assert message in run_cli(*arguments.split(), status=2)


@pytest.mark.parametrize("path", sorted(recorded.DIRECTORY.glob("*.json")), ids=lambda p: p.name)
def test_compare_reads_committed_results(run_cli, path):
    assert "gelu" in run_cli("compare", path, V1_FILE)


@pytest.mark.parametrize("command", ["compare", "check"])
@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda text: text[:700], "truncated"),
        (lambda text: "", "not JSON"),
        (lambda text: '{"benchmarks": []}', 'does not have "format": "fastact-bench"'),
        (lambda text: "[" * 100_000, "not JSON"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "format version 2"),
        (lambda text: text.replace('"ns_per_element": ', '"ns_per_element": -'), "ns_per_element"),
        (lambda text: text.replace("32768", "1e15"), "elements"),
    ],
)
def test_invalid_file_prints_one_line(run_cli, tmp_path, command, corrupt, message):
    (path := tmp_path / "bad.json").write_text(corrupt(V1_FILE.read_text()))
    assert message in run_cli(command, path, status=2)


def test_compare_escapes_markup(run_cli, tmp_path):
    markup_file = tmp_path / "=a|b [red]$x^$.json"
    markup_file.write_text(V1_FILE.read_text().replace("AMD EPYC", r"<b>x</b>\n\u001b[2J"))
    stdout = run_cli("compare", markup_file, V1_FILE, "--plot", tmp_path / "both.svg")
    assert "=a|b [red]$x^$" in stdout and "\x1b" not in stdout
    assert "<svg" in (tmp_path / "both.svg").read_text()
    markdown = run_cli("compare", markup_file, "--full", "--format", "markdown")
    assert r"| =a\|b \[red\]\$x^\$ | \<b\>x\</b\>" in markdown
    stdout = run_cli("compare", markup_file, "--plot", tmp_path / "one.svg")
    assert "Your CPU: <b>x</b>" in stdout and "\x1b" not in stdout
    assert "\n'=a|b" in run_cli("compare", markup_file, "--format", "csv")


def test_compare_shows_costs_relative_to_each_machines_identity(run_cli):
    by_name = {
        (m.function, m.form, m.implementation): m.ns_per_element
        for m in results.load_results(V1_FILE).measurements
    }
    ratio = by_name["sigmoid", "forward", "fastact"] / by_name["identity", "forward", "fastact"]
    (line,) = [
        line
        for line in run_cli("compare", V1_FILE, "--full").splitlines()
        if line.startswith("sigmoid")
    ]
    assert line.split()[2] == f"{ratio:.1f}×"


def test_plot(run_cli, tmp_path):
    run_cli("plot", "gelu_new", "step", "--output", tmp_path / "curves.svg")
    assert "gelu_tanh" in (tmp_path / "curves.svg").read_text()


@pytest.mark.platforms
def test_source(run_cli):
    assert "fastact_gelu_backward_float16" in run_cli("source", "GELU.backward", "--dtype", "half")
    assert "__global__" in run_cli("source", "softmax", "--backend", "cuda")


@pytest.mark.platforms
def test_info_as_a_module():
    stdout = run_python(RUN_AS_MODULE, "info", FASTACT_NUM_THREADS="3")
    lines = dict(line.split(None, 1) for line in stdout.splitlines())
    assert lines["threads"] == "3" and "bits" in lines["vectors"] and lines["GPU"]
    assert lines["kernels"].startswith(os.environ["FASTACT_CACHE_DIR"])
