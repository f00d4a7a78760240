"""CuPy adapter: lets the planner read CuPy arrays and allocate outputs on their GPU."""

import itertools
import math
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import cupy

from fastact_kernels.backend import Gpu
from fastact_kernels.ir.program import DType
from fastact_kernels.runtime.array_reader import ArrayAccessors, build_array_reader

from .._frontend import arrays
from .._frontend.arrays import Allocator, ArrayInfo, Shape
from .._ops.piecewise import identity

# (dtype, device) → (its tag in a dispatch key, the unit of its strides in bytes)
_type_tags: dict[tuple[DType, int], tuple[int, int]] = {}
_tag_counter = itertools.count(1)
_allocators: dict[int, Allocator] = {}  # by device


class _CupyAllocator(Allocator):
    def __init__(self, device: int) -> None:
        self._device = device
        get_stream = partial(cupy.cuda.get_current_stream, device)
        self.gpu = Gpu(device, self.get_byte_allocator(), get_stream)

    def get_output_allocator(self, dtype: DType) -> Callable[[Shape, Shape], tuple[Any, int]]:
        device, get_current_device = self._device, cupy.cuda.runtime.getDevice

        def allocate(shape: Shape, strides: Shape) -> tuple[Any, int]:
            if strides or get_current_device() != device:
                with cupy.cuda.Device(device):
                    memory = cupy.cuda.alloc(math.prod(shape) * dtype.itemsize)
                array = cupy.ndarray(shape, dtype, memory, strides or None)
            else:
                array = cupy.ndarray(shape, dtype)
            return array, array.data.ptr

        return allocate

    def copy(self, array: Any) -> Any:
        return identity(array) if arrays.is_float(array.dtype) else array.copy()


_ACCESSORS = ArrayAccessors(
    lambda reader: reader.call(attrgetter("dtype", "data.device_id"), reader.array),
    attrgetter("data.ptr"), attrgetter("shape"), attrgetter("strides"),
)  # fmt: skip
_native_reader = build_array_reader(_type_tags, _ACCESSORS)


def _read_array(function_name: str, name: str, array: Any) -> ArrayInfo:
    """The slow path's reader. It assigns the tag that `_native_reader` looks up in later calls."""
    device, shape, strides = array.data.device_id, array.shape, array.strides
    allocator = _allocators.setdefault(device, _CupyAllocator(device))
    if (array.dtype, device) not in _type_tags:
        _type_tags.setdefault((array.dtype, device), (next(_tag_counter), 1))
    # CuPy has no read-only flag, but the elements of a broadcast view share addresses.
    is_writeable = not arrays.has_internal_overlap(shape, strides)
    return ArrayInfo(array, array.dtype, shape, strides, array.data.ptr, allocator, is_writeable)


def register_type(cls: type) -> None:
    arrays.register_array_type(cls, _read_array, _native_reader)
