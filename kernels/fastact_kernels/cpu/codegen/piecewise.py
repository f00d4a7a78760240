"""AVX-512 replacements for some composite ops, nearly all built on `register_tables`.

A 32-segment polynomial cannot approximate an exponentially decaying tail. Inputs in such a tail
take a slow path that also computes an exponential, and costs more than the default decomposition.
So each grid extends well beyond typical inputs. The tests and the accuracy sweep validate the grids
and degrees.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from ...composites.exponential_linear import CELU, ELU, SELU, SELU_SCALE
from ...composites.self_gated import GELU, MISH
from ...composites.sigmoidal import LOG_SIGMOID, SOFTPLUS, TANH
from ...ir import graph
from ...ir.composite import CompositeOp
from ...ir.decompose import get_default_composite
from ...ir.graph import HALF, Node, apply_op, maximum, minimum, select_unlikely
from ...ir.ops import Op
from ...ir.program import Program
from ...locking import locked_cache
from ...math.coefficients import TANH_DENOMINATOR, TANH_NUMERATOR, TANH_SATURATION
from ...math.restricted import evaluate_polynomial, exp_below_limit, get_exp_limit
from .evaluation import UnaryFunction
from .piecewise_gelu import build_piecewise_gelu
from .register_tables import Grid, clamp_magnitude, fit_piecewise

# Each `_build_*` function approximates `f`, the op's default decomposition.


def _build_elu(f: UnaryFunction, grid: Grid, degree: int, scale: float = 1) -> UnaryFunction:
    """`f` is constant below `grid`, and equals scale·x for x ≥ 0."""
    ratio = fit_piecewise(lambda x: f(x) / x, grid, degree)

    def elu(x: Node) -> Node:
        clamped = maximum(x, grid.low)
        return graph.where(graph.is_negative(x), clamped * ratio(clamped), scale * x)

    return elu


def _build_softplus(f: UnaryFunction, grid: Grid, degree: int) -> UnaryFunction:
    tail, limit = fit_piecewise(lambda a: f(-a), grid, degree), grid.high
    return lambda x: select_unlikely(
        x < -limit, _exp_tail(x), maximum(x, 0) + tail(clamp_magnitude(x, limit))
    )


def _build_log_sigmoid(f: UnaryFunction, grid: Grid, degree: int) -> UnaryFunction:
    tail, limit = fit_piecewise(f, grid, degree), grid.high
    return lambda x: select_unlikely(
        x > limit, -_exp_tail(-x), minimum(x, 0) + tail(clamp_magnitude(x, limit))
    )


def _build_mish(f: UnaryFunction, grid: Grid, degree: int) -> UnaryFunction:
    gate = fit_piecewise(lambda x: f(x) / x, grid, degree)
    return lambda x: select_unlikely(x < grid.low, _exp_tail(x, x), x * gate(minimum(x, grid.high)))


def _build_mish_derivative(f: UnaryFunction, grid: Grid, degree: int) -> UnaryFunction:
    fit = fit_piecewise(f, grid, degree)
    return lambda x: select_unlikely(x < grid.low, _exp_tail(x, x + 1), fit(minimum(x, grid.high)))


def _exp_tail(x: Node, factor: Node | None = None) -> Node:
    """Return factor·eˣ for x < 0. `factor` is clamped, so that x = −∞ yields 0 and not NaN."""
    exponential = exp_below_limit(x, tight=True)
    return exponential if factor is None else maximum(factor, -get_exp_limit(x)) * exponential


def _rational_tanh(x: Node) -> Node:
    """tanh for 16-bit outputs. One division is faster than three register look-ups."""
    limit, coefficients = TANH_SATURATION["half"][0], TANH_NUMERATOR["half"]
    x = graph.clip(x, -limit, limit)
    square = x * x
    numerator = graph.fma(square + coefficients[1], square, coefficients[0])
    return x * numerator / evaluate_polynomial(square, TANH_DENOMINATOR["half"])


# Maps an output dtype to a function that turns the default decomposition into a faster one.
_Factories = dict[str, Callable[[UnaryFunction], UnaryFunction]]
_DTYPES = "bfloat16", "float16", "float32"


def _bind_fits(build: Callable[..., UnaryFunction], *fits: tuple[Grid, int]) -> _Factories:
    """`fits` has a grid and a degree for each of the first `len(fits)` of `_DTYPES`."""
    pairs = zip(_DTYPES, fits, strict=False)
    return {dtype: partial(build, grid=grid, degree=degree) for dtype, (grid, degree) in pairs}


_ELU_FITS = [(Grid(-10, 0, is_centred=False), 2)] * 2
_SOFTPLUS_FITS = (Grid(0, 28), 3), (Grid(0, 18), 3), (Grid(0, 20), 5)
_MISH_FITS = (Grid(-20, 5), 3), (Grid(-12, 5.75), 3), (Grid(-16, 9), 6)
_MISH_DERIVATIVE_FITS = (Grid(-18, 6), 4), (Grid(-11, 7), 4), (Grid(-16, 10.5), 7)
# These ops have at most one parameter. A replacement applies only when that is 1.
_FACTORIES: dict[tuple[CompositeOp, str], _Factories] = {
    (TANH, "value"): dict.fromkeys(_DTYPES[:2], lambda _: _rational_tanh),
    (ELU, "value"): _bind_fits(_build_elu, *_ELU_FITS),
    (CELU, "value"): _bind_fits(_build_elu, *_ELU_FITS),
    (SELU, "value"): _bind_fits(partial(_build_elu, scale=SELU_SCALE), *_ELU_FITS),
    (SOFTPLUS, "value"): _bind_fits(_build_softplus, *_SOFTPLUS_FITS),
    (LOG_SIGMOID, "value"): _bind_fits(_build_log_sigmoid, *_SOFTPLUS_FITS),
    (GELU, "value"): {"float32": lambda _: build_piecewise_gelu()},
    (MISH, "value"): _bind_fits(_build_mish, *_MISH_FITS),
    (MISH, "derivative"): _bind_fits(_build_mish_derivative, *_MISH_DERIVATIVE_FITS),
}


@locked_cache
def _replace_part(op: CompositeOp, part: str, parameter_count: int, dtype: str) -> CompositeOp:
    default = op.get_function(part)
    factory = _FACTORIES[op, part][dtype]
    approximation = factory(lambda x: default(x, *[x.graph.constant(1)] * parameter_count))

    def apply_replacement(x: Node, *parameters: Node) -> Node:
        # The wrapper stops zero-absorbing lowering from making the outlined body use x's operands.
        argument = graph.cache_between_passes(x)
        y = apply_op(Op.OUTLINED, approximation(argument), argument)
        if not parameters:
            return y
        return apply_op(Op.SELECT_IF_ONE, *parameters, y, default(x, *parameters))

    changes: dict[str, Any] = {part: apply_replacement}
    return replace(op, **changes)


def select_piecewise_composite(program: Program, call: Node) -> CompositeOp:
    """Return the composite op to decompose `call` with: a replacement, if there is one.

    A parameter of 1 produces the same bits whether it is a constant or a run-time scalar.
    """
    (op, part), parameters = call.payload, call.args[1:]
    dtype = program.dtype.name if program.precision == HALF else program.precision.dtype
    may_equal_one = all(node.is_constant(1) or node in program.scalars for node in parameters)
    if may_equal_one and dtype in _FACTORIES.get((op, part), ()):
        return _replace_part(op, part, len(parameters), dtype)
    return get_default_composite(call)
