"""The IR's primitive operations.

A new operation needs a member here, and an implementation in each back end. If `fuse` exposes it
outside a composite op, it also needs a rule in `autodiff.VJP_RULES`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from enum import Enum
from typing import Any

import numpy as np


def _mul_zero_absorbing(a: Any, b: Any, mask: Any) -> Any:
    return np.where(mask & (((a == 0) & (b == b)) | ((b == 0) & (a == a))), 0, a * b)


class Op(Enum):
    """A member is defined by its signature and, optionally, an equivalent NumPy function.

    The signature is "arguments:result", where f is a float, m a mask and * any number of floats.
    The NumPy function is used to fold constants, and to evaluate a user's function for
    `fastact accuracy`. "Payload" refers to `Node.payload`.
    """

    argument_types: str
    returns_mask: bool
    numpy_function: Any

    def __new__(cls, signature: str, numpy_function: Callable[..., Any] | None = None) -> Op:
        op = object.__new__(cls)
        op._value_ = len(cls.__members__)  # equal signatures must not make aliases
        op.argument_types, _, result_type = signature.partition(":")
        op.returns_mask, op.numpy_function = result_type == "m", numpy_function
        return op

    __hash__ = object.__hash__  # Enum's runs in Python, which slows graph construction

    def __str__(self) -> str:
        return self.name.lower()

    # Leaves. The payload is the input's label, or the number.
    INPUT = ":f"
    CONSTANT = ":f"

    # IEEE arithmetic, never contracted or reordered.
    ADD = "ff:f", operator.add
    SUB = "ff:f", operator.sub
    MUL = "ff:f", operator.mul
    DIV = "ff:f", operator.truediv
    FULL_DIV = "ff:f", operator.truediv  # never replaced by an approximate reciprocal
    FMA = "fff:f", lambda a, b, c: a * b + c  # always fused
    NEG = "f:f", operator.neg
    ABS = "f:f", abs
    COPYSIGN = "ff:f", np.copysign
    SQRT = "f:f", np.sqrt
    FLOOR = "f:f", np.floor
    CEIL = "f:f", np.ceil
    TRUNC = "f:f", np.trunc
    RINT = "f:f", np.rint
    # MIN and MAX propagate NaN in the first argument. The second is never NaN.
    MIN = "ff:f", lambda a, b: np.where(a > b, b, a)
    MAX = "ff:f", lambda a, b: np.where(a < b, b, a)
    MAX_IGNORING_NAN = "ff:f"  # ignores NaN in the second argument; the first is never NaN

    # Masks and selection.
    LT = "ff:m", operator.lt
    LE = "ff:m", operator.le
    EQ = "ff:m", operator.eq
    ISNAN = "f:m", np.isnan
    IS_NEGATIVE = "f:m", lambda a: a < 0
    AND = "mm:m", np.logical_and
    OR = "mm:m", np.logical_or
    NOT = "m:m", np.logical_not
    WHERE = "mff:f", np.where
    SELECT_UNLIKELY = "mff:f", np.where  # the true arm is computed behind an unlikely branch
    SELECT_IF_ONE = "fff:f"  # the second argument if the first, a scalar, is 1; else the third

    # On bit patterns. Shifts are logical, by the payload.
    SHIFT_LEFT = "f:f"
    SHIFT_RIGHT = "f:f"
    BIT_OR = "ff:f"
    BIT_AND = "ff:f"
    BIT_XOR = "ff:f"
    BITS_ADD = "ff:f"
    BITS_SUB = "ff:f"
    LEADING_INTEGER = "f:f"  # the most significant 32 bits, read as a signed integer

    LOOKUP = "f:f"  # indexes the payload, a tuple of numbers
    EXP2 = "f:f"  # approximate; requires `Precision.hardware_exp2`

    # Rows. The functions in graph.py that create these nodes document them.
    ROW_INDEX = ":f"
    VISIBLE_COUNT = ":f"
    ROW_MAX = "f:f"
    ROW_SUM = "f:f"
    CACHE = "f:f"
    ITERATE = "ff:f"  # this and the next are created by reduction_fixed_point.py
    FIXED_POINT = "ff:f"

    # Only before decomposition.
    CALL = "*:f"  # a function of a composite op; the payload names both
    DEFERRED = "*:f"  # the payload is a function that needs to know the precision
    CUSTOM_VJP = "*:f", lambda a, *_: a  # the payload is the backward rule
    ROW_LENGTH = "f:f"
    BATCH_SUM = "f:f"  # over all rows; see fastact/_dispatch/lowering/batch_sums.py
    MUL_ZERO_ABSORBING = "ffm:f", _mul_zero_absorbing  # 0·∞ is 0 where the mask is true
    BROADCAST_LIKE = "ff:f", lambda a, _: a  # broadcasts the first argument against the second

    # Only while `fuse` traces a body; see fastact/_frontend/chunking.py.
    SLICE = "f:f"  # the parts of the last axis that the payload selects
    CONCATENATE = "*:f"  # along the last axis; interleaved if the payload is 1

    # Created by the CPU back end.
    TABLE_ENTRY = "f:f"  # the payload's entry for a 16-bit input
    TABLE_CUBIC = "ff:f"  # the payload's cubic at a byte offset, evaluated at the second argument
    OUTLINED = "ff:f"  # the first argument, compiled as a separate function of the second
    LIBM_CALL = "f:f"  # the C library function that the payload names; for baselines

    # Created by the CPU back end for AVX-512; see cpu/codegen/avx512.py.
    REGISTER_LOOKUP = "f:f"
    FRACTION = "f:f"
    REMAINDER_HALF = "f:f"
    RECIPROCAL = "f:f"
    SCALE = "ff:f"
    LDEXP = "ff:f"
    CLAMP_MAGNITUDE = "ff:f"

    # Created by the CUDA back end; see cuda/templates/operations.cuh.
    APPROXIMATE_DIV = "ff:f"
    APPROXIMATE_DIV_BY_PARAMETER = "ff:f"
    REFINED_DIV = "ff:f"
    REFINE_QUOTIENT = "fff:f"
    SATURATING_FMA = "fff:f"


REDUCTIONS = (Op.ROW_MAX, Op.ROW_SUM)
