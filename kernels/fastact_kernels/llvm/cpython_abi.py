"""Access Python objects and NumPy arrays from generated code: struct layouts and C API calls.

Every assumption about CPython's and NumPy's memory layouts is in this file, and is checked once.
"""

import ctypes
import sys
from collections.abc import Callable, Sequence
from ctypes import c_char_p, c_int, c_void_p, py_object
from typing import Any

import numpy as np
from llvmlite import ir
from numpy._core import _multiarray_umath  # type: ignore[attr-defined]

from ..locking import locked_cache
from .builder import I32, I64, WORD_BYTES, Builder, Int
from .structs import Field, Int64Pointer, Struct
from .symbols import Symbol, define_namespace

_NPY_ARRAY_WRITEABLE = 0x400  # numpy/ndarraytypes.h
_METH_VARARGS_AND_KEYWORDS = 3
_PY_TP_CALL = 50  # typeslots.h
_TP_CALL_OFFSET = object.__basicsize__ + 14 * WORD_BYTES  # in a `PyTypeObject`
# Indices into the function table of numpy/__multiarray_api.h.
_NUMPY_API_SLOTS = {"PyArray_Scalar": 60, "PyArray_FromAny": 69, "PyArray_NewFromDescr": 94}
# The objects that cached code may refer to, by their `repr`.
_STATIC_OBJECTS = {
    repr(value): value
    for value in (
        None, ..., True, False, -1, bool, int, float, tuple, np.ndarray, Exception, RuntimeError,
        ValueError,
    )
}  # fmt: skip
_create_object_symbol = define_namespace("object", lambda name: id(_STATIC_OBJECTS[name]))


def get_object_symbol(value: Any) -> Symbol:
    """Return the address of `value`, which must be in `_STATIC_OBJECTS`."""
    return _create_object_symbol(repr(value))


class PyObject(Struct):
    # Start after the reference count, whose size depends on the build.
    SIZE = object.__basicsize__ - WORD_BYTES
    type = Field()

    def has_exact_type(self, cls: Any) -> Int:
        return self.type.equals(get_object_symbol(cls))


class PyFloat(PyObject):
    bits = Field()


class PyTuple(PyObject):
    length = Field()

    @property
    def items(self) -> Int64Pointer:
        return Int64Pointer(self.address + tuple.__basicsize__)


class _PyArrayDescr(PyObject):
    _scalar_type = Field()
    _codes = Field()  # one byte each for kind, char, byteorder and flags, then the int type_num

    @property
    def key(self) -> Any:
        """The type number and byte order. Equal real dtypes share it, even after unpickling."""
        return (self._codes >> 32) * 4 + (self._codes >> 16 & 3)


class PyArray(PyObject):
    data = Field()
    _ndim = Field()  # a C int, like _flags
    shape = Field(Int64Pointer)
    strides = Field(Int64Pointer)
    _base = Field()
    dtype = Field(_PyArrayDescr)
    _flags = Field()

    @property
    def ndim(self) -> Any:
        return self._ndim & 0xFF

    @property
    def writeable(self) -> Any:
        return self._flags & _NPY_ARRAY_WRITEABLE


@locked_cache
def _check_layouts() -> None:
    array, pair, two = np.broadcast_to(np.ones(3, ">f4"), (2, 3)), (None, ...), 2.0
    view, pair_view = PyArray(id(array)), PyTuple(id(pair))
    actual = (
        (view.type, view.data, view.ndim, view.shape[1], view.strides[1], view.writeable),
        (view.dtype.key, pair_view.length, pair_view.items[1], PyFloat(id(two)).bits),
    )
    expected = (
        (id(np.ndarray), array.ctypes.data, 2, 3, 4, 0),
        (array.dtype.num * 4 + ord(">") % 4, 2, id(...), 1 << 62),
    )
    if actual != expected:
        raise _create_layout_error()


def _create_layout_error() -> RuntimeError:
    return RuntimeError(
        f"fastact does not support the object layouts of Python {sys.version.split()[0]} with "
        f"NumPy {np.__version__}; upgrade fastact, or use an earlier Python or NumPy"
    )


def make_immortal(value: Any) -> Any:
    """Leak a reference to `value`, so that generated code can use it even during shutdown."""
    ctypes.pythonapi.Py_IncRef(py_object(value))
    return value


def get_function_address(function: Any) -> int:
    """Return the address of a ctypes function."""
    return ctypes.cast(function, c_void_p).value or 0


@locked_cache
def _resolve_bytes(hex_digits: str) -> int:
    return get_function_address(c_char_p(make_immortal(bytes.fromhex(hex_digits))))


def get_capsule_pointer(capsule: Any, name: bytes | None = None) -> int:
    prototype = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)
    return prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name)


def set_call_slot(cls: type, address: int) -> None:
    """Make calls of `cls`'s instances run `PyObject *f(instance, args, kwargs)`.

    Subclasses and the attribute `__call__` are not affected.
    """
    slot = Int64Pointer(id(cls) + _TP_CALL_OFFSET)
    get_slot = ctypes.PYFUNCTYPE(c_void_p, py_object, c_int)(("PyType_GetSlot", ctypes.pythonapi))
    if slot[0] != get_slot(cls, _PY_TP_CALL):
        raise _create_layout_error()
    slot[0] = address


def _resolve_api_function(name: str) -> int:
    _check_layouts()
    if name not in _NUMPY_API_SLOTS:
        return get_function_address(getattr(ctypes.pythonapi, name))
    return Int64Pointer(get_capsule_pointer(_multiarray_umath._ARRAY_API))[_NUMPY_API_SLOTS[name]]


_get_api_symbol = define_namespace("api", _resolve_api_function)
_get_string_symbol = define_namespace("str", lambda text: id(make_immortal(sys.intern(text))))
_create_bytes_symbol = define_namespace("bytes", _resolve_bytes)


def get_bytes_symbol(text: bytes) -> Symbol:
    """Return `text` as a `char *` that is never freed."""
    return _create_bytes_symbol(text.hex())


def call(builder: Builder, name: str, *arguments: Any, returns: Any = I64) -> Int:
    """Emit a call to the function `name` of CPython's or NumPy's C API."""
    return builder.to_int(builder.call(_get_api_symbol(name), *arguments, returns=returns))


def call_predicate(builder: Builder, name: str, *arguments: Any) -> Int:
    """Call a C API function that returns a C int, and test whether that is positive."""
    return call(builder, name, *arguments, returns=I32) > I32(0)


def incref(value: Int) -> Int:
    call(value.builder, "Py_IncRef", value)
    return value


def decref(value: Int) -> None:
    """`value` may be null."""
    call(value.builder, "Py_DecRef", value)


def box_int(number: Int) -> Int:
    return call(number.builder, "PyLong_FromSsize_t", number)


def unbox_int(value: Int) -> Int:
    return call(value.builder, "PyLong_AsSsize_t", value)


def consume_int(value: Int) -> Int:
    """Unbox a Python int and release the reference to it."""
    number = unbox_int(value)
    decref(value)
    return number


def get_attribute(value: Int, name: str) -> Int:
    """Return a new reference, or null with an exception set."""
    return call(value.builder, "PyObject_GetAttr", value, _get_string_symbol(name))


def raise_formatted(builder: Builder, error: type[Exception], message: bytes, *values: Int) -> None:
    """Set an exception. `message` is a format string for `PyErr_Format`."""
    signature = ir.FunctionType(I64, [I64, I64], var_arg=True)
    address = builder.to_int(_get_api_symbol("PyErr_Format"))
    arguments = map(builder.to_llvm, (get_object_symbol(error), get_bytes_symbol(message), *values))
    builder.ir.call(builder.to_pointer(address, signature), list(arguments))


def new_tuple(builder: Builder, length: Int | int, emit_item: Callable[[Int], Int]) -> Int:
    """Create a tuple that steals the references returned by `emit_item(index)`."""
    result = PyTuple(call(builder, "PyTuple_New", length))
    with builder.for_range(0, length) as k:
        result.items[k] = emit_item(k)
    return result.address


def new_array(dtype: Int, ndim: Int | int, shape: Int | int, strides: Int | int) -> Int:
    """Create an uninitialised ndarray, or return null with an exception set."""
    arguments = get_object_symbol(np.ndarray), incref(dtype), ndim, shape, strides, 0, 0, 0
    return call(dtype.builder, "PyArray_NewFromDescr", *arguments)


def call_object(function: Int, arguments: Sequence[Int]) -> Int:
    """Call a Python object. Steals the references in `arguments`."""
    builder = function.builder
    stack = Int64Pointer.alloca(builder, len(arguments))
    for k, argument in enumerate(arguments):
        stack[k] = argument
    result = call(builder, "PyObject_Vectorcall", function, stack.address, len(arguments), 0)
    for argument in arguments:
        decref(argument)
    return result


class _PyMethodDef(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("function", c_void_p), ("flags", c_int), ("doc", c_char_p))


@locked_cache
def _get_method_def(address: int) -> int:
    text_signature = b"fastact(*args, **kwargs)\n--\n\n"  # for inspect.signature
    method = _PyMethodDef(b"fastact", address, _METH_VARARGS_AND_KEYWORDS, text_signature)
    return ctypes.addressof(make_immortal(method))


def create_builtin(address: int, *bound: Any) -> Callable[..., Any]:
    """Wrap `PyObject *f(bound, args, kwargs)` as a Python callable. `kwargs` may be null."""
    prototype = ctypes.PYFUNCTYPE(py_object, c_void_p, py_object, c_void_p)
    return prototype(("PyCFunction_NewEx", ctypes.pythonapi))(_get_method_def(address), bound, None)
