"""Generated code that binds a Python call's arguments and computes its dispatch key.

A *value* is an argument, or an item of a tuple argument such as `out`. The dispatch key has one
*tag* per value: the address of its type, with an array's dtype and device in the upper bits.
"""

from collections.abc import Callable
from enum import IntFlag, auto

import numpy as np

from ..llvm import cpython_abi as cpython
from ..llvm.builder import I64, Builder, Int, Variable
from ..llvm.cpython_abi import PyArray, PyFloat, PyObject, PyTuple, get_object_symbol
from ..llvm.structs import Field, Int64Pointer, Struct
from .abi import MAX_AXES, NONE, ArrayDescriptor
from .array_reader import ArrayLayout
from .plan import CONVERT_WITH_NUMPY, READ_AS_NDARRAY

MAX_VALUES = 104
_TAG_SHIFT = 48  # addresses fit in the bits below
_DEFAULT_AXIS, _DEFAULT_CHUNK_COUNT = -1, 2
_PY_EQ = 2


class ParameterFlags(IntFlag):
    """How to read the argument of a parameter. An ndarray is read as one even without ARRAY."""

    OBJECT = 0
    ARRAY = auto()
    NUMBER_AS_ARRAY = auto()  # read a Python number as a 0-d array
    OUTPUT = auto()
    TUPLE = auto()  # a tuple's items become further values, after all the arguments
    AXIS = auto()
    CHUNK_COUNT = auto()
    AUTOCAST = auto()  # PyTorch's autocast may change its dtype


class NativeSignature(Struct):
    parameter_count = Field()
    positional_count = Field()
    flags = Field(Int64Pointer)  # `ParameterFlags`
    defaults = Field(Int64Pointer)  # Python objects; null for a required parameter
    keywords = Field()  # a dict from name to parameter index
    array_types = Field()  # this and `on_overlap` are described in `entry.EntryPoint`
    on_overlap = Field()  # may be null
    cache_head = Field()  # the address of the pointer to the first cache entry


class DispatchKey(Struct):
    value_count = Field()
    tags = Field(Int64Pointer)
    options = Field(Int64Pointer)  # per value: an object that it must equal, or null


class BoundValue(ArrayDescriptor):
    object = Field()
    flags = Field()
    converted = Field()  # an owned reference to what `object` was converted to, or null


class BoundArguments(Struct):
    values = Field(BoundValue)
    max_ndim = Field()
    axes = Field(Int64Pointer)
    axis_count = Field()  # NONE for all axes
    chunk_count = Field()
    is_validated = Field()  # Python has ruled out overlaps and started the thread pool
    overlapping_input = Field()  # an argument that must be copied before the call can run, or null


class ArgumentBinder:
    """Emits the binding code. Anything unusual, errors included, exits through `fall_back_if`."""

    fall_back_if: Callable[[Int], None]

    def __init__(self, builder: Builder, signature: NativeSignature) -> None:
        self.builder, self.signature = builder, signature
        self.values = BoundValue.alloca(builder, MAX_VALUES)
        self.tags = Int64Pointer.alloca(builder, MAX_VALUES)
        self.value_count = Variable(builder, signature.parameter_count)
        self._tagged_count = Variable(builder, 0)
        axes = Int64Pointer.alloca(builder, MAX_AXES)
        axes[0] = _DEFAULT_AXIS
        self.arguments = BoundArguments.alloca(builder).set(
            values=self.values, max_ndim=0, axes=axes, axis_count=1,
            chunk_count=_DEFAULT_CHUNK_COUNT, overlapping_input=0,
        )  # fmt: skip

    def emit_bind(self, args: PyTuple, kwargs: Int, fall_back_if: Callable[[Int], None]) -> None:
        """Fill in `arguments` and `tags`. `emit_release` must follow on every path."""
        self.fall_back_if = fall_back_if
        self._emit_assign_arguments(args, kwargs)
        # Not a `for_range`, since unpacking a tuple increases `value_count`.
        with self.builder.while_loop(lambda: self._tagged_count < self.value_count):
            k = self._tagged_count.get()
            value = self.values[k]
            value.converted = 0
            self._tagged_count.set(k + 1)
            fall_back_if(value.object.equals(0))
            self.tags[k] = self._emit_read_value(value)

    def emit_release(self) -> None:
        with self.builder.for_range(0, self._tagged_count) as k:
            with self.builder.if_then(self.values[k].converted.not_equals(0)):
                cpython.decref(self.values[k].converted)

    def emit_key_match(self, key: DispatchKey) -> Int:
        builder = self.builder
        is_match = Variable(builder, self.value_count.equals(0))  # initially false
        with builder.breakable_block() as mismatch_if:
            mismatch_if(key.value_count.not_equals(self.value_count))
            with builder.for_range(0, self.value_count) as k:
                mismatch_if(key.tags[k].not_equals(self.tags[k]))
                expected, actual = key.options[k], self.values[k].object
                with builder.if_then(expected.not_equals(0) & expected.not_equals(actual)):
                    is_equal = cpython.call_predicate(
                        builder, "PyObject_RichCompareBool", expected, actual, _PY_EQ
                    )
                    self._fall_back_on_error()
                    mismatch_if(~is_equal)
                    with builder.if_then(PyFloat(expected).has_exact_type(float)):  # 0.0 == −0.0
                        mismatch_if(PyFloat(expected).bits.not_equals(PyFloat(actual).bits))
            is_match.set(self.value_count.equals(self.value_count))  # true
        return is_match

    def _fall_back_on_error(self) -> None:
        self.fall_back_if(cpython.call(self.builder, "PyErr_Occurred").not_equals(0))

    def _emit_assign_arguments(self, args: PyTuple, kwargs: Int) -> None:
        builder, signature, arg_count = self.builder, self.signature, args.length
        self.fall_back_if(arg_count > signature.positional_count)
        with builder.for_range(0, self.value_count) as k:
            objects = builder.select(k < arg_count, args.items.address, signature.defaults.address)
            self.values[k].set(object=Int64Pointer(objects)[k], flags=signature.flags[k])
        with builder.if_then(kwargs.not_equals(0)):
            item = Int64Pointer.alloca(builder, 3)  # position, key, value
            item[0], assigned = 0, Variable(builder, (1 << arg_count) - 1)
            keywords, pointers = signature.keywords, [item.advance(k).address for k in range(3)]
            with builder.while_loop(
                lambda: cpython.call_predicate(builder, "PyDict_Next", kwargs, *pointers)
            ):
                boxed = cpython.call(builder, "PyDict_GetItemWithError", keywords, item[1])
                self.fall_back_if(boxed.equals(0))
                index = cpython.unbox_int(boxed)
                self.fall_back_if(assigned.has_bit(index))
                assigned.set(assigned | 1 << index)
                self.values[index].object = item[2]

    def _emit_read_value(self, value: BoundValue) -> Int:
        """Fill in the value's array descriptor, if it is an array. Return its tag."""
        builder, argument, flags = self.builder, PyObject(value.object), value.flags
        tag, array = Variable(builder, argument.type), Variable(builder, argument.address)

        def has_flag(flag: ParameterFlags) -> Int:
            return (flags & int(flag)).not_equals(0)

        is_index = has_flag(ParameterFlags.AXIS | ParameterFlags.CHUNK_COUNT)
        with builder.breakable_block() as break_if:
            with builder.if_then(~argument.has_exact_type(np.ndarray) | is_index):
                is_float = argument.has_exact_type(float)
                number_as_array = has_flag(ParameterFlags.NUMBER_AS_ARRAY)
                with builder.if_then(number_as_array & is_float):  # point into the float object
                    value.set(start=argument.address + PyFloat.bits.offset, ndim=0)
                    break_if(is_float)
                is_preset = argument.address.equals(get_object_symbol(_DEFAULT_AXIS))
                with builder.if_then(is_index & ~(has_flag(ParameterFlags.AXIS) & is_preset)):
                    self._emit_read_indices(argument, has_flag(ParameterFlags.CHUNK_COUNT))
                is_tuple = argument.has_exact_type(tuple)
                with builder.if_then(has_flag(ParameterFlags.TUPLE) & is_tuple):
                    items = PyTuple(argument.address)
                    self._emit_unpack_tuple(items, flags & ~int(ParameterFlags.TUPLE))
                    tag.set(tag + items.length)
                is_number = is_float | argument.has_exact_type(int) | argument.has_exact_type(bool)
                is_none = argument.address.equals(get_object_symbol(None))
                is_scalar = is_none | is_number & ~number_as_array
                break_if(~has_flag(ParameterFlags.ARRAY) | is_scalar)
                types = self.signature.array_types
                reader = cpython.call(builder, "PyDict_GetItemWithError", types, argument.type)
                break_if(reader.equals(0))
                needs_conversion = reader.equals(get_object_symbol(CONVERT_WITH_NUMPY))
                is_foreign = reader.not_equals(get_object_symbol(READ_AS_NDARRAY))
                with builder.if_then(is_foreign & ~needs_conversion):
                    modes = has_flag(ParameterFlags.OUTPUT), has_flag(ParameterFlags.AUTOCAST)
                    tag.set(tag + (self._emit_call_reader(value, reader, *modes) << _TAG_SHIFT))
                    break_if(reader.not_equals(0))  # always
                with builder.if_then(needs_conversion):
                    array.set(cpython.call(builder, "PyArray_FromAny", argument.address, *[0] * 5))
                    value.converted = array
                    self.fall_back_if(array.equals(0))
            ndarray = PyArray(array.get())
            ndim = ndarray.ndim
            value.set(start=ndarray.data, ndim=ndim, shape=ndarray.shape, strides=ndarray.strides)
            self.fall_back_if(has_flag(ParameterFlags.OUTPUT) & ndarray.writeable.equals(0))
            self.arguments.max_ndim = builder.max(self.arguments.max_ndim, ndim)
            # A 0-d array has its own tag, since it may be passed to kernels as a scalar.
            dtype_tag = ndarray.dtype.key * 2 + ndim.equals(0).zero_extend()
            tag.set(tag + (dtype_tag << _TAG_SHIFT))
        return tag

    def _emit_unpack_tuple(self, items: PyTuple, flags: Int) -> None:
        self.fall_back_if(self.value_count + items.length > MAX_VALUES)
        with self.builder.for_range(0, items.length) as k:
            self.values[self.value_count + k].set(object=items.items[k], flags=flags)
        self.value_count.set(self.value_count + items.length)

    def _emit_read_indices(self, argument: PyObject, is_chunk_count: Int) -> None:
        """Read an integer, a tuple of integers or None into `axes` or `chunk_count`."""
        builder, arguments, as_tuple = self.builder, self.arguments, PyTuple(argument.address)
        is_tuple, single = argument.has_exact_type(tuple), Int64Pointer.alloca(builder, 1)
        single[0] = argument.address
        items = Int64Pointer(builder.select(is_tuple, as_tuple.items.address, single.address))
        is_none = argument.address.equals(get_object_symbol(None))
        count = Variable(builder, builder.select(is_none, NONE, 1))
        with builder.if_then(is_tuple):
            count.set(as_tuple.length)
        self.fall_back_if((count > MAX_AXES) | is_chunk_count & count.not_equals(1))
        chunk_count_address = arguments.address + BoundArguments.chunk_count.offset
        target = builder.select(is_chunk_count, chunk_count_address, arguments.axes.address)
        with builder.for_range(0, count) as k:
            Int64Pointer(target)[k] = cpython.call(builder, "PyNumber_AsSsize_t", items[k], 0)
            self._fall_back_on_error()
        arguments.axis_count = builder.select(is_chunk_count, arguments.axis_count, count)

    def _emit_call_reader(self, value: BoundValue, reader: Int, *modes: Int) -> Int:
        """Read another library's array. Return the reader's tag for its dtype and device."""
        builder = self.builder
        layout, address = ArrayLayout.alloca(builder), cpython.unbox_int(reader)
        self.fall_back_if(address.equals(0))
        arguments = value.object, layout.address, *(mode.zero_extend() for mode in modes)
        tag = builder.to_int(builder.call(address, *arguments, returns=I64))
        self.fall_back_if(tag.equals(0))
        ndim = layout.ndim
        storage = Int64Pointer.alloca(builder, ndim * 2)
        value.set(start=layout.start, ndim=ndim, shape=storage, strides=storage.advance(ndim))
        with builder.for_range(0, ndim) as axis:
            value.shape[axis], value.strides[axis] = layout.shape[axis], layout.strides[axis]
        self.arguments.max_ndim = builder.max(self.arguments.max_ndim, ndim)
        return tag
