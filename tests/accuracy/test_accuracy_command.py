"""`fastact accuracy`, and the sweep that it shares with kernels/tools/sweep_accuracy.py."""

import math
import re
import sys
from dataclasses import replace

import numpy as np
import pytest

import fastact as fa
from fastact.accuracy import cases, references, sweep
from fastact.accuracy.ulp import DTYPES
from fastact.cli import accuracy, main

FUNCTIONS = """
import numpy as np
import fastact as fa

def shrink(x):
    return x - fa.tanh(x)

def softplus(x, beta=2.0):
    return np.log(1 + np.exp(beta * x))

@fa.fuse
def cell(gate, c):
    return fa.sigmoid(gate), fa.relu(c)

def derivative(x):
    return fa.tanh.grad.grad(x)

def centered(x):
    return x - np.mean(x, axis=-1, keepdims=True)

def loss(x):
    return fa.sigmoid_cross_entropy(x, 1.0)

def cast(x):
    return x.astype(np.float16).astype(x.dtype)
"""


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    """Run the command. Return the table as {row label: cells}, or stderr if the status is 2."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setattr(accuracy, "SAMPLE_COUNTS", {"float32": 20_000, "float64": 160})
    (tmp_path / "acts.py").write_text(FUNCTIONS)

    def run_command(command, status=0):
        assert main(["accuracy", *command.split(), "--format", "markdown"]) == status
        stdout, stderr = capsys.readouterr()
        rows = [line.split(" | ") for line in re.findall(r"^\| (.*) \|$", stdout, re.MULTILINE)]
        return stderr if status == 2 else {label: cells for label, *cells in rows[:1:-1]}

    return run_command


def test_builtin_is_reported_with_its_bound(run_command):
    rows = run_command("Sigmoid")
    assert {label: cells[1] for label, cells in rows.items()} == {
        "value": "4", "grad": "8", "grad.grad": "16", "joint value": "4", "joint grad": "8",
    }  # fmt: skip
    error, _, x, actual, _ = map(float, rows["value"])
    exact = 1 / (1 + math.exp(-float(np.float32(x))))
    assert fa.sigmoid(np.float32(x)) == np.float32(actual)
    distance = abs(float(np.float32(actual)) - exact) / np.spacing(np.float32(exact))
    assert error == pytest.approx(distance, abs=0.006)


@pytest.mark.platforms
@pytest.mark.parametrize(
    ("command", "bounds"),
    [
        ("swiglu", {"6", "10"}),
        ("quick_gelu --dtype bf16 --exhaustive", {"0.6"}),
        ("np.log --dtype float64", {"4", "8", "16"}),
    ],
)
def test_gated_variant_and_math_functions(run_command, command, bounds):
    assert {cells[1] for cells in run_command(command).values()} == bounds


def test_exceeded_bound_exits_with_status_1(run_command, monkeypatch):
    perturbed = replace(
        references.REFERENCES["relu"], value=lambda m, x: m.where(x > 0, x, 0) * 1.000001
    )
    monkeypatch.setitem(references.ALL_REFERENCES, "relu", perturbed)
    rows = run_command("relu", status=1)
    assert (rows["value"][1], rows["grad"][1]) == ("4 BROKEN", "8")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_cancellation_is_detected(run_command, dtype):
    """The errors would be 0 if the reference used tanh's kernel."""
    rows = run_command(f"acts.py:shrink --dtype {dtype}")
    assert float(rows.pop("grad.grad")[0]) < 16  # only tanh″ remains, so nothing cancels
    assert all(float(rows[form][0]) > 1e6 and abs(float(rows[form][1])) < 0.01 for form in rows)


def test_an_overflow_does_not_hide_a_cancellation(run_command):
    rows = run_command("acts.py:softplus")
    assert rows["value"][2] == "inf" and float(rows["value"][1]) > 44
    error, x, *_ = map(float, rows["sampled within ±20"])
    assert error > 1e6 and x < -5


def test_several_arguments_and_results(run_command):
    rows = run_command("acts.py:cell")
    assert 0.5 < float(rows["value 1"][0]) <= 4 and 0.5 < float(rows["grad in gate"][0]) <= 8
    assert rows["value 2"][0] == rows["grad in c"][0] == "0.00"


def test_value_is_measured_without_a_derivative(run_command):
    rows = run_command("acts.py:derivative")
    assert "grad" not in rows and 0.5 < float(rows["value"][0]) <= 16


@pytest.mark.parametrize("dtype", DTYPES[2:], ids=str)
@pytest.mark.parametrize(
    "body",
    [
        lambda x: np.where(x > 0, np.sqrt(x), np.clip(x, -3, 0) ** 3),  # NaN in the unselected arm
        lambda x: np.log(np.maximum(x, 0)) * np.sign(x + 1e-30),  # −∞, and 1/0 in the derivative
        lambda x: fa.silu(-np.exp(np.floor(x) * 1000)),  # the reference overflows too
        lambda x: np.copysign(np.clip(abs(x), 0, 2) ** 1.5, x) * (abs(x) > 0.1),
        lambda x: fa.leaky_relu(x, 0.25) + fa.soft_shrink(x) + fa.elu(x, 2.0),
    ],
)
def test_stable_expression_has_small_errors(body, dtype):
    x = np.append(np.linspace(-20, 20, 161), [-1e30, 1e30]).astype(dtype)
    for case in cases.build_fused_cases(fa.fuse(body)):
        assert sweep.find_worst_error(case, x).error < 12, case.form


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("softmax", "cannot measure the accuracy of softmax"),
        ("acts.py:centered", "it has a reduction"),
        ("acts.py:loss", "no reference for binary_cross_entropy"),
        ("acts.py:cast", "no reference for round_to_float16"),
        ("gelu --dtype float64 --exhaustive", "up to 32 bits"),
        ("acts.py:cell --exhaustive", "one array"),
        ("gleu", "unknown activation"),
    ],
)
def test_unsupported_request_prints_one_error_line(run_command, command, message):
    (line,) = run_command(command, status=2).splitlines()
    assert message in line


def test_missing_dependency_is_reported(run_command, monkeypatch):
    monkeypatch.setitem(sys.modules, "mpmath", None)
    assert 'needs mpmath: pip install "fastact[accuracy]"' in run_command("relu", status=2)


def test_exhaustive_sweep_finds_a_single_wrong_result():
    wrong = np.float32(1.2345678)

    @fa.fuse
    def corrupted(x):
        return np.where(x == wrong, x + 5 * np.spacing(wrong), x)

    worst = sweep.sweep_float32(cases.build_builtin_cases("identity")[0]._replace(run=corrupted))
    assert (worst.error, worst.inputs) == (5, (wrong,))
