"""Assign a call's outputs to kernels, which run in sequence.

*Full* outputs have the broadcast shape, or one value for each of its rows, and share one kernel.
Each group of outputs with a smaller shape gets its own kernel: for values, it skips their broadcast
axes, and for gradients, it sums along them. One such kernel also writes the full outputs. In a row
function, a weight's gradient is instead a column result of the full outputs' kernel.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from fastact_kernels.ir.graph import Node, rewrite, row_sum, toposort
from fastact_kernels.ir.hoisting import find_hoistable
from fastact_kernels.ir.ops import Op
from fastact_kernels.ir.program import MAX_GROUP_SIZE, KernelOperand, Program, intern_program
from fastact_kernels.ir.reduction_invariants import ReductionInvariants, has_reduction
from fastact_kernels.runtime.plan import KernelLaunch, OperandFlags

from ..._frontend.definition import DerivativeMode, Role
from .builder import BufferBinding, PlanBuilder

Group = list[BufferBinding]  # stores to outputs that have the same broadcast axes


def schedule_kernels(builder: PlanBuilder, outputs: list[Group]) -> list[KernelLaunch]:
    """`outputs` has a binding for each chunk of each output."""
    launches, outputs = _schedule_hoisted(builder, outputs)
    full, value_groups, sum_groups = _partition_outputs(builder, outputs)
    launches += [
        _create_direct_launch(builder, group)._replace(restrict_to=group[0].buffer_index)
        for group in value_groups.values()
    ]
    batch_invariant = builder.specialization.batch_invariant_groups or ()
    shareable = [number for number in sum_groups if number in batch_invariant]
    if builder.is_rowwise:
        columns = [sum_groups.pop(k) for k in shareable if not sum_groups[k][0].is_per_row]
        full += [term._replace(is_column_sum=True) for group in columns for term in group]
    if sum_groups and not builder.is_rowwise:
        scalars = sum_groups.pop(shareable[0]) if shareable and len(sum_groups) > 1 else []
        return launches + _schedule_elementwise_sums(builder, full, [*sum_groups.values()], scalars)
    launches += _schedule_full_and_row_sums(builder, full, [*sum_groups.values()])
    _allow_in_place(builder, launches[-1])
    return launches


def schedule_sum(builder: PlanBuilder, term: BufferBinding) -> list[KernelLaunch]:
    """Return the kernels that sum `term` to the shape of its buffer."""
    if has_reduction([term.node]):
        return _schedule_full_and_row_sums(builder, [], [[term]])
    return [_create_sum_launch(builder, [term])]


def _schedule_hoisted(
    builder: PlanBuilder, outputs: list[Group]
) -> tuple[list[KernelLaunch], list[Group]]:
    """Return kernels for the expressions of repeated operands, and outputs that load those."""
    specialization, traced_op = builder.specialization, builder.traced_op
    if not specialization.min_hoisting_size or builder.is_single_composite:
        return [], outputs
    roots = [store.node for chunks in outputs for store in chunks]
    scalars = {node.payload for node in builder.scalars}
    # A row kernel already evaluates reduction-invariant values once per row.
    excluded = {*traced_op.grad_output_names, *specialization.reduction_invariants}
    names, launches = set(builder.array_names) - excluded, []
    loads: dict[Node, Node] = {}
    for group in specialization.repeated_operands:
        if nodes := find_hoistable(roots, traced_op.get_input_labels(group & names), scalars):
            stores = builder.add_hoisted_temporaries(nodes)
            launch = _create_direct_launch(builder, stores)
            launches.append(launch._replace(restrict_to=stores[0].buffer_index))
            loads |= {store.node: builder.load_temporary(store) for store in stores}
    # A later call in which another operand is repeated gets a plan that hoists for it.
    for name in names.difference(
        [traced_op.schema.primary_input_name], *specialization.repeated_operands
    ):
        if find_hoistable(roots, traced_op.get_input_labels([name]), scalars):
            builder.add_flags(builder.array_names.index(name), OperandFlags.NOT_REPEATED)
    rewritten = iter(rewrite(roots, builder.graph, lambda *_: None, loads))
    return launches, [
        [store._replace(node=next(rewritten)) for store in chunks] for chunks in outputs
    ]


def _partition_outputs(
    builder: PlanBuilder, outputs: list[Group]
) -> tuple[Group, dict[int, Group], dict[int, Group]]:
    """Return the full outputs, and the smaller values and the sums by group number.

    Also add the preconditions under which a later call has the same partition.
    """
    full: Group = []
    value_groups: dict[int, Group] = {}
    sum_groups: dict[int, Group] = {}
    specialization, specs = builder.specialization, builder.traced_op.outputs
    for spec, number, chunks in zip(specs, specialization.output_groups, outputs, strict=True):
        index = chunks[0].buffer_index
        if number == 0:
            full += chunks
            builder.add_flags(index, OperandFlags.SPANS_BATCH_AXES)
            if not chunks[0].is_per_row:
                builder.add_flags(index, OperandFlags.SPANS_REDUCTION_AXES)
            continue
        is_summed = spec.is_summed or spec.is_total
        group = (sum_groups if is_summed else value_groups).setdefault(number, [])
        group += chunks
        first_index = group[0].buffer_index
        builder.buffers[index] = builder.buffers[index]._replace(same_broadcast_as=first_index)
        has_several_axes = len(builder.traced_op.shape_spec.reduction_axes) > 1
        if has_several_axes and spec.is_summed and not chunks[0].is_per_row:
            builder.add_flags(index, OperandFlags.MATCHES_REDUCTION_AXES)
        if not specialization.accepts_any_shapes:
            builder.add_flags(index, OperandFlags.HAS_BROADCAST_AXIS)
        if specialization.batch_invariant_groups is not None and spec.is_summed:
            if number in specialization.batch_invariant_groups:
                builder.add_flags(index, OperandFlags.BATCH_INVARIANT)
                if builder.is_rowwise and not chunks[0].is_per_row:
                    builder.add_flags(index, OperandFlags.SPANS_REDUCTION_AXES)
            elif number in specialization.row_broadcast_groups:
                builder.add_flags(index, OperandFlags.REDUCTION_INVARIANT)
            else:
                builder.add_flags(index, OperandFlags.SPANS_ANY_BATCH_AXIS)
    return full, value_groups, sum_groups


def _allow_in_place(builder: PlanBuilder, launch: KernelLaunch) -> None:
    """`launch` must be the last that reads an input. Its row and column results never qualify."""
    first = len(launch.program.inputs) + len(launch.program.row_inputs)
    for index in launch.buffer_indices[first : first + len(launch.program.results)]:
        builder.add_flags(index, OperandFlags.MAY_ALIAS_INPUT)


def _schedule_elementwise_sums(
    builder: PlanBuilder, full: Group, sum_groups: list[Group], scalars: Group
) -> list[KernelLaunch]:
    """Schedule an elementwise function that has summed gradients.

    The last group's kernel also writes the `full` outputs, and partial sums of `scalars` in the
    group's shape. A small final kernel then reduces those partial sums.
    """
    *earlier, last = sum_groups
    launches = [_create_sum_launch(builder, group) for group in earlier]
    last_index = last[0].buffer_index
    partials = [builder.add_temporary(term.node, False, like=last_index) for term in scalars]
    launches.append(_create_sum_launch(builder, last + partials, full))
    _allow_in_place(builder, launches[-1])
    if scalars:
        pairs = zip(scalars, partials, strict=True)
        terms = [scalar._replace(node=builder.load_temporary(store)) for scalar, store in pairs]
        launches.append(_create_sum_launch(builder, terms)._replace(restrict_to=last_index))
    return launches


def _schedule_full_and_row_sums(
    builder: PlanBuilder, full: Group, sum_groups: list[Group]
) -> list[KernelLaunch]:
    """Schedule the full outputs, and a row function's summed gradients, if any.

    A sum runs across rows, so an earlier row kernel saves the row reductions that it needs.
    """

    def schedule_stores(stores: Group) -> list[KernelLaunch]:
        return [_create_direct_launch(builder, stores)] if stores else []

    saved: dict[Node, BufferBinding] = {}
    sums = [
        _create_sum_launch(builder, [_spill_row_values(builder, term, saved) for term in group])
        for group in sum_groups
    ]
    temporaries = list(saved.values())
    if builder.specialization.is_in_place:  # the sums must read the inputs before they change
        return [*schedule_stores(temporaries), *sums, *schedule_stores(full)]
    return [*schedule_stores(full + temporaries), *sums]


@dataclass
class _StorableInvariants:
    """The reduction-invariant nodes, except boolean ones, which no temporary can store."""

    invariants: ReductionInvariants

    def __contains__(self, node: Node) -> bool:
        return not node.is_mask and node in self.invariants


def _spill_row_values(
    builder: PlanBuilder, term: BufferBinding, saved: dict[Node, BufferBinding]
) -> BufferBinding:
    """Replace the parts of `term` that need a row kernel with loads of temporaries.

    `saved` collects the stores to those temporaries.
    """
    storable = _StorableInvariants(builder.invariants)
    nodes = toposort([term.node], stop_at=storable)
    may_be_masked = builder.traced_op.definition.masked_value is not None
    if term.is_per_row or may_be_masked or any(node.op is Op.ROW_INDEX for node in nodes):
        spilled, is_per_row = [term.node], term.is_per_row
    else:
        spilled = [node for node in nodes if node in storable and has_reduction([node])]
        is_per_row = True
    for node in spilled:
        if node not in saved:
            saved[node] = builder.add_temporary(node, is_per_row)
    loads = {node: builder.load_temporary(saved[node]) for node in spilled}
    return term._replace(node=rewrite([term.node], builder.graph, lambda *_: None, loads)[0])


def _create_sum_launch(
    builder: PlanBuilder, terms: Group, full: Sequence[BufferBinding] = ()
) -> KernelLaunch:
    """Return a row kernel whose rows run along the axes that `terms` are summed over."""
    sums = [term._replace(node=row_sum(term.node), is_per_row=True) for term in terms]
    launch = create_launch(builder, [*full, *sums], is_rowwise=True, sums_gradients=True)
    return launch._replace(sum_to=terms[0].buffer_index, skips_reduction_axes=terms[0].is_per_row)


def _create_direct_launch(builder: PlanBuilder, stores: Group) -> KernelLaunch:
    """Return a kernel that iterates as the function does: over its rows, or elementwise."""
    traced_op, specialization = builder.traced_op, builder.specialization
    definition = traced_op.definition
    if not builder.is_rowwise:
        allow_approximate = definition.allows_approximation or builder.is_single_composite
        return create_launch(builder, stores, allow_approximate=allow_approximate)
    masks = [
        builder.graph.input(name)
        for name, dtype in specialization.arrays
        if traced_op.roles[name] is Role.MASK and dtype.kind == "b"
    ]
    masked_value = definition.masked_value
    if masked_value is not None and traced_op.mode is not DerivativeMode.VALUE:
        masked_value = 0.0  # a masked element has no gradient
    row_inputs = [node for node in builder.loads if node in builder.invariants]
    return create_launch(
        builder, stores, row_inputs, masks, is_rowwise=True, is_masked=bool(masks),
        masked_value=masked_value, may_flush=definition.flushes_subnormals,
    )  # fmt: skip


def _list_group_sizes(builder: PlanBuilder, bindings: Group) -> Iterator[int]:
    """Yield each `KernelOperand.group_size`. A group has all chunks of an interleaved buffer."""
    for _, index, chunk_index, *_ in bindings:
        buffer, count = builder.buffers[index], sum(b.buffer_index == index for b in bindings)
        is_complete = count == (buffer.chunk_count or 2) and count <= MAX_GROUP_SIZE
        is_interleaved = OperandFlags.INTERLEAVED in buffer.flags
        is_grouped = is_complete and is_interleaved and builder.dtypes[index].kind != "b"
        yield count if is_grouped and chunk_index == 0 else 1


def create_launch(
    builder: PlanBuilder, stores: Group, row_inputs: Sequence[Node] = (),
    masks: Sequence[Node] = (), **program_fields: Any,
) -> KernelLaunch:  # fmt: skip
    """Return a kernel that performs `stores`, and loads only what they need, and then `masks`."""
    used = set(toposort(store.node for store in stores))
    loads = [load for node, load in builder.loads.items() if node in used]
    mask_loads = [builder.loads[mask] for mask in masks]
    bindings = {  # in the order of `Program.operands`
        "inputs": [load for load in loads if load.node not in row_inputs] + mask_loads,
        "row_inputs": [load for load in loads if load.node in row_inputs],
        "results": [store for store in stores if not (store.is_per_row or store.is_column_sum)],
        "row_results": [store for store in stores if store.is_per_row],
        "column_results": [store for store in stores if store.is_column_sum],
    }
    unaligned = builder.specialization.unaligned_buffers or ()
    for field, group in bindings.items():
        program_fields[field] = tuple(
            KernelOperand(node, builder.dtypes[k], k not in unaligned, size, builder.is_uniform(k))
            for (node, k, *_), size in zip(group, _list_group_sizes(builder, group), strict=True)
        )
    traced_op = builder.traced_op
    name = f"{traced_op.definition.name}_{traced_op.mode.attribute or 'value'}"
    dtype, scalars = builder.specialization.dtype, tuple(builder.scalars)
    program = intern_program(Program(name, dtype, scalars=scalars, **program_fields))
    operands = [binding for group in bindings.values() for binding in group]
    buffer_indices = tuple(operand.buffer_index for operand in operands)
    return KernelLaunch(program, buffer_indices, tuple(operand.chunk_index for operand in operands))
