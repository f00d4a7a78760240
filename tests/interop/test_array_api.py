"""Arrays of the array API standard keep their type and device. JAX is tested if installed."""

import array_api_strict as strict
import numpy as np
import pytest

import fastact as fa

from ..support import as_tuple, assert_same_bits, random_normal

X, DY = random_normal((3, 8)), random_normal((3, 8), seed=1)
WEIGHT = random_normal(8, seed=2)
OTHER_DEVICE = strict.Device("device1")


@fa.fuse
def scale_twice(x, weight):
    return x * weight, x * weight * 2


# Each takes the function that converts an array.
CALLS = {
    "value": lambda convert: fa.relu(convert(X)),
    "grad": lambda convert: fa.relu.grad(convert(X)),
    "value_and_grad": lambda convert: fa.relu.value_and_grad(x=convert(X)),
    "backward": lambda convert: fa.relu.backward(convert(DY), convert(X)),
    "backward_from_output": lambda convert: fa.relu.backward_from_output(convert(DY), convert(X)),
    "transposed": lambda convert: fa.relu(convert(X).T),
    "reversed": lambda convert: fa.relu(convert(X)[::-1, ::2]),
    "empty": lambda convert: fa.relu(convert(X[:0])),
    "0-d": lambda convert: fa.relu(convert(np.array(1.5, np.float32))),
    "0-d parameter": lambda convert: fa.linear(convert(X), convert(np.array(1.5, np.float32))),
    "boolean mask": lambda convert: fa.softmax(convert(X), mask=convert(X > 0)),
    "NumPy weight": lambda convert: scale_twice(convert(X), WEIGHT),
    "tuple dy": lambda convert: scale_twice.backward((convert(DY), DY), X, convert(WEIGHT)),
    "special ufunc": lambda convert: fa.special.expit(convert(X)),
    "special reduction": lambda convert: fa.special.logsumexp(convert(X)),
}


@pytest.fixture(params=["array_api_strict", "jax.numpy"])
def convert(request):
    namespace = pytest.importorskip(request.param)
    device = OTHER_DEVICE if namespace is strict else None
    return lambda array: namespace.asarray(array, device=device)


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_outputs_have_the_type_and_device_of_the_inputs(convert, call):
    template = convert(X)
    for actual, expected in zip(as_tuple(call(convert)), as_tuple(call(np.asarray)), strict=True):
        assert (type(actual), actual.device) == (type(template), template.device)
        assert_same_bits(np.from_dlpack(actual), expected)


def test_numpy_out_is_returned_as_it_is():
    out = np.empty_like(X)
    first, second = scale_twice(strict.asarray(X), WEIGHT, out=(out, None))
    assert first is out and type(second) is type(strict.asarray(X))
    assert_same_bits(out, X * WEIGHT)


def test_array_api_out_is_rejected(convert):
    with pytest.raises(TypeError, match=r"relu: out must not be .* Omit out"):
        fa.relu(X, out=convert(X.copy()))


def test_mixed_devices_are_rejected():
    with pytest.raises(TypeError, match=r"share one library and device.*device1.*CPU_DEVICE"):
        fa.relu.backward(strict.asarray(DY, device=OTHER_DEVICE), strict.asarray(X))


def test_unsupported_device_type_is_rejected(monkeypatch):
    x = strict.asarray(X)
    monkeypatch.setattr(type(x), "__dlpack_device__", lambda self: (8, 0))  # Metal
    with pytest.raises(TypeError, match=r"relu: cannot read x.*device type 8"):
        fa.relu(x)


def test_ndarray_subclass_is_not_treated_as_an_array_api_type():
    assert type(fa.relu(X.view(type("Subclass", (np.ndarray,), {})))) is np.ndarray


def test_jax_bfloat16():
    jnp = pytest.importorskip("jax.numpy")
    x = jnp.asarray(X, jnp.bfloat16)
    assert_same_bits(fa.relu(x), jnp.maximum(x, 0))


@pytest.mark.parametrize("transformation", ["jit", "grad", "vmap"])
def test_jax_tracer_is_rejected_by_name(transformation):
    jax = pytest.importorskip("jax")
    with pytest.raises(TypeError, match=r"relu: x is a JAX tracer \(\w+Tracer\).*pure_callback"):
        getattr(jax, transformation)(lambda x: fa.relu(x).sum())(jax.numpy.asarray(X))


def test_jax_pure_callback():
    jax = pytest.importorskip("jax")
    compiled = jax.jit(lambda x: jax.pure_callback(fa.relu, jax.typeof(x), x))
    assert_same_bits(compiled(X), np.maximum(X, 0))
