"""Convert a call's arguments to arrays and scalars, and raise if the call is invalid."""

import numbers
import operator
from collections.abc import Mapping
from itertools import combinations
from typing import Any

import numpy as np

from fastact_kernels.ir.program import DType, get_compute_dtype

from .._frontend import arrays
from .._frontend.arrays import NUMPY_ALLOCATOR, ArrayInfo, Shape, is_array, is_float, read_array
from .._frontend.constraints import check_constraints
from .._frontend.definition import Role
from .._frontend.schema import OpSchema, OutputSpec, TracedOp
from .._frontend.type_inference import OperandType
from .shape_inference import infer_shapes

MAX_CLASSES = 2**24  # kernels count indices within a row in float32


def is_sole_data_argument(schema: OpSchema, name: str) -> bool:
    """A number passed for such an argument is read as a 0-d array, not as a scalar."""
    return schema.get_names_with_role(Role.DATA) == [name]


def unpack_operands(traced_op: TracedOp, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the operands by name, with an item for each element of a tuple grad_output."""
    if traced_op.has_tuple_grad_output:
        name, item_names = traced_op.schema.grad_output_name, traced_op.grad_output_names
        if not isinstance(items := arguments[name], tuple) or len(items) != len(item_names):
            raise TypeError(
                f"{traced_op.name}: {name} must be a tuple of {len(item_names)} arrays, one for "
                f"each result; got {_describe_type(items)}"
            )
        arguments = arguments | dict(zip(item_names, items, strict=True))
    return {name: arguments[name] for name in traced_op.roles}


def unpack_out_argument(traced_op: TracedOp, out: Any) -> tuple[Any, ...]:
    """Return an array or None for each output."""
    count = len(traced_op.outputs)
    if out is None:
        return (None,) * count
    outs = out if isinstance(out, tuple) else (out,)
    if len(outs) != count:
        expected = f"a tuple of {count} arrays" if count > 1 else "one array"
        raise TypeError(f"{traced_op.name}: out must be {expected}, got {_describe_type(out)}")
    return outs


def _describe_type(value: Any) -> str:
    return f"a tuple of {len(value)}" if isinstance(value, tuple) else type(value).__name__


def validate_labels(
    function_name: str, is_on_cpu: bool, ignore_index: int | None, labels: Any, class_count: int
) -> None:
    """The planner calls this. Labels on a GPU are not read, since that would synchronize."""
    if class_count > MAX_CLASSES:
        raise ValueError(
            f"{function_name}: there may be at most {MAX_CLASSES} classes, got {class_count}"
        )
    if not is_on_cpu:
        return
    labels = labels if hasattr(labels, "max") else np.asarray(labels)
    if ignore_index is not None and ignore_index >= class_count:
        labels = np.asarray(labels)
        labels = labels[labels != ignore_index]
    if 0 not in labels.shape and (largest := int(labels.max())) >= class_count:
        raise ValueError(
            f"{function_name}: a label must be less than the {class_count} classes, got {largest}"
        )


class ValidatedCall:
    """A call whose arguments are valid. The constructor raises otherwise, and writes nothing.

    Each of `operands` is also in either `scalars` or `arrays`, by how kernels receive it.
    `output_dtypes` and `outs` have an item per output; None in `outs` means "allocate it".
    """

    def __init__(self, schema: OpSchema, arguments: dict[str, Any]) -> None:
        self.schema, self.name, self.arguments = schema, schema.name, arguments
        self.traced_op, self.operands, values = self._read_operands()
        traced_op = self.traced_op
        # Python numbers are weakly typed, as in NumPy: they take no part in promotion.
        dtypes = {
            name: array.dtype
            for name, array in self.operands.items()
            if type(values[name]) not in arrays.PYTHON_NUMBERS
        }
        # A total has the compute dtype, so its grad_output must not widen 16-bit data.
        weak_names = traced_op.grad_output_names if traced_op.trace.is_total else []
        data_names = [n for n in traced_op.get_names_with_role(Role.DATA) if n not in weak_names]
        data_dtypes = [dtypes[name] for name in data_names if name in dtypes]
        self.dtype = arrays.promote_dtypes(data_dtypes)
        self.allocator = self._select_allocator()
        self.scalars: dict[str, Any] = {}
        self.arrays: dict[str, ArrayInfo] = {}
        for name, array in self.operands.items():
            if self._is_scalar(name, array):
                self.scalars[name] = array.value
            else:
                self._validate_device(name, array)
                self.arrays[name] = array
        check_constraints(schema, self.scalars, self.dtype)
        input_shapes = {name: array.shape for name, array in self.arrays.items()}
        self.shapes = infer_shapes(traced_op, input_shapes, arguments)
        self.output_dtypes = [self._get_output_dtype(each, dtypes) for each in traced_op.outputs]
        outs = unpack_out_argument(traced_op, arguments["out"])
        self.outs = [*map(self._read_out, outs, self.output_dtypes, self.shapes.output_shapes)]
        if any(a and b and a.may_overlap(b) for a, b in combinations(self.outs, 2)):
            raise ValueError(f"{self.name}: the arrays of out must not overlap")

    def _read_operands(self) -> tuple[TracedOp, dict[str, ArrayInfo], dict[str, Any]]:
        """Trace the body. Return that, the operands as arrays, and the operands as passed.

        The grad_outputs are read last, because their number depends on the trace.
        """
        schema, arguments = self.schema, self.arguments
        inputs = {
            name: self._read_operand(name, arguments[name], role)
            for name, role in schema.roles.items()
            if role.is_operand
            and name != schema.grad_output_name
            and not schema.is_static_value(name, arguments[name])
        }
        types = {n: OperandType.from_value(arguments[n], inputs[n].dtype) for n in inputs}
        has_mask = any(name in inputs for name in schema.get_names_with_role(Role.MASK))
        traced_op = schema.trace(arguments, types, has_mask)
        values = unpack_operands(traced_op, arguments)
        names = traced_op.grad_output_names
        grad_outputs = {name: self._read_operand(name, values[name], Role.DATA) for name in names}
        # A float for a fused function's None default is an option if the body needs its value.
        inputs = {name: array for name, array in inputs.items() if name in traced_op.roles}
        return traced_op, grad_outputs | inputs, values

    def _read_operand(self, name: str, value: Any, role: Role) -> ArrayInfo:
        # NumPy would convert a Fraction or a huge int to an object array, so these bypass it.
        # `check_constraints` rejects them if they overflow.
        is_python_real = isinstance(value, numbers.Real) and not isinstance(value, np.generic)
        if is_python_real and (role.is_parameter or (type(value) is int and abs(value) >= 2**1023)):
            return read_array(self.name, name, 0.0)._replace(value=value)
        is_numpy_scalar = isinstance(value, np.ndarray | np.generic) and not value.shape
        if role is Role.PARAMETER and not is_numpy_scalar:
            remedy = "; for an array or a learned value, write the function with fastact.fuse"
            raise TypeError(
                f"{self.name}: {name} must be a real number, got {type(value).__name__}"
                + remedy * hasattr(value, "shape")
            )
        array = read_array(self.name, name, value)
        if role is Role.MASK and array.dtype.kind in "iu":  # 0 and 1 would be ambiguous
            raise TypeError(
                f"{self.name}: {name} must be boolean (True keeps) or float (added), "
                f"got {array.dtype}"
            )
        if role is Role.LABEL and isinstance(value, list | tuple) and array.shape == (0,):
            return read_array(self.name, name, np.empty(0, int))  # NumPy converts [] to floats
        is_probabilities = is_float(array.dtype) and array.shape
        if role is Role.LABEL and array.dtype.kind not in "iu" and not is_probabilities:
            raise TypeError(
                f"{self.name}: {name} must be integers, one class for each row, or an array of "
                f"float probabilities; got {array.dtype} of shape {array.shape}"
            )
        if role is Role.CLASS_WEIGHT and len(array.shape) != 1:
            raise ValueError(
                f"{self.name}: {name} must be 1-d, one entry per class; got shape {array.shape}"
            )
        return array

    def _select_allocator(self) -> arrays.Allocator:
        """Outputs follow the library of the data arrays, or of any operand if there are none."""
        data = [self.operands[name] for name in self.traced_op.get_names_with_role(Role.DATA)]
        data_arrays = [array for array in data if is_array(array.value) or array.shape]
        allocators = (array.allocator for array in data_arrays or self.operands.values())
        return next((each for each in allocators if each is not NUMPY_ALLOCATOR), NUMPY_ALLOCATOR)

    def _is_scalar(self, name: str, array: ArrayInfo) -> bool:
        """Return whether kernels receive the operand by value."""
        role = self.traced_op.roles[name]
        if array.shape or array.allocator is not NUMPY_ALLOCATOR:
            return False
        if isinstance(array.value, np.ndarray):
            return role.is_parameter
        if role is not Role.DATA or self.allocator.gpu:
            return True
        return not (isinstance(array.value, np.generic) or is_sole_data_argument(self.schema, name))

    def _validate_device(self, name: str, array: ArrayInfo) -> None:
        if array.allocator.device != self.allocator.device:
            raise TypeError(
                f"{self.name}: {name} is on {array.allocator.device} but the data is on "
                f"{self.allocator.device}; move them to one device first"
            )

    def _get_output_dtype(self, output: OutputSpec, operand_dtypes: Mapping[str, DType]) -> DType:
        if output.is_total:
            return get_compute_dtype(self.dtype)
        if output.gradient_of is None or not output.is_summed:
            return self.dtype
        operand_dtype = operand_dtypes.get(output.gradient_of)
        if operand_dtype is not None:
            if self.traced_op.roles[output.gradient_of] is Role.DATA:
                return self.dtype
            if is_float(operand_dtype) and operand_dtype.itemsize == 2:
                return np.dtype(operand_dtype.type)  # in native byte order
        return get_compute_dtype(self.dtype)

    def _read_out(self, value: Any, dtype: DType, shape: Shape) -> ArrayInfo | None:
        if value is None:
            return None
        if not is_array(value):
            raise TypeError(f"{self.name}: out must be an array, got {type(value).__name__}")
        out = read_array(self.name, "out", value)
        self._validate_device("out", out)
        if out.dtype.type is not dtype.type:
            raise TypeError(f"{self.name}: out must have dtype {dtype}, got {out.dtype}")
        if out.shape != shape:
            raise ValueError(f"{self.name}: out must have shape {shape}, got {out.shape}")
        if not out.is_writeable:
            raise ValueError(f"{self.name}: out must be writeable, got a read-only array or view")
        return out

    @property
    def is_in_place(self) -> bool:
        """Whether an output is the same view of memory as an input."""
        layouts = [array.layout for array in self.arrays.values()]
        return any(out and out.layout in layouts for out in self.outs)

    @property
    def boolean_scalar_masks(self) -> list[str]:
        """The masks that are just True or False. They are dispatched on like options."""
        masks = self.traced_op.get_names_with_role(Role.MASK)
        return [n for n in masks if n in self.scalars and self.operands[n].dtype.kind == "b"]

    def find_aliased_inputs(self, may_alias: list[bool]) -> list[str]:
        """Return the inputs that an output could overwrite before they are read.

        `may_alias` says of each output whether the plan can write it in place.
        """

        def is_same_view(name: str, out: ArrayInfo, output: OutputSpec) -> bool:
            array = self.arrays[name]
            if self.traced_op.views[name].layout != output.view.layout:
                return False
            trailing_shape = out.shape[len(out.shape) - len(array.shape) :]
            return array.layout == out.layout and trailing_shape == array.shape

        outputs = list(zip(self.outs, self.traced_op.outputs, may_alias, strict=True))
        return [
            name
            for name, array in self.arrays.items()
            if any(
                out
                and array.may_overlap(out)
                and not (is_allowed and is_same_view(name, out, spec))
                for out, spec, is_allowed in outputs
            )
        ]

    def normalize_arguments(self, replacements: Mapping[str, Any]) -> dict[str, Any]:
        """Return the arguments as types that the planner reads, with some operands replaced."""
        schema, traced_op = self.schema, self.traced_op
        operands = {name: array.value for name, array in self.operands.items()}
        arguments = {**self.arguments, **operands, **replacements}
        if traced_op.has_tuple_grad_output:
            items = map(arguments.pop, traced_op.grad_output_names)
            arguments[schema.grad_output_name] = tuple(items)
        for name in ("out", "wrt", *schema.get_names_with_role(Role.AXIS)):
            if isinstance(arguments.get(name), tuple | list):
                arguments[name] = tuple(arguments[name])
        for name in schema.get_names_with_role(Role.AXIS, Role.CHUNK_COUNT):
            if isinstance(arguments[name], np.ndarray):
                arguments[name] = operator.index(arguments[name])
        return arguments
