"""Lower `Op.BATCH_SUM`, the sum over all rows, or over all elements in an elementwise function.

A *total* is a 0-d output such as a mean loss, Σ losses/Σ weights. Its first sum is scheduled like a
summed gradient, so the losses come from the kernel that writes dx. Any other sum is computed before
that kernel, which may read it. A last kernel of one element then completes the total.
"""

from fastact_kernels.ir.graph import Node, rewrite, toposort
from fastact_kernels.ir.ops import Op
from fastact_kernels.runtime.plan import KernelLaunch, OperandFlags

from . import schedule
from .builder import BufferBinding, PlanBuilder


def schedule_with_batch_sums(
    builder: PlanBuilder, outputs: list[schedule.Group]
) -> list[KernelLaunch]:
    """Like `schedule_kernels`, for outputs that may contain batch sums."""
    pairs = zip(builder.traced_op.outputs, outputs, strict=True)
    totals = [chunks[0] for spec, chunks in pairs if spec.is_total]
    first_sums = {total: _find_batch_sums([total.node])[0] for total in totals}
    roots = [store.node for chunks in outputs for store in chunks]
    launches: list[KernelLaunch] = []
    loads: dict[Node, Node] = {}
    for node in _find_batch_sums(roots):
        if node not in first_sums.values():
            loads[node] = _precompute_sum(builder, node.args[0], launches)

    def substitute(store: BufferBinding, node: Node) -> BufferBinding:
        return store._replace(node=rewrite([node], builder.graph, lambda *_: None, loads)[0])

    def lower_store(store: BufferBinding) -> BufferBinding:
        return substitute(store, first_sums[store].args[0] if store in totals else store.node)

    launches += schedule.schedule_kernels(builder, [[*map(lower_store, each)] for each in outputs])
    for total, first_sum in first_sums.items():
        if total.node is not first_sum:
            loads[first_sum] = builder.load_total(total.buffer_index)
            store = substitute(total, total.node)._replace(is_per_row=False)
            launch = schedule.create_launch(builder, [store])
            launches.append(
                launch._replace(restrict_to=total.buffer_index, skips_reduction_axes=True)
            )
    return launches


def _find_batch_sums(roots: list[Node]) -> list[Node]:
    return [node for node in toposort(roots) if node.op is Op.BATCH_SUM]


def _precompute_sum(builder: PlanBuilder, term: Node, launches: list[KernelLaunch]) -> Node:
    """Return a node that reads the sum of `term`. Append the kernels it needs to `launches`."""
    if term.is_constant(1):
        return builder.get_count_scalar(("batch size",), (), OperandFlags.BATCH_INVARIANT)
    store = builder.add_total_temporary(term)
    launches += schedule.schedule_sum(builder, store)
    return builder.load_temporary(store)
