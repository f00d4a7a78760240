"""Compute the scalars that a call's kernels receive, and check the plan's guards on them.

This runs in the default floating-point mode, since the caller's may flush subnormals to zero.
"""

import math
from typing import Any

from llvmlite import ir

from ..ir.graph import LARGEST_FLOAT32
from ..llvm.builder import I32, I64, Builder, Int, Variable, native_function
from ..llvm.float_mode import default_float_mode
from .abi import NONE, CallState, PackedGuard, PackedPlan, Status, get_float_bits
from .plan import Comparison, OperandFlags

_FLOAT, _DOUBLE = ir.FloatType(), ir.DoubleType()
_MAX_FLOAT32, _INFINITY, _SIGN = map(get_float_bits, (LARGEST_FLOAT32, math.inf, -0.0))


def _encode_scalar(builder: Builder, plan: PackedPlan, value: Any) -> Int:
    """Round an LLVM double to the compute dtype, and return its bits."""
    single = builder.to_int(builder.ir.bitcast(builder.ir.fptrunc(value, _FLOAT), I32))
    double = builder.ir.bitcast(value, I64)
    return builder.select(plan.is_double.not_equals(0), double, single.zero_extend())


def _decode_scalar(builder: Builder, plan: PackedPlan, bits: Int) -> Any:
    """Return a scalar of the compute dtype as an LLVM double."""
    single = builder.ir.bitcast(builder.ir.trunc(bits.value, I32), _FLOAT)
    double, widened = builder.ir.bitcast(bits.value, _DOUBLE), builder.ir.fpext(single, _DOUBLE)
    return builder.select(plan.is_double.not_equals(0), double, widened).value


def _emit_count(builder: Builder, plan: PackedPlan, call: CallState, index: Int) -> Int:
    """Store a buffer's `count_scalar`. Return whether a gradient would be divided by a count of 0.

    That is an error if the buffer itself is not empty: no kernel would read its gradient.
    """
    buffer, broadcast_axes = plan.buffers[index], call.arrays[index].broadcast_axes
    is_reduced, batch_axes = buffer.has_flag(OperandFlags.REDUCED), ~call.reduction_axes
    counted_axes = broadcast_axes & builder.select(is_reduced, call.reduction_axes, batch_axes)
    count, empty_axes = Variable(builder, 1), Variable(builder, 0)
    with builder.for_range(0, call.ndim) as axis:
        count.set(count * builder.select(counted_axes.has_bit(axis), call.shape[axis], 1))
        empty_axes.set(empty_axes | call.shape[axis].equals(0).zero_extend() << axis)
    value = builder.ir.sitofp(count.value, _DOUBLE)
    call.get_scalars(plan)[buffer.count_scalar] = _encode_scalar(builder, plan, value)
    is_nonempty = (empty_axes & ~broadcast_axes & batch_axes).equals(0)
    is_batch_size = buffer.has_flag(OperandFlags.BATCH_INVARIANT)  # an empty batch's mean is NaN
    return ~is_reduced & ~is_batch_size & count.equals(0) & is_nonempty


def _emit_guard(builder: Builder, plan: PackedPlan, call: CallState, guard: PackedGuard) -> Int:
    """Return whether the guard holds."""
    scalars = call.get_scalars(plan)
    constant = _encode_scalar(builder, plan, builder.ir.bitcast(guard.constant.value, _DOUBLE))
    other = scalars[builder.max(guard.other_scalar, 0)]
    left = _decode_scalar(builder, plan, scalars[guard.scalar])
    right = _decode_scalar(builder, plan, builder.select(guard.other_scalar < 0, constant, other))
    outcome = sum(
        builder.to_int(builder.ir.fcmp_ordered(symbol, left, right)).zero_extend() * int(flag)
        for symbol, flag in zip(("<", "==", ">"), Comparison, strict=True)
    )
    return (guard.allowed & outcome).not_equals(0)


@native_function
def prepare_scalars(builder: Builder, plan_address: Int, call_address: Int) -> Int:
    """Fill in `call.get_scalars(plan)`. Return 0 or `Status.INVALID_SCALAR`."""
    plan, call = PackedPlan(plan_address), CallState(call_address)
    scalars, status = call.get_scalars(plan), Variable(builder, 0)
    with default_float_mode(builder):  # no early return: the caller's mode must be restored
        with builder.for_range(0, plan.scalar_argument_count) as k:
            bits = call.scalar_arguments[k]
            magnitude = bits & ~_SIGN
            overflows = (magnitude > _MAX_FLOAT32) & (magnitude < _INFINITY)
            saturates = plan.saturating_scalars.has_bit(k) & overflows
            bits = builder.select(saturates, bits & _SIGN | _MAX_FLOAT32, bits)
            scalars[k] = _encode_scalar(builder, plan, builder.ir.bitcast(bits.value, _DOUBLE))
        with builder.for_range(0, plan.length_scalars_length) as k:
            source = plan.length_scalars[k]
            length = call.arrays[source.buffer_index].shape[source.axis]
            value = builder.ir.sitofp(length.value, _DOUBLE)
            scalars[source.scalar] = _encode_scalar(builder, plan, value)
        with builder.for_range(plan.array_count, plan.buffers_length) as k:
            with builder.if_then(plan.buffers[k].count_scalar.not_equals(NONE)):
                is_invalid = _emit_count(builder, plan, call, k)
                status.set(builder.select(is_invalid, Status.INVALID_SCALAR, status))
        with builder.for_range(0, plan.guards_length) as k:
            is_valid = _emit_guard(builder, plan, call, plan.guards[k])
            status.set(builder.select(is_valid, status, Status.INVALID_SCALAR))
    return status
