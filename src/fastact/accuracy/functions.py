"""Map the name of a reference to the function that it checks."""

from functools import cache
from typing import Any

import numpy as np
from scipy import special

from .._fuse import fuse
from .._ops.lookup import get
from .references import BINARY_MATH, MATH


@cache
def get_function_under_test(name: str) -> Any:
    """Return a built-in activation, or a fused function that calls one NumPy or SciPy ufunc."""
    if name not in MATH | BINARY_MATH:
        return get(name)
    library, _, attribute = name.partition(".")
    ufunc = getattr({"np": np, "special": special}[library], attribute)
    body = (lambda x: ufunc(x)) if name in MATH else (lambda a, b: ufunc(a, b))
    body.__name__ = attribute
    return fuse(body)
