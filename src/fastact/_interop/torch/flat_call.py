"""`FlatCall`: a call with its tensors taken out, as autograd and operators require."""

from collections.abc import Mapping, Sequence
from inspect import Parameter
from typing import Any, NamedTuple, Self

import torch

from ..._dispatch.function import Function
from ..._frontend.schema import OpSchema

_KEYWORD_ONLY = Parameter.KEYWORD_ONLY


def _get_parameter_kind(schema: OpSchema, index: int) -> Any:
    return [*schema.signature.parameters.values()][index].kind


def add_defaults(schema: OpSchema, arguments: dict[str, Any]) -> dict[str, Any]:
    """Like `schema.bind`, but it accepts a positional-only argument by name."""
    defaults = {name: p.default for name, p in schema.signature.parameters.items()}
    return defaults | {schema.aliases.get(name, name): value for name, value in arguments.items()}


class FlatCall(NamedTuple):
    """Arguments are identified by name. The items of a tuple dy are "dy[0]", "dy[1]" and so on."""

    function: Function[...]
    constants: dict[str, Any]  # the arguments that are not tensors
    tensor_names: tuple[str, ...]

    @classmethod
    def split(cls, function: Function[...], arguments: Mapping[str, Any]) -> tuple[Self, list[Any]]:
        """Return the call and its tensors."""
        constants: dict[str, Any] = {}
        tensors: dict[str, Any] = {}
        dy_name = function.schema.grad_output_name
        if type(arguments.get(dy_name)) is tuple:
            items = {f"{dy_name}[{k}]": item for k, item in enumerate(arguments[dy_name])}
            arguments = items | {name: arguments[name] for name in arguments if name != dy_name}
        for name, value in arguments.items():
            (tensors if isinstance(value, torch.Tensor) else constants)[name] = value
        return cls(function, constants, tuple(tensors)), [*tensors.values()]

    @classmethod
    def name_arguments(
        cls, function: Function[...], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Self, list[Any]]:
        """Like `split`, for a call's `args` and `kwargs`. Unlike `schema.bind`, it is fast."""
        schema = function.schema
        arguments = dict(zip(schema.roles, args, strict=False), **kwargs)
        has_extra = len(arguments) < len(args) + len(kwargs)
        if has_extra or (args and _get_parameter_kind(schema, len(args) - 1) is _KEYWORD_ONLY):
            schema.bind(args, kwargs)  # raises
        return cls.split(function, arguments)

    def join(self, tensors: Sequence[Any]) -> dict[str, Any]:
        """Return the arguments: the inverse of `split`."""
        arguments = self.constants.copy()
        arguments.update(zip(self.tensor_names, tensors, strict=True))
        if not self.function.schema.has_grad_output:
            return arguments
        name, items = self.function.schema.grad_output_name, list[Any]()
        while (item_name := f"{name}[{len(items)}]") in arguments:
            items.append(arguments.pop(item_name))
        if items:
            arguments[name] = tuple(items)
        return arguments

    def run(self, tensors: Sequence[Any]) -> Any:
        return call_by_name(self.function, self.join(tensors))


def call_by_name(function: Function[...], arguments: dict[str, Any]) -> Any:
    """Call `function`, even if it has positional-only parameters, which need not all be given."""
    if _get_parameter_kind(function.schema, 0) is not Parameter.POSITIONAL_ONLY:
        return function(**arguments)
    args, kwargs = function.schema.unbind(add_defaults(function.schema, arguments))
    return function(*args, **kwargs)


def as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)
