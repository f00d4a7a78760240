"""Eliminate slices and concatenations from a traced graph, by splitting operands into chunks.

Every value becomes a list of expressions, one per chunk of its last axis, and all chunks in a body
have the same length. A slice then selects from a list, and a concatenation joins lists:

    x * cos + concatenate([-x[..., d:], x[..., :d]]) * sin
    → [x₀·cos₀ − x₁·sin₀, x₁·cos₁ + x₀·sin₁]

Operands start as one chunk. Whenever an operation needs a value in more chunks than it has, the
operands that it reads are split further, and the pass restarts.
"""

import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple, NoReturn

from fastact_kernels.ir.autodiff import VJP_RULES
from fastact_kernels.ir.graph import Node, toposort
from fastact_kernels.ir.ops import Op
from fastact_kernels.runtime.plan import OperandFlags

from .numpy_ops import UnsupportedOperationError
from .shape_spec import LengthLabel, ShapeSpec, View
from .traced_shapes import ROW_AGGREGATES, OperandLabel, TracedShapes, list_operand_labels

MAX_CHUNKS_PER_OPERAND = 32
SLICE_REMEDY = "slice outside the function, and pass the views as arguments"


class _Chunks(NamedTuple):
    nodes: tuple[Node, ...]
    is_interleaved: bool = False
    sources: frozenset[OperandLabel] = frozenset()  # the operands that have this last axis


class _RestartError(Exception):
    """An operand's chunk count has increased."""


def _reject_lengths() -> NoReturn:
    operation = (
        f"combining parts of the last axis that differ in length, or over {MAX_CHUNKS_PER_OPERAND} "
        "equal parts of one array,"
    )
    raise UnsupportedOperationError(operation, SLICE_REMEDY)


def _reject_mixed_layouts() -> NoReturn:
    operation = "splitting one array both into contiguous parts and with a step"
    raise UnsupportedOperationError(operation, SLICE_REMEDY)


class Chunker:
    """The constructor runs the pass over `roots`."""

    def __init__(self, shapes: TracedShapes, roots: Sequence[Node]) -> None:
        self._shapes, self._graph, nodes = shapes, roots[0].graph, toposort(roots)
        self._labels = self._collect_labels(nodes)
        self._counts = dict.fromkeys(self._labels, 1)
        self._interleaved: set[OperandLabel] = set()
        self._lengths = [node.payload for node in nodes if isinstance(node.payload, LengthLabel)]
        while True:
            self._chunks: dict[Node, _Chunks] = {}
            self._spanning: set[OperandLabel] = set()  # see `OperandFlags.SPANS_SPLIT_AXIS`
            self._concatenations: list[tuple[Node, ...]] = []
            try:
                for node in nodes:
                    self._chunks[node] = self._split_node(node)
            except _RestartError:
                continue
            return

    def _collect_labels(self, nodes: list[Node]) -> list[OperandLabel]:
        """A plan has one view of each operand."""
        labels, views = list_operand_labels(nodes), {}  # type: ignore[var-annotated]
        for name, new_axes, index in labels:
            if views.setdefault(name, (new_axes, index is None)) != (new_axes, index is None):
                other = f"{name}[:, None]" if new_axes or views[name][0] else f"{name}[0]"
                operation = f"using {name} with two different shapes, as in {name} and {other},"
                remedy = "pass it twice; or, if it meets a reduction, give that keepdims=True"
                raise UnsupportedOperationError(operation, remedy)
        return labels

    def get_result(self, root: Node) -> Node:
        """Return the equivalent of `root`: one expression, or a concatenation of several."""
        nodes, is_interleaved, _ = self._chunks[root]
        if len(nodes) == 1:
            return nodes[0]
        return self._graph.node(Op.CONCATENATE, nodes, int(is_interleaved))

    def get_first_chunks(self, nodes: Sequence[Node]) -> tuple[Node, ...]:
        return tuple(self._chunks[node].nodes[0] for node in nodes if node in self._chunks)

    def build_shape_spec(self) -> ShapeSpec:
        shapes, views = self._shapes, {}
        for label in self._labels:
            count, flags = self._counts[label], OperandFlags(0)
            if label.element_index is not None:
                count = shapes.get_exact_length(shapes.locate_axis(OperandLabel(label.name), -1))
                flags |= OperandFlags.INDEXED
            if label in self._interleaved:
                flags |= OperandFlags.INTERLEAVED
            if label in self._spanning:
                flags |= OperandFlags.SPANS_SPLIT_AXIS
            if (view := View(count, flags, label.new_axes)) != View():
                views[label.name] = view
        return ShapeSpec(
            shapes.patterns, views, tuple(self._lengths), shapes.reduction_axes or (-1,),
            tuple(self._concatenations),
        )  # fmt: skip

    def _find_splittable(self, chunks: _Chunks) -> list[OperandLabel]:
        """Return the sources of `chunks` that are not broadcast along the last axis."""
        shapes = self._shapes
        labels = (label for label in self._labels if label in chunks.sources)
        return [label for label in labels if not shapes.is_singleton(shapes.locate_axis(label, -1))]

    def _require_multiple(self, chunks: _Chunks, count: int, is_interleaved: bool) -> None:
        """Restart unless the value has a multiple of `count` chunks, in this layout."""
        if len(chunks.nodes) > 1 and count > 1 and chunks.is_interleaved != is_interleaved:
            _reject_mixed_layouts()
        if (factor := count // math.gcd(count, len(chunks.nodes))) == 1:
            return
        if not (labels := self._find_splittable(chunks)):
            raise ValueError(
                f"{self._shapes.function_name}: a last axis of length {len(chunks.nodes)} cannot "
                f"be split into {count} equal parts"
            )
        for label in labels:
            if label.element_index is not None:
                raise UnsupportedOperationError("slicing after an integer index", SLICE_REMEDY)
            if self._counts[label] > 1 and (label in self._interleaved) != is_interleaved:
                _reject_mixed_layouts()
            self._counts[label] *= factor
            if self._counts[label] > MAX_CHUNKS_PER_OPERAND:
                _reject_lengths()
            if is_interleaved:
                self._interleaved.add(label)
        raise _RestartError

    def _split_node(self, node: Node) -> _Chunks:
        args = [self._chunks[arg] for arg in node.args]
        if labels := list_operand_labels([node]):
            return self._split_operand(labels[0])
        if node.op is Op.SLICE:
            return self._slice(args[0], *node.payload)
        if node.op is Op.CONCATENATE:
            return self._concatenate(args, bool(node.payload))
        if -1 in self._shapes.reduction_axes:
            if node.op in ROW_AGGREGATES:
                return self._reduce(node, args[0])
            if node.op is Op.CUSTOM_VJP and any(len(arg.nodes) > 1 for arg in args):
                inner = toposort(node.args[:1], stop_at=node.args[1:])
                inner = [each for each in inner if each.args and each not in node.args[1:]]
                # A backward rule would reduce each chunk separately, so differentiate the value.
                if node.args[1:] and any(each.op in ROW_AGGREGATES for each in inner):
                    if not all(each.op in VJP_RULES or each.op is Op.CALL for each in inner):
                        self._reject_reduction()
                    return args[0]
        chunks = self._map_elementwise(node, args)
        return chunks._replace(sources=args[0].sources) if node.op is Op.CUSTOM_VJP else chunks

    def _split_operand(self, label: OperandLabel) -> _Chunks:
        name, count = label.name, self._counts[label]
        if label.element_index is not None:
            keys = [(name, label.element_index)]
        else:
            keys = [(name, k) for k in range(count)] if count > 1 else [name]  # type: ignore[list-item]
        sources = frozenset([label] if self._shapes.locate_axis(label, -1) else [])
        return _Chunks(tuple(map(self._graph.input, keys)), label in self._interleaved, sources)

    def _slice(
        self, chunks: _Chunks, parts: tuple[int, ...], part_count: int, is_interleaved: bool
    ) -> _Chunks:
        self._require_multiple(chunks, part_count, is_interleaved)
        if is_interleaved:
            return chunks._replace(nodes=chunks.nodes[parts[0] :: part_count])
        size = len(chunks.nodes) // part_count
        nodes = (node for part in parts for node in chunks.nodes[part * size : (part + 1) * size])
        return chunks._replace(nodes=tuple(nodes))

    def _concatenate(self, parts: list[_Chunks], is_interleaved: bool) -> _Chunks:
        for part in parts:
            if len(part.nodes) > 1 and part.is_interleaved != is_interleaved:
                _reject_mixed_layouts()
            if is_interleaved:
                self._require_multiple(part, max(len(each.nodes) for each in parts), True)
            # Kernels would broadcast a part that is shorter than a chunk.
            labels = [label for label in part.sources if self._counts[label] > 1]
            if not labels and not self._find_splittable(part):
                labels = [label for label in part.sources if label.element_index is None]
                if not labels:
                    operation = "concatenating a reduction, a new axis or an indexed element"
                    raise UnsupportedOperationError(operation, "return a tuple of the parts")
            self._spanning.update(labels)
        groups = [part.nodes for part in parts]
        if is_interleaved and len(set(map(len, groups))) > 1:
            _reject_lengths()
        ordered = zip(*groups, strict=True) if is_interleaved else groups
        nodes = tuple(node for group in ordered for node in group)
        if len(nodes) > MAX_CHUNKS_PER_OPERAND:
            _reject_lengths()
        self._concatenations.append(nodes)
        return _Chunks(nodes, is_interleaved, frozenset().union(*(p.sources for p in parts)))

    def _reject_reduction(self) -> NoReturn:
        operation = "a maximum, softmax or built-in norm of a whole last axis that is also split"
        raise UnsupportedOperationError(operation, "write it with np.sum, np.mean or np.var")

    def _reduce(self, node: Node, chunks: _Chunks) -> _Chunks:
        count = len(chunks.nodes)
        if node.op is Op.ROW_LENGTH:
            return _Chunks((self._graph.node(node.op, chunks.nodes[:1]) * count,))
        if count > 1 and node.op is not Op.ROW_SUM:
            self._reject_reduction()
        term = reduce(operator.add, chunks.nodes)
        return _Chunks((self._graph.node(node.op, (term,), node.payload),))

    def _map_elementwise(self, node: Node, args: list[_Chunks]) -> _Chunks:
        widest = max(args, key=lambda arg: len(arg.nodes), default=_Chunks((node,)))
        count, sources = len(widest.nodes), frozenset().union(*(arg.sources for arg in args))
        if count > 1:
            for arg in args:
                if len(arg.nodes) > 1 or self._find_splittable(arg):
                    self._require_multiple(arg, count, widest.is_interleaved)
            self._spanning.update(label for label in sources if self._counts[label] > 1)
        nodes = tuple(
            self._graph.node(node.op, tuple(a.nodes[k % len(a.nodes)] for a in args), node.payload)
            for k in range(count)
        )
        return _Chunks(nodes, widest.is_interleaved, sources)
