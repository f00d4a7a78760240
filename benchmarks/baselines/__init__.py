"""The libraries that fastact is compared with, each called as an expert user would call it.

Each module in `BASELINE_MODULES` defines `create_implementations(request)`, which yields calls that
compute the request, or nothing if the library does not support it. Conversion and compilation
happen before a call is yielded, so they are not timed.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

import numpy as np

type Call = Callable[[], Any]
BASELINE_MODULES = {
    "NumPy/SciPy": "with_numpy",
    "PyTorch": "with_torch",
    "JAX": "with_jax",
    "ONNX Runtime": "with_onnx",
    "XNNPACK": "with_xnnpack",
}


@dataclass
class Request:
    """A call of one of fastact's built-in functions, for a baseline to reproduce."""

    name: str
    mode: str  # "value" or "backward"
    arrays: list[np.ndarray]  # in fastact's argument order, so dy is first in a backward call
    options: dict[str, Any] = field(default_factory=dict)
    thread_count: int = 1
    may_preallocate: bool = True  # whether an implementation may reuse an output buffer

    @property
    def x(self) -> np.ndarray:
        return self.arrays[1 if self.mode == "backward" else 0]

    @property
    def is_dense(self) -> bool:
        """Whether no array is strided or broadcast, as ONNX Runtime and XNNPACK require."""
        return all(a.flags.c_contiguous and a.shape == self.x.shape for a in self.arrays)


def create_implementations(baseline: str, request: Request) -> Iterator[Call]:
    return import_module(f"{__name__}.{BASELINE_MODULES[baseline]}").create_implementations(request)


def flatten_outputs(result: Any) -> list:
    if isinstance(result, tuple | list):
        return [output for item in result for output in flatten_outputs(item)]
    return [result]


def convert_to_float64(result: Any) -> np.ndarray:
    """Return the first output of any library's `result` as a float64 NumPy array."""
    output = flatten_outputs(result)[0]
    if hasattr(output, "detach"):
        return output.detach().double().numpy()
    return np.asarray(output).astype(float)
