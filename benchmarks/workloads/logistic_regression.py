"""Logistic regression in float64, ported by replacing `scipy.special` with `fastact.special`."""

from functools import partial

import numpy as np
import scipy.special

import fastact.special

from ..case import Case, assert_close

ROUND_COUNT = 21


def fit_weights(special, x, signs, learning_rate=4.0, tolerance=1e-5):
    """Run gradient descent on labels of ±1 until the loss improves by less than `tolerance`."""
    weights, previous_loss = np.zeros(x.shape[1]), np.inf
    while True:
        margins = signs * (x @ weights)
        loss = -special.log_expit(margins).mean()
        if previous_loss - loss < tolerance:
            return weights
        weights += learning_rate / len(x) * ((signs * special.expit(-margins)) @ x)
        previous_loss = loss


def create_calls(row_count):
    rng = np.random.default_rng(0)
    x, true_weights = rng.normal(size=(row_count, 20)), rng.normal(0, 0.5, 20)
    x = np.asfortranarray(x)  # a DataFrame's layout; BLAS is slow on rows this short
    signs = np.sign(x @ true_weights + rng.logistic(size=row_count))
    yield "fastact", partial(fit_weights, fastact.special, x, signs)
    yield "SciPy", partial(fit_weights, scipy.special, x, signs)


def add_arguments(parser):
    parser.add_argument("--rows", type=int, default=50_000)


def generate_cases(options):
    verify = partial(assert_close, rtol=1e-7, atol=1e-12)
    yield Case(f"fit {options.rows:,} × 20", partial(create_calls, options.rows), verify=verify)
