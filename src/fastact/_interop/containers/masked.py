"""Masked array adapter. The data under a mask never affects an unmasked output element.

The adapter computes each output's mask, replaces masked operand values where they could leak into
a reduction or a summed gradient, and calls the function on plain arrays. Gradients are those of the
unmasked output elements. Here True means masked, as in `numpy.ma`; in a function's own `mask`
argument True means kept. `call.py` defines the shape terms.
"""

from collections.abc import Iterable
from functools import reduce
from typing import Any

import numpy as np
from numpy.ma import MaskedArray

from fastact_kernels.ir.graph import toposort
from fastact_kernels.ir.reduction_invariants import has_reduction
from fastact_kernels.runtime.plan import OperandFlags, SplitMode

from ..._frontend.arrays import FLOAT64, Shape, is_float, reject_array_ufunc_override
from ..._frontend.definition import DerivativeMode, Role
from ..._frontend.schema import OutputSpec, find_operand_names
from ..._frontend.shape_spec import View, get_chunks
from .call import ContainerCall, Operands, align_axes, is_python_number
from .views import get_view_shape, merge_chunk_masks, repeat_for_chunks


def _unwrap(call: ContainerCall, name: str, value: Any) -> Any:
    if not isinstance(value, MaskedArray):
        return value
    for layer in (value, value.data):
        reject_array_ufunc_override(call.name, name, layer)
    return np.asarray(value.data)


def _wrap(result: Any, mask: Any, inputs: list[Any]) -> Any:
    array: Any = MaskedArray(result, mask)
    if inputs and inputs[0].dtype == result.dtype and inputs[0] is not np.ma.masked:
        # The public property would create a default, 1e20, which overflows float16.
        array._fill_value = inputs[0]._fill_value
    return array if array.ndim else array[()]


def _fill_masked(array: Any, mask: Any, fill_value: float) -> Any:
    if not np.any(mask):
        return array
    array = np.asarray(array)
    if array.dtype.kind in "biu" and not np.isfinite(fill_value):
        array = array.astype(FLOAT64)
    is_real = array.dtype.kind in "biu" or is_float(array.dtype)  # the call rejects other dtypes
    return np.where(mask, array.dtype.type(fill_value), array) if is_real else array


def _fill_with_unmasked(array: Any, mask: Any) -> Any:
    """Replace masked elements by unmasked ones, which are most likely in the function's domain."""
    if is_python_number(array) or not mask.any():
        return array
    array, unmasked = np.array(array), array[~mask]
    array[mask] = np.resize(unmasked, mask.sum()) if unmasked.size else np.zeros((), array.dtype)
    return array


def _merge_masks(masks: Iterable[Any]) -> Any:
    return reduce(np.logical_or, masks, np.False_)


class _MaskPropagation:
    """Computes the output masks of one call, and replaces entries of `operands` as it does so.

    `masks`, and the masks that `_propagate_*` return, have the ndim of the broadcast shape.
    """

    def __init__(self, call: ContainerCall, operands: Operands) -> None:
        self.call, self.traced_op, self.operands = call, call.traced_op, operands
        self.flags = call.traced_op.operand_flags
        shapes = {n: value.shape for n, value in operands.items() if not is_python_number(value)}
        self.shapes = call.infer_shapes(shapes)
        self.broadcast_shape, self.axes = self.shapes.broadcast_shape, self.shapes.reduction_axes
        self.original_masks = {n: np.ma.getmaskarray(value) for n, value in call.operands.items()}
        # `_propagate_through_split` handles the chunks of a built-in.
        op = self.traced_op
        self.views = dict.fromkeys(op.views, View()) if op.is_split else op.views
        self.masks = {}
        for name, original in self.original_masks.items():
            mask = merge_chunk_masks(original, self.views[name])
            self.masks[name] = mask.reshape(self._expand_shape(mask.shape, self.flags[name]))

    def compute_output_masks(self) -> list[Any]:
        op = self.traced_op
        if op.trace.is_total:
            masks = [self._ignore_masked_rows()] * len(op.outputs)
        elif op.is_split:
            masks = [self._propagate_through_split()]
        elif op.definition.masked_value is not None and op.schema.get_names_with_role(Role.MASK):
            masks = [self._propagate_through_mask_argument()] * len(op.outputs)
        else:
            masks = self._propagate_by_dependency()
        flags = map(self.call.get_output_flags, op.outputs)
        views = [View() if op.is_split else output.view for output in op.outputs]
        return list(map(self._reduce_mask, masks, self.shapes.output_shapes, flags, views))

    def _validate_chunk_dependencies(self) -> None:
        """The masks of an operand's chunks are merged, so every expression must read them all."""
        op = self.traced_op
        for result in op.trace.results:
            for chunk in get_chunks(result):
                labels = {node.payload for node in toposort([chunk]) if not node.args}
                for name in find_operand_names([result]) & self.masks.keys():
                    count = op.views[name].chunk_count or 1
                    expected = {(name, k) for k in range(count)} if count > 1 else {name, (name, 0)}
                    if len(labels & expected) < count and self.original_masks[name].any():
                        raise TypeError(
                            f"{self.call.name}: {name} has masked entries, so each part of a "
                            f"result must read all parts of {name}; slice it outside the function"
                        )

    def _expand_shape(self, shape: Shape, flags: OperandFlags) -> Shape:
        """Insert a 1 for each axis of the broadcast shape that `shape` omits."""
        ndim = len(self.broadcast_shape)
        lengths = align_axes(shape, flags, ndim, self.axes)
        return tuple(lengths.get(axis, 1) for axis in range(ndim))

    def _reduce_mask(self, mask: Any, shape: Shape, flags: OperandFlags, view: View) -> Any:
        """Reduce `mask` to `shape`: an element is masked if all elements that map to it are."""
        shape = get_view_shape(shape, view)
        expanded = self._expand_shape(shape, flags)
        mask = mask.reshape(self._expand_shape(mask.shape, OperandFlags.BROADCASTABLE))
        mask = mask.all(tuple(axis for axis, n in enumerate(expanded) if n == 1), keepdims=True)
        mask = np.broadcast_to(mask & (0 not in self.broadcast_shape), expanded)
        return repeat_for_chunks(mask.reshape(shape), view)

    def _zero_grad_output(self, name: str, output_mask: Any) -> None:
        if self.views[name].has_chunks:
            shape = (*output_mask.shape[:-1], self.broadcast_shape[-1])
            output_mask = repeat_for_chunks(np.broadcast_to(output_mask, shape), self.views[name])
        if OperandFlags.SQUEEZED in self.flags[name]:
            output_mask = output_mask.all(self.axes)
        dy = self.operands[name]
        if is_python_number(dy):  # it must not widen the call's dtype when it becomes an array
            data = [self.operands[source] for source in self.call.label_sources]
            dy = np.asarray(dy, np.result_type(*data, 0.0))
        if output_mask.any():
            self.operands[name] = _fill_masked(dy, output_mask, 0)

    def _ignore_masked_rows(self) -> Any:
        """Exclude the masked rows from a reduced loss, by giving them a negative label."""
        op, mask = self.traced_op, _merge_masks(self.masks.values()).any(self.axes, keepdims=True)
        if not (names := op.get_names_with_role(Role.LABEL)):
            raise ValueError(
                f'{op.name}: with masked or missing entries, reduction must be "none" unless the '
                "labels are class indices; the result's sum() and mean() skip those entries"
            )
        labels = np.asarray(self.operands[names[0]])
        if labels.dtype.kind == "u":  # saturate, so that an invalid label stays invalid
            labels = np.minimum(labels.astype(np.uint64), 2**63 - 1).astype(np.int64)
        self.operands[names[0]] = np.where(mask.squeeze(self.axes), -1, labels)
        return mask

    def _propagate_through_split(self) -> Any:
        """In glu a masked element masks its pair. In maxout its group's maximum skips it."""
        name, (axis,), count = self.call.primary_input_name, self.axes, self.shapes.chunk_count
        mask, dy_names = self.masks[name], self.traced_op.grad_output_names
        dy_mask = _merge_masks(map(self.masks.get, dy_names))
        if self.traced_op.definition.split is SplitMode.HALVES:
            pair_mask = np.logical_or(*np.split(mask, 2, axis))
            return np.concatenate([pair_mask | dy_mask] * 2, axis) if dy_names else pair_mask
        self.operands[name] = _fill_masked(self.operands[name], mask, -np.inf)
        groups = mask.reshape(*mask.shape[:axis], -1, count, *mask.shape[axis + 1 :])
        group_mask = groups.all(axis + 1)
        return mask | (group_mask | dy_mask).repeat(count, axis) if dy_names else group_mask

    def _propagate_through_mask_argument(self) -> Any:
        """Skip masked elements by merging them into the function's `mask`, as for softmax."""
        op, operands, x_name = self.traced_op, self.operands, self.call.primary_input_name
        (mask_name,) = op.schema.get_names_with_role(Role.MASK)
        skipped = self.masks[x_name] | self.masks.get(mask_name, False)
        mask = _merge_masks(self.masks.values())
        for name in op.grad_output_names:
            is_reduced = OperandFlags.REDUCTION_INVARIANT in self.flags[name]
            self._zero_grad_output(name, mask.all(self.axes, keepdims=True) if is_reduced else mask)
        for name in op.get_names_with_role(Role.ROW_PARAMETER):
            operands[name] = _fill_masked(operands[name], self.original_masks[name], 1)
        if not op.static_arguments.has_float_mask:
            operands[mask_name] = operands.get(mask_name, True) & ~skipped
            return mask
        # A float mask must keep its shape, which is also its gradient's, so x is filled instead.
        bias = operands[mask_name]
        operands[mask_name] = _fill_masked(bias, self.original_masks[mask_name], -np.inf)
        is_from_output = op.mode is DerivativeMode.BACKWARD_FROM_OUTPUT
        fill_value = op.definition.masked_value if is_from_output else -np.inf
        x = _fill_masked(operands[x_name], skipped, fill_value or 0.0)
        # A row of only -inf would produce NaN.
        operands[x_name] = _fill_masked(x, skipped.all(self.axes, keepdims=True), 0)
        return mask

    def _propagate_by_dependency(self) -> list[Any]:
        """Mask whatever depends on a masked element: with a reduction, that is its whole row."""
        op, operands = self.traced_op, self.operands
        class_labels, dy_names = op.get_names_with_role(Role.LABEL), op.grad_output_names
        self._validate_chunk_dependencies()
        results = []  # for each forward result: the operands that it reads, and its mask
        for k, node in enumerate(op.trace.results):
            names = {*op.get_shape_sources(node), *dy_names[k : k + 1], *find_operand_names([node])}
            names &= operands.keys()
            mask = _merge_masks(map(self.masks.get, names))
            mask = mask.any(self.axes, keepdims=True) if has_reduction([node]) else mask
            results.append((names, mask))

        def find_unused(name: str) -> Any:
            """Return True where no unmasked result depends on the operand."""
            used = [~mask for names, mask in results if name in names]
            return ~_merge_masks(used) if used else self.masks[name]

        # A masked term of a sum must be exactly 0, which needs dy = 0 and a finite derivative.
        summed = [output.gradient_of for output in op.outputs if self._sums_several_terms(output)]
        if summed and not dy_names:
            raise TypeError(
                f"{self.call.name}: the gradient of {summed[0]} cannot be summed over "
                "masked entries; use backward"
            )
        for name in operands.keys() - dy_names if summed else class_labels:
            shape = self.original_masks[name].shape
            unused = self._reduce_mask(find_unused(name), shape, self.flags[name], self.views[name])
            operands[name] = _fill_with_unmasked(operands[name], unused)
        for name, (_, mask) in zip(dy_names if summed else (), results, strict=False):
            self._zero_grad_output(name, mask)
        return [
            find_unused(output.gradient_of) if output.gradient_of else results[k][1]
            for k, output in enumerate(op.outputs)
        ]

    def _sums_several_terms(self, output: OutputSpec) -> bool:
        """Whether `output` is a gradient whose elements could sum masked and unmasked terms."""
        if not (output.is_summed and output.gradient_of):
            return False
        is_broadcast = self.masks[output.gradient_of].shape != self.broadcast_shape
        return is_broadcast or len(self.traced_op.grad_output_names) > 1


def apply(call: ContainerCall) -> list[Any]:
    inputs = [value for value in call.operands.values() if isinstance(value, MaskedArray)]
    for out in call.outs:
        if inputs and not (out is None or isinstance(out, MaskedArray)):
            raise TypeError(
                f"{call.name}: out must be a masked or nullable array, as an input is; "
                f"got {type(out).__name__}"
            )
    operands = {
        name: value if is_python_number(value) else np.asarray(_unwrap(call, name, value))
        for name, value in call.operands.items()
    }
    masks: list[Any] = [False] * len(call.outs)
    if any(map(np.ma.is_masked, inputs)):
        masks = _MaskPropagation(call, operands).compute_output_masks()
    outs = [_unwrap(call, "out", out) for out in call.outs]
    results = call.replace_operands(operands, outs).run()
    # Copy all masks first: one may be a view of the mask of an `out` that is also an input.
    masks = [np.broadcast_to(masks[k], result.shape).copy() for k, result in enumerate(results)]
    for out, mask in zip(call.outs, masks, strict=True):
        if isinstance(out, MaskedArray):
            out.mask = mask
    return [_wrap(result, mask, inputs) for result, mask in zip(results, masks, strict=True)]
