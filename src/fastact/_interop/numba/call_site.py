"""Emit the Numba-specific parts of a call: read arguments, allocate arrays and raise errors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.core.types.misc import unliteral
from numba.np.arrayobj import _empty_nd_impl
from numba.np.numpy_support import as_dtype

from fastact_kernels.ir.program import DType
from fastact_kernels.llvm.builder import I64, WORD_BYTES, Builder, Int
from fastact_kernels.llvm.structs import Int64Pointer
from fastact_kernels.runtime.abi import ArrayDescriptor


def get_ndim(numba_type: Any) -> int:
    """Return 0 for any type but an array. A 0-d array is treated as a scalar."""
    return int(numba_type.ndim) if isinstance(numba_type, types.Array) else 0


def get_element_type(numba_type: Any) -> Any:
    return unliteral(numba_type.dtype if isinstance(numba_type, types.Array) else numba_type)


def get_dtype(numba_type: Any) -> DType:
    return np.dtype(as_dtype(get_element_type(numba_type)))


class CallSite:
    """One call inside the LLVM function that Numba is building.

    `arguments` maps each name that the caller passed to its Numba type and its LLVM value.
    """

    def __init__(
        self, context: Any, ir_builder: Any, arguments: dict[str, Any], defaults: dict[str, Any]
    ) -> None:
        self._context, self._ir, self.builder = context, ir_builder, Builder(ir_builder)
        self._arguments, self._defaults = arguments, defaults

    def read_scalar(self, name: str, target_type: Any) -> Any:
        if name not in self._arguments:
            return self._context.get_constant(target_type, self._defaults[name])
        numba_type, value = self._arguments[name]
        return self._context.cast(self._ir, value, numba_type, target_type)

    def read_array(self, name: str, descriptor: ArrayDescriptor) -> None:
        """Fill `descriptor` from an argument. A scalar, such as a mask, is stored on the stack."""
        numba_type, value = self._arguments[name]
        if get_ndim(numba_type):
            array = self._context.make_array(numba_type)(self._context, self._ir, value)
            self._fill_descriptor(descriptor, array)
        else:
            address = self.builder.alloca(WORD_BYTES)
            data = self._context.get_value_as_data(self._ir, numba_type, value)
            self.builder.store(address, data)
            descriptor.set(start=address, ndim=0)

    def allocate_array(self, array_type: Any, shape: Sequence[Int], to: ArrayDescriptor) -> Any:
        """Return a new Numba array, and fill the descriptor `to` from it."""
        array = _empty_nd_impl(self._context, self._ir, array_type, [n.value for n in shape])
        self._fill_descriptor(to, array)
        return array._getvalue()

    def _fill_descriptor(self, descriptor: ArrayDescriptor, array: Any) -> None:
        def spill(values: Any) -> Int64Pointer:
            address = self.builder.alloca(WORD_BYTES * values.type.count)
            self.builder.store(address, values)
            return Int64Pointer(address)

        start, ndim = self._ir.ptrtoint(array.data, I64), array.shape.type.count
        shape, strides = spill(array.shape), spill(array.strides)
        descriptor.set(start=start, ndim=ndim, shape=shape, strides=strides)

    def raise_if(self, condition: Int, message: str, error: type[Exception] = ValueError) -> None:
        with self.builder.if_then(condition, likely=False):
            self._context.call_conv.return_user_exc(self._ir, error, (message,))

    def can_raise(self) -> Int:
        """Test for the GIL. Without it, as in `prange`, Numba may drop errors and skip work."""
        # `PyGILState_Check` always returns 1 once a subinterpreter has existed.
        thread_state = self.builder.call("PyThreadState_GetUnchecked", returns=I64)
        return self.builder.to_int(thread_state).not_equals(0)

    def disable_disk_cache(self) -> None:
        """Add a global of the name by which Numba detects that a function cannot be cached."""
        module, name = self._ir.module, "numba.dynamic.globals.fastact"
        if name not in module.globals:
            marker = ir.GlobalVariable(module, I64, name)
            marker.initializer, marker.linkage = I64(0), "weak"

    def embed_address(self, address: int) -> Int:
        """Emit an address that is valid only in this process. Numba then warns and won't cache."""
        pointer = self._context.add_dynamic_addr(self._ir, address, info="fastact plan")
        return self.builder.to_int(self._ir.ptrtoint(pointer, I64))
