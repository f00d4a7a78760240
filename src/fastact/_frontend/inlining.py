"""Inline a call to a built-in or fused function into the body that is being traced.

The value of a fused function is inlined by running its NumPy body on the caller's tracers. A
built-in's body operates on IR nodes instead, and derivatives have no body, so in those cases the
callee's graph is copied into the caller's.
"""

import math
import operator
from collections.abc import Mapping, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from fastact_kernels.ir import graph
from fastact_kernels.ir.autodiff import compute_second_derivative, compute_vjp
from fastact_kernels.ir.graph import Graph, Node, rewrite, where
from fastact_kernels.ir.ops import Op
from fastact_kernels.ir.reduction_invariants import ReductionInvariants
from fastact_kernels.runtime.plan import SplitMode

from . import array_ops, constraints
from .arrays import FLOAT64
from .definition import DerivativeMode, Role
from .numpy_ops import as_number, broadcast_against
from .schema import OpSchema, TracedOp
from .tracer import TraceContext, Tracer, get_example
from .type_inference import OperandType, promote_data_types


def inline_call(schema: OpSchema, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Add the call to the graph of its tracer arguments, and return tracers for its outputs."""
    arguments, definition = schema.bind(args, kwargs), schema.definition
    context = next(value for value in arguments.values() if isinstance(value, Tracer))._context
    # Not supported: backward passes, maxout, integer labels.
    if schema.has_grad_output or definition.pair_body or definition.get_names_with_role(Role.LABEL):
        context.reject(f"fastact.{schema.name}", "call it outside, or write it in NumPy")
    if arguments.pop("out") is not None:
        context.reject(f"{schema.name} with out=", "assign its result")
    types = {  # every operand, except for mask=None
        name: OperandType.from_value(get_example(value))
        for name, value in arguments.items()
        if schema.roles[name].is_operand and not schema.is_static_value(name, value)
    }
    if not definition.is_builtin and schema.mode is DerivativeMode.VALUE:
        return _run_body(context, schema, arguments, types)
    return _copy_graph(context, schema, arguments, types)


def _create_output_example(schema: OpSchema, types: dict[str, OperandType]) -> Any:
    """Return a value with the class and dtype of the result, for the tracer's type inference."""
    dtype = promote_data_types(types[name] for name in schema.get_names_with_role(Role.DATA))
    shaped_names = schema.get_names_with_role(Role.DATA, Role.WEIGHT)
    is_array = any(types[name].cls is np.ndarray for name in shaped_names if name in types)
    return OperandType(np.ndarray if is_array else dtype.type, dtype).create_example()


def _run_body(
    context: TraceContext, schema: OpSchema, arguments: dict[str, Any],
    types: dict[str, OperandType],
) -> Any:  # fmt: skip
    """As in a real call, the body may not modify its arguments, and its outputs are new floats."""
    for name, operand_type in types.items():
        if name in schema.definition.optional_names and type(arguments[name]) is float:
            continue  # the body may need its value
        # A new tracer for the same node. Setting `_argument_name` makes it reject `+=`.
        tracer = context.apply(lambda x: x, arguments[name], example=operand_type.create_example())
        tracer._argument_name, arguments[name] = name, tracer
    args, kwargs = schema.unbind(arguments)
    outputs = schema.definition.body(*args, **kwargs)
    convert = partial(context.apply, as_number, example=_create_output_example(schema, types))
    return tuple(map(convert, outputs)) if isinstance(outputs, tuple) else convert(outputs)


def _copy_graph(
    context: TraceContext, schema: OpSchema, arguments: dict[str, Any],
    types: dict[str, OperandType],
) -> Any:  # fmt: skip
    definition, operands = schema.definition, [arguments[name] for name in types]
    if definition.split is SplitMode.HALVES:
        name, (axis_name,) = schema.primary_input_name, definition.get_names_with_role(Role.AXIS)
        operands = array_ops.split(context, arguments[name], 2, arguments[axis_name])
        labels: list[Any] = [(name, 0), (name, 1)]
    else:
        labels = list(types)
    nodes = dict(zip(labels, context.align_operands(operands)[0], strict=True))
    masks = [nodes[name] for name in definition.get_names_with_role(Role.MASK) if name in nodes]
    traced_op = schema.trace(arguments, types, has_mask=bool(masks))
    if traced_op.trace.is_total:
        context.reject(f"{schema.name} with a reduction", 'pass reduction="none"')
    # The caller must be retraced when Python state that a fused callee reads has changed.
    context.inlined_guards += getattr(definition, "guards", ())
    if traced_op.trace.has_reduction_axes:
        axis_names = definition.get_names_with_role(Role.AXIS)
        axis = arguments[axis_names[0]] if axis_names else -1
        context.select_reduction_axes(schema.name, axis, operands)

    # In a direct call the back end applies boolean and causal masks. Here they become `where`
    # nodes. `Node.is_mask` means boolean; the callee's body adds a float mask itself.
    nodes = {name: as_number(node) for name, node in nodes.items()}
    x, conditions = next(iter(nodes.values())), [mask for mask in masks if mask.is_mask]
    if traced_op.is_causal:
        conditions.append(graph.row_index(x) < graph.visible_count(x))
        context.causal_inputs.append(x)
    is_visible = reduce(operator.and_, conditions) if conditions else None
    if is_visible is not None:
        nodes[schema.primary_input_name] = where(is_visible, x, -math.inf)
    invariants = ReductionInvariants(definition.get_names_with_role(Role.ROW_PARAMETER))
    is_reduced = traced_op.trace.results[0] in invariants  # one value per row, as in logsumexp

    outputs, example = [], _create_output_example(schema, types)
    for node in _substitute_inputs(context, traced_op, nodes):
        if is_visible is not None and not is_reduced:
            node = where(is_visible, node, definition.masked_value or 0.0)
        node = _apply_constraints(schema, node, nodes)
        output = context.apply(partial(broadcast_against, node), *operands, example=example)
        outputs.append(output._squeeze() if traced_op.trace.is_squeezed[0] else output)
    return tuple(outputs) if len(outputs) > 1 else outputs[0]


def _substitute_inputs(
    context: TraceContext, traced_op: TracedOp, nodes: dict[str, Node]
) -> list[Node]:
    """Return the callee's value, derivative or both, with `nodes` in place of its inputs."""
    scratch = Graph()  # the callee's graph is shared among threads, so autodiff needs a copy
    outputs = rewrite(traced_op.trace.results, scratch, lambda *_: None)
    if traced_op.mode is not DerivativeMode.VALUE:
        x = scratch.input(traced_op.schema.primary_input_name)
        try:
            # With `zero_absorbing`, 0·∞ in the chain rule may be 0; see ir/gradients.py.
            if traced_op.mode is DerivativeMode.SECOND_DERIVATIVE:
                derivatives = [compute_second_derivative(outputs[0], x, zero_absorbing=True)]
            else:
                derivatives = compute_vjp(outputs, [scratch.constant(1)], [x], zero_absorbing=True)
        except NotImplementedError as error:
            context.reject(traced_op.name, str(error))
        has_value = traced_op.mode is DerivativeMode.VALUE_AND_GRAD
        outputs = outputs + derivatives if has_value else derivatives
    replacements = {scratch.input(name): node for name, node in nodes.items()}
    return rewrite(outputs, context.graph, lambda *_: None, replacements)


def _apply_constraints(schema: OpSchema, output: Node, nodes: dict[str, Node]) -> Node:
    """Validate constant parameters now. An invalid run-time parameter makes `output` NaN."""
    constants = {name: node.payload for name, node in nodes.items() if node.op is Op.CONSTANT}
    to_validate = dict(constants)
    for constraint in constraints.get_declared_constraints(schema):
        if not constants.keys() >= set(constraints.list_parameters(constraint)):
            to_validate.pop(constraint.parameter, None)
            is_valid = constraints.evaluate_constraint(constraint, nodes)
            output = graph.select_unlikely(~is_valid, math.nan, output)
    constraints.check_constraints(schema, to_validate, FLOAT64)
    return output
