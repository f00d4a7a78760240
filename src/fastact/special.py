"""Drop-in replacements for the activations in `scipy.special`, with its signatures and defaults.

Calls fall back to SciPy, which is imported only then, for unsupported dtypes (complex, longdouble)
and unsupported containers (quantities, polars, subclasses).

>>> from fastact.special import softmax
>>> softmax(np.zeros((2, 2)))
array([[0.25, 0.25],
       [0.25, 0.25]])
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, Unpack, overload

import numpy as np

from ._dispatch.function import Function, LazyDocstring
from ._dispatch.native_callable import NativeCallable
from ._frontend.arrays import NUMBERS_AND_LISTS, PYTHON_NUMBERS, is_float
from ._frontend.definition import ArrayLike, TracerBase
from ._interop.libraries import ARRAY_API, get_library_name, load_adapter
from ._ops import sigmoidal
from ._ops import softmax as _softmax
from ._ops import special as _special

if TYPE_CHECKING:
    from ._types import Along, Array, Axes, Floats, Masked, Other, Result, UfuncCall, UfuncKeywords

__all__ = [
    "erf", "erfc", "expit", "log_expit", "log_softmax", "logit", "logsumexp", "ndtr", "softmax",
    "softplus",
]  # fmt: skip

# Types for which a ufunc returns a plain ndarray or scalar.
_PLAIN_TYPES = {*PYTHON_NUMBERS, list, tuple, np.ndarray, np.memmap, *np.sctypeDict.values()}


def _import_from_scipy(name: str) -> Any:
    try:
        import scipy.special
    except ImportError as error:
        raise ImportError(
            f"{name}: fastact does not support these arguments, and SciPy is not installed; "
            "install scipy, or pass real NumPy arrays"
        ) from error
    return getattr(scipy.special, name)


def _unwrap(x: ArrayLike) -> list[Any]:
    """Return the arrays that an xarray, masked or Dask container directly wraps."""
    match get_library_name(x):
        case "xarray" if hasattr(x, "data_vars"):
            return list(x.data_vars.values())
        case "xarray" | "masked":
            return [x.data]
        case "dask":
            return [x._meta]
    return []


def _is_library_class(cls: type) -> bool:
    """Whether a supported library defines the class, rather than a third party's subclass."""
    return cls.__module__.partition(".")[0] in ("numpy", "pandas", "xarray", "dask")


def _is_unsupported_type(x: ArrayLike, has_out: bool = False) -> bool:
    """Whether x is, or wraps, a type that customizes ufunc results and that has no adapter."""
    cls = type(x)
    if cls in _PLAIN_TYPES or isinstance(x, np.generic | TracerBase):
        return False
    if (library := get_library_name(x)) in ("torch", "cupy", ARRAY_API):
        return False
    if library and _is_library_class(cls):
        return any(_is_unsupported_type(array, has_out) for array in _unwrap(x))
    default = np.ndarray.__array_ufunc__
    overrides_ufuncs = getattr(cls, "__array_ufunc__", default) is not default
    return overrides_ufuncs or (not has_out and hasattr(x, "__array_wrap__"))


def _list_dtypes(x: ArrayLike) -> list[Any]:
    if arrays := _unwrap(x):
        return [dtype for array in arrays for dtype in _list_dtypes(array)]
    if get_library_name(x) == "pandas" and x.ndim == 2:
        return list(x.dtypes)
    return [x.dtype if hasattr(x, "dtype") else np.asarray(x).dtype]


def _has_unsupported_dtype(x: ArrayLike) -> bool:
    """Whether x is complex or longdouble, or has a pandas dtype that is not a nullable number."""
    dtypes = [getattr(dtype, "numpy_dtype", dtype) for dtype in _list_dtypes(x)]
    return any(
        dtype.char in "gFDG" if isinstance(dtype, np.dtype) else get_library_name(x) == "pandas"
        for dtype in dtypes
    )


def _call_with_fallback(
    name: str, function: Callable[..., Any], x: ArrayLike, **options: Any
) -> Any:
    if not _is_unsupported_type(x):
        try:
            return function(x, **options)
        except TypeError:
            if not _has_unsupported_dtype(x):
                raise
    return _import_from_scipy(name)(x, **options)


def _needs_scipy(x: ArrayLike, out: Any, where: Any, dtype: Any) -> bool:
    """Whether only a real ufunc can handle this combination of arguments."""
    has_unsupported_type = any(_is_unsupported_type(a, out is not None) for a in (x, out, where))
    if has_unsupported_type or _has_unsupported_dtype(x):
        return True
    if dtype is not None:  # casting would lose a tensor's type or a nullable dtype
        has_numpy_dtypes = all(isinstance(d, np.dtype) for d in _list_dtypes(x))
        if not (has_numpy_dtypes and is_float(np.dtype(dtype))):
            return True
    library = get_library_name(x)
    if where is True and isinstance(out, np.ndarray) and library in ("pandas", "xarray"):
        return True  # SciPy returns `out` wrapped in the labels of x
    # Broadcasting a container against `where` would convert it to an ndarray.
    return out is None and library is not None and _broadcast_with(x, where) is not x


def _call_with_keywords(name: str, function: Any, x: ArrayLike, out: Any, kwargs: Any) -> Any:
    """Emulate the ufunc keywords `out`, `where` and `dtype`."""
    if isinstance(out, tuple) and len(out) == 1:
        (out,) = out
    where, dtype = kwargs.get("where", True), kwargs.get("dtype")
    if kwargs.keys() - {"where", "dtype"} or _needs_scipy(x, out, where, dtype):
        return _import_from_scipy(name)(x, **kwargs | ({} if out is None else {"out": out}))
    if dtype is not None:
        x = x.astype(dtype) if hasattr(x, "astype") else np.asarray(x, dtype)
    if out is None:  # a ufunc would leave entries outside `where` uninitialized
        return function(_broadcast_with(x, where))
    matches_input = get_library_name(x) == get_library_name(out) and all(
        getattr(x, key, None) == getattr(out, key, None) for key in ("shape", "dtype")
    )
    if not isinstance(out, np.ndarray) or (where is True and matches_input and is_float(out.dtype)):
        if where is not True:
            raise TypeError(f"{name}: where needs a NumPy array as out, got {type(out).__name__}")
        return function(x, out=out)
    # Unlike fastact, a ufunc accepts an `out` that is larger or has another precision.
    result = function(x)
    try:
        np.copyto(out, result, where=where)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name}: out must match the result's shape and dtype: {error}") from None
    if get_library_name(out) == "masked":
        out.mask = np.where(where, np.ma.getmaskarray(result), np.ma.getmaskarray(out))  # type: ignore[attr-defined]
    return out


def _broadcast_with(x: ArrayLike, where: ArrayLike) -> ArrayLike:
    if where is True:
        return x
    shape = np.broadcast_shapes(np.shape(x), np.shape(where))
    return x if shape == np.shape(x) else np.broadcast_to(x, shape)


def _build_docstring(ufunc: _Ufunc) -> str:
    from ._frontend.docstrings import describe_error, wrap_text

    paragraphs = [
        f"{ufunc.__name__}(x, /, out=None, **kwargs)",
        f"{ufunc._formula}, with a ufunc's keywords, such as `where` and `dtype`.",
        f"Error: {describe_error(ufunc._function.schema.definition)}",
    ]
    return "\n\n".join(map(wrap_text, paragraphs))


class _Ufunc(NativeCallable[...]):
    # Wraps an activation in the ufunc calling convention. It passes `isinstance(f, np.ufunc)`, so
    # that pandas' `apply` calls it once per column instead of once per element.
    __doc__: Any = LazyDocstring(_build_docstring)
    __slots__ = ("__dict__",)
    nin, nout, nargs, signature, identity = 1, 1, 2, None, None
    types = ("e->e", "f->f", "d->d", "g->g")
    ntypes = len(types)
    __call__: UfuncCall

    def __init__(self, name: str, function: Function[...], formula: str) -> None:
        self.__name__ = self.__qualname__ = name
        self._function, self._formula, self._call = function, formula, self._call_slow_path

    def _call_in_dynamo(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        torch = sys.modules["torch"]
        if len(args) == 1 and not kwargs and isinstance(args[0], torch.Tensor):
            return self._function(*args)
        return torch.compiler.disable(self._call)(*args, **kwargs)

    def _call_slow_path(self, x: ArrayLike, /, out: ArrayLike = None, **kwargs: Any) -> Any:
        if out is not None or kwargs:
            return _call_with_keywords(self.__name__, self._function, x, out, kwargs)
        if type(x) in _PLAIN_TYPES and self._call == self._call_slow_path:
            entry = self._function.dispatcher.entry
            self._set_fast_path(entry.create_unary_call(NUMBERS_AND_LISTS, self._call_slow_path))
        elif get_library_name(x) == "pandas" and _is_library_class(type(x)):
            result = load_adapter("pandas").map_elementwise(self._function, x)
            if result is not None:
                return result
        return _call_with_fallback(self.__name__, self._function, x)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.ufunc

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._call_slow_path)

    def __reduce__(self) -> str:
        return self.__name__

    def __repr__(self) -> str:
        return f"<fastact.special.{self.__name__}>"


def _strip_labels(x: ArrayLike) -> ArrayLike:
    """Convert to an ndarray, because callers of SciPy's softmax family expect one back."""
    library = get_library_name(x)
    if library == "masked":  # keep the mask even for a subclass; SciPy would ignore it
        return np.ma.MaskedArray(np.asarray(x), np.ma.getmask(x)) if _is_unsupported_type(x) else x
    return np.asarray(x) if library in ("pandas", "xarray", "matrix") else x


# The string after each assignment is for editors, which cannot see a generated docstring.
expit = _Ufunc("expit", sigmoidal.sigmoid, "1/(1 + e⁻ˣ)")
"""The logistic function, called like SciPy's ufunc."""
log_expit = _Ufunc("log_expit", sigmoidal.log_sigmoid, "log(expit(x))")
"""The logarithm of the logistic function, called like SciPy's ufunc."""
logit = _Ufunc("logit", _special.logit, "log(x/(1 − x)), the inverse of expit")
"""The log-odds, called like SciPy's ufunc."""
erf = _Ufunc("erf", _special.erf, "The error function")
"""The error function, called like SciPy's ufunc."""
erfc = _Ufunc("erfc", _special.erfc, "1 − erf(x), accurate for large x")
"""The complementary error function, called like SciPy's ufunc."""
ndtr = _Ufunc("ndtr", _special.ndtr, "The standard normal CDF")
"""The standard normal CDF, called like SciPy's ufunc."""
_softplus = _Ufunc("softplus", sigmoidal.softplus, "log(1 + eˣ)")


@overload
def softplus(x: Masked, **kwargs: Unpack[UfuncKeywords]) -> Any: ...
@overload
def softplus(x: Array, **kwargs: Unpack[UfuncKeywords]) -> Result: ...
@overload
def softplus(x: Other, **kwargs: Unpack[UfuncKeywords]) -> Any: ...
def softplus(x: ArrayLike, **kwargs: Any) -> Any:
    """log(1 + eˣ), with a ufunc's keywords, such as `out`, `where` and `dtype`.

    It has the error bound of `fastact.softplus`.
    """
    return _softplus(x, **kwargs)


@overload
def softmax(x: Floats, axis: Axes = None) -> Floats: ...
@overload
def softmax(x: Array, axis: Axes = None) -> Result: ...
@overload
def softmax(x: Other, axis: Axes = None) -> Any: ...
def softmax(x: ArrayLike, axis: Axes = None) -> Any:
    """eˣ/Σ eˣ. Unlike `fastact.softmax`, it sums over the whole array by default.

    It has the error bound of `fastact.softmax`.
    """
    return _call_with_fallback("softmax", _softmax.softmax, _strip_labels(x), axis=axis)


@overload
def log_softmax(x: Floats, axis: Axes = None) -> Floats: ...
@overload
def log_softmax(x: Array, axis: Axes = None) -> Result: ...
@overload
def log_softmax(x: Other, axis: Axes = None) -> Any: ...
def log_softmax(x: ArrayLike, axis: Axes = None) -> Any:
    """x − log Σ eˣ, over the whole array by default, with the bound of `fastact.log_softmax`."""
    return _call_with_fallback("log_softmax", _softmax.log_softmax, _strip_labels(x), axis=axis)


@overload
def logsumexp(
    a: Masked, axis: Axes = None, b: Any = None, keepdims: bool = False, return_sign: bool = False
) -> Any: ...
@overload
def logsumexp(
    a: Array, axis: Along, b: Any = None, keepdims: bool = False,
    return_sign: Literal[False] = False,
) -> Result: ...  # fmt: skip
@overload
def logsumexp(
    a: Other, axis: Axes = None, b: Any = None, keepdims: bool = False, return_sign: bool = False
) -> Any: ...
def logsumexp(
    a: ArrayLike, axis: Any = None, b: ArrayLike = None, keepdims: bool = False,
    return_sign: bool = False,
) -> Any:  # fmt: skip
    """log Σ b·eᵃ, over the whole array by default. Without b, it is `fastact.logsumexp`.

    With `return_sign` it returns the logarithm of the sum's magnitude, and the sum's sign.
    """
    x, weights = _strip_labels(a), 1.0 if b is None else _strip_labels(b)
    if not (_is_unsupported_type(x) or _is_unsupported_type(weights)):
        if keepdims and _is_scalar(x) and _is_scalar(weights):
            x = np.reshape(x, 1)
        try:
            if b is None and not return_sign:
                return _softmax.logsumexp(x, axis, keepdims)
            return _weighted_logsumexp(x, weights, axis, bool(keepdims), return_sign)
        except TypeError:
            if not (_has_unsupported_dtype(x) or _has_unsupported_dtype(weights)):
                raise
    return _import_from_scipy("logsumexp")(a, axis, b, keepdims, return_sign)


def _is_scalar(x: ArrayLike) -> bool:
    if isinstance(x, TracerBase):
        return False
    return (x.ndim if hasattr(x, "ndim") else np.ndim(x)) == 0  # Dynamo cannot trace np.ndim


def _weighted_logsumexp(a: Any, b: Any, axis: Any, keepdims: bool, return_sign: bool) -> Any:
    if "masked" in (get_library_name(a), get_library_name(b)):  # masked entries get weight 0
        is_masked = np.ma.getmaskarray(a) | np.ma.getmaskarray(b)
        a, b = np.asarray(a), b if type(b) in PYTHON_NUMBERS else np.asarray(b)
        b = np.where(is_masked, np.result_type(a, b).type(0), b)
    elif type(a) in PYTHON_NUMBERS and type(b) in PYTHON_NUMBERS:
        a = np.float64(a)
    if not return_sign:
        return _special.logsumexp(a, b, axis, keepdims)
    parts = "log of magnitude", "sign"
    return tuple(_special.logsumexp(a, b, axis, keepdims, part) for part in parts)
