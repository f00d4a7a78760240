"""Adapter for arrays of the array API standard, such as JAX's, which it exchanges through DLPack.

Each argument becomes a NumPy or CuPy view of its memory, and each output is handed to the library's
`from_dlpack`. So the dispatcher never sees these types, and validates only the views.
"""

import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from .._dispatch.function import Function
from .libraries import ARRAY_API, get_library_name, is_cupy

# DLPack's `DLDeviceType` → the module that can read it: CPU, CUDA, pinned and managed memory.
_CONSUMERS = {1: "numpy", 2: "cupy", 3: "numpy", 13: "cupy"}


def _map_items(function: Callable[[Any], Any], value: Any) -> Any:
    return tuple(map(function, value)) if type(value) is tuple else function(value)


def _describe_array(array: Any) -> str:
    return f"{array.__array_namespace__().__name__} array on {array.device}"


def _create_view(function_name: str, name: str, value: Any) -> Any:
    """Return a NumPy or CuPy view of the argument `name`, or `value` if it has another type."""
    if get_library_name(value) != ARRAY_API:
        return value
    if isinstance(value, getattr(sys.modules.get("jax.core"), "Tracer", ())):
        raise TypeError(
            f"{function_name}: {name} is a JAX tracer ({type(value).__name__}), which has no data "
            "to compute on. Call fastact outside jax.jit, jax.grad and jax.vmap, or through "
            "jax.pure_callback"
        )
    if name == "out":
        raise TypeError(
            f"{function_name}: out must not be an array API array, which may be immutable; got a "
            f"{_describe_array(value)}. Omit out, and assign the result"
        )
    try:
        device_type, _ = value.__dlpack_device__()
        if device_type not in _CONSUMERS:
            raise BufferError(f"DLPack device type {device_type} is neither the CPU nor CUDA")
        return import_module(_CONSUMERS[device_type]).from_dlpack(value)
    except BufferError as error:
        raise TypeError(
            f"{function_name}: cannot read {name}, a {_describe_array(value)}: {error}. "
            "Pass a dense array of real numbers on a single CPU or CUDA device"
        ) from error


def _select_template(function_name: str, arrays: list[Any]) -> Any:
    """Return the array whose library and device the outputs get. A 0-d array may be anywhere."""
    template = max(arrays, key=lambda array: array.ndim)
    for array in arrays:
        is_same_library = array.__array_namespace__() is template.__array_namespace__()
        if array.ndim and not (is_same_library and array.device == template.device):
            raise TypeError(
                f"{function_name}: the arguments must share one library and device, got a "
                f"{_describe_array(template)} and a {_describe_array(array)}; convert one of them"
            )
    return template


def dispatch_array_api_call(
    function: Function[...], arrays: list[Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Call `function` on views of `arrays`, which are its arguments of the array API standard."""
    views = {
        name: _map_items(partial(_create_view, function.name, name), value)
        for name, value in function.schema.bind(args, kwargs).items()
    }
    template = _select_template(function.name, arrays)
    outs = views["out"] if type(views["out"]) is tuple else (views["out"],)

    def convert_result(result: Any) -> Any:
        """The caller's `out`, a tensor and a container keep their types."""
        result = np.asarray(result) if isinstance(result, np.generic) else result
        if not (type(result) is np.ndarray or is_cupy(result)) or any(result is o for o in outs):
            return result
        return template.__array_namespace__().from_dlpack(result, device=template.device)

    positional, keywords = function.schema.unbind(views)
    return _map_items(convert_result, function(*positional, **keywords))
