"""The functions that autograd derives from another function, by steps that can be serialized.

A step is an attribute's name, such as "backward", or a tuple that starts with one of the constants
below. `Function.origin` records it.
"""

import inspect
from dataclasses import replace
from functools import cache
from typing import Any

from fastact_kernels.ir.graph import Node

from ..._dispatch.function import Function
from ..._dispatch.jvp import get_jvp_function
from ..._frontend.definition import Data, DerivativeMode, Role

JVP = "jvp"  # followed by the arguments that have tangents
IGNORE_RESULTS = "ignore_results"  # followed by the indices of the results that have no dy
DIFFERENTIABLE_FROM_OUTPUT = "differentiable_from_output"


def derive_function(function: Any, step: Any) -> Any:
    if isinstance(step, str):
        return vars(function)[step]
    kind, *arguments = step
    if kind == JVP:
        derived = get_jvp_function(function, tuple(arguments))
    elif kind == IGNORE_RESULTS:
        derived = function.ignore_results(frozenset(arguments))
    else:
        derived = _define_from_output(function)
    derived.origin = function, tuple(step)
    return derived


def list_steps(function: Function[...]) -> tuple[Function[...], list[Any]]:
    """Return the built-in or fused function that `function` is derived from, and the steps."""
    steps: list[Any] = []
    while function.origin:
        function, step = function.origin
        steps.insert(0, step)
    return function, steps


@cache
def _define_from_output(function: Function[...]) -> Function[...]:
    """Return `function.backward_from_output` as a function that has its own `backward`."""
    definition, schema = function.schema.definition, function.backward_from_output.schema
    names = [name for name, role in schema.roles.items() if role.is_operand]

    def body(**arguments: Any) -> Node:
        assert definition.from_output is not None
        operands = (arguments[name] for name in names if schema.roles[name] is not Role.MASK)
        return definition.from_output(*operands)

    annotations = inspect.get_annotations(definition.body)
    parameters = schema.signature.parameters.values()
    annotated = [p.replace(annotation=annotations.get(p.name, Data)) for p in parameters]
    body.__signature__ = inspect.Signature(annotated)  # type: ignore[attr-defined]
    derived = replace(
        definition, name=schema.name, body=body, modes=(DerivativeMode.BACKWARD,), summary=None,
        from_output=None, saves_output=False, autocast_to_float32=(), _traces={},
    )  # fmt: skip
    return Function(derived, __name__)
