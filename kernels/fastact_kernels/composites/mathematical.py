"""The mathematical functions of NumPy and SciPy that `fuse` supports, as composite ops."""

import math
from functools import partial

from ..ir.composite import CompositeOp
from ..ir.graph import Node, apply_op, equal, floor, fma, full_div, rint, sqrt, where
from ..ir.ops import Op
from ..math import gaussian, logarithmic, power
from ..math import second_derivatives as second
from ..math.exponential import exp, exp2, exp2_derivative, expm1_and_exp
from ..math.hyperbolic import cosh, sinh
from ..math.hypot import hypot, hypot_derivative
from ..math.logarithmic import arcsinh, log, log1p, log_derivative, logit, logit_derivative
from ..math.restricted import LOG2_E
from ..math.trigonometric import arctan, cos, sin
from .piecewise import define_piecewise, indicator, step, zero_derivative


def _erf_derivative(x: Node, sign: int = 1) -> Node:
    return gaussian.erfc_tail(x).density(sign * 2 / math.sqrt(math.pi))


EXP = CompositeOp("exp", exp, exp, second_derivative=exp)
EXP2 = CompositeOp("exp2", exp2, exp2_derivative, second_derivative=second.exp2_second_derivative)
EXPM1 = CompositeOp(
    "expm1",
    lambda x: expm1_and_exp(x)[0],
    lambda x: expm1_and_exp(x)[1],
    second_derivative=lambda x: expm1_and_exp(x)[1],
)
LOG = CompositeOp(
    "log",
    log,
    log_derivative,
    saturates=False,
    poles=(0,),
    second_derivative=(log_derivative, lambda x: -log_derivative(x)),
)
LOG1P = CompositeOp(
    "log1p",
    log1p,
    lambda x: log_derivative(1 + x),
    saturates=False,
    poles=(-1,),
    second_derivative=(lambda x: log_derivative(1 + x), lambda x: -log_derivative(1 + x)),
)
LOGIT = CompositeOp(
    "logit",
    logit,
    logit_derivative,
    saturates=False,
    poles=(0, 1),
    second_derivative=(logit_derivative, second.logit_derivative_ratio),
)
ARCSINH = CompositeOp(
    "arcsinh",
    arcsinh,
    logarithmic.arcsinh_derivative,
    saturates=False,
    second_derivative=(
        logarithmic.arcsinh_derivative,
        lambda x: -second.divide_by_square_plus_one(x),
    ),
)
LOGADDEXP = CompositeOp(
    "logaddexp",
    logarithmic.logaddexp,
    lambda a, b: logarithmic.logaddexp_derivatives(a, b)[0],
    parameter_derivatives=(lambda a, b: logarithmic.logaddexp_derivatives(a, b)[1],),
    second_derivative=second.logaddexp_second_derivative,
    parameter_second_derivatives={
        (0, 1): lambda a, b: -second.logaddexp_second_derivative(a, b),
        (1, 1): second.logaddexp_second_derivative,
    },
)
POWER = CompositeOp(
    "power",
    power.power,
    power.base_derivative,
    parameter_derivatives=(power.exponent_derivative,),
    saturates=False,
    poles=(0,),
    second_derivative=(second.power_first_factor, second.power_second_factor),
    parameter_second_derivatives={
        (0, 1): second.power_mixed_derivative,
        (1, 1): second.power_exponent_second_derivative,
    },
)
SQRT = CompositeOp(
    "sqrt",
    sqrt,
    lambda x: 0.5 / sqrt(x),
    saturates=False,
    poles=(0,),
    second_derivative=(lambda x: 0.5 / sqrt(x), lambda x: -0.5 * log_derivative(x)),
)
FLOOR = CompositeOp("floor", floor, zero_derivative, is_piecewise=True)
RINT = CompositeOp("rint", rint, zero_derivative, is_piecewise=True)
SIN = CompositeOp("sin", sin, cos, saturates=False, second_derivative=lambda x: -sin(x))
COS = CompositeOp(
    "cos", cos, lambda x: -sin(x), saturates=False, second_derivative=lambda x: -cos(x)
)
ARCTAN = CompositeOp(
    "arctan",
    arctan,
    lambda x: 1 / fma(x, x, 1),
    second_derivative=(
        lambda x: 1 / fma(x, x, 1),
        lambda x: -2 * second.divide_by_square_plus_one(x),
    ),
)
ERF = CompositeOp(
    "erf", gaussian.erf, _erf_derivative, second_derivative=second.erf_second_derivative
)
ERFC = CompositeOp(
    "erfc",
    gaussian.erfc,
    lambda x: _erf_derivative(x, sign=-1),
    second_derivative=lambda x: second.erf_second_derivative(x, sign=-1),
)
NDTR = CompositeOp(
    "ndtr",
    gaussian.ndtr,
    lambda x: gaussian.normal_tail(x).density(gaussian.INV_SQRT_2PI),
    second_derivative=second.ndtr_second_derivative,
)
LOG_NDTR = CompositeOp(
    "log_ndtr",
    gaussian.log_ndtr,
    gaussian.log_ndtr_derivative,
    second_derivative=gaussian.log_ndtr_second_derivative,
)
LOG2 = CompositeOp(
    "log2",
    logarithmic.log2,
    lambda x: log_derivative(x, LOG2_E),
    saturates=False,
    poles=(0,),
    second_derivative=(lambda x: log_derivative(x, LOG2_E), lambda x: -log_derivative(x)),
)
SINH = CompositeOp("sinh", sinh, cosh, saturates=False, second_derivative=sinh)
COSH = CompositeOp("cosh", cosh, sinh, saturates=False, second_derivative=cosh)
ARCTANH = CompositeOp(
    "arctanh",
    logarithmic.arctanh,
    logarithmic.arctanh_derivative,
    saturates=False,
    poles=(-1, 1),
    second_derivative=(
        logarithmic.arctanh_derivative,
        lambda x: 2 * x * logarithmic.arctanh_derivative(x),
    ),
)
_HYPOT_A, _HYPOT_B = partial(hypot_derivative, 0), partial(hypot_derivative, 1)  # ∂/∂a and ∂/∂b
HYPOT = CompositeOp(
    "hypot",
    hypot,
    _HYPOT_A,
    parameter_derivatives=(_HYPOT_B,),
    can_flatten=False,
    saturates=False,
    second_derivative=(_HYPOT_B, lambda a, b: full_div(_HYPOT_B(a, b), hypot(a, b))),
    parameter_second_derivatives={
        (0, 1): (_HYPOT_A, lambda a, b: -full_div(_HYPOT_B(a, b), hypot(a, b))),
        (1, 1): (_HYPOT_A, lambda a, b: full_div(_HYPOT_A(a, b), hypot(a, b))),
    },
)
CEIL = define_piecewise("ceil", partial(apply_op, Op.CEIL), zero_derivative)
TRUNC = define_piecewise("trunc", partial(apply_op, Op.TRUNC), zero_derivative)
HEAVISIDE = define_piecewise(
    "heaviside",
    lambda x, at_zero: where(equal(x, 0), at_zero, step(x)),
    zero_derivative,
    lambda x, at_zero: indicator(x, equal(x, 0)),
)
# `fuse` exposes each of these under its name.
ALL = tuple(value for value in list(globals().values()) if isinstance(value, CompositeOp))

# xlogy with its arguments swapped, because `poles` refers to the first one.
SCALED_LOG = CompositeOp(
    "scaled_log",
    logarithmic.scaled_log,
    logarithmic.scaled_log_derivative,
    parameter_derivatives=(lambda x, scale: log(x),),
    saturates=False,
    poles=(0,),
    second_derivative=(
        logarithmic.scaled_log_derivative,
        lambda x, scale: where(equal(scale, 0), 0, -log_derivative(x)),
    ),
    parameter_second_derivatives={(0, 1): lambda x, scale: log_derivative(x)},
)
