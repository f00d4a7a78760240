"""`Specialization`: the dtypes and broadcast pattern that select a traced op's kernels.

It contains no lengths or strides, so all calls with the same pattern share one execution plan.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fastact_kernels.ir.program import DType
from fastact_kernels.runtime.plan import is_repeated

from .._frontend.definition import Role
from .._frontend.schema import TracedOp
from .shape_inference import find_declared_invariants
from .validation import ValidatedCall

# In smaller calls, a launch for the hoisted expressions costs more than it saves.
MIN_CPU_HOISTING_SIZE = 2**12
MIN_GPU_HOISTING_SIZE = 2**22  # an estimate


class Specialization(NamedTuple):
    dtype: DType
    arrays: tuple[tuple[str, DType], ...]  # every other operand is a scalar
    output_dtypes: tuple[DType, ...]
    reduction_invariants: frozenset[str]  # the operands with one value per row
    # A group number per output. Group 0 has the full broadcast shape, and each other group has
    # outputs with the same broadcast axes.
    output_groups: tuple[int, ...]
    # The groups that are broadcast along every batch axis: weights, or scalars in an elementwise
    # function. Their sums share the pass over the full outputs. None if the rows do not allow it.
    batch_invariant_groups: frozenset[int] | None = None
    # The groups of a built-in's array parameters that are constant along a row, such as shape (1,).
    row_broadcast_groups: frozenset[int] = frozenset()
    # The operands that satisfy `plan.is_repeated`, grouped by their broadcast axes.
    repeated_operands: tuple[frozenset[str], ...] = ()
    min_hoisting_size: int = 0  # see `ExecutionPlan`; 0 turns hoisting off
    repeated_grad_outputs: frozenset[str] = frozenset()  # see `_find_repeated_grad_outputs`
    accepts_any_shapes: bool = False  # even shapes for which fewer kernels would suffice
    is_pair: bool = False  # use the definition's `pair_body`
    is_fully_masked: bool = False  # the mask is the scalar False
    is_in_place: bool = False
    folds_defaults: bool = False  # compile the parameters' defaults in as constants
    unaligned_buffers: frozenset[int] | None = None  # None if the back end accepts any alignment


def create_specialization(
    traced_op: TracedOp, dtype: DType, arrays: Mapping[str, DType]
) -> Specialization:
    """Return the specialization for `arrays` of one shape. Callers `_replace` what differs."""
    invariants, count = find_declared_invariants(traced_op, arrays), len(traced_op.outputs)
    return Specialization(dtype, tuple(arrays.items()), (dtype,) * count, invariants, (0,) * count)


def create_default_specialization(
    traced_op: TracedOp, dtype: DType, folds_defaults: bool
) -> Specialization:
    """Specialize for arrays of one dtype and shape, with scalars for defaulted operands."""
    parameters = traced_op.schema.signature.parameters
    arrays: dict[str, DType] = {}
    for name, role in traced_op.roles.items():
        if role is Role.MASK:
            arrays[name] = dtype if traced_op.static_arguments.has_float_mask else np.dtype(bool)
        elif role is Role.LABEL:
            arrays[name] = np.dtype(np.int64)
        elif name not in parameters or parameters[name].default is parameters[name].empty:
            arrays[name] = dtype
    return create_specialization(traced_op, dtype, arrays)._replace(
        is_pair=traced_op.definition.pair_body is not None,
        folds_defaults=folds_defaults and _can_fold_defaults(traced_op, arrays),
    )


def list_specializations(call: ValidatedCall, on_gpu: bool) -> list[Specialization]:
    """Return the specializations to compile for a call, in the order in which to try them."""
    traced_op, shapes, groups = call.traced_op, call.shapes, _group_outputs(call)
    arrays = {name: array.dtype for name, array in call.arrays.items()}
    outputs = zip(call.outs, call.output_dtypes, strict=True)
    buffers = [*call.arrays.values(), *call.outs]
    unaligned = frozenset(k for k, array in enumerate(buffers) if array and not array.is_aligned)
    has_rows = traced_op.has_reduction_axes
    min_hoisting_size = _get_min_hoisting_size(call, on_gpu)
    general = create_specialization(traced_op, call.dtype, arrays)._replace(
        output_dtypes=tuple(out.dtype if out else dtype for out, dtype in outputs),
        reduction_invariants=shapes.reduction_invariants if has_rows else frozenset(call.scalars),
        output_groups=groups,
        batch_invariant_groups=_find_batch_invariant_groups(call, groups),
        row_broadcast_groups=_find_row_broadcast_groups(call, groups),
        repeated_operands=_group_repeated_operands(call, min_hoisting_size),
        min_hoisting_size=min_hoisting_size,
        repeated_grad_outputs=_find_repeated_grad_outputs(call),
        is_pair=traced_op.definition.pair_body is not None and shapes.chunk_count == 2,
        is_fully_masked=any(not call.scalars[name] for name in call.boolean_scalar_masks),
        is_in_place=traced_op.trace.has_reduction_axes and any(groups) and call.is_in_place,
        unaligned_buffers=unaligned if on_gpu else None,
    )
    # A GPU compiles slowly, and folding cannot speed up its memory-bound elementwise kernels.
    if not _can_fold_defaults(traced_op, arrays) or (on_gpu and not has_rows):
        return [general]
    # The folded kernel always comes first, so that a result's bits do not depend on earlier calls.
    folded, parameters = general._replace(folds_defaults=True), call.schema.signature.parameters
    names = [name for name in call.scalars if traced_op.roles[name].is_parameter]
    if has_rows and all(call.scalars[name] == parameters[name].default for name in names):
        return [folded]  # row kernels are slow to compile
    return [folded, general]  # so that a new parameter value never waits for the compiler


def _can_fold_defaults(traced_op: TracedOp, arrays: Mapping[str, DType]) -> bool:
    parameters = {name for name, role in traced_op.roles.items() if role.is_parameter}
    unfoldable = {*arrays, *(output.gradient_of for output in traced_op.outputs)}
    return traced_op.definition.folds_defaults and bool(parameters) and not parameters & unfoldable


def _get_min_hoisting_size(call: ValidatedCall, on_gpu: bool) -> int:
    """Built-ins have little to hoist, and never compile again for a new broadcast pattern."""
    # A GPU approximates 16-bit expressions by their context, which hoisting would change.
    if not call.traced_op.definition.has_numpy_semantics or (on_gpu and call.dtype.itemsize == 2):
        return 0
    return MIN_GPU_HOISTING_SIZE if on_gpu else MIN_CPU_HOISTING_SIZE


def _group_repeated_operands(call: ValidatedCall, min_size: int) -> tuple[frozenset[str], ...]:
    shape, groups = call.shapes.broadcast_shape, defaultdict(set)
    for name, axes in call.shapes.input_broadcast_axes.items():
        repeat_count = math.prod(shape[axis] for axis in axes)
        if min_size and is_repeated(math.prod(shape), repeat_count, min_size):
            groups[axes].add(name)
    return tuple(map(frozenset, groups.values()))


def _group_outputs(call: ValidatedCall) -> tuple[int, ...]:
    """Return `Specialization.output_groups`."""
    shapes, group_numbers = call.shapes, {None: 0}
    # Two outputs of a built-in may be broadcast along different reduction axes in a later call.
    # The run-time precondition ignores those axes, so each such output gets its own group.
    has_numpy_semantics = call.traced_op.definition.has_numpy_semantics
    needs_own_group = bool(shapes.reduction_axes) and not has_numpy_semantics
    groups = []
    for k, output in enumerate(call.traced_op.outputs):
        axes = shapes.output_broadcast_axes[k]
        ignores_rows = not output.is_summed or output.gradient_of in shapes.reduction_invariants
        if ignores_rows:
            axes = axes.difference(shapes.reduction_axes)
        key: Any = (axes, ignores_rows, k if needs_own_group else None) if axes else None
        groups.append(group_numbers.setdefault(key, len(group_numbers)))
    return tuple(groups)


def _find_batch_invariant_groups(
    call: ValidatedCall, groups: tuple[int, ...]
) -> frozenset[int] | None:
    definition = call.traced_op.definition
    has_several_axes = len(call.traced_op.shape_spec.reduction_axes) > 1
    if definition.accepts_several_axes or has_several_axes or definition.masked_value is not None:
        return None  # column results need unmasked rows along one axis
    batch_axes = call.shapes.get_common_broadcast_axes([])
    pairs = zip(groups, call.shapes.output_broadcast_axes, strict=True)
    invariant = frozenset(group for group, axes in pairs if group and batch_axes <= axes)
    return invariant - _find_row_broadcast_groups(call, groups)


def _find_row_broadcast_groups(call: ValidatedCall, groups: tuple[int, ...]) -> frozenset[int]:
    shapes, outputs = call.shapes, call.traced_op.outputs
    return frozenset(
        group
        for group, output, axes in zip(groups, outputs, shapes.output_broadcast_axes, strict=True)
        if output.is_summed
        and output.gradient_of not in shapes.reduction_invariants
        and axes.intersection(shapes.reduction_axes)
    )


def _find_repeated_grad_outputs(call: ValidatedCall) -> frozenset[str]:
    """Return the grad_outputs whose result is broadcast along a batch axis.

    The kernel reads their elements repeatedly, so it divides them by the repeat count.
    """
    traced_op, shapes, repeated = call.traced_op, call.shapes, []
    shape = shapes.broadcast_shape
    empty_axes = {k for k, n in enumerate(shape) if n == 0 and k not in shapes.reduction_axes}
    for index, name in enumerate(traced_op.grad_output_names):
        sources = traced_op.get_shape_sources(traced_op.trace.results[index])
        if axes := shapes.get_common_broadcast_axes([name, *sources]):
            repeated.append(name)
        if empty_axes and empty_axes <= axes:
            raise ValueError(
                f"{traced_op.name}: the broadcast shape {shape} has a zero-length axis, but result "
                f"{index} does not, so {name} cannot be propagated; compute result {index} in a "
                "separate fused function"
            )
    return frozenset(repeated)
