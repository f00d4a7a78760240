"""fastact's functions as PyTorch modules. Importing this module imports PyTorch.

It also registers `torch.ops.fastact`, which a saved `torch.export` program needs.
"""

from typing import Any

import torch

from ._dispatch.function import Function
from ._frontend.definition import Role
from ._interop.libraries import load_adapter
from ._ops.lookup import get

__all__ = ["Activation"]

load_adapter("torch")


class Activation(torch.nn.Module):
    """A module that calls `function(*inputs, **arguments)`.

    `function` is a built-in or fused function, or a name for `fastact.get`. Each argument becomes
    an attribute: an `nn.Parameter` is registered and learned, and another tensor is a buffer.

    >>> weight = torch.nn.Parameter(torch.tensor(0.25))
    >>> Activation("prelu", weight=weight)(torch.tensor([-4.0, 1.0])).tolist()
    [-1.0, 1.0]
    """

    def __init__(self, function: Any, /, **arguments: Any) -> None:
        super().__init__()
        self.function = get(function) if isinstance(function, str) else function
        if not isinstance(self.function, Function):
            raise TypeError(
                "Activation: function must be a fastact function or its name, got "
                f"{function!r}; compile a NumPy function with fastact.fuse"
            )
        schema = self.function.schema
        allowed = [name for name, role in schema.roles.items() if role is not Role.OUT]
        self._argument_names = tuple(arguments)
        for name, value in arguments.items():
            if schema.aliases.get(name, name) not in allowed:
                raise TypeError(
                    f"Activation: {schema.name} has no argument {name!r}; choose from {allowed}"
                )
            if hasattr(self, name):
                raise ValueError(
                    f"Activation: the argument name {name!r} is an attribute of torch.nn.Module; "
                    f"rename it in {schema.name}, or pass it in each call"
                )
            if not isinstance(value, torch.Tensor):
                setattr(self, name, value)
            elif schema.roles.get(name) is Role.PARAMETER:
                raise TypeError(
                    f"Activation: {name} of {schema.name} must be a real number, got a tensor; "
                    "to learn it, write the function with fastact.fuse"
                )
            elif isinstance(value, torch.nn.Parameter):
                self.register_parameter(name, value)
            else:
                self.register_buffer(name, value)

    def forward(self, *inputs: Any, **overrides: Any) -> Any:
        for name in self._argument_names:
            if name not in overrides:
                overrides[name] = getattr(self, name)
        return self.function(*inputs, **overrides)

    def extra_repr(self) -> str:
        items = [self.function.name]
        for name in self._argument_names:
            value = getattr(self, name)
            is_tensor = isinstance(value, torch.Tensor)
            items.append(f"{name}=<shape {(*value.shape,)}>" if is_tensor else f"{name}={value!r}")
        return ", ".join(items)
