"""Launch kernels from generated code, through the CUDA driver API.

On each call, the launch code summarizes the operands' layout as a *layout key*, an array of 64-bit
words. The key selects a kernel from the program's `KernelCache`, which compiles it on a miss.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from ..backend import Gpu
from ..ir.program import Program
from ..llvm import cpython_abi as cpython
from ..llvm.builder import I32, WORD_BYTES, Builder, Int, Variable, native_function
from ..llvm.float_mode import call_in_default_float_mode
from ..llvm.structs import Arena, Field, Int64Pointer, Struct
from ..locking import compiler_lock
from . import device
from .module_builder import get_max_axis_count

_LAUNCH_FAILED = b"cuLaunchKernel failed with CUDA error %zd: %s"


class LauncherState(Struct):
    """The run-time state of one program on one GPU."""

    kernels = Field()  # a `KernelCache`
    element_sizes = Field(Int64Pointer)
    scalar_count = Field()
    max_axis_count = Field()
    allocate = Field()  # `Gpu.allocate`
    get_stream = Field()  # `Gpu.get_stream`
    # Addresses of driver functions.
    cuCtxGetCurrent = Field()
    cuCtxPushCurrent_v2 = Field()
    cuCtxPopCurrent_v2 = Field()
    cuGetErrorString = Field()
    cuLaunchKernel = Field()


class LoadedKernel(Struct):
    function = Field()
    context = Field()
    thread_count = Field()
    shared_bytes = Field()


class KernelCache(dict[bytes, int]):
    """Maps a layout key to the address of a `LoadedKernel`. Only a miss enters a Python frame."""

    def __init__(self, build_kernel: Callable[[bytes], LoadedKernel]) -> None:
        self._build_kernel = build_kernel

    def __missing__(self, key: bytes) -> int:
        with compiler_lock():
            kernel = call_in_default_float_mode(partial(self._build_kernel, key))
            return self.setdefault(key, kernel.address)


def get_launcher_fields(
    program: Program, gpu: Gpu, arena: Arena, build_kernel: Callable[[bytes], LoadedKernel]
) -> dict[str, Any]:
    """Return the value of every field of `LauncherState`."""
    driver, names = device.load_driver(), [n for n in vars(LauncherState) if n.startswith("cu")]
    return {
        "kernels": arena.keep_alive(KernelCache(build_kernel)),
        "element_sizes": arena.new_array(operand.dtype.itemsize for operand in program.operands),
        "scalar_count": len(program.scalars),
        "max_axis_count": get_max_axis_count(program, has_many_axes=True),
        "allocate": arena.keep_alive(gpu.allocate),
        "get_stream": arena.keep_alive(gpu.get_stream),
        **{name: cpython.get_function_address(getattr(driver, name)) for name in names},
    }


def emit_kernel_lookup(launcher: LauncherState, key: Int64Pointer, word_count: Int) -> Int:
    """Return the `LoadedKernel`'s address. The generated function exits if compilation raises."""
    builder = word_count.builder
    byte_count = word_count * WORD_BYTES
    key_bytes = cpython.call(builder, "PyBytes_FromStringAndSize", key.address, byte_count)
    builder.return_if(key_bytes.equals(0), 1)
    address_object = cpython.call(builder, "PyObject_GetItem", launcher.kernels, key_bytes)
    cpython.decref(key_bytes)
    builder.return_if(address_object.equals(0), 1)
    return cpython.consume_int(address_object)


@native_function
def launch_kernel(
    builder: Builder, launcher_address: Int, kernel_address: Int, params: Int, grid_x: Int,
    grid_y: Int,
) -> Int:  # fmt: skip
    """Queue a kernel on the array library's current stream. Return 0, or 1 on an exception."""
    launcher, kernel = LauncherState(launcher_address), LoadedKernel(kernel_address)
    stream_object = cpython.call_object(launcher.get_stream, [])
    builder.return_if(stream_object.equals(0), 1)
    stream = Variable(builder, stream_object)
    with builder.if_then(~cpython.PyObject(stream_object).has_exact_type(int)):
        stream.set(cpython.get_attribute(stream_object, "ptr"))
        cpython.decref(stream_object)
        builder.return_if(stream.equals(0), 1)
    handle = cpython.consume_int(stream.get())

    def call_driver(function: Int, *arguments: Any) -> Int:
        return builder.to_int(builder.call(function, *arguments, returns=I32)).zero_extend()

    arguments, context, message = (Int64Pointer.alloca(builder, 1) for _ in range(3))
    arguments[0], context[0], message[0] = params, 0, 0
    # The launch blocks while the GPU's queue is full, and a host callback there may need the GIL.
    thread_state = cpython.call(builder, "PyEval_SaveThread")
    # Another device may be current, and a thread that has not used CUDA has no context.
    call_driver(launcher.cuCtxGetCurrent, context.address)
    switches_context, status = context[0].not_equals(kernel.context), Variable(builder, 0)
    with builder.if_then(switches_context):
        status.set(call_driver(launcher.cuCtxPushCurrent_v2, kernel.context))
    with builder.if_then(status.equals(0)):
        dimensions = grid_x, grid_y, 1, kernel.thread_count, 1, 1, kernel.shared_bytes
        launch = launcher.cuLaunchKernel
        status.set(call_driver(launch, kernel.function, *dimensions, handle, arguments.address, 0))
        with builder.if_then(switches_context):
            call_driver(launcher.cuCtxPopCurrent_v2, context.address)
    cpython.call(builder, "PyEval_RestoreThread", thread_state)
    with builder.if_then(status.not_equals(0), likely=False):
        call_driver(launcher.cuGetErrorString, status, message.address)
        text = builder.select(message[0].equals(0), cpython.get_bytes_symbol(b""), message[0])
        cpython.raise_formatted(builder, RuntimeError, _LAUNCH_FAILED, status, text)
    return status.not_equals(0).zero_extend()
