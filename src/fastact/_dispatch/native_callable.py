"""`NativeCallable`: an object whose calls reach generated code without a Python frame."""

import sys
from collections.abc import Callable
from typing import Any


def is_dynamo_tracing() -> bool:
    """Return True if `torch.compile` is interpreting the caller's bytecode, not running it."""
    compiler: Any = sys.modules.get("torch.compiler")
    return hasattr(compiler, "is_dynamo_compiling") and compiler.is_dynamo_compiling()


class NativeCallable[**P]:
    """Forwards every call to `_call`: at first a Python method, and later generated code.

    The frame of `__call__` would be a quarter of a small call's time, so `_set_fast_path` replaces
    the class's C-level call slot by code that forwards in the same way. The method must remain,
    because it is what `torch.compile` traces.
    """

    __slots__ = ("_call",)
    _call: Callable[..., Any]

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        if is_dynamo_tracing():
            return self._call_in_dynamo(args, kwargs)
        return self._call(*args, **kwargs)

    def _call_in_dynamo(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def _set_fast_path(self, call: Callable[..., Any]) -> None:
        from fastact_kernels.runtime.guarded_call import forward_calls_natively  # loads LLVM

        forward_calls_natively(type(self))
        self._call = call
