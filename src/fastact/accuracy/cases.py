"""The accuracy cases of an elementwise function: one for each output and each derivative."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastact_kernels.ir.autodiff import compute_second_derivative, compute_vjp
from fastact_kernels.ir.graph import Node
from fastact_kernels.ir.ops import Op

from .._frontend.definition import Role, Trace
from . import ulp
from .bodies import NoReferenceError, build_reference
from .functions import get_function_under_test
from .references import ALL_REFERENCES, GATES
from .ulp import Array, DType, Expected

TYPICAL_INPUT_LIMIT = 20  # the magnitude of the inputs that occur in a network


class AccuracyCase(NamedTuple):
    name: str  # the key in `ALL_REFERENCES` or `GATES`; empty for a user's function
    form: str  # the label of the measured result, such as "value", "grad" or "grad in gate"
    run: Callable[..., Array]  # computes that result from the input arrays
    expected: Callable[..., Expected]  # computes its reference from the same arrays
    bound: str | None = None  # a key of `ULP_BOUNDS`; a user's function has no bound
    arguments: tuple[str, ...] = ("x",)

    def get_ulp_bound(self, dtype: DType) -> float | None:
        return ulp.get_ulp_bound(self.bound, dtype) if self.bound else None

    def generate_inputs(self, dtype: DType, count: int, typical_only: bool = False) -> list[Array]:
        """Return `sample_inputs` for the first argument, and permutations of it for the others."""
        x, rng = ulp.sample_inputs(dtype, count, seed=1), np.random.default_rng(2)
        if self.name in ALL_REFERENCES and dtype.itemsize == 8:  # mpmath would return a complex
            x = ulp.restrict_to_domain(ALL_REFERENCES[self.name].domain, x)
        if not self.bound and dtype.itemsize == 8:
            x = x + 0.0  # mpmath has no −0
        if typical_only:
            x = x[abs(x.astype(float)) <= TYPICAL_INPUT_LIMIT]
        if self.name in GATES:  # the bounds require a product of normal numbers
            up = rng.choice([-1, 1], x.size) * 2 ** rng.uniform(-7, 7, x.size)
            return [x, up.astype(dtype)]
        return [x, *(rng.permutation(x) for _ in self.arguments[1:])]


def _trace_with_defaults(function: Any) -> Trace:
    parameters = function.schema.signature.parameters
    trace: Trace = function.schema.trace({n: p.default for n, p in parameters.items()}).trace
    return trace


def _compute_expected(name: str, form: str, x: Array) -> Expected:
    return ulp.compute_expected(name, form, x, x.dtype)


def _select_output(function: Callable[..., Any], index: int, *arrays: Array) -> Array:
    outputs = function(*arrays)
    return outputs[index] if isinstance(outputs, tuple) else outputs


def _run_backward(function: Any, tuple_length: int, *arrays: Array) -> Any:
    """Use a grad_output of ones. `tuple_length` is 0 if `function` returns a single array."""
    ones = np.ones_like(arrays[0])
    return function.backward((ones,) * tuple_length or ones, *arrays)


def _generate_activation_cases(name: str) -> Iterator[AccuracyCase]:
    function, forms = get_function_under_test(name), ("value", "grad")
    for form, run in zip(forms, (function, function.grad), strict=True):
        yield AccuracyCase(name, form, run, partial(_compute_expected, name, form), form)
    expected = partial(_compute_expected, name, "grad.grad")
    yield AccuracyCase(name, "grad.grad", function.grad.grad, expected, "grad.grad")
    (output,) = _trace_with_defaults(function).results
    if output.op is Op.CALL and output.payload[0].value_and_derivative:
        for index, form in enumerate(forms):
            run = partial(_select_output, function.value_and_grad, index)
            expected = partial(_compute_expected, name, form)
            yield AccuracyCase(name, f"joint {form}", run, expected, form)


def _generate_gated_cases(name: str) -> Iterator[AccuracyCase]:
    function, arguments = get_function_under_test(name), ("gate", "up")

    def compute_product(form: str, times_up: bool, gate: Array, up: Array) -> Expected:
        return _compute_expected(GATES[name], form, gate).scale_by(up if times_up else 1)

    value = partial(compute_product, "value", True)
    yield AccuracyCase(name, "value", function, value, "gated", arguments)
    gradients = partial(compute_product, "grad", True), partial(compute_product, "value", False)
    for index, (argument, expected) in enumerate(zip(arguments, gradients, strict=True)):
        run = partial(_select_output, partial(_run_backward, function, 0), index)
        yield AccuracyCase(name, f"grad in {argument}", run, expected, "gated_backward", arguments)


def build_builtin_cases(name: str) -> list[AccuracyCase]:
    if name in GATES:
        return list(_generate_gated_cases(name))
    if name not in ALL_REFERENCES:
        raise NoReferenceError("only activations of one array and gated activations are supported")
    return list(_generate_activation_cases(name))


def build_fused_cases(function: Any) -> list[AccuracyCase]:
    """Parameters and options keep their defaults. Only tolerance exception 1 applies."""
    definition, trace = function.schema.definition, _trace_with_defaults(function)
    if trace.has_reduction_axes:
        raise NoReferenceError("it has a reduction, and only elementwise functions are supported")
    if trace.shape_spec.patterns:
        raise NoReferenceError("it depends on shapes, and only elementwise functions are supported")
    data = definition.get_names_with_role(Role.DATA)
    weights = definition.get_names_with_role(Role.WEIGHT)
    parameters = [name for name in weights if name not in definition.optional_names]
    defaults = [definition.signature.parameters[name].default for name in parameters]
    inputs = [trace.graph.input(name) for name in data + parameters]

    def build_case(form: str, run: Callable[..., Any], index: int, output: Node) -> AccuracyCase:
        reference = build_reference(output, inputs)

        def expected(x: Array, *others: Array) -> Expected:
            named = {f"input{k}": value for k, value in enumerate([*others, *defaults])}
            value = ulp.evaluate_reference(reference, x, x.dtype, named)
            return Expected(value, abs(value), np.zeros_like(value))

        run = partial(_select_output, run, index)
        return AccuracyCase("", form, run, expected, arguments=tuple(data))

    cases = [
        build_case(f"value {k + 1}" if trace.is_tuple else "value", function, k, output)
        for k, output in enumerate(trace.results)
    ]
    ones = [trace.graph.constant(1)] * len(trace.results)
    try:
        gradients = compute_vjp(trace.results, ones, inputs[: len(data)], zero_absorbing=True)
    except NotImplementedError:  # the body calls a `.grad.grad`, which has no derivative
        return cases
    if len(data) == 1 and not trace.is_tuple:
        cases.append(build_case("grad", function.grad, 0, gradients[0]))
        # The body may call a `.grad`, or an op whose second derivative has no reference.
        with suppress(NotImplementedError, NoReferenceError):
            second = compute_second_derivative(trace.results[0], inputs[0], zero_absorbing=True)
            cases.append(build_case("grad.grad", function.grad.grad, 0, second))
        return cases
    backward = partial(_run_backward, function, len(ones) * trace.is_tuple)
    cases += [build_case(f"grad in {n}", backward, k, gradients[k]) for k, n in enumerate(data)]
    return cases
