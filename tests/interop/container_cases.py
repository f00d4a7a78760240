"""Calls that cover each family of functions and each derivative mode, for any container."""

from typing import NamedTuple

import numpy as np
import pytest

import fastact as fa

from ..support import random_normal

X = (4, 6)  # the shape of the data
ROWS, COLUMNS, COLUMN = X[:1], X[1:], (4, 1)


class LabelShape(tuple):
    """The shape of an array of integer class labels."""


class ContainerCase(NamedTuple):
    function: object
    shapes: list  # of its array arguments
    options: dict
    dy_count: int = 0  # the number of leading arrays that form a tuple dy
    keywords: tuple = ()  # the names of the trailing arrays, which are passed by keyword

    def create_arrays(self, dtype="float32"):
        return [
            np.arange(*shape)
            if isinstance(shape, LabelShape)
            else random_normal(shape, dtype, seed)
            for seed, shape in enumerate(self.shapes)
        ]

    def __call__(self, *arrays, **kwargs):
        """Return the outputs, as a tuple even if there is only one."""
        kwargs |= zip(self.keywords[::-1], arrays[::-1], strict=False)
        arrays = arrays[: len(arrays) - len(self.keywords)]
        arrays = (arrays[: self.dy_count], *arrays[self.dy_count :]) if self.dy_count else arrays
        results = self.function(*arrays, **self.options, **kwargs)
        return results if isinstance(results, tuple) else (results,)


@fa.fuse
def rms_norm(weight, x, eps=1e-3):
    return weight * x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + eps)


@fa.fuse
def four_outputs(x, bias):
    z = x + bias
    return z * z, np.tanh(bias), z.sum(-1), x.max(-1, keepdims=True)


@fa.fuse
def attention(x, cap=2.0):
    return fa.softmax(cap * np.tanh(x), causal=True)


CASES = [
    ContainerCase(fa.elu, [X], {"alpha": 0.5}),
    ContainerCase(fa.elu.grad, [X], {}),
    ContainerCase(fa.elu.backward, [X, X], {}),
    ContainerCase(fa.tanh.backward_from_output, [X, X], {}),
    ContainerCase(fa.swiglu, [X, X], {}),
    ContainerCase(fa.swiglu.backward, [X, X, X], {}),
    ContainerCase(fa.prelu, [X, X[1:]], {}),
    ContainerCase(fa.prelu.grad, [X, X[1:]], {}),
    ContainerCase(fa.prelu.backward, [X, X, X[1:]], {}),
    ContainerCase(fa.softmax, [X], {"dim": 0, "scale": 0.5}),
    ContainerCase(fa.log_softmax, [X], {"causal": True}),
    ContainerCase(fa.softmax.backward, [X, X], {"axis": None}),
    ContainerCase(fa.softmax.backward_from_output, [X, X], {"causal": True}),
    ContainerCase(fa.logsumexp, [X], {"axis": 0}),
    ContainerCase(fa.logsumexp, [X], {"keepdims": True}),
    ContainerCase(fa.logsumexp.backward, [X[1:], X], {"axis": 0}),
    ContainerCase(fa.logsumexp.backward, [(4, 1), X], {"keepdims": True}),
    ContainerCase(fa.glu, [X], {}),
    ContainerCase(fa.glu.backward, [(4, 3), X], {}),
    ContainerCase(fa.maxout, [X], {"pieces": 3}),
    ContainerCase(fa.maxout.backward, [(2, 6), X], {"axis": 0}),
    ContainerCase(fa.elu.value_and_grad, [X], {}),
    ContainerCase(fa.swiglu.backward, [X, COLUMNS, X], {}),
    ContainerCase(fa.swish.backward, [X, X, COLUMNS], {"wrt": "beta"}),
    ContainerCase(fa.softmax, [X, COLUMN], {}, keywords=("scale",)),
    ContainerCase(
        fa.softmax.backward, [X, X, COLUMN, COLUMNS],
        {"wrt": ("x", "scale", "mask"), "causal": True}, keywords=("scale", "mask"),
    ),
    ContainerCase(fa.logsumexp, [X, COLUMNS], {}, keywords=("mask",)),
    ContainerCase(fa.softmax_cross_entropy.value_and_grad, [X, LabelShape(ROWS)], {}),
    ContainerCase(fa.softmax_cross_entropy.backward, [ROWS, X, LabelShape(ROWS)], {}),
    ContainerCase(fa.sigmoid_cross_entropy.value_and_grad, [X, COLUMNS], {}),
    ContainerCase(rms_norm, [COLUMNS, X], {}),
    ContainerCase(rms_norm.backward, [X, COLUMNS, X], {"wrt": ("weight", "x")}),
    ContainerCase(four_outputs, [X, COLUMNS], {}),
    ContainerCase(four_outputs.backward, [X, COLUMNS, ROWS, COLUMN, X, COLUMNS], {}, dy_count=4),
    ContainerCase(attention, [X], {}),
    ContainerCase(attention.backward, [X, X, COLUMNS], {"wrt": ("cap", "x")}),
]  # fmt: skip
for_each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.function.name)
