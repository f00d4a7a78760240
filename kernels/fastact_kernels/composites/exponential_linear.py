"""ELU, SELU, CELU and xIELU: polynomial for x > 0, and exponential for x < 0."""

from functools import partial

from ..ir import graph
from ..ir.composite import CompositeOp
from ..ir.graph import Node, Operand, clip, equal, fma, full_div, maximum, minimum, where
from ..math import restricted
from ..math.exponential import exp, expm1_minus_x
from ..math.restricted import exp_below_limit, expm1_of_negative, get_exp_limit, scale_by
from .piecewise import multiply_unless_zero, propagate_nan, squared_relu

# Klambauer et al. (2017): with these, mean 0 and variance 1 are a fixed point.
SELU_SCALE = 1.0507009873554804934193349852946
SELU_SCALED_ALPHA = 1.7580993408473768599402175208123


def elu(x: Node, alpha: Operand, slope: float = 1.0) -> Node:
    return where(graph.is_negative(x), alpha * expm1_of_negative(x), slope * x)


def elu_derivative(x: Node, alpha: Operand, slope: float = 1.0) -> Node:
    return where(x > 0, slope, alpha * exp_below_limit(x))


def elu_second_derivative(x: Node, alpha: Operand) -> Node:
    return where(x >= 0, 0, alpha * exp_below_limit(x))


def _avoid_overflow(z: Node, factor: Operand, fast: Node) -> Node:
    """Return `fast`, or factor·e^z where e^z alone overflows. A negative alpha makes z positive."""
    root = restricted.exp_clamped(0.5 * z)
    return graph.select_unlikely(z > get_exp_limit(z), factor * root * root, fast)


def celu(x: Node, alpha: Node) -> Node:
    z = minimum(x, 0) / alpha
    return where(x > 0, x, _avoid_overflow(z, alpha, alpha * expm1_of_negative(z)))


def celu_derivative(x: Node, alpha: Node) -> Node:
    z = minimum(x, 0) / alpha
    return _avoid_overflow(z, 1.0, exp_below_limit(z))


def celu_alpha_derivative(x: Node, alpha: Node) -> Node:
    """e^z·(1 − z) − 1. That cancels near z = 0, where −e^z·(e^−z − 1 + z) is used."""
    z = maximum(minimum(x, 0) / alpha, -get_exp_limit(x))
    return where(abs(z) < 1, -exp(z) * expm1_minus_x(clip(-z, -1, 1)), fma(exp(z), 1 - z, -1))


def celu_second_derivative(order: int, x: Node, alpha: Node) -> Node:
    """(−z)^order·e^z/alpha for z = x/alpha: the second derivative that has this order in alpha."""
    z = full_div(minimum(x, 0), alpha)
    z_low = full_div(fma(-z, alpha, x), alpha)  # e^z would amplify this rounding error to |z| ULP
    root = restricted.exp_clamped(0.5 * z)  # e^z may be out of range where the result is not
    result = full_div(root, alpha) * where(abs(z_low) < 1, fma(root, z_low, root), root)
    for _ in range(order):
        result = multiply_unless_zero(result, -z)
    return where(x >= 0, 0, result)


def xielu(x: Node, alpha_p: Node, alpha_n: Node, beta: Node) -> Node:
    limit = -restricted.get_expm1_limit(x)
    curved = fma(alpha_n, expm1_minus_x(maximum(x, limit)), beta * x)
    left = where(x < limit, scale_by(x, beta - alpha_n) - alpha_n, curved)
    right = graph.select_unlikely(equal(alpha_p, 0), scale_by(x, beta), x * fma(alpha_p, x, beta))
    return where(x > 0, right, left)


def xielu_derivative(x: Node, alpha_p: Node, alpha_n: Node, beta: Node) -> Node:
    right = graph.select_unlikely(equal(alpha_p, 0), beta, fma(2 * alpha_p, x, beta))
    return where(x > 0, right, fma(alpha_n, expm1_of_negative(x), beta))


def xielu_alpha_n_derivative(x: Node, *_: Node) -> Node:
    limit = -restricted.get_expm1_limit(x)
    return where(x > 0, 0, where(x < limit, -1 - x, expm1_minus_x(maximum(x, limit))))


ELU = CompositeOp(
    "elu",
    elu,
    elu_derivative,
    from_output=lambda y, alpha: where(y > 0, 1, y + alpha),
    parameter_derivatives=(lambda x, alpha: where(x > 0, 0, expm1_of_negative(x)),),
    second_derivative=elu_second_derivative,
    parameter_second_derivatives={(0, 1): lambda x, alpha: elu_derivative(x, 1.0, slope=0.0)},
)
SELU = CompositeOp(
    "selu",
    lambda x: elu(x, SELU_SCALED_ALPHA, SELU_SCALE),
    lambda x: elu_derivative(x, SELU_SCALED_ALPHA, SELU_SCALE),
    second_derivative=lambda x: elu_second_derivative(x, SELU_SCALED_ALPHA),
)
CELU = CompositeOp(
    "celu",
    celu,
    celu_derivative,
    parameter_derivatives=(celu_alpha_derivative,),
    second_derivative=partial(celu_second_derivative, 0),
    parameter_second_derivatives={
        (0, 1): partial(celu_second_derivative, 1),
        (1, 1): partial(celu_second_derivative, 2),
    },
)
_XIELU_DERIVATIVES = (lambda x, *_: squared_relu(x), xielu_alpha_n_derivative, lambda x, *_: x)
XIELU = CompositeOp(
    "xielu",
    xielu,
    xielu_derivative,
    parameter_derivatives=_XIELU_DERIVATIVES,
    second_derivative=lambda x, alpha_p, alpha_n, beta: where(
        x > 0, 2 * alpha_p, elu_second_derivative(x, alpha_n)
    ),
    parameter_second_derivatives={
        (0, 1): lambda x, *_: 2 * maximum(x, 0),
        (0, 2): lambda x, *_: expm1_of_negative(minimum(x, 0)),
        (0, 3): lambda x, *_: propagate_nan(x, 1),
    },
)
