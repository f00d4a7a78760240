"""Measure the worst error in ULP of a function and its derivatives. Exit 1: out of bounds."""

from __future__ import annotations

import math
from argparse import ArgumentParser, Namespace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from .._files import UserError
from ..costs.calls import lookup_dtype
from ..costs.render import Table
from . import options, output

if TYPE_CHECKING:
    from ..accuracy.cases import AccuracyCase
    from ..accuracy.sweep import WorstError

SAMPLE_COUNTS = {"float64": 4000, "float32": 2**20}  # the float64 reference, mpmath, is slow
_ROUND_TRIP_DIGITS = {2: 5, 4: 9, 8: 17}  # by itemsize


def add_arguments(parser: ArgumentParser) -> None:
    help_text = f"{options.FUNCTION_HELP}; or a NumPy function such as np.exp"
    parser.add_argument("name", metavar="NAME", help=help_text)
    options.add_dtype(parser)
    help_text = "test every float32 input instead of a sample"
    parser.add_argument("--exhaustive", action="store_true", help=help_text)
    options.add_format(parser)


def _build_cases(name: str) -> list[AccuracyCase]:
    if missing := [module for module in ("scipy", "mpmath", "ml_dtypes") if not find_spec(module)]:
        raise UserError(f'accuracy needs {", ".join(missing)}: pip install "fastact[accuracy]"')
    from ..accuracy import bodies, cases, references

    try:
        if name in references.MATH:
            return cases.build_builtin_cases(name)
        function = options.load_function(name, forms=["forward"])
        if not hasattr(function, "schema"):
            raise bodies.NoReferenceError("pass a built-in, fused or plain NumPy function")
        if function.schema.definition.is_builtin:
            return cases.build_builtin_cases(function.name)
        return cases.build_fused_cases(function)
    except bodies.NoReferenceError as error:
        raise UserError(f"cannot measure the accuracy of {name}: {error}") from None


def _format_row(case: AccuracyCase, label: str, worst: WorstError, dtype: Any) -> list[str]:
    def format_value(value: float) -> str:
        return f"{value:.{_ROUND_TRIP_DIGITS[dtype.itemsize]}g}"

    error, bound = worst.error, case.get_ulp_bound(dtype)
    error_cell = "NaN" if math.isinf(error) else f"{error:.2f}" if error < 1000 else f"{error:.2g}"
    bound_cells = [] if bound is None else [f"{bound:g}" + " BROKEN" * (error > bound)]
    inputs = ", ".join(map(format_value, worst.inputs))
    value_cells = [inputs, format_value(worst.actual), format_value(worst.expected)]
    return [label, error_cell, *bound_cells, *(value_cells if error else [""] * 3)]


def _describe_reference(case: AccuracyCase, dtype: Any) -> str:
    precision = "mpmath at 120 bits" if dtype.itemsize == 8 else "float64"
    if case.bound:
        return f"a reference in {precision}, apart from the documented tolerance exceptions."
    return (
        f"the same steps in {precision}, which may cancel too.\n"
        "A large error means that a step cancels or overflows, or that the result crosses zero."
    )


def run_command(arguments: Namespace) -> int:
    cases, dtype = _build_cases(arguments.name), lookup_dtype(arguments.dtype)
    from fastact_kernels.llvm.jit import get_target

    from ..accuracy import sweep
    from ..accuracy.cases import TYPICAL_INPUT_LIMIT

    first, sample_count = cases[0], SAMPLE_COUNTS.get(dtype.name, 0)
    signature, is_unary = ", ".join(first.arguments), len(first.arguments) == 1
    if arguments.exhaustive and (dtype.itemsize == 8 or not is_unary):
        raise UserError(
            "--exhaustive needs a function of one array and a dtype of up to 32 bits, "
            f"got {arguments.name}({signature}) in {dtype.name}; remove it to test a sample"
        )
    inputs, rows, exceeds_bound = first.generate_inputs(dtype, sample_count), [], False
    with output.show_progress(len(cases)) as advance:
        for case in cases:
            if arguments.exhaustive and dtype.itemsize == 4:
                worst = sweep.sweep_float32(case, advance)
            else:
                worst = sweep.find_worst_error(case, *inputs)
                advance(1)
            exceeds_bound |= worst.error > (case.get_ulp_bound(dtype) or math.inf)
            rows.append(_format_row(case, case.form, worst, dtype))
            if not case.bound:  # an overflow at a huge input would hide the error at typical ones
                typical_inputs = case.generate_inputs(dtype, sample_count, typical_only=True)
                worst = sweep.find_worst_error(case, *typical_inputs)
                label = f"  sampled within ±{TYPICAL_INPUT_LIMIT}"
                rows.append(_format_row(case, label, worst, dtype))
    is_exhaustive = (arguments.exhaustive or dtype.itemsize == 2) and is_unary
    note = "Every finite input" if is_exhaustive else f"{len(inputs[0]):,} inputs"
    note += f", against {_describe_reference(first, dtype)}"
    header = ["", "ULP", *["bound"] * bool(first.bound), f"at {signature}", "result", "reference"]
    title = f"{arguments.name}: worst error in {dtype.name}, on {get_target().instruction_set}"
    output.print_tables([Table(title, header, rows, note)], arguments.format)
    return int(exceeds_bound)
