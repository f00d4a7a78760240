"""Evaluate the constraints on a function's scalar parameters, such as `beta > 0`.

Parameters that are passed as arrays are not checked, because that would read their elements.
"""

import operator
import sys
from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any

import numpy as np

from fastact_kernels.ir.graph import LARGEST_FLOAT32, Node, equal
from fastact_kernels.ir.program import DType, get_compute_dtype
from fastact_kernels.runtime.plan import Comparison

from .definition import DerivativeMode, ParameterConstraint
from .schema import OpSchema

_AT_MOST, _AT_LEAST = Comparison.LESS | Comparison.EQUAL, Comparison.GREATER | Comparison.EQUAL


def get_declared_constraints(schema: OpSchema) -> tuple[ParameterConstraint, ...]:
    definition = schema.definition
    if schema.mode is DerivativeMode.BACKWARD_FROM_OUTPUT:
        return definition.constraints + definition.from_output_constraints
    return definition.constraints


def list_parameters(constraint: ParameterConstraint) -> list[str]:
    return [name for name in (constraint.parameter, constraint.other) if isinstance(name, str)]


def list_constraints(
    schema: OpSchema, scalar_names: list[str], dtype: DType
) -> Iterator[ParameterConstraint]:
    """Yield the constraints on the operands in `scalar_names`, for data of this dtype."""
    if schema.definition.is_builtin:  # a fused body may have a use for inf, as in np.clip
        compute_dtype = get_compute_dtype(dtype)
        largest = LARGEST_FLOAT32 if compute_dtype.itemsize == 4 else sys.float_info.max
        message = f"must be finite in {compute_dtype}"
        for name in scalar_names:
            if name in schema.roles and schema.roles[name].is_parameter:
                yield ParameterConstraint(name, _AT_MOST, largest, message)
                yield ParameterConstraint(name, _AT_LEAST, -largest, message)
    for constraint in get_declared_constraints(schema):
        if constraint.parameter in scalar_names:
            yield constraint


def evaluate_constraint(constraint: ParameterConstraint, values: Mapping[str, Any]) -> Any:
    """Return whether it is satisfied: a bool if `values` are numbers, a mask if they are nodes."""
    a, other = values[constraint.parameter], constraint.other
    b = values[other] if isinstance(other, str) else other
    is_equal = equal(a, b) if isinstance(a, Node) else a == b
    outcomes = {Comparison.LESS: a < b, Comparison.EQUAL: is_equal, Comparison.GREATER: a > b}
    return reduce(operator.or_, (outcomes[comparison] for comparison in constraint.allowed))


def check_constraints(schema: OpSchema, scalars: Mapping[str, Any], dtype: DType) -> None:
    """Raise ValueError if a scalar, rounded to the compute dtype, violates a constraint."""
    scalar_type, rounded = get_compute_dtype(dtype).type, {}
    with np.errstate(all="ignore"):
        for name, value in scalars.items():
            try:
                rounded[name] = scalar_type(float(value))
            except OverflowError:
                raise ValueError(f"{schema.name}: {name} must be finite in float64") from None
    for constraint in list_constraints(schema, list(scalars), dtype):
        if not evaluate_constraint(constraint, rounded):
            actual = " and ".join(str(scalars[name]) for name in list_parameters(constraint))
            raise ValueError(
                f"{schema.name}: {constraint.parameter} {constraint.message}, got {actual}"
            )
