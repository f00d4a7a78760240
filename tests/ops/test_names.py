"""`fastact.get` accepts other libraries' names, and matches their definitions."""

import numpy as np
import pytest
from scipy import special

import fastact as fa

X = np.linspace(-12, 12, 96) + 0.0123
SIGMOID, SOFTPLUS, GELU = special.expit(X), np.logaddexp(0, X), X * special.ndtr(X)
GELU_TANH = X / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (X + 0.044715 * X**3)))
ELU, HARD_SIGMOID = np.where(X > 0, X, np.expm1(X)), np.clip(X + 3, 0, 6) / 6

COMMON = {
    "gelu": GELU,
    "leaky_relu": np.where(X > 0, X, 0.01 * X),  # PyTorch's slope. Keras's default is 0.2.
    "linear": X,
    "mish": X * np.tanh(SOFTPLUS),
    "relu": np.maximum(X, 0),
    "relu6": np.clip(X, 0, 6),
    "sigmoid": SIGMOID,
    "silu": X * SIGMOID,
    "swish": X * SIGMOID,
    "tanh": np.tanh(X),
}
# The other keys of ACT2FN in transformers 5.27.
HUGGING_FACE = {
    "gelu_10": np.clip(GELU, -10, 10),
    "gelu_accurate": GELU_TANH,
    "gelu_fast": GELU_TANH,
    "gelu_new": GELU_TANH,
    "gelu_python": GELU,
    "gelu_python_tanh": GELU_TANH,
    "gelu_pytorch_tanh": GELU_TANH,
    "hardswish": X * HARD_SIGMOID,
    "laplace": (1 + special.erf((X - 0.707107) / (0.282095 * np.sqrt(2)))) / 2,
    "prelu": np.where(X > 0, X, 0.25 * X),
    "quick_gelu": X * special.expit(1.702 * X),
    "relu2": np.maximum(X, 0) ** 2,
    "sqrtsoftplus": np.sqrt(SOFTPLUS),
    "xielu": 0.5 * X + 0.8 * np.where(X > 0, X * X, np.expm1(X) - X),
}
# The other names that keras.activations.get accepts in Keras 3.16.
KERAS = {
    "celu": ELU,
    "elu": ELU,
    "exponential": np.exp(X),
    "glu": X[:48] * SIGMOID[48:],
    "hard_shrink": np.where(abs(X) > 0.5, X, 0),
    "hard_sigmoid": HARD_SIGMOID,
    "hard_silu": X * HARD_SIGMOID,
    "hard_swish": X * HARD_SIGMOID,
    "hard_tanh": np.clip(X, -1, 1),
    "log_sigmoid": np.log(SIGMOID),
    "log_softmax": special.log_softmax(X),
    "selu": 1.0507009873554805 * np.where(X > 0, X, 1.6732632423543772 * np.expm1(X)),
    "soft_shrink": np.sign(X) * np.maximum(abs(X) - 0.5, 0),
    "softmax": special.softmax(X),
    "softplus": SOFTPLUS,
    "softsign": X / (1 + abs(X)),
    "sparse_plus": np.select([X <= -1, X < 1], [0, (X + 1) ** 2 / 4], X),
    "sparse_sigmoid": np.clip((X + 1) / 2, 0, 1),
    "sparsemax": np.maximum(X - (X[-3:].sum() - 1) / 3, 0),  # the support has three elements
    "squareplus": (X + np.sqrt(X * X + 4)) / 2,
    "tanh_shrink": X - np.tanh(X),
    "threshold": np.where(X > 1, X, 7),
}
EXPECTED = COMMON | HUGGING_FACE | KERAS
ARGUMENTS = {"prelu": [0.25], "threshold": [1, 7]}


@pytest.mark.parametrize("name", EXPECTED)
def test_name_matches_hugging_face_and_keras(name):
    actual = fa.get(name)(X, *ARGUMENTS.get(name, []))
    np.testing.assert_allclose(actual, EXPECTED[name], rtol=1e-10, atol=1e-14)
