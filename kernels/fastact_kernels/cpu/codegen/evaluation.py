"""Evaluate an IR function on a NumPy array in float64. Look-up tables are filled this way."""

import ctypes
import hashlib
from collections.abc import Callable

import numpy as np

from ...ir.graph import DOUBLE, Graph, Node
from ...llvm import cache
from ...llvm.builder import WORD_BYTES, Builder, Int, compile_function
from ...llvm.jit import qualify_key
from .cache_keys import compute_graph_key
from .table_symbols import Table
from .vectors import VectorEmitter

UnaryFunction = Callable[[Node], Node]


def _evaluate_in_place(argument: Node, result: Node, values: Table) -> None:
    def emit_body(builder: Builder, start: Int, stop: Int) -> None:
        scalars = VectorEmitter(builder, DOUBLE, 1)
        with builder.for_range(start, stop, WORD_BYTES) as address:
            element = builder.load(address, scalars.float_type).value
            builder.store(address, scalars.lower(result, {argument: element}))

    compiled = compile_function("table", 2, emit_body, is_permanent=False)
    apply_in_place = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(compiled.address)
    apply_in_place(values.ctypes.data, values.ctypes.data + values.nbytes)


def evaluate_float64(function: UnaryFunction, x: Table) -> Table:
    """Return `function(x)`, which is cached on disk. Call it in the default floating-point mode."""
    values, argument = np.array(x, np.float64, order="C"), Graph(DOUBLE).input("x")
    result = function(argument)
    key = compute_graph_key([argument, result], "table", hashlib.sha256(values.data).hexdigest())
    if key and (entry := cache.read_entry(qualify_key(key))) is not None:
        return np.frombuffer(entry, np.float64).reshape(values.shape).copy()
    _evaluate_in_place(argument, result, values)
    if key:
        cache.write_entry(qualify_key(key), values.tobytes())
    return values
