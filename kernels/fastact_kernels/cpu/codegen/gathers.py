"""Gather from the tables of `elementwise/memory_tables.py`, with a separate index for each lane.

These use scalar loads, which are faster than AVX2's gather instructions. Load throughput is the
bottleneck, so each load of indices fetches two.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from ...ir.graph import Node
from ...llvm.builder import I32, Builder, Int
from .table_symbols import Table, get_table_symbol
from .vectors import ValueMap, VectorEmitter

LOOKAHEAD_VECTORS = 2  # must be a power of two
_COEFFICIENTS_TYPE = ir.VectorType(ir.FloatType(), 4)


def gather_entries(
    vectors: VectorEmitter, columns: Sequence[Table], entry_type: Any, index_address: Int,
    order: Sequence[int],
) -> list[Any]:  # fmt: skip
    """Return a vector for each of `columns`, which are one table or two of float32.

    `index_address` points to 16-bit row indices. Lane k uses the index at position `order[k]`.
    """
    builder, indices = vectors.builder, []
    for offset in range(0, 2 * len(order), 4):
        pair = builder.load(index_address + offset, I32).zero_extend()
        indices += [pair & 0xFFFF, pair.lshr(16)]
    table_address, column_count = builder.to_int(get_table_symbol(*columns)), len(columns)
    row_type = entry_type if column_count == 1 else ir.DoubleType()
    rows = ir.VectorType(row_type, len(order))(ir.Undefined)
    for lane, k in enumerate(order):
        address = table_address + indices[k] * (column_count * columns[0].itemsize)
        rows = builder.ir.insert_element(rows, builder.load(address, row_type).value, I32(lane))
    size = len(order) * column_count
    entries = builder.ir.bitcast(rows, ir.VectorType(entry_type, size))
    return [builder.shuffle(range(k, size, column_count), entries) for k in range(column_count)]


@contextmanager
def emit_pipelined_loop(
    vectors: VectorEmitter,
    count: Int,
    cubics: Sequence[Node],
    load_inputs: Callable[[Int], ValueMap],
) -> Iterator[tuple[Int, ValueMap]]:
    """Loop over `count` elements. Yield each vector's index, and the values of `cubics` for it.

    `cubics` are `Op.TABLE_CUBIC` nodes. Their arguments are computed `LOOKAHEAD_VECTORS` iterations
    early and passed through ring buffers, because table offsets that come from a vector register or
    a recent store arrive late enough to stall the CPU.
    """
    builder, width = vectors.builder, vectors.width
    if not cubics:
        with builder.for_range(0, count, width) as index:
            yield index, {}
        return
    distance = LOOKAHEAD_VECTORS * width
    rings = {argument: builder.alloca(4 * distance) for node in cubics for argument in node.args}

    def get_slot_address(argument: Node, index: Int) -> Int:
        return rings[argument] + (index & (distance - 1)) * 4

    def evaluate_cubic(cubic: Node, index: Int) -> Any:
        offset_address, x_address = (get_slot_address(argument, index) for argument in cubic.args)
        table_address = vectors.get_table_address(cubic.payload)
        coefficients = _gather_coefficients(builder, table_address, offset_address, width)
        x = builder.load(x_address, vectors.float_type).value
        return vectors.emit_polynomial(x, coefficients)

    def store_arguments(index: Int, slot: Int) -> None:
        values = load_inputs(index)
        for argument in rings:
            builder.store(get_slot_address(argument, slot), vectors.lower(argument, values))

    with builder.for_range(0, builder.min(count, distance), width) as index:
        store_arguments(index, index)
    with builder.for_range(0, count, width) as index:
        yield index, {node: evaluate_cubic(node, index) for node in cubics}
        store_arguments(builder.min(index + distance, count - width), index)


def _gather_coefficients(
    builder: Builder, table_address: Int, offset_address: Int, width: int
) -> list[Any]:
    """Return four coefficient vectors. Each byte offset is the low half of a 32-bit integer."""
    rows = []
    for lane in range(0, width, 2):
        pair = builder.load(offset_address + 4 * lane)
        for offset in (pair, pair.lshr(32)):
            rows.append(builder.load(table_address + (offset & 0xFFFF), _COEFFICIENTS_TYPE).value)

    def shuffle_groups(a: Any, b: Any, pattern: Sequence[int]) -> Any:
        """Apply `pattern` to each group of four lanes. Indices 4 to 7 select from `b`."""
        lanes = [start + k % 4 + k // 4 * width for start in range(0, width, 4) for k in pattern]
        return builder.shuffle(lanes, a, b)

    # A 4×4 transpose within each group: interleave single lanes, then pairs of lanes.
    a, b, c, d = (builder.concatenate(rows[k::4]) for k in range(4))
    singles, pairs = ((0, 4, 1, 5), (2, 6, 3, 7)), ((0, 1, 4, 5), (2, 3, 6, 7))
    halves = [(shuffle_groups(a, b, pattern), shuffle_groups(c, d, pattern)) for pattern in singles]
    return [shuffle_groups(*half, pattern) for half in halves for pattern in pairs]
