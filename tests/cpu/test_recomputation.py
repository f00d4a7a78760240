"""Kernels with many passes recompute their cached values in one function."""

from functools import reduce

import numpy as np

import fastact as fa
from fastact_kernels.composites.rows import _softmax
from fastact_kernels.cpu.reduction import kernel, loops, recomputation
from fastact_kernels.ir.graph import Graph
from fastact_kernels.ir.program import KernelOperand, Program
from fastact_kernels.llvm import jit
from fastact_kernels.llvm.builder import Builder

from ..support import assert_same_bits, random_normal


def test_outlined_recomputation_matches_cached_values(monkeypatch, without_kernel_cache):
    monkeypatch.setattr(recomputation, "MAX_INLINE_VALUES", 0)
    monkeypatch.setattr(loops, "MAX_CACHE_BYTES", 0)  # only `ContiguousLoop` then caches

    @fa.fuse
    def apply_layers(x, y):
        x = fa.softmax(x * y)
        return fa.softmax(np.where(x.max(-1, keepdims=True) > 0.2, np.exp(x), y))

    x, y = random_normal((2, 64, 203), std=1)
    expected = apply_layers(x, y)
    assert_same_bits(apply_layers(np.asfortranarray(x), np.asfortranarray(y)), expected)
    assert_same_bits(apply_layers(np.repeat(x[0], 2)[::2], y[0]), expected[0])


def test_ir_size_is_linear_in_the_number_of_passes(monkeypatch, without_kernel_cache):
    def count_instructions(name, argument_count, emit_body, **options):
        """Replaces `compile_function`, because compiling would take seconds."""

        def emit(function):
            builder = Builder.for_function(function)
            emit_body(builder, *map(builder.to_int, function.args))

        functions = jit._build_module(name, argument_count, emit).functions
        return sum(len(block.instructions) for each in functions for block in each.blocks)

    def measure_chain(softmax_count):
        x = Graph().input("x")
        y = reduce(lambda y, _: _softmax(y), range(softmax_count), x)
        dtype = np.dtype(np.float32)
        inputs, results = (KernelOperand(x, dtype),), (KernelOperand(y, dtype),)
        program = Program("chain", dtype, inputs, results, is_rowwise=True)
        return np.array(kernel.build_kernels(program)[:3])

    monkeypatch.setattr(kernel, "compile_function", count_instructions)
    assert (measure_chain(12) < 2.1 * measure_chain(6)).all()
