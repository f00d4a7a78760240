"""A user program that tests/frontend/test_docstrings_and_stubs.py type-checks and runs.

Each `type: ignore` marks an error that the checker must report: an unused ignore is an error too.
"""

# mypy: allow-untyped-defs, allow-untyped-calls, disable-error-code="no-any-return"
# pyright: reportUnnecessaryTypeIgnoreComment=true

from collections.abc import Callable
from typing import Any, assert_type

import numpy as np
from numpy.typing import NDArray

import fastact as fa
from fastact import special

Array = NDArray[Any]
Float32Array = NDArray[np.float32]


@fa.fuse
def telu(x, gain=1.0):
    return gain * x * np.tanh(np.exp(x))


@fa.fuse
def biased(x: Array, bias: Array, gain: float = 1.0, exact: bool = True) -> Array:
    return gain * fa.gelu(x + bias, "none" if exact else "tanh")


@fa.fuse
def both(a: Array, b: Array) -> tuple[Array, Array]:
    return a + b, a * b


def check_array_results(x: Float32Array, any_dtype: Array, labels: NDArray[np.int64]) -> None:
    assert_type(fa.gelu(x), Float32Array)
    assert_type(fa.gelu(any_dtype), Array)
    assert_type(fa.gelu(labels), Array)
    assert_type(fa.elu(x=x, alpha=np.float32(2), out=x), Float32Array)
    assert_type(fa.elu.grad(x, 2), Float32Array)
    assert_type(fa.elu.grad.grad(x, alpha=2), Float32Array)
    assert_type(telu.grad.grad(x, gain=2.0), Array)
    assert_type(fa.elu.value_and_grad(x, alpha=2.0), tuple[Float32Array, Float32Array])
    assert_type(fa.elu.backward(x, x), Float32Array)
    assert_type(fa.elu.backward(1.0, x), Float32Array)
    assert_type(fa.elu.backward_from_output(dy=x, y=x), Float32Array)
    assert_type(fa.softmax(x, dim=0, mask=x > 0, scale=0.5), Float32Array)
    assert_type(fa.softmax(x, (0, 1)), Float32Array)
    assert_type(fa.logsumexp(x), Array)
    assert_type(fa.swiglu(x, x), Float32Array)
    assert_type(fa.swiglu.backward(x, x, x), tuple[Float32Array, Float32Array])
    assert_type(fa.prelu.backward(x, x, [0.5]), tuple[Array, Array])
    assert_type(fa.swish.backward(x, x, x, wrt="beta"), Array)
    assert_type(fa.swish.backward(x, x, x, wrt=("x", "beta")), tuple[Array, ...])
    assert_type(fa.softmax_cross_entropy.value_and_grad(x, labels), tuple[Array, Array])
    assert_type(special.expit(x, where=True), Array)
    assert_type(special.softplus(x, out=x), Array)
    assert_type(special.softmax(x, axis=0), Float32Array)
    assert_type(special.logsumexp(x, 0), Array)

    assert_type(telu(x), Array)
    assert_type(telu(any_dtype, gain=2.0), Array)
    assert_type(telu(x, gain=2.0, out=x), Array)
    assert_type(telu.grad(x, gain=2.0), Array)
    assert_type(telu.value_and_grad(x), tuple[Array, Array])
    assert_type(biased(x, x, exact=False), Array)
    assert_type(biased.backward(x, x, x, gain=2.0, wrt="gain"), Array)
    assert_type(biased.backward(x, x, x, wrt=("x", "bias")), tuple[Array, ...])
    assert_type(both(x, x), tuple[Array, ...])


def check_other_data_types(
    x: Float32Array, masked: np.ma.MaskedArray[Any, Any], frame: Any
) -> None:
    """`frame` is a DataFrame, which has no type stubs."""
    float(fa.gelu(1.0) + fa.gelu(np.float32(1)) + fa.gelu([1, 2]).sum() + special.erf(1))
    print(fa.softmax(masked).mask, fa.logsumexp(masked).mask, telu(masked).mask)
    print(fa.softmax(frame, axis="index").loc, fa.logsumexp(frame).loc, telu(frame).loc)
    print(fa.swish.backward(frame, frame, wrt="x").loc, special.expit(frame).loc)
    fa.swiglu([1, 2], 3.0)
    fa.softmax(x, np.int64(0), causal=np.False_)
    fa.gelu.value_and_grad(x, approximate=True, out=(x, x.copy()))
    fa.swish.backward(x, x, wrt=["x", "beta"])
    telu(1.0, gain=x)
    telu.backward(x, x, gain=x)
    telu(x=x)
    biased([1.0], 2.0)
    dx, dbias = biased.backward(x, x, x, gain=2.0)
    biased.backward(x, x, bias=x, out=(dx, dbias))
    for function in {"gelu": fa.gelu, "elu": fa.elu}.values():
        function.grad(x)
    callbacks: list[Callable[[Array], Array]] = [fa.relu, fa.softmax, telu, special.expit]
    print(callbacks, fa.get("gelu_new").grad(x), fa.gelu.__name__, telu.__wrapped__)


def make_invalid_calls(x: Float32Array) -> None:
    fa.softmax(x, axsi=0)  # type: ignore
    fa.softmax([1.0], axsi=0)  # type: ignore
    fa.softmax.backward(x, x, casual=True)  # type: ignore
    fa.softmax.grad(x)  # type: ignore
    fa.elu.grad(x, alfa=2.0)  # type: ignore
    fa.elu.backward(x)  # type: ignore
    fa.elu.backward(x, x, wrt="alpha")  # type: ignore
    fa.elu(x, alpha="2")  # type: ignore
    fa.gelu(x, approximate="tahn")  # type: ignore
    fa.gelu(x).shpe  # type: ignore  # noqa: B018
    special.expit(x, wher=True)  # type: ignore
    special.softmax(x, axsi=0)  # type: ignore
    telu(x, gian=2.0)  # type: ignore
    telu.grad(x, gian=2.0)  # type: ignore
    telu.backward(x, x, wtr="gain")  # type: ignore
    biased(x, bais=x)  # type: ignore
    biased.backward(x, x, bais=x)  # type: ignore
    biased(x, x, exat=False)  # type: ignore
    biased.backward(x, x, x, gian=2.0)  # type: ignore
