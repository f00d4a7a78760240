"""The norms' bounds and hoisting, with the `api` and `to_backend` of this directory."""

from ..ir.test_hoisting import (  # noqa: F401
    hoist_in_small_gpu_calls,
    test_hoisting_does_not_change_the_bits,
)
from ..ops.test_normalization import test_error_bounds  # noqa: F401
