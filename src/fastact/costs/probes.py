"""Fixed loops, timed next to each case, that separate the machine's state from the kernel's speed.

They share no code with the kernels, so a slowdown of every kernel is still detected.

- The "clock" probe is latency-bound and tracks the CPU frequency, which on shared machines varies
  by 20% for minutes. A time in *turns* is in units of one iteration of its loop.
- The "vector" and "cache" probes are throughput-bound. They detect contention for the core's vector
  units and L2 cache, as from another SMT thread, which slows a kernel but not the clock probe.
"""

import ctypes
from collections.abc import Iterable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from fastact_kernels.llvm.builder import Builder, Int, Variable, compile_function
from fastact_kernels.llvm.jit import get_target

from .calls import BufferPool
from .timing import Call

type ProbeTurns = Mapping[str, float]  # each contention probe's time, by name

# Result files store the probes' times: a probe whose work changes needs a new name.
CONTENTION_PROBES = ("vector", "cache")
CONTENTION_TOLERANCE = 0.05
CLOCK_ITERATIONS = 50_000
_IDLE_PERCENTILE = 10  # not the minimum, which comes from an interruption of the clock probe
_VECTOR_ITERATIONS = 10_000
_ACCUMULATOR_COUNT = 12  # enough to saturate the vector units, and within 16 registers
_COPY_PASSES = 8


class Sample(NamedTuple):
    """A case's time, with those of the contention probes that ran next to it."""

    time: float
    probe_turns: ProbeTurns


def _get_vector_type() -> Any:
    return ir.VectorType(ir.FloatType(), get_target().vector_bytes // 4)


def _emit_clock_loop(builder: Builder, iteration_count: Int, destination: Int) -> None:
    """A dependency chain, so each iteration takes a fixed number of cycles."""
    value = Variable(builder, iteration_count)
    with builder.for_range(0, iteration_count):
        value.set(value.get() * value.get() + iteration_count)
    builder.store(destination, value.get())


def _emit_vector_loop(builder: Builder, source: Int, destination: Int) -> None:
    """Two multiplications per addition. At 1:1 the time on an idle Zen 3 varies by 4%."""
    offsets = [index * get_target().vector_bytes for index in range(_ACCUMULATOR_COUNT)]
    vector_type = _get_vector_type()
    accumulators = [Variable(builder, builder.load(source + i, vector_type)) for i in offsets]
    ones = builder.load(source, vector_type).value  # loaded, so that LLVM cannot fold x * 1
    with builder.for_range(0, _VECTOR_ITERATIONS):
        for index, accumulator in enumerate(accumulators):
            operation = builder.ir.fmul if index % 3 else builder.ir.fadd
            accumulator.set(operation(accumulator.value, ones))
    for offset, accumulator in zip(offsets, accumulators, strict=True):
        builder.store(destination + offset, accumulator)


def _emit_copy_loop(builder: Builder, source: Int, destination: Int, byte_count: Int) -> None:
    step = 256  # bytes per unrolled iteration
    with builder.for_range(0, _COPY_PASSES), builder.for_range(0, byte_count, step) as start:
        for offset in range(0, step, get_target().vector_bytes):
            vector = builder.load(source + start + offset, _get_vector_type())
            builder.store(destination + start + offset, vector)


@cache
def _compile_loop(emit_body: Any, *argument_types: Any) -> Any:
    address = compile_function(emit_body.__name__, len(argument_types), emit_body).address
    return ctypes.CFUNCTYPE(None, *argument_types)(address)


def make_probes(l2_bytes: int) -> dict[str, Call]:
    """Return all probes by name. Like an in-cache case, the cache probe fills half of L2."""
    byte_count = max(l2_bytes // 4 // 4096, 1) * 4096
    inputs, outputs = BufferPool().get_arrays("float32", byte_count // 4, 1, 1)
    inputs[0].fill(1)
    pointer, integer = ctypes.c_void_p, ctypes.c_int64
    # `data_as` keeps a reference to the array.
    source, destination = (array.ctypes.data_as(pointer) for array in (inputs[0], outputs[0]))
    clock_loop = _compile_loop(_emit_clock_loop, integer, pointer)
    vector_loop = _compile_loop(_emit_vector_loop, pointer, pointer)
    copy_loop = _compile_loop(_emit_copy_loop, pointer, pointer, integer)
    return {
        "clock": partial(clock_loop, CLOCK_ITERATIONS, ctypes.pointer(integer())),
        "vector": partial(vector_loop, source, destination),
        "cache": partial(copy_loop, source, destination, byte_count),
    }


def convert_to_turns(seconds: float, clock_probe_seconds: float) -> float:
    return seconds / clock_probe_seconds * CLOCK_ITERATIONS


def estimate_idle_turns(samples: Iterable[Sample]) -> dict[str, float]:
    """Return each contention probe's time at the lowest contention in `samples`, if any."""
    if not (rows := [[s.probe_turns[name] for name in CONTENTION_PROBES] for s in samples]):
        return {}
    idle_turns = [float(f"{turns:.4g}") for turns in np.percentile(rows, _IDLE_PERCENTILE, axis=0)]
    return dict(zip(CONTENTION_PROBES, idle_turns, strict=True))


def compute_slowdown(probe_turns: ProbeTurns, idle_turns: ProbeTurns) -> float:
    """Return the largest relative excess of a time in `probe_turns` over that in `idle_turns`."""
    return max(probe_turns[name] / idle_turns[name] for name in CONTENTION_PROBES) - 1


def is_contended(sample: Sample, idle_turns: ProbeTurns) -> bool:
    return compute_slowdown(sample.probe_turns, idle_turns) > CONTENTION_TOLERANCE


def select_idle_times(samples: Iterable[Sample], idle_turns: ProbeTurns) -> list[float]:
    """Return the times of the samples whose probes match `idle_turns`.

    A probe that seems too fast means that the clock probe was slowed, which shrinks `time` too.
    """
    return [
        sample.time
        for sample in samples
        if not is_contended(sample, idle_turns)
        and compute_slowdown(idle_turns, sample.probe_turns) <= CONTENTION_TOLERANCE
    ]
