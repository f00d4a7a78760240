"""Measure the largest error of every elementwise value and derivative, and record its input.

    python -m kernels.tools.sweep_accuracy [--parts all,baselines] [--functions gelu,np.exp]

Parts:
    all        every float32, float16 and bfloat16 input
    16-bit     every float16 and bfloat16 input
    float64    a dense sample, against mpmath
    sampled    every 257th float32 input, for another instruction set (see NUMBA_CPU_FEATURES)
    baselines  the same sample in other libraries, for the functions in fastact.costs.textbook

Each result replaces the matching record in accuracy.json: activations under "records", NumPy's and
SciPy's functions under "math", and all second derivatives under "second". The exit status is 1 if
an error exceeds its bound.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import fastact as fa
from benchmarks import baselines
from fastact.accuracy.cases import AccuracyCase, build_builtin_cases
from fastact.accuracy.references import MATH, REFERENCES
from fastact.accuracy.sweep import F32, WorstError, find_worst_error, sweep_float32
from fastact.accuracy.ulp import DTYPES
from fastact.costs.textbook import EXPRESSIONS
from fastact_kernels.cpu import decompose
from fastact_kernels.llvm.jit import get_target

RESULTS_PATH = Path(__file__).with_name("accuracy.json")
FLOAT64_SAMPLE_COUNT = 20_000


def sample_every_257th() -> np.ndarray:
    x = np.arange(0, 2**32, 257, dtype=np.uint32).view(F32)
    return x[np.isfinite(x)]


def measure_baselines(case: AccuracyCase) -> Iterator[tuple[str, WorstError]]:
    x = sample_every_257th()
    request = baselines.Request(case.name, "value", [x])
    if case.form == "grad":
        request = baselines.Request(case.name, "backward", [np.ones_like(x), x])
    for library in baselines.BASELINE_MODULES:
        # The last implementation is the library's own function, if it has one.
        for call in list(baselines.create_implementations(library, request))[-1:]:
            baseline = case._replace(run=lambda _, call=call: baselines.convert_to_float64(call()))
            yield library, find_worst_error(baseline, x)


def measure_part(part: str, case: AccuracyCase) -> Iterator[tuple[str, np.dtype, str, WorstError]]:
    """Yield (library, dtype, description of the inputs, worst error)."""
    if part == "all":
        yield "fastact", F32, "all", sweep_float32(case)
    if part == "sampled":
        yield "fastact", F32, "every 257th", find_worst_error(case, sample_every_257th())
    if part == "baselines" and case.name in EXPRESSIONS and case.form in ("value", "grad"):
        for library, worst in measure_baselines(case):
            yield library, F32, "every 257th", worst
    for dtype in {"all": DTYPES[:2], "16-bit": DTYPES[:2], "float64": DTYPES[3:]}.get(part, []):
        inputs = f"{FLOAT64_SAMPLE_COUNT} samples" if part == "float64" else "all"
        worst = find_worst_error(case, *case.generate_inputs(dtype, FLOAT64_SAMPLE_COUNT))
        yield "fastact", dtype, inputs, worst


def format_records(records: list[dict]) -> str:
    """Sort the records, one per line. A later measurement replaces an earlier one."""
    unique = {tuple(v for k, v in r.items() if k not in ("ulp", "x")): r for r in records}
    return ",\n".join(json.dumps(unique[key]) for key in sorted(unique))


def save_record(record: dict) -> None:
    groups = json.loads(RESULTS_PATH.read_text("utf-8")) if RESULTS_PATH.exists() else {}
    group = "math" if record["name"] in MATH else "records"
    groups.setdefault("second" if record["form"] == "grad.grad" else group, []).append(record)
    text = ", ".join(f'"{name}": [\n{format_records(group)}\n]' for name, group in groups.items())
    RESULTS_PATH.write_text(f"{{{text}}}\n", "utf-8")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--parts", default="all,float64,baselines")
    parser.add_argument("--functions", default=",".join(REFERENCES | MATH))
    parser.add_argument("--forms", help="such as value,grad or grad.grad; the default is all")
    parser.add_argument("--without-tables", action="store_true", help="disable lookup tables")
    arguments, has_failed = parser.parse_args(), False
    parts = arguments.parts.split(",")
    if unknown := set(parts) - {"all", "16-bit", "float64", "sampled", "baselines"}:
        parser.error(f"--parts has unknown values {sorted(unknown)}; see --help")
    target = get_target().instruction_set
    if arguments.without_tables:
        decompose.USE_TABLES = False
        target += " without tables"
    fa.set_num_threads(1)
    np.seterr(all="ignore")
    cases = [case for name in arguments.functions.split(",") for case in build_builtin_cases(name)]
    if arguments.forms:
        cases = [case for case in cases if case.form in arguments.forms.split(",")]
        if not cases:
            parser.error(f"--forms {arguments.forms} selects nothing; see --help")
    for part in parts:
        for case in cases:
            for library, dtype, inputs, (error, (x,), _, _) in measure_part(part, case):
                record = {"library": library, "name": case.name, "form": case.form}
                record |= {"dtype": dtype.name, "inputs": inputs, "instruction_set": target}
                # JSON has no infinity, so an unexpected NaN is recorded as null.
                save_record(record | {"ulp": round(error, 3) if error < np.inf else None, "x": x})
                fails = library == "fastact" and error > case.get_ulp_bound(dtype)
                has_failed |= fails
                print(*record.values(), f"{error:.4g} ULP at {x!r}", "BROKEN" * fails, flush=True)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
