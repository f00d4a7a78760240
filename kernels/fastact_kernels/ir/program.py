"""`Program`: the graph and operands of one kernel, which is the input to every back end."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np

from ..locking import compiler_lock
from .decompose import CompositeSelector, decompose_graph, get_default_composite
from .graph import DOUBLE, HALF, SINGLE, Node, Precision, toposort
from .reduction_invariants import ReductionInvariants
from .zero_absorbing import ZeroAbsorbingLowering, lower_zero_absorbing_inline

DType = np.dtype[Any]

MAX_GROUP_SIZE = 4  # see `KernelOperand.group_size`


def get_compute_dtype(dtype: DType) -> DType:
    return np.dtype(np.float64 if dtype.itemsize == 8 else np.float32)


class KernelOperand(NamedTuple):
    """An array that a program reads into a node, or writes from one."""

    node: Node
    dtype: DType
    is_aligned: bool = True
    # A hint: this many operands, from this one on, may be interleaved chunks of one array.
    group_size: int = 1
    is_uniform: bool = False  # an input with one element, which is broadcast along every axis


@dataclass(frozen=True, eq=False)
class Program:
    """The operands are the inputs, row inputs, results, row results and column results, in order.

    A row is a set of elements that are reduced together. Row inputs and row results have one value
    per row. A column result is its node's sum over all rows; only the CUDA back end supports it.
    """

    name: str
    dtype: DType  # of the call; it determines the compute type
    inputs: tuple[KernelOperand, ...]
    results: tuple[KernelOperand, ...]
    scalars: tuple[Node, ...] = ()
    row_inputs: tuple[KernelOperand, ...] = ()
    row_results: tuple[KernelOperand, ...] = ()
    column_results: tuple[KernelOperand, ...] = ()
    is_rowwise: bool = False
    sums_gradients: bool = False  # each row result is a `row_sum` of the terms of a gradient
    # No cancellation can follow the composite ops, so 16-bit results may use approximations.
    allow_approximate: bool = False
    may_flush: bool = False  # subnormal results may become 0
    # If not None, the result of every masked element. Reductions skip those elements: the ones that
    # a causal mask hides and, if `is_masked`, the ones where the last input is False.
    masked_value: float | None = None
    is_masked: bool = False
    accumulator_count: int = 0  # the last inputs and results; see cpu/summation/driver.py

    @property
    def operands(self) -> tuple[KernelOperand, ...]:
        return (
            *self.inputs,
            *self.row_inputs,
            *self.results,
            *self.row_results,
            *self.column_results,
        )

    @property
    def roots(self) -> list[Node]:
        return [
            operand.node for operand in (*self.results, *self.row_results, *self.column_results)
        ]

    @property
    def identifier(self) -> str:
        """The name, reduced to characters that are valid in a C identifier."""
        return "_".join(re.findall("[A-Za-z0-9]+", self.name))[:64]

    @property
    def precision(self) -> Precision:
        if self.dtype.itemsize == 8:
            return DOUBLE
        return HALF if self.dtype.itemsize == 2 and self.allow_approximate else SINGLE

    def find_row_invariants(self) -> ReductionInvariants:
        return ReductionInvariants(
            {node.payload for node in (*self.scalars, *(p.node for p in self.row_inputs))}
        )

    def decompose(
        self,
        precision: Precision,
        select_composite: CompositeSelector = get_default_composite,
        lower_zero_absorbing: ZeroAbsorbingLowering = lower_zero_absorbing_inline,
    ) -> Program:
        """Return the program in primitive operations."""
        return self.rewrite(
            lambda roots: decompose_graph(roots, precision, select_composite, lower_zero_absorbing)
        )

    def rewrite(self, transform: Callable[[list[Node]], list[Node]]) -> Program:
        """Return the program with `transform` applied to all operand and scalar nodes at once."""
        nodes = iter(transform([*(operand.node for operand in self.operands), *self.scalars]))
        operands: dict[str, Any] = {
            name: tuple(operand._replace(node=next(nodes)) for operand in getattr(self, name))
            for name in _OPERAND_FIELDS
        }
        return replace(self, **operands, scalars=tuple(nodes))


_OPERAND_FIELDS = ("inputs", "row_inputs", "results", "row_results", "column_results")
_programs: WeakValueDictionary[Hashable, Program] = WeakValueDictionary()


def intern_program(program: Program) -> Program:
    """Return a live program that is structurally equal, to reuse its kernels, or else `program`."""
    order = toposort([*(operand.node for operand in program.operands), *program.scalars])
    index = {node: k for k, node in enumerate(order)}
    key = (
        tuple((node.op, node.payload_key, *(index[arg] for arg in node.args)) for node in order),
        tuple(
            tuple((index[p.node], *p[1:]) for p in getattr(program, name))
            for name in _OPERAND_FIELDS
        ),
        tuple(index[node] for node in program.scalars),
        *(
            getattr(program, f.name)
            for f in fields(program)
            if f.name not in (*_OPERAND_FIELDS, "scalars")
        ),
    )
    return _programs.setdefault(key, program)


def cache_per_program[T](create: Callable[[Program], T]) -> Callable[[Program], T]:
    """Memoize `create`. An entry is freed with its program."""
    cache: WeakKeyDictionary[Program, T] = WeakKeyDictionary()

    def get_or_create(program: Program) -> T:
        with compiler_lock():
            if program not in cache:
                cache[program] = create(program)
            return cache[program]

    return get_or_create
