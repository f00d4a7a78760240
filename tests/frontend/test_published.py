"""Published activations, against their bodies in plain NumPy and SciPy, and finite differences."""

from types import FunctionType, SimpleNamespace

import numpy as np
import pytest
from scipy.special import expit

import fastact as fa
from benchmarks.published_examples import PUBLISHED_EXAMPLES

from ..support import as_tuple, random_normal

# No length is a multiple of a vector's, and no two axes have the same length.
SHAPES = {
    "pade_unit": ((5, 37), (6,), (4,)),
    "group_norm_silu": ((2, 4, 3, 5, 7), (4, 3), (4, 3)),
    "batch_norm_relu": ((3, 4, 5, 7), (4,), (4,)),
    "gaussian_basis": ((3, 37), (5,)),
    "interleaved_swiglu": ((5, 74),),
    "rotary_embedding": ((2, 5, 74), (5, 37), (5, 37)),
    "fake_quantize": ((5, 37), (5, 1)),
    "spiking_step": ((5, 37), (5, 37)),
}


def run_reference(example, arrays, stop_gradient):
    """Run the body in float64, with no code of fastact."""
    functions = {"sigmoid": expit, "silu": lambda x: x * expit(x), "stop_gradient": stop_gradient}
    scope = {"np": np, "fa": SimpleNamespace(**functions)}
    body = FunctionType(example.body.__code__, scope, argdefs=example.body.__defaults__)
    return as_tuple(body(*arrays))


def compute_reference(example, arrays, grad_outputs, step=1e-6):
    """Return the outputs, and every gradient by central differences.

    A perturbed run replays the results that `stop_gradient` had in the unperturbed one.
    """
    arrays, constants = [array.astype(float) for array in arrays], []
    outputs = run_reference(example, arrays, lambda x: constants.append(x) or x)

    def compute_loss(array, index, offset):
        original, replay = array[index], iter(constants)
        array[index] += offset
        perturbed = run_reference(example, arrays, lambda _: next(replay))
        array[index] = original
        return sum(np.sum(dy * y) for dy, y in zip(grad_outputs, perturbed, strict=True))

    gradients = [np.empty_like(array) for array in arrays]
    for array, gradient in zip(arrays, gradients, strict=True):
        for index in np.ndindex(array.shape):
            difference = compute_loss(array, index, step) - compute_loss(array, index, -step)
            gradient[index] = difference / (2 * step)
    return outputs, gradients


@pytest.mark.parametrize("example", PUBLISHED_EXAMPLES, ids=lambda example: example.name)
def test_published_example(to_backend, example):
    arrays = example._replace(shapes=SHAPES[example.name]).create_inputs(0, 0, np.float32)
    function = to_backend(example.function)
    outputs = as_tuple(function(*arrays))
    grad_outputs = tuple(random_normal(y.shape, seed=k, std=1) for k, y in enumerate(outputs, 1))
    dy = grad_outputs if len(outputs) > 1 else grad_outputs[0]
    gradients = as_tuple(function.backward(dy, *arrays))
    expected_outputs, expected_gradients = compute_reference(example, arrays, grad_outputs)
    pairs = zip((*outputs, *gradients), (*expected_outputs, *expected_gradients), strict=True)
    for actual, expected in pairs:
        assert (actual.shape, actual.dtype) == (expected.shape, np.float32)
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5 * abs(expected).max())


def test_axis_with_a_default_is_an_option():
    @fa.fuse
    def squash(x, axis=-1):
        """The nonlinearity of capsule networks."""
        norm = np.linalg.norm(x, axis=axis, keepdims=True)
        return x * norm / (1 + norm**2)

    center = fa.fuse(lambda x, axes=(0, 2): x - x.mean(axes, keepdims=True))
    x = random_normal((3, 4, 5))
    for function, options in ((squash, {}), (squash, {"axis": 1}), (squash, {}), (center, {})):
        expected = function.__wrapped__(x, **options)
        np.testing.assert_allclose(function(x, **options), expected, rtol=1e-5, atol=1e-6)
