"""Compile the inner loop of an elementwise program.

A kernel processes rows of full, contiguous vectors. `driver` reduces every other layout to that.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

from llvmlite import ir

from ...ir.graph import Node, toposort
from ...ir.ops import Op
from ...ir.program import KernelOperand, Program, cache_per_program
from ...llvm.builder import I16, WORD_BYTES, Builder, Int, compile_function
from ...llvm.float_mode import default_float_mode
from ...llvm.jit import CompiledFunction, get_target
from ...llvm.structs import Field, Struct
from ..codegen import fission, gathers, storage
from ..codegen.cache_keys import compute_program_key
from ..codegen.intrinsics import load_in_order, store_in_order, store_nontemporal
from ..codegen.vectors import ValueMap, VectorEmitter, get_vector_width
from ..strided_copy import StridedBlock
from . import interleaving
from .bit_select import BitSelectEmitter, can_select_bits, has_exact_outputs

# A longer program is compute-bound. It gets no non-temporal loop, which also compiles faster.
MAX_NONTEMPORAL_OPS = 100
MAX_STAGED_OPERANDS = 8  # with more, loop fission loses the overlap of memory and arithmetic

_StoreFunction = Callable[[Builder, Int, Any], None]


class OperandView(Struct):
    start = Field()
    stride = Field()  # the itemsize, or 0 to reuse one vector for the whole row
    row_stride = Field()


class ElementwiseKernel(NamedTuple):
    """`function(views, row_count, column_count, scalars, is_nontemporal)`.

    `views` has an `OperandView` per group (see interleaving.py), and `column_count` is a multiple
    of `width`. With `is_nontemporal`, stores bypass the cache, and outputs must be aligned to
    cache lines.
    """

    function: CompiledFunction
    width: int


def build_kernel(program: Program, use_disk_cache: bool = True) -> ElementwiseKernel:
    """`program` must already be decomposed."""
    selects_bits, nodes = can_select_bits(program), toposort(program.roots)
    ops = {node.op for node in nodes}
    has_spare_registers = selects_bits or (Op.SCALE in ops and Op.REGISTER_LOOKUP not in ops)
    width = get_vector_width(program.precision) * (2 if has_spare_registers else 1)

    def emit_body(
        builder: Builder, views: Int, rows: Int, columns: Int, scalars: Int, is_nontemporal: Int
    ) -> None:
        vectors = VectorEmitter(builder, program.precision, width, program.may_flush)
        loop = _RowLoop(vectors, program, OperandView(views), scalars)
        # The exponent of Op.SCALE is not clamped, and subnormal results would be slow.
        mode = default_float_mode(builder, flush_to_zero=True) if Op.SCALE in ops else nullcontext()
        with mode, builder.for_range(0, rows) as row:
            emit = partial(loop.emit_on_bits if selects_bits else loop.emit_on_floats, row, columns)
            if sum(bool(node.args) for node in nodes) > MAX_NONTEMPORAL_OPS:
                emit(store_in_order)
            else:
                branches = partial(emit, store_in_order), partial(emit, store_nontemporal)
                builder.if_else(is_nontemporal.equals(0), *branches)

    name = f"{program.identifier}_{program.dtype.name}"
    key = compute_program_key(program, "elementwise") if use_disk_cache else None
    function = compile_function(name, 5, emit_body, is_permanent=False, cache_key=key)
    return ElementwiseKernel(function, width)


compile_kernel = cache_per_program(build_kernel)


class _RowLoop:
    """Emits the loop over one row. The constructor emits the loop invariants."""

    def __init__(
        self, vectors: VectorEmitter, program: Program, views: OperandView, scalars: Int
    ) -> None:
        self.vectors, self.program, self.nodes = vectors, program, toposort(program.roots)
        blocks, self.output_groups = [], []
        self.members: dict[Node, tuple[int, int]] = {}  # group size and index, if interleaved
        for k, group in enumerate(interleaving.list_groups(program.operands)):
            block = StridedBlock(views[k].start, views[k].stride, views[k].row_stride)
            blocks += [block] * len(group)
            if group.start >= len(program.inputs):
                self.output_groups.append((block, len(group)))
            elif len(group) > 1:
                nodes = [program.inputs[index].node for index in group]
                self.members |= {node: (len(group), index) for index, node in enumerate(nodes)}
        self.inputs = list(zip(program.inputs, blocks, strict=False))
        parameters = {
            node: vectors.load_parameter(scalars + WORD_BYTES * k)
            for k, node in enumerate(program.scalars)
        }
        has_tables = any(node.op in (Op.TABLE_ENTRY, Op.TABLE_CUBIC) for node in self.nodes)
        parameters |= {
            x.node: vectors.splat(storage.load(vectors.with_width(1), block.start, x.dtype))
            for x, block in self.inputs
            if x.is_uniform and not has_tables
        }
        self.invariants = vectors.lower_invariants(program.roots, parameters)
        # Table look-ups have their own loop. AVX-512 has twice the registers, and is not measured.
        may_split = not has_tables and get_target().instruction_set == "AVX2"
        # Many outputs, or interleaved ones, leave too few of AVX2's registers for constants.
        output_count = len(program.results) - program.accumulator_count
        is_interleaved = len(self.output_groups) < len(program.results)
        vectors.reloads_coefficients = may_split and (output_count > 2 or is_interleaved)
        may_split &= len(blocks) <= MAX_STAGED_OPERANDS
        self.stages = fission.split_into_stages(program.roots, self.invariants) if may_split else []
        # A table with 16-bit entries already contains the output's bit patterns.
        root = program.roots[0]
        self.is_pre_encoded = root.op is Op.TABLE_ENTRY and root.payload.itemsize == 2
        can_pair = all(storage.can_pair(operand.dtype) for operand in program.operands)
        has_groups = any(operand.group_size > 1 for operand in program.operands)
        self.is_paired = can_pair and not self.is_pre_encoded and not has_groups
        self.is_in_lane_order = not has_tables and interleaving.prefers_in_lane_order(program)

    def emit_on_floats(self, row: Int, column_count: Int, store: _StoreFunction) -> None:
        vectors, is_exact = self.vectors, has_exact_outputs(self.program)
        outputs, groups = self.program.results, self.output_groups
        first_sum = -self.program.accumulator_count or len(outputs)

        def encode(output: KernelOperand, values: ValueMap) -> Any:
            result = vectors.lower(output.node, values)
            if self.is_pre_encoded:
                return result
            if self.is_in_lane_order:
                result = interleaving.swap_in_lane_order(vectors, result)
            return storage.encode(vectors, result, output.dtype, is_exact, self.is_paired)

        with self._emit_loop(row, column_count) as (column, values):
            # Storing an accumulator at once frees its registers. Any other output may alias an
            # input, so it is stored after the last load.
            sums = (encode(output, values) for output in outputs[first_sum:])
            self._store_results(row, column, groups[first_sum:], sums, store_in_order)
            for output in outputs[:first_sum]:
                vectors.lower(output.node, values)
            results = (encode(output, values) for output in outputs[:first_sum])
            self._store_results(row, column, groups[:first_sum], results, store)

    def _store_results(
        self, row: Int, column: Int, groups: list[tuple[StridedBlock, int]],
        results: Iterator[Any], store: _StoreFunction,
    ) -> None:  # fmt: skip
        builder = self.vectors.builder
        for block, size in groups:
            members, address = [next(results) for _ in range(size)], block.get_address(row, column)
            vectors = interleaving.interleave(builder, members) if size > 1 else members
            for k, vector in enumerate(vectors):
                offset = k * vector.type.count * vector.type.element.width // 8
                store(builder, address + offset if k else address, vector)

    def _load_bits(self, node: Node, address: Int, itemsize: int) -> Any:
        builder = self.vectors.builder
        vector_type = ir.VectorType(ir.IntType(8 * itemsize), self.vectors.width)
        if node in self.members:
            return interleaving.load_member(builder, address, vector_type, *self.members[node])
        return load_in_order(builder, address, vector_type)

    @contextmanager
    def _emit_loop(self, row: Int, column_count: Int) -> Iterator[tuple[Int, ValueMap]]:
        """Yield each vector's column, and the values from which to compute the outputs."""
        vectors, load = self.vectors, partial(self._load_inputs, row)
        if len(self.stages) > 1:
            load_input = partial(self._load_input, row)
            with fission.emit_staged_loop(
                vectors, column_count, self.stages, self.invariants, load_input
            ) as iteration:
                yield iteration
            return
        cubics = [node for node in self.nodes if node.op is Op.TABLE_CUBIC]
        with gathers.emit_pipelined_loop(vectors, column_count, cubics, load) as (column, values):
            # With accumulators there are too many inputs to hold, so each is loaded at its use.
            vectors.load_input = partial(self._load_input, row, column)
            inputs = self.invariants if self.program.accumulator_count else load(column)
            yield column, values | inputs | self._gather_table_entries(row, column)

    def emit_on_bits(self, row: Int, column_count: Int, store: _StoreFunction) -> None:
        builder, width = self.vectors.builder, self.vectors.width
        bits = BitSelectEmitter(builder, self.program.dtype, width)
        with builder.for_range(0, column_count, width) as column:
            sources = {x.node: block.get_address(row, column) for x, block in self.inputs}
            values = {x: self._load_bits(x, sources[x], itemsize=2) for x in sources}
            results = [bits.lower(node, values) for node in self.program.roots]
            self._store_results(row, column, self.output_groups, iter(results), store)

    def _load_inputs(self, row: Int, column: Int) -> ValueMap:
        varying = [x.node for x, _ in self.inputs if x.node not in self.invariants]
        return self.invariants | {node: self._load_input(row, column, node) for node in varying}

    def _load_input(self, row: Int, column: Int, node: Node) -> Any:
        if node.graph is self.vectors.graph:  # it wraps an LLVM value
            return node.payload
        dtype, block = next((x.dtype, block) for x, block in self.inputs if x.node is node)
        address = block.get_address(row, column)
        if node not in self.members:
            value = storage.load(self.vectors, address, dtype, is_paired=self.is_paired)
        elif self.is_in_lane_order:
            value = interleaving.decode_member(self.vectors, address, dtype, *self.members[node])
        else:
            bits = self._load_bits(node, address, dtype.itemsize)
            value = storage.decode(self.vectors, bits, dtype)
        if self.is_in_lane_order:
            value = interleaving.swap_in_lane_order(self.vectors, value)
        # Without a barrier LLVM narrows selects to float16, and converts around each of them.
        # An input that is itself the output needs no conversion, so it gets no barrier.
        needs_barrier = dtype.name == "float16" and node is not self.program.roots[0]
        return self.vectors.emit_barrier(value) if needs_barrier else value

    def _gather_table_entries(self, row: Int, column: Int) -> ValueMap:
        vectors, width, values = self.vectors, self.vectors.width, ValueMap()
        entry_type = I16 if self.is_pre_encoded else vectors.scalar_type
        order = [*range(0, width, 2), *range(1, width, 2)] if self.is_paired else range(width)
        for x, block in self.inputs:
            lookups = [n for n in self.nodes if n.op is Op.TABLE_ENTRY and n.args[0] is x.node]
            for group in [lookups] if len(lookups) == 2 else [[node] for node in lookups]:
                tables = [node.payload for node in group]
                address = block.get_address(row, column)
                if x.node in self.members:  # the gather reads its indices from contiguous memory
                    indices = self._load_bits(x.node, address, itemsize=2)
                    vectors.builder.store(address := vectors.builder.alloca(2 * width), indices)
                entries = gathers.gather_entries(vectors, tables, entry_type, address, order)
                values |= zip(group, entries, strict=True)
        return values
