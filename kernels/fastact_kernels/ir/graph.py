"""Expression graphs. A `Node` is one element of an array, and arithmetic on nodes adds nodes.

Nodes are hash-consed: equal expressions are the same object, so common subexpressions are computed
once. A traced graph has no precision, and contains composite ops as `Op.CALL` nodes. decompose.py
converts it to primitive operations in one precision, which a back end compiles.

A mask is a boolean node. A row is the set of elements that a reduction combines.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

from .ops import Op


class Precision(NamedTuple):
    """The dtype that a graph computes in, and the accuracy that its results need."""

    name: str  # of the required accuracy; the key of the tables in math/coefficients.py
    dtype: str
    mantissa_bits: int
    exponent_bias: int
    hardware_exp2: bool = False  # whether `Op.EXP2` is available and accurate enough
    approximate_division: bool = False  # whether `/` multiplies by an approximate reciprocal


HALF = Precision("half", "float32", 23, 127)  # for float16 and bfloat16 results
SINGLE = Precision("single", "float32", 23, 127)
DOUBLE = Precision("double", "float64", 52, 1023)
LARGEST_FLOAT32 = float.fromhex("0x1.fffffep127")


class GraphTooLargeError(TypeError, ValueError):
    """An expression has too many operations or operands for one kernel."""


def _get_payload_key(payload: Any) -> Hashable:
    if isinstance(payload, float):  # == would merge 0.0 with −0.0, and never match NaN
        return payload.hex()
    return payload if isinstance(payload, str | int | tuple) else id(payload)


class Graph:
    """Creates and interns nodes. It is not thread-safe."""

    def __init__(self, precision: Precision | None = None) -> None:
        self.precision = precision
        self._nodes: dict[Hashable, Node] = {}

    def __len__(self) -> int:
        return len(self._nodes)

    def node(self, op: Op, args: tuple[Node, ...] = (), payload: Any = None) -> Node:
        key = op, args, _get_payload_key(payload)
        if key not in self._nodes:
            types = "".join("m" if arg.is_mask else "f" for arg in args)
            if types != op.argument_types.replace("*", "f" * len(args)):
                raise TypeError(
                    f"{op} takes {op.argument_types!r}, got {types!r} (f: float, m: mask)"
                )
            self._nodes[key] = Node(self, op, args, payload)
        return self._nodes[key]

    def input(self, label: Any) -> Node:
        return self.node(Op.INPUT, (), label)

    def constant(self, value: Operand) -> Node:
        """Wrap a number, which decomposition rounds to the compute dtype. A node is unchanged."""
        return value if isinstance(value, Node) else self.node(Op.CONSTANT, (), float(value))


class Node:
    """An operation on `args`. `payload` is its static data, such as a constant's value.

    `==` compares identity, as nodes are dictionary keys. Use `equal` to compare values.
    """

    __slots__ = ("args", "graph", "is_mask", "op", "payload")

    def __init__(self, graph: Graph, op: Op, args: tuple[Node, ...], payload: Any) -> None:
        self.graph, self.op, self.args, self.payload = graph, op, args, payload
        self.is_mask = op.returns_mask

    @property
    def precision(self) -> Precision:
        if self.graph.precision is None:
            raise TypeError("a traced graph has no precision; use a CompositeOp or defer_call")
        return self.graph.precision

    @property
    def payload_key(self) -> Hashable:
        return _get_payload_key(self.payload)

    def is_constant(self, number: float) -> bool:
        return self.op is Op.CONSTANT and self.payload == number

    def __bool__(self) -> bool:
        raise TypeError("a Node has no truth value; use where() instead of `if`")

    def __add__(self, other: Operand) -> Node:
        return apply_op(Op.ADD, self, other)

    def __radd__(self, other: float) -> Node:
        return apply_op(Op.ADD, other, self)

    def __sub__(self, other: Operand) -> Node:
        return apply_op(Op.SUB, self, other)

    def __rsub__(self, other: float) -> Node:
        return apply_op(Op.SUB, other, self)

    def __mul__(self, other: Operand) -> Node:
        other = self.graph.constant(other)
        if self.is_constant(1) or other.is_constant(1):
            return other if self.is_constant(1) else self
        return apply_op(Op.MUL, self, other)

    __rmul__ = __mul__

    def __truediv__(self, other: Operand) -> Node:
        return apply_op(Op.DIV, self, other)

    def __rtruediv__(self, other: float) -> Node:
        return apply_op(Op.DIV, other, self)

    def __neg__(self) -> Node:
        if self.op is Op.CONSTANT:
            return self.graph.constant(-self.payload)
        return apply_op(Op.NEG, self)

    def __abs__(self) -> Node:
        return apply_op(Op.ABS, self)

    def __lt__(self, other: Operand) -> Node:
        return apply_op(Op.LT, self, other)

    def __le__(self, other: Operand) -> Node:
        return apply_op(Op.LE, self, other)

    def __gt__(self, other: Operand) -> Node:
        return apply_op(Op.LT, other, self)

    def __ge__(self, other: Operand) -> Node:
        return apply_op(Op.LE, other, self)

    def __and__(self, other: Node) -> Node:
        return apply_op(Op.AND, self, other)

    def __or__(self, other: Node) -> Node:
        return apply_op(Op.OR, self, other)

    def __invert__(self) -> Node:
        return self.args[0] if self.op is Op.NOT else apply_op(Op.NOT, self)


Operand = Node | float


def apply_op(op: Op, *operands: Operand, payload: Any = None) -> Node:
    """Add a node to the graph of `operands`, at least one of which must be a node."""
    graph = next(operand.graph for operand in operands if isinstance(operand, Node))
    return graph.node(op, tuple(map(graph.constant, operands)), payload)


def toposort(roots: Iterable[Node], stop_at: Any = ()) -> list[Node]:
    """Return the nodes reachable from `roots`, arguments first. Nodes in `stop_at` are leaves."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in roots][::-1]
    while stack:  # a long expression would exceed the recursion limit
        node, is_expanded = stack.pop()
        if is_expanded:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if node not in stop_at:
                stack += [(arg, False) for arg in reversed(node.args)]
    return order


def toposort_through(
    roots: Sequence[Node], get_args: Callable[[Node], Iterable[Node]], stop_at: Any = ()
) -> list[Node]:
    """Like `toposort`, but omit nodes that are unreachable through the edges `get_args(node)`."""
    order, reachable = toposort(roots, stop_at), set(roots)
    for node in reversed(order):
        if node in reachable and node not in stop_at:
            reachable.update(get_args(node))
    return [node for node in order if node in reachable]


def rewrite(
    roots: Sequence[Node], graph: Graph, rule: Callable[..., Node | None], replacements: Any = ()
) -> list[Node]:
    """Copy expressions into `graph`, bottom-up, substituting the mapping `replacements`.

    For every other node, `rule(node, *copied_args)` returns a replacement, or None to copy it.
    """
    copies: dict[Node, Node] = dict(replacements)
    for node in toposort(roots, stop_at=set(copies)):
        if node not in copies:
            args = tuple(copies[arg] for arg in node.args)
            new = rule(node, *args)
            copies[node] = graph.node(node.op, args, node.payload) if new is None else new
    return [copies[root] for root in roots]


def fma(a: Operand, b: Operand, c: Operand) -> Node:
    """a·b + c with one rounding."""
    return apply_op(Op.FMA, a, b, c)


def minimum(x: Node, bound: Operand) -> Node:
    """NaN in x propagates. `bound` must not be NaN, here and in `maximum`."""
    return apply_op(Op.MIN, x, bound)


def maximum(x: Node, bound: Operand) -> Node:
    return apply_op(Op.MAX, x, bound)


def clip(x: Node, low: Operand, high: Operand) -> Node:
    return minimum(maximum(x, low), high)


def copysign(magnitude: Operand, sign: Node) -> Node:
    return apply_op(Op.COPYSIGN, magnitude, sign)


def equal(a: Node, b: Operand) -> Node:
    return apply_op(Op.EQ, a, b)


def is_negative(x: Node) -> Node:
    """x < 0, but unspecified for −0 and NaN, so that a back end can select by the sign bit."""
    return apply_op(Op.IS_NEGATIVE, x)


def isnan(x: Node) -> Node:
    return apply_op(Op.ISNAN, x)


def where(mask: Node, if_true: Operand, if_false: Operand) -> Node:
    return apply_op(Op.WHERE, mask, if_true, if_false)


def select_unlikely(mask: Node, if_true: Operand, if_false: Operand) -> Node:
    """`where`, with `if_true` behind a branch that is taken only if some SIMD lane needs it."""
    return apply_op(Op.SELECT_UNLIKELY, mask, if_true, if_false)


def select_unlikely_scalarized(mask: Node, if_true: Operand, if_false: Operand) -> Node:
    """`select_unlikely` that computes a long `if_true` one lane at a time, to limit code size."""
    return apply_op(Op.SELECT_UNLIKELY, mask, if_true, if_false, payload="scalarized")


def full_div(a: Operand, b: Operand) -> Node:
    """a/b for any b. For 16-bit results on a GPU, `/` requires b and 1/b to be normal numbers."""
    return apply_op(Op.FULL_DIV, a, b)


def sqrt(x: Node) -> Node:
    return apply_op(Op.SQRT, x)


def floor(x: Node) -> Node:
    return apply_op(Op.FLOOR, x)


def rint(x: Node) -> Node:
    """Round to the nearest integer, with ties to even."""
    return apply_op(Op.RINT, x)


def lookup(table: tuple[float, ...], index: Node) -> Node:
    """table[index]. `index` must be in range for every input, even in an unselected branch."""
    return apply_op(Op.LOOKUP, index, payload=table)


def shift_left(x: Node, bits: int) -> Node:
    return apply_op(Op.SHIFT_LEFT, x, payload=bits)


def shift_right(x: Node, bits: int) -> Node:
    return apply_op(Op.SHIFT_RIGHT, x, payload=bits)


def bit_or(a: Node, b: Operand) -> Node:
    return apply_op(Op.BIT_OR, a, b)


def bit_and(a: Node, b: Operand) -> Node:
    return apply_op(Op.BIT_AND, a, b)


def bit_xor(a: Node, b: Operand) -> Node:
    return apply_op(Op.BIT_XOR, a, b)


def bits_add(a: Operand, b: Operand) -> Node:
    """Add two bit patterns as integers, with wraparound."""
    return apply_op(Op.BITS_ADD, a, b)


def bits_sub(a: Operand, b: Operand) -> Node:
    return apply_op(Op.BITS_SUB, a, b)


def leading_integer(x: Node) -> Node:
    return apply_op(Op.LEADING_INTEGER, x)


def defer_call(function: Callable[..., Node], *args: Operand) -> Node:
    """Call `function(*args)` later, when the precision is known. It is not differentiable."""
    return apply_op(Op.DEFERRED, *args, payload=function)


def custom_vjp(value: Node, backward: Callable[..., Sequence[Node | None]], *inputs: Node) -> Node:
    """Return `value`, whose gradients with respect to `inputs` are `backward(dy, *inputs)`."""
    return apply_op(Op.CUSTOM_VJP, value, *inputs, payload=backward)


def row_length(x: Node) -> Node:
    return apply_op(Op.ROW_LENGTH, x)


def row_index(x: Node) -> Node:
    """The element's index within its row."""
    return x.graph.node(Op.ROW_INDEX)


def visible_count(x: Node) -> Node:
    """The number of leading elements of the row that a causal mask does not exclude."""
    return x.graph.node(Op.VISIBLE_COUNT)


def cache_between_passes(x: Node) -> Node:
    """Return x, with a hint to cache it between passes over the row; see reduction_schedule.py."""
    return apply_op(Op.CACHE, x)


def row_max(x: Node) -> Node:
    """The row's maximum, ignoring NaN and masked elements; −inf if there are no others."""
    return apply_op(Op.ROW_MAX, x)


def row_sum(x: Node, short_sum_length: Literal[0, 4, 16] = 0) -> Node:
    """The row's sum, ignoring masked elements, accumulated in twice the precision.

    A back end may first add `short_sum_length` terms at a time in the compute dtype. That adds up
    to 1.5 or 3 ULP of the sum of the terms' magnitudes.
    """
    return apply_op(Op.ROW_SUM, x, payload=short_sum_length or None)
