"""Gated linear units, which compute activation(gate)·up, and functions that split an axis."""

from typing import Any

from fastact_kernels.composites import piecewise, rows, self_gated, sigmoidal
from fastact_kernels.ir.composite import CompositeOp
from fastact_kernels.ir.graph import Node
from fastact_kernels.runtime.plan import SplitMode

from .._frontend import error_bounds
from .._frontend.definition import Axis, ChunkCount, Data, Out
from .._frontend.shape_spec import split_operand
from .registry import define_op
from .self_gated import Approximate, select_gelu_op

_GLU_VARIANT: dict[str, Any] = {
    "sums_gradients": True,
    "error_bounds": error_bounds.GATED,
    "paper": "Shazeer, 2020, https://arxiv.org/abs/2002.05202",
}


def _apply_gate(activation: CompositeOp, gate: Node, up: Node) -> Node:
    return activation(gate) * up


@define_op(
    "silu(gate)·up",
    "(up·silu′(gate), silu(gate))",
    "(−∞, ∞)",
    absorbs_infinite_gradients=False,
    tolerance_exceptions=(error_bounds.DERIVATIVE_CROSSES_ZERO,),
    **_GLU_VARIANT,
)
def swiglu(gate: Data, up: Data, *, out: Out = None) -> Node:
    """The SiLU-gated linear unit, in one pass."""
    return _apply_gate(self_gated.SILU, gate, up)


@define_op(
    "gelu(gate)·up",
    "(up·gelu′(gate), gelu(gate))",
    "(−∞, ∞)",
    absorbs_infinite_gradients=False,
    tolerance_exceptions=(error_bounds.DERIVATIVE_CROSSES_ZERO, error_bounds.INNER_ARGUMENT),
    **_GLU_VARIANT,
)
def geglu(gate: Data, up: Data, approximate: Approximate = "none", *, out: Out = None) -> Node:
    """The GELU-gated linear unit, in one pass."""
    return _apply_gate(select_gelu_op(approximate), gate, up)


@define_op("relu(gate)·up", "(up·relu′(gate), relu(gate))", "(−∞, ∞)", **_GLU_VARIANT)
def reglu(gate: Data, up: Data, *, out: Out = None) -> Node:
    """The ReLU-gated linear unit, in one pass."""
    return _apply_gate(piecewise.RELU, gate, up)


@define_op(
    "a·σ(b), for the halves a and b of x",
    "(σ(b), a·σ′(b))",
    "(−∞, ∞)",
    split=SplitMode.HALVES,
    absorbs_infinite_gradients=False,
    error_bounds=error_bounds.GATED,
    paper="Dauphin et al., 2017, https://arxiv.org/abs/1612.08083",
)
def glu(x: Data, axis: Axis = -1, *, out: Out = None) -> Node:
    """The gated linear unit. It halves the axis, whose length must be even."""
    up, gate = split_operand(x, 2)
    return _apply_gate(sigmoidal.SIGMOID, gate, up)


@define_op(
    "max over each group of pieces elements",
    "1 at the first maximum",
    "(−∞, ∞)",
    split=SplitMode.INTERLEAVED,
    pair_body=rows.maxout_of_pair,
    error_description="none, because it only selects an element.",
    paper="Goodfellow et al., 2013, https://arxiv.org/abs/1302.4389",
)
def maxout(x: Data, pieces: ChunkCount = 2, axis: Axis = -1, *, out: Out = None) -> Node:
    """The maximum over each group of `pieces` adjacent elements.

    `backward` propagates dy to the first maximum of each group.

    >>> fa.maxout([1, 5, 4, 2])
    array([5., 4.])
    """
    return rows.maxout(x)
