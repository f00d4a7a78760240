"""Piecewise linear and quadratic activations. At a breakpoint the derivative is PyTorch's."""

from fastact_kernels.composites import piecewise
from fastact_kernels.ir.graph import Node, copysign, where

from .._frontend import error_bounds
from .._frontend.definition import ELEMENTWISE_MODES, Data, Out, Parameter, Weight
from . import registry
from .registry import define_activation, define_op

_SPARSE_PAPER = "Blondel et al., 2019, https://arxiv.org/abs/1901.02324"


@define_activation("x", "1", "(−∞, ∞)", invertible=piecewise.IDENTITY)
def identity(x: Data, *, out: Out = None) -> Node:
    """A copy of x. It is the baseline of the cost table."""
    return piecewise.IDENTITY(x)


@define_activation("slope·x", "slope", "(−∞, ∞)")
def linear(x: Data, slope: Parameter = 1.0, *, out: Out = None) -> Node:
    """x multiplied by `slope`."""
    return piecewise.LINEAR(x, slope)


@define_activation("1 if x > threshold else 0", "0", "{0, 1}")
def step(x: Data, threshold: Parameter = 0.0, *, out: Out = None) -> Node:
    """The Heaviside step. It is 0 at the threshold itself."""
    return piecewise.STEP(x, threshold)


@define_activation(
    "max(x, 0)",
    "1 if x > 0 else 0",
    "[0, ∞)",
    invertible=piecewise.RELU,
    paper="Nair and Hinton, 2010, Rectified Linear Units Improve Restricted Boltzmann Machines",
)
def relu(x: Data, *, out: Out = None) -> Node:
    """The rectified linear unit. The derivative at 0 is 0."""
    return piecewise.RELU(x)


@define_activation(
    "x if x > 0 else negative_slope·x",
    "1 if x > 0 else negative_slope",
    "(−∞, ∞)",
    invertible=piecewise.LEAKY_RELU,
    from_output_constraints=(registry.require_sign_preserving("negative_slope"),),
    paper="Maas et al., 2013, Rectifier Nonlinearities Improve Neural Network Acoustic Models",
)
def leaky_relu(x: Data, negative_slope: Parameter = 0.01, *, out: Out = None) -> Node:
    """A ReLU with a nonzero slope for x < 0. The derivative at 0 is negative_slope."""
    return piecewise.LEAKY_RELU(x, negative_slope)


@define_activation(
    "min(max(x, 0), 6)",
    "1 if 0 < x < 6 else 0",
    "[0, 6]",
    paper="Krizhevsky, 2010, Convolutional Deep Belief Networks on CIFAR-10",
)
def relu6(x: Data, *, out: Out = None) -> Node:
    """A ReLU that is clipped at 6. The derivative is 0 at x = 0 and x = 6."""
    return piecewise.RELU6(x)


@define_activation(
    "x·relu6(x + 3)/6",
    "0 if x ≤ −3, 1 if x ≥ 3, else (2x + 3)/6",
    "[−0.375, ∞)",
    paper="Howard et al., 2019, https://arxiv.org/abs/1905.02244",
)
def hard_swish(x: Data, *, out: Out = None) -> Node:
    """A piecewise quadratic approximation of SiLU. The derivative is 0 at −3 and 1 at 3."""
    return piecewise.HARD_SWISH(x)


@define_activation(
    "clip(x, min_val, max_val)",
    "1 if min_val < x < max_val else 0",
    "[min_val, max_val]",
    constraints=(registry.require_at_most("min_val", "max_val"),),
)
def hard_tanh(
    x: Data, min_val: Parameter = -1.0, max_val: Parameter = 1.0, *, out: Out = None
) -> Node:
    """x clipped to [min_val, max_val]. The derivative is 0 at both bounds."""
    return piecewise.HARD_TANH(x, min_val, max_val)


@define_activation(
    "clip(slope·x + offset, 0, 1)",
    "slope if 0 < slope·x + offset < 1 else 0",
    "[0, 1]",
    tolerance_exceptions=(error_bounds.INNER_ARGUMENT,),
)
def hard_sigmoid(
    x: Data, slope: Parameter = 1 / 6, offset: Parameter = 0.5, *, out: Out = None
) -> Node:
    """A piecewise linear sigmoid. With the defaults it is exactly 0 at −3 and 1 at 3."""
    return piecewise.HARD_SIGMOID(x, slope, offset)


@define_activation(
    "max(x, 0)²", "2·max(x, 0)", "[0, ∞)", paper="So et al., 2021, https://arxiv.org/abs/2109.08668"
)
def squared_relu(x: Data, *, out: Out = None) -> Node:
    """The square of ReLU."""
    return piecewise.SQUARED_RELU(x)


@define_op(
    "x if x > 0 else weight·x",
    "1 if x > 0 else weight",
    "(−∞, ∞)",
    modes=ELEMENTWISE_MODES,
    default_wrt=("weight",),
    error_bounds=error_bounds.ELEMENTWISE,
    error_description="Tolerance exception 4 bounds the gradient of weight.",
    paper="He et al., 2015, https://arxiv.org/abs/1502.01852",
    autocast_to_16_bits=("cpu", "cuda"),
)
def prelu(x: Data, weight: Weight, *, out: Out = None) -> Node:
    """A leaky ReLU whose slope is learned.

    `weight` broadcasts by NumPy's rules, so one slope for each channel of an (N, C, H, W) batch has
    shape (C, 1, 1). Its gradient is summed to that shape.
    """
    return piecewise.LEAKY_RELU(x, weight)


@define_activation("x if |x| > lambd else 0", "1 if |x| > lambd else 0", "(−∞, ∞)")
def hard_shrink(x: Data, lambd: Parameter = 0.5, *, out: Out = None) -> Node:
    """x, with values of magnitude up to `lambd` set to 0."""
    return where(abs(x) > lambd, x, 0)


@define_activation(
    "sign(x)·max(|x| − lambd, 0)",
    "1 if |x| > lambd else 0",
    "(−∞, ∞)",
    constraints=(registry.require_nonnegative("lambd"),),
    paper="Donoho, 1995, De-noising by Soft-Thresholding",
)
def soft_shrink(x: Data, lambd: Parameter = 0.5, *, out: Out = None) -> Node:
    """Soft thresholding: reduces |x| by `lambd`, to no less than 0."""
    return where(abs(x) > lambd, x - copysign(lambd, x), 0)


@define_activation(
    "x if x > threshold else value",
    "1 if x > threshold else 0",
    "> threshold, or value",
    folds_defaults=False,
)
def threshold(
    x: Data, threshold: Parameter = 0.0, value: Parameter = 0.0, *, out: Out = None
) -> Node:
    """x, with values up to `threshold` replaced by `value`."""
    return where(x > threshold, x, value)


@define_activation(
    "0 if x ≤ −1, x if x ≥ 1, else (x + 1)²/4", "sparse_sigmoid(x)", "[0, ∞)", paper=_SPARSE_PAPER
)
def sparse_plus(x: Data, *, out: Out = None) -> Node:
    """A smooth ReLU that is exactly 0 for x ≤ −1, and exactly x for x ≥ 1."""
    return piecewise.SPARSE_PLUS(x)


@define_activation(
    "clip((x + 1)/2, 0, 1)", "1/2 if −1 < x < 1 else 0", "[0, 1]", paper=_SPARSE_PAPER
)
def sparse_sigmoid(x: Data, *, out: Out = None) -> Node:
    """A piecewise linear sigmoid: the derivative of `sparse_plus`."""
    return piecewise.SPARSE_SIGMOID(x)
