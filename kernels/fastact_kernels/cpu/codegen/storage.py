"""Load and store vectors, converting between an array's dtype and the compute type.

bfloat16 also has a faster *paired* lane order: the even elements, then the odd ones. Each element
is then converted within its own 32-bit word, without shuffles. All of a kernel's operands must use
the same order.
"""

import math
from typing import Any

from llvmlite import ir

from ...ir.graph import DOUBLE, LARGEST_FLOAT32, clip, where
from ...ir.program import DType
from ...llvm.builder import I8, I16, I32, Int
from ...llvm.jit import get_target
from . import avx512
from .intrinsics import load_in_order, mangle_type, store_in_order, store_masked
from .vectors import VectorEmitter

_FLOAT_TYPES = {2: ir.HalfType(), 4: ir.FloatType(), 8: ir.DoubleType()}


def can_pair(dtype: DType) -> bool:
    return dtype.name == "bfloat16" and dtype.isnative


def load(
    vectors: VectorEmitter, address: Int, dtype: DType, mask: Any = None, is_paired: bool = False
) -> Any:
    """Load contiguous elements of any real `dtype`, and convert them to the compute type.

    Lanes where `mask` is false are 0, and access no memory.
    """
    if dtype.kind == "b":
        return vectors.ir.uitofp(load_mask(vectors, address, mask), vectors.float_type)
    if is_paired:
        return _load_paired(vectors, address)
    bits = _load_bits(vectors, address, _get_storage_type(vectors, dtype), mask)
    return decode(vectors, bits, dtype)


def decode(vectors: VectorEmitter, bits: Any, dtype: DType) -> Any:
    """Convert the bit patterns of numbers to the compute type."""
    return _decode(vectors, _swap_if_non_native(vectors, bits, dtype), dtype)


def load_mask(vectors: VectorEmitter, address: Int, mask: Any = None) -> Any:
    """Load booleans as a vector of i1."""
    bits = _load_bits(vectors, address, vectors.vector_of(I8), mask)
    return vectors.ir.icmp_unsigned("!=", bits, bits.type(None))


def store(
    vectors: VectorEmitter, address: Int, values: Any, dtype: DType, mask: Any = None
) -> None:
    builder, bits = vectors.builder, encode(vectors, values, dtype)
    if mask is not None:
        # Skip the masked store if every lane is set, because it is slow on older AMD CPUs.
        mask_bits = builder.to_int(builder.ir.bitcast(mask, ir.IntType(vectors.width)))
        builder.if_else(
            mask_bits.equals(mask_bits.value.type(-1)),
            lambda: builder.store(address, bits),
            lambda: store_masked(builder, address, bits, mask),
        )
    elif vectors.width > 1:
        store_in_order(builder, address, bits)
    else:
        builder.store(address, bits)


def encode(
    vectors: VectorEmitter,
    values: Any,
    dtype: DType,
    is_exact: bool = False,
    is_paired: bool = False,
) -> Any:
    """Round to `dtype` and return the bit patterns. `is_exact`: no value needs rounding."""
    if not is_paired:
        return _swap_if_non_native(vectors, _round_to_dtype(vectors, values, dtype), dtype)
    if not _can_use_avx512_bfloat16(vectors):
        return _encode_paired(vectors, values, is_exact)
    memory_order = [k // 2 + k % 2 * (vectors.width // 2) for k in range(vectors.width)]
    bits = avx512.convert_to_bfloat16(vectors.builder, values)
    return vectors.builder.shuffle(memory_order, bits)


def _can_use_avx512_bfloat16(vectors: VectorEmitter) -> bool:
    return vectors.may_flush and vectors.width >= avx512.LANES and avx512.has_bfloat16()


def _get_storage_type(vectors: VectorEmitter, dtype: DType) -> Any:
    return vectors.vector_of(ir.IntType(8 * dtype.itemsize))


def _load_bits(vectors: VectorEmitter, address: Int, llvm_type: Any, mask: Any) -> Any:
    builder = vectors.builder
    if mask is not None:
        name, pointer = f"llvm.masked.load.{mangle_type(llvm_type)}.p0", builder.to_pointer(address)
        return builder.call(name, pointer, I32(1), mask, llvm_type(None), returns=llvm_type)
    if vectors.width > 1 and llvm_type.element.width >= 32:  # narrower elements gain nothing
        return load_in_order(builder, address, llvm_type)
    return builder.load(address, llvm_type).value


def _swap_if_non_native(vectors: VectorEmitter, bits: Any, dtype: DType) -> Any:
    if dtype.isnative:
        return bits
    return vectors.builder.call(f"llvm.bswap.{mangle_type(bits.type)}", bits, returns=bits.type)


def _decode(vectors: VectorEmitter, bits: Any, dtype: DType) -> Any:
    b, i32 = vectors.ir, _Int32Vectors(vectors)
    if dtype.kind in "iu":
        return (b.sitofp if dtype.kind == "i" else b.uitofp)(bits, vectors.float_type)
    if dtype.name == "bfloat16":
        floats = i32.to_float(b.shl(i32.extend(bits), i32(16)))
    elif dtype.name == "float16" and not get_target().has_float16_conversion:
        floats = _convert_from_float16(i32, bits)
    else:
        floats = b.bitcast(bits, vectors.vector_of(_FLOAT_TYPES[dtype.itemsize]))
    if dtype.itemsize > vectors.itemsize:
        return b.fptrunc(_clamp_to_float32(vectors, floats), vectors.float_type)
    return b.fpext(floats, vectors.float_type)  # llvmlite omits a cast to the same type


def _clamp_to_float32(vectors: VectorEmitter, doubles: Any) -> Any:
    """Keep finite values finite, so that an additive mask of −1e308 does not exclude its row."""
    wide = VectorEmitter(vectors.builder, DOUBLE, vectors.width)
    x = wide.to_node(doubles)
    return wide.lower(where(abs(x) < math.inf, clip(x, -LARGEST_FLOAT32, LARGEST_FLOAT32), x))


def _round_to_dtype(vectors: VectorEmitter, values: Any, dtype: DType) -> Any:
    b, i32 = vectors.ir, _Int32Vectors(vectors)
    if dtype.name == "bfloat16" and _can_use_avx512_bfloat16(vectors):
        return avx512.convert_to_bfloat16(vectors.builder, values)
    if dtype.name == "bfloat16":
        # Rounding could carry a NaN's payload into the sign bit, so replace every NaN by 0xFFFF.
        is_nan = b.fcmp_unordered("uno", values, values)
        rounded = i32.shift_rounding(i32.from_float(values), 16)
        return i32.truncate(b.select(is_nan, i32(0xFFFF), rounded))
    if dtype.name == "float16" and not get_target().has_float16_conversion:
        return _convert_to_float16(i32, values)
    floats = b.fptrunc(values, vectors.vector_of(_FLOAT_TYPES[dtype.itemsize]))
    return b.bitcast(floats, _get_storage_type(vectors, dtype))


class _Int32Vectors:
    """Operations on the bit patterns of float32 vectors. Calling it creates a constant."""

    def __init__(self, vectors: VectorEmitter) -> None:
        self.vectors, self.ir, self.type = vectors, vectors.ir, vectors.vector_of(I32)

    def __call__(self, number: int) -> Any:
        return self.type(number)

    def extend(self, int16s: Any) -> Any:
        return self.ir.zext(int16s, self.type)

    def truncate(self, bits: Any) -> Any:
        return self.ir.trunc(bits, self.vectors.vector_of(I16))

    def to_float(self, bits: Any) -> Any:
        return self.ir.bitcast(bits, self.vectors.vector_of(ir.FloatType()))

    def from_float(self, floats: Any) -> Any:
        return self.ir.bitcast(floats, self.type)

    def add_rounding_bias(self, bits: Any, shift: int) -> Any:
        """After this, discarding the low `shift` bits rounds to nearest even."""
        is_odd = self.ir.and_(self.ir.lshr(bits, self(shift)), self(1))
        return self.ir.add(self.ir.add(bits, self(2 ** (shift - 1) - 1)), is_odd)

    def shift_rounding(self, bits: Any, shift: int) -> Any:
        return self.ir.lshr(self.add_rounding_bias(bits, shift), self(shift))


def _load_paired(vectors: VectorEmitter, address: Int) -> Any:
    b, i32 = vectors.ir, _Int32Vectors(vectors.with_width(vectors.width // 2))
    pairs = vectors.builder.load(address, i32.type).value
    evens, odds = b.shl(pairs, i32(16)), b.and_(pairs, i32(-(2**16)))
    return vectors.builder.concatenate([i32.to_float(evens), i32.to_float(odds)])


def _encode_paired(vectors: VectorEmitter, values: Any, is_exact: bool) -> Any:
    """NaN needs no special case: with only bfloat16 inputs, its low 16 bits are 0."""
    b, i32 = vectors.ir, _Int32Vectors(vectors.with_width(vectors.width // 2))
    evens, odds = map(i32.from_float, vectors.builder.split(values, vectors.width // 2))
    if not is_exact:
        evens = i32.add_rounding_bias(evens, 16)
        odds = b.and_(i32.add_rounding_bias(odds, 16), i32(-(2**16)))
    return b.or_(b.lshr(evens, i32(16)), odds)


# Without F16C, LLVM converts float16 with a library call that the JIT cannot link. These functions
# use integer arithmetic instead.
_BIAS_DIFFERENCE = (127 - 15) << 23
_ONE_HALF = 126 << 23  # 0.5, whose float32 ULP is the smallest float16 subnormal


def _convert_from_float16(i32: _Int32Vectors, bits: Any) -> Any:
    b, bits = i32.ir, i32.extend(bits)
    magnitude = b.and_(bits, i32(0x7FFF))
    is_nonfinite, shifted = b.icmp_signed(">=", magnitude, i32(0x7C00)), b.shl(magnitude, i32(13))
    bias = b.select(is_nonfinite, i32(2 * _BIAS_DIFFERENCE), i32(_BIAS_DIFFERENCE))
    normal = b.add(shifted, bias)
    subnormal = b.fsub(i32.to_float(b.or_(magnitude, i32(_ONE_HALF))), i32.to_float(i32(_ONE_HALF)))
    result = b.select(b.icmp_signed("<", magnitude, i32(0x400)), i32.from_float(subnormal), normal)
    return i32.to_float(b.or_(result, b.shl(b.xor(bits, magnitude), i32(16))))


def _convert_to_float16(i32: _Int32Vectors, values: Any) -> Any:
    b, bits = i32.ir, i32.from_float(values)
    magnitude = b.and_(bits, i32(0x7FFFFFFF))
    result = i32.shift_rounding(b.sub(magnitude, i32(_BIAS_DIFFERENCE)), 13)
    plus_half = b.fadd(i32.to_float(magnitude), i32.to_float(i32(_ONE_HALF)))
    subnormal = b.sub(i32.from_float(plus_half), i32(_ONE_HALF))
    for comparison, threshold, replacement in (
        ("<", (127 - 14) << 23, subnormal),
        (">=", (127 + 16) << 23, i32(0x7C00)),  # infinity
        (">", 0x7F800000, i32(0x7E00)),  # NaN
    ):
        result = b.select(b.icmp_signed(comparison, magnitude, i32(threshold)), replacement, result)
    return i32.truncate(b.or_(result, b.lshr(b.xor(bits, magnitude), i32(16))))
