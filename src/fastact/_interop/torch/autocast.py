"""Run a built-in in the dtype that `torch.autocast` gives the equivalent PyTorch operator."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._frontend.schema import OpSchema


def _select_dtype(schema: OpSchema, device: str) -> torch.dtype | None:
    definition = schema.definition
    if device in definition.autocast_to_16_bits and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    if device in definition.autocast_to_float32 and torch.is_autocast_enabled(device):
        return torch.float32
    return None


def call_with_autocast(
    run: Callable[[list[Any]], Any], schema: OpSchema, tensors: Sequence[Any], has_out: bool = False
) -> Any:
    """Call `run` on the converted tensors, with autocast disabled."""
    converts = schema.follows_autocast and not has_out
    dtype = _select_dtype(schema, tensors[0].device.type) if converts else None
    converted = [
        t.to(dtype) if dtype and t.is_floating_point() and t.dtype != torch.float64 else t
        for t in tensors
    ]
    with torch._C._DisableAutocast():
        return run(converted)
