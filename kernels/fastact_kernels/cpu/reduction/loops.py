"""Loop emitters for reduction kernels. A row is a set of elements that are reduced together.

- `InnerLoop`: the SIMD lanes hold adjacent elements of one row.
- `ContiguousLoop`: a faster `InnerLoop`, for short contiguous rows.
- `OuterLoop`: each lane holds a different row, which suits short rows and non-final axes.

The first and last *stage* an operand whose lanes are not contiguous: they copy it through scratch
memory, once if the row fits and otherwise chunk by chunk in every pass.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from ...ir.program import Program
from ...llvm.builder import I64, Int, Variable
from ...llvm.offset_calculator import StridedAxis
from ...llvm.structs import Field, Int64Pointer, Struct
from ...runtime.abi import LaunchLayout
from ..codegen import storage
from ..codegen.intrinsics import CACHE_LINE_BYTES, emit_prefetch
from ..codegen.vectors import REGISTERS_PER_VECTOR, VectorEmitter
from ..strided_copy import StridedBlock, emit_copy, get_copy_symbol
from .accumulator import GroupedSum

# The cache holds one value per element between passes, such as softmax's exponentials.
MAX_CACHE_BYTES = 2**20  # a longer row recomputes the value
MIN_CACHE_IN_RESULT_ELEMENTS = 2**16
STACK_ELEMENTS = 1024
MAX_CONTIGUOUS_ROW_BYTES = 2**14  # `ContiguousLoop` allocates its cache on the stack
MAX_BATCH_ROWS = 16
MAX_BATCH_BYTES = 2**13  # of input; a larger batch makes the prefetch bursts too long
VECTORS_PER_GROUP = 4
PARTIAL_BYTES = 128  # of a saved `Accumulator`


class ReductionArguments(Struct):
    """A kernel's arguments. Its work items are rows, vectors of rows, or parts of a split row."""

    layout = Field(LaunchLayout)  # its outer axes count work items
    row = Field(StridedAxis)  # the innermost reduction axis
    segment_count = Field()  # the product of the other reduction axes' lengths
    lanes = Field(StridedAxis)  # the axis that `OuterLoop` maps to lanes
    prefetches_next = Field()  # 1 to prefetch the next work item's inputs
    # For a split row. Threads have no barrier, so each pass is a separate launch, or stage.
    part_count = Field()  # 0 if the row is not split
    part_length = Field()
    stage = Field()
    last_stage = Field(Int64Pointer)  # a stage that leaves work for another one increments this
    partials = Field()  # PARTIAL_BYTES per reduction and part
    cache = Field()  # the row's cache, or 0 if none is shared between stages


class Tile(NamedTuple):
    """One vector of a pass. A mask of None selects every lane."""

    vectors: VectorEmitter
    row_index: Int  # within the segment
    addresses: list[Int]  # one per operand
    cache_address: Int
    visible_mask: Any = None  # lanes that are in bounds and not hidden by a causal mask
    bounds_mask: Any = None


class PassBody(NamedTuple):
    """The loop body of one pass, and the indices of the operands that it reads and writes.

    If `is_ordered`, every loop calls `flush` after elements i, i + r, i + 2r and i + 3r of each
    vector, where r is the lane count of a register. All loops then round the same partial sums, so
    a row's result does not depend on the layout. `grouped_sums` also add those partial sums over
    each aligned group of VECTORS_PER_GROUP whole vectors; a row's tail is a group of its own.
    """

    emit_tile: Callable[[Tile], None]
    reads: Sequence[int]
    writes: Sequence[int]
    flush: Callable[[], None] = lambda: None
    is_ordered: bool = False
    emit_hidden_tile: Callable[[Tile], None] | None = None  # for what a causal mask hides
    prefetches: bool = False
    grouped_sums: Sequence[GroupedSum] = ()


class _Chunk(NamedTuple):
    start: Int
    length: Int
    origins: list[Int]  # each operand's own address
    addresses: list[Int]  # the origins, or the staging buffers


class RowLoop:
    """Base class of the loop emitters. The three `VectorEmitter`s differ only in width."""

    accumulator_vectors: VectorEmitter
    row_vectors: VectorEmitter  # for values that are constant along a row
    lanes_per_element: int
    can_split = False

    def __init__(
        self, vectors: VectorEmitter, program: Program, arguments: ReductionArguments,
        is_ordered: bool,
    ) -> None:  # fmt: skip
        self.vectors, self.builder = vectors, vectors.builder
        self.program, self.arguments = program, arguments
        self.dtypes, layout = [operand.dtype for operand in program.operands], arguments.layout
        count, first_result = len(self.dtypes), len(program.inputs) + len(program.row_inputs)
        self.inputs = range(len(program.inputs))
        self.results = range(first_result, first_result + len(program.results))
        # The layout has one more operand than the program: the row's visible element count.
        self.outer = layout.outer._replace(operand_count=count + 1)
        self.segments = layout.inner._replace(operand_count=count + 1).drop_innermost_axis()
        self.starts, self.scalars = [layout.starts[k] for k in range(count + 1)], layout.scalars
        self.strides = [arguments.row.strides[k] for k in range(count)]
        self.prefetch_offsets = {
            k: self.outer.get_axis(0).strides[k] * arguments.prefetches_next for k in self.inputs
        }
        streamed = slice(-program.accumulator_count or None)  # accumulators stay in the cache
        self.prefetched_operands = [*self.inputs[streamed], *self.results[streamed]]
        self.length = arguments.row.length
        self.register_lanes = vectors.width // REGISTERS_PER_VECTOR
        self.min_chunk_length = vectors.width if is_ordered else self.register_lanes
        self.has_one_segment = arguments.segment_count.equals(1)
        self.caches_in_result = false = self.builder.to_int(0).not_equals(0)
        self.is_split = arguments.part_count > 0 if self.can_split else false
        self.may_cache = ~self.is_split | arguments.cache.not_equals(0)

    def allow_cache_in_result(self) -> None:
        """Allow the result's memory to serve as the cache until the last pass."""

    @contextmanager
    def for_each_item(self, start: Int, stop: Int) -> Iterator[None]:
        """Loop over work items, and set `bases` to each operand's address in the current one."""
        builder, part_length = self.builder, self.arguments.part_length
        with self._allocate_scratch(), builder.for_range(start, stop) as item:
            row = builder.select(self.is_split, 0, item)
            self.bases, innermost_index = self.outer.compute_addresses(row, self.starts)
            self.part = builder.select(self.is_split, item, 0)
            self.part_start = self.part * part_length
            self.part_stop = builder.min(self.part_start + part_length, self.length)
            self._begin_item(innermost_index)
            self._staged_operands: set[int] = set()
            yield

    @contextmanager
    def _allocate_scratch(self) -> Iterator[None]:
        """Allocate a staging buffer per operand, and the cache. They hold a row if `row_fits`."""
        builder, width = self.builder, self.vectors.width
        sizes = [*(dtype.itemsize for dtype in self.dtypes), self.vectors.itemsize]
        required = (self.length * self.lanes_per_element + (width - 1)) & -width
        stack_capacity = max(STACK_ELEMENTS, self.min_chunk_length * self.lanes_per_element)
        can_cache = self.may_cache & ~self.caches_in_result
        can_cache &= required * sizes[-1] <= MAX_CACHE_BYTES
        may_fit = can_cache & self.has_one_segment & ~self.is_split
        self.caches_across_stages = can_cache & self.is_split
        heap = Variable(builder, 0)
        with builder.if_then(may_fit & (required > stack_capacity)):
            heap.set(builder.call("malloc", required * sum(sizes) + CACHE_LINE_BYTES, returns=I64))
        uses_heap = heap.get().not_equals(0)
        capacity = builder.select(uses_heap, required, stack_capacity)
        aligned = (heap.get() + (CACHE_LINE_BYTES - 1)) & -CACHE_LINE_BYTES
        start = builder.select(uses_heap, aligned, builder.alloca(stack_capacity * sum(sizes)))
        *self.staging, cache = (start + capacity * sum(sizes[:k]) for k in range(len(sizes)))
        self.row_fits = may_fit & (required <= capacity)
        self.chunk_length = capacity.udiv(self.lanes_per_element)
        self.has_cache = self.row_fits | self.caches_in_result | self.caches_across_stages
        self.cache = builder.select(self.is_split & self.has_cache, self.arguments.cache, cache)
        yield
        builder.call("free", heap.get())

    @contextmanager
    def _for_each_chunk(self, body: PassBody) -> Iterator[_Chunk]:
        builder = self.builder
        with builder.for_range(0, self.arguments.segment_count) as segment:
            bases, _ = self.segments.compute_addresses(segment, self.bases)
            with builder.for_range(self.part_start, self.part_stop, self.chunk_length) as start:
                length = builder.min(self.part_stop - start, self.chunk_length)
                origins = [bases[k] + start * stride for k, stride in enumerate(self.strides)]
                is_staged = [self._is_staged(k) for k in range(len(origins))]
                for k in body.reads:
                    was_staged = k in self._staged_operands  # by an earlier pass
                    needs_copy = is_staged[k] & ~self.row_fits if was_staged else is_staged[k]
                    with builder.if_then(needs_copy):
                        self._stage(k, origins[k], length, is_load=True)
                options = zip(is_staged, self.staging, origins, strict=True)
                yield _Chunk(start, length, origins, [builder.select(*each) for each in options])
                for k in body.writes:
                    with builder.if_then(is_staged[k]):
                        self._stage(k, origins[k], length, is_load=False)
        self._staged_operands.update(body.reads)

    def _emit_copy(
        self, k: int, operand: StridedBlock, length: Int, line_count: Int | int, is_load: bool
    ) -> None:
        size = self.builder.to_int(self.dtypes[k].itemsize)
        buffer = StridedBlock(self.staging[k], size, size * self.vectors.width)
        target, source = (buffer, operand) if is_load else (operand, buffer)
        emit_copy(get_copy_symbol(self.dtypes[k].itemsize), target, source, length, line_count)

    def _emit_prefetch(self, chunk: _Chunk, index: Int) -> None:
        """Prefetch this work item's results, and the next one's inputs."""
        for k in self.prefetched_operands:
            address = chunk.origins[k] + index * self.strides[k] + self.prefetch_offsets.get(k, 0)
            emit_prefetch(self.builder, address, self.vectors.width * self.dtypes[k].itemsize)

    def _begin_item(self, innermost_index: Int) -> None:
        raise NotImplementedError

    def _is_staged(self, k: int) -> Int:
        raise NotImplementedError

    def _stage(self, k: int, origin: Int, length: Int, is_load: bool) -> None:
        """Copy `length` elements of operand `k`'s rows to its staging buffer, or back."""
        raise NotImplementedError

    def emit_pass(self, body: PassBody) -> None:
        raise NotImplementedError

    def load_row_value(self, k: int) -> Any:
        raise NotImplementedError

    def store_row_value(self, k: int, values: Any) -> None:
        raise NotImplementedError

    def load(self, tile: Tile, k: int) -> Any:
        return storage.load(tile.vectors, tile.addresses[k], self.dtypes[k], tile.visible_mask)

    def load_scalar(self, k: int) -> Any:
        return self.row_vectors.load_parameter(self.scalars.advance(k).address)

    def emit_row_indices(self, tile: Tile) -> Any:
        """Return each lane's index within its row, in the compute type."""
        return self._to_float(tile.vectors, tile.row_index)

    def emit_visible_count(self) -> Any:
        """All lanes have the same count, because causal rows never use `OuterLoop`."""
        return self._to_float(self.row_vectors, self.bases[-1])

    def _to_float(self, vectors: VectorEmitter, integer: Int) -> Any:
        return vectors.splat(self.builder.ir.sitofp(integer.value, vectors.scalar_type))


class InnerLoop(RowLoop):
    lanes_per_element, can_split = 1, True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.accumulator_vectors = self.vectors.with_width(self.register_lanes)
        self.row_vectors = self.vectors.with_width(1)

    def allow_cache_in_result(self) -> None:
        self.caches_in_result = self.has_one_segment & (self.length >= MIN_CACHE_IN_RESULT_ELEMENTS)
        self.caches_in_result &= self.may_cache
        for k in (*self.inputs, *self.results):
            self.caches_in_result &= ~self._is_staged(k)

    def _begin_item(self, innermost_index: Int) -> None:
        self.visible_count = self.length if self.program.masked_value is None else self.bases[-1]

    def _is_staged(self, k: int) -> Int:
        return self.strides[k].not_equals(self.dtypes[k].itemsize)

    def _stage(self, k: int, origin: Int, length: Int, is_load: bool) -> None:
        operand = StridedBlock(origin, self.strides[k], self.builder.to_int(0))
        self._emit_copy(k, operand, length, 1, is_load)

    def emit_pass(self, body: PassBody) -> None:
        """Emit an unmasked loop over whole vectors, then a masked one over single registers."""
        builder, width, lanes = self.builder, self.vectors.width, self.register_lanes
        register = self.accumulator_vectors
        with self._for_each_chunk(body) as chunk:
            offset = builder.select(self.caches_across_stages, chunk.start * register.itemsize, 0)
            scratch = self.cache + offset
            result = chunk.addresses[self.results[0]] if self.results else scratch
            vector_cache = builder.select(self.caches_in_result, result, scratch)

            def create_tile(vectors: VectorEmitter, index: Int, *masks: Any) -> Tile:
                pairs = zip(chunk.addresses, self.dtypes, strict=True)
                addresses = [address + index * dtype.itemsize for address, dtype in pairs]
                # The tail's last register would overrun the result.
                cache = (
                    scratch if vectors is register else vector_cache
                ) + index * vectors.itemsize
                return Tile(vectors, chunk.start + index, addresses, cache, *masks)

            visible = builder.max(builder.min(self.visible_count - chunk.start, chunk.length), 0)
            with self._for_each_vector(visible & -width, body.grouped_sums) as index:
                body.flush()  # for the previous vector, whose latency has elapsed by now
                if body.prefetches:
                    self._emit_prefetch(chunk, index)
                body.emit_tile(create_tile(self.vectors, index))
            body.flush()
            with builder.if_then((visible & (width - 1)) > 0):
                with builder.for_range(visible & -width, visible, lanes) as index:
                    masks = (
                        register.mask_first(visible - index),
                        register.mask_first(chunk.length - index),
                    )
                    body.emit_tile(create_tile(register, index, *masks))
                body.flush()
                for total in body.grouped_sums:
                    total.carry()
                    total.flush_group()
            if body.emit_hidden_tile:
                start = (visible + (lanes - 1)) & -lanes
                tail = builder.max(chunk.length & -lanes, start)
                with builder.for_range(start, tail, lanes) as index:
                    body.emit_hidden_tile(create_tile(register, index))
                with builder.if_then(tail < chunk.length):
                    mask = register.mask_first(chunk.length - tail)
                    body.emit_hidden_tile(create_tile(register, tail, None, mask))

    @contextmanager
    def _for_each_vector(self, length: Int, sums: Sequence[GroupedSum]) -> Iterator[Int]:
        builder, width = self.builder, self.vectors.width
        if not sums:
            with builder.for_range(0, length, width) as index:
                yield index
            return
        with builder.for_range(0, length, VECTORS_PER_GROUP * width) as start:
            stop = builder.min(start + VECTORS_PER_GROUP * width, length)
            with builder.for_range(start, stop, width) as index:
                yield index
                for total in sums:
                    total.carry()
            for total in sums:
                total.flush_group()

    def emit_row_indices(self, tile: Tile) -> Any:
        first = super().emit_row_indices(tile)
        return self.builder.ir.fadd(first, first.type([*map(float, range(tile.vectors.width))]))

    def load_row_value(self, k: int) -> Any:
        return storage.load(self.row_vectors, self.bases[k], self.dtypes[k])

    def store_row_value(self, k: int, values: Any) -> None:
        storage.store(self.row_vectors, self.bases[k], values, self.dtypes[k])


class ContiguousLoop(InnerLoop):
    """`InnerLoop` for contiguous rows of up to MAX_CONTIGUOUS_ROW_BYTES, with identical results.

    Omitting segments, chunks and staging saves about 300 instructions per row. Each pass covers a
    batch of rows, which hides the latency of one row's horizontal reduction behind the next row.
    """

    can_split = False

    def allow_cache_in_result(self) -> None:
        pass

    @contextmanager
    def for_each_item(self, start: Int, stop: Int) -> Iterator[None]:
        builder, row, axis = self.builder, Variable(self.builder, start), self.outer.get_axis(0)
        self.has_cache, self.caches_across_stages = ~self.is_split, self.is_split
        self._batch_cache = builder.alloca(MAX_CONTIGUOUS_ROW_BYTES)
        lanes = self.register_lanes
        self._row_bytes = builder.max((self.length + lanes - 1) & -lanes, 1) * self.vectors.itemsize
        self.strides = [builder.to_int(dtype.itemsize) for dtype in self.dtypes]
        # Weights are the same for every row, so they do not count.
        stream_count = sum(axis.strides[k].not_equals(0).zero_extend() for k in self.inputs)
        batch_bytes = builder.max(builder.to_int(stream_count), 1) * self._row_bytes
        max_rows = builder.to_int(MAX_BATCH_BYTES).udiv(batch_bytes)
        max_rows = builder.max(builder.min(max_rows, MAX_BATCH_ROWS), 1)
        self.prefetch_offsets = {k: each * max_rows for k, each in self.prefetch_offsets.items()}
        self._row_strides = [axis.strides[k] for k in range(len(self.starts))]
        with builder.while_loop(lambda: row < stop):
            self._batch_bases, index = self.outer.compute_addresses(row.get(), self.starts)
            self.row_count = builder.min(builder.min(stop - row, axis.length - index), max_rows)
            yield
            row.set(row + self.row_count)

    @contextmanager
    def for_each_row(self) -> Iterator[Int]:
        with self.builder.for_range(0, self.row_count) as row:
            pairs = zip(self._batch_bases, self._row_strides, strict=True)
            self.bases = [base + row * stride for base, stride in pairs]
            self.cache = self._batch_cache + row * self._row_bytes
            self._begin_item(row)
            yield row

    @contextmanager
    def _for_each_chunk(self, body: PassBody) -> Iterator[_Chunk]:
        yield _Chunk(self.builder.to_int(0), self.length, self.bases[:-1], self.bases[:-1])


class OuterLoop(RowLoop):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.accumulator_vectors = self.row_vectors = self.vectors
        self.lanes_per_element = self.vectors.width
        self.lane_strides = [self.arguments.lanes.strides[k] for k in range(len(self.dtypes))]
        # Inputs that get a fast path for a lane stride of 0, as a weight has.
        self.splat_inputs = [k for k in self.inputs[1:] if self.dtypes[k].kind == "f"]

    def _begin_item(self, innermost_index: Int) -> None:
        builder, width = self.builder, self.vectors.width
        self.row_count = builder.min(self.arguments.lanes.length - innermost_index * width, width)
        # Stale bits in the unused lanes could be subnormal numbers, which are slow.
        with builder.if_then(self.row_count < width):
            count = builder.max(builder.min(self.length, self.chunk_length) * width, width)
            for k in range(self.results.start):
                builder.memset(self.staging[k], count * self.dtypes[k].itemsize)

    def _is_staged(self, k: int) -> Int:
        stride, is_partial = self.lane_strides[k], self.row_count < self.vectors.width
        is_staged = stride.not_equals(self.dtypes[k].itemsize) | is_partial
        return is_staged & stride.not_equals(0) if k in self.splat_inputs else is_staged

    def load(self, tile: Tile, k: int) -> Any:
        load_vector, scalars = partial(super().load, tile, k), self.vectors.with_width(1)
        if k not in self.splat_inputs:
            return load_vector()

        def load_splat() -> Any:
            return self.vectors.splat(storage.load(scalars, tile.addresses[k], self.dtypes[k]))

        return self.builder.if_else(self.lane_strides[k].equals(0), load_splat, load_vector)

    def _stage(self, k: int, origin: Int, length: Int, is_load: bool) -> None:
        operand = StridedBlock(origin, self.lane_strides[k], self.strides[k])
        self._emit_copy(k, operand, self.row_count, length, is_load)

    def emit_pass(self, body: PassBody) -> None:
        builder, width, lanes = self.builder, self.vectors.width, self.register_lanes
        with self._for_each_chunk(body) as chunk:
            strides = [
                builder.select(self._is_staged(k), width * dtype.itemsize, self.strides[k])
                for k, dtype in enumerate(self.dtypes)
            ]

            def emit_element(index: Int) -> None:
                pairs = zip(chunk.addresses, strides, strict=True)
                addresses = [address + index * stride for address, stride in pairs]
                cache = self.cache + index * (width * self.vectors.itemsize)
                body.emit_tile(Tile(self.vectors, chunk.start + index, addresses, cache))
                if body.prefetches:
                    self._emit_prefetch(chunk, index)

            if not body.is_ordered:
                with builder.for_range(0, chunk.length) as index:
                    emit_element(index)
                body.flush()
                return
            with builder.for_range(0, chunk.length, width) as start:
                stop = builder.min(start + width, chunk.length)
                with builder.for_range(start, builder.min(start + lanes, stop)) as first:
                    with builder.for_range(first, stop, lanes) as index:
                        emit_element(index)
                    body.flush()
                    self._carry(body.grouped_sums, chunk.start + start, first - start)

    def _carry(self, sums: Sequence[GroupedSum], position: Int, lane: Int) -> None:
        """Continue the group that `InnerLoop` has in `lane`, for the vector at `position`."""
        width, mask = self.vectors.width, VECTORS_PER_GROUP * self.vectors.width - 1
        is_first = (position & mask).equals(0) | (position + width > self.length)
        is_last = (position + width & mask).equals(0) | (position + 2 * width > self.length)
        for total in sums:
            slots = self.builder.alloca(self.register_lanes * width * self.vectors.itemsize)
            total.carry_interleaved(
                slots + lane * (width * self.vectors.itemsize), is_first, is_last
            )

    def load_row_value(self, k: int) -> Any:
        self._stage(k, self.bases[k], self.builder.to_int(1), is_load=True)
        return storage.load(self.vectors, self.staging[k], self.dtypes[k])

    def store_row_value(self, k: int, values: Any) -> None:
        storage.store(self.vectors, self.staging[k], values, self.dtypes[k])
        self._stage(k, self.bases[k], self.builder.to_int(1), is_load=False)
