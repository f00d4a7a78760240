"""Convert a linear index over strided axes to one address per operand, in generated code."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from .builder import WORD_BYTES, Int, Variable
from .structs import Field, InlineArray, Int64Pointer, Struct


class StridedAxis(Struct):
    length = Field()
    strides = InlineArray()  # in bytes, one per operand


class OffsetCalculator(NamedTuple):
    """An array of `StridedAxis` structs at `address`, with the innermost axis first."""

    address: Int
    axis_count: Int
    operand_count: Int | int

    def get_axis(self, axis: Int | int) -> StridedAxis:
        return StridedAxis(self.address + (self.operand_count + 1) * WORD_BYTES * axis)

    def drop_innermost_axis(self) -> OffsetCalculator:
        """Return a view of the other axes."""
        return OffsetCalculator(self.get_axis(1).address, self.axis_count - 1, self.operand_count)

    def reset_axis(self, axis: Int | int) -> None:
        """Set the length of `axis` to 1 and its strides to 0."""
        entry = self.get_axis(axis)
        entry.length = 1
        with self.address.builder.for_range(0, self.operand_count) as operand:
            entry.strides[operand] = 0

    def swap_axes(self, first: Int | int, second: Int | int) -> None:
        a, b = (Int64Pointer(self.get_axis(axis).address) for axis in (first, second))
        with self.address.builder.for_range(0, self.operand_count + 1) as k:
            a[k], b[k] = b[k], a[k]

    @contextmanager
    def unravel_index(self, linear_index: Int) -> Iterator[tuple[Int, Int]]:
        """Emit a loop over the axes. Yield each axis and `linear_index`'s coordinate along it."""
        builder = linear_index.builder
        quotient = Variable(builder, linear_index)
        with builder.for_range(0, self.axis_count) as axis:
            length, coordinate = self.get_axis(axis).length, Variable(builder, quotient)
            with builder.if_then(axis + 1 < self.axis_count):  # the last axis needs no division
                coordinate.set(quotient.urem(length))
                quotient.set(quotient.udiv(length))
            yield axis, coordinate.get()

    def compute_addresses(self, linear_index: Int, bases: Sequence[Int]) -> tuple[list[Int], Int]:
        """Return each operand's address at `linear_index`, and the innermost coordinate."""
        builder = linear_index.builder
        addresses, innermost = [Variable(builder, base) for base in bases], Variable(builder, 0)
        with self.unravel_index(linear_index) as (axis, coordinate):
            innermost.set(builder.select(axis.equals(0), coordinate, innermost))
            strides = self.get_axis(axis).strides
            for operand, address in enumerate(addresses):
                address.set(address + coordinate * strides[operand])
        return [address.get() for address in addresses], innermost.get()
