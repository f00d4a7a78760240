"""Validate a call and infer its outputs from its tensors' metadata, which may be symbolic.

The dispatcher's own validation runs on `_Placeholder`s, whose lengths are plain integers: the
*hints*, or example values, of the symbolic ones. To learn how the outputs depend on a symbolic
length, it runs again with that length doubled. So no shape rule is repeated here.
"""

from collections.abc import Collection, Iterator, Sequence
from fractions import Fraction
from itertools import combinations
from typing import Any

import torch

from fastact_kernels.ir.program import DType

from ..._dispatch.validation import ValidatedCall
from ..._frontend import arrays
from ..._frontend.arrays import Allocator, ArrayInfo, Shape
from .flat_call import FlatCall
from .tensors import get_numpy_dtype

_DEFAULT_HINT = 5040  # for a data-dependent length; divisible by the usual chunk counts
_ALLOCATOR = Allocator()  # not NumPy's, so that a 0-d placeholder is not read as a scalar


class _Placeholder:
    """An array that has only a dtype and a shape."""

    def __init__(self, dtype: DType, shape: Shape) -> None:
        self.dtype, self.shape = dtype, shape


def _read_placeholder(function_name: str, name: str, array: _Placeholder) -> ArrayInfo:
    return ArrayInfo(array, array.dtype, array.shape, (0,) * len(array.shape), 0, _ALLOCATOR)


_Placeholder.__name__ = "Tensor"  # for error messages
arrays.register_array_type(_Placeholder, _read_placeholder, native_reader=0)


def _get_hint(length: Any) -> int:
    if isinstance(length, int):
        return length
    hint: int | None = length.node.hint
    return _DEFAULT_HINT if hint is None else hint


def get_hints(shape: Sequence[Any]) -> Shape:
    return tuple(map(_get_hint, shape))


def validate_call(
    call: FlatCall, tensors: Sequence[Any], shapes: Sequence[Shape] | None = None
) -> ValidatedCall:
    """`call` must have every argument. `shapes` replaces the hints of the tensors' shapes."""
    pairs = zip(call.tensor_names, tensors, strict=True)
    dtypes = [get_numpy_dtype(f"{call.function.name}: {name}", tensor) for name, tensor in pairs]
    shapes = shapes or [get_hints(tensor.shape) for tensor in tensors]
    return ValidatedCall(call.function.schema, call.join([*map(_Placeholder, dtypes, shapes)]))


def _list_subsets(items: Sequence[str]) -> Iterator[tuple[str, ...]]:
    """Yield the subsets in order of size."""
    for count in range(len(items) + 1):
        yield from combinations(items, count)


class _SymbolicShapes:
    """The distinct lengths among a call's tensors, each identified by its expression as text."""

    def __init__(self, call: FlatCall, tensors: Sequence[Any]) -> None:
        self._call, self._tensors, self.validated = call, tensors, validate_call(call, tensors)
        lengths = (length for tensor in tensors for length in tensor.shape)
        self.lengths = {str(length): length for length in lengths}
        self.hints = {key: _get_hint(length) for key, length in self.lengths.items()}

    def _infer_doubled(self, keys: Collection[str]) -> Sequence[Shape] | None:
        """Return the output shapes with these lengths doubled, or None if they are fixed."""
        hints = self.hints | {key: 2 * self.hints[key] for key in keys}
        shapes = [tuple(hints[str(n)] for n in tensor.shape) for tensor in self._tensors]
        try:
            doubled = validate_call(self._call, self._tensors, shapes)
        except (IndexError, TypeError, ValueError):
            return None
        has_same_trace = doubled.traced_op.trace is self.validated.traced_op.trace
        return doubled.shapes.output_shapes if has_same_trace else None

    def find_linked(self, key: str) -> tuple[tuple[str, ...], Sequence[Shape] | None]:
        """Return the fewest lengths that must double with this one, and the outputs if they do."""
        others = [other for other, hint in self.hints.items() if other != key and hint > 1]
        # Linked lengths are equal unless an axis is split, so search among the equal ones first.
        equal = [other for other in others if self.hints[other] == self.hints[key]]
        for candidates in (equal, others) if self.hints[key] > 1 else ():
            for linked in _list_subsets(candidates):
                if (output_shapes := self._infer_doubled({key, *linked})) is not None:
                    return linked, output_shapes
        return (), None

    def scale_length(self, key: str, hint: int) -> Any:
        """Return the multiple of this length that has the given hint."""
        ratio = Fraction(hint, self.hints[key])
        return self.lengths[key] * ratio.numerator // ratio.denominator


def infer_outputs(call: FlatCall, tensors: Sequence[Any]) -> list[tuple[list[Any], torch.dtype]]:
    """Return each output's shape and dtype, and add guards on the lengths that must match."""
    symbolic = _SymbolicShapes(call, tensors)
    hints = symbolic.validated.shapes.output_shapes
    shapes: list[list[Any]] = [list(shape) for shape in hints]
    pending = [key for key, length in symbolic.lengths.items() if not isinstance(length, int)]
    while pending:
        linked, doubled = symbolic.find_linked(key := pending.pop(0))
        for other in linked:
            expected = symbolic.scale_length(key, symbolic.hints[other])
            torch._check(symbolic.lengths[other] == expected)
        pending = [other for other in pending if other not in linked]
        changes = [
            (index, axis, new == 2 * old and isinstance(shapes[index][axis], int))
            for index, pair in enumerate(zip(hints, doubled or hints, strict=True))
            for axis, (old, new) in enumerate(zip(*pair, strict=True))
            if old != new
        ]
        if doubled is None or not all(is_multiple for *_, is_multiple in changes):
            int(symbolic.lengths[key])  # specializes the graph to the hint
            continue
        for index, axis, _ in changes:
            shapes[index][axis] = symbolic.scale_length(key, hints[index][axis])
    dtypes = [getattr(torch, dtype.name) for dtype in symbolic.validated.output_dtypes]
    return [*zip(shapes, dtypes, strict=True)]
