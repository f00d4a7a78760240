"""Recompute a kernel's cached values out of line, for rows that do not fit in its cache.

Each cached value depends on the earlier ones, so inline code in every pass would be quadratic in
the number of passes. One function computes them in order, and returns at the requested one.
"""

from collections import ChainMap
from typing import Any

from llvmlite import ir

from ...ir.graph import Node, toposort
from ...ir.ops import Op
from ...llvm.builder import I64, Builder, Int
from ..codegen.vectors import ValueMap, VectorEmitter
from .loops import RowLoop

MAX_INLINE_VALUES = 4  # a kernel with no more cached values recomputes them inline, which is faster


class OutlinedRecomputation:
    """Emits `recompute(frame, index)` and calls to it. `frame` has a stack slot for each leaf."""

    def __init__(self, loop: RowLoop, cached_nodes: list[Node]) -> None:
        self._loop, self._functions = loop, dict[int, Any]()
        self._indices = {node: index for index, node in enumerate(cached_nodes)}
        self._invariants = invariants = loop.program.find_row_invariants()
        nodes = [n for n in toposort(cached_nodes, stop_at=invariants) if n.op is not Op.CONSTANT]
        self.element_leaves = [n for n in nodes if not n.args and n not in invariants]
        self._unsaved_row_values = [node for node in nodes if node in invariants]
        leaves = [*self.element_leaves, *self._unsaved_row_values]
        slot_bytes = loop.vectors.width * loop.vectors.itemsize
        # Slot 0 is for the result.
        self._offsets = {node: slot * slot_bytes for slot, node in enumerate(leaves, 1)}
        self._frame = loop.builder.alloca((len(leaves) + 1) * slot_bytes)

    def save_row_values(self, values: ValueMap) -> None:
        """Store the row values that are new in `values`. Call this before every pass."""
        self._store_leaves({n: values[n] for n in self._unsaved_row_values if n in values})
        self._unsaved_row_values = [n for n in self._unsaved_row_values if n not in values]

    def emit_call(self, vectors: VectorEmitter, node: Node, element_values: ValueMap) -> Any:
        """Return the value of `node`, given those of the `element_leaves` that it depends on."""
        builder = self._loop.builder
        if vectors.width not in self._functions:
            self._functions[vectors.width] = self._define_function(vectors)
        self._store_leaves(element_values)
        builder.call(self._functions[vectors.width].name, self._frame, self._indices[node])
        return builder.load(self._frame, vectors.float_type).value

    def _store_leaves(self, values: ValueMap) -> None:
        for node, value in values.items():
            self._loop.builder.store(self._frame + self._offsets[node], value)

    def _define_function(self, caller: VectorEmitter) -> Any:
        signature = ir.FunctionType(ir.VoidType(), [I64, I64])
        function = ir.Function(caller.ir.module, signature, f"recompute_{caller.width}")
        function.linkage, function.attributes.alignstack = "internal", 64
        function.attributes.add("nounwind")
        builder, known = Builder.for_function(function), ValueMap()
        vectors = VectorEmitter(builder, caller.precision, caller.width, caller.may_flush)
        frame, requested_index = (Int(builder, argument) for argument in function.args)
        with builder.breakable_block() as break_if:
            for root, index in self._indices.items():
                for node in toposort([root], stop_at=ChainMap(known, self._offsets)):
                    if node in self._offsets and node not in known:
                        known[node] = self._load_leaf(vectors, frame, node)
                builder.store(frame, vectors.lower(root, known))
                break_if(requested_index.equals(index))
        builder.ir.ret_void()
        return function

    def _load_leaf(self, vectors: VectorEmitter, frame: Int, node: Node) -> Any:
        width = self._loop.row_vectors.width if node in self._invariants else vectors.width
        stored = vectors.with_width(width)
        llvm_type = stored.vector_of(ir.IntType(1)) if node.is_mask else stored.float_type
        value = vectors.builder.load(frame + self._offsets[node], llvm_type).value
        return value if width == vectors.width else vectors.splat(value)
