"""Build guards on the Python state that a traced body has read, as TorchDynamo does.

A trace bakes in the globals, closure variables and attributes that the body reads, so it is valid
only while they are unchanged. `ExecutionRecorder` records which of the user's functions ran, and
the names in their bytecode. `GuardCollector` then follows those names from the body, and creates a
`Guard` for each value that it reaches.

State that cannot be inspected, such as a random generator's, is *opaque*. A body that can reach
opaque state is traced again on every call.
"""

from __future__ import annotations

import dis
import gc
import inspect
import operator
import sys
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from functools import partial
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

MAX_INSPECTED_ITEMS = 256  # a larger container or array is opaque
_LIBRARIES = {"fastact", "fastact_kernels", "ml_dtypes", "numpy", "scipy", "torch"}
# Their functions depend only on their arguments. NumPy's random functions are bound methods, which
# `_visit_method` treats as opaque.
_PURE_PACKAGES = _LIBRARIES - {"torch"} | {
    "builtins", "cmath", "copy", "functools", "itertools", "math", "operator", "statistics",
    "typing", "warnings",
}  # fmt: skip
_OPAQUE_BUILTINS = {"eval", "exec", "getattr", "globals", "hasattr", "open", "locals", "vars"}
_SCALAR_TYPES = (bool, int, float, complex, str, bytes, type(None), np.generic)
_IMMUTABLE_NUMPY_TYPES = (np.dtype, np.ufunc, type(np.sum), np.finfo, np.iinfo)
_IMMUTABLE_TYPES = (*_SCALAR_TYPES, *_IMMUTABLE_NUMPY_TYPES, Enum, range, slice)
_MISSING = object()


class Guard(NamedTuple):
    """Satisfied while `get_value()` is `expected`. runtime/guarded_call.py reads both fields."""

    get_value: Callable[[], Any]
    expected: Any

    def is_satisfied(self) -> bool:
        """Scalars compare by value, and everything else by identity."""
        value, expected = self.get_value(), self.expected
        is_comparable = type(value) is type(expected) and isinstance(value, _SCALAR_TYPES)
        return value is expected or (is_comparable and repr(value) == repr(expected))


def _is_library(module_name: object) -> bool:
    package = str(module_name).partition(".")[0]
    is_generated = package.startswith("namedtuple_")  # the namespace of such a class's `__new__`
    return package in _LIBRARIES or package in sys.stdlib_module_names or is_generated


def _may_be_impure(function: Any) -> bool:
    """Whether it is a library function that may be impure, like `os.getenv` or `time.time`."""
    package = str(function.__module__).partition(".")[0]
    return _is_library(package) and package.lstrip("_") not in _PURE_PACKAGES


class ExecutionRecorder:
    """A context manager that records the non-library functions that run, and the names they use."""

    def __init__(self) -> None:
        self.global_names: dict[CodeType, set[str]] = {}
        self.attribute_names: set[str] = set()
        self.namespaces: dict[CodeType, dict[str, Any]] = {}
        self.imported_modules: set[str] = set()
        self.has_class_pattern = False  # `case C(…)` reads attributes that no instruction names

    def __enter__(self) -> ExecutionRecorder:
        self._outer_profiler, self._was_collecting = sys.getprofile(), gc.isenabled()
        gc.disable()  # otherwise unrelated finalizers would be recorded
        sys.setprofile(self._record)
        return self

    def __exit__(self, *_: object) -> None:
        sys.setprofile(self._outer_profiler)
        if self._was_collecting:
            gc.enable()

    def _record(self, frame: FrameType, event: str, _: object) -> None:
        code = frame.f_code
        if event != "call" or code in self.namespaces or code.co_name == "<module>":
            return
        if _is_library(frame.f_globals.get("__name__")):
            return
        self.namespaces[code], self.global_names[code] = frame.f_globals, set()
        for instruction in dis.get_instructions(code):
            name = instruction.argval
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                self.global_names[code].add(name)
            elif instruction.opname in ("LOAD_ATTR", "LOAD_SUPER_ATTR", "IMPORT_FROM"):
                self.attribute_names.add(name)
            elif instruction.opname == "IMPORT_NAME":
                self.imported_modules.add(name)
            elif instruction.opname == "MATCH_CLASS":
                self.has_class_pattern = True

    def uses_builtin(self, name: str) -> bool:
        pairs = self.global_names.items()
        return any(name in names and name not in self.namespaces[code] for code, names in pairs)


def _list_items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, Mapping) else [*container]


def _has_items(container: Any, expected: list[Any]) -> bool:
    items = _list_items(container)
    return len(items) == len(expected) and all(map(operator.is_, items, expected))


def _has_elements(array: Any, expected: str) -> bool:
    return repr(array.tolist()) == expected


def _get_cell_contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


class GuardCollector:
    """Fills `guards`, which are incomplete if `is_opaque`.

    `function_class` is the dispatcher's `Function`, which this layer cannot import.
    """

    def __init__(
        self, body: Callable[..., Any], recorder: ExecutionRecorder, function_class: type
    ) -> None:
        self.guards: list[Guard] = []
        self.is_opaque = any(map(recorder.uses_builtin, _OPAQUE_BUILTINS))
        self.is_opaque |= recorder.has_class_pattern
        self._recorder, self._function_class = recorder, function_class
        self._pending: list[Any] = [body, *map(sys.modules.get, recorder.imported_modules)]
        for code, names in recorder.global_names.items():
            namespace = recorder.namespaces[code]
            for name in sorted(names & namespace.keys()):
                self._add_guard(partial(namespace.get, name, _MISSING))
        visited: dict[int, Any] = {}
        while self._pending and not self.is_opaque:
            if id(value := self._pending.pop()) not in visited:
                visited[id(value)] = value
                self._visit(value)

    def _add_guard(self, get_value: Callable[[], Any]) -> None:
        value = get_value()
        self._pending.append(value)
        if not (isinstance(value, ModuleType) and _is_library(value.__name__)):
            self.guards.append(Guard(get_value, value))

    def _visit(self, value: Any) -> None:
        if value is _MISSING or isinstance(value, _IMMUTABLE_TYPES):
            return
        if isinstance(value, self._function_class):  # only a fused function's body has state
            owner = getattr(value, "_owner", value)
            self._pending.append(getattr(owner, "__wrapped__", None))
        elif isinstance(value, MethodType | BuiltinFunctionType) or inspect.ismethodwrapper(value):
            self._visit_method(value)
        elif isinstance(value, partial):
            self._pending += [value.func, value.args, value.keywords]
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, ModuleType):
            self._visit_module(value)
        elif isinstance(value, tuple | frozenset | list | set | deque | Mapping):
            self._visit_container(value)
        elif not isinstance(value, type) and hasattr(type(value), "tolist"):  # array or tensor
            is_small = np.prod(getattr(value, "shape", np.inf)) <= MAX_INSPECTED_ITEMS
            self.is_opaque |= not is_small
            if is_small:
                self.guards.append(Guard(partial(_has_elements, value, repr(value.tolist())), True))
        else:
            self._visit_attributes(value)

    def _visit_method(self, method: Any) -> None:
        owner = method.__self__
        if owner is None or isinstance(owner, ModuleType):
            self.is_opaque |= _may_be_impure(method)
            return
        is_stateful = not isinstance(owner, (type, tuple, list, dict, *_IMMUTABLE_TYPES))
        self.is_opaque |= is_stateful and _is_library(type(owner).__module__)
        self._pending += [owner, getattr(method, "__func__", None)]

    def _visit_function(self, function: FunctionType) -> None:
        self.is_opaque |= _may_be_impure(function)
        if function.__code__ in self._recorder.namespaces:
            for cell in function.__closure__ or ():
                if _get_cell_contents(cell) is not _MISSING:
                    self._add_guard(partial(getattr, cell, "cell_contents"))
            self._pending += [*(function.__defaults__ or ()), function.__kwdefaults__]
        self._pending.append(vars(function).get("__wrapped__"))
        for name in sorted(self._recorder.attribute_names & vars(function).keys()):
            self._add_guard(partial(getattr, function, name, _MISSING))

    def _visit_module(self, module: ModuleType) -> None:
        namespace = vars(module)
        for name in sorted(self._recorder.attribute_names & namespace.keys()):
            if _is_library(module.__name__):  # for np.random and os.environ
                self._pending.append(namespace[name])
            else:
                self._add_guard(partial(namespace.get, name, _MISSING))

    def _visit_container(self, container: Any) -> None:
        if len(container) > MAX_INSPECTED_ITEMS:
            self.is_opaque = True
            return
        items = _list_items(container)
        self._pending += items
        if not isinstance(container, tuple | frozenset):
            self.guards.append(Guard(partial(_has_items, container, items), True))
            self.is_opaque |= not _has_items(container, items)  # it creates items on access
        if not _is_library(type(container).__module__):
            self._visit_attributes(container)

    def _visit_attributes(self, instance: Any) -> None:
        """`instance` may be a class. A user's property is not run: its code has been recorded."""
        cls = instance if isinstance(instance, type) else type(instance)
        is_library_object = _is_library(cls.__module__)
        if is_library_object and instance is cls:
            has_used_member = any(hasattr(cls, name) for name in self._recorder.attribute_names)
            self.is_opaque |= cls is operator.attrgetter
            self.is_opaque |= has_used_member and _may_be_impure(cls)
            return
        self._pending += self._list_executed_methods(cls)
        self._pending.append(getattr(instance, "__dict__", {}).get("__wrapped__"))
        may_run_code = callable(instance) or hasattr(cls, "__next__") or hasattr(cls, "__getitem__")
        self.is_opaque |= is_library_object and may_run_code
        for name in sorted(self._recorder.attribute_names):
            descriptor = inspect.getattr_static(instance, name, _MISSING)
            if isinstance(descriptor, property | FunctionType | staticmethod | classmethod):
                self.is_opaque |= is_library_object and not isinstance(descriptor, property)
                if isinstance(descriptor, FunctionType) or is_library_object:
                    self._guard_descriptor(instance, name)
            elif descriptor is not _MISSING or hasattr(instance, name):
                self._guard_attribute(instance, name)

    def _guard_descriptor(self, instance: Any, name: str) -> None:
        """Guard a method on its class, because `instance.method` is a new object each time."""
        if name in getattr(instance, "__dict__", ()) or isinstance(instance, type):
            self._add_guard(partial(getattr, instance, name, _MISSING))
        elif isinstance(inspect.getattr_static(instance, name), property):
            self._guard_attribute(instance, name)
        else:
            self._add_guard(partial(getattr, type(instance), name, _MISSING))

    def _guard_attribute(self, instance: Any, name: str) -> None:
        get_value = partial(getattr, instance, name, _MISSING)
        if (value := get_value()) is not get_value():  # a new object on each access
            self.is_opaque = True
        elif value is not _MISSING:
            self._add_guard(get_value)

    def _list_executed_methods(self, cls: type) -> Iterable[Any]:
        """Yield the methods of `cls` that have run, whose closures and defaults need guards."""
        for base in cls.__mro__:
            for member in () if _is_library(base.__module__) else vars(base).values():
                function = getattr(member, "fget", None) or getattr(member, "__func__", member)
                if getattr(function, "__code__", None) in self._recorder.namespaces:
                    yield function
