"""Group a program's reductions into passes. A pass is one loop over the elements of a row.

A reduction runs in the first pass after those that it depends on: softmax has a pass for the
maximum, one for the sum, and one that writes the outputs. One elementwise value at a time may be
cached between passes, instead of being recomputed. A pass whose terms depend on the state of a
fixed-point iteration is repeated; see reduction_fixed_point.py.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from .graph import Node, toposort, toposort_through
from .ops import REDUCTIONS, Op
from .reduction_fixed_point import get_initial_state, get_state
from .reduction_invariants import ReductionInvariants

MIN_CACHED_OPERATIONS = 8  # recomputing fewer is as fast as a store and a load
_DEFINED_BY_PASSES = (*REDUCTIONS, Op.ITERATE, Op.FIXED_POINT)


class ReductionPass(NamedTuple):
    reductions: list[Node]
    cached_value: Node | None  # stored for later passes; it replaces the previous cached value
    is_cheap: bool  # whether `cached_value` is None, or only a few operations on the inputs
    row_values: list[Node]  # invariant values that can be computed after this pass, such as 1/sum
    # The pass repeats until these converge. `row_values` may depend on them.
    fixed_points: Sequence[Node] = ()

    @property
    def terms(self) -> list[Node]:
        return [node.args[0] for node in self.reductions]


class ReductionSchedule(NamedTuple):
    row_values: list[Node]  # invariant values that can be computed before the first pass
    passes: list[ReductionPass]
    needs_output_pass: bool  # whether an elementwise output depends on the last of `passes`

    @property
    def has_iteration(self) -> bool:
        return any(each.fixed_points for each in self.passes)


def schedule_reductions(
    outputs: Sequence[Node], row_outputs: Sequence[Node], invariants: ReductionInvariants,
    min_saving: int = MIN_CACHED_OPERATIONS,
) -> ReductionSchedule:  # fmt: skip
    """Return the fewest passes for `outputs` (one per element) and `row_outputs` (one per row).

    A value is cached if that saves at least `min_saving` operations per element.
    """
    order = toposort([*outputs, *row_outputs])
    depth: dict[Node, int] = {}  # the number of passes that must finish before a node is known
    for node in order:
        depth[node] = max([0, *(depth[arg] for arg in node.args)]) + (node.op in REDUCTIONS)
    pass_count = max(depth.values())
    reductions = [node for node in order if node.op in REDUCTIONS]
    fixed_points = [node for node in order if node.op is Op.FIXED_POINT]
    frontier = invariants.find_frontier([
        *outputs, *row_outputs, *(node.args[0] for node in reductions),
        *map(get_initial_state, fixed_points),
    ])  # fmt: skip
    row_values = [node for node in frontier if node.args and node.op not in _DEFINED_BY_PASSES]
    _validate_fixed_points(fixed_points, row_values, depth)

    def filter_by_depth(nodes: list[Node], level: int) -> list[Node]:
        return [node for node in nodes if depth[node] == level]

    needs_output_pass = any(depth[node] == pass_count for node in outputs)
    # A repeated pass must not write outputs, which may alias its inputs.
    needs_output_pass |= bool(outputs and filter_by_depth(fixed_points, pass_count))
    passes, previous = [], None
    for level in range(1, pass_count + 1):
        current = filter_by_depth(reductions, level)
        terms = [node.args[0] for node in current]
        later = [node.args[0] for node in reductions if depth[node] > level]
        later += outputs if level < pass_count or needs_output_pass else []
        cached = _choose_cached_value(terms, later, invariants, previous, min_saving)
        if iterated := filter_by_depth(fixed_points, level):
            cached = None  # the next iteration still reads the previous cached value
        previous = previous if cached is None else cached
        is_cheap = cached is None or (
            depth[cached] == 0 and _count_operations([cached], invariants) < MIN_CACHED_OPERATIONS
        )
        values = filter_by_depth(row_values, level)
        passes.append(ReductionPass(current, cached, is_cheap, values, iterated))
    return ReductionSchedule(filter_by_depth(row_values, 0), passes, needs_output_pass)


def _validate_fixed_points(
    fixed_points: list[Node], row_values: list[Node], depth: dict[Node, int]
) -> None:
    if not fixed_points:
        return
    precomputed = toposort(row_values, stop_at=set(fixed_points))
    for node in fixed_points:
        if depth[node] != depth[get_state(node)] + 1 or get_state(node) in precomputed:
            raise NotImplementedError(
                "the step of row_fixed_point must take one pass, and its terms must not use a row "
                "value that is derived from the state"
            )


class _AvailableValues(NamedTuple):
    """The set of nodes that a pass need not compute."""

    invariants: ReductionInvariants
    cached: Node | None

    def __contains__(self, node: object) -> bool:
        return node is self.cached or (isinstance(node, Node) and node in self.invariants)


def _toposort_fast_path(roots: Sequence[Node], stop_at: Any) -> list[Node]:
    """Omit the nodes that only the unlikely arm of a selection needs."""
    return toposort_through(
        roots, lambda node: node.args[::2] if node.op is Op.SELECT_UNLIKELY else node.args, stop_at
    )


def _count_operations(
    roots: Sequence[Node], invariants: ReductionInvariants, cached: Node | None = None
) -> int:
    """Count the operations per element on the fast path."""
    available = _AvailableValues(invariants, cached)
    return sum(bool(n.args) and n not in available for n in _toposort_fast_path(roots, available))


def _choose_cached_value(
    terms: list[Node], later: list[Node], invariants: ReductionInvariants, previous: Node | None,
    min_saving: int,
) -> Node | None:  # fmt: skip
    """Of `previous` and the values computed for `terms`, return the one that saves `later` most.

    If none saves `min_saving` operations, follow a `cache_between_passes` hint, if there is one.
    """
    computed = [node for node in _toposort_fast_path(terms, invariants) if node not in invariants]
    computed_set = set(computed)
    shared = [node for node in _toposort_fast_path(later, computed_set) if node in computed_set]
    candidates = [] if previous is None else [previous]
    candidates += [node for node in shared if node.args and not node.is_mask]
    best = min(
        candidates, key=lambda node: _count_operations(later, invariants, node), default=None
    )
    saving = _count_operations(later, invariants) - _count_operations(later, invariants, best)
    if saving >= min_saving:
        return best
    return next(
        (node for node in reversed(computed) if node.op is Op.CACHE and node in shared), None
    )
