"""Published activations and norms, in the NumPy that their authors would write.

`python -m benchmarks fused --published` times them, and tests/frontend/test_published.py checks
them. Their shapes here are the benchmark's, with 2¹⁸ elements in an output.
"""

import numpy as np

import fastact as fa

from .fused_examples import FusedExample


def pade_unit(x, numerator, denominator):
    """The safe Padé activation unit, a learned rational function of degrees 5 and 4."""
    q = sum(denominator[k] * x ** (k + 1) for k in range(4))
    return np.polyval(numerator, x) / (1 + np.abs(q))


def group_norm_silu(x, weight, bias, eps=1e-5):
    """GroupNorm and SiLU. The caller reshapes NCHW to (N, groups, channels per group, H, W)."""
    mean = np.mean(x, axis=(2, 3, 4), keepdims=True)
    variance = np.var(x, axis=(2, 3, 4), keepdims=True)
    x = (x - mean) / np.sqrt(variance + eps)
    return fa.silu(x * weight[..., None, None] + bias[..., None, None])


def batch_norm_relu(x, weight, bias, eps=1e-5):
    """BatchNorm with the batch's statistics, and ReLU, on NCHW."""
    mean = np.mean(x, axis=(0, 2, 3), keepdims=True)
    variance = np.var(x, axis=(0, 2, 3), keepdims=True)
    x = (x - mean) / np.sqrt(variance + eps)
    return np.maximum(x * weight[:, None, None] + bias[:, None, None], 0)


def gaussian_basis(x, centers, width=0.5):
    """The radial basis expansion of FastKAN, which appends an axis."""
    return np.exp(-(((x[..., None] - centers) / width) ** 2))


def interleaved_swiglu(x, alpha=1.702, limit=7.0):
    """The SwiGLU of gpt-oss, whose gates and linear terms alternate."""
    gate, linear = x[..., ::2], x[..., 1::2]
    gate, linear = np.clip(gate, None, limit), np.clip(linear, -limit, limit)
    return gate * fa.sigmoid(alpha * gate) * (linear + 1)


def rotary_embedding(x, cos, sin):
    """RoPE, which rotates the two halves of each head."""
    first, second = np.split(x, 2, axis=-1)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def fake_quantize(x, step):
    """Quantisation to 8 bits with a learned step size (LSQ), and a straight-through gradient."""
    level = np.clip(x / step, -128, 127)
    return (level + fa.stop_gradient(np.round(level) - level)) * step


def spiking_step(current, membrane, decay=0.9, threshold=1.0):
    """A leaky integrate-and-fire neuron, with a sigmoid as the surrogate of its spike."""
    membrane = decay * membrane + current
    surrogate = fa.sigmoid(4 * (membrane - threshold))
    spike = surrogate + fa.stop_gradient(np.heaviside(membrane - threshold, 1) - surrogate)
    return spike, membrane - spike * threshold


def two_array_gate(gate, up):
    return fa.silu(gate) * up


def split_gate(x):
    gate, up = np.split(x, 2, axis=-1)
    return fa.silu(gate) * up


def interleaved_gate(x):
    return fa.silu(x[..., ::2]) * x[..., 1::2]


_SHAPES = {
    pade_unit: ((256, 1024), (6,), (4,)),
    group_norm_silu: ((2, 32, 4, 32, 32), (32, 4), (32, 4)),
    batch_norm_relu: ((8, 32, 32, 32), (32,), (32,)),
    gaussian_basis: ((256, 128), (8,)),
    interleaved_swiglu: ((256, 2048),),
    rotary_embedding: ((8, 256, 128), (256, 64), (256, 64)),
    fake_quantize: ((256, 1024), (256, 1)),
    spiking_step: ((256, 1024), (256, 1024)),
}
PUBLISHED_EXAMPLES = [FusedExample(fa.fuse(body), shapes) for body, shapes in _SHAPES.items()]
TWO_ARRAY_GATE = FusedExample(fa.fuse(two_array_gate))
# The same gate on one array, with the slices of its last axis that are `gate` and `up`.
ONE_ARRAY_GATES = [
    (FusedExample(fa.fuse(split_gate), ((256, 2048),)), np.s_[:1024, 1024:]),
    (FusedExample(fa.fuse(interleaved_gate), ((256, 2048),)), np.s_[::2, 1::2]),
]
