"""softmax, log_softmax and logsumexp, with optional masks, and sparsemax."""

import math

from fastact_kernels.composites import rows, simplex
from fastact_kernels.ir.graph import Node

from .._frontend import error_bounds
from .._frontend.definition import Axes, Causal, Data, Flag, Mask, Out, RowParameter, Squeezed
from .registry import define_op


@define_op(
    "eᶻ/Σ eᶻ, z = scale·x + mask",
    "scale·y·(dy − Σ dy·y)",
    "[0, 1]",
    masked_value=0.0,
    from_output=rows.softmax_backward_from_output,
    saves_output=True,
    error_description="the value is within 8 + d ULP of the compute dtype, where d = max z − z.",
    tolerance_exceptions=(error_bounds.ROWS,),
    autocast_to_float32=("cuda",),
)
def softmax(
    x: Data, axis: Axes = -1, scale: RowParameter = 1.0, mask: Mask = None, causal: Causal = False,
    *, out: Out = None,
) -> Node:  # fmt: skip
    """Convert logits to probabilities along an axis. A float mask is added after scaling.

    Masked entries are ignored, even if they are NaN. The output is exactly 0 for masked entries,
    for −inf, and for a fully masked row. It is NaN for a row that contains NaN or +inf, or only
    −inf. With `causal`, a single query attends to every key, as decoding with a cache requires.

    >>> fa.softmax(np.zeros((2, 2)), causal=True)
    array([[1. , 0. ],
           [0.5, 0.5]])
    """
    return rows.softmax(rows.logits(x, scale, mask))


@define_op(
    "z − log Σ eᶻ, z = scale·x + mask",
    "scale·(dy − eʸ·Σ dy)",
    "(−∞, 0]",
    masked_value=-math.inf,
    from_output=rows.log_softmax_backward_from_output,
    error_description="the value is within 8 ULP of the compute dtype.",
    tolerance_exceptions=(error_bounds.ROWS,),
    autocast_to_float32=("cuda",),
)
def log_softmax(
    x: Data, axis: Axes = -1, scale: RowParameter = 1.0, mask: Mask = None, causal: Causal = False,
    *, out: Out = None,
) -> Node:  # fmt: skip
    """The logarithm of `softmax`, with the same arguments.

    The output is −inf for masked entries. At the row's maximum it stays accurate even near 0.

    >>> fa.log_softmax(np.float32([0, -20]))
    array([-2.061e-09, -2.000e+01], dtype=float32)
    """
    return rows.log_softmax(rows.logits(x, scale, mask))


@define_op(
    "log Σ eˣ",
    "softmax(x)",
    "(−∞, ∞)",
    masked_value=-math.inf,
    error_description="the value is within 4 ULP of max(|result|, |max z|, 1), where z = x + mask.",
    tolerance_exceptions=(error_bounds.ROWS,),
    autocast_to_float32=("cuda",),
)
def logsumexp(
    x: Data, axis: Axes = -1, keepdims: Flag = False, *, mask: Mask = None, out: Out = None
) -> Node | Squeezed:
    """A smooth maximum along an axis. It returns the limit at infinities, −inf for an empty row."""
    total = rows.logsumexp(x if mask is None else rows.logits(x, x.graph.constant(1), mask))
    return total if keepdims else Squeezed(total)


@define_op(
    "max(x − τ, 0), with τ such that Σ y = 1",
    "dy − mean(dy where y > 0) if y > 0 else 0",
    "[0, 1]",
    from_output=simplex.sparsemax_backward_from_output,
    saves_output=True,
    error_description="the value is within 16 ULP of the row's largest output.",
    tolerance_exceptions=(error_bounds.ROWS,),
    paper="Martins and Astudillo, 2016, https://arxiv.org/abs/1602.02068",
)
def sparsemax(x: Data, axis: Axes = -1, *, out: Out = None) -> Node:
    """The Euclidean projection of each row onto the probability simplex.

    Unlike `softmax`, it returns exact zeros: for −inf, and for every logit that is 1 or more below
    the row's maximum. The output is NaN for a row that contains NaN or +inf, or only −inf.

    >>> fa.sparsemax(np.float32([1, 0.5, -1]))
    array([0.75, 0.25, 0.  ], dtype=float32)
    """
    return simplex.sparsemax(x)
