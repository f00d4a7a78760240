"""What a trace assumes about its operands' shapes, and how it views those operands.

`fastact_kernels.runtime.plan` defines chunks and views. An input node's *label* is its operand's
name, `(name, chunk index)`, or a `LengthLabel`.
"""

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from types import MappingProxyType
from typing import Any, NamedTuple

from fastact_kernels.ir.graph import Node
from fastact_kernels.ir.ops import Op
from fastact_kernels.runtime.plan import BufferSpec, OperandFlags


class Unknown(Enum):
    """An item of a `ShapePattern` that does not fix the length."""

    ANY = auto()
    NOT_ONE = auto()


ShapePattern = tuple[int | Unknown, ...]


class ShapeRequest(BaseException):
    """Aborts a trace that needs to know more about shapes. The body is then traced again.

    It asks for every operand's ndim, and for the exact length of each (name, axis) in `lengths`
    or, unless `is_exact`, whether that length is 1. A body's `except Exception` does not catch it.
    """

    def __init__(self, lengths: Sequence[tuple[str, int]] = (), is_exact: bool = False) -> None:
        self.lengths, self.is_exact = lengths, is_exact

    def refine(
        self, function_name: str, patterns: Mapping[str, ShapePattern],
        shapes: Mapping[str, Sequence[Any]],
    ) -> dict[str, ShapePattern]:  # fmt: skip
        """Return `patterns` with the answers added. A length in `shapes` is None if unknown."""
        items = {name: [*patterns.get(name, [Unknown.ANY] * len(shapes[name]))] for name in shapes}
        for name, axis in self.lengths:
            if (length := shapes[name][axis]) is None and self.is_exact:
                raise TypeError(
                    f"{function_name}: the body needs the length of axis {axis} of {name}, which "
                    "is not known in advance here; call it from Python, on arrays of known shape"
                )
            items[name][axis] = int(length) if self.is_exact or length == 1 else Unknown.NOT_ONE
        return {name: tuple(pattern) for name, pattern in items.items()}


class LengthLabel(NamedTuple):
    """The label of the scalar that has the length of an operand's own axis."""

    kind: str  # `LENGTH`, which no operand is named
    name: str
    axis: int


LENGTH = "axis length"


class View(NamedTuple):
    """The fields of a `BufferSpec` that select an array's view. The default is the array itself."""

    chunk_count: int | None = 1
    flags: OperandFlags = OperandFlags(0)
    new_axes: frozenset[int] = frozenset()

    @property
    def is_indexed(self) -> bool:
        return OperandFlags.INDEXED in self.flags

    @property
    def has_chunks(self) -> bool:
        return self.chunk_count != 1 or self.is_indexed

    @property
    def added_ndim(self) -> int:
        return len(self.new_axes) - self.is_indexed

    @property
    def layout(self) -> tuple[Any, ...]:
        """Equal for views that map the same indices to the same elements."""
        flags = self.flags & (OperandFlags.INTERLEAVED | OperandFlags.INDEXED)
        return self.chunk_count, flags, self.new_axes

    def apply(self, buffer: BufferSpec) -> BufferSpec:
        if self == View():
            return buffer
        flags = buffer.flags | self.flags | OperandFlags.IS_VIEW
        return buffer._replace(flags=flags, chunk_count=self.chunk_count, new_axes=self.new_axes)


class ShapeSpec(NamedTuple):
    """The default describes a body that works for any shapes, and reduces only the last axis."""

    patterns: Mapping[str, ShapePattern] = MappingProxyType({})  # of every operand, or of none
    views: Mapping[str, View] = MappingProxyType({})
    lengths: tuple[LengthLabel, ...] = ()  # that the graph reads at run time
    reduction_axes: tuple[int, ...] = (-1,)  # negative and sorted
    # The chunks of each concatenation in the body, which must have equal shapes.
    concatenated_parts: tuple[tuple[Node, ...], ...] = ()


def get_chunks(result: Node) -> tuple[Node, ...]:
    """Return the expression for each chunk of a trace's result."""
    return result.args if result.op is Op.CONCATENATE else (result,)


def get_result_view(result: Node) -> View:
    if result.op is not Op.CONCATENATE:
        return View()
    return View(len(result.args), OperandFlags.INTERLEAVED if result.payload else OperandFlags(0))


def split_operand(operand: Node, chunk_count: int) -> list[Node]:
    """Return an input node for each chunk of the operand whose input node is `operand`."""
    return [operand.graph.input((operand.payload, k)) for k in range(chunk_count)]
