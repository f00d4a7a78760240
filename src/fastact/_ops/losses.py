"""Cross-entropy losses on logits, for models whose output is softmax or sigmoid."""

from numbers import Integral
from typing import Annotated, Any, Literal

from fastact_kernels.composites import losses
from fastact_kernels.ir.graph import Node, equal, where

from .._frontend import definition, error_bounds
from .._frontend.definition import (
    Axis,
    ClassWeight,
    Data,
    Label,
    Out,
    Parameter,
    Probabilities,
    Role,
    Squeezed,
    Weight,
)
from .registry import define_op, require_at_most, require_nonnegative

_LOSS_MODES = definition.DerivativeMode.VALUE_AND_GRAD, definition.DerivativeMode.BACKWARD

Reduction = Annotated[
    Literal["none", "mean", "sum"], Role.OPTION,
    '"none", "mean" or "sum"; a reduced loss is a scalar of the compute dtype',
]  # fmt: skip
IgnoreIndex = Annotated[int | None, Role.OPTION, "None, or a label whose rows are ignored"]
PositiveWeight = Annotated[
    Any, Role.WEIGHT, "None, a number, or an array that broadcasts to the losses"
]


def _reduce_losses(loss: Node, reduction: str, weight: Node | None = None) -> Node:
    """`weight` is each loss's contribution to the mean's divisor, by default 1."""
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f'reduction must be "none", "mean" or "sum", got {reduction!r}')
    if reduction == "mean":
        weight = loss.graph.constant(1) if weight is None else weight
        return losses.batch_sum(loss) / losses.batch_sum(weight)
    return losses.batch_sum(loss) if reduction == "sum" else loss


def _validate_ignore_index(ignore_index: Any, has_probabilities: bool) -> None:
    is_integer = isinstance(ignore_index, Integral) and not isinstance(ignore_index, bool)
    if not is_integer or abs(int(ignore_index)) > 2**64:
        raise ValueError(f"ignore_index must be None or a 64-bit integer, got {ignore_index!r}")
    if has_probabilities and ignore_index >= 0:
        raise ValueError(
            f"ignore_index={ignore_index} needs integer labels, but labels are probabilities; "
            "omit ignore_index"
        )


@define_op(
    "−log_softmax(logits)[label]",
    "softmax(logits) − onehot(label)",
    "[0, ∞)",
    modes=_LOSS_MODES,
    constraints=(require_nonnegative("label_smoothing"), require_at_most("label_smoothing", 1)),
    folds_defaults=True,
    autocast_to_float32=("cpu", "cuda"),
    error_description="the value has the bound of log_softmax at the label.",
    tolerance_exceptions=(error_bounds.ROWS, error_bounds.LOSSES),
)
def softmax_cross_entropy(
    logits: Data,
    labels: Label,
    axis: Axis = -1,
    *,
    label_smoothing: Parameter = 0.0,
    reduction: Reduction = "none",
    ignore_index: IgnoreIndex = None,
    weight: ClassWeight = None,
    out: Out = None,
) -> Squeezed:
    """The cross-entropy of each row of logits. The options are those of PyTorch's `cross_entropy`.

    A row whose label is negative or `ignore_index` has a loss and a gradient of 0. "mean" divides
    by the sum of `weight[label]` over the other rows, so it is NaN if there are none. With
    probabilities as `labels`, it divides by the number of rows.

    Up to 2²⁴ classes are supported. A label that is too large raises ValueError on the CPU. On a
    GPU it produces NaN, as checking it would synchronize. The tiny loss and gradient of a
    confident, correct prediction stay accurate.

    >>> fa.softmax_cross_entropy.value_and_grad(np.float32([[0, -20]]), [0])
    (array([2.061e-09], dtype=float32), array([[-2.061e-09,  2.061e-09]], dtype=float32))
    >>> fa.softmax_cross_entropy(np.zeros((3, 2)), [0, 1, 255], reduction="mean", ignore_index=255)
    np.float64(0.6931471805599453)
    """
    if ignore_index is not None:
        _validate_ignore_index(ignore_index, isinstance(labels, Probabilities))
    if isinstance(labels, Probabilities):
        loss = losses.cross_entropy_of_probabilities(logits, labels.node, label_smoothing, weight)
        return Squeezed(_reduce_losses(loss, reduction))
    if ignore_index is not None and ignore_index >= 0:
        labels = where(equal(labels, ignore_index), -1, labels)
    loss = losses.cross_entropy_of_labels(logits, labels, label_smoothing, weight)
    return Squeezed(_reduce_losses(loss, reduction, losses.select_label_weight(labels, weight)))


@define_op(
    "softplus(logits) − targets·logits",
    "σ(logits) − targets",
    "[0, ∞)",
    modes=_LOSS_MODES,
    sums_gradients=True,
    forbids_mutual_broadcast=True,
    absorbs_infinite_gradients=False,  # no factor of the gradient can overflow
    autocast_to_float32=("cpu", "cuda"),
    error_bounds=error_bounds.ELEMENTWISE,
    tolerance_exceptions=(error_bounds.LOSSES,),
)
def sigmoid_cross_entropy(
    logits: Data, targets: Weight, reduction: Reduction = "none", pos_weight: PositiveWeight = None,
    *, out: Out = None,
) -> Node:  # fmt: skip
    """The binary cross-entropy of each logit. `targets` are numbers in [0, 1], or booleans.

    One of them must have the losses' shape: logits (n, 1) with targets (n,) raise ValueError.
    As in PyTorch, `pos_weight` multiplies the term −targets·log σ(logits), and "mean" divides by
    the number of losses.
    """
    return _reduce_losses(losses.binary_cross_entropy(logits, targets, pos_weight), reduction)
