"""`torch.ops.fastact.call`, the operator through which tracers and modes see every function.

Its arguments are a call's text (`serialization.py`) and tensors. An eager call bypasses it.
`transforms.py` adds its vmap rule.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .autocast import call_with_autocast
from .autograd import compute_gradients, save_context
from .flat_call import FlatCall, as_tuple
from .frames import skip_dynamo_frames
from .modes import thread_state
from .placeholders import get_hints, infer_outputs
from .serialization import decode_call, encode_call

LIBRARY = torch.library.Library("fastact", "DEF")  # type: ignore[no-untyped-call]
LIBRARY.define("call(str call, Tensor[] tensors) -> Tensor[]", tags=[torch.Tag.pt2_compliant_tag])  # type: ignore[no-untyped-call]
OPERATOR = torch.ops.fastact.call.default


def call_operator(call: FlatCall, tensors: Sequence[Tensor]) -> Any:
    """Return what `call.run(tensors)` would."""
    text = encode_call(call, tensors)
    outputs = OPERATOR(text, [*tensors])
    return tuple(outputs) if decode_call(text, tensors).is_tuple else outputs[0]


def _allocate_output(
    tensors: Sequence[Tensor], shape: Sequence[Any], dtype: torch.dtype, device: Any
) -> Tensor:
    """An output has the axis order of the first input of its shape. Compiled code relies on it."""
    source = next((t for t in tensors if get_hints(t.shape) == get_hints(shape)), None)
    if source is None or source.is_contiguous():
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.empty_like(source, dtype=dtype, device=device)


def _get_common_device(call: FlatCall, tensors: Sequence[Tensor]) -> torch.device:
    """A 0-d CPU tensor may accompany tensors on any device, as in PyTorch."""
    pairs = zip(call.tensor_names, tensors, strict=True)
    names = {t.device: name for name, t in pairs if t.ndim or t.device.type != "cpu"}
    if len(names) > 1:
        locations = " but ".join(f"{name} is on {device}" for device, name in names.items())
        raise TypeError(f"{call.function.name}: {locations}; move them to one device first")
    return next(iter(names), tensors[0].device)


def _create_fake_outputs(text: str, tensors: list[Tensor]) -> list[Tensor]:
    """PyTorch also runs this if any tensor is on the meta device, even beside real ones."""
    call = decode_call(text, tensors).call
    device = _get_common_device(call, tensors)
    return [_allocate_output(tensors, *output, device) for output in infer_outputs(call, tensors)]


def _conform_strides(output: Tensor, tensors: list[Tensor]) -> Tensor:
    """The planner nearly always chooses the strides of the fake output, so this rarely copies."""
    strides = _allocate_output(tensors, output.shape, output.dtype, "meta").stride()
    triples = zip(output.shape, output.stride(), strides, strict=True)
    if all(length == 1 or actual == expected for length, actual, expected in triples):
        return output
    return output.new_empty_strided(output.shape, strides).copy_(output)


def _run_kernels(text: str, tensors: list[Tensor]) -> list[Tensor]:
    was_in_operator, thread_state.is_in_operator = thread_state.is_in_operator, True
    try:
        outputs = as_tuple(decode_call(text, tensors).call.run(tensors))
    finally:
        thread_state.is_in_operator = was_in_operator
    if all(map(Tensor.is_contiguous, tensors)):
        return [*outputs]
    return [_conform_strides(output, tensors) for output in outputs]


def _run_with_autocast(text: str, tensors: list[Tensor]) -> Any:
    schema = decode_call(text, tensors).call.function.schema
    return call_with_autocast(lambda converted: OPERATOR(text, converted), schema, tensors)


def _save_context(ctx: Any, inputs: tuple[str, list[Tensor]], output: list[Tensor]) -> None:
    (call, is_tuple), tensors = decode_call(*inputs), inputs[1]
    needs_grad = [tensor.requires_grad for tensor in tensors]
    save_context(ctx, call, tensors, needs_grad, tuple(output) if is_tuple else output[0])


def _compute_gradients(ctx: Any, grad_outputs: list[Any]) -> tuple[None, list[Any]]:
    return None, compute_gradients(ctx, ctx.needs_input_grad[1], grad_outputs)


torch.library.impl("fastact::call", "default", _run_kernels, lib=LIBRARY)
torch.library.impl("fastact::call", "AutocastCPU", _run_with_autocast, lib=LIBRARY)
torch.library.impl("fastact::call", "AutocastCUDA", _run_with_autocast, lib=LIBRARY)
torch.library.register_fake(OPERATOR, _create_fake_outputs, lib=LIBRARY)
torch.library.register_autograd(
    OPERATOR, _compute_gradients, setup_context=_save_context, lib=LIBRARY
)
skip_dynamo_frames(_run_kernels, _run_with_autocast, _compute_gradients)
