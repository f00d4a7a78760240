"""Run a program with summed gradients in one pass over its operands, in memory order.

Each gradient is summed over the *summed* axes, and has the *kept* axes. The program is rewritten to
`accumulator += term`, which makes it an ordinary elementwise or reduction kernel. This driver calls
that kernel on one tile (kept × summed elements) at a time:

    kernel ──► accumulators ──────────► partial sums ─────────────► gradient
               one tile, compute type;  one per block of tiles,     the blocks, added in order
               a few terms each         twice the precision

Tiles and blocks depend on the layout alone, so results do not depend on the thread count.
"""

from __future__ import annotations

from dataclasses import replace

from ...ir.graph import Node, fma
from ...ir.ops import Op
from ...ir.program import (
    KernelOperand,
    Program,
    cache_per_program,
    get_compute_dtype,
    intern_program,
)
from ...llvm import cpython_abi
from ...llvm.builder import I64, WORD_BYTES, Builder, Int, Variable, ceil_divide, native_function
from ...llvm.float_mode import default_float_mode
from ...llvm.offset_calculator import OffsetCalculator
from ...llvm.structs import Arena, Field, Int64Pointer, Struct
from ...runtime.abi import NONE, KernelCompiler, LaunchLayout
from ...threads import MIN_PARALLEL_ELEMENTS
from .. import thread_pool
from ..codegen.intrinsics import CACHE_LINE_BYTES
from . import partial_sums

# Terms per accumulator between flushes. n terms add at most (n − 1)/2 ULP of the compute type, and
# the bounds are 8 ULP for elementwise functions and 16 for row functions.
TERMS_PER_FLUSH, TERMS_PER_ROW_FLUSH, TERMS_PER_16_BIT_FLUSH = 8, 16, 64
TILE_ELEMENTS = 2048
TILE_ALIGNMENT = 128  # elements: a multiple of every kernel's vector width
ACCUMULATOR_PADDING_BYTES = 6 * CACHE_LINE_BYTES  # so that accumulators use different cache sets
MIN_SHARED_ROW_ELEMENTS = 256  # see `_Tiling.shares_accumulators`
MAX_SHARED_TILE_ELEMENTS = MIN_PARALLEL_ELEMENTS // 2
MAX_TRANSPOSED_TILE_ELEMENTS = 2**16
MIN_BLOCK_TERMS = 64  # per sum, so that merging the blocks takes a small share of the time
MAX_ITEMS = 64  # more blocks are created only until there are this many work items
MAX_PARTIAL_BYTES = 2**20  # or a thirty-second of the input, if that is more


class _Descriptor(Struct):
    """What the driver needs to know about a program."""

    launch = Field()  # of the rewritten program
    kernel = Field()
    operand_count = Field()  # of the rewritten program
    sources = Field(Int64Pointer)  # per operand: its original index, or ~k for accumulator k
    has_reductions = Field()  # then the kept axis is the row, which a tile must contain whole
    sum_count = Field()
    first_sum = Field()  # the original operand index
    itemsizes = Field(Int64Pointer)  # per original operand; NONE if it has one value per row
    data_itemsize = Field()
    itemsize = Field()  # of the compute type
    terms_per_flush = Field()
    add_columns = Field()
    add_rows = Field()
    store_functions = Field(Int64Pointer)


class _Tiling(Struct):
    """The state of one launch. A work item is one block of one range of kept elements."""

    descriptor = Field(_Descriptor)
    layout = Field(LaunchLayout)
    is_summed_innermost = Field()  # in memory, and so in the accumulators
    kept_length = Field()  # of a tile
    summed_length = Field()
    # 1 if a tile's rows all add to one row of accumulators, which then stays in the L1 cache.
    shares_accumulators = Field()
    kept_tile_count = Field()
    summed_tile_count = Field()
    block_count = Field()
    task_count = Field()
    accumulator_bytes = Field()  # per sum
    pitch = Field()  # bytes per component of a partial sum
    accumulators = Field()  # per task
    partials = Field()  # per work item, or per task if there is only one block

    def get_axes(self) -> tuple[OffsetCalculator, OffsetCalculator]:
        """Return the kept axes and the summed axes."""
        inner, outer, swap = self.layout.inner, self.layout.outer, self.descriptor.has_reductions
        kept, summed = (
            OffsetCalculator(
                *(swap.builder.select(swap > 0, a, b) for a, b in zip(first, second, strict=True))
            )
            for first, second in ((inner, outer), (outer, inner))
        )
        return kept, summed

    @property
    def sum_bytes(self) -> Int:
        return self.pitch * (self.descriptor.itemsize >> 2)

    @property
    def block_bytes(self) -> Int:
        return self.sum_bytes * self.descriptor.sum_count


def get_sums(program: Program) -> tuple[KernelOperand, ...]:
    return program.row_results if program.sums_gradients else program.column_results


def _add_term(accumulator: Node, term: Node) -> Node:
    return fma(term.args[0], term.args[1], accumulator) if term.op is Op.MUL else accumulator + term


@cache_per_program
def rewrite_to_accumulate(program: Program) -> Program:
    """Replace each sum by an extra input and an extra result, which the driver aliases."""
    inputs, results, dtype = [], [], get_compute_dtype(program.dtype)
    for k, (node, *_) in enumerate(get_sums(program)):
        term = node.args[0] if program.sums_gradients else node
        accumulator = node.graph.input(("accumulator", k))
        inputs.append(KernelOperand(accumulator, dtype))
        results.append(KernelOperand(_add_term(accumulator, term), dtype))
    program = replace(
        program, inputs=(*program.inputs, *inputs), results=(*program.results, *results),
        column_results=(), accumulator_count=len(inputs),
    )  # fmt: skip
    if program.sums_gradients:
        program = replace(program, row_results=(), is_rowwise=False, sums_gradients=False)
    return intern_program(program)


def compile_program(
    program: Program, arena: Arena, compile_kernel: KernelCompiler
) -> tuple[int, int]:
    """Return the addresses of the launch function and of its descriptor."""
    rewritten, sums = rewrite_to_accumulate(program), get_sums(program)
    arena.keep_alive(rewritten)
    launch, kernel = compile_kernel(rewritten, arena)
    first_sum, dtype = len(program.operands) - len(sums), get_compute_dtype(program.dtype)
    sources, accumulators = list(range(first_sum)), [~k for k in range(len(sums))]
    for index in (len(program.inputs + program.row_inputs + program.results), len(program.inputs)):
        sources[index:index] = accumulators
    sources += [len(program.operands)] * rewritten.is_rowwise  # the visible element count
    row_values = program.row_inputs + program.row_results
    itemsizes = [NONE if each in row_values else each.dtype.itemsize for each in program.operands]
    terms_per_flush = TERMS_PER_ROW_FLUSH if rewritten.is_rowwise else TERMS_PER_FLUSH
    stores = [partial_sums.get_store_function(dtype, each.dtype) for each in sums]
    descriptor = arena.new_struct(
        _Descriptor, launch=launch, kernel=kernel, operand_count=len(sources),
        sources=arena.new_array(sources), has_reductions=rewritten.is_rowwise,
        sum_count=len(sums), first_sum=first_sum, itemsizes=arena.new_array(itemsizes),
        data_itemsize=program.dtype.itemsize,
        itemsize=dtype.itemsize, store_functions=arena.new_array(stores),
        terms_per_flush=terms_per_flush if dtype == program.dtype else TERMS_PER_16_BIT_FLUSH,
        add_columns=partial_sums.get_add_columns_function(dtype, dtype),
        add_rows=partial_sums.get_add_rows_function(dtype, dtype),
    )  # fmt: skip
    return _launch.address, descriptor.address


def _split_evenly(length: Int) -> Int:
    """Return the length of equal, aligned tiles that cover `length` elements."""
    even = ceil_divide(length, ceil_divide(length, TILE_ELEMENTS))
    return length.builder.min(even + (TILE_ALIGNMENT - 1) & -TILE_ALIGNMENT, length)


def _choose_tile(builder: Builder, tiling: _Tiling) -> None:
    descriptor = tiling.descriptor
    kept, summed = (axes.get_axis(0) for axes in tiling.get_axes())
    kept_length, summed_length = builder.max(kept.length, 1), builder.max(summed.length, 1)
    votes = Variable(builder, 0)  # of the operands that vary along both axes
    is_row_contiguous = Variable(builder, votes.equals(0))
    with builder.for_range(0, descriptor.first_sum) as k:
        along_kept, along_summed = abs(kept.strides[k]), abs(summed.strides[k])
        vote = builder.select(along_summed < along_kept, 1, -1)
        votes.set(votes + builder.select(builder.min(along_kept, along_summed) > 0, vote, 0))
        is_row_contiguous.set(
            is_row_contiguous
            & (kept.strides[k].equals(descriptor.itemsizes[k]) | (descriptor.itemsizes[k] < 0))
        )
    is_summed_innermost = (votes > 0) | kept_length.equals(1)
    has_reductions = descriptor.has_reductions > 0

    def count_lines(capacity: int, line_length: Int, max_count: Int) -> Int:
        return builder.min(builder.max(builder.to_int(capacity).udiv(line_length), 1), max_count)

    with builder.ir.if_else(is_summed_innermost.value) as (summed_innermost, kept_innermost):
        with summed_innermost:
            length = _split_evenly(summed_length)
            # A reduction kernel maps rows to lanes here, so a tile needs whole vectors of rows.
            row_count = count_lines(MAX_TRANSPOSED_TILE_ELEMENTS, kept_length, length)
            row_count = builder.min(row_count, TILE_ALIGNMENT)
            line_count = count_lines(TILE_ELEMENTS, length, kept_length)
            tiling.set(
                kept_length=builder.select(has_reductions, kept_length, line_count),
                summed_length=builder.select(has_reductions, row_count, length),
                shares_accumulators=0,
            )
        with kept_innermost:
            length = builder.select(has_reductions, kept_length, _split_evenly(kept_length))
            # Sharing needs a kernel that takes the rows one by one. Threads would share a larger
            # tile, lanes would span strided rows, and the elementwise driver batches rows' tails.
            shares = (length >= MIN_SHARED_ROW_ELEMENTS) & (length <= TILE_ELEMENTS)
            has_no_tail = (kept_length & TILE_ALIGNMENT - 1).equals(0)
            shares &= builder.select(has_reductions, is_row_contiguous, has_no_tail)
            row_count = count_lines(TILE_ELEMENTS, length, summed_length)
            shared_rows = count_lines(MAX_SHARED_TILE_ELEMENTS, length, descriptor.terms_per_flush)
            tiling.set(
                kept_length=length,
                summed_length=builder.select(shares, shared_rows, row_count),
                shares_accumulators=shares.zero_extend(),
            )
    tiling.is_summed_innermost = is_summed_innermost.zero_extend()


def _count_tiles(axes: OffsetCalculator, size: Int, tile_length: Int) -> Int:
    length = axes.get_axis(0).length
    return size.udiv(size.builder.max(length, 1)) * ceil_divide(length, tile_length)


@native_function
def _launch(builder: Builder, descriptor_address: Int, layout_address: Int) -> None:
    descriptor, layout = _Descriptor(descriptor_address), LaunchLayout(layout_address)
    tiling = _Tiling.alloca(builder).set(descriptor=descriptor, layout=layout)
    _choose_tile(builder, tiling)
    (kept, summed), has_reductions = tiling.get_axes(), descriptor.has_reductions > 0
    kept_size = builder.select(has_reductions, layout.inner_size, layout.outer_size)
    summed_size = builder.select(has_reductions, layout.outer_size, layout.inner_size)
    # Empty rows are one tile too, as they may have row results.
    kept_tile_count = builder.max(_count_tiles(kept, kept_size, tiling.kept_length), 1)
    rows = builder.select(tiling.shares_accumulators > 0, 1, tiling.summed_length)
    accumulator_bytes = rows * tiling.kept_length * descriptor.itemsize
    tiling.set(
        kept_tile_count=kept_tile_count,
        summed_tile_count=_count_tiles(summed, summed_size, tiling.summed_length),
        accumulator_bytes=(accumulator_bytes & -CACHE_LINE_BYTES) + ACCUMULATOR_PADDING_BYTES,
        pitch=(tiling.kept_length + 15 & -16) * WORD_BYTES,
    )

    size = kept_size * summed_size
    budget = builder.max(size * descriptor.data_itemsize >> 5, MAX_PARTIAL_BYTES)
    blocks = builder.min(
        summed_size.udiv(MIN_BLOCK_TERMS), budget.udiv(tiling.block_bytes).udiv(kept_tile_count)
    )
    item_limit = builder.max(builder.min(size.udiv(MIN_PARALLEL_ELEMENTS), MAX_ITEMS), 1)
    tiling.block_count = blocks = builder.max(
        builder.min(blocks, item_limit.udiv(kept_tile_count)), 1
    )
    item_count = blocks * kept_tile_count
    thread_count = builder.select(item_limit > 1, thread_pool.emit_thread_count(builder), 1)
    tiling.task_count = task_count = builder.min(thread_count, item_count)

    partial_bytes = builder.select(blocks > 1, item_count, task_count) * tiling.block_bytes
    total_bytes = partial_bytes + task_count * descriptor.sum_count * tiling.accumulator_bytes
    memory = builder.to_int(builder.call("malloc", total_bytes + CACHE_LINE_BYTES, returns=I64))
    with builder.if_then(memory.equals(0), likely=False):
        state = cpython_abi.call(builder, "PyGILState_Ensure")
        cpython_abi.call(builder, "PyErr_NoMemory")
        cpython_abi.call(builder, "PyGILState_Release", state)
        builder.emit_return(1)
    tiling.partials = partials = memory + (CACHE_LINE_BYTES - 1) & -CACHE_LINE_BYTES
    tiling.accumulators = partials + partial_bytes
    thread_pool.emit_parallel_for(builder, _run_tasks.symbol, tiling.address, task_count, 1)
    with builder.if_then(blocks > 1), default_float_mode(builder):
        with builder.for_range(0, kept_tile_count) as tile:
            _store_sums(tiling.address, tile, partials + tile * blocks * tiling.block_bytes)
    builder.call("free", memory)


def _locate_tile(
    axes: OffsetCalculator, tile: Int, tile_length: Int, bases: Int64Pointer, starts: Int64Pointer
) -> Int:
    """Set `starts` to `bases` plus a tile's offset along `axes`, and return the tile's length."""
    builder, innermost, outer = tile.builder, axes.get_axis(0), axes.drop_innermost_axis()
    tiles_per_line = builder.max(ceil_divide(innermost.length, tile_length), 1)
    offset = tile.urem(tiles_per_line) * tile_length
    with builder.for_range(0, axes.operand_count) as k:
        starts[k] = bases[k] + offset * innermost.strides[k]
    with outer.unravel_index(tile.udiv(tiles_per_line)) as (axis, index):
        with builder.for_range(0, axes.operand_count) as k:
            starts[k] += index * outer.get_axis(axis).strides[k]
    return builder.min(tile_length, innermost.length - offset)


@native_function
def _store_sums(builder: Builder, tiling_address: Int, kept_tile: Int, partials: Int) -> None:
    tiling = _Tiling(tiling_address)
    descriptor, (kept, _) = tiling.descriptor, tiling.get_axes()
    starts = Int64Pointer.alloca(builder, tiling.layout.operand_count)
    length = _locate_tile(kept, kept_tile, tiling.kept_length, tiling.layout.starts, starts)
    with builder.for_range(0, descriptor.sum_count) as k:
        operand = descriptor.first_sum + k
        builder.call(
            descriptor.store_functions[k], partials + k * tiling.sum_bytes, tiling.pitch,
            tiling.block_bytes, tiling.block_count, starts[operand],
            kept.get_axis(0).strides[operand], length,
        )  # fmt: skip


@native_function
def _run_tasks(builder: Builder, tiling_address: Int, start: Int, stop: Int) -> None:
    tiling = _Tiling(tiling_address)
    emitter = _TaskEmitter(builder, tiling, start)
    item_count = tiling.block_count * tiling.kept_tile_count
    first, last = ((task * item_count).udiv(tiling.task_count) for task in (start, stop))
    with default_float_mode(builder), builder.for_range(first, last) as item:
        emitter.emit_item(item)


class _TaskEmitter:
    """Emits the work of one thread, which uses the scratch memory of task number `task`."""

    def __init__(self, builder: Builder, tiling: _Tiling, task: Int) -> None:
        self.builder, self.tiling, self.descriptor = builder, tiling, tiling.descriptor
        self.task, (self.kept, self.summed) = task, tiling.get_axes()
        self.accumulators_size = self.descriptor.sum_count * tiling.accumulator_bytes
        self.accumulators = tiling.accumulators + task * self.accumulators_size
        builder.memset(self.accumulators, self.accumulators_size)
        self.bases, self.starts = (
            Int64Pointer.alloca(builder, tiling.layout.operand_count) for _ in range(2)
        )
        # The tile's layout. A launch function may use one more axis than it is given.
        count = self.descriptor.operand_count
        self.layout = LaunchLayout.alloca(builder).set(
            operand_count=count, starts=Int64Pointer.alloca(builder, count),
            scalars=tiling.layout.scalars, is_causal=tiling.layout.is_causal, inner_ndim=1,
            outer_dims=Int64Pointer.alloca(builder, (count + 1) * 3),
            inner_dims=Int64Pointer.alloca(builder, (count + 1) * 2),
        )  # fmt: skip

    def emit_item(self, item: Int) -> None:
        builder, tiling = self.builder, self.tiling
        kept_tile, block = item.udiv(tiling.block_count), item.urem(tiling.block_count)
        is_only_block = tiling.block_count.equals(1)
        partials = (
            tiling.partials + builder.select(is_only_block, self.task, item) * tiling.block_bytes
        )
        builder.memset(partials, tiling.block_bytes)
        kept_length = _locate_tile(
            self.kept, kept_tile, tiling.kept_length, tiling.layout.starts, self.bases
        )
        terms_per_tile = builder.select(tiling.shares_accumulators > 0, tiling.summed_length, 1)
        tiles_per_flush = self.descriptor.terms_per_flush.udiv(terms_per_tile)
        first, last = (
            (k * tiling.summed_tile_count).udiv(tiling.block_count) for k in (block, block + 1)
        )
        with builder.for_range(first, last, tiles_per_flush) as start:
            with builder.for_range(start, builder.min(start + tiles_per_flush, last)) as tile:
                length = _locate_tile(
                    self.summed, tile, tiling.summed_length, self.bases, self.starts
                )
                self._emit_tile(kept_length, length)
            self._emit_flush(partials, kept_length)
        with builder.if_then(is_only_block):
            _store_sums(tiling.address, kept_tile, partials)

    def _emit_tile(self, kept_length: Int, summed_length: Int) -> None:
        builder, tiling, layout, descriptor = (
            self.builder,
            self.tiling,
            self.layout,
            self.descriptor,
        )
        is_summed_innermost, itemsize = tiling.is_summed_innermost > 0, descriptor.itemsize
        has_reductions = descriptor.has_reductions > 0
        # A reduction has one outer axis and one inner. An elementwise kernel has two outer axes.
        kept, summed = (layout.outer.get_axis(0) for _ in range(2))
        is_summed_first = has_reductions | is_summed_innermost
        second = builder.select(has_reductions, layout.inner_dims, layout.outer.get_axis(1).address)
        kept.address = builder.select(is_summed_first, second, layout.outer_dims)
        summed.address = builder.select(is_summed_first, layout.outer_dims, second)
        kept.length, summed.length = kept_length, summed_length
        layout.set(
            outer_ndim=builder.select(has_reductions, 1, 2), inner_size=kept_length,
            outer_size=summed_length * builder.select(has_reductions, 1, kept_length),
        )  # fmt: skip
        row_bytes = builder.select(tiling.shares_accumulators > 0, 0, kept_length * itemsize)
        with builder.for_range(0, descriptor.operand_count) as k:
            source = descriptor.sources[k]
            with builder.ir.if_else((source < 0).value) as (accumulator, original):
                with accumulator:
                    layout.starts[k] = self.accumulators + ~source * tiling.accumulator_bytes
                    kept.strides[k] = itemsize * builder.select(
                        is_summed_innermost, tiling.summed_length, 1
                    )
                    summed.strides[k] = builder.select(is_summed_innermost, itemsize, row_bytes)
                with original:
                    layout.starts[k] = self.starts[source]
                    kept.strides[k] = self.kept.get_axis(0).strides[source]
                    summed.strides[k] = self.summed.get_axis(0).strides[source]
        builder.call(descriptor.launch, descriptor.kernel, layout.address)

    def _emit_flush(self, partials: Int, kept_length: Int) -> None:
        """Add the accumulators to the partial sums, and clear them."""
        builder, tiling, descriptor = self.builder, self.tiling, self.descriptor
        summed_length = builder.select(tiling.shares_accumulators > 0, 1, tiling.summed_length)
        by_rows = descriptor.add_rows, kept_length, summed_length
        by_columns = descriptor.add_columns, summed_length, kept_length
        add, *shape = (
            builder.select(tiling.is_summed_innermost > 0, *options)
            for options in zip(by_rows, by_columns, strict=True)
        )
        with builder.for_range(0, descriptor.sum_count) as k:
            terms = self.accumulators + k * tiling.accumulator_bytes
            builder.call(add, partials + k * tiling.sum_bytes, tiling.pitch, terms, *shape)
        builder.memset(self.accumulators, self.accumulators_size)
