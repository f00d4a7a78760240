"""Generated code that selects a reduction kernel for a layout, and runs it on the thread pool."""

import numpy as np

from ...ir.program import Program
from ...llvm.builder import Builder, Int, Variable, native_function
from ...llvm.offset_calculator import StridedAxis
from ...llvm.structs import Arena
from ...runtime.abi import NONE, LaunchLayout
from ...threads import CHUNK_ELEMENTS, MIN_PARALLEL_ELEMENTS
from .. import thread_pool
from ..codegen.intrinsics import CACHE_LINE_BYTES
from ..codegen.vectors import REGISTERS_PER_VECTOR
from ..strided_copy import get_copy_function
from .kernel import KernelDescriptor, compile_kernels
from .loops import MAX_CONTIGUOUS_ROW_BYTES, ReductionArguments
from .split_rows import is_narrow, run_split_rows

MAX_PREFETCH_ELEMENTS = 2**14
# The cost model, in fixed point: processing one contiguous vector costs VECTOR_COST.
VECTOR_COST = 2**20
INNER_ROW_COST, CONTIGUOUS_ROW_COST = VECTOR_COST * 3 // 2, VECTOR_COST * 3 // 5  # per row
TAIL_REGISTER_COST = VECTOR_COST // 2
TRANSPOSE_COST, AVX512_FLOAT32_TRANSPOSE_COST = VECTOR_COST // 4, VECTOR_COST * 11 // 20
MIN_GATHER_COST, MAX_GATHER_COST = VECTOR_COST * 3 // 10, VECTOR_COST * 3 // 2
MAX_MODELLED_LENGTH = 2**32  # longer axes would overflow the costs, and not change the choice


def compile_program(program: Program, arena: Arena) -> tuple[int, int]:
    """Return the addresses of the launch function and of its `KernelDescriptor`."""
    kernels = compile_kernels(program)
    arena.keep_alive(kernels)
    itemsizes = [operand.dtype.itemsize for operand in program.operands]
    is_row_value = [0] * len(program.inputs) + [1] * len(program.row_inputs)
    is_row_value += [0] * len(program.results) + [1] * len(program.row_results)
    descriptor = arena.new_struct(
        KernelDescriptor,
        input_count=len(program.inputs) + len(program.row_inputs),
        max_contiguous_length=MAX_CONTIGUOUS_ROW_BYTES
        // np.dtype(program.precision.dtype).itemsize,
        is_row_value=arena.new_array(is_row_value),
        itemsizes=arena.new_array(itemsizes),
        copy_functions=arena.new_array(map(get_copy_function, itemsizes)),
        **{name: getattr(value, "address", value) for name, value in kernels._asdict().items()},
    )
    return _launch.address, descriptor.address


def _estimate_vector_cost(
    kernels: KernelDescriptor, layout: LaunchLayout, lanes: StridedAxis, row: StridedAxis
) -> Int:
    """Include the cost of staging each operand that is not contiguous along `lanes`."""
    builder = layout.address.builder
    total = Variable(builder, VECTOR_COST)
    with builder.for_range(0, layout.operand_count - 1) as k:
        size, lane_stride, row_stride = kernels.itemsizes[k], lanes.strides[k], row.strides[k]
        distance = builder.min(abs(lane_stride), 2 * CACHE_LINE_BYTES)
        gather = distance * (VECTOR_COST // CACHE_LINE_BYTES) + MIN_GATHER_COST
        is_avx512_float32 = size.equals(4) & kernels.width.equals(64)
        transpose = builder.select(is_avx512_float32, AVX512_FLOAT32_TRANSPOSE_COST, TRANSPOSE_COST)
        copy = builder.select(
            row_stride.equals(size), transpose, builder.min(gather, MAX_GATHER_COST)
        )
        total.set(total + builder.select(lane_stride.equals(size) | row_stride.equals(0), 0, copy))
    return total.get()


def _is_contiguous(
    builder: Builder, kernels: KernelDescriptor, arguments: ReductionArguments
) -> Int:
    """Whether `ContiguousLoop` supports the layout."""
    row = arguments.row
    is_short = arguments.segment_count.equals(1) & (row.length <= kernels.max_contiguous_length)
    result = Variable(builder, is_short)
    with builder.for_range(0, arguments.layout.operand_count - 1) as k:
        is_row_value = kernels.is_row_value[k].not_equals(0)
        result.set(result & (is_row_value | row.strides[k].equals(kernels.itemsizes[k])))
    return result.get()


def _select_lane_axis(
    builder: Builder, kernels: KernelDescriptor, layout: LaunchLayout, is_contiguous: Int
) -> Int:
    """Return the outer axis that is cheapest to map to lanes, or NONE if the row is cheaper."""
    row, width = layout.inner.get_axis(0), kernels.width
    length, shift = builder.min(row.length, MAX_MODELLED_LENGTH), width.count_trailing_zeros()
    tail_registers = ((length & width - 1) * REGISTERS_PER_VECTOR + width - 1) >> shift
    quarter_vectors = (length >> shift) * 4 + tail_registers * (
        4 * TAIL_REGISTER_COST // VECTOR_COST
    )
    row_cost = quarter_vectors * _estimate_vector_cost(kernels, layout, row, row) >> 2
    row_cost += builder.select(is_contiguous, CONTIGUOUS_ROW_COST, INNER_ROW_COST)
    best_axis = Variable(builder, NONE)
    best_cost = Variable(builder, row_cost.udiv(builder.max(length, 1)))
    axis_count = builder.select(layout.is_causal.equals(0), layout.outer_ndim, 0)
    with builder.for_range(0, axis_count) as k:
        axis = layout.outer.get_axis(k)
        row_count = builder.min(axis.length, MAX_MODELLED_LENGTH)
        vector_count = row_count + width - 1 >> shift
        tail_cost = builder.select(
            (row_count & width - 1).equals(0), 0, VECTOR_COST // 2
        )  # staging
        vector_cost = _estimate_vector_cost(kernels, layout, axis, row)
        cost = (vector_count * vector_cost + tail_cost).udiv(row_count)
        best_axis.set(builder.select(cost < best_cost, k, best_axis))
        best_cost.set(builder.min(cost, best_cost))
    return best_axis.get()


def _vectorize_axis(builder: Builder, layout: LaunchLayout, axis: Int, width: Int) -> StridedAxis:
    """Move an outer axis innermost, and make it count vectors. Return the original axis."""
    outer = layout.outer
    with builder.for_range(0, axis) as k:
        outer.swap_axes(axis - k, axis - k - 1)
    outer.swap_axes(0, outer.axis_count)
    lanes, innermost = outer.get_axis(outer.axis_count), outer.get_axis(0)
    innermost.length = lanes.length + width - 1 >> width.count_trailing_zeros()
    with builder.for_range(0, layout.operand_count) as k:
        innermost.strides[k] = lanes.strides[k] * width
    return lanes


@native_function
def _launch(builder: Builder, kernels_address: Int, layout_address: Int) -> None:
    kernels, layout = KernelDescriptor(kernels_address), LaunchLayout(layout_address)
    inner, width, row = layout.inner, kernels.width, layout.inner.get_axis(0)
    item_count = Variable(builder, layout.outer_size)
    item_size = Variable(builder, builder.max(layout.inner_size, 1))
    segment_count, lane_axis = Variable(builder, 1), Variable(builder, NONE)
    with builder.for_range(1, inner.axis_count) as k:
        segment_count.set(segment_count * inner.get_axis(k).length)
    arguments = ReductionArguments.alloca(builder).set(
        layout=layout, row=row, segment_count=segment_count, part_count=0, cache=0,
        part_length=row.length, prefetches_next=0,
    )  # fmt: skip
    is_parallel_row = item_count.equals(1) & (item_size >= MIN_PARALLEL_ELEMENTS)
    is_parallel_row &= thread_pool.emit_thread_count(builder) > 1
    should_split = is_parallel_row | is_narrow(builder, kernels, layout)
    with builder.if_then(segment_count.equals(1) & should_split):
        builder.return_if(run_split_rows(kernels_address, arguments.address).not_equals(0), 0)
    is_contiguous = _is_contiguous(builder, kernels, arguments)
    with builder.if_then(item_count > 1):
        lane_axis.set(_select_lane_axis(builder, kernels, layout, is_contiguous))
    with builder.if_then(lane_axis >= 0):
        arguments.lanes = lanes = _vectorize_axis(builder, layout, lane_axis, width)
        item_count.set(item_count.udiv(lanes.length) * layout.outer.get_axis(0).length)
        item_size.set(item_size * width)
    arguments.prefetches_next = (item_size <= MAX_PREFETCH_ELEMENTS).zero_extend()
    inner_kernel = builder.select(is_contiguous, kernels.contiguous, kernels.inner)
    kernel = builder.select(lane_axis < 0, inner_kernel, kernels.outer)
    grain = builder.max(builder.to_int(CHUNK_ELEMENTS).udiv(item_size), 1)
    thread_pool.emit_parallel_for(builder, kernel, arguments.address, item_count, grain)
