"""The implementations that the cost table compares fastact with.

They are textbook.py's expressions in plain NumPy and in a scalar loop that calls libm, and a
fastact kernel for tanh from two exponentials.
"""

import ctypes
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from fastact_kernels.cpu.codegen import storage
from fastact_kernels.cpu.codegen.vectors import VectorEmitter
from fastact_kernels.ir import graph
from fastact_kernels.ir.composite import CompositeOp
from fastact_kernels.ir.graph import DOUBLE, SINGLE, Node
from fastact_kernels.ir.ops import Op
from fastact_kernels.llvm.builder import Builder, Int, compile_function
from fastact_kernels.math.restricted import exp_below_limit, get_exp_limit

from .._frontend.definition import Data, Out
from .._ops.registry import define_activation
from . import lookup
from .textbook import EXPRESSIONS, NUMPY_FORWARD_EXPRESSIONS, NumPyNamespace
from .timing import Call

_LIBM_FUNCTIONS = ("exp", "expm1", "log1p", "tanh", "erf")
# The namespace `m` of `EXPRESSIONS`, for graph nodes.
_LIBM_NAMESPACE = SimpleNamespace(
    **{name: partial(graph.apply_op, Op.LIBM_CALL, payload=name) for name in _LIBM_FUNCTIONS},
    where=graph.where,
    maximum=graph.maximum,
    clip=graph.clip,
    copy=lambda x: x,
    full_like=lambda x, value: x.graph.constant(value),
    indicator=lambda condition, like, value=1: graph.where(condition, value, 0),
)


def make_numpy_call(name: str, form: str, inputs: list[Any]) -> Call | None:
    """Return a call of typical NumPy code, temporaries included, or None if there is none."""
    if name in EXPRESSIONS and name != "gelu":  # NumPy has no erf
        return partial(EXPRESSIONS[name][form == "derivative"], NumPyNamespace(np), inputs[0])
    forward = NUMPY_FORWARD_EXPRESSIONS.get(name)
    if lookup.is_user_function(name):
        forward = getattr(lookup.find_function(name), "__wrapped__", None)  # the unfused body
    return partial(forward, *inputs) if forward and form == "forward" else None


class _LibmEmitter(VectorEmitter):
    """Adds calls into the C library, for vectors of one lane."""

    def _emit_op(self, node: Node, *args: Any) -> Any:
        if node.op is Op.LIBM_CALL:
            symbol = node.payload + "f" * (self.itemsize == 4)
            return self.builder.call(symbol, *args, returns=self.float_type)
        return super()._emit_op(node, *args)


def make_libm_call(name: str, form: str, x: Any, out: Any) -> Call | None:
    """Return a call of the scalar loop that textbook costs assume, or None if there is none."""
    if name not in EXPRESSIONS:
        return None

    def emit_loop(builder: Builder, source: Int, destination: Int, byte_count: Int) -> None:
        emitter = _LibmEmitter(builder, DOUBLE if x.itemsize == 8 else SINGLE, 1)
        with builder.for_range(0, byte_count, x.itemsize) as offset:
            value = emitter.to_node(storage.load(emitter, source + offset, x.dtype))
            result = EXPRESSIONS[name][form == "derivative"](_LIBM_NAMESPACE, value)
            storage.store(emitter, destination + offset, emitter.lower(result), x.dtype)
            builder.ir.fence("seq_cst", "singlethread")  # no instruction, but blocks vectorization

    address = compile_function(f"libm_{name}", 3, emit_loop).address
    loop = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(address)
    return partial(loop, x.ctypes.data, out.ctypes.data, x.nbytes)


def _twice_sinh_cosh(x: Node) -> tuple[Node, Node]:
    x = graph.clip(x, -get_exp_limit(x) / 4, get_exp_limit(x) / 4)
    exp_x, exp_minus_x = exp_below_limit(x), exp_below_limit(-x)
    return exp_x - exp_minus_x, exp_x + exp_minus_x


def _tanh(x: Node) -> Node:
    numerator, denominator = _twice_sinh_cosh(x)
    return numerator / denominator


def _tanh_derivative(x: Node) -> Node:
    denominator = _twice_sinh_cosh(x)[1]
    return 4 / (denominator * denominator)


_TANH_TWO_EXP = CompositeOp("tanh_two_exp", _tanh, _tanh_derivative)


@define_activation("(eˣ − e⁻ˣ)/(eˣ + e⁻ˣ)", "4/(eˣ + e⁻ˣ)²", "(−1, 1)", register=False)
def tanh_two_exp(x: Data, *, out: Out = None) -> Node:
    return _TANH_TWO_EXP(x)
