"""Self-gated activations, which compute x·gate(x)."""

from typing import Annotated, Literal

from fastact_kernels.composites import self_gated
from fastact_kernels.ir.composite import CompositeOp
from fastact_kernels.ir.graph import Node

from .._frontend import error_bounds
from .._frontend.definition import Data, Out, Role, Weight
from .registry import define_activation, define_variant

Approximate = Annotated[
    Literal["none", "tanh"] | bool,
    Role.OPTION,
    '"none" or "tanh"; False and True are aliases for these',
]


def select_gelu_op(approximate: Approximate) -> CompositeOp:
    if approximate not in ("none", "tanh", False, True):
        raise ValueError(f'approximate must be "none", "tanh", False or True, got {approximate!r}')
    return self_gated.GELU_TANH if approximate in ("tanh", True) else self_gated.GELU


@define_activation(
    "x·Φ(x)",
    "Φ(x) + x·φ(x)",
    "[−0.17, ∞)",
    tolerance_exceptions=(error_bounds.DERIVATIVE_CROSSES_ZERO, error_bounds.INNER_ARGUMENT),
    paper="Hendrycks and Gimpel, 2016, https://arxiv.org/abs/1606.08415",
)
def gelu(x: Data, approximate: Approximate = "none", *, out: Out = None) -> Node:
    """The Gaussian error linear unit.

    With approximate="tanh" it is `gelu_tanh`. Both stay accurate for very negative x.

    >>> fa.gelu(np.float32([-10, 1]))
    array([-7.620e-23,  8.413e-01], dtype=float32)
    """
    return select_gelu_op(approximate)(x)


@define_activation(
    "x·σ(x)",
    "σ(x)·(1 + x·σ(−x))",
    "[−0.28, ∞)",
    tolerance_exceptions=(error_bounds.DERIVATIVE_CROSSES_ZERO,),
    paper="Elfwing et al., 2018, https://arxiv.org/abs/1702.03118",
)
def silu(x: Data, *, out: Out = None) -> Node:
    """The sigmoid linear unit: `swish` with its defaults."""
    return self_gated.SILU(x)


@define_activation(
    "scale·x·σ(beta·x)",
    "scale·silu′(beta·x)",
    "[−0.28·scale/beta, ∞)",
    tolerance_exceptions=(error_bounds.DERIVATIVE_CROSSES_ZERO, error_bounds.INNER_ARGUMENT),
    paper="Ramachandran et al., 2017, https://arxiv.org/abs/1710.05941",
)
def swish(x: Data, beta: Weight = 1.0, scale: Weight = 1.0, *, out: Out = None) -> Node:
    """Swish-β (beta alone), E-swish (scale alone) and βx·σ(βx) (both).

    To train beta, get its gradient from `backward(dy, x, beta, wrt=("x", "beta"))`.
    """
    return self_gated.SWISH(x, beta, scale)


@define_activation(
    "x·tanh(softplus x)",
    "t + x·σ(x)·(1 − t²), t = tanh(softplus x)",
    "[−0.31, ∞)",
    tolerance_exceptions=(error_bounds.DERIVATIVE_CROSSES_ZERO,),
    paper="Misra, 2019, https://arxiv.org/abs/1908.08681",
)
def mish(x: Data, *, out: Out = None) -> Node:
    """A smooth self-gated activation, close to SiLU."""
    return self_gated.MISH(x)


@define_activation(
    "clip(gelu(x), −10, 10)",
    "gelu′(x) below 10, else 0",
    "[−0.17, 10]",
    register=False,
    tolerance_exceptions=(error_bounds.DERIVATIVE_CROSSES_ZERO,),
)
def gelu_10(x: Data, *, out: Out = None) -> Node:
    """GELU, clipped for quantised models."""
    return self_gated.GELU_10(x)


gelu_tanh = define_variant(
    gelu,
    "gelu_tanh",
    "x·σ(1.5958·(x + 0.044715x³))",
    "σ(u) + x·u′·σ(u)·σ(−u), u = 1.5958·(x + 0.044715x³)",
    gelu.summary.range,
    defaults={"approximate": "tanh"},
    doc="GELU's tanh approximation, which GPT-2 uses. The constant 1.5958 is 2·√(2/π).",
)
quick_gelu = define_variant(
    swish,
    "quick_gelu",
    "x·σ(1.702x)",
    "silu′(1.702x)",
    "[−0.17, ∞)",
    register=False,
    defaults={"beta": 1.702},
    doc="GELU's sigmoid approximation.",
    paper=gelu.schema.definition.paper,
)
