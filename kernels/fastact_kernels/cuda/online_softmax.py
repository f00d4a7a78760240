"""Graph rewrites for e^(z − max z) on 16-bit rows: a shorter exponential, and online softmax.

In online softmax, a thread sums a tile's exponentials relative to the tile's own maximum, and
rescales that sum when it finds a higher maximum, so one pass computes both. The tiling affects the
sum's last bit, so row_config.py derives it from the program alone, never from the layout.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from ..composites.rows import EXP_SCALE_LOG2, scaled_exp_shifted
from ..ir.decompose import decompose_graph
from ..ir.graph import DOUBLE, Graph, Node, apply_op, defer_call, fma, maximum, rewrite, toposort
from ..ir.ops import REDUCTIONS, Op
from ..ir.program import Program
from ..ir.reduction_schedule import ReductionPass
from ..math.restricted import LOG2_E, exp_of_difference

# Each function returns 2^shift·e^(z − max z).
_SHIFTS = {exp_of_difference: 0, scaled_exp_shifted: EXP_SCALE_LOG2}
_MIN_ARGUMENT = -200.0  # its exponential is 0 in float32, whatever the shift


class _RescalableSum(NamedTuple):
    """The payload of a ROW_SUM that can be rescaled to a higher maximum."""

    term_at_maximum: float
    shift: int | None  # the other terms are exponentials with this shift; None if they are 0


_MAXIMUM_COUNT = _RescalableSum(1.0, None)  # counts the elements equal to the maximum


def _exp_shifted(z: Node, row_max: Node, shift: int) -> Node:
    """`exp_of_difference` within 2.5 ULP, in about half the instructions."""
    if shift:
        x = maximum(z - row_max, _MIN_ARGUMENT)
        exponent = fma(x, LOG2_E, shift)
        remainder = fma(exponent - shift, -math.log(2), x)
    else:
        # The exponent is biased downwards, so the remainder is positive and saturation keeps it.
        # Saturation replaces the clamp: it turns the NaN from x = −inf into 0.
        x = z - row_max
        exponent = x * (LOG2_E * (1 + 2.0**-22))
        remainder = apply_op(Op.SATURATING_FMA, exponent, -math.log(2), x)
    # The remainder is the exponent's rounding error, so small that e^remainder is 1 + remainder.
    power = apply_op(Op.EXP2, exponent)
    return fma(power, remainder, power)


def _is_element_and_maximum(args: Sequence[Node]) -> bool:
    return len(args) == 2 and args[1].op is Op.ROW_MAX and args[1].args[0] is args[0]


def _get_shift(node: Node) -> int | None:
    """Return `shift` if `node` is 2^shift·e^(z − max z), else None."""
    is_candidate = node.op is Op.DEFERRED and _is_element_and_maximum(node.args)
    return _SHIFTS.get(node.payload) if is_candidate else None


def _classify_sum(term: Node) -> _RescalableSum | None:
    if (shift := _get_shift(term)) is not None:
        return _RescalableSum(2.0**shift, shift)
    if term.op is not Op.WHERE:
        return None
    mask, if_true, if_false = term.args
    is_max = mask.op is Op.EQ and _is_element_and_maximum(mask.args)
    if not is_max or if_true.op is not Op.CONSTANT:
        return None
    shift = _get_shift(if_false)
    if shift is None and not if_false.is_constant(0):
        return None
    return _RescalableSum(if_true.payload, shift)


def use_hardware_exponentials(program: Program) -> Program:
    """Rewrite a traced program's exponentials, and label the sums that can be rescaled."""
    graph = Graph()

    def replace(node: Node, *args: Node) -> Node | None:
        if (shift := _get_shift(node)) is not None:
            return defer_call(partial(_exp_shifted, shift=shift), *args)
        if node.op is Op.ROW_SUM and node.payload and (label := _classify_sum(node.args[0])):
            return graph.node(node.op, args, label)
        return None

    return program.rewrite(lambda roots: rewrite(roots, graph, replace))


def is_fraction_sum(reduction: Node) -> bool:
    """Whether the terms of `reduction` are in [0, 1], and the largest is 1."""
    return reduction.payload in (_MAXIMUM_COUNT, _RescalableSum(1.0, 0))


class Rescaling(NamedTuple):
    """A graph that rescales the second pass's sums to a higher maximum.

    It uses float64, because an increasing row would accumulate float32 rounding errors.
    """

    maximum: Node  # a reduction of the first pass
    inputs: list[Node]  # the old maximum, the new maximum, and the sums relative to the old
    sums: list[Node]  # relative to the new maximum


def find_rescaling(passes: Sequence[ReductionPass]) -> Rescaling | None:
    """Return None unless the first two passes can be merged into an online pass."""
    labels = [node.payload for node in passes[1].reductions] if len(passes) > 1 else []
    if not labels or not all(isinstance(label, _RescalableSum) for label in labels):
        return None
    row_max, *other_maxima = (node for node in toposort(passes[1].terms) if node.op in REDUCTIONS)
    if other_maxima or any(node.op is not Op.ROW_MAX for node in passes[0].reductions):
        return None
    graph = Graph()
    old, new, *sums = inputs = [graph.input(k) for k in range(2 + len(labels))]
    decay, rescaled = defer_call(exp_of_difference, old, new), []
    for total, (term_at_maximum, shift) in zip(sums, labels, strict=True):
        # The elements at the old maximum become ordinary terms.
        gain = (0 if shift is None else 2.0**shift) - term_at_maximum
        if gain and _MAXIMUM_COUNT not in labels:
            return None
        if gain:
            total = fma(sums[labels.index(_MAXIMUM_COUNT)], gain, total)
        rescaled.append(total * decay)
    nodes = decompose_graph([*inputs, *rescaled], DOUBLE)
    return Rescaling(row_max, nodes[: len(inputs)], nodes[len(inputs) :])
