"""Independent references for the built-ins that are not a function of a single element.

These are the row functions, the losses, and the functions of several arrays. A reference is the
definition in plain NumPy, for moderate float64 inputs. tests/accuracy/test_references.py compares
each function with it, and each backward pass with its finite differences. That detects a wrong
definition; tests of the ULP bounds and of special values are written per function.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .arithmetic import FLOAT64
from .references import GATES, REFERENCES, Reference
from .ulp import Array


class ArrayReference(NamedTuple):
    value: Callable[..., Array]  # with the built-in's parameter names and defaults
    # The arguments of some calls, which together must use every parameter. The backward pass is
    # tested for each argument that is a float array.
    test_calls: list[dict[str, Any]]


def _softmax(
    x: Array, axis: Any = -1, scale: Any = 1.0, mask: Array = None, causal: bool = False
) -> Array:
    weights = np.exp(scale * x) * _get_mask_factor(mask)
    if causal:  # the last query attends to every key
        weights = np.tril(weights, x.shape[-1] - x.shape[-2])
    return weights / weights.sum(axis, keepdims=True)


def _get_mask_factor(mask: Array) -> Array:
    """A boolean mask selects elements, and a float mask is added to the logits."""
    return 1 if mask is None else mask if mask.dtype == bool else np.exp(mask)


def _logsumexp(x: Array, axis: Any = -1, keepdims: bool = False, mask: Array = None) -> Array:
    return np.log((np.exp(x) * _get_mask_factor(mask)).sum(axis, keepdims=keepdims))


def _softmax_cross_entropy(
    logits: Array, labels: Array, axis: int = -1, label_smoothing: float = 0.0,
    reduction: str = "none", ignore_index: int | None = None, weight: Any = 1,
) -> Array:  # fmt: skip
    log_p = np.log(_softmax(np.moveaxis(logits, axis, -1)))
    class_count, weight = log_p.shape[-1], np.asarray(weight, float)
    if labels.dtype.kind in "iu":
        is_counted = ((labels >= 0) & (labels != ignore_index))[..., None]
        targets = is_counted & (labels[..., None] == np.arange(class_count))
        divisor = (targets * weight).sum()
    else:
        is_counted, targets = True, np.moveaxis(labels, axis, -1)
        divisor = log_p[..., 0].size
    targets = (1 - label_smoothing) * targets + label_smoothing / class_count * is_counted
    return _reduce_losses(-(weight * targets * log_p).sum(-1), reduction, divisor)


def _sigmoid_cross_entropy(
    logits: Array, targets: Array, reduction: str = "none", pos_weight: Any = 1
) -> Array:
    positive, negative = np.logaddexp(0, -logits), np.logaddexp(0, logits)
    losses = pos_weight * targets * positive + (1 - targets) * negative
    return _reduce_losses(losses, reduction, losses.size)


def _reduce_losses(losses: Array, reduction: str, divisor: Any) -> Array:
    return losses if reduction == "none" else losses.sum() / (divisor if reduction == "mean" else 1)


def _sparsemax(x: Array, axis: int = -1) -> Array:
    """The threshold is the largest of (Σ of the k largest − 1)/k."""
    sums = -np.sort(-np.moveaxis(x, axis, -1)).cumsum(-1)
    threshold = ((sums - 1) / np.arange(1, x.shape[axis] + 1)).max(-1)
    return np.maximum(x - np.expand_dims(threshold, axis), 0)


def _glu(x: Array, axis: int = -1) -> Array:
    a, b = np.split(x, 2, axis)
    return a / (1 + np.exp(-b))


def _maxout(x: Array, pieces: int = 2, axis: int = -1) -> Array:
    return np.maximum.reduceat(x, range(0, x.shape[axis], pieces), axis)


def _rms_norm(x: Array, weight: Any = 1, eps: float = 1e-6, axis: int = -1) -> Array:
    return x / np.sqrt((x * x).mean(axis, keepdims=True) + eps) * weight


def _layer_norm(
    x: Array, weight: Any = 1, bias: Any = 0, eps: float = 1e-5, axis: int = -1
) -> Array:
    return _rms_norm(x - x.mean(axis, keepdims=True), weight, eps, axis) + bias


def _make_gated(name: str) -> Callable[..., Array]:
    def gated(gate: Array, up: Array, approximate: str = "none") -> Array:
        return REFERENCES[name + "_tanh" * (approximate == "tanh")].value(FLOAT64, gate) * up

    return gated


_X, _Y = np.random.default_rng(0).normal(0, 1.5, (2, 2, 4, 6))
_WEIGHT = _Y[0, 0]  # broadcasts against _X
_LABELS = np.arange(8).reshape(2, 4) % 6
_LOSS_OPTIONS = {"label_smoothing": 0.1, "reduction": "mean", "weight": np.arange(1, 7)}
_GATED_CALLS = [{"gate": _X, "up": _Y}]
_NORM_CALLS: list[dict[str, Any]] = [
    {"x": _X},
    {"x": _X, "weight": _Y[0, :, :1], "eps": 0.1, "axis": 1},
]
_SOFTMAX_CALLS: list[dict[str, Any]] = [
    {"x": _X, "axis": 1},
    {"x": _X, "scale": 0.7, "mask": _Y, "causal": True},
]

ARRAY_REFERENCES = {
    "softmax": ArrayReference(_softmax, _SOFTMAX_CALLS),
    "log_softmax": ArrayReference(lambda **kwargs: np.log(_softmax(**kwargs)), _SOFTMAX_CALLS),
    "logsumexp": ArrayReference(
        _logsumexp, [{"x": _X}, {"x": _X, "axis": 1, "keepdims": True, "mask": _Y > -1}]
    ),
    "softmax_cross_entropy": ArrayReference(
        _softmax_cross_entropy,
        [
            {"logits": _X, "labels": _LABELS},
            {"logits": _X.mT, "labels": _LABELS, "axis": 1, "label_smoothing": 0.1},
            {"logits": _X, "labels": _LABELS, **_LOSS_OPTIONS, "ignore_index": 1},
            {"logits": _X, "labels": _softmax(_Y), **_LOSS_OPTIONS},
        ],
    ),
    "sigmoid_cross_entropy": ArrayReference(
        _sigmoid_cross_entropy,
        [
            {"logits": _X, "targets": abs(_Y) / 10},
            {"logits": _X, "targets": abs(_Y) / 10, "reduction": "mean", "pos_weight": _WEIGHT**2},
        ],
    ),
    "sparsemax": ArrayReference(_sparsemax, [{"x": _X}, {"x": _X / 4, "axis": 1}]),
    "rms_norm": ArrayReference(_rms_norm, _NORM_CALLS),
    "layer_norm": ArrayReference(
        _layer_norm, [*_NORM_CALLS, {"x": _X, "weight": _WEIGHT, "bias": _Y[1, 0]}]
    ),
    "glu": ArrayReference(_glu, [{"x": _X}, {"x": _X, "axis": 1}]),
    "maxout": ArrayReference(_maxout, [{"x": _X, "axis": 1}, {"x": _X, "pieces": 3}]),
    "prelu": ArrayReference(
        lambda x, weight: np.where(x > 0, x, weight * x), [{"x": _X, "weight": _WEIGHT}]
    ),
    "swiglu": ArrayReference(_make_gated(GATES["swiglu"]), _GATED_CALLS),
    "reglu": ArrayReference(_make_gated(GATES["reglu"]), _GATED_CALLS),
    "geglu": ArrayReference(
        _make_gated(GATES["geglu"]), [*_GATED_CALLS, {"gate": _X, "up": _Y, "approximate": "tanh"}]
    ),
}
# Every built-in function must have an entry.
BUILTIN_REFERENCES: dict[str, Reference | ArrayReference] = {**REFERENCES, **ARRAY_REFERENCES}
