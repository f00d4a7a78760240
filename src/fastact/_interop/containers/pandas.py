"""pandas adapter: aligns Series and DataFrames by label, and labels the outputs.

Nullable and Arrow columns are passed on as masked arrays. `call.py` defines the shape terms.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from fastact_kernels.runtime.plan import OperandFlags

from ..._frontend.schema import OutputSpec
from .call import RESIZED, ContainerCall, drop_squeezed, is_python_number
from .labels import get_indexer, has_same_labels, reject_extra_labels, scatter_add

Labelled = pd.Series | pd.DataFrame
_REAL_TYPECODES = "?efd" + np.typecodes["AllInteger"]
_AXIS_NUMBERS = {"index": 0, "columns": 1}


def _get_dtypes(value: Any) -> list[Any]:
    return list(value.dtypes) if value.ndim == 2 else [value.dtype]


def map_elementwise(function: Callable[..., Any], value: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Fast path for an elementwise function of one array, which needs no alignment.

    Return None unless all columns of `value` have the same real NumPy dtype.
    """
    # `DataFrame.dtypes` alone is as slow as a whole ufunc call.
    dtypes = {block.dtype for block in value._mgr.blocks}
    dtype = dtypes.pop() if len(dtypes) == 1 else None
    if not (isinstance(dtype, np.dtype) and dtype.char in _REAL_TYPECODES):
        return None
    result = function(value.values, *args, **kwargs)
    if result.ndim == 1:
        return pd.Series(result, value.index, copy=False).__finalize__(value)
    return pd.DataFrame(result, value.index, value.columns, copy=False).__finalize__(value)


def _get_numpy_dtype(dtype: Any) -> Any:
    """Convert only pandas' own extension dtypes: another library's may carry a unit."""
    is_pandas = type(dtype).__module__.startswith("pandas")
    return getattr(dtype, "numpy_dtype", dtype) if is_pandas else dtype


def _unwrap(call: ContainerCall, name: str) -> Any:
    """Return an operand as a NumPy array, which is masked if any column is nullable."""
    value = call.operands[name]
    dtypes = set(_get_dtypes(value))
    numpy_dtypes = [_get_numpy_dtype(dtype) for dtype in dtypes]
    for dtype in numpy_dtypes:
        if not (isinstance(dtype, np.dtype) and dtype.kind in "biufV"):
            raise TypeError(f"{call.name}: {name} must have a dense real dtype, got {dtype}")
    common = np.result_type(*numpy_dtypes) if numpy_dtypes else np.dtype(float)
    if all(isinstance(dtype, np.dtype) for dtype in dtypes):
        return value.to_numpy(common)
    is_na = value.isna().to_numpy(bool)
    if value.ndim == 2:  # NaN in a non-nullable column is a value, not NA
        is_na = is_na & [not isinstance(dtype, np.dtype) for dtype in value.dtypes]
    values = value.to_numpy(common, na_value=np.nan if common.kind == "f" else common.type(0))
    return np.ma.MaskedArray(values, is_na)


def _build_nullable_columns(values: Any, sources: tuple[Any, ...]) -> list[Any]:
    """Convert a masked array's columns, to Arrow arrays if any column of `sources` is one."""
    if any(isinstance(dtype, pd.ArrowDtype) for s in sources for dtype in _get_dtypes(s)):
        import pyarrow

        def build(data: Any, mask: Any) -> Any:
            return pd.arrays.ArrowExtensionArray(pyarrow.array(data, mask=mask))
    else:
        build = pd.arrays.FloatingArray  # which has no 16-bit dtype
        values = values.astype(np.promote_types(values.dtype, np.float32), copy=False)
    return [build(column.data, np.ma.getmaskarray(column)) for column in np.atleast_2d(values.T)]


def _wrap(values: Any, indexes: list[Any], name: Any, *sources: Any) -> Any:
    """Return a Series or DataFrame, if `values` is a NumPy array with an axis for each index."""
    if values is np.ma.masked:
        return pd.NA
    if not (indexes and isinstance(values, np.ndarray) and values.ndim == len(indexes)):
        return values
    if isinstance(values, np.ma.MaskedArray):
        columns = _build_nullable_columns(values, sources)
        if len(indexes) == 2:
            return pd.DataFrame(dict(enumerate(columns)), indexes[0]).set_axis(indexes[1], axis=1)
        values = columns[0]
    if len(indexes) == 2:
        return pd.DataFrame(values, *indexes, copy=False)
    return pd.Series(values, indexes[0], name=name, copy=False)


def _join_indexes(call: ContainerCall, operands: list[Any]) -> list[Any]:
    """Outer-join each axis as pandas arithmetic does: a Series aligns with the columns."""
    indexes = []
    for axis in range(-max(operand.ndim for operand in operands), 0):
        joined, *others = (operand.axes[axis] for operand in operands if operand.ndim >= -axis)
        for index in others:
            try:
                if not has_same_labels(index, joined):
                    joined = joined.join(index, how="outer")
            except ValueError as error:
                raise ValueError(f"{call.name}: {error}") from None
        indexes.append(joined)
    return indexes


def _take_or_fill(array: Any, indexer: Any, axis: int) -> Any:
    """Like `array.take`, but −1 selects NaN, or a masked entry in a masked array.

    `reindex` would widen float32 on pandas 2, and convert booleans to objects.
    """
    if (indexer < 0).any():
        fill_shape = (*array.shape[:axis], 1, *array.shape[axis + 1 :])
        if isinstance(array, np.ma.MaskedArray):
            fill = np.ma.MaskedArray(np.zeros(fill_shape, array.dtype), True)
            array = np.ma.concatenate([array, fill], axis)
        else:
            dtype = float if array.dtype.kind in "biu" else array.dtype
            array = np.concatenate([array, np.full(fill_shape, np.nan, dtype)], axis)
    return array.take(indexer, axis)


class _IndexAlignment:
    """Chooses an index for each axis of a call, and maps operands and outputs to `indexes`."""

    def __init__(self, call: ContainerCall) -> None:
        self.call, self.traced_op = call, call.traced_op
        self.labelled = {n: v for n, v in call.operands.items() if isinstance(v, Labelled)}
        self.sources = [self.labelled[name] for name in call.label_sources if name in self.labelled]
        self.indexes: list[Any] = []
        self.reduction_axes: tuple[int, ...] = ()  # positions in `indexes`
        call.validate_labelled(self.labelled)
        if self.sources and not call.is_elementwise:  # a join would change the rows
            self.indexes = max(self.sources, key=np.ndim).axes
            ndim = max(map(call.get_view_ndim, call.label_sources))
            unlabelled_ndim = ndim - len(self.indexes)
            self.reduction_axes = tuple(k - unlabelled_ndim for k in call.get_resized_axes(ndim))
        elif self.sources:
            self.indexes = _join_indexes(call, self.sources)

    def _is_column_vector(self, name: str) -> bool:
        """Whether the operand is a Series with a value for each row of a DataFrame, like scale."""
        flags = self.traced_op.operand_flags[name]
        if OperandFlags.SQUEEZED in flags or OperandFlags.REDUCTION_INVARIANT not in flags:
            return False
        return self.labelled[name].ndim == 1 and self.reduction_axes == (1,)

    def _find_indexers(self, name: str) -> Iterator[tuple[int, Any]]:
        """Yield (axis, indexer) for each axis of the operand whose labels need alignment."""
        call, op = self.call, self.traced_op
        operand, flags = self.labelled[name], call.operand_flags[name]
        axes = drop_squeezed(range(len(self.indexes)), self.reduction_axes, flags)
        axes = [0] if self._is_column_vector(name) else axes
        is_joined = call.is_elementwise and name in call.label_sources
        for operand_axis, axis in zip(reversed(range(operand.ndim)), reversed(axes), strict=False):
            index, target = operand.axes[operand_axis], self.indexes[axis]
            if axis in self.reduction_axes:
                # A reduction with keepdims=True labels its output with RangeIndex(1).
                is_reduced = op.definition.has_numpy_semantics and index.equals(pd.RangeIndex(1))
                if flags & RESIZED or is_reduced:
                    continue
                reject_extra_labels(call, name, index, target)
            if (indexer := get_indexer(call, name, index, target, is_joined)) is not None:
                yield operand_axis, indexer

    def unwrap_operand(self, name: str) -> Any:
        array = _unwrap(self.call, name)
        for axis, indexer in self._find_indexers(name):
            array = _take_or_fill(array, indexer, axis)
        return array[:, None] if self._is_column_vector(name) else array

    def wrap_output(self, output: OutputSpec, values: Any) -> Any:
        """Label `values`, with the name and `attrs` that a ufunc's result would have."""
        if output.is_summed:
            (name,) = output.shape_sources
            return self._wrap_gradient(name, values) if name in self.labelled else values
        flags, shape = self.call.get_output_flags(output), np.shape(values)
        resized = self.reduction_axes if flags & RESIZED else ()
        indexes = [None if k in resized else index for k, index in enumerate(self.indexes)]
        indexes = drop_squeezed(indexes, self.reduction_axes, flags)
        if len(shape) > len(indexes):
            return values
        indexes = indexes[len(indexes) - len(shape) :]
        for axis, (index, length) in enumerate(zip(indexes, shape, strict=True)):
            if index is None or length == 1 != len(index):
                indexes[axis] = pd.RangeIndex(length)
            elif length != len(index):
                raise ValueError(
                    f"{self.call.name}: an unlabelled operand broadcasts the output to shape "
                    f"{shape}, but axis {axis} has {len(index)} labels; label that operand too"
                )
        names = {source.name for source in self.sources if source.ndim == 1}
        common_name = names.pop() if len(names) == 1 else None
        result = _wrap(values, indexes, common_name, *self.labelled.values())
        inherits_attrs = len(self.sources) == 1 and isinstance(result, Labelled)
        return result.__finalize__(self.sources[0]) if inherits_attrs else result

    def _wrap_gradient(self, name: str, values: Any) -> Any:
        """Return the gradient with the operand's labels, and 0 where the call used no label."""
        operand = self.labelled[name]
        values = values[:, 0] if self._is_column_vector(name) else values
        for axis, indexer in self._find_indexers(name):
            values = scatter_add(values, indexer, axis, operand.shape[axis])
        is_nullable = not all(isinstance(dtype, np.dtype) for dtype in _get_dtypes(operand))
        sources = [operand] if is_nullable else self.labelled.values()
        return _wrap(values, operand.axes, operand.name if operand.ndim == 1 else None, *sources)


def _can_apply_by_column(call: ContainerCall) -> bool:
    """Whether the call is elementwise, and its only array is a DataFrame with several dtypes."""
    op, name = call.traced_op, call.primary_input_name
    frame = call.operands[name]
    return (
        call.is_elementwise
        and all(out is None for out in call.outs)
        and call.label_sources == [name]
        and all(name in output.shape_sources for output in op.outputs)
        and all(value is frame or is_python_number(value) for value in call.operands.values())
        and isinstance(frame, pd.DataFrame)
        and len(set(_get_dtypes(frame))) > 1
    )


def _compute_outputs(call: ContainerCall) -> list[Any]:
    if _can_apply_by_column(call):  # so that each column keeps its precision, as with a ufunc
        name = call.primary_input_name
        frame = call.operands[name]
        results = [call.replace_operands({name: column}).run() for _, column in frame.items()]
        return [
            pd.concat(columns, axis=1).set_axis(frame.columns, axis=1).__finalize__(frame)
            for columns in zip(*results, strict=True)
        ]
    if isinstance(call.axis, str):
        call = call.replace_axis(_AXIS_NUMBERS.get(call.axis, call.axis))
    alignment = _IndexAlignment(call)
    arrays = {name: alignment.unwrap_operand(name) for name in alignment.labelled}
    call.validate_labelled(alignment.labelled, arrays)
    unlabelled = call.replace_operands(arrays, call.outs).run()
    return [
        alignment.wrap_output(output, values) if out is None else out
        for output, values, out in zip(call.traced_op.outputs, unlabelled, call.outs, strict=True)
    ]


def _can_write_directly(call: ContainerCall, output: OutputSpec, out: Any) -> bool:
    """Whether a kernel may write `out`. Otherwise the output is assigned to it afterwards.

    Copy-on-write forbids writing to a pandas object's memory, and the gradient of a labelled
    operand must first be reordered to that operand's labels.
    """
    operand = call.operands[output.shape_sources[0]] if output.is_summed else None
    return not (isinstance(out, Labelled) or isinstance(operand, Labelled))


def _validate_out(call: ContainerCall, out: Any, result: Any) -> None:
    out_dtypes = _get_dtypes(out) if isinstance(out, Labelled) else [getattr(out, "dtype", None)]
    dtypes = _get_dtypes(result) if isinstance(result, Labelled) else [result.dtype]
    for dtype, out_dtype in zip(dtypes * len(out_dtypes), out_dtypes, strict=False):
        call.validate_out(out, result.shape, dtype, out_dtype)
    if isinstance(out, Labelled) and isinstance(result, Labelled):
        for index, expected in zip(out.axes, result.axes, strict=True):
            if not has_same_labels(index, expected):
                raise ValueError(
                    f"{call.name}: out must have the result's labels in order, starting with "
                    f"{expected[:5].tolist()}; got {index[:5].tolist()}"
                )


def apply(call: ContainerCall) -> list[Any]:
    direct_outs = [
        out if _can_write_directly(call, output, out) else None
        for output, out in zip(call.traced_op.outputs, call.outs, strict=True)
    ]
    results = _compute_outputs(call.replace_operands({}, direct_outs))
    assignments = [
        (out, result if isinstance(result, Labelled) else np.asanyarray(result))
        for out, direct_out, result in zip(call.outs, direct_outs, results, strict=True)
        if out is not direct_out
    ]
    for out, result in assignments:  # validate all of them before the first assignment
        _validate_out(call, out, result)
    for out, result in assignments:
        (out.iloc if isinstance(out, Labelled) else out)[:] = result
    return results
