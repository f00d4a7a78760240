"""Read and allocate arrays, and get the current stream, through DLPack's table of C functions.

A class publishes the table as `__dlpack_c_exchange_api__`. The layouts are those of dlpack.h 1.2.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..llvm import cpython_abi as cpython
from ..llvm.builder import I32, Builder, Int, Variable, native_function
from ..llvm.cpython_abi import PyTuple
from ..llvm.structs import Field, Int64Pointer, Struct
from .array_reader import ReaderBuilder

_CPU, _CUDA = 1, 2  # `DLDeviceType`
_MAX_TYPE_CODE = 7  # the later codes are floats of 8 bits or fewer
_LOW_HALF = 2**32 - 1


class ExchangeTable(Struct):
    """`DLPackExchangeAPI`. Each function returns 0, or sets a Python exception."""

    _version = Field()
    _previous_table = Field()
    _allocate = Field()
    _export_owned = Field()
    _import_owned = Field()
    describe_array = Field()  # `dltensor_from_py_object_no_sync`
    get_current_stream = Field()  # `current_work_stream`

    @classmethod
    def from_class(cls, array_class: Any) -> "ExchangeTable":
        capsule = array_class.__dlpack_c_exchange_api__
        return cls(cpython.get_capsule_pointer(capsule, b"dlpack_exchange_api"))


class DLTensor(Struct):
    data = Field()
    device = Field()  # two C ints: the type and the index
    ndim_and_dtype = Field()  # a C int, then one byte each for the type code and the bit count
    shape = Field(Int64Pointer)
    strides = Field(Int64Pointer)  # in elements
    byte_offset = Field()


class ArraySummary(NamedTuple):
    tag: Int
    is_on_gpu: Int
    byte_count: Int  # from the first element to the end of the last, if no stride is negative


def emit_describe(table: ExchangeTable, array: Int) -> tuple[DLTensor, Int]:
    """Return the array's description, which it owns, and whether that raised an exception."""
    builder = array.builder
    tensor = DLTensor.alloca(builder)
    status = builder.call(table.describe_array, array, tensor.address, returns=I32)
    return tensor, builder.to_int(status).not_equals(I32(0))


def emit_layout(table: ExchangeTable, reader: ReaderBuilder) -> ArraySummary:
    """Reject the array unless it is on the CPU or a CUDA device, with a dtype of 8 to 64 bits."""
    builder = reader.builder
    tensor, has_failed = emit_describe(table, reader.array)
    reader.reject_if(has_failed)
    device_type, device_index = tensor.device & _LOW_HALF, tensor.device >> 32
    fields = tensor.ndim_and_dtype
    ndim, type_code, itemsize = fields & _LOW_HALF, fields >> 32 & 0xFF, fields >> 43 & 0x1F
    is_on_gpu = device_type.equals(_CUDA)
    reader.reject_if(device_type.not_equals(_CPU) & ~is_on_gpu)
    reader.reject_if((type_code > _MAX_TYPE_CODE) | (itemsize < 1) | (itemsize > 8))
    tag = builder.select(is_on_gpu, device_index + 1, 0) << 7 | type_code << 4 | itemsize
    last_offset = reader.store_layout(
        tensor.data + tensor.byte_offset, ndim,
        lambda axis: (tensor.shape[axis], tensor.strides[axis] * itemsize),
    )  # fmt: skip
    return ArraySummary(tag, is_on_gpu, builder.select(last_offset < 0, 0, last_offset + itemsize))


@native_function
def _get_stream(builder: Builder, closure_address: Int, args: Int, kwargs: Int) -> Int:
    closure, stream = PyTuple(closure_address).items, Int64Pointer.alloca(builder, 1)
    function, device_index = cpython.unbox_int(closure[0]), cpython.unbox_int(closure[1])
    stream[0] = 0
    arguments = I32(_CUDA), builder.ir.trunc(device_index.value, I32), stream.address
    status = builder.to_int(builder.call(function, *arguments, returns=I32))
    builder.return_if(status.not_equals(I32(0)), 0)
    return cpython.box_int(stream[0])


def create_stream_getter(table: ExchangeTable, device_index: int) -> Callable[[], int]:
    """Return a native function for `Gpu.get_stream`."""
    return cpython.create_builtin(_get_stream.address, table.get_current_stream, device_index)


@native_function
def _allocate_array(builder: Builder, closure_address: Int, args: Int, kwargs: Int) -> Int:
    closure = PyTuple(closure_address).items  # table, itemsize, create_array, [dtype]
    table, itemsize = ExchangeTable(cpython.unbox_int(closure[0])), cpython.unbox_int(closure[1])
    shape, byte_strides = (PyTuple(PyTuple(args).items[k]) for k in range(2))
    ndim, stride = shape.length, Variable(builder, 1)
    strides = PyTuple(cpython.call(builder, "PyTuple_New", ndim))
    builder.return_if(strides.address.equals(0), 0)
    with builder.for_range(0, ndim) as from_end:
        axis = ndim - 1 - from_end
        with builder.if_then(byte_strides.length > 0):
            stride.set(cpython.unbox_int(byte_strides.items[axis]).udiv(itemsize))
        strides.items[axis] = cpython.box_int(stride.get())
        stride.set(stride * builder.max(cpython.unbox_int(shape.items[axis]), 1))
    arguments = cpython.incref(shape.address), strides.address
    array = builder.to_int(builder.if_else(
        PyTuple(closure_address).length > 3,
        lambda: cpython.call_object(closure[2], [*arguments, cpython.incref(closure[3])]),
        lambda: cpython.call_object(closure[2], arguments),
    ))  # fmt: skip
    builder.return_if(array.equals(0), 0)
    tensor, has_failed = emit_describe(table, array)
    with builder.if_then(has_failed):
        cpython.decref(array)
        builder.emit_return(0)
    address = cpython.box_int(tensor.data + tensor.byte_offset)
    return cpython.new_tuple(builder, 2, lambda k: builder.select(k.equals(0), array, address))


def create_output_allocator(
    table: ExchangeTable, itemsize: int, create_array: Callable[..., Any], dtype: Any = None
) -> Callable[..., tuple[Any, int]]:
    """Return a native function for `CacheEntry.allocators`.

    It calls `create_array(shape, strides)` with the strides in elements, and with `dtype` as a
    third argument unless that is None.
    """
    closure = table.address, itemsize, create_array, *([] if dtype is None else [dtype])
    return cpython.create_builtin(_allocate_array.address, *closure)
