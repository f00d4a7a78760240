"""Derivatives of the deferred calls in backward rules, which only second derivatives need."""

from collections.abc import Callable, Sequence
from functools import partial

from ..ir.graph import Node, custom_vjp, defer_call, rewrite, toposort, toposort_through
from ..ir.ops import Op
from ..math.restricted import exp_of_difference, log1p_of_positive
from .rows import scaled_exp_shifted

_EXPONENTIALS = exp_of_difference, scaled_exp_shifted


def _exp_backward(
    function: Callable[..., Node], has_constant_shift: bool, dy: Node, z: Node, z_max: Node
) -> Sequence[Node | None]:
    dz = dy * defer_call(function, z, z_max)
    return dz, None if has_constant_shift else -dz


def _log1p_backward(dy: Node, x: Node) -> Sequence[Node]:
    return [dy / (1 + x)]


def _find_shifts(roots: Sequence[Node]) -> set[Node]:
    """Return the row maxima that only shift exponentials, outside the values of `custom_vjp`.

    Such a shift cancels in the result, so its gradient is 0, which two more passes would compute.
    """

    def get_args(node: Node) -> Sequence[Node]:
        is_exponential = node.op is Op.DEFERRED and node.payload in _EXPONENTIALS
        if is_exponential or node.op is Op.BROADCAST_LIKE:
            return node.args[:1]
        return node.args[1:] if node.op is Op.CUSTOM_VJP else node.args

    maxima = {node for node in toposort(roots) if node.op is Op.ROW_MAX}
    return maxima.difference(toposort_through(roots, get_args))


def attach_backward_rules(roots: Sequence[Node]) -> list[Node]:
    """Wrap each deferred call that has a derivative in a `custom_vjp` node."""
    shifts = _find_shifts(roots)

    def attach_rule(node: Node, *args: Node) -> Node | None:
        if node.op is not Op.DEFERRED:
            return None
        value = defer_call(node.payload, *args)
        if node.payload in _EXPONENTIALS:
            rule = partial(_exp_backward, node.payload, node.args[1] in shifts)
            return custom_vjp(value, rule, *args)
        return (
            custom_vjp(value, _log1p_backward, *args) if node.payload is log1p_of_positive else None
        )

    return rewrite(roots, roots[0].graph, attach_rule)
