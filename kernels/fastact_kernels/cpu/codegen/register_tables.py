"""Fit and evaluate piecewise polynomials whose coefficient tables stay in AVX-512 registers.

One permute instruction selects among 32 values in each lane. That makes a low-degree polynomial on
each of 32 segments cheaper than an exponential and a division.
"""

from typing import NamedTuple

import numpy as np

from ...ir.graph import Node, apply_op, fma
from ...ir.ops import Op
from ...math.restricted import evaluate_polynomial
from .evaluation import UnaryFunction, evaluate_float64
from .table_symbols import Table

SEGMENT_COUNT = 32
SAMPLES_PER_SEGMENT = 16
ROUNDING_MAGIC = 1.5 * 2**23  # a float32 sum with this has the nearest integer in its low bits
RegisterTable = tuple[float, ...]  # one value per segment


def clamp_magnitude(x: Node, bound: float) -> Node:
    """Return min(|x|, bound), or `bound` for NaN, in one instruction."""
    return apply_op(Op.CLAMP_MAGNITUDE, x, bound)


def lookup_segment(table: RegisterTable, segment: Node) -> Node:
    """Index `table` with the low five bits of `segment`'s bit pattern."""
    return apply_op(Op.REGISTER_LOOKUP, segment, payload=table)


class Grid(NamedTuple):
    """Divides [low, high] into equal segments, except that the first and the last are shorter."""

    low: float
    high: float
    # Whether the variable is x minus the segment's centre. Using x itself saves two operations,
    # but the terms cancel unless the function varies slowly.
    is_centred: bool = True

    @property
    def _segments_per_unit(self) -> float:
        return (SEGMENT_COUNT - 1) / (self.high - self.low)

    def find_segment(self, x: Node) -> Node:
        """Return a float whose low bits are the index of `x`'s segment."""
        scale = self._segments_per_unit
        return fma(x, scale, ROUNDING_MAGIC - round(self.low * scale))

    def compute_edges(self) -> Table:
        scale = self._segments_per_unit
        centres = np.arange(SEGMENT_COUNT + 1) + round(self.low * scale)
        return np.clip((centres - 0.5) / scale, self.low, self.high)


class PiecewisePolynomial(NamedTuple):
    """Callable on nodes. The result is unspecified outside `grid`, except that NaN propagates."""

    grid: Grid
    centres: RegisterTable
    coefficients: list[RegisterTable]  # in order of increasing power

    def __call__(self, x: Node) -> Node:
        segment = self.grid.find_segment(x)
        if self.grid.is_centred:
            x = x - lookup_segment(self.centres, segment)
        coefficients = [lookup_segment(table, segment) for table in self.coefficients]
        return x.graph.constant(evaluate_polynomial(x, coefficients))


def compute_chebyshev_points(low: Table, high: Table) -> Table:
    """Return a row of samples per segment. A least-squares fit at these is nearly minimax."""
    points = np.polynomial.chebyshev.chebpts1(SAMPLES_PER_SEGMENT)
    return (low + high) / 2 + (high - low) / 2 * points


def fit_float32_coefficients(powers: Table, y: Table, weights: Table) -> list[RegisterTable]:
    """Fit `y` by weighted least squares. `powers` has the shape (segment, sample, power).

    Coefficients are rounded one at a time, so that later ones compensate for the rounding error.
    """
    coefficients = []
    for k in range(powers.shape[-1]):
        pseudoinverse = np.linalg.pinv(powers[..., k:] * weights[..., None])
        rounded = np.vecdot(pseudoinverse[:, 0], y * weights).astype(np.float32)
        y = y - rounded[:, None] * powers[..., k]
        coefficients.append(tuple(rounded.tolist()))
    return coefficients


def fit_piecewise(function: UnaryFunction, grid: Grid, degree: int) -> PiecewisePolynomial:
    """Approximate `function` on `grid`, minimising the relative error."""
    edges = grid.compute_edges()[:, None]
    centres = ((edges[:-1] + edges[1:]) / 2).astype(np.float32)
    x = compute_chebyshev_points(edges[:-1], edges[1:])
    y = evaluate_float64(function, x)
    # Near a root, measure the error relative to the segment's largest value.
    weights = 1 / np.maximum(abs(y), abs(y).max(1, keepdims=True) / 4)
    powers = (x - centres * grid.is_centred)[..., None] ** np.arange(degree + 1)
    coefficients = fit_float32_coefficients(powers, y, weights)
    return PiecewisePolynomial(grid, tuple(centres[:, 0].tolist()), coefficients)
