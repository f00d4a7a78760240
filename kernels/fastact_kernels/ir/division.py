"""Replace a division by a value that is constant along a row with a product by its reciprocal."""

from collections.abc import Container, Sequence

from .graph import Graph, Node, apply_op, rewrite, toposort, where
from .ops import Op
from .reduction_invariants import ReductionInvariants
from .sensitivity import is_composite_call


def find_invariant_divisions(roots: Sequence[Node], invariants: ReductionInvariants) -> list[Node]:
    divisions = (node for node in toposort(roots) if node.op is Op.DIV)
    return [node for node in divisions if node not in invariants and node.args[1] in invariants]


def find_inexact_divisions(roots: Sequence[Node], invariants: ReductionInvariants) -> list[Node]:
    """Return the invariant divisions by a smooth function's result, or by a sum of those.

    One more rounding does not show in `x / sqrt(variance)`. It would in `x / 3` or `x / max(x)`.
    """
    inexact: set[Node] = set()
    for node in toposort(roots):
        is_smooth = is_composite_call(node) and not node.payload[0].is_piecewise
        if is_smooth or (node.op in (Op.ADD, Op.ROW_SUM) and not inexact.isdisjoint(node.args)):
            inexact.add(node)
    return [node for node in find_invariant_divisions(roots, invariants) if node.args[1] in inexact]


def multiply_by_reciprocals(
    roots: Sequence[Node], graph: Graph, divisions: Container[Node], refined: Container[Node] = ()
) -> list[Node]:
    """That adds up to 1 ULP. For the `refined` divisions, a Newton step removes it again."""

    def replace(node: Node, *args: Node) -> Node | None:
        if node not in divisions:
            return None
        scale = where(abs(args[1]) < 2.0**-100, 2.0**64, 1)  # keeps the reciprocal finite
        dividend, divisor = args[0] * scale, args[1] * scale
        if node in refined:
            return apply_op(Op.REFINE_QUOTIENT, dividend, divisor, 1 / divisor)
        return dividend * (1 / divisor)

    return rewrite(roots, graph, replace)
