"""Calls of every built-in and of several fused functions, on float64 tensors that require grad."""

import inspect

import torch

import fastact as fa
from fastact import special

from ..support import random_normal
from .container_cases import attention, four_outputs, rms_norm


def create_leaf(*shape, seed=0):
    return torch.tensor(2 * random_normal(shape, float, seed), requires_grad=True)


def describe_builtin(f):
    required = [p.name for p in inspect.signature(f).parameters.values() if p.default is p.empty]
    if "labels" in required:
        return lambda logits: f(logits, torch.tensor([3, -1, 0])), [(3, 4)]
    return f, [(3, 4), *[(4,)] * (len(required) - 1)]


# Each name's function, and the shapes of its arguments.
CALLS = {name: describe_builtin(getattr(fa, name)) for name in fa.names()} | {
    "fused with a reduction": (lambda w, x, eps: rms_norm(w, x, eps=eps * eps), [(4,), (3, 4), ()]),
    "fused with four outputs": (four_outputs, [(3, 4), (4,)]),
    "one of four outputs": (lambda x, bias: four_outputs(x, bias)[2], [(3, 4), (4,)]),
    "fused and causal": (attention, [(3, 4), (4,)]),
    "fused with parts": (fa.fuse(lambda x, c: c[0] * x[..., ::2] * x[..., 1::2]), [(3, 4), (2,)]),
    "a mean loss": (
        lambda x: fa.softmax_cross_entropy(x, torch.tensor([3, -1, 0]), reduction="mean"),
        [(3, 4)],
    ),
    "a tuple of one": (fa.fuse(lambda x: (x * x,)), [(3,)]),
    "beta": (lambda x, beta: fa.swish(beta=beta, x=x), [(3, 4), (4,)]),
    "beta alone": (lambda beta: fa.swish(torch.linspace(-2, 2, 5).double(), beta), [()]),
    "snake with alpha": (fa.snake, [(3, 4), (3, 1)]),
    "xielu with parameters": (fa.xielu, [(3, 4), (1,), (4,), ()]),
    "one tensor twice": (lambda x: fa.swiglu(x, x), [(3,)]),
    "a number as data": (lambda up: fa.geglu(0.5, up), [(3,)]),
    "scale and mask": (
        lambda x, scale, mask: fa.softmax(x, dim=0, scale=scale, mask=mask),
        [(3, 4), (4,), (3, 1)],
    ),
    "a boolean mask": (lambda x: fa.logsumexp(x, None, mask=torch.arange(4) > 0), [(3, 4)]),
    "a named variant": (fa.get("quick_gelu"), [(3,)]),
    "erfc": (special.erfc, [(3,)]),
    "weights": (lambda a, b: special.logsumexp(a, 1, b, return_sign=True), [(3, 4), (4,)]),
}


def create_call(name):
    f, shapes = CALLS[name]
    return f, [create_leaf(*shape, seed=k) for k, shape in enumerate(shapes)]
