"""The execution plan: a call's buffers, the preconditions on them, and the kernels to launch.

A plan contains no shapes, so it serves every call that meets its preconditions. Terms:

- The *broadcast shape* is the shape that a call's inputs broadcast to.
- Its *reduction axes* are those that the function reduces or splits along. The others are its
  *batch axes*. A *row* is the elements along the reduction axes at one batch index.
- An array's *broadcast axes* are those on which it has one element and the broadcast shape has not.
- A *chunk* is one of the equal parts into which an array's *split axis* is divided. That is the
  `axis` of a function such as glu, and otherwise the last axis.
- A *view* is an array as kernels see it: one of its chunks, with any new axes of length 1. Views
  are what broadcasts, so the broadcast shape has a chunk's length on the split axis.
- A *scalar* is a number that is passed to the kernels by value, and is identified by its index.

`abi.py` packs these records for generated code. This module must not import LLVM, since
`import fastact` loads it.
"""

from enum import IntEnum, IntFlag, auto
from typing import Any, NamedTuple

from ..ir.program import Program

# Sentinels for how to read an argument's class; see `array_types` in `entry.EntryPoint`.
READ_AS_NDARRAY, CONVERT_WITH_NUMPY = None, ...


class OperandFlags(IntFlag):
    """How a buffer's shape relates to the broadcast shape."""

    BROADCASTABLE = 0  # it must broadcast to that shape, and cannot enlarge it
    DEFINES_SHAPE = auto()  # it contributes to the broadcast shape
    DEFINES_BATCH_SHAPE = auto()  # the same for a SQUEEZED input; the last axis must be reduced
    SQUEEZED = auto()  # its shape omits the reduction axes, as with keepdims=False
    OMITS_BATCH_AXES = auto()  # an input that has only the reduction axes, such as class weights
    SPLIT_OUTPUT = auto()  # the result or dy of a function such as glu: the shape of one chunk
    REDUCED = auto()  # an output with one value per row
    MAY_ALIAS_INPUT = auto()  # an output that may be written in place over an input
    # Views; see `BufferSpec.chunk_count`.
    IS_VIEW = auto()  # it has chunks, new axes, or one of the next four flags
    INTERLEAVED = auto()  # chunk k of n is x[..., k::n], and not a contiguous range
    INDEXED = auto()  # chunk k is x[..., k], which omits the last axis
    SPANS_SPLIT_AXIS = auto()  # precondition: its chunks are not broadcast along the split axis
    MAY_REPEAT_CHUNK = auto()  # if the split axis has length 1, that element is every chunk
    # Preconditions. A call that fails one needs another plan, or is invalid.
    REDUCTION_INVARIANT = auto()  # broadcast along every reduction axis
    SPANS_REDUCTION_AXES = auto()  # broadcast along no reduction axis
    SPANS_ANY_REDUCTION_AXIS = auto()  # not REDUCTION_INVARIANT, unless rows have one element
    MATCHES_REDUCTION_AXES = auto()  # `BufferSpec.same_broadcast_as` covers those axes too
    SPANS_BATCH_AXES = auto()  # broadcast along no batch axis
    HAS_BROADCAST_AXIS = auto()  # broadcast along at least one axis
    BATCH_INVARIANT = auto()  # broadcast along every batch axis
    SPANS_ANY_BATCH_AXIS = auto()  # not BATCH_INVARIANT
    MATCHES_SHAPE_SOURCE = auto()  # an input in `BufferSpec.shape_sources` has the same shape
    NONEMPTY_REDUCTION = auto()  # no reduction axis has length 0
    REPEATED = auto()  # see `is_repeated`
    NOT_REPEATED = auto()


def is_repeated(element_count: Any, repeat_count: Any, min_hoisting_size: Any) -> Any:
    """Whether a call reads each element of a buffer so often that hoisting is worthwhile.

    Temporaries of that shape are also small: 2¹⁵ elements at most, or a 512th of the call.
    The arguments are all Python integers, or all run-time integers.
    """
    is_small = (element_count <= repeat_count * 2**15) | (repeat_count >= 512)
    return (element_count >= min_hoisting_size) & (repeat_count >= 4) & is_small


class SplitMode(IntEnum):
    """How a function splits its `axis` argument. A row has one element from each chunk."""

    NONE = 0
    HALVES = auto()  # a b c d e f has the rows (a, d), (b, e), (c, f)
    INTERLEAVED = auto()  # a b c d e f has the rows (a, b), (c, d), (e, f)


class Comparison(IntFlag):
    """The accepted results of a comparison: `LESS | EQUAL` is ≤."""

    LESS = auto()
    EQUAL = auto()
    GREATER = auto()


class BufferSpec(NamedTuple):
    """An input, an output, a temporary, or a shape that is checked but never allocated."""

    flags: OperandFlags
    # Unless it is an input: the indices of the inputs whose broadcast shape it has.
    shape_sources: frozenset[int] = frozenset()
    itemsize: int = 0
    alignment_mask: int = 0  # precondition: these bits of its address and strides are 0
    same_broadcast_as: int | None = None  # precondition: that buffer has the same batch shape
    # The scalar that receives the row length if REDUCED, or else the product of the lengths of the
    # batch axes along which this shape is broadcast.
    count_scalar: int | None = None
    chunk_count: int | None = 1  # None for the call's `pieces` argument
    new_axes: frozenset[int] = frozenset()  # of the view, counted from its last axis, which is 0


class ShapeGuard(NamedTuple):
    """A precondition on an input's own shape. It must follow a guard on that input's ndim."""

    buffer_index: int
    axis: int | None  # None for the ndim
    length: int
    is_equal: bool = True


class LengthScalar(NamedTuple):
    """A scalar that receives the length of an input's own axis. A guard must fix its ndim."""

    buffer_index: int
    axis: int
    scalar: int


class ScalarGuard(NamedTuple):
    """A precondition on a scalar after rounding to the compute dtype. NaN fails every guard."""

    scalar: int
    allowed: Comparison
    other_scalar: int | None = None
    constant: float = 0.0  # the right-hand side if `other_scalar` is None


class KernelLaunch(NamedTuple):
    """One kernel, and the buffer and chunk that each of `program.operands` is bound to."""

    program: Program
    buffer_indices: tuple[int, ...]
    chunk_indices: tuple[int, ...]
    # Reduce along this buffer's broadcast axes, instead of the call's reduction axes.
    sum_to: int | None = None
    # Visit only index 0 of the batch axes along which this buffer is broadcast.
    restrict_to: int | None = None
    skips_reduction_axes: bool = False  # visit only index 0 of the call's reduction axes


class ExecutionPlan(NamedTuple):
    buffers: tuple[BufferSpec, ...]  # inputs, outputs, temporaries, and then unallocated shapes
    input_count: int
    array_count: int  # inputs, outputs and temporaries
    has_reduction_axes: bool = False
    is_causal: bool = False  # a causal attention mask applies to the last two axes
    # The reduction axes, counted from the last axis, if the `axis` argument does not select them.
    fixed_axes: frozenset[int] = frozenset()
    splits_reduction_axis: bool = False
    reduces_chunks: bool = False  # a row is one element from each chunk
    chunk_count: int = 0  # precondition on the `pieces` argument, unless 0
    added_ndim: int = 0  # the most new axes that any view has
    scalar_argument_count: int = 0
    scalar_count: int = 0  # the scalar arguments, and then the lengths and counts
    is_double: bool = False  # the compute dtype is float64, not float32
    # The indices of float masks, which round to float32's ±max instead of overflowing to ±inf.
    saturating_scalars: frozenset[int] = frozenset()
    min_hoisting_size: int = 0  # in elements of the broadcast shape; see `is_repeated`
    guards: tuple[ScalarGuard, ...] = ()
    shape_guards: tuple[ShapeGuard, ...] = ()
    length_scalars: tuple[LengthScalar, ...] = ()
    launches: tuple[KernelLaunch, ...] = ()
