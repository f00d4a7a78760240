"""Convert shapes and masks between an array and its view; see `runtime/plan.py` for that term."""

from typing import Any

import numpy as np

from fastact_kernels.runtime.plan import OperandFlags

from ..._frontend.arrays import Shape
from ..._frontend.shape_spec import View


def _list_new_axes(view: View) -> tuple[int, ...]:
    return tuple(~axis for axis in view.new_axes)


def merge_chunk_masks(mask: Any, view: View) -> Any:
    """Return a mask with the view's shape, which is True where that of any chunk is."""
    count = view.chunk_count or 1
    if view.is_indexed:
        mask = mask.any(-1)
    elif count > 1 and mask.shape[-1:] not in ((), (1,)):
        *batch_shape, length = mask.shape
        if OperandFlags.INTERLEAVED in view.flags:
            mask = mask.reshape(*batch_shape, length // count, count).any(-1)
        else:
            mask = mask.reshape(*batch_shape, count, length // count).any(-2)
    return np.expand_dims(mask, _list_new_axes(view))


def get_view_shape(shape: Shape, view: View) -> Shape:
    return tuple(merge_chunk_masks(np.broadcast_to(False, shape), view).shape)


def repeat_for_chunks(mask: Any, view: View) -> Any:
    """Convert a mask with the view's shape to the array's shape."""
    mask, count = np.squeeze(mask, _list_new_axes(view)), view.chunk_count or 1
    if view.is_indexed:
        return np.repeat(mask[..., None], count, -1)
    if count == 1:
        return mask
    is_interleaved = OperandFlags.INTERLEAVED in view.flags
    return np.repeat(mask, count, -1) if is_interleaved else np.tile(mask, count)
