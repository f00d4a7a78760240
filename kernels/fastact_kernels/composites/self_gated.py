"""SiLU, Swish, GELU and Mish: x times a gate that rises from 0 to 1."""

from functools import partial

from ..ir.composite import CompositeOp, InterpolationRange
from ..ir.graph import DOUBLE, Node, clip, equal, fma, maximum, minimum, select_unlikely, where
from ..math import restricted
from ..math.double_word import add_exactly, split_constant
from ..math.exponential import exp
from ..math.gaussian import INV_SQRT_2PI, normal_tail
from ..math.restricted import LOG2_E, get_exp_limit, multiply_by_sigmoid, scale_by
from .piecewise import multiply_unless_zero
from .sigmoid_terms import SigmoidTerms

# The tanh form of GELU is x·σ(GELU_LINEAR·x + GELU_CUBIC·x³).
GELU_LINEAR = 1.5957691216057308  # 2·√(2/π)
GELU_CUBIC = 0.07135481627260025  # 0.044715·GELU_LINEAR
_GELU_LINEAR_DIGITS = 15957691216057307117597842397375274739, 10**37  # as a fraction
MISH_SATURATION = 21  # from this x, the gate and the derivative round to 1, even in float64
GELU_RANGE = InterpolationRange(-14, 7, 1 / 128)
MISH_RANGE = InterpolationRange(-92, 22, 1 / 16)


def silu_derivative(x: Node) -> Node:
    return restricted.gated_derivative(x, clip(x, -get_exp_limit(x), get_exp_limit(x)))


def _gated_with_derivative(x: Node, a: Node, tail: Node, k: Node) -> tuple[Node, Node]:
    """f = x·σ(z) and f′ for an odd z(x), from a = |x| (clamped), tail = σ(−|z|) and k = a·dz/dx.

    f(x) − f(−x) = x, so the results for x > 0 follow from those for x < 0.
    """
    left_derivative = tail * fma(k, tail, 1 - k)
    return fma(-a, tail, maximum(x, 0)), where(x < 0, left_derivative, 1 - left_derivative)


def silu_with_derivative(x: Node) -> tuple[Node, Node]:
    limit = get_exp_limit(x)
    if x.precision.hardware_exp2:
        gate, derivative = restricted.approximate_gate(x, clip(x, -limit, limit))
        return maximum(x, -limit) * gate, derivative
    a = minimum(abs(x), limit)
    return _gated_with_derivative(x, a, restricted.sigmoid_tail(x), a)


def _silu_second_derivative(terms: SigmoidTerms) -> Node:
    return terms.multiply_by_derivative(fma(-terms.z, terms.tanh_half, 2))


def swish(x: Node, beta: Node, scale: Node) -> Node:
    # With a small beta, |x| is so large that x·σ is a normal number where σ is subnormal.
    unscaled = restricted.call_with_rate(partial(multiply_by_sigmoid, x, extra_binades=8), x, beta)
    return scale_by(unscaled, scale)


def swish_derivative(x: Node, beta: Node, scale: Node) -> Node:
    return scale * silu_derivative(scale_by(x, beta))


def swish_beta_derivative(x: Node, beta: Node, scale: Node) -> Node:
    """scale·x²·σ′(z) for z = beta·x. The tails use (x·e^(−|z|/2))², as σ′ underflows earlier."""
    z = scale_by(x, beta)
    exp_half = exp(-0.5 * abs(z))
    root = where(equal(exp_half, 0), 0, x * exp_half)
    unscaled = select_unlikely(abs(z) > 40, root * root, x * restricted.sigmoid_derivative(z) * x)
    return scale_by(unscaled, scale)


def swish_second_derivative(x: Node, beta: Node, scale: Node) -> Node:
    return _silu_second_derivative(SigmoidTerms.from_product(x, beta)) * beta * scale


def swish_mixed_derivative(x: Node, beta: Node, scale: Node) -> Node:
    """∂²f/∂x∂beta."""
    silu_second = _silu_second_derivative(SigmoidTerms.from_product(x, beta))
    return multiply_unless_zero(silu_second, x) * scale


def swish_beta_second_derivative(x: Node, beta: Node, scale: Node) -> Node:
    tanh_half = SigmoidTerms.from_product(x, beta).tanh_half
    return multiply_unless_zero(swish_beta_derivative(x, beta, scale), -x * tanh_half)


def gelu(x: Node) -> Node:
    """max(x, 0) − |x|·Φ(−|x|). Unlike 1 + erf, this is accurate in the left tail."""
    mantissa, power = normal_tail(x).a_integral()
    return fma(-mantissa, power, maximum(x, 0))


def gelu_derivative(x: Node) -> Node:
    """Φ(x) + x·φ(x), using f′(x) + f′(−x) = 1."""
    tail = normal_tail(x)
    factor = fma(tail.a, -INV_SQRT_2PI, tail.numerator / tail.denominator)
    mantissa, power = tail.multiply_by_gaussian(factor)
    return where(x < 0, mantissa * power, 1 - mantissa * power)


def gelu_second_derivative(x: Node) -> Node:
    """(2 − x²)·φ(x)."""
    tail = normal_tail(x)
    return tail.density(fma(-tail.a, tail.a, 2) * INV_SQRT_2PI)


def gelu_tanh(x: Node) -> Node:
    if x.precision.hardware_exp2:  # fold exp2's factor log₂ e into the constants
        exponent = x * fma(x * x, -LOG2_E * GELU_CUBIC, -LOG2_E * GELU_LINEAR)
        return multiply_by_sigmoid(x, exponent, -1 / LOG2_E)
    return multiply_by_sigmoid(x, x * fma(x * x, GELU_CUBIC, GELU_LINEAR))


def _compute_gelu_tanh_terms(x: Node) -> tuple[Node, Node, int]:
    """Return σ's argument z, k = x·dz/dx, and σ's `extra_binades`."""
    z, k = (x * fma(x * x, factor * GELU_CUBIC, GELU_LINEAR) for factor in (1, 3))
    return z, k, 2 if x.precision == DOUBLE else 0  # where float64's σ underflows, |k| > 2,000


def gelu_tanh_derivative(x: Node) -> Node:
    return restricted.gated_derivative(*_compute_gelu_tanh_terms(clip(x, -32, 32)))


def gelu_tanh_with_derivative(x: Node) -> tuple[Node, Node]:
    a = minimum(abs(x), 32)
    z, k, extra_binades = _compute_gelu_tanh_terms(a)
    return _gated_with_derivative(x, a, restricted.sigmoid_tail(z, extra_binades), k)


def _compute_gelu_tanh_argument(x: Node) -> tuple[Node, Node]:
    """Return σ's argument z, and its rounding error."""
    numerator, denominator = _GELU_LINEAR_DIGITS
    linear, linear_low = split_constant(x, numerator, denominator)
    cubic, cubic_low = split_constant(x, numerator * 44_715, denominator * 10**6)
    square = x * x
    term = square * cubic
    term_low = fma(fma(x, x, -square), cubic, fma(square, cubic_low, fma(square, cubic, -term)))
    total, total_low = add_exactly(term, linear)
    total_low += term_low + linear_low
    return x * total, fma(x, total_low, fma(x, total, -(x * total)))


def gelu_tanh_second_derivative(x: Node) -> Node:
    """σ′(z)·(2z′ + x·z″ − x·z′²·tanh(z/2)), which is even."""
    a = minimum(abs(x), 32)
    terms, slope = (
        SigmoidTerms(*_compute_gelu_tanh_argument(a)),
        fma(a * a, 3 * GELU_CUBIC, GELU_LINEAR),
    )
    leading = fma(a * a, 12 * GELU_CUBIC, 2 * GELU_LINEAR)
    return terms.multiply_by_derivative(fma(-a * slope * slope, terms.tanh_half, leading))


def mish(x: Node) -> Node:
    """With e = eˣ and d = e² + 2e + 2, the gate is 1 − 2/d (x > 0) or e·(1 − (e² + e)/d) (x < 0).

    On each side the quotient is a small correction, which damps its rounding error.
    """
    clamped = clip(x, -get_exp_limit(x), MISH_SATURATION)
    e = restricted.exp_below_limit(clamped, tight=True)
    leading = clamped * minimum(e, 1)
    correction = minimum(fma(e, e, e), 2) / fma(e, e + 2, 2)
    return fma(-leading, correction, where(x < 0, leading, x))


def mish_derivative(x: Node) -> Node:
    x = clip(x, -get_exp_limit(x), MISH_SATURATION)
    e = restricted.exp_below_limit(x, tight=True)
    cubic, d = fma(e, fma(e, e + 4, fma(x, 4, 6)), fma(x, 4, 4)), fma(e, e + 2, 2)
    return where(x >= MISH_SATURATION, 1, e * cubic / (d * d))


def mish_second_derivative(x: Node) -> Node:
    """4e·(2·(1 − x)·e³ + 3·(2 − x)·e² + 2·(4 + x)·e + 2·(2 + x))/d³, with e and d as in `mish`.

    For x > 0, both are divided by e⁶, which leaves polynomials in w = e^−|x| on either side.
    """
    x = clip(x, -get_exp_limit(x), get_exp_limit(x))
    w = restricted.exp_below_limit(-abs(x), tight=True)
    coefficients = [fma(x, 2, 4), fma(x, 2, 8), fma(x, -3, 6), fma(x, -2, 2)]
    left, right = (restricted.evaluate_polynomial(w, coefficients[::step]) for step in (1, -1))
    # d³ expanded, because cubing d would triple its rounding error.
    cube = [8.0, 24.0, 36.0, 32.0, 18.0, 6.0, 1.0]
    pairs = zip(cube, cube[::-1], strict=True)
    denominator = restricted.evaluate_polynomial(w, [where(x < 0, a, b) for a, b in pairs])
    return 4 * where(x < 0, left, right * w) * w / denominator


SILU = CompositeOp(
    "silu",
    lambda x: multiply_by_sigmoid(x, x),
    silu_derivative,
    value_and_derivative=silu_with_derivative,
    second_derivative=lambda x: _silu_second_derivative(SigmoidTerms(x)),
)
SWISH = CompositeOp(
    "swish",
    swish,
    swish_derivative,
    parameter_derivatives=(
        swish_beta_derivative,
        lambda x, beta, scale: swish(x, beta, x.graph.constant(1)),
    ),
    second_derivative=swish_second_derivative,
    parameter_second_derivatives={
        (0, 1): swish_mixed_derivative,
        (0, 2): lambda x, beta, scale: silu_derivative(scale_by(x, beta)),
        (1, 1): swish_beta_second_derivative,
        (1, 2): lambda x, beta, scale: swish_beta_derivative(x, beta, x.graph.constant(1)),
    },
)
GELU = CompositeOp(
    "gelu",
    gelu,
    gelu_derivative,
    value_range=GELU_RANGE,
    derivative_range=GELU_RANGE,
    second_derivative=gelu_second_derivative,
)
GELU_TANH = CompositeOp(
    "gelu_tanh",
    gelu_tanh,
    gelu_tanh_derivative,
    derivative_range=GELU_RANGE,
    value_and_derivative=gelu_tanh_with_derivative,
    second_derivative=gelu_tanh_second_derivative,
)
# clip(gelu, −10, 10). gelu never reaches −10, and exceeds 10 just after x does.
GELU_10 = CompositeOp(
    "gelu_10",
    lambda x: minimum(gelu(x), 10),
    lambda x: where(x > 10, 0, gelu_derivative(x)),
    second_derivative=lambda x: where(x >= 10, 0, gelu_second_derivative(x)),
)
MISH = CompositeOp(
    "mish",
    mish,
    mish_derivative,
    value_range=MISH_RANGE,
    derivative_range=MISH_RANGE,
    second_derivative=mish_second_derivative,
)
