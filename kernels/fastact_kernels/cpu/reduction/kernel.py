"""Emit the kernels of a program with reductions: a loop over each row per scheduled pass.

This module emits the arithmetic of the passes. `loops.py` emits the loops around it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from ...ir.graph import Node, toposort
from ...ir.ops import Op
from ...ir.program import KernelOperand, Program, cache_per_program
from ...ir.reduction_fixed_point import MAX_ITERATIONS, get_initial_state, get_state
from ...ir.reduction_schedule import ReductionPass, ReductionSchedule, schedule_reductions
from ...llvm.builder import Builder, Int, Variable, compile_function
from ...llvm.float_mode import default_float_mode
from ...llvm.jit import CompiledFunction, get_target
from ...llvm.structs import Field, Int64Pointer, Struct
from ..codegen import storage
from ..codegen.cache_keys import compute_program_key
from ..codegen.vectors import REGISTERS_PER_VECTOR, ValueMap, VectorEmitter, get_vector_width
from ..decompose import decompose_for_cpu
from . import loops, recomputation
from .accumulator import Accumulator, GroupedSum
from .loops import PassBody, RowLoop, Tile
from .row_values import BatchedRowValues, RowValues


class ReductionKernels(NamedTuple):
    """One `kernel(arguments, start_item, stop_item)` per loop class.

    All are compiled together, so that no new shape waits for the compiler.
    """

    contiguous: CompiledFunction
    inner: CompiledFunction
    outer: CompiledFunction
    width: int
    has_iteration: int
    reduction_count: int  # at most, with every iteration counted
    output_stage: int  # the index of the pass that writes the results


class KernelDescriptor(Struct):
    """`ReductionKernels` and the operands' properties, for generated code."""

    contiguous = Field()
    inner = Field()
    outer = Field()
    width = Field()
    has_iteration = Field()
    reduction_count = Field()
    output_stage = Field()
    input_count = Field()
    max_contiguous_length = Field()
    # One entry per operand.
    is_row_value = Field(Int64Pointer)
    itemsizes = Field(Int64Pointer)
    copy_functions = Field(Int64Pointer)


def build_kernels(traced: Program, use_disk_cache: bool = True) -> ReductionKernels:
    program, precision = decompose_for_cpu(traced), traced.precision
    width = get_vector_width(precision)
    schedule = schedule_reductions(
        [result.node for result in program.results],
        [result.node for result in program.row_results],
        program.find_row_invariants(),
    )
    reductions = [node for each in schedule.passes for node in each.reductions]
    is_ordered = any(node.payload for node in reductions)

    def emit(cls: type[RowLoop], builder: Builder, arguments: Int, start: Int, stop: Int) -> None:
        vectors = VectorEmitter(builder, precision, width, program.may_flush)
        # The other loops gain nothing. AVX-512 and NEON have twice the registers.
        is_avx2 = get_target().instruction_set == "AVX2"
        vectors.reloads_coefficients = is_avx2 and cls is loops.ContiguousLoop
        loop = cls(vectors, program, loops.ReductionArguments(arguments), is_ordered)
        if _can_cache_in_result(program, schedule):
            loop.allow_cache_in_result()
        with default_float_mode(builder, program.may_flush), loop.for_each_item(start, stop):
            with builder.breakable_block() as break_if:
                _ItemEmitter(loop, schedule, break_if).emit()

    name = f"{program.identifier}_{program.dtype.name}"
    key = compute_program_key(program, "reduction") if use_disk_cache else None
    contiguous, inner, outer = (
        compile_function(
            f"{name}_{cls.__name__}", 3, partial(emit, cls), is_permanent=False, cache_key=key
        )
        for cls in (loops.ContiguousLoop, loops.InnerLoop, loops.OuterLoop)
    )
    reduction_count = sum(
        len(each.reductions) * (MAX_ITERATIONS if each.fixed_points else 1)
        for each in schedule.passes
    )
    output_stage = len(schedule.passes) - (not schedule.needs_output_pass)
    return ReductionKernels(
        contiguous, inner, outer, width, int(schedule.has_iteration), reduction_count, output_stage
    )


compile_kernels = cache_per_program(build_kernels)


def _can_cache_in_result(program: Program, schedule: ReductionSchedule) -> bool:
    """The output pass must read no input, because the result may alias one."""
    cached = [each.cached_value for each in schedule.passes if not each.is_cheap]
    if len(cached) != 1 or schedule.passes[-1].is_cheap or len(program.results) != 1:
        return False
    (result,) = program.results
    row_values = program.find_row_invariants().find_frontier([result.node])
    needed = toposort([result.node], stop_at={*cached, *row_values})
    reads_input = any(operand.node in needed for operand in program.inputs)
    return result.dtype == program.precision.dtype and not reads_input


def _create_accumulator(loop: RowLoop, reduction: Node) -> Accumulator:
    if reduction.payload == REGISTERS_PER_VECTOR * loops.VECTORS_PER_GROUP:
        return GroupedSum(loop.accumulator_vectors)
    is_buffered = reduction.op is Op.ROW_MAX or bool(reduction.payload)
    return Accumulator(loop.accumulator_vectors, reduction.op, is_buffered)


class _ItemEmitter:
    """Emits every pass over one work item. `break_if` skips the rest of that item."""

    def __init__(
        self, loop: RowLoop, schedule: ReductionSchedule, break_if: Callable[[Int], None]
    ) -> None:
        self.loop, self.program, self.builder = loop, loop.program, loop.builder
        self.break_if = break_if
        # For split rows. These are run-time values from the first repeated pass on.
        self.stage: Int | int = 0
        self.finished_reduction_count: Int | int = 0
        self.input_indices = {operand.node: k for k, operand in enumerate(loop.program.inputs)}
        self.mask_indices = [len(loop.inputs) - 1] * loop.program.is_masked
        self.cached_node: Node | None = None
        self.invariants = loop.program.find_row_invariants()
        self.leaves_by_node: dict[Node, set[Node]] = {}
        self.needed = set(toposort(loop.program.roots))
        scalars = enumerate(loop.program.scalars)
        values = {node: loop.load_scalar(k) for k, node in scalars if node in self.needed}
        self.schedule, self.rows = schedule, RowValues(loop, values)
        self.outlined: recomputation.OutlinedRecomputation | None = None
        cached = [each.cached_value for each in schedule.passes if each.cached_value is not None]
        if isinstance(loop, loops.ContiguousLoop):
            self.rows = BatchedRowValues(loop, values)
        elif len(nodes := list(dict.fromkeys(cached))) > recomputation.MAX_INLINE_VALUES:
            self.outlined = recomputation.OutlinedRecomputation(loop, nodes)

    def emit(self) -> None:
        schedule = self.schedule
        # The terms that a short sum multiplies itself. This changes the rounding, so it must not
        # depend on what a loop class caches.
        cached = {each.cached_value for each in schedule.passes}
        terms = {term for each in schedule.passes for term in each.terms} - cached
        invariants = self.program.find_row_invariants()
        self.products = {term for term in terms if term.op is Op.MUL and term not in invariants}
        self._load_row_inputs()
        self.rows.evaluate(schedule.row_values)
        output_passes = [ReductionPass([], None, True, [])] * schedule.needs_output_pass
        passes = [*schedule.passes, *output_passes]
        for index, current in enumerate(passes):
            results = self.program.results if index == len(passes) - 1 else ()
            roots = [*current.terms, *(result.node for result in results)]
            roots += [] if current.cached_value is None else [current.cached_value]
            if self.outlined:
                self.outlined.save_row_values(self.rows.values)
            with self._repeat_until_converged(current.fixed_points):
                with self.rows.for_each_row(roots, self.cached_node):
                    # Middle passes are compute-bound, which leaves bandwidth for prefetching.
                    self._emit_pass(current, results, 0 < index < len(schedule.passes))
            self.rows.evaluate(current.row_values)
        self._store_row_results()

    @contextmanager
    def _repeat_until_converged(self, fixed_points: Sequence[Node]) -> Iterator[None]:
        """Emit a do-while loop, unless `fixed_points` is empty.

        Each iteration of a split row is a stage, which replays the earlier iterations from their
        saved partial results.
        """
        if not fixed_points:
            yield
            return
        builder, rows = self.builder, self.rows
        states = {get_state(node): get_initial_state(node) for node in fixed_points}
        rows.initialize_states(states)
        iteration, stage, reduction_count = (
            Variable(builder, value) for value in (0, self.stage, self.finished_reduction_count)
        )
        body, done = map(builder.ir.append_basic_block, ("iteration", "converged"))
        builder.ir.branch(body)
        builder.ir.position_at_end(body)
        self.stage, self.finished_reduction_count = stage.get(), reduction_count.get()
        rows.load_states()
        yield
        has_increased = rows.update_states(fixed_points)
        iteration.set(iteration + 1)
        stage.set(self.stage)
        reduction_count.set(self.finished_reduction_count)
        builder.ir.cbranch((has_increased & (iteration < MAX_ITERATIONS)).value, body, done)
        builder.ir.position_at_end(done)

    def _load_row_inputs(self) -> None:
        loop, program = self.loop, self.program
        counts = [node for node in self.needed if node.op is Op.VISIBLE_COUNT]
        if program.row_inputs or counts:
            with self.rows.for_each_row([]):
                for k, operand in enumerate(program.row_inputs, len(program.inputs)):
                    self.rows.define(operand.node, loop.load_row_value(k))
                for node in counts:
                    self.rows.define(node, loop.emit_visible_count())

    def _store_row_results(self) -> None:
        loop = self.loop
        if not self.program.row_results:
            return
        if loop.can_split:
            self.break_if(loop.part > 0)
        with self.rows.for_each_row([result.node for result in self.program.row_results]):
            for k, result in enumerate(self.program.row_results, loop.results.stop):
                loop.store_row_value(k, loop.row_vectors.lower(result.node, self.rows.values))

    def _emit_pass(
        self, current: ReductionPass, results: Sequence[KernelOperand], prefetches: bool
    ) -> None:
        loop, masked_value = self.loop, self.program.masked_value
        accumulators = [_create_accumulator(loop, node) for node in current.reductions]
        roots = [*current.terms, *(result.node for result in results)]
        writes = loop.results[: len(results)]
        # An inner loop reloads its inputs as fast as the cache. An outer loop's may be strided.
        recomputes = current.is_cheap and isinstance(loop, loops.InnerLoop)
        is_cached = current.cached_value is self.cached_node
        to_cache = None if recomputes or is_cached else current.cached_value
        # `roots` may reach the value to cache only through the one that is already cached.
        evaluated = roots if to_cache is None else [*roots, to_cache]

        def store(tile: Tile, k: int, values: Any) -> None:
            storage.store(tile.vectors, tile.addresses[k], values, loop.dtypes[k], tile.bounds_mask)

        def emit_tile(tile: Tile) -> None:
            known, included = self._load_leaves(tile, evaluated), self._load_included_mask(tile)
            values = [tile.vectors.lower(root, known) for root in roots]
            for accumulator, node in zip(accumulators, current.reductions, strict=True):
                (term,), identity = node.args, accumulator.identity
                if node.payload and term in self.products:
                    factors = (tile.vectors.lower(arg, known) for arg in term.args)
                    accumulator.add_product(*(self._select(included, x, identity) for x in factors))
                else:
                    accumulator.add(self._select(included, known[term], identity))
            if to_cache is not None:
                self.builder.store(tile.cache_address, tile.vectors.lower(to_cache, known))
            for k, result in zip(writes, values[len(accumulators) :], strict=True):
                store(tile, k, self._select(included, result, masked_value))

        def emit_hidden_tile(tile: Tile) -> None:
            for k in writes:
                store(tile, k, tile.vectors.float_type(masked_value or 0.0))

        def flush() -> None:
            for accumulator in accumulators:
                accumulator.flush()

        needed = self._find_leaves(roots)
        reads = [k for node, k in self.input_indices.items() if node in needed] + self.mask_indices
        is_ordered = any(node.payload for node in current.reductions)
        hidden = emit_hidden_tile if results and masked_value is not None else None
        grouped = [each for each in accumulators if isinstance(each, GroupedSum)]
        body = PassBody(emit_tile, reads, writes, flush, is_ordered, hidden, prefetches, grouped)
        with self.builder.if_then(~loop.is_split | loop.arguments.stage.equals(self.stage)):
            loop.emit_pass(body)
        if loop.can_split and accumulators:
            with self.builder.if_then(loop.is_split, likely=False):
                self._merge_parts(accumulators)
            self.stage += 1
            self.finished_reduction_count += len(accumulators)
        self.cached_node = self.cached_node if to_cache is None else to_cache
        for node, accumulator in zip(current.reductions, accumulators, strict=True):
            self.rows.define_reduction(node, accumulator)

    def _find_leaves(self, roots: Sequence[Node]) -> set[Node]:
        """Return the leaves that `roots` read for each element, if no value is cached."""
        memo = self.leaves_by_node
        for node in toposort(roots, stop_at=memo):
            if node in self.invariants:
                memo[node] = set()
            elif node not in memo:
                memo[node] = set().union(*(memo[a] for a in node.args)) if node.args else {node}
        return set().union(*(memo[root] for root in roots))

    def _merge_parts(self, accumulators: list[Accumulator]) -> None:
        """In this pass's stage, save the part's accumulators and break. Later, merge all parts'."""
        builder, arguments = self.builder, self.loop.arguments
        indexed = list(enumerate(accumulators))

        def get_address(index: int, part: Int) -> Int:
            first = arguments.part_count * (self.finished_reduction_count + index)
            return arguments.partials + (first + part) * loops.PARTIAL_BYTES

        is_own_stage = arguments.stage.equals(self.stage)
        with builder.if_then(is_own_stage):
            arguments.last_stage[0] = self.stage + 1
            for index, accumulator in indexed:
                accumulator.save(get_address(index, self.loop.part), loops.PARTIAL_BYTES // 2)
        self.break_if(is_own_stage)
        with builder.for_range(0, arguments.part_count) as part:
            for index, accumulator in indexed:
                accumulator.merge_saved(get_address(index, part), loops.PARTIAL_BYTES // 2)

    def _load_leaves(self, tile: Tile, roots: list[Node]) -> ValueMap:
        """Load the inputs, row values and cached value that `roots` depend on."""
        loop, vectors, cached = self.loop, tile.vectors, self.cached_node

        def load(nodes: list[Node]) -> ValueMap:
            known = ValueMap()
            for node in nodes:
                if node in self.rows.values:
                    value = self.rows.values[node]
                    known[node] = value if vectors is loop.row_vectors else vectors.splat(value)
                elif (k := self.input_indices.get(node)) is not None:
                    known[node] = loop.load(tile, k)
                elif node.op is Op.ROW_INDEX:
                    known[node] = loop.emit_row_indices(tile)
            return known

        def load_cached() -> Any:
            return self.builder.load(tile.cache_address, vectors.float_type).value

        def recompute(node: Node) -> Any:
            if self.outlined is None:
                return vectors.lower(node, load(toposort([node], stop_at=self.rows.values)))
            needed = self._find_leaves([node])
            leaves = load([leaf for leaf in self.outlined.element_leaves if leaf in needed])
            return self.outlined.emit_call(vectors, node, leaves)

        needed = toposort(roots, stop_at={*self.rows.values, cached})
        known = load(needed)
        if cached is not None and cached in needed:
            if isinstance(loop, loops.ContiguousLoop):  # its rows always fit in the cache
                known[cached] = load_cached()
            else:
                branches = load_cached, partial(recompute, cached)
                known[cached] = self.builder.if_else(loop.has_cache, *branches, likely=True)
        return known

    def _load_included_mask(self, tile: Tile) -> Any:
        """Return the visible lanes that the mask operand selects, or None for all lanes."""
        for k in self.mask_indices:
            return storage.load_mask(tile.vectors, tile.addresses[k], tile.visible_mask)
        return tile.visible_mask

    def _select(self, mask: Any, values: Any, fill_value: float | None) -> Any:
        if mask is None or fill_value is None:
            return values
        return self.builder.ir.select(mask, values, values.type(fill_value))
