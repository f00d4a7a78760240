"""Sigmoidal activations, and the softplus family, whose derivatives are sigmoidal."""

from fastact_kernels.composites import sigmoidal
from fastact_kernels.ir.graph import Node

from .._frontend import error_bounds
from .._frontend.definition import Data, Out, Parameter
from .registry import define_activation, require_nonnegative, require_positive


@define_activation("σ(x) = 1/(1 + e⁻ˣ)", "σ(x)·σ(−x)", "(0, 1)", invertible=sigmoidal.SIGMOID)
def sigmoid(x: Data, *, out: Out = None) -> Node:
    """The logistic function, with full relative accuracy for very negative x.

    >>> fa.sigmoid(np.float32([-18, 0, 18]))
    array([1.523e-08, 5.000e-01, 1.000e+00], dtype=float32)
    """
    return sigmoidal.SIGMOID(x)


@define_activation("1 − 2/(e²ˣ + 1)", "1/cosh² x", "(−1, 1)", invertible=sigmoidal.TANH)
def tanh(x: Data, *, out: Out = None) -> Node:
    """The hyperbolic tangent, computed without cancellation near 0. f(−x) is exactly −f(x)."""
    return sigmoidal.TANH(x)


@define_activation("x/(1 + |x|)", "1/(1 + |x|)²", "(−1, 1)")
def softsign(x: Data, *, out: Out = None) -> Node:
    """A sigmoid that approaches ±1 more slowly than tanh. f(−x) is exactly −f(x)."""
    return sigmoidal.SOFTSIGN(x)


@define_activation(
    "log(1 + e^(beta·x))/beta",
    "σ(beta·x)",
    "(0, ∞)",
    constraints=(require_positive("beta"),),
    tolerance_exceptions=(error_bounds.INNER_ARGUMENT,),
    paper="Dugas et al., 2001, Incorporating Second-Order Functional Knowledge "
    "for Better Option Pricing",
    autocast_to_float32=("cuda",),
)
def softplus(x: Data, beta: Parameter = 1.0, *, out: Out = None) -> Node:
    """A smooth ReLU. Unlike PyTorch's, it needs no threshold above which it returns x."""
    return sigmoidal.SOFTPLUS(x, beta)


@define_activation("log σ(x)", "σ(−x)", "(−∞, 0)")
def log_sigmoid(x: Data, *, out: Out = None) -> Node:
    """The logarithm of the sigmoid, which is −softplus(−x)."""
    return sigmoidal.LOG_SIGMOID(x)


@define_activation(
    "cap·tanh(x/cap)",
    "1/cosh²(x/cap)",
    "(−cap, cap)",
    constraints=(require_positive("cap"),),
    tolerance_exceptions=(error_bounds.INNER_ARGUMENT,),
    paper="Bello et al., 2016, https://arxiv.org/abs/1611.09940",
)
def softcap(x: Data, cap: Parameter = 30.0, *, out: Out = None) -> Node:
    """Smoothly limits logits to ±cap. It is close to x where |x| is much less than cap."""
    return sigmoidal.SOFTCAP(x, cap)


@define_activation("x − tanh x", "tanh² x", "(−∞, ∞)")
def tanh_shrink(x: Data, *, out: Out = None) -> Node:
    """x − tanh x, computed without cancellation near 0."""
    return sigmoidal.TANH_SHRINK(x)


@define_activation(
    "(x + √(x² + b))/2",
    "(1 + x/√(x² + b))/2",
    "(0, ∞)",
    constraints=(require_nonnegative("b"),),
    paper="Barron, 2021, https://arxiv.org/abs/2112.11687",
)
def squareplus(x: Data, b: Parameter = 4.0, *, out: Out = None) -> Node:
    """An algebraic alternative to softplus, with no exponential."""
    return sigmoidal.SQUAREPLUS(x, b)


@define_activation(
    "Φ((x − 0.707107)/0.282095)",
    "φ((x − 0.707107)/0.282095)/0.282095",
    "(0, 1)",
    register=False,
    tolerance_exceptions=(error_bounds.INNER_ARGUMENT,),
    paper="Ma et al., 2022, https://arxiv.org/abs/2209.10655",
)
def laplace(x: Data, *, out: Out = None) -> Node:
    """The attention function of MEGA."""
    return sigmoidal.LAPLACE(x)


@define_activation(
    "√softplus(x)",
    "σ(x)/(2·√softplus(x))",
    "(0, ∞)",
    register=False,
    tolerance_exceptions=(error_bounds.DERIVATIVE_CROSSES_ZERO,),
)
def sqrt_softplus(x: Data, *, out: Out = None) -> Node:
    """The square root of softplus."""
    return sigmoidal.SQRT_SOFTPLUS(x)
