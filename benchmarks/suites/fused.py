"""Fused functions against jax.jit, torch.compile and numexpr. Every library allocates its outputs.

compile_seconds is the time of fastact's first call, with LLVM already loaded.
"""

import itertools
import statistics
import sys
import time
from collections.abc import Iterator
from functools import partial

import numpy as np

import fastact as fa
from fastact.accuracy.ulp import DTYPES
from fastact.costs.render import Table

from .. import report
from ..baselines import Call, flatten_outputs
from ..case import Case, LabeledCalls, assert_close_in_norm
from ..fused_examples import EXAMPLES, UNTUNED_EXAMPLES, FusedExample
from ..published_examples import ONE_ARRAY_GATES, PUBLISHED_EXAMPLES, TWO_ARRAY_GATE

SHAPE = 256, 1024
MODES = "forward", "backward"
# The 16-bit tolerances are loose because a baseline may round after every operation.
TOLERANCES = {"float16": 0.02, "bfloat16": 0.15, "float32": 1e-4, "float64": 1e-10}


def add_arguments(parser) -> None:
    add = parser.add_mutually_exclusive_group().add_argument
    add("--untuned", action="store_true", help="run the held-out functions instead")
    add("--published", action="store_true", help="run the published activations and gates instead")


def create_fastact_call(example: FusedExample, mode: str, dtype: str) -> tuple[Call, list, list]:
    """Return a call that is not yet compiled, its inputs, and its grad_outputs if it has any."""
    function, inputs = fa.fuse(example.body), example.create_inputs(*SHAPE, dtype)
    if mode == "forward":
        return partial(function, *inputs), inputs, []
    rng, outputs = np.random.default_rng(1), flatten_outputs(function(*inputs))
    grad_outputs = [rng.normal(size=output.shape).astype(output.dtype) for output in outputs]
    dy = tuple(grad_outputs) if len(grad_outputs) > 1 else grad_outputs[0]
    return partial(function.backward, dy, *inputs, wrt=example.wrt), inputs, grad_outputs


def measure_compile_time(example: FusedExample, mode: str, dtype: str) -> dict:
    fa.fuse(lambda x: x + 1)(np.ones(3))  # loads LLVM
    call, _, _ = create_fastact_call(example, mode, dtype)
    start = time.perf_counter()
    call()
    return {"compile_seconds": round(time.perf_counter() - start, 3)}


def create_calls(example: FusedExample, mode: str, dtype: str) -> LabeledCalls:
    from ..baselines.compilers import COMPILERS  # the docs generator imports this module without it

    fastact_call, inputs, grad_outputs = create_fastact_call(example, mode, dtype)
    yield "fastact", fastact_call
    for name, create_implementations in COMPILERS.items():
        calls = list(create_implementations(example, inputs, grad_outputs))
        if name == "jax.jit" and inputs[0].dtype.itemsize == 2:
            # The first implementation computes in 16 bits and may overflow. The second must agree.
            try:
                assert_close_in_norm(calls[0](), fastact_call(), TOLERANCES[dtype])
            except AssertionError as error:
                print(f"excluding jax.jit with {dtype} intermediates: {error}", file=sys.stderr)
                del calls[0]
        yield from ((name, call) for call in calls)


def create_gate_calls(example: FusedExample, slices: tuple, mode: str, dtype: str) -> LabeledCalls:
    """The baseline computes the same gate from contiguous copies of the two slices."""
    call, (x,), grad_outputs = create_fastact_call(example, mode, dtype)
    function = TWO_ARRAY_GATE.function.backward if grad_outputs else TWO_ARRAY_GATE.function
    yield "fastact", call
    yield "two arrays", partial(function, *grad_outputs, *(x[:, part].copy() for part in slices))


def verify_gate(slices: tuple, rtol: float, two_array_result, result) -> None:
    if isinstance(two_array_result, tuple):  # the gradients of `gate` and `up`
        result = tuple(flatten_outputs(result)[0][:, part] for part in slices)
    assert_close_in_norm(two_array_result, result, rtol)


def generate_gate_cases() -> Iterator[Case]:
    for (example, slices), mode, dtype in itertools.product(ONE_ARRAY_GATES, MODES, TOLERANCES):
        yield Case(
            f"{example.name} {mode} {dtype}",
            partial(create_gate_calls, example, slices, mode, dtype),
            SHAPE[0] * SHAPE[1],
            target="time ratio ≤ 1.2×",
            verify=partial(verify_gate, slices, TOLERANCES[dtype]),
            tags={"dtype": dtype, "is_gate": True},
        )


def generate_cases(options) -> Iterator[Case]:
    examples = UNTUNED_EXAMPLES if options.untuned else EXAMPLES
    examples = PUBLISHED_EXAMPLES if options.published else examples
    for example, mode, dtype in itertools.product(examples, MODES, map(str, DTYPES)):
        yield Case(
            f"{example.name} {mode} {dtype}",
            partial(create_calls, example, mode, dtype),
            SHAPE[0] * SHAPE[1],
            target="≥ 1×, mean ≥ 2×" if options.published else "",
            verify=partial(assert_close_in_norm, rtol=TOLERANCES[dtype]),
            measure_metrics=partial(measure_compile_time, example, mode, dtype),
            tags={"dtype": dtype},
        )
    if options.published:
        yield from generate_gate_cases()


def build_summary(records: list[dict]) -> Table:
    records = [record for record in records if not record.get("is_gate")]  # no compiler baseline
    groups = {"every case": records, "float32": [r for r in records if r["dtype"] == "float32"]}
    rows = [
        [
            *report.summarize_speedups(name, [record["ratio"] for record in group]),
            f"{statistics.median(record['compile_seconds'] for record in group):.2f}",
        ]
        for name, group in groups.items()
        if group
    ]
    return Table(report.SUMMARY_TITLE, [*report.SUMMARY_HEADER, "median compile, s"], rows)
