"""Loop fission: split a long loop body into stages, each with its own loop over a short block.

A long body is one dependency chain per register, and the processor's scheduler sees too little of
the next iteration to overlap the two. Short stages do overlap, and their constants fit in
registers. Values pass between stages through the stack. The results have the same bits.
"""

from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

from ...ir.graph import Node, toposort_through
from ...llvm.builder import Int
from .vectors import ValueMap, VectorEmitter, get_eager_arguments

# Measured on Zen 3. Shorter chains gain nothing, and stages of 8 to 16 operations do equally well.
MIN_CHAIN_LENGTH = 24
STAGE_LENGTH = 12
BLOCK_VECTORS = 8


class Stage(NamedTuple):
    loads: list[Node]  # which earlier stages have stored
    stores: list[Node]


def split_into_stages(roots: Sequence[Node], available: Container[Node]) -> list[Stage]:
    """The last stage computes `roots` and stores nothing. `available` values need no computing."""
    order = toposort_through(roots, get_eager_arguments, available)
    ops = [node for node in order if node.args and node not in available and not node.is_mask]
    index = {node: k for k, node in enumerate(ops)}

    def find_sources(args: Sequence[Node]) -> list[Node]:
        """A mask is not stored, but recomputed from its arguments."""
        return [n for n in toposort_through(args, get_eager_arguments, index) if n in index]

    sources = [*(find_sources(get_eager_arguments(node)) for node in ops), find_sources(roots)]
    chain_lengths: list[int] = []
    for nodes in sources:
        chain_lengths.append(1 + max((chain_lengths[index[node]] for node in nodes), default=0))
    if chain_lengths[-1] <= MIN_CHAIN_LENGTH:
        return [Stage([], [])]
    last_use = {node: k for k, nodes in enumerate(sources) for node in nodes}

    def create_stage(start: int, stop: int) -> Stage:
        is_last = stop == len(ops)
        used = (node for nodes in sources[start : stop + is_last] for node in nodes)
        loads = list(dict.fromkeys(node for node in used if index[node] < start))
        return Stage(loads, [] if is_last else [n for n in ops[start:stop] if last_use[n] >= stop])

    def estimate_cost(start: int, stop: int) -> float:
        """In stores: the loop's overhead, its memory traffic, and a penalty for its length."""
        loads, stores = create_stage(start, stop)
        return 1 + len(stores) + len(loads) / 2 + max(stop - start - STAGE_LENGTH, 0) ** 2 / 50

    # Dynamic programming: best[stop] is the least cost of ops[:stop], and its stages' boundaries.
    best: list[tuple[float, tuple[int, ...]]] = [(0, (0,))]
    for stop in range(1, len(ops) + 1):
        starts = range(max(stop - 2 * STAGE_LENGTH, 0), stop)
        best.append(min((best[k][0] + estimate_cost(k, stop), (*best[k][1], stop)) for k in starts))
    return [create_stage(*bounds) for bounds in pairwise(best[-1][1])]


@contextmanager
def emit_staged_loop(
    vectors: VectorEmitter,
    count: Int,
    stages: list[Stage],
    invariants: ValueMap,
    load_input: Callable[[Int, Node], Any],
) -> Iterator[tuple[Int, ValueMap]]:
    """Loop over `count` elements. Yield the index and the loaded values in the last stage."""
    builder, block_length = vectors.builder, BLOCK_VECTORS * vectors.width
    last_load = {node: stage for stage in stages for node in stage.loads}
    buffers, free_buffers = dict[Node, Int](), list[Int]()
    with builder.for_range(0, count, block_length) as start:
        length = builder.min(count - start, block_length)
        for stage in stages:
            with builder.for_range(0, length, vectors.width) as index:
                # On demand, so that an input which only a slow path needs is loaded there.
                vectors.load_input = partial(load_input, start + index)
                values, offset = dict(invariants), index * vectors.itemsize
                for node in stage.loads:
                    values[node] = builder.load(buffers[node] + offset, vectors.float_type).value
                    free_buffers += [buffers[node]] * (last_load[node] is stage)
                for node, value in [(node, vectors.lower(node, values)) for node in stage.stores]:
                    size = block_length * vectors.itemsize
                    buffers[node] = free_buffers.pop() if free_buffers else builder.alloca(size)
                    builder.store(buffers[node] + offset, value)
                if stage is stages[-1]:
                    yield start + index, values
