"""Less common activations, the losses, `value_and_grad` and PyTorch autograd, in float32.

Every library allocates its outputs. Inputs are 256 × 1,024 unless the case's name gives a shape.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
import torch
from torch.autograd import profiler_legacy
from torch.nn import functional

import fastact as fa
from fastact.costs.timing import time_calls

from ..baselines import Call
from ..case import Case, LabeledCalls, create_input

ROUND_COUNT = 11
SHAPE = 256, 1024
POINT_COUNT, LAYER_WIDTHS = 4096, (2, 64, 64, 64, 1)  # of the physics-informed network
# `xp` is NumPy, PyTorch or jax.numpy.
SMOOTH_EXPRESSIONS = {
    "softcap": lambda xp, x: 30 * xp.tanh(x / 30),
    "tanh_shrink": lambda xp, x: x - xp.tanh(x),
    "squareplus": lambda xp, x: (x + xp.sqrt(x * x + 4)) / 2,
    "exponential": lambda xp, x: xp.exp(x),
    "xielu": lambda xp, x: xp.where(x > 0, 0.8 * x * x, 0.8 * (xp.expm1(x) - x)) + 0.5 * x,
    "snake": lambda xp, x: x + xp.sin(x) ** 2,
}
PIECEWISE = ("hard_shrink", "soft_shrink", "threshold", "sparse_plus", "sparse_sigmoid")
AUTOGRAD_PAIRS = {
    "mish": (fa.mish, functional.mish),
    "snake": (fa.snake, partial(SMOOTH_EXPRESSIONS["snake"], torch)),
    "fused TeLU": (fa.fuse(lambda x: x * np.tanh(np.exp(x))), lambda x: x * x.exp().tanh()),
}


def create_jax_call(function: Callable, *arrays: np.ndarray) -> Call:
    compiled, jax_arrays = jax.jit(function), [jnp.asarray(array) for array in arrays]
    return lambda: jax.block_until_ready(compiled(*jax_arrays))


def create_jax_vjp_call(function: Callable, *arrays: np.ndarray) -> Call:
    """The call returns the value, and the gradient of its sum with respect to `arrays[0]`."""

    def compute_value_and_grad(x, *other_arrays):
        y, vjp = jax.vjp(lambda x: function(x, *other_arrays), x)
        return y, *vjp(jnp.ones_like(y))

    return create_jax_call(compute_value_and_grad, *arrays)


def create_autograd_call(function: Callable, x: np.ndarray) -> Call:
    """The call returns the value, and the gradient of its sum."""
    leaf = torch.from_numpy(x).requires_grad_()
    dy = torch.ones_like(function(leaf))
    return lambda: ((y := function(leaf)).detach(), *torch.autograd.grad(y, leaf, dy))


def create_smooth_calls(name: str) -> LabeledCalls:
    x, expression = create_input(*SHAPE), SMOOTH_EXPRESSIONS[name]
    yield "fastact", partial(fa.get(name), x)
    yield "NumPy/SciPy", partial(expression, np, x)
    yield "PyTorch", partial(expression, torch, torch.from_numpy(x))
    yield "JAX", create_jax_call(partial(expression, jnp), x)


def create_unary_calls(function: Callable, baseline: Callable) -> LabeledCalls:
    x = create_input(*SHAPE)
    return [("fastact", partial(function, x)), ("baseline", partial(baseline, x))]


def create_cross_entropy_calls(shape: tuple[int, int], vs_softmax: bool = False) -> LabeledCalls:
    def compute_jax_loss(x, labels):
        return jax.nn.logsumexp(x, -1) - jnp.take_along_axis(x, labels[:, None], -1)[:, 0]

    x, labels = create_input(*shape), np.random.default_rng(1).integers(shape[1], size=shape[0])
    yield "fastact", partial(fa.softmax_cross_entropy.value_and_grad, x, labels)
    if vs_softmax:
        yield "baseline", partial(fa.softmax, x)
        return
    loss = partial(functional.cross_entropy, target=torch.from_numpy(labels), reduction="none")
    yield "PyTorch", create_autograd_call(loss, x)
    yield "JAX", create_jax_vjp_call(compute_jax_loss, x, labels)


def create_binary_cross_entropy_calls() -> LabeledCalls:
    x, targets = create_input(*SHAPE), np.random.default_rng(1).random(SHAPE, np.float32)
    loss = functional.binary_cross_entropy_with_logits
    loss = partial(loss, target=torch.from_numpy(targets), reduction="none")
    expit = scipy.special.expit
    yield "fastact", partial(fa.sigmoid_cross_entropy.value_and_grad, x, targets)
    yield "NumPy/SciPy", lambda: (np.logaddexp(x, 0) - targets * x, expit(x) - targets)
    yield "PyTorch", create_autograd_call(loss, x)
    yield "JAX", create_jax_vjp_call(lambda x, t: jax.nn.softplus(x) - t * x, x, targets)


def create_logsumexp_calls(axis: int | None) -> LabeledCalls:
    x, weights = create_input(*SHAPE), np.random.default_rng(1).random(SHAPE, np.float32)
    yield "fastact", partial(fa.special.logsumexp, x, axis, weights)
    yield "NumPy/SciPy", partial(scipy.special.logsumexp, x, axis, weights)


def create_autograd_calls(name: str) -> LabeledCalls:
    x = create_input(256, 1536)
    for label, function in zip(("fastact", "PyTorch"), AUTOGRAD_PAIRS[name], strict=True):
        yield label, create_autograd_call(function, x)


def create_physics_step(activation: Callable) -> Call:
    """One step for the transport equation u_t + u_x = 0. It returns the loss and its gradients."""
    generator = torch.Generator().manual_seed(0)
    points = torch.rand(POINT_COUNT, 2, generator=generator).requires_grad_()
    weights = [
        (torch.randn(rows, columns, generator=generator) / rows**0.5).requires_grad_()
        for rows, columns in pairwise(LAYER_WIDTHS)
    ]

    def run_step():
        hidden = points
        for weight in weights[:-1]:
            hidden = activation(hidden @ weight)
        u = hidden @ weights[-1]
        (slopes,) = torch.autograd.grad(u.sum(), points, create_graph=True)
        loss = slopes.sum(-1).square().mean() + u.square().mean()
        return loss.detach(), *torch.autograd.grad(loss, weights)

    return run_step


def create_physics_calls(name: str) -> LabeledCalls:
    for label, function in zip(("fastact", "PyTorch"), AUTOGRAD_PAIRS[name], strict=True):
        yield label, create_physics_step(function)


def time_outside_matmul(step: Call, repeat_count: int) -> float:
    """Return the steps' seconds, less matmul's. Both come from one run under PyTorch's profiler."""
    with profiler_legacy.profile() as profile:
        seconds = time_calls(step, repeat_count)
    events = (event for event in profile.function_events if event.name == "aten::mm")
    return seconds - sum(event.cpu_time_total for event in events) / 1e6


def generate_cases(options) -> Iterator[Case]:
    for name in SMOOTH_EXPRESSIONS:
        yield Case(name, partial(create_smooth_calls, name), target="speedup 2×")
    for name in PIECEWISE:
        create_calls = partial(create_unary_calls, fa.get(name), np.ndarray.copy)
        yield Case(f"{name} vs a copy", create_calls, target="time ratio 1.15×", verify=None)
    for function in (fa.sigmoid, fa.tanh, fa.silu, fa.gelu):
        for mode, baseline in (("value", function), ("grad", function.grad)):
            name = f"{function.name}.value_and_grad vs {mode}"
            create_calls = partial(create_unary_calls, function.value_and_grad, baseline)
            yield Case(name, create_calls, target="time ratio 1.5× to the slower", verify=None)
    for shape in ((256, 1000), (64, 50_257)):
        name = "softmax_cross_entropy.value_and_grad, {} × {:,}".format(*shape)
        yield Case(name, partial(create_cross_entropy_calls, shape), target="speedup 2×")
        create_calls = partial(create_cross_entropy_calls, shape, vs_softmax=True)
        yield Case(f"{name}, vs softmax", create_calls, target="time ratio 1.3×", verify=None)
    name = "sigmoid_cross_entropy.value_and_grad"
    yield Case(name, create_binary_cross_entropy_calls, target="speedup 3×")
    for axis in (-1, None):
        name = f"special.logsumexp with b, axis={axis}"
        yield Case(name, partial(create_logsumexp_calls, axis), target="speedup 10×")
    for name in AUTOGRAD_PAIRS:
        create_calls = partial(create_autograd_calls, name)
        yield Case(f"{name} through autograd, 256 × 1,536", create_calls, target="speedup 3×")
    for name in ("mish", "fused TeLU"):
        create_calls = partial(create_physics_calls, name)
        name = f"physics-informed step with {name}, {POINT_COUNT:,} points"
        yield Case(name, create_calls)
        yield Case(
            f"{name}, outside matmul", create_calls, target="speedup 2×", clock=time_outside_matmul
        )
