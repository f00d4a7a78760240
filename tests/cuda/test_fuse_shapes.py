"""Views and reductions along other axes, on the GPU path."""

import pytest

import fastact as fa

from ..frontend.test_fuse_shapes import CASES, assert_matches_body, create_arrays


@pytest.mark.parametrize("name", ["interleaved gate", "coefficients", "all axes"])
def test_body_matches_numpy(to_backend, name):
    body, shapes, *_ = CASES[name]
    assert_matches_body(to_backend(fa.fuse(body)), body, *create_arrays(*shapes))
