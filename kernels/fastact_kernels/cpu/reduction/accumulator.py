"""Running maxima and sums. A sum has twice the precision, so its error does not grow with length.

A float32 sum is a float64. A float64 sum is a compensated (high, low) pair.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from ...ir.graph import Node, apply_op, fma, isnan, where
from ...ir.ops import Op
from ...llvm.builder import I32, Int, Variable
from ..codegen.vectors import ValueMap, VectorEmitter

Components = list[Any]  # the LLVM values that together hold a running value


class Accumulator:
    """A running maximum or sum in each lane.

    If `is_buffered`, terms are combined in the compute type until `flush`. That saves most of the
    wide additions, and shortens the loop-carried dependency chain.
    """

    def __init__(
        self, vectors: VectorEmitter, op: Op = Op.ROW_SUM, is_buffered: bool = False
    ) -> None:
        self._vectors, self._builder, self._op = vectors, vectors.builder, op
        self._is_sum, self._is_buffered = op is Op.ROW_SUM, is_buffered
        self.identity = 0.0 if self._is_sum else -math.inf
        self._empty = vectors.float_type(self.identity or -0.0)  # −0 + x folds to x
        self._buffer = Variable(self._builder, self._empty)
        initial = self._widen(vectors.float_type(self.identity))
        self._components = [Variable(self._builder, component) for component in initial]

    def add(self, values: Any) -> None:
        """`values` may be several times as wide as the accumulator."""
        for terms in self._builder.split(values, self._vectors.width):
            if self._is_buffered:
                self._buffer.set(*self._merge([self._buffer.value], [terms]))
            else:
                self._update(self._widen(terms))

    def add_product(self, left: Any, right: Any) -> None:
        """Like `add(left * right)` for a buffered sum, with fused multiply-adds."""
        vectors = self._vectors
        pairs = (self._builder.split(each, vectors.width) for each in (left, right))
        for factors in zip(*pairs, strict=True):
            self._buffer.set(
                vectors.lower(fma(*map(vectors.to_node, (*factors, self._buffer.value))))
            )

    def flush(self) -> None:
        if self._is_buffered:
            self._update(self._widen(self.take_buffer()))

    def take_buffer(self) -> Any:
        """Return the buffered terms' combination, and clear it."""
        value = self._buffer.value
        self._buffer.set(self._empty)
        return value

    def save(self, address: Int, pitch: Int | int) -> None:
        """Store the flushed running value, with its components `pitch` bytes apart."""
        for k, component in enumerate(self._get()):
            self._builder.store(address + k * pitch, component)

    def load(self, address: Int, pitch: Int | int) -> None:
        self._set(self._read_saved(address, pitch))

    def assign(self, other: Accumulator) -> None:
        self._set(other._get())

    def merge_saved(self, address: Int, pitch: Int | int) -> None:
        self._update(self._read_saved(address, pitch))

    def load_group(self, addresses: list[Int], pitch: int) -> Accumulator:
        """Return an accumulator whose lanes concatenate several saved ones of this type."""
        saved = zip(*(self._read_saved(address, pitch) for address in addresses), strict=True)
        return self._create([self._builder.concatenate(vectors) for vectors in saved])

    def fold(self, max_width: int, group_count: int = 1) -> Accumulator:
        """Merge the halves of each of `group_count` groups of lanes, down to `max_width` lanes."""
        components, width = self._get(), self._vectors.width
        while width > max_width:
            half, width = width // group_count // 2, width // 2
            lanes = [k // half * 2 * half + k % half for k in range(width)]
            low, high = (
                [self._builder.shuffle([k + offset for k in lanes], each) for each in components]
                for offset in (0, half)
            )
            components = self._merge(low, high)
        return self._create(components)

    def emit_result(self, vectors: VectorEmitter) -> Any:
        """Return each lane's result or, if `vectors` has width 1, the horizontal reduction."""
        components = (self.fold(1) if vectors.width == 1 else self)._get()
        if len(components) == 1:
            return self._builder.ir.fptrunc(components[0], vectors.float_type)
        high, low = map(vectors.to_node, components)
        return vectors.lower(where(isnan(low), high, high + low))  # an infinite sum has no error

    def _create(self, components: Components) -> Accumulator:
        if (width := components[0].type.count) == 1:
            components = [self._builder.ir.extract_element(each, I32(0)) for each in components]
        accumulator = Accumulator(self._vectors.with_width(width), self._op)
        accumulator._set(components)
        return accumulator

    def _get(self) -> Components:
        return [variable.value for variable in self._components]

    def _set(self, components: Components) -> None:
        for variable, component in zip(self._components, components, strict=True):
            variable.set(component)

    def _update(self, new: Components) -> None:
        self._set(self._merge(self._get(), new))

    def _read_saved(self, address: Int, pitch: Int | int) -> Components:
        types = [component.type for component in self._get()]
        return [self._builder.load(address + k * pitch, each).value for k, each in enumerate(types)]

    def _widen(self, values: Any) -> Components:
        vectors = self._vectors
        if not self._is_sum:
            return [values]
        if vectors.itemsize == 4:
            return [self._builder.ir.fpext(values, vectors.vector_of(ir.DoubleType()))]
        return [values, vectors.float_type(-0.0)]

    def _merge(self, running: Components, new: Components) -> Components:
        merge: Callable[..., tuple[Node, ...]] = _merge_max
        if self._is_sum:
            merge = _merge_compensated_sum if len(new) == 2 else _merge_sum
        vectors, known = self._vectors, ValueMap()
        return [vectors.lower(node, known) for node in merge(*map(vectors.to_node, running + new))]


class GroupedSum(Accumulator):
    """A buffered sum with a second level: several buffers are added in the compute type too."""

    def __init__(self, vectors: VectorEmitter) -> None:
        super().__init__(vectors, is_buffered=True)
        self._group = Variable(self._builder, self._empty)

    def flush(self) -> None:
        """Does nothing: the loop calls `carry` and `flush_group` instead."""

    def carry(self) -> None:
        self._group.set(self._builder.ir.fadd(self._group.value, self.take_buffer()))

    def flush_group(self) -> None:
        self._update(self._widen(self._group.value))
        self._group.set(self._empty)

    def carry_interleaved(self, slot: Int, is_first: Int, is_last: Int) -> None:
        """`carry` for one of several groups in progress, which is kept at the address `slot`."""
        builder = self._builder
        with builder.if_then(~is_first):
            self._group.set(builder.load(slot, self._vectors.float_type))
        self.carry()
        with builder.if_then(is_last):
            self.flush_group()
        builder.store(slot, self._group.value)
        self._group.set(self._empty)


def _merge_max(running: Node, new: Node) -> tuple[Node, ...]:
    return (apply_op(Op.MAX_IGNORING_NAN, running, new),)


def _merge_sum(running: Node, new: Node) -> tuple[Node, ...]:
    return (running + new,)


def _merge_compensated_sum(
    high: Node, low: Node, new_high: Node, new_low: Node
) -> tuple[Node, ...]:
    """Knuth's two-sum: `low` accumulates the rounding errors of `high`."""
    total = high + new_high
    rounded_addend = total - high
    return total, low + ((high - (total - rounded_addend)) + (new_high - rounded_addend) + new_low)
