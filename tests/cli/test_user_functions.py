"""Users' functions on the command line, as `file.py:name` and `module:name`."""

import sys

import pytest

from benchmarks.suites.gate_trials import commit_all, run_fastact, write_files
from fastact.cli import main
from fastact.costs import gpu, measure, results

SMALL_SELECTION = ["--dtype", "float32", "--sizes", "2048"]
# Any callable with an activation's attributes is accepted without fusing.
WRAPPER = """
import fastact as fa
print("loading")

def relu(x, *, out=None):
    {}
    return fa.tanh(x, out=out)

relu.grad, relu.backward, number = fa.tanh.grad, fa.tanh.backward, 3
"""
NUMPY_CODE = """
import numpy as np
import fastact as fa

@fa.fuse
def telu(x):
    return x * np.tanh(np.exp(x))

def bent(x, slope=0.5):
    return slope * (np.sqrt(x * x + 1) - 1) + x

@fa.fuse
def cell(gate, x, c):
    c = fa.sigmoid(gate) * c + np.tanh(x)
    return np.tanh(c), c

def gate(x):
    return x[..., ::2] * fa.sigmoid(x[..., 1::2])

def rms_norm(x, weight, eps=1e-6):
    return weight * x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + eps)
"""


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch, set_threads):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setattr(gpu, "has_gpu", lambda: False)
    monkeypatch.setattr(measure, "MAX_ATTEMPTS", 1)
    wrappers = dict.fromkeys(["my acts, v2.py", "acts.py"], WRAPPER.format("pass"))
    write_files(tmp_path, wrappers | {"mine.py": NUMPY_CODE})
    yield tmp_path
    sys.modules.pop("acts", None)


def test_bench_distinguishes_functions_with_the_same_name(directory, capsys):
    names = [f"{directory}/my acts, v2.py:relu", "./acts.py:relu,acts:relu", "acts.py:relu", "relu"]
    command = ["bench", "--quick", *SMALL_SELECTION, "--json", "r.json", "--format", "csv"]
    assert main([*command, "--functions", *names]) == 0
    assert capsys.readouterr().out.startswith("machine,")
    saved = [m.function for m in results.load_results(directory / "r.json").measurements[::2]]
    assert saved == ["identity", "my acts, v2.py:relu", "acts.py:relu", "acts:relu", "relu"]

    # Reading a result file must not run the code that it names.
    (directory / "acts.py").write_text("raise SystemExit")
    assert main(["compare", "r.json"]) == 0 and main(["check", "r.json"]) == 2
    assert "run only on request" in capsys.readouterr().err


def test_bench_times_the_unfused_body_as_the_numpy_baseline(directory):
    names = [f"mine.py:{name}" for name in ("telu", "bent", "cell", "rms_norm", "gate")]
    command = ["bench", "--quick", "--dtype", "float32", "--sizes", "cache", "--json", "r.json"]
    assert main([*command, "--functions", *names]) == 0
    measurements = results.load_results(directory / "r.json").measurements
    actual = {(m.function, m.implementation, m.form) for m in measurements}
    timed = [("fastact", "forward"), ("fastact", "derivative"), ("NumPy", "forward")]
    assert actual >= {(name, *call) for name in names for call in timed}


def test_plot(directory, capsys):
    names = ["acts.py:relu", "mine.py:telu", "mine.py:bent"]
    assert main(["plot", *names, "relu", "-o", "all.svg"]) == 0
    assert all(name in (directory / "all.svg").read_text() for name in names)
    assert main(["plot", "mine.py:cell", "-o", "none.svg"]) == 2
    assert "has no curve to draw" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["mine.py:bent"], "sqrt"),
        (["mine.py:telu.grad", "--backend", "cuda"], "__global__"),
        (["mine.py:rms_norm.backward", "--backend", "cuda"], "sqrt"),
    ],
)
def test_source(capsys, arguments, expected):
    assert main(["source", *arguments]) == 0
    assert expected in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("none.py:f", "", "there is no file"),
        ("none:f", "", "there is no module none"),
        ("acts.py:gelu", "", "acts.py has no 'gelu'"),
        ("acts.py:number", "", "is not a function"),
        ("bad.py:f", "def f(:", "bad.py fails to load: SyntaxError"),
        ("bad.py:f", "raise SystemExit(1)", "bad.py fails to load: SystemExit"),
        ("bad:f", "import nowhere", "bad fails to load: ModuleNotFoundError"),
        ("bad.py:f", "def f(x): return x if x > 0 else 0", "cannot be fused; use np.where"),
        ("bad.py:relu", WRAPPER.format("1 / 0"), "bad.py:relu cannot be called: ZeroDivisionError"),
    ],
)
def test_invalid_function_prints_one_line(directory, capsys, name, text, message):
    (directory / "bad.py").write_text(text)
    assert main(["bench", "--functions", name]) == 2
    (line,) = capsys.readouterr().err.removeprefix("loading\n").splitlines()
    assert message in line


def test_check_runs_each_sides_own_version(directory, capsys):
    write_files(directory, {"acts.py": WRAPPER.format("raise ValueError('base version')")})
    commit_all(directory)
    write_files(directory, {"acts.py": WRAPPER.format("pass")})
    options = ["--base-ref", "HEAD", *SMALL_SELECTION, "--threshold", "1000", "--functions"]
    process = run_fastact(directory, "check", *options, f"{directory}/acts.py:relu")
    assert process.returncode == 2 and "measure HEAD: ValueError: base version" in process.stderr
    commit_all(directory)
    process = run_fastact(directory, "check", *options, "acts:relu", "mine.py:telu", "mine:bent")
    assert process.returncode == 0
    assert main(["check", *options, "relu"]) == 2
    assert "relu is not defined in the checkout" in capsys.readouterr().err
