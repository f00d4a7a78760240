"""Run tests written for NumPy arrays on the GPU path, by copying their arguments and results."""

import cupy
import numpy as np

import fastact


def _get_base(array):
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _view_bytes(base):
    return base.ravel("K").view(np.uint8)


class MirroredBuffers:
    """Copies of whole host buffers, in which views keep their offset, strides and aliasing."""

    def __init__(self):
        self._buffers, self._device_arrays = {}, {}

    def to_device(self, value):
        if isinstance(value, tuple):
            return tuple(map(self.to_device, value))
        if not isinstance(value, np.ndarray):
            return value
        if id(value) not in self._device_arrays:
            base = _get_base(value)
            if id(base) not in self._buffers:
                self._buffers[id(base)] = base, cupy.asarray(_view_bytes(base))
            offset = value.ctypes.data - base.ctypes.data if value.size else 0
            start = self._buffers[id(base)][1].data + offset
            strides = value.strides if value.size else None
            self._device_arrays[id(value)] = (
                value,
                cupy.ndarray(value.shape, value.dtype, start, strides),
            )
        return self._device_arrays[id(value)][1]

    def to_host(self, result):
        if isinstance(result, tuple):
            return tuple(map(self.to_host, result))
        assert isinstance(result, cupy.ndarray)
        for value, device_array in self._device_arrays.values():
            if device_array is result:
                return value
        data = cupy.asnumpy(cupy.ndarray(result.nbytes, np.uint8, result.data))
        return np.ndarray(result.shape, result.dtype, data, 0, result.strides)

    def write_back(self, out):
        """Copy `out` back to the host, and assert that no other buffer has changed."""
        outs = out if isinstance(out, tuple) else [out]
        written = {id(_get_base(array)) for array in outs if isinstance(array, np.ndarray)}
        for base, buffer in self._buffers.values():
            if id(base) in written:
                _view_bytes(base)[:] = cupy.asnumpy(buffer)
            else:
                assert np.array_equal(_view_bytes(base), cupy.asnumpy(buffer)), "an input changed"


class Mirror:
    """A proxy for the package or one of its functions, whose calls run on CuPy arrays."""

    def __init__(self, target=fastact):
        self._target = target

    def __getattr__(self, name):
        return Mirror(getattr(self._target, name))

    def get(self, name):
        return Mirror(fastact.get(name))

    def __call__(self, /, *args, **kwargs):
        buffers = MirroredBuffers()
        on_device = {name: buffers.to_device(value) for name, value in kwargs.items()}
        result = self._target(*buffers.to_device(args), **on_device)
        buffers.write_back(kwargs.get("out"))
        return buffers.to_host(result)
