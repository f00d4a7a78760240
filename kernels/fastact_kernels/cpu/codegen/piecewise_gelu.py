"""float32 GELU from register tables, as max(x, 0) − a·Φ(−a) with a = |x|.

Φ(−a) decays too fast for 32 polynomial segments, but its logarithm is nearly quadratic. So the
tables approximate the exponent. With c the multiple of 1/2 nearest to a, and t = a − c,

    Φ(−a) = Φ(−c)·2^(linear·t + t²·p(t))

where Φ(−c), `linear` and p's coefficients are table entries. This needs no division.
"""

import numpy as np

from ...ir.graph import Node, apply_op, fma, maximum
from ...ir.ops import Op
from ...math.coefficients import EXP2_OF_GELU
from ...math.gaussian import ndtr
from ...math.logarithmic import log
from ...math.restricted import LOG2_E, evaluate_polynomial
from . import register_tables as tables
from .evaluation import UnaryFunction, evaluate_float64

_ZERO_SEGMENT = 26  # around a = 13, where Φ(−a) is subnormal; the tables contain 0 from here on


def _fit_tables() -> list[tables.RegisterTable]:
    """Return the tables of Φ(−c), and of the exponent's coefficients for t to t⁴."""
    centres = np.arange(_ZERO_SEGMENT)[:, None] / 2
    a = tables.compute_chebyshev_points(np.maximum(centres - 1 / 4, 0), centres + 1 / 4)
    tails = evaluate_float64(lambda c: ndtr(-c), centres).astype(np.float32).astype(np.float64)
    exponents = evaluate_float64(lambda a: LOG2_E * log(ndtr(-a)), a) - np.log2(tails)
    powers = (a - centres)[..., None] ** np.arange(1, 5)
    coefficients = tables.fit_float32_coefficients(powers, exponents, np.ones_like(a))
    padding = (0.0,) * (tables.SEGMENT_COUNT - _ZERO_SEGMENT)
    return [table + padding for table in (tuple(tails[:, 0].tolist()), *coefficients)]


def build_piecewise_gelu() -> UnaryFunction:
    fitted, magic = _fit_tables(), tables.ROUNDING_MAGIC

    def gelu(x: Node) -> Node:
        a = tables.clamp_magnitude(x, _ZERO_SEGMENT / 2)
        segment, t = a + magic / 2, apply_op(Op.REMAINDER_HALF, a)
        tail, linear, *higher = (tables.lookup_segment(table, segment) for table in fitted)
        # The full exponent reaches 126, which would leave too few fraction bits. So it is never
        # summed: the integer part of linear·t is removed before that product is rounded.
        integer = fma(linear, t, magic) - magic
        fraction = fma(t * t, evaluate_polynomial(t, higher), fma(linear, t, -integer))
        mantissa = evaluate_polynomial(fraction, (1, *EXP2_OF_GELU["single"]))
        return fma(-a * apply_op(Op.LDEXP, tail, integer), mantissa, maximum(x, 0))

    return gelu
