"""Whole processes with a warm, an empty and a disabled kernel cache, in CPU time.

Each measurement is a new interpreter. It excludes the start of Python and the import of NumPy,
which fastact cannot change; "process" in a record includes them.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from ..case import Case, LabeledCalls

ROUND_COUNT = 5
SCRIPT = """
import hashlib, os, time
import numpy as np
x = np.linspace(-4, 4, 512, dtype=np.float32).reshape(8, 64)
half, double, labels = x.astype(np.float16), x.astype(np.float64), np.arange(8)
start = time.process_time()
import fastact as fa
if os.environ["FASTACT_CACHE_DIR"]:  # include the cost of finding the default directory
    import platformdirs
    platformdirs.user_cache_dir("fastact")
{calls}
stop = time.process_time()
arrays = [y for result in results for y in (result if type(result) is tuple else [result])]
print(stop - start, stop, hashlib.sha256(b"".join(y.tobytes() for y in arrays)).hexdigest())
"""
FIRST_CALL = "results = [fa.sigmoid(x)]"
TWENTY_CALLS = """
results = [
    fa.relu(x), fa.sigmoid(x), fa.tanh(x), fa.gelu(x), fa.silu(x), fa.softmax(x),
    fa.log_softmax(x), fa.softmax_cross_entropy(x, labels), fa.layer_norm(x), fa.rms_norm(x),
    fa.relu.backward(x, x), fa.gelu.backward(x, x), fa.softmax.backward(x, x),
    fa.layer_norm.backward(x, x), fa.gelu(half), fa.silu(half), fa.softmax(half),
    fa.tanh(double), fa.sigmoid(double), fa.softmax(double),
]
"""
SOFTMAX_CHAIN = """
fa.softmax(x)
start = time.process_time()
@fa.fuse
def apply_chain(x):
    for _ in range({length}):
        x = fa.softmax(x)
    return x
results = [apply_chain(x)]
"""


class Measurement(NamedTuple):
    seconds: float
    process_seconds: float
    result_digest: str


def run_process(calls: str, cache_directory: str) -> Measurement:
    command = [sys.executable, "-c", SCRIPT.format(calls=calls)]
    environment = os.environ | {"FASTACT_CACHE_DIR": cache_directory}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has bytecode
    seconds, total, digest = subprocess.check_output(command, env=environment, text=True).split()
    return Measurement(float(seconds), float(total), digest)


def run_with_empty_cache(calls: str) -> Measurement:
    with tempfile.TemporaryDirectory() as directory:
        return run_process(calls, directory)


def create_calls(calls: str, is_warm: bool) -> LabeledCalls:
    if is_warm:
        directory = tempfile.TemporaryDirectory()  # deleted with the subject's closure
        run_process(calls, directory.name)
        yield "subject", lambda: run_process(calls, directory.name)
    else:
        yield "subject", partial(run_with_empty_cache, calls)
    yield "disabled", partial(run_process, calls, "")


def measure_cpu_time(call: Callable[[], Measurement], repeat_count: int) -> float:
    return sum(call().seconds for _ in range(repeat_count))


def measure_process_time(calls: str, is_warm: bool) -> dict:
    seconds = {
        label: statistics.median(call().process_seconds for _ in range(3))
        for label, call in create_calls(calls, is_warm)
    }
    return {"process": "{subject:.2f} s, disabled {disabled:.2f} s".format_map(seconds)}


def assert_same_results(actual: Measurement, expected: Measurement) -> None:
    np.testing.assert_equal(actual.result_digest, expected.result_digest)


def measure_chain_compilation() -> dict:
    lengths = 5, 10, 20, 50
    seconds = [run_process(SOFTMAX_CHAIN.format(length=n), "").seconds for n in lengths]
    return {"compilation": ", ".join(map("{}: {:.2f} s".format, lengths, seconds))}


def generate_cases(options) -> Iterator[Case]:
    for name, calls, speedup in (("first call", FIRST_CALL, 4), ("twenty calls", TWENTY_CALLS, 10)):
        for is_warm in (True, False):
            yield Case(
                f"import and {name}, {'warm' if is_warm else 'cold'} cache",
                partial(create_calls, calls, is_warm),
                target=f"≥ {speedup if is_warm else 0.91}×",
                verify=assert_same_results,
                measure_metrics=partial(measure_process_time, calls, is_warm),
                clock=measure_cpu_time,
            )
    yield Case("chained softmaxes", measure_metrics=measure_chain_compilation)
