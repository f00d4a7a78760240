"""Look up an activation by its name in fastact or in another library."""

from functools import cache
from typing import Any

from .._dispatch.function import Function
from .registry import REGISTRY
from .self_gated import gelu_10, quick_gelu
from .sigmoidal import laplace, sqrt_softplus

# Names in PyTorch, JAX, Keras, scikit-learn and Hugging Face, beyond case and punctuation.
_ALIASES = {
    "gelu": ["gelu_python"],
    "gelu_tanh": [
        "gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh", "gelu_python_tanh",
    ],
    "hard_swish": ["hard_silu"],
    "log_sigmoid": ["log_expit"],
    "sigmoid": ["logistic", "expit"],
    "squared_relu": ["relu2"],
}  # fmt: skip


def _normalize_name(name: str) -> str:
    """Map "LeakyReLU", "leaky-relu" and "leaky_relu" to the same string."""
    return "".join(filter(str.isalnum, name.lower()))


@cache
def _index_by_name() -> dict[str, Function[...]]:
    index = REGISTRY | {f.name: f for f in (quick_gelu, gelu_10, laplace, sqrt_softplus)}
    return index | {alias: index[name] for name in _ALIASES for alias in _ALIASES[name]}


@cache
def _index_by_normalized_name() -> dict[str, Function[...]]:
    return {_normalize_name(name): function for name, function in _index_by_name().items()}


def get(name: str) -> Any:
    """Return an activation by its name in fastact, PyTorch, JAX, Keras or another library.

    The names of scikit-learn and Hugging Face work too. Case and punctuation are ignored. Where
    libraries disagree, fastact's defaults apply: "gelu" is exact, and "leaky_relu" has PyTorch's
    slope of 0.01, not Keras's 0.2.

    >>> fa.get("gelu_new").grad(0.0)
    np.float64(0.5)
    """
    if not isinstance(name, str):
        raise TypeError(f"get: name must be a string, got {type(name).__name__}")
    if function := _index_by_normalized_name().get(_normalize_name(name)):
        return function
    from difflib import get_close_matches

    suggestions = " or ".join(map(repr, get_close_matches(name.lower(), _index_by_name())))
    hint = f"did you mean {suggestions}?" if suggestions else f"choose from {', '.join(names())}"
    raise ValueError(f"get: unknown activation {name!r}; {hint}")


def names() -> list[str]:
    """Return the names of all built-in functions."""
    return list(REGISTRY)
