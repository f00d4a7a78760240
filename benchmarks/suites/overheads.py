"""Start-up time, memory allocation, and scaling with array size and thread count, in float32."""

import os
import subprocess
import sys
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial

import numpy as np

import fastact as fa

from ..case import Case, LabeledCalls, create_input, run_background_load

ROUND_COUNT = 15
# A batch this large is timed once per round, not as the best of five, so stalls count in full.
THREAD_BATCH_ELEMENTS = 2**27
START_UP_SCRIPT = """
from time import perf_counter
import numpy as np
x, timestamps = np.ones(64, np.float32), [perf_counter()]
import fastact as fa
timestamps.append(perf_counter())
for function in (fa.sigmoid, fa.gelu.grad, fa.logsumexp, fa.softmax):
    function(x)
    timestamps.append(perf_counter())
print(*np.diff(timestamps))
"""
START_UP_STEPS = {"import": 0, "first call": 1, "next elementwise kernel": 2, "next row kernel": 4}
SCALING_FUNCTIONS = {
    "softmax": fa.softmax,
    "softmax along axis 0": partial(fa.softmax, axis=0),
    "swiglu": lambda x, out: fa.swiglu(x, x, out=out),
}


def measure_start_up() -> dict:
    command = [sys.executable, "-c", START_UP_SCRIPT]
    environment = os.environ | {"FASTACT_CACHE_DIR": ""}  # startup.py measures the cache
    runs = [subprocess.check_output(command, env=environment).split() for _ in range(7)]
    seconds = np.median(np.array(runs, float), axis=0)
    steps = (f"{step} {seconds[index] * 1e3:.0f} ms" for step, index in START_UP_STEPS.items())
    return {"start-up": ", ".join(steps)}


def measure_peak_allocation(create_calls: Callable[[], LabeledCalls]) -> dict:
    _, call = next(iter(create_calls()))
    call()  # compiles
    tracemalloc.start()
    call()
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return {"allocated_bytes": peak_bytes}


def create_copy_calls(name: str, element_count: int) -> LabeledCalls:
    out = np.zeros_like(x := create_input(element_count))
    yield "subject", partial(fa.get(name), x, out=out)
    yield "baseline", partial(np.copyto, out, x)


def create_size_calls(function: Callable) -> LabeledCalls:
    for label, row_length in (("subject", 81_920), ("baseline", 8192)):
        yield label, partial(function, x := create_input(512, row_length), out=np.zeros_like(x))


def create_thread_calls(function: Callable, element_count: int) -> LabeledCalls:
    def run_batch(thread_count):
        fa.set_num_threads(thread_count)
        for _ in range(THREAD_BATCH_ELEMENTS // element_count):
            function(x, out=out)

    out = np.empty_like(x := create_input(element_count))
    return [("subject", partial(run_batch, 2)), ("baseline", partial(run_batch, 1))]


def create_thread_case(function: Callable, exponent: int, has_load: bool = False) -> Case:
    return Case(
        f"{function.name}, 2 threads vs 1, 2^{exponent} elements" + ", background load" * has_load,
        partial(create_thread_calls, function, 2**exponent),
        THREAD_BATCH_ELEMENTS,
        verify=None,
        context=run_background_load if has_load else nullcontext,
        uses_all_cpus=True,
    )


def generate_cases(options) -> Iterator[Case]:
    def create_case(name, create_calls):
        measure = partial(measure_peak_allocation, create_calls)
        return Case(name, create_calls, verify=None, measure_metrics=measure)

    for exponent, names in ((18, "identity relu"), (25, "identity relu sigmoid tanh gelu")):
        for name in names.split():
            create_calls = partial(create_copy_calls, name, 2**exponent)
            yield create_case(f"{name} vs np.copyto, 2^{exponent} elements", create_calls)
    for name, function in SCALING_FUNCTIONS.items():
        yield create_case(f"{name}, 10 × 2^22 vs 2^22", partial(create_size_calls, function))
    for function in (fa.sigmoid, fa.gelu):
        yield from (create_thread_case(function, exponent) for exponent in (15, 16, 18, 20, 24))
        yield create_thread_case(function, 20, has_load=True)
    yield create_thread_case(fa.softmax, 20)
    yield Case("start-up", measure_metrics=measure_start_up, uses_all_cpus=True)
