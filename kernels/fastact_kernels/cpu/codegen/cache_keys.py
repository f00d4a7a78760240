"""Describe decomposed graphs as text that is the same in every process, for the kernel cache.

Decomposition has replaced every composite op and callable by primitive operations and constants,
so a key covers a user's own ops, and every setting that selects a decomposition.
"""

import struct
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import numpy as np

from ...ir.graph import Node, toposort
from ...ir.program import Program
from .table_symbols import register_table


class _UnstableValueError(Exception):
    """A value has no description that is valid in another process."""


def _describe_value(value: Any, indices: dict[Node, int]) -> str:
    if value is None or type(value) in (bool, int, str):
        return ascii(value)
    if isinstance(value, float):  # the bits include a NaN's sign and payload
        return f"float:{struct.pack('>d', value).hex()}"
    if isinstance(value, Node):
        return f"node:{indices[value]}"
    if isinstance(value, tuple):
        return f"({','.join(_describe_value(item, indices) for item in value)})"
    if isinstance(value, np.dtype):
        return f"dtype:{value.name}{value.byteorder}"
    if isinstance(value, np.ndarray):
        return f"table:{register_table(value)}"
    raise _UnstableValueError


def compute_graph_key(roots: Sequence[Node], *attributes: Any) -> str | None:
    """Describe `roots` and `attributes`. Return None if a payload has no stable description."""
    order = toposort(roots)
    indices = {node: index for index, node in enumerate(order)}
    try:
        nodes = [
            (node.op.name, _describe_value(node.payload, indices), *map(indices.get, node.args))
            for node in order
        ]
        return f"{nodes}{_describe_value((tuple(roots), attributes), indices)}"
    except _UnstableValueError:
        return None


def compute_program_key(program: Program, *attributes: Any) -> str | None:
    """Describe every field of a decomposed program, and `attributes`."""
    roots = [*(operand.node for operand in program.operands), *program.scalars]
    values = tuple(getattr(program, field.name) for field in fields(program))
    return compute_graph_key(roots, roots[0].graph.precision, values, attributes)
