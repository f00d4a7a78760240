"""Find the reduction-invariant nodes: those with a single value for a whole row.

A row is the set of elements that a reduction combines. In x − row_max(x), the maximum is invariant.
"""

from collections.abc import Container, Iterable, Sequence
from typing import Any

from .graph import Node, rewrite, toposort
from .ops import REDUCTIONS, Op

_ROW_AGGREGATES = (*REDUCTIONS, Op.ROW_LENGTH)


class ReductionInvariants:
    """The lazily computed set of invariant nodes, given the labels of the invariant inputs."""

    def __init__(self, input_labels: Container[Any]) -> None:
        self._input_labels = input_labels
        self._cache: dict[Node, bool] = {}

    def __contains__(self, root: Node) -> bool:
        cache = self._cache
        if root in cache:
            return cache[root]
        for node in toposort([root], stop_at=cache):
            if node.op is Op.INPUT:
                cache[node] = node.payload in self._input_labels
            elif node.op in _ROW_AGGREGATES or node.op is Op.ITERATE:
                cache[node] = True
            elif node not in cache:
                args = node.args[:1] if node.op is Op.CUSTOM_VJP else node.args
                cache[node] = node.op is not Op.ROW_INDEX and all(cache[arg] for arg in args)
        return cache[root]

    def find_frontier(self, roots: Iterable[Node]) -> list[Node]:
        """Return the invariant nodes that are roots, or arguments of a non-invariant node."""
        return [node for node in toposort(roots, stop_at=self) if node in self]

    def simplify_singleton_reductions(
        self, roots: Sequence[Node], stop_at: Iterable[Node] = ()
    ) -> list[Node]:
        """Remove the reductions of invariant values, except under the nodes `stop_at`.

        In NumPy such a value has an axis of length 1, so its sum is the value itself.
        """

        def simplify(node: Node, *args: Node) -> Node | None:
            if node.op is Op.FIXED_POINT and args[0].args[1] in self:
                return args[0].args[0]  # the initial state; see `row_fixed_point`
            if node.op not in _ROW_AGGREGATES or args[0] not in self:
                return None
            return node.graph.constant(1) if node.op is Op.ROW_LENGTH else args[0]

        return rewrite(roots, roots[0].graph, simplify, {node: node for node in stop_at})


def has_reduction(roots: Iterable[Node]) -> bool:
    return any(node.op in REDUCTIONS for node in toposort(roots))
