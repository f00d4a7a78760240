"""Replace an expensive composite op by a look-up table in memory, where loads beat arithmetic.

A 16-bit input has only 65,536 values, so its table lists every result. A float32 input selects a
cubic polynomial. Both tables are filled by evaluating the op's own decomposition in float64.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from ...ir.composite import CompositeOp, InterpolationRange
from ...ir.decompose import get_default_composite
from ...ir.graph import HALF, Graph, Node, apply_op, clip, maximum, shift_left, toposort
from ...ir.hoisting import is_hoisted
from ...ir.ops import Op
from ...ir.program import DType, Program
from ...locking import locked_cache
from ..codegen.evaluation import evaluate_float64
from ..codegen.register_tables import ROUNDING_MAGIC
from ..codegen.table_symbols import Table

CUBIC_COUNT = 2**12  # at 16 bytes each, any 16-bit offset is in bounds, even one made from a NaN
FLUSH_THRESHOLD = 2.0**-123  # smaller entries become 0: subnormal operands are very slow on Intel
MIN_TABULATED_OPS = 12


def select_table_composite(program: Program, call: Node) -> CompositeOp:
    """Return the composite op to decompose `call` with: a table look-up, if that is faster."""
    input_dtypes = {operand.node: operand.dtype for operand in program.inputs}
    (op, part), (x, *parameters) = call.payload, call.args
    if op.is_piecewise or part not in ("value", "derivative"):
        return get_default_composite(call)
    if program.precision == HALF and x in input_dtypes and input_dtypes[x].itemsize == 2:
        # A table for each value of a run-time parameter would take unbounded time and memory.
        constants = tuple(node.payload for node in parameters if node.op is Op.CONSTANT)
        if len(constants) == len(parameters) and _count_ops(op, constants) >= MIN_TABULATED_OPS:
            is_output = program.roots == [call]
            entry_dtype = program.results[0].dtype if is_output else np.dtype(np.float32)
            return _tabulate_op(op, constants, input_dtypes[x], entry_dtype)
    # The pipelined loop computes a cubic's argument twice, so the argument must be cheap.
    nodes = toposort([x])
    is_cheap = len(nodes) <= 3 and all(node.op in (Op.INPUT, Op.ADD, Op.MUL) for node in nodes)
    is_cheap &= not any(map(is_hoisted, nodes))  # or hoisting would change the result
    if program.precision != HALF and program.dtype.itemsize < 8 and is_cheap:
        return op if input_dtypes.keys().isdisjoint(nodes) else _interpolate_op(op)
    return get_default_composite(call)


def _count_ops(op: CompositeOp, parameters: tuple[float, ...]) -> int:
    graph = Graph(HALF)
    nodes = toposort([op.value(graph.input("x"), *map(graph.constant, parameters))])
    return sum(bool(node.args) for node in nodes)


def _evaluate_part(op: CompositeOp, part: str, parameters: tuple[float, ...], x: Table) -> Table:
    rounded, function = np.array(parameters, np.float32).tolist(), op.get_function(part)
    return evaluate_float64(lambda node: function(node, *map(node.graph.constant, rounded)), x)


@locked_cache
def _build_entry_table(
    op: CompositeOp, part: str, parameters: tuple[float, ...], dtype: DType, entry_dtype: DType
) -> Table:
    with np.errstate(all="ignore"):
        x = np.arange(2**16, dtype=np.uint16).view(dtype)
        entries = _evaluate_part(op, part, parameters, x).astype(np.float32)
        if entry_dtype.itemsize == 4:
            entries[abs(entries) < FLUSH_THRESHOLD] *= 0  # preserves the sign
        return entries.astype(entry_dtype)


@locked_cache
def _tabulate_op(
    op: CompositeOp, parameters: tuple[float, ...], dtype: DType, entry_dtype: DType
) -> CompositeOp:
    """Return `op` with full tables for an input of the 16-bit `dtype`."""

    def lookup_entry(part: str, x: Node, *_: Node) -> Node:
        table = _build_entry_table(op, part, parameters, dtype, entry_dtype)
        return apply_op(Op.TABLE_ENTRY, x, payload=table)

    value, derivative = partial(lookup_entry, "value"), partial(lookup_entry, "derivative")
    return replace(op, value=value, derivative=derivative)


@locked_cache
def _build_cubic_table(op: CompositeOp, part: str, knots: InterpolationRange) -> Table:
    """For each knot, fit a cubic through four Chebyshev points. The value is fitted as f(x)/x.

    The variable is measured from the previous knot, so that a subnormal x slows down no term.
    """
    offsets = np.polynomial.chebyshev.chebpts1(4) * knots.step / 2
    x = np.arange(knots.low, knots.high + knots.step / 2, knots.step)[:, None] + offsets
    y = _evaluate_part(op, part, (), x) / (x if part == "value" else 1)
    coefficients = np.polynomial.polynomial.polyfit(offsets + knots.step, y.T, 3).T
    coefficients[abs(coefficients[:, 0]) < FLUSH_THRESHOLD] = 0
    table = np.zeros((CUBIC_COUNT, 4), np.float32)
    table[: len(coefficients)] = coefficients
    return table


def _interpolate_part(op: CompositeOp, part: str, knots: InterpolationRange, x: Node) -> Node:
    clamped = clip(x, knots.low, knots.high)
    magic = ROUNDING_MAGIC * knots.step - knots.low
    knot = clamped + magic  # its low bits are the index of the nearest knot
    variable = clamped - (knot - (magic + knots.step))
    table = _build_cubic_table(op, part, knots)
    cubic = apply_op(Op.TABLE_CUBIC, shift_left(knot, 4), variable, payload=table)
    return maximum(x, knots.low) * cubic if part == "value" else cubic


@locked_cache
def _interpolate_op(op: CompositeOp) -> CompositeOp:
    """Return `op` with float32 cubic tables for the parts that have an interpolation range."""
    result = op
    if knots := op.value_range:
        result = replace(result, value=partial(_interpolate_part, op, "value", knots))
    if knots := op.derivative_range:
        result = replace(result, derivative=partial(_interpolate_part, op, "derivative", knots))
    return result
