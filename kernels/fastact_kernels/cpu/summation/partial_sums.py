"""Native functions on partial sums: arrays of sums in twice the compute precision.

A partial sum has one float64 component for float32 terms, and two for float64 terms; see
`Accumulator`. The components are separate arrays, `pitch` bytes apart, padded to whole registers.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from ...ir.graph import DOUBLE, SINGLE
from ...ir.program import DType
from ...llvm.builder import WORD_BYTES, Builder, Int, compile_function
from ...llvm.jit import get_target
from ...locking import locked_cache
from ..codegen import storage
from ..codegen.vectors import REGISTERS_PER_VECTOR, VectorEmitter
from ..reduction.accumulator import Accumulator
from ..strided_copy import StridedBlock, emit_copy, get_copy_symbol


def _add_columns(
    vectors: VectorEmitter, dtype: DType, sums: Int, pitch: Int, terms: Int, rows: Int, columns: Int
) -> None:
    """Add the sum of column k of the dense matrix `terms` to `sums[k]`."""
    builder = vectors.builder

    def add(column: Int, mask: object = None) -> None:
        total = Accumulator(vectors)
        total.load(sums + column * WORD_BYTES, pitch)
        with builder.for_range(0, rows) as row:
            address = terms + (row * columns + column) * dtype.itemsize
            total.add(storage.load(vectors, address, dtype, mask))
        total.save(sums + column * WORD_BYTES, pitch)

    tail = columns & -vectors.width
    with builder.for_range(0, tail, vectors.width) as column:
        add(column)
    with builder.if_then(tail < columns):
        add(tail, vectors.mask_first(columns - tail))


def _add_rows(
    vectors: VectorEmitter, dtype: DType, sums: Int, pitch: Int, terms: Int, rows: Int, columns: Int
) -> None:
    """Add the sum of row k of the dense matrix `terms` to `sums[k]`."""
    builder, wide = vectors.builder, vectors.with_width(REGISTERS_PER_VECTOR * vectors.width)
    with builder.for_range(0, rows) as row:
        start, tail = terms + row * columns * dtype.itemsize, columns & -wide.width
        total = Accumulator(vectors)
        with builder.if_then(tail > 0):
            totals = Accumulator(wide)
            with builder.for_range(0, tail, wide.width) as column:
                totals.add(storage.load(wide, start + column * dtype.itemsize, dtype))
            total.assign(totals.fold(vectors.width))
        with builder.for_range(tail, columns, vectors.width) as column:
            mask = vectors.mask_first(columns - column)
            total.add(storage.load(vectors, start + column * dtype.itemsize, dtype, mask))
        total = total.fold(1)
        total.merge_saved(sums + row * WORD_BYTES, pitch)
        total.save(sums + row * WORD_BYTES, pitch)


def _store(
    vectors: VectorEmitter, dtype: DType, sums: Int, pitch: Int, block_bytes: Int,
    block_count: Int, output: Int, stride: Int, count: Int,
) -> None:  # fmt: skip
    """Add the partial sums of all blocks in order, and round them to `output`. Clobbers `sums`."""
    builder = vectors.builder
    with builder.for_range(0, count, vectors.width) as index:
        total = Accumulator(vectors)
        with builder.for_range(0, block_count) as block:
            total.merge_saved(sums + block * block_bytes + index * WORD_BYTES, pitch)
        storage.store(vectors, sums + index * dtype.itemsize, total.emit_result(vectors), dtype)
    zero = builder.to_int(0)
    source = StridedBlock(sums, builder.to_int(dtype.itemsize), zero)
    emit_copy(get_copy_symbol(dtype.itemsize), StridedBlock(output, stride, zero), source, count, 1)


@locked_cache
def _compile(emit: Callable[..., None], compute_dtype: DType, dtype: DType) -> int:
    def emit_body(builder: Builder, *arguments: Int) -> None:
        precision = DOUBLE if compute_dtype.itemsize == 8 else SINGLE
        lanes = get_target().vector_bytes // compute_dtype.itemsize
        emit(VectorEmitter(builder, precision, lanes), dtype, *arguments)

    name = f"{emit.__name__[1:]}_{compute_dtype.name}_{dtype.name}"
    return compile_function(name, emit.__code__.co_argcount - 2, emit_body, cache_key="").address


# Each takes the compute dtype and that of the terms or the output, and returns an address.
get_add_columns_function = partial(_compile, _add_columns)
get_add_rows_function = partial(_compile, _add_rows)
get_store_function = partial(_compile, _store)
