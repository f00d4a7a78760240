"""Load and store interleaved operands, such as x[..., ::2] and x[..., 1::2], as whole vectors.

A *group* is consecutive operands of a program that are interleaved in memory; see
`KernelOperand.group_size`. To the driver it is one operand with wider elements, which the kernel
separates with shuffles. A launch uses that kernel only if the layout has those strides.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from llvmlite import ir

from ...ir.program import DType, KernelOperand, Program
from ...llvm.builder import I16, I32, Builder, Int, Variable
from ...llvm.jit import get_target
from ...llvm.structs import Int64Pointer
from ...runtime.abi import LaunchLayout
from ..codegen import storage
from ..codegen.intrinsics import load_in_order
from ..codegen.vectors import VectorEmitter


def list_groups(operands: Sequence[KernelOperand]) -> list[range]:
    """Partition the indices of `operands`. An operand that is not interleaved is its own group."""
    groups, start = [], 0
    while start < len(operands):
        groups.append(range(start, start + operands[start].group_size))
        start = groups[-1].stop
    return groups


def remove_groups(program: Program) -> Program:
    def ungroup(operands: Sequence[KernelOperand]) -> tuple[KernelOperand, ...]:
        return tuple(operand._replace(group_size=1) for operand in operands)

    return replace(program, inputs=ungroup(program.inputs), results=ungroup(program.results))


def load_member(builder: Builder, address: Int, vector_type: Any, size: int, index: int) -> Any:
    """Load the bit patterns of operand `index` of a group of `size` operands."""
    width = vector_type.count
    if size == 2 and vector_type.element == I16:  # shifts are cheaper than 16-bit shuffles
        words = load_in_order(builder, address, ir.VectorType(I32, width))
        return builder.ir.trunc(builder.ir.lshr(words, words.type(16 * index)), vector_type)
    wide = builder.load(address, ir.VectorType(vector_type.element, size * width)).value
    return builder.shuffle(range(index, size * width, size), wide)


def decode_member(vectors: VectorEmitter, address: Int, dtype: DType, size: int, index: int) -> Any:
    """Convert a whole group to the compute type, and then select operand `index`."""
    wide = vectors.with_width(size * vectors.width)
    values = wide.emit_barrier(storage.load(wide, address, dtype))
    return vectors.builder.shuffle(range(index, wide.width, size), values)


def interleave(builder: Builder, members: Sequence[Any]) -> list[Any]:
    """Return vectors of the type of `members`, which hold their elements in memory order."""
    size, vector_type = len(members), members[0].type
    width = vector_type.count
    if size == 2 and vector_type.element == I16:
        low, high = (builder.ir.zext(member, ir.VectorType(I32, width)) for member in members)
        words = builder.ir.or_(low, builder.ir.shl(high, high.type(16)))
        return builder.split(builder.ir.bitcast(words, ir.VectorType(I16, 2 * width)), width)
    joined = builder.concatenate([*members, *members[: size & 1]])  # a power of two of them
    order = [k % size * width + k // size for k in range(size * width)]
    return [builder.shuffle(order[k * width : (k + 1) * width], joined) for k in range(size)]


def prefers_in_lane_order(program: Program) -> bool:
    """Return whether a kernel should keep its values in the order of `swap_in_lane_order`."""
    operands = program.operands
    is_pairwise = max(operand.group_size for operand in operands) == 2
    has_bfloat16 = any(storage.can_pair(operand.dtype) for operand in operands)  # needs no shuffle
    return is_pairwise and not has_bfloat16 and get_target().instruction_set == "AVX2"


def swap_in_lane_order(vectors: VectorEmitter, values: Any) -> Any:
    """Convert to or from the order in which AVX2 separates pairs without crossing 128-bit lanes.

    That swaps the middle two quarters of each register. LLVM merges it with a group's shuffles.
    """
    quarter = 8 // vectors.itemsize
    offsets = 0, quarter, -quarter, 0
    order = [k + offsets[k // quarter % 4] for k in range(vectors.width)]
    return vectors.builder.shuffle(order, values)


def emit_is_interleaved(
    builder: Builder, layout: LaunchLayout, group_starts: Int64Pointer, group_count: Int,
    itemsizes: Int64Pointer,
) -> Int:  # fmt: skip
    """Return whether every group is contiguous along the innermost axis.

    `group_starts` ends with the operand count, and `itemsizes` has one item per operand.
    """
    axes, is_interleaved = layout.outer, Variable(builder, group_count > 0)
    with builder.for_range(0, group_count) as group:
        first, stop = group_starts[group], group_starts[group + 1]
        with builder.for_range(first + 1, stop) as k:
            is_adjacent = (layout.starts[k] - layout.starts[k - 1]).equals(itemsizes[k])
            is_dense = axes.get_axis(0).strides[k].equals((stop - first) * itemsizes[k])
            is_interleaved.set(is_interleaved & is_adjacent & is_dense)
            with builder.for_range(0, axes.axis_count) as axis:
                strides = axes.get_axis(axis).strides
                is_interleaved.set(is_interleaved & strides[k].equals(strides[first]))
    return is_interleaved.get()


def emit_group_layout(
    builder: Builder, layout: LaunchLayout, group_starts: Int64Pointer, group_count: Int
) -> LaunchLayout:
    """Return a copy of an elementwise `layout` that has only each group's first operand."""
    ndim = layout.outer_ndim
    grouped = LaunchLayout.alloca(builder).set(
        operand_count=group_count, starts=Int64Pointer.alloca(builder, group_count),
        scalars=layout.scalars, outer_ndim=ndim, outer_size=layout.outer_size,
        outer_dims=Int64Pointer.alloca(builder, (group_count + 1) * (ndim + 1)),
    )  # fmt: skip
    with builder.for_range(0, group_count) as group:
        grouped.starts[group] = layout.starts[group_starts[group]]
        with builder.for_range(0, ndim) as axis:
            source, target = layout.outer.get_axis(axis), grouped.outer.get_axis(axis)
            target.length, target.strides[group] = (
                source.length,
                source.strides[group_starts[group]],
            )
    return grouped
