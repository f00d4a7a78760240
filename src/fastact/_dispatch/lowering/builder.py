"""The state of an execution plan under construction, and the expression for each output.

`fastact_kernels.runtime.plan` defines the terms.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from fastact_kernels.ir.autodiff import compute_second_derivative, compute_vjp, strip_autodiff_nodes
from fastact_kernels.ir.decompose import merge_value_and_derivative
from fastact_kernels.ir.division import find_inexact_divisions, multiply_by_reciprocals
from fastact_kernels.ir.graph import Graph, Node, rewrite, toposort
from fastact_kernels.ir.hoisting import HOISTED
from fastact_kernels.ir.ops import Op
from fastact_kernels.ir.program import get_compute_dtype
from fastact_kernels.ir.reduction_invariants import ReductionInvariants
from fastact_kernels.runtime.plan import (
    BufferSpec,
    Comparison,
    ExecutionPlan,
    KernelLaunch,
    LengthScalar,
    OperandFlags,
    ScalarGuard,
)

from ..._frontend.constraints import list_constraints
from ..._frontend.definition import DerivativeMode, Role
from ..._frontend.schema import TracedOp, find_operand_names
from ..._frontend.shape_spec import get_chunks, split_operand
from ..shape_inference import create_shape_plan, find_indices, get_output_buffer_spec
from ..specialization import Specialization


class BufferBinding(NamedTuple):
    """A node, and the buffer that it is loaded from or stored to."""

    node: Node
    buffer_index: int
    chunk_index: int = 0
    is_per_row: bool = False
    is_column_sum: bool = False  # the node is summed over all rows


class PlanBuilder:
    """`buffers` and `dtypes` list the inputs, the outputs, and then any temporaries."""

    def __init__(self, traced_op: TracedOp, specialization: Specialization) -> None:
        self.traced_op, self.specialization, self.graph = traced_op, specialization, Graph()
        self.is_rowwise = traced_op.trace.has_reduction_axes and not specialization.is_pair
        self.array_names = [name for name, _ in specialization.arrays]
        self.scalar_names = [name for name in traced_op.roles if name not in self.array_names]
        self.scalars = [self.graph.input(name) for name in self.scalar_names]
        self.scalars += map(self.graph.input, traced_op.shape_spec.lengths)
        parameters = traced_op.schema.signature.parameters
        self.folded_defaults = {
            name: parameters[name].default
            for name in self.scalar_names
            if specialization.folds_defaults and traced_op.roles[name].is_parameter
        }
        self._invariant_inputs = traced_op.get_input_labels(specialization.reduction_invariants)
        self.invariants = ReductionInvariants(self._invariant_inputs)  # sees later additions
        self.dtypes = [*dict(specialization.arrays).values(), *specialization.output_dtypes]
        self.buffers = [
            traced_op.views[name].apply(BufferSpec(self._get_input_flags(name)))
            for name in self.array_names
        ] + [
            get_output_buffer_spec(traced_op, output, self.array_names, self.invariants)
            for output in traced_op.outputs
        ]
        self._extra_shapes: list[BufferSpec] = []  # checked or counted, but not allocated
        self.loads = {
            node: BufferBinding(node, buffer_index, chunk_index)
            for buffer_index, name in enumerate(self.array_names)
            for chunk_index, node in enumerate(self.get_input_nodes(name))
        }

    def _get_input_flags(self, name: str) -> OperandFlags:
        flags = self.traced_op.operand_flags[name]
        if not (self.traced_op.definition.has_numpy_semantics and self.is_rowwise):
            return flags
        # The graph depends on which operands are broadcast along the rows, so require the same.
        if name in self.specialization.reduction_invariants:
            return flags | OperandFlags.REDUCTION_INVARIANT
        return flags | OperandFlags.SPANS_ANY_REDUCTION_AXIS

    @property
    def is_single_composite(self) -> bool:
        """Whether the body just applies one composite op to its operands."""
        results = self.traced_op.trace.results
        is_one_call = [node.op for node in toposort(results) if node.args] == [Op.CALL]
        return is_one_call and len(self.traced_op.grad_output_names) <= 1

    def is_uniform(self, buffer_index: int) -> bool:
        """Whether each chunk of a buffer is one element, as are the coefficients `c[k]`."""
        if buffer_index >= len(self.array_names):
            return False
        name, traced_op = self.array_names[buffer_index], self.traced_op
        ndim = len(traced_op.shape_spec.patterns.get(name, ()))
        return traced_op.views[name].is_indexed and ndim == 1

    def get_input_nodes(self, name: str) -> list[Node]:
        """Return an operand's input node, or one per chunk. A scalar dy is in every chunk."""
        view, node = self.traced_op.views[name], self.graph.input(name)
        if view.chunk_count is None:  # unless it is a pair, the chunks are the elements of a row
            return split_operand(node, 2) if self.specialization.is_pair else [node]
        if view.has_chunks and name in self.array_names:
            return split_operand(node, view.chunk_count)
        return [node] * view.chunk_count

    def add_flags(self, buffer_index: int, flags: OperandFlags) -> None:
        buffer = self.buffers[buffer_index]
        self.buffers[buffer_index] = buffer._replace(flags=buffer.flags | flags)

    def add_shape(
        self, sources: Collection[str], flags: OperandFlags, count_scalar: int | None = None
    ) -> None:
        """Have the planner check the broadcast shape of the operands `sources` against `flags`."""
        indices = find_indices(self.array_names, sources)
        self._extra_shapes.append(BufferSpec(flags, indices, count_scalar=count_scalar))

    def get_count_scalar(
        self, key: tuple[str, ...], sources: Collection[str], flags: OperandFlags
    ) -> Node:
        """Return the input node of such a shape's `BufferSpec.count_scalar`, adding it if new."""
        node = self.graph.input(key)
        if node not in self.scalars:
            self.add_shape(sources, flags, count_scalar=len(self.scalars))
            self._invariant_inputs.add(key)
            self.scalars.append(node)
        return node

    def add_temporary(self, node: Node, is_per_row: bool, like: int | None = None) -> BufferBinding:
        """Add a buffer for one kernel to store `node` in, and later ones to `load_temporary` from.

        It has the shape of the buffer with index `like`, or by default the broadcast shape.
        """
        all_inputs = frozenset(range(len(self.array_names)))
        sources = all_inputs if like is None else self.buffers[like].shape_sources
        flags = OperandFlags.REDUCED if is_per_row else OperandFlags.BROADCASTABLE
        return self._add_buffer(node, BufferSpec(flags, sources), "saved")

    def add_total_temporary(self, term: Node) -> BufferBinding:
        """Add a 0-d buffer for the sum of `term` over the batch."""
        store = self._add_buffer(term, BufferSpec(OperandFlags.BROADCASTABLE), "total")
        self._invariant_inputs.add(self.load_temporary(store).payload)
        return store._replace(is_per_row=self.is_rowwise)

    def load_total(self, output_index: int) -> Node:
        """Return a node that reads a 0-d output, which an earlier kernel has written."""
        load = self.graph.input(("total", output_index))
        self.loads[load] = BufferBinding(load, output_index)
        return load

    def add_hoisted_temporaries(self, nodes: list[Node]) -> list[BufferBinding]:
        """Add a buffer for each node, with the broadcast shape of the operands that they read."""
        sources = find_indices(self.array_names, find_operand_names(nodes))
        spec = BufferSpec(OperandFlags.REPEATED, sources)
        return [self._add_buffer(node, spec, HOISTED) for node in nodes]

    def _add_buffer(self, node: Node, spec: BufferSpec, label: str) -> BufferBinding:
        index, load = len(self.buffers), self.graph.input((label, len(self.buffers)))
        self.buffers.append(spec)
        self.dtypes.append(get_compute_dtype(self.specialization.dtype))
        self.loads[load] = BufferBinding(load, index)
        return BufferBinding(node, index, is_per_row=OperandFlags.REDUCED in spec.flags)

    def load_temporary(self, store: BufferBinding) -> Node:
        return next(node for node, index, *_ in self.loads.values() if index == store.buffer_index)

    def finish(self, launches: Sequence[KernelLaunch]) -> ExecutionPlan:
        traced_op, specialization = self.traced_op, self.specialization
        unaligned, is_double = specialization.unaligned_buffers, specialization.dtype.itemsize == 8
        arrays = []
        for k, (buffer, dtype) in enumerate(zip(self.buffers, self.dtypes, strict=True)):
            mask = 0 if unaligned is None or k in unaligned else dtype.itemsize - 1
            arrays.append(buffer._replace(itemsize=dtype.itemsize, alignment_mask=mask))
        masks = () if is_double else traced_op.get_names_with_role(Role.MASK)
        lengths = traced_op.shape_spec.lengths
        return create_shape_plan(
            traced_op, self.array_names, specialization.reduction_invariants, arrays,
            self._extra_shapes,
        )._replace(
            reduces_chunks=traced_op.is_split and self.is_rowwise,
            length_scalars=tuple(
                LengthScalar(self.array_names.index(name), axis, k)
                for k, (_, name, axis) in enumerate(lengths, len(self.scalar_names))
            ),
            chunk_count=2 if specialization.is_pair else 0,
            scalar_argument_count=len(self.scalar_names),
            scalar_count=len(self.scalars),
            is_double=is_double,
            min_hoisting_size=specialization.min_hoisting_size,
            saturating_scalars=find_indices(self.scalar_names, masks),
            guards=tuple(self._generate_guards()),
            launches=tuple(launches),
        )  # fmt: skip

    def _generate_guards(self) -> Iterator[ScalarGuard]:
        get_index, dtype = self.scalar_names.index, self.specialization.dtype
        for name, default in self.folded_defaults.items():
            yield ScalarGuard(get_index(name), Comparison.EQUAL, constant=float(default))
        constraints = list_constraints(self.traced_op.schema, self.scalar_names, dtype)
        for name, allowed, other, _ in constraints:
            if isinstance(other, str):
                yield ScalarGuard(get_index(name), allowed, get_index(other))
            else:
                yield ScalarGuard(get_index(name), allowed, constant=float(other))


def build_output_bindings(builder: PlanBuilder) -> list[list[BufferBinding]]:
    """Return the node to store in each chunk of each output."""
    traced_op, specialization = builder.traced_op, builder.specialization

    def replace_row_length(node: Node, *_: Node) -> Node | None:
        if node.op is not Op.ROW_LENGTH:
            return None
        return builder.get_count_scalar(("row length",), builder.array_names, OperandFlags.REDUCED)

    # Rewrite all outputs together, so that one's bits do not depend on which kernel computes it.
    outputs = _build_expressions(builder)
    roots = strip_autodiff_nodes([node for chunks in outputs for node in chunks], builder.scalars)
    roots = merge_value_and_derivative(rewrite(roots, builder.graph, replace_row_length))
    divisions = find_inexact_divisions(roots, builder.invariants)
    rewritten = iter(multiply_by_reciprocals(roots, builder.graph, set(divisions)))
    bindings = []
    pairs = zip(traced_op.outputs, outputs, strict=True)
    for index, (output, chunks) in enumerate(pairs, start=len(builder.array_names)):
        nodes = [next(rewritten) for _ in chunks]
        if output.value is None:
            masked_value = None
            is_invariant = output.gradient_of in specialization.reduction_invariants
            is_reduced = output.is_summed and is_invariant
        else:
            masked_value = traced_op.definition.masked_value
            reduced_flags = OperandFlags.REDUCED | OperandFlags.SPLIT_OUTPUT
            is_reduced = bool(builder.buffers[index].flags & reduced_flags)
        if specialization.is_fully_masked:
            nodes = [builder.graph.constant(masked_value or 0)]
        is_per_row = builder.is_rowwise and is_reduced
        bindings.append([BufferBinding(node, index, k, is_per_row) for k, node in enumerate(nodes)])
    return bindings


def _build_expressions(builder: PlanBuilder) -> list[list[Node]]:
    traced_op, mode = builder.traced_op, builder.traced_op.mode
    if mode is DerivativeMode.BACKWARD_FROM_OUTPUT:
        assert traced_op.definition.from_output is not None
        names = [name for name, role in traced_op.roles.items() if role is not Role.MASK]
        return [[traced_op.definition.from_output(*map(builder.graph.input, names))]]
    values = _build_values(builder)
    gradients = [] if mode is DerivativeMode.VALUE else _build_gradients(builder, values)
    if mode in (DerivativeMode.VALUE, DerivativeMode.VALUE_AND_GRAD):
        return [list(get_chunks(value)) for value in values] + gradients
    return gradients


def _build_values(builder: PlanBuilder) -> list[Node]:
    """Copy the body's results into the builder's graph."""
    traced_op, defaults = builder.traced_op, builder.folded_defaults
    definition, is_pair = traced_op.definition, builder.specialization.is_pair
    trace = definition.trace(traced_op.static_arguments._replace(is_pair=is_pair))

    def fold_default(node: Node, *_: Node) -> Node | None:
        if node.op is Op.INPUT and node.payload in defaults:
            return builder.graph.constant(defaults[node.payload])
        return None

    values = rewrite(trace.results, builder.graph, fold_default)
    if definition.has_numpy_semantics:
        return builder.invariants.simplify_singleton_reductions(values)
    return values


def _build_gradients(builder: PlanBuilder, values: list[Node]) -> list[list[Node]]:
    traced_op, definition = builder.traced_op, builder.traced_op.definition
    pairs = zip(traced_op.grad_output_names, traced_op.trace.results, strict=False)
    grad_outputs = [_build_grad_output(builder, name, result) for name, result in pairs]
    grad_outputs = grad_outputs or [[builder.graph.constant(1)]]
    inputs = [builder.get_input_nodes(o.gradient_of) for o in traced_op.outputs if o.gradient_of]
    used = [k for k in range(len(grad_outputs)) if k not in definition.unused_results]
    # A lone composite op has no other factor that could overflow.
    uses_chain = definition.uses_composite_chain and builder.is_single_composite
    zero_absorbing = definition.absorbs_infinite_gradients and not uses_chain
    try:
        if traced_op.mode is DerivativeMode.SECOND_DERIVATIVE:
            return [[compute_second_derivative(values[0], inputs[0][0], zero_absorbing)]]
        gradients = iter(compute_vjp(
            [chunk for k in used for chunk in get_chunks(values[k])],
            [chunk for k in used for chunk in grad_outputs[k]],
            [node for chunks in inputs for node in chunks],
            builder.invariants if builder.is_rowwise else None,
            zero_absorbing,
        ))  # fmt: skip
    except NotImplementedError as error:
        raise TypeError(
            f"{traced_op.name}: {error}; write it with NumPy functions instead"
        ) from None
    return [[next(gradients) for _ in chunks] for chunks in inputs]


def _build_grad_output(builder: PlanBuilder, name: str, result: Node) -> list[Node]:
    """If `result` is broadcast, the kernel visits it repeatedly, but its dy must count once."""
    traced_op, chunks = builder.traced_op, builder.get_input_nodes(name)
    sources = {name, *traced_op.get_shape_sources(result)}
    if name in builder.specialization.repeated_grad_outputs:
        flags = OperandFlags.BROADCASTABLE
        repeat_count = builder.get_count_scalar(("repeats", name), sources, flags)
        return [chunk / repeat_count for chunk in chunks]
    enlarging = OperandFlags.DEFINES_SHAPE | OperandFlags.DEFINES_BATCH_SHAPE
    others = set(builder.array_names) - sources
    if any(traced_op.operand_flags[other] & enlarging for other in others):
        builder.add_shape(sources, OperandFlags.SPANS_BATCH_AXES)  # else it would be repeated
    return chunks
