"""The public calling convention: names, signatures, scalars, pickling and error messages."""

import inspect
import pickle

import numpy as np
import pytest
import scipy.sparse

import fastact as fa
from fastact._frontend.definition import Data, Out
from fastact._ops.registry import define_activation
from fastact.accuracy.array_references import BUILTIN_REFERENCES
from fastact.accuracy.references import REFERENCES
from fastact_kernels.composites.sigmoidal import TANH

from ..support import assert_same_bits, random_normal

X = random_normal((4, 6))


def test_every_builtin_is_exported():
    unexported = {"gelu_10", "laplace", "sqrt_softplus"}  # available only from `fa.get`
    assert set(fa.names()) == set(BUILTIN_REFERENCES) - unexported
    assert all(fa.get(name) is getattr(fa, name) and name in fa.__all__ for name in fa.names())


def test_only_invertible_activations_have_backward_from_output():
    invertible = {name for name in fa.names() if hasattr(fa.get(name), "backward_from_output")}
    assert invertible == {name for name, r in REFERENCES.items() if r.from_output} | {
        "softmax",
        "log_softmax",
        "sparsemax",
    }


def test_get_accepts_other_libraries_names():
    aliases = {"logistic": fa.sigmoid, "relu2": fa.squared_relu, "hardswish": fa.hard_swish}
    aliases |= {"LeakyReLU": fa.leaky_relu, "hard_silu": fa.hard_swish, "soft_sign": fa.softsign}
    assert {name: fa.get(name) for name in aliases} == aliases
    assert_same_bits(fa.get("gelu_new")(X), fa.gelu(X, True))
    assert_same_bits(fa.get("quick_gelu").backward(X, X), fa.swish.backward(X, X, 1.702))
    with pytest.raises(ValueError, match="did you mean 'sigmoid'"):
        fa.get("sigmod")


def test_arguments_by_position_or_name():
    for _ in range(2):  # the second iteration takes the fast path
        assert_same_bits(fa.elu(X, 2), fa.elu(x=X, alpha=np.float32(2)))
        assert_same_bits(fa.elu.backward(X, -X, 2.0), fa.elu.backward(X, x=-X, alpha=np.array(2)))
        assert_same_bits(fa.softmax.backward(X, -X, 0), fa.softmax.backward(x=-X, dy=X, dim=0))
        assert_same_bits(fa.gelu(X, False), fa.gelu(X))
    assert list(inspect.signature(fa.elu.backward).parameters) == ["dy", "x", "alpha", "out"]


def test_out_may_be_a_tuple_of_none():
    expected = fa.softmax(X, mask=X > 0)
    assert_same_bits(fa.softmax(X, mask=X > 0, out=(None,)), expected)


def test_mutable_parameter_is_read_in_every_call():
    slope = np.array(2.0)
    for slope[()] in (2.0, 3.0):
        assert_same_bits(fa.linear(X, slope), X * np.float32(slope))
        assert_same_bits(fa.softmax(X, scale=slope), fa.softmax(X * np.float32(slope)))


@pytest.mark.platforms
@pytest.mark.parametrize(
    ("x", "expected_type"),
    [
        (1, np.float64),
        (True, np.float64),
        (0.5, np.float64),
        (10**30, np.float64),
        (np.int8(1), np.float64),
    ]
    + [(cls(1), cls) for cls in (np.float16, np.float32)]
    + [(np.array(1, np.float32), np.float32)],
)
def test_scalar_input_returns_numpy_scalar(x, expected_type):
    for f in (fa.sigmoid, fa.softmax, fa.logsumexp) * 2:
        assert type(f(x)) is expected_type


def test_built_in_and_fused_gradients_agree_where_saturation_meets_infinity():
    @define_activation("", "", "", register=False)
    def x_tanh_x(x: Data, *, out: Out = None):
        return x * TANH(x)

    x = np.array([-np.inf, np.inf], np.float32)
    for function in (x_tanh_x, fa.fuse(lambda x: x * np.tanh(x))):
        assert function.grad(x).tolist() == [-1, 1]


def test_list_input_returns_float64():
    assert_same_bits(fa.relu([[-1, 2]]), np.array([[0.0, 2.0]]))


def test_identity_copies_and_keeps_memory_order():
    y = fa.identity(X.T)
    assert not np.shares_memory(X, y) and y.flags.f_contiguous


@pytest.mark.parametrize(
    "f", [fa.gelu, fa.elu.grad, fa.get("gelu_new").backward, fa.softmax.backward]
)
def test_activations_pickle(f):
    assert pickle.loads(pickle.dumps(f)) is f


@pytest.mark.parametrize(
    "x",
    [
        X + 0j,
        X.astype(np.longdouble),
        X.astype(object),
        "1.5",
        None,
        1j,
        scipy.sparse.eye(3),
        X.astype("m8[s]"),
    ],
    ids=lambda x: str(getattr(x, "dtype", x)),
)
@pytest.mark.parametrize("f", [fa.tanh, fa.softmax])
def test_non_real_or_sparse_input_raises(f, x):
    with pytest.raises(TypeError, match=f"{f.name}: x must be a dense array of real numbers"):
        f(x)


@pytest.mark.parametrize("f", [fa.tanh, fa.softmax])
@pytest.mark.parametrize(
    ("out", "error", "message"),
    [
        (np.zeros((2, 4, 6), np.float32), ValueError, r"shape \(4, 6\), got \(2, 4, 6\)"),
        (np.zeros((4, 6)), TypeError, "dtype float32, got float64"),
        (np.frombuffer(bytes(96), np.float32).reshape(4, 6), ValueError, "read-only"),
        ([0.0], TypeError, "an array, got list"),
    ],
)
def test_invalid_out_raises_before_anything_is_written(f, out, error, message):
    f(X, out=np.empty_like(X))  # so that the fast path is tested too
    with pytest.raises(error, match=f"{f.name}: out must .*{message}"):
        f(X, out=out)
    assert not np.any(out)


def test_all_outputs_are_validated_before_any_is_written():
    valid = np.zeros_like(X)
    for out, error in [
        ((valid, valid[:1]), ValueError),
        ((valid, valid), ValueError),
        (valid, TypeError),
    ]:
        with pytest.raises(error, match=r"swiglu\.backward: .*out"):
            fa.swiglu.backward(X, X, X, out=out)
    assert not valid.any()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fa.elu(X, alpha=np.nan), ValueError, "elu: alpha must be finite.*got nan"),
        (lambda: fa.linear(X, 1e300), ValueError, "slope must be finite in float32"),
        (lambda: fa.elu(X, alpha=X), TypeError, "alpha must be a real number, got ndarray"),
        (lambda: fa.elu(X, alpha="1"), TypeError, "alpha must be a real number, got str"),
        (lambda: fa.elu(X, beta=1), TypeError, "elu: .*'beta'"),
        (lambda: fa.elu(X, 1, alpha=1), TypeError, "elu: multiple values"),
        (lambda: fa.relu(X, X), TypeError, "relu: too many positional"),
        (lambda: fa.relu.backward(X), TypeError, "relu.backward: missing .*'x'"),
        (lambda: fa.softplus.grad(X, 0), ValueError, "softplus.grad: beta must be positive, got 0"),
        (lambda: fa.celu(X, 0), ValueError, "celu: alpha must not be 0"),
        (lambda: fa.hard_tanh(X, 2, 1), ValueError, "min_val must not exceed max_val"),
        (lambda: fa.gelu(X, "erf"), ValueError, "gelu: approximate must be .*got 'erf'"),
        (lambda: fa.elu.backward_from_output(X, X, -1), ValueError, "alpha must not be negative"),
        (lambda: fa.swiglu(X, X.T), ValueError, r"gate \(4, 6\) and up \(6, 4\) do not broadcast"),
        (lambda: fa.relu([[1], [1, 2]]), ValueError, "relu: x is not an array"),
        (lambda: fa.softmax(X, 2), ValueError, "softmax: axis 2 is out of bounds"),
        (lambda: fa.softmax(X, (0, -2)), ValueError, "must not repeat"),
        (lambda: fa.softmax(X, 1.5), TypeError, "axis must be an integer"),
        (lambda: fa.softmax(X, axis=0, dim=0), TypeError, "axis or dim"),
        (lambda: fa.softmax(X, scale=np.inf), ValueError, "scale must be finite"),
        (lambda: fa.softmax(X, mask=np.ones(6, int)), TypeError, "mask must be boolean"),
        (lambda: fa.softmax(X, mask=np.ones((2, 4, 6), bool)), ValueError, "mask must broadcast"),
        (lambda: fa.softmax(X[0], causal=True), ValueError, "causal needs"),
        (lambda: fa.logsumexp.backward(X, X), ValueError, r"dy must broadcast to shape \(4,\)"),
        (lambda: fa.maxout(X, 4), ValueError, "pieces must divide.*pieces=4.*length 6"),
        (lambda: fa.maxout(X, 0), ValueError, "pieces must be from 1"),
        (lambda: fa.glu(X[:, :5]), ValueError, "glu: the axis must have an even length"),
        (lambda: fa.prelu(X, np.ones(4)), ValueError, r"prelu: .*weight \(4,\)"),
        (lambda: fa.prelu(X, np.inf), ValueError, "weight must be finite"),
        (lambda: fa.set_num_threads(0), ValueError, "from 1 to"),
        (lambda: fa.set_num_threads(1.5), TypeError, "an integer"),
    ],
)
def test_error_message_names_the_invalid_argument(call, error, message):
    with pytest.raises(error, match=message):
        call()
