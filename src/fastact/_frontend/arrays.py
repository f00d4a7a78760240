"""Read an array's dtype, layout and device, whichever library owns it.

NumPy is built in. `fastact._interop` registers the other libraries' array types.
"""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from fastact_kernels.backend import Gpu
from fastact_kernels.ir.program import DType
from fastact_kernels.runtime.plan import CONVERT_WITH_NUMPY, READ_AS_NDARRAY

Shape = tuple[int, ...]
FLOAT64 = np.dtype(np.float64)
PYTHON_NUMBERS = (float, int, bool)
_MAX_OVERLAP_WORK = 10_000  # `max_work` of `np.shares_memory`


def is_float(dtype: DType) -> bool:
    return dtype.char in "efd" or dtype.type.__name__ == "bfloat16"


def promote_dtypes(dtypes: list[DType]) -> DType:
    """Return the dtype of a call whose data arguments have these dtypes."""
    if not any(map(is_float, dtypes)):
        return FLOAT64
    try:
        return np.result_type(*dtypes)
    except TypeError:  # bfloat16 has no promotion rule for float16 or wide integers
        return np.result_type(*(np.float32 if dtype.kind == "V" else dtype for dtype in dtypes))


def has_internal_overlap(shape: Shape, strides: Shape) -> bool:
    """Return whether a zero stride maps several indices to one element, as in a broadcast view."""
    pairs = zip(shape, strides, strict=True)
    return 0 not in shape and any(length > 1 and stride == 0 for length, stride in pairs)


class Allocator:
    """Allocates one library's arrays on one device. This base class is NumPy's."""

    gpu: Gpu | None = None

    @property
    def device(self) -> str:
        return "the CPU" if self.gpu is None else f"GPU {self.gpu.index}"

    def get_output_allocator(self, dtype: DType) -> Any:
        """Return an item of `CacheEntry.allocators`. For NumPy that is the dtype itself."""
        return dtype

    def get_byte_allocator(self) -> Callable[[int], tuple[Any, int]]:
        """Return a function for `Gpu.allocate`, from a byte count to an array and its address."""
        allocate = self.get_output_allocator(np.dtype(np.uint8))
        return lambda byte_count: allocate((byte_count,), ())

    def copy(self, array: Any) -> Any:
        return np.array(array)


NUMPY_ALLOCATOR = Allocator()


class ArrayInfo(NamedTuple):
    value: Any  # the argument, converted if the planner cannot read its type
    dtype: DType
    shape: Shape
    strides: Shape  # in bytes
    address: int
    allocator: Allocator = NUMPY_ALLOCATOR
    is_writeable: bool = True

    @property
    def layout(self) -> tuple[int, list[tuple[int, int]], int]:
        """The address, the length and stride of each non-singleton axis, and the itemsize."""
        axes = [(n, stride) for n, stride in zip(self.shape, self.strides, strict=True) if n > 1]
        return self.address, axes, self.dtype.itemsize

    @property
    def is_aligned(self) -> bool:
        address, axes, itemsize = self.layout
        return address % itemsize == 0 and all(stride % itemsize == 0 for _, stride in axes)

    def may_overlap(self, other: ArrayInfo) -> bool:
        """Return whether the arrays share an element, or deciding that would take too long."""
        if 0 in (*self.shape, *other.shape):
            return False
        try:
            return bool(np.shares_memory(self._as_view(), other._as_view(), _MAX_OVERLAP_WORK))
        except np.exceptions.TooHardError:
            return True

    def _as_view(self) -> Any:
        """Return an array-like with these addresses. It must not be read: they may be a GPU's."""
        interface = {"version": 3, "data": (self.address, True), "shape": self.shape}
        interface |= {"strides": self.strides, "typestr": f"|V{self.dtype.itemsize}"}
        return SimpleNamespace(__array_interface__=interface)


ArrayReader = Callable[[str, str, Any], ArrayInfo]  # (function name, argument name, value)
_readers: dict[type, ArrayReader] = {}
# How the planner reads each type; see `array_types` in `runtime.entry.EntryPoint`.
NUMBERS_AND_LISTS: dict[type, Any] = dict.fromkeys(
    [*PYTHON_NUMBERS, list, *np.sctypeDict.values()], CONVERT_WITH_NUMPY
)
ARRAY_TYPES = dict(NUMBERS_AND_LISTS)


def register_array_type(cls: type, reader: ArrayReader, native_reader: Any) -> None:
    """`reader` serves validation in Python, and `native_reader` serves the planner."""
    ARRAY_TYPES[cls], _readers[cls] = native_reader, reader


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or type(value) in _readers


def read_array(function_name: str, name: str, value: Any) -> ArrayInfo:
    """Read an array, list or scalar of real numbers, and raise for anything else."""
    array = _readers.get(type(value), _read_with_numpy)(function_name, name, value)
    if not (array.dtype.kind in "biu" or is_float(array.dtype)):
        has_dtype = (hasattr(value, "dtype") and is_array(value)) or array.shape
        raise TypeError(
            f"{function_name}: {name} must be a dense array of real numbers (float16, bfloat16, "
            "float32, float64, integer or boolean), "
            f"got {array.dtype if has_dtype else type(value).__name__}"
        )
    return array


def reject_array_ufunc_override(function_name: str, name: str, value: Any) -> None:
    """Raise for a type that `np.asarray` would strip of its units, its nulls or its laziness."""
    cls, default = type(value), np.ndarray.__array_ufunc__
    if getattr(cls, "__array_ufunc__", default) is not default:
        raise TypeError(
            f"{function_name}: {name} is a {cls.__module__.partition('.')[0]}.{cls.__name__}, "
            "which overrides __array_ufunc__ and is not supported. To compute on its raw values, "
            f"pass np.asarray({name})"
        )


def _read_with_numpy(function_name: str, name: str, value: Any) -> ArrayInfo:
    reject_array_ufunc_override(function_name, name, value)
    cls = type(value)
    if cls is int and not -(2**63) <= value < 2**63:
        value = float(value)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{function_name}: {name} is not an array: {error}") from None
    if isinstance(value, np.ndarray | np.generic):  # teach the planner this subclass
        method = READ_AS_NDARRAY if isinstance(value, np.ndarray) else CONVERT_WITH_NUMPY
        ARRAY_TYPES.setdefault(cls, method)
    return ArrayInfo(
        value if cls in ARRAY_TYPES else array, array.dtype, array.shape, array.strides,
        array.ctypes.data, is_writeable=array.flags.writeable,
    )  # fmt: skip
