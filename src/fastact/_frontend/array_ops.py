"""The NumPy functions that index, split, join or measure a traced array, or build on those.

Unlike the functions of numpy_ops.py, these take and return tracers, because they need shapes.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from fastact_kernels.ir.graph import Node, apply_op, equal, fma, where
from fastact_kernels.ir.ops import Op
from fastact_kernels.ir.reduction_invariants import has_reduction

from .arrays import is_float
from .chunking import MAX_CHUNKS_PER_OPERAND, SLICE_REMEDY
from .definition import TracerBase
from .numpy_ops import as_mask, as_number
from .shape_spec import LengthLabel
from .traced_shapes import Slice, find_fraction
from .type_inference import get_dtype

if TYPE_CHECKING:
    from .tracer import TraceContext

Traced = Any  # a `tracer.Tracer`


def get_ndim(context: TraceContext, a: Traced) -> int:
    context.shapes.require_ndims()
    context.to_node(a)  # rejects a captured array
    return a._ndim if isinstance(a, TracerBase) else 0  # type: ignore[attr-defined]


def _unsqueeze_axis(context: TraceContext, a: Traced, axis: int) -> int:
    """Convert a negative axis of `a` to the axis of its node, which has the reduction axes."""
    skipped = context.shapes.reduction_axes if a._is_squeezed else ()
    return [k for k in range(-1, axis - len(skipped) - 1, -1) if k not in skipped][~axis]


def get_length(context: TraceContext, a: Traced, axis: int) -> Any:
    """Return `a.shape[axis]`: a traced integer, unless the trace is specialized to its value."""
    axis = normalize_axis_index(axis, ndim := get_ndim(context, a), context.function_name) - ndim
    length = context.shapes.get_length(a._node, _unsqueeze_axis(context, a, axis))
    return context.create_length(length) if isinstance(length, LengthLabel) else length


def get_shape(context: TraceContext, a: Traced) -> tuple[Any, ...]:
    return tuple(get_length(context, a, axis) for axis in range(get_ndim(context, a)))


def get_size(context: TraceContext, a: Traced, axis: int | None = None) -> Any:
    return math.prod(get_shape(context, a)) if axis is None else get_length(context, a, axis)


def floor_divide(context: TraceContext, a: Any, b: Any) -> Any:
    """Trace `a // b` for a fraction of a length, such as `x.shape[-1] // 2`."""
    node = context.to_node(a)
    if _is_integer(b) and b > 0 and any(find_fraction(node, n) for n in context.lengths):
        quotient = np.floor(a / b)
        quotient._example = a._example
        return quotient
    context.shapes.specialize_lengths(as_number(node) + as_number(context.to_node(b)))
    context.reject("//", "use np.floor(a / b)")


def _require_last_axis(context: TraceContext, name: str, a: Traced, axis: Any) -> None:
    if not (ndim := get_ndim(context, a)):
        raise ValueError(f"{context.function_name}: {name} needs an array with at least one axis")
    is_last = axis is not None and normalize_axis_index(axis, ndim, name) == ndim - 1
    if not is_last or _unsqueeze_axis(context, a, -1) != -1:
        remedy = "only the last axis of the arguments can be split or joined; do it outside"
        context.reject(f"{name} with axis={axis!r}, of an array with ndim={ndim},", remedy)


def _create_alias(
    context: TraceContext, a: Traced, build_node: Callable[[Node], Node], ndim: int
) -> Traced:
    """Return a tracer that shares memory with `a` in NumPy, so that neither may be modified."""
    is_array = ndim > 0 or not isinstance(a._example, np.ndarray)
    alias = context.apply(build_node, a, example=a._example if is_array else a._example[0])
    alias._ndim, alias._argument_name = ndim, a._argument_name
    if ndim:
        alias._is_aliased = a._is_aliased = True
    return alias


def _rearrange(op: Op, payload: Any, *nodes: Node) -> Node:
    result = apply_op(op, *map(as_number, nodes), payload=payload)
    return as_mask(result) if all(node.is_mask for node in nodes) else result


def select_parts(context: TraceContext, a: Traced, selection: Slice) -> Traced:
    if selection.part_count > MAX_CHUNKS_PER_OPERAND:
        operation = (
            f"a slice that needs the last axis in {selection.part_count} equal parts, which is "
            f"over {MAX_CHUNKS_PER_OPERAND},"
        )
        context.reject(operation, SLICE_REMEDY)
    is_whole = selection.parts == tuple(range(selection.part_count))
    build_node = (lambda node: node) if is_whole else partial(_rearrange, Op.SLICE, selection)
    return _create_alias(context, a, build_node, a._ndim)


def _parse_fractions(context: TraceContext, a: Traced, start: Any, stop: Any) -> Slice | None:
    """Parse bounds such as `a.shape[-1] // 2`, without specializing on that length."""
    length, bounds, part_count = context.shapes.get_length(a._node, -1), [], 1
    for bound, default in ((start, 0), (stop, 1)):
        is_traced = isinstance(bound, TracerBase)
        if bound is None or (not is_traced and bound == default == 0):
            bounds.append(Fraction(default))
            continue
        if not (is_traced and isinstance(bound, int) and isinstance(length, LengthLabel)):
            return None
        if (found := find_fraction(context.to_node(bound), length)) is None:
            return None
        bounds.append(found[0] + (found[0] < 0))
        part_count = math.lcm(part_count, found[1])
    if not 0 <= bounds[0] < bounds[1] <= 1 or part_count > MAX_CHUNKS_PER_OPERAND:
        return None
    return Slice(tuple(range(*(int(bound * part_count) for bound in bounds))), part_count)


def _parse_slice(context: TraceContext, a: Traced, key: slice) -> Slice:
    step = 1 if key.step is None else operator.index(key.step)
    if step == 1 and (selection := _parse_fractions(context, a, key.start, key.stop)):
        return selection
    start = 0 if key.start is None else operator.index(key.start)
    if step > 1 and key.stop is None and 0 <= start < step:
        return Slice((start,), step, is_interleaved=True)
    length = operator.index(get_length(context, a, -1))
    if not (indices := range(*key.indices(length))):
        context.reject(f"the empty slice {key} of an axis of length {length}", SLICE_REMEDY)
    if step > 1 and indices.start < step and len(indices) * step == length:
        return Slice((indices.start,), step, is_interleaved=True)
    size = math.gcd(indices.start, indices.stop, length) if step == 1 else 1
    parts = range(indices.start // size, indices.stop // size, step)
    return Slice(tuple(parts[:MAX_CHUNKS_PER_OPERAND]), length // size)


def _is_full_slice(key: Any) -> bool:
    return type(key) is slice and key.start is None and key.stop is None and key.step is None


def _is_integer(key: Any) -> bool:
    return isinstance(key, int | np.integer) and not isinstance(key, bool | TracerBase)


def _parse_index(context: TraceContext, a: Traced, index: Any) -> tuple[Any, list[int]]:
    """Return the key for the last axis, and the new axes, counted from the result's last axis."""
    keys, ndim = list(index) if type(index) is tuple else [index], get_ndim(context, a)
    ellipses = [k for k, key in enumerate(keys) if key is ...]
    key_count = sum(key is not None and key is not ... for key in keys)
    if key_count > ndim or len(ellipses) > 1:
        raise IndexError(
            f"{context.function_name}: too many indices for an array with ndim={ndim}: {index!r}"
        )
    position = ellipses[0] if ellipses else len(keys)
    keys[position : position + 1] = [slice(None)] * (ndim - key_count)
    *leading, last = [key for key in keys if key is not None] or [slice(None)]
    if isinstance(last, TracerBase):
        context.shapes.specialize_lengths(context.to_node(last))
    if not all(type(key) is slice or _is_integer(key) for key in (*leading, last)):
        remedy = "select with np.where, or index outside the function"
        context.reject("indexing with an array, a list or a parameter", remedy)
    if not all(map(_is_full_slice, leading)):
        context.reject("indexing any axis but the last", SLICE_REMEDY)
    kept = [key for key in keys if key is None or type(key) is slice]
    return last, [k for k, key in enumerate(reversed(kept)) if key is None]


def get_item(context: TraceContext, a: Traced, index: Any) -> Traced:
    key, new_axes = _parse_index(context, a, index)
    if not _is_full_slice(key):
        _require_last_axis(context, "indexing", a, -1)
        if type(key) is slice:
            a = select_parts(context, a, _parse_slice(context, a, key))
        else:
            select = partial(context.shapes.select_index, index=int(key))
            a = _create_alias(context, a, select, a._ndim - 1)
    return _insert_axes(context, a, new_axes) if new_axes else a


def set_item(context: TraceContext, a: Traced, index: Any, value: Any) -> None:
    """Trace `a[..., k::n] = value` or `a[..., start:stop] = value` as a concatenation."""
    key, new_axes = _parse_index(context, a, index)
    if new_axes or type(key) is not slice or not is_float(get_dtype(a._example)):
        operation = "assignment to anything but a slice of a float array's last axis"
        context.reject(operation, "use np.where or np.concatenate")
    context.require_mutable(a)
    _require_last_axis(context, "assignment", a, -1)
    selection = _parse_slice(context, a, key)
    target = select_parts(context, a, selection)
    if get_ndim(context, value) > a._ndim:
        raise ValueError(
            f"{context.function_name}: a value with ndim={value._ndim} cannot be assigned to an "
            f"array with ndim={a._ndim}"
        )
    value = context.apply(
        lambda node, like: apply_op(Op.BROADCAST_LIKE, as_number(node), like),
        value, target, example=a._example,
    )  # fmt: skip
    parts = [
        select_parts(context, value, Slice((selection.parts.index(k),), len(selection.parts)))
        if k in selection.parts
        else select_parts(context, a, selection._replace(parts=(k,)))
        for k in range(selection.part_count)
    ]
    a._node, a._is_aliased = _join(context, parts, selection.is_interleaved)._node, False


def iterate(context: TraceContext, a: Traced) -> Iterator[Traced]:
    for index in range(len(a)):
        yield get_item(context, a, index)


def _insert_axes(context: TraceContext, a: Traced, new_axes: Sequence[int]) -> Traced:
    """`new_axes` count from the result's last axis."""
    ndim = get_ndim(context, a) + len(new_axes)
    restored = {~axis for axis in context.shapes.reduction_axes if -axis <= ndim}
    if a._is_squeezed and restored == set(new_axes):  # as with keepdims=True
        result = _create_alias(context, a, lambda node: node, ndim)
        result._is_squeezed, result._example = False, np.reshape(a._example, 1)
        return result
    if has_reduction([a._node]):
        context.reject("a new axis that does not replace a reduced one", "use keepdims=True")
    if not a._ndim:  # it broadcasts anyway
        return _create_alias(context, a, lambda node: node, ndim)
    insert = partial(context.shapes.insert_axes, new_axes=new_axes, ndim=a._ndim)
    return _create_alias(context, a, insert, ndim)


def _expand_dims(context: TraceContext, a: Traced, axis: Any) -> Traced:
    ndim = get_ndim(context, a) + (len(axis) if isinstance(axis, tuple | list) else 1)
    return _insert_axes(context, a, [ndim - 1 - k for k in normalize_axis_tuple(axis, ndim)])


def _has_length(context: TraceContext, a: Traced, axis: int, length: Any) -> bool:
    """Compare `a.shape[axis]` with `length`, if possible without specializing on either."""
    shapes, label = context.shapes, context.to_node(length).payload
    if isinstance(label, LengthLabel) and not a._is_squeezed:
        is_own = label == shapes.get_length(a._node, axis)
        if is_own or (
            axis != -1
            and label in shapes.list_lengths(a._node, axis)
            and not shapes.is_singleton(label)
        ):
            return True
    return operator.index(length) == operator.index(get_length(context, a, axis))


def _unpack_shape(shape: Sequence[Any]) -> list[Any]:
    return list(shape[0] if len(shape) == 1 and type(shape[0]) in (tuple, list) else shape)


def _is_constant(length: Any, value: int) -> bool:
    return not isinstance(length, TracerBase) and length == value


def reshape(context: TraceContext, a: Traced, *shape: Any) -> Traced:
    """Only new axes around a 1-d array are supported, as in `w.reshape(1, -1, 1, 1)`."""
    lengths = _unpack_shape(shape)[::-1]
    kept = [k for k, length in enumerate(lengths) if not _is_constant(length, 1)] or [0]
    if get_ndim(context, a) == len(kept) == 1 <= len(lengths) and (
        _is_constant(lengths[kept[0]], -1) or _has_length(context, a, -1, lengths[kept[0]])
    ):
        return _insert_axes(context, a, [k for k in range(len(lengths)) if k not in kept])
    operation = "a reshape that does more than add axes of length 1 to a 1-d array"
    context.reject(operation, "reshape outside the function, and pass the view")


def split(context: TraceContext, ary: Traced, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    _require_last_axis(context, "np.split", ary, axis)
    if type(indices_or_sections) in (list, tuple):
        starts, stops = [None, *indices_or_sections], [*indices_or_sections, None]
        return [ary[..., start:stop] for start, stop in zip(starts, stops, strict=True)]
    if (count := operator.index(indices_or_sections)) < 1:
        raise ValueError(f"{context.function_name}: np.split needs at least 1 section, got {count}")
    return [select_parts(context, ary, Slice((k,), count)) for k in range(count)]


def _join(context: TraceContext, parts: Sequence[Traced], is_interleaved: bool) -> Traced:
    if len(ndims := {get_ndim(context, part) for part in parts}) > 1:
        raise ValueError(
            f"{context.function_name}: the parts of a concatenation must have the same ndim, got "
            f"{sorted(ndims)}"
        )
    for part in parts:
        _require_last_axis(context, "a concatenation", part, -1)
    example = context.infer_example("concatenate", lambda *arrays: np.hstack(arrays), parts)
    build_node = partial(_rearrange, Op.CONCATENATE, int(is_interleaved))
    return context.apply(build_node, *parts, example=example)


def _concatenate(context: TraceContext, arrays: Sequence[Traced], /, axis: Any = 0) -> Traced:
    _require_last_axis(context, "np.concatenate", arrays[0], axis)
    return _join(context, arrays, is_interleaved=False)


def _list_copies(context: TraceContext, name: str, a: Traced, count: Any) -> list[Traced]:
    if not isinstance(count, int | np.integer) or not 1 <= count <= MAX_CHUNKS_PER_OPERAND:
        remedy = f"pass an integer from 1 to {MAX_CHUNKS_PER_OPERAND}, or call it outside"
        context.reject(f"{name} with a count of {count!r}", remedy)
    return [a] * operator.index(count)


def _repeat(context: TraceContext, a: Traced, repeats: Any, axis: Any = None) -> Traced:
    _require_last_axis(context, "np.repeat", a, 0 if axis is None and a.ndim == 1 else axis)
    return _join(context, _list_copies(context, "np.repeat", a, repeats), is_interleaved=True)


def _tile(context: TraceContext, a: Traced, /, reps: Any) -> Traced:
    return _join(context, _list_copies(context, "np.tile", a, reps), is_interleaved=False)


class Stack:
    """`np.stack(parts, axis=-1)`. It supports only the reshape that interleaves the parts."""

    def __init__(self, context: TraceContext, arrays: Sequence[Traced], axis: int = 0) -> None:
        self._context, self._parts = context, list(arrays)
        if axis not in (-1, get_ndim(context, arrays[0])):
            self.reject()

    def reject(self, *args: Any, **kwargs: Any) -> NoReturn:
        operation = "np.stack, other than np.stack(parts, axis=-1).reshape(x.shape),"
        self._context.reject(operation, "return a tuple of the parts")

    __getattr__ = __getitem__ = __array__ = __array_ufunc__ = __neg__ = reject
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = reject

    def reshape(self, *shape: Any) -> Traced:
        context, lengths = self._context, _unpack_shape(shape)
        result = _join(context, self._parts, is_interleaved=True)
        inferred = [k for k, length in enumerate(lengths) if _is_constant(length, -1)][:1]
        is_same_shape = len(lengths) == result._ndim and all(
            k in inferred or _has_length(context, result, k - len(lengths), length)
            for k, length in enumerate(lengths)
        )
        return result if is_same_shape else self.reject()

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Traced:
        is_reshape = function is np.reshape and len(args) == 2 and not kwargs
        return self.reshape(args[1]) if is_reshape else self.reject()


def _polyval(context: TraceContext, p: Any, x: Any) -> Traced:
    """Horner's rule. As in NumPy it starts from 0·x, so an infinite x gives NaN."""
    if type(p) not in (list, tuple) and get_ndim(context, p) != 1:
        context.reject("np.polyval with coefficients that are not 1-d", "write out the polynomial")
    if len(p) > MAX_CHUNKS_PER_OPERAND:
        remedy = f"use at most {MAX_CHUNKS_PER_OPERAND}"
        context.reject(f"np.polyval with {len(p)} coefficients", remedy)
    y = context.apply_function("zeros_like", np.zeros_like, (x,), {})
    for coefficient in p:
        example = context.infer_example("polyval", lambda y, c: y * 1 + c, [y, coefficient])
        y = context.apply(
            lambda *nodes: fma(*map(as_number, nodes)), y, x, coefficient, example=example
        )
    return y


def _stop_gradient_at_zero(context: TraceContext, a: Traced) -> Traced:
    """For the argument of a root. As in PyTorch, a norm's gradient at 0 is 0, and not 0·∞."""
    return context.apply(lambda node: where(equal(node, 0), 0, node), a, example=a._example)


def _std(context: TraceContext, a: Traced, *args: Any, **kwargs: Any) -> Traced:
    variance = context.apply_reduction("var", a, *args, **kwargs)
    return np.sqrt(_stop_gradient_at_zero(context, variance))


def _norm(
    context: TraceContext, x: Traced, ord: Any = None, axis: Any = None, keepdims: bool = False
) -> Traced:
    """Vector norms, and the Frobenius norm."""
    axis_count = len(axis) if type(axis) is tuple else get_ndim(context, x) if axis is None else 1
    reduce = partial(context.apply_reduction, axis=axis, keepdims=keepdims)
    x = x if is_float(get_dtype(x._example)) else x * 1.0
    if (ord is None and (axis is None or axis_count <= 2)) or (ord, axis_count) in (
        (2, 1), ("fro", 2)
    ):  # fmt: skip
        return np.sqrt(_stop_gradient_at_zero(context, reduce("sum", x * x)))
    if axis_count != 1 or ord == 0 or isinstance(ord, str):
        operation = f"np.linalg.norm with ord={ord!r} over {axis_count} axes"
        context.reject(operation, "write it with np.sum or np.max")
    if math.isinf(ord):
        return reduce("max" if ord > 0 else "min", abs(x))
    return _stop_gradient_at_zero(context, reduce("sum", abs(x) ** ord)) ** (1 / ord)


# Each handler has the signature of its NumPy function, after the context.
FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.ndim: get_ndim,
    np.shape: get_shape,
    np.size: get_size,
    np.expand_dims: _expand_dims,
    np.reshape: lambda context, a, /, shape: reshape(context, a, shape),
    np.split: split,
    np.array_split: split,
    np.concatenate: _concatenate,
    np.stack: Stack,
    np.repeat: _repeat,
    np.tile: _tile,
    np.empty_like: lambda context, prototype, /: np.zeros_like(prototype),
    np.polyval: _polyval,
    np.std: _std,
    np.linalg.norm: _norm,
}
PROPERTIES: dict[str, Callable[..., Any]] = {"ndim": get_ndim, "shape": get_shape, "size": get_size}
METHODS: dict[str, Callable[..., Any]] = {"reshape": reshape, "repeat": _repeat, "std": _std}
