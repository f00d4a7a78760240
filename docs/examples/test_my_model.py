"""A benchmark of your own code, for `fastact check --base-ref REF --suite PATH`."""

import numpy as np

import fastact as fa


def feed_forward(x, up, down):
    return fa.gelu(x @ up) @ down


def test_feed_forward(benchmark):
    rng = np.random.default_rng(0)
    x, up, down = (rng.standard_normal(s, np.float32) for s in [(64, 64), (64, 256), (256, 64)])
    assert benchmark(feed_forward, x, up, down).shape == x.shape
