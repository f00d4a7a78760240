"""Decompose a traced graph's composite ops into primitive operations, and fold constants."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from .composite import CompositeOp
from .graph import Graph, GraphTooLargeError, Node, Precision, rewrite, toposort
from .ops import Op
from .zero_absorbing import ZeroAbsorbingLowering, lower_zero_absorbing_inline

# Maps an `Op.CALL` node to its implementation: its own composite op, or a back end's faster one.
CompositeSelector = Callable[[Node], CompositeOp]
MAX_OPERATIONS = 6000  # this many take several seconds to compile
_FOLDED_OPS = {Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.NEG, Op.ABS, Op.LT, Op.LE, Op.EQ, Op.ISNAN}


def get_default_composite(call: Node) -> CompositeOp:
    composite: CompositeOp = call.payload[0]
    return composite


def merge_value_and_derivative(roots: Sequence[Node]) -> list[Node]:
    """Use `CompositeOp.joint` where an op's value and derivative have the same arguments."""
    calls = {(*node.payload, node.args) for node in toposort(roots) if node.op is Op.CALL}

    def merge(node: Node, *args: Node) -> Node | None:
        if node.op is not Op.CALL:
            return None
        composite, part = node.payload
        pair = {(composite, "value", node.args), (composite, "derivative", node.args)}
        is_paired = (composite, part, node.args) in pair and pair <= calls
        return composite.joint.call(part, *args) if is_paired else None

    return rewrite(roots, roots[0].graph, merge)


def decompose_graph(
    roots: Sequence[Node],
    precision: Precision,
    select_composite: CompositeSelector = get_default_composite,
    lower_zero_absorbing: ZeroAbsorbingLowering = lower_zero_absorbing_inline,
) -> list[Node]:
    """Return the equivalents of `roots` in a new graph of primitive operations."""
    graph = Graph(precision)

    def decompose(node: Node, *args: Node) -> Node | None:
        if len(graph) > MAX_OPERATIONS:
            raise GraphTooLargeError(
                f"the expression takes over {MAX_OPERATIONS} operations; split it into several "
                "fused functions"
            )
        if node.op is Op.CALL:
            return graph.constant(select_composite(node).get_function(node.payload[1])(*args))
        return graph.constant(node.payload(*args)) if node.op is Op.DEFERRED else None

    return _fold_constants(lower_zero_absorbing(rewrite(roots, graph, decompose)), precision)


def _fold_constants(roots: Sequence[Node], precision: Precision) -> list[Node]:
    """Simplify without changing any result's bits, and round constants to the compute dtype."""
    graph, to_float = Graph(precision), np.dtype(precision.dtype).type
    constant_masks: dict[Node, bool] = {}  # `Op.CONSTANT` cannot represent a mask

    def fold(node: Node, *args: Node) -> Node | None:
        op = node.op
        if op is Op.CONSTANT:
            return graph.constant(float(to_float(node.payload)))
        if op in _FOLDED_OPS and all(arg.op is Op.CONSTANT for arg in args):
            value = op.numpy_function(*(to_float(arg.payload) for arg in args))
            if not node.is_mask:
                return graph.constant(float(value))
            constant_masks[graph.node(op, args)] = bool(value)
        elif op is Op.NOT and args[0] in constant_masks:
            constant_masks[graph.node(op, args)] = not constant_masks[args[0]]
        elif op in (Op.AND, Op.OR):
            for mask, other in (args, args[::-1]):
                if mask in constant_masks:
                    return mask if constant_masks[mask] == (op is Op.OR) else other
        elif op in (Op.WHERE, Op.SELECT_UNLIKELY):
            if args[0] in constant_masks or args[1] is args[2]:
                return args[1] if constant_masks.get(args[0]) else args[2]
            return _match_clamp(*args) if op is Op.WHERE else None
        elif op is Op.SELECT_IF_ONE and args[0].op is Op.CONSTANT:
            return args[1] if args[0].is_constant(1) else args[2]
        elif op is Op.MUL:
            return args[0] * args[1]  # drops a factor of 1
        elif op is Op.DIV and args[1].is_constant(1):
            return args[0]
        return None

    with np.errstate(all="ignore"):
        return rewrite(roots, graph, fold)


def _match_clamp(mask: Node, bound: Node, x: Node) -> Node | None:
    """Rewrite where(bound < x, bound, x) as a minimum, a single instruction; likewise a maximum."""
    if mask.op is not Op.LT or bound.op is not Op.CONSTANT:
        return None
    op = {(bound, x): Op.MIN, (x, bound): Op.MAX}.get((mask.args[0], mask.args[1]))
    # A bound of 0 could change the sign of a zero result.
    is_exact = bound.payload != 0 and not math.isnan(bound.payload)
    return x.graph.node(op, (x, bound)) if op and is_exact else None
