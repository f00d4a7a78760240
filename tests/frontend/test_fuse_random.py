"""Random fused functions match NumPy's values and shapes, and PyTorch's gradients.

FASTACT_RANDOM_EXPRESSIONS=5000 sets the number of expressions.
"""

import os
import random
from functools import partial

import numpy as np
import pytest

import fastact as fa
from fastact.accuracy.ulp import DTYPES

from ..support import as_tuple

torch = pytest.importorskip("torch")

from .random_expressions import generate_arguments, generate_expression, generate_operand  # noqa: E402
from .random_views import RandomBody  # noqa: E402

EXPRESSION_COUNT = int(os.environ.get("FASTACT_RANDOM_EXPRESSIONS", 24))
TRIAL_COUNT = 6


def get_epsilon(dtype):
    return {"float16": 2**-10, "bfloat16": 2**-7, "float32": 2**-23, "float64": 2**-52}[dtype.name]


def evaluate_in_torch(expression, arguments, grad_outputs, noise):
    """Return float64 outputs and gradients, with relative error `noise` in each operation."""

    def add_noise(tensor):
        return tensor * (1 + noise * torch.randn(tensor.shape, dtype=torch.float64))

    def perturb(tensor):
        tensor = add_noise(tensor.double())
        if tensor.requires_grad:
            tensor.register_hook(lambda gradient: None if gradient is None else add_noise(gradient))
        return tensor

    leaves = [torch.tensor(np.array(array, float), requires_grad=True) for array in arguments]
    outputs = as_tuple(expression.compile_torch_body(perturb)(*map(perturb, leaves)))
    total = sum(
        (y * add_noise(torch.tensor(np.array(dy, float)))).sum()
        for y, dy in zip(outputs, grad_outputs, strict=True)
    )
    gradients = torch.autograd.grad(total, leaves, materialize_grads=True)
    return [array.detach().numpy() for array in (*outputs, *gradients)]


def assert_within_rounding_error(actual, expected, rounding_error, compute_epsilon, label):
    """`rounding_error` estimates how far the rounding of each operation moves the output."""
    assert np.shape(actual) == np.shape(expected), label
    magnitude = np.abs(expected)
    # The last term covers cancellation inside one operation, such as softmax's gradient.
    tolerance = (
        8 * rounding_error
        + get_epsilon(actual.dtype) * magnitude
        + 64 * compute_epsilon * (1 + magnitude.mean())
    )
    is_wrong = ~(np.abs(np.asarray(actual, float) - expected) <= tolerance)
    assert not is_wrong.any(), (
        f"{label}: got {actual[is_wrong][:4]}, expected {expected[is_wrong][:4]}"
    )


@pytest.mark.parametrize("seed", range(EXPRESSION_COUNT))
def test_random_expression(to_backend, seed):
    rng = random.Random(seed)
    dtype = np.dtype(rng.choice([*DTYPES, np.float32, np.float64]))
    expression = generate_expression(rng, has_reductions=seed % 2)
    create_arguments = partial(generate_arguments, rng, expression)
    check_expression(to_backend, rng, seed, dtype, expression, create_arguments)


@pytest.mark.parametrize("seed", range(EXPRESSION_COUNT // 2))
def test_random_views_and_axes(to_backend, seed):
    rng = random.Random(seed)
    dtype, body = np.dtype(rng.choice([*DTYPES, np.float32, np.float64])), RandomBody(rng)
    check_expression(to_backend, rng, seed, dtype, body.expression, body.generate_arguments)


def check_expression(to_backend, rng, seed, dtype, expression, create_arguments):
    torch.manual_seed(seed)
    compute_epsilon = min(get_epsilon(dtype), 2**-23)
    body, names = expression.compile_body(), expression.data + expression.parameters
    fused = to_backend(fa.fuse(body))
    print(expression.source)
    for _ in range(2):  # the second call finds cached plans, which may not fit its shapes
        arguments = create_arguments(dtype)
        print(dtype, [np.shape(array) or array for array in arguments])
        with np.errstate(all="ignore"):
            values = [
                np.asarray(y) for y in as_tuple(body(*(np.array(a, float) for a in arguments)))
            ]
        grad_outputs = tuple(generate_operand(rng, y.shape, dtype) for y in values)
        exact = evaluate_in_torch(expression, arguments, grad_outputs, 0)
        if not all(np.all(np.abs(array) < 6e4) for array in exact):  # it would overflow in float16
            continue
        trials = [
            evaluate_in_torch(expression, arguments, grad_outputs, 4 * compute_epsilon)
            for _ in range(TRIAL_COUNT)
        ]
        actual = as_tuple(fused(*arguments))
        assert [array.dtype for array in actual] == [dtype] * len(values)
        actual += as_tuple(
            fused.backward(
                grad_outputs if grad_outputs[1:] else grad_outputs[0], *arguments, wrt=names
            )
        )
        labels = [*(f"result {k}" for k in range(len(values))), *(f"d{name}" for name in names)]
        for k, expected in enumerate([*values, *exact[len(values) :]]):
            rounding_error = np.max([np.abs(trial[k] - exact[k]) for trial in trials], axis=0)
            assert_within_rounding_error(
                np.asarray(actual[k]), expected, rounding_error, compute_epsilon, labels[k]
            )
