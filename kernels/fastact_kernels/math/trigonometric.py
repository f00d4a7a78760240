"""sin, cos and arctan for any argument."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

from ..ir import graph
from ..ir.graph import (
    DOUBLE,
    Node,
    Operand,
    copysign,
    equal,
    floor,
    fma,
    maximum,
    minimum,
    rint,
    where,
)
from . import coefficients as fitted
from . import restricted
from .logarithmic import get_exponent_unit
from .restricted import attach_sign, evaluate_polynomial, get_coefficients, power_of_two


class ReducedAngle(NamedTuple):
    """The angle n·π/2 + r, with |r| at most about π/4. `offset` adds offset·π/2 to it."""

    biased_n: Node  # n + `_get_magic_number`, whose lowest bits are those of n
    r: Node

    def sin(self, offset: int = 0) -> Node:
        cos_r = evaluate_polynomial(self.r * self.r, (1, *get_coefficients(fitted.COSINE, self.r)))
        unsigned = self._select_by_parity(offset, self._sin_r(), cos_r)
        return graph.bit_xor(unsigned, copysign(0, self._encode_quadrant(offset)))

    def cos(self) -> Node:
        return self.sin(offset=1)

    def versine(self, offset: int = 0) -> tuple[Node, Node]:
        """1 − cos, as an integer and a fraction. Their sum does not cancel near 0."""
        square, quadrant = self.r * self.r, self._encode_quadrant(offset)
        versine_r = square * evaluate_polynomial(square, get_coefficients(fitted.VERSINE, square))
        fraction = self._select_by_parity(offset, versine_r, self._sin_r())
        integer = 1 - self._select_by_parity(offset, copysign(1, quadrant), 0)
        return integer, graph.bit_xor(fraction, copysign(0, quadrant))

    def _sin_r(self) -> Node:
        series = (1, *get_coefficients(fitted.SINE, self.r))
        return self.r * evaluate_polynomial(self.r * self.r, series)

    def _encode_quadrant(self, offset: int) -> Node:
        """Shift n's lowest two bits to the top, so that quadrants 0 to 3 are 0, 2, −0 and −2."""
        biased_n = self.biased_n + offset if offset else self.biased_n
        return graph.shift_left(biased_n, 62 if biased_n.precision == DOUBLE else 30)

    def _select_by_parity(self, offset: int, if_even: Operand, if_odd: Operand) -> Node:
        options = (if_odd, if_even) if offset % 2 else (if_even, if_odd)
        return where(equal(self._encode_quadrant(0), 0), *options)


def _get_magic_number(x: Node) -> float:
    """Adding this number rounds to an integer, which is then in the lowest bits of the sum."""
    return 1.5 * 2.0**x.precision.mantissa_bits


def _reduce_cody_waite(x: Node) -> ReducedAngle:
    """Subtract n·π/2 in three parts."""
    biased_n = fma(x, 2 / math.pi, _get_magic_number(x))
    n = biased_n - _get_magic_number(x)
    r = restricted.subtract_multiple(x, n, get_coefficients(fitted.HALF_PI, x))
    return ReducedAngle(biased_n, r)


def _look_up_digits(exponent: Node, bits: int) -> list[Node]:
    """Return four digits d, such that 2^exponent/2π is an integer plus Σ d[k]·2^(−k·bits).

    Each digit is a multiple of 2^−bits, with magnitude at most 3/4.
    """
    bit_index = maximum(exponent + bits, 0)
    first_index = floor((bit_index + 0.5) * (1 / bits))
    _, scale = power_of_two(fma(first_index, -bits, bit_index), 1.0)
    table = get_coefficients(fitted.TURN_DIGITS, exponent)
    shifted = [graph.lookup(table, first_index + k) * scale for k in range(5)]
    # The integer part of each shifted entry carries into the preceding digit.
    return [fma(rint(low), 2.0**-bits, high - rint(high)) for high, low in pairwise(shifted)]


def _reduce_payne_hanek(x: Node) -> ReducedAngle:
    """Multiply a huge x by the digits of 1/2π, skipping those that contribute only full turns.

    x may be very close to a multiple of π/2, so nothing is rounded until that is subtracted.
    """
    precision, bits = x.precision, x.precision.mantissa_bits + 1
    step, exponent_bits = 2.0**-bits, graph.bit_and(x, math.inf)
    # x = mantissa·2^exponent, and both are integers.
    mantissa = graph.bits_add(graph.bits_sub(x, exponent_bits), 2.0 ** (bits - 1))
    offset = precision.exponent_bias + precision.mantissa_bits
    exponent = fma(graph.leading_integer(exponent_bits), 1 / get_exponent_unit(x), -offset)
    digits = _look_up_digits(exponent, bits)
    integers = [rint(mantissa * digit) for digit in digits]
    fractions = [fma(mantissa, digit, -n) for digit, n in zip(digits, integers, strict=True)]
    # In turns, the angle is Σ (integers[k] + fractions[k])·stepᵏ. integers[0] can be dropped.
    n = rint(4 * fma(integers[1], step, fractions[0]))
    high = fma(integers[1], step, fma(n, -0.25, fractions[0]))
    low = fma(integers[3], step, fractions[2]) * step**2
    for term, weight in ((fractions[1], step), (integers[2], step**2)):
        total = fma(term, weight, high)
        high, low = total, low + fma(term, weight, high - total)
    tau_high, tau_low, _ = (4 * part for part in get_coefficients(fitted.HALF_PI, x))
    r = fma(high, tau_high, fma(high, tau_low, low * tau_high))
    return ReducedAngle(n + _get_magic_number(x), r + (x - x))  # NaN for an infinite x


def evaluate_reduced(
    f: Callable[[ReducedAngle], Node], x: Node,
    if_huge: Callable[[ReducedAngle], Node] | None = None,
) -> Node:  # fmt: skip
    """Reduce the angle x and apply `f`, or `if_huge` on the slow path for a huge x."""
    is_huge = abs(x) > (2.0**40 if x.precision == DOUBLE else 2.0**20)
    slow = (if_huge or f)(_reduce_payne_hanek(x))
    return graph.select_unlikely_scalarized(is_huge, slow, f(_reduce_cody_waite(x)))


def sin(x: Node) -> Node:
    """2.41 ULP."""
    return evaluate_reduced(ReducedAngle.sin, x)


def cos(x: Node) -> Node:
    """2.62 ULP."""
    return evaluate_reduced(ReducedAngle.cos, x)


def arctan(x: Node) -> Node:
    """An odd polynomial for |x| ≤ 1, else π/2 − arctan(1/x). 2.00 ULP."""
    a = abs(x)
    z = minimum(a, 1) / maximum(a, 1)
    arctan_z = fma(z, z * z * evaluate_polynomial(z * z, get_coefficients(fitted.ARCTAN, x)), z)
    return attach_sign(where(a > 1, math.pi / 2 - arctan_z, arctan_z), x)
