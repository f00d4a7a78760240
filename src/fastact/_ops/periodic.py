"""Activations with a periodic term."""

from fastact_kernels.composites import periodic
from fastact_kernels.ir.graph import Node

from .._frontend import error_bounds
from .._frontend.definition import Data, Out, Weight
from .registry import define_activation


@define_activation(
    "x + sin²(alpha·x)/alpha",
    "1 + sin(2·alpha·x)",
    "(−∞, ∞)",
    tolerance_exceptions=(error_bounds.INNER_ARGUMENT, error_bounds.TERMS_CANCEL),
    paper="Ziyin et al., 2020, https://arxiv.org/abs/2006.08195",
)
def snake(x: Data, alpha: Weight = 1.0, *, out: Out = None) -> Node:
    """x plus a periodic term of frequency `alpha`. It equals x where alpha is 0."""
    return periodic.SNAKE(x, alpha)
