"""tests/math/test_math.py, with the `api` of this directory; and NVRTC on the math
operations."""

import pytest

from fastact.accuracy.functions import get_function_under_test
from fastact.accuracy.ulp import DTYPES
from fastact_kernels.cuda import backend

from ..math.test_math import *  # noqa: F403
from .sass import NvrtcJob

# Between them, these two have every operation that only the math functions use.
SOURCES = [
    backend.render_source(get_function_under_test(name).dispatcher.get_default_program(dtype))
    for name in ("np.sin", "np.arcsinh")
    for dtype in DTYPES[2:]
]


@pytest.mark.parametrize("job", [NvrtcJob(tuple(SOURCES))], ids=["sm_90"])
def test_nvrtc_keeps_everything_in_registers(kernels):
    assert len(kernels) == 2 * len(SOURCES)
    assert not any(kernel.local_bytes for kernel in kernels.values())
