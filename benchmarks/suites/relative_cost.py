"""fastact calls against similar fastact calls that should cost about the same.

Set NUMBA_CPU_NAME and NUMBA_CPU_FEATURES to measure another instruction set.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

import fastact as fa
from fastact.costs.calls import BufferPool, lookup_dtype, make_call

from ..case import Case, LabeledCalls, create_input

ROUND_COUNT = 21
IN_CACHE_BYTES = 2**17  # per array
PIECEWISE = ("relu", "relu6", "hard_tanh", "step", "leaky_relu", "hard_sigmoid", "hard_swish")
FUNCTION_PAIRS = [*((name, "identity") for name in PIECEWISE), ("quick_gelu", "silu")]


def create_forward_calls(name: str, baseline: str, dtype: str, element_count: int) -> LabeledCalls:
    buffers = BufferPool()
    yield "subject", make_call(fa.get(name), buffers, "forward", dtype, element_count)
    yield "baseline", make_call(fa.get(baseline), buffers, "forward", dtype, element_count)


def create_backward_calls(dtype: str, element_count: int) -> LabeledCalls:
    buffers = BufferPool()
    (dy, x, *_), (dx, *_) = buffers.get_arrays(dtype, element_count, 3, 2)
    yield "subject", make_call(fa.swiglu, buffers, "derivative", dtype, element_count)
    yield "baseline", partial(fa.silu.backward, dy, x, out=dx)


def create_softmax_calls(length: int, dtype: str) -> LabeledCalls:
    columns = create_input(length, 10).astype(lookup_dtype(dtype))
    rows = columns.T.copy()
    yield "subject", partial(fa.softmax, columns, 0, out=np.empty_like(columns))
    yield "baseline", partial(fa.softmax, rows, out=np.empty_like(rows))


def create_fused_gelu_calls(element_count: int) -> LabeledCalls:
    x = 1.5 * create_input(element_count)
    yield "subject", partial(fa.fuse(lambda x: fa.gelu(x)), x)
    yield "baseline", partial(fa.gelu, x)


def generate_cases(options) -> Iterator[Case]:
    for dtype in ("float16", "bfloat16", "float32"):
        count = IN_CACHE_BYTES // lookup_dtype(dtype).itemsize
        for name, baseline in FUNCTION_PAIRS:
            create_calls = partial(create_forward_calls, name, baseline, dtype, count)
            yield Case(f"{name} vs {baseline}, {dtype}", create_calls, count, verify=None)
        create_calls = partial(create_backward_calls, dtype, count)
        yield Case(f"swiglu.backward vs silu.backward, {dtype}", create_calls, count, verify=None)
        for length in (26_214, 1_000_000):
            name = f"softmax along axis 0 of {length:,} × 10 vs its transpose, {dtype}"
            yield Case(name, partial(create_softmax_calls, length, dtype), 10 * length, verify=None)
    for count in (64, 2**18):
        name = f"fused vs built-in gelu, {count:,} elements"
        create_calls = partial(create_fused_gelu_calls, count)
        yield Case(name, create_calls, verify=np.testing.assert_array_equal)
