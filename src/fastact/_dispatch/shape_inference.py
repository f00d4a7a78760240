"""Infer a call's output shapes by running the planner without kernels, or raise if it cannot.

`fastact_kernels.runtime.plan` defines the terms. An operand or a node is *reduction-invariant* if
it has one value per row.
"""

import operator
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from fastact_kernels.ir.graph import toposort
from fastact_kernels.ir.ops import REDUCTIONS
from fastact_kernels.ir.reduction_invariants import ReductionInvariants
from fastact_kernels.runtime.abi import MAX_CHUNKS, STATUS_MESSAGES, Status
from fastact_kernels.runtime.broadcast import BroadcastResult, broadcast_shapes
from fastact_kernels.runtime.plan import (
    BufferSpec,
    ExecutionPlan,
    OperandFlags,
    ShapeGuard,
    SplitMode,
)

from .._frontend.arrays import Shape
from .._frontend.definition import Role
from .._frontend.schema import (
    FULL_SHAPE,
    OutputSpec,
    TracedOp,
    find_operand_names,
    find_unreduced_operand_names,
)
from .._frontend.shape_spec import Unknown, View, get_chunks


class InferredShapes(NamedTuple):
    broadcast_shape: Shape  # of the operands' views
    reduction_axes: Shape
    chunk_count: int
    input_broadcast_axes: dict[str, frozenset[int]]
    reduction_invariants: frozenset[str] = frozenset()  # operands, scalars included
    output_shapes: Sequence[Shape] = ()
    output_broadcast_axes: Sequence[frozenset[int]] = ()

    def get_common_broadcast_axes(self, names: Iterable[str]) -> frozenset[int]:
        """Return the batch axes along which all of these operands are broadcast."""
        shape, by_name = self.broadcast_shape, self.input_broadcast_axes
        axes = frozenset(k for k, n in enumerate(shape) if n != 1 and k not in self.reduction_axes)
        return axes.intersection(*(by_name[name] for name in names if name in by_name))


def _normalize_axis(function_name: str, axis: Any, ndim: int) -> int:
    try:
        index = operator.index(axis)
    except TypeError:
        raise TypeError(f"{function_name}: axis must be an integer, got {axis!r}") from None
    if not -ndim <= index < ndim:
        raise np.exceptions.AxisError(index, ndim, function_name)
    return index % ndim


def _get_argument(
    traced_op: TracedOp, arguments: Mapping[str, Any], role: Role, default: int
) -> Any:
    names = traced_op.schema.get_names_with_role(role)
    return arguments.get(names[0]) if names else default


def get_reduction_axes(traced_op: TracedOp, arguments: Mapping[str, Any], ndim: int) -> Shape:
    """Return the reduction axes, non-negative and sorted. A 0-d array is a row of one element."""
    name, axis = traced_op.name, _get_argument(traced_op, arguments, Role.AXIS, -1)
    if not traced_op.has_reduction_axes:
        return ()
    if (fixed_axes := traced_op.shape_spec.reduction_axes) != (-1,):
        return tuple(_normalize_axis(name, item, ndim) for item in fixed_axes)
    if traced_op.is_split or traced_op.schema.get_names_with_role(Role.LABEL):
        return (_normalize_axis(name, axis, ndim),)
    items: Any = [axis]
    if traced_op.definition.accepts_several_axes and isinstance(axis, tuple | list | None):
        items = range(ndim) if axis is None else axis
    axes = sorted(_normalize_axis(name, item, ndim or 1) for item in items)
    if len(set(axes)) < len(axes):
        raise ValueError(f"{name}: axis must not repeat an axis, got {axis}")
    return tuple(axes[:ndim])


def get_chunk_count(traced_op: TracedOp, arguments: Mapping[str, Any]) -> int:
    """Return the number of chunks that the axis is split into, if it is split."""
    count = _get_argument(traced_op, arguments, Role.CHUNK_COUNT, 2)
    if not hasattr(count, "__index__"):
        raise TypeError(f"{traced_op.name}: pieces must be an integer, got {count!r}")
    if not 1 <= operator.index(count) <= MAX_CHUNKS:
        raise ValueError(f"{traced_op.name}: pieces must be from 1 to {MAX_CHUNKS}, got {count}")
    return operator.index(count)


def find_indices(array_names: Sequence[str], selected: Collection[str]) -> frozenset[int]:
    return frozenset(k for k, name in enumerate(array_names) if name in selected)


def find_declared_invariants(traced_op: TracedOp, array_names: Collection[str]) -> frozenset[str]:
    """Return the operands that are reduction-invariant for all shapes. That includes scalars."""
    invariant = OperandFlags.REDUCTION_INVARIANT | OperandFlags.SPLIT_OUTPUT
    flags = traced_op.operand_flags
    return frozenset(name for name in flags if name not in array_names or flags[name] & invariant)


def get_output_buffer_spec(
    traced_op: TracedOp, output: OutputSpec, array_names: list[str], invariants: ReductionInvariants
) -> BufferSpec:
    """`array_names` lists the operands that are arrays, in the order of their buffers."""
    flags = OperandFlags.BROADCASTABLE
    if output.value is not None and traced_op.is_split:
        flags = OperandFlags.SPLIT_OUTPUT
    elif output.value is not None and traced_op.has_reduction_axes and output.value in invariants:
        flags = OperandFlags.REDUCED | (OperandFlags.SQUEEZED if output.is_squeezed else 0)
    return output.view.apply(BufferSpec(flags, find_indices(array_names, output.shape_sources)))


def _generate_shape_guards(traced_op: TracedOp, array_names: list[str]) -> Iterator[ShapeGuard]:
    """An operand that is not an array is 0-d, which its dispatch key already implies."""
    for name, pattern in traced_op.shape_spec.patterns.items():
        if name in array_names:
            index = array_names.index(name)
            yield ShapeGuard(index, None, len(pattern))
            for axis, length in enumerate(pattern):
                if length is Unknown.NOT_ONE:
                    yield ShapeGuard(index, axis, 1, is_equal=False)
                elif isinstance(length, int):
                    yield ShapeGuard(index, axis, length)


def _list_row_preconditions(
    traced_op: TracedOp, array_names: list[str], invariants: ReductionInvariants
) -> list[BufferSpec]:
    """Kernels reduce and store whole rows, so in NumPy those values must span all their axes."""
    if len(traced_op.shape_spec.reduction_axes) < 2:
        return []  # a value that is not invariant spans the only axis
    results = traced_op.trace.results
    nodes = [node.args[0] for node in toposort(results) if node.op in REDUCTIONS]
    nodes += [chunk for result in results for chunk in get_chunks(result)]
    sources = dict.fromkeys(
        find_indices(array_names, find_unreduced_operand_names(node))
        for node in nodes
        if node not in invariants
    )
    return [BufferSpec(OperandFlags.SPANS_REDUCTION_AXES, indices) for indices in sources]


def _list_part_preconditions(
    traced_op: TracedOp, array_names: list[str], first_index: int
) -> list[BufferSpec]:
    """Kernels would broadcast the parts of a concatenation, so their shapes must be equal."""
    buffers: list[BufferSpec] = []
    for parts in traced_op.shape_spec.concatenated_parts:
        first_part = first_index + len(buffers)
        for names in dict.fromkeys(frozenset(find_operand_names([part])) for part in parts):
            sources = find_indices(array_names, names)
            buffers.append(BufferSpec(OperandFlags(0), sources, same_broadcast_as=first_part))
        if traced_op.has_reduction_axes:
            for names in dict.fromkeys(frozenset(find_unreduced_operand_names(p)) for p in parts):
                sources = find_indices(array_names, names)
                buffers.append(BufferSpec(OperandFlags.SPANS_REDUCTION_AXES, sources))
    return buffers


def create_shape_plan(
    traced_op: TracedOp, array_names: list[str], invariant_names: frozenset[str],
    arrays: Sequence[BufferSpec], extra_shapes: Sequence[BufferSpec] = (),
) -> ExecutionPlan:  # fmt: skip
    """Return a plan with no kernels: these buffers, and the op's own shape preconditions."""
    trace, buffers = traced_op.trace, [*arrays, *extra_shapes]
    inputs = find_indices(array_names, set(array_names) - set(traced_op.grad_output_names))
    if traced_op.definition.forbids_mutual_broadcast and inputs:
        buffers.append(BufferSpec(OperandFlags.MATCHES_SHAPE_SOURCE, inputs))
    invariants = traced_op.find_invariants(invariant_names)
    if any(node not in invariants for node in trace.extremum_inputs):
        buffers.append(BufferSpec(OperandFlags.NONEMPTY_REDUCTION))
    for node in trace.causal_inputs:
        sources = find_indices(array_names, find_operand_names([node]))
        buffers.append(BufferSpec(FULL_SHAPE, sources))
    buffers += _list_row_preconditions(traced_op, array_names, invariants)
    buffers += _list_part_preconditions(traced_op, array_names, len(buffers))
    axes = traced_op.shape_spec.reduction_axes
    return ExecutionPlan(
        tuple(buffers), len(array_names), len(arrays), traced_op.has_reduction_axes,
        traced_op.is_causal, fixed_axes=frozenset(~axis for axis in axes if axes != (-1,)),
        splits_reduction_axis=traced_op.is_split,
        added_ndim=max(len(view.new_axes) for view in traced_op.views.values()),
        shape_guards=tuple(_generate_shape_guards(traced_op, array_names)),
    )  # fmt: skip


def infer_shapes(
    traced_op: TracedOp, shapes: Mapping[str, Shape], arguments: Mapping[str, Any]
) -> InferredShapes:
    """`shapes` has the shape of each operand that is an array."""
    flags = traced_op.operand_flags
    shapes = {name: shapes[name] for name in traced_op.roles if name in shapes}  # in buffer order
    for name in traced_op.trace.rank_conflicts:
        if shapes.get(name):
            raise TypeError(
                f"{traced_op.name}: argument {name!r} (shape {shapes[name]}) is combined with both "
                "an unreduced array and a keepdims=False reduction, which differ in ndim; pass "
                "keepdims=True to the reduction"
            )
    ndim = 0
    for name, shape in shapes.items():
        if OperandFlags.DEFINES_SHAPE in flags[name]:
            ndim = max(ndim, len(shape) + traced_op.views[name].added_ndim)
        elif OperandFlags.DEFINES_BATCH_SHAPE in flags[name] and shape:
            ndim = max(ndim, len(shape) + 1)
    axes = get_reduction_axes(traced_op, arguments, ndim)
    chunk_count, names = get_chunk_count(traced_op, arguments), list(shapes)

    def run_planner(plan: ExecutionPlan) -> BroadcastResult:
        result = broadcast_shapes(plan, list(shapes.values()), axes, chunk_count)
        if result.status:
            message = _format_error(traced_op, result, shapes, axes, chunk_count)
            raise ValueError(f"{traced_op.name}: {message}")
        return result

    # The first run broadcasts only the inputs, which decides which outputs are reduced.
    inputs = tuple(traced_op.views[name].apply(BufferSpec(flags[name])) for name in names)
    plan = create_shape_plan(traced_op, names, frozenset(), inputs)
    result = run_planner(plan._replace(buffers=inputs))  # without the op's own preconditions
    input_axes = dict(zip(names, result.broadcast_axes, strict=True))
    inferred = InferredShapes(result.broadcast_shape, axes, chunk_count, input_axes)
    invariant_names = _find_invariant_operands(traced_op, shapes, inferred)
    invariants = traced_op.find_invariants(invariant_names)
    for node in traced_op.trace.causal_inputs:
        if node in invariants or inferred.get_common_broadcast_axes(find_operand_names([node])):
            raise TypeError(
                f"{traced_op.name}: the input of a causal softmax must have the full broadcast "
                f"shape {result.broadcast_shape}; broadcast its operands before the call"
            )
    outputs = [get_output_buffer_spec(traced_op, o, names, invariants) for o in traced_op.outputs]
    plan = create_shape_plan(traced_op, names, invariant_names, [*inputs, *outputs])
    result = run_planner(plan)
    return inferred._replace(
        reduction_invariants=invariant_names,
        output_shapes=result.output_shapes,
        output_broadcast_axes=result.broadcast_axes[plan.input_count : plan.array_count],
    )


def _find_invariant_operands(
    traced_op: TracedOp, shapes: Mapping[str, Shape], inferred: InferredShapes
) -> frozenset[str]:
    """With NumPy semantics, an operand is also invariant if it is broadcast along the rows."""
    names = find_declared_invariants(traced_op, shapes)
    if not (traced_op.definition.has_numpy_semantics and traced_op.has_reduction_axes):
        return names
    row_axes = {axis for axis in inferred.reduction_axes if inferred.broadcast_shape[axis] != 1}
    if row_axes:
        names |= {name for name, axes in inferred.input_broadcast_axes.items() if row_axes <= axes}
    else:  # rows have one element, so only the body shows which operands lack the reduction axes
        trace = traced_op.trace
        squeezed = compress(trace.results, trace.is_squeezed)
        names = names.union(*map(find_unreduced_operand_names, squeezed)) & {*traced_op.roles}
    invariants = traced_op.find_invariants(names)
    for name, result in zip(traced_op.grad_output_names, traced_op.trace.results, strict=False):
        if result in invariants and name not in names:
            if row_axes:
                raise ValueError(
                    f"{traced_op.name}: {name} must have length 1 along the reduction axes, like "
                    f"the reduced result that it belongs to; got shape {shapes[name]}"
                )
            names |= {name}  # rows have one element, so either interpretation is valid
    return names


def _format_error(
    traced_op: TracedOp, result: BroadcastResult, shapes: Mapping[str, Shape], axes: Shape,
    chunk_count: int,
) -> str:  # fmt: skip
    status, shape, flags = result.status, result.broadcast_shape, traced_op.operand_flags

    def format_shapes(names: Iterable[str]) -> str:
        return " and ".join(f"{name} {shapes[name]}" for name in names)

    message = STATUS_MESSAGES.get(status, "")  # type: ignore[call-overload]
    is_concatenated = bool(traced_op.shape_spec.concatenated_parts)
    if status >= Status.SHAPE_MISMATCH + len(shapes):
        requirements = ["the parts of a concatenation must have equal shapes"] * is_concatenated
        requirements += [
            "a result or the input of a reduction must have the data's length on all of the "
            "reduction axes or on none"
        ] * (traced_op.has_reduction_axes or not is_concatenated)
        message = ", and ".join(requirements)
    elif status >= Status.SHAPE_MISMATCH:
        name = list(shapes)[status - Status.SHAPE_MISMATCH]
        if OperandFlags.DEFINES_SHAPE in flags[name]:
            sources = [each for each in shapes if OperandFlags.DEFINES_SHAPE in flags[each]]
            views = "".join(_describe_view(each, traced_op.views[each]) for each in sources)
            views += "; the parts of a concatenation must have equal lengths" * is_concatenated
            if traced_op.grad_output_names and views:
                views += f"; {traced_op.schema.grad_output_name} must have the output's shape"
            return f"the shapes of {format_shapes(sources)} do not broadcast{views}"
        if name in traced_op.static_arguments.float_labels:
            raise TypeError(
                f"{traced_op.name}: {name} must be integers, one class for each row, or float "
                f"probabilities of shape {shape}; got floats of shape {shapes[name]}"
            )
        if OperandFlags.OMITS_BATCH_AXES in flags[name]:
            return f"{name} must have shape ({shape[axes[0]]},), got {shapes[name]}"
        if OperandFlags.BATCH_INVARIANT in flags[name]:
            return f"{name} must be a scalar, like the reduced result; got shape {shapes[name]}"
        expected = _get_full_shape(flags[name], shape, axes)
        return f"{name} must broadcast to shape {expected}, got {shapes[name]}"
    elif status == Status.INVALID_CHUNK_COUNT and traced_op.is_split:
        name = traced_op.schema.primary_input_name
        length = f"axis {axes[0]} of {name} has length {shapes[name][axes[0]]}"
        if traced_op.definition.split is SplitMode.HALVES:
            return f"the axis must have an even length; {length}"
        return f"{message}, got pieces={chunk_count}; {length}"
    elif status == Status.INVALID_CHUNK_COUNT:
        counts = {name: traced_op.views[name].chunk_count or 1 for name in shapes if shapes[name]}
        name = next(name for name, count in counts.items() if shapes[name][-1] % count)
        return (
            f"the last axis of {name} is split into {counts[name]} equal parts, so its length must "
            f"be a multiple of {counts[name]}; got shape {shapes[name]}"
        )
    inputs = format_shapes(name for name in shapes if name not in traced_op.grad_output_names)
    return f"{message}; got {inputs}" + (f", with axes {axes}" if axes else "")


def _describe_view(name: str, view: View) -> str:
    if view.new_axes:
        return f"; {name} gets new axes {sorted(~axis for axis in view.new_axes)}"
    is_split = view.has_chunks and not view.is_indexed
    return f"; the last axis of {name} is split into {view.chunk_count} parts" if is_split else ""


def _get_full_shape(flags: OperandFlags, full: Shape, axes: Shape) -> Shape:
    """Return the shape that an operand with these flags must broadcast to."""
    shape = list(full)
    for axis in reversed(axes):
        if OperandFlags.SQUEEZED in flags:
            del shape[axis]
        elif OperandFlags.REDUCTION_INVARIANT in flags:
            shape[axis] = 1
    return tuple(shape)
