"""Memory access patterns of a kernel's operands, and the alignment that they require."""

from enum import IntEnum

from ..ir.program import KernelOperand
from ..llvm.builder import Int, Variable
from ..llvm.offset_calculator import OffsetCalculator
from ..runtime.abi import LaunchLayout
from .constants import VECTOR_BYTES


class Access(IntEnum):
    """How a kernel loads or stores an operand. templates/storage.cuh has the same enum."""

    VECTOR = 0  # contiguous and aligned: accesses of up to 16 bytes
    BROADCAST = 1  # stride 0: one element per vector
    INTERLEAVED = 2  # two operands alternate in memory, and share each access
    STAGED = 3  # contiguous but misaligned: copied through shared memory
    ACROSS = 4  # contiguous and aligned across rows: an access covers one column of several rows
    GATHER = 5  # arbitrary strides: one access per element


def emit_alignment(layout: LaunchLayout, operand: Int, *calculators: OffsetCalculator) -> Int:
    """Return the largest power of two, up to 16, that divides the address and these strides."""
    bits = Variable(operand.builder, layout.starts[operand] | VECTOR_BYTES)
    for calculator in calculators:
        with operand.builder.for_range(0, calculator.axis_count) as k:
            bits.set(bits | calculator.get_axis(k).strides[operand])
    return bits & -bits


def is_aligned_for(operand: KernelOperand, vector_size: int, alignment: int) -> bool:
    """Whether `alignment`, in bytes, allows vector accesses of `vector_size` elements."""
    access_bytes = min(vector_size * operand.dtype.itemsize, VECTOR_BYTES)
    return operand.is_aligned and alignment >= access_bytes
