"""Generate the LLVM IR for a type-checked call in `@njit` code.

A call on scalars inlines the function's arithmetic. A call on arrays runs the same planner and
kernels as a call from Python, but Numba allocates the outputs.
"""

import math
from typing import Any

from numba.core import types
from numba.core.errors import TypingError
from numba.np.numpy_support import from_dtype

from fastact_kernels.cpu import thread_pool
from fastact_kernels.cpu.codegen.vectors import VectorEmitter
from fastact_kernels.cpu.scalar_inlining import emit_scalar_program
from fastact_kernels.ir.graph import DOUBLE, SINGLE
from fastact_kernels.llvm.builder import I64, WORD_BYTES, Int, Variable
from fastact_kernels.llvm.structs import Int64Pointer
from fastact_kernels.runtime import abi, broadcast, launch
from fastact_kernels.runtime.abi import STATUS_MESSAGES, ArrayDescriptor, CallState, Status
from fastact_kernels.runtime.plan import OperandFlags

from ..._dispatch.function import Function
from ..._dispatch.specialization import Specialization, create_specialization
from ..._frontend.arrays import promote_dtypes
from ..._frontend.constraints import evaluate_constraint, list_constraints
from ..._frontend.definition import Role
from ..._frontend.schema import OutputSpec, TracedOp
from .call_site import CallSite, get_dtype, get_ndim

ArgumentTypes = dict[str, Any]  # the Numba type of each argument that the caller passed


class _OverloadEmitter:
    """The dtype of a call and the validation of its parameters."""

    def __init__(self, traced_op: TracedOp, argument_types: ArgumentTypes) -> None:
        self.traced_op, self.argument_types = traced_op, argument_types
        # Numba has no weakly typed Python float, so scalars set the dtype only without any array.
        data = [argument_types[name] for name in traced_op.get_names_with_role(Role.DATA)]
        array_dtypes = [get_dtype(numba_type) for numba_type in data if get_ndim(numba_type)]
        float_dtypes = [dtype for dtype in map(get_dtype, data) if dtype.kind == "f"]
        self.dtype = promote_dtypes(array_dtypes or float_dtypes)
        self.scalar_type = from_dtype(self.dtype)
        self.precision = DOUBLE if self.dtype.itemsize == 8 else SINGLE

    def get_operand_ndim(self, name: str) -> int:
        return get_ndim(self.argument_types.get(name))

    def emit_parameter_checks(self, site: CallSite) -> Int:
        """Raise for an invalid parameter, or return true if that is impossible without the GIL.

        The caller must then fill the outputs with NaN.
        """
        builder, schema = site.builder, self.traced_op.schema
        vectors = VectorEmitter(builder, self.precision, 1)
        names = [name for name in self.traced_op.roles if not self.get_operand_ndim(name)]
        nodes = {name: vectors.to_node(site.read_scalar(name, self.scalar_type)) for name in names}
        is_invalid = builder.to_int(0).not_equals(0)
        for constraint in list_constraints(schema, names, self.dtype):
            is_violated = builder.to_int(vectors.lower(~evaluate_constraint(constraint, nodes)))
            with builder.if_then(is_violated, likely=False):
                message = f"{schema.name}: {constraint.parameter} {constraint.message}"
                site.raise_if(site.can_raise(), message)
            is_invalid |= is_violated
        return is_invalid


class ScalarCallEmitter(_OverloadEmitter):
    def __init__(self, function: Function[...], traced_op: TracedOp, argument_types: ArgumentTypes):
        super().__init__(traced_op, argument_types)
        data = dict.fromkeys(traced_op.get_names_with_role(Role.DATA), self.dtype)
        specialization = create_specialization(traced_op, self.dtype, data)
        (kernel,) = function.dispatcher.get_plan(traced_op, specialization).launches
        self._program = kernel.program
        self.output_types = [self.scalar_type] * len(traced_op.outputs)

    def emit(self, site: CallSite) -> list[Any]:
        # Numba's cache checks only the caller's source file, and a user can edit a fused body.
        if not self.traced_op.definition.is_builtin:
            site.disable_disk_cache()
        is_invalid, program = self.emit_parameter_checks(site), self._program
        inputs = [*(operand.node for operand in program.inputs), *program.scalars]
        values = [site.read_scalar(node.payload, self.scalar_type) for node in inputs]
        outputs = emit_scalar_program(site.builder, program, values)
        return [site.builder.select(is_invalid, y.type(math.nan), y).value for y in outputs]


class ArrayCallEmitter(_OverloadEmitter):
    """`traced_ops` has one trace, or two if the boolean argument `flag` selects one at run time."""

    def __init__(
        self, function: Function[...], traced_ops: list[TracedOp], argument_types: ArgumentTypes,
        flag: str | None,
    ) -> None:  # fmt: skip
        super().__init__(op := traced_ops[0], argument_types)
        # Which operands of a fused reduction are reduction-invariant depends on run-time shapes.
        if op.has_reduction_axes and op.definition.has_numpy_semantics:
            raise TypingError(
                f"{op.name} has a reduction, which @njit code does not support in a fused "
                f"function; call {op.name} from Python"
            )
        if op.has_reduction_axes and not self.get_operand_ndim(x := op.schema.primary_input_name):
            raise TypingError(
                f"{op.name}: {x} must have at least one axis in @njit code, got {argument_types[x]}"
            )
        self._flag, self._array_dtypes = flag, {}
        for name, role in op.roles.items():
            if self.get_operand_ndim(name) or role is Role.MASK:
                self._array_dtypes[name] = get_dtype(argument_types[name])
        # For each specialization, in the order in which they are tried: a plan for each trace.
        self._plans = [
            [function.dispatcher.get_compiled_plan(trace, specialization) for trace in traced_ops]
            for specialization in self._list_specializations()
        ]
        array_count = len(self._array_dtypes) + len(op.outputs)
        if any(plans[0].plan.array_count > array_count for plans in self._plans):
            names = [output.gradient_of for output in op.outputs]
            raise TypingError(
                f"{op.name}: wrt={names} needs a temporary array, which @njit code does not "
                f"support; call {op.name} from Python"
            )
        self.output_types = list(map(self._infer_output_type, op.outputs))
        thread_pool.ensure_started()

    def _list_specializations(self) -> list[Specialization]:
        """Shapes are unknown until run time, so the last specialization accepts all of them."""
        op, flags = self.traced_op, self.traced_op.operand_flags
        default = create_specialization(op, self.dtype, self._array_dtypes)
        if op.definition.pair_body:
            return [default._replace(is_pair=True), default]
        sources = {name for name in self._array_dtypes if OperandFlags.DEFINES_SHAPE in flags[name]}
        # An output that does not depend on all of `sources` may be smaller than the others.
        groups = tuple(
            0 if sources <= set(output.shape_sources) else k
            for k, output in enumerate(op.outputs, 1)
        )
        pairs = zip(op.grad_output_names, op.trace.results, strict=False)
        repeated = frozenset(dy for dy, y in pairs if not sources <= {dy, *op.get_shape_sources(y)})
        general = default._replace(
            output_groups=groups, repeated_grad_outputs=repeated, accepts_any_shapes=True
        )
        return [default, general] if any(groups) or repeated else [default]

    def _infer_output_type(self, output: OutputSpec) -> Any:
        views, is_own_shape = self.traced_op.views, output.is_summed
        ndims = {
            name: self.get_operand_ndim(name) + (0 if is_own_shape else views[name].added_ndim)
            for name in output.shape_sources
        }
        if (ndim := max(ndims.values(), default=0)) <= output.is_squeezed:
            return self.scalar_type
        layouts = {self.argument_types[name].layout for name in ndims if ndims[name] == ndim}
        has_plain_layout = self.traced_op.has_reduction_axes or self.traced_op.shape_spec.patterns
        is_fortran = layouts == {"F"} and not has_plain_layout
        return types.Array(self.scalar_type, ndim - output.is_squeezed, "F" if is_fortran else "C")

    def emit(self, site: CallSite) -> list[Any]:
        builder, is_invalid = site.builder, self.emit_parameter_checks(site)
        state = self._emit_call_state(site, is_invalid)
        plan, outputs = self._emit_plan_selection(site, state), {}
        output_types = dict(enumerate(self.output_types, len(self._array_dtypes)))
        for index, output_type in output_types.items():
            descriptor, ndim = state.arrays[index], get_ndim(output_type)
            shape, strides = (Int64Pointer.alloca(builder, ndim + 1) for _ in range(2))
            descriptor.set(shape=shape, strides=strides, start=builder.alloca(WORD_BYTES))
            broadcast.compute_output_layout(plan, state.address, index)
            if ndim:  # a scalar output stays on the stack
                lengths = [descriptor.shape[axis] for axis in range(ndim)]
                outputs[index] = site.allocate_array(output_type, lengths, descriptor)
            broadcast.compute_broadcast_strides(plan, state.address, index)
        has_failed = launch.run_plan(plan, state.address).not_equals(0)
        site.raise_if(
            has_failed, f"{self.traced_op.name}: out of memory for partial sums", MemoryError
        )
        for index, output_type in output_types.items():
            descriptor = state.arrays[index]
            with builder.if_then(is_invalid, likely=False):
                lengths = [descriptor.shape[axis] for axis in range(get_ndim(output_type))]
                byte_count = math.prod(lengths, start=builder.to_int(self.dtype.itemsize))
                builder.memset(descriptor.start, byte_count, -1)  # all bits set is a NaN
            if index not in outputs:
                llvm_type = VectorEmitter(builder, self.precision, 1).scalar_type
                outputs[index] = builder.load(descriptor.start, llvm_type).value
        return [outputs[index] for index in output_types]

    def _emit_call_state(self, site: CallSite, is_invalid: Int) -> CallState:
        """Store the arguments in the struct that the planner reads."""
        builder, op = site.builder, self.traced_op
        plans = [compiled for plans in self._plans for compiled in plans]
        max_ndim = abi.get_max_ndim(
            plans[0].packed, max(map(get_ndim, self.argument_types.values()))
        )
        arrays = ArrayDescriptor.alloca(builder, max(len(p.plan.buffers) for p in plans))
        for index, name in enumerate(self._array_dtypes):
            site.read_array(name, arrays[index])
        scalar_names = [name for name in op.roles if name not in self._array_dtypes]
        scalars = Int64Pointer.alloca(builder, len(scalar_names))
        for index, name in enumerate(scalar_names):
            value = site.read_scalar(name, types.float64)
            value = builder.select(is_invalid, value.type(1), value).value  # passes the guards
            scalars[index] = builder.ir.bitcast(value, I64)

        def read_integer(role: Role, default: int) -> Any:
            names = op.schema.get_names_with_role(role)
            return site.read_scalar(names[0], types.int64) if names else default

        axes = Int64Pointer.alloca(builder, 1)
        axes[0], chunk_count = read_integer(Role.AXIS, -1), read_integer(Role.CHUNK_COUNT, 2)
        workspace_size = max(abi.get_workspace_size(p.packed, max_ndim) for p in plans)
        workspace = Int64Pointer.alloca(builder, workspace_size)
        return CallState.alloca(builder).set(
            arrays=arrays, scalar_arguments=scalars, axes=axes, axis_count=1,
            chunk_count=chunk_count, max_ndim=max_ndim, workspace=workspace,
        )  # fmt: skip

    def _emit_plan_selection(self, site: CallSite, state: CallState) -> Int:
        """Return the address of the first plan that accepts the shapes, or raise ValueError."""
        builder, name = site.builder, self.traced_op.name
        plan, status = Variable(builder, 0), Variable(builder, 1)
        for plans in self._plans:
            with builder.if_then(status.not_equals(0)):
                plan.set(site.embed_address(plans[0].packed.address))
                if self._flag:
                    flag = builder.to_int(site.read_scalar(self._flag, types.boolean))
                    flagged_plan = site.embed_address(plans[1].packed.address)
                    plan.set(builder.select(flag, flagged_plan, plan))
                status.set(broadcast.broadcast_inputs(plan, state.address))
        with builder.if_then(status.not_equals(0), likely=False):
            for code, message in STATUS_MESSAGES.items():
                site.raise_if(status.equals(code), f"{name}: {message}")
            for index, operand in enumerate(self._array_dtypes):
                message = f"{name}: the shape of {operand} does not broadcast with the others"
                site.raise_if(status.equals(Status.SHAPE_MISMATCH + index), message)
            message = f"{name}: @njit code does not support these shapes; call {name} from Python"
            site.raise_if(status.not_equals(0), message)
        return plan.get()
