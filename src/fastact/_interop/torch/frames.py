"""Keep `torch.compile` out of fastact's own Python frames when a call runs eagerly.

Dynamo may give up on a caller, as after a graph break in a loop. It then compiles each frame that
starts below that caller, even one that our generated code calls. `torch.compiler.disable` would
import Dynamo, which takes seconds, and would slow down every call. This module marks the code
objects through PyTorch's C extension instead.
"""

from collections.abc import Callable
from typing import Any

import torch

from fastact_kernels.cuda.driver import KernelCache

from ..._dispatch.dispatcher import Dispatcher
from ..._dispatch.function import Function
from ..._dispatch.validation import validate_labels
from ..._fuse import FusedFunction

_eval_frame: Any = torch._C._dynamo.eval_frame


def skip_dynamo_frames(*functions: Callable[..., Any]) -> None:
    """Make Dynamo run `functions`, and everything that they call, uncompiled."""
    skip = _eval_frame._FrameAction.SKIP
    strategy = _eval_frame._FrameExecStrategy(skip, skip)
    for function in functions:
        _eval_frame.set_code_exec_strategy(function.__code__, strategy)


# The Python functions that generated code calls.
skip_dynamo_frames(
    Function._call_slow_path,
    FusedFunction._call_current_version,
    Dispatcher._call_with_copy,
    validate_labels,
    KernelCache.__missing__,
)
