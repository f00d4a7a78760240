"""Emit an elementwise program as scalar code inside another compiler's function, such as Numba's.

Inlining lets LLVM vectorise the caller's loop. The caller may cache its code on disk, so the code
must not contain this process's addresses.
"""

import hashlib
from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from ..ir.graph import SINGLE, Node, toposort
from ..ir.ops import Op
from ..ir.program import Program
from ..llvm.builder import I8, I64, Builder, Int
from .codegen.avx512 import LANES
from .codegen.table_symbols import Table
from .codegen.vectors import VectorEmitter
from .decompose import decompose_for_cpu


class _RelocatableEmitter(VectorEmitter):
    def get_table_address(self, table: Table) -> Int:
        """Copy `table` into the caller's module."""
        module, data = self.ir.module, table.tobytes()
        name = f"fastact_table_{hashlib.sha256(data).hexdigest()}"
        if name not in module.globals:
            array_type = ir.ArrayType(I8, len(data))
            variable = ir.GlobalVariable(module, array_type, name)
            variable.initializer, variable.linkage = array_type(bytearray(data)), "linkonce_odr"
            variable.global_constant, variable.align = True, 16
        return self.builder.to_int(self.ir.ptrtoint(module.globals[name], I64))


class _UncheckedAttributeSet(ir.values.AttributeSet):  # type: ignore[misc]
    def add(self, text: str) -> None:
        set.add(self, text)  # the base class rejects attributes that llvmlite does not know


def _emit_outlined_call(builder: Builder, node: Node, argument: Any) -> Any:
    """Emit an `Op.OUTLINED` node as a call to a scalar function that has vector variants.

    Inline, LLVM's loop vectoriser would turn each `Op.REGISTER_LOOKUP` into a slow gather. It
    substitutes one of these variants instead.
    """
    (y, x), module = node.args, builder.ir.module
    body = [(n.op.name, n.payload_key) for n in toposort([y], stop_at=[x]) if n is not x]
    name = f"fastact_{hashlib.sha256(repr(body).encode()).hexdigest()}"

    def define_variant(width: int) -> Any:
        if existing := module.globals.get(f"{name}_{width}"):
            return existing
        float_type = VectorEmitter(builder, SINGLE, width).float_type
        function = ir.Function(module, ir.FunctionType(float_type, [float_type]), f"{name}_{width}")
        function.linkage = "weak_odr"  # survives dead code elimination until it gets a caller
        function.attributes.add("noinline")
        inner, (value,) = Builder.for_function(function), function.args
        if width in (1, LANES):
            result = VectorEmitter(inner, SINGLE, width).lower(y, {x: value})
        else:
            padded = inner.shuffle([k % width for k in range(LANES)], value)
            result = inner.shuffle(range(width), inner.ir.call(define_variant(LANES), [padded]))
        inner.emit_return(result)
        return function

    call = builder.ir.call(define_variant(1), [argument])
    variants = ",".join(
        f"_ZGV_LLVM_N{width}v_{name}_1({define_variant(width).name})" for width in (4, 8, LANES)
    )
    call.attributes = _UncheckedAttributeSet(
        f'nounwind willreturn memory(none) "vector-function-abi-variant"="{variants}"'
    )
    return call


def emit_scalar_program(builder: Builder, program: Program, arguments: Sequence[Any]) -> list[Any]:
    """Return the outputs. `arguments` are the inputs, then the scalars, in the compute type."""
    program = decompose_for_cpu(program)
    emitter = _RelocatableEmitter(builder, program.precision, 1)
    leaves = [*(operand.node for operand in program.inputs), *program.scalars]
    values = dict(zip(leaves, arguments, strict=True))
    for node in toposort(program.roots):
        if node.op is Op.OUTLINED:
            values[node] = _emit_outlined_call(builder, node, emitter.lower(node.args[1], values))
    return [emitter.lower(root, values) for root in program.roots]
