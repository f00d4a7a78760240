"""Align pandas indexes, for the pandas and xarray adapters. MultiIndex levels match by name.

`index` is an operand's index along one axis, and `target` is the index that it is aligned to.
`Index.equals`, `isin` and `get_indexer` ignore level names, so the levels are reordered first.
"""

from typing import Any

import numpy as np
import pandas as pd

from ..libraries import get_library_name
from .call import ContainerCall


def _select_levels(index: Any, target: Any) -> Any:
    """Return `target` with only the levels of `index`, in that order; None if they do not match."""
    names, target_names = list(index.names), list(target.names)
    if names == target_names or index.nlevels == target.nlevels == 1:
        return target
    if len(set(names)) == len(names) and all(target_names.count(name) == 1 for name in names):
        if len(names) == target.nlevels:
            return target.reorder_levels([target_names.index(name) for name in names])
        if None not in names:
            values = [target.get_level_values(name) for name in names]
            return pd.MultiIndex.from_arrays(values) if len(values) > 1 else values[0]
    # Renamed and unnamed levels match by position, unless a shared name contradicts that.
    has_moved_level = any(
        name is not None and name in target_names and target_names[k : k + 1] != [name]
        for k, name in enumerate(names)
    )
    # A flat Index of tuples can equal a MultiIndex.
    is_comparable = index.nlevels == target.nlevels or index.equals(target)
    return target if is_comparable and not has_moved_level else None


def has_same_labels(index: Any, target: Any) -> bool:
    keys = _select_levels(index, target)
    return keys is not None and keys.nlevels == target.nlevels and bool(index.equals(keys))


def get_indexer(
    call: ContainerCall, name: str, index: Any, target: Any, allow_missing: bool = False
) -> Any:
    """Return the position in `index` of each label of `target`, or None if they are already equal.

    A missing label is −1 if `allow_missing`, and otherwise an error about the operand `name`.
    If `index` has only some of the levels of `target`, it is broadcast along the others.
    """
    if (keys := _select_levels(index, target)) is None:
        raise ValueError(
            f"{call.name}: {name} must have index levels among {list(target.names)}, "
            f"got {list(index.names)}"
        )
    if index.equals(keys):
        return None
    if not allow_missing and len(missing := keys[~keys.isin(index)]):
        raise ValueError(
            f"{call.name}: {name} is missing the data's labels {missing[:5].tolist()}; "
            f"reindex {name} to the data"
        )
    if not index.is_unique:
        raise ValueError(
            f"{call.name}: {name} has duplicate labels {index[index.duplicated()][:5].tolist()}, "
            "so it cannot be aligned; make them unique, or use the data's labels in their order"
        )
    return index.get_indexer(keys)


def reject_extra_labels(call: ContainerCall, name: str, index: Any, target: Any) -> None:
    """Raise if alignment would drop data along a reduction axis, which would change the result."""
    if name in call.label_sources and len(index) > len(target):
        raise ValueError(
            f"{call.name}: {name} has {len(index)} labels along the reduction axis, but other "
            f"data has {len(target)}; select the same labels from both"
        )


def scatter_add(values: Any, indexer: Any, axis: int, length: int) -> Any:
    """Compute the gradient of `take(indexer, axis)`, on an axis of `length`. −1 is skipped."""
    if isinstance(values, np.ma.MaskedArray):
        mask = np.ma.getmaskarray(values)
        sums, any_masked, any_unmasked = (
            scatter_add(array, indexer, axis, length) for array in (values.filled(0), mask, ~mask)
        )
        return np.ma.MaskedArray(sums, any_masked & ~any_unmasked)
    if get_library_name(values) == "dask":
        lazy = values.rechunk({axis: -1})
        chunks = (*lazy.chunks[:axis], (length,), *lazy.chunks[axis + 1 :])
        return lazy.map_blocks(scatter_add, indexer, axis, length, chunks=chunks, meta=lazy._meta)
    shape = (*values.shape[:axis], length, *values.shape[axis + 1 :])
    sums, is_valid = np.zeros_like(values, float, shape=shape), indexer >= 0
    with np.errstate(all="ignore"):
        np.add.at(sums.swapaxes(0, axis), indexer[is_valid], values.swapaxes(0, axis)[is_valid])
        return sums.astype(values.dtype)
