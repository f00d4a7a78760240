"""AVX-512 instructions that LLVM does not select from target-independent IR.

Operands are LLVM vectors of float32 whose width is a multiple of one register.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

from llvmlite import ir

from ...ir.graph import Node, rint, where
from ...ir.ops import Op
from ...llvm.builder import I16, I32, Builder, Int
from ...llvm.jit import get_target
from ...math.restricted import power_of_two

LANES = 16
_REGISTER_TYPE = ir.VectorType(ir.FloatType(), LANES)
_UNMASKED = _REGISTER_TYPE(ir.Undefined), I16(-1)  # the pass-through operand and the write mask
_CURRENT_ROUNDING = I32(4)

# For each op: the intrinsic, and the arguments that follow the op's own.
INTRINSICS: dict[Op, tuple[str, tuple[Any, ...]]] = {
    # x − floor(x), or 0 for an infinite x. Bit 3 of the immediate suppresses the inexact exception.
    Op.FRACTION: ("mask.reduce", (I32(0x09), *_UNMASKED, _CURRENT_ROUNDING)),
    # x minus the nearest multiple of 1/2.
    Op.REMAINDER_HALF: ("mask.reduce", (I32(0x18), *_UNMASKED, _CURRENT_ROUNDING)),
    # min(|x|, |bound|), or the bound if x is NaN.
    Op.CLAMP_MAGNITUDE: ("mask.range", (I32(0b1010), *_UNMASKED, _CURRENT_ROUNDING)),
    # x·2^floor(exponent). SCALE accepts any exponent, and LDEXP only a small integer.
    Op.SCALE: ("mask.scalef", (*_UNMASKED, _CURRENT_ROUNDING)),
    Op.LDEXP: ("mask.scalef", (*_UNMASKED, _CURRENT_ROUNDING)),
    # 1/x to 14 bits.
    Op.RECIPROCAL: ("rcp14", _UNMASKED),
}
# Bit-identical portable equivalents, for the scalar code that is inlined into @njit functions.
FALLBACKS: dict[Op, Callable[..., Node]] = {
    Op.REMAINDER_HALF: lambda x: x - rint(2 * x) * 0.5,
    Op.CLAMP_MAGNITUDE: lambda x, bound: where(abs(x) < bound, abs(x), bound),
    Op.LDEXP: lambda x, exponent: x * power_of_two(exponent, 1.0)[1],
}


def _call_intrinsic(builder: Builder, name: str, *args: Any, returns: Any = _REGISTER_TYPE) -> Any:
    return builder.call(f"llvm.x86.{name}.512", *args, returns=returns)


def emit_op(builder: Builder, op: Op, *vectors: Any) -> Any:
    """Emit an op of `INTRINSICS`, one register at a time."""
    name, options = INTRINSICS[op]
    operands = zip(*(builder.split(vector, LANES) for vector in vectors), strict=True)
    results = [_call_intrinsic(builder, f"avx512.{name}.ps", *args, *options) for args in operands]
    return builder.concatenate(results)


def emit_register_lookup(builder: Builder, table: tuple[float, ...], indices: Any) -> Any:
    """Index a 32-entry `table` with the low five bits of each lane of `indices`."""
    low, high = _REGISTER_TYPE(table[:LANES]), _REGISTER_TYPE(table[LANES:])
    parts = builder.split(indices, LANES)
    results = [_call_intrinsic(builder, "avx512.vpermi2var.ps", low, part, high) for part in parts]
    return builder.concatenate(results)


def emit_any(builder: Builder, mask: Any) -> Int:
    """Test for a true lane. An AND chain becomes masked comparisons, so merging costs nothing."""
    all_false = reduce(builder.ir.and_, map(builder.ir.not_, builder.split(mask, LANES)))
    return builder.to_int(builder.ir.bitcast(all_false, I16)).not_equals(I16(-1))


def has_bfloat16() -> bool:
    target = get_target()
    return target.instruction_set == "AVX-512" and "+avx512bf16" in target.features.split(",")


def convert_to_bfloat16(builder: Builder, x: Any) -> Any:
    """Return the bit patterns of `x` rounded to nearest even. Subnormals are flushed to 0."""
    parts = builder.split(x, LANES)
    if len(parts) == 1:
        result_type = ir.VectorType(I16, LANES)
        return _call_intrinsic(builder, "avx512bf16.cvtneps2bf16", x, returns=result_type)
    name, result_type = "avx512bf16.cvtne2ps2bf16", ir.VectorType(I16, 2 * LANES)
    pairs = zip(parts[::2], parts[1::2], strict=True)
    results = [
        _call_intrinsic(builder, name, high, low, returns=result_type) for low, high in pairs
    ]
    return builder.concatenate(results)
