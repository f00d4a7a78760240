"""`Function`: the callable that users see, such as `elu`, or a derivative mode like `elu.grad`."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Concatenate, Protocol

from fastact_kernels.locking import compiler_lock

from .._frontend.definition import ArrayLike, DerivativeMode, OpDefinition, Summary, TracerBase
from .._frontend.schema import OpSchema
from .native_callable import NativeCallable, is_dynamo_tracing

if TYPE_CHECKING:
    from .dispatcher import Dispatcher


class Interop(Protocol):
    """The hooks for other libraries' objects. `fastact._interop` implements them."""

    def dispatch_foreign_call(
        self, function: Function[...], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Return the call's result, or None if the dispatcher can read the arguments itself."""

    def trace_call(
        self, function: Function[...], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Add the call to the graph of `torch.compile`, which interprets this method."""

    def numba_type(self, function: Function[...]) -> Any: ...


def _build_function_docstring(function: Function[...]) -> str:
    from .._frontend.docstrings import build_docstring

    return str(build_docstring(function.schema))


class LazyDocstring:
    """A `__doc__` descriptor that builds each instance's docstring on first access.

    `help` prints no signature for a callable object, so the docstring should begin with one.
    """

    def __init__(self, build: Callable[[Any], str] = _build_function_docstring) -> None:
        self._build = build

    def __get__(self, instance: Any, owner: type | None = None) -> str | None:
        # Dynamo interprets the `functools.wraps` in `torch.func`, and cannot trace `_build`.
        if instance is None or is_dynamo_tracing():
            return None
        instance.__doc__ = docstring = self._build(instance)
        return docstring


class Function[**P](NativeCallable[P]):
    # `_call` is `_call_slow_path` until the dispatcher exists, and then the planner's entry point.
    # The slots stay out of `__dict__`, which `functools.wraps` copies into a wrapper that must
    # remain picklable.
    __slots__ = ("__dict__", "__weakref__", "_dispatcher", "origin", "schema", "shortcut")
    __doc__: Any = LazyDocstring()
    interop: Interop

    _dispatcher: Dispatcher | None
    # The function that this one is derived from, and how: for `f.grad` it is `(f, "grad")`.
    origin: tuple[Function[...], Any] | None
    # An adapter's handler for a frequent call that the planner rejects. The slow path tries it
    # first, and continues if it returns None.
    shortcut: Callable[[Function[...], tuple[Any, ...], dict[str, Any]], Any] | None
    summary: Summary
    grad: Function[P]
    value_and_grad: Function[P]
    backward: Function[...]
    backward_from_output: Function[Concatenate[ArrayLike, P]]

    def __init__(
        self, definition: OpDefinition, module: str, mode: DerivativeMode = DerivativeMode.VALUE
    ) -> None:
        self.schema, self._dispatcher = OpSchema(definition, mode), None
        self.__name__ = self.__qualname__ = self.name = self.schema.name
        self.__module__, self._call = module, self._call_slow_path
        self.origin = self.shortcut = None
        if mode is DerivativeMode.VALUE and definition.summary:
            self.summary = definition.summary
        for attribute, other_mode in definition.get_child_modes(mode).items():
            derivative = type(self)(definition, module, other_mode)
            derivative.origin = self, attribute
            setattr(self, attribute, derivative)

    @property
    def dispatcher(self) -> Dispatcher:
        """Created on first use, because importing its module loads LLVM."""
        if self._dispatcher is None:
            with compiler_lock():
                from .dispatcher import Dispatcher

                if self._dispatcher is None:
                    self._dispatcher = Dispatcher(self.schema, self._call_slow_path)
                    self._set_fast_path(self._dispatcher.entry.call)
        return self._dispatcher

    def _call_in_dynamo(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.interop.trace_call(self, args, kwargs)

    def _call_slow_path(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.shortcut and (result := self.shortcut(self, args, kwargs)) is not None:
            return result
        if any(issubclass(cls, TracerBase) for cls in set(map(type, (*args, *kwargs.values())))):
            from .._frontend.inlining import inline_call  # loads the tracer

            return inline_call(self.schema, args, kwargs)
        if check_args := self.schema.definition.check_positional_args:
            check_args(self.name, args)
        if (converted := self.schema.convert_lists(args, kwargs)) is not None:
            return self(*converted[0], **converted[1])
        if (result := self.interop.dispatch_foreign_call(self, args, kwargs)) is not None:
            return result
        return self.dispatcher.call(self.schema.bind(args, kwargs))

    @property
    def __signature__(self) -> inspect.Signature:
        return self.schema.signature

    @property
    def _numba_type_(self) -> Any:
        """Numba reads this when compiled code refers to the function."""
        return self.interop.numba_type(self)

    def __repr__(self) -> str:
        return f"<fastact.{self.name}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        return self.__qualname__
