"""Every activation under pytest-benchmark: `pytest benchmarks -k float32`."""

import numpy as np
import pytest

import fastact as fa
from fastact.costs import calls, measure

ELEMENT_COUNT = 2**16


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float64"])
@pytest.mark.parametrize("mode", measure.FORMS)
@pytest.mark.parametrize("name", measure.list_functions())
def test_activation(benchmark, name, mode, dtype):
    fa.set_num_threads(1)
    call = calls.make_call(fa.get(name), calls.BufferPool(), mode, dtype, ELEMENT_COUNT)
    call()  # compiles
    benchmark.group = f"{dtype} {mode}"
    assert np.isfinite(benchmark(call)).all()
