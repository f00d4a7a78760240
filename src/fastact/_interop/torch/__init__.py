"""PyTorch adapter: applies `__torch_function__`, autocast, modes and autograd, in that order.

Each of them calls the function again with itself disabled, as PyTorch's own dispatcher does. The
innermost call runs the kernels on the tensors' memory.

    tensors        read and allocate tensors
    modes          query the state of tracers, transforms and subclasses
    flat_call      separate a call's tensors from its other arguments
    autograd       the first and second derivatives, from the functions in `derivation`
    autocast       convert the tensors' dtypes
    traced_call    convert a call that something observes to a call of the operator
    custom_op      `torch.ops.fastact.call`; `serialization` encodes its string argument
    placeholders   validate a call, and infer its outputs, without data
    transforms     `torch.func`
    dynamo         `torch.compile`; `frames` keeps it out of an eager call
"""

from typing import Any

import torch

from ..._dispatch.function import Function
from . import modes
from .autocast import call_with_autocast
from .autograd import record_call, validate_recording
from .flat_call import FlatCall
from .tensors import register_type
from .traced_call import call_traced

__all__ = ["dispatch_tensor_call", "register_type"]


def dispatch_tensor_call(
    function: Function[...], tensors: list[Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Return the result if one of the four applies to the `tensors` in the call, or else None."""
    overriding = [tensor for tensor in tensors if modes.overrides_torch_function(type(tensor))]
    if overriding and modes.is_torch_function_enabled():
        return torch.overrides.handle_torch_function(function, overriding, *args, **kwargs)
    if modes.is_torchscript_tracing():
        raise TypeError(
            f"{function.name}: torch.jit.trace or torch.onnx.export cannot record a fastact call; "
            "use torch.export, or the equivalent PyTorch operator"
        )
    out = kwargs.get("out")
    if function.schema.follows_autocast and modes.is_any_autocast_enabled():
        call, tensors = FlatCall.name_arguments(function, args, kwargs)
        return call_with_autocast(call.run, function.schema, tensors, has_out=out is not None)
    is_recording = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    if (
        modes.is_transform_active()
        or modes.is_observed()
        or any(map(modes.is_intercepted, tensors))
    ):
        if is_recording:
            validate_recording(function, out)
        return call_traced(function, args, kwargs)
    return record_call(function, args, kwargs) if is_recording else None
