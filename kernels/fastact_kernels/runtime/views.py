"""Map arrays to the views that kernels see, and check the plan's guards on their own shapes.

`plan.py` defines the terms. These functions are inlined into those of `broadcast.py`, behind a test
of `OperandFlags.IS_VIEW`, and may return a `Status` from them.
"""

from ..llvm.builder import Builder, Int, Variable
from .abi import NONE, ArrayDescriptor, CallState, PackedBuffer, PackedPlan, Status
from .plan import OperandFlags


def emit_shape_guards(builder: Builder, plan: PackedPlan, call: CallState) -> None:
    with builder.for_range(0, plan.shape_guards_length) as k:
        guard = plan.shape_guards[k]
        array = call.arrays[guard.buffer_index]
        actual = Variable(builder, array.ndim)
        with builder.if_then(guard.axis >= 0):
            actual.set(array.shape[guard.axis])
        is_violated = actual.equals(guard.length).zero_extend().not_equals(guard.is_equal)
        builder.return_if(is_violated, guard.buffer_index + Status.SHAPE_MISMATCH)


def emit_chunk_count(builder: Builder, buffer: PackedBuffer, call: CallState) -> Int:
    return builder.select(buffer.chunk_count.equals(NONE), call.chunk_count, buffer.chunk_count)


def emit_kept_ndim(buffer: PackedBuffer, array: ArrayDescriptor) -> Int:
    """Return the number of the array's axes that its view has."""
    return array.ndim - buffer.has_flag(OperandFlags.INDEXED).zero_extend()


def emit_is_split_axis(buffer: PackedBuffer, call: CallState, axis: Int) -> Int:
    is_split = buffer.has_flag(OperandFlags.IS_VIEW) & ~buffer.has_flag(OperandFlags.INDEXED)
    return is_split & axis.equals(call.split_axis)


def emit_chunk_length(builder: Builder, buffer: PackedBuffer, call: CallState, length: Int) -> Int:
    """Return the length of a chunk of an axis. `emit_split` checks that the division is exact."""
    quotient = length.udiv(emit_chunk_count(builder, buffer, call))
    return builder.select(length.equals(1), 1, quotient)


def emit_split(
    builder: Builder, buffer: PackedBuffer, call: CallState, index: Int, length: Variable,
    stride: Variable,
) -> None:  # fmt: skip
    """Replace the split axis's `length` and `stride` by a chunk's, and store the chunk stride."""
    count, is_interleaved = (
        emit_chunk_count(builder, buffer, call),
        buffer.has_flag(OperandFlags.INTERLEAVED),
    )
    with builder.if_then(~(length.equals(1) & buffer.has_flag(OperandFlags.MAY_REPEAT_CHUNK))):
        builder.return_if(length.urem(count).not_equals(0), Status.INVALID_CHUNK_COUNT)
        length.set(length.udiv(count))
        is_broadcast = length.not_equals(call.shape[call.split_axis])
        must_span = buffer.has_flag(OperandFlags.SPANS_SPLIT_AXIS)
        builder.return_if(is_broadcast & must_span, index + Status.SHAPE_MISMATCH)
        call.arrays[index].chunk_stride = stride * builder.select(is_interleaved, 1, length)
        stride.set(builder.select(length > 1, stride * builder.select(is_interleaved, count, 1), 0))


def emit_index(
    builder: Builder, buffer: PackedBuffer, array: ArrayDescriptor, mismatch: Int
) -> None:
    """Check that the last axis of an INDEXED array has one element per chunk."""
    builder.return_if(array.ndim < 1, mismatch)
    builder.return_if(array.shape[array.ndim - 1].not_equals(buffer.chunk_count), mismatch)
    array.chunk_stride = builder.select(buffer.chunk_count > 1, array.strides[array.ndim - 1], 0)


def emit_chunk_axis(builder: Builder, plan: PackedPlan, call: CallState) -> None:
    """Append an axis over the chunks to the broadcast shape, as the only reduction axis."""
    axis = call.ndim
    call.shape[axis] = call.chunk_count
    with builder.for_range(0, plan.array_count) as k:
        call.get_strides(k)[axis] = call.arrays[k].chunk_stride
    call.set(reduction_axes=1 << axis, ndim=axis + 1)
