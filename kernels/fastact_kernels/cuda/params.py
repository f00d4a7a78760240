"""Emit code that fills a kernel's parameter struct.

The struct is a header that depends on the loop, the operands' addresses, the scalars, and one
`Axis` per coalesced axis (see templates/axes.cuh).
"""

from ..llvm import cpython_abi as cpython
from ..llvm.builder import WORD_BYTES, Builder, Int, Variable, native_function
from ..llvm.offset_calculator import OffsetCalculator
from ..llvm.structs import Int64Pointer
from ..runtime.abi import LaunchLayout

_TOO_MANY_AXES = (
    b"the operands have %zd axes after coalescing, but this CUDA kernel supports %zd; "
    b"make them contiguous, as with cupy.ascontiguousarray"
)


def emit_ceil_log2(number: Int) -> Int:
    builder = number.builder
    return builder.to_int(64) - (builder.max(number, 1) - 1).count_leading_zeros()


@native_function
def _write_axes(
    builder: Builder, destination: Int, source: Int, axis_count: Int, operand_count: Int
) -> Int:
    """Convert an `OffsetCalculator`'s axes to `Axis` structs. Return the address after them."""
    calculator = OffsetCalculator(source, axis_count, operand_count)
    entries, entry_words = Int64Pointer(destination), operand_count + 3
    with builder.for_range(0, axis_count) as k:
        axis, entry = calculator.get_axis(k), entries.advance(k * entry_words)
        # n // length is ((n·magic >> 64) + n) >> shift for n < 2⁶³ (Granlund and Montgomery).
        length = builder.max(axis.length, 1)
        shift, magic = emit_ceil_log2(length), Variable(builder, 0)
        remainder = Variable(builder, (1 << shift) - length)
        bit_count = builder.select(k + 1 < axis_count, 64, 0)  # the outermost axis is never divided
        with builder.for_range(0, bit_count):  # long division
            quotient_bit = remainder * 2 >= length
            magic.set(magic * 2 + quotient_bit.zero_extend())
            remainder.set(remainder * 2 - builder.select(quotient_bit, length, 0))
        entry[0], entry[1], entry[2] = axis.length, magic + 1, shift
        inner = calculator.get_axis(builder.max(k - 1, 0))
        with builder.for_range(0, operand_count) as j:
            inner_extent = builder.select(k > 0, inner.length * inner.strides[j], 0)
            entry[j + 3] = axis.strides[j] - inner_extent
    end: Int = entries.advance(axis_count * entry_words).address
    return end


def emit_axis_count_check(axis_count: Int, max_axis_count: Int) -> None:
    """Exit the generated function with a ValueError if `axis_count` exceeds the maximum."""
    builder = axis_count.builder
    with builder.if_then(axis_count > max_axis_count, likely=False):
        cpython.raise_formatted(builder, ValueError, _TOO_MANY_AXES, axis_count, max_axis_count)
        builder.emit_return(1)


def emit_operand_params(
    params: Int, header_bytes: int, layout: LaunchLayout, scalar_count: Int,
    *calculators: OffsetCalculator,
) -> None:  # fmt: skip
    """Write what follows a kernel's header: the operands' addresses, the scalars and the axes."""
    starts, operand_count = Int64Pointer(params + header_bytes), layout.operand_count
    starts.copy_from(layout.starts, operand_count)
    starts.advance(operand_count).copy_from(layout.scalars, scalar_count)
    axes = starts.address + (operand_count + scalar_count + 1) * WORD_BYTES
    for calculator in calculators:
        axes = _write_axes(axes, calculator.address, calculator.axis_count, operand_count)
