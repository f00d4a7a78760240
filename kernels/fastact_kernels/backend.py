"""The interface between the dispatcher and a back end."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from .ir.program import Program


@dataclass(frozen=True, eq=False)
class Gpu:
    """A GPU, with the allocator and stream of one array library."""

    index: int
    allocate: Callable[[int], tuple[Any, int]]  # byte count → (owning object, device address)
    # Returns the current stream's handle, or an object whose `ptr` is the handle. Every launch
    # calls it, so it must be a native function.
    get_stream: Callable[[], Any]


class Backend(Protocol):
    """Implemented by the modules `cpu.backend` and `cuda.backend`."""

    def get_compiler(self, gpu: Any) -> Any:
        """Return a `runtime.abi.KernelCompiler` for a `Gpu`, or for the CPU if `gpu` is None."""

    def render_source(self, program: Program) -> str:
        """Return the kernel's assembly or C++ source. Requires no GPU."""
