"""Numbers as a rounded value and its rounding error, which an exponential would amplify."""

import numpy as np

from ..ir.graph import Node, Operand


def split_constant(x: Node, numerator: int, denominator: int) -> tuple[float, float]:
    """Return numerator/denominator rounded to the compute dtype of x, and the rounding error."""
    high = float(np.dtype(x.precision.dtype).type(numerator / denominator))
    n, d = high.as_integer_ratio()
    return high, (numerator * d - n * denominator) / (denominator * d)


def add_exactly(a: Node, b: Operand) -> tuple[Node, Node]:
    """Return a + b and its rounding error (2Sum)."""
    total = a + b
    rounded_b = total - a
    return total, (a - (total - rounded_b)) + (b - rounded_b)
