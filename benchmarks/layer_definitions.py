"""Neural network layers, each as a fastact function and as a PyTorch reference.

The GPU check-up times them, and tests/cuda counts their instructions. A reference receives the
`torch` module as an argument, so that importing this module does not require PyTorch.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import fastact as fa

from .fused_examples import EXAMPLES

FUSED_FUNCTIONS = {example.name: example.function for example in EXAMPLES}
NORM_EPS, GPT_OSS_ALPHA, GPT_OSS_LIMIT, SOFT_CAP = 1e-6, 1.702, 7.0, 50.0


@fa.fuse
def rms_norm(x, weight, eps=NORM_EPS):
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + eps) * weight


@fa.fuse
def dynamic_tanh(x, alpha, weight, bias):
    return weight * np.tanh(alpha * x) + bias


class Layer(NamedTuple):
    name: str
    trailing_shape: tuple[int, ...]  # of the first argument; the element count sets axis 0
    function: Any
    reference: Callable[..., Any]  # called as reference(torch, *arguments)
    # One entry per argument after the first: "data" for an array of the first argument's shape,
    # "labels" for one integer per row, or the shape of a weight.
    other_arguments: tuple[Any, ...] = ()
    options: tuple[tuple[str, Any], ...] = ()
    is_interleaved: bool = False  # whether the first two arguments alternate in one array

    @property
    def label(self) -> str:
        return f"{self.name} {'×'.join(map(str, self.trailing_shape))}"

    def get_shapes(self, element_count: int) -> list[tuple[int, ...]]:
        shape = (max(1, element_count // int(np.prod(self.trailing_shape))), *self.trailing_shape)
        named_shapes = {"data": shape, "labels": shape[:1]}
        return [shape, *(named_shapes.get(spec, spec) for spec in self.other_arguments)]


def _clamped_swiglu_reference(torch, gate, up):
    gate, up = gate.clamp(max=GPT_OSS_LIMIT), up.clamp(-GPT_OSS_LIMIT, GPT_OSS_LIMIT)
    return gate * torch.sigmoid(GPT_OSS_ALPHA * gate) * (up + 1)


def create_rms_norm(width):
    def reference(torch, x, weight):
        return torch.nn.functional.rms_norm(x, (width,), weight, NORM_EPS)

    return Layer("rms_norm", (width,), rms_norm, reference, ((width,),))


def create_layer_norm(width):
    def reference(torch, x, weight, bias):
        return torch.nn.functional.layer_norm(x, (width,), weight, bias)

    return Layer(
        "layer_norm", (width,), FUSED_FUNCTIONS["layer_norm"], reference, ((width,), (width,))
    )


def create_softmax(*shape):
    def reference(torch, x):
        return torch.softmax(x, 1)

    name = "softmax" if len(shape) == 1 else "softmax_axis_1"
    return Layer(name, shape, fa.softmax, reference, options=(("axis", 1),))


def create_cross_entropy(width):
    def reference(torch, logits, labels):
        return torch.nn.functional.cross_entropy(logits, labels, reduction="none")

    return Layer("cross_entropy", (width,), fa.softmax_cross_entropy, reference, ("labels",))


LAYERS = [
    *map(create_rms_norm, (1024, 4096, 8192)),
    *map(create_layer_norm, (768, 4096)),
    Layer(
        "bias_gelu", (4096,), FUSED_FUNCTIONS["bias_gelu"],
        lambda torch, x, bias: torch.nn.functional.gelu(x + bias), ((4096,),),
    ),
    Layer(
        "swiglu", (4096,), fa.swiglu,
        lambda torch, gate, up: torch.nn.functional.silu(gate) * up, ("data",),
    ),
    Layer(
        "geglu", (4096,), fa.geglu,
        lambda torch, gate, up: torch.nn.functional.gelu(gate) * up, ("data",),
    ),
    Layer(
        "interleaved_swiglu", (2048,), FUSED_FUNCTIONS["clamped_swiglu"], _clamped_swiglu_reference,
        ("data",),
        is_interleaved=True,
    ),
    Layer(
        "dynamic_tanh", (4096,), dynamic_tanh,
        lambda torch, x, alpha, weight, bias: weight * torch.tanh(alpha * x) + bias,
        ((1,), (4096,), (4096,)),
    ),
    Layer("telu", (4096,), FUSED_FUNCTIONS["telu"], lambda torch, x: x * torch.tanh(torch.exp(x))),
    Layer(
        "prelu", (64, 56, 56), fa.prelu,
        lambda torch, x, weight: torch.nn.functional.prelu(x, weight.flatten()), ((64, 1, 1),),
    ),
    *map(create_softmax, (8, 33, 128, 197, 1024, 4096, 32_768, 50_257, 152_000)),
    create_softmax(19, 4096),
    create_softmax(150, 4096),
    create_softmax(1024, 1024),
    Layer(
        "capped_softmax", (2048,), FUSED_FUNCTIONS["capped_softmax"],
        lambda torch, x: torch.softmax(SOFT_CAP * torch.tanh(x / SOFT_CAP), -1),
    ),
    *map(create_cross_entropy, (32_000, 128_256)),
]  # fmt: skip
