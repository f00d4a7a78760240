"""Operators on run-time integers agree with Python's, also for negative operands."""

import ctypes
import itertools
import operator

import pytest

from fastact_kernels.llvm.builder import I1, Int, compile_function
from fastact_kernels.llvm.structs import Arena, Field, InlineArray, Int64Pointer, Struct

NUMBERS = [-(2**31) - 1, -8, -7, -2, -1, 0, 1, 2, 7, 8, 2**31 + 1]
ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.and_, operator.or_]
COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge]
UNARY = [lambda a, _: -a, lambda a, _: ~a, lambda a, _: abs(a)]
BY_CONSTANT = [lambda a, _: a // 2, lambda a, _: a % 8, lambda a, _: a // -3, lambda a, _: a % -3]


def compile_operations(operations):
    """Return `evaluate(a, b)`, which lists the results of `operations` in generated code."""

    def emit_body(builder, a, b, address):
        for k, operation in enumerate(operations):
            result = operation(a, b)
            Int64Pointer(address)[k] = result.zero_extend() if result.value.type == I1 else result

    compiled = compile_function("operations", 3, emit_body)
    function = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(compiled.address)
    results = (ctypes.c_int64 * len(operations))()

    def evaluate(a, b):
        function(a, b, ctypes.addressof(results))
        return list(results)

    return evaluate


@pytest.mark.parametrize(
    ("operations", "right_operands"),
    [
        (ARITHMETIC + COMPARISONS + UNARY + BY_CONSTANT, NUMBERS),
        ([operator.floordiv, operator.mod], [b for b in NUMBERS if b != 0]),
        ([operator.lshift, operator.rshift], [0, 1, 5, 31]),
    ],
    ids=["total", "division", "shifts"],
)
def test_operators_match_python(operations, right_operands):
    evaluate = compile_operations(operations)
    for a, b in itertools.product(NUMBERS, right_operands):
        assert evaluate(a, b) == [operation(a, b) for operation in operations], (a, b)


def test_unsigned_methods_match_python_on_uint64():
    evaluate = compile_operations([Int.udiv, Int.urem, Int.lshr])
    for a, b in itertools.product(NUMBERS, [2, 7, 63]):
        unsigned = a % 2**64
        assert evaluate(a, b) == [unsigned // b, unsigned % b, unsigned >> b], (a, b)


def test_python_branch_on_a_run_time_value_raises():
    with pytest.raises(TypeError, match=r"Builder\.if_then"):
        compile_operations([lambda a, b: a if a < b else b])


def test_struct_layout_is_shared_with_generated_code():
    class Example(Struct):
        first = Field()
        array = InlineArray(2)
        last = Field()

    def emit_body(builder, address):
        example = Example(address)
        example.array[1] = example.first - example.last

    arena = Arena()
    example = arena.new_struct(Example, first=3, last=10)
    compiled = compile_function("struct", 1, emit_body)
    ctypes.CFUNCTYPE(None, ctypes.c_int64)(compiled.address)(example.address)
    assert list((ctypes.c_int64 * 4).from_address(example.address)) == [3, 0, -7, 10]
