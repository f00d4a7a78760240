"""The NumPy/SciPy baseline: the textbook expression, and a single ufunc where one exists."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from scipy import special

from fastact.accuracy.references import GATES
from fastact.costs.textbook import EXPRESSIONS, NumPyNamespace

from . import Call, Request

xp = NumPyNamespace(np, erf=special.erf)
# Each is called as f(x, out), where `out` may be None.
UFUNCS = {
    "identity": lambda x, out: x.copy("K") if out is None else np.copyto(out, x) or out,
    "sigmoid": special.expit,
    "tanh": np.tanh,
    "relu": lambda x, out: np.maximum(x, 0, out=out),
    "softplus": lambda x, out: np.logaddexp(x, 0, out=out),
    "gelu": lambda x, out: np.multiply(x, special.ndtr(x), out=out),
    "log_sigmoid": special.log_expit,
    "relu6": lambda x, out: np.clip(x, 0, 6, out=out),
    "hard_tanh": lambda x, out: np.clip(x, -1, 1, out=out),
}


def softmax(x, axis=-1, scale=None, mask=None, out=None):
    z = x if scale is None else x * scale
    z = z if mask is None else np.add(z, mask, out=z)
    z = np.subtract(z, z.max(axis, keepdims=True), out=out)
    np.exp(z, out=z)
    z /= z.sum(axis, keepdims=True)
    return z


def create_implementations(request: Request) -> Iterator[Call]:
    name, x, options = request.name, request.x, dict(request.options)
    if x.dtype.kind != "f":  # bfloat16 is not a native NumPy dtype
        return
    out = np.empty_like(x) if request.may_preallocate else None
    if request.mode == "backward":
        if name in EXPRESSIONS:
            yield lambda: np.multiply(request.arrays[0], EXPRESSIONS[name][1](xp, x), out=out)
    elif name in EXPRESSIONS:
        yield partial(EXPRESSIONS[name][0], xp, x)
        if name in UFUNCS:
            yield partial(UFUNCS[name], x, out)
    elif name in GATES:
        yield lambda: np.multiply(EXPRESSIONS[GATES[name]][0](xp, x), request.arrays[1], out=out)
    elif name == "softmax":
        if options.pop("causal", False):
            options["mask"] = np.triu(np.full(x.shape[-2:], -np.inf, x.dtype), 1)
        yield partial(softmax, x, out=out, **options)
    elif name in ("log_softmax", "logsumexp"):
        yield partial(getattr(special, name), x, options.get("axis", -1))
    elif name == "maxout":
        yield lambda: np.maximum(x[..., ::2], x[..., 1::2])
