"""Render a graph of primitive operations as C++ statements."""

import itertools
import math
import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import reduce

import numpy as np

from ..ir.graph import Node, Precision, rewrite, toposort
from ..ir.ops import Op
from ..ir.reduction_invariants import ReductionInvariants
from .module_builder import map_elements_to_nodes, render_constants, render_function

# Each of these renders as a call of the function of the same name, in lower case. That is defined
# in templates/hardware.cuh or templates/operations.cuh, or is a CUDA math function, such as cbrt.
_FUNCTION_OPS = {
    Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.FMA, Op.NEG, Op.ABS, Op.SQRT, Op.FLOOR, Op.RINT, Op.COPYSIGN,
    Op.EXP2, Op.MIN, Op.MAX, Op.LT, Op.LE, Op.EQ, Op.ISNAN, Op.WHERE, Op.SHIFT_LEFT, Op.SHIFT_RIGHT,
    Op.BIT_OR, Op.BIT_AND, Op.BIT_XOR, Op.BITS_ADD, Op.BITS_SUB, Op.LEADING_INTEGER,
    Op.APPROXIMATE_DIV, Op.APPROXIMATE_DIV_BY_PARAMETER, Op.REFINED_DIV, Op.REFINE_QUOTIENT,
    Op.SATURATING_FMA, Op.CEIL, Op.TRUNC,
}  # fmt: skip
# Format strings for the other operations.
_OP_FORMATS = {
    Op.FULL_DIV: "div({}, {})",
    Op.AND: "{} & {}",
    Op.OR: "{} | {}",
    Op.NOT: "!{}",
    Op.CACHE: "{}",
    Op.IS_NEGATIVE: "lt({}, Real(0))",
    Op.SELECT_IF_ONE: "{2}",
    Op.SELECT_UNLIKELY: "where({}, {}, {})",  # a branch would serialize a thread's elements
}


def render_literal(number: float, precision: Precision) -> str:
    if math.isnan(number):
        return "not_a_number<Real>()"
    if math.isinf(number):
        return f"{'-' * (number < 0)}infinity<Real>()"
    return repr(number) if precision.dtype == "float64" else f"{np.float32(number)!s}f"


def find_uniform_values(results: Iterable[Node], scalars: Collection[Node]) -> list[Node]:
    """Return the values that depend only on `scalars`, such as 1/beta. NVRTC won't hoist them."""
    uniform = ReductionInvariants({node.payload for node in scalars})
    return [node for node in uniform.find_frontier(results) if node.args and not node.is_mask]


def render_statements(targets: Mapping[str, Node], available: Mapping[Node, str]) -> list[str]:
    """Render an assignment to each target. `available` names the nodes already computed."""
    renderer, names = _StatementRenderer(), dict(available)
    lines = renderer.render_nodes(targets.values(), names)
    assignments = [f"{target} = {names[node]};" for target, node in targets.items()]
    return [*renderer.declarations, *lines, *assignments]


def render_body(
    outputs: Sequence[Node], available: Mapping[Node, str], false_masks: Collection[Node] = ()
) -> list[str]:
    """Render the struct members that `evaluate_vector` calls; see templates/storage.cuh.

    The fast path assumes that `false_masks` are false, which the caller must check. It also uses
    plain products for zero-absorbing ones, and returns true if that may have produced a NaN.
    """
    nan_checks = []

    def simplify(node: Node, *args: Node) -> Node | None:
        if node.op is Op.WHERE and node.args[0] in false_masks:
            return args[2]
        if node.op is Op.SELECT_UNLIKELY and args[0].op is Op.ISNAN and args[0].args[0] is args[2]:
            nan_checks.append(args[0])
            return args[2]
        return None

    unchanged = {node: node for node in toposort(outputs, stop_at=available) if node in available}
    fast_outputs = rewrite(outputs, outputs[0].graph, simplify, unchanged)
    has_fast_path = any(map(operator.is_not, fast_outputs, outputs))
    parameters = "const Real* inputs, const Real* invariants, Real* outputs"
    members = [
        *render_constants(HAS_FAST_PATH=has_fast_path),
        render_function(
            f"void compute({parameters})",
            render_statements(map_elements_to_nodes("outputs", outputs), available),
        ),
    ]
    if has_fast_path:
        targets = map_elements_to_nodes("outputs", fast_outputs)
        targets |= {"has_nan": reduce(operator.or_, nan_checks)} if nan_checks else {}
        lines = ["bool has_nan = false;", *render_statements(targets, available), "return has_nan;"]
        members.append(render_function(f"bool compute_fast({parameters})", lines))
    return members


class _StatementRenderer:
    def __init__(self) -> None:
        self.declarations: list[str] = []
        self._tables: dict[tuple[float, ...], str] = {}
        self._variable_ids = itertools.count()

    def render_nodes(self, roots: Iterable[Node], names: dict[Node, str]) -> list[str]:
        """Render statements for `roots`, and add the new variables to `names`, the scope."""
        lines: list[str] = []
        pending = list(roots)[::-1]
        while pending:  # a long expression would be too deep for recursion
            node = pending[-1]
            dependencies = node.args[::2] if _is_branch(node) else node.args
            if node in names:
                pending.pop()
            elif missing := [arg for arg in dependencies if arg not in names]:
                pending += reversed(missing)
            elif node.op is Op.CONSTANT:
                names[node] = render_literal(node.payload, node.precision)
            elif _is_branch(node):
                lines += self._render_branch(node, names)
            else:
                value = self._render_value(node, [names[arg] for arg in dependencies])
                names[node] = f"v{next(self._variable_ids)}"
                lines.append(f"const {'bool' if node.is_mask else 'Real'} {names[node]} = {value};")
        return lines

    def _render_branch(self, node: Node, names: dict[Node, str]) -> list[str]:
        mask, if_true, if_false = node.args
        name, inner = f"v{next(self._variable_ids)}", dict(names)
        body = [*self.render_nodes([if_true], inner), f"{name} = {inner[if_true]};"]
        names[node] = name
        header = [f"Real {name} = {names[if_false]};", f"if ({names[mask]}) {{"]
        return [*header, *(f"    {line}" for line in body), "}"]

    def _render_value(self, node: Node, args: list[str]) -> str:
        if node.op in _OP_FORMATS:
            return _OP_FORMATS[node.op].format(*args)
        if node.op is Op.LOOKUP:
            return f"{self._render_table(node)}[int({args[0]})]"
        if node.op not in _FUNCTION_OPS:
            raise NotImplementedError(
                f"the CUDA back end lacks the operation '{node.op}'; "
                f"add Op.{node.op.name} to _FUNCTION_OPS or _OP_FORMATS in cuda/renderer.py"
            )
        payload = [] if node.payload is None else [str(node.payload)]
        return f"{node.op}({', '.join(args + payload)})"

    def _render_table(self, node: Node) -> str:
        if node.payload not in self._tables:
            name = self._tables[node.payload] = f"table{len(self._tables)}"
            entries = ", ".join(render_literal(entry, node.precision) for entry in node.payload)
            self.declarations.append(f"static const Real {name}[] = {{{entries}}};")
        return self._tables[node.payload]


def _is_branch(node: Node) -> bool:
    """Whether `node` is a `select_unlikely_scalarized`, whose true arm needs a real branch."""
    return node.op is Op.SELECT_UNLIKELY and node.payload is not None
