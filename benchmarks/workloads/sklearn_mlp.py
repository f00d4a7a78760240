"""scikit-learn's MLPClassifier on the digits data, with and without docs/interop.md's patch."""

import itertools
import warnings
from functools import partial
from unittest.mock import patch

import numpy as np
from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier
from sklearn.neural_network._base import ACTIVATIONS, DERIVATIVES

import fastact as fa

from ..case import Case

ROUND_COUNT = 9


def run_with_fastact(activation, call):
    f = fa.get(activation)
    forward = {activation: lambda x: f(x, out=x), "softmax": lambda x: fa.softmax(x, out=x)}
    backward = {activation: lambda y, dy: f.backward_from_output(dy, y, out=dy)}
    with patch.dict(ACTIVATIONS, forward), patch.dict(DERIVATIVES, backward):
        return call()


def create_calls(activation, method, epoch_count):
    warnings.simplefilter("ignore", ConvergenceWarning)
    x, labels = load_digits(return_X_y=True)
    x = x / 16
    model = MLPClassifier(activation=activation, max_iter=epoch_count, random_state=0)
    calls = {"fit": partial(model.fit, x, labels), "predict": partial(model.predict, x)}
    expected = calls["fit"]().predict(x)
    run_with_fastact(activation, calls["fit"])
    np.testing.assert_array_equal(run_with_fastact(activation, calls["predict"]), expected)
    yield "fastact", partial(run_with_fastact, activation, calls[method])
    yield "scikit-learn", calls[method]


def add_arguments(parser):
    parser.add_argument("--epochs", type=int, default=20)


def generate_cases(options):
    for activation, method in itertools.product(("logistic", "tanh", "relu"), ("fit", "predict")):
        create = partial(create_calls, activation, method, options.epochs)
        yield Case(f"{activation} {method}", create, verify=None)  # create_calls verifies
