"""Every built-in has an independent reference, and those of array_references.py match it.

test_accuracy.py compares the elementwise activations with their references.
"""

import inspect

import numpy as np
import pytest

import fastact as fa
from fastact.accuracy.array_references import ARRAY_REFERENCES, BUILTIN_REFERENCES

from ..support import as_tuple, random_normal


def test_every_builtin_has_a_reference():
    missing = set(fa.names()) - set(BUILTIN_REFERENCES)
    assert not missing, (
        f"add {sorted(missing)} to REFERENCES in fastact/accuracy/references.py (activations of "
        "one array), or to ARRAY_REFERENCES in array_references.py (all other functions)"
    )


@pytest.mark.parametrize("name", ARRAY_REFERENCES)
def test_reference_calls_use_every_parameter(name):
    unused = set(inspect.signature(fa.get(name)).parameters).difference(
        ["out"], *ARRAY_REFERENCES[name].test_calls
    )
    assert not unused, f"pass {sorted(unused)} in one of ARRAY_REFERENCES[{name!r}].test_calls"


def compute_numerical_vjp(function, grad_output, arguments, wrt, step=1e-6):
    """Return the gradient with respect to `arguments[wrt]`, by central differences."""
    x = arguments[wrt]
    gradient = []
    for delta in step * np.eye(x.size).reshape(-1, *x.shape):
        after, before = (function(**arguments | {wrt: x + d}) for d in (delta, -delta))
        # A masked output of log_softmax is the constant −inf.
        gradient.append(np.sum(grad_output * (after - before), where=after != -np.inf) / (2 * step))
    return np.reshape(gradient, x.shape)


@pytest.mark.parametrize("name", ARRAY_REFERENCES)
def test_value_and_backward_match_the_reference(api, name):
    function, (reference, test_calls) = api.get(name), ARRAY_REFERENCES[name]
    accepts_wrt = "wrt" in inspect.signature(fa.get(name).backward).parameters
    for arguments in test_calls:
        wrt = tuple(key for key, x in arguments.items() if getattr(x, "dtype", None) == np.float64)
        with np.errstate(divide="ignore", invalid="ignore"):
            value = reference(**arguments)
            dy = random_normal(value.shape, np.float64, std=1)
            gradients = [compute_numerical_vjp(reference, dy, arguments, key) for key in wrt]
        np.testing.assert_allclose(function(**arguments), value, 1e-12, 1e-14, strict=True)
        options = {"wrt": wrt} if accepts_wrt else {}
        actual_gradients = as_tuple(function.backward(dy, **arguments, **options))
        for key, actual, expected in zip(wrt, actual_gradients, gradients, strict=True):
            np.testing.assert_allclose(actual, expected, 1e-6, 1e-7, err_msg=key, strict=True)
