"""Structs and arrays of 64-bit words, with one definition for Python and for generated code.

Each object wraps an address. If that is a Python `int`, an access reads or writes memory
immediately. If it is an `Int`, an access emits a load or a store.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Self

from .builder import WORD_BYTES, Builder, Int


def _load(address: Any) -> Any:
    if isinstance(address, Int):
        return address.builder.load(address)
    return ctypes.c_int64.from_address(address).value


def _store(address: Any, value: Any) -> None:
    value = value.address if isinstance(value, Int64Pointer | Struct) else value
    if isinstance(address, Int):
        address.builder.store(address, value)
    else:
        ctypes.c_int64.from_address(address).value = value


class Int64Pointer:
    """C's `int64_t *`."""

    def __init__(self, address: Any) -> None:
        self.address = address

    def __getitem__(self, index: Any) -> Any:
        return _load(self.address + index * WORD_BYTES)

    def __setitem__(self, index: Any, value: Any) -> None:
        _store(self.address + index * WORD_BYTES, value)

    def advance(self, count: Any) -> Int64Pointer:
        """Return a pointer to element `count`."""
        return Int64Pointer(self.address + count * WORD_BYTES)

    def copy_from(self, source: Int64Pointer, count: Int | int) -> None:
        with self.address.builder.for_range(0, count) as k:
            self[k] = source[k]

    @classmethod
    def alloca(cls, builder: Builder, count: Int | int) -> Int64Pointer:
        return cls(builder.alloca(count * WORD_BYTES))


class Field:
    """One word of a `Struct`: an integer, or an address that is wrapped in `pointer_type`."""

    word_count = 1

    def __init__(self, pointer_type: type[Int64Pointer | Struct] | None = None) -> None:
        self._pointer_type = pointer_type

    def __set_name__(self, owner: type[Struct], name: str) -> None:
        self.offset = owner.SIZE
        owner.SIZE += self.word_count * WORD_BYTES

    def __get__(self, struct: Struct | None, owner: type) -> Any:
        if struct is None:
            return self
        word = _load(struct.address + self.offset)
        return word if self._pointer_type is None else self._pointer_type(word)

    def __set__(self, struct: Struct, value: Any) -> None:
        _store(struct.address + self.offset, value)


class InlineArray(Field):
    """An array inside a `Struct`. With `word_count` 0 it is C's flexible array member."""

    def __init__(self, word_count: int = 0) -> None:
        self.word_count = word_count

    def __get__(self, struct: Struct | None, owner: type) -> Any:
        return self if struct is None else Int64Pointer(struct.address + self.offset)


class Struct:
    """A pointer to a struct, whose subclass declares the `Field`s. Indexing works as in C."""

    SIZE: ClassVar[int] = 0  # in bytes

    def __init__(self, address: Any) -> None:
        self.address = address

    def __getitem__(self, index: Any) -> Self:
        return type(self)(self.address + index * self.SIZE)

    def set(self, **fields: Any) -> Self:
        for name, value in fields.items():
            getattr(type(self), name).__set__(self, value)
        return self

    @classmethod
    def alloca(cls, builder: Builder, count: Int | int = 1) -> Self:
        return cls(builder.alloca(count * cls.SIZE))


class Arena:
    """Owns the memory that Python fills for generated code, and the objects that it references."""

    def __init__(self) -> None:
        self._objects: list[Any] = []

    def keep_alive(self, value: Any) -> int:
        """Return the address of the Python object `value`, which now lives as long as the arena."""
        self._objects.append(value)
        return id(value)

    def new_zeros(self, count: int) -> Int64Pointer:
        return self.new_array([0] * count)

    def new_array(self, values: Iterable[int]) -> Int64Pointer:
        values = list(values)
        self.keep_alive(memory := (ctypes.c_int64 * len(values))(*values))
        return Int64Pointer(ctypes.addressof(memory))

    def new_structs(self, struct_type: type[Struct], items: Iterable[Mapping[str, Any]]) -> Any:
        """Allocate one struct per mapping of field names to values. Other fields are 0."""
        items = list(items)
        structs = struct_type(self.new_zeros(len(items) * struct_type.SIZE // WORD_BYTES).address)
        for k, fields in enumerate(items):
            structs[k].set(**fields)
        return structs

    def new_struct(self, struct_type: type[Struct], /, **fields: Any) -> Any:
        return self.new_structs(struct_type, [fields])
