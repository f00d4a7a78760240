"""An LSTM in float32, whose gates are slices of a single matrix product."""

import itertools
from functools import partial

import numpy as np

import fastact as fa

from ..case import assert_close
from .comparison import TimedMatmul, generate_model_cases

ROUND_COUNT = 51
STEP_COUNT = 50


@fa.fuse
def fused_cell(input_gate, forget_gate, output_gate, candidate, c):
    c = fa.sigmoid(forget_gate) * c + fa.sigmoid(input_gate) * np.tanh(candidate)
    return fa.sigmoid(output_gate) * np.tanh(c), c


class Lstm:
    """`weights` maps [x, h, 1] to the input, forget and output gates and the candidate state."""

    def __init__(self, weights):
        self.weights, self.matmul = weights, TimedMatmul()

    def run_sequence(self, inputs):
        batch, n = inputs.shape[1], self.weights.shape[1] // 4
        joined = np.ones((batch, len(self.weights)), np.float32)  # [x, h, 1]
        c = np.zeros((batch, n), np.float32)
        x, h, z = joined[:, : -n - 1], joined[:, -n - 1 : -1], np.empty((batch, 4 * n), np.float32)
        h[...] = 0
        cell, matmul, weights = self.bind_cell(z, h, c), self.matmul, self.weights
        for x[...] in inputs:
            matmul(joined, weights, z)
            cell()
        return h

    def bind_cell(self, z, h, c):
        """Return a call that updates the states h and c in place from the pre-activations z."""
        return partial(fused_cell, *np.split(z, 4, axis=1), c, out=(h, c))


class NumPyLstm(Lstm):
    """σ(z) is (1 + tanh(z/2))/2, so a single tanh call computes the gates and the candidate."""

    def __init__(self, weights):
        super().__init__(weights * np.float32([0.5, 0.5, 0.5, 1]).repeat(weights.shape[1] // 4))

    def bind_cell(self, z, h, c):
        gates = z[:, : -c.shape[1]]
        input_gate, forget_gate, output_gate, candidate = np.split(z, 4, axis=1)

        def update_state():
            np.tanh(z, out=z)
            np.add(gates, 1, out=gates)
            np.multiply(gates, 0.5, out=gates)
            np.add(forget_gate * c, input_gate * candidate, out=c)
            np.multiply(output_gate, np.tanh(c), out=h)

        return update_state


def prepare_models(hidden_size, batch_size):
    sample_normal = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    weights = sample_normal((2 * hidden_size + 1, 4 * hidden_size)) / hidden_size**0.5
    inputs = sample_normal((STEP_COUNT, batch_size, hidden_size))
    return [Lstm(weights), NumPyLstm(weights)], partial(Lstm.run_sequence, inputs=inputs)


def add_arguments(parser):
    parser.add_argument("--hidden", type=int, nargs="+", default=[128, 256], help="hidden sizes")


def generate_cases(options):
    verify = partial(assert_close, rtol=1e-7, atol=1e-5)
    for hidden_size, batch_size in itertools.product(options.hidden, (1, 64)):
        name = f"{STEP_COUNT} steps, {hidden_size} units, batch {batch_size}"
        prepare = partial(prepare_models, hidden_size, batch_size)
        yield from generate_model_cases(name, prepare, verify)
