"""Values and gradients of fused functions. tests/cuda runs these on the CUDA back end too."""

import itertools

import numpy as np
import pytest
import scipy.special

import fastact as fa
from benchmarks.fused_examples import EXAMPLES, UNTUNED_EXAMPLES
from fastact.accuracy.ulp import bfloat16

from ..support import as_tuple, assert_equal, assert_same_bits, random_normal

INF, NAN = np.inf, np.nan
SPECIAL_VALUES = [-INF, -200, -2.5, -1, -0.5, -0.0, 0.0, 0.5, 1, 1.5, 2, 200, INF, NAN]
EXAMPLE_BY_NAME = {example.name: example for example in EXAMPLES}
FUSED = {example.name: example.function for example in EXAMPLES}


def assert_close(actual, expected, tolerance=1e-5):
    assert np.shape(actual) == np.shape(expected)
    actual, expected = np.asarray(actual, float), np.asarray(expected, float)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def run_body(function, *arguments, **options):
    with np.errstate(all="ignore"):
        return function.__wrapped__(*(np.array(a, float) for a in arguments), **options)


def estimate_directional_derivative(function, grad_outputs, arguments, index, direction, step=1e-6):
    def total(distance):
        perturbed = list(arguments)
        perturbed[index] = perturbed[index] + distance * direction
        outputs = as_tuple(run_body(function, *perturbed))
        return sum(np.sum(dy * y) for dy, y in zip(grad_outputs, outputs, strict=True))

    return (total(step) - total(-step)) / (2 * step)


@pytest.mark.parametrize(
    ("example", "dtype"),
    [pytest.param(e, np.float32, id=e.name, marks=pytest.mark.platforms) for e in EXAMPLES]
    + [pytest.param(e, np.float64, id=e.name) for e in UNTUNED_EXAMPLES],
)
def test_fused_example(to_backend, example, dtype):
    function, arrays = example.function, example.create_inputs(5, 37, dtype)
    values = as_tuple(run_body(function, *arrays))
    for actual, expected in zip(as_tuple(to_backend(function)(*arrays)), values, strict=True):
        assert actual.dtype == dtype
        assert_close(actual, expected)
    grad_outputs = tuple(
        random_normal(y.shape, dtype, seed=k, std=1) for k, y in enumerate(values, 1)
    )
    dy = grad_outputs if len(grad_outputs) > 1 else grad_outputs[0]
    gradients = as_tuple(to_backend(function).backward(dy, *arrays))
    for k, (gradient, array) in enumerate(zip(gradients, arrays, strict=True)):
        assert (gradient.shape, gradient.dtype) == (array.shape, dtype)
        direction = random_normal(array.shape, float, seed=9, std=1)
        expected = estimate_directional_derivative(function, grad_outputs, arrays, k, direction)
        terms = gradient * direction
        assert terms.sum() == pytest.approx(expected, abs=1e-5 * np.abs(terms).sum())


def test_all_examples_in_the_docs_are_found():
    assert len(EXAMPLES) == 9


def arithmetic(a, b):
    return (
        *(a + b, a - b, a * b, a / b, a**b, -a, +a, abs(a), 2**a, 3.0**a),
        *(a**n for n in (-2, -1, -0.5, 0, 0.5, 1, 2, 3, 4)),
    )


def logic(a, b):
    low, high = a < 1, b >= 0
    return (
        *(a < b, a <= b, a > b, a >= b, a == b, a != b, 1 < a),  # noqa: SIM300
        *(low & high, low | high, low ^ high, ~low, low + high, low * high, low * b, low + 1),
        *(np.logical_and(a, b), np.logical_not(a), np.isnan(a), np.isinf(a), np.isfinite(a)),
        *(
            np.where(a, b, 3),
            np.where(low, high, True) + low,
            a.astype(bool),
            low.astype(float) + high,
        ),
    )


def selections(a, b):
    return (
        *(np.maximum(a, b), np.minimum(a, b), np.maximum(1, a), np.minimum(a, NAN), np.sign(a)),
        *(np.clip(a, b, 1), np.clip(a, -1, b), a.clip(max=b), np.copysign(a, b), np.floor(a)),
        *(np.rint(a), np.zeros_like(a), np.full_like(a, 2), np.square(a), np.reciprocal(a)),
        *(np.floor(a > 0) + (b > 0), np.clip(a > 0, b > 1, b > 0) + (b > 0), a.clip(min=b)),
    )


def transcendentals(a, b):
    names = ["sqrt", "exp2", "expm1", "log", "log1p", "tanh", "arctan", "arcsinh", "sin", "cos"]
    return (
        *(getattr(np, name)(a) for name in names),
        *(getattr(scipy.special, name)(a) for name in ("erf", "erfc", "ndtr", "expit")),
        *(np.exp(a), np.logaddexp(a, b)),
    )


@pytest.mark.platforms
@pytest.mark.parametrize("body", [arithmetic, logic, selections, transcendentals])
def test_special_values_match_numpy(to_backend, body):
    a, b = (array.ravel() for array in np.meshgrid(SPECIAL_VALUES, SPECIAL_VALUES))
    function = fa.fuse(body)
    actual, expected = to_backend(function)(a, b), run_body(function, a, b)
    for k, pair in enumerate(zip(actual, expected, strict=True)):
        np.testing.assert_allclose(*pair, rtol=1e-13, atol=1e-300, err_msg=f"result {k}")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_reductions_of_special_values_match_numpy(to_backend, dtype):
    @fa.fuse
    def reductions(x):
        plain = (getattr(np, name)(x, axis=-1) for name in ("sum", "mean", "var", "max", "min"))
        return *plain, x.var(-1, ddof=1), (x * x).sum(-1), (x > 0).sum(-1), (x > 0).max(-1)

    x = np.array(list(itertools.product(SPECIAL_VALUES, SPECIAL_VALUES, [1.0])), dtype)
    for actual, expected in zip(to_backend(reductions)(x), run_body(reductions, x), strict=True):
        assert_close(actual, expected)


def test_sums_keep_small_terms_and_rows_are_independent(to_backend):
    total = to_backend(fa.fuse(lambda x: np.sum(x, axis=-1)))
    x = np.ones((3, 5000), np.float32)
    x[0, [0, -1]], x[1, 7] = [2**30, -(2**30)], NAN
    assert_equal(total(x), [4998, NAN, 5000])


def test_derivative_modes_agree(to_backend):
    telu, x, dy = to_backend(FUSED["telu"]), random_normal(50), random_normal(50, seed=1)
    value, derivative = telu.value_and_grad(x)
    assert_close(value, telu(x), 2e-7)
    assert_close(derivative, telu.grad(x), 2e-7)
    assert_close(telu.backward(dy, x), dy * derivative)


def test_wrt_selects_gradients_of_data_and_parameters(to_backend):
    function = to_backend(fa.fuse(lambda x, y, alpha=2.0: alpha * x * y))
    dy, x, y = random_normal((3, 4)), random_normal((3, 4), seed=1), random_normal(4, seed=2)
    dx, grad_y = function.backward(dy, x, y)
    assert_close(dx, 2 * dy * y)
    assert_close(grad_y, (2 * dy * x).sum(0))
    assert_close(function.backward(dy, x, y, wrt="y"), grad_y)
    dalpha, dx = function.backward(dy, x, y, alpha=3, wrt=("alpha", "x"))
    assert_close(dalpha, (dy * x * y).sum())
    assert_close(dx, 3 * dy * y)
    column = random_normal((3, 1), seed=3)
    assert_close(function.backward(dy, x, y, column, wrt="alpha"), (dy * x * y).sum(1)[:, None])


def test_unselected_branch_has_zero_gradient(to_backend):
    root = to_backend(fa.fuse(lambda x: np.where(x > 0, np.sqrt(x) + np.log(x), x)))
    assert_equal(root.grad(np.float32([-4, 0, 4, -INF])), [1, 1, 0.5, 1])
    select = to_backend(fa.fuse(lambda x, w, alpha=1.0: np.where(x > 0, x, alpha * w / x)))
    x, w = np.float32([[1, INF], [-1, 2]]), np.float32([2, NAN])
    gradients = select.backward(np.ones_like(x), x, w, wrt=("x", "w", "alpha"))
    for actual, expected in zip(gradients, ([[1, 1], [-2, 1]], [-1, 0], -2), strict=True):
        assert_equal(actual, expected)


def test_unselected_row_has_zero_gradient(to_backend):
    @fa.fuse
    def normalised(x):
        norm = np.sqrt(np.sum(x * x, axis=-1, keepdims=True))
        return np.where(norm > 0, x / norm + fa.softmax(np.log(x)), 0)

    x = np.float32([[0, 0], [3, 4]])
    dx = to_backend(normalised).backward(np.ones_like(x), x)
    assert_equal(dx[0], [0, 0])
    assert_close(dx[1], [0.032, -0.024])


def test_nan_in_selected_branch_propagates(to_backend):
    root = to_backend(fa.fuse(lambda x: np.where(x > 0, x, np.sqrt(x) + np.log(x))))
    assert_equal(root.grad(np.float32([-4, NAN, 1])), [NAN, NAN, 1])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_zero_times_overflow_has_zero_gradient(to_backend, dtype):
    x = np.array([200, 800, -800, NAN], dtype)
    assert_equal(to_backend(FUSED["telu"]).grad(x), [1, 1, 0, NAN])
    assert_equal(to_backend(fa.fuse(lambda x: 1 / (1 + np.exp(-x)))).grad(x[1:]), [0, 0, NAN])


@pytest.mark.parametrize("index", [0, 21, 40, 63, 199])
def test_one_overflow_does_not_make_a_summed_gradient_nan(to_backend, index):
    function = to_backend(fa.fuse(lambda x, bias: np.tanh(np.exp(x + bias))))
    x, bias = random_normal((3, 200)), np.zeros(200, np.float32)
    x[1, index] = 300
    e = np.exp(np.minimum(x.astype(float), 5))
    dx, dbias = function.backward(np.ones_like(x), x, bias, wrt=("x", "bias"))
    assert_close(dx, e / np.cosh(e) ** 2)
    assert_close(dbias, np.sum(e / np.cosh(e) ** 2, axis=0))


def test_derivatives_are_accurate_in_saturation(to_backend):
    function = to_backend(
        fa.fuse(lambda a, b, c: np.tanh(a) + scipy.special.expit(b) + fa.softsign(c))
    )
    x = np.float32([30])
    expected = [[4 * np.exp(-60)], [np.exp(-30)], [31.0**-2]]
    np.testing.assert_allclose(function.backward(x / 30, x, x, x), expected, rtol=1e-6)


NONSMOOTH_BODIES = {
    "abs": lambda xp, a, b: abs(a) + 0 * b,
    "maximum": lambda xp, a, b: xp.maximum(a, b) + 3 * xp.minimum(a, -b),
    "clip": lambda xp, a, b: xp.clip(a, -1, 1) + 3 * xp.clip(a, -b, b),
    "one bound": lambda xp, a, b: xp.clip(a, None, 1) + 3 * xp.clip(a, 0, None) + 0 * b,
    "one array": lambda xp, a, b: xp.clip(a, None, b) + 3 * xp.clip(a, -b, None),
    "copysign": lambda xp, a, b: xp.copysign(a, b) + xp.sign(a) + xp.floor(b),
    "power": lambda xp, a, b: abs(a) ** (b + 2) + a**0,
    "row": lambda xp, a, b: xp.amax(abs(a), axis=-1, keepdims=True) * xp.amin(b, -1, keepdims=True),
}


@pytest.mark.parametrize("name", NONSMOOTH_BODIES)
def test_gradients_at_breakpoints_and_ties_match_pytorch(to_backend, name):
    torch = pytest.importorskip("torch", "2.16")  # older versions may differ at clip's bounds
    arrays = np.meshgrid([-2.0, -1, 0, 1, 2], [-1.0, 0, 1, 2])
    leaves = [torch.tensor(array, requires_grad=True) for array in arrays]
    result = NONSMOOTH_BODIES[name](torch, *leaves)
    torch_gradients = torch.autograd.grad(result.sum(), leaves)
    function = to_backend(fa.fuse(lambda a, b: NONSMOOTH_BODIES[name](np, a, b)))
    gradients = function.backward(np.ones(result.shape), *arrays)
    for actual, expected in zip(gradients, torch_gradients, strict=True):
        assert_close(actual, expected.numpy(), 1e-14)


def test_parameter_bound_of_clip_gets_the_whole_gradient_at_a_tie(to_backend):
    function = to_backend(fa.fuse(lambda x, limit=1.0: np.clip(x, None, limit)))
    x = np.array([-np.inf, 0, 1, 2])
    dx, dlimit = function.backward(np.array([1.0, 2, 4, 8]), x, wrt=("x", "limit"))
    assert dx.tolist() == [1, 2, 0, 0] and dlimit == 12


@pytest.mark.parametrize(
    ("data", "parameter", "gradient"),
    [
        (np.float16, None, np.float32),
        (np.float16, np.float64, np.float32),
        (bfloat16, bfloat16, bfloat16),
        (np.float32, np.float16, np.float16),
        (np.float64, np.float32, np.float64),
    ],
)
def test_parameter_does_not_affect_output_dtype(to_backend, data, parameter, gradient):
    function, x = to_backend(fa.fuse(lambda x, alpha=1.0: alpha * x)), np.ones((3, 4), data)
    alpha = 2.0 if parameter is None else np.full(4, 2, parameter)
    dx, dalpha = function.backward(x, x, alpha, wrt=("x", "alpha"))
    assert (function(x, alpha).dtype, dx.dtype, dalpha.dtype) == (data, data, gradient)
    assert_equal(dalpha, 12 if parameter is None else [3] * 4)


def test_data_dtypes_are_promoted(to_backend):
    add = to_backend(fa.fuse(lambda a, b: a + b))
    half, single = np.ones(3, np.float16), np.ones(3, np.float32)
    assert_same_bits(add(half, single), 2 * single)
    assert_same_bits(add(half, 1.0), 2 * half)
    assert_same_bits(add(np.arange(3), 1), np.arange(1.0, 4))
    assert_same_bits(add(half > 0, half > 0), np.ones(3))  # NumPy's sum of booleans is an `or`


def test_summed_gradients_accumulate_in_higher_precision(to_backend):
    """A running float32 sum would stay at 2²⁴. The bound is 8 ULP, and 1 ULP is 2."""
    dy = np.ones((5000, 3), np.float32)
    dy[0] = 2**24
    add = to_backend(fa.fuse(lambda x, bias: x + bias))
    dbias = add.backward(dy, dy, dy[0], wrt="bias").astype(float)
    assert np.all(abs(dbias - (2**24 + 4999)) <= 8)


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_16_bit_data_is_rounded_once(to_backend, dtype):
    function = to_backend(fa.fuse(lambda x: (np.exp(x) + 100) * 1000 / 999 - 100))
    x = random_normal(500, dtype, std=1)
    assert_same_bits(function(x), function(x.astype(np.float32)).astype(dtype))
    assert_same_bits(function.grad(x), function.grad(x.astype(np.float32)).astype(dtype))


@pytest.mark.parametrize(
    "name", ["bias_gelu", "rope", "add_rms_norm", "layer_norm", "sink_softmax"]
)
def test_any_output_may_alias_any_input_of_its_shape(to_backend, name):
    example = EXAMPLE_BY_NAME[name]
    function, inputs = to_backend(example.function), example.create_inputs(40, 40, np.float32)
    grad_outputs = as_tuple(function(*inputs))

    def forward(arrays, **out):
        return as_tuple(function(*arrays[len(grad_outputs) :], **out))

    def backward(arrays, **out):
        dy = tuple(arrays[: len(grad_outputs)]) if grad_outputs[1:] else arrays[0]
        return as_tuple(function.backward(dy, *arrays[len(grad_outputs) :], **out))

    operands = [*grad_outputs, *inputs]
    for call in (forward, backward):
        expected = call(operands)
        for k, input_index in itertools.product(range(len(expected)), range(len(operands))):
            if operands[input_index].shape == expected[k].shape:
                arrays, out = [array.copy() for array in operands], [None] * len(expected)
                out[k] = arrays[input_index]
                outputs = call(arrays, out=tuple(out))
                assert outputs[k] is arrays[input_index]
                for pair in zip(outputs, expected, strict=True):
                    assert_same_bits(*pair)


@pytest.mark.parametrize("name", ["bias_gelu", "sink_softmax"])
def test_out_may_overlap_an_input(to_backend, name):
    function, memory = to_backend(FUSED[name]), random_normal((41, 50))
    other = memory[0] if name == "bias_gelu" else memory[1:, :1]
    for x, out in [(memory[:-1], memory[1:]), (memory[1:], memory[:0:-1]), (memory[:-1],) * 2]:
        expected = function(x.copy(), other.copy())
        function(x, other, out=out)
        assert_same_bits(out, expected)


def test_32_arguments_and_outputs(to_backend):
    names = [f"x{k}" for k in range(16)]
    products = (f"{a} * {b}" for a, b in zip(names, [*names[1:], names[0]], strict=True))
    function = fa.fuse(eval(f"lambda {', '.join(names)}: ({', '.join(products)})"))
    arrays = np.array([random_normal(9, seed=k) for k in range(16)])
    after, before = np.roll(arrays, -1, 0), np.roll(arrays, 1, 0)
    outputs = to_backend(function)(*arrays, out=tuple(np.empty_like(arrays)))
    assert_same_bits(outputs, arrays * after)
    dy, out = tuple(np.ones_like(arrays)), tuple(np.empty_like(arrays))
    assert_close(to_backend(function).backward(dy, *arrays, out=out), after + before)


@pytest.mark.parametrize("shape", [(0, 4), (3, 0), (0, 0), (2, 0, 4)])
@pytest.mark.parametrize("name", ["bias_gelu", "layer_norm"])
def test_empty_arrays(to_backend, name, shape):
    function, x = to_backend(FUSED[name]), np.ones(shape, np.float32)
    weights = [np.ones(shape[-1], np.float32)] * (2 if name == "layer_norm" else 1)
    assert_same_bits(function(x, *weights), x)
    out = tuple(np.ones_like(array) for array in (x, *weights))
    for gradient in function.backward(x, x, *weights, out=out):
        assert_equal(gradient, np.zeros_like(gradient))


def test_nonempty_operand_with_empty_reduction_axis(to_backend):
    function = fa.fuse(lambda x, y: (np.sum(x, axis=-1, keepdims=True) + y, x * y))
    x, y = np.ones((3, 0), np.float32), random_normal((3, 1))
    assert_same_bits(to_backend(function)(x, y)[0], y)
    assert_same_bits(to_backend(function).backward((y, x), x, y)[1], y)


@fa.fuse
def product_and_double(x, y):
    return x * y, 2 * y


def test_broadcast_output_with_empty_output(to_backend):
    x, y = np.ones((0, 3), np.float32), random_normal(3)
    assert_same_bits(to_backend(product_and_double)(x, y, out=(None, np.zeros_like(y)))[1], 2 * y)


def test_backward_rejects_broadcast_output_with_empty_output(to_backend):
    backward = to_backend(product_and_double).backward
    x, y = np.ones((2, 3), np.float32), random_normal(3)
    assert_close(backward((x, y), x, y)[1], 2 + 2 * y)  # caches the dispatch key of the next call
    with pytest.raises(ValueError, match="cannot be propagated"):
        backward((x[:0], y), x[:0], y)
    assert backward((x[:0, :0], y[:0]), x[:0, :0], y[:0])[1].shape == (0,)


def test_squeezed_reduction_combines_with_squeezed_operands(to_backend):
    function = fa.fuse(lambda x, target, scale=2.0: scale * (np.mean(scale * x, -1) - target) ** 2)
    x, target = random_normal((2, 4, 4)), random_normal(4, seed=1)
    dy = random_normal((2, 4), seed=2)
    assert_close(to_backend(function)(x, target), run_body(function, x, target))
    error, mean = 2 * x.mean(-1) - target, x.mean(-1)
    dx, dtarget, dscale = to_backend(function).backward(dy, x, target, wrt=("x", "target", "scale"))
    assert_close(dx, np.broadcast_to((2 * dy * error)[..., None], x.shape))
    assert_close(dtarget, (-4 * dy * error).sum(0))
    assert_close(dscale, (dy * (error**2 + 4 * error * mean)).sum())


def test_scalar_grad_output_broadcasts(to_backend):
    function = to_backend(fa.fuse(lambda x, shift: x - np.max(x, axis=-1, keepdims=True) + shift))
    dx, dshift = function.backward(2.0, np.float32([[1, 3, 2]]), np.float32([[5]]))
    assert_equal(dx, [[2, -4, 2]])
    assert_equal(dshift, [[6]])


def test_0d_arrays(to_backend):
    x = np.array(0.5, np.float32)
    for function, arguments in [(FUSED["bias_gelu"], (x, x)), (FUSED["capped_softmax"], (x,))]:
        assert_close(to_backend(function)(*arguments), run_body(function, *arguments))
        gradients = as_tuple(to_backend(function).backward(x, *arguments))
        assert {(array.shape, array.dtype) for array in gradients} == {((), x.dtype)}


def test_length_1_reduction_with_a_parameter_only_output(to_backend):
    function = to_backend(fa.fuse(lambda x, p=0.5: (np.sum(x, axis=-1, keepdims=True), 3 * p)))
    x = np.float32([[1], [2]])
    dx, dp = function.backward((x, np.array(2, np.float32)), x, wrt=("x", "p"))
    assert_equal(dx, x)
    assert_equal(dp, 6)


def test_built_ins_inside_a_body(to_backend):
    @fa.fuse
    def several(x, keep, bias, scale=0.5):
        return (
            fa.softmax(x, scale=scale, mask=keep > 0),
            fa.softmax(x, causal=True, mask=bias),
            np.exp(fa.log_softmax(x, causal=True, mask=keep > 0)),
            fa.logsumexp(x, mask=keep > 0),
            fa.gelu(x, approximate="tanh") + fa.elu.grad(x, 0.3),
            sum(FUSED["telu"].value_and_grad(x)) + FUSED["clamped_swiglu"](x, bias, limit=scale),
        )

    x, bias = random_normal((2, 5, 5)), random_normal(5, seed=2)
    keep = random_normal((5, 5), seed=1)
    keep[:, 0] = 1
    expected = run_body(several, x, keep, bias, 0.5)
    for pair in zip(to_backend(several)(x, keep, bias), expected, strict=True):
        assert_close(*pair)


def test_gradients_through_masks(to_backend):
    function = to_backend(fa.fuse(lambda x, keep: fa.softmax(x, scale=0.5, mask=keep, causal=True)))
    dy, x, keep = random_normal((6, 6)), random_normal((6, 6), seed=1), np.arange(6) != 2
    x[:, 2] = dy[0, 5] = NAN
    expected = fa.softmax.backward(dy, x, scale=0.5, mask=keep, causal=True)
    assert not np.isnan(expected).any()
    assert_close(function.backward(dy, x, keep, wrt="x"), expected)


def test_inlined_fused_function_has_call_semantics(to_backend):
    @fa.fuse
    def is_above_one(x):
        x = x - 1
        return x > 0

    function, x = fa.fuse(lambda x: is_above_one(x) + is_above_one(x) + x), np.float32([1, 1.5])
    assert_equal(to_backend(function)(x), [1, 3.5])
    assert_equal(run_body(function, x), [1, 3.5])


def test_names_do_not_reach_generated_source(to_backend):
    def größe(dy, float, σ, template=2.0, *, self=1.0):
        return dy * float + σ * template + self

    def gelu(x):
        return x + 1

    function, x = to_backend(fa.fuse(größe)), np.float32([1, 2])
    assert_equal(function(x, x, σ=x, self=3), [6, 11])
    assert_equal(function.backward(dy_=x, dy=x, float=3 * x, σ=x, wrt="dy"), [3, 12])
    assert_equal(to_backend(fa.fuse(gelu))(x), x + 1)
    for name in ["<lambda>", "σ", "int", '1 "*/\n']:
        gelu.__name__ = name
        assert_equal(to_backend(fa.fuse(gelu))(x), x + 1)
