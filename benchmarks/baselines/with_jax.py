"""The JAX baseline: jitted functions on JAX arrays. Its thread count follows the CPU affinity."""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
from jax import nn

from . import Call, Request

jax.config.update("jax_enable_x64", True)


def softmax(x, axis=-1, scale=None, causal=False):
    x = x if scale is None else x * scale
    return nn.softmax(
        jnp.where(jnp.tri(x.shape[-1], dtype=bool), x, -jnp.inf) if causal else x, axis
    )


# The functions that `jax.nn` does not have under fastact's name and defaults.
FUNCTIONS = {
    "identity": jnp.copy,
    "linear": lambda x: x * 1.0,
    "step": lambda x: (x > 0).astype(x.dtype),
    "tanh": jnp.tanh,
    "softsign": nn.soft_sign,
    "gelu": partial(nn.gelu, approximate=False),
    "gelu_tanh": nn.gelu,
    "squared_relu": lambda x: jnp.square(nn.relu(x)),
    "swiglu": lambda gate, up: nn.silu(gate) * up,
    "geglu": lambda gate, up: nn.gelu(gate, approximate=False) * up,
    "reglu": lambda gate, up: nn.relu(gate) * up,
    "prelu": lambda x, weight: jnp.where(x > 0, x, weight * x),
    "maxout": lambda x: jnp.maximum(x[..., ::2], x[..., 1::2]),
    "logsumexp": partial(nn.logsumexp, axis=-1),
    "softmax": softmax,
}


def create_implementations(request: Request) -> Iterator[Call]:
    if not request.x.flags.c_contiguous:  # JAX has no strided arrays
        return
    function = partial(FUNCTIONS.get(request.name) or getattr(nn, request.name), **request.options)

    def backward(dy, *inputs):
        result, vjp = jax.vjp(function, *inputs)
        return vjp(jnp.broadcast_to(dy, result.shape))

    compiled = jax.jit(function if request.mode == "value" else backward)
    arrays = [jnp.asarray(array) for array in request.arrays]
    if request.mode == "value":
        yield lambda: compiled(*arrays).block_until_ready()
    else:
        yield lambda: compiled(*arrays)[0].block_until_ready()
