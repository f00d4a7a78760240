"""Forward a call without entering a Python frame: always, or if some values are unchanged."""

from collections.abc import Callable, Sequence
from typing import Any

from ..llvm import cpython_abi as cpython
from ..llvm.builder import Builder, Int, Variable, native_function
from ..llvm.cpython_abi import PyTuple
from ..locking import locked_cache


@native_function
def _forward_call(builder: Builder, instance: Int, args: Int, kwargs: Int) -> Int:
    callee = cpython.get_attribute(instance, "_call")
    builder.return_if(callee.equals(0), 0)
    result = cpython.call(builder, "PyObject_Call", callee, args, kwargs)
    cpython.decref(callee)
    return result


@locked_cache
def forward_calls_natively(cls: type) -> None:
    """Make a call of an instance of `cls` call `instance._call`, bypassing `cls.__call__`."""
    cpython.set_call_slot(cls, _forward_call.address)


@native_function
def _call_guarded(builder: Builder, closure_address: Int, args: Int, kwargs: Int) -> Int:
    closure = PyTuple(closure_address).items  # guards, function, on_change
    guards, callee = PyTuple(closure[0]), Variable(builder, closure[1])
    with builder.breakable_block() as break_if, builder.for_range(0, guards.length) as k:
        guard = PyTuple(guards.items[k]).items  # getter, expected
        actual = cpython.call_object(guard[0], [])
        builder.return_if(actual.equals(0), 0)
        cpython.decref(actual)  # only its address is used below
        callee.set(builder.select(actual.equals(guard[1]), callee, closure[2]))
        break_if(actual.not_equals(guard[1]))
    return cpython.call(builder, "PyObject_Call", callee, args, kwargs)


def create_guarded_call(
    guards: Sequence[tuple[Callable[[], Any], Any]], function: Callable[..., Any],
    on_change: Callable[..., Any],
) -> Callable[..., Any]:  # fmt: skip
    """Return a callable that forwards to `function`, or to `on_change` if a guard fails.

    A guard is a pair `(getter, expected)`, and holds if `getter() is expected`.
    """
    return cpython.create_builtin(_call_guarded.address, tuple(guards), function, on_change)
