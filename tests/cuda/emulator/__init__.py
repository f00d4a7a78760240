"""Two emulated GPUs behind CuPy's interface, so that the product's launch code runs unchanged.

Arrays are real `cupy.ndarray`s over host memory, and kernels are the generated source, compiled by
g++. The planner calls `_EmulatedDriver` as it would call NVIDIA's. It does not model speed, and
runs every kernel synchronously, whatever its stream.
"""

import contextlib
import ctypes
import math
import mmap
import time
import traceback
import weakref
from functools import cached_property, partial
from types import SimpleNamespace
from unittest import mock

import cupy
import numpy as np

from fastact._interop import cupy as cupy_arrays
from fastact_kernels.cuda import constants, device

from .compiler import KERNEL_SIGNATURE

# An H100's shared memory, but few multiprocessors, so that split rows have few parts.
_PROPERTIES = {"name": b"host emulator", "major": 9, "minor": 0, "totalGlobalMem": 2**33}
_PROPERTIES |= {"multiProcessorCount": 8, "sharedMemPerBlockOptin": 227 * 1024}
_THREADS_PER_MULTIPROCESSOR = 512
_LAUNCH_FAILED = 719
_ALIGNMENT = 512  # as in CuPy's pool
_MIN_MMAP_BYTES = 2**28  # larger allocations are mapped lazily


def _clear_device_caches():
    """Give arrays new dispatch tags, so that no call reuses a kernel of the previous GPU."""
    cupy_arrays._type_tags.clear()
    cupy_arrays._allocators.clear()


class KernelFaultError(Exception):
    """An error or undefined behaviour on a GPU. The caller gets its text in a RuntimeError."""


class Emulator:
    def __init__(self, compiler):
        self.compiler = compiler
        self.kernels, self.streams = {}, weakref.WeakValueDictionary()  # by handle
        self.current_device, self.current_stream = 0, _EmulatedStream(self)
        self._allocations = {}  # start → (stop, device)
        self.driver = _EmulatedDriver(self)

    @contextlib.contextmanager
    def install(self):
        """Mock every part of CuPy that needs a driver and that fastact or its tests use."""
        self.properties = dict(_PROPERTIES)
        self.has_context = True  # false for a thread that has not used CUDA
        self.compiled_sources, self.launches = [], []  # a launch is (kernel name, grid)
        self.max_block_count = None  # run only the last blocks of a grid, for huge arrays
        self.launch_hook = None  # if set, it is called instead of running a kernel
        runtime = {
            "driverGetVersion": lambda: 13000,
            "getDevice": lambda: self.current_device,
            "getDeviceCount": lambda: 2,
            "getDeviceProperties": lambda _: self.properties,
        }
        cuda = {
            "Device": lambda number=None: _EmulatedDevice(self, number),
            "Stream": lambda **_: _EmulatedStream(self),
            "Event": _EmulatedEvent,
            "get_current_stream": partial(getattr, self, "current_stream"),  # takes a device
            "get_elapsed_time": lambda start, stop: (stop.time - start.time) * 1e3,
        }
        driver = {
            "funcSetAttribute": lambda handle, *setting: self.kernels[handle].settings.add(setting),
            "occupancyMaxActiveBlocksPerMultiprocessor": lambda handle, threads, shared_bytes: (
                _THREADS_PER_MULTIPROCESSOR // threads
            ),
        }
        module = {"RawModule": self._create_module, "asarray": _upload, "asnumpy": _download}
        with (
            mock.patch.multiple(cupy.cuda.runtime, **runtime),
            mock.patch.multiple(cupy.cuda, **cuda),
            mock.patch.multiple(cupy.cuda.driver, **driver),
            mock.patch.multiple(cupy, **module),
            mock.patch.object(device, "load_driver", lambda: self.driver),
            cupy.cuda.using_allocator(self._allocate),
        ):
            _clear_device_caches()
            try:
                yield self
            finally:
                _clear_device_caches()

    def _allocate(self, size):
        if size < _MIN_MMAP_BYTES:
            memory = np.full(size + 2 * _ALIGNMENT, 0x7B, np.uint8)
        else:
            memory = np.frombuffer(mmap.mmap(-1, size + 2 * _ALIGNMENT), np.uint8)
        start = (memory.ctypes.data + _ALIGNMENT) & -_ALIGNMENT
        self._allocations[start] = start + size, self.current_device
        weakref.finalize(memory, self._allocations.pop, start)
        self.current_stream.retain_for_graph(memory)
        owned = cupy.cuda.UnownedMemory(start, size, memory, device_id=self.current_device)
        return cupy.cuda.MemoryPointer(owned, 0)

    def _create_module(self, *, code, options):
        self.compiled_sources.append(code)
        host_source = self.compiler.translate(code)
        return SimpleNamespace(get_function=partial(_EmulatedKernel, self, code, host_source))

    def run(self, kernel, params, grid, threads, shared_bytes):
        if self.launch_hook:
            self.launch_hook(kernel, params.tobytes(), grid, threads)
            return
        first = max(0, grid[0] - (self.max_block_count or grid[0]))
        live = reversed(self._allocations.copy().items())
        ranges = [(start, stop) for start, (stop, gpu) in live if gpu == kernel.device]
        ranges = np.array(ranges, np.int64)
        addresses = kernel.function_address, params.ctypes.data, ranges.ctypes.data
        launch = (ctypes.c_int64 * 10)(
            *addresses, len(ranges), first, *grid, threads, shared_bytes, kernel.cluster_size
        )
        if fault := self.compiler.run_grid(launch):
            raise KernelFaultError(f"{kernel.name}: {fault.decode()}")


class _EmulatedDriver:
    """The driver functions that the planner calls. A context is its device's number plus 1."""

    def __init__(self, emulator):
        self._emulator, self._pushed, self._message = emulator, [], b""
        word, pointer = ctypes.c_int64, ctypes.POINTER(ctypes.c_void_p)
        functions = {
            "cuCtxGetCurrent": (self._get_context, pointer),
            "cuCtxPushCurrent_v2": (lambda context: self._pushed.append(context) or 0, word),
            "cuCtxPopCurrent_v2": (lambda _: self._pushed.pop() and 0, word),
            "cuGetErrorString": (self._get_error_string, ctypes.c_int, pointer),
            "cuLaunchKernel": (self._launch, word, *[ctypes.c_uint] * 7, word, pointer, word),
        }
        for name, (function, *argument_types) in functions.items():
            setattr(self, name, ctypes.CFUNCTYPE(ctypes.c_int, *argument_types)(function))

    @property
    def context(self):
        emulator = self._emulator
        return [emulator.has_context * (emulator.current_device + 1), *self._pushed][-1]

    def _get_context(self, context):
        context[0] = self.context
        return 0

    def _get_error_string(self, status, text):
        text[0] = ctypes.cast(self._message, ctypes.c_void_p)
        return 0

    def _launch(self, handle, *arguments):
        """An exception cannot cross the planner, so it becomes an error status and its text."""
        *dimensions, shared_bytes, stream, params, extra = arguments
        try:
            kernel, stream = self._emulator.kernels[handle], self._emulator.streams[stream]
            if self.context != kernel.device + 1 or extra:
                raise KernelFaultError("the kernel's context is not current")
            kernel.launch(dimensions[:3], dimensions[3:], shared_bytes, stream, params[0])
        except Exception as error:
            self._message = (
                traceback.format_exc().encode()
                if not isinstance(error, KernelFaultError)
                else str(error).encode()
            )
            return _LAUNCH_FAILED
        return 0


class _EmulatedKernel:
    """Rejects the launches that a GPU would reject. g++ compiles it when it first runs."""

    def __init__(self, emulator, source, host_source, name):
        self._emulator, self.name = emulator, name
        self.source, self._host_source = source, host_source
        (signature,) = (m for m in KERNEL_SIGNATURE.finditer(source) if m["name"] == name)
        bound = signature["max_threads"]
        self._max_threads = int(getattr(constants, bound, bound))
        self.cluster_size = int(signature["cluster"] or 1)
        self.device, self.settings = emulator.current_device, set()
        self.max_dynamic_shared_size_bytes = 48 * 1024
        self.kernel = SimpleNamespace(ptr=id(self))
        emulator.kernels[id(self)] = self

    @cached_property
    def function_address(self):
        library = self._emulator.compiler.load_library(self._host_source)
        return ctypes.cast(library[self.name], ctypes.c_void_p).value

    def launch(self, grid, block, shared_bytes, stream, params_address):
        emulator, threads = self._emulator, block[0]
        max_shared_bytes = emulator.properties["sharedMemPerBlockOptin"]
        max_cluster_size = (
            1 if emulator.properties["major"] < 9 else 16 if (14, 1) in self.settings else 8
        )
        checks = {
            "invalid grid": 0 < grid[0] < 2**31 and 0 < grid[1] < 2**16 and grid[2] == 1,
            "invalid block": 0 < threads == math.prod(block) <= self._max_threads
            and threads % 32 == 0,
            "invalid cluster": grid[0] % self.cluster_size == 0
            and self.cluster_size <= max_cluster_size,
            "too much shared memory": shared_bytes
            <= min(self.max_dynamic_shared_size_bytes, max_shared_bytes),
        }
        for message, is_satisfied in checks.items():
            if not is_satisfied:
                raise KernelFaultError(f"{self.name}: {message}")
        # The launch code's buffer has this size, and the templates assert that their struct fits.
        params = ctypes.string_at(params_address, constants.MAX_PARAMS_BYTES)
        params = np.frombuffer(params, np.int64).copy()
        emulator.launches.append((self.name, tuple(grid[:2])))
        stream.enqueue(lambda: emulator.run(self, params, grid[:2], threads, shared_bytes))


class _CurrentContext:
    """A context that makes something the emulator's current device or stream."""

    def __init__(self, emulator, attribute, value):
        self._emulator, self._attribute, self._value = emulator, attribute, value

    def __enter__(self):
        self._previous = getattr(self._emulator, self._attribute)
        setattr(self._emulator, self._attribute, self._value)
        return self

    def __exit__(self, *_):
        setattr(self._emulator, self._attribute, self._previous)

    def synchronize(self):
        pass


class _EmulatedDevice(_CurrentContext):
    def __init__(self, emulator, number):
        self.id = emulator.current_device if number is None else number
        self.attributes = {"L2CacheSize": 2**20}
        super().__init__(emulator, "current_device", self.id)


class _EmulatedStream(_CurrentContext):
    def __init__(self, emulator):
        super().__init__(emulator, "current_stream", self)
        self._captured, self._retained, self.ptr = None, [], id(self)
        emulator.streams[self.ptr] = self

    def retain_for_graph(self, memory):
        """A graph may use its temporaries again, as CuPy's pool does not free them."""
        if self._captured is not None:
            self._retained.append(memory)

    def enqueue(self, work):
        if self._captured is None:
            work()
        else:
            self._captured.append(work)

    def begin_capture(self):
        self._captured = []

    def end_capture(self):
        captured, self._captured = self._captured, None
        return SimpleNamespace(launch=lambda stream=None: [work() for work in captured])


class _EmulatedEvent:
    def record(self, stream=None):
        self.time = time.perf_counter()

    def synchronize(self):
        pass


def _view_on_host(array):
    interface = {"version": 3, "data": (array.data.ptr, False), "typestr": f"|V{array.itemsize}"}
    interface |= {"shape": array.shape, "strides": array.strides}
    return np.asarray(SimpleNamespace(__array_interface__=interface)).view(array.dtype)


def _upload(values, dtype=None):
    if isinstance(values, cupy.ndarray) and dtype in (None, values.dtype):
        return values
    values = np.asarray(_download(values), dtype)
    array = cupy.empty(values.shape, values.dtype)
    _view_on_host(array)[...] = values
    return array


def _download(array):
    return _view_on_host(array).copy() if isinstance(array, cupy.ndarray) else np.asarray(array)
