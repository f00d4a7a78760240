"""The timed calls, noise handling, tables, charts and result files, with simulated times."""

import json
import platform
from collections import Counter

import msgspec
import numpy as np
import pytest
from msgspec import UNSET
from msgspec.structs import replace

import fastact as fa
from fastact._files import UserError
from fastact.cli import main
from fastact.costs import baselines, calls, charts, measure, results, tables, timing
from fastact.costs.results import FORMS, CostCase, Selection
from fastact.costs.textbook import EXPRESSIONS, NUMPY_FORWARD_EXPRESSIONS

from ..support import ROOT, random_normal, run_python

V1_FILE = ROOT / "tests" / "data" / "bench-v1.json"
V1_RESULTS = results.load_results(V1_FILE)


def modify_results(get_fields):
    measurements = [replace(m, **get_fields(m)) for m in V1_RESULTS.measurements]
    return replace(V1_RESULTS, measurements=measurements)


def measure_forward(names):
    """Return the forward measurements of `names` in 3 rounds, and the probes' idle turns."""
    timer = measure.CaseTimer(V1_RESULTS.machine, 3)
    selection = Selection(names, ["float32"], ["1000"])
    measurements = timer.measure_selection(selection, True, lambda fraction: None)
    return measurements[::2], timer.estimate_idle_turns()


def run_cli(capsys, *arguments):
    assert main(list(map(str, arguments))) == 0
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


@pytest.fixture
def figures(monkeypatch):
    saved = []
    monkeypatch.setattr(charts, "_save_figure", lambda figure, path: saved.append(figure))
    return saved


def test_full_table_explains_noise_and_lookup_tables():
    def build_table(get_fields):
        table = next(tables.build_full_tables(modify_results(get_fields)))
        return table.rows[1][1], table.note.splitlines()[1:]

    assert build_table(lambda m: {}) == ("1.11±0%  4.2×", [])
    _, notes = build_table(lambda m: {"table": m.function == "sigmoid"})
    assert notes == ["With a lookup table in f or f′: sigmoid."]
    cell, notes = build_table(lambda m: {"noisy": m.function == "identity"})
    assert cell.startswith("~1.11") and notes[0].startswith("~ is approximate")


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="compiles for AVX2")
def test_lookup_table_kernels_are_detected():
    script = """
        from fastact.costs.measure import uses_lookup_table
        from fastact.costs.results import FASTACT, CostCase

        def uses_table(*fields):
            return uses_lookup_table(CostCase(*fields, "cache", 1024, 1, "cpu", FASTACT))

        for name in "sigmoid", "relu", "softmax":
            print(*(uses_table(name, "forward", dtype) for dtype in ("float16", "float32")))
        print(uses_table("swiglu", "derivative", "float16"))
    """
    stdout = run_python(script, **measure.INSTRUCTION_SETS["AVX2"])
    assert stdout.split() == ["True", *["False"] * 5, "True"]


def test_noisy_case_is_retried_and_then_flagged(monkeypatch, set_threads):
    attempts = Counter()

    def simulate_times(timed, *_):
        attempts.update(case.function for case, k in timed if (k, case.form) == ("case", "forward"))
        is_noisy = {"identity": False, "relu": attempts["relu"] == 1, "tanh": True}
        return {
            (c, k): [1e-6, 5e-6, 6e-6] if is_noisy[c.function] else [2e-6] * 3 for c, k in timed
        }

    monkeypatch.setattr(measure, "time_interleaved", simulate_times)
    records, _ = measure_forward(["identity", "relu", "tanh"])
    assert attempts == {"identity": 1, "relu": 2, "tanh": 3}
    assert [(m.ns_per_element, m.noisy) for m in records] == [(2, False), (2, False), (5, True)]


@pytest.mark.parametrize(
    ("wall", "cpu", "expected"), [(0.02, 0.01, True), (0.02, 0.02, False), (2e-4, 1e-4, False)]
)
def test_preemption_of_a_long_call_is_detected(monkeypatch, wall, cpu, expected):
    monkeypatch.setattr(timing, "time_calls", lambda call, repeats: wall)
    monkeypatch.setattr(timing.time, "process_time", iter(np.arange(14) * cpu).__next__)
    detector = timing.PreemptionDetector()
    for _ in range(7):
        detector.time_calls(print, 1)
    assert detector.was_preempted(print) == expected


def test_compare_reports_the_faster_file(tmp_path, capsys, figures):
    # identity gains the most, so the faster file has the higher relative costs.
    gains = {"identity": 8, "sigmoid": 2}
    new = modify_results(lambda m: {"ns_per_element": m.ns_per_element / gains[m.function]})
    for name, measured in (("old", V1_RESULTS), ("new", new)):
        results.save_results(measured, tmp_path / name)
    lines = run_cli(capsys, "compare", tmp_path / "old", tmp_path / "new", "--plot", "unused.png")
    assert "sigmoid 1.11 ns 1.08 ns 2.00× faster 2.00× faster" in lines
    assert lines[-2].startswith("float32, in cache new 4.00× faster old identity f: 8.00× faster")
    lines = run_cli(capsys, "compare", tmp_path / "new", tmp_path / "old")
    assert "old 4.00× slower new" in lines[-2]
    points = {line.get_label(): line.get_xdata()[1] for line in figures[0].axes[0].lines}
    assert points == {"old": 1.113, "new: 4.00× faster": 1.113 / 2}


def test_plot_overlays_the_named_functions(figures, capsys):
    run_cli(capsys, "plot", "gelu", "silu", "mish", "-o", "unused.png")
    values, derivatives = figures[0].axes
    for function, value, derivative in zip(
        (fa.gelu, fa.silu, fa.mish), values.lines, derivatives.lines, strict=True
    ):
        np.testing.assert_array_equal(value.get_ydata(), function(value.get_xdata()))
        np.testing.assert_array_equal(derivative.get_ydata(), function.grad(derivative.get_xdata()))


@pytest.mark.parametrize(
    ("name", "forward", "derivative"),
    [("gelu", 2, 2), ("swiglu", 3, 5), ("prelu", 2, 2), ("softmax", 2, 3), ("glu", 1.5, 2.5)],
)
def test_traffic(name, forward, derivative):
    assert [calls.compute_traffic(fa.get(name), form) for form in FORMS] == [forward, derivative]


def test_labels_and_targets_are_selected_by_argument_name():
    def row_loss(logits, labels, axis=-1):
        return logits[np.arange(len(logits)), labels]

    def binary_loss(logits, targets):
        return logits * targets

    case = "derivative", "float16", 4096
    (dy, logits, labels), out = calls.make_operands(row_loss, calls.BufferPool(), *case)
    assert [array.shape for array in (dy, logits, labels, out)] == [(4,), (4, 1024)] * 2
    (dy, logits, targets), out = calls.make_operands(binary_loss, calls.BufferPool(), *case)
    assert set(targets.flat) == {0, 1} and dy.shape == targets.shape == out.shape


@pytest.mark.parametrize("name", [name for name in fa.names() if name in NUMPY_FORWARD_EXPRESSIONS])
def test_numpy_forward_baselines_match_fastact(name):
    inputs, _ = calls.make_operands(fa.get(name), calls.BufferPool(), "forward", "float32", 2048)
    actual = NUMPY_FORWARD_EXPRESSIONS[name](*inputs)
    np.testing.assert_allclose(actual, fa.get(name)(*inputs), rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_numpy_and_libm_baselines_match_fastact(name):
    x, function = random_normal(100, std=1), measure.get_function(name)
    out = x * 0
    for form, expected in zip(FORMS, (function(x), function.grad(x)), strict=True):
        baselines.make_libm_call(name, form, x, out)()
        assert out == pytest.approx(expected, abs=1e-5)
        if call := baselines.make_numpy_call(name, form, [x]):
            assert call().dtype == x.dtype and call() == pytest.approx(expected, abs=1e-5)
    if name == "tanh":
        assert measure.get_function("tanh_two_exp")(x) == pytest.approx(function(x), abs=1e-5)


def test_turns_come_from_rounds_without_contention(monkeypatch, set_threads):
    attempts = Counter()
    idle = {"clock": 50e-6, "case": 10e-6, "vector": 20e-6, "cache": 30e-6}
    disturbances = {
        "identity": {},
        "relu": {"case": 1.4, "vector": 1.4},  # in the first attempt
        "tanh": {"case": 1.4, "cache": 1.4},  # in every attempt
        "elu": {"clock": 1.4},  # in the first attempt
        "step": {},
    }

    def simulate_times(timed, *_):
        attempts.update(c.function for c, k in timed if (k, c.form) == ("case", "forward"))
        times = {}
        for case, name in timed:
            is_disturbed = attempts[case.function] == 1 or case.function == "tanh"
            is_disturbed &= case.form == "forward"
            factor = disturbances[case.function].get(name, 1) if is_disturbed else 1
            times[case, name] = [idle[name] * factor] * 3
        return times

    monkeypatch.setattr(measure, "time_interleaved", simulate_times)
    records, idle_turns = measure_forward(list(disturbances))
    assert idle_turns == {"vector": 20_000, "cache": 30_000}
    assert attempts == {"identity": 1, "relu": 2, "tanh": 3, "elu": 2, "step": 1}
    expected = [(10, False), (10, False), (14, True), (10, False), (10, False)]
    assert [(m.turns_per_element, m.noisy) for m in records] == expected


def test_version_1_file_round_trips_with_the_same_keys(tmp_path):
    results.save_results(V1_RESULTS, path := tmp_path / "saved.json")
    expected = json.loads(V1_FILE.read_text())
    assert json.loads(path.read_text()) == json.loads(msgspec.json.encode(V1_RESULTS)) == expected
    case = CostCase("identity", "forward", "float32", "cache", 32768, 1, "cpu", "fastact")
    assert V1_RESULTS.measurements[0].case == case


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_reformatted_and_reencoded_file_loads(tmp_path, encoding):
    text = json.dumps(json.loads(V1_FILE.read_text()), sort_keys=True, indent="\t")
    (path := tmp_path / "edited.json").write_text(text, encoding, newline="\r\n")
    assert results.load_results(path) == V1_RESULTS


@pytest.mark.parametrize("idle_turns", [UNSET, {"vector": 2.0, "cache": 3.0}])
def test_idle_probe_turns_is_optional(tmp_path, idle_turns):
    expected = replace(V1_RESULTS, idle_probe_turns=idle_turns)
    results.save_results(expected, path := tmp_path / "saved.json")
    assert results.load_results(path) == expected
    assert ("idle_probe_turns" in path.read_text()) == bool(idle_turns)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"version": "1"}, "must be an integer, but its type is string"),
        ({"version": 1.0}, "must be an integer, but its type is float"),
        ({"version": True}, "must be an integer, but its type is boolean"),
        ({"version": None}, "must be an integer, but its type is null"),
        ({"version": [1]}, "must be an integer, but its type is array"),
        ({"version": {}}, "must be an integer, but its type is object"),
        ({"version": 0}, "must be at least 1, got 0"),
        ({}, "is missing"),
    ],
)
def test_invalid_version_is_reported(tmp_path, fields, message):
    (path := tmp_path / "bad.json").write_text(json.dumps({"format": results.FORMAT} | fields))
    with pytest.raises(UserError, match=f'the field "version" {message}; pass a file'):
        results.load_results(path)
