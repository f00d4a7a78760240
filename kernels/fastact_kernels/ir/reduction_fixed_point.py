"""Fixed-point iteration over a row: one pass that repeats until a row value stops increasing.

`Op.ITERATE` is that value, the *state*, in the current iteration. `Op.FIXED_POINT` has the state
and its update as arguments, and is the state after the last iteration. An update leaves a converged
state unchanged, so rows that share a vector or a warp can all repeat until the slowest converges.
"""

from collections.abc import Callable

from .graph import Node, Operand, apply_op, isnan, where
from .ops import Op

MAX_ITERATIONS = 128  # every back end stops here, even if the state still increases


def row_fixed_point(step: Callable[[Node], Node], initial: Operand, x: Node) -> Node:
    """Repeat `state = step(state)` while that increases it. A step to NaN makes the result NaN.

    `step` reduces elementwise expressions of `x` and the state, in a single pass. `initial` must be
    the result for a row of one element. The result has no derivative; use `custom_vjp`.
    """
    state = apply_op(Op.ITERATE, initial, x)  # x keeps the states of different loops distinct
    candidate = step(state)
    update = where((candidate > state) | isnan(candidate), candidate, state)
    return apply_op(Op.FIXED_POINT, state, update)


def get_state(fixed_point: Node) -> Node:
    return fixed_point.args[0]


def get_initial_state(fixed_point: Node) -> Node:
    return get_state(fixed_point).args[0]


def get_update(fixed_point: Node) -> Node:
    return fixed_point.args[1]
