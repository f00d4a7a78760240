"""σ′(z) and tanh(z/2) from one exponential, for the second derivatives of functions built on σ.

σ″(z) = −σ′(z)·tanh(z/2). Unlike σ′·(1 − 2σ), that does not cancel near 0.
"""

from __future__ import annotations

import math

from ..ir.graph import Node, Operand, fma, full_div, minimum, where
from ..math import restricted

# The exponential is scaled by 2^this, as a factor may lift a subnormal σ′ into the normal range.
_SCALE_LOG2 = 16


class SigmoidTerms:
    """`z_low` is the rounding error of z, which σ′ would amplify to |z| ULP."""

    def __init__(self, z: Node, z_low: Node | None = None) -> None:
        scale = 2.0**_SCALE_LOG2
        a = minimum(abs(z), restricted.get_exp_limit(z) + _SCALE_LOG2 * math.log(2))
        exp = restricted.exp_fraction(a, -1.0, _SCALE_LOG2)
        small, large = exp.power * exp.numerator, exp.denominator * scale  # e^−a = small/large
        self._inverse = 1 / (small + large)
        if exp.numerator_terms:  # large − small, from terms that do not cancel
            even, odd = exp.numerator_terms
            magnitude = fma(even, scale - exp.power, -odd * (scale + exp.power)) * self._inverse
        else:
            magnitude = restricted.tanh_of_magnitude(a, 2.0)
        self.z = restricted.attach_sign(a, z)  # clamped where σ′ is 0
        self.tanh_half = restricted.attach_sign(magnitude, z)
        self._scaled_derivative = small * (large * self._inverse)
        if z_low is not None:
            correction = where(abs(z_low) < 1, -z_low * self.tanh_half, 0)  # NaN if z is infinite
            self._scaled_derivative *= 1 + correction

    @classmethod
    def from_product(cls, x: Node, rate: Node) -> SigmoidTerms:
        z = restricted.scale_by(x, rate)
        return cls(z, None if rate.is_constant(1) else fma(x, rate, -z))

    @classmethod
    def from_quotient(cls, x: Node, divisor: Node) -> SigmoidTerms:
        z = full_div(x, divisor)
        return cls(z, full_div(fma(-z, divisor, x), divisor))

    def multiply_by_derivative(self, factor: Operand) -> Node:
        """factor·σ′(z), for |factor| < 2¹⁰⁰."""
        return self._scaled_derivative * factor * self._inverse

    def compute_second_derivative(self) -> Node:
        return self.multiply_by_derivative(-self.tanh_half)
