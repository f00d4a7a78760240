"""Isolate results from the caller's floating-point environment.

A caller may have changed the rounding direction or enabled flush-to-zero. Our code runs in the
default mode, and restores the caller's mode and exception flags afterwards.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ..locking import locked_cache
from . import cpython_abi as cpython
from .builder import I32, I64, Builder, Int, compile_function
from .jit import get_target

_MXCSR_DEFAULT = 0x1F80
_MXCSR_EXCEPTION_FLAGS = 0x3F
_MXCSR_FLUSH_TO_ZERO = 0x8000


class _Register:
    """Emits accesses to x86's "mxcsr", or to AArch64's "fpcr" (mode) or "fpsr" (flags)."""

    def __init__(self, builder: Builder, name: str) -> None:
        self.builder, self.name, self.scratch = builder, name, builder.alloca(4)

    def read(self) -> Int:
        builder = self.builder
        if self.name != "mxcsr":
            return builder.to_int(builder.call(f"llvm.aarch64.get.{self.name}", returns=I64))
        builder.call("llvm.x86.sse.stmxcsr", builder.to_pointer(self.scratch))
        return builder.load(self.scratch, I32).zero_extend()

    def write(self, value: Int) -> None:
        builder = self.builder
        if self.name != "mxcsr":
            builder.call(f"llvm.aarch64.set.{self.name}", value)
        else:
            builder.store(self.scratch, builder.ir.trunc(value.value, I32))
            builder.call("llvm.x86.sse.ldmxcsr", builder.to_pointer(self.scratch))

    @contextmanager
    def override(self, update: Callable[[Int], Int]) -> Iterator[None]:
        """Set the register to `update(saved)` for the block, then restore `saved`."""

        def write_if_changed(current: Int, new: Int) -> None:  # a write drains the pipeline
            with self.builder.if_then(current.not_equals(new), likely=False):
                self.write(new)

        saved = self.read()
        write_if_changed(saved, update(saved))
        yield
        write_if_changed(self.read(), saved)


@contextmanager
def default_float_mode(builder: Builder, flush_to_zero: bool = False) -> Iterator[None]:
    """Run the block in the default mode. `flush_to_zero` avoids slow subnormal results on x86."""
    if get_target().is_x86:
        mode = _MXCSR_DEFAULT | _MXCSR_FLUSH_TO_ZERO * flush_to_zero
        mxcsr = _Register(builder, "mxcsr")
        with mxcsr.override(lambda saved: saved & _MXCSR_EXCEPTION_FLAGS | mode):
            yield
    elif get_target().instruction_set == "NEON":
        with _Register(builder, "fpsr").override(lambda saved: saved):
            with _Register(builder, "fpcr").override(lambda _: builder.to_int(0)):
                yield
    else:
        environment = builder.alloca(64)
        builder.call("fegetenv", environment, returns=I32)
        builder.call("llvm.reset.fpenv")
        yield
        builder.call("fesetenv", environment, returns=I32)


@locked_cache
def _compile_trampoline() -> Callable[..., Any]:
    def emit_body(builder: Builder, function: Int) -> Int:
        with default_float_mode(builder):
            return cpython.call(builder, "PyObject_CallNoArgs", function)

    address = compile_function("trampoline", 1, emit_body, cache_key="").address
    return ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(address)


def call_in_default_float_mode[Result](function: Callable[[], Result]) -> Result:
    """Call a Python function that computes a kernel's constants or tables."""
    return _compile_trampoline()(function)
