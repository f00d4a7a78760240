"""The naive textbook expression of each activation, from which baselines.py builds its calls.

They are for timing only: many overflow or cancel. `m` is a namespace of math functions, for NumPy
arrays or for libm. `m.indicator(condition, like, value=1)` is `value` where true and 0 elsewhere.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

# Cost relative to identity, as commonly quoted.
TEXTBOOK_COSTS = {"identity": 1, "relu": 1, "sigmoid": 10, "tanh": 10}

Expression = Callable[[Any, Any], Any]


def _sigmoid(m: Any, x: Any) -> Any:
    return 1 / (1 + m.exp(-x))


def _softplus(m: Any, x: Any) -> Any:
    return m.log1p(m.exp(x))


def _normal_cdf(m: Any, x: Any) -> Any:
    return 0.5 * (1 + m.erf(x * 0.70710678))


def _gelu_tanh_term(m: Any, x: Any) -> Any:
    return m.tanh(x * (0.79788456 + 0.03567741 * (x * x)))


def _gelu_tanh_derivative(m: Any, x: Any) -> Any:
    t = _gelu_tanh_term(m, x)
    return 0.5 * (1 + t + x * (1 - t * t) * (0.79788456 + 0.10703222 * (x * x)))


def _mish_derivative(m: Any, x: Any) -> Any:
    t = m.tanh(_softplus(m, x))
    return t + x * _sigmoid(m, x) * (1 - t * t)


def _make_elu(alpha: float, scale: float = 1) -> tuple[Expression, Expression]:
    def multiply(factor: float, value: Any) -> Any:
        return value if factor == 1 else factor * value

    return (
        lambda m, x: multiply(scale, m.where(x > 0, x, multiply(alpha, m.expm1(x)))),
        lambda m, x: multiply(scale, m.where(x > 0, 1, multiply(alpha, m.exp(x)))),
    )


def _make_boxcar(low: float, high: float, height: float = 1) -> Expression:
    return lambda m, x: m.indicator((x > low) & (x < high), x, height)


_ONE: Expression = lambda m, x: m.full_like(x, 1)  # noqa: E731
_SILU: tuple[Expression, Expression] = (
    lambda m, x: x / (1 + m.exp(-x)),
    lambda m, x: (s := _sigmoid(m, x)) * (1 + x * (1 - s)),
)

# (forward, derivative), with default parameters.
EXPRESSIONS: dict[str, tuple[Expression, Expression]] = {
    "identity": (lambda m, x: m.copy(x), _ONE),
    "linear": (lambda m, x: 1.0 * x, _ONE),
    "step": (lambda m, x: m.indicator(x > 0, x), lambda m, x: m.full_like(x, 0)),
    "sigmoid": (_sigmoid, lambda m, x: (s := _sigmoid(m, x)) * (1 - s)),
    "tanh": (lambda m, x: m.tanh(x), lambda m, x: 1 - (t := m.tanh(x)) * t),
    "softsign": (lambda m, x: x / (1 + abs(x)), lambda m, x: 1 / ((d := 1 + abs(x)) * d)),
    "relu": (lambda m, x: m.maximum(x, 0), lambda m, x: m.indicator(x > 0, x)),
    "leaky_relu": (
        lambda m, x: m.maximum(x, 0.01 * x),
        lambda m, x: m.indicator(x > 0, x, 0.99) + 0.01,
    ),
    "elu": _make_elu(1),
    "softplus": (_softplus, _sigmoid),
    "gelu": (
        lambda m, x: x * _normal_cdf(m, x),
        lambda m, x: _normal_cdf(m, x) + x * 0.39894228 * m.exp(-0.5 * x * x),
    ),
    "gelu_tanh": (lambda m, x: 0.5 * x * (1 + _gelu_tanh_term(m, x)), _gelu_tanh_derivative),
    "silu": _SILU,
    "swish": _SILU,
    "log_sigmoid": (lambda m, x: -_softplus(m, -x), lambda m, x: 1 / (1 + m.exp(x))),
    "mish": (lambda m, x: x * m.tanh(_softplus(m, x)), _mish_derivative),
    "selu": _make_elu(1.67326324, 1.05070099),
    "celu": _make_elu(1),
    "relu6": (lambda m, x: m.clip(x, 0, 6), _make_boxcar(0, 6)),
    "hard_swish": (
        lambda m, x: x * m.clip(x / 6 + 0.5, 0, 1),
        lambda m, x: m.where(x <= -3, 0, m.where(x >= 3, 1, x / 3 + 0.5)),
    ),
    "hard_tanh": (lambda m, x: m.clip(x, -1, 1), _make_boxcar(-1, 1)),
    "hard_sigmoid": (lambda m, x: m.clip(x / 6 + 0.5, 0, 1), _make_boxcar(-3, 3, 1 / 6)),
    "squared_relu": (lambda m, x: (r := m.maximum(x, 0)) * r, lambda m, x: 2 * m.maximum(x, 0)),
}


def _subtract_max(x: Any) -> Any:
    return x - x.max(-1, keepdims=True)


def _log_softmax(x: Any) -> Any:
    return (shifted := _subtract_max(x)) - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _sparsemax(x: Any) -> Any:
    counts = np.arange(1, x.shape[-1] + 1, dtype=x.dtype)
    thresholds = (np.sort(x)[..., ::-1].cumsum(-1) - 1) / counts
    return np.maximum(x - thresholds.max(-1, keepdims=True), 0)


# The other functions have only a forward form, and no libm baseline.
NUMPY_FORWARD_EXPRESSIONS: dict[str, Callable[..., Any]] = {
    "swiglu": lambda gate, up: gate / (1 + np.exp(-gate)) * up,
    "reglu": lambda gate, up: np.maximum(gate, 0) * up,
    "softmax": lambda x: (e := np.exp(_subtract_max(x))) / e.sum(-1, keepdims=True),
    "log_softmax": _log_softmax,
    "logsumexp": lambda x: (a := x.max(-1)) + np.log(np.exp(x - a[:, None]).sum(-1)),
    "sparsemax": _sparsemax,
    "prelu": lambda x, weight: np.where(x > 0, x, weight * x),
    "glu": lambda x: (halves := np.split(x, 2, -1))[0] / (1 + np.exp(-halves[1])),
    "maxout": lambda x: np.maximum(x[:, ::2], x[:, 1::2]),
    "hard_shrink": lambda x: np.where(abs(x) > 0.5, x, 0),
    "soft_shrink": lambda x: x - np.clip(x, -0.5, 0.5),
    "tanh_shrink": lambda x: x - np.tanh(x),
    "threshold": lambda x: np.where(x > 0, x, 0),
    "squareplus": lambda x: 0.5 * (x + np.sqrt(x * x + 4)),
    "sparse_plus": lambda x: np.where(x >= 1, x, np.maximum(x + 1, 0) ** 2 / 4),
    "sparse_sigmoid": lambda x: np.clip(0.5 * x + 0.5, 0, 1),
    "exponential": np.exp,
    "softcap": lambda x: 30 * np.tanh(x / 30),
    "snake": lambda x: x + np.sin(x) ** 2,
    "xielu": lambda x: 0.8 * np.where(x > 0, x * x, np.expm1(x) - x) + 0.5 * x,
    "softmax_cross_entropy": lambda x, labels: -_log_softmax(x)[np.arange(len(x)), labels],
    "sigmoid_cross_entropy": lambda x, y: np.maximum(x, 0) - x * y + np.log1p(np.exp(-abs(x))),
}


class NumPyNamespace:
    """The namespace `m` for arrays. NumPy has no erf; pass SciPy's in `extras` if needed."""

    def __init__(self, numpy: Any, **extras: Any) -> None:
        names = "exp", "expm1", "log1p", "tanh", "where", "maximum", "clip", "full_like", "copy"
        vars(self).update({name: getattr(numpy, name) for name in names}, **extras)

    @staticmethod
    def indicator(condition: Any, like: Any, value: float = 1) -> Any:
        mask = condition.astype(like.dtype)
        return mask if value == 1 else mask * value
