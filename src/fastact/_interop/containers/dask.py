"""Dask adapter: builds a lazy graph whose tasks call the function on blocks.

Operands are rechunked to one chunk along the *core axes*: those that the function reduces, splits,
indexes or measures. All others count as batch axes here. A task returns a tuple with a block
for each output, and a second layer selects each output from those tuples. A gradient that is summed
over a chunked axis is then summed over its blocks. `call.py` defines the shape terms.
"""

# Dask is only partly annotated.
# mypy: disable-error-code="no-untyped-call"

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.array.dispatch import concatenate_lookup
from dask.array.utils import meta_from_array

from fastact_kernels.cpu import thread_pool
from fastact_kernels.runtime.plan import OperandFlags

from ..._dispatch.shape_inference import get_chunk_count
from ..._frontend.arrays import FLOAT64, Shape, is_float
from ..._frontend.definition import Role
from ..._frontend.schema import OutputSpec
from ..._frontend.shape_spec import View
from .call import ContainerCall, Operands, align_axes, call_function, is_python_number

Task = Callable[[Operands], tuple[Any, ...]]
# An extra operand: the number of keys that causal=True masks for each query.
_MASKED_KEY_COUNTS = "masked key counts"  # not an identifier, so no argument has this name


def _run_task(task: Task, constants: Operands, names: list[str], *blocks: Any) -> tuple[Any, ...]:
    with thread_pool.disable_threading():  # the scheduler already runs a task on every core
        return task(constants | dict(zip(names, map(_unnest_block, blocks), strict=True)))


def _unnest_block(block: Any) -> Any:
    """`blockwise` nests a block in a list for each contracted axis, which has one chunk here."""
    return _unnest_block(block[0]) if isinstance(block, list) else block


def _run_causal_task(task: Task, per_key: list[str], mask: str, operands: Operands) -> tuple[Any]:
    """Run `task` on a block of queries. `per_key` names the operands that have the key axis.

    The kernel aligns the causal mask so that the block's last query attends to the last key. So the
    keys that are masked for that query are split off, and run with `mask=False`.
    """
    counts = operands.pop(_MASKED_KEY_COUNTS)
    if not (masked_count := counts.size and int(counts[-1, 0])):
        return task(operands)

    def select_keys(keys: slice) -> Operands:
        return operands | {name: operands[name][..., keys] for name in per_key}

    (attended,) = task(select_keys(slice(-masked_count)))
    (masked,) = task(select_keys(slice(-masked_count, None)) | {mask: False})
    return (concatenate_lookup.dispatch(type(attended))([attended, masked], axis=-1),)


def _select_block(k: int, new_axes: tuple[Any, ...], dtype: Any, blocks: tuple[Any, ...]) -> Any:
    block = np.ma.masked_all((), dtype) if blocks[k] is np.ma.masked else blocks[k]
    with np.errstate(over="ignore"):
        return (block[new_axes] if None in new_axes else block).astype(dtype, copy=False)


def _merge_chunks(array: Any, axes: list[int]) -> Any:
    """Rechunk to one chunk along `axes`, and split the other axes so that blocks do not grow."""
    if all(array.numblocks[axis] == 1 for axis in axes):
        return array
    splittable = range(0 if math.isnan(array.size) else array.ndim)
    chunks = dict.fromkeys(splittable, "auto") | dict.fromkeys(axes, -1)
    limit = math.prod(array.chunksize) * array.itemsize if splittable else None
    return array.rechunk(chunks, block_size_limit=limit)


def _widen_16_bit(value: Any) -> Any:
    is_16_bit = not is_python_number(value) and is_float(value.dtype) and value.dtype.itemsize == 2
    return value.astype(np.float32) if is_16_bit else value


def _interleave(arrays: Iterable[Any], indices: Iterable[Any]) -> list[Any]:
    return [item for pair in zip(arrays, indices, strict=True) for item in pair]


class _TaskGraphBuilder:
    """Builds the lazy outputs of one call. A length that Dask has not computed yet is NaN."""

    def __init__(self, call: ContainerCall) -> None:
        self.call, self.traced_op = call, call.traced_op
        flags = self.traced_op.operand_flags
        self.arrays = arrays = {
            name: da.asanyarray(value)
            for name, value in call.operands.items()
            if not (is_python_number(value) or isinstance(value, np.generic))
        }
        views, spec = self.traced_op.views, self.traced_op.shape_spec
        sources = [name for name in arrays if OperandFlags.DEFINES_SHAPE in flags[name]]
        self.ndim = max((arrays[name].ndim + views[name].added_ndim for name in sources), default=0)
        self.reduction_axes = call.get_reduction_axes(self.ndim)
        self.lengths = {
            name: self._align_axes(array.shape, flags[name], views[name])
            for name, array in arrays.items()
        }
        # The axes whose lengths the trace is specialized to.
        self.fixed_axes = {
            axis
            for name in arrays.keys() & spec.patterns
            for axis, length in zip(self.lengths[name], spec.patterns[name], strict=True)
            if isinstance(length, int) and (length != 1 or axis == self.ndim)
        }
        core_axes = {
            *self.reduction_axes,
            *self.fixed_axes,
            *[self.ndim - 1] * call.splits_last_axis,
        }
        core_axes |= {list(self.lengths[name])[axis] for _, name, axis in spec.lengths}
        self.core_axes = sorted(core_axes)
        self.batch_axes = [axis for axis in range(self.ndim) if axis not in core_axes]
        query_axes = [self.ndim - 2] if self.traced_op.is_causal else []
        for name, lengths in self.lengths.items():
            if any(math.isnan(lengths.get(k, 0)) for k in (*self.core_axes, *query_axes)):
                raise ValueError(
                    f"{call.name}: {name} has shape {arrays[name].shape}, but the length of a "
                    f"reduction, split or query axis must be known; call "
                    f"{name}.compute_chunk_sizes()"
                )
        self.shapes = call.infer_shapes(
            {name: tuple(1 if math.isnan(n) else n for n in arrays[name].shape) for name in arrays}
        )

    def build_outputs(self) -> list[Any]:
        samples, tasks = self._run_sample_call(), self._build_tasks()
        is_mean = self.traced_op.trace.is_total and self.call.options["reduction"] == "mean"
        if is_mean and (block_count := math.prod(tasks.numblocks)) > 1:
            raise ValueError(
                f'{self.call.name}: reduction="mean" needs a single Dask chunk, got '
                f'{block_count}; use reduction="sum", and divide by the count or total weight'
            )
        pairs = enumerate(zip(self.traced_op.outputs, samples, strict=True))
        return [self._build_output(tasks, k, output, sample) for k, (output, sample) in pairs]

    def _align_axes(self, shape: Shape, flags: OperandFlags, view: View) -> dict[int, int]:
        return align_axes(shape, flags, self.ndim, self.reduction_axes, view)

    def _find_broadcast_axes(self, names: Iterable[str]) -> list[int]:
        """Return the batch axes along which all of these operands are broadcast."""
        lengths = [self.lengths.get(name, {}) for name in names]
        return [axis for axis in self.batch_axes if all(n.get(axis, 1) == 1 for n in lengths)]

    def _run_sample_call(self) -> tuple[Any, ...]:
        """Call the function on tiny arrays, to raise errors eagerly and to get the output types."""
        op, samples = self.traced_op, {}
        for name, array in self.arrays.items():
            chunk_count = op.views[name].chunk_count or get_chunk_count(op, self.call.options)
            split_axis = self.reduction_axes[0] if op.is_split else self.ndim - 1
            shape = [
                n if axis in self.fixed_axes
                else min(n, 2 * chunk_count if axis == split_axis else 2) if axis in self.core_axes
                else 1 if n == 1 else 2
                for axis, n in self.lengths[name].items()
            ]  # fmt: skip
            create = np.zeros_like if op.roles[name] is Role.LABEL else np.ones_like
            samples[name] = create(array._meta, shape=shape)
        return self.call.replace_operands(samples).run()

    def _build_tasks(self) -> Any:
        """Return an object array over the batch axes, whose blocks are the tasks' tuples."""
        call, op, arrays, lengths = self.call, self.traced_op, dict(self.arrays), dict(self.lengths)
        task: Task = partial(call_function, call.function, call.options)
        unchunked, masks = list(self.core_axes), op.schema.get_names_with_role(Role.MASK)
        if op.is_causal and masks and not any(output.is_summed for output in op.outputs):
            *_, query_count, key_count = self.shapes.broadcast_shape
            per_key = [
                name
                for name, array in arrays.items()
                if array.shape[-1:] == (key_count,)
                and OperandFlags.REDUCTION_INVARIANT not in op.operand_flags[name]
            ]
            task = partial(_run_causal_task, task, per_key, masks[0])
            arrays[_MASKED_KEY_COUNTS] = da.arange(query_count - 1, -1, -1, chunks=-1)[:, None]
            lengths[_MASKED_KEY_COUNTS] = {self.ndim - 2: query_count, self.ndim - 1: 1}
        elif op.is_causal:
            unchunked.append(self.ndim - 2)
        # Axes with the same blockwise index must have equal lengths. Operands may differ along a
        # core axis, so each gets its own index there.
        indices = [
            tuple(axis + k * (self.ndim + 1) * (axis in self.core_axes) for axis in lengths[name])
            for k, name in enumerate(arrays)
        ]
        rechunked = [
            _merge_chunks(array, [k for k, axis in enumerate(lengths[name]) if axis in unchunked])
            for name, array in arrays.items()
        ]
        chunks, unified = da.core.unify_chunks(*_interleave(rechunked, indices))
        operands = call.operands | dict(zip(arrays, unified, strict=True))
        operands = self._prepare_partial_sums(operands, chunks)
        constants = {name: None if name in arrays else value for name, value in operands.items()}
        return da.blockwise(
            partial(_run_task, task, constants, list(arrays)), self.batch_axes,
            *_interleave([operands[name] for name in arrays], indices),
            meta=np.empty((0,) * len(self.batch_axes), object), dtype=object, token=call.name,
        )  # fmt: skip

    def _prepare_partial_sums(self, operands: Operands, chunks: dict[Any, Shape]) -> Operands:
        """Adjust `operands` so that the blocks' partial gradients sum to the exact gradient."""
        op = self.traced_op

        def count_repeats(names: Iterable[str]) -> int:
            return math.prod(len(chunks[axis]) for axis in self._find_broadcast_axes(names))

        if not any(o.is_summed and count_repeats(o.shape_sources) > 1 for o in op.outputs):
            return operands
        # Round a 16-bit gradient only once, after the sum.
        operands = {name: _widen_16_bit(value) for name, value in operands.items()}
        # Every block along a broadcast axis recomputes the same output, so they share its dy.
        for name, result in zip(op.grad_output_names, op.trace.results, strict=False):
            if (count := count_repeats([name, *op.get_shape_sources(result)])) > 1:
                operands[name] = operands[name] / count
        return operands

    def _build_output(self, tasks: Any, k: int, output: OutputSpec, sample: Any) -> Any:
        """Select output `k` with all axes of the broadcast shape, then drop those that it omits."""
        flags = self.call.get_output_flags(output)
        lengths = self._align_axes(self.shapes.output_shapes[k], flags, output.view)
        axes = range(self.ndim + output.view.is_indexed)
        broadcast_axes = self._find_broadcast_axes(output.shape_sources)
        new_axes = tuple(slice(None) if axis in lengths else None for axis in axes)
        summed_axes = tuple(
            axis
            for axis, block_count in zip(self.batch_axes, tasks.numblocks, strict=True)
            if (output.is_summed or output.is_total) and axis in broadcast_axes and block_count > 1
        )
        dtype = FLOAT64 if summed_axes else sample.dtype
        sample = np.asarray(sample) if np.isscalar(sample) else sample
        result = da.blockwise(
            partial(_select_block, k, new_axes, dtype), axes, tasks, self.batch_axes,
            new_axes={axis: lengths.get(axis, 1) for axis in self.core_axes if axis in axes},
            adjust_chunks=dict.fromkeys(broadcast_axes, 1), dtype=dtype,
            meta=meta_from_array(sample, len(axes), dtype), token=self.call.name,
        )  # fmt: skip
        if summed_axes:
            result = result.sum(summed_axes, keepdims=True).astype(sample.dtype)
        selection = (
            0 if axis not in lengths else slice(1) if axis in broadcast_axes else slice(None)
            for axis in axes
        )
        return result[tuple(selection)]


def apply(call: ContainerCall) -> list[Any]:
    for out in call.outs:
        if not (out is None or isinstance(out, da.Array)):
            raise TypeError(
                f"{call.name}: out must be a Dask array, as the result is lazy; "
                f"got {type(out).__name__}. To fill an array or a file, use dask.array.store"
            )
    results = _TaskGraphBuilder(call).build_outputs()
    assignments = [pair for pair in zip(call.outs, results, strict=True) if pair[0] is not None]
    for out, result in assignments:  # validate all of them before the first assignment
        call.validate_out(out, result.shape, result.dtype, out.dtype)
    for out, result in assignments:
        out[...] = result
    return results
