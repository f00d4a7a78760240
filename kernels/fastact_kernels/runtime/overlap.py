"""A fast, conservative test of whether an output overlaps another operand in memory.

It may report an overlap where there is none. Python then repeats the test exactly.
"""

from ..llvm.builder import Builder, Int, Variable, native_function
from .abi import NONE, CallState, PackedPlan
from .plan import OperandFlags

_NO_PERIOD = 2**62


def _emit_extent(
    builder: Builder, plan: PackedPlan, call: CallState, index: Int, period: Int
) -> tuple[Int, Int]:
    """Return an array's lowest address and byte span, ignoring strides that `period` divides."""
    array = call.arrays[index]
    low, size = Variable(builder, array.start), Variable(builder, plan.buffers[index].itemsize)
    with builder.for_range(0, array.ndim) as axis:
        stride = array.strides[axis]
        span = Variable(builder, builder.max(array.shape[axis] - 1, 0) * stride)
        with builder.if_then(abs(stride) >= period):
            span.set(builder.select(abs(stride).urem(period).equals(0), 0, span))
        low.set(low + builder.min(span, 0))
        size.set(size + abs(span))
    return low.get(), size.get()


def _emit_is_same_view(builder: Builder, plan: PackedPlan, call: CallState, j: Int, k: Int) -> Int:
    """Return whether arrays `j` and `k` map every index to the same bytes."""
    is_same = Variable(builder, call.arrays[j].start.equals(call.arrays[k].start))
    is_same.set(is_same & plan.buffers[j].itemsize.equals(plan.buffers[k].itemsize))
    with builder.for_range(0, builder.select(is_same, call.ndim, 0)) as axis:
        is_same.set(is_same & call.get_strides(j)[axis].equals(call.get_strides(k)[axis]))
    is_same.set(is_same & plan.buffers[j].chunk_count.equals(plan.buffers[k].chunk_count))
    return is_same & call.arrays[j].chunk_stride.equals(call.arrays[k].chunk_stride)


@native_function
def find_overlapping_array(builder: Builder, plan_address: Int, call_address: Int, k: Int) -> Int:
    """Return the index of an earlier array that output `k` may overlap, or `NONE`."""
    plan, call = PackedPlan(plan_address), CallState(call_address)
    with builder.for_range(0, k) as j, builder.breakable_block() as continue_if:
        may_alias = plan.buffers[k].has_flag(OperandFlags.MAY_ALIAS_INPUT) & (j < plan.input_count)
        continue_if(may_alias & _emit_is_same_view(builder, plan, call, j, k))
        # Compare the address ranges (axis −1), and then the ranges modulo each of the output's
        # strides: interleaved views, such as the two halves of each row, are disjoint that way.
        with builder.for_range(-1, call.ndim) as axis:
            stride = abs(call.get_strides(k)[builder.max(axis, 0)])
            period = builder.select((axis < 0) | stride.equals(0), _NO_PERIOD, stride)
            j_low, j_size = _emit_extent(builder, plan, call, j, period)
            k_low, k_size = _emit_extent(builder, plan, call, k, period)
            gap = Variable(builder, abs(k_low - j_low))
            with builder.if_then(gap >= period):
                gap.set(gap.urem(period))
            lower_size = builder.select(j_low < k_low, j_size, k_size)
            upper_size = builder.select(j_low < k_low, k_size, j_size)
            continue_if((gap >= lower_size) & (gap + upper_size <= period))
        # A reduction over no elements still writes its outputs.
        builder.return_if(call.element_count.not_equals(0) | call.reduction_axes.not_equals(0), j)
    return builder.to_int(NONE)
