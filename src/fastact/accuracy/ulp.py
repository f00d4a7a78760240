"""The accuracy contract of docs/accuracy.md as code: bounds, tolerance exceptions, and errors.

Errors are in units in the last place (ULP) of the exact result. A `form` names the result that is
measured: "value", "grad", "grad.grad", "from_output", or a parameter for the derivative with
respect to it.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from .._frontend.error_bounds import ULP_BOUND_16_BIT, ULP_BOUNDS
from .arithmetic import FLOAT64, MPMATH
from .references import ALL_REFERENCES, ReferenceFunction, scaled_sine
from .second_references import SECOND_DERIVATIVES, ZERO_CROSSINGS

Array = Any
DType = Any

bfloat16 = ml_dtypes.bfloat16
_finfo: Any = ml_dtypes.finfo  # np.finfo does not support bfloat16
DTYPES = [np.dtype(cls) for cls in (np.float16, bfloat16, np.float32, np.float64)]

# Exception 5: these results are sums of two terms that cancel away from the origin. Their error is
# in ULP of the term given here, wherever that exceeds the result.
CANCELLING_TERMS: dict[tuple[str, str], ReferenceFunction] = {
    ("np.logaddexp", "value"): lambda m, a, b: m.log1p(m.exp(-abs(a - b))),
    ("xielu", "value"): lambda m, x, alpha_p, alpha_n, beta: m.where(
        x > 0, 0, m.where(x > -40, beta * x, alpha_n)
    ),
    ("xielu", "grad"): lambda m, x, beta, **_: m.where(x < 0, beta, 0),
    ("snake", "alpha"): lambda m, x, alpha: scaled_sine(m, x, alpha) ** 2,
}


def get_ulp_bound(key: str, dtype: DType) -> float:
    return ULP_BOUND_16_BIT if np.dtype(dtype).itemsize == 2 else ULP_BOUNDS[key]


def get_compute_dtype(dtype: DType) -> DType:
    return np.float64 if np.dtype(dtype).itemsize == 8 else np.float32


def get_reference_dtype(dtype: DType) -> DType:
    """Return the dtype that stores the reference values for results of `dtype`."""
    return np.longdouble if np.dtype(dtype).itemsize == 8 else np.float64


def get_underflow_threshold(dtype: DType) -> float:
    """Exception 1: a result below this magnitude may have an absolute error of this size."""
    return 1024 * float(np.finfo(get_compute_dtype(dtype)).smallest_normal)


def compute_ulp_size(values: Array, dtype: DType) -> Array:
    info = _finfo(dtype)
    exponent = np.frexp(np.clip(np.abs(values), float(info.smallest_normal), float(info.max)))[1]
    return np.ldexp(get_reference_dtype(dtype)(1), exponent - 1 - info.nmant)


class Expected(NamedTuple):
    """Reference values, and the tolerance exceptions at each of them."""

    value: Array
    unit: Array  # the error is in ULP of this magnitude, which is usually |value|
    abs_tolerance: Array  # subtracted from the absolute error

    @np.errstate(all="ignore")
    def scale_by(self, factor: Array) -> Expected:
        factor = np.asarray(factor).astype(self.value.dtype)
        size = abs(factor)
        return Expected(self.value * factor, self.unit * size, self.abs_tolerance * size)


def evaluate_reference(
    function: ReferenceFunction, x: Array, dtype: DType, parameters: Mapping[str, Array]
) -> Array:
    """Evaluate at a finite x, in mpmath if `dtype` is float64, and otherwise in float64.

    A parameter is a scalar, or an array of x's shape. It is rounded as a kernel rounds it.
    """
    rounded = {
        name: np.asarray(value).astype(get_compute_dtype(dtype)).astype(float)
        for name, value in parameters.items()
    }
    if np.dtype(dtype).itemsize < 8:
        with np.errstate(all="ignore"):
            return np.broadcast_to(function(FLOAT64, x.astype(float), **rounded), x.shape) + 0.0
    values = []
    for point in zip(*np.broadcast_arrays(x, *rounded.values()), strict=True):
        first, *others = (MPMATH.number(float(number)) for number in point)
        exact = MPMATH.number(function(MPMATH, first, **dict(zip(rounded, others, strict=True))))
        high = float(exact)
        values.append(np.longdouble(high) + (float(exact - high) if np.isfinite(high) else 0))
    return np.array(values, np.longdouble)


@np.errstate(all="ignore")
def compute_expected(name: str, form: str, x: Array, dtype: DType, **parameters: Array) -> Expected:
    """Evaluate `ALL_REFERENCES[name]` at a finite x, with its tolerance exceptions."""
    reference, compute_dtype = ALL_REFERENCES[name], get_compute_dtype(dtype)
    parameters = reference.defaults | parameters
    attribute, is_second = "derivative" if form == "grad" else form, form == "grad.grad"
    if is_second:
        function = SECOND_DERIVATIVES[name]
    else:
        function = reference.parameter_derivatives.get(form) or getattr(reference, attribute)
    # `scale` is applied last, because exception 1 applies to the unscaled factor.
    scale = np.asarray(1 if form == "scale" else parameters.get("scale", 1), compute_dtype)
    if "scale" in parameters:
        parameters["scale"] = 1
    value, x64 = evaluate_reference(function, x, dtype, parameters), x.astype(float)
    unit, threshold = np.abs(value), get_underflow_threshold(dtype)
    tolerance = np.where(unit < threshold, threshold, 0).astype(value.dtype)
    if reference.crosses_zero and form == "grad":  # exception 2
        z = x64 * parameters.get("beta", 1)
        unit = np.where((z > -2.5) & (z < 0), np.maximum(unit, 1 / 8), unit)
    if is_second and name in ZERO_CROSSINGS:
        ((low, high), magnitude), beta = ZERO_CROSSINGS[name], parameters.get("beta", 1)
        is_near_zero = (x64 * beta > low) & (x64 * beta < high)
        unit = np.where(is_near_zero, np.maximum(unit, magnitude * abs(beta)), unit)
    if term := CANCELLING_TERMS.get((name, form)):
        unit = np.maximum(unit, abs(evaluate_reference(term, x, dtype, parameters)))
    has_exact_argument = name == "softplus" and bool(np.all(parameters["beta"] == 1))
    if is_second:  # the other kernels compensate for the argument's rounding error
        has_exact_argument = name != "snake"
    if reference.rounds_argument and not has_exact_argument:  # exception 3
        step, largest = 2 * compute_ulp_size(x64, compute_dtype), np.finfo(float).max
        neighbors = [np.clip(x64 + s, -largest, largest).astype(float) for s in (-step, step)]
        below, above = (evaluate_reference(function, n, dtype, parameters) for n in neighbors)
        change = np.maximum(abs(below - value), abs(above - value))
        tolerance = tolerance + np.nan_to_num(change, nan=0, posinf=0)
        if name == "snake" and form != "value":
            # If `step` exceeds a radian of the phase, the derivative may take any value in its
            # range between the neighbors.
            alpha = abs(np.asarray(parameters["alpha"], value.dtype))
            full_ranges: dict[str, Array] = {"grad": 2, "grad.grad": 4 * alpha}
            full_range = full_ranges.get(form, 2 * abs(x.astype(value.dtype)) / alpha)
            tolerance = np.where(2 * alpha * step > 1, full_range, tolerance)
            if is_second:  # with alpha = 1 the phase is exact, unless it overflows
                tolerance *= (alpha != 1) | (abs(x64) > np.finfo(compute_dtype).max / 2)
    return Expected(value, unit, tolerance).scale_by(scale)


@np.errstate(all="ignore")
def compute_ulp_errors(actual: Array, expected: Expected, dtype: DType) -> Array:
    """Return the errors in ULP beyond the tolerance. An unexpected or missing NaN yields inf."""
    largest, wide = float(_finfo(dtype).max), get_reference_dtype(dtype)
    # Infinity counts as the first number past `largest`. Where longdouble is float64 (Windows and
    # Apple silicon), that number overflows.
    overflow = min(wide(largest) + compute_ulp_size(wide(largest), dtype), np.finfo(wide).max)
    value, threshold = np.clip(expected.value, -overflow, overflow), get_underflow_threshold(dtype)
    distance = np.abs(np.clip(actual.astype(wide), -overflow, overflow) - value)
    tolerance = np.maximum(expected.abs_tolerance, (abs(value) < threshold) * threshold)
    errors = np.maximum(distance - tolerance, 0) / compute_ulp_size(expected.unit, dtype)
    are_both_nan = np.isnan(value) & np.isnan(actual)
    return np.where(are_both_nan, 0, np.where(np.isnan(errors), np.inf, errors)).astype(float)


@np.errstate(all="ignore")
def sample_inputs(dtype: DType, count: int, seed: int = 0) -> Array:
    """Return every finite number of a 16-bit dtype, or about `count` numbers of a wider one."""
    dtype, rng = np.dtype(dtype), np.random.default_rng(seed)
    if dtype.itemsize == 2:
        x = np.arange(2**16, dtype=np.uint16).view(dtype)
        return x[np.isfinite(x)]
    info, n = np.finfo(dtype), count // 8
    underflow = -np.log(float(info.smallest_normal))  # e^−x underflows from this x
    edges = np.array([0, 1, 1.5, 3, 6, info.max, info.smallest_normal], dtype)
    edges = np.concatenate([edges, np.nextafter(edges, 0), np.nextafter(edges, np.inf)])
    groups = [
        rng.integers(0, 256, n * dtype.itemsize, np.uint8).view(dtype),  # any exponent
        rng.normal(0, 1, 2 * n),
        rng.normal(0, 4, 2 * n),
        rng.choice([-1, 1], n) * 2 ** rng.uniform(-info.nmant - 4, 18, n),
        rng.uniform(-1.1, 1.1, n) * np.sqrt(2 * underflow),  # the tails of a Gaussian
        rng.uniform(-1.1, 1.1, n // 2) * underflow,  # the tails of an exponential
        rng.uniform(-1.05, -0.9, n // 2) * underflow * rng.choice([1, 128], n // 2),
        edges,
        -edges,
    ]
    x = np.concatenate([group.astype(dtype) for group in groups])
    return x[np.isfinite(x)]


@np.errstate(all="ignore")
def restrict_to_domain(domain: tuple[float, float], x: Array) -> Array:
    """Add copies of x, offset to the domain's finite ends, and keep the points inside it."""
    x = np.concatenate([x, *(end + x for end in domain if end != 0 and np.isfinite(end))])
    return x[(x > domain[0]) & (x < domain[1])]
