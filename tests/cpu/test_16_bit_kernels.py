"""The CPU's 16-bit optimisations (tables, approximations, bit selects), on all 65,536 inputs."""

import ctypes
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import fastact as fa
from fastact.accuracy.ulp import DTYPES, compute_expected, get_underflow_threshold, sample_inputs
from fastact_kernels.cpu.decompose import decompose_for_cpu
from fastact_kernels.cpu.elementwise.bit_select import can_select_bits
from fastact_kernels.cpu.elementwise.kernel import compile_kernel
from fastact_kernels.ir.program import KernelOperand

from ..support import assert_equal, random_normal

for_each_16_bit_dtype = pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)


def compute_unrounded(function, x):
    """Return `function`'s outputs in float32, as computed when they are factors of a product."""
    program = function.dispatcher.get_default_program(x.dtype)
    factor = program.roots[0].graph.input("factor")
    program = replace(
        program,
        inputs=(*program.inputs, KernelOperand(factor, x.dtype)),
        results=tuple(KernelOperand(root * factor, np.dtype(np.float32)) for root in program.roots),
    )
    x = np.resize(x, 2**16)
    arrays = [x, np.ones_like(x), *(np.empty(x.shape, np.float32) for _ in program.results)]
    views = np.array([[array.ctypes.data, array.itemsize, 0] for array in arrays], np.int64)
    kernel = compile_kernel(decompose_for_cpu(program))
    run = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)(kernel.function.address)
    run(views.ctypes.data, 1, x.size, np.ones(4).ctypes.data, 0)
    return arrays[2:]


GATES = ["sigmoid", "silu", "gelu", "gelu_tanh"]
SMOOTH = [*GATES, "tanh", "swish", "mish", "softplus", "log_sigmoid", "elu", "selu", "celu"]


@for_each_16_bit_dtype
@pytest.mark.parametrize("name", SMOOTH)
def test_factor_error_keeps_products_within_bound(name, dtype):
    """Rounding uses 0.5 of the 0.6 ULP bound, and a product may fall anywhere in its binade."""
    f, x = fa.get(name), sample_inputs(dtype, 0)
    cases = [("grad", *compute_unrounded(f.grad, x))]
    if name in GATES:
        cases += [("value", *compute_unrounded(f, x))]
        cases += zip(("value", "grad"), compute_unrounded(f.value_and_grad, x), strict=True)
    for mode, actual in cases:
        expected, magnitude, abs_tolerance = compute_expected(name, mode, x, dtype)
        error = np.maximum(abs(actual[: x.size] - expected) - abs_tolerance, 0)
        relative_error = error / np.maximum(magnitude, get_underflow_threshold(dtype))
        ulps = relative_error / (ml_dtypes.finfo(dtype).eps / 2)
        assert ulps.max() <= 0.1, (mode, float(x[ulps.argmax()]))


@fa.fuse
def nested_selects(x, y):
    """Has bit-pattern ranges that wrap around, and constants that no 16-bit dtype represents."""
    first = np.where((x < 0.3) | np.isnan(x), y, 2)
    return np.where((abs(y) >= 1e-6) & ~(y == -2), first, np.maximum(x, -1))


@pytest.mark.platforms
@for_each_16_bit_dtype
@pytest.mark.parametrize(
    "function",
    [
        *(fa.relu, fa.relu6, fa.hard_tanh, fa.step, fa.relu.grad, fa.relu6.value_and_grad),
        *(
            fa.relu.backward,
            fa.relu6.backward,
            fa.hard_tanh.backward,
            fa.identity.backward,
            nested_selects,
        ),
    ],
    ids=repr,
)
def test_bit_selects_match_float64(function, dtype):
    program = decompose_for_cpu(function.dispatcher.get_default_program(dtype))
    assert can_select_bits(program)
    x = np.arange(2**16, dtype=np.uint16).view(dtype)
    for other in (x[::-1], random_normal(x.shape, dtype)):
        for arrays in ([other, x], [x, other]):
            arrays = arrays[-len(program.inputs) :]
            with np.errstate(invalid="ignore"):
                assert_equal(
                    function(*arrays), function(*(array.astype(float) for array in arrays))
                )


def test_long_chain_of_selects():
    def staircase(x):
        y = x
        for k in range(600):
            y = np.where(x > k / 8, k % 8, y)
        return y

    x = np.linspace(-1, 80, 500).astype(np.float16)
    assert_equal(fa.fuse(staircase)(x), staircase(x.astype(float)))
