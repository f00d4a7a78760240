"""Automatic differentiation of a traced graph.

Every derivative mode uses reverse mode, `compute_vjp`. A second derivative applies it to its own
result, or to that of `compute_jvp`, which evaluates the same rules in forward order.
"""

import operator
from collections.abc import Collection, Container, Mapping, Sequence
from functools import reduce
from typing import Any

from .composite import CompositeOp
from .gradients import Factor, Gradient, GradientMultiplier, add_gradients, is_infinite
from .graph import (
    Graph,
    Node,
    apply_op,
    equal,
    isnan,
    rewrite,
    row_max,
    row_sum,
    toposort,
    toposort_through,
    where,
)
from .ops import REDUCTIONS, Op
from .reduction_invariants import ReductionInvariants

# The input labels of the placeholders for dy in `_transpose_custom_vjp`.
_GRAD_OUTPUT, _INVARIANT_GRAD_OUTPUT = ("grad_output", 0), ("grad_output", 1)


def _sign(x: Node) -> Node:
    return where(x > 0, 1, where(x < 0, -1, x * 0))  # x·0 propagates NaN


def _differentiate_quotient(y: Node, a: Node, b: Node) -> Sequence[Any]:
    """a/b is saturated where b is infinite, as 1/(1 + e^−x) is for a very negative x."""
    pole = equal(b, 0)
    return [Factor(1 / b, pole=pole)], [y, Factor(1 / b, is_infinite(b), pole), -1]


def _differentiate_row_max(y: Node, a: Node) -> Sequence[Any]:
    """Ties split the gradient evenly."""
    is_max = equal(a, y)
    return ([where(is_max, 1 / row_sum(where(is_max, 1, 0), short_sum_length=4), 0)],)


# A rule takes an operation's result and arguments. For each argument, it returns the factors by
# which to multiply the result's gradient (see `GradientMultiplier.multiply`), or None for no
# gradient. `_Backpropagator` handles selections, composite ops and `custom_vjp`.
VJP_RULES: dict[Op, Any] = {
    Op.ADD: lambda y, a, b: ([], []),
    Op.SUB: lambda y, a, b: ([], [-1]),
    Op.NEG: lambda y, a: ([-1],),
    Op.MUL: lambda y, a, b: ([b], [a]),
    Op.MUL_ZERO_ABSORBING: lambda y, a, b, mask: ([b], [a], None),
    Op.FMA: lambda y, a, b, c: ([b], [a], []),
    Op.DIV: _differentiate_quotient,
    Op.ABS: lambda y, a: ([Factor(_sign(a))],),
    Op.COPYSIGN: lambda y, a, b: ([Factor(_sign(a) * _sign(y))], None),
    Op.ROW_SUM: lambda y, a: ([],),
    Op.BATCH_SUM: lambda y, a: ([],),
    Op.ROW_LENGTH: lambda y, a: (None,),
    Op.CACHE: lambda y, a: ([],),
    Op.BROADCAST_LIKE: lambda y, a, like: ([], None),
    # These occur only in backward rules and in composite ops' derivatives.
    Op.FULL_DIV: _differentiate_quotient,
    Op.SQRT: lambda y, a: ([Factor(0.5 / y, pole=equal(y, 0))],),
    Op.MIN: lambda y, a, b: ([where(a < b, 1, 0)], [where(a < b, 0, 1)]),
    Op.MAX: lambda y, a, b: ([where(a > b, 1, 0)], [where(a > b, 0, 1)]),
    Op.SELECT_IF_ONE: lambda y, scalar, shortcut, general: (None, None, []),
    Op.ROW_MAX: _differentiate_row_max,
}


def _list_derivative_factors(call: Node, index: int) -> list[Node]:
    """Return the factors of ∂call/∂call.args[index], or [] if that is 0."""
    composite: CompositeOp = call.payload[0]
    part = call.payload[1]
    if part == "value":
        return [composite.call(index - 1 if index else "derivative", *call.args)]
    if part != "derivative" and not isinstance(part, int):
        raise NotImplementedError(f"{composite.name} has no third derivative")
    if composite.second_derivative is None:
        return [_differentiate_part(call, index)]
    i, j = sorted([index, 0 if part == "derivative" else part + 1])
    factor_count = len(composite.get_second_derivative_factors(i, j))
    return [composite.call((i, j, k), *call.args) for k in range(factor_count)]


def _differentiate_part(call: Node, index: int) -> Node:
    """Differentiate the operations of the composite op's function that `call` evaluates."""
    (composite, part), graph = call.payload, Graph()
    inputs = [graph.input(k) for k in range(len(call.args))]
    try:
        first = graph.constant(composite.get_function(part)(*inputs))
    except TypeError as error:  # the function needs the compute dtype
        raise NotImplementedError(f"{composite.name} has no second derivative") from error
    (second,) = compute_vjp([first], [graph.constant(1)], [inputs[index]])
    replacements = dict(zip(inputs, call.args, strict=True))
    result = where(isnan(first), first, second)
    return rewrite([result], call.graph, lambda *_: None, replacements)[0]


class _Backpropagator:
    """Propagates a gradient through one node. `compute_vjp` documents the arguments."""

    def __init__(self, invariants: ReductionInvariants | None, zero_absorbing: bool) -> None:
        self.invariants, self.zero_absorbing = invariants, zero_absorbing
        self.multiplier = GradientMultiplier(zero_absorbing)

    def propagate(
        self, node: Node, gradient: Gradient, requires_grad: Container[Node]
    ) -> list[Gradient | None]:
        """Return each argument's gradient. It may be None for those not in `requires_grad`."""
        if node.op in (Op.WHERE, Op.SELECT_UNLIKELY):
            return [None, gradient.restrict(node.args[0]), gradient.restrict(~node.args[0])]
        if node.op is Op.CUSTOM_VJP:
            return [None, *self._apply_custom_vjp(node, gradient)]
        if node.op is Op.CALL and node.payload[1] == "chain":
            dy, derivative, *parameters = node.args
            return [
                self._multiply_by_chain(node.payload[0], gradient, derivative, parameters),
                self.multiplier.multiply(gradient, dy),
                *[None] * len(parameters),
            ]
        if node.op is Op.CALL:
            return [
                self._apply_chain_rule(node, gradient, index) if arg in requires_grad else None
                for index, arg in enumerate(node.args)
            ]
        if node.op not in VJP_RULES:
            raise NotImplementedError(f"'{node.op}' has no derivative")
        return [
            None if factors is None else reduce(self.multiplier.multiply, factors, gradient)
            for factors in VJP_RULES[node.op](node, *node.args)
        ]

    def _apply_chain_rule(self, call: Node, gradient: Gradient, index: int) -> Gradient | None:
        """Multiply by a composite op's derivative with respect to `call.args[index]`."""
        composite: CompositeOp = call.payload[0]
        factors = _list_derivative_factors(call, index)
        for factor in factors:
            if self.zero_absorbing and not composite.is_piecewise:
                gradient = self.multiplier.multiply_by_derivative(gradient, call, factor)
            else:
                gradient = self._multiply_by_chain(composite, gradient, factor, call.args[1:])
        return gradient if factors else None

    @staticmethod
    def _multiply_by_chain(
        composite: CompositeOp, gradient: Gradient, derivative: Node, parameters: Sequence[Node]
    ) -> Gradient:
        product = derivative
        if not gradient.value.is_constant(1):
            product = composite.call("chain", gradient.value, derivative, *parameters)
        gradient = gradient._replace(value=product, may_overflow=True)
        return gradient.mark_structural_zero(equal(derivative, 0))

    def _apply_custom_vjp(self, node: Node, gradient: Gradient) -> list[Gradient | None]:
        inputs, invariants, dy = node.args[1:], self.invariants, gradient.to_dense()
        values: list[Node | None] = list(node.payload(dy, *inputs))
        if self.zero_absorbing and invariants and all(arg in invariants for arg in inputs):
            # The inputs are already reduced, so the rule's own reductions see one element.
            simplify = invariants.simplify_singleton_reductions
            values = [None if v is None else simplify([v], (dy, *inputs))[0] for v in values]
        active = self._reduce_any(gradient.active)
        return [
            None if value is None else Gradient.from_custom_vjp(value, active, arg)
            for value, arg in zip(values, inputs, strict=True)
        ]

    def _reduce_any(self, mask: Node | None) -> Node | None:
        """Return whether `mask` is true anywhere in its row."""
        if mask is None or self.invariants is None or mask in self.invariants:
            return mask
        return equal(row_max(where(mask, 1, 0)), 1)

    def sum_over_row(self, gradient: Gradient) -> Gradient:
        """Sum a gradient, with its reduction-invariant factors moved out of the sum."""
        invariants, term = self.invariants, gradient.value
        assert invariants is not None
        is_negated, factors = False, []
        while True:
            args, is_product = term.args[:2], term.op in (Op.MUL, Op.MUL_ZERO_ABSORBING)
            if term.op is Op.NEG:
                term, is_negated = args[0], not is_negated
            elif is_product and (args[0] in invariants) != (args[1] in invariants):
                factor, term = args if args[0] in invariants else args[::-1]
                factors.append(factor)
            else:
                break
        total = row_sum(Gradient(term, gradient.active).to_dense(), short_sum_length=16)
        total = reduce(operator.mul, reversed(factors), total)
        return Gradient.from_value(
            -total if is_negated else total, self._reduce_any(gradient.active)
        )

    def is_broadcast(self, node: Node, argument: Node) -> bool:
        """Whether `node` broadcasts its reduction-invariant `argument` along the row."""
        if self.invariants is None or argument not in self.invariants:
            return False
        others = node.args[1:] if node.op is Op.CUSTOM_VJP else (node,)
        return any(other not in self.invariants for other in others)


def _get_differentiable_args(node: Node) -> Sequence[Node]:
    return () if node.is_mask else node.args[1:] if node.op is Op.CUSTOM_VJP else node.args


def compute_vjp(
    outputs: Sequence[Node],
    grad_outputs: Sequence[Node],
    inputs: Sequence[Node],
    invariants: ReductionInvariants | None = None,
    zero_absorbing: bool = False,
) -> list[Node]:
    """Return the vector-Jacobian product: the gradient of each of `inputs`.

    With `invariants`, the gradient of a reduction-invariant value is summed over the row.
    `zero_absorbing` applies the rules for 0·∞ of gradients.py, for factors that may be infinite.
    """
    order, requires_grad = toposort(outputs), set(inputs)
    for node in order:
        if not requires_grad.isdisjoint(_get_differentiable_args(node)):
            requires_grad.add(node)
    backpropagator = _Backpropagator(invariants, zero_absorbing)
    terms: dict[Node, list[Gradient]] = {}  # a node's gradient is the sum of these
    broadcast_terms: dict[Node, list[Gradient]] = {}  # terms still to be summed over the row
    for output, grad_output in zip(outputs, grad_outputs, strict=True):
        terms.setdefault(output, []).append(Gradient.from_value(grad_output))
    for node in reversed(order):
        if node in broadcast_terms:
            total = backpropagator.sum_over_row(add_gradients(broadcast_terms[node]))
            terms.setdefault(node, []).append(total)
        if node not in terms or node not in requires_grad or not node.args:
            continue
        gradients = backpropagator.propagate(node, add_gradients(terms[node]), requires_grad)
        for arg, gradient in zip(node.args, gradients, strict=True):
            if gradient is not None and arg in requires_grad:
                target = broadcast_terms if backpropagator.is_broadcast(node, arg) else terms
                target.setdefault(arg, []).append(gradient)
    zero = outputs[0].graph.constant(0)
    return [add_gradients(terms[node]).to_dense() if node in terms else zero for node in inputs]


def compute_second_derivative(y: Node, x: Node, zero_absorbing: bool) -> Node:
    """Return ∂²y/∂x² for an elementwise y. It is NaN where x is NaN, even if it is a constant."""
    for _ in range(2):
        (y,) = compute_vjp([y], [x.graph.constant(1)], [x], zero_absorbing=zero_absorbing)
    return y if y.op is Op.CALL and y.args[0] is x else where(isnan(x), x, y)


def compute_jvp(
    outputs: Sequence[Node],
    input_tangents: Mapping[Node, Node],
    invariant_labels: Collection[Any],
    zero_absorbing: bool,
) -> list[Node]:
    """Return the Jacobian-vector product: the tangent of each of `outputs`, in that node's shape.

    `invariant_labels` are those of the inputs that are reduction-invariant for all shapes.
    """
    invariants = ReductionInvariants({*invariant_labels, _INVARIANT_GRAD_OUTPUT})
    backpropagator = _Backpropagator(invariants, zero_absorbing)
    tangents = {node: Gradient.from_value(tangent) for node, tangent in input_tangents.items()}

    def get_dense_tangent(node: Node) -> Node:
        value = tangents[node].to_dense() if node in tangents else 0.0
        return apply_op(Op.BROADCAST_LIKE, value, node)

    for node in toposort_through(outputs, _get_differentiable_args):
        args = _get_differentiable_args(node)
        indices = [k for k, arg in enumerate(args) if arg in tangents]
        if not indices:
            continue
        terms: list[Gradient | None]
        if node.op is Op.CUSTOM_VJP:
            dense = {k: get_dense_tangent(args[k]) for k in indices}
            terms = [_transpose_custom_vjp(node, dense, invariants)]
        else:  # the local Jacobian is diagonal, so it equals its transpose
            terms = [
                backpropagator.propagate(node, tangents[args[k]], [args[k]])[k] for k in indices
            ]
        if present := [term for term in terms if term is not None]:
            tangents[node] = add_gradients(present)
            if node.op is Op.BATCH_SUM:
                tangents[node] = Gradient.from_value(apply_op(node.op, tangents[node].to_dense()))
            elif node.op in REDUCTIONS:
                term = apply_op(Op.BROADCAST_LIKE, tangents[node].to_dense(), args[0])
                tangents[node] = Gradient.from_value(row_sum(term))
    return [get_dense_tangent(node) for node in outputs]


def _transpose_custom_vjp(
    node: Node, tangents: Mapping[int, Node], invariants: ReductionInvariants
) -> Gradient | None:
    """Return the tangent of a `custom_vjp` node, given `tangents` by input index.

    The backward rule is linear in dy, so its own backward pass with respect to dy is its transpose.
    """
    graph, inputs = node.graph, node.args[1:]
    dy = graph.input(_INVARIANT_GRAD_OUTPUT if node in invariants else _GRAD_OUTPUT)
    gradients = node.payload(dy, *inputs)
    indices = [k for k in tangents if gradients[k] is not None]
    if not indices:
        return None
    outputs = [apply_op(Op.BROADCAST_LIKE, gradients[k], inputs[k]) for k in indices]
    if all(arg in invariants for arg in inputs):
        outputs = invariants.simplify_singleton_reductions(outputs, (dy, *inputs))
    result = compute_vjp(outputs, [tangents[k] for k in indices], [dy], invariants)
    # dy remains only in masks, such as a shortcut for dy = 0.
    return Gradient.from_value(rewrite(result, graph, lambda *_: None, {dy: graph.constant(1)})[0])


def strip_autodiff_nodes(roots: Sequence[Node], scalars: Container[Node]) -> list[Node]:
    """Remove the nodes that only differentiation and shape inference need.

    Also remove an `Op.SELECT_IF_ONE` whose condition is an array, not one of `scalars`.
    """

    def strip(node: Node, *args: Node) -> Node | None:
        if node.op is Op.SELECT_IF_ONE and args[0].op is not Op.CONSTANT and args[0] not in scalars:
            return args[2]
        return args[0] if node.op in (Op.CUSTOM_VJP, Op.BROADCAST_LIKE) else None

    return rewrite(roots, roots[0].graph, strip)
