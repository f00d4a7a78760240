"""Convert a user's call to a call of the operator, whose arguments are tensors and JSON values."""

import numbers
import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._dispatch.function import Function
from ..._frontend.constraints import list_parameters
from ..._frontend.definition import Role
from ..._frontend.schema import OpSchema
from .custom_op import call_operator
from .flat_call import FlatCall, as_tuple
from .modes import is_transform_active
from .tensors import reject_tangent
from .transforms import FastactTransformFunction

_SYMBOLIC_TYPES = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


def _convert_argument(schema: OpSchema, name: str, value: Any, example: Tensor) -> Any:
    """Return a tensor for an array, and a Python number for a scalar."""
    role = schema.roles[name]
    if type(value) is tuple and (name == schema.grad_output_name or not role.is_operand):
        return tuple(_convert_argument(schema, name, item, example) for item in value)
    if isinstance(value, Tensor):
        if not role.is_operand:
            return operator.index(value)
        return value
    if python_type := _SYMBOLIC_TYPES.get(type(value)):
        # A tensor keeps it dynamic, unless validation or the body may need the number itself.
        fixed_names = schema.definition.optional_names.union(
            *map(list_parameters, schema.definition.constraints)
        )
        if role in (Role.WEIGHT, Role.ROW_PARAMETER) and name not in fixed_names:
            # Unlike `torch.scalar_tensor`, a product does not make Dynamo specialize on a float.
            return torch.ones((), dtype=torch.float64, device=example.device) * value
        return python_type(value)  # specializes the graph to this value
    if isinstance(value, np.ndarray | np.generic):
        if not value.shape and role is not Role.DATA:
            return value.item()
    elif isinstance(value, numbers.Real):
        return value if isinstance(value, int) else float(value)
    elif not role.is_operand or not isinstance(value, list | tuple):
        return value  # validation rejects it unless it is None or a string
    return torch.tensor(np.asarray(value), device=example.device)


def _copy_to_out(function_name: str, result: Any, out: Any) -> Any:
    outputs, outs = as_tuple(result), as_tuple(out)
    if len(outs) != len(outputs):
        raise TypeError(f"{function_name}: out must have {len(outputs)} tensors, got {len(outs)}")
    pairs = [*zip(outputs, outs, strict=True)]
    for output, target in pairs:
        if target is None:
            continue
        if not isinstance(target, Tensor) or target.dtype != output.dtype:
            actual = getattr(target, "dtype", type(target).__name__)
            raise TypeError(f"{function_name}: out must be a {output.dtype} tensor, got {actual}")
        if target.shape != output.shape:
            raise ValueError(
                f"{function_name}: out must have shape {(*output.shape,)}, got {(*target.shape,)}"
            )
    copies = [output if target is None else target.copy_(output) for output, target in pairs]
    return tuple(copies) if isinstance(result, tuple) else copies[0]


def call_traced(function: Function[...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return the result, or None if the data is another library's array."""
    schema = function.schema
    arguments = schema.bind(args, kwargs)
    out, arguments["out"] = arguments["out"], None
    data = [item for n in schema.get_names_with_role(Role.DATA) for item in as_tuple(arguments[n])]
    arrays = [item for item in data if not isinstance(item, numbers.Real)]
    candidates = arrays or arguments.values()
    if (example := next((item for item in candidates if isinstance(item, Tensor)), None)) is None:
        return None
    converted = {n: _convert_argument(schema, n, value, example) for n, value in arguments.items()}
    call, tensors = FlatCall.split(function, converted)
    if is_transform_active():
        result = FastactTransformFunction.apply(call, *tensors)
    else:
        for name, tensor in zip(call.tensor_names, tensors, strict=True):
            reject_tangent(f"{function.name}: {name}", tensor)
        result = call_operator(call, tensors)
    return result if out is None else _copy_to_out(function.name, result, out)
