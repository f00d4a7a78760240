"""Piecewise linear and quadratic activations. At a breakpoint, the derivative is PyTorch's."""

from collections.abc import Callable

from ..ir import graph
from ..ir.composite import CompositeOp
from ..ir.graph import Node, Operand, clip, fma, isnan, maximum, minimum, where
from ..math.restricted import scale_by


def propagate_nan(x: Node, value: Operand) -> Node:
    """Return `value`, or NaN where x is NaN. Comparisons with x would lose the NaN."""
    return where(isnan(x), x, value)


def mark_undefined(x: Node) -> Node:
    """For an x that is NaN: return NaN, with NaN for its derivatives of every order."""
    return graph.custom_vjp(x, _propagate_undefined, x)


def _propagate_undefined(dy: Node, x: Node) -> list[Node]:
    return [dy * mark_undefined(x)]


def multiply_unless_zero(decaying: Node, growing: Node) -> Node:
    """The product, but 0 where `decaying` has reached 0, even if `growing` is infinite."""
    return where(graph.equal(decaying, 0), 0, decaying * growing)


def indicator(x: Node, condition: Node, value: Operand = 1.0) -> Node:
    """`value` where `condition` is true, else 0; NaN where x is NaN."""
    return propagate_nan(x, where(condition, value, 0))


def boxcar(x: Node, low: Operand, high: Operand, value: Operand = 1.0) -> Node:
    return indicator(x, (x > low) & (x < high), value)


def zero_derivative(x: Node, *parameters: Node) -> Node:
    return propagate_nan(x, 0)


def unit_derivative(x: Node) -> Node:
    return propagate_nan(x, 1)


def step(x: Node, threshold: Operand = 0.0) -> Node:
    return indicator(x, x > threshold)


def leaky_relu(x: Node, negative_slope: Node) -> Node:
    return where(graph.is_negative(x), scale_by(x, negative_slope), x)


def leaky_relu_derivative(x: Node, negative_slope: Node) -> Node:
    return propagate_nan(x, where(x > 0, 1, negative_slope))


def hard_sigmoid(x: Node, slope: Node, offset: Node) -> Node:
    """(x + offset/slope)·slope, clipped: with the defaults, this form is exactly 0 and 1 at ∓3."""
    shift = offset / slope
    is_nonfinite = isnan(shift - shift)
    line = graph.select_unlikely(is_nonfinite, scale_by(x, slope) + offset, (x + shift) * slope)
    return clip(line, 0, 1)


def hard_sigmoid_derivative(x: Node, slope: Node, offset: Node) -> Node:
    x0, x1 = -offset / slope, (1 - offset) / slope  # where the line is 0 and 1
    return boxcar(x, where(slope > 0, x0, x1), where(slope > 0, x1, x0), slope)


def hard_swish(x: Node) -> Node:
    x = maximum(x, -3)
    return x * minimum((x + 3) * (1 / 6), 1)


def hard_swish_derivative(x: Node) -> Node:
    return where(x <= -3, 0, where(x >= 3, 1, fma(x, 2, 3) * (1 / 6)))


def squared_relu(x: Node) -> Node:
    return maximum(x, 0) * maximum(x, 0)


def sparse_sigmoid(x: Node) -> Node:
    return clip(fma(x, 0.5, 0.5), 0, 1)


def sparse_plus(x: Node) -> Node:
    return where(x >= 1, x, sparse_sigmoid(x) * sparse_sigmoid(x))


def define_piecewise(
    name: str, value: Callable[..., Node], *derivatives: Callable[..., Node],
    from_output: Callable[..., Node] | None = None,
    second_derivative: Callable[..., Node] | None = None,
) -> CompositeOp:  # fmt: skip
    """`derivatives` are with respect to x, and then to each parameter."""
    return CompositeOp(
        name, value, derivatives[0], from_output, True, derivatives[1:],
        second_derivative=second_derivative,
    )  # fmt: skip


IDENTITY = define_piecewise("identity", lambda x: x, unit_derivative, from_output=unit_derivative)
LINEAR = define_piecewise("linear", scale_by, propagate_nan, lambda x, slope: x)
STEP = define_piecewise("step", step, zero_derivative, zero_derivative)
RELU = define_piecewise("relu", lambda x: maximum(x, 0), step, from_output=step)
LEAKY_RELU = define_piecewise(
    "leaky_relu", leaky_relu, leaky_relu_derivative, lambda x, slope: minimum(x, 0),
    from_output=leaky_relu_derivative,
)  # fmt: skip
RELU6 = define_piecewise("relu6", lambda x: clip(x, 0, 6), lambda x: boxcar(x, 0, 6))
HARD_TANH = define_piecewise(
    "hard_tanh", clip, boxcar,
    lambda x, low, high: indicator(x, x <= low),
    lambda x, low, high: indicator(x, (x >= high) & (x > low)),
)  # fmt: skip
HARD_SIGMOID = define_piecewise(
    "hard_sigmoid", hard_sigmoid, hard_sigmoid_derivative,
    lambda x, slope, offset: boxcar(hard_sigmoid(x, slope, offset), 0, 1, x),
    lambda x, slope, offset: boxcar(hard_sigmoid(x, slope, offset), 0, 1),
)  # fmt: skip
HARD_SWISH = define_piecewise("hard_swish", hard_swish, hard_swish_derivative)
SQUARED_RELU = define_piecewise("squared_relu", squared_relu, lambda x: 2 * maximum(x, 0))
SPARSE_SIGMOID = define_piecewise("sparse_sigmoid", sparse_sigmoid, lambda x: boxcar(x, -1, 1, 0.5))
# Differentiating sparse_sigmoid's clip would give 0 just below 1, where its argument rounds to 1.
SPARSE_PLUS = define_piecewise(
    "sparse_plus", sparse_plus, sparse_sigmoid, second_derivative=SPARSE_SIGMOID.derivative
)
