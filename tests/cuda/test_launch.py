"""The planner calls the driver itself: no Python frames, the right context, checked statuses."""

import sys
from pathlib import Path

import numpy as np
import pytest

import fastact as fa
from benchmarks.layer_definitions import FUSED_FUNCTIONS

from ..support import assert_equal, random_normal

ALLOCATOR_FRAMES = {"allocate", "<lambda>"}  # the second is in `Allocator.get_byte_allocator`


def record_frames(call):
    """Return the names of the package's Python functions that a repeated call enters."""
    names = []

    def profile(frame, event, _):
        packages = {"fastact", "fastact_kernels"} & set(Path(frame.f_code.co_filename).parts[-5:])
        if event == "call" and packages and "tests" not in Path(frame.f_code.co_filename).parts:
            names.append(frame.f_code.co_name)

    call()
    sys.setprofile(profile)
    try:
        call()
    finally:
        sys.setprofile(None)
    return names


def test_call_enters_no_python_frame_except_to_allocate(gpu, cupy):
    if gpu:
        gpu.launch_hook = lambda *launch: None
    x, weight = cupy.asarray(random_normal((40, 64))), cupy.asarray(random_normal(64))
    long_row, labels = cupy.asarray(random_normal(400_000)), cupy.asarray(np.zeros(40, int))
    assert record_frames(lambda: fa.gelu(x, out=x)) == []
    assert record_frames(lambda: fa.softmax(x, scale=0.5, out=x)) == []
    assert record_frames(lambda: fa.swiglu(x, weight)) == ["allocate"]
    assert record_frames(lambda: fa.softmax_cross_entropy(x, labels)) == ["allocate"]
    assert set(record_frames(lambda: fa.softmax(long_row))) == ALLOCATOR_FRAMES
    backward = FUSED_FUNCTIONS["layer_norm"].backward
    assert set(record_frames(lambda: backward(x, x, weight, weight))) == ALLOCATOR_FRAMES


def test_a_tensor_is_read_without_a_frame(has_gpu):
    torch = pytest.importorskip("torch")
    x = torch.randn(40, 64, device="cuda" if has_gpu and torch.cuda.is_available() else "cpu")
    assert record_frames(lambda: fa.gelu(x, out=x)) == []
    assert record_frames(lambda: fa.softmax(x)) == []


def test_a_thread_without_a_context(gpu, cupy):
    from concurrent.futures import ThreadPoolExecutor

    values = random_normal(100)
    x = cupy.asarray(values)
    fa.linear(x, 2.0, out=x)
    if gpu:
        gpu.has_context = False
    with ThreadPoolExecutor(1) as pool:
        pool.submit(fa.linear, x, 2.0, out=x).result()
    assert not gpu or gpu.driver.context == 0
    cupy.cuda.Device().synchronize()
    assert_equal(cupy.asnumpy(x), 4 * values)


def test_a_failed_launch_raises_and_restores_the_context(emulator, cupy):
    with cupy.cuda.Device(1):
        x = cupy.asarray(random_normal(100))
    fa.relu(x)
    emulator.launch_hook = lambda *launch: 1 / 0
    with pytest.raises(RuntimeError, match=r"(?s)CUDA error 719: .*ZeroDivisionError"):
        fa.relu(x)
    assert emulator.driver.context == 1


def test_a_failed_compilation_raises_and_is_retried(emulator, cupy, monkeypatch):
    values = random_normal((3, 40))
    x = cupy.asarray(values)
    with monkeypatch.context() as patch:
        patch.setattr(cupy, "RawModule", lambda **_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            fa.softmax(x)
    np.testing.assert_allclose(cupy.asnumpy(fa.softmax(x)), fa.softmax(values), rtol=1e-6)
