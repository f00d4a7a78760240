"""Round to a narrower floating-point type, like a cast to it and back. The derivative is 1."""

import math
from functools import partial

from ..ir.graph import Node, bit_and, copysign, equal, maximum, where
from .piecewise import define_piecewise


def _round(mantissa_bits: int, exponent_bias: int, x: Node) -> Node:
    """Round to nearest even: add and subtract a power of two that has the narrow type's ULP."""
    magnitude = abs(x)
    scale = where(magnitude > 2.0**60, 2.0**-60, 1)  # keeps that power of two finite
    binade = maximum(bit_and(magnitude, math.inf), 2.0 ** (1 - exponent_bias))
    offset = binade * scale * 2.0 ** (x.precision.mantissa_bits - mantissa_bits)
    rounded = ((magnitude * scale + offset) - offset) * where(magnitude > 2.0**60, 2.0**60, 1)
    largest = (2 - 2.0**-mantissa_bits) * 2.0**exponent_bias
    return copysign(where((rounded > largest) | equal(magnitude, math.inf), math.inf, rounded), x)


ROUNDINGS = {
    dtype: define_piecewise(
        f"round_to_{dtype}", partial(_round, *bits), lambda x: x.graph.constant(1)
    )
    for dtype, bits in {"float16": (10, 15), "bfloat16": (7, 127), "float32": (23, 127)}.items()
}
