"""`get_jvp_function` and its backward pass, against finite differences of the references."""

import pkgutil
from importlib import import_module

import numpy as np
import pytest
from scipy import special

import fastact as fa
from fastact._dispatch.jvp import get_jvp_function, get_tangent_name
from fastact._frontend.definition import Data, Out
from fastact._ops.registry import define_activation
from fastact._ops.special import logsumexp as weighted_logsumexp
from fastact.accuracy.arithmetic import FLOAT64
from fastact.accuracy.array_references import ARRAY_REFERENCES
from fastact.accuracy.references import REFERENCES
from fastact_kernels import composites
from fastact_kernels.ir.autodiff import compute_vjp
from fastact_kernels.ir.composite import CompositeOp
from fastact_kernels.ir.graph import Graph
from fastact_kernels.math.exponential import exp

from ..support import as_tuple, random_normal

STEP = 2e-4


def random_like(array, seed):
    return random_normal(np.shape(array), np.float64, seed, std=1)


@np.errstate(all="ignore")
def differentiate(function, arguments, directions):
    """Return the directional derivative of each result. That of a masked −inf is 0."""
    after, before = (
        as_tuple(
            function(**arguments | {n: arguments[n] + step * u for n, u in directions.items()})
        )
        for step in (STEP, -STEP)
    )
    pairs = zip(after, before, strict=True)
    return tuple(np.where(a == -np.inf, 0, (a - b) / (2 * STEP)) for a, b in pairs)


def check_jvp(function, reference, arguments, names=None, wrap=lambda f: f):
    """Check J·u for the arguments `names`, and its gradient along a direction in each argument."""
    wrt = tuple(name for name, x in arguments.items() if getattr(x, "dtype", None) == np.float64)
    tangents = {name: random_like(arguments[name], 10 + k) for k, name in enumerate(names or wrt)}
    keywords = arguments | {get_tangent_name(function, name): u for name, u in tangents.items()}
    jvp = wrap(get_jvp_function(function, tuple(tangents)))
    actual, expected = jvp(**keywords), differentiate(reference, arguments, tangents)
    for result, expected_result in zip(as_tuple(actual), expected, strict=True):
        np.testing.assert_allclose(result, expected_result, 2e-5, 2e-5, strict=True)
    grad_outputs = tuple(random_like(result, 20 + k) for k, result in enumerate(expected))

    def compute_inner_product(**point):
        pairs = zip(grad_outputs, differentiate(reference, point, tangents), strict=True)
        return sum(np.sum(dy * result) for dy, result in pairs)

    dy = grad_outputs if isinstance(actual, tuple) else grad_outputs[0]
    for name, gradient in zip(wrt, as_tuple(jvp.backward(dy, **keywords, wrt=wrt)), strict=True):
        direction = random_like(arguments[name], 30)
        (slope,) = differentiate(compute_inner_product, arguments, {name: direction})
        assert gradient.shape == direction.shape
        np.testing.assert_allclose(np.sum(gradient * direction), slope, 1e-4, 1e-4, err_msg=name)


X, Y = random_normal((2, 3, 5), np.float64, std=1)
WEIGHT, ROW_WEIGHT = Y[0].copy(), Y[:, :1].copy()


@pytest.mark.parametrize("name", ARRAY_REFERENCES)
def test_array_function(name):
    reference, calls = ARRAY_REFERENCES[name]
    # Row kernels compile slowly. The last call has the most options.
    for arguments in calls if name in ("maxout", "softmax_cross_entropy") else calls[-1:]:
        check_jvp(fa.get(name), reference, arguments)


def test_softmax_with_a_learned_scale_and_a_broadcast_mask():
    arguments = {"x": X, "scale": ROW_WEIGHT, "mask": WEIGHT}
    check_jvp(fa.softmax, ARRAY_REFERENCES["softmax"].value, arguments, ("scale", "mask"))


def test_weighted_logsumexp_with_tied_maxima_and_a_zero_weight():
    a, b = np.array([[1.0, 1.0, -0.5, 0.3]]), np.array([[0.5, 2.0, 1.0, 0.0]])
    check_jvp(weighted_logsumexp, lambda a, b: special.logsumexp(a, -1, b), {"a": a, "b": b})


def test_layer_norm_of_large_values():
    """The variance's gradient is tiny here, so adding and subtracting another would erase it."""
    jvp = get_jvp_function(fa.layer_norm, ("x",))
    expected = jvp.backward(Y, X, eps=0.0, tangent_x=Y[::-1], wrt="x")
    actual = jvp.backward(Y, X * 2.0**30, eps=0.0, tangent_x=Y[::-1], wrt="x")
    np.testing.assert_allclose(actual * 2.0**60, expected, 1e-12)


def snake_beta(x, alpha=1.0, beta=1.0):
    return x + np.sin(x * np.exp(alpha)) ** 2 / np.exp(beta)


def two_results(x, tangent_x):
    return np.maximum(x, tangent_x) * np.tanh(x), np.where(x > 0, np.sqrt(abs(tangent_x)), 1.0)


def standardize(x, shift):
    total = np.sum(x + shift, axis=-1, keepdims=True)
    return x * total / np.sqrt(np.var(x * shift, axis=-1, keepdims=True) + 1), total**2


def squeezed(x, scale):
    return np.exp(np.max(x, axis=-1) * scale) + np.mean(x**3, axis=-1)


def rotate(x, angle):
    a, b = np.split(x, 2, axis=-1)
    return np.concatenate([a * np.cos(angle) - b * b, np.tanh(a * b)], axis=-1)


def interleaved(x):
    return x[..., ::2] * np.sin(x[..., 1::2]) / x.shape[-1]


def polynomial(x, c):
    return np.tanh(np.polyval(c, x) * c[0])


def channels(x, weight, bias=None):
    return x / np.std(x, axis=(0, 2), keepdims=True) * np.exp(weight[:, None]) + bias**2


@pytest.mark.parametrize(
    ("body", "arguments", "names"),
    [
        (snake_beta, {"x": X, "alpha": WEIGHT, "beta": ROW_WEIGHT}, None),
        (two_results, {"x": X, "tangent_x": WEIGHT}, None),
        (standardize, {"x": X, "shift": ROW_WEIGHT}, ("shift",)),
        (squeezed, {"x": X, "scale": ROW_WEIGHT[:, 0]}, None),
        (rotate, {"x": X[:, :4], "angle": WEIGHT[:2]}, None),
        (interleaved, {"x": X[:, :4]}, None),
        (polynomial, {"x": X / 2, "c": WEIGHT[:3]}, None),
        (channels, {"x": np.stack([X, Y]), "weight": WEIGHT[:3], "bias": WEIGHT}, None),
    ],
)
def test_fused_function(body, arguments, names):
    check_jvp(fa.fuse(body), body, arguments, names)


def test_fused_function_that_calls_a_row_function():
    function = fa.fuse(lambda x, w: fa.log_softmax(x * w, causal=True))
    reference = ARRAY_REFERENCES["log_softmax"].value
    check_jvp(function, lambda x, w: reference(x=x * w, causal=True), {"x": X, "w": WEIGHT})


def test_pass_that_caches_an_argument_of_the_cached_value():
    """One pass of this backward kernel caches x, but reads it only through a cached exponential."""

    def body(x, y, q=0.5):
        return np.clip(np.sum(fa.logsumexp(x, keepdims=True), axis=-1, keepdims=True), y, q)

    def reference(x, y, q):
        return np.clip(x, y, q)  # each row has one element

    check_jvp(
        fa.fuse(body), reference, {"x": X[:, :1], "y": Y[:, :1] - 2, "q": np.array(0.5)}, ("x", "y")
    )


def test_nan_propagates_through_a_selection():
    jvp, x = get_jvp_function(fa.hard_shrink, ("x",)), np.array([np.nan, 2.0])
    np.testing.assert_equal(jvp.backward(1.0, x, tangent_x=np.ones(2), wrt="x"), [np.nan, 0])


def test_invalid_requests_are_rejected():
    with pytest.raises(TypeError, match="tanh: fastact has no third derivatives"):
        get_jvp_function(get_jvp_function(fa.tanh, ("x",)), ("x",))
    with pytest.raises(ValueError, match=r"one or more of \['x'\], got \('alpha',\)"):
        get_jvp_function(fa.elu, ("alpha",))


@pytest.mark.parametrize("name", [name for name in REFERENCES if REFERENCES[name].defaults])
def test_mixed_derivatives_of_an_activation(name):
    """In a fused body, every parameter is differentiable."""
    function, reference, names = fa.get(name), REFERENCES[name], list(REFERENCES[name].defaults)
    call = fa.fuse(lambda x, p0=0.0, p1=0.0, p2=0.0: function(x, *[p0, p1, p2][: len(names)]))
    parameters = {f"p{k}": 0.4 * (k + 1) + abs(Y) / 10 for k in range(len(names))}

    def evaluate(x, **parameters):
        return reference.value(FLOAT64, x, *parameters.values())

    check_jvp(call, evaluate, {"x": X, **parameters})


@pytest.mark.parametrize("ufunc", [np.logaddexp, np.power, np.hypot, special.xlogy], ids=str)
def test_mixed_derivatives_of_a_math_function(ufunc):
    def body(a, b):
        return ufunc(a, b)

    check_jvp(fa.fuse(body), body, {"a": abs(X) + 0.5, "b": abs(Y) + 0.5})


def test_every_composite_op_has_second_derivatives():
    modules = pkgutil.iter_modules(composites.__path__, f"{composites.__name__}.")
    values = (v for module in modules for v in vars(import_module(module.name)).values())
    graph = Graph()
    for composite in {value for value in values if isinstance(value, CompositeOp)}:
        inputs = [graph.input(k) for k in range(1 + len(composite.parameter_derivatives))]
        first = compute_vjp([composite(*inputs)], [graph.constant(1)], inputs)
        assert len(compute_vjp(first, [graph.constant(1)] * len(first), inputs)) == len(inputs)


def test_composite_op_without_a_second_derivative():
    def define(derivative):
        composite = CompositeOp("custom", lambda x: x * x * x, derivative)

        @define_activation("", "", "", register=False)
        def custom(x: Data, *, out: Out = None):
            return composite(x)

        return custom

    np.testing.assert_equal(define(lambda x: 3 * x * x).grad.grad([2.0, np.nan]), [12, np.nan])
    with pytest.raises(TypeError, match="custom has no second derivative"):
        define(exp).grad.grad(2.0)  # exp manipulates bits, so its operations have no derivative
