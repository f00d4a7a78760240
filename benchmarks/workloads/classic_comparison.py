"""Train one deep MLP with seven activations, and plot gradient norms, accuracy and dead units.

The data is scikit-learn's digits, or an .npz with `x` (one example per row) and `y` (its labels).
"""

import itertools
import sys
from functools import partial
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from rich.console import Console
from rich.table import Table
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler

import fastact as fa
from fastact.costs.timing import time_interleaved

from ..case import compute_speedup

ACTIVATIONS = ["sigmoid", "tanh", "relu", "leaky_relu", "swish", "softsign", "softplus"]
HIDDEN_SIZES = [64] * 6
BATCH_SIZE = 64


class Dataset(NamedTuple):
    x: np.ndarray
    test_x: np.ndarray
    y: np.ndarray
    test_y: np.ndarray
    class_count: int


def load_dataset(path):
    if path is None:
        x, y = load_digits(return_X_y=True)
    else:
        with np.load(path) as file:
            x, y = file["x"], file["y"]
    if y.shape != x.shape[:1] or not np.isfinite(x).all():
        raise ValueError("x must be finite, and y must have one label for each of its rows")
    classes, y = np.unique(y, return_inverse=True)
    x, test_x, y, test_y = train_test_split(x.reshape(len(x), -1), y, stratify=y, random_state=0)
    scale = StandardScaler().fit(x).transform
    return Dataset(scale(x).astype("f4"), scale(test_x).astype("f4"), y, test_y, len(classes))


class Adam:
    def __init__(self, parameters):
        self.parameters, self.step_count = parameters, 0
        # In float64: a dead unit's averages would decay to float32 subnormals, which are slow.
        self.averages = [np.zeros((2, *array.shape)) for array in parameters]

    def step(self, gradients, rate):
        self.step_count += 1
        rate *= (1 - 0.999**self.step_count) ** 0.5 / (1 - 0.9**self.step_count)
        states = zip(self.parameters, gradients, self.averages, strict=True)
        for value, gradient, (mean, square) in states:
            mean += 0.1 * (gradient - mean)
            square += 0.001 * (gradient * gradient - square)
            value -= rate * mean / (np.sqrt(square) + 1e-8)


class MLP:
    """For one seed, every activation gets the same Glorot weights and the same batches."""

    def __init__(self, name, data, seed):
        self.activation, self.data, self.rng = fa.get(name), data, np.random.default_rng(seed)
        shapes = list(itertools.pairwise([data.x.shape[1], *HIDDEN_SIZES, data.class_count]))
        self.weights = [self.rng.normal(0, (2 / sum(s)) ** 0.5, s).astype("f4") for s in shapes]
        self.biases = [np.zeros(outputs, "f4") for _, outputs in shapes]
        self.optimizer = Adam([*self.weights, *self.biases])

    def forward(self, x):
        """Return each layer's input and pre-activation. The last pre-activation is the logits."""
        inputs, preactivations = [], []
        for weight, bias in zip(self.weights, self.biases, strict=True):
            inputs.append(self.activation(preactivations[-1]) if preactivations else x)
            preactivations.append(inputs[-1] @ weight + bias)
        return inputs, preactivations

    def compute_gradients(self, x, y):
        """Return the gradients of the mean cross-entropy: (weight gradients, bias gradients)."""
        inputs, preactivations = self.forward(x)
        delta = fa.softmax(preactivations[-1])
        delta[np.arange(len(y)), y] -= 1
        delta /= len(y)
        weight_grads, bias_grads = [], []
        for k in reversed(range(len(preactivations))):
            weight_grads.insert(0, inputs[k].T @ delta)
            bias_grads.insert(0, delta.sum(0))
            if k:
                delta = self.activation.backward(delta @ self.weights[k].T, preactivations[k - 1])
        return weight_grads, bias_grads

    def train_epoch(self, rate):
        order = self.rng.permutation(len(self.data.x))
        for rows in np.array_split(order, max(1, len(order) // BATCH_SIZE)):
            weight_grads, bias_grads = self.compute_gradients(self.data.x[rows], self.data.y[rows])
            self.optimizer.step([*weight_grads, *bias_grads], rate)

    def compute_accuracy(self):
        return 100 * np.mean(self.forward(self.data.test_x)[1][-1].argmax(1) == self.data.test_y)

    def compute_dead_percentage(self):
        """Return the percentage of hidden units whose derivative is 0 on every training example."""
        hidden = np.concatenate(self.forward(self.data.x)[1][:-1], axis=1)
        return 100 * np.mean(~self.activation.grad(hidden).any(axis=0))


class TrainingRecord(NamedTuple):
    """Each field has a row for each seed."""

    gradient_norms: np.ndarray  # by layer, before training
    accuracy: np.ndarray  # by epoch, from 0
    dead_units: np.ndarray


def train_models(name, data, seed_count, epoch_count, rate):
    norms, curves = [], []
    for seed in range(seed_count):
        model = MLP(name, data, seed)
        norms.append([np.linalg.norm(g) for g in model.compute_gradients(data.x, data.y)[0]])
        curves.append([(model.compute_accuracy(), model.compute_dead_percentage())])
        for _ in range(epoch_count):
            model.train_epoch(rate)
            curves[-1].append((model.compute_accuracy(), model.compute_dead_percentage()))
    return TrainingRecord(np.array(norms), *np.moveaxis(curves, -1, 0))


def measure_relative_times(calls, round_count):
    times = time_interleaved(calls, round_count)
    return {
        name: f"{np.median(seconds) * 1e3:.2f} ms ({compute_speedup(times['relu'], seconds):.2f}×)"
        for name, seconds in times.items()
    }


def print_tables(records, training, inference):
    results = Table("", "test accuracy, %", "dead units", "epoch (× relu)", "inference", box=None)
    layers = Table("", *(f"layer {k + 1}" for k in range(len(HIDDEN_SIZES) + 1)), box=None)
    layers.title = "Gradient norm before training"
    for name, (norms, accuracy, dead) in records.items():
        last = accuracy[:, -1]
        accuracy_range = f"{np.median(last):.1f} ({last.min():.1f}–{last.max():.1f})"
        dead_units = f"{np.median(dead[:, 0]):.1f} → {np.median(dead[:, -1]):.1f}%"
        results.add_row(name, accuracy_range, dead_units, training[name], inference[name])
        layers.add_row(name, *(f"{norm:.1e}" for norm in np.median(norms, axis=0)))
    Console(width=100).print(results, "", layers)


def plot_records(records, path):
    figure = Figure((12, 3.8), layout="constrained")
    panels = figure.subplots(1, 3)
    for name, record in records.items():
        for panel, first, values in zip(panels, (1, 0, 0), record, strict=True):
            # Dashed, because these two curves overlap those of relu and sigmoid.
            style = "--" if name in ("leaky_relu", "softplus") else "-"
            panel.plot(first + np.arange(values.shape[1]), np.median(values, 0), style, label=name)
    panels[0].set(title="Gradient norm before training", xlabel="layer", yscale="log")
    panels[1].set(title="Test accuracy, %", xlabel="epoch")
    panels[2].set(title="Dead hidden units, %", xlabel="epoch")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(path, dpi=100)


def add_arguments(parser):
    parser.add_argument("--data", metavar="FILE.npz")
    parser.add_argument("--plot", metavar="FILE", default="classic-comparison.png")
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--rate", type=float, default=0.01, help="Adam's learning rate")
    parser.add_argument("--seeds", type=int, default=5, help="results are medians over seeds")
    parser.add_argument("--rounds", type=int, default=15, help="timing rounds")


def run(options):
    try:
        data = load_dataset(options.data)
    except (OSError, KeyError, TypeError, ValueError) as error:
        sys.exit(f"cannot load --data {options.data}: {error}")

    records = {
        name: train_models(name, data, options.seeds, options.epochs, options.rate)
        for name in ACTIVATIONS
    }
    # A learning rate of 0 does an epoch's work without changing the weights between rounds.
    models = {name: MLP(name, data, seed=0) for name in ACTIVATIONS}
    epochs = {name: partial(model.train_epoch, 0.0) for name, model in models.items()}
    passes = {name: partial(model.forward, data.test_x) for name, model in models.items()}
    training, inference = (measure_relative_times(c, options.rounds) for c in (epochs, passes))
    print_tables(records, training, inference)
    plot_records(records, options.plot)
    print(f"Wrote {options.plot}")
    return 0
