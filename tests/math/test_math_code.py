"""The math functions' generated code: its operation count, and that every target can run it."""

import platform

import numpy as np
import pytest
import scipy.special

import fastact as fa
from fastact.accuracy.cases import build_fused_cases
from fastact.accuracy.sweep import find_worst_error
from fastact.costs.measure import INSTRUCTION_SETS
from fastact_kernels.composites.mathematical import EXP, LOG, SIN
from fastact_kernels.composites.self_gated import GELU_TANH, SILU
from fastact_kernels.composites.sigmoidal import SIGMOID, TANH
from fastact_kernels.cuda.renderer import render_statements
from fastact_kernels.ir.graph import SINGLE, Graph, apply_op
from fastact_kernels.ir.ops import Op

from ..support import run_python


def count_fast_path_operations(*roots):
    """Count the operations outside unlikely branches. Negation is free, as part of an fma."""
    seen, pending = set(), list(roots)
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += node.args[::2] if node.op is Op.SELECT_UNLIKELY else node.args
    return sum(bool(node.args) and node.op not in (Op.NEG, Op.SELECT_UNLIKELY) for node in seen)


@pytest.mark.parametrize(
    ("composite", "value_limit", "joint_limit"), [(EXP, 13, 13), (LOG, 17, 20), (SIN, 20, 25)]
)
def test_fast_path_operation_count(composite, value_limit, joint_limit):
    x = Graph(SINGLE).input("x")
    assert count_fast_path_operations(composite.value(x)) <= value_limit
    assert count_fast_path_operations(composite.value(x), composite.derivative(x)) <= joint_limit


@pytest.mark.parametrize("composite", [SIGMOID, TANH, SILU, GELU_TANH], ids=lambda op: op.name)
def test_value_with_derivative_costs_little_more_than_one_of_them(composite):
    x = Graph(SINGLE).input("x")
    slower = max(
        count_fast_path_operations(composite.value(x)),
        count_fast_path_operations(composite.derivative(x)),
    )
    assert count_fast_path_operations(*composite.value_and_derivative(x)) <= 1.4 * slower


def test_xlogy_keeps_its_pole_and_its_reference():
    """Its composite op has the arguments swapped, which autodiff and the reference must follow."""
    function = fa.fuse(lambda a, b: fa.sigmoid(scipy.special.xlogy(a, b)))
    a, b = np.float32([[1, -1.5, 3], [0, 0.25, 2]])
    assert np.isnan(function.backward(np.ones_like(a), a, b)[1][0])  # σ′ is 0, but not ∂/∂b
    errors = [find_worst_error(case, a[1:], b[1:]).error for case in build_fused_cases(function)]
    assert len(errors) == 3 and max(errors) < 16


def test_cuda_reduces_huge_angles_behind_a_branch():
    x = Graph(SINGLE).input("x")
    lines = render_statements({"y": SIN.value(x)}, {x: "x"})
    lookups = [line for line in lines if "[int(" in line]
    assert lookups and all(line.startswith("    ") for line in lookups)


def test_cuda_reports_an_unsupported_operation():
    x = Graph(SINGLE).input("x")
    with pytest.raises(
        NotImplementedError, match="CUDA back end lacks the operation 'table_cubic'"
    ):
        render_statements({"y": apply_op(Op.TABLE_CUBIC, x, x)}, {x: "x"})


CACHED_CALLER = """
import numba, numpy as np
import fastact

@numba.njit(cache=True)
def caller(x):
    return fastact.snake.grad(x, 0.5)

for x in (1.0, -1e22, 1e300):
    assert abs(caller(x) - 1 - np.sin(x)) < 1e-15
print(len(caller.stats.cache_hits))
"""


def test_payne_hanek_table_works_with_numba_disk_cache(tmp_path):
    script = tmp_path / "caller.py"
    script.write_text(CACHED_CALLER)
    run = f"import runpy; runpy.run_path({str(script)!r}, run_name='__main__')"
    assert [run_python(run).strip() for _ in range(2)] == ["0", "1"]


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="x86 only")
def test_without_rounding_instructions():
    selection = "quarter_turn and sin or exact and float32"
    code = "import sys, pytest; sys.exit(pytest.main(sys.argv[1:]))"
    options = "-q", "-p", "no:cacheprovider", "tests/math/test_math.py", "-k", selection
    run_python(code, *options, **INSTRUCTION_SETS["SSE2"])
