"""Numba adapter: makes functions callable in `@njit` code. Imported when Numba first types one.

This module registers a Numba type for each function. `overloads.py` type-checks a call, and
`emitters.py` generates its LLVM IR through the helpers in `call_site.py`.
"""

from functools import cache
from typing import Any

from numba.core import types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.datamodel.models import OpaqueModel
from numba.core.registry import cpu_target
from numba.core.typing.templates import AttributeTemplate, infer_getattr, make_overload_template
from numba.extending import NativeValue, lower_getattr_generic, register_model, unbox

from ..._dispatch.function import Function
from .overloads import build_overload

# The caller's `fastmath` would delete NaN tests and reorder sums, and the caller's loop can be
# vectorized only if the call is inlined.
_JIT_OPTIONS = {"fastmath": False, "forceinline": True}


class FunctionType(types.Function):
    """The type of one fastact function. It identifies the function, so its values are dummies."""

    def __init__(self, function: Function[...]) -> None:
        def overload(*args: Any, **kwargs: Any) -> Any:
            return build_overload(function, args, kwargs)

        template = make_overload_template(
            function, overload, _JIT_OPTIONS, strict=False, inline="never", prefer_literal=True
        )
        super().__init__(template)
        self.function = function

    def __reduce__(self) -> tuple[Any, ...]:
        return get_function_type, (self.function,)


@cache
def get_function_type(function: Function[...]) -> FunctionType:
    return FunctionType(function)


class _DerivativeAttributes(AttributeTemplate):  # type: ignore[misc]
    """Types `f.grad`, `f.backward` and the other derivative modes."""

    key = FunctionType

    def generic_resolve(self, owner: FunctionType, name: str) -> FunctionType | None:
        attribute = vars(owner.function).get(name)
        return get_function_type(attribute) if isinstance(attribute, Function) else None


unbox(FunctionType)(lambda _type, _value, unboxer: NativeValue(unboxer.context.get_dummy_value()))
register_model(FunctionType)(OpaqueModel)
infer_getattr(_DerivativeAttributes)
lower_getattr_generic(FunctionType)(lambda context, *_: context.get_dummy_value())
# Numba reads its registries when a compilation starts, but this module is imported during one.
with global_compiler_lock:
    cpu_target.typing_context.refresh()
    cpu_target.target_context.refresh()
