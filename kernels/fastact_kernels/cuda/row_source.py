"""Render a row program as the `Program` struct that templates/rows.cuh instantiates.

A *pass* is one loop over a row, and *invariants* are the values that are constant along it.
row_config.py defines the terms of tiling.
"""

import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from itertools import chain
from typing import NamedTuple

from ..ir.graph import Graph, Node, rewrite, toposort
from ..ir.ops import Op
from ..ir.program import Program, cache_per_program
from ..ir.reduction_fixed_point import MAX_ITERATIONS, get_initial_state, get_state, get_update
from ..ir.reduction_schedule import ReductionSchedule, schedule_reductions
from . import module_builder as cpp
from .access import Access
from .fast_math import decompose_program
from .module_builder import CudaModule, get_nodes, map_elements_to_nodes, map_nodes_to_elements
from .online_softmax import find_rescaling, is_fraction_sum
from .renderer import render_body, render_literal, render_statements

_TEMPLATES = ("reductions", "row_group", "staging", "row_tile", "rows")
_TEMPLATE_CONSTANTS = (  # the fields of `RowKernelConfig` that the templates read
    *("vector_size", "vectors", "vector_stride", "rows", "lanes", "spacing", "spans_block"),
    *("cluster_size", "is_across", "is_streamed", "is_online", "inner_axis_count"),
    *("has_masked_suffix", "has_partial_vectors", "max_threads"),
    *("staging_buffers", "staging_bytes"),
)
_MIN_CACHED_OPERATIONS = 4  # a cheaper value is recomputed, to save registers


class RowKernelConfig(NamedTuple):
    """The compile-time parameters of a row kernel, which row_config.py chooses."""

    vector_size: int
    vectors: int  # per row in a tile
    vector_stride: int  # the distance between them, in vectors
    lanes: int  # threads per row within one warp
    is_across: bool  # whether adjacent threads have adjacent rows
    inner_axis_count: int
    has_many_axes: bool
    has_masked_suffix: bool
    has_partial_vectors: bool
    invariant_inputs: tuple[int, ...]  # broadcast along the row, and so loaded as row inputs
    resident_inputs: tuple[int, ...]  # kept in registers; each pass reloads the other inputs
    rows: int = 1  # per tile
    spacing: int = 1  # the distance between the lanes that share a row
    spans_block: bool = False  # whether a row is shared by more than one warp
    cluster_size: int = 1
    is_streamed: bool = False
    is_online: bool = False  # see online_softmax.py
    caches_value: bool = False  # whether a costly value stays in registers between passes
    accesses: tuple[Access, ...] = ()
    staging_buffers: int = 0  # per warp
    staging_bytes: int = 0  # per buffer
    max_threads: int = 0  # per block

    @property
    def loop_name(self) -> str:
        if self.is_streamed:
            return "streamed"
        return "cluster" if self.cluster_size > 1 else "block" if self.spans_block else "warp"


class ProgramTraits(NamedTuple):
    """The properties of a program that do not depend on its layout."""

    decomposed: Program
    pass_count: int  # of reduction passes
    reduction_count: int
    max_pass_reductions: int
    has_results: bool  # whether it has elementwise or column results
    fuses_last_pass: bool  # whether the last reduction pass can also write them
    has_cached_value: bool
    can_be_online: bool
    has_iteration: bool

    @property
    def reads_inputs_once(self) -> bool:
        pass_count = self.pass_count + (self.has_results and not self.fuses_last_pass)
        return pass_count <= 1 and not self.has_iteration

    @property
    def compensates_columns(self) -> bool:
        return self.decomposed.dtype.itemsize > 2


def _get_element_outputs(program: Program) -> list[Node]:
    return get_nodes((*program.results, *program.column_results))


def _schedule_passes(program: Program) -> ReductionSchedule:
    outputs = _get_element_outputs(program), get_nodes(program.row_results)
    return schedule_reductions(*outputs, program.find_row_invariants(), _MIN_CACHED_OPERATIONS)


def _drop_cache_hints(roots: Sequence[Node]) -> list[Node]:
    graph = roots[0].graph
    return rewrite(roots, graph, lambda node, *args: args[0] if node.op is Op.CACHE else None)


def find_scale(program: Program) -> Node | None:
    """Return the scalar that a SELECT_IF_ONE node tests, or None."""
    scales = (node.args[0] for node in toposort(program.roots) if node.op is Op.SELECT_IF_ONE)
    return next((scale for scale in scales if scale in program.scalars), None)


@cache_per_program
def fold_unit_scale(program: Program) -> Program:
    """Specialize `program` for a scale of 1. Its results are bitwise identical."""
    scale = find_scale(program)

    def fold(node: Node, *args: Node) -> Node | None:
        return args[1] if node.op is Op.SELECT_IF_ONE and node.args[0] is scale else None

    return program.rewrite(lambda roots: rewrite(roots, Graph(), fold))


@cache_per_program
def analyze_program(program: Program) -> ProgramTraits:
    decomposed = decompose_program(program).rewrite(_drop_cache_hints)
    schedule, has_results = _schedule_passes(decomposed), bool(_get_element_outputs(program))
    counts = [len(reduction_pass.reductions) for reduction_pass in schedule.passes]
    return ProgramTraits(
        decomposed, len(counts), sum(counts), max(counts, default=0), has_results,
        fuses_last_pass=has_results and not schedule.needs_output_pass,
        has_cached_value=any(p.cached_value is not None for p in schedule.passes),
        can_be_online=find_rescaling(schedule.passes) is not None,
        has_iteration=schedule.has_iteration,
    )  # fmt: skip


class _RowRenderer:
    def __init__(self, program: Program, config: RowKernelConfig) -> None:
        self.traits, self.config = analyze_program(program), config
        program = self.traits.decomposed
        self.operands = program.operands  # in the order of the kernel's parameters
        input_count = len(program.inputs)
        self.input_indices = [k for k in range(input_count) if k not in config.invariant_inputs]
        first_result = input_count + len(program.row_inputs)
        self.row_input_indices = [*range(input_count, first_result), *config.invariant_inputs]
        self.result_indices = range(first_result, first_result + len(program.results))
        self.program = program = replace(
            program,
            inputs=tuple(program.operands[k] for k in self.input_indices),
            row_inputs=tuple(program.operands[k] for k in self.row_input_indices),
        )
        schedule, graph = _schedule_passes(program), program.roots[0].graph
        self.passes = schedule.passes
        # Stage k has the invariants that become available after k passes.
        stages = [schedule.row_values, *(p.reductions + p.row_values for p in self.passes)]
        self.stages = [[node for node in nodes if not node.is_mask] for nodes in stages]
        loaded = [*program.scalars, *get_nodes(program.row_inputs), graph.node(Op.VISIBLE_COUNT)]
        fixed_points = [node for each in self.passes for node in each.fixed_points]
        states = map(get_state, fixed_points)
        self.invariants = map_nodes_to_elements("invariants", chain(loaded, *self.stages, states))
        self.invariant_count = len(self.invariants)
        self.invariants |= {node: self.invariants[get_state(node)] for node in fixed_points}
        self.row_index = graph.node(Op.ROW_INDEX)
        inputs = map_nodes_to_elements("inputs", [*get_nodes(program.inputs), self.row_index])
        self.available = inputs | self.invariants

    def _render_operands(self, indices: Sequence[int]) -> str:
        types, staged_count = [], 0
        for slot, k in enumerate(indices):
            access = self.config.accesses[k]
            types.append(cpp.render_operand(self.operands[k], k, access, slot, staged_count))
            staged_count += access is Access.STAGED
        return cpp.render_types(types)

    def build_module(self) -> CudaModule:
        program, config = self.program, self.config
        first_row_result, passes = self.result_indices.stop, self._render_passes()
        row_result_indices = range(first_row_result, first_row_result + len(program.row_results))
        resident_slots = [self.input_indices.index(k) for k in config.resident_inputs]
        max_axes = cpp.get_max_axis_count(program, config.has_many_axes)
        masked_value = render_literal(program.masked_value or 0.0, program.precision)
        row_results = map_elements_to_nodes("results", get_nodes(program.row_results))
        first_stage = self._render_stage(0, {})
        members = [
            f"using Inputs = {self._render_operands(self.input_indices)};",
            f"using RowInputs = {self._render_operands(self.row_input_indices)};",
            f"using Results = {self._render_operands(self.result_indices)};",
            f"using RowResults = {self._render_operands(row_result_indices)};",
            *cpp.render_constants(
                OPERANDS=len(program.operands) + 1, INVARIANTS=self.invariant_count,
                COLUMN_RESULTS=len(program.column_results), IS_MASKED=program.is_masked,
                REDUCTIONS=self.traits.reduction_count,
                MAX_TERMS=self.traits.max_pass_reductions,
                COMPENSATES_COLUMNS=self.traits.compensates_columns,
                **{name.upper(): getattr(config, name) for name in _TEMPLATE_CONSTANTS},
            ),
            _render_bitmask("RESIDENT_INPUTS", resident_slots),
            f"using Params = RowParams<Real, OPERANDS, SCALARS, {max_axes}>;",
            cpp.render_function("Real get_masked_value()", [f"return {masked_value};"]),
            cpp.render_function("void initialize_invariants(Real* invariants)", first_stage),
            *passes,
            f"using Passes = {cpp.render_types(f'Pass{k}' for k in range(len(passes)))};",
            *self._render_rescaling(),
            cpp.render_function(
                "void compute_row_results(const Real* invariants, Real* results)",
                render_statements(row_results, self.invariants),
            ),
        ]  # fmt: skip
        statement, bound = "RowKernel<Program>(params).run();", str(config.max_threads)
        if self.traits.has_iteration and program.dtype.itemsize == 8:
            bound += ", 1"  # otherwise ptxas spills, to fit two blocks on a multiprocessor
        kernel = cpp.KernelDefinition(config.loop_name, bound, statement, config.cluster_size)
        return cpp.assemble_module(program, _TEMPLATES, members, [kernel])

    def _render_rescaling(self) -> list[str]:
        rescaling = find_rescaling(self.passes) if self.config.is_online else None
        if rescaling is None:
            return []
        maximum, inputs, sums = rescaling
        names = {inputs[0]: "from", inputs[1]: "to"} | map_nodes_to_elements("sums", inputs[2:])
        members = [
            "using Real = double;",
            *cpp.render_constants(
                TOTAL_INDEX=self.passes[0].reductions.index(maximum),
                INVARIANT_INDEX=list(self.invariants).index(maximum),
            ),
            cpp.render_function(
                "void rescale(Real from, Real to, Real* sums)",
                render_statements(map_elements_to_nodes("sums", sums), names),
            ),
        ]
        return [cpp.render_struct("Online", members)]

    def _get_known_invariants(self, stage: int) -> dict[Node, str]:
        later = {node for nodes in self.stages[stage:] for node in nodes}
        return {node: name for node, name in self.invariants.items() if node not in later}

    def _render_stage(self, stage: int, totals: dict[Node, str]) -> list[str]:
        """Render the invariants that become available after `stage` passes."""
        targets = {self.invariants[node]: node for node in self.stages[stage]}
        return render_statements(targets, self._get_known_invariants(stage) | totals)

    def _render_passes(self) -> list[str]:
        """Render a struct for each pass. templates/rows.cuh describes the order of its outputs."""
        traits = self.traits
        passes = [reduction_pass.reductions for reduction_pass in self.passes]
        is_fused = traits.fuses_last_pass and passes and not self.config.is_online
        if traits.has_results and not is_fused:
            passes.append([])  # a pass that only writes the results
        structs, cached = [], None
        for index, reductions in enumerate(passes):
            is_last = traits.has_results and index == len(passes) - 1
            may_cache = self.config.caches_value and reductions and not is_last
            to_cache = self.passes[index].cached_value if may_cache else None
            to_cache = None if to_cache is cached else to_cache
            outputs = [node.args[0] for node in reductions]
            outputs += _get_element_outputs(self.program) if is_last else []
            outputs += [] if to_cache is None or to_cache in outputs else [to_cache]
            types = (self._render_reduction_type(node, k) for k, node in enumerate(reductions))
            totals = map_nodes_to_elements("totals", reductions)
            members = [
                f"using Totals = Tuple<{', '.join(types)}>;",
                *cpp.render_constants(
                    INDEX=index, FIRST_REDUCTION=sum(map(len, passes[:index])),
                    TERMS=len(reductions), OUTPUTS=len(outputs), IS_LAST=is_last,
                    CACHED_OUTPUT=-1 if to_cache is None else outputs.index(to_cache),
                ),
                *self._render_iteration(index, totals),
                *self._render_outputs(outputs, cached),
                cpp.render_function(
                    "void compute_invariants(const Real* totals, Real* invariants)",
                    self._render_stage(index + 1, totals) if reductions else [],
                ),
            ]  # fmt: skip
            structs.append(cpp.render_struct(f"Pass{index}", members))
            cached = cached if to_cache is None else to_cache
        return structs

    def _render_iteration(self, index: int, totals: dict[Node, str]) -> list[str]:
        """Render the members that repeat pass `index`; see ir/reduction_fixed_point.py."""
        fixed_points = self.passes[index].fixed_points if totals else ()
        members = cpp.render_constants(MAX_ITERATIONS=MAX_ITERATIONS if fixed_points else 1)
        if not fixed_points:
            return [*members]
        known = self._get_known_invariants(index + 1)
        initial = {self.invariants[node]: get_initial_state(node) for node in fixed_points}
        increases = (get_update(node) > get_state(node) for node in fixed_points)
        updates = {"const bool has_increased": reduce(operator.or_, increases)}
        updates |= {self.invariants[node]: get_update(node) for node in fixed_points}
        return [
            *members,
            cpp.render_function(
                "void initialize_states(Real* invariants)", render_statements(initial, known)
            ),
            cpp.render_function(
                "bool update_states(const Real* totals, Real* invariants)",
                [*render_statements(updates, known | totals), "return has_increased;"],
            ),
        ]

    def _render_outputs(self, outputs: Sequence[Node], cached: Node | None) -> list[str]:
        available, input_count = dict(self.available), len(self.program.inputs)
        if cached is not None:
            available[cached] = f"inputs[{input_count + 1}]"
        used = toposort(outputs, stop_at=available)
        slots = [k for k, operand in enumerate(self.program.inputs) if operand.node in used]
        slots += [input_count - 1] * self.program.is_masked
        # Only one element of a row is at its label, so the fast path is for vectors without it.
        label_masks = [
            node for node in used
            if node.op is Op.EQ and node.args[0] is self.row_index and node.args[1] in
            self.invariants
        ]  # fmt: skip
        labels = [self.invariants[node.args[1]] for node in label_masks]
        tests = [f"(le(first, {label}) & lt({label}, add(first, count)))" for label in labels]
        return [
            _render_bitmask("READS", slots),
            *cpp.render_constants(READS_CACHE=cached in used),
            cpp.render_function(
                "bool has_label(const Real* invariants, Real first, Real count)",
                [f"return {' | '.join(tests) or 'false'};"],
            ),
            *render_body(outputs, available, label_masks),
        ]

    def _render_reduction_type(self, reduction: Node, index: int) -> str:
        """See templates/reductions.cuh."""
        if reduction.op is Op.ROW_MAX:
            return f"Max<{index}, Real>"
        name = {2: "GroupedSum", 4: "Float32Sum", 8: "Float64Sum"}[self.program.dtype.itemsize]
        return f"{'FractionSum' if is_fraction_sum(reduction) else name}<{index}>"


def _render_bitmask(name: str, bits: Sequence[int]) -> str:
    return f"static constexpr unsigned long long {name} = {sum(1 << k for k in set(bits)):#b};"


def build_module(program: Program, config: RowKernelConfig) -> CudaModule:
    return _RowRenderer(program, config).build_module()
