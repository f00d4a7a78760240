"""Lower `Op.MUL_ZERO_ABSORBING`, a product in which 0·∞ is 0 where a mask is true.

gradients.py creates these products. Both lowerings produce the same bits.
"""

from collections.abc import Callable, Sequence

from .graph import Node, isnan, rewrite, select_unlikely, toposort, where
from .ops import Op

ZeroAbsorbingLowering = Callable[[Sequence[Node]], list[Node]]
# If these use a NaN argument, their result is NaN.
_PROPAGATES_NAN = {Op.MUL_ZERO_ABSORBING, Op.MUL, Op.ADD, Op.SUB, Op.NEG, Op.FMA, Op.DIV, Op.WHERE}


def _multiply_checked(a: Node, b: Node, mask: Node) -> Node:
    return where(mask & isnan(a * b) & ~(isnan(a) | isnan(b)), 0, a * b)


def lower_zero_absorbing_inline(roots: Sequence[Node]) -> list[Node]:
    """Check every product, without branches."""

    def lower(node: Node, *args: Node) -> Node | None:
        return _multiply_checked(*args) if node.op is Op.MUL_ZERO_ABSORBING else None

    return rewrite(roots, roots[0].graph, lower)


def lower_zero_absorbing_branched(roots: Sequence[Node]) -> list[Node]:
    """Use plain products, and recompute with checked ones on a slow path if the result is NaN.

    The NaN test is delayed until a root, or an operation that may not propagate NaN.
    """
    graph = roots[0].graph
    fast: dict[Node, Node] = {}
    checked: dict[Node, Node] = {}

    def merge_paths(node: Node) -> Node:
        if fast[node] is checked[node]:
            return fast[node]
        return select_unlikely(isnan(fast[node]), checked[node], fast[node])

    for node in toposort(roots):
        if node.op not in _PROPAGATES_NAN:
            args = tuple(map(merge_paths, node.args))
            fast[node] = checked[node] = graph.node(node.op, args, node.payload) if args else node
            continue
        fast_args, checked_args = (
            tuple(path[arg] for arg in node.args) for path in (fast, checked)
        )
        if node.op is Op.MUL_ZERO_ABSORBING:
            fast[node] = fast_args[0] * fast_args[1]
            checked[node] = _multiply_checked(*checked_args)
        else:
            fast[node] = graph.node(node.op, fast_args)
            checked[node] = graph.node(node.op, checked_args)
    return [merge_paths(root) for root in roots]
