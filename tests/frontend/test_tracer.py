"""Every operation on a tracer either matches NumPy on the real arguments or raises TypeError."""

import copy
import itertools
import numbers
import operator
from collections.abc import Sized

import numpy as np
import pytest
import scipy.special

import fastact as fa
from fastact._frontend import array_ops, numpy_ops
from fastact.accuracy.ulp import bfloat16

from ..support import assert_equal, for_each_dtype

LAST_AXIS = {"axis": -1, "keepdims": True}
VALUES = [-2.5, -1, -0.0, 0.3, 1, 3, 70, np.inf, np.nan]
X, Y = np.meshgrid(VALUES, VALUES)
INTEGERS = np.indices(X.shape).sum(0) % 4
OPERANDS = {"x": X, "y": Y, "mask": INTEGERS < 2, "integers": INTEGERS, "number": 2.0, "flag": True}
FINITE = np.float32([[-2.5, 0.3, 1, 3], [7, -1, 0, 0.5]])
BINARY = ["add", "sub", "mul", "truediv", "pow", "and_", "or_", "xor"]
COMPARISONS = ["lt", "le", "gt", "ge", "eq", "ne"]
OPERATOR_ARITIES = dict.fromkeys(["neg", "pos", "abs", "invert"], 1)
OPERATOR_ARITIES |= dict.fromkeys(BINARY + COMPARISONS, 2)
BITWISE = ["bitwise_and", "bitwise_or", "bitwise_xor", "invert", "and_", "or_", "xor"]


def is_rejected_by_design(name, function, combination):
    """Whether it is an integer operation that a floating-point kernel cannot reproduce."""
    if name in BITWISE:
        return "integers" in combination or (function, *combination) == (operator.invert, "flag")
    return name == "reciprocal" and combination[0] in ("mask", "integers", "flag")


def check_all_operand_types(name, function, arity):
    def evaluate(combination, operands):
        with np.errstate(all="ignore"):
            return function(*(operands[key] for key in combination))

    def call_fused(combinations):
        def body(x, y, mask, integers, number=0.0, flag=0):
            operands = dict(zip(OPERANDS, (x, y, mask, integers, number, flag), strict=True))
            return tuple(np.zeros_like(x) + evaluate(keys, operands) for keys in combinations)

        return fa.fuse(body)(**OPERANDS)

    accepted = {}
    for combination in itertools.product(OPERANDS, repeat=arity):
        if "y" in combination[:1] or "x" in combination[1:]:
            continue
        try:
            if is_rejected_by_design(name, function, combination):
                raise TypeError
            accepted[combination] = np.asarray(evaluate(combination, OPERANDS))
        except TypeError:
            with pytest.raises(TypeError, match="cannot be fused"):
                call_fused([combination])
    assert accepted
    for actual, (combination, expected) in zip(call_fused(accepted), accepted.items(), strict=True):
        # NumPy and SciPy compute functions of booleans in float16 or float32.
        tolerance = 8 * np.finfo(expected.dtype if expected.dtype.kind == "f" else float).eps
        tolerance *= 70 if name.startswith("pow") else 1  # its bound grows with b·log(a)
        expected = np.broadcast_to(expected.astype(float), X.shape)
        np.testing.assert_allclose(actual, expected, tolerance, err_msg=str(combination))


@pytest.mark.parametrize("name", numpy_ops.UFUNCS)
def test_every_ufunc(name):
    ufunc = getattr(np, name, None) or getattr(scipy.special, name)
    check_all_operand_types(name, ufunc, ufunc.nin)


@pytest.mark.parametrize("name", OPERATOR_ARITIES)
def test_every_operator(name):
    check_all_operand_types(name, getattr(operator, name), OPERATOR_ARITIES[name])


def update_alias(x):
    y = x * 1
    alias = y.astype(x.dtype, copy=False)
    alias += 1
    return y


def update_copies(x):
    y = x * 1
    for other in (y.copy(), np.copy(y), y.astype(x.dtype), copy.copy(y), +y):
        other += 1
    return y


def update_with_every_operator(x):
    y = alias = abs(x) + 1
    y += 1
    y -= 0.5
    y *= 2
    y /= 3
    y **= 2
    mask = other = x > 0
    mask &= x < 5
    mask |= x < -2
    mask ^= x == 1
    return alias + other


def update_number(x, p=2.0):
    p *= 2
    return x * p


SUPPORTED_BODIES = {
    "dtype": lambda x: x + np.finfo(x.dtype).eps * 2**23,
    "dtype of a mask": lambda x: x + ((x > 0).dtype == bool),
    "dtype with a NumPy scalar": lambda x: x + (x * np.float64(2)).dtype.itemsize,
    "dtype's type": lambda x: x * x.dtype.type(0.5),
    "isinstance": lambda x, p=2.0: x + isinstance(x, np.ndarray) + 2 * isinstance(p, float),
    "isinstance of an ABC": lambda x, p=2.0: x + isinstance(p, numbers.Real),
    "isscalar": lambda x, p=2.0: x + np.isscalar(p) + 2 * np.isscalar(x),
    "hasattr": lambda x, p=2.0: x + hasattr(p, "shape") + 2 * hasattr(x, "detach"),
    "sequence tests": lambda x, p=2.0: x + hasattr(p, "__len__") + 2 * np.iterable(p),
    "sequence ABC": lambda x, p=2.0: x + isinstance(p, Sized) + 2 * isinstance(x, Sized),
    "astype float16": lambda x: x - x.astype(np.float16),
    "astype bfloat16": lambda x: x - x.astype(bfloat16).astype(x.dtype),
    "astype bool": lambda x: x.astype(bool),
    "astype of a mask": lambda x: (x > 0).astype(float) + (x > 0),
    "astype alias": update_alias,
    "copies": update_copies,
    "in-place operators": update_with_every_operator,
    "in-place number": update_number,
    "where": lambda x: np.where(x, x > 0, x < 2),
    "clip": lambda x: np.clip(x, -1, 2) + np.clip(x, None, 0) + np.clip(x, min=1),
    "clip keywords": lambda x: np.clip(x, a_min=0, a_max=1) + x.clip(max=0.5) + x.clip(2, 1),
    "zeros_like": lambda x: np.zeros_like(x) + np.ones_like(x > 0),
    "full_like": lambda x: np.full_like(x, fill_value=2.5) + np.full_like(x > 0, 2.5),
    "full_like of integers": lambda x: np.full_like((x > 0) * 1, -2.5),
    "reductions": lambda x: (
        x.sum(**LAST_AXIS)
        + x.mean(**LAST_AXIS)
        + x.max(**LAST_AXIS) * x.min(**LAST_AXIS)
        + x.var(**LAST_AXIS)
    ),
    "reduction keywords": lambda x: np.sum(x, -1, dtype=None, out=None) + np.amax(x, (-1,)),
    "ddof": lambda x: np.var(x, -1, ddof=1) + np.var(x, -1, correction=2) + np.amin(x, -1),
    "reductions of masks": lambda x: (x > 0).sum(-1) + ((x > 5).max(-1) + (x > -2).min(-1)),
}


@pytest.mark.parametrize("name", SUPPORTED_BODIES)
def test_attributes_and_keywords(name):
    body = SUPPORTED_BODIES[name]
    actual, expected = fa.fuse(body)(FINITE), body(FINITE)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


def update_argument(x):
    x += 1
    return x


def update_argument_alias(x):
    alias = x.astype(x.dtype, copy=False)
    alias += 1
    return x


def catch_tracer_error(x):
    try:
        return x / float(x)
    except TypeError:
        return x


UNSUPPORTED_BODIES = [
    (update_argument, "modifying the argument x in place"),
    (update_argument_alias, "modifying the argument x in place"),
    (catch_tracer_error, "to a Python number"),
    (lambda x: x * (type(x) is np.ndarray), "use isinstance"),
    (lambda x: np.sin(x.astype(np.float64) * 0.7), "pass float64 data"),
    (lambda x: x.astype(int), "use np.rint"),
    (lambda x: x.astype(np.float16, casting="safe"), "fails outside fastact too"),
    (lambda x: x * 1j, "use real numbers"),
    (lambda x: np.exp(x, dtype=np.float64), "exp with dtype="),
    (lambda x: np.exp(x, where=x > 0, out=x * 0), "exp with"),
    (lambda x: np.zeros_like(x, dtype=int), r"zeros_like with .* keywords \['dtype'\]"),
    (lambda x: np.clip(x, 0, 1, out=x * 0), r"clip with .* keywords \['out'\]"),
    (lambda x: x.sum(-1, dtype=np.float16), "sum with dtype="),
    (lambda x: x.max(-1, initial=0), "max with initial="),
    (lambda x: x.mean(-1, where=x > 0), "mean with where="),
    (lambda x, n=3: sum(x**k for k in range(n)), "a default of None"),
]


@pytest.mark.parametrize(
    ("body", "message"), UNSUPPORTED_BODIES, ids=range(len(UNSUPPORTED_BODIES))
)
def test_unsupported_body_error_names_a_remedy(body, message):
    with pytest.raises(TypeError, match=message):
        fa.fuse(body)(FINITE)


def test_other_ndarray_attributes_are_rejected():
    supported = {"astype", "clip", "copy", "dtype", "round", *numpy_ops.REDUCTIONS}
    supported |= {*array_ops.PROPERTIES, *array_ops.METHODS}
    for name in set(dir(np.ndarray)) - supported:
        if not name.startswith("_"):
            with pytest.raises(TypeError, match=rf"\.{name} cannot be fused"):
                fa.fuse(lambda x, name=name: getattr(x, name))(FINITE)


@for_each_dtype
def test_dtype_attribute_matches_the_data(dtype):
    f = fa.fuse(lambda x: x * 0 + x.dtype.itemsize + (x.dtype == bfloat16))
    f(np.zeros(1, np.float16 if dtype.itemsize > 2 else float))
    assert f(np.zeros(1, dtype)) == dtype.itemsize + (dtype == bfloat16)


def test_finfo_in_a_norm_and_in_a_mask():
    norm = fa.fuse(lambda x: x / np.sqrt(np.mean(x * x, **LAST_AXIS) + np.finfo(x.dtype).eps))
    assert norm(np.float32([1e-4, -2e-4, 3e-4]))[0] == pytest.approx(0.2455, rel=1e-3)
    attend = fa.fuse(lambda x, keep: fa.softmax(np.where(keep, x, np.finfo(x.dtype).min)))
    assert_equal(attend(np.float32([1, 2, 3, 4]), np.zeros(4, bool)), [0.25] * 4)


@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float32], ids=str)
def test_narrowing_cast_rounds_like_numpy(dtype):
    generator = np.random.default_rng(0)
    x = generator.normal(size=4000) * 10 ** generator.uniform(-46, 40, 4000)
    ties = np.float64([2**24 + 1, 2049, 2051, 257, 259, 65_520, 2.0**-25, -0.0, np.inf, np.nan])
    with np.errstate(over="ignore"):
        x = np.r_[x.astype(np.float32), ties] if dtype is bfloat16 else np.r_[x, ties]
        assert_equal(fa.fuse(lambda x: x.astype(dtype))(x), x.astype(dtype))


def test_edge_cases_match_the_body():
    assert fa.fuse(lambda x, a=0, b=0: x * (a + b))(1.0, np.True_, np.True_) == 1
    assert fa.fuse(lambda x, a=0, b=0: x * (a + b))(1.0, True, True) == 2
    with pytest.raises(ValueError, match="at least one element"):
        fa.fuse(lambda x: x.max(-1))(np.zeros((2, 0)))
    with_sign = fa.fuse(lambda x, zero=None: np.copysign(x, zero))
    assert [with_sign(1.0, zero=zero) for zero in (0.0, -0.0)] == [1, -1]
    scaled_sum = fa.fuse(lambda x, p: x.sum(-1) * p)
    assert_equal(scaled_sum(np.ones((1, 4)), np.arange(3.0)), [0, 4, 8])
    assert fa.fuse(lambda x, n=None: sum(x**k for k in range(n)))(2.0, n=3) == 7


def test_subnormal_intermediates_are_kept():
    x = np.float32([1.2e-19] + [1e-19] * 99)
    normalize = fa.fuse(lambda x: x / np.sqrt(np.sum(x * x, **LAST_AXIS)))
    assert normalize(x)[0] == pytest.approx(0.1197, rel=1e-3)
