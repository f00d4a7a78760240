"""Read PyTorch tensors without copying them, and allocate outputs as tensors.

There are two readers. The native reader is generated code that the planner runs in every call. It
rejects any tensor that needs special handling, which sends the call to the slow path. There
`_read_tensor` converts the tensor or raises an error.
"""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from fastact_kernels.backend import Gpu
from fastact_kernels.ir.program import DType
from fastact_kernels.llvm import cpython_abi as cpython
from fastact_kernels.llvm.builder import Int
from fastact_kernels.llvm.cpython_abi import unbox_int
from fastact_kernels.locking import locked_cache
from fastact_kernels.runtime import dlpack
from fastact_kernels.runtime.array_reader import ReaderBuilder, compile_reader

from ..._frontend import arrays
from ..._frontend.arrays import Allocator, ArrayInfo
from . import modes
from .frames import skip_dynamo_frames

_DTYPES = "float16 bfloat16 float32 float64 bool int8 int16 int32 int64 uint8 uint16 uint32 uint64"
_EXCHANGE_TABLE = dlpack.ExchangeTable.from_class(torch.Tensor)
# Inductor allocates with this. It bypasses the dispatcher, which would dominate a small call.
_create_on_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]


class _TensorAllocator(Allocator):
    """Uses PyTorch's allocator, so that outputs can be resized and captured in CUDA graphs."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        if device.type == "cuda":
            get_stream = dlpack.create_stream_getter(_EXCHANGE_TABLE, device.index)
            self.gpu = Gpu(device.index, self.get_byte_allocator(), get_stream)
            skip_dynamo_frames(self.gpu.allocate)

    def get_output_allocator(self, dtype: DType) -> Callable[..., tuple[Any, int]]:
        create_allocator = partial(dlpack.create_output_allocator, _EXCHANGE_TABLE, dtype.itemsize)
        torch_dtype = getattr(torch, dtype.name)
        if self._device.type == "cpu":
            return create_allocator(_create_on_cpu, torch_dtype)
        with torch.inference_mode(False):
            prototype = torch.empty(0, dtype=torch_dtype, device=self._device)
        return create_allocator(prototype.new_empty_strided)

    def copy(self, array: Any) -> Any:
        return array.clone()


_get_allocator = cache(_TensorAllocator)


def _has_tangent(tensor: torch.Tensor) -> bool:
    return forward_ad.unpack_dual(tensor).tangent is not None  # type: ignore[no-untyped-call]


def _emit_rejections(reader: ReaderBuilder, is_overriding: bool) -> None:
    """Reject a negated view, and a call that `dispatch_tensor_call` must see."""
    builder, tensor = reader.builder, reader.array
    with builder.if_then(reader.get_attribute("requires_grad").equals(id(True))):
        reader.reject_if(reader.call_predicate(torch.is_grad_enabled))
    with builder.if_then(unbox_int(reader.get_attribute("_current_level", forward_ad)) >= 0):
        reader.reject_if(reader.call_predicate(_has_tangent, tensor))
    reader.reject_if(reader.call_predicate(torch.Tensor.is_neg, tensor))
    reader.reject_if(reader.call_predicate(modes.is_torchscript_tracing))
    if is_overriding:
        reader.reject_if(reader.call_predicate(modes.is_torch_function_enabled))
    with builder.if_then(reader.follows_autocast):
        reader.reject_if(reader.call_predicate(modes.is_any_autocast_enabled))
    dispatch_mode_count = unbox_int(reader.call(modes.count_dispatch_modes))
    function_mode_count = unbox_int(reader.call(modes.count_function_modes))
    with builder.if_then(dispatch_mode_count + function_mode_count > 0):
        reader.reject_if(reader.call_predicate(modes.is_observed))


def _emit_storage_end(reader: ReaderBuilder) -> Int:
    """Return the address after the tensor's storage, which FSDP shrinks in place."""
    storage = reader.call(torch.Tensor.untyped_storage, reader.array)
    start = unbox_int(reader.call(torch.UntypedStorage.data_ptr, storage))
    return start + unbox_int(reader.call(torch.UntypedStorage.nbytes, storage))


def _emit_read(reader: ReaderBuilder, is_overriding: bool) -> Int:
    _emit_rejections(reader, is_overriding)
    # This rejects the wrapped tensors of `torch.func`, which have no storage. Other tensors are
    # constants to a transform, but it would wrap an output that the dispatcher allocates.
    tag, is_on_gpu, byte_count = dlpack.emit_layout(_EXCHANGE_TABLE, reader)
    with reader.builder.if_then(is_on_gpu):
        reader.reject_if(reader.call_predicate(modes.is_transform_active))
    with reader.builder.if_then(byte_count > 0):
        reader.reject_if(reader.layout.start + byte_count > _emit_storage_end(reader))
    # Incrementing the version counter lets autograd detect that a saved tensor was overwritten.
    with reader.builder.if_then(reader.is_output):
        tensors = cpython.new_tuple(reader.builder, 1, lambda _: cpython.incref(reader.array))
        reader.call(torch._C._increment_version, reader.adopt_reference(tensors))
    return tag


@cache
def _get_native_reader(is_overriding: bool) -> int:
    """`is_overriding` is true for the classes that override `__torch_function__`."""
    return compile_reader(partial(_emit_read, is_overriding=is_overriding))


def _import_dependency(module: str, purpose: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise ImportError(f"{purpose}, which requires {module}; install {module}") from error


def get_numpy_dtype(argument: str, tensor: torch.Tensor) -> DType:
    """Raise unless the tensor is dense and real. `argument` names it in the message."""
    if hasattr(tensor, "to_local"):
        name = argument.rpartition(" ")[2]
        raise TypeError(f"{argument} is a DTensor; pass {name}.to_local()")
    name = str(tensor.dtype).removeprefix("torch.")
    if tensor.layout != torch.strided or tensor.is_nested or name not in _DTYPES.split():
        raise TypeError(
            f"{argument} must be a dense tensor of real numbers, "
            f"got {tensor.layout} and {tensor.dtype}"
        )
    if name == "bfloat16":
        _import_dependency("ml_dtypes", f"{argument} is a bfloat16 tensor")  # defines the name
    return np.dtype(name)


def reject_tangent(argument: str, tensor: torch.Tensor) -> None:
    if _has_tangent(tensor):
        raise TypeError(
            f"{argument} has a tangent, but fastact has no forward-mode derivatives; "
            "use reverse mode"
        )


def _validate_tensor(function_name: str, name: str, tensor: torch.Tensor) -> None:
    argument = f"{function_name}: {name}"
    if modes.is_intercepted(tensor) or modes.is_transform_active() or modes.is_observed():
        raise TypeError(
            f"{argument} is a tensor under a PyTorch mode or transform, so the data must be a "
            "tensor too; convert it with torch.as_tensor"
        )
    if tensor.requires_grad and torch.is_grad_enabled():
        raise TypeError(
            f"{argument} requires grad, but autograd cannot record this call; pass {name}.detach()"
        )
    reject_tangent(argument, tensor)
    if tensor.device.type not in ("cpu", "cuda"):
        raise TypeError(f"{argument} must be on the CPU or CUDA, got {tensor.device}")
    if not tensor._is_zerotensor():  # which has no storage, and is materialized when it is read
        _validate_storage(argument, tensor)
    if tensor.is_cuda:
        _import_dependency("cupy", f"{argument} is a CUDA tensor")


def _validate_storage(argument: str, tensor: torch.Tensor) -> None:
    try:
        tensor.untyped_storage().data_ptr()
    except (RuntimeError, NotImplementedError):
        raise TypeError(
            f"{argument} has no storage of its own, as with is_grads_batched=True or "
            "vectorize=True; use torch.func.vmap or torch.func.jacrev instead"
        ) from None
    last_index = sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
    required = (tensor.storage_offset() + last_index + 1) * tensor.itemsize
    if tensor.numel() and required > (available := tensor.untyped_storage().nbytes()):
        raise ValueError(
            f"{argument} needs a storage of {required} bytes, but its storage has {available}; "
            "restore the storage if it was resized or freed"
        )


def _read_tensor(function_name: str, name: str, value: torch.Tensor) -> ArrayInfo:
    """The slow path's reader."""
    dtype = get_numpy_dtype(f"{function_name}: {name}", value)
    _validate_tensor(function_name, name, value)
    tensor = value.clone() if value._is_zerotensor() else value.resolve_neg()
    shape, strides = tuple(tensor.shape), tuple(s * dtype.itemsize for s in tensor.stride())
    is_writeable = tensor is value and not arrays.has_internal_overlap(shape, strides)
    allocator = _get_allocator(tensor.device)
    return ArrayInfo(tensor, dtype, shape, strides, tensor.data_ptr(), allocator, is_writeable)


@locked_cache
def register_type(cls: type) -> None:
    if modes.overrides_torch_dispatch(cls):
        arrays.register_array_type(cls, _read_tensor, native_reader=0)
    else:
        native_reader = _get_native_reader(modes.overrides_torch_function(cls))
        arrays.register_array_type(cls, _read_tensor, native_reader)


skip_dynamo_frames(_has_tangent, modes.is_observed)
