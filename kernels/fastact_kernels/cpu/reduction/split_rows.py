"""Split long rows into parts, and launch one stage per pass. See `ReductionArguments`.

This serves two layouts. A single long row is shared among threads. A narrow array, such as shape
(100000, 4) reduced over axis 0, has a few long rows that share cache lines; each part of them is
transposed through a buffer, so that the lines are read once.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from ...llvm.builder import I64, WORD_BYTES, Builder, Int, Variable, native_function
from ...llvm.offset_calculator import StridedAxis
from ...llvm.structs import Field, Int64Pointer, Struct
from ...runtime.abi import LaunchLayout
from ...threads import MIN_PARALLEL_ELEMENTS
from .. import thread_pool
from ..codegen.intrinsics import CACHE_LINE_BYTES
from ..strided_copy import COPY_VECTOR_BYTES, StridedBlock, emit_copy
from .kernel import KernelDescriptor
from .loops import (
    MAX_CACHE_BYTES,
    PARTIAL_BYTES,
    STACK_ELEMENTS,
    VECTORS_PER_GROUP,
    ReductionArguments,
)

MIN_SINGLE_ROW_PART_LENGTH = 2**13
MIN_NARROW_ROW_LENGTH, MIN_NARROW_PART_LENGTH = 2**10, 2**12
MAX_NARROW_PARTS = 128  # every part merges the partial results of all parts


class _SplitContext(Struct):
    """The parts are divided among tasks. Each task has one transpose buffer per operand."""

    kernels = Field(KernelDescriptor)
    arguments = Field(ReductionArguments)
    starts = Field(Int64Pointer)
    batch = Field(StridedAxis)  # the innermost outer axis, whose rows are processed together
    task_count = Field()
    buffers = Field()
    buffer_pitch = Field()  # in elements, between rows
    buffer_bytes = Field()


def _is_transposed(kernels: KernelDescriptor, row: StridedAxis, batch: StridedAxis, k: Int) -> Int:
    is_strided: Int = row.strides[k].not_equals(0) & row.strides[k].not_equals(kernels.itemsizes[k])
    return is_strided & batch.strides[k].equals(kernels.itemsizes[k]) & (batch.length > 1)


def _copy_to_stack(source: Int64Pointer | Struct, size: Int | int) -> Int:
    builder = source.address.builder
    builder.memcpy(copy := builder.alloca(size), source.address, builder.to_int(size))
    return copy


@native_function
def _run_task(builder: Builder, context_address: Int, task: Int) -> None:
    context = _SplitContext(context_address)
    kernels, shared, batch = context.kernels, context.arguments, context.batch
    operand_count, stage = shared.layout.operand_count, shared.stage
    # Private copies, which are redirected to the transpose buffers.
    starts = Int64Pointer(_copy_to_stack(context.starts, operand_count * WORD_BYTES))
    layout = LaunchLayout(_copy_to_stack(shared.layout, LaunchLayout.SIZE)).set(starts=starts)
    row = StridedAxis(_copy_to_stack(shared.row, (operand_count + 1) * WORD_BYTES))
    arguments = ReductionArguments(_copy_to_stack(shared, ReductionArguments.SIZE))
    arguments.set(layout=layout, row=row)

    @contextmanager
    def for_each_transposed(start: Int | int, stop: Int) -> Iterator[tuple[Int, StridedBlock]]:
        """Loop over the transposed operands in a range. Yield the index and the buffer."""
        with builder.for_range(start, stop) as k:
            with builder.if_then(_is_transposed(kernels, shared.row, batch, k)):
                address = context.buffers + (task * operand_count + k) * context.buffer_bytes
                size = kernels.itemsizes[k]
                yield k, StridedBlock(address, size, context.buffer_pitch * size)

    first, last = (
        (index * shared.part_count).udiv(context.task_count) for index in (task, task + 1)
    )
    with builder.for_range(first, last) as part:
        offset = part * shared.part_length
        length = builder.min(shared.part_length, row.length - offset)

        def get_operand(k: Int) -> StridedBlock:
            stride = shared.row.strides[k]
            return StridedBlock(context.starts[k] + offset * stride, stride, batch.strides[k])

        # With one part per task, the buffers still hold the previous stage's inputs.
        is_buffered = (stage > 0) & shared.part_count.equals(context.task_count)
        with builder.if_then(~is_buffered & (stage <= kernels.output_stage)):
            with for_each_transposed(0, kernels.input_count) as (k, buffer):
                emit_copy(kernels.copy_functions[k], buffer, get_operand(k), length, batch.length)
        with builder.for_range(0, batch.length) as index:
            with builder.for_range(0, operand_count - 1) as k:
                starts[k] = context.starts[k] + index * batch.strides[k]
            with for_each_transposed(0, operand_count - 1) as (k, buffer):
                starts[k], row.strides[k] = buffer.get_address(index, -offset), buffer.stride
            row_bytes = shared.part_count * kernels.reduction_count * PARTIAL_BYTES
            arguments.partials = shared.partials + index * row_bytes
            builder.call(kernels.inner, arguments.address, part, part + 1)
        with builder.if_then(stage.equals(kernels.output_stage)):
            with for_each_transposed(kernels.input_count, operand_count - 1) as (k, buffer):
                emit_copy(kernels.copy_functions[k], get_operand(k), buffer, length, batch.length)


@native_function
def _run_tasks(builder: Builder, context_address: Int, start: Int, stop: Int) -> None:
    with builder.for_range(start, stop) as task:
        _run_task(context_address, task)


def is_narrow(builder: Builder, kernels: KernelDescriptor, layout: LaunchLayout) -> Int:
    """Whether a few long rows are interleaved in memory, and transposing them is worthwhile."""
    row, batch = layout.inner.get_axis(0), layout.outer.get_axis(0)
    result = Variable(builder, builder.to_int(0).not_equals(0))
    batch_bytes = batch.length * kernels.itemsizes[0]
    # A scalar transpose is faster only outside the cache. `OuterLoop` wins if its lanes are full.
    is_faster = (batch_bytes >= COPY_VECTOR_BYTES) | (batch_bytes * row.length > MAX_CACHE_BYTES)
    is_faster &= (row.length >= MIN_NARROW_ROW_LENGTH) & (3 * batch.length <= 2 * kernels.width)
    # The rows of a batch must all write their results in the same stage.
    with builder.if_then(is_faster & layout.is_causal.equals(0) & kernels.has_iteration.equals(0)):
        with builder.for_range(0, layout.operand_count - 1) as k:
            result.set(result | _is_transposed(kernels, row, batch, k))
    return result.get()


@native_function
def run_split_rows(builder: Builder, kernels_address: Int, arguments_address: Int) -> Int:
    """Run a single row or a narrow layout. Return 1, or 0 if the allocation fails."""
    kernels, arguments = KernelDescriptor(kernels_address), ReductionArguments(arguments_address)
    layout, length, width = arguments.layout, arguments.row.length, kernels.width
    batch, operand_count = layout.outer.get_axis(0), layout.operand_count
    is_single, thread_count = layout.outer_size.equals(1), thread_pool.emit_thread_count(builder)
    is_parallel = (length * batch.length >= MIN_PARALLEL_ELEMENTS) & (thread_count > 1)
    max_parts = builder.select(
        is_single, length.udiv(MIN_SINGLE_ROW_PART_LENGTH), length.udiv(MIN_NARROW_PART_LENGTH) + 1
    )
    task_count = builder.select(is_parallel, builder.min(thread_count * 2, max_parts), 1)
    fits = length * batch.length * kernels.itemsizes[0] <= task_count * MAX_CACHE_BYTES
    parts = builder.select(is_single | fits, task_count, builder.min(max_parts, MAX_NARROW_PARTS))
    part_length = length.udiv(parts) + VECTORS_PER_GROUP * width & -VECTORS_PER_GROUP * width
    part_count = (length + part_length - 1).udiv(part_length)
    task_count = builder.min(task_count, part_count)

    pitch = part_length | CACHE_LINE_BYTES // 2  # spreads the rows over the cache sets
    buffer_bytes = pitch * batch.length * WORD_BYTES
    cache_bytes = builder.min(length * WORD_BYTES, MAX_CACHE_BYTES) + STACK_ELEMENTS * WORD_BYTES
    scratch_bytes = builder.select(
        is_single, cache_bytes, buffer_bytes * operand_count * task_count
    )
    partials_bytes = batch.length * part_count * kernels.reduction_count * PARTIAL_BYTES
    total_bytes = scratch_bytes + partials_bytes + CACHE_LINE_BYTES
    memory = builder.to_int(builder.call("malloc", total_bytes, returns=I64))
    builder.return_if(memory.equals(0), 0)
    scratch = memory + (CACHE_LINE_BYTES - 1) & -CACHE_LINE_BYTES
    arguments.set(part_count=part_count, part_length=part_length, partials=scratch + scratch_bytes)
    arguments.cache = builder.select(is_single, scratch, 0)
    arguments.last_stage = Int64Pointer.alloca(builder, 1)

    starts, outer = Int64Pointer.alloca(builder, operand_count), layout.outer.drop_innermost_axis()
    context = _SplitContext.alloca(builder).set(
        kernels=kernels, arguments=arguments, starts=starts, batch=batch, task_count=task_count,
        buffers=scratch, buffer_pitch=pitch, buffer_bytes=buffer_bytes,
    )  # fmt: skip
    with builder.for_range(0, layout.outer_size.udiv(batch.length)) as batch_index:
        starts.copy_from(layout.starts, operand_count)
        with outer.unravel_index(batch_index) as (axis, index):
            with builder.for_range(0, operand_count) as k:
                starts[k] += index * outer.get_axis(axis).strides[k]
        arguments.stage = arguments.last_stage[0] = 0
        with builder.while_loop(lambda: arguments.stage <= arguments.last_stage[0]):
            thread_pool.emit_parallel_for(
                builder, _run_tasks.symbol, context.address, task_count, 1
            )
            arguments.stage += 1
    builder.call("free", memory)
    return builder.to_int(1)
