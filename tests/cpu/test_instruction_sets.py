"""Inspect the generated x86 assembly, and rerun accuracy tests for other instruction sets."""

import platform

import pytest

from fastact.costs.measure import INSTRUCTION_SETS
from fastact_kernels.llvm.jit import get_target

from ..support import run_python

pytestmark = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="x86 only")
needs_avx2 = pytest.mark.skipif(get_target().vector_bytes < 32, reason="this CPU has no AVX2")
AVX512 = {"NUMBA_CPU_NAME": "skylake-avx512", "NUMBA_CPU_FEATURES": "+avx512f,+avx512bw,+avx512dq"}

# Compiles kernels without running them, so the target may have features that the host does not.
CHECK_ASSEMBLY = r"""
import re, sys, numpy as np, fastact as fa
from fastact_kernels.cpu.codegen import evaluation

evaluation.evaluate_float64 = lambda function, x: 2 + np.sin(x)  # the original runs compiled code

from fastact.cli.source import get_program
from fastact_kernels.cpu.backend import render_source

register = sys.argv[1]
kernels = [(name, np.float32) for name in fa.names()]
kernels += [(f"{name}.backward", np.float16) for name in ("gelu", "tanh", "relu", "swiglu")]
kernels += [(name, np.float64) for name in ("gelu", "softplus", "mish.grad")]
for name, dtype in kernels:
    assembly = render_source(get_program(name, np.dtype(dtype).name))
    assert f"%{register}" in assembly and (register == "zmm" or "zmm" not in assembly), name
    symbols = set(re.findall(r"(?:call\w*\s+|movabsq\s+\$)([A-Za-z_]\w*)", assembly))
    assert not symbols and "call" not in assembly, (name, symbols)
    if not get_program(name, "float32").is_rowwise:
        # The prologue may use scalar arithmetic, but the loops must use packed instructions.
        loops = assembly[assembly.index("\n.LBB"):]
        scalars = re.findall(r"v(?:add|sub|mul|div|f\w*m\w+)s[sd]\b", loops)
        if name == "snake":  # its range reduction for huge angles is scalar
            assert len(re.findall(rf"vf\w*m\w+ps.*%{register}", loops)) >= 32
        else:
            assert len(scalars) <= 12, name
        assert re.search(rf"(vmov\w+|vcvtps2ph\s+\S+)\s+%{register}\d+, \S*\(", loops), name
    if name in ("sigmoid", "tanh", "silu"):
        assert len(re.findall(rf"vdivp[sd].*%{register}", assembly)) >= 4, name
"""


@pytest.mark.parametrize(
    ("register", "environment"), [("ymm", INSTRUCTION_SETS["AVX2"]), ("zmm", AVX512)]
)
def test_hot_loops_are_vectorised_and_call_no_libm(register, environment):
    run_python(CHECK_ASSEMBLY, register, **environment)


# A renamed test would silently drop out of a `-k` expression, so every keyword must match.
RUN_PYTEST = r"""
import re, sys, pytest

class KeywordCheck:
    @pytest.hookimpl(tryfirst=True)  # before -k deselects
    def pytest_collection_modifyitems(self, items):
        names = " ".join(item.nodeid for item in items)
        for keyword in re.sub(r"\b(and|or|not)\b|[()]", " ", sys.argv[-1]).split():
            assert keyword in names, f"the keyword {keyword!r} matches no test"

sys.exit(pytest.main(sys.argv[1:], plugins=[KeywordCheck()]))
"""


def run_tests(files, selection, setup="", **environment):
    arguments = "-q", "-x", "-p", "no:cacheprovider", *files, "-k", selection
    run_python(setup + RUN_PYTEST, *arguments, **environment)


ELEMENTWISE = "test_value_grad_and_backward and (sigmoid or tanh or gelu or softplus or elu)"
FILES = ["tests/accuracy/test_accuracy.py", "tests/ops/test_rows.py", "tests/cpu/test_layouts.py"]
EDGE_CASES = "(every_width or special_rows or only_the_output or of_position or elementwise_views)"


@needs_avx2
@pytest.mark.skipif(get_target().instruction_set == "AVX2", reason="the whole suite runs with AVX2")
def test_accuracy_with_avx2():
    run_tests(FILES, f"({ELEMENTWISE}) or ({EDGE_CASES} and not 16)", **INSTRUCTION_SETS["AVX2"])


@needs_avx2
def test_accuracy_with_avx512_vector_width():
    """Generate IR with AVX-512's vector width, and compile it for the host."""
    setup = """
from fastact_kernels.llvm import jit
wide = jit.get_target()._replace(vector_bytes=64)
jit.get_target = lambda: wide
"""
    strides = "(test_strides and not 16 and (33 or 65 or 129 or 4099 or too_long))"
    selection = f"{EDGE_CASES} and not 16 and not views or (causal_and_masks and None) or {strides}"
    selection += " or (value_grad and (mish or log_sigmoid or elu) and not 64)"  # register tables
    run_tests([*FILES, "tests/cpu/test_strides.py"], selection, setup)


def test_accuracy_without_fma_or_f16c():
    selection = "(value_grad and (tanh or softplus or identity or linear)) or (infinity and linear)"
    run_tests(
        FILES,
        f"{selection} or (other_parameters and linear) or extreme_logits",
        **INSTRUCTION_SETS["SSE2"],
    )
