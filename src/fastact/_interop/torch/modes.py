"""Query the PyTorch state that decides whether kernels may run directly on a tensor's memory.

PyTorch has no public names for most of it. The aliases are C functions, which generated code calls.
"""

import sys
import threading
from typing import Any

import torch

count_dispatch_modes = torch._C._len_torch_dispatch_stack
count_function_modes = torch._C._len_torch_function_stack
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
is_torch_function_enabled = torch._C._is_torch_function_enabled
is_torchscript_tracing = torch._C._is_tracing
is_transform_active = torch._C._are_functorch_transforms_active  # torch.func


class _ThreadState(threading.local):
    is_in_operator = False  # every mode has already seen the call


thread_state = _ThreadState()


def is_observed() -> bool:
    """Return whether a dispatch mode, such as a tracer, must see the call as an operator."""
    if thread_state.is_in_operator:
        return False
    # A pre-dispatch tracer is not on the stack of dispatch modes.
    proxy_tensor = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return bool(count_dispatch_modes() or (proxy_tensor and proxy_tensor.get_proxy_mode()))


def overrides_torch_function(cls: Any) -> bool:
    """True by default for a subclass, which converts results to its type. False for Parameter."""
    disabled = torch.nn.Parameter.__torch_function__
    return cls is not torch.Tensor and cls.__torch_function__ is not disabled


def overrides_torch_dispatch(cls: Any) -> bool:
    return cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_intercepted(tensor: torch.Tensor) -> bool:
    """Return whether it has no data of its own: it is a meta, fake or wrapper tensor."""
    is_wrapped = torch.func.debug_unwrap(tensor, recurse=False) is not tensor
    return is_wrapped or tensor.is_meta or overrides_torch_dispatch(type(tensor))
