"""An independent reference for every elementwise function. It shares no code with the kernels.

A reference's first argument, `m`, is a namespace from arithmetic.py: NumPy and SciPy in float64 for
checking the narrower dtypes, or mpmath for checking float64. array_references.py has the other
built-in functions.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from fractions import Fraction
from math import factorial

import numpy as np

from .arithmetic import Arithmetic, Real

ReferenceFunction = Callable[..., Real]  # takes m, a finite x, and the parameters


def clip(m: Arithmetic, x: Real, low: Real, high: Real) -> Real:
    return m.where(x < low, low, m.where(x > high, high, x))


def relu(m: Arithmetic, x: Real) -> Real:
    return m.where(x > 0, x, 0)


def sigmoid(m: Arithmetic, x: Real) -> Real:
    return 1 / (1 + m.exp(-x))


def sigmoid_derivative(m: Arithmetic, x: Real) -> Real:
    return sigmoid(m, x) * sigmoid(m, -x)


def softplus(m: Arithmetic, x: Real, beta: Real = 1) -> Real:
    return relu(m, x) + m.log1p(m.exp(-abs(beta * x))) / beta


def silu_derivative(m: Arithmetic, x: Real) -> Real:
    return sigmoid(m, x) + x * sigmoid_derivative(m, x)


def elu(m: Arithmetic, x: Real, alpha: Real) -> Real:
    return m.where(x > 0, x, alpha * m.expm1(x))


def elu_derivative(m: Arithmetic, x: Real, alpha: Real) -> Real:
    return m.where(x > 0, 1, alpha * m.exp(x))


def compute_selu_constants(m: Arithmetic) -> tuple[Real, Real]:
    """Alpha and scale, from the closed form in Klambauer et al. (2017), equation 14."""
    one = m.number(1)
    tail, far_tail, e = 2 * m.ncdf(-one), 2 * m.ncdf(-2 * one), m.exp(one)
    alpha = m.sqrt(2 / m.pi) / (1 - tail * m.sqrt(e))
    left = far_tail * e**2 / 2 - tail * m.sqrt(e) + one / 2  # E[(eˣ − 1)²; x < 0]
    return alpha, 1 / m.sqrt(one / 2 + alpha**2 * left)


def selu(m: Arithmetic, x: Real, function: ReferenceFunction = elu) -> Real:
    alpha, scale = compute_selu_constants(m)
    return scale * function(m, x, alpha)


def gelu_argument(m: Arithmetic, x: Real, cubic: Real = 1) -> Real:
    return 2 * m.sqrt(2 / m.pi) * (x + cubic * m.number("0.044715") * x * x * x)


def gelu_tanh_derivative(m: Arithmetic, x: Real) -> Real:
    z = gelu_argument(m, x)
    return sigmoid(m, z) + gelu_argument(m, x, 3) * sigmoid_derivative(m, z)


def mish_derivative(m: Arithmetic, x: Real) -> Real:
    inner = softplus(m, x)
    return m.tanh(inner) + x * sigmoid(m, x) * 4 * sigmoid_derivative(m, 2 * inner)


def hard_sigmoid_derivative(m: Arithmetic, x: Real, slope: Real, offset: Real) -> Real:
    line = slope * x + offset
    return m.where(line > 0, m.where(line < 1, slope, 0), 0)


def boxcar(m: Arithmetic, x: Real, low: Real, high: Real) -> Real:
    return m.where(x > low, m.where(x < high, 1, 0), 0)


def select_series(m: Arithmetic, x: Real, series: dict[int, Fraction], direct: Real) -> Real:
    """Return Σ series[k]·xᵏ near 0, where `direct` cancels, and `direct` elsewhere."""
    small = m.where(abs(x) < 0.01, x, 0)
    total = sum(m.number(c.numerator) / c.denominator * small**k for k, c in series.items())
    return m.where(abs(x) < 0.01, total, direct)


def expm1_minus_x(m: Arithmetic, x: Real) -> Real:
    series = {k: Fraction(1, factorial(k)) for k in range(2, 11)}
    return select_series(m, x, series, m.expm1(x) - x)


def tanh_shrink(m: Arithmetic, x: Real) -> Real:
    """x − tanh x. Near 0, it uses the series of x·cosh x − sinh x."""
    series = {k: Fraction(k - 1, factorial(k)) for k in range(3, 13, 2)}
    near_zero = select_series(m, x, series, 0) * 2 / (m.exp(x) + m.exp(-x))
    return m.where(abs(x) < 0.01, near_zero, x - m.tanh(x))


def celu_alpha_derivative(m: Arithmetic, x: Real, alpha: Real) -> Real:
    z = m.where(x > 0, 0, x / alpha)
    series = {k: Fraction(1 - k, factorial(k)) for k in range(2, 11)}
    return select_series(m, z, series, m.exp(z) * (1 - z) - 1)


def softplus_beta_derivative(m: Arithmetic, x: Real, beta: Real) -> Real:
    """(x·σ(beta·x) − softplus)/beta, which is even in x."""
    return (-abs(x) * sigmoid(m, -abs(x) * beta) - softplus(m, -abs(x), beta)) / beta


def squareplus(m: Arithmetic, x: Real, b: Real) -> Real:
    root = m.sqrt(x * x + b)
    return m.where(x > 0, (x + root) / 2, b / 2 / (root + abs(x)))


def softcap_cap_derivative(m: Arithmetic, x: Real, cap: Real) -> Real:
    z = x / cap
    t = m.tanh(z)
    near_zero = z * t * t - tanh_shrink(m, z)
    return m.where(abs(z) < 1, near_zero, t - z * 4 * sigmoid_derivative(m, 2 * z))


def scaled_sine(m: Arithmetic, x: Real, alpha: Real) -> Real:
    """sin(alpha·x)/alpha, or its limit for alpha = 0."""
    return m.where(alpha == 0, x, m.sin(alpha * x) / m.where(alpha == 0, 1, alpha))


def xielu(m: Arithmetic, x: Real, alpha_p: Real, alpha_n: Real, beta: Real) -> Real:
    far = alpha_n * m.expm1(x) + (beta - alpha_n) * x
    left = m.where(x < -1, far, alpha_n * expm1_minus_x(m, x) + beta * x)
    return m.where(x > 0, alpha_p * x * x + beta * x, left)


def laplace_argument(m: Arithmetic, x: Real) -> Real:
    return (x - m.number("0.707107")) / m.number("0.282095")


def normal_density(m: Arithmetic, x: Real) -> Real:
    return m.exp(-x * x / 2) / m.sqrt(2 * m.pi)


def gelu_derivative(m: Arithmetic, x: Real) -> Real:
    return m.ncdf(x) + x * normal_density(m, x)


def sqrt_softplus_derivative(m: Arithmetic, x: Real) -> Real:
    """For a very negative x, the quotient would be 0/0 in float64."""
    return m.where(x < -200, m.exp(x / 2), sigmoid(m, x) / m.sqrt(softplus(m, x))) / 2


@dataclass(frozen=True)
class Reference:
    """The exceptions are the tolerance exceptions of docs/accuracy.md; ulp.py applies them."""

    value: ReferenceFunction
    derivative: ReferenceFunction
    from_output: ReferenceFunction | None = None  # the derivative, as a function of y = f(x)
    defaults: dict[str, float] = field(default_factory=dict)
    test_parameters: tuple[dict[str, float], ...] = ()  # to test besides `defaults`
    crosses_zero: bool = False  # exception 2: the derivative has a zero in (−2.5, 0)
    rounds_argument: bool = False  # exception 3: the kernel rounds an inner argument
    domain: tuple[float, float] = (-np.inf, np.inf)  # an open interval
    # ∂f/∂p, by the name of parameter p.
    parameter_derivatives: dict[str, ReferenceFunction] = field(default_factory=dict)


def vary(name: str, *values: float) -> tuple[dict[str, float], ...]:
    return tuple({name: value} for value in values)


SMALL, LARGE = 2.0**-7, 2.0**7  # the parameter magnitudes that the bounds cover

REFERENCES = {
    "identity": Reference(lambda m, x: x, lambda m, x: 1, lambda m, y: 1),
    "linear": Reference(
        lambda m, x, slope: slope * x,
        lambda m, x, slope: slope,
        defaults={"slope": 1.0},
        test_parameters=vary("slope", -0.3, LARGE),
    ),
    "step": Reference(
        lambda m, x, threshold: m.where(x > threshold, 1, 0),
        lambda m, x, threshold: 0,
        defaults={"threshold": 0.0},
        test_parameters=vary("threshold", -0.3, 2.0),
    ),
    "sigmoid": Reference(sigmoid, sigmoid_derivative, lambda m, y: y * (1 - y)),
    "tanh": Reference(
        lambda m, x: m.tanh(x),
        lambda m, x: 4 * sigmoid_derivative(m, 2 * x),
        lambda m, y: (1 - y) * (1 + y),
    ),
    "softsign": Reference(lambda m, x: x / (1 + abs(x)), lambda m, x: 1 / (1 + abs(x)) ** 2),
    "relu": Reference(relu, lambda m, x: m.where(x > 0, 1, 0), lambda m, y: m.where(y > 0, 1, 0)),
    "leaky_relu": Reference(
        lambda m, x, negative_slope: m.where(x > 0, x, negative_slope * x),
        lambda m, x, negative_slope: m.where(x > 0, 1, negative_slope),
        lambda m, y, negative_slope: m.where(y > 0, 1, negative_slope),
        defaults={"negative_slope": 0.01},
        test_parameters=vary("negative_slope", 0.2, -3.3),
    ),
    "elu": Reference(
        elu,
        elu_derivative,
        lambda m, y, alpha: m.where(y > 0, 1, y + alpha),
        defaults={"alpha": 1.0},
        test_parameters=vary("alpha", SMALL, 1.37, LARGE, -0.7),
        parameter_derivatives={"alpha": lambda m, x, alpha: m.where(x > 0, 0, m.expm1(x))},
    ),
    "softplus": Reference(
        softplus,
        lambda m, x, beta: sigmoid(m, beta * x),
        defaults={"beta": 1.0},
        test_parameters=vary("beta", SMALL, 0.35, 1.37, 11.0, LARGE),
        parameter_derivatives={"beta": softplus_beta_derivative},
        rounds_argument=True,
    ),
    "gelu": Reference(lambda m, x: x * m.ncdf(x), gelu_derivative, crosses_zero=True),
    "gelu_tanh": Reference(
        lambda m, x: x * sigmoid(m, gelu_argument(m, x)),
        gelu_tanh_derivative,
        crosses_zero=True,
        rounds_argument=True,
    ),
    "silu": Reference(lambda m, x: x * sigmoid(m, x), silu_derivative, crosses_zero=True),
    "swish": Reference(
        lambda m, x, beta, scale: scale * (x * sigmoid(m, beta * x)),
        lambda m, x, beta, scale: scale * silu_derivative(m, beta * x),
        defaults={"beta": 1.0, "scale": 1.0},
        test_parameters=(
            *vary("beta", SMALL, 1.702, LARGE, -0.7),
            *vary("scale", 1.375),
            {"beta": 1.21, "scale": 1.21},
            {"beta": 0.013, "scale": -97.0},
        ),
        parameter_derivatives={
            "beta": lambda m, x, beta, scale: scale * x * sigmoid_derivative(m, beta * x) * x,
            "scale": lambda m, x, beta, scale: x * sigmoid(m, beta * x),
        },
        crosses_zero=True,
        rounds_argument=True,
    ),
    "log_sigmoid": Reference(lambda m, x: -softplus(m, -x), lambda m, x: sigmoid(m, -x)),
    "mish": Reference(lambda m, x: x * m.tanh(softplus(m, x)), mish_derivative, crosses_zero=True),
    "selu": Reference(selu, lambda m, x: selu(m, x, elu_derivative)),
    "celu": Reference(
        lambda m, x, alpha: m.where(x > 0, x, alpha * m.expm1(x / alpha)),
        lambda m, x, alpha: m.where(x > 0, 1, m.exp(x / alpha)),
        defaults={"alpha": 1.0},
        test_parameters=vary("alpha", SMALL, 1.37, LARGE, -SMALL, -1.37),
        parameter_derivatives={"alpha": celu_alpha_derivative},
        rounds_argument=True,
    ),
    "relu6": Reference(lambda m, x: clip(m, x, 0, 6), lambda m, x: boxcar(m, x, 0, 6)),
    "hard_swish": Reference(
        lambda m, x: x * clip(m, x + 3, 0, 6) / 6,
        lambda m, x: m.where(x <= -3, 0, m.where(x >= 3, 1, (2 * x + 3) / 6)),
    ),
    "hard_tanh": Reference(
        lambda m, x, min_val, max_val: clip(m, x, min_val, max_val),
        lambda m, x, min_val, max_val: boxcar(m, x, min_val, max_val),
        defaults={"min_val": -1.0, "max_val": 1.0},
        test_parameters=({"min_val": 0.3, "max_val": 5.0},),
    ),
    "hard_sigmoid": Reference(
        lambda m, x, slope, offset: clip(m, slope * x + offset, 0, 1),
        hard_sigmoid_derivative,
        defaults={"slope": 1 / 6, "offset": 0.5},
        test_parameters=(*vary("slope", 0.2, -1.3, LARGE), {"slope": SMALL, "offset": -0.3}),
        rounds_argument=True,
    ),
    "squared_relu": Reference(lambda m, x: relu(m, x) ** 2, lambda m, x: 2 * relu(m, x)),
    "hard_shrink": Reference(
        lambda m, x, lambd: m.where(abs(x) <= lambd, 0, x),
        lambda m, x, lambd: m.where(abs(x) <= lambd, 0, 1),
        defaults={"lambd": 0.5},
        test_parameters=vary("lambd", SMALL, 1.37),
    ),
    "soft_shrink": Reference(
        lambda m, x, lambd: x - clip(m, x, -lambd, lambd),
        lambda m, x, lambd: m.where(abs(x) <= lambd, 0, 1),
        defaults={"lambd": 0.5},
        test_parameters=vary("lambd", SMALL, 1.37),
    ),
    "threshold": Reference(
        lambda m, x, threshold, value: m.where(x <= threshold, value, x),
        lambda m, x, threshold, value: m.where(x <= threshold, 0, 1),
        defaults={"threshold": 0.0, "value": 0.0},
        test_parameters=({"threshold": -0.3, "value": 1.37},),
    ),
    "sparse_plus": Reference(
        lambda m, x: m.where(x <= -1, 0, m.where(x >= 1, x, (x + 1) ** 2 / 4)),
        lambda m, x: (clip(m, x, -1, 1) + 1) / 2,
    ),
    "sparse_sigmoid": Reference(
        lambda m, x: (clip(m, x, -1, 1) + 1) / 2, lambda m, x: boxcar(m, x, -1, 1) / 2
    ),
    "exponential": Reference(lambda m, x: m.exp(x), lambda m, x: m.exp(x)),
    "tanh_shrink": Reference(tanh_shrink, lambda m, x: m.tanh(x) ** 2),
    "squareplus": Reference(
        squareplus,
        lambda m, x, b: squareplus(m, x, b) / m.sqrt(x * x + b),
        defaults={"b": 4.0},
        test_parameters=vary("b", SMALL, 1.37, LARGE),
        parameter_derivatives={"b": lambda m, x, b: 0.25 / m.sqrt(x * x + b)},
    ),
    "softcap": Reference(
        lambda m, x, cap: cap * m.tanh(x / cap),
        lambda m, x, cap: 4 * sigmoid_derivative(m, 2 * x / cap),
        defaults={"cap": 30.0},
        test_parameters=vary("cap", SMALL, 1.37, 50.0, LARGE),
        parameter_derivatives={"cap": softcap_cap_derivative},
        rounds_argument=True,
    ),
    "snake": Reference(
        lambda m, x, alpha: x + m.sin(alpha * x) * scaled_sine(m, x, alpha),
        lambda m, x, alpha: (m.sin(alpha * x) + m.cos(alpha * x)) ** 2,
        defaults={"alpha": 1.0},
        test_parameters=vary("alpha", SMALL, 1.37, LARGE, -0.7),
        parameter_derivatives={
            "alpha": lambda m, x, alpha: (
                scaled_sine(m, x, alpha) * (2 * x * m.cos(alpha * x) - scaled_sine(m, x, alpha))
            )
        },
        rounds_argument=True,
    ),
    "xielu": Reference(
        xielu,
        lambda m, x, alpha_p, alpha_n, beta: (
            beta + m.where(x > 0, 2 * alpha_p * x, alpha_n * m.expm1(x))
        ),
        defaults={"alpha_p": 0.8, "alpha_n": 0.8, "beta": 0.5},
        test_parameters=(
            *vary("beta", 0.0, 0.8, -1.37),
            {"alpha_p": -SMALL, "alpha_n": LARGE, "beta": SMALL},
        ),
        parameter_derivatives={
            "alpha_p": lambda m, x, **_: relu(m, x) ** 2,
            "alpha_n": lambda m, x, **_: m.where(x > 0, 0, expm1_minus_x(m, x)),
            "beta": lambda m, x, **_: x,
        },
    ),
    "laplace": Reference(
        lambda m, x: m.ncdf(laplace_argument(m, x)),
        lambda m, x: normal_density(m, laplace_argument(m, x)) / m.number("0.282095"),
        rounds_argument=True,
    ),
    "sqrt_softplus": Reference(lambda m, x: m.sqrt(softplus(m, x)), sqrt_softplus_derivative),
    "gelu_10": Reference(
        lambda m, x: clip(m, x * m.ncdf(x), -10, 10),
        lambda m, x: m.where(x > 10, 0, gelu_derivative(m, x)),
        crosses_zero=True,
    ),
}


def nan_where(m: Arithmetic, is_undefined: Real, value: Real) -> Real:
    return m.where(is_undefined, np.nan, value)


def erf_derivative(m: Arithmetic, x: Real) -> Real:
    return 2 / m.sqrt(m.pi) * m.exp(-x * x)


def power_derivative(m: Arithmetic, a: Real, b: Real) -> Real:
    """b − 1 would round away the parity of a huge b, so it is used only where a is 0."""
    at_zero = m.where(b == 0, 0, b * m.power(abs(a), b - 1))
    return m.where(a == 0, at_zero, b * m.power(a, b) / a)


# The NumPy and SciPy functions that `fuse` supports, by their names in kernels/tools/accuracy.json.
MATH = {
    "np.exp": REFERENCES["exponential"],
    "np.exp2": Reference(lambda m, x: m.exp2(x), lambda m, x: m.log(2) * m.exp2(x)),
    "np.expm1": Reference(lambda m, x: m.expm1(x), lambda m, x: m.exp(x)),
    "np.log": Reference(
        lambda m, x: m.log(x), lambda m, x: nan_where(m, x < 0, 1 / x), domain=(0, np.inf)
    ),
    "np.log2": Reference(
        lambda m, x: m.log2(x),
        lambda m, x: nan_where(m, x < 0, 1 / (x * m.log(2))),
        domain=(0, np.inf),
    ),
    "np.log1p": Reference(
        lambda m, x: m.log1p(x), lambda m, x: nan_where(m, x < -1, 1 / (1 + x)), domain=(-1, np.inf)
    ),
    "np.sqrt": Reference(lambda m, x: m.sqrt(x), lambda m, x: 0.5 / m.sqrt(x), domain=(0, np.inf)),
    "np.floor": Reference(lambda m, x: m.floor(x), lambda m, x: nan_where(m, x != x, 0)),
    "np.ceil": Reference(lambda m, x: m.ceil(x), lambda m, x: nan_where(m, x != x, 0)),
    "np.trunc": Reference(lambda m, x: m.trunc(x), lambda m, x: nan_where(m, x != x, 0)),
    "np.rint": Reference(lambda m, x: m.rint(x), lambda m, x: nan_where(m, x != x, 0)),
    "np.arctan": Reference(lambda m, x: m.arctan(x), lambda m, x: 1 / (1 + x * x)),
    "np.arcsinh": Reference(lambda m, x: m.arcsinh(x), lambda m, x: 1 / m.sqrt(1 + x * x)),
    "np.arctanh": Reference(
        lambda m, x: m.arctanh(x),
        lambda m, x: nan_where(m, abs(x) > 1, 1 / ((1 - x) * (1 + x))),
        domain=(-1, 1),
    ),
    "np.sinh": Reference(lambda m, x: m.sinh(x), lambda m, x: m.cosh(x)),
    "np.cosh": Reference(lambda m, x: m.cosh(x), lambda m, x: m.sinh(x)),
    "np.sin": Reference(lambda m, x: m.sin(x), lambda m, x: m.cos(x)),
    "np.cos": Reference(lambda m, x: m.cos(x), lambda m, x: -m.sin(x)),
    "special.erf": Reference(lambda m, x: m.erf(x), erf_derivative),
    "special.erfc": Reference(lambda m, x: m.erfc(x), lambda m, x: -erf_derivative(m, x)),
    "special.ndtr": Reference(lambda m, x: m.ncdf(x), normal_density),
    "special.log_ndtr": Reference(
        lambda m, x: m.log_ndtr(x), lambda m, x: m.sqrt(2 / m.pi) / m.erfcx(-x / m.sqrt(2))
    ),
    "special.logit": Reference(
        lambda m, x: m.logit(x),
        lambda m, x: nan_where(m, (x < 0) | (x > 1), 1 / abs(x * (1 - x))),
        domain=(0, 1),
    ),
}
BINARY_MATH = {
    "np.logaddexp": Reference(
        lambda m, a, b: m.where(a > b, a, b) + m.log1p(m.exp(-abs(a - b))),
        lambda m, a, b: sigmoid(m, a - b),
        parameter_derivatives={"b": lambda m, a, b: sigmoid(m, b - a)},
    ),
    "np.hypot": Reference(
        lambda m, a, b: m.hypot(a, b),
        lambda m, a, b: a / m.hypot(a, b),
        parameter_derivatives={"b": lambda m, a, b: b / m.hypot(a, b)},
    ),
    "special.xlogy": Reference(
        lambda m, a, b: m.where((a == 0) & (b == b), 0, a * m.log(b)),
        lambda m, a, b: m.log(b),
        parameter_derivatives={
            "b": lambda m, a, b: m.where((a == 0) & (b == b), 0, nan_where(m, b < 0, a / b))
        },
    ),
    "np.power": Reference(
        lambda m, a, b: m.power(a, b),
        power_derivative,
        parameter_derivatives={
            "b": lambda m, a, b: m.where((a == 0) & (b >= 0), 0, m.power(a, b) * m.log(a))
        },
    ),
}
VARIANTS = {"quick_gelu": replace(REFERENCES["swish"], defaults={"beta": 1.702, "scale": 1.0})}
ALL_REFERENCES = REFERENCES | VARIANTS | MATH | BINARY_MATH

# Gated activation → the activation that it applies to its `gate` argument.
GATES = {"swiglu": "silu", "geglu": "gelu", "reglu": "relu"}
