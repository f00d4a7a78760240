"""Put a call in the graph of `torch.compile`, whose front end, Dynamo, interprets `trace_call`.

The graph's node is an ordinary call of the function. Dynamo and its back end run that node on fake
tensors, so it becomes a call of the operator as it does under any other tracer.
"""

# mypy: disable-error-code="untyped-decorator"

from functools import cache
from types import ModuleType
from typing import Any

import numpy as np
import torch

from ..._dispatch.function import Function
from ..._frontend.definition import Role
from ..._fuse import FusedFunction

_functions: dict[str, Function[...]] = {}  # a node's arguments cannot be arbitrary objects


def _register_function(function: Function[...]) -> str:
    _functions[key := f"function_{id(function)}"] = function
    return key


@torch.compiler.assume_constant_result
def _get_key(function: Function[...]) -> str:
    return _register_function(function)


@cache
def _describe_version(version: Function[...]) -> tuple[str, tuple[tuple[int, str, Any], ...]]:
    """Return its key, and the index, name and value of each default that is a tensor."""
    parameters = enumerate(version.schema.signature.parameters.values())
    defaults = [(k, p.name, p.default) for k, p in parameters if torch.is_tensor(p.default)]
    return _register_function(version), tuple(defaults)


class _CurrentVersions(ModuleType):
    """Maps a function's key to `_describe_version` of its version for the current Python state.

    Dynamo reads a module's attribute without tracing this class, and reads it again before each
    run of the compiled code. So a change to a global that a fused body reads causes a recompile.
    """

    def __getattr__(self, key: str) -> Any:
        if (function := _functions.get(key)) is None:
            raise AttributeError(key)
        is_fused = isinstance(function, FusedFunction)
        return _describe_version(function._select_version() if is_fused else function)  # type: ignore[attr-defined]


_current_versions = _CurrentVersions(f"{__name__}._current_versions")


@torch.compiler.allow_in_graph
def call_fastact(key: str, /, *args: Any, **kwargs: Any) -> Any:
    return _functions[key](*args, **kwargs)


@torch.compiler.disable
def _call_outside_graph(function: Function[...], args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)


@torch.compiler.assume_constant_result
def _list_scalar_parameters(function: Function[...]) -> tuple[tuple[int, str], ...]:
    """Return the index and name of each parameter that cannot be an array."""
    roles = enumerate(function.schema.roles.items())
    return tuple((index, name) for index, (name, role) in roles if role is Role.PARAMETER)


def _convert_numpy_scalar(value: Any) -> Any:
    """Dynamo represents a NumPy scalar as a 0-d array, which would reach the call as a tensor."""
    return value.item() if isinstance(value, np.ndarray) and not value.shape else value


def trace_call(function: Function[...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not any(isinstance(value, torch.Tensor) for value in (*args, *kwargs.values())):
        return _call_outside_graph(function, args, kwargs)
    key, tensor_defaults = getattr(_current_versions, _get_key(function))
    # The graph must have these as inputs.
    defaults = {name: value for index, name, value in tensor_defaults if index >= len(args)}
    positional, keywords = [*args], defaults | kwargs
    for index, name in _list_scalar_parameters(function):
        if index < len(args):
            positional[index] = _convert_numpy_scalar(args[index])
        elif name in kwargs:
            keywords[name] = _convert_numpy_scalar(kwargs[name])
    return call_fastact(key, *positional, **keywords)
