"""Loop fission changes no bit, on the fast path or a slow one."""

import numpy as np
import pytest

import fastact as fa
from fastact_kernels.cpu.codegen import fission
from fastact_kernels.llvm.jit import get_target

from ..support import assert_equal, random_normal


@pytest.mark.skipif(get_target().instruction_set != "AVX2", reason="only AVX2 uses fission")
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_staged_loops_match_a_single_loop(monkeypatch, without_kernel_cache, dtype):
    def body(x, y):
        return np.where(x > y, np.sin(x), y) * np.tanh(np.exp(x)) + np.log1p(y * y)

    dy, x, y = random_normal((3, 1111), dtype)
    x[[5, 600, 1100]] = 200, 60_000, np.inf  # an overflow, and a large argument of sin
    stage_counts, split = [], fission.split_into_stages

    def run(name, min_chain_length):
        def split_and_count(*args):
            stage_counts.append(len(stages := split(*args)))
            return stages

        monkeypatch.setattr(fission, "MIN_CHAIN_LENGTH", min_chain_length)
        monkeypatch.setattr(fission, "split_into_stages", split_and_count)
        body.__name__ = name  # so that the two do not share a kernel
        dx = x.copy()  # in place: a slow path reloads its inputs
        return fa.fuse(body).backward(dy, dx, y, out=(dx, None))

    for actual, expected in zip(run("staged", 24), run("single", 10**6), strict=True):
        assert_equal(actual, expected)
    assert stage_counts[0] > 2 and stage_counts[1:] == [1]
