"""Expressions of repeated operands are computed once per element of those, with the same bits."""

import tracemalloc

import numpy as np
import pytest

import fastact as fa
from fastact._dispatch import specialization
from fastact_kernels.ir.graph import toposort
from fastact_kernels.ir.ops import Op

from ..support import assert_same_bits, random_normal


def gate(x, log_scale, shift):
    return fa.gelu(x + np.exp(log_scale)) * np.tanh(shift) / (1 + shift * shift)


def normalize(x, log_scale, shift):
    return x * fa.gelu(log_scale) / np.max(abs(x), axis=-1, keepdims=True) + np.exp(shift)


@pytest.fixture(autouse=True)
def hoist_in_small_gpu_calls(monkeypatch):
    monkeypatch.setattr(specialization, "MIN_GPU_HOISTING_SIZE", 2**12)


@pytest.mark.parametrize(
    ("body", "shapes", "dtype"),
    [(gate, [(5, 1), (45,)], np.float32), (normalize, [(45,), (45,)], np.float32)],
    ids=["elementwise", "rows"],
)
def test_hoisting_does_not_change_the_bits(to_backend, body, shapes, dtype):
    function = to_backend(fa.fuse(body))
    dy, x = random_normal((2, 20, 5, 45), dtype)
    weights = [random_normal(shape, dtype, seed, std=1) for seed, shape in enumerate(shapes)]
    assert_same_bits(function(x, *weights)[:1], function(x[:1], *weights))
    dx, one_dx = (function.backward(dy[:n], x[:n], *weights, wrt="x") for n in (20, 1))
    assert_same_bits(dx[:1], one_dx)


def list_calls(launch):
    return {n.payload[0].name for n in toposort(launch.program.roots) if n.op is Op.CALL}


def test_a_later_broadcast_operand_is_hoisted(record_plans):
    function, x = fa.fuse(gate), random_normal((64, 64))
    (plain,) = record_plans(lambda: function(x, x, x))
    assert len(plain.launches) == 1
    (hoisted,) = record_plans(lambda: function(x, x[0], x[1]))
    assert list(map(list_calls, hoisted.launches)) == [{"exp", "tanh"}, {"gelu"}]


def test_hoisted_gradients_match_the_unhoisted():
    function, (dy, x) = fa.fuse(gate), random_normal((2, 64, 64), np.float64, std=1)
    weights = random_normal((2, 64), np.float64, seed=1, std=1)
    full = function.backward(dy, x, *np.repeat(weights[:, None], 64, 1))
    for actual, terms in zip(function.backward(dy, x, *weights)[1:], full[1:], strict=True):
        np.testing.assert_allclose(actual, terms.sum(0), rtol=0, atol=1e-13)


def test_a_large_operand_gets_no_temporary():
    function, x = fa.fuse(gate), random_normal((4, 2**17))
    function(x[:, :2048], x[0, :2048], x[1, :2048])  # this plan hoists
    function(x, x[0], x[1], out=(out := np.empty_like(x)))
    tracemalloc.start()
    try:
        function(x, x[0], x[1], out=out)
        assert tracemalloc.get_traced_memory()[1] < 2**14
    finally:
        tracemalloc.stop()
