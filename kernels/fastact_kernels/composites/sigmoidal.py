"""S-shaped activations (sigmoid, tanh, ...), and the softplus family, whose derivatives are."""

import math
from functools import partial

from ..ir import graph
from ..ir.composite import CompositeOp
from ..ir.graph import Node, clip, equal, fma, maximum, minimum, sqrt, where
from ..math import restricted
from ..math.double_word import add_exactly, split_constant
from ..math.exponential import exp
from ..math.gaussian import INV_SQRT_2PI, ndtr, normal_tail
from ..math.restricted import attach_sign, sigmoid_tail, softplus_tail, tanh_of_magnitude
from .piecewise import multiply_unless_zero, propagate_nan
from .sigmoid_terms import SigmoidTerms

# In millionths. Ma et al. (2022) chose 1/√2 and 1/√(4π); Hugging Face rounds them to six digits.
LAPLACE_MEAN, LAPLACE_DEVIATION = 707_107, 282_095
_TAIL_START = 40  # from this x, log(1 + e^−x) and σ(−x) round to e^−x, even in float64


def sigmoid_with_derivative(x: Node) -> tuple[Node, Node]:
    tail = sigmoid_tail(x)
    return where(x < 0, tail, 1 - tail), fma(-tail, tail, tail)


def tanh_derivative(x: Node) -> Node:
    return 4 * restricted.sigmoid_derivative(x, 2)


def tanh_with_derivative(x: Node) -> tuple[Node, Node]:
    magnitude, derivative = restricted.tanh_and_derivative_of_magnitude(abs(x))
    return attach_sign(magnitude, x), derivative


def tanh_second_derivative(x: Node) -> Node:
    return 8 * SigmoidTerms(x + x).compute_second_derivative()


def tanh_shrink(x: Node) -> Node:
    return attach_sign(restricted.tanh_shrink_of_magnitude(abs(x))[0], x)


def tanh_shrink_derivative(x: Node) -> Node:
    _, t = restricted.tanh_shrink_of_magnitude(abs(x))
    return t * t


def _divide_by_cap(x: Node, cap: Node) -> Node:
    if x.precision.approximate_division:  # `/` is already a product with the reciprocal
        return x / cap
    return graph.select_unlikely(restricted.is_extreme(cap), graph.full_div(x, cap), x * (1 / cap))


def softcap(x: Node, cap: Node) -> Node:
    a, cap = abs(x), abs(cap)
    if x.precision.approximate_division:
        return attach_sign(cap * tanh_of_magnitude(a / cap), x)
    fast, slow = tanh_of_magnitude(a, cap), tanh_of_magnitude(graph.full_div(a, cap))
    return attach_sign(cap * graph.select_unlikely(restricted.is_extreme(cap), slow, fast), x)


def softcap_cap_derivative(x: Node, cap: Node) -> Node:
    """tanh z − z·tanh′ z for z = x/cap. That cancels near 0, unlike z·tanh² z − (z − tanh z)."""
    z = clip(graph.full_div(x, cap), -_TAIL_START, _TAIL_START)
    t, derivative = tanh_with_derivative(z)
    near_zero = fma(z, tanh_shrink_derivative(z), -tanh_shrink(z))
    return where(abs(z) < 1, near_zero, fma(-z, derivative, t))


def softcap_second_derivative(order: int, x: Node, cap: Node) -> Node:
    """(−z)^order·tanh″(z)/cap for z = x/cap: the second derivative that has this order in cap."""
    terms = SigmoidTerms.from_quotient(x, 0.5 * cap)
    factor = -8 * terms.tanh_half
    for _ in range(order):
        factor *= -0.5 * terms.z
    return graph.full_div(terms.multiply_by_derivative(factor), cap)


def _standardize(x: Node) -> tuple[Node, Node]:
    """Return (x − mean)/deviation and its rounding error, which matters near x = 0."""
    high, low = split_constant(x, -LAPLACE_MEAN, LAPLACE_DEVIATION)
    x, scale = clip(x, -16, 16), 10**6 / LAPLACE_DEVIATION
    z = fma(x, scale, high)
    return z, fma(x, scale, high - z) + low


def laplace_derivative(x: Node) -> Node:
    z, z_low = _standardize(x)
    peak = INV_SQRT_2PI / (LAPLACE_DEVIATION / 10**6)
    return normal_tail(z).density(fma(z * z_low, -peak, peak))


def laplace_second_derivative(x: Node) -> Node:
    """−z·φ(z)/deviation². Unlike `_standardize`, this z is accurate near its zero too."""
    mean, mean_low = split_constant(x, LAPLACE_MEAN, 10**6)
    scale, scale_low = split_constant(x, 10**6, LAPLACE_DEVIATION)
    offset, offset_low = add_exactly(clip(x, -16, 16), -mean)
    z = offset * scale
    z_low = fma(offset_low - mean_low, scale, fma(offset, scale_low, fma(offset, scale, -z)))
    peak = -INV_SQRT_2PI / (LAPLACE_DEVIATION / 10**6) ** 2
    return normal_tail(z).density(peak * fma(fma(-z, z, 1), z_low, z))


def softsign(x: Node) -> Node:
    x = clip(x, -(2.0**60), 2.0**60)  # the result is ±1 there, and ∞/∞ would be NaN
    return x / (1 + abs(x))


def softsign_derivative(x: Node) -> Node:
    total = 1 + abs(x)
    return 1 / (total * total)


def softsign_derivative_ratio(x: Node) -> Node:
    """f″/f′."""
    return graph.full_div(where(x > 0, -2, where(x < 0, 2, 0)), 1 + abs(x))


def softplus_beta_derivative(x: Node, beta: Node) -> Node:
    """−(log(1 + e^−a) + a·σ(−a))/beta² for a = |beta·x|. The tail avoids e^−a, which underflows."""
    a = minimum(abs(beta * x), 2000)
    root = exp(-0.5 * a) / beta
    fast = fma(a, sigmoid_tail(a), softplus_tail(a)) / beta / beta
    return -graph.select_unlikely(a > _TAIL_START, (1 + a) * root * root, fast)


def softplus_second_derivative(x: Node, beta: Node) -> Node:
    return SigmoidTerms.from_product(x, beta).multiply_by_derivative(1.0) * beta


def softplus_mixed_derivative(x: Node, beta: Node) -> Node:
    """∂²f/∂x∂beta."""
    return multiply_unless_zero(SigmoidTerms.from_product(x, beta).multiply_by_derivative(1.0), x)


def softplus_beta_second_derivative(x: Node, beta: Node) -> Node:
    first_term = multiply_unless_zero(softplus_mixed_derivative(x, beta), x)
    return graph.full_div(first_term - 2 * softplus_beta_derivative(x, beta), beta)


def _sqrt_softplus_fast(x: Node) -> Node:
    return sqrt(maximum(x, 0) + softplus_tail(x))


def sqrt_softplus(x: Node) -> Node:
    """The left tail is e^(x/2), which underflows at twice the |x| at which softplus does."""
    return graph.select_unlikely(x < -_TAIL_START, exp(0.5 * x), _sqrt_softplus_fast(x))


def sqrt_softplus_derivative(x: Node) -> Node:
    fast = sigmoid_with_derivative(x)[0] / _sqrt_softplus_fast(x)
    return 0.5 * graph.select_unlikely(x < -_TAIL_START, exp(0.5 * x), fast)


def sqrt_softplus_derivative_ratio(x: Node) -> Node:
    """f″/f′ = σ(−x) − σ(x)/(2·softplus x)."""
    tail, softplus = sigmoid_tail(x), maximum(x, 0) + softplus_tail(x)
    ratio = graph.full_div(sigmoid_with_derivative(x)[0], softplus)
    return where(x < -_TAIL_START, 0.5, fma(ratio, -0.5, where(x < 0, 1 - tail, tail)))


def _compute_squareplus_terms(x: Node, b: Node) -> tuple[Node, Node]:
    """Return √(x² + b), and squareplus(−|x|) in a form that does not cancel."""
    a = abs(x)
    root = where(a > 2.0**60, a, sqrt(fma(a, a, maximum(b, 2.0**-120))))  # b = 0 would yield 0/0
    return root, 0.5 * b / (a + root)


def squareplus_derivative(x: Node, b: Node) -> Node:
    root, tail = _compute_squareplus_terms(x, b)
    return where(x > 0, 1 - tail / root, tail / root)


def _divide_by_root_cubed(numerator: Node, x: Node, b: Node) -> Node:
    """numerator/(x² + b)^(3/2), which is 0 for an infinite x."""
    root = _compute_squareplus_terms(x, b)[0]
    quotient = graph.full_div(graph.full_div(numerator, root), fma(x, x, maximum(b, 2.0**-120)))
    return where(equal(root, math.inf), 0, quotient)


def binary_cross_entropy(x: Node, target: Node) -> Node:
    """log(1 + e^−|x|), plus |x| times the target's probability of the class that x rejects."""
    weight = where(x < 0, target, 1 - target)
    return where(equal(weight, 0), 0, weight * abs(x)) + softplus_tail(x)


def binary_cross_entropy_derivative(x: Node, target: Node) -> Node:
    """σ(x) − target, computed from σ(−|x|), which has full relative accuracy."""
    tail = sigmoid_tail(x)
    return where(x < 0, tail - target, (1 - target) - tail)


SIGMOID = CompositeOp(
    "sigmoid",
    restricted.sigmoid,
    restricted.sigmoid_derivative,
    from_output=lambda y: y * (1 - y),
    value_and_derivative=sigmoid_with_derivative,
    second_derivative=lambda x: SigmoidTerms(x).compute_second_derivative(),
)
TANH = CompositeOp(
    "tanh",
    lambda x: attach_sign(tanh_of_magnitude(abs(x)), x),
    tanh_derivative,
    from_output=lambda y: fma(-y, y, 1),
    value_and_derivative=tanh_with_derivative,
    second_derivative=tanh_second_derivative,
)
SOFTSIGN = CompositeOp(
    "softsign",
    softsign,
    softsign_derivative,
    second_derivative=(softsign_derivative, softsign_derivative_ratio),
)
SOFTPLUS = CompositeOp(
    "softplus",
    lambda x, beta: restricted.add_softplus_tail(maximum(x, 0), x, beta),
    partial(restricted.call_with_rate, restricted.sigmoid),
    parameter_derivatives=(softplus_beta_derivative,),
    second_derivative=softplus_second_derivative,
    parameter_second_derivatives={
        (0, 1): softplus_mixed_derivative,
        (1, 1): softplus_beta_second_derivative,
    },
)
LOG_SIGMOID = CompositeOp(
    "log_sigmoid",
    lambda x: minimum(x, 0) - softplus_tail(x),
    lambda x: restricted.sigmoid(x, -1),
    second_derivative=lambda x: -restricted.sigmoid_derivative(x),
)
TANH_SHRINK = CompositeOp(
    "tanh_shrink",
    tanh_shrink,
    tanh_shrink_derivative,
    saturates=False,
    second_derivative=lambda x: -tanh_second_derivative(x),
)
SOFTCAP = CompositeOp(
    "softcap",
    softcap,
    lambda x, cap: tanh_derivative(_divide_by_cap(x, cap)),
    parameter_derivatives=(softcap_cap_derivative,),
    second_derivative=partial(softcap_second_derivative, 0),
    parameter_second_derivatives={
        (0, 1): partial(softcap_second_derivative, 1),
        (1, 1): partial(softcap_second_derivative, 2),
    },
)
LAPLACE = CompositeOp(
    "laplace",
    lambda x: ndtr(*_standardize(x)),
    laplace_derivative,
    second_derivative=laplace_second_derivative,
)
SQRT_SOFTPLUS = CompositeOp(
    "sqrt_softplus",
    sqrt_softplus,
    sqrt_softplus_derivative,
    saturates=False,
    second_derivative=(sqrt_softplus_derivative, sqrt_softplus_derivative_ratio),
)
SQUAREPLUS = CompositeOp(
    "squareplus",
    lambda x, b: maximum(x, 0) + _compute_squareplus_terms(x, b)[1],
    squareplus_derivative,
    parameter_derivatives=(lambda x, b: 0.25 / _compute_squareplus_terms(x, b)[0],),
    second_derivative=lambda x, b: _divide_by_root_cubed(0.5 * b, x, b),
    parameter_second_derivatives={
        (0, 1): lambda x, b: _divide_by_root_cubed(-0.25 * x, x, b),
        (1, 1): lambda x, b: _divide_by_root_cubed(x.graph.constant(-0.125), x, b),
    },
)
BINARY_CROSS_ENTROPY = CompositeOp(
    "binary_cross_entropy", binary_cross_entropy, binary_cross_entropy_derivative,
    parameter_derivatives=(lambda x, target: -x,), can_flatten=False,
    second_derivative=lambda x, target: restricted.sigmoid_derivative(x),
    parameter_second_derivatives={(0, 1): lambda x, target: propagate_nan(x, -1)},
)  # fmt: skip
