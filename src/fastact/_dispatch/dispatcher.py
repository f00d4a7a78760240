"""Handle a call that missed the planner's cache: validate it, compile its plan, and add an entry.

Importing this module loads LLVM.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastact_kernels.backend import Backend, Gpu
from fastact_kernels.cpu import backend as cpu_backend
from fastact_kernels.cpu import thread_pool
from fastact_kernels.ir.program import DType, Program, get_compute_dtype
from fastact_kernels.llvm.float_mode import call_in_default_float_mode
from fastact_kernels.llvm.structs import Arena
from fastact_kernels.locking import compiler_lock
from fastact_kernels.runtime.abi import PackedPlan, pack_plan
from fastact_kernels.runtime.binding import ParameterFlags
from fastact_kernels.runtime.entry import EntryPoint
from fastact_kernels.runtime.plan import ExecutionPlan, OperandFlags
from fastact_kernels.threads import MIN_PARALLEL_ELEMENTS

from .._frontend.arrays import ARRAY_TYPES, NUMPY_ALLOCATOR, read_array
from .._frontend.definition import OPTION_ROLES, Role
from .._frontend.schema import OpSchema, TracedOp
from .._frontend.type_inference import OperandType
from .lowering import build_plan
from .specialization import Specialization, create_default_specialization, list_specializations
from .validation import MAX_CLASSES, ValidatedCall, is_sole_data_argument, validate_labels

_ROLE_FLAGS = dict.fromkeys([Role.PARAMETER, *OPTION_ROLES], ParameterFlags.OBJECT) | {
    Role.AXIS: ParameterFlags.AXIS,
    Role.CHUNK_COUNT: ParameterFlags.CHUNK_COUNT,
    Role.OUT: ParameterFlags.ARRAY | ParameterFlags.OUTPUT | ParameterFlags.TUPLE,
}


def get_backend(on_gpu: bool) -> Backend:
    if not on_gpu:
        return cpu_backend
    with compiler_lock():
        from fastact_kernels.cuda import backend

        return backend


class CompiledPlan(NamedTuple):
    plan: ExecutionPlan
    packed: PackedPlan
    arena: Arena  # owns `packed` and its kernels


class Dispatcher:
    """The entry point and the compiled plans of one function in one derivative mode."""

    def __init__(self, schema: OpSchema, on_miss: Callable[..., Any]) -> None:
        self.schema = schema
        self._plans: dict[tuple[Any, ...], ExecutionPlan] = {}
        self._compiled_plans: dict[tuple[Any, ...], CompiledPlan] = {}
        parameters = list(schema.signature.parameters.values())
        keywords = {p.name: k for k, p in enumerate(parameters) if p.kind is not p.POSITIONAL_ONLY}
        self.entry = EntryPoint(
            flags=[self._get_parameter_flags(p.name) for p in parameters],
            positional_count=sum(p.kind is not p.KEYWORD_ONLY for p in parameters),
            keywords=keywords | {alias: keywords[name] for alias, name in schema.aliases.items()},
            defaults={k: p.default for k, p in enumerate(parameters) if p.default is not p.empty},
            array_types=ARRAY_TYPES,
            on_miss=on_miss,
            on_overlap=self._call_with_copy,
        )

    def _get_parameter_flags(self, name: str) -> ParameterFlags:
        flags = _ROLE_FLAGS.get(self.schema.roles[name], ParameterFlags.ARRAY)
        if name == self.schema.grad_output_name:
            flags |= ParameterFlags.TUPLE
        if is_sole_data_argument(self.schema, name):
            flags |= ParameterFlags.NUMBER_AS_ARRAY
        if self.schema.follows_autocast:
            flags |= ParameterFlags.AUTOCAST
        return flags

    def call(self, arguments: dict[str, Any]) -> Any:
        """Validate the call, add cache entries for its dispatch key, and run it."""
        call = ValidatedCall(self.schema, arguments)
        gpu = call.allocator.gpu
        specializations = list_specializations(call, on_gpu=gpu is not None)
        plan = self.get_plan(call.traced_op, specializations[-1])
        outputs = plan.buffers[plan.input_count :][: len(call.outs)]
        may_alias = [OperandFlags.MAY_ALIAS_INPUT in output.flags for output in outputs]
        if aliased := {name: call.arrays[name] for name in call.find_aliased_inputs(may_alias)}:
            copies = {name: array.allocator.copy(array.value) for name, array in aliased.items()}
            return self.call(call.normalize_arguments(copies))
        arguments = call.normalize_arguments({})
        args, kwargs = self.schema.unbind(arguments)
        tags = self.entry.compute_tags(*args, **kwargs)
        with compiler_lock():
            plans = (self.get_compiled_plan(call.traced_op, each, gpu) for each in specializations)
            entries = [self._add_entry(call, arguments, tags, compiled) for compiled in plans]
        chunk_count = call.shapes.chunk_count if call.traced_op.is_split else 1
        element_count = math.prod(call.shapes.broadcast_shape) * chunk_count
        if gpu is None and element_count >= MIN_PARALLEL_ELEMENTS:
            thread_pool.ensure_started()
        return self.entry.create_validated_call(entries)(*args, **kwargs)

    def _add_entry(
        self, call: ValidatedCall, arguments: dict[str, Any], tags: bytes, compiled: CompiledPlan
    ) -> int:
        traced_op, plan, allocator = call.traced_op, compiled.plan, call.allocator
        # The call's values in the planner's order: the arguments, and then the items of tuples.
        values = {name: arguments[name] for name in self.schema.roles}
        for name in (self.schema.grad_output_name, "out"):
            if isinstance(values.get(name), tuple):
                values |= {f"{name}[{k}]": item for k, item in enumerate(values[name])}
        get_index = list(values).index
        out_sources = [
            None if out is None else get_index(f"out[{k}]" if "out[0]" in values else "out")
            for k, out in enumerate(call.outs)
        ]
        temporary_count = plan.array_count - plan.input_count - len(call.outs)
        dtypes = [*call.output_dtypes, *[get_compute_dtype(call.dtype)] * temporary_count]
        options = [*self.schema.get_names_with_role(*OPTION_ROLES), *call.boolean_scalar_masks]
        options += [name for name, *_ in traced_op.static_arguments.options]
        labels, is_on_cpu = traced_op.get_names_with_role(Role.LABEL), allocator.gpu is None
        validator = partial(validate_labels, traced_op.name, is_on_cpu, values.get("ignore_index"))
        return self.entry.add_entry(
            tags,
            {get_index(name): values[name] for name in options},
            compiled.packed,
            keep_alive=(compiled, [*map(type, values.values())]),  # tags are addresses of types
            array_sources=[*map(get_index, call.arrays), *out_sources, *[None] * temporary_count],
            scalar_sources=[*map(get_index, call.scalars)],
            allocators=[*[None] * plan.input_count, *map(allocator.get_output_allocator, dtypes)],
            is_numpy=allocator is NUMPY_ALLOCATOR,
            output_count=len(call.outs),
            returns_tuple=traced_op.is_tuple,
            pool_ready_flag=thread_pool.READY_FLAG_ADDRESS if is_on_cpu else 0,
            validator=validator if labels else None,
            validated_source=get_index(labels[0]) if labels else 0,
            min_validated_length=0 if is_on_cpu else MAX_CLASSES + 1,
        )

    def _call_with_copy(
        self, array: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None
    ) -> Any:
        """Repeat the call with a copy of the input `array`, which `out` overlaps."""
        copy = read_array(self.schema.name, "an input", array).allocator.copy(array)

        def substitute(value: Any) -> Any:
            if type(value) is tuple:
                return tuple(map(substitute, value))
            return copy if value is array else value

        kwargs = {k: v if k == "out" else substitute(v) for k, v in (kwargs or {}).items()}
        return self.entry.call(*substitute(args), **kwargs)

    def get_plan(self, traced_op: TracedOp, specialization: Specialization) -> ExecutionPlan:
        with compiler_lock():
            if (key := (traced_op.key, specialization)) not in self._plans:
                build = partial(build_plan, traced_op, specialization)
                self._plans[key] = call_in_default_float_mode(build)
            return self._plans[key]

    def get_compiled_plan(
        self, traced_op: TracedOp, specialization: Specialization, gpu: Gpu | None = None
    ) -> CompiledPlan:
        with compiler_lock():
            if (key := (traced_op.key, specialization, gpu)) not in self._compiled_plans:
                plan, arena = self.get_plan(traced_op, specialization), Arena()
                compiler = get_backend(gpu is not None).get_compiler(gpu)
                packed = call_in_default_float_mode(partial(pack_plan, plan, arena, compiler))
                self._compiled_plans[key] = CompiledPlan(plan, packed, arena)
            return self._compiled_plans[key]

    def get_default_program(
        self, dtype: DType, at_defaults: bool = True, **arguments: Any
    ) -> Program:
        """Return the program for arrays of one dtype and shape, for tools and tests.

        `arguments` overrides options, or gives a mask's dtype. With `at_defaults`, the parameters'
        defaults are compiled in.
        """
        schema = self.schema
        data, masks = schema.get_names_with_role(Role.DATA), schema.get_names_with_role(Role.MASK)
        types = dict.fromkeys(data, OperandType(np.ndarray, dtype))
        types |= {name: OperandType(np.ndarray, np.dtype(arguments.get(name))) for name in masks}
        arguments = {name: p.default for name, p in schema.signature.parameters.items()} | arguments
        traced_op = schema.trace(arguments, types, any(arguments[name] for name in masks))
        specialization = create_default_specialization(traced_op, dtype, at_defaults)
        return self.get_plan(traced_op, specialization).launches[0].program
