"""A small transformer block, with either fastact's layers or PyTorch's."""

import numpy as np

import fastact as fa  # before PyTorch, whose import must not be needed to support it

# isort: split
import torch
from torch.nn import functional

WIDTH = 8


@fa.fuse
def telu(x, gain=1.0):
    return gain * x * np.tanh(np.exp(x))


@fa.fuse
def normalize(x, weight):
    return weight * x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + 1e-6)


class Transformer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.gain = (torch.nn.Parameter(torch.rand(WIDTH)) for _ in range(2))
        self.query, self.gate, self.head = (torch.nn.Linear(WIDTH, WIDTH, False) for _ in range(3))

    def forward(self, x, labels):
        x = normalize(x, self.weight)
        x = fa.softmax(self.query(x) @ x.mT, scale=WIDTH**-0.5, causal=True) @ x
        x = fa.swiglu(self.gate(x), telu(x, self.gain))
        return fa.softmax_cross_entropy(self.head(x), labels)

    def compute_reference(self, x, labels):
        x = functional.rms_norm(x, (WIDTH,), self.weight, 1e-6)
        x = functional.scaled_dot_product_attention(self.query(x), x, x, is_causal=True)
        x = functional.silu(self.gate(x)) * self.gain * x * x.exp().tanh()
        return functional.cross_entropy(self.head(x).mT, labels, reduction="none")


def create_batch(size, device):
    x = torch.randn(size, 5, WIDTH, dtype=torch.float64, device=device)
    return x, torch.randint(WIDTH, (size, 5), device=device)


def assert_same_loss_and_gradients(actual, expected, parameters):
    pairs = ([y, *torch.autograd.grad(y.sum(), parameters)] for y in (actual, expected))
    torch.testing.assert_close(*pairs)
