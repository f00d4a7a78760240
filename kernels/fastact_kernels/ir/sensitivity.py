"""Find where a traced graph can amplify rounding errors, and so where approximations are safe."""

import math
from collections import defaultdict
from collections.abc import Sequence

from .graph import Node, toposort, toposort_through
from .ops import Op

# The largest factor by which a tolerant call's relative error may reach a result, as in f(x)².
MAX_AMPLIFICATION = 2
_PRODUCTS = {Op.MUL, Op.MUL_ZERO_ABSORBING, Op.DIV, Op.NEG, Op.ABS, Op.WHERE, Op.SELECT_UNLIKELY}


def is_composite_call(node: Node) -> bool:
    """Whether `node` is a composite op's value or derivative, and not its chain-rule product."""
    return node.op is Op.CALL and node.payload[1] != "chain"


def _preserves_relative_error(node: Node) -> bool:
    return node.op in _PRODUCTS or (node.op is Op.CALL and not is_composite_call(node))


def _get_operands(node: Node) -> tuple[Node, ...]:
    """Omit a zero-absorbing product's mask, which tests only for 0 and infinity."""
    return node.args[:2] if node.op is Op.MUL_ZERO_ABSORBING else node.args


def find_tolerant_calls(roots: Sequence[Node]) -> set[Node]:
    """Return the composite calls that reach `roots` only through products and selections.

    They need no more precision than the roots. An op's value and derivative share subexpressions,
    so either both are tolerant or neither is.
    """
    sensitive = set()
    for root in roots:
        amplification: dict[Node, float] = defaultdict(float, {root: 1.0})
        for node in reversed(toposort_through([root], _get_operands)):
            factor = amplification[node] if _preserves_relative_error(node) else math.inf
            for argument in _get_operands(node):
                amplification[argument] += factor
            if is_composite_call(node) and amplification[node] > MAX_AMPLIFICATION:
                sensitive.add((node.payload[0], node.args))
    calls = filter(is_composite_call, toposort(roots))
    return {call for call in calls if (call.payload[0], call.args) not in sensitive}


def find_last_bit_sensitive(roots: Sequence[Node]) -> set[Node]:
    """Return the nodes whose last bit a cancellation or a discontinuity may amplify.

    `x / 3 - 1` and `floor(x / step)` need a correctly rounded quotient. The search stops at a
    smooth composite op and at a row sum, whose own results are inexact.
    """
    sensitive: set[Node] = set()
    for node in reversed(toposort_through(roots, _get_operands)):
        if is_composite_call(node):
            exposes_arguments = node.payload[0].is_piecewise
        elif _preserves_relative_error(node):
            exposes_arguments = node in sensitive
        else:
            exposes_arguments = node.op is not Op.ROW_SUM
        if exposes_arguments:
            sensitive.update(_get_operands(node))
    return sensitive
