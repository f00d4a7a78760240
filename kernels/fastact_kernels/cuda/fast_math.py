"""Decompose a program to primitive operations, using approximate instructions for 16-bit data.

A composite op whose error no later operation can amplify is evaluated to 16-bit precision. Any
other keeps its float32 error bound, because a user's expression may cancel; only its divisions
become cheaper.
"""

from collections.abc import Callable, Sequence
from functools import partial

from ..ir.division import find_invariant_divisions, multiply_by_reciprocals
from ..ir.graph import HALF, SINGLE, Graph, Node, Precision, apply_op, defer_call, rewrite
from ..ir.ops import Op
from ..ir.program import Program
from ..ir.reduction_invariants import ReductionInvariants
from ..ir.sensitivity import find_last_bit_sensitive, find_tolerant_calls, is_composite_call
from ..ir.zero_absorbing import lower_zero_absorbing_branched
from .online_softmax import use_hardware_exponentials

_APPROXIMATE = HALF._replace(hardware_exp2=True, approximate_division=True)


def decompose_program(program: Program) -> Program:
    if program.precision == HALF:
        decomposed = program.decompose(
            _APPROXIMATE, lower_zero_absorbing=lower_zero_absorbing_branched
        )
        return decomposed.rewrite(
            partial(_replace_divisions, uniform=program.find_row_invariants())
        )
    if program.dtype.itemsize == 2:
        program = _multiply_by_reciprocals(program)
        program = use_hardware_exponentials(_select_precisions(program))
    return program.decompose(program.precision, lower_zero_absorbing=lower_zero_absorbing_branched)


def _multiply_by_reciprocals(program: Program) -> Program:
    """Replace every invariant division. Where the last bit matters, refine the product."""
    divisions = set(find_invariant_divisions(program.roots, program.find_row_invariants()))
    sensitive = find_last_bit_sensitive(program.roots)
    return program.rewrite(
        lambda roots: multiply_by_reciprocals(roots, Graph(), divisions, sensitive)
    )


def _select_precisions(program: Program) -> Program:
    """Evaluate each composite op approximately if its consumers tolerate that, else in float32."""
    # A summed gradient's error is counted against the sum of its terms' magnitudes.
    outputs = [operand.node for operand in (*program.results, *program.column_results)]
    outputs += [p.node.args[0] if program.sums_gradients else p.node for p in program.row_results]
    tolerant = find_tolerant_calls(outputs)

    def replace(node: Node, *args: Node) -> Node | None:
        if not is_composite_call(node) or node.payload[0].is_piecewise:
            return None
        composite, part = node.payload
        precision = _APPROXIMATE if node in tolerant else SINGLE
        return defer_call(partial(_decompose_call, composite.get_function(part), precision), *args)

    return program.rewrite(lambda roots: rewrite(roots, Graph(), replace))


def _decompose_call(function: Callable[..., Node], precision: Precision, *args: Node) -> Node:
    """Evaluate `function` in a graph of its own precision, and inline it in the graph of `args`."""
    graph = Graph(precision)
    leaves = [
        graph.constant(arg.payload) if arg.op is Op.CONSTANT else graph.input(k)
        for k, arg in enumerate(args)
    ]
    parameters = ReductionInvariants(range(1, len(args)))
    result = _replace_divisions([graph.constant(function(*leaves))], parameters)
    return rewrite(result, args[0].graph, lambda *_: None, dict(zip(leaves, args, strict=True)))[0]


def _replace_divisions(roots: Sequence[Node], uniform: ReductionInvariants) -> list[Node]:
    """Replace IEEE divisions with reciprocal approximations.

    A composite op keeps a divisor in range if it depends on x, but a parameter has any magnitude.
    """
    is_approximate = roots[0].precision.approximate_division

    def replace(node: Node, *args: Node) -> Node | None:
        if node.op is not Op.DIV or node in uniform or node.args[1].is_constant(1):
            return None
        if node.args[1] in uniform:
            return apply_op(Op.APPROXIMATE_DIV_BY_PARAMETER, *args) if is_approximate else None
        return apply_op(Op.APPROXIMATE_DIV if is_approximate else Op.REFINED_DIV, *args)

    return rewrite(roots, roots[0].graph, replace)
