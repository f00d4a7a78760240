"""Activations inside @numba.njit. Compiling is slow, so each test function makes many calls."""

import re

import numba
import numpy as np
import pytest
from numba.core.errors import TypingError

import fastact as fa
from fastact import elu
from fastact.accuracy.ulp import compute_expected, get_ulp_bound, sample_inputs
from fastact_kernels.llvm.jit import get_target

from ..support import assert_same_bits, assert_within_ulps, random_normal, run_python

ACTIVATIONS = [f for f in map(fa.get, fa.names()) if hasattr(f, "grad") and f is not fa.prelu]


def assert_matches_python(compiled, *arguments):
    """Assert that the compiled function and its Python source return the same bits."""
    for actual, expected in zip(compiled(*arguments), compiled.py_func(*arguments), strict=True):
        assert_same_bits(actual, expected)


def test_every_activation_on_scalars_even_under_fastmath():
    lines = [f"y[{k}, i] = fa.{f.name}(x[i])" for k, f in enumerate(ACTIVATIONS)]
    namespace = {"fa": fa}
    exec(f"def loop(x, y):\n for i in range(x.size): {'; '.join(lines)}", namespace)
    x = np.append(sample_inputs(np.float32, 800), np.float32([np.inf, -np.inf, np.nan]))
    y = np.empty((len(ACTIVATIONS), x.size), x.dtype)
    numba.njit(fastmath=True)(namespace["loop"])(x, y)
    assert np.isnan(y[:, -1]).all()
    for f, row in zip(ACTIVATIONS, y, strict=True):
        assert_same_bits(row[:-1], f(x[:-1]))


@pytest.mark.parametrize(
    "f", [fa.gelu, fa.mish, fa.mish.grad, fa.log_sigmoid, fa.softplus], ids=repr
)
def test_scalar_lookup_tables_match_the_array_kernel(f):
    @numba.njit
    def loop(x):
        y = np.empty_like(x)
        for i in range(x.size):
            y[i] = f(x[i])
        return y

    x = sample_inputs(np.float32, 4001)
    assert_same_bits(loop(x), f(x))
    if get_target().instruction_set == "AVX-512":  # register lookups must not become gathers
        assert re.search(r"call <\d+ x float> @fastact_", loop.inspect_llvm(loop.signatures[0]))


def test_a_lookup_table_after_a_zero_absorbing_product():
    inner = fa.fuse(lambda x: x * np.exp(x))
    outer, x = fa.fuse(lambda x: fa.mish(inner.grad(x))), np.float32(-0.7)
    assert_same_bits(np.float32(numba.njit(lambda v: outer(v))(x)), outer(x))


def test_a_parameter_equals_1_in_only_some_iterations():
    @numba.njit
    def loop(x, beta):
        y = np.empty_like(x)
        for i in range(x.size):
            y[i] = fa.softplus(x[i], beta[i])
        return y

    x, beta = random_normal(300), np.resize(np.float32([1, 1, 2]), 300)
    assert_same_bits(loop(x, beta), np.where(beta == 1, fa.softplus(x), fa.softplus(x, 2)))


def test_a_loop_over_sigmoid_is_vectorised_and_accurate():
    @numba.njit
    def loop(x):
        y = np.empty_like(x)
        for i in range(x.size):
            y[i] = fa.sigmoid(x[i])
        return y

    x = sample_inputs(np.float32, 4000)
    expected = compute_expected("sigmoid", "value", x, x.dtype)
    assert_within_ulps(get_ulp_bound("value", x.dtype), loop(x), expected, x.dtype, x)
    if get_target().has_fma:  # without it each fma is a library call
        assert re.search(r"fdiv <\d+ x float>", loop.inspect_llvm(loop.signatures[0]))


@pytest.mark.platforms
def test_derivative_modes_and_parameters_on_scalars():
    @numba.njit
    def call_all(dy, x, p):
        return (
            elu(x, p),
            fa.elu.grad(x, alpha=p),
            elu.backward(dy, x, 2),
            fa.tanh.backward_from_output(y=x, dy=dy),
            fa.swish(x, scale=p),
            fa.gelu(x, "tanh"),
            fa.gelu(x, False),
            fa.geglu.backward(dy, x, dy, approximate=True)[0],
            fa.prelu(x, p),
            fa.sigmoid(3),
        )

    assert_matches_python(call_all, 0.25, -0.7, 1.5)


def test_an_activation_as_an_argument():
    derivative = numba.njit(lambda f, x: f.grad(x))
    functions = fa.sigmoid, fa.get("gelu_new"), fa.sigmoid
    assert [derivative(f, 0.0) for f in functions] == [0.25, 0.5, 0.25]


def test_arrays_of_every_layout():
    @numba.njit
    def call_all(dy, x, p):
        dgate, dup = fa.swiglu.backward(dy, x, 0.5)
        return elu(x, alpha=p), elu.backward(dy, x, p), dgate, dup

    # These share one compiled signature, because Numba types all of them with layout "A".
    base = random_normal((6, 20, 1200), float)
    for x in (base[:, :, :600], base[::-1, ::2, ::3], base[:, ::2, :1], base[::2]):
        for dy in (x[::-1], x[:1, ::-1], x[::-1, :, :1]):
            assert_matches_python(call_all, dy, x, 0.3)
    with pytest.raises(ValueError, match=r"swiglu\.backward: the shape of .* does not broadcast"):
        call_all(base[:, :, :3], base[:, :, :4], 0.3)


@pytest.mark.platforms
def test_array_dtypes_orders_and_threads(set_threads):
    @numba.njit
    def call_all(x, counts, weight, zero_dimensional):
        return (
            fa.gelu(x),
            fa.gelu(x.T),
            fa.gelu(x[:0]),
            fa.gelu(counts),
            fa.reglu(x, counts),
            fa.prelu.grad(x, weight),
            fa.gelu(zero_dimensional),
        )

    arguments = (
        random_normal((300, 301)),
        np.arange(301),
        random_normal((300, 1), float),
        np.array(0.5),
    )
    for count in (1, 3):
        set_threads(count)
        assert_matches_python(call_all, *arguments)
    assert call_all(*arguments)[1].flags.f_contiguous


def test_softmax():
    @numba.njit
    def call_all(x, keep, causal):
        y = fa.softmax(x, scale=0.5, mask=keep, causal=causal)
        return y, fa.softmax(x[0, 0], dim=0), fa.softmax.backward_from_output(x, y, 2)

    for shape in [(2, 70, 10), (2, 3, 1000), (3, 200, 200), (1, 9, 1), (2, 2, 0)]:
        for causal in (False, True):
            assert_matches_python(
                call_all, random_normal(shape), random_normal(shape[-1], seed=1) > -3, causal
            )
    with pytest.raises(ValueError, match="softmax: the shape of mask does not broadcast"):
        call_all(random_normal((2, 2, 1)), np.ones(3, bool), False)


def test_log_softmax_with_a_float_mask_on_a_transposed_array():
    x, bias = random_normal((90, 100), float).T, random_normal(90, seed=1)
    compiled = numba.njit(lambda x, bias, axis: (fa.log_softmax(x, axis, mask=bias),))
    np.testing.assert_allclose(compiled(x, bias, -1)[0], fa.log_softmax(x + bias), rtol=1e-14)
    assert_matches_python(compiled, x, bias, 0)
    with pytest.raises(ValueError, match="log_softmax: axis is out of bounds"):
        compiled(x, bias, 2)


def test_reductions_and_splits():
    @numba.njit
    def call_all(x, pieces):
        dy = fa.logsumexp(x, 0)
        return (
            dy,
            fa.logsumexp.backward(dy, x, 0),
            np.array([fa.logsumexp(x[0])]),  # Numba would return a scalar as a Python float
            fa.maxout(x, pieces),
            fa.glu(x),
        )

    for pieces in (2, 3):
        assert_matches_python(call_all, random_normal((5, 12)), pieces)
    with pytest.raises(ValueError, match="maxout: the number of pieces must divide"):
        call_all(random_normal((5, 12)), 5)


def test_parameters_are_checked_at_run_time():
    @numba.njit
    def call_all(x, beta, alpha, low, negative_slope):
        y = fa.softplus(x, beta) + fa.celu(x, alpha) + fa.hard_tanh(x, low)
        return fa.leaky_relu.backward_from_output(x, y, negative_slope)

    valid = [1.0, -1.0, 1.0, 0.0]
    assert call_all(np.float32(1), *valid) == 1
    for k, value, message in [
        (0, 0.0, "softplus: beta must be positive$"),
        (0, np.nan, "softplus: beta must be finite"),
        (0, 1e39, "softplus: beta must be finite in float32"),
        (1, 0.0, "celu: alpha must not be 0"),
        (2, 1.5, "hard_tanh: min_val must not exceed max_val"),
        (3, -0.1, "negative_slope must not be negative"),
    ]:
        with pytest.raises(ValueError, match=message):
            call_all(np.float32(1), *valid[:k], value, *valid[k + 1 :])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: fa.relu(x, out=x), "relu: out is not supported"),
        (lambda x: fa.relu(1j), "relu: x must be a real number"),
        (lambda x: fa.elu(x, x), "elu: alpha must be a real number"),
        (lambda x: fa.elu(x, beta=1), "elu: .*'beta'"),
        (lambda x: fa.gelu(x, "fast"), "gelu: approximate must be"),
        (lambda x: fa.gelu(x, x.size > 1), "gelu: approximate must be a literal"),
        (lambda x: fa.gelu.backward_from_output(x, x), "backward_from_output"),
        (lambda x: fa.softmax(x, None), "softmax: axis must be an integer"),
        (lambda x: fa.softmax(x, mask=1), "softmax: mask must be boolean"),
        (lambda x: fa.softmax_cross_entropy(x, 0), "labels is not supported in @njit code"),
    ],
)
def test_calls_that_cannot_compile(call, message):
    with pytest.raises(TypingError, match=message):
        numba.njit(call)(np.zeros(4))


def test_parallel_loops_and_the_thread_count_with_numba_imported_first():
    # In its own process, since Numba's threading layer does not survive the tests that fork.
    run_python("""
        import threading, numba, numpy as np
        import fastact as fa

        @numba.njit(parallel=True)
        def reduce_rows(x, alpha):
            y = np.empty(len(x))
            for i in numba.prange(len(x)):
                y[i] = fa.elu.grad(x[i], alpha).max() + fa.sigmoid(x[i, 0])
            return y

        x = np.random.default_rng(0).normal(size=(8, 40_000))
        y = reduce_rows(x, 5.0)
        assert threading.active_count() == 3
        fa.set_num_threads(1)
        assert threading.active_count() == 1
        assert (y == reduce_rows.py_func(x, 5.0)).all()
    """, FASTACT_NUM_THREADS="3")  # fmt: skip


def test_an_invalid_parameter_in_prange_makes_only_its_output_nan():
    run_python("""
        import concurrent.interpreters, numba, numpy as np, fastact as fa

        concurrent.interpreters.create().close()  # after which PyGILState_Check is always true

        @numba.njit(parallel=True)
        def apply_softplus(x, beta):
            y = np.zeros((len(x), 2))
            for i in numba.prange(len(x)):
                y[i, 0] = fa.softplus(x[i, 0], beta[i])
                y[i, 1] = fa.softplus(x[i], beta[i])[-1]
            return y

        for invalid_index in (1, 8):
            beta = np.where(np.arange(10) == invalid_index, 0.0, 1.0)
            expected = np.where(beta, np.log(2), np.nan)
            actual = apply_softplus(np.zeros((10, 3)), beta)
            np.testing.assert_allclose(actual, np.c_[expected, expected])
    """)


def test_the_disk_cache_never_stores_a_kernel_address(tmp_path):
    (tmp_path / "model.py").write_text(
        "import fastact as fa, numba\n"
        "@numba.njit(cache=True)\n"
        "def model(x):\n"
        "    return fa.softplus(x, 2.0)\n"
    )
    code = """
        import sys, warnings, numpy as np
        sys.path.insert(0, sys.argv[1])
        from model import fa, model
        with warnings.catch_warnings(record=True) as caught:
            assert model(1.0) == model(np.ones(3))[0] == fa.softplus(1.0, 2)
        print(len(model.stats.cache_hits), sum("Cannot cache" in str(w.message) for w in caught))
    """
    assert [run_python(code, str(tmp_path)).split() for _ in range(2)] == [["0", "1"], ["1", "1"]]
