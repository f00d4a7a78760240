"""A call as the container adapters see it, in terms that are the same for every function.

The data operands broadcast to the call's *broadcast shape*. Its axes are *reduction axes*, which
the function reduces or splits, and *batch axes*. A *row* is the elements that are reduced together.
`OperandFlags` say how an operand's or output's shape relates to the broadcast shape.
"""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from fastact_kernels.runtime.plan import OperandFlags

from ..._dispatch import shape_inference
from ..._dispatch.function import Function
from ..._dispatch.validation import unpack_operands, unpack_out_argument
from ..._frontend.arrays import Shape, read_array, reject_array_ufunc_override
from ..._frontend.definition import Role
from ..._frontend.schema import OutputSpec, TracedOp
from ..._frontend.shape_spec import View
from ..._frontend.type_inference import OperandType
from ..libraries import CONTAINER_LIBRARIES, get_library_name

Operands = dict[str, Any]
# With any of these flags, an array's reduction axes differ from the data's in length and labels.
RESIZED = OperandFlags.SPLIT_OUTPUT | OperandFlags.REDUCED | OperandFlags.REDUCTION_INVARIANT


def is_python_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, np.generic)


def drop_squeezed[T](per_axis: Sequence[T], reduction_axes: Shape, flags: OperandFlags) -> list[T]:
    """Return `per_axis` without the items of the axes that an array with `flags` omits."""
    if OperandFlags.OMITS_BATCH_AXES in flags:
        return [item for axis, item in enumerate(per_axis) if axis in reduction_axes]
    dropped = reduction_axes if OperandFlags.SQUEEZED in flags else ()
    return [item for axis, item in enumerate(per_axis) if axis not in dropped]


def align_axes(
    shape: Shape, flags: OperandFlags, ndim: int, reduction_axes: Shape, view: View | None = None
) -> dict[int, int]:
    """Right-align `shape` with a broadcast shape of `ndim` axes, and return {axis: length}.

    An axis that the array's `view` indexes has the number `ndim`.
    """
    axes = drop_squeezed(range(ndim), reduction_axes, flags)
    if view:
        axes = [axis for axis in axes if ndim - 1 - axis not in view.new_axes]
        axes += [ndim] * view.is_indexed
    return dict(zip(axes[max(len(axes) - len(shape), 0) :], shape, strict=False))


def call_function(
    function: Function[...], options: Mapping[str, Any], operands: Operands, out: Any = None
) -> tuple[Any, ...]:
    """Call `function` with arguments by name, and return a tuple even for one output."""
    schema, arguments = function.schema, {**options, **operands, "out": out}
    if grad_outputs := [arguments.pop(name) for name in operands if name not in schema.roles]:
        arguments[schema.grad_output_name] = tuple(grad_outputs)
    args, kwargs = schema.unbind(arguments)
    results = function(*args, **kwargs)
    return results if isinstance(results, tuple) else (results,)


@dataclass(frozen=True)
class ContainerCall:
    function: Function[...]
    traced_op: TracedOp
    operands: Operands  # the arguments that may be arrays; a tuple dy is "dy[0]", "dy[1]", ...
    options: dict[str, Any]  # the other arguments, except `out`
    outs: tuple[Any, ...]  # for each output, the caller's array or None

    @property
    def name(self) -> str:
        return self.function.name

    @property
    def primary_input_name(self) -> str:
        return self.function.schema.primary_input_name

    @property
    def label_sources(self) -> list[str]:
        """The operands that supply the outputs' labels. The others are aligned to those labels."""
        op = self.traced_op
        excluded = [] if self.is_elementwise else op.grad_output_names
        data = (name for name in op.get_names_with_role(Role.DATA) if name not in excluded)
        relevant = OperandFlags.DEFINES_SHAPE | OperandFlags.SPLIT_OUTPUT
        flags = self.operand_flags
        return [name for name in data if flags[name] & relevant == OperandFlags.DEFINES_SHAPE]

    @property
    def is_elementwise(self) -> bool:
        """Whether no output element depends on other elements, or on the operands' shapes."""
        return not (self.traced_op.has_reduction_axes or self.traced_op.shape_spec.patterns)

    @cached_property
    def splits_last_axis(self) -> bool:
        """Whether a fused body slices or concatenates along the last axis."""
        op = self.traced_op
        views = [*op.views.values(), *(output.view for output in op.outputs)]
        return not op.is_split and any(view.has_chunks and not view.is_indexed for view in views)

    @cached_property
    def operand_flags(self) -> dict[str, OperandFlags]:
        """The op's flags, with SPLIT_OUTPUT where the last axis has other labels than x's."""
        op, flags = self.traced_op, dict(self.traced_op.operand_flags)
        for name in flags if self.splits_last_axis else ():
            is_like_data = op.views[name].layout == op.views[self.primary_input_name].layout
            if name in op.grad_output_names or not is_like_data:
                flags[name] |= OperandFlags.SPLIT_OUTPUT
        return flags

    def validate_labelled(self, labelled: Operands, aligned: Operands | None = None) -> None:
        """Raise unless a body's positional indexing and the operands' labels mean the same.

        `aligned` has the arrays that the operands `labelled` become after their alignment.
        """
        spec = self.traced_op.shape_spec
        measured = {label.name for label in spec.lengths} | {
            name
            for name, pattern in spec.patterns.items()
            if any(isinstance(length, int) and length != 1 for length in pattern)
        }
        for name, value in labelled.items():
            view, reason = spec.views.get(name, View()), None
            if view.new_axes or view.is_indexed:
                reason = "indexes it or adds axes to it by position"
            elif self.splits_last_axis and spec.reduction_axes != (-1,):
                reason = f"splits the last axis and reduces axes {spec.reduction_axes}"
            elif aligned and name in measured and aligned[name].shape != value.shape:
                reason = f"reads its shape {value.shape}, which alignment would change"
            if reason:
                raise TypeError(
                    f"{self.name}: {name} cannot have labels, because the body {reason}; pass "
                    f"np.asarray({name})"
                )

    @property
    def axis(self) -> Any:
        """The `axis` argument as the caller passed it, or None if the function has none."""
        names = self.function.schema.get_names_with_role(Role.AXIS)
        return self.options.get(names[0]) if names else None

    def replace_axis(self, axis: Any) -> Self:
        names = self.function.schema.get_names_with_role(Role.AXIS)
        return replace(self, options=self.options | dict.fromkeys(names, axis))

    def replace_operands(self, operands: Operands, outs: Sequence[Any] = ()) -> Self:
        """Return the call with these `operands` substituted, and with `outs` or else no `out`."""
        outs = tuple(outs) or (None,) * len(self.outs)
        return replace(self, operands=self.operands | operands, outs=outs)

    def run(self) -> tuple[Any, ...]:
        out = self.outs if len(self.outs) > 1 else self.outs[0]
        has_out = any(array is not None for array in self.outs)
        return call_function(self.function, self.options, self.operands, out if has_out else None)

    def get_reduction_axes(self, ndim: int) -> Shape:
        return shape_inference.get_reduction_axes(self.traced_op, self.options, ndim)

    def get_resized_axes(self, ndim: int) -> Shape:
        """Return the axes on which an array with a flag in `RESIZED` has no labels."""
        return (ndim - 1,) if self.splits_last_axis else self.get_reduction_axes(ndim)

    def get_view_ndim(self, name: str) -> int:
        return np.ndim(self.operands[name]) + self.traced_op.views[name].added_ndim

    def infer_shapes(self, shapes: Mapping[str, Shape]) -> shape_inference.InferredShapes:
        return shape_inference.infer_shapes(self.traced_op, shapes, self.options)

    def get_output_flags(self, output: OutputSpec) -> OperandFlags:
        op, flags = self.traced_op, self.traced_op.operand_flags
        if output.gradient_of:
            return flags[output.gradient_of] if output.is_summed else OperandFlags.BROADCASTABLE
        invariants = op.find_invariants(
            [n for n in flags if flags[n] & RESIZED or is_python_number(self.operands.get(n, 0))]
        )
        output_flags = shape_inference.get_output_buffer_spec(op, output, [], invariants).flags
        return output_flags | OperandFlags.SPLIT_OUTPUT if self.splits_last_axis else output_flags

    def validate_out(self, out: Any, shape: Shape, dtype: Any, out_dtype: Any) -> None:
        """Validate an `out` that an adapter assigns to, which the dispatcher never sees."""
        if out_dtype != dtype:
            raise TypeError(f"{self.name}: out must have dtype {dtype}, got {out_dtype}")
        if out.shape != shape:
            raise ValueError(f"{self.name}: out must have shape {shape}, got {out.shape}")


def _has_dtype_kind(function_name: str, name: str, value: Any, kinds: str) -> bool:
    if is_python_number(value):
        return np.dtype(type(value)).kind in kinds
    if get_library_name(value) not in CONTAINER_LIBRARIES:
        return read_array(function_name, name, value).dtype.kind in kinds
    dtypes = [value.dtype] if hasattr(type(value), "dtype") else value.dtypes
    dtypes = dtypes.values() if isinstance(dtypes, Mapping) else dtypes
    return len(dtypes) > 0 and all(dtype.kind in kinds for dtype in dtypes)


def bind_call(
    function: Function[...], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> ContainerCall:
    """Bind the arguments and trace the function, without unwrapping any container."""
    schema = function.schema
    arguments, definition = schema.bind(args, kwargs), schema.definition
    # The trace depends on which operands are boolean, and a container may have no single dtype.
    masks = [name for name in schema.get_names_with_role(Role.MASK) if arguments[name] is not None]
    data = definition.get_names_with_role(Role.DATA) if definition.has_numpy_semantics else []
    types = {
        name: OperandType(np.ndarray, np.dtype(bool))
        for name in masks + [name for name in data if type(arguments[name]) is not bool]
        if _has_dtype_kind(function.name, name, arguments[name], "b")
    }
    for name in schema.get_names_with_role(Role.LABEL):
        if not _has_dtype_kind(function.name, name, arguments[name], "iu"):
            types[name] = OperandType(np.ndarray, np.dtype(float))
    traced_op, operands = schema.trace(arguments, types, bool(masks)), {}
    for name, value in unpack_operands(traced_op, arguments).items():
        if (library := get_library_name(value)) is None:
            reject_array_ufunc_override(function.name, name, value)
        if traced_op.roles[name] is not Role.PARAMETER:
            operands[name] = value
        elif library in CONTAINER_LIBRARIES:
            type_name = type(value).__name__
            raise TypeError(f"{function.name}: {name} must be a real number, got {type_name}")
    non_options = {*operands, schema.grad_output_name, "out"}
    options = {name: value for name, value in arguments.items() if name not in non_options}
    outs = unpack_out_argument(traced_op, arguments["out"])
    return ContainerCall(function, traced_op, operands, options, outs)
