"""Query GPUs and compile modules for them, through CuPy. Nothing here synchronizes the device."""

import ctypes
import sys
from functools import cache
from typing import Any, NamedTuple

from ..backend import Gpu
from .module_builder import CudaModule

COMPILER_OPTIONS = ("--std=c++17",)
MIN_COMPUTE_CAPABILITY = 7  # major version
_PORTABLE_CLUSTER_SIZE = 8
_DEFAULT_SHARED_BYTES = 48 * 1024
_ALLOW_LARGE_CLUSTERS = 14  # CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED


class DeviceLimits(NamedTuple):
    multiprocessor_count: int
    shared_bytes: int  # per block
    max_cluster_size: int


H100 = DeviceLimits(132, 227 * 1024, 16)


@cache
def _import_cupy() -> Any:
    import cupy  # lazily, so that source can be rendered without CuPy

    return cupy


@cache
def load_driver() -> Any:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def describe_current_gpu() -> str:
    """Return a line that describes the current GPU, or "none: " and the reason."""
    try:
        cupy = _import_cupy()
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
            return "none: CuPy is not installed (the extras cuda12 and cuda13 install it)"
        return f"none: CuPy fails to import ({_format_error(error)})"
    try:
        runtime = cupy.cuda.runtime
        if not runtime.driverGetVersion():
            return "none: no NVIDIA driver was found"
        count = runtime.getDeviceCount()  # raises if there is none
        gpu = runtime.getDeviceProperties(current := runtime.getDevice())
        return (
            f"{gpu['name'].decode()} (sm_{gpu['major']}{gpu['minor']}, "
            f"{gpu['totalGlobalMem'] / 2**30:.0f} GiB, device {current} of {count}, "
            f"CuPy {cupy.__version__})"
        )
    except Exception as error:
        return f"none: the driver reports no usable device ({_format_error(error)})"


def _format_error(error: Exception) -> str:
    return " ".join(str(error).replace("=", "").split())[:200]


def get_limits(device: int) -> DeviceLimits:
    properties = _import_cupy().cuda.runtime.getDeviceProperties(device)
    count, major = properties["multiProcessorCount"], properties["major"]
    # Clusters of 16 need the large multiprocessor groups of a whole data-centre GPU.
    is_data_center_gpu = major in (9, 10) and count >= 100
    portable_size = _PORTABLE_CLUSTER_SIZE if major >= 9 else 1
    max_cluster_size = 16 if is_data_center_gpu else portable_size
    return DeviceLimits(count, properties["sharedMemPerBlockOptin"], max_cluster_size)


def check_device_supported(device: int) -> None:
    runtime = _import_cupy().cuda.runtime
    properties = runtime.getDeviceProperties(device)
    if runtime.is_hip or properties["major"] < MIN_COMPUTE_CAPABILITY:
        found = "ROCm" if runtime.is_hip else f"sm_{properties['major']}{properties['minor']}"
        raise RuntimeError(
            f"fastact needs an NVIDIA GPU of sm_{MIN_COMPUTE_CAPABILITY}0 or later, "
            f"and device {device} is {properties['name'].decode()} ({found})"
        )


class LoadedKernel(NamedTuple):
    fields: dict[str, int]  # the values of a `driver.LoadedKernel`
    blocks_per_multiprocessor: int


class ModuleLoader:
    """Compiles modules for one GPU, and keeps them loaded."""

    def __init__(self, gpu: Gpu) -> None:
        self._device_index = gpu.index
        self._modules: dict[CudaModule, Any] = {}
        self._kernels: list[Any] = []

    def load_kernel(
        self, module: CudaModule, kernel_index: int, thread_count: int, shared_bytes: int = 0,
        cluster_size: int = 1,
    ) -> LoadedKernel:  # fmt: skip
        """Compile `module` if it is new, and configure one of its kernels for this launch shape."""
        cupy, context = _import_cupy(), ctypes.c_void_p()
        with cupy.cuda.Device(self._device_index):
            if module not in self._modules:
                self._modules[module] = cupy.RawModule(code=module.source, options=COMPILER_OPTIONS)
            kernel = self._modules[module].get_function(module.kernel_names[kernel_index])
            function, driver = kernel.kernel.ptr, cupy.cuda.driver
            if shared_bytes > _DEFAULT_SHARED_BYTES:
                kernel.max_dynamic_shared_size_bytes = get_limits(self._device_index).shared_bytes
            if cluster_size > _PORTABLE_CLUSTER_SIZE:
                driver.funcSetAttribute(function, _ALLOW_LARGE_CLUSTERS, 1)
            occupancy = driver.occupancyMaxActiveBlocksPerMultiprocessor(
                function, thread_count, shared_bytes
            )
            load_driver().cuCtxGetCurrent(ctypes.byref(context))
        self._kernels.append(kernel)
        fields = {"function": function, "context": context.value or 0}
        fields |= {"thread_count": thread_count, "shared_bytes": shared_bytes}
        return LoadedKernel(fields, occupancy)
