"""The driver that all elementwise kernels share. It handles outer axes, strides, tails and threads.

A kernel accepts only rows of full, contiguous vectors. The driver calls the innermost axis the
columns and the next one the rows, and cuts the iteration space into tiles, one per kernel call. An
operand that is not contiguous within a tile is staged in a small buffer. Every element therefore
passes through the same kernel, and its result does not depend on the layout.
"""

from ...ir.program import Program
from ...llvm.builder import Builder, Int, Variable, native_function
from ...llvm.float_mode import default_float_mode
from ...llvm.structs import Arena, Field, Int64Pointer, Struct
from ...runtime.abi import LaunchLayout
from ...threads import CHUNK_ELEMENTS
from ..codegen.intrinsics import CACHE_LINE_BYTES, emit_store_fence
from ..decompose import decompose_for_cpu
from ..strided_copy import StridedBlock, emit_copy, get_copy_function
from ..thread_pool import emit_parallel_for
from . import interleaving
from .kernel import OperandView, compile_kernel

BUFFER_BYTES = 2**14  # for all operands together; leaves half of an L1 cache for the arrays
MIN_TILE_ELEMENTS = 256  # below this, the overhead of a kernel call dominates
MIN_ALIGNED_COLUMNS = 4096  # from this row length, aligning the output's stores is worthwhile
MIN_NONTEMPORAL_BYTES = 2**25  # an output this large would only evict the whole cache
_UNLIMITED = 2**62


class _KernelInfo(Struct):
    function = Field()
    width = Field()
    input_count = Field()  # also the index of the first output among the operands
    itemsizes = Field(Int64Pointer)
    copy_functions = Field(Int64Pointer)
    capacity = Field()  # of each operand's buffer, in elements
    buffer_bytes = Field()
    max_itemsize = Field()


class _KernelChoice(Struct):
    """The two kernels of a program with groups of interleaved operands."""

    separate = Field(_KernelInfo)
    grouped = Field(_KernelInfo)
    group_starts = Field(Int64Pointer)
    group_count = Field()


class _TaskContext(Struct):
    kernel = Field(_KernelInfo)
    layout = Field(LaunchLayout)  # has at least two outer axes


def compile_program(program: Program, arena: Arena) -> tuple[int, int]:
    """Return the addresses of the launch function and of its first argument."""
    program, groups = decompose_for_cpu(program), interleaving.list_groups(program.operands)
    if len(groups) == len(program.operands):
        return _launch_kernel.address, _create_kernel_info(program, arena).address
    choice = arena.new_struct(
        _KernelChoice, separate=_create_kernel_info(interleaving.remove_groups(program), arena),
        grouped=_create_kernel_info(program, arena), group_count=len(groups),
        group_starts=arena.new_array([*(group.start for group in groups), groups[-1].stop]),
    )  # fmt: skip
    return _launch_either_kernel.address, choice.address


def _create_kernel_info(program: Program, arena: Arena) -> _KernelInfo:
    function, width = compile_kernel(program)
    arena.keep_alive(function)
    operands, input_count = program.operands, len(interleaving.list_groups(program.inputs))
    groups = interleaving.list_groups(operands)
    itemsizes = [len(group) * operands[group.start].dtype.itemsize for group in groups]
    capacity = max(BUFFER_BYTES // (len(itemsizes) * max(itemsizes)) & -width, width)
    kernel: _KernelInfo = arena.new_struct(
        _KernelInfo, function=function.address, width=width, input_count=input_count,
        itemsizes=arena.new_array(itemsizes), capacity=capacity, max_itemsize=max(itemsizes),
        copy_functions=arena.new_array(map(get_copy_function, itemsizes)),
        buffer_bytes=capacity * max(itemsizes),
    )  # fmt: skip
    return kernel


@native_function
def _launch_either_kernel(builder: Builder, choice_address: Int, layout_address: Int) -> Int:
    choice, layout = _KernelChoice(choice_address), LaunchLayout(layout_address)
    groups = choice.group_starts, choice.group_count
    is_interleaved = interleaving.emit_is_interleaved(
        builder, layout, *groups, choice.separate.itemsizes
    )
    with builder.if_then(is_interleaved):
        grouped_layout = interleaving.emit_group_layout(builder, layout, *groups)
        builder.emit_return(_launch_kernel(choice.grouped.address, grouped_layout.address))
    return _launch_kernel(choice.separate.address, layout_address)


@native_function
def _launch_kernel(builder: Builder, kernel_address: Int, layout_address: Int) -> None:
    kernel, layout = _KernelInfo(kernel_address), LaunchLayout(layout_address)
    axes, size = layout.outer, layout.outer_size
    with builder.if_then(axes.axis_count.equals(1)):
        _emit_contiguous_fast_path(builder, kernel, layout)
        axes.reset_axis(1)
        layout.outer_ndim = 2
    # If tiles would be too small, use the longest remaining axis for the rows.
    with builder.if_then(axes.get_axis(0).length * axes.get_axis(1).length < MIN_TILE_ELEMENTS):
        with builder.for_range(2, axes.axis_count) as k:
            with builder.if_then(axes.get_axis(k).length > axes.get_axis(1).length):
                axes.swap_axes(1, k)
    context = _TaskContext.alloca(builder).set(kernel=kernel, layout=layout)
    emit_parallel_for(builder, _run_task.symbol, context.address, size, CHUNK_ELEMENTS)


def _emit_contiguous_fast_path(builder: Builder, kernel: _KernelInfo, layout: LaunchLayout) -> None:
    """If the operands are short and contiguous, run the kernel without tiling and return."""
    size, width, operand_count = layout.outer_size, kernel.width, layout.operand_count
    body_size, views = size & -width, OperandView.alloca(builder, operand_count)

    def call_kernel(columns: Int) -> None:
        with builder.if_then(columns > 0):
            builder.call(kernel.function, views.address, 1, columns, layout.scalars.address, 0)

    def get_tail(k: Int) -> tuple[Int, Int]:
        """Return the address and byte count of operand `k`'s last, partial vector."""
        address = layout.starts[k] + body_size * kernel.itemsizes[k]
        return address, (size - body_size) * kernel.itemsizes[k]

    with builder.breakable_block() as break_if:
        break_if(size >= MIN_ALIGNED_COLUMNS)
        with builder.for_range(0, operand_count) as k:
            stride = layout.outer.get_axis(0).strides[k]
            break_if(stride.not_equals(kernel.itemsizes[k]) & (size > 1))
            views[k].set(start=layout.starts[k], stride=kernel.itemsizes[k], row_stride=0)
        with default_float_mode(builder):
            call_kernel(body_size)
            with builder.if_then(body_size < size):
                buffers = builder.alloca(operand_count * width * kernel.max_itemsize)
                with builder.for_range(0, operand_count) as k:
                    views[k].start = buffer = buffers + k * width * kernel.max_itemsize
                    with builder.if_then(k < kernel.input_count):
                        # Zero the padding, because stale bits could be slow subnormals.
                        builder.memset(buffer, width * kernel.itemsizes[k])
                        builder.memcpy(buffer, *get_tail(k))
                call_kernel(width)
                with builder.for_range(kernel.input_count, operand_count) as k:
                    builder.memcpy(get_tail(k)[0], views[k].start, get_tail(k)[1])
        builder.emit_return(0)


@native_function
def _run_task(builder: Builder, context: Int, start: Int, stop: Int) -> None:
    with default_float_mode(builder):
        _TileEmitter(builder, _TaskContext(context)).emit_range(start, stop)


class _TileEmitter:
    """Splits a range of linear indices into rectangular blocks, and each block into tiles.

    A tile is *packed* if its rows are not full vectors. The kernel then sees them as one long row.
    """

    def __init__(self, builder: Builder, context: _TaskContext) -> None:
        self.builder, self.kernel, self.layout = builder, context.kernel, context.layout
        self.width, self.input_count = self.kernel.width, self.kernel.input_count
        self.itemsizes, self.capacity = self.kernel.itemsizes, self.kernel.capacity
        self.buffer_bytes = self.kernel.buffer_bytes
        axes, self.operand_count = self.layout.outer, self.layout.operand_count
        self.row_length, self.strides = axes.get_axis(0).length, axes.get_axis(0).strides
        self.row_axes = axes.drop_innermost_axis()
        self.row_strides = self.row_axes.get_axis(0).strides
        self.block_starts = Int64Pointer.alloca(builder, self.operand_count)
        self.views = OperandView.alloca(builder, self.operand_count)
        memory = builder.alloca(self.buffer_bytes * self.operand_count + CACHE_LINE_BYTES)
        self.buffers = memory + (CACHE_LINE_BYTES - 1) & -CACHE_LINE_BYTES
        self.prefers_nontemporal = self._should_bypass_cache()

    def _should_bypass_cache(self) -> Int:
        starts, output = self.layout.starts, self.input_count
        is_large = self.layout.outer_size * self.itemsizes[output] >= MIN_NONTEMPORAL_BYTES
        result = Variable(self.builder, is_large)
        # An in-place output is in the cache anyway.
        with self.builder.for_range(0, self.input_count) as k:
            result.set(result & starts[k].not_equals(starts[output]))
        return result.get()

    def _is_broadcast(self, k: Int) -> Int:
        return self.strides[k].equals(0) & (k < self.input_count)

    def _get_address(self, k: Int, row: Int, column: Int) -> Int:
        return self.block_starts[k] + row * self.row_strides[k] + column * self.strides[k]

    def _get_buffer(self, k: Int) -> Int:
        return self.buffers + k * self.buffer_bytes

    def emit_range(self, start: Int, stop: Int) -> None:
        """Each block is a partial row, or consecutive full rows."""
        builder, row_length, cursor = self.builder, self.row_length, Variable(self.builder, start)
        with builder.while_loop(lambda: cursor < stop):
            index, remaining = cursor.get(), stop - cursor
            column, row = index.urem(row_length), Variable(builder, 0)
            with builder.for_range(0, self.operand_count) as k:
                self.block_starts[k] = self.layout.starts[k] + column * self.strides[k]
            with self.row_axes.unravel_index(index.udiv(row_length)) as (axis, coordinate):
                row.set(builder.select(axis.equals(0), coordinate, row))
                with builder.for_range(0, self.operand_count) as k:
                    self.block_starts[k] += coordinate * self.row_axes.get_axis(axis).strides[k]
            columns = builder.min(row_length - column, remaining)
            rows = builder.min(remaining.udiv(row_length), self.row_axes.get_axis(0).length - row)
            rows = builder.select(columns.equals(row_length), rows, 1)
            self._emit_block(rows, columns)
            cursor.set(index + rows * columns)
        with builder.if_then(self.prefers_nontemporal):
            emit_store_fence(builder)

    def _emit_block(self, rows: Int, columns: Int) -> None:
        builder, output = self.builder, self.input_count
        max_rows, max_columns, is_packed = self._choose_tile_shape(rows, columns)
        with builder.for_range(0, rows, max_rows) as row:
            tile_rows, column = builder.min(max_rows, rows - row), Variable(builder, 0)
            # A store across two cache lines costs double, so a short first tile aligns the rest.
            peel_bytes = -self._get_address(output, row, column.get()) & (CACHE_LINE_BYTES - 1)
            peel = peel_bytes.udiv(self.itemsizes[output])
            peel = builder.select(tile_rows.equals(1) & (columns >= MIN_ALIGNED_COLUMNS), peel, 0)
            with builder.while_loop(lambda: column < columns):
                remaining = columns - column
                rounded = builder.min(remaining, max_columns) & ~(self.width - 1)
                count = builder.select((remaining < self.width) | is_packed, remaining, rounded)
                count = builder.select(column < peel, peel, count)
                self._emit_tile(row, column.get(), tile_rows, count)
                column.set(column + count)

    def _choose_tile_shape(self, rows: Int, columns: Int) -> tuple[Int, Int, Int]:
        """Return a tile's maximum row count, its maximum column count, and whether to pack it."""
        builder, width, capacity = self.builder, self.width, self.capacity
        # `is_gapless`: in every operand with contiguous rows, each row starts where the last ends.
        max_columns, is_gapless = Variable(builder, _UNLIMITED), Variable(builder, rows > 1)
        with builder.for_range(0, self.operand_count) as k:
            stride, itemsize = self.strides[k], self.itemsizes[k]
            with builder.if_then(stride.not_equals(itemsize) & ~self._is_broadcast(k)):
                # Stage enough rows of a transposed operand to use whole cache lines.
                is_transposed = self.row_strides[k].equals(itemsize)
                line_elements = builder.to_int(CACHE_LINE_BYTES).udiv(itemsize)
                min_rows = builder.select(is_transposed, line_elements, 1)
                limit = builder.max(capacity.udiv(min_rows), width)
                max_columns.set(builder.min(max_columns.get(), limit))
            has_adjacent_rows = self.row_strides[k].equals(columns * itemsize)
            is_gapless.set(is_gapless.get() & (stride.not_equals(itemsize) | has_adjacent_rows))
        # Every `period` rows add up to full vectors, so gapless operands then need no staging.
        period = width.udiv(builder.min(columns & -columns, width))
        buffer_rows = capacity.udiv(columns)
        periodic_rows = buffer_rows & -period
        is_packed = (columns < width) | (is_gapless.get() & (period > 1) & (periodic_rows > 0))
        # An unpacked row needs buffer space for its strided operands, or else only for its tail.
        is_strided = max_columns < _UNLIMITED
        staged_columns = builder.select(is_strided, builder.min(max_columns.get(), columns), width)
        unpacked_rows = capacity.udiv(staged_columns)
        is_multi_row = is_strided | (columns < MIN_ALIGNED_COLUMNS)
        unpacked_rows = builder.select(is_multi_row, unpacked_rows, 1)
        packed_rows = builder.select(periodic_rows > 0, periodic_rows, buffer_rows)
        return builder.select(is_packed, packed_rows, unpacked_rows), max_columns.get(), is_packed

    def _emit_tile(self, row: Int, column: Int, rows: Int, columns: Int) -> None:
        """Stage the inputs, call the kernel, and copy staged outputs back."""
        builder, size = self.builder, rows * columns
        is_packed = (columns & (self.width - 1)).not_equals(0)
        padded_size = (size + self.width - 1) & ~(self.width - 1)
        is_nontemporal = Variable(builder, self.prefers_nontemporal)
        with builder.for_range(0, self.operand_count) as k:
            address, itemsize = self._get_address(k, row, column), self.itemsizes[k]
            buffer = self._get_buffer(k)
            row_stride = builder.select(rows > 1, self.row_strides[k], columns * itemsize)
            is_dense = padded_size.equals(size) & row_stride.equals(columns * itemsize)
            # `is_direct`: the kernel accesses the operand's own memory, and not its buffer.
            is_direct = (~is_packed | is_dense) & self.strides[k].equals(itemsize)
            is_splat = self._is_broadcast(k) & ~is_packed  # one vector serves a whole row
            staged_columns = builder.select(is_splat, self.width, columns)
            self.views[k].set(
                start=builder.select(is_direct, address, buffer),
                stride=builder.select(is_splat, 0, itemsize),
                row_stride=builder.select(is_direct, row_stride, staged_columns * itemsize),
            )
            with builder.if_then(~is_direct & (k < self.input_count)):
                with builder.if_then(padded_size > size):  # stale bits could be slow subnormals
                    builder.memset(buffer + size * itemsize, (padded_size - size) * itemsize)
                self._copy_tile(k, address, rows, staged_columns, to_buffer=True)
            is_aligned = is_direct & ((address | row_stride) & (CACHE_LINE_BYTES - 1)).equals(0)
            is_nontemporal.set(is_nontemporal.get() & ((k < self.input_count) | is_aligned))
        shape = builder.select(is_packed, 1, rows), builder.select(is_packed, padded_size, columns)
        flag, function = is_nontemporal.zero_extend(), self.kernel.function
        builder.call(function, self.views.address, *shape, self.layout.scalars.address, flag)
        with builder.for_range(self.input_count, self.operand_count) as k:
            with builder.if_then(self.views[k].start.equals(self._get_buffer(k))):
                address = self._get_address(k, row, column)
                self._copy_tile(k, address, rows, columns, to_buffer=False)

    def _copy_tile(self, k: Int, address: Int, rows: Int, columns: Int, to_buffer: bool) -> None:
        itemsize = self.itemsizes[k]
        array = StridedBlock(address, self.strides[k], self.row_strides[k])
        buffer = StridedBlock(self._get_buffer(k), itemsize, columns * itemsize)
        target, source = (buffer, array) if to_buffer else (array, buffer)
        emit_copy(self.kernel.copy_functions[k], target, source, columns, rows)
