"""The baselines for `fa.fuse`: jax.jit, torch.compile and numexpr, each on the example's own body.

The body runs with `np` and `fa` replaced by a namespace of that library's functions. A backward
pass starts from the inputs and returns only the gradients, so a compiler may eliminate the rest of
the forward pass. The examples use `max` only to shift a softmax, so it is excluded from
differentiation, as in these libraries' own softmax.
"""

import re
from collections.abc import Iterator
from functools import partial, reduce
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numexpr
import numpy as np
import torch
from torch.nn import functional

from ..fused_examples import FusedExample
from . import Call, flatten_outputs
from .with_torch import convert_to_tensor

Arrays = list[np.ndarray]
NUMPY_NAMES = ("abs", "clip", "concatenate", "exp", "expm1", "round", "sin", "sqrt", "tanh")

jax.config.update("jax_enable_x64", True)
JAX = SimpleNamespace(
    **{name: getattr(jnp, name) for name in (*NUMPY_NAMES, "sum", "mean", "var")},
    **{name: getattr(jnp, name) for name in ("heaviside", "maximum", "polyval", "split")},
    **{name: getattr(jax.nn, name) for name in ("sigmoid", "silu", "softplus", "softmax")},
    gelu=partial(jax.nn.gelu, approximate=False),
    max=lambda x, **options: jax.lax.stop_gradient(jnp.max(x, **options)),
    stop_gradient=jax.lax.stop_gradient,
)
TORCH = SimpleNamespace(
    **{name: getattr(torch, name) for name in (*NUMPY_NAMES, "sigmoid")},
    **{name: getattr(functional, name) for name in ("silu", "softplus", "gelu")},
    softmax=lambda x: torch.softmax(x, -1),
    sum=lambda x, axis, keepdims: x.sum(axis, keepdims),
    mean=lambda x, axis, keepdims: x.mean(axis, keepdims),
    var=lambda x, axis, keepdims: x.var(axis, correction=0, keepdim=keepdims),
    max=lambda x, axis, keepdims: x.detach().amax(axis, keepdims),
    maximum=lambda a, b: torch.maximum(a, b) if isinstance(b, torch.Tensor) else a.clamp(min=b),
    heaviside=lambda x, at_zero: torch.where(x == 0, at_zero, (x > 0).to(x.dtype)),
    polyval=lambda coefficients, x: reduce(lambda y, c: y * x + c, coefficients.unbind()),
    split=lambda x, count, axis: x.chunk(count, axis),
    stop_gradient=torch.detach,
)


def _create_pass(body: Any, vjp: Any, wrt_count: int, is_backward: bool) -> Any:
    """Return f(inputs, grad_outputs). Backward differentiates the first `wrt_count` inputs."""

    def forward(inputs, grad_outputs):
        return body(*inputs)

    def backward(inputs, grad_outputs):
        _, compute_vjp = vjp(
            lambda *primals: body(*primals, *inputs[wrt_count:]), *inputs[:wrt_count]
        )
        return compute_vjp(tuple(grad_outputs) if len(grad_outputs) > 1 else grad_outputs[0])

    return backward if is_backward else forward


def create_jax_calls(example: FusedExample, inputs: Arrays, grad_outputs: Arrays) -> Iterator[Call]:
    body, dtype = example.rebind_body(JAX), inputs[0].dtype

    def run_in_float32(*arrays):
        results = body(*(array.astype(jnp.float32) for array in arrays))
        return jax.tree.map(lambda result: result.astype(dtype), results)

    arguments = jax.tree.map(jnp.asarray, (inputs, grad_outputs))
    for function in (body, run_in_float32) if dtype.itemsize == 2 else (body,):
        compiled = jax.jit(_create_pass(function, jax.vjp, len(example.wrt), bool(grad_outputs)))
        yield lambda compiled=compiled: jax.block_until_ready(compiled(*arguments))


def create_torch_calls(
    example: FusedExample, inputs: Arrays, grad_outputs: Arrays
) -> Iterator[Call]:
    torch.compiler.reset()  # otherwise Dynamo reaches its recompile limit
    body = example.rebind_body(TORCH)
    function = _create_pass(body, torch.func.vjp, len(example.wrt), bool(grad_outputs))
    compiled = torch.compile(function, fullgraph=True, dynamic=False)
    tensors = (list(map(convert_to_tensor, arrays)) for arrays in (inputs, grad_outputs))
    yield partial(compiled, *tensors)


def _define_operator(template: str):
    return lambda *operands: Expression(template.format(*map(Expression.format_operand, operands)))


class Expression:
    """A numexpr source string. Running a body on these, with the class as `np`, translates it."""

    def __init__(self, text: str) -> None:
        self.text = text

    @staticmethod
    def format_operand(operand: Any) -> str:
        """Mark a float with braces, to become a variable: a literal would promote to float64."""
        if isinstance(operand, Expression):
            return operand.text
        return f"{{{operand.hex()}}}" if isinstance(operand, float) else f"({operand})"

    __add__ = __radd__ = _define_operator("({} + {})")
    __mul__ = __rmul__ = _define_operator("({} * {})")
    __sub__, __rsub__ = _define_operator("({} - {})"), _define_operator("({1} - {0})")
    __truediv__, __pow__ = _define_operator("({} / {})"), _define_operator("({} ** {})")
    exp, expm1, sin, sqrt, tanh = (
        _define_operator(name + "({})") for name in ("exp", "expm1", "sin", "sqrt", "tanh")
    )
    sigmoid, softplus = _define_operator("(1 / (1 + exp(-{})))"), _define_operator("log1p(exp({}))")

    @staticmethod
    def clip(x, low, high):
        """numexpr's `minimum` and `maximum` would promote float32 to float64."""
        at_least_low = x if low is None else _define_operator("where({0} < {1}, {1}, {0})")(x, low)
        return _define_operator("where({0} > {1}, {1}, {2})")(x, high, at_least_low)


def create_numexpr_calls(
    example: FusedExample, inputs: Arrays, grad_outputs: Arrays
) -> Iterator[Call]:
    """numexpr has no derivatives, 16-bit floats, erf, indexing, or reductions inside a formula."""
    if example.shapes:  # the published examples
        return
    dtype, functions = inputs[0].dtype, set(example.body.__code__.co_names)
    if grad_outputs or dtype.itemsize == 2 or not functions <= {"np", "fa", *vars(Expression)}:
        return
    # Not the parameters' names, since `cos` and `sin` are numexpr functions.
    variables = {f"array_{index}": array for index, array in enumerate(inputs)}

    def bind_constant(number: re.Match) -> str:
        name = f"number_{number[1].encode().hex()}"
        variables[name] = dtype.type(float.fromhex(number[1]))
        return name

    results = example.rebind_body(Expression)(*map(Expression, variables))
    texts = [
        re.sub(r"\{(.*?)\}", bind_constant, output.text) for output in flatten_outputs(results)
    ]
    # If one output is a subexpression of another, evaluate it first and reuse it.
    steps: dict[str, str] = {}
    for k in sorted(range(len(texts)), key=lambda k: len(texts[k])):
        text = texts[k]
        for name, earlier in steps.items():
            text = text.replace(earlier, name)
        steps[f"result_{k}"] = text

    def evaluate():
        scope = dict(variables)
        for name, text in steps.items():
            scope[name] = numexpr.evaluate(text, scope)
        return tuple(scope[name] for name in sorted(steps))

    yield evaluate


COMPILERS = {
    "jax.jit": create_jax_calls,
    "torch.compile": create_torch_calls,
    "numexpr": create_numexpr_calls,
}
