"""Run the scikit-learn example of docs/interop.md, exactly as it is written there."""

import re
from unittest.mock import patch

import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.neural_network import MLPClassifier, _base

from ..support import ROOT

BLOCKS = re.findall(r"```python\n(.*?)```", (ROOT / "docs/interop.md").read_text("utf-8"), re.S)
(EXAMPLE,) = [block for block in BLOCKS if "DERIVATIVES" in block]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("name", "dtype", "classes"), [("logistic", "f8", 2), ("tanh", "f4", 10), ("relu", "f8", 10)]
)
def test_same_predictions(name, dtype, classes):
    x, labels = load_digits(n_class=classes, return_X_y=True)
    x = (x / 16).astype(dtype)

    def fit_and_predict():
        model = MLPClassifier(32, name, learning_rate_init=0.01, max_iter=5, random_state=0)
        return model.fit(x, labels).predict_proba(x)

    # Restore scikit-learn's own functions, in case another test has run the example.
    forward = {key: getattr(_base, f"inplace_{key}") for key in _base.ACTIVATIONS}
    backward = {key: getattr(_base, f"inplace_{key}_derivative") for key in _base.DERIVATIVES}
    with patch.dict(_base.ACTIVATIONS, forward), patch.dict(_base.DERIVATIVES, backward):
        expected = fit_and_predict()
        exec(EXAMPLE, {})
        actual = fit_and_predict()
    assert not np.array_equal(actual, expected), (
        "scikit-learn no longer calls the patched functions"
    )
    np.testing.assert_array_equal(actual.argmax(1), expected.argmax(1))
    np.testing.assert_allclose(actual, expected, 1000 * np.finfo(dtype).eps, strict=True)
