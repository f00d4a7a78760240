"""Run a plan's kernels: coalesce each one's axes into a `LaunchLayout`, and call its launcher.

`plan.py` defines the terms. Sets of axes are bit masks.
"""

from typing import Any

from ..llvm.builder import I64, WORD_BYTES, Builder, Int, Variable, native_function
from ..llvm.offset_calculator import OffsetCalculator
from ..llvm.structs import Int64Pointer
from .abi import CallState, LaunchLayout, PackedLaunch, PackedPlan
from .views import emit_chunk_axis

_ALL_UNMASKED = 2**62


def _emit_find_fastest_axis(
    builder: Builder, axes: Int, stride_table: Int64Pointer, operand_count: Any, reference: Int
) -> Int:
    """Return the one of `axes` with the smallest stride in operand `reference`.

    Where that operand is broadcast, the largest stride of any operand counts instead.
    """
    remaining, fastest = Variable(builder, axes), Variable(builder, 0)
    min_stride = Variable(builder, 2**63 - 1)
    with builder.while_loop(lambda: remaining.not_equals(0)):
        axis = remaining.count_trailing_zeros()
        remaining.set(remaining & remaining - 1)
        stride = Variable(builder, abs(Int64Pointer(stride_table[reference])[axis]))
        with builder.for_range(0, builder.select(stride.equals(0), operand_count, 0)) as k:
            stride.set(builder.max(stride, abs(Int64Pointer(stride_table[k])[axis])))
        fastest.set(builder.select(stride <= min_stride, axis, fastest))
        min_stride.set(builder.min(stride, min_stride))
    return fastest.get()


def _emit_coalesce(
    builder: Builder, shape: Int64Pointer, axes: Int, stride_table: Int64Pointer, reference: Int,
    output: OffsetCalculator,
) -> tuple[Int, Int]:  # fmt: skip
    """Write `axes` to `output`, fastest first, merging those that are adjacent in every operand.

    `stride_table` points to each operand's strides. Return the new ndim and the element count.
    """
    remaining, ndim, size = Variable(builder, axes), Variable(builder, 0), Variable(builder, 1)
    operand_count = output.operand_count
    with builder.while_loop(lambda: remaining.not_equals(0)):
        axis = _emit_find_fastest_axis(builder, remaining, stride_table, operand_count, reference)
        remaining.set(remaining & ~(1 << axis))
        previous, current = output.get_axis(builder.max(ndim - 1, 0)), output.get_axis(ndim)
        current.length = length = shape[axis]
        size.set(size * length)
        can_merge = Variable(builder, ndim > 0)
        with builder.for_range(0, operand_count) as k:
            current.strides[k] = stride = Int64Pointer(stride_table[k])[axis]
            can_merge.set(can_merge & stride.equals(previous.strides[k] * previous.length))
        previous.length = previous.length * builder.select(can_merge, length, 1)
        ndim.set(ndim + (~can_merge).zero_extend())
    with builder.if_then(ndim.equals(0)):
        output.reset_axis(0)
    return builder.max(ndim, 1), size.get()


def _emit_launch(builder: Builder, plan: PackedPlan, call: CallState, launch: PackedLaunch) -> None:
    def get_broadcast_axes(index: Int) -> Int:
        return builder.select(index < 0, 0, call.arrays[builder.max(index, 0)].broadcast_axes)

    ndim, shape, kernel = call.ndim, call.shape, launch.program
    array_count = launch.buffer_indices_length
    operand_count = array_count + kernel.is_rowwise  # see `LaunchLayout` for the extra operand
    dims_size = (operand_count + 1) * (ndim + 2)
    starts = Int64Pointer.alloca(builder, (operand_count + 1) * 2 + dims_size * 2 + ndim)
    stride_table = starts.advance(operand_count + 1)
    dims = stride_table.advance(operand_count + 1)
    unmasked_strides = dims.advance(dims_size * 2)
    with builder.for_range(0, array_count) as k:
        index = launch.buffer_indices[k]
        stride_table[k], array = call.get_strides(index), call.arrays[index]
        starts[k] = array.start + launch.chunk_indices[k] * array.chunk_stride

    # With a causal mask, each query sees one key more than the one before, and the last sees all.
    is_causal = plan.is_causal.not_equals(0) & (launch.sum_to < 0)
    non_singleton = Variable(builder, 0)
    with builder.for_range(0, ndim) as axis:
        non_singleton.set(non_singleton | shape[axis].not_equals(1).zero_extend() << axis)
        unmasked_strides[axis] = (is_causal & axis.equals(ndim - 2)).zero_extend()
    stride_table[array_count], starts[array_count] = unmasked_strides, _ALL_UNMASKED
    with builder.if_then(is_causal):
        starts[array_count] = shape[ndim - 1] - shape[ndim - 2] + 1

    skipped_axes = get_broadcast_axes(launch.restrict_to) & ~call.reduction_axes
    skipped_axes |= launch.skips_reduction_axes * call.reduction_axes
    inner_axes = builder.select(
        launch.sum_to < 0,
        kernel.is_rowwise * call.reduction_axes,
        get_broadcast_axes(launch.sum_to),
    )
    layout = LaunchLayout.alloca(builder).set(
        operand_count=operand_count, starts=starts, scalars=call.get_scalars(plan), inner_size=1,
        is_causal=is_causal.zero_extend(), outer_dims=dims, inner_dims=dims.advance(dims_size),
    )  # fmt: skip
    # A run-time loop over the outer and the inner fields, so that its body is compiled once.
    with builder.for_range(0, kernel.is_rowwise + 1) as is_inner:
        offset = LaunchLayout.outer_dims.offset + is_inner * 3 * WORD_BYTES
        fields = Int64Pointer(layout.address + offset)  # dims, ndim, size
        axes = builder.select(is_inner.equals(0), ~inner_axes, inner_axes)
        axes &= non_singleton & ~skipped_axes
        output = OffsetCalculator(fields[0], builder.to_int(0), operand_count)
        fields[1], fields[2] = _emit_coalesce(
            builder, shape, axes, stride_table, kernel.loop_order_operand, output
        )
    # A reduction over an empty axis still writes its result.
    has_outer_work = (layout.outer_size > 0) | kernel.has_column_results.not_equals(0)
    has_inner_work = (layout.inner_size > 0) | kernel.has_row_results.not_equals(0)
    with builder.if_then(has_outer_work & has_inner_work):
        status = builder.call(kernel.launcher, kernel.kernel, layout.address, returns=I64)
        builder.return_if_error(builder.to_int(status))


@native_function
def run_plan(builder: Builder, plan_address: Int, call_address: Int) -> None:
    """Return 0, unless a launcher has set a Python exception.

    `compute_broadcast_strides` must have run for every array.
    """
    plan, call = PackedPlan(plan_address), CallState(call_address)
    with builder.if_then(plan.reduces_chunks.not_equals(0), likely=False):
        emit_chunk_axis(builder, plan, call)
    with builder.for_range(0, plan.launches_length) as k:
        _emit_launch(builder, plan, call, plan.launches[k])
