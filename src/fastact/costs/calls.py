"""Build the call that a case times: a function on normal random inputs, with a preallocated `out`.

The gate's worker runs this file with another version of fastact, so it uses only the public API.
"""

import inspect
import math
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any

import numpy as np

ROW_LENGTH = 1024  # of the 2-D inputs of every function that is not unary and elementwise
_STANDARD_DEVIATION = 2.0
_LOSS_TARGETS = ("labels", "targets")  # arguments that have no gradient
_PAGE_BYTES = 4096
_HUGE_PAGE_BYTES = 2**21


def lookup_dtype(name: str) -> np.dtype[Any]:
    return np.dtype(import_module("ml_dtypes").bfloat16 if name == "bfloat16" else name)


@cache
def _list_array_arguments(function: Any) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [parameter.name for parameter in parameters if parameter.default is parameter.empty]


@cache
def _has_grad(function: Any) -> bool:
    """A fused function that reduces or slices its argument has a `grad` that raises."""
    if hasattr(function, "grad") and hasattr(function, "__wrapped__"):
        try:
            function.grad(np.ones((1, ROW_LENGTH), np.float32))
        except TypeError:
            return False
    return hasattr(function, "grad")


def is_unary_elementwise(function: Any) -> bool:
    return _has_grad(function) and len(_list_array_arguments(function)) == 1


@cache
def compute_traffic(function: Any, form: str) -> float:
    """Return the number of elements read and written per element of the first input."""
    if is_unary_elementwise(function):
        return 2
    inputs, out = make_operands(function, BufferPool(), form, "float32", 2 * ROW_LENGTH)
    arrays = [array for operand in (*inputs, out) for array in _as_tuple(operand)]
    # A single row of weights stays in L1, so it does not count.
    return float(sum(a.size for a in arrays if a.shape != (ROW_LENGTH,)) / (2 * ROW_LENGTH))


def round_element_count(function: Any, element_count: int) -> int:
    """Round down to whole rows, or to one row of even length, if `function` needs rows."""
    if is_unary_elementwise(function):
        return element_count
    multiple = ROW_LENGTH if element_count >= ROW_LENGTH else 2
    return max(2, element_count - element_count % multiple)


class BufferPool:
    """The memory that all cases share, with the same layout in every process."""

    def __init__(self, to_device: Callable[[Any], Any] = lambda array: array) -> None:
        self.to_device = to_device
        self._arenas: dict[tuple[str, int, int, int], Any] = {}

    def get_arrays(
        self, dtype_name: str, length: int, input_count: int, output_count: int
    ) -> tuple[Any, Any]:
        """Return at least `input_count` random arrays and `output_count` uninitialized ones."""
        input_count, output_count = max(input_count, 3), max(output_count, 2)
        dtype, array_count = lookup_dtype(dtype_name), input_count + output_count
        # Stagger the page offsets: a store stalls a following load at the same one (4K aliasing).
        page_count = -(-length * dtype.itemsize // _PAGE_BYTES)
        stride = (page_count * _PAGE_BYTES + _PAGE_BYTES // 8) // dtype.itemsize
        if (key := (dtype_name, length, input_count, output_count)) not in self._arenas:
            # From 4 MiB NumPy requests huge pages, which make cache conflicts reproducible.
            byte_count = array_count * stride * dtype.itemsize
            memory = np.empty(max(byte_count, 2**22) + _HUGE_PAGE_BYTES, np.uint8)
            arena = memory[-memory.ctypes.data % _HUGE_PAGE_BYTES :][:byte_count].view(dtype)
            rng = np.random.default_rng(0)
            values = rng.normal(0, _STANDARD_DEVIATION, min(3 * stride, 2**16 + 1))
            for start in range(0, input_count * stride, len(values)):
                chunk = arena[start : start + len(values)]
                chunk[...] = values[: len(chunk)]
            self._arenas[key] = self.to_device(arena)
        arrays = [self._arenas[key][index * stride :][:length] for index in range(array_count)]
        return arrays[:input_count], arrays[input_count:]


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def _view_like(template: Any, buffers: list[Any]) -> Any:
    """Return views of `buffers` with the shapes of `template`, an array or a tuple of arrays."""
    views = [
        buffer[: math.prod(array.shape)].reshape(array.shape)
        for array, buffer in zip(_as_tuple(template), buffers, strict=False)
    ]
    return tuple(views) if isinstance(template, tuple) else views[0]


def _make_inputs(pool: BufferPool, names: list[str], buffers: list[Any]) -> list[Any]:
    """Return one array per argument in `names`. The name selects its shape and content."""
    length = buffers[0].size
    shape = (length // ROW_LENGTH, ROW_LENGTH) if length % ROW_LENGTH == 0 else (1, length)

    def make_input(name: str, buffer: Any) -> Any:
        if name == "labels":
            return pool.to_device(np.arange(shape[0]) * 7 % shape[1])
        if name == "targets":
            return pool.to_device(np.resize(np.array([0, 1, 1], buffer.dtype), shape))
        return buffer[: shape[1]] if name in ("weight", "bias") else buffer.reshape(shape)

    return [buffers[0].reshape(shape), *map(make_input, names[1:], buffers[1:])]


def select_form(function: Any, form: str) -> Any:
    """The "derivative" form is `grad`, or `backward` if there is no elementwise derivative."""
    if form == "forward":
        return function
    return function.grad if _has_grad(function) else function.backward


def make_operands(
    function: Any, pool: BufferPool, form: str, dtype: str, element_count: int
) -> tuple[list[Any], Any]:
    """Return the positional arguments and `out` for `select_form(function, form)`."""
    get_arrays = partial(pool.get_arrays, dtype, element_count)
    if is_unary_elementwise(function):
        buffers, out_buffers = get_arrays(1, 1)
        return buffers[:1], out_buffers[0]
    if not (names := _list_array_arguments(function)):
        raise TypeError("every argument has a default; remove the defaults of the array arguments")
    # The public API has no shape inference, so call the function to find its output shapes.
    result = function(*_make_inputs(pool, names, get_arrays(len(names), 0)[0]))
    result_count = len(_as_tuple(result))
    buffers, out_buffers = get_arrays(len(names) + result_count, max(result_count, len(names)))
    inputs = _make_inputs(pool, names, buffers)
    if form == "forward" or _has_grad(function):
        return inputs, _view_like(result, out_buffers)
    wrt = tuple(x for name, x in zip(names, inputs, strict=True) if name not in _LOSS_TARGETS)
    gradients = _view_like(wrt if len(wrt) > 1 else wrt[0], out_buffers)
    return [_view_like(result, buffers[-result_count:]), *inputs], gradients


def make_call(
    function: Any, pool: BufferPool, form: str, dtype: str, element_count: int
) -> Callable[[], object]:
    inputs, out = make_operands(function, pool, form, dtype, element_count)
    return partial(select_form(function, form), *inputs, out=out)
