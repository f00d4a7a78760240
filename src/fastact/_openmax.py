"""OpenMax: a softmax with an extra "unknown" class, for inputs unlike the training data."""

from __future__ import annotations

import sys
from numbers import Integral
from typing import TYPE_CHECKING, Any, Self, overload

import numpy as np

from ._frontend import arrays
from ._frontend.definition import ArrayLike
from ._interop.libraries import get_library_name, is_cupy
from ._ops.softmax import softmax

if TYPE_CHECKING:
    from . import _types

AnyArray = Any  # a NumPy or a CuPy array


# The authors' code fits the Weibull to (distance − smallest tail distance + _SHIFT).
_SHIFT = 10_000.0
# For each `distance`, the weights of the Euclidean and the cosine distance.
_DISTANCE_WEIGHTS = {"eucos": (1 / 200, 1.0), "euclidean": (1.0, 0.0), "cosine": (0.0, 1.0)}
_BLOCK_ELEMENTS = {"numpy": 2**15, "cupy": 2**22}  # rows are scored in blocks, to bound memory


class OpenMax:
    """Open-set recognition on a classifier's logits.

    For each class, `fit` computes the mean of the correctly classified logit vectors, and fits a
    Weibull distribution to the `tail_size` largest distances from it. Prediction moves a fraction
    of each of a row's `alpha` highest logits to an "unknown" logit. The fraction grows with the
    row's distance from that class's mean. `distance` is "euclidean", "cosine" or "eucos"
    (Euclidean/200 + cosine).

    It follows scikit-learn's conventions. CuPy logits are scored on their device.

    Paper: Bendale and Boult, 2016, https://arxiv.org/abs/1511.06233
    """

    def __init__(self, tail_size: int = 20, alpha: int = 10, distance: str = "eucos") -> None:
        self.tail_size, self.alpha, self.distance = tail_size, alpha, distance

    def fit(self, logits: ArrayLike, labels: ArrayLike) -> Self:
        """Fit to logits of shape (rows, N) and their true labels, which range from 0 to N − 1."""
        self._check_parameters()
        # The fit is small, so it runs on the host.
        logits, labels = (a.get() if is_cupy(a) else a for a in (logits, labels))
        logits = _convert_logits("OpenMax.fit", logits)
        labels = _validate_labels(labels, logits)
        is_correct = logits.argmax(axis=1) == labels
        means, tails = [], []
        for label in range(logits.shape[1]):
            rows = logits[is_correct & (labels == label)].astype(np.float64)
            if len(rows) < self.tail_size:
                raise ValueError(
                    f"OpenMax.fit: class {label} has {len(rows)} correctly classified rows, "
                    f"fewer than tail_size={self.tail_size}; add data or reduce tail_size"
                )
            means.append(rows.mean(axis=0))
            tails.append(np.sort(self._compute_distances(np, rows, means[-1]))[-self.tail_size :])
            if not tails[-1][-1] - tails[-1][0] > 1e-12 * max(tails[-1][-1], 1e-3):
                raise ValueError(
                    f"OpenMax.fit: the {self.tail_size} largest distances of class {label} are "
                    "all equal, so no distribution can be fitted; add data or increase tail_size"
                )
        tail = np.array(tails)
        self.means_, self.tail_starts_ = np.array(means), tail[:, 0]
        self.shapes_, self.log_scales_ = _fit_weibull(np.log1p((tail - tail[:, :1]) / _SHIFT))
        self.n_features_in_ = logits.shape[1]
        self.classes_ = np.append(np.arange(logits.shape[1]), -1)
        return self

    @overload
    def predict_proba(self, logits: _types.Masked) -> Any: ...
    @overload
    def predict_proba(self, logits: _types.Array) -> _types.Result: ...
    @overload
    def predict_proba(self, logits: _types.Other) -> Any: ...
    def predict_proba(self, logits: ArrayLike) -> AnyArray:
        """Return (rows, N + 1) probabilities, the last for "unknown". NaN for a non-finite row."""
        if not hasattr(self, "means_"):
            raise ValueError("OpenMax: this instance is not fitted yet; call fit(logits, labels)")
        self._check_parameters()
        logits = _convert_logits("OpenMax", logits)
        rows, class_count = logits.shape
        if class_count != self.n_features_in_:
            raise ValueError(
                f"OpenMax: logits must have {self.n_features_in_} columns, as in fit, "
                f"got {class_count}"
            )
        xp = sys.modules["cupy"] if is_cupy(logits) else np
        block = max(1, _BLOCK_ELEMENTS[xp.__name__] // class_count)
        with np.errstate(all="ignore") if xp is np else logits.device:
            result = xp.empty((rows, class_count + 1), arrays.promote_dtypes([logits.dtype]))
            fitted = self.means_, self.tail_starts_, self.shapes_, self.log_scales_
            model = [xp.asarray(array) for array in fitted]
            for start in range(0, rows, block):
                batch = logits[start : start + block].astype(np.float64, order="C")
                result[start : start + block] = softmax(self._revise_logits(xp, batch, *model))
        return result

    @overload
    def predict(self, logits: _types.Masked) -> Any: ...
    @overload
    def predict(self, logits: _types.Array) -> _types.Result: ...
    @overload
    def predict(self, logits: _types.Other) -> Any: ...
    def predict(self, logits: ArrayLike) -> AnyArray:
        """Return each row's most probable class: −1 if it is "unknown" or the row is not finite."""
        probabilities = self.predict_proba(logits)
        best, unknown = probabilities.argmax(axis=1), probabilities[:, -1]
        return (best + 1) * ((best < self.n_features_in_) & (unknown == unknown)) - 1

    def score(self, logits: ArrayLike, labels: ArrayLike) -> float:
        """Return the accuracy. Rows of an unknown class must have the label −1."""
        return float((self.predict(logits) == labels).mean())

    def _revise_logits(
        self, xp: Any, logits: AnyArray, means: AnyArray, starts: AnyArray, shapes: AnyArray,
        log_scales: AnyArray,
    ) -> AnyArray:  # fmt: skip
        """Return the revised logits, with an extra column for "unknown"."""
        rows, class_count = logits.shape
        revised = xp.concatenate([logits, xp.zeros((rows, 1))], axis=1)
        alpha, row = min(self.alpha, class_count), xp.arange(rows)
        ranking = xp.argsort(-logits, axis=1, kind="stable")
        for rank in range(alpha):
            top = ranking[:, rank]
            excess_distance = self._compute_distances(xp, logits, means[top]) - starts[top]
            log_ratio = xp.log1p(xp.maximum(excess_distance / _SHIFT, -1)) - log_scales[top]
            outlier_probability = -xp.expm1(-xp.exp(shapes[top] * log_ratio))
            transferred = logits[row, top] * outlier_probability * ((alpha - rank) / alpha)
            revised[row, top] -= transferred
            revised[:, -1] += transferred
        revised[:, -1] += 0 * logits.sum(axis=1)  # NaN if any logit is not finite
        return revised

    def _compute_distances(self, xp: Any, rows: AnyArray, means: AnyArray) -> AnyArray:
        """Avoids a matrix product, whose rounding would depend on the batch size."""

        def norm(vectors: AnyArray) -> AnyArray:
            return xp.sqrt((vectors * vectors).sum(axis=-1))

        euclidean, cosine = _DISTANCE_WEIGHTS[self.distance]
        norm_product = xp.maximum(norm(rows) * norm(means), sys.float_info.min)
        similarity = (rows * means).sum(axis=-1) / norm_product
        return euclidean * norm(rows - means) + cosine * (1 - similarity)

    def _check_parameters(self) -> None:
        for name, minimum in (("tail_size", 2), ("alpha", 1)):
            value = getattr(self, name)
            if not isinstance(value, Integral) or int(value) < minimum:
                raise ValueError(f"OpenMax: {name} must be an integer ≥ {minimum}, got {value!r}")
        if self.distance not in _DISTANCE_WEIGHTS:
            expected = ", ".join(map(repr, _DISTANCE_WEIGHTS))
            raise ValueError(f"OpenMax: distance must be one of {expected}, got {self.distance!r}")

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {"tail_size": self.tail_size, "alpha": self.alpha, "distance": self.distance}

    def set_params(self, **parameters: Any) -> Self:
        if unknown := parameters.keys() - self.get_params().keys():
            raise ValueError(f"OpenMax: {min(unknown)!r} is not one of {[*self.get_params()]}")
        vars(self).update(parameters)
        return self

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import ClassifierTags, Tags, TargetTags

        return Tags("classifier", TargetTags(required=True), classifier_tags=ClassifierTags())

    def __repr__(self) -> str:
        return f"OpenMax({', '.join(f'{k}={v!r}' for k, v in self.get_params().items())})"


def _convert_logits(caller: str, logits: ArrayLike) -> AnyArray:
    # As in scikit-learn, a DataFrame's labels are ignored.
    matrix = np.asarray(logits) if get_library_name(logits) and not is_cupy(logits) else logits
    shape = matrix.shape if is_cupy(matrix) else arrays.read_array(caller, "logits", matrix).shape
    if len(shape) != 2 or not shape[1]:
        raise ValueError(f"{caller}: logits must have shape (rows, classes), got {shape}")
    return matrix if is_cupy(matrix) else np.asarray(matrix)


def _validate_labels(labels: ArrayLike, logits: AnyArray) -> AnyArray:
    labels, (rows, class_count) = np.asarray(labels), logits.shape
    if labels.shape != (rows,):
        raise ValueError(f"OpenMax.fit: labels must have shape ({rows},), got {labels.shape}")
    is_numeric = labels.dtype.kind in "biuf"
    invalid = np.setdiff1d(labels, np.arange(class_count)) if is_numeric else labels
    if invalid.size:
        raise ValueError(
            f"OpenMax.fit: labels must be class indices from 0 to {class_count - 1}, "
            f"got {invalid.tolist()[0]!r}"
        )
    if not (is_finite := np.isfinite(logits).all(axis=1)).all():
        row = is_finite.argmin()
        raise ValueError(f"OpenMax.fit: row {row} of logits (class {labels[row]}) is not finite")
    return labels


def _fit_weibull(logs: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Return the maximum-likelihood shape and log scale for each row of ascending log samples.

    Bisection solves for the shape k: 1/k = (mean of logs, weighted by sampleᵏ) − (mean of logs).
    """
    shifted = logs - logs[:, -1:]
    # The right side increases with k towards −mean(shifted), so the root exceeds its reciprocal.
    low = -1 / shifted.mean(axis=1)
    high = low * 1e6
    for _ in range(60):
        shape = np.sqrt(low * high)
        weights = np.exp(shape[:, None] * shifted)
        weighted = (weights * shifted).sum(axis=1) / weights.sum(axis=1)
        is_too_low = 1 / shape > weighted - shifted.mean(axis=1)
        low, high = np.where(is_too_low, shape, low), np.where(is_too_low, high, shape)
    return shape, logs[:, -1] + np.log(weights.mean(axis=1)) / shape
