"""Support for other libraries: containers, CuPy arrays, PyTorch tensors and Numba.

A call reaches this package from the dispatcher's slow path. Each library has an *adapter* module,
which is imported when the first object of that library is seen, so `import fastact` loads none.
"""

import sys
from typing import Any

from .._dispatch.function import Function
from .._dispatch.native_callable import is_dynamo_tracing
from .containers import dispatch_container_call
from .libraries import ARRAY_API, ARRAY_LIBRARIES, group_by_library, load_adapter


class _Interop:
    def dispatch_foreign_call(
        self, function: Function[...], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Return the result if an adapter handles the call, or None if the dispatcher should."""
        if is_dynamo_tracing():  # it has intercepted this frame, below a caller that it skipped
            return self.trace_call(function, args, kwargs)
        # A default may be a torch Parameter, which autograd must see as an argument.
        if function.schema.has_array_default:
            positional, kwargs = function.schema.unbind(function.schema.bind(args, kwargs))
            args = tuple(positional)
        by_library = group_by_library((*args, *kwargs.values()))
        if arrays := by_library.get(ARRAY_API):
            return load_adapter(ARRAY_API).dispatch_array_api_call(function, arrays, args, kwargs)
        for library in by_library.keys() & ARRAY_LIBRARIES:
            for array in by_library[library]:
                load_adapter(library).register_type(type(array))
        if tensors := by_library.get("torch"):
            result = load_adapter("torch").dispatch_tensor_call(function, tensors, args, kwargs)
            if result is not None:
                return result
        has_container = by_library.keys() - ARRAY_LIBRARIES
        return dispatch_container_call(function, args, kwargs) if has_container else None

    def trace_call(
        self, function: Function[...], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        from .torch import dynamo  # Dynamo runs an import statement, but would trace load_adapter

        return dynamo.trace_call(function, args, kwargs)

    def numba_type(self, function: Function[...]) -> Any:
        if "numba" not in sys.modules:  # the caller is a debugger or `inspect.getmembers`
            raise AttributeError("_numba_type_")
        return load_adapter("numba").get_function_type(function)


Function.interop = _Interop()
