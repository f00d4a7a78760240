"""`fastact.special` on CuPy arrays, against SciPy on the host."""

import numpy as np
import pytest
import scipy.special

from fastact import special

from ..support import random_normal


@pytest.mark.parametrize("axis", [0, -1, None])
def test_weighted_logsumexp(cupy, gpu, axis):
    a, b = random_normal((5, 70)), np.resize(np.float32([1, -3, 0, 0.5]), (5, 70))
    a[0, 2] = np.nan  # masked by its weight of 0
    actual = special.logsumexp(cupy.asarray(a), axis, cupy.asarray(b), return_sign=True)
    expected = scipy.special.logsumexp(a.astype(float), axis, b, return_sign=True)
    np.testing.assert_allclose([cupy.asnumpy(each) for each in actual], expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", ["logit", "erf", "erfc", "ndtr"])
def test_ufuncs(cupy, gpu, name):
    x = np.linspace(0, 1, 70, dtype=np.float32)
    actual = cupy.asnumpy(getattr(special, name)(cupy.asarray(x)))
    np.testing.assert_allclose(actual, getattr(scipy.special, name)(x.astype(float)), rtol=5e-7)
