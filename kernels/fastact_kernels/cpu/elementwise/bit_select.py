"""Run a 16-bit program that only compares and selects, such as ReLU, on raw bit patterns.

This avoids conversions to float32, and fits twice as many elements in a register. A condition on
one input is evaluated for all 65,536 patterns at compile time, and becomes a few range checks.
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from llvmlite import ir

from ...ir.graph import Node, toposort
from ...ir.ops import Op
from ...ir.program import DType, Program
from ...llvm.builder import I1, I16, Builder
from ..codegen.table_symbols import Table
from ..codegen.vectors import ValueMap

MAX_NODES = 100  # each condition costs a millisecond of compile time and a level of recursion
_SIGN_BIT = 2**15
_NUMPY_FUNCTIONS: dict[Op, Callable[..., Any]] = {
    Op.LT: np.less, Op.LE: np.less_equal, Op.EQ: np.equal, Op.ISNAN: np.isnan,
    Op.IS_NEGATIVE: np.signbit, Op.AND: np.logical_and, Op.OR: np.logical_or,
    Op.NOT: np.logical_not, Op.ABS: np.abs, Op.WHERE: np.where,
}  # fmt: skip
_CONDITION_OPS = {*_NUMPY_FUNCTIONS, Op.MIN, Op.MAX, Op.INPUT, Op.CONSTANT}


def _match_select(node: Node) -> tuple[Node, ...] | None:
    """Return `(mask, if_true, if_false)` for a `where`, `minimum` or `maximum` node."""
    if node.op in (Op.MIN, Op.MAX):
        x, bound = node.args
        return bound < x if node.op is Op.MIN else bound > x, bound, x
    return node.args if node.op is Op.WHERE else None


def _flatten_selects(program: Program) -> tuple[list[Node], list[Node]]:
    """Return the masks and the leaves of the select trees at the program's roots."""
    masks, leaves, seen, stack = [], [], set(), program.roots
    while stack:
        if (node := stack.pop()) not in seen:
            seen.add(node)
            if select := _match_select(node):
                masks.append(select[0])
                stack += select[1:]
            else:
                leaves.append(node)
    return masks, leaves


def has_exact_outputs(program: Program) -> bool:
    """Whether every output is an input, a small integer or NaN, and so needs no rounding."""
    inputs = [operand.node for operand in program.inputs]
    return all(
        node in inputs
        or (node.op is Op.CONSTANT and (node.payload in range(-8, 9) or math.isnan(node.payload)))
        for node in _flatten_selects(program)[1]
    )


def _is_unary_condition(mask: Node) -> bool:
    ops = [node.op for node in toposort([mask])]
    return ops.count(Op.INPUT) == 1 and _CONDITION_OPS.issuperset(ops)


def can_select_bits(program: Program) -> bool:
    dtype, nodes = program.dtype, toposort(program.roots)
    return (
        dtype.itemsize == 2
        and all(operand.dtype == dtype and operand.dtype.isnative for operand in program.operands)
        and set(program.scalars).isdisjoint(nodes)
        and len(nodes) <= MAX_NODES
        and has_exact_outputs(program)
        and all(map(_is_unary_condition, _flatten_selects(program)[0]))
    )


def _compute_truth_table(mask: Node, x: Node, dtype: DType) -> Table:
    """Evaluate `mask` with NumPy for every bit pattern of its input `x`."""

    def evaluate_node(node: Node) -> Any:
        if node.op is Op.CONSTANT:
            return np.float32(node.payload)
        if node not in arrays:
            select = _match_select(node)
            op, args = (Op.WHERE, select) if select else (node.op, node.args)
            arrays[node] = _NUMPY_FUNCTIONS[op](*map(evaluate_node, args))
        return arrays[node]

    with np.errstate(all="ignore"):
        arrays = {x: np.arange(2**16, dtype=np.uint16).view(dtype).astype(np.float32)}
        return evaluate_node(mask)


class BitSelectEmitter:
    """Replaces `VectorEmitter` for a program that satisfies `can_select_bits`."""

    def __init__(self, builder: Builder, dtype: DType, width: int) -> None:
        self.ir, self.dtype, self.int_type = builder.ir, dtype, ir.VectorType(I16, width)

    def lower(self, node: Node, values: ValueMap) -> Any:
        if node not in values:
            if select := _match_select(node):
                values[node] = self.ir.select(*(self.lower(arg, values) for arg in select))
            elif node.is_mask:
                (x,) = (leaf for leaf in toposort([node]) if leaf.op is Op.INPUT)
                truth_table = _compute_truth_table(node, x, self.dtype)
                values[node] = self._emit_range_checks(values[x], truth_table)
            else:
                bits = np.array(node.payload).astype(self.dtype).view(np.int16)
                values[node] = self.int_type(int(bits))
        return values[node]

    def _emit_range_checks(self, bits: Any, truth_table: Table) -> Any:
        """Emit one comparison per run of true entries. A run may wrap around the table's end."""
        if np.array_equal(truth_table[:_SIGN_BIT], truth_table[_SIGN_BIT:]):  # sign-independent
            bits = self.ir.and_(bits, self.int_type(_SIGN_BIT - 1))
            truth_table = np.pad(truth_table[:_SIGN_BIT], (0, _SIGN_BIT), "edge")
        checks = []
        for start in np.flatnonzero(truth_table & ~np.roll(truth_table, 1)).tolist():
            length = int(np.roll(truth_table, -start).argmin())
            offset = self.ir.sub(bits, self.int_type(start))
            checks.append(self.ir.icmp_unsigned("<", offset, self.int_type(length)))
        is_always_true = ir.VectorType(I1, self.int_type.count)(int(truth_table.all()))
        return reduce(self.ir.or_, checks, is_always_true)
