"""Some published activations on the GPU path."""

import pytest

from benchmarks.published_examples import PUBLISHED_EXAMPLES

from ..frontend import test_published

NAMES = ("batch_norm_relu", "rotary_embedding", "fake_quantize")


@pytest.mark.parametrize(
    "example",
    [example for example in PUBLISHED_EXAMPLES if example.name in NAMES],
    ids=lambda example: example.name,
)
def test_published_example(to_backend, example):
    test_published.test_published_example(to_backend, example)
