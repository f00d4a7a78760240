"""xarray adapter: broadcasts operands by dimension name, and aligns them by coordinate.

`axis` may name dimensions. A Dataset is processed one variable at a time. `call.py` defines the
shape terms.
"""

# xarray is only partly annotated.
# mypy: disable-error-code="no-untyped-call"

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import xarray as xr

from fastact_kernels.ir.graph import toposort
from fastact_kernels.runtime.plan import OperandFlags

from ..._frontend.definition import Role
from ..._frontend.schema import OutputSpec
from .call import RESIZED, ContainerCall, Operands, drop_squeezed
from .labels import get_indexer, has_same_labels, reject_extra_labels, scatter_add

Dims = list[Hashable]


def _is_dim_name(axis: Any) -> bool:
    return not (axis is None or hasattr(axis, "__index__"))


def _resolve_axis(call: ContainerCall, axis: Any, dims: Dims) -> Any:
    """Replace each dimension name in `axis` by its index in `dims`."""
    if isinstance(axis, tuple | list):
        return tuple(_resolve_axis(call, item, dims) for item in axis)
    if not _is_dim_name(axis):
        return axis
    if axis not in dims:
        raise ValueError(f"{call.name}: dim must be one of {tuple(dims)}, got {axis!r}")
    return dims.index(axis)


def _collect_dims(arrays: Iterable[Any]) -> Dims:
    return list(dict.fromkeys(dim for array in arrays for dim in array.dims))


def _reindex(call: ContainerCall, name: str, array: Any, target: Any, skipped: Dims) -> Any:
    """Select the labels of `target` from `array`, along all dimensions that are not `skipped`."""
    for dim in array.dims:
        if dim not in skipped and dim in array.indexes and dim in target.indexes:
            indexer = get_indexer(call, name, array.indexes[dim], target.indexes[dim])
            array = array if indexer is None else array.isel({dim: indexer})
    return array


def _unwrap(call: ContainerCall, name: str, array: Any, dims: Dims) -> Any:
    """Return the array's data, transposed to `dims` and with length 1 on those that it omits."""
    if not set(array.dims) <= set(dims):
        raise ValueError(
            f"{call.name}: {name} must have dimensions among {tuple(dims)}, got {array.dims}"
        )
    return array.variable.set_dims(dims).data if array.ndim else array.data


def _unwrap_out(call: ContainerCall, out: Any, target: Any, dims: Dims, skipped: Dims) -> Any:
    """Return a view of `out` in the order of `dims`, after comparing its labels with `target`'s."""
    if isinstance(out, xr.Dataset):
        raise TypeError(f"{call.name}: out must be an array, got Dataset")
    if not isinstance(out, xr.DataArray | xr.Variable):
        return out
    if out.chunks is not None:
        raise TypeError(f"{call.name}: out cannot be backed by Dask; assign the result instead")
    if target is None:
        return out.data
    if set(out.dims) != set(dims):
        raise ValueError(f"{call.name}: out must have dimensions {tuple(dims)}, got {out.dims}")
    for dim, index in getattr(out, "indexes", {}).items():
        expected = target.indexes.get(dim, index)
        if dim in out.dims and dim not in skipped and not has_same_labels(index, expected):
            raise ValueError(
                f"{call.name}: out must have the result's labels along {dim!r}, starting with "
                f"{expected[:5].tolist()}; got {index[:5].tolist()}"
            )
    return out.load().transpose(*dims).data


def _join(call: ContainerCall, arrays: dict[str, Any]) -> dict[str, Any]:
    """Align the operands of an elementwise function as a ufunc does."""
    # `xr.align` matches MultiIndex levels by position, so give all arrays the first one's order.
    level_orders: dict[Hashable, Dims] = {}
    reordered = []
    for name, array in arrays.items():
        for dim in [dim for dim in array.dims if dim in array.indexes]:
            levels = list(array.indexes[dim].names)
            expected = level_orders.setdefault(dim, levels)
            if set(levels) != set(expected):
                raise ValueError(
                    f"{call.name}: {name} must have the index levels {expected}, got {levels}"
                )
            array = array if levels == expected else array.reorder_levels({dim: expected})
        reordered.append(array)
    try:
        joined = xr.align(*reordered, join=xr.get_options()["arithmetic_join"], copy=False)
    except ValueError as error:
        raise ValueError(f"{call.name}: {error}") from None
    return dict(zip(arrays, joined, strict=True))


class _DimensionAlignment:
    """Chooses a call's `dims` and coordinates (`target`), and maps operands and outputs to them."""

    def __init__(self, call: ContainerCall, labelled: dict[str, Any]) -> None:
        self.labelled, self.flags = labelled, call.operand_flags
        sources = {name: labelled[name] for name in call.label_sources if name in labelled}
        if (
            not call.is_elementwise
        ):  # a join would change the rows: align to the highest-rank operand
            sources = dict(sorted(sources.items(), key=lambda item: -item[1].ndim))
            last = next(iter(sources.values())).dims
            self.dims = [*(d for d in _collect_dims(sources.values()) if d not in last), *last]
        else:
            sources = _join(call, sources)
            self.dims = _collect_dims(sources.values())
        self.call = call = call.replace_axis(_resolve_axis(call, call.axis, self.dims))
        self.reduction_axes = call.get_resized_axes(len(self.dims))
        self.reduction_dims = [self.dims[axis] for axis in self.reduction_axes]
        target = next(iter(sources.values())).coords.to_dataset()
        for name, array in list(sources.items())[1:]:
            if not call.is_elementwise:
                for dim in array.indexes.keys() & target.indexes.keys() & set(self.reduction_dims):
                    reject_extra_labels(call, name, array.indexes[dim], target.indexes[dim])
                array = sources[name] = _reindex(call, name, array, target, [])
                array = array.drop_vars(array.xindexes.keys() & target.xindexes.keys())
            target = target.coords.merge(array.coords)
        self.sources, self.target = sources, target

    def _get_dims(self, flags: OperandFlags) -> Dims:
        return drop_squeezed(self.dims, self.reduction_axes, flags)

    def _get_resized_dims(self, flags: OperandFlags) -> Dims:
        return self.reduction_dims if flags & RESIZED else []

    def _get_output_dims(self, output: OutputSpec) -> tuple[Dims, Dims]:
        """Return the dimensions of the kernel's output, and the subset that the caller gets.

        The difference is the axes of length 1 that `_unwrap` inserted into the operands.
        """
        present, padded = set[Hashable](), set[Hashable]()
        for name in set(output.shape_sources) & self.call.operands.keys():
            dims = self._get_dims(self.flags[name])
            if name in self.labelled:
                present.update(self.labelled[name].dims)
                padded.update(dims if self.labelled[name].ndim else ())
            elif (ndim := self.call.get_view_ndim(name)) > len(dims):
                raise ValueError(
                    f"{self.call.name}: {name} has {ndim} unnamed axes, more than the dimensions "
                    f"{tuple(dims)}; pass it as a DataArray"
                )
            else:
                present.update(dims[len(dims) - ndim :])
        dims = self._get_dims(self.call.get_output_flags(output))
        return [d for d in dims if d in present | padded], [d for d in dims if d in present]

    def unwrap_operand(self, name: str) -> Any:
        flags, array = self.flags[name], self.sources.get(name)
        if array is None:
            skipped = self._get_resized_dims(flags)
            array = _reindex(self.call, name, self.labelled[name], self.target, skipped)
        return _unwrap(self.call, name, array, self._get_dims(flags))

    def unwrap_out(self, output: OutputSpec, out: Any) -> Any:
        """Return a view of `out` with the kernel's axes, or the operand's for a summed gradient."""
        if output.is_summed:
            operand = self.labelled.get(output.shape_sources[0])
            return _unwrap_out(self.call, out, operand, list(getattr(operand, "dims", ())), [])
        kernel_dims, dims = self._get_output_dims(output)
        skipped = self._get_resized_dims(self.call.get_output_flags(output))
        array = _unwrap_out(self.call, out, self.target, dims, skipped)
        if array is out or kernel_dims == dims:
            return array
        return array[tuple(slice(None) if dim in dims else None for dim in kernel_dims)]

    def wrap_output(self, output: OutputSpec, values: Any) -> Any:
        """Label `values`, with the name and `attrs` that a ufunc's result would have."""
        call, sources = self.call, self.sources
        if output.is_summed and output.shape_sources[0] not in self.labelled:
            return values
        kernel_dims, dims = self._get_output_dims(output)
        inserted_dims = [dim for dim in kernel_dims if dim not in dims]
        variable = xr.Variable(kernel_dims, values).squeeze(inserted_dims)
        if output.is_summed:
            return self._wrap_gradient(output.shape_sources[0], variable)
        lengths = self.target.sizes
        full_dims = {dim for dim, n in variable.sizes.items() if n != 1 or lengths.get(dim, 1) == 1}
        full_dims -= set(self._get_resized_dims(call.get_output_flags(output)))
        dropped = [n for n, coord in self.target.coords.items() if not set(coord.dims) <= full_dims]
        coords = self.target.drop_vars(dropped).coords
        first = sources.get(call.primary_input_name, next(iter(sources.values())))
        name = first.name if all(source.name == first.name for source in sources.values()) else None
        array = xr.DataArray(variable.data, coords, dims, name, first.attrs)
        has_only_variables = all(isinstance(call.operands[n], xr.Variable) for n in sources)
        return array.variable if has_only_variables else array

    def _wrap_gradient(self, name: str, variable: Any) -> Any:
        """Return the gradient with the operand's labels, and 0 where the call used no label."""
        operand = self.labelled[name]
        gradient = variable.transpose(*operand.dims).data
        aligned_dims = self.target.indexes.keys() - self._get_resized_dims(self.flags[name])
        for axis, dim in enumerate(operand.dims):
            if dim in operand.indexes and dim in aligned_dims:
                index, target = operand.indexes[dim], self.target.indexes[dim]
                indexer = get_indexer(self.call, name, index, target, allow_missing=True)
                if indexer is not None:
                    gradient = scatter_add(gradient, indexer, axis, len(index))
        return self.call.operands[name].copy(deep=False, data=gradient)


def _validate_positional_axes(
    call: ContainerCall, labelled: Operands, aligned: Operands, dims: Dims
) -> None:
    """Raise if the body's axis numbers or ndims would mean something else after alignment."""
    call.validate_labelled(labelled, aligned)
    op, arguments = call.traced_op, call.options | call.operands | aligned
    traces = op.trace, op.schema.trace(arguments).trace
    before, after = (
        (trace.shape_spec.reduction_axes, [(n.op, n.payload_key) for n in toposort(trace.results)])
        for trace in traces
    )
    for name, array in labelled.items():
        is_ordered = list(array.dims) == [dim for dim in dims if dim in array.dims]
        if not is_ordered or (before != after and 0 < array.ndim < len(dims)):
            raise TypeError(
                f"{call.name}: the body refers to axes by position, so {name} must have the "
                f"dimensions {tuple(dims)} in that order, got {array.dims}; transpose or "
                "broadcast it"
            )


def _apply_identity(call: ContainerCall, output: OutputSpec) -> Any:
    """Keep a variable that has no reduction dimension, like `Dataset.sum`. Its gradient is dy."""
    x = call.operands[call.primary_input_name]
    if not output.gradient_of or x.dtype.kind not in "biufV":
        return x
    if output.gradient_of != call.primary_input_name:
        return 0.0
    (name,) = call.traced_op.grad_output_names
    dy = call.operands[name]
    if isinstance(dy, xr.DataArray | xr.Variable):
        dy = _unwrap(call, name, _reindex(call, name, xr.DataArray(dy), x, []), list(x.dims))
    dy_shape = np.shape(dy)
    lengths = zip(dy_shape[::-1], x.shape[::-1], strict=False)
    if len(dy_shape) > x.ndim or any(length not in (1, expected) for length, expected in lengths):
        raise ValueError(f"{call.name}: {name} must broadcast to shape {x.shape}, got {dy_shape}")
    ones = xr.ones_like(x, float if x.dtype.kind in "biu" else x.dtype)
    return x.copy(deep=False, data=ones.data * dy)


def _apply_to_variable(call: ContainerCall, dataset: Any) -> tuple[Any, ...]:
    """Run `call` on a variable of `dataset`, along the dimensions in `axis` that it has."""
    axis, x = call.axis, call.operands[call.primary_input_name]
    # A variable is not its own loss, so with class labels a missing dimension must raise.
    has_class_labels = call.function.schema.get_names_with_role(Role.LABEL)
    if axis is None or not isinstance(dataset, xr.Dataset) or has_class_labels:
        return call.run()
    _resolve_axis(call, axis, list(dataset.sizes))  # raises for a name that no variable has
    requested = axis if isinstance(axis, tuple | list) else [axis]
    present = tuple(dim for dim in requested if not _is_dim_name(dim) or dim in x.dims)
    if len(present) == len(requested):
        return call.run()
    if present:
        return call.replace_axis(present).run()
    return tuple(_apply_identity(call, output) for output in call.traced_op.outputs)


def _apply_to_datasets(call: ContainerCall, datasets: dict[str, xr.Dataset]) -> list[Any]:
    """Run `call` for each variable that all the data Datasets have."""
    if any(out is not None for out in call.outs):
        raise TypeError(f"{call.name}: a Dataset does not support out; assign the result instead")
    first = datasets.get(call.primary_input_name, next(iter(datasets.values())))
    data_names = datasets.keys() & call.traced_op.get_names_with_role(Role.DATA)
    results = {}
    for key in (key for key in first.data_vars if all(key in datasets[n] for n in data_names)):
        if incomplete := [name for name, dataset in datasets.items() if key not in dataset]:
            raise ValueError(f"{call.name}: {incomplete[0]} must have the data's variable {key!r}")
        variable_call = call.replace_operands({name: datasets[name][key] for name in datasets})
        results[key] = _apply_to_variable(variable_call, call.operands[call.primary_input_name])
    unused_coords = first.drop_dims(_collect_dims(first.values())).coords
    return [
        xr.Dataset({key: results[key][k] for key in results}, unused_coords, first.attrs)
        for k in range(len(call.outs))
    ]


def apply(call: ContainerCall) -> Any:
    if datasets := {n: v for n, v in call.operands.items() if isinstance(v, xr.Dataset)}:
        return _apply_to_datasets(call, datasets)
    labelled = {
        name: value if isinstance(value, xr.DataArray) else xr.DataArray(value)
        for name, value in call.operands.items()
        if isinstance(value, xr.DataArray | xr.Variable)
    }
    call.validate_labelled(labelled)
    if not labelled.keys() & call.label_sources:  # the data has no names to align the others with
        outs = [_unwrap_out(call, out, None, [], []) for out in call.outs]
        return call.replace_operands({name: labelled[name].data for name in labelled}, outs).run()
    alignment, outputs = _DimensionAlignment(call, labelled), call.traced_op.outputs
    arrays = {name: alignment.unwrap_operand(name) for name in labelled}
    if call.traced_op.shape_spec.patterns:
        _validate_positional_axes(call, labelled, arrays, alignment.dims)
    outs = list(map(alignment.unwrap_out, outputs, call.outs))
    # The gradient of a labelled operand is reordered first, and assigned to `out` afterwards.
    direct_outs = [
        None if output.is_summed and output.shape_sources[0] in labelled else out
        for output, out in zip(outputs, outs, strict=True)
    ]
    unlabelled = alignment.call.replace_operands(arrays, direct_outs).run()
    results = list(map(alignment.wrap_output, outputs, unlabelled))
    assignments = [(out, results[k]) for k, out in enumerate(outs) if out is not direct_outs[k]]
    for out, result in assignments:  # validate all of them before the first assignment
        call.validate_out(out, result.shape, result.dtype, getattr(out, "dtype", None))
    for out, result in assignments:
        out[...] = result.data
    return results
