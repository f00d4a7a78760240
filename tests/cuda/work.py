"""Estimate a call's work on an H100, by tracing its real launches through the SASS for sm_90.

`python -m tests.cuda.work [REGEX]` prints the estimates that docs/cuda.md quotes.
"""

import re
import sys
import tempfile
from collections import Counter
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

import fastact as fa
from benchmarks.layer_definitions import LAYERS
from fastact.accuracy.ulp import DTYPES
from fastact_kernels.cuda.device import H100

from .catalogue import PROGRAM_START, split_into_batches
from .sass import NvrtcJob
from .tracer import BlockTrace, get_access_bytes

_ELEMENTS = 2**27  # enough to fill an H100, and for the emulator to leave the memory untouched
_FLOAT64 = ("DADD", "DMUL", "DFMA", "DSET")
_BATCH_CHARACTERS = 80_000  # about 12 row kernels, so that a single test waits for few others
_run_job = cache(NvrtcJob.compile)
_batches = {}  # by source and architecture
_PRINTED_LENGTHS = (8, 33, 128, 1024, 1025, 4096, 32_768, 50_257, 131_072)
SOFTMAX_LENGTHS = (32, 64, 128, 1024, 4096, 32_768, 50_257, 131_072)


class WorkCounts(NamedTuple):
    """Counts per input element."""

    instructions: float
    in_float64: float  # the instructions in float64, conversions included
    read_bytes: float  # from the full-size inputs
    written_bytes: float


def collect_sources(emulator, calls):
    """Return the sources that `calls` compile on an H100's multiprocessors. No kernel runs."""
    emulator.properties["multiProcessorCount"] = H100.multiprocessor_count
    emulator.launch_hook = lambda *launch: None
    for call in calls:
        call()
    return list(dict.fromkeys(emulator.compiled_sources))


def register_batches(sources, architecture=90):
    """Make `compile_kernels` process `sources` in batches, to start nvdisasm fewer times."""
    by_templates = sorted(sources, key=lambda source: source.partition(PROGRAM_START)[0])
    for batch in split_into_batches(by_templates, _BATCH_CHARACTERS):
        for source in batch:
            _batches.setdefault((source, architecture), tuple(batch))


def compile_kernels(source, architecture=90):
    batch = _batches.get((source, architecture), (source,))
    kernels = _run_job(NvrtcJob(batch, architecture))
    return {name: kernel for name, kernel in kernels.items() if f"\n{name}(" in source}


def trace_call(emulator, call, inputs, element_count):
    """`inputs` are the full-size arrays. One cluster of each launch is traced, and scaled."""
    issued, executed, read_bytes = Counter(), Counter(), []

    def trace(kernel, params, grid, threads):
        code = compile_kernels(kernel.source)[kernel.name].code
        first = grid[0] // 3 // kernel.cluster_size * kernel.cluster_size
        weight = grid[0] * grid[1] / kernel.cluster_size
        for x in range(first, first + kernel.cluster_size):  # their shares of a row differ
            block = BlockTrace(code, params, threads, grid, (x, grid[1] // 3))
            for total, counts in (issued, block.issued), (executed, block.executed):
                total.update({opcode: count * weight for opcode, count in counts.items()})
            for addresses, size in block.loads:
                offsets = [(addresses - each.data.ptr, each.nbytes) for each in inputs]
                count = sum(np.sum((offset >= 0) & (offset < stop)) for offset, stop in offsets)
                read_bytes.append(count * size * weight)

    emulator.properties["multiProcessorCount"], emulator.launch_hook = (
        H100.multiprocessor_count,
        trace,
    )
    call()
    in_float64 = (n for opcode, n in issued.items() if "F64" in opcode or opcode[:4] in _FLOAT64)
    written = (
        n * get_access_bytes(opcode) for opcode, n in executed.items() if opcode[:4] == "STG."
    )
    totals = issued.total(), sum(in_float64), sum(read_bytes), sum(written)
    return WorkCounts(*(np.array(totals) / element_count))


def create_row_call(function, dtype, length, rows=None, **options):
    """Return a call on one array of contiguous rows, and that array."""
    import cupy

    x = cupy.empty((rows or 2 * _ELEMENTS // length, length), dtype)
    return partial(function, x, **options), x


def trace_rows(emulator, *arguments, **options):
    call, x = create_row_call(*arguments, **options)
    return trace_call(emulator, call, [x], x.size)


def create_layer_call(layer, is_backward, dtype=DTYPES[1]):
    """Return the call and its full-size inputs."""
    import cupy

    shapes, options = layer.get_shapes(_ELEMENTS), dict(layer.options)
    dtypes = [dtype, *(np.int64 if each == "labels" else dtype for each in layer.other_arguments)]
    arguments = list(map(cupy.empty, shapes, dtypes))
    inputs = [each for each in arguments if each.shape == shapes[0]]
    if layer.is_interleaved:
        inputs = [cupy.empty((*shapes[0][:-1], 2 * shapes[0][-1]), dtype)]
        arguments[:2] = inputs[0][..., ::2], inputs[0][..., 1::2]
    function = layer.function
    if is_backward:
        dy = cupy.empty(shapes[1 if "labels" in layer.other_arguments else 0], dtype)
        function, arguments = function.backward, [dy, *arguments]
        inputs += [dy] * (dy.shape == shapes[0])
    return partial(function, *arguments, **options), inputs


def trace_layer(emulator, layer, is_backward):
    """An interleaved layer's counts are for each element of the array that holds both halves."""
    call, inputs = create_layer_call(layer, is_backward)
    return trace_call(emulator, call, inputs, inputs[0].size)


def _print_all(emulator, pattern=""):
    def print_row(label, trace, *arguments, **options):
        if re.search(pattern, label):
            counts = trace(emulator, *arguments, **options)
            print(f"{label:<45}", *(f"{count:13.2f}" for count in counts), flush=True)

    print(" " * 45, *(f"{field:>13}" for field in WorkCounts._fields))
    for layer in LAYERS:
        print_row(f"bfloat16 {layer.label} forward", trace_layer, layer, False)
        print_row(f"bfloat16 {layer.label} backward", trace_layer, layer, True)
    for dtype, length in product(DTYPES[::2], _PRINTED_LENGTHS):
        print_row(f"{dtype} softmax {length}", trace_rows, fa.softmax, dtype, length)
    for pieces in (2, 3, 4, 5, 8, 16):
        print_row(f"float16 maxout {pieces}", trace_rows, fa.maxout, DTYPES[0], 240, pieces=pieces)


if __name__ == "__main__":
    from .emulator import Emulator
    from .emulator.compiler import HostCompiler

    with tempfile.TemporaryDirectory() as directory:
        with Emulator(HostCompiler(Path(directory))).install() as emulator:
            _print_all(emulator, *sys.argv[1:])
