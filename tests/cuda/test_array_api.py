"""Array API arrays in GPU memory are computed there. Only a real GPU can run CuPy's DLPack code."""

import sys

import numpy as np

import fastact as fa


class GpuArray:
    """A minimal array API type over a CuPy array. This module is its namespace."""

    device = "gpu:0"

    def __init__(self, array):
        self.array, self.ndim = array, array.ndim

    def __array_namespace__(self):
        return sys.modules[__name__]

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


def from_dlpack(array, device):
    assert device == GpuArray.device
    return GpuArray(array)


def test_gpu_array_keeps_its_type(to_backend, cupy, has_gpu, monkeypatch):
    if not has_gpu:
        monkeypatch.setattr(cupy, "from_dlpack", lambda value: value.array)
    result = fa.relu(GpuArray(cupy.asarray(np.float32([-1, 2]))))
    assert (type(result), type(result.array)) == (GpuArray, cupy.ndarray)
    np.testing.assert_array_equal(cupy.asnumpy(result.array), [0, 2])
