"""Two namespaces with the same functions, in which references are evaluated: float64 and mpmath."""

from types import SimpleNamespace
from typing import Any

import mpmath
import numpy as np
from scipy import special

Arithmetic = SimpleNamespace
Real = Any  # a float64 array, or an mpmath number

_mp = mpmath.MPContext()
_mp.prec = 120
# mpmath would take very long for e^(1e300). Beyond this limit, every result is out of range.
ARGUMENT_LIMIT = 10_000


def _clamp(x: Real) -> Real:
    return max(min(x, ARGUMENT_LIMIT), -ARGUMENT_LIMIT)


def _erfcx(x: Real) -> Real:
    """exp(x²)·erfc x. Beyond `ARGUMENT_LIMIT`, it sums the asymptotic series."""
    if x < ARGUMENT_LIMIT:
        return _mp.exp(_clamp(x) ** 2) * _mp.erfc(_clamp(x))
    return sum(_mp.fac2(2 * k - 1) / (-2 * x * x) ** k for k in range(5)) / (x * _mp.sqrt(_mp.pi))


def _log_ndtr(x: Real) -> Real:
    if x > 0:
        return _mp.log1p(-_mp.ncdf(_clamp(-x)))
    return _mp.log(_erfcx(-x / _mp.sqrt(2)) / 2) - x * x / 2


_FUNCTIONS: dict[str, tuple[Any, Any]] = {
    "number": (float, _mp.mpf),
    "pi": (np.pi, _mp.pi),
    "sqrt": (np.sqrt, _mp.sqrt),
    "exp": (np.exp, lambda x: _mp.exp(_clamp(x))),
    "exp2": (np.exp2, lambda x: 2 ** _mp.mpf(_clamp(x))),
    "expm1": (np.expm1, lambda x: _mp.expm1(_clamp(x))),
    "log": (np.log, _mp.log),
    "log2": (np.log2, lambda x: _mp.log(x, 2)),
    "log1p": (np.log1p, _mp.log1p),
    "sinh": (np.sinh, lambda x: _mp.sinh(_clamp(x))),
    "cosh": (np.cosh, lambda x: _mp.cosh(_clamp(x))),
    "tanh": (np.tanh, lambda x: _mp.tanh(_clamp(x))),
    "ncdf": (special.ndtr, lambda x: _mp.ncdf(_clamp(x))),
    "log_ndtr": (special.log_ndtr, _log_ndtr),
    "erfcx": (special.erfcx, _erfcx),
    "erf": (special.erf, lambda x: _mp.erf(_clamp(x))),
    "erfc": (special.erfc, lambda x: _mp.erfc(_clamp(x))),
    "logit": (special.logit, lambda p: _mp.log(p / (1 - p))),
    "power": (np.power, _mp.power),
    "floor": (np.floor, _mp.floor),
    "ceil": (np.ceil, _mp.ceil),
    "trunc": (np.trunc, lambda x: _mp.floor(x) if x > 0 else _mp.ceil(x)),
    "rint": (np.rint, _mp.nint),
    "sin": (np.sin, _mp.sin),
    "cos": (np.cos, _mp.cos),
    "arctan": (np.arctan, _mp.atan),
    "arcsinh": (np.arcsinh, _mp.asinh),
    "arctanh": (np.arctanh, _mp.atanh),
    "hypot": (np.hypot, _mp.hypot),
    "copysign": (np.copysign, lambda a, b: -abs(a) if b < 0 else abs(a)),
    "isnan": (np.isnan, _mp.isnan),
    "where": (np.where, lambda condition, a, b: a if condition else b),
}
FLOAT64 = SimpleNamespace(**{name: pair[0] for name, pair in _FUNCTIONS.items()})
MPMATH = SimpleNamespace(**{name: pair[1] for name, pair in _FUNCTIONS.items()})
