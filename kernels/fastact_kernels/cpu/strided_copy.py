"""A 2-D strided copy, compiled once per element size.

Kernels read contiguous vectors only. This gathers strided inputs into buffers for them, and
scatters their results back.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from llvmlite import ir

from ..llvm.builder import I1, Builder, Int, Variable, compile_function
from ..llvm.jit import get_target
from ..llvm.symbols import Symbol, define_namespace
from ..locking import locked_cache
from .codegen.intrinsics import CACHE_LINE_BYTES, store_masked

COPY_VECTOR_BYTES = 16
MIN_MEMCPY_BYTES = 256
UNROLL_FACTOR = 8
# The vectorized cases, widest first: the source's stride in elements, and vectors per iteration.
VECTOR_COPIES = (1, 2), (1, 1), (0, 8), (0, 2), (0, 1), (2, 4), (2, 1), (-1, 1)


class StridedBlock(NamedTuple):
    """A 2-D view of memory. Strides are in bytes."""

    start: Int
    stride: Int
    row_stride: Int

    def get_address(self, row: Int, column: Int | int) -> Int:
        return self.start + self.row_stride * row + self.stride * column

    def transpose_if(self, condition: Int) -> StridedBlock:
        return StridedBlock(self.start, *_swap_if(condition, self.stride, self.row_stride))


def _swap_if(condition: Int, a: Int, b: Int) -> tuple[Int, Int]:
    return condition.builder.select(condition, b, a), condition.builder.select(condition, a, b)


def emit_copy(
    function: Int | Symbol, target: StridedBlock, source: StridedBlock, columns: Int,
    rows: Int | int,
) -> None:  # fmt: skip
    """Copy `rows` × `columns` elements. `function` is `get_copy_function`'s or its symbol."""
    columns.builder.call(function, *target, *source, columns, rows)


@locked_cache
def get_copy_function(itemsize: int) -> int:
    """Return the address of the copy function for elements of `itemsize` bytes."""

    def emit_body(builder: Builder, *arguments: Int) -> None:
        target, source = StridedBlock(*arguments[:3]), StridedBlock(*arguments[3:6])
        _CopyEmitter(itemsize, target, source, *arguments[6:]).emit_body()

    return compile_function(f"copy{itemsize}", 8, emit_body, cache_key="").address


_create_symbol = define_namespace("copy", lambda itemsize: get_copy_function(int(itemsize)))


def get_copy_symbol(itemsize: int) -> Symbol:
    return _create_symbol(str(itemsize))


class _CopyEmitter:
    """Emits a chain of special cases, fastest first, that ends in a scalar loop."""

    def __init__(
        self, itemsize: int, target: StridedBlock, source: StridedBlock, columns: Int, rows: Int
    ) -> None:
        self.builder, self.itemsize = columns.builder, itemsize
        self.lanes = max(COPY_VECTOR_BYTES // itemsize, 1)
        self.element_type = ir.IntType(8 * itemsize)
        # Make rows run along the target's contiguous axis, unless they would be too short.
        is_short = (columns < self.lanes) & (columns < rows)
        transpose = is_short | (target.row_stride.equals(itemsize) & (rows >= self.lanes))
        self.target, self.source = target.transpose_if(transpose), source.transpose_if(transpose)
        self.columns, self.rows = _swap_if(transpose, columns, rows)

    def emit_body(self) -> None:
        itemsize, source, columns = self.itemsize, self.source, self.columns
        if itemsize not in (1, 2, 4, 8):  # an element of a group of interleaved operands
            with self._emit_case(
                self.target.stride.equals(itemsize) & source.stride.equals(itemsize)
            ):
                self._emit_memcpy()
            self._emit_scalar_copy()
            return
        with self.builder.if_then(self.target.stride.equals(itemsize) & (columns >= self.lanes)):
            is_long = source.stride.equals(itemsize) & (columns * itemsize >= MIN_MEMCPY_BYTES)
            with self._emit_case(is_long):
                self._emit_memcpy()
            for step, vector_count in VECTOR_COPIES:
                width = vector_count * self.lanes
                with self._emit_case(source.stride.equals(step * itemsize) & (columns >= width)):
                    self._emit_vector_copy(step, width)
            is_transposed = source.row_stride.equals(itemsize) & (self.rows >= self.lanes)
            tile_counts = (4, 2, 1) if get_target().vector_bytes >= 64 else (2, 1)
            for tile_count in tile_counts if itemsize > 1 else ():
                with self._emit_case(is_transposed & (columns >= tile_count * self.lanes)):
                    self._emit_transpose(tile_count)
        if get_target().instruction_set == "AVX-512":  # elsewhere masked stores are slow or absent
            is_interleaved = self.target.stride.equals(2 * itemsize)
            is_interleaved &= source.stride.equals(itemsize)
            with self._emit_case(is_interleaved & (columns * itemsize >= CACHE_LINE_BYTES // 2)):
                self._emit_interleaved_store()
        self._emit_scalar_copy()

    @contextmanager
    def _emit_case(self, condition: Int) -> Iterator[None]:
        """If `condition` is true, run the block and return from the function."""
        with self.builder.if_then(condition):
            yield
            self.builder.emit_return(0)

    @contextmanager
    def _for_each_vector(self, count: Int, width: int) -> Iterator[Int]:
        """Cover `range(count)` with whole vectors. The last may overlap its predecessor."""
        with self.builder.for_range(0, count, width) as index:
            yield self.builder.min(index, count - width)

    def _load_vector(self, address: Int, width: int) -> ir.Value:
        return self.builder.load(address, ir.VectorType(self.element_type, width)).value

    def _emit_memcpy(self) -> None:
        with self.builder.for_range(0, self.rows) as row:
            addresses = self.target.get_address(row, 0), self.source.get_address(row, 0)
            self.builder.memcpy(*addresses, self.columns * self.itemsize)

    def _emit_vector_copy(self, step: int, width: int) -> None:
        """Copy `width` elements at a time from a source whose stride is `step` elements."""
        builder, itemsize = self.builder, self.itemsize
        min_offset = min(0, step * (width - 1))
        lanes = [step * k - min_offset for k in range(width)]
        with builder.for_range(0, self.rows) as row:

            def copy_vector(column: Int, load_width: int) -> None:
                source = self.source.get_address(row, 0) + (column * step + min_offset) * itemsize
                values = self._load_vector(source, load_width)
                target = self.target.get_address(row, 0) + column * itemsize
                builder.store(target, builder.shuffle(lanes, values))

            with builder.for_range(0, self.columns - width, width) as column:
                copy_vector(column, max(1, abs(step) * width))
            # The last vector may overlap its predecessor, and must not read past the last element.
            copy_vector(self.columns - width, max(lanes) + 1)

    def _emit_interleaved_store(self) -> None:
        """Copy a contiguous source to every second element of the target."""
        builder, width = self.builder, CACHE_LINE_BYTES // 2 // self.itemsize
        mask = ir.VectorType(I1, 2 * width)([1, 0] * width)
        with builder.for_range(0, self.rows) as row:
            with self._for_each_vector(self.columns, width) as column:
                values = self._load_vector(self.source.get_address(row, column), width)
                duplicated = builder.shuffle([k // 2 for k in range(2 * width)], values)
                store_masked(builder, self.target.get_address(row, column), duplicated, mask)

    def _emit_transpose(self, tile_count: int) -> None:
        """Transpose `tile_count` square tiles at a time, side by side in the same registers."""
        builder, lanes = self.builder, self.lanes
        half, width = lanes // 2, tile_count * lanes
        # x86's unpack-low and unpack-high shuffles. log2(lanes) rounds of them transpose a tile.
        unpacks = [
            [k - k % lanes + k % lanes // 2 + k % 2 * width + start for k in range(width)]
            for start in (0, half)
        ]
        with self._for_each_vector(self.columns, width) as column:
            with self._for_each_vector(self.rows, lanes) as row:
                source, stride = self.source.get_address(row, column), self.source.stride
                loaded = [self._load_vector(source + stride * k, lanes) for k in range(width)]
                vectors = [builder.concatenate(loaded[k::lanes]) for k in range(lanes)]
                for _ in range(half.bit_length()):
                    pairs = [vectors[k::half] for k in range(half)]
                    vectors = [builder.shuffle(order, *pair) for pair in pairs for order in unpacks]
                for k, values in enumerate(vectors):
                    target = self.target.get_address(row + k, 0) + column * self.itemsize
                    builder.store(target, values)

    def _emit_scalar_copy(self) -> None:
        builder, columns = self.builder, self.columns
        with builder.for_range(0, self.rows) as row:
            target = Variable(builder, self.target.get_address(row, 0))
            source = Variable(builder, self.source.get_address(row, 0))
            loops = (columns.udiv(UNROLL_FACTOR), UNROLL_FACTOR), (columns.urem(UNROLL_FACTOR), 1)
            for trip_count, unroll in loops:
                with builder.for_range(0, trip_count):
                    for k in range(unroll):
                        element = builder.load(source + self.source.stride * k, self.element_type)
                        builder.store(target + self.target.stride * k, element)
                    target.set(target + self.target.stride * unroll)
                    source.set(source + self.source.stride * unroll)
