"""The exponential function, and the activations that are exponential for x < 0."""

from fastact_kernels.composites import exponential_linear, mathematical
from fastact_kernels.ir.graph import Node

from .._frontend import error_bounds
from .._frontend.definition import Data, Out, Parameter, Weight
from .registry import define_activation, require_nonzero, require_sign_preserving


@define_activation(
    "x if x > 0 else alpha·(eˣ − 1)",
    "1 if x > 0 else alpha·eˣ",
    "(−alpha, ∞)",
    invertible=exponential_linear.ELU,
    from_output_constraints=(require_sign_preserving("alpha"),),
    paper="Clevert et al., 2016, https://arxiv.org/abs/1511.07289",
)
def elu(x: Data, alpha: Parameter = 1.0, *, out: Out = None) -> Node:
    """The exponential linear unit. The derivative at 0 is alpha.

    >>> fa.elu.backward(np.array([1.0, 10.0]), np.array([0.0, 2.0]), alpha=0.5)
    array([ 0.5, 10. ])
    """
    return exponential_linear.ELU(x, alpha)


@define_activation(
    "1.0507·elu(x, 1.6733)",
    "1.0507·elu′(x, 1.6733)",
    "(−1.76, ∞)",
    paper="Klambauer et al., 2017, https://arxiv.org/abs/1706.02515",
)
def selu(x: Data, *, out: Out = None) -> Node:
    """The scaled ELU of self-normalising networks."""
    return exponential_linear.SELU(x)


@define_activation(
    "x if x > 0 else alpha·(e^(x/alpha) − 1)",
    "1 if x > 0 else e^(x/alpha)",
    "(−alpha, ∞)",
    constraints=(require_nonzero("alpha"),),
    tolerance_exceptions=(error_bounds.INNER_ARGUMENT,),
    paper="Barron, 2017, https://arxiv.org/abs/1704.07483",
)
def celu(x: Data, alpha: Parameter = 1.0, *, out: Out = None) -> Node:
    """An ELU whose derivative is continuous for every alpha."""
    return exponential_linear.CELU(x, alpha)


@define_activation("eˣ", "eˣ", "(0, ∞)", autocast_to_float32=("cuda",))
def exponential(x: Data, *, out: Out = None) -> Node:
    """The exponential function."""
    return mathematical.EXP(x)


@define_activation(
    "alpha_p·x² + beta·x if x > 0 else alpha_n·(eˣ − 1 − x) + beta·x",
    "2·alpha_p·x + beta if x > 0 else alpha_n·(eˣ − 1) + beta",
    "[−0.21, ∞)",
    tolerance_exceptions=(error_bounds.TERMS_CANCEL,),
    paper="Huang and Schlag, 2024, https://arxiv.org/abs/2411.13010",
)
def xielu(
    x: Data, alpha_p: Weight = 0.8, alpha_n: Weight = 0.8, beta: Weight = 0.5, *, out: Out = None
) -> Node:
    """Quadratic for x > 0 and exponential for x < 0, with learnable coefficients."""
    return exponential_linear.XIELU(x, alpha_p, alpha_n, beta)
