"""The ops behind `fastact.special` that `fastact` itself does not export."""

from typing import Annotated

from fastact_kernels.composites import mathematical, weighted_sum
from fastact_kernels.ir.graph import Node

from .._frontend.definition import Axes, Data, Flag, Out, Role, Squeezed
from .registry import define_activation, define_op


@define_activation("log(x/(1 − x))", "1/(x·(1 − x))", "(−∞, ∞)", register=False)
def logit(x: Data, *, out: Out = None) -> Node:
    return mathematical.LOGIT(x)


@define_activation("2/√π·∫₀ˣ exp(−t²) dt", "2/√π·exp(−x²)", "[−1, 1]", register=False)
def erf(x: Data, *, out: Out = None) -> Node:
    return mathematical.ERF(x)


@define_activation("1 − erf(x)", "−2/√π·exp(−x²)", "[0, 2]", register=False)
def erfc(x: Data, *, out: Out = None) -> Node:
    return mathematical.ERFC(x)


@define_activation("Φ(x), the standard normal CDF", "φ(x)", "[0, 1]", register=False)
def ndtr(x: Data, *, out: Out = None) -> Node:
    return mathematical.NDTR(x)


_PARTS = {
    "log": weighted_sum.log,
    "log of magnitude": weighted_sum.log_of_magnitude,
    "sign": weighted_sum.sign,
}
Part = Annotated[str, Role.OPTION]


@define_op("log Σ b·eᵃ", "(b·eᵃ, eᵃ)/Σ b·eᵃ", "(−∞, ∞)", register=False, sums_gradients=True)
def logsumexp(
    a: Data, b: Data, axis: Axes = -1, keepdims: Flag = False, part: Part = "log",
    *, out: Out = None,
) -> Node | Squeezed:  # fmt: skip
    """The logarithm, log magnitude or sign of Σ b·eᵃ along `axis`, as `part` selects."""
    result = _PARTS[part](a, b)
    return result if keepdims else Squeezed(result)
