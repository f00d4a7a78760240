"""The caller's floating-point mode affects no result, and is restored after each call."""

import pytest

from fastact_kernels.llvm.jit import get_target

from ..support import run_python

# These scripts run in a subprocess, so that pytest itself keeps the default mode.
PRELUDE = """
import ctypes, hashlib, ml_dtypes, sys, numpy as np
from fastact_kernels.llvm import builder, float_mode, jit
def compile_accessors(name):
    prototype = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)
    read = lambda b, _: float_mode._Register(b, name).read()
    write = lambda b, value: float_mode._Register(b, name).write(value)
    return [prototype(builder.compile_function(name, 1, f).address) for f in (read, write)]
is_x86 = jit.get_target().is_x86
default, upward, flushing = (0x1F80, 0x5F80, 0x9FC0) if is_x86 else (0, 1 << 22, 1 << 24)
"""
PRINT_HASHES = """
read_mode, write_mode = compile_accessors("mxcsr" if is_x86 else "fpcr")
rng = np.random.default_rng(0)
x = rng.normal(0, 3, (70, 1000))
x[0] *= 1e-40
arrays, tiny = [x.astype(dtype) for dtype in (*"efd", "bfloat16")], np.float32(1e-40)
write_mode(mode := globals()[sys.argv[1]])
import fastact as fa
for a in arrays:
    outputs = [fa.gelu(a), fa.linear(a, 0.3), fa.softplus(a, 1.1), fa.softmax(a[:9], scale=0.7)]
    outputs += [fa.gelu_tanh.grad(a), fa.snake(a), fa.linear(a[1], tiny), fa.step(a), fa.mish(a)]
    print([hashlib.md5(y.tobytes()).hexdigest() for y in outputs])
assert read_mode(0) & ~0x3F == mode  # without the exception flags
"""
pytestmark = pytest.mark.skipif(get_target().instruction_set == "portable", reason="x86 or ARM")


@pytest.mark.platforms
def test_results_are_independent_of_mode_set_before_import(tmp_path):
    # The first run caches bytecode, like an install. Python misparses floats in other modes.
    bytecode = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(tmp_path)}

    def hash_results(mode):
        return run_python(PRELUDE + PRINT_HASHES, mode, FASTACT_NUM_THREADS="2", **bytecode)

    assert hash_results("default") == hash_results("upward") == hash_results("flushing")


@pytest.mark.platforms
def test_exception_flags_are_restored():
    script = """
import fastact as fa
read_flags, write_flags = compile_accessors("mxcsr" if is_x86 else "fpsr")
for shape in [(64,), (7, 33)]:
    x = np.full(shape, 3e38, np.float32)  # overflows
    for call in (lambda: fa.linear(x, 9.1), lambda: fa.softmax(x, scale=9.1)):
        call(), write_flags(default), call()
        assert read_flags(0) == default
"""
    run_python(PRELUDE + script)
