"""Broadcast a call's inputs, check the plan's shape preconditions, and lay out the outputs.

`plan.py` defines the terms. Sets of axes are bit masks. The `_emit_…` functions are inlined, and
may return a `Status` from the native function that calls them.
"""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

from ..llvm.builder import Builder, Int, Variable, native_function
from ..llvm.structs import Arena, Int64Pointer
from . import abi, views
from .abi import MAX_AXES, MAX_CHUNKS, NONE, CallState, PackedBuffer, PackedPlan, Status
from .plan import ExecutionPlan, OperandFlags, is_repeated
from .scalars import prepare_scalars

Shape = tuple[int, ...]


def _emit_squeezed_axes(builder: Builder, buffer: PackedBuffer, call: CallState) -> Int:
    axes = builder.select(buffer.has_flag(OperandFlags.SQUEEZED), call.reduction_axes, 0)
    omits_batch_axes = buffer.has_flag(OperandFlags.OMITS_BATCH_AXES)
    return axes | builder.select(omits_batch_axes, ~call.reduction_axes, 0)


@native_function
def compute_broadcast_strides(
    builder: Builder, plan_address: Int, call_address: Int, index: Int
) -> None:
    """Right-align array `index` with the broadcast shape, and store its strides along that shape.

    An input may broadcast; an output must have exactly its inferred shape. Return 0 or a `Status`.
    """
    plan, call = PackedPlan(plan_address), CallState(call_address)
    buffer, array, strides = plan.buffers[index], call.arrays[index], call.get_strides(index)
    is_input, mismatch, ndim = index < plan.input_count, index + Status.SHAPE_MISMATCH, call.ndim
    eligible = builder.select(is_input, ~_emit_squeezed_axes(builder, buffer, call), array.own_axes)
    unmatched = Variable(builder, views.emit_kept_ndim(buffer, array))
    own_axes, broadcast_axes = Variable(builder, 0), Variable(builder, 0)
    address_bits, array.chunk_stride = Variable(builder, array.start), 0
    with builder.if_then(buffer.has_flag(OperandFlags.INDEXED), likely=False):
        views.emit_index(builder, buffer, array, mismatch)
    with builder.for_range(0, ndim) as from_end:
        axis, length, stride = ndim - 1 - from_end, Variable(builder, 1), Variable(builder, 0)
        is_new = buffer.new_axes.has_bit(from_end)
        own_axes.set(own_axes | is_new.zero_extend() << axis)
        with builder.if_then((unmatched > 0) & eligible.has_bit(axis) & ~is_new):
            unmatched.set(unmatched - 1)
            own_axes.set(own_axes | 1 << axis)
            length.set(array.shape[unmatched])
            stride.set(builder.select(length > 1, array.strides[unmatched], 0))
            with builder.if_then(views.emit_is_split_axis(buffer, call, axis), likely=False):
                views.emit_split(builder, buffer, call, index, length, stride)
        with builder.if_then(length.not_equals(call.shape[axis])):
            builder.return_if(length.not_equals(1), mismatch)
            broadcast_axes.set(broadcast_axes | 1 << axis)
        strides[axis] = stride
        address_bits.set(address_bits | stride)
    address_bits.set(address_bits | array.chunk_stride)
    differs = own_axes.not_equals(array.own_axes) | broadcast_axes.not_equals(array.broadcast_axes)
    is_misaligned = (address_bits & buffer.alignment_mask).not_equals(0)
    builder.return_if((unmatched > 0) | ~is_input & differs | is_misaligned, mismatch)
    array.set(own_axes=own_axes, broadcast_axes=broadcast_axes)


def _emit_defines_shape(buffer: PackedBuffer) -> Int:
    return buffer.has_flag(OperandFlags.DEFINES_SHAPE | OperandFlags.DEFINES_BATCH_SHAPE)


def _emit_omitted_axes(plan: PackedPlan, call: CallState, index: Int) -> Int:
    """Return the axes, counted from the last, that an input's view has and the input has not."""
    buffer = plan.buffers[index]
    is_squeezed = buffer.has_flag(OperandFlags.DEFINES_BATCH_SHAPE) & (call.arrays[index].ndim > 0)
    return buffer.new_axes | is_squeezed.zero_extend()


def _emit_ndim(builder: Builder, plan: PackedPlan, call: CallState) -> None:
    ndim = Variable(builder, 0)
    with builder.for_range(0, plan.input_count) as k:
        with builder.if_then(_emit_defines_shape(plan.buffers[k])):
            view_ndim = Variable(builder, views.emit_kept_ndim(plan.buffers[k], call.arrays[k]))
            omitted = Variable(builder, _emit_omitted_axes(plan, call, k))
            with builder.while_loop(lambda: omitted.not_equals(0)):
                view_ndim.set(view_ndim + 1)
                omitted.set(omitted & omitted - 1)
            ndim.set(builder.max(ndim, view_ndim))
    builder.return_if(ndim > builder.min(call.max_ndim, MAX_AXES), Status.TOO_MANY_AXES)
    call.set(ndim=ndim, reduction_axes=0, split_axis=ndim - 1)


def _emit_broadcast_shape(builder: Builder, plan: PackedPlan, call: CallState) -> Int:
    """Store the broadcast shape, and return its non-singleton axes.

    Conflicting lengths are detected later, by `compute_broadcast_strides`.
    """
    ndim, shape = call.ndim, call.shape
    with builder.for_range(0, ndim) as axis:
        shape[axis] = 1
    with builder.for_range(0, plan.input_count) as k:
        buffer, array = plan.buffers[k], call.arrays[k]
        unmatched = Variable(builder, views.emit_kept_ndim(buffer, array))
        omitted = _emit_omitted_axes(plan, call, k)
        with builder.for_range(0, builder.select(_emit_defines_shape(buffer), ndim, 0)) as j:
            with builder.if_then((unmatched > 0) & ~omitted.has_bit(j)):
                unmatched.set(unmatched - 1)
                axis, length = ndim - 1 - j, Variable(builder, array.shape[unmatched])
                with builder.if_then(views.emit_is_split_axis(buffer, call, axis), likely=False):
                    length.set(views.emit_chunk_length(builder, buffer, call, length.get()))
                shape[axis] = builder.select(shape[axis].equals(1), length, shape[axis])
    non_singleton = Variable(builder, 0)
    element_count = Variable(builder, builder.max(plan.splits_reduction_axis * call.chunk_count, 1))
    with builder.for_range(0, ndim) as axis:
        non_singleton.set(non_singleton | shape[axis].not_equals(1).zero_extend() << axis)
        element_count.set(element_count * shape[axis])
    call.element_count = element_count
    return non_singleton.get()


def _emit_reduction_axes(builder: Builder, plan: PackedPlan, call: CallState) -> None:
    """Validate the `axis` argument and the chunk count, and store the reduction and split axes."""
    ndim, is_split = call.ndim, plan.splits_reduction_axis.not_equals(0)
    axes = Variable(builder, builder.select(call.axis_count.equals(NONE), (1 << ndim) - 1, 0))
    # Unless it is to be split, a 0-d array is treated as a row of one element.
    axis, axis_limit = Variable(builder, 0), builder.select(is_split, ndim, builder.max(ndim, 1))
    with builder.for_range(0, call.axis_count) as k:
        argument = call.axes[k]
        axis.set(builder.select(argument < 0, argument + axis_limit, argument))
        is_invalid = (axis < 0) | (axis >= axis_limit) | axes.has_bit(axis & 63)
        builder.return_if(is_invalid, Status.INVALID_AXIS)
        axes.set(axes | 1 << axis)
    with builder.if_then(plan.fixed_axes.not_equals(0), likely=False):
        builder.return_if(plan.fixed_axes.lshr(ndim).not_equals(0), Status.INVALID_AXIS)
        axes.set(0)
        with builder.for_range(0, ndim) as k:
            axes.set(axes | plan.fixed_axes.has_bit(ndim - 1 - k).zero_extend() << k)
    call.reduction_axes = axes & (1 << ndim) - 1
    is_last_of_several = (ndim >= 2) & (axes * 2).equals(1 << ndim)
    is_causal = plan.is_causal.not_equals(0)
    builder.return_if(is_causal & ~is_last_of_several, Status.INVALID_CAUSAL_AXIS)
    with builder.if_then(is_split):
        count, call.split_axis = call.chunk_count, axis
        needs_other_plan = plan.chunk_count.not_equals(0) & count.not_equals(plan.chunk_count)
        is_invalid = (count < 1) | (count > MAX_CHUNKS) | needs_other_plan
        builder.return_if(is_invalid, Status.INVALID_CHUNK_COUNT)


def _emit_inferred_axes(
    builder: Builder, plan: PackedPlan, call: CallState, index: Int, non_singleton: Int
) -> None:
    """Infer the axes of a buffer that is not an input from its shape sources."""
    buffer = plan.buffers[index]
    own_axes, broadcast_axes = Variable(builder, 0), Variable(builder, non_singleton)
    with builder.for_range(0, plan.input_count) as k:
        with builder.if_then(buffer.shape_sources.has_bit(k)):
            own_axes.set(own_axes | call.arrays[k].own_axes)
            broadcast_axes.set(broadcast_axes & call.arrays[k].broadcast_axes)
    is_reduced = buffer.has_flag(OperandFlags.REDUCED)
    reduced_axes = builder.select(is_reduced, call.reduction_axes & non_singleton, 0)
    call.arrays[index].set(
        own_axes=own_axes & ~_emit_squeezed_axes(builder, buffer, call),
        broadcast_axes=broadcast_axes | reduced_axes,
    )


def _emit_preconditions(
    builder: Builder, plan: PackedPlan, call: CallState, index: Int, non_singleton: Int
) -> None:
    buffer, broadcast = plan.buffers[index], call.arrays[index].broadcast_axes
    reduction = call.reduction_axes & non_singleton
    with builder.if_then(buffer.has_flag(OperandFlags.NONEMPTY_REDUCTION), likely=False):
        with builder.for_range(0, call.ndim) as axis:
            is_empty = reduction.has_bit(axis) & call.shape[axis].equals(0)
            builder.return_if(is_empty, Status.EMPTY_REDUCTION)
    with builder.if_then(buffer.has_flag(OperandFlags.MATCHES_SHAPE_SOURCE), likely=False):
        with builder.breakable_block() as break_if:
            with builder.for_range(0, plan.input_count) as k:
                has_full_shape = call.arrays[k].broadcast_axes.equals(broadcast)
                break_if(buffer.shape_sources.has_bit(k) & has_full_shape)
            builder.emit_return(Status.MUTUAL_BROADCAST)
    with builder.if_then(buffer.has_flag(OperandFlags.REPEATED | OperandFlags.NOT_REPEATED), False):
        repeat_count = Variable(builder, 1)
        with builder.for_range(0, call.ndim) as axis, builder.if_then(broadcast.has_bit(axis)):
            repeat_count.set(repeat_count * call.shape[axis])
        actual = is_repeated(call.element_count, repeat_count, plan.min_hoisting_size)
        expected = buffer.has_flag(OperandFlags.REPEATED)
        builder.return_if(actual.not_equals(expected), index + Status.SHAPE_MISMATCH)
    spanned_batch_axes = non_singleton & ~reduction & ~broadcast
    violations = {
        OperandFlags.REDUCTION_INVARIANT: (broadcast & reduction).not_equals(reduction),
        OperandFlags.SPANS_REDUCTION_AXES: (broadcast & reduction).not_equals(0),
        OperandFlags.SPANS_ANY_REDUCTION_AXIS: (reduction & ~broadcast).equals(0) & (reduction > 0),
        OperandFlags.SPANS_BATCH_AXES: (broadcast & ~reduction).not_equals(0),
        OperandFlags.HAS_BROADCAST_AXIS: broadcast.equals(0),
        OperandFlags.BATCH_INVARIANT: spanned_batch_axes.not_equals(0),
        OperandFlags.SPANS_ANY_BATCH_AXIS: spanned_batch_axes.equals(0),
    }
    violated = sum(condition.zero_extend() * int(flag) for flag, condition in violations.items())
    other = builder.select(buffer.same_broadcast_as < 0, index, buffer.same_broadcast_as)
    compared = builder.select(buffer.has_flag(OperandFlags.MATCHES_REDUCTION_AXES), -1, ~reduction)
    differs = (broadcast & compared).not_equals(call.arrays[other].broadcast_axes & compared)
    is_mismatch = (buffer.flags & violated).not_equals(0) | differs
    builder.return_if(is_mismatch, index + Status.SHAPE_MISMATCH)


@native_function
def broadcast_inputs(builder: Builder, plan_address: Int, call_address: Int) -> None:
    """Compute the broadcast shape, reduction axes, input strides and scalars.

    Return 0 if the call meets the plan's preconditions, and otherwise a `Status`.
    """
    plan, call = PackedPlan(plan_address), CallState(call_address)
    views.emit_shape_guards(builder, plan, call)
    _emit_ndim(builder, plan, call)
    with builder.if_then(plan.has_reduction_axes.not_equals(0)):
        _emit_reduction_axes(builder, plan, call)
    non_singleton = _emit_broadcast_shape(builder, plan, call)
    with builder.for_range(0, plan.buffers_length) as k:
        builder.if_else(
            k < plan.input_count,
            lambda: builder.return_if_error(
                compute_broadcast_strides(plan_address, call_address, k)
            ),
            lambda: _emit_inferred_axes(builder, plan, call, k, non_singleton),
        )
        _emit_preconditions(builder, plan, call, k, non_singleton)
    with builder.if_then(plan.scalar_count > 0):
        builder.return_if_error(prepare_scalars(plan_address, call_address))


@native_function
def compute_output_layout(
    builder: Builder, plan_address: Int, call_address: Int, index: Int
) -> Int:
    """Store the shape and strides of a new output. Return 0 if it is in C order, and otherwise 1.

    Like NumPy's order="K", it copies the axis order of the first source that has its full shape.
    """
    plan, call = PackedPlan(plan_address), CallState(call_address)
    buffer, array = plan.buffers[index], call.arrays[index]
    shape, strides, ndim = array.shape, array.strides, Variable(builder, 0)
    source = Variable(builder, NONE)
    with builder.for_range(0, plan.input_count) as k:
        has_full_shape = (call.arrays[k].broadcast_axes & ~array.broadcast_axes).equals(0)
        is_candidate = has_full_shape & buffer.shape_sources.has_bit(k)
        source.set(builder.select(is_candidate & (source < 0), k, source))
    sort_keys, previous_key = Int64Pointer.alloca(builder, MAX_AXES + 1), Variable(builder, 2**62)
    is_permuted = Variable(builder, source < NONE)  # initially false
    has_no_order = Variable(builder, source < 0)

    def is_stored(axis: Int) -> Int:
        return array.own_axes.has_bit(axis) & ~buffer.new_axes.has_bit(call.ndim - 1 - axis)

    with builder.for_range(0, call.ndim) as axis, builder.if_then(is_stored(axis)):
        length = builder.select(array.broadcast_axes.has_bit(axis), 1, call.shape[axis])
        is_split = views.emit_is_split_axis(buffer, call, axis)
        chunk_count = builder.select(is_split, views.emit_chunk_count(builder, buffer, call), 1)
        shape[ndim], sort_keys[ndim] = length * chunk_count, 0
        with builder.if_then((length > 1) & (source >= 0)):
            sort_keys[ndim] = key = abs(call.get_strides(source)[axis])
            is_permuted.set(is_permuted | (key > previous_key))
            has_no_order.set(has_no_order | key.equals(0))  # a broadcast view
            previous_key.set(key)
        ndim.set(ndim + 1)
    with builder.if_then(buffer.has_flag(OperandFlags.INDEXED), likely=False):
        shape[ndim], sort_keys[ndim] = buffer.chunk_count, 0
        ndim.set(ndim + 1)
    array.ndim, uses_keys = ndim, is_permuted & ~has_no_order
    with builder.for_range(0, ndim) as axis:  # a stride is the product of the faster axes' lengths
        stride = Variable(builder, buffer.itemsize)
        with builder.for_range(builder.select(uses_keys, 0, axis + 1), ndim) as other:
            wins_tie = sort_keys[other].equals(sort_keys[axis]) & (other > axis)
            is_faster = ~uses_keys | (sort_keys[other] < sort_keys[axis]) | wins_tie
            stride.set(stride * builder.select(is_faster, builder.max(shape[other], 1), 1))
        strides[axis] = stride
    return uses_keys.zero_extend()


class BroadcastResult(NamedTuple):
    status: int
    broadcast_shape: Shape
    broadcast_axes: list[frozenset[int]]  # of each buffer
    output_shapes: list[Shape]  # empty unless `status` is 0


def broadcast_shapes(
    plan: ExecutionPlan, input_shapes: Sequence[Shape], axes: Sequence[int], chunk_count: int
) -> BroadcastResult:
    """Run the planner on shapes alone, so that Python needs no copy of its rules."""
    arena = Arena()
    packed = abi.pack_plan(plan, arena)
    max_ndim = abi.get_max_ndim(packed, max(map(len, input_shapes), default=0))
    shapes = [*input_shapes, *[(0,) * max_ndim] * (len(plan.buffers) - len(input_shapes))]
    arrays = arena.new_structs(abi.ArrayDescriptor, [
        {"ndim": len(shape), "shape": arena.new_array(shape), "strides": arena.new_zeros(max_ndim)}
        for shape in shapes
    ])  # fmt: skip
    call = arena.new_struct(
        CallState, arrays=arrays, axes=arena.new_array(axes), axis_count=len(axes),
        chunk_count=chunk_count, max_ndim=max_ndim,
        workspace=arena.new_zeros(abi.get_workspace_size(packed, max_ndim)),
    )  # fmt: skip
    prototype = ctypes.PYFUNCTYPE(*[ctypes.c_int64] * 4)
    status = prototype(broadcast_inputs.address)(packed.address, call.address, 0)
    output_shapes = []
    for k in () if status else range(plan.input_count, plan.array_count):
        prototype(compute_output_layout.address)(packed.address, call.address, k)
        output_shapes.append(tuple(arrays[k].shape[axis] for axis in range(arrays[k].ndim)))
    all_axes = range(call.ndim)
    masks = [arrays[k].broadcast_axes for k in range(len(shapes))]
    broadcast_axes = [frozenset(axis for axis in all_axes if mask >> axis & 1) for mask in masks]
    shape = tuple(call.shape[axis] for axis in all_axes)
    return BroadcastResult(status, shape, broadcast_axes, output_shapes)
