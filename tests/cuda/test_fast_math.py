"""16-bit fused functions use approximate instructions only where no error can be amplified."""

import numpy as np
import pytest

import fastact as fa
from fastact.accuracy.ulp import DTYPES, compute_ulp_size

F16, BF16, F32, _ = DTYPES
X = np.linspace(-4, 4, 4001).astype(F16)


@pytest.mark.parametrize(
    ("body", "float32_ulps"),
    [
        (lambda x: np.tanh(x) - x, 4),
        (lambda x: fa.sigmoid(x) - 0.5, 4),
        (lambda x: np.exp(x / 64) - 1, 4),
        (lambda x: np.tanh(x + 9) ** 16 - 1, 128),
    ],
)
def test_a_cancelling_expression_keeps_float32_accuracy(to_backend, body, float32_ulps):
    expected = body(X.astype(float))
    error = abs(to_backend(fa.fuse(body))(X) - expected)
    assert np.all(error <= compute_ulp_size(expected, F16) / 2 + float32_ulps * 2.0**-24)


def test_a_product_of_composite_ops_is_within_the_16_bit_bound(to_backend):
    def body(x):
        return x * np.tanh(np.exp(x))

    expected = body(X.astype(float))
    assert np.all(
        abs(to_backend(fa.fuse(body))(X) - expected) <= 0.6 * compute_ulp_size(expected, F16)
    )


def test_a_quotient_that_is_rounded_or_compared_is_exact(to_backend):
    quantize = to_backend(fa.fuse(lambda x, step=1.0: (np.floor(x / step), x / step >= 1)))
    for step in range(1, 120):  # for 41, the product with the reciprocal is under 1
        x = np.array([step, 2 * step], F16)
        assert np.array_equal(quantize(x, float(step)), [[1, 2], [1, 1]])


@pytest.mark.parametrize("divisor", [1e-42, -3e-39, 3e38, 0.0, np.inf])
def test_a_product_with_a_reciprocal_accepts_a_divisor_of_any_magnitude(to_backend, divisor):
    x = np.array([0, 1e-38, -1e-20, 1, 3e38, np.inf]).astype(BF16)
    actual = to_backend(fa.fuse(lambda x, divisor=1.0: x / divisor))(x, divisor)
    with np.errstate(all="ignore"):
        expected = (x.astype(F32) / F32.type(divisor)).astype(BF16)
    np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol=2**-7)
