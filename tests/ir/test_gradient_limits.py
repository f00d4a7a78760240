"""Where the chain rule yields 0·∞, a gradient is the correct limit or is not finite."""

import numpy as np
import pytest

import fastact as fa

from ..support import assert_equal, wrap_for_backend


@pytest.mark.parametrize(
    ("body", "x", "limit"),
    [
        (lambda x: np.log(1 + np.exp(x)), 100, 1),
        (lambda x: np.cos(np.sqrt(x)), 0, -0.5),
        (lambda x: np.sqrt(x) ** 2, 0, 1),
        (lambda x: np.exp(np.log(x)), 0, 1),
        (lambda x: np.sqrt(x**4), 1e-20, 2e-20),
        (lambda x: 1 / (1 / x), 0, 1),
        (lambda x: fa.sigmoid(np.log(x)), 0, 1),
    ],
)
def test_indeterminate_gradient_is_correct_or_not_finite(api, body, x, limit):
    gradient = wrap_for_backend(api, fa.fuse(body)).grad(np.float32([x]))[0]
    assert not np.isfinite(gradient) or gradient == pytest.approx(limit, rel=1e-5, abs=0)


def test_logsumexp_of_a_logarithm(api):
    f = wrap_for_backend(api, fa.fuse(lambda p: fa.logsumexp(np.log(p))))
    first, second = f.backward(np.float32(1), np.float32([0, 1]))
    assert (np.isnan(first) or first == 1) and second == 1


@pytest.mark.parametrize(
    ("body", "x", "expected"),
    [
        (lambda x: x * np.tanh(np.exp(x)), 200, 1),
        (lambda x: np.where(x > 0, np.sqrt(x), x), 0, 1),
        (lambda x: np.minimum(np.exp(x), 5), 200, 0),
        (lambda x: fa.relu(np.log(x)), 0, 0),
        (lambda x: np.floor(np.sqrt(x)), 0, 0),
    ],
)
def test_structural_and_saturated_zeros_absorb_infinity(api, body, x, expected):
    assert_equal(wrap_for_backend(api, fa.fuse(body)).grad(np.float32([x])), [expected])
