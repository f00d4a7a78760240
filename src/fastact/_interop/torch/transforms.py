"""Support for `torch.func`: the operator's vmap rule, and autograd under a transform."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastact_kernels.runtime.plan import OperandFlags

from ..._dispatch.validation import ValidatedCall
from ..._frontend.definition import Role
from .autograd import ReverseModeFunction, save_context
from .custom_op import LIBRARY, OPERATOR, call_operator
from .flat_call import FlatCall, as_tuple
from .placeholders import get_hints, infer_outputs, validate_call
from .serialization import decode_call


class FastactTransformFunction(ReverseModeFunction):
    """`torch.func.grad` does not accept an operator's own autograd rule."""

    generate_vmap_rule = True

    @staticmethod
    def forward(call: FlatCall, *tensors: Tensor) -> Any:
        return call_operator(call, tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        # Another level of a nested transform may need other gradients, so save every input.
        call, *tensors = inputs
        save_context(ctx, call, tensors, [False] * len(tensors), output)


def _add_batch_axis(
    call: FlatCall, sample: ValidatedCall, tensors: Sequence[Tensor]
) -> tuple[FlatCall, list[Tensor]]:
    """Shift `axis`, and pad each tensor with axes of length 1 so that the batch axes align."""
    ndim, axes = len(sample.shapes.broadcast_shape), sample.shapes.reduction_axes
    shifted: Any = axes[0] + 1 if len(axes) == 1 else tuple(axis + 1 for axis in axes)
    axis_names = call.function.schema.get_names_with_role(Role.AXIS)
    padded = []
    for name, tensor in zip(call.tensor_names, tensors, strict=True):
        is_squeezed = OperandFlags.SQUEEZED in sample.traced_op.operand_flags[name]
        missing_count = 1 + ndim - len(axes) * is_squeezed - tensor.ndim
        padded.append(tensor[(slice(None), *[None] * missing_count)])
    return call._replace(constants=call.constants | dict.fromkeys(axis_names, shifted)), padded


def _is_batch_of(batch: ValidatedCall, sample: ValidatedCall, size: int) -> bool:
    """Return whether the new first axis is an ordinary batch axis, which every output has."""
    shapes, sample_shapes = batch.shapes, sample.shapes
    pairs = zip(shapes.output_shapes, sample_shapes.output_shapes, strict=True)
    return (
        batch.traced_op.trace is sample.traced_op.trace
        and shapes.broadcast_shape == (size, *sample_shapes.broadcast_shape)
        and shapes.reduction_axes == tuple(axis + 1 for axis in sample_shapes.reduction_axes)
        and all(a[:1] == (size,) and math.prod(a[1:]) == math.prod(b) for a, b in pairs)
    )


def _run_batched(
    info: Any, in_dims: tuple[None, Any], text: str, tensors: list[Tensor]
) -> tuple[list[Tensor], list[int]]:
    """Make one call for the whole batch if that is equivalent, or else one for each sample."""
    call, size = decode_call(text, tensors).call, info.batch_size
    # Expanding every tensor gives each sample its own gradient of a shared weight.
    batches = [
        tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
        for tensor, dim in zip(tensors, in_dims[1], strict=True)
    ]
    samples = [batch.new_empty(batch.shape[1:], device="meta") for batch in batches]
    sample = validate_call(call, samples)
    batched_call, padded = _add_batch_axis(call, sample, batches)
    try:
        is_batchable = _is_batch_of(validate_call(batched_call, padded), sample, *get_hints([size]))
    except (TypeError, ValueError):
        is_batchable = False
    if is_batchable:
        results = as_tuple(call_operator(batched_call, padded))
        pairs = zip(results, infer_outputs(call, samples), strict=True)
        outputs = [result.reshape(size, *shape) for result, (shape, _) in pairs]
    elif size == 0:
        specs = infer_outputs(call, samples)
        outputs = [batches[0].new_empty(0, *shape, dtype=dtype) for shape, dtype in specs]
    else:
        per_sample = (OPERATOR(text, [batch[k] for batch in batches]) for k in range(size))
        outputs = [torch.stack(items) for items in zip(*per_sample, strict=True)]
    return outputs, [0] * len(outputs)


torch.library.register_vmap(OPERATOR, _run_batched, lib=LIBRARY)
