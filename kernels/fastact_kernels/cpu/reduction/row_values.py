"""Where a reduction kernel keeps the values that are constant along a row, such as 1/sum."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from ...ir.graph import Node, toposort
from ...ir.reduction_fixed_point import get_state, get_update
from ...llvm.builder import I32, WORD_BYTES, Int, Variable
from ..codegen.vectors import ValueMap, VectorEmitter
from .accumulator import Accumulator
from .loops import MAX_BATCH_ROWS, ContiguousLoop, RowLoop

GROUP_ROWS = 4  # whose row values are computed in one vector
_MAX_SAVED_LANES = 4  # of a row's accumulator


def _emit_any_greater(vectors: VectorEmitter, left: Any, right: Any) -> Int:
    builder = vectors.builder
    lanes = builder.ir.bitcast(builder.ir.fcmp_ordered(">", left, right), ir.IntType(vectors.width))
    return builder.to_int(builder.ir.icmp_unsigned("!=", lanes, lanes.type(0)))


class RowValues:
    """In registers, for loops whose work item is one row or one vector of rows.

    `values` is valid inside `for_each_row`, and the `define` methods may be called only there.
    """

    def __init__(self, loop: RowLoop, scalars: ValueMap) -> None:
        self.loop, self.values = loop, scalars
        self._states: dict[Node, Variable] = {}

    @contextmanager
    def for_each_row(self, roots: Sequence[Node], cached: Node | None = None) -> Iterator[None]:
        """`values` then has at least those that `roots` need, given the value of `cached`."""
        yield

    def define(self, node: Node, value: Any) -> None:
        self.values[node] = value

    def define_reduction(self, node: Node, accumulator: Accumulator) -> None:
        self.values[node] = accumulator.emit_result(self.loop.row_vectors)

    def evaluate(self, nodes: Sequence[Node]) -> None:
        """Compute `nodes` for every row, from the values defined so far."""
        for node in nodes:
            self.loop.row_vectors.lower(node, self.values)

    def initialize_states(self, initial_states: Mapping[Node, Node]) -> None:
        """Call this before a fixed-point iteration, and `load_states` at the top of its body."""
        self._states = {
            state: Variable(self.loop.builder, self.loop.row_vectors.lower(initial, self.values))
            for state, initial in initial_states.items()
        }

    def load_states(self) -> None:
        self.values |= {state: variable.value for state, variable in self._states.items()}

    def update_states(self, fixed_points: Sequence[Node]) -> Int:
        """Define `fixed_points` as the new states. Return whether any row's state increased."""
        vectors, has_increased = self.loop.row_vectors, self.loop.builder.to_int(0).not_equals(0)
        for node in fixed_points:
            self.values[node] = update = vectors.lower(get_update(node), self.values)
            has_increased |= _emit_any_greater(vectors, update, self.values[get_state(node)])
            self._states[get_state(node)].set(update)
        return has_increased


class BatchedRowValues(RowValues):
    """On the stack, in one array per node, for a batch of rows.

    Horizontal reductions, divisions and square roots dominate a short row's time, so they are
    vectorized across GROUP_ROWS rows. The bits are those of `RowValues`.
    """

    loop: ContiguousLoop

    def __init__(self, loop: ContiguousLoop, scalars: ValueMap) -> None:
        super().__init__(loop, scalars)
        self._builder, self._vectors = loop.builder, loop.vectors.with_width(GROUP_ROWS)
        self._scalars, self._arrays = dict(scalars), dict[Node, Int]()
        # For each newly defined node: a function from row indices to their vector of values.
        self._pending: dict[Node, Callable[[list[Int]], Any]] = {}

    @contextmanager
    def for_each_row(self, roots: Sequence[Node], cached: Node | None = None) -> Iterator[None]:
        needed = set(toposort(roots, stop_at={*self._arrays, cached}))
        with self.loop.for_each_row() as self._row:
            vectors = self.loop.row_vectors
            self.values = self._scalars | {
                n: self._load(n, self._row, vectors) for n in self._arrays if n in needed
            }
            yield

    def define(self, node: Node, value: Any) -> None:
        builder = self._builder
        array = builder.alloca(MAX_BATCH_ROWS * WORD_BYTES)
        builder.store(array + self._row * WORD_BYTES, value)

        def gather(rows: list[Int]) -> Any:
            vector = self._vectors.float_type(None)
            for lane, row in enumerate(rows):
                element = builder.load(array + row * WORD_BYTES, value.type).value
                vector = builder.ir.insert_element(vector, element, I32(lane))
            return vector

        self._pending[node] = gather

    def define_reduction(self, node: Node, accumulator: Accumulator) -> None:
        folded, pitch = accumulator.fold(_MAX_SAVED_LANES), _MAX_SAVED_LANES * WORD_BYTES
        array = self._builder.alloca(MAX_BATCH_ROWS * 2 * pitch)
        folded.save(array + self._row * (2 * pitch), pitch)

        def reduce_rows(rows: list[Int]) -> Any:
            group = folded.load_group([array + row * (2 * pitch) for row in rows], pitch)
            return group.fold(GROUP_ROWS, GROUP_ROWS).emit_result(self._vectors)

        self._pending[node] = reduce_rows

    def evaluate(self, nodes: Sequence[Node]) -> None:
        builder, vectors, row_count = self._builder, self._vectors, self.loop.row_count
        if not (new_nodes := [*self._pending, *nodes]):
            return
        with builder.for_range(0, row_count, GROUP_ROWS) as first:
            # Unused lanes repeat the last row, as arbitrary values could take slow paths.
            rows = [builder.min(first + lane, row_count - 1) for lane in range(GROUP_ROWS)]
            known = {node: load(rows) for node, load in self._pending.items()}
            for node in toposort(nodes, stop_at={*self._arrays, *known}):
                if node in self._arrays:
                    known[node] = self._load(node, first, vectors)
                elif node in self._scalars:
                    known[node] = vectors.splat(self._scalars[node])
            for node in new_nodes:
                value = vectors.lower(node, known)
                self._arrays[node] = array = builder.alloca(MAX_BATCH_ROWS * vectors.itemsize)
                stored = builder.ir.sext(value, vectors.int_type) if node.is_mask else value
                builder.store(array + first * vectors.itemsize, stored)
        self._pending = {}

    def initialize_states(self, initial_states: Mapping[Node, Node]) -> None:
        with self.for_each_row([*initial_states.values()]):
            for state, initial in initial_states.items():
                self.define(state, self.loop.row_vectors.lower(initial, self.values))
        self.evaluate([])

    def update_states(self, fixed_points: Sequence[Node]) -> Int:
        builder, vectors = self._builder, self._vectors
        self.evaluate([*map(get_update, fixed_points)])
        has_increased = Variable(builder, builder.to_int(0).not_equals(0))
        with builder.for_range(0, self.loop.row_count, GROUP_ROWS) as first:
            for node in fixed_points:
                state, update = (self._load(arg, first, vectors) for arg in node.args)
                has_increased.set(has_increased | _emit_any_greater(vectors, update, state))
                self._arrays[node] = array = self._arrays[get_state(node)]
                builder.store(array + first * vectors.itemsize, update)
        return has_increased.get()

    def _load(self, node: Node, row: Int, vectors: Any) -> Any:
        address = self._arrays[node] + row * vectors.itemsize
        if not node.is_mask:
            return self._builder.load(address, vectors.float_type).value
        bits = self._builder.load(address, vectors.int_type).value
        return self._builder.ir.icmp_signed("<", bits, bits.type(None))
