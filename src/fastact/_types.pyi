"""Type aliases and protocols for the public functions. The generated `__init__.pyi` uses them."""

# Overloads go from the most specific array to the least, so they overlap on purpose.
# mypy: disable-error-code="overload-overlap"
# pyright: reportOverlappingOverload=false, reportInvalidTypeVarUse=false

from collections.abc import Callable, Sequence
from typing import (
    Any,
    Concatenate,
    Protocol,
    SupportsFloat,
    SupportsIndex,
    TypedDict,
    TypeVar,
    Unpack,
    overload,
)

import numpy as np
from numpy.typing import DTypeLike, NDArray

# The categories of data that overloads distinguish. Most array types contain Any, so they match
# several overloads, and mypy then infers Any unless the parameter types are all the same. With type
# variables they are, because each one binds to the argument's type.
Floats = TypeVar("Floats", bound=NDArray[np.floating[Any]])
Array = TypeVar("Array", bound=NDArray[Any])
Other = TypeVar("Other")  # tensors, pandas objects, lists, numbers and so on
# Its overload precedes that of `Array`, so data of unknown type is not inferred to be an ndarray.
Masked = TypeVar("Masked", bound=np.ma.MaskedArray[Any, Any])

type Result = NDArray[Any]
type Results = tuple[Result, ...]
type Number = SupportsFloat
type Flag = bool | np.bool_
type Axis = SupportsIndex | str  # pandas and xarray name their axes
type Along = Axis | Sequence[Axis]
type Axes = Along | None
type SeveralNames = tuple[str, str, *tuple[str, ...]]
type Names = str | Sequence[str] | None

class Builtin:
    """The common base class of the built-in functions."""

    __name__: str
    name: str
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
    def backward(self, *args: Any, **kwargs: Any) -> Any: ...

class Elementwise(Builtin):
    @property
    def grad(self) -> Any: ...
    def value_and_grad(self, *args: Any, **kwargs: Any) -> Any: ...

# Pyright infers `gain: float` from `gain=1.0` in a body, but a parameter may be an array. So only
# Pyright gets overloads that accept arrays under any keyword, once all data is passed by position.
MYPY = False  # mypy treats this name as True

class _AnyArray(Protocol):
    def __array__(self) -> Any: ...

class _HasBody[Body](Protocol):
    @property
    def _body(self) -> Body: ...

# A function whose body requires at most one, two or three arguments.
type _Unary = _HasBody[Callable[[Any], Any]]
type _Binary = _HasBody[Callable[[Any, Any], Any]]
type _Ternary = _HasBody[Callable[[Any, Any, Any], Any]]

class _FusedBase[**Rest]:
    """`Rest` is the body's arguments after the first."""

    @property
    def _body(self) -> Callable[Concatenate[Any, Rest], Any]: ...

# A keyword cannot be added to a `ParamSpec`. So a call is checked against the body only if it
# passes its first argument by position and another by name, and has no `out` or `wrt`.
class _FusedCall[**Rest, Returned](_FusedBase[Rest]):
    @overload
    def __call__(self, x: Masked, /, *args: Rest.args, **kwargs: Rest.kwargs) -> Any: ...
    @overload
    def __call__(self, x: Array, /, *args: Rest.args, **kwargs: Rest.kwargs) -> Returned: ...
    @overload
    def __call__(self, x: Other, /, *args: Rest.args, **kwargs: Rest.kwargs) -> Any: ...
    @overload
    def __call__(self, x: Masked, /, *args: Any, out: Any, **kwargs: Any) -> Any: ...
    @overload
    def __call__(self, x: Array, /, *args: Any, out: Any, **kwargs: Any) -> Returned: ...
    @overload
    def __call__(self, x: Other, /, *args: Any, out: Any, **kwargs: Any) -> Any: ...
    @overload  # a body that is annotated for arrays still accepts numbers and tensors
    def __call__(self, x: Other, /, *args: Any) -> Any: ...
    @overload
    def __call__(self, **kwargs: Any) -> Any: ...
    if not MYPY:
        @overload
        def __call__(self: _Unary, x: Other, /, **kwargs: _AnyArray) -> Any: ...
        @overload
        def __call__(self: _Binary, x: Other, b: Any, /, **kwargs: _AnyArray) -> Any: ...
        @overload
        def __call__(self: _Ternary, x: Other, b: Any, c: Any, /, **kwargs: _AnyArray) -> Any: ...

class _FusedGrad[**Rest](_FusedCall[Rest, Result]):
    grad: _FusedCall[Rest, Result]
    """f″(x)."""

class _FusedBackward[**Rest](_FusedBase[Rest]):
    @overload  # one array or a tuple, by the number of data arguments
    def __call__(self, dy: Any, x: Any, /, *args: Rest.args, **kwargs: Rest.kwargs) -> Any: ...
    @overload
    def __call__(self, dy: Any, x: Masked, /, *args: Any, wrt: Names, **kwargs: Any) -> Any: ...
    @overload
    def __call__(self, dy: Any, x: Array, /, *args: Any, wrt: str, **kwargs: Any) -> Result: ...
    @overload
    def __call__(
        self, dy: Any, x: Array, /, *args: Any, wrt: SeveralNames, **kwargs: Any
    ) -> Results: ...
    @overload
    def __call__(self, dy: Any, x: Other, /, *args: Any, wrt: Names, **kwargs: Any) -> Any: ...
    @overload
    def __call__(self, dy: Any, x: Other, /, *args: Any, out: Any, **kwargs: Any) -> Any: ...
    @overload
    def __call__(self, dy: Any, x: Any, /, *args: Any) -> Any: ...
    @overload
    def __call__(self, dy: Any, **kwargs: Any) -> Any: ...
    if not MYPY:
        @overload
        def __call__(self: _Unary, dy: Any, x: Any, /, **kwargs: _AnyArray) -> Any: ...
        @overload
        def __call__(self: _Binary, dy: Any, x: Any, b: Any, /, **kwargs: _AnyArray) -> Any: ...
        @overload
        def __call__(
            self: _Ternary, dy: Any, x: Any, b: Any, c: Any, /, **kwargs: _AnyArray
        ) -> Any: ...

class Fused[**Rest, Returned](_FusedCall[Rest, Returned]):
    """A function from `fastact.fuse`. It accepts its body's arguments, and `out`."""

    __name__: str
    __wrapped__: Callable[..., Any]
    name: str
    grad: _FusedGrad[Rest]
    """f′(x), if f has one data argument, one output and no reduction."""
    value_and_grad: _FusedCall[Rest, tuple[Result, Result]]
    """f(x) and f′(x) in one pass, for the same functions as `grad`."""
    backward: _FusedBackward[Rest]
    """Given dy and the forward call's arguments, the gradients of the data or of those in `wrt`."""

class _UfuncOptions(TypedDict, total=False):
    where: Any
    dtype: DTypeLike | None
    casting: str
    order: str | None
    subok: bool
    signature: Any

class UfuncKeywords(_UfuncOptions, total=False):
    out: Any

class UfuncCall(Protocol):
    @overload
    def __call__(self, x: Masked, /, out: Any = None, **kwargs: Unpack[_UfuncOptions]) -> Any: ...
    @overload
    def __call__(self, x: Array, /, out: Any = None, **kwargs: Unpack[_UfuncOptions]) -> Result: ...
    @overload
    def __call__(self, x: Other, /, out: Any = None, **kwargs: Unpack[_UfuncOptions]) -> Any: ...
