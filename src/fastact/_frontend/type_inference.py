"""Type inference for traced values, by running NumPy on example values.

An *example value* has the class and dtype of a traced value: it is a one-element array, a NumPy
scalar or a Python number, always equal to 1. Running each operation on examples applies NumPy's
promotion rules without reimplementing them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastact_kernels.ir.program import DType

from .arrays import FLOAT64, PYTHON_NUMBERS, is_float, promote_dtypes


class OperandType(NamedTuple):
    cls: type  # a scalar's class, or np.ndarray for any array, tensor or container
    dtype: DType

    @classmethod
    def from_value(cls, value: Any, dtype: DType | None = None) -> OperandType:
        """Pass `dtype` if `value.dtype` is missing or is not a NumPy dtype."""
        if type(value) in PYTHON_NUMBERS or isinstance(value, np.generic):
            return cls(type(value), np.dtype(type(value)))
        dtype = getattr(value, "dtype", None) if dtype is None else dtype
        if isinstance(dtype, np.dtype) and (dtype.kind in "biu" or is_float(dtype)):
            return cls(np.ndarray, np.dtype(dtype.type))  # in native byte order
        return cls(np.ndarray, FLOAT64)

    def create_example(self) -> Any:
        return np.ones(1, self.dtype) if self.cls is np.ndarray else self.cls(1)


def get_dtype(example: Any) -> DType:
    return OperandType.from_value(example).dtype


def promote_data_types(data_types: Iterable[OperandType]) -> DType:
    """Return the output dtype for these data arguments. Python numbers are weakly typed."""
    return promote_dtypes([dtype for cls, dtype in data_types if cls not in PYTHON_NUMBERS])


def infer_example(function: Callable[..., Any], examples: Sequence[Any]) -> Any:
    """Return an example of `function`'s result, or raise what NumPy raises.

    Where NumPy has no rule for bfloat16, it is treated as float32.
    """
    with np.errstate(all="ignore"):
        try:
            result = function(*examples)
        except TypeError:
            result = function(*map(_widen_bfloat16, examples))
    if (dtype := np.asarray(result).dtype).kind in "Oc":
        raise TypeError(f"its result has dtype {dtype}, which is not real")
    return OperandType.from_value(result).create_example()


def _widen_bfloat16(value: Any) -> Any:
    is_bfloat16 = isinstance(value, np.ndarray | np.generic) and value.dtype.name == "bfloat16"
    return value.astype(np.float32) if is_bfloat16 else value
