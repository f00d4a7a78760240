"""An independent reference for the second derivative of every function in references.py.

The arguments are those of references.py. At a breakpoint of f or f′, the second derivative is 0.
"""

from .arithmetic import Arithmetic, Real
from .references import (
    ReferenceFunction,
    boxcar,
    erf_derivative,
    gelu_argument,
    laplace_argument,
    nan_where,
    normal_density,
    selu,
    sigmoid,
    sigmoid_derivative,
    softplus,
    sqrt_softplus_derivative,
)


def zero(m: Arithmetic, x: Real, **parameters: Real) -> Real:
    return nan_where(m, x != x, 0)


def sigmoid_second(m: Arithmetic, x: Real) -> Real:
    return -sigmoid_derivative(m, x) * m.tanh(x / 2)


def tanh_second(m: Arithmetic, x: Real) -> Real:
    return 8 * sigmoid_second(m, 2 * x)


def silu_second(m: Arithmetic, x: Real) -> Real:
    return sigmoid_derivative(m, x) * (2 - x * m.tanh(x / 2))


def elu_second(m: Arithmetic, x: Real, alpha: Real) -> Real:
    return m.where(x < 0, alpha * m.exp(x), 0)


def gelu_second(m: Arithmetic, x: Real) -> Real:
    return (2 - x * x) * normal_density(m, x)


def gelu_tanh_second(m: Arithmetic, x: Real) -> Real:
    scale, cubic = 2 * m.sqrt(2 / m.pi), m.number("0.044715")
    z, slope = gelu_argument(m, x), scale * (1 + 3 * cubic * x * x)
    bracket = 2 * slope + 6 * scale * cubic * x * x - x * slope * slope * m.tanh(z / 2)
    return sigmoid_derivative(m, z) * bracket


def mish_second(m: Arithmetic, x: Real) -> Real:
    inner, gate = softplus(m, x), sigmoid(m, x)
    bracket = 2 + x * (sigmoid(m, -x) - 2 * gate * m.tanh(inner))
    return 4 * sigmoid_derivative(m, 2 * inner) * gate * bracket


def sqrt_softplus_second(m: Arithmetic, x: Real) -> Real:
    """For a very negative x, the quotient would be 0/0 in float64."""
    ratio = m.where(x < -200, 1, sigmoid(m, x) / softplus(m, x))
    return sqrt_softplus_derivative(m, x) * (sigmoid(m, -x) - ratio / 2)


def laplace_second(m: Arithmetic, x: Real) -> Real:
    z = laplace_argument(m, x)
    return -z * normal_density(m, z) / m.number("0.282095") ** 2


def log_ndtr_second(m: Arithmetic, x: Real) -> Real:
    """The sum h + x cancels for a very negative x, so that uses the asymptotic series."""
    h, r = m.sqrt(2 / m.pi) / m.erfcx(-x / m.sqrt(2)), 1 / m.where(x < -300, x * x, 1)
    return m.where(x < -300, -1 + r * (1 + r * (-6 + r * (50 - 518 * r))), -h * (h + x))


_PIECEWISE_LINEAR = [
    "identity", "linear", "step", "relu", "leaky_relu", "relu6", "hard_tanh", "hard_sigmoid",
    "hard_shrink", "soft_shrink", "threshold", "sparse_sigmoid", "np.floor", "np.ceil",
    "np.trunc", "np.rint",
]  # fmt: skip

SECOND_DERIVATIVES: dict[str, ReferenceFunction] = {
    **dict.fromkeys(_PIECEWISE_LINEAR, zero),
    "sigmoid": sigmoid_second,
    "tanh": tanh_second,
    "softsign": lambda m, x: m.where(x == 0, 0, -m.copysign(2, x) / (1 + abs(x)) ** 3),
    "elu": elu_second,
    "softplus": lambda m, x, beta: beta * sigmoid_derivative(m, beta * x),
    "gelu": gelu_second,
    "gelu_tanh": gelu_tanh_second,
    "silu": silu_second,
    **dict.fromkeys(
        ["swish", "quick_gelu"], lambda m, x, beta, scale: scale * beta * silu_second(m, beta * x)
    ),
    "log_sigmoid": lambda m, x: -sigmoid_derivative(m, x),
    "mish": mish_second,
    "selu": lambda m, x: selu(m, x, elu_second),
    "celu": lambda m, x, alpha: m.where(x < 0, m.exp(x / alpha) / alpha, 0),
    "hard_swish": lambda m, x: boxcar(m, x, -3, 3) / m.number(3),
    "squared_relu": lambda m, x: m.where(x > 0, 2, 0),
    "sparse_plus": lambda m, x: boxcar(m, x, -1, 1) / 2,
    **dict.fromkeys(["exponential", "np.exp", "np.expm1"], lambda m, x: m.exp(x)),
    "tanh_shrink": lambda m, x: -tanh_second(m, x),
    "squareplus": lambda m, x, b: b / 2 / m.sqrt(x * x + b) ** 3,
    "softcap": lambda m, x, cap: tanh_second(m, x / cap) / cap,
    "snake": lambda m, x, alpha: 2 * alpha * m.cos(2 * alpha * x),
    "xielu": lambda m, x, alpha_p, alpha_n, beta: m.where(
        x > 0, 2 * alpha_p, elu_second(m, x, alpha_n)
    ),
    "laplace": laplace_second,
    "sqrt_softplus": sqrt_softplus_second,
    "gelu_10": lambda m, x: m.where(x >= 10, 0, gelu_second(m, x)),
    "np.exp2": lambda m, x: m.log(2) ** 2 * m.exp2(x),
    "np.log": lambda m, x: nan_where(m, x < 0, -1 / (x * x)),
    "np.log2": lambda m, x: nan_where(m, x < 0, -1 / (x * x * m.log(2))),
    "np.log1p": lambda m, x: nan_where(m, x < -1, -1 / (1 + x) ** 2),
    "np.sqrt": lambda m, x: -0.25 / m.sqrt(x) / x,
    "np.arctan": lambda m, x: -2 * x / (1 + x * x) ** 2,
    "np.arcsinh": lambda m, x: -x / m.sqrt(1 + x * x) ** 3,
    "np.arctanh": lambda m, x: nan_where(m, abs(x) > 1, 2 * x / ((1 - x) * (1 + x)) ** 2),
    "np.sinh": lambda m, x: m.sinh(x),
    "np.cosh": lambda m, x: m.cosh(x),
    "np.sin": lambda m, x: -m.sin(x),
    "np.cos": lambda m, x: -m.cos(x),
    "special.erf": lambda m, x: -2 * x * erf_derivative(m, x),
    "special.erfc": lambda m, x: 2 * x * erf_derivative(m, x),
    "special.ndtr": lambda m, x: -x * normal_density(m, x),
    "special.log_ndtr": log_ndtr_second,
    "special.logit": lambda m, x: nan_where(m, (x < 0) | (x > 1), (2 * x - 1) / (x * (1 - x)) ** 2),
}

# Tolerance exception 2: these second derivatives are differences of two terms, and cross zero. In
# the interval (of beta·x for swish), their error is in ULP of at least the magnitude.
ZERO_CROSSINGS: dict[str, tuple[tuple[float, float], float]] = {
    **dict.fromkeys(["silu", "swish", "quick_gelu", "mish"], ((-4, 4), 1 / 16)),
    "gelu_tanh": ((-2.5, 2.5), 1 / 4),
    "sqrt_softplus": ((-1, 3), 1 / 16),
}
