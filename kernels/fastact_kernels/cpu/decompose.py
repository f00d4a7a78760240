"""Decompose a program's composite ops into the primitives that are fastest on this CPU."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from ..ir.decompose import CompositeSelector, get_default_composite
from ..ir.graph import HALF, Node, apply_op, rewrite, toposort
from ..ir.ops import Op
from ..ir.program import Program, cache_per_program
from ..ir.zero_absorbing import lower_zero_absorbing_branched
from ..llvm.float_mode import call_in_default_float_mode
from ..llvm.jit import get_target
from ..math.coefficients import EXP2_OF_FRACTION
from ..math.restricted import evaluate_polynomial
from .codegen.piecewise import select_piecewise_composite
from .elementwise.memory_tables import select_table_composite

USE_TABLES = True  # tests and accuracy sweeps clear this to run the default decompositions


def _get_composite_selector(program: Program) -> CompositeSelector:
    # A memory look-up costs the same per element at any vector width, so AVX-512 uses registers.
    if USE_TABLES and get_target().vector_bytes == 64:
        return partial(select_piecewise_composite, program)
    if USE_TABLES and not program.is_rowwise:
        return partial(select_table_composite, program)
    return get_default_composite


def _approximate_on_avx512(dtype: str, node: Node, *args: Node) -> Node | None:
    """A `rewrite` rule for programs whose outputs have the 16-bit `dtype`."""
    if node.op is Op.EXP2:
        fraction = apply_op(Op.FRACTION, *args)
        mantissa = evaluate_polynomial(fraction, (1.0, *EXP2_OF_FRACTION[dtype]))
        return apply_op(Op.SCALE, mantissa, *args)
    # Approximate only divisions after the exponential, which would amplify an earlier error.
    is_bfloat16_division = node.op is Op.DIV and dtype == "bfloat16"
    if is_bfloat16_division and any(arg.op is Op.SCALE for arg in toposort(args[1:])):
        return args[0] * apply_op(Op.RECIPROCAL, args[1])
    return None


@cache_per_program
def decompose_for_cpu(program: Program) -> Program:
    precision, selector = program.precision, _get_composite_selector(program)
    calls = [node for node in toposort(program.roots) if node.op is Op.CALL]
    has_smooth_op = not all(get_default_composite(call).is_piecewise for call in calls)
    if precision == HALF and has_smooth_op and get_target().instruction_set == "AVX-512":
        # The fast exponential and the bfloat16 conversion both flush subnormal float32 results.
        precision, program = HALF._replace(hardware_exp2=True), replace(program, may_flush=True)

    def finalize_roots(roots: Sequence[Node]) -> list[Node]:
        if precision.hardware_exp2:
            rule = partial(_approximate_on_avx512, program.dtype.name)
            roots = rewrite(roots, roots[0].graph, rule)
        return lower_zero_absorbing_branched(roots)

    # Decomposition fills cached tables, which must not depend on this caller's rounding mode.
    decompose = partial(program.decompose, precision, selector, finalize_roots)
    return call_in_default_float_mode(decompose)


def uses_memory_table(program: Program) -> bool:
    nodes = toposort(decompose_for_cpu(program).roots)
    return any(node.op in (Op.TABLE_ENTRY, Op.TABLE_CUBIC) for node in nodes)
