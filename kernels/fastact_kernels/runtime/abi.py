"""The structs and status codes that Python, the planner and the back ends share.

Every field is a 64-bit word, and a set of axes is a bit mask. `plan.py` defines the terms.
"""

import struct
from collections.abc import Callable
from enum import IntEnum, auto
from typing import Any

from ..ir.program import Program
from ..llvm.builder import Int
from ..llvm.offset_calculator import OffsetCalculator
from ..llvm.structs import Arena, Field, Int64Pointer, Struct
from .plan import (
    BufferSpec,
    ExecutionPlan,
    KernelLaunch,
    LengthScalar,
    OperandFlags,
    ScalarGuard,
    ShapeGuard,
)

MAX_AXES = 62  # so that a mask of axes, including the one that a split adds, is positive
MAX_CHUNKS = 2**24  # kernels count indices within a row in float32
NONE = -1  # None, in a field that is otherwise an index or a count

# Compiles a program, and returns `CompiledKernel.launcher` and `CompiledKernel.kernel`.
KernelCompiler = Callable[[Program, Arena], tuple[int, int]]


class Status(IntEnum):
    """Why the planner rejected a call. SHAPE_MISMATCH + k refers to the buffer with index k."""

    INVALID_SCALAR = 1
    INVALID_AXIS = auto()
    INVALID_CAUSAL_AXIS = auto()
    INVALID_CHUNK_COUNT = auto()
    TOO_MANY_AXES = auto()
    EMPTY_REDUCTION = auto()
    MUTUAL_BROADCAST = auto()
    SHAPE_MISMATCH = auto()


# `@njit` code raises these as they are. Python appends the values.
STATUS_MESSAGES = {
    Status.INVALID_AXIS: "axis is out of bounds",
    Status.INVALID_CAUSAL_AXIS: "causal needs queries and keys as the last two axes, and axis=-1",
    Status.INVALID_CHUNK_COUNT: "the number of pieces must divide the length of the axis",
    Status.TOO_MANY_AXES: f"arrays may have at most {MAX_AXES} axes",
    Status.EMPTY_REDUCTION: "a maximum or minimum needs at least one element along the axis",
    Status.MUTUAL_BROADCAST: "the arguments would enlarge each other, so one needs the full shape",
}


class CompiledKernel(Struct):
    """The packed form of a `Program`."""

    launcher = Field()  # `launcher(kernel, layout)` returns 0, or sets a Python exception
    kernel = Field()  # opaque to the planner
    loop_order_operand = Field()  # the first output, whose strides order the loops
    is_rowwise = Field()
    has_row_results = Field()
    has_column_results = Field()


def _derive_struct(record_type: Any, **pointer_types: type[Int64Pointer | Struct]) -> Any:
    """Return a struct with the fields of a named tuple, plus `<name>_length` for each pointer."""
    fields = {name: Field(pointer_types.get(name)) for name in record_type._fields}
    lengths = {f"{name}_length": Field() for name in pointer_types}
    return type(f"{record_type.__name__}Fields", (Struct,), fields | lengths)


class PackedBuffer(_derive_struct(BufferSpec)):  # type: ignore[misc]
    def has_flag(self, flag: OperandFlags) -> Int:
        return (self.flags & int(flag)).not_equals(0)


PackedGuard: Any = _derive_struct(ScalarGuard)
PackedShapeGuard: Any = _derive_struct(ShapeGuard)
PackedLengthScalar: Any = _derive_struct(LengthScalar)
PackedLaunch: Any = _derive_struct(
    KernelLaunch, program=CompiledKernel, buffer_indices=Int64Pointer, chunk_indices=Int64Pointer
)
PackedPlan: Any = _derive_struct(
    ExecutionPlan, buffers=PackedBuffer, guards=PackedGuard, shape_guards=PackedShapeGuard,
    length_scalars=PackedLengthScalar, launches=PackedLaunch,
)  # fmt: skip
_STRUCT_TYPES = {
    BufferSpec: PackedBuffer,
    ScalarGuard: PackedGuard,
    ShapeGuard: PackedShapeGuard,
    LengthScalar: PackedLengthScalar,
    KernelLaunch: PackedLaunch,
}


def get_float_bits(number: float) -> int:
    return struct.unpack("q", struct.pack("d", number))[0]


def pack_plan(
    plan: ExecutionPlan, arena: Arena, compiler: KernelCompiler | None = None
) -> PackedPlan:
    """Copy `plan` into memory that `arena` owns, and compile its kernels, if any."""

    def pack_fields(record: Any) -> dict[str, Any]:
        fields = record._asdict().items()
        lengths = {f"{name}_length": len(value) for name, value in fields if type(value) is tuple}
        return lengths | {name: pack_value(value) for name, value in fields}

    def pack_value(value: Any) -> Any:
        match value:
            case None:
                return NONE
            case float():
                return get_float_bits(value)
            case frozenset():
                return sum(1 << index for index in value)
            case tuple() if value and type(value[0]) in _STRUCT_TYPES:
                return arena.new_structs(_STRUCT_TYPES[type(value[0])], map(pack_fields, value))
            case tuple():
                return arena.new_array(value)
            case Program():
                assert compiler is not None
                launcher, kernel = compiler(value, arena)
                return arena.new_struct(
                    CompiledKernel, launcher=launcher, kernel=kernel, is_rowwise=value.is_rowwise,
                    loop_order_operand=len(value.inputs) + len(value.row_inputs),
                    has_row_results=bool(value.row_results),
                    has_column_results=bool(value.column_results),
                )  # fmt: skip
        return value

    return arena.new_struct(PackedPlan, **pack_fields(plan))


class ArrayDescriptor(Struct):
    start = Field()  # the address of the first element
    ndim = Field()
    shape = Field(Int64Pointer)
    strides = Field(Int64Pointer)  # in bytes
    # Written by the planner, as axes of the broadcast shape:
    own_axes = Field()  # the axes that appear in its view
    broadcast_axes = Field()
    chunk_stride = Field()  # the bytes from one chunk to the next


class CallState(Struct):
    """The planner's state for one call."""

    arrays = Field(ArrayDescriptor)  # one per buffer of the plan
    scalar_arguments = Field(Int64Pointer)  # float64 bits
    axes = Field(Int64Pointer)  # the `axis` argument
    axis_count = Field()  # NONE for all axes
    chunk_count = Field()
    max_ndim = Field()  # see `get_max_ndim`
    # The broadcast shape, each array's strides, and the scalars. See `get_workspace_size`.
    workspace = Field(Int64Pointer)
    # Written by the planner, for the broadcast shape:
    ndim = Field()
    reduction_axes = Field()
    split_axis = Field()
    element_count = Field()

    @property
    def shape(self) -> Int64Pointer:
        """The broadcast shape."""
        return self.workspace

    def get_strides(self, buffer_index: Any) -> Int64Pointer:
        """Return an array's stride along each axis of the broadcast shape."""
        return self.shape.advance(self.max_ndim * (buffer_index + 1))

    def get_scalars(self, plan: PackedPlan) -> Int64Pointer:
        """Return the scalars: one word each, whose low bits are the value in the compute dtype."""
        return self.get_strides(plan.array_count)


def get_max_ndim(plan: PackedPlan, argument_ndim: Any) -> Any:
    """Return `CallState.max_ndim`, given the largest ndim of any argument."""
    return argument_ndim + plan.added_ndim + 1  # `reduces_chunks` adds an axis


def get_workspace_size(plan: PackedPlan, max_ndim: Any) -> Any:
    """Return the number of words in `CallState.workspace`."""
    return max_ndim * (plan.array_count + 1) + plan.scalar_count


class LaunchLayout(Struct):
    """The operands' addresses and coalesced axes for one launch. The back end may modify it.

    `outer` and `inner` each have at least one axis, and capacity for one more. A row kernel has
    one operand more than its program: the number of unmasked elements at the start of a row,
    which has a start and strides like an address.
    """

    operand_count = Field()
    starts = Field(Int64Pointer)
    scalars = Field(Int64Pointer)
    is_causal = Field()
    outer_dims = Field()  # across rows, or across elements in an elementwise kernel
    outer_ndim = Field()
    outer_size = Field()
    inner_dims = Field()  # within a row. `launch.py` relies on the order of these six fields
    inner_ndim = Field()
    inner_size = Field()

    @property
    def outer(self) -> OffsetCalculator:
        return OffsetCalculator(self.outer_dims, self.outer_ndim, self.operand_count)

    @property
    def inner(self) -> OffsetCalculator:
        return OffsetCalculator(self.inner_dims, self.inner_ndim, self.operand_count)
