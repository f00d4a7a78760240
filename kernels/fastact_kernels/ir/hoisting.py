"""Find the subexpressions that are worth computing once per element of a broadcast operand.

In `x * exp(alpha)` with one alpha per channel, a small kernel can store `exp(alpha)` in a temporary
for the main kernel to load. The results have the same bits either way.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from .graph import Node, toposort, toposort_through
from .ops import REDUCTIONS, Op
from .reduction_invariants import ReductionInvariants

HOISTED = "hoisted"  # the input label of a hoisted value is (HOISTED, buffer index)
MIN_HOISTED_OPERATIONS = 3  # fewer cheap operations are as fast as another operand's load
_ROW_OPS = (*REDUCTIONS, Op.ROW_INDEX, Op.VISIBLE_COUNT)


def is_hoisted(node: Node) -> bool:
    return node.op is Op.INPUT and isinstance(node.payload, tuple) and node.payload[0] == HOISTED


def _is_expensive(node: Node) -> bool:
    is_smooth_call = node.op is Op.CALL and not node.payload[0].is_piecewise
    return is_smooth_call or node.op in (Op.DIV, Op.DEFERRED)


def find_hoistable(
    roots: Sequence[Node], operands: Collection[Any], scalars: Collection[Any]
) -> list[Node]:
    """Return the maximal expensive expressions of only `operands` and `scalars`, by input label."""
    uniform = ReductionInvariants(scalars)  # kernels already evaluate these outside their loops
    broadcast: set[Node] = set()
    for node in toposort(roots):
        if node.op is Op.INPUT:
            is_broadcast = node.payload in operands or node.payload in scalars
        else:
            is_broadcast = node.op not in _ROW_OPS and broadcast.issuperset(node.args)
        if is_broadcast:
            broadcast.add(node)

    def is_storable(node: Node) -> bool:
        return node in broadcast and not node.is_mask

    def get_fast_path_args(node: Node) -> Sequence[Node]:
        if is_storable(node):
            return ()
        return node.args[:2] if node.op is Op.MUL_ZERO_ABSORBING else node.args

    hoistable = []
    for node in filter(is_storable, toposort_through(roots, get_fast_path_args)):
        operations = [n for n in toposort([node], stop_at=uniform) if n.args and n not in uniform]
        if len(operations) >= MIN_HOISTED_OPERATIONS or any(map(_is_expensive, operations)):
            hoistable.append(node)
    return hoistable
