"""Guards on the Python state that a fused body reads, and the release of its machine code."""

import copy
import functools
import gc
import math
import operator
import os
import pickle
import random
import sys
import threading
import types
import weakref
from pathlib import Path

import numpy as np
import pytest

import fastact as fa

from ..support import assert_equal, run_python

X = np.float32([1, 2])
GAIN = 2.0


class Layer:
    offset = 0.0

    def __init__(self):
        self.gain, self.training = 2.0, True
        self.act = fa.fuse(self.compute)

    def compute(self, x):
        return x * self.gain + self.offset if self.training else -x


def get_gain():
    return GAIN


def test_attributes_are_read_in_every_call(monkeypatch):
    layer = Layer()
    for _ in range(2):
        for layer.training, layer.gain, expected in [(True, 2, 2), (False, 2, -1), (True, 3, 3)]:
            for _ in range(3):  # later calls check the guards in generated code
                assert_equal(layer.act(X), X * expected)
                assert_equal(layer.act.grad(X), [expected] * 2)
    monkeypatch.setattr(Layer, "offset", 1.0)
    assert_equal(layer.act(X), 3 * X + 1)


@pytest.mark.parametrize("body", [lambda x: x * GAIN, lambda x: x * get_gain()])
def test_rebound_global(body, monkeypatch):
    inner = fa.fuse(body)
    outer = fa.fuse(lambda x: inner(x) + 1)
    for gain in (2.0, 2.0, 5.0, 2.0):
        monkeypatch.setitem(globals(), "GAIN", gain)
        assert_equal(inner(X), X * gain)
        assert_equal(outer(X), X * gain + 1)


def test_closures_and_containers():
    number, options, items, array = 1.0, {"gain": 1.0}, [1.0], np.array(1.0)
    namespace = types.SimpleNamespace(inner=types.SimpleNamespace(gain=1.0))
    f = fa.fuse(lambda x: x * number * options["gain"] * items[0] * array * namespace.inner.gain)

    def assert_gain(expected):
        assert [f(1.0) for _ in range(3)] == [expected] * 3

    assert_gain(1)
    number = 2.0
    assert_gain(2)
    options["gain"] = 2.0
    assert_gain(4)
    items[0] = 2.0
    assert_gain(8)
    array[()] = 2
    assert_gain(16)
    namespace.inner.gain = 2.0
    assert_gain(32)


def test_opaque_state(monkeypatch):
    layer, local, buffer = Layer(), threading.local(), bytearray(1)
    reference = weakref.ref(layer)

    def match_gain():
        match layer:
            case Layer(gain=gain):
                return gain

    getters = [
        lambda: float(os.getenv("GAIN")), lambda: local.gain, lambda: buffer[0], match_gain,
        lambda: reference().gain, lambda: operator.attrgetter("gain")(layer),
    ]  # fmt: skip
    functions = [fa.fuse(functools.partial(lambda get, x: x * get(), get)) for get in getters]
    for gain in (2, 2, 3):
        layer.gain = local.gain = buffer[0] = gain
        monkeypatch.setenv("GAIN", str(gain))
        assert [f(1.0) for f in functions] == [gain] * len(functions)


def test_nondeterministic_body_is_rejected():
    generator, counter = np.random.default_rng(0), iter(range(100))
    draws = [lambda: generator.uniform(0.1, 0.3), random.random, lambda: next(counter)]
    for draw in draws:
        with pytest.raises(TypeError, match="pass that value as an argument"):
            fa.fuse(lambda x: x * draw())(X)  # noqa: B023


@pytest.mark.parametrize(
    "body",
    [
        lambda x: np.tanh(x) * fa.gelu(x) * math.sqrt(2 / math.pi),
        lambda x: np.where(x > 0, np.clip(x, 0, 1), np.finfo(x.dtype).eps),
        lambda x: np.mean(x, axis=-1) + x.sum(-1) + isinstance(x, np.ndarray),
    ],
)
def test_stateless_body_has_no_guards(body):
    f = fa.fuse(body)
    f(X)
    assert f.schema.definition.guards == []


@pytest.mark.parametrize("copy_object", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copied_method_reads_the_copied_instance(copy_object):
    layer = Layer()
    layer.act(X)
    first, second = copy_object(layer), copy_object(layer)
    first.gain, second.gain = 3.0, 4.0
    assert [instance.act(1.0) for instance in (layer, first, second)] == [2, 3, 4]


def test_numba_disk_cache_never_returns_a_stale_body(tmp_path):
    (tmp_path / "model.py").write_text(
        "import numba\nfrom activations import act\n"
        "@numba.njit(cache=True)\ndef apply(x):\n    return act(x)\n"
    )
    code = """
        import sys, warnings
        sys.path.insert(0, sys.argv[1])
        warnings.simplefilter("ignore")
        from model import apply
        print(apply(1.0))
    """
    for gain in (2.0, 30.0):
        source = f"import fastact as fa\nact = fa.fuse(lambda x: x * {gain})\n"
        (tmp_path / "activations.py").write_text(source)
        assert float(run_python(code, str(tmp_path))) == gain


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_machine_code_is_released_while_other_threads_run():
    def count_executable_pages():
        gc.collect()
        maps = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
        ranges = [fields[0].split("-") for fields in maps if fields[1:2] + fields[5:] == ["r-xp"]]
        return sum(int(stop, 16) - int(start, 16) for start, stop in ranges) // 4096

    def create_and_call(gain):
        assert fa.fuse(lambda x: x * gain)(X)[0] == gain
        assert fa.fuse(lambda x: x.sum(-1) * gain)(X) == 3 * gain

    def call_until_stopped():
        while not stop.is_set():
            outcomes.append((latest[0](large) == -1).all())

    stop, outcomes, large = threading.Event(), [], np.ones(2**17, np.float32)
    latest = [fa.fuse(lambda x: -x)]
    latest[0](large), create_and_call(1.5)
    page_count = count_executable_pages()
    thread = threading.Thread(target=call_until_stopped)
    thread.start()
    try:
        for k in range(2, 14):
            create_and_call(k)
            latest[0] = fa.fuse(lambda x, k=k: x - x * 2.0 * k / k)
            gc.collect(0)
    finally:
        stop.set()
        thread.join()
    latest.clear()
    assert outcomes and all(outcomes)
    assert count_executable_pages() - page_count < 6
