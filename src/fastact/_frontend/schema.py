"""The signature of a function in one derivative mode, and its operands and outputs once traced.

`OpSchema` is known at import. `TracedOp` also depends on a call's options, but not on its shapes.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from fastact_kernels.ir.graph import Node, toposort, toposort_through
from fastact_kernels.ir.ops import REDUCTIONS, Op
from fastact_kernels.ir.reduction_invariants import ReductionInvariants
from fastact_kernels.runtime.plan import OperandFlags, SplitMode

from .definition import DerivativeMode, OpDefinition, Role, StaticArguments, TracerBase
from .shape_spec import View, get_result_view
from .type_inference import OperandType

_OPTION_TYPES = (bool, str, int, float, type(None), np.bool_)
_GRAD_OUTPUT_MODES = (DerivativeMode.BACKWARD, DerivativeMode.BACKWARD_FROM_OUTPUT)
_SQUEEZED = OperandFlags.REDUCTION_INVARIANT | OperandFlags.SQUEEZED
FULL_SHAPE = OperandFlags.SPANS_REDUCTION_AXES | OperandFlags.SPANS_BATCH_AXES
_ROLE_FLAGS = {
    Role.ROW_PARAMETER: OperandFlags.REDUCTION_INVARIANT,
    Role.LABEL: _SQUEEZED,
}


def is_option_value(value: Any) -> bool:
    """Whether a fused function treats this value for a None default as a static option."""
    if type(value) is tuple:  # such as axes
        return all(type(item) is int for item in value)
    is_scalar = isinstance(value, (*_OPTION_TYPES, np.integer))
    return is_scalar and not isinstance(value, float | TracerBase)


class OpSchema:
    """The Python signature of one derivative mode of a function, and each argument's role."""

    def __init__(self, definition: OpDefinition, mode: DerivativeMode) -> None:
        self.definition, self.mode = definition, mode
        self.name = ".".join(filter(None, [definition.name, mode.attribute]))
        self.has_grad_output = mode in _GRAD_OUTPUT_MODES

    @cached_property
    def grad_output_name(self) -> str:
        """The name "dy", with underscores appended if the body already uses it."""
        name = "dy"
        while name in self.definition.roles:
            name += "_"
        return name

    @cached_property
    def primary_input_name(self) -> str:
        """The first data argument, not counting the grad_output."""
        if self.mode is DerivativeMode.BACKWARD_FROM_OUTPUT:
            return "y"
        return self.definition.get_names_with_role(Role.DATA)[0]

    @cached_property
    def differentiable_names(self) -> list[str]:
        """The arguments that `wrt` may name."""
        roles = Role.DATA, Role.WEIGHT, Role.ROW_PARAMETER, Role.MASK, Role.LABEL
        return self.definition.get_names_with_role(*roles)

    @cached_property
    def signature(self) -> inspect.Signature:
        *parameters, out = self.definition.signature.parameters.values()
        if self.mode is DerivativeMode.BACKWARD_FROM_OUTPUT:
            parameters[0] = parameters[0].replace(name=self.primary_input_name)
        if self.has_grad_output:
            kind = min(parameters[0].kind, inspect.Parameter.POSITIONAL_OR_KEYWORD)
            parameters.insert(0, inspect.Parameter(self.grad_output_name, kind))
        accepts_wrt = len(self.differentiable_names) > 1 or self.definition.always_accepts_wrt
        if self.mode is DerivativeMode.BACKWARD and accepts_wrt:
            parameters.append(out.replace(name="wrt"))  # also keyword-only, and None by default
        return inspect.Signature([*parameters, out])

    @cached_property
    def roles(self) -> dict[str, Role]:
        roles = dict.fromkeys([self.grad_output_name, self.primary_input_name], Role.DATA)
        roles |= {"wrt": Role.OPTION} | self.definition.roles
        return {name: roles[name] for name in self.signature.parameters}

    def get_names_with_role(self, *roles: Role) -> list[str]:
        return [name for name, role in self.roles.items() if role in roles]

    @cached_property
    def aliases(self) -> dict[str, str]:
        """Maps PyTorch's keyword `dim` to the axis argument, if there is one."""
        return dict(zip(["dim"], self.get_names_with_role(Role.AXIS), strict=False))

    @cached_property
    def has_array_default(self) -> bool:
        return any(hasattr(p.default, "shape") for p in self.signature.parameters.values())

    @cached_property
    def follows_autocast(self) -> bool:
        devices = self.definition.autocast_to_float32 + self.definition.autocast_to_16_bits
        return bool(devices) and self.mode is DerivativeMode.VALUE

    @cached_property
    def _sequence_arguments(self) -> list[tuple[str, int]]:
        """The keyword and position of each argument that may be a list instead of a tuple."""
        names = [*self.get_names_with_role(Role.AXIS), *self.aliases, *self.roles.keys() & {"wrt"}]
        return [(name, list(self.roles).index(self.aliases.get(name, name))) for name in names]

    def is_static_value(self, name: str, value: Any) -> bool:
        """Whether an argument with a None default is not an operand, given this value."""
        return name in self.definition.optional_names and (
            value is None or (self.definition.has_numpy_semantics and is_option_value(value))
        )

    def convert_lists(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[list[Any], dict[str, Any]] | None:
        """Convert a list `axis` or `wrt` to a tuple for the planner, or return None if absent."""
        for name, index in self._sequence_arguments:
            if type(kwargs.get(name)) is list:
                return [*args], {**kwargs, name: tuple(kwargs[name])}
            if index < len(args) and type(args[index]) is list:
                return [*args[:index], tuple(args[index]), *args[index + 1 :]], {**kwargs}
        return None

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Return every argument by name, defaults included."""
        renamed = {self.aliases.get(name, name): value for name, value in kwargs.items()}
        if len(renamed) < len(kwargs):
            raise TypeError(f"{self.name}: pass axis or dim, not both")
        try:
            bound = self.signature.bind(*args, **renamed)
        except TypeError as error:
            raise TypeError(f"{self.name}: {error}") from None
        bound.apply_defaults()
        return dict(bound.arguments)

    def unbind(self, arguments: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Return `args` and `kwargs`: the inverse of `bind`."""
        bound = inspect.BoundArguments(self.signature, dict(arguments))
        return list(bound.args), bound.kwargs

    def trace(
        self, arguments: Mapping[str, Any], types: Mapping[str, OperandType] = MappingProxyType({}),
        has_mask: bool = False,
    ) -> TracedOp:  # fmt: skip
        """Validate the options in `arguments`, and trace the body for them.

        `types` must include a boolean mask, and any operand whose value does not show its dtype.
        """
        self._validate_options(arguments)
        masks = self.definition.get_names_with_role(Role.MASK)
        has_bool_mask = any(name in types and types[name].dtype.kind == "b" for name in masks)
        has_float_mask = has_mask and not has_bool_mask
        static_arguments = self.definition.build_static_arguments(arguments, types, has_float_mask)
        absent = [*static_arguments.absent_weights, *(() if has_float_mask else masks)]
        absent += set(self.get_names_with_role(Role.LABEL)) - static_arguments.float_labels
        wrt = self._validate_wrt(arguments.get("wrt"), absent)
        return TracedOp(self, static_arguments, has_mask, wrt)

    def _validate_options(self, arguments: Mapping[str, Any]) -> None:
        for name in self.definition.get_names_with_role(Role.CAUSAL):
            value = arguments[name]
            if not isinstance(value, _OPTION_TYPES) or value not in (False, True):
                raise TypeError(f"{self.name}: {name} must be True or False, got {value!r}")
        for name in self.definition.get_names_with_role(Role.OPTION):
            if not (isinstance(arguments[name], _OPTION_TYPES) or is_option_value(arguments[name])):
                raise TypeError(
                    f"{self.name}: {name} is an option, so it must be a bool, a string, a number "
                    f"or None; got {type(arguments[name]).__name__}. An argument with a bool "
                    "or string default cannot be an array"
                )

    def _validate_wrt(self, wrt: Any, excluded: Sequence[str]) -> str | tuple[str, ...] | None:
        allowed = [name for name in self.differentiable_names if name not in excluded]
        names = wrt if isinstance(wrt, tuple | list) else [wrt]
        is_valid = names and all(isinstance(name, str) and name in allowed for name in names)
        if wrt is not None and not is_valid:
            raise ValueError(f"{self.name}: wrt must name one or more of {allowed}, got {wrt!r}")
        return tuple(wrt) if isinstance(wrt, list) else wrt


class OutputSpec(NamedTuple):
    """One array that a call returns: either a result of the body, or a gradient."""

    shape_sources: tuple[str, ...]  # the operands whose broadcast shape it has, before reduction
    value: Node | None = None
    is_squeezed: bool = False
    gradient_of: str | None = None
    is_summed: bool = False  # the gradient is summed to the shape of `gradient_of`
    view: View = View()
    is_total: bool = False  # see `Trace.is_total`; it has the compute dtype


def find_operand_names(nodes: Sequence[Node]) -> set[str]:
    """Return the operands that these expressions read."""
    payloads = (node.payload for node in toposort(nodes) if node.op is Op.INPUT)
    return {payload if isinstance(payload, str) else payload[0] for payload in payloads}


def find_unreduced_operand_names(root: Node) -> set[str]:
    """Return the operands that determine the shape of `root` along the reduction axes."""

    def get_args(node: Node) -> Sequence[Node]:
        if node.op in (*REDUCTIONS, Op.ROW_LENGTH):
            return ()
        return node.args[:1] if node.op is Op.CUSTOM_VJP else node.args

    return find_operand_names([n for n in toposort_through([root], get_args) if not n.args])


class TracedOp:
    """A schema's trace, operands and outputs for one set of options.

    A tuple grad_output counts as one operand per item, so `grad_output_names` is empty, ["dy"], or
    ["dy[0]", "dy[1]", …]. `roles` and `operand_flags` have an item for every operand.
    """

    def __init__(
        self, schema: OpSchema, static_arguments: StaticArguments, has_mask: bool,
        wrt: str | tuple[str, ...] | None,
    ) -> None:  # fmt: skip
        self.schema, self.static_arguments, self.wrt = schema, static_arguments, wrt
        self.key = static_arguments, has_mask, wrt  # identifies it within its schema
        self.definition = definition = schema.definition
        self.mode, self.name = schema.mode, schema.name
        self.trace = trace = definition.trace(static_arguments)
        self.shape_spec = trace.shape_spec
        self.is_split = definition.split is not SplitMode.NONE  # along its `axis` argument
        self.has_reduction_axes = trace.has_reduction_axes or self.is_split
        self.is_causal = bool(trace.causal_inputs) or any(
            value and definition.roles[name] is Role.CAUSAL
            for name, _, value in static_arguments.options
        )
        # Without a GRAD mode, VALUE_AND_GRAD is that of a loss: the gradient of the result's sum.
        is_elementwise_derivative = DerivativeMode.GRAD in definition.modes and self.mode in (
            DerivativeMode.GRAD, DerivativeMode.SECOND_DERIVATIVE, DerivativeMode.VALUE_AND_GRAD
        )  # fmt: skip
        x_view = self.shape_spec.views.get(schema.primary_input_name, View())
        is_rearranged = x_view.has_chunks or trace.results[0].op is Op.CONCATENATE
        if is_elementwise_derivative and is_rearranged:
            raise TypeError(
                f"{self.name}: a function that slices, indexes or concatenates its data has no "
                "elementwise derivative; use backward(dy, …)"
            )
        if is_elementwise_derivative and (trace.is_tuple or trace.has_reduction_axes):
            raise TypeError(
                f"{self.name}: a function with a reduction or with several results has no "
                "elementwise derivative; use backward(dy, …)"
            )
        dy = schema.grad_output_name
        self.has_tuple_grad_output = schema.has_grad_output and trace.is_tuple
        self.grad_output_names = [dy] if schema.has_grad_output else []
        if self.has_tuple_grad_output:
            self.grad_output_names = [f"{dy}[{k}]" for k in range(len(trace.results))]
        masks = () if has_mask else schema.get_names_with_role(Role.MASK)
        excluded = static_arguments.absent_weights.union(masks, [dy])
        self.roles = dict.fromkeys(self.grad_output_names, Role.DATA) | {
            name: role
            for name, role in schema.roles.items()
            if role.is_operand and name not in excluded
        }
        self.roles |= dict.fromkeys(static_arguments.float_labels, Role.WEIGHT)
        self.operand_flags = {name: self._get_operand_flags(name) for name in self.roles}
        self.views = {name: self._get_view(name) for name in self.roles}
        self.outputs = self._build_outputs()
        returns_body_tuple = trace.is_tuple and self.mode is DerivativeMode.VALUE
        self.is_tuple = returns_body_tuple or len(self.outputs) > 1

    def get_names_with_role(self, *roles: Role) -> list[str]:
        return [name for name, role in self.roles.items() if role in roles]

    def get_input_labels(self, names: Iterable[str]) -> set[Any]:
        """Return the labels that these operands' input nodes may have, and those of all lengths."""
        labels: set[Any] = {*names, *self.shape_spec.lengths}
        for name in labels & self.views.keys():
            labels.update((name, k) for k in range(self.views[name].chunk_count or 0))
        return labels

    def find_invariants(self, names: Iterable[str]) -> ReductionInvariants:
        """Return the reduction-invariant nodes, if the operands `names` are invariant."""
        return ReductionInvariants(self.get_input_labels(names))

    def _get_view(self, name: str) -> View:
        if name in self.grad_output_names:
            view = get_result_view(self.trace.results[self.grad_output_names.index(name)])
            flags = view.flags | OperandFlags.SPANS_SPLIT_AXIS | OperandFlags.MAY_REPEAT_CHUNK
            return view._replace(flags=flags) if view.has_chunks else view
        if self.definition.split is SplitMode.HALVES:
            return View(2)
        if self.definition.split is SplitMode.INTERLEAVED:
            return View(None, OperandFlags.INTERLEAVED)
        return self.shape_spec.views.get(name, View())

    def get_shape_sources(self, result: Node) -> tuple[str, ...]:
        """Return the operands that determine the shape of a result of the body."""
        if self.definition.has_numpy_semantics:
            used = find_operand_names([result])
            return tuple(name for name in self.roles if name in used)
        flags = self.operand_flags
        return tuple(name for name in flags if OperandFlags.DEFINES_SHAPE in flags[name])

    def _get_operand_flags(self, name: str) -> OperandFlags:
        trace, definition = self.trace, self.definition
        if name in trace.squeezed_operands:
            return _SQUEEZED | OperandFlags.DEFINES_BATCH_SHAPE
        if name in self.static_arguments.float_labels:
            return FULL_SHAPE
        if self.roles[name] is Role.CLASS_WEIGHT:
            return OperandFlags.OMITS_BATCH_AXES | OperandFlags.SPANS_REDUCTION_AXES
        if name in definition.optional_names and not definition.has_numpy_semantics:
            return OperandFlags.BROADCASTABLE
        if name not in self.grad_output_names:
            return _ROLE_FLAGS.get(self.roles[name], OperandFlags.DEFINES_SHAPE)
        index = self.grad_output_names.index(name)
        if self.is_split:
            return OperandFlags.SPLIT_OUTPUT
        if trace.is_total:
            return _SQUEEZED | OperandFlags.BATCH_INVARIANT
        if trace.is_squeezed[index]:
            return _SQUEEZED
        # With NumPy semantics, which results are reduced depends on the operands' shapes.
        invariants = ReductionInvariants(definition.get_names_with_role(Role.ROW_PARAMETER))
        if not definition.has_numpy_semantics and trace.results[index] in invariants:
            return OperandFlags.REDUCTION_INVARIANT
        return OperandFlags.DEFINES_SHAPE

    def _build_outputs(self) -> list[OutputSpec]:
        definition, trace, mode = self.definition, self.trace, self.mode
        values = [
            OutputSpec(self.get_shape_sources(node), node, is_squeezed, view=get_result_view(node))
            for node, is_squeezed in zip(trace.results, trace.is_squeezed, strict=True)
        ]
        shape_sources = values[0].shape_sources
        if trace.is_total:
            values = [values[0]._replace(shape_sources=(), is_total=True)]
        if mode is DerivativeMode.VALUE:
            return values
        names: Sequence[str] = [self.schema.primary_input_name]
        if mode is DerivativeMode.BACKWARD:
            wrt = [self.wrt] if isinstance(self.wrt, str) else self.wrt
            weights = [name for name in definition.default_wrt if name in self.roles]
            names = wrt or [*definition.get_names_with_role(Role.DATA), *weights]
        sums_all = definition.sums_gradients and (
            mode is DerivativeMode.BACKWARD or DerivativeMode.GRAD not in definition.modes
        )
        gradients = [
            OutputSpec((name,), gradient_of=name, is_summed=True, view=self.views[name])
            if sums_all or self.wrt or self.roles[name] is not Role.DATA
            else OutputSpec(
                shape_sources, gradient_of=name,
                view=self.views[name] if self.is_split else View(),
            )
            for name in names
        ]  # fmt: skip
        return values + gradients if mode is DerivativeMode.VALUE_AND_GRAD else gradients
