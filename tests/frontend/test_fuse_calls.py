"""Fused functions as Python objects: arguments, errors, caching, pickling and lifetime."""

import copy
import functools
import gc
import math
import multiprocessing
import operator
import pickle
import time
import tracemalloc
import weakref
from concurrent.futures import ProcessPoolExecutor

import cloudpickle
import numba
import numpy as np
import pytest

import fastact as fa
from benchmarks.fused_examples import EXAMPLES
from fastact._dispatch import dispatcher
from fastact_kernels.ir import program

from ..support import assert_same_bits, random_normal, run_python
from .test_fuse import EXAMPLE_BY_NAME, FUSED, assert_close, run_body

CAPTURED = np.ones(3)


@fa.fuse
def gelu(x, shift=1.0):
    """Shares its name with a built-in."""
    return x + shift


def doubled(x):
    return 2 * x


def test_name_and_docstring_come_from_the_body():
    assert gelu.__name__ == "gelu" and "Shares its name with a built-in." in gelu.__doc__
    assert gelu.__wrapped__(1) == 2
    assert fa.fuse(gelu) is gelu and fa.get("gelu") is fa.gelu
    assert fa.fuse(functools.partial(gelu.__wrapped__, shift=3.0))(1) == 4


def test_python_numbers_as_data():
    assert FUSED["telu"].grad(200) == 1
    function = fa.fuse(lambda a, b: a * b + (a + a))
    assert [function(a, 3) for a in (2.0, True, 2, False, 0.5)] == [10, 5, 10, 0, 2.5]
    assert function.backward(1.0, 2.0, 3.0) == (5, 2)
    x = np.float32([1, 2])
    assert_same_bits(function(x, 0.5), 2.5 * x)
    assert_same_bits(function.backward(x, x, 0.5)[1], np.float32(5))
    assert_same_bits(function([1, 2], 1), np.array([3.0, 6]))


def test_options_and_dtypes_are_traced_and_parameter_values_are_not():
    traced = []

    @fa.fuse
    def function(x, alpha=1.0, variant="plain", flip=np.False_, extra=None):
        traced.append((variant, flip, extra))
        y = alpha * (x if variant == "plain" else x * x) + (extra or 0)
        return -y if flip else y

    assert not traced
    for alpha, dtype in [(1, np.float32), (2, np.float64)]:
        x = np.array([3], dtype)
        assert function(x, alpha) == 3 * alpha
        assert function(x, alpha, "square") == 9 * alpha
        assert function(x, alpha, flip=True, extra=1) == -3 * alpha - 1
        assert function.grad(x, alpha, "".join(["squ", "are"])) == 6 * alpha
    assert set(traced) == {("plain", False, None), ("square", False, None), ("plain", True, 1)}
    trace_count = len(traced)
    assert function(x, 7) == 21 and function(x[0, None], 8, "square") == 72
    assert len(traced) == trace_count


def test_augmented_assignment_matches_numpy():
    @fa.fuse
    def function(x, alpha=2.0):
        y = alias = x * 2
        copied, before = y.copy(), alpha
        y += 1
        alpha *= 3
        return alias, copied, before * alpha * x

    assert function(np.ones(1)) == function.__wrapped__(np.ones(1)) == (3, 2, 12)
    assert function(np.float64(1)) == function.__wrapped__(np.float64(1)) == (2, 2, 12)


UNSUPPORTED_BODIES = [
    (lambda x: x if x > 0 else 0, r"`if`.*np\.where"),
    (lambda x: max(x, 0), r"np\.maximum"),
    (lambda x, alpha=1.0: x if alpha else -x, "a bool, str or None default"),
    (lambda x: math.exp(x), r"np\.exp\(x\) for math\.exp"),
    (lambda x: x[:2], "indexing.*slice outside"),
    (lambda x: np.tan(x), r"tan.*np\.sin"),
    (lambda x: np.cumsum(x), "cumsum.*compute it outside"),
    (lambda x: x * CAPTURED, "captured array.*an argument"),
    (lambda x: CAPTURED * x, "captured array"),
    (lambda x: fa.swiglu(x, CAPTURED), "captured array"),
    (lambda x: np.asarray(x), "np.asarray.*directly"),
    (lambda x: x @ x, "matrix product"),
    (lambda x: x % 2, "np.floor"),
    (lambda x: x * 1j, "complex"),
    (lambda x: x & x, "compare first"),
    (lambda x: x.astype(int), "np.rint"),
    (lambda x: np.exp(x, out=x), "out=.*assign"),
    (lambda x: x.sum(-1).sum(-1), "of a keepdims=False reduction"),
    (lambda x: x - x.mean(-1), "keepdims=True"),
    (lambda x: fa.softmax(x.sum(-1, keepdims=True), causal=True), "full broadcast shape"),
    (lambda x: x.var(-1, ddof=x), "ddof"),
    (lambda x: fa.gelu.backward(x, x), "gelu.backward"),
    (lambda x: None, "return an array"),
    (lambda x: [x, x], "tuple of arrays"),
    (lambda x: (x,) * 32, "32 arguments and outputs in total, got 33"),
    (lambda *x: x, "name each argument"),
    (lambda x, out: x, "rename"),
    (lambda x, weight=CAPTURED: x, "pass an array in each call"),
    (lambda x=1.0: x, "without a default"),
    (np.tanh, "lambda x"),
]


@pytest.mark.parametrize(
    ("body", "message"), UNSUPPORTED_BODIES, ids=[message for _, message in UNSUPPORTED_BODIES]
)
def test_unsupported_body_error_names_a_remedy(body, message):
    with pytest.raises(TypeError, match=message):
        fa.fuse(body)(np.ones((3, 3)))


def test_invalid_calls():
    x = np.ones((2, 3), np.float32)
    with pytest.raises(ValueError, match=r"x \(2, 3\) and bias \(2,\) do not broadcast"):
        FUSED["bias_gelu"](x, x[:, 0])
    with pytest.raises(ValueError, match=r"wrt must name one or more of \['x', 'shift'\]"):
        gelu.backward(x, x, wrt="y")
    with pytest.raises(TypeError, match="dy must be a tuple of 2"):
        FUSED["rope"].backward(x, x, x, x, x)
    with pytest.raises(ValueError, match="must not overlap"):
        FUSED["rope"](x, x, x, x, out=(x, x))
    with pytest.raises(TypeError, match="use backward"):
        FUSED["capped_softmax"].grad(x)
    with pytest.raises(TypeError, match=r"is an option.*cannot be an array"):
        fa.fuse(lambda x, flag=False: x)(x, x)
    assert not hasattr(FUSED["bias_gelu"], "grad")


@pytest.mark.parametrize(
    "step", [lambda x: operator.imul(x * 1.5, 1.5), np.copy, fa.gelu, fa.softmax]
)
def test_infinite_loop_is_rejected_quickly(step):
    def endless(x):
        while True:
            x = step(x)

    start = time.process_time()
    with pytest.raises(TypeError, match="over 2000 operations; split it"):
        fa.fuse(endless)(np.ones(3))
    assert time.process_time() - start < 2


def test_graph_too_large_after_decomposition_is_rejected():
    function = fa.fuse(lambda x: functools.reduce(lambda y, _: np.sin(y), range(1000), x))
    with pytest.raises(TypeError, match="split it"):
        function(np.ones(3))


@pytest.mark.parametrize("name", ["bias_gelu", "layer_norm"])
def test_summed_gradients_are_deterministic_and_need_no_large_temporary(set_threads, name):
    example = EXAMPLE_BY_NAME[name]
    x, *weights = example.create_inputs(4001, 130, np.float32)
    call = functools.partial(example.function.backward, random_normal(x.shape, seed=1), x, *weights)
    set_threads(1)
    expected = call()
    for count in (2, 3):
        set_threads(count)
        for pair in zip(call(), expected, strict=True):
            assert_same_bits(*pair)
    call(wrt=example.wrt[1:])
    tracemalloc.start()
    try:
        call(wrt=example.wrt[1:])
        peak_without_dx = tracemalloc.get_traced_memory()[1]
        call()
        peak_with_dx = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_without_dx < 0.1 * x.nbytes
    assert x.nbytes <= peak_with_dx < 1.1 * x.nbytes


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_repeated_call_skips_python_validation(example, monkeypatch):
    function, validated_calls, validate = example.function, [], dispatcher.ValidatedCall
    parameters = function.__wrapped__.__defaults__ or ()

    def run_calls(rows, columns, factor):
        arguments = (
            *example.create_inputs(rows, columns, np.float32),
            *(p * factor for p in parameters),
        )
        y = function(*arguments)
        function(*arguments, out=y)
        function.backward(y, *arguments)
        function.backward(y, *arguments, wrt=example.wrt[0])

    run_calls(3, 20, 1.0)
    monkeypatch.setattr(
        dispatcher, "ValidatedCall", lambda *args: validated_calls.append(args) or validate(*args)
    )
    run_calls(17, 5, 0.7)
    run_calls(2, 300, 1.3)
    assert not validated_calls
    function(*example.create_inputs(3, 20, np.float32)[:-1], np.ones((3, 20), ">f4"))
    assert validated_calls


def mixed(x, weight, alpha=0.5):
    centred = x * weight - np.mean(weight, axis=-1, keepdims=True)
    return fa.softmax(centred) * alpha + np.var(x, axis=-1, keepdims=True), np.tanh(weight)


def mixed_elementwise(x, weight, alpha=0.5):
    return np.sin(x * weight) * alpha, np.tanh(weight)


@pytest.mark.parametrize("body", [mixed, mixed_elementwise])
def test_results_are_independent_of_call_order(body):
    """A kernel cached by an earlier call must not mistake a length-1 axis for a broadcast one."""
    shapes = [
        [(3, 9), (3, 9)], [(3, 9), (9,)], [(3, 9), (3, 1)], [(3, 1), (3, 9)],
        [(3, 1), (3, 1)], [(1, 9), (9,)], [(3, 1), (1,)], [(1,), (1,)],
    ]  # fmt: skip

    def compute_outputs(function, pair):
        x, weight = (random_normal(shape, seed=k) for k, shape in enumerate(pair))
        y = function(x, weight, 0.3)
        assert_close(y[0], run_body(function, x, weight, 0.3)[0], 1e-4)
        return *y, *function.backward(y, x, weight, 0.3, wrt=("x", "weight", "alpha"))

    isolated = [fa.fuse(body) for _ in shapes]  # kept alive, so later functions reuse their kernels
    expected = [
        compute_outputs(function, pair) for function, pair in zip(isolated, shapes, strict=True)
    ]
    for first in range(len(shapes)):
        function = fa.fuse(body)
        for k in [*range(first, len(shapes)), *range(first)]:
            for outputs in zip(compute_outputs(function, shapes[k]), expected[k], strict=True):
                assert_same_bits(*outputs)


@pytest.mark.parametrize("module", [pickle, cloudpickle])
def test_pickling_by_name(module):
    for function in (gelu, gelu.grad, gelu.backward, fa.fuse(doubled)):
        assert module.loads(module.dumps(function)) is function
    assert copy.deepcopy(gelu) is gelu


def test_lambda_needs_cloudpickle():
    with pytest.raises((pickle.PicklingError, AttributeError)):
        pickle.dumps(fa.fuse(lambda x: x))


@pytest.mark.platforms
def test_pickling_from_main_by_value_and_into_a_spawned_process():
    pickled = run_python("""
        import cloudpickle, fastact as fa, numpy as np
        FACTOR = 3

        @fa.fuse
        def relu(x, *, alpha=2.0):
            return alpha * np.square(x)

        @fa.fuse
        def outer(x):
            return FACTOR * relu(x)

        print(cloudpickle.dumps((outer, relu.grad)).hex())
    """)
    outer, derivative = pickle.loads(bytes.fromhex(pickled))
    assert (outer(2.0), derivative(2.0)) == (24, 8)
    assert pickle.loads(bytes.fromhex(pickled))[0] is outer  # a worker compiles it once
    assert pickle.loads(cloudpickle.dumps(outer)) is outer
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        futures = [pool.submit(function, 2.0) for function in (gelu, gelu.grad, fa.fuse(doubled))]
        assert [future.result() for future in futures] == [3, 1, 4]


def test_unreferenced_function_is_freed():
    def temporary(x, weight):
        return fa.softmax(x * 1.234) * weight

    def list_programs():
        return [p.name for p in program._programs.values() if "temporary" in p.name]

    function, x = fa.fuse(temporary), random_normal((3, 4))
    function.backward(function(x, x[0]), x, x[0])
    references = [weakref.ref(each) for each in (function, function.backward, temporary)]
    assert list_programs()
    del function, temporary
    gc.collect()
    assert [reference() for reference in references] == [None] * 3
    assert not list_programs()


@pytest.mark.platforms
def test_inside_njit():
    telu, swiglu = FUSED["telu"], FUSED["clamped_swiglu"]

    @numba.njit
    def compiled(x):
        return telu(x), telu.grad(x), swiglu(x, x, 1.5), gelu(x), telu(x[0])

    x = random_normal(20)
    for actual, expected in zip(compiled(x), compiled.py_func(x), strict=True):
        assert_close(actual, expected, 1e-6)


def test_gradient_descent_recovers_parameters():
    @fa.fuse
    def unit(gate, up, bias, beta=1.0):
        return fa.swish(gate + bias, beta) * up

    gate, up = random_normal((256, 4), std=1), random_normal((256, 4), seed=1, std=1)
    true_bias = np.float32([-0.5, 0, 0.3, 1])
    target = run_body(unit, gate, up, true_bias, 2.5).astype(np.float32)
    bias, beta = np.zeros(4, np.float32), 1.0
    for _ in range(1500):
        dy = (unit(gate, up, bias, beta) - target) / len(gate)
        dbias, dbeta = unit.backward(dy, gate, up, bias, beta, wrt=("bias", "beta"))
        bias, beta = bias - 0.5 * dbias, beta - 5 * float(dbeta)
    assert_close([*bias, beta], [*true_bias, 2.5], 1e-3)
