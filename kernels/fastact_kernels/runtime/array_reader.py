"""Generate a native function that reads the address and layout of another library's array.

A *reader* is `reader(array, layout, is_output, follows_autocast)`. It fills in the `ArrayLayout`
and returns a tag for the dtype and device, or returns 0 if Python must check or convert the array.
It calls the library through the C API, so a tensor or a CuPy array costs no Python frame.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..llvm import cpython_abi as cpython
from ..llvm.builder import WORD_BYTES, Builder, Int, Variable, compile_function
from ..llvm.cpython_abi import PyTuple
from ..llvm.structs import Field, InlineArray, Int64Pointer, Struct
from .abi import MAX_AXES

_MAX_REFERENCES = 24


class ArrayLayout(Struct):
    start = Field()  # the address of the first element
    ndim = Field()
    shape = InlineArray(MAX_AXES)
    strides = InlineArray(MAX_AXES)  # in bytes


class ReaderBuilder:
    """Emits a reader's calls to Python objects. The reader releases their results on exit."""

    def __init__(
        self, arguments: Sequence[Int], reject_if: Callable[[Int], None], references: Int64Pointer
    ) -> None:
        self.array, self.layout = arguments[0], ArrayLayout(arguments[1])
        self.is_output, self.follows_autocast = (flag.not_equals(0) for flag in arguments[2:])
        self.builder, self.reject_if = self.array.builder, reject_if
        self._references, self.reference_count = references, 0

    def adopt_reference(self, reference: Int) -> Int:
        """Take ownership of a new reference, or reject the array if it is null."""
        assert self.reference_count < _MAX_REFERENCES
        self._references[self.reference_count] = reference
        self.reference_count += 1
        self.reject_if(reference.equals(0))
        return reference

    def call(self, function: Callable[..., Any], *arguments: Int) -> Int:
        callee = self.builder.to_int(id(cpython.make_immortal(function)))
        return self.adopt_reference(cpython.call_object(callee, [*map(cpython.incref, arguments)]))

    def get_attribute(self, name: str, owner: object = None) -> Int:
        """Read an attribute of the array, or of an `owner` that outlives the reader."""
        target = self.array if owner is None else self.builder.to_int(id(owner))
        return self.adopt_reference(cpython.get_attribute(target, name))

    def call_predicate(self, function: Callable[..., bool], *arguments: Int) -> Int:
        return self.call(function, *arguments).equals(id(True))

    def store_layout(self, start: Int, ndim: Int, read_axis: Callable[[Int], Sequence[Int]]) -> Int:
        """Return the offset in bytes of the last element, or −1 if there is none.

        `read_axis(axis)` returns a length and a stride in bytes. This rejects an array that has no
        address, and an output whose elements overlap.
        """
        builder, layout = self.builder, self.layout.set(start=start, ndim=ndim)
        self.reject_if(ndim > MAX_AXES)
        false = builder.to_int(0).not_equals(0)
        is_empty, has_internal_overlap = Variable(builder, false), Variable(builder, false)
        last_offset = Variable(builder, 0)
        with builder.for_range(0, ndim) as axis:
            layout.shape[axis], layout.strides[axis] = length, stride = read_axis(axis)
            is_empty.set(is_empty | length.equals(0))
            has_internal_overlap.set(has_internal_overlap | (length > 1) & stride.equals(0))
            last_offset.set(last_offset + (length - 1) * stride)
        self.reject_if(~is_empty & (start.equals(0) | self.is_output & has_internal_overlap))
        return builder.select(is_empty, -1, last_offset)


def compile_reader(emit_read: Callable[[ReaderBuilder], Int]) -> int:
    """Return the reader's address. `emit_read` stores the layout, and returns the tag."""

    def emit_reader(builder: Builder, *arguments: Int) -> Int:
        references, tag = Int64Pointer.alloca(builder, _MAX_REFERENCES), Variable(builder, 0)
        builder.memset(references.address, builder.to_int(_MAX_REFERENCES * WORD_BYTES))
        with builder.breakable_block() as reject_if:
            reader = ReaderBuilder(arguments, reject_if, references)
            tag.set(emit_read(reader))
        with builder.for_range(0, reader.reference_count) as k:
            with builder.if_then(references[k].not_equals(0)):
                cpython.decref(references[k])
        return builder.select(cpython.call(builder, "PyErr_Occurred").equals(0), tag, 0)

    return compile_function("read_array", 4, emit_reader).address


class ArrayAccessors(NamedTuple):
    """Each `get_…` is called with the array. One written in Python costs a frame in every call."""

    emit_key: Callable[[ReaderBuilder], Int]  # returns an object for the dtype and device
    get_address: Callable[[Any], int]
    get_shape: Callable[[Any], tuple[int, ...]]
    get_strides: Callable[[Any], tuple[int, ...]]


def build_array_reader(types: dict[Any, tuple[int, int]], accessors: ArrayAccessors) -> int:
    """Compile a reader for a library that has no DLPack table.

    `types` maps the result of `accessors.emit_key` to a tag and the unit of the strides in bytes.
    """

    def emit_read(reader: ReaderBuilder) -> Int:
        type_info = reader.call(types.get, accessors.emit_key(reader))
        reader.reject_if(type_info.equals(id(None)))
        tag, stride_unit = (cpython.unbox_int(PyTuple(type_info).items[k]) for k in range(2))
        address, shape, strides = (reader.call(getter, reader.array) for getter in accessors[1:])

        def read_axis(axis: Int) -> tuple[Int, Int]:
            length, stride = (cpython.unbox_int(PyTuple(t).items[axis]) for t in (shape, strides))
            return length, stride * stride_unit

        reader.store_layout(cpython.unbox_int(address), PyTuple(shape).length, read_axis)
        return tag

    return compile_reader(emit_read)
