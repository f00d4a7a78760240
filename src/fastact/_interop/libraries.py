"""Identify other libraries' objects by their class, without importing those libraries."""

import sys
from collections.abc import Iterable
from functools import lru_cache
from importlib import import_module
from typing import Any

import numpy as np

from fastact_kernels.locking import locked_cache

# Library name → its module and class names. A container precedes the containers that it can wrap.
CONTAINER_LIBRARIES = {
    "xarray": ("xarray", ("DataArray", "Dataset", "Variable")),
    "pandas": ("pandas", ("Series", "DataFrame")),
    "dask": ("dask.array", ("Array",)),
    "matrix": ("numpy", ("matrix",)),
    "masked": ("numpy.ma", ("MaskedArray",)),
}
# Kernels read and write the memory of these arrays directly.
ARRAY_LIBRARIES = {"torch": ("torch", ("Tensor",)), "cupy": ("cupy", ("ndarray",))}
ARRAY_API = "array_api"  # stands for every other library that implements the array API standard
SCALAR_TYPES = frozenset({float, int, bool, str, type(None)})


@locked_cache
def load_adapter(name: str) -> Any:
    """Import a module of this package, named by its library or by its relative path."""
    path = f".containers.{name}" if name in CONTAINER_LIBRARIES else f".{name}"
    return import_module(path, __package__)


def _is_array_api_type(cls: type) -> bool:
    """A type that overrides `__array_ufunc__` may carry more than its values, such as units."""
    has_protocols = hasattr(cls, "__array_namespace__") and hasattr(cls, "__dlpack__")
    return has_protocols and getattr(cls, "__array_ufunc__", None) is None


@lru_cache(maxsize=256)
def _find_library(cls: type) -> str | None:
    for library, (module, names) in (CONTAINER_LIBRARIES | ARRAY_LIBRARIES).items():
        if issubclass(cls, tuple(getattr(sys.modules.get(module), name, ()) for name in names)):
            return library
    return ARRAY_API if _is_array_api_type(cls) else None


def get_library_name(value: object) -> str | None:
    """Return the name of the library whose adapter handles `value`, or None."""
    cls: type = type(value)
    return None if cls is np.ndarray else _find_library(cls)


def is_cupy(value: object) -> bool:
    return get_library_name(value) == "cupy"


def group_by_library(values: Iterable[Any]) -> dict[str, list[Any]]:
    """Group the values, and the items of tuples among them, that have an adapter."""
    groups: dict[str, list[Any]] = {}
    for value in values:
        for item in value if type(value) is tuple else (value,):
            if library := get_library_name(item):
                groups.setdefault(library, []).append(item)
    return groups
