"""`round`, `heaviside` and `stop_gradient` in fused functions."""

import numpy as np
import pytest

import fastact as fa
from fastact.accuracy.cases import build_fused_cases
from fastact.accuracy.sweep import find_worst_error

from ..support import assert_equal, assert_same_bits, random_normal

INF, NAN = np.inf, np.nan
TIES = [-2.5, -0.5, -0.0, 0.0, 0.125, 0.5, 1.5, 25, 35, 3e38, INF, -INF]
X = np.concatenate([TIES, random_normal(100, std=100)])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_round_has_the_bits_of_numpy(dtype):
    @fa.fuse
    def round_all(x):
        return np.round(x), np.around(x, 2), x.round(decimals=-1), round(x), round(x, 1)

    x = X.astype(dtype)
    with np.errstate(over="ignore"):
        for actual, decimals in zip(round_all(x), (0, 2, -1, 0, 1), strict=True):
            assert_same_bits(actual, np.round(x, decimals))


def test_decimals_may_be_a_parameter():
    function = fa.fuse(lambda x, decimals=0: np.round(x, decimals))
    with np.errstate(all="ignore"):
        for decimals in (-400, -22, -2, 0, 1, 7, 13, 22, 600):
            assert_equal(function(X, decimals), np.round(X, decimals))
    assert_equal(function.grad(X, 2), np.zeros_like(X))


@pytest.mark.parametrize("decimals", [1.5, INF, NAN])
def test_decimals_must_be_an_integer(decimals):
    with pytest.raises(TypeError, match=r"round of these arguments.*integer"):
        fa.fuse(lambda x: np.round(x, decimals))(X)


def test_ceil_and_trunc_preserve_booleans():
    function = fa.fuse(lambda x: np.ceil(x > 0) + np.trunc(x > 1))
    assert_equal(function(X), X > 0)


def test_heaviside():
    function = fa.fuse(lambda x, at_zero: np.heaviside(x, at_zero))
    x, at_zero = np.array([[-INF, -5e-324, -0.0, 0.0, 0.0, 1, NAN], [7, 7, 0.5, 7, NAN, NAN, 7]])
    assert_equal(function(x, at_zero), np.heaviside(x, at_zero))
    dx, dat_zero = function.backward(np.full(7, 3.0), x, at_zero)
    assert_equal(dx, [0, 0, 0, 0, 0, 0, NAN])
    assert_equal(dat_zero, [0, 0, 3, 3, 3, 0, NAN])


@pytest.mark.parametrize("value", [X, 1.5, None, [1.0]], ids=lambda value: type(value).__name__)
def test_stop_gradient_outside_a_body_returns_its_argument(value):
    assert fa.stop_gradient(value) is value


def test_straight_through_estimator():
    function = fa.fuse(lambda x: x + fa.stop_gradient(np.round(x) - x))
    x = random_normal(50)
    value, derivative = function.value_and_grad(x)
    assert_equal(value, np.round(x))
    assert_equal(derivative, np.ones_like(x))
    assert [find_worst_error(case, x).error for case in build_fused_cases(function)] == [0, 0, 0]


def test_stopped_path_contributes_zero_even_at_a_pole():
    @fa.fuse
    def add_stopped_logarithms(x, y, scale=1.0):
        return 2 * x + fa.stop_gradient(np.log(x) + scale * np.log(y))

    x, dy = np.float32([0, -1, 2]), np.float32([1, 3, INF])
    dx, d_y, dscale = add_stopped_logarithms.backward(dy, x, x[:1], wrt=("x", "y", "scale"))
    assert_equal(dx, 2 * dy)
    assert_same_bits(d_y, np.float32([0]))
    assert dscale == 0


def test_stopped_row_statistic_is_a_constant():
    function = fa.fuse(lambda x: x / fa.stop_gradient(abs(x).max(-1, keepdims=True)))
    x, dy = random_normal((3, 37)), random_normal((3, 37), seed=1)
    np.testing.assert_allclose(function.backward(dy, x), dy / abs(x).max(-1, keepdims=True), 1e-6)


def test_stop_gradient_preserves_types():
    @fa.fuse
    def select(x, scale=2.0):
        assert isinstance(fa.stop_gradient(scale), float) and fa.stop_gradient(x).dtype == x.dtype
        return np.where(~fa.stop_gradient(x > 0), x, scale)

    assert_equal(select(X), np.where(X > 0, 2, X))


@pytest.mark.parametrize("modified_index", [0, 1])
def test_modifying_either_alias_of_stop_gradient_is_rejected(modified_index):
    """In NumPy, both names refer to one array."""

    def modify_alias(x):
        aliases = [doubled := 2 * x, fa.stop_gradient(doubled)]
        aliases[modified_index] += 1
        return tuple(aliases)

    with pytest.raises(TypeError, match="modifying an array that shares memory"):
        fa.fuse(modify_alias)(X)
