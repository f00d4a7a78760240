"""Lower graphs of primitive ops to LLVM vector instructions, or to scalar ones at width 1.

A kernel's vector spans several SIMD registers. LLVM splits each instruction across them, which
interleaves independent dependency chains and hides their latency.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
from llvmlite import ir

from ...ir.graph import Graph, Node, Precision, toposort
from ...ir.ops import Op
from ...llvm.builder import I32, Builder, Int, Variable
from ...llvm.jit import get_target
from ...math.restricted import evaluate_polynomial
from . import avx512
from .intrinsics import get_global_constant, load_volatile_constant
from .table_symbols import Table, get_table_symbol

REGISTERS_PER_VECTOR = 4

ValueMap = dict[Node, Any]  # the LLVM value of each node that has been emitted

# Ops that are one `IRBuilder` method.
_INSTRUCTIONS = {
    Op.ADD: "fadd", Op.SUB: "fsub", Op.MUL: "fmul", Op.DIV: "fdiv", Op.FULL_DIV: "fdiv",
    Op.NEG: "fneg", Op.AND: "and_", Op.OR: "or_", Op.NOT: "not_", Op.WHERE: "select",
}  # fmt: skip
# Ops that are one `llvm.*` intrinsic.
_INTRINSICS = {
    Op.ABS: "fabs", Op.FMA: "fma", Op.COPYSIGN: "copysign", Op.SQRT: "sqrt", Op.FLOOR: "floor",
    Op.CEIL: "ceil", Op.TRUNC: "trunc", Op.RINT: "rint",
}  # fmt: skip
# Ops that are one `IRBuilder` method on bit patterns. A shift's count is its payload.
_INTEGER_INSTRUCTIONS = {
    Op.BIT_OR: "or_", Op.BIT_AND: "and_", Op.BIT_XOR: "xor", Op.BITS_ADD: "add", Op.BITS_SUB: "sub",
    Op.SHIFT_LEFT: "shl", Op.SHIFT_RIGHT: "lshr",
}  # fmt: skip
_MIN_MAX_INTRINSICS = {Op.MIN: "minimum", Op.MAX: "maximum", Op.MAX_IGNORING_NAN: "maxnum"}
_COMPARISONS = {Op.LT: "<", Op.LE: "<=", Op.EQ: "=="}
# The arguments that these ops always evaluate: (mask, likely) of (mask, unlikely, likely), and
# the first of (parameter, if_one, otherwise). The others are emitted behind a branch.
_EAGER_ARGUMENTS = {Op.SELECT_UNLIKELY: slice(None, None, 2), Op.SELECT_IF_ONE: slice(1)}


def get_eager_arguments(node: Node) -> tuple[Node, ...]:
    return node.args[_EAGER_ARGUMENTS.get(node.op, slice(None))]


def get_vector_width(precision: Precision) -> int:
    """Return the lane count of a kernel's vector."""
    return REGISTERS_PER_VECTOR * get_target().vector_bytes // np.dtype(precision.dtype).itemsize


class VectorEmitter:
    """Emits operations on `width` lanes of one precision into `builder`'s function."""

    def __init__(
        self, builder: Builder, precision: Precision, width: int, may_flush: bool = False
    ) -> None:
        self.builder, self.ir = builder, builder.ir
        # Emits an input that `lower` is not given. By default its payload is its LLVM value.
        self.load_input: Callable[[Node], Any] = attrgetter("payload")
        # Load an FMA's constants at each use. Otherwise LLVM hoists them out of the loop and, if it
        # then lacks registers, serializes the interleaved dependency chains.
        self.reloads_coefficients = False
        self.may_flush = may_flush  # whether subnormal results may be flushed to 0
        self.precision, self.width, self.graph = precision, width, Graph(precision)
        self.itemsize = np.dtype(precision.dtype).itemsize
        self.scalar_type = ir.FloatType() if self.itemsize == 4 else ir.DoubleType()
        self.float_type = self.vector_of(self.scalar_type)
        self.int_type = self.vector_of(ir.IntType(8 * self.itemsize))
        # For each SELECT_UNLIKELY with a loop-invariant mask: whether any lane of it is true.
        self._hoisted_conditions: dict[Node, Int] = {}

    def with_width(self, width: int) -> VectorEmitter:
        return VectorEmitter(self.builder, self.precision, width, self.may_flush)

    def vector_of(self, element_type: Any) -> Any:
        return element_type if self.width == 1 else ir.VectorType(element_type, self.width)

    def mask_first(self, count: Int) -> Any:
        """Return the mask of the first `count` lanes. `count` must fit in 32 bits."""
        limit = self.splat(self.ir.trunc(count.value, I32))
        return self.ir.icmp_signed("<", limit.type([*range(self.width)]), limit)

    def to_node(self, value: Any) -> Node:
        """Wrap an LLVM value as a graph input, so that IR expressions can use it."""
        return self.graph.input(value)

    def get_table_address(self, table: Table) -> Int:
        return self.builder.to_int(get_table_symbol(table))

    def splat(self, scalar: Any) -> Any:
        if self.width == 1:
            return scalar
        first = self.ir.insert_element(self.vector_of(scalar.type)(ir.Undefined), scalar, I32(0))
        return self.ir.shuffle_vector(first, first, self.vector_of(I32)(None))

    def load_parameter(self, address: Int) -> Any:
        """Load a scalar argument into every lane."""
        return self.splat(self.builder.load(address, self.scalar_type).value)

    def emit_barrier(self, vector: Any) -> Any:
        """Return `vector`, with its definition hidden from the optimiser."""
        return self._call_intrinsic("arithmetic.fence", vector)

    def emit_polynomial(self, x: Any, coefficients: Sequence[Any]) -> Any:
        """Apply `evaluate_polynomial` to LLVM values."""
        result = evaluate_polynomial(self.to_node(x), list(map(self.to_node, coefficients)))
        return self.lower(self.graph.constant(result))

    def lower(self, root: Node, values: ValueMap | None = None) -> Any:
        """Emit `root` and return its value. `values` is both reused and updated."""
        values = {} if values is None else values
        stack = [root]
        while stack:  # a long expression would exceed the recursion limit
            node = stack[-1]
            eager_args = get_eager_arguments(node)
            if node in values:
                stack.pop()
            elif missing := [arg for arg in eager_args if arg not in values]:
                stack += reversed(missing)
            elif node.op is Op.SELECT_UNLIKELY:
                values[node] = self._emit_select_unlikely(node, values)
            elif node.op is Op.SELECT_IF_ONE:
                values[node] = self._emit_select_if_one(node, values)
            elif node.op is Op.FMA and self.reloads_coefficients:
                values[node] = self._emit_op(node, *(self._reload(a, values) for a in node.args))
            else:
                values[node] = self._emit_op(node, *(values[arg] for arg in eager_args))
        return values[root]

    def lower_invariants(self, roots: Iterable[Node], parameters: ValueMap) -> ValueMap:
        """Emit the subexpressions of `roots` that depend only on `parameters`, ahead of a loop."""
        values = dict(parameters)
        for node in toposort(roots):
            # An input that is not in `parameters` varies. gathers.py emits TABLE_CUBIC in the loop.
            if node.op not in (Op.INPUT, Op.TABLE_CUBIC) and all(a in values for a in node.args):
                self.lower(node, values)
            elif node.op is Op.SELECT_UNLIKELY and node.args[0] in values:
                self._hoisted_conditions[node] = self._emit_any(values[node.args[0]])
        return values

    def _reload(self, node: Node, values: ValueMap) -> Any:
        if node.op is not Op.CONSTANT:
            return values[node]
        return self.splat(load_volatile_constant(self.builder, self.scalar_type(node.payload)))

    def _emit_op(self, node: Node, *args: Any) -> Any:
        b, op = self.ir, node.op
        if op is Op.INPUT:
            return self.load_input(node)
        if op is Op.CONSTANT:
            return self.float_type(node.payload)
        if op in (Op.CACHE, Op.OUTLINED):  # hints for row kernels and scalar_inlining.py
            return args[0]
        if op in _INSTRUCTIONS:
            return getattr(b, _INSTRUCTIONS[op])(*args)
        if op in _INTRINSICS:
            return self._call_intrinsic(_INTRINSICS[op], *args)
        if op in _COMPARISONS:
            return b.fcmp_ordered(_COMPARISONS[op], *args)
        if op is Op.ISNAN:
            return b.fcmp_unordered("uno", *args, *args)
        if op in _MIN_MAX_INTRINSICS and get_target().instruction_set == "NEON":
            return self._call_intrinsic(_MIN_MAX_INTRINSICS[op], *args)
        if op in _MIN_MAX_INTRINSICS:  # this pattern compiles to one minps or maxps on x86
            x, bound = args
            return b.select(b.fcmp_ordered("<" if op is Op.MIN else ">", bound, x), bound, x)
        if op is Op.TABLE_CUBIC:
            return self._emit_scalar_cubic(node.payload, *args)
        if op is Op.LOOKUP:
            return self._emit_lookup(node.payload, b.fptosi(*args, self.vector_of(I32)))
        if op in avx512.FALLBACKS and not self._can_use_avx512():
            return self.lower(avx512.FALLBACKS[op](*map(self.to_node, args)))
        if op in avx512.INTRINSICS:
            return avx512.emit_op(self.builder, op, *args)
        return self._emit_integer_op(node, *(b.bitcast(arg, self.int_type) for arg in args))

    def _emit_integer_op(self, node: Node, *bits: Any) -> Any:
        b, op = self.ir, node.op
        if op in _INTEGER_INSTRUCTIONS:
            shift = [] if node.payload is None else [self.int_type(node.payload)]
            return b.bitcast(getattr(b, _INTEGER_INSTRUCTIONS[op])(*bits, *shift), self.float_type)
        if op is Op.IS_NEGATIVE:
            return b.icmp_signed("<", *bits, self.int_type(None))
        if op is Op.LEADING_INTEGER:
            leading = b.lshr(*bits, self.int_type(8 * self.itemsize - 32))
            return b.sitofp(b.trunc(leading, self.vector_of(I32)), self.float_type)
        if op is Op.REGISTER_LOOKUP and self._can_use_avx512():
            return avx512.emit_register_lookup(self.builder, node.payload, *bits)
        if op is Op.REGISTER_LOOKUP:  # the low 5 bits index a table of 32 entries
            return self._emit_lookup(node.payload, b.and_(*bits, self.int_type(31)))
        raise NotImplementedError(
            f"the CPU back end cannot lower the operation '{op}'; add it to cpu/codegen/vectors.py"
        )

    def _can_use_avx512(self) -> bool:
        return self.width >= avx512.LANES and get_target().instruction_set == "AVX-512"

    def _call_intrinsic(self, name: str, *args: Any) -> Any:
        llvm_type = args[0].type
        prefix = f"v{llvm_type.count}" if isinstance(llvm_type, ir.VectorType) else ""
        name = f"llvm.{name}.{prefix}f{8 * self.itemsize}"
        return self.builder.call(name, *args, returns=llvm_type)

    def _emit_any(self, mask: Any) -> Int:
        """Test whether any lane of `mask` is true."""
        b, width = self.ir, self.width
        if width > avx512.LANES and get_target().instruction_set == "AVX-512":
            return avx512.emit_any(self.builder, mask)
        # OR the registers together first. Without the barrier, LLVM emits slow mask packing.
        if width * self.itemsize > get_target().vector_bytes:
            bits = self.emit_barrier(b.bitcast(b.sext(mask, self.int_type), self.float_type))
            bits = b.bitcast(bits, self.int_type)
            while width * self.itemsize > get_target().vector_bytes:
                width //= 2
                bits = b.or_(*self.builder.split(bits, width))
            mask = b.icmp_signed("<", bits, bits.type(None))
        mask_bits = b.bitcast(mask, ir.IntType(width))
        return self.builder.to_int(mask_bits).not_equals(mask_bits.type(0))

    def _emit_any_nan(self, vector: Any) -> Int:
        """Test for a NaN lane by adding registers together. ∞ + −∞ can cause a false positive."""
        width, left, right = self.width, vector, vector  # `left is right` until the first split
        while width * self.itemsize > get_target().vector_bytes:
            width //= 2
            total = left if left is right else self.ir.fadd(left, right)
            left, right = self.builder.split(total, width)
        return self.with_width(width)._emit_any(self.ir.fcmp_unordered("uno", left, right))

    def _emit_select_unlikely(self, node: Node, values: ValueMap) -> Any:
        mask, unlikely, likely = node.args
        result = Variable(self.builder, values[likely])
        if node in self._hoisted_conditions:
            condition = self._hoisted_conditions[node]
        elif mask.op is Op.ISNAN:
            condition = self._emit_any_nan(self.lower(mask.args[0], values))
        else:
            condition = self._emit_any(values[mask])
        with self.builder.if_then(condition, likely=False):
            if node.payload and self.width > 1:  # from `select_unlikely_scalarized`
                result.set(self._emit_per_lane(node, values))
            else:
                unlikely_value = self.lower(unlikely, dict(values))
                result.set(self.ir.select(values[mask], unlikely_value, values[likely]))
        return result.value

    def _emit_per_lane(self, root: Node, values: ValueMap) -> Any:
        """Spill the operands of `root`, and compute it in a scalar loop over the lanes."""
        builder, byte_count = self.builder, self.width * self.itemsize
        available, spills = {node for node in values if not node.is_mask}, {}
        for node in toposort(root.args, stop_at=available):
            if node.op is Op.INPUT or (node in available and node.op is not Op.CONSTANT):
                spills[node] = builder.alloca(byte_count)
                builder.store(spills[node], self.lower(node, dict(values)))
        results = builder.alloca(byte_count)
        with builder.for_range(0, byte_count, self.itemsize) as offset:
            scalars = {
                node: builder.load(address + offset, self.scalar_type).value
                for node, address in spills.items()
            }
            builder.store(results + offset, self.with_width(1).lower(root, scalars))
        return builder.load(results, self.float_type).value

    def _emit_select_if_one(self, node: Node, values: ValueMap) -> Any:
        """Branch on whether `parameter`, which is the same in every lane, equals 1."""
        parameter, if_one, otherwise = node.args
        if if_one in toposort([otherwise], stop_at=values):  # both branches need it
            self.lower(if_one, values)
        bits = self.ir.bitcast(values[parameter], self.int_type)
        first = self.ir.extract_element(bits, I32(0)) if self.width > 1 else bits
        # Without the barrier, LLVM would compute both branches and select.
        return self.builder.if_else(
            self.builder.to_int(first).equals(self.scalar_type(1).bitcast(first.type)),
            lambda: self.lower(if_one, dict(values)),
            lambda: self.emit_barrier(self.lower(otherwise, dict(values))),
        )

    def _emit_lookup(self, table: tuple[float, ...], indices: Any) -> Any:
        """Index `table`, which is embedded in the module so that Numba can cache the code."""
        b = self.ir
        name = f"fastact_lookup_{self.itemsize}_{hashlib.sha256(repr(table).encode()).hexdigest()}"
        array_type = ir.ArrayType(self.scalar_type, len(table))
        array = get_global_constant(self.builder, name, array_type(table))

        def load_entry(index: Any) -> Any:
            return b.load(b.gep(array, [I32(0), index]))

        if self.width == 1:
            return load_entry(indices)
        entries = self.float_type(ir.Undefined)
        for lane in map(I32, range(self.width)):
            entries = b.insert_element(entries, load_entry(b.extract_element(indices, lane)), lane)
        return entries

    def _emit_scalar_cubic(self, table: Table, offset: Any, x: Any) -> Any:
        """Emit `Op.TABLE_CUBIC` at width 1, for LLVM to vectorise. Kernels use gathers.py."""
        # The low 16 bits of `offset` are the byte offset of four float32 coefficients.
        index = self.builder.to_int(self.ir.bitcast(offset, I32)).lshr(I32(2)) & I32(0x3FFC)
        base = self.builder.to_pointer(self.get_table_address(table), self.scalar_type)
        pointers = (self.ir.gep(base, [(index + I32(k)).value], inbounds=True) for k in range(4))
        return self.emit_polynomial(x, [self.ir.load(pointer) for pointer in pointers])
