"""Answer a body's questions about shapes, and add new axes or an index to its operands.

A trace starts with no knowledge of shapes. The first question raises a `ShapeRequest`, and the body
is traced again with every operand's ndim. A length stays a run-time scalar, unless Python needs its
value. Each answer becomes a precondition of the plan, so a later call cannot contradict it.

Indexing commutes with elementwise operations, so it is applied to the input nodes that a value
reads, whose labels become `OperandLabel`s. chunking.py converts those to views.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, NoReturn

from fastact_kernels.composites.mathematical import FLOOR
from fastact_kernels.ir.graph import Node, rewrite, toposort, toposort_through
from fastact_kernels.ir.ops import REDUCTIONS, Op

from .numpy_ops import UnsupportedOperationError
from .shape_spec import LENGTH, LengthLabel, ShapePattern, ShapeRequest, Unknown

ROW_AGGREGATES = (*REDUCTIONS, Op.ROW_LENGTH)
REARRANGEMENTS = (Op.SLICE, Op.CONCATENATE)


class OperandLabel(NamedTuple):
    """The label of `name[..., element_index]`, or of `name` if that is None, with new axes."""

    name: str
    new_axes: frozenset[int] = frozenset()  # counted from the last axis, which is 0
    element_index: int | None = None


class Slice(NamedTuple):
    """The payload of `Op.SLICE`: which of `part_count` equal parts to keep, in order."""

    parts: tuple[int, ...]
    part_count: int
    is_interleaved: bool = False


def list_operand_labels(nodes: Iterable[Node]) -> list[OperandLabel]:
    """Return the labels of those `nodes` that load an operand."""
    payloads = (node.payload for node in nodes if node.op is Op.INPUT)
    return [
        OperandLabel(payload) if isinstance(payload, str) else payload
        for payload in payloads
        if not isinstance(payload, LengthLabel)
    ]


def find_fraction(root: Node, length: LengthLabel) -> tuple[Fraction, int] | None:
    """Return (f, d) such that `root` is f·length whenever d divides that length, or else None."""
    fractions: dict[Node, Fraction] = {}
    for node in toposort([root]):
        args = [fractions[arg] for arg in node.args if arg in fractions]
        constants = [arg.payload for arg in node.args if arg.op is Op.CONSTANT]
        factor = int(constants[0]) if constants and constants[0].is_integer() else None
        if node.op is Op.INPUT and node.payload == length:
            fractions[node] = Fraction(1)
        elif node.op in (Op.ADD, Op.SUB) and len(args) == 2:
            fractions[node] = args[0] + args[1] if node.op is Op.ADD else args[0] - args[1]
        elif node.op is Op.NEG and args:
            fractions[node] = -args[0]
        elif node.op is Op.MUL and args and factor is not None:
            fractions[node] = args[0] * factor
        elif node.op is Op.DIV and node.args[0] in fractions and factor:
            fractions[node] = args[0] / factor
        elif node.op is Op.CALL and node.payload == (FLOOR, "value") and args:
            fractions[node] = args[0]
    if root not in fractions:
        return None
    return fractions[root], math.lcm(*(each.denominator for each in fractions.values()))


class TracedShapes:
    """What one trace knows about shapes. An `axis` of a node is negative, and includes new axes."""

    def __init__(self, function_name: str, patterns: Mapping[str, ShapePattern]) -> None:
        self.function_name, self.patterns = function_name, patterns
        self.reduction_axes: tuple[int, ...] = ()  # empty until the first reduction
        self.request: ShapeRequest | None = None  # in case the body catches it

    def _raise_request(self, *args: Any, **kwargs: Any) -> NoReturn:
        self.request = ShapeRequest(*args, **kwargs)
        raise self.request

    def require_ndims(self) -> None:
        if not self.patterns:
            self._raise_request()

    def specialize_lengths(self, root: Node) -> None:
        """If `root` depends only on lengths, trace again with Python integers for them."""
        labels = [node.payload for node in toposort([root]) if node.op is Op.INPUT]
        if labels and all(isinstance(label, LengthLabel) for label in labels):
            self._raise_request([(name, axis) for _, name, axis in labels], is_exact=True)

    def get_ndim(self, label: OperandLabel) -> int:
        return (
            len(self.patterns[label.name]) + len(label.new_axes) - (label.element_index is not None)
        )

    def locate_axis(self, label: OperandLabel, axis: int) -> LengthLabel | None:
        """Return the operand's own axis, or None if `axis` is new or is beyond its ndim."""
        if ~axis in label.new_axes or -axis > self.get_ndim(label):
            return None
        from_end = (
            ~axis - sum(new < ~axis for new in label.new_axes) + (label.element_index is not None)
        )
        return LengthLabel(LENGTH, label.name, len(self.patterns[label.name]) - 1 - from_end)

    def is_singleton(self, length: LengthLabel | None) -> bool:
        if length is None:
            return True
        if (item := self.patterns[length.name][length.axis]) is Unknown.ANY:
            self._raise_request([(length.name, length.axis)])
        return item == 1

    def get_exact_length(self, length: LengthLabel | None) -> int:
        if length is None:
            return 1
        if isinstance(item := self.patterns[length.name][length.axis], Unknown):
            self._raise_request([(length.name, length.axis)], is_exact=True)
        return item

    def _toposort_along(self, root: Node, axis: int) -> list[Node]:
        """Return the nodes that determine the length of `root` on `axis`."""

        def get_args(node: Node) -> Sequence[Node]:
            if node.op in ROW_AGGREGATES and axis in self.reduction_axes:
                return ()
            return node.args[:1] if node.op is Op.CUSTOM_VJP else node.args

        return toposort_through([root], get_args)

    def list_lengths(self, root: Node, axis: int) -> list[LengthLabel]:
        """Return the operands' axes that broadcast to `axis` of `root`."""
        labels = list_operand_labels(self._toposort_along(root, axis))
        return [*dict.fromkeys(filter(None, (self.locate_axis(each, axis) for each in labels)))]

    def get_length(self, root: Node, axis: int) -> int | LengthLabel:
        nodes = self._toposort_along(root, axis)
        if axis == -1 and any(node.op in REARRANGEMENTS for node in nodes):
            return self._compute_last_length(nodes)
        lengths = self.list_lengths(root, axis)
        for length in lengths:
            if length is lengths[-1] or not self.is_singleton(length):
                item = self.patterns[length.name][length.axis]
                return length if isinstance(item, Unknown) else item
        return 1

    def _compute_last_length(self, nodes: list[Node]) -> int:
        lengths: dict[Node, int] = {}
        for node in nodes:
            args = [lengths.get(arg, 1) for arg in node.args]
            if labels := list_operand_labels([node]):
                lengths[node] = self.get_exact_length(self.locate_axis(labels[0], -1))
            elif node.op is Op.SLICE:
                parts, part_count, _ = node.payload
                if args[0] % part_count:
                    raise ValueError(
                        f"{self.function_name}: an axis that is split into {part_count} equal "
                        f"parts needs a length that is a multiple of {part_count}, got {args[0]}"
                    )
                lengths[node] = args[0] // part_count * len(parts)
            elif node.op is Op.CONCATENATE:
                lengths[node] = sum(args)
            elif not (node.op in ROW_AGGREGATES and -1 in self.reduction_axes):
                args = args[:1] if node.op is Op.CUSTOM_VJP else args
                lengths[node] = next((length for length in args if length != 1), 1)
        return lengths.get(nodes[-1], 1)

    def _relabel(self, root: Node, relabel: Callable[[OperandLabel], OperandLabel]) -> Node:
        def replace_input(node: Node, *_: Node) -> Node | None:
            labels = list_operand_labels([node])
            if not labels or not self.get_ndim(labels[0]):
                return None
            label = relabel(labels[0])
            return node.graph.input(label.name if label == OperandLabel(label.name) else label)

        return rewrite([root], root.graph, replace_input)[0]

    def insert_axes(self, root: Node, new_axes: Collection[int], ndim: int | None = None) -> Node:
        """`new_axes` count from the last axis. Leading ones go to operands with this `ndim`."""
        if 0 in new_axes and any(node.op in REARRANGEMENTS for node in toposort([root])):
            operation = "a new last axis on a sliced or concatenated array"
            raise UnsupportedOperationError(operation, "slice it outside the function")

        def relabel(label: OperandLabel) -> OperandLabel:
            own_ndim = self.get_ndim(label)
            moved = [k for k in range(own_ndim + len(new_axes)) if k not in new_axes][:own_ndim]
            added = {k for k in new_axes if own_ndim == ndim or k < moved[-1]}
            return label._replace(new_axes=frozenset(added | {moved[k] for k in label.new_axes}))

        return self._relabel(root, relabel)

    def select_index(self, root: Node, index: int) -> Node:
        """Return `root[..., index]`."""
        length = self._compute_last_length(self._toposort_along(root, -1))
        if not -length <= index < length:
            raise IndexError(
                f"{self.function_name}: index {index} is out of bounds for a last axis of length "
                f"{length}"
            )
        index %= length
        while root.op is Op.SLICE:
            (parts, part_count, is_interleaved), (root,) = root.payload, root.args
            length = self._compute_last_length(self._toposort_along(root, -1))
            part, offset = divmod(index, part_length := length // part_count)
            if is_interleaved:
                index = parts[0] + index * part_count
            else:
                index = parts[part] * part_length + offset
        nodes = toposort([root])
        labels = [label for label in list_operand_labels(nodes) if self.get_ndim(label)]
        is_plain = all(label == OperandLabel(label.name) for label in labels)
        if not is_plain or any(node.op in (*REARRANGEMENTS, *ROW_AGGREGATES) for node in nodes):
            operation = "an integer index after a reduction, a concatenation or other indexing"
            raise UnsupportedOperationError(operation, "index the argument first")

        def relabel(label: OperandLabel) -> OperandLabel:
            own_length = self.get_exact_length(self.locate_axis(label, -1))
            if own_length not in (1, length):
                raise ValueError(
                    f"{self.function_name}: the last axis of {label.name} has length {own_length}, "
                    f"which does not broadcast to {length}"
                )
            return label._replace(element_index=index % own_length)

        return self._relabel(root, relabel)
