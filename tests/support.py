"""Parametrizations, inputs and assertions that several test files share."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

from fastact.accuracy.references import REFERENCES
from fastact.accuracy.ulp import DTYPES, compute_ulp_errors

ROOT = Path(__file__).parents[1]
for_each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
for_each_activation = pytest.mark.parametrize("name", REFERENCES)


def for_each_name_and_dtype(names, dtypes=DTYPES):
    """Parametrize over all pairs. The `platforms` mark selects one dtype per name, in turn."""
    cases = [
        pytest.param(name, dtype, marks=[pytest.mark.platforms] if i % len(dtypes) == k else [])
        for k, dtype in enumerate(dtypes)
        for i, name in enumerate(names)
    ]
    return pytest.mark.parametrize(("name", "dtype"), cases, ids=str)


def random_normal(shape, dtype=np.float32, seed=0, std=3):
    return np.asarray(np.random.default_rng(seed).normal(0, std, shape)).astype(dtype)


def assert_same_bits(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    bits = f"u{actual.itemsize}"
    np.testing.assert_array_equal(actual.view(bits), expected.view(bits))


def assert_equal(actual, expected):
    """Compare values of any float dtypes. NaN equals NaN."""
    np.testing.assert_array_equal(*(np.asarray(x).astype(float) for x in (actual, expected)))


def assert_within_ulps(bound, actual, expected, dtype, x):
    assert actual.dtype == dtype
    errors = compute_ulp_errors(actual, expected, dtype)
    worst = np.unravel_index(np.argmax(errors), errors.shape)
    assert errors[worst] <= bound, (
        f"{errors[worst]:.3g} ULP at x = {float(x[worst])!r}: got {float(actual[worst])!r}, "
        f"expected {float(expected.value[worst])!r}"
    )


def wrap_for_backend(api, f):
    """Return `f`, mirrored to the GPU if `api` is the one of tests/cuda."""
    return type(api)(f) if callable(api) else f


def run_python(code, *arguments, timeout=300, **environment):
    """Run `code` in a new interpreter, assert that it succeeds, and return its stdout."""
    process = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *arguments],
        capture_output=True,
        encoding="utf-8",  # the CLI writes UTF-8 in any locale
        errors="replace",
        timeout=timeout,
        cwd=ROOT,
        env=os.environ | environment,
    )
    output = process.stdout + process.stderr
    assert process.returncode == 0, f"exit code {process.returncode}\n{output}"
    return process.stdout


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)
