"""The eager PyTorch baseline. A backward pass calls the fused ATen operator where one exists."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch.nn import functional

from . import Call, Request

aten = torch.ops.aten
# The functions that `torch.nn.functional` does not have under fastact's name and arguments.
FORWARD = {
    "identity": torch.clone,
    "linear": lambda x: x * 1.0,
    "step": lambda x: (x > 0).to(x.dtype),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "relu": torch.relu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "swish": functional.silu,
    "log_sigmoid": functional.logsigmoid,
    "hard_swish": functional.hardswish,
    "hard_tanh": functional.hardtanh,
    "hard_sigmoid": functional.hardsigmoid,
    "squared_relu": lambda x: torch.relu(x).square(),
    "swiglu": lambda gate, up: functional.silu(gate) * up,
    "geglu": lambda gate, up: functional.gelu(gate) * up,
    "reglu": lambda gate, up: torch.relu(gate) * up,
    "prelu": functional.prelu,
    "maxout": lambda x: torch.maximum(x[..., ::2], x[..., 1::2]),
    "logsumexp": lambda x, axis=-1: torch.logsumexp(x, axis),
    "log_softmax": lambda x, axis=-1: torch.log_softmax(x, axis),
    "softmax": lambda x, axis=-1: torch.softmax(x, axis),
}
FORWARD_WITH_OUT = {
    "identity": lambda x, out: out.copy_(x),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "relu": partial(torch.clamp_min, min=0),
    "gelu": functional.gelu,
    "softplus": functional.softplus,
    "silu": aten.silu.out,
    "elu": aten.elu.out,
    "softmax": lambda x, out, axis=-1: torch.softmax(x, axis, out=out),
}
BACKWARD = {
    "relu": lambda dy, x: aten.threshold_backward.default(dy, x, 0),
    "leaky_relu": lambda dy, x: aten.leaky_relu_backward.default(dy, x, 0.01, False),
    "elu": lambda dy, x: aten.elu_backward.default(dy, 1, 1, 1, False, x),
    "softplus": lambda dy, x: aten.softplus_backward.default(dy, x, 1, 20),
    "gelu": aten.gelu_backward.default,
    "gelu_tanh": partial(aten.gelu_backward.default, approximate="tanh"),
    "silu": aten.silu_backward.default,
    "swish": aten.silu_backward.default,
    "mish": aten.mish_backward.default,
    "hard_swish": aten.hardswish_backward.default,
    "hard_sigmoid": aten.hardsigmoid_backward.default,
    "hard_tanh": lambda dy, x: aten.hardtanh_backward.default(dy, x, -1, 1),
    "relu6": lambda dy, x: aten.hardtanh_backward.default(dy, x, 0, 6),
    # These operators need the forward output. Like fastact, the call starts from x alone.
    "sigmoid": lambda dy, x: aten.sigmoid_backward.default(dy, torch.sigmoid(x)),
    "tanh": lambda dy, x: aten.tanh_backward.default(dy, torch.tanh(x)),
    "softmax": lambda dy, x: torch._softmax_backward_data(dy, torch.softmax(x, -1), -1, x.dtype),
    "log_softmax": lambda dy, x: torch._log_softmax_backward_data(
        dy, torch.log_softmax(x, -1), -1, x.dtype
    ),
}


def convert_to_tensor(array: np.ndarray) -> torch.Tensor:
    if array.dtype.kind == "f":
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)


def create_causal_softmax_calls(x: torch.Tensor, scale: float) -> Iterator[Call]:
    mask = torch.full(x.shape[-2:], -torch.inf, dtype=x.dtype).triu(1)
    scratch, out = torch.empty_like(x), torch.empty_like(x)
    yield lambda: torch.softmax(torch.add(mask, x, alpha=scale, out=scratch), -1, out=out)
    yield lambda: torch.softmax(torch.add(mask, x, alpha=scale), -1)


def create_implementations(request: Request) -> Iterator[Call]:
    torch.set_num_threads(request.thread_count)
    name, options = request.name, request.options
    tensors = list(map(convert_to_tensor, request.arrays))
    forward = FORWARD.get(name) or getattr(functional, name)
    if options.get("causal"):
        yield from create_causal_softmax_calls(tensors[0], options["scale"])
    elif request.mode == "value":
        yield partial(forward, *tensors, **options)
        if request.may_preallocate and name in FORWARD_WITH_OUT:
            yield partial(
                FORWARD_WITH_OUT[name], *tensors, out=torch.empty_like(tensors[0]), **options
            )
    elif name in BACKWARD:
        dy, x = tensors
        yield (
            partial(BACKWARD[name], dy, x)
            if dy.ndim == x.ndim
            else lambda: BACKWARD[name](dy.expand_as(x), x)
        )
    elif name != "step":  # autograd cannot differentiate a comparison
        dy, *inputs = tensors
        inputs = [tensor.requires_grad_() for tensor in inputs]
        yield lambda: torch.autograd.grad(forward(*inputs), inputs, dy)
