"""Training layers: the cost of weight gradients, the norms, hoisting, and autograd, in float32.

Calls against fastact itself or PyTorch's native kernels use preallocated outputs where they can.
"""

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import fastact as fa
from fastact.costs.render import Table

from ..case import Case, LabeledCalls, assert_close_in_norm, create_input
from ..fused_examples import dynamic_tanh, snake_beta

ROUND_COUNT = 15
SIZES = {"in cache": 2**16, "2²¹": 2**21}
WIDTHS = (64, 256, 768, 1024, 4096, 8192)
# Name → (function, weight count)
WEIGHTED_LAYERS = {
    "bias_gelu": (fa.fuse(lambda x, bias: fa.gelu(x + bias)), 1),
    "dynamic_tanh": (fa.fuse(dynamic_tanh), 2),
    "rms_norm": (fa.rms_norm, 1),
    "layer_norm": (fa.layer_norm, 2),
}
# Name → (the shape of x for a batch of one, the shape of a weight)
CHANNEL_LAYOUTS = {
    "NCHW": ((64, 32, 32), (64, 1, 1)),
    "NCHW, 7 × 7": ((256, 7, 7), (256, 1, 1)),
    "channels-last": ((32, 32, 64), (64,)),
    "B × C × T": ((16, 4096), (16, 1)),
    "scalar": ((1024,), (1,)),
}
verify_sums = partial(assert_close_in_norm, rtol=1e-4)


def create_gradient_calls(shape: tuple, weight_shape: tuple, name: str) -> LabeledCalls:
    function, weight_count = WEIGHTED_LAYERS[name]
    dy, x = create_input(*shape), create_input(*shape, seed=1)
    weights = [create_input(*weight_shape, seed=2 + k) for k in range(weight_count)]
    out = tuple(map(np.empty_like, (x, *weights)))
    yield "all gradients", partial(function.backward, dy, x, *weights, out=out)
    yield "dx alone", partial(function.backward, dy, x, *weights, wrt="x", out=out[0])


def create_layer_norm_calls(shape: tuple, is_backward: bool) -> LabeledCalls:
    """Both sides allocate. PyTorch's backward pass is given its saved statistics."""
    import torch

    arrays = [create_input(*each, seed=k) for k, each in enumerate([shape] * 2 + [shape[1:]] * 2)]
    dy, x, weight, bias = map(torch.from_numpy, arrays)
    if not is_backward:
        yield "fastact", partial(fa.layer_norm, *arrays[1:])
        yield "PyTorch", partial(torch.layer_norm, x, shape[1:], weight, bias)
        return
    _, mean, scale = torch.native_layer_norm(x, shape[1:], weight, bias, 1e-5)
    backward = torch.ops.aten.native_layer_norm_backward.default
    yield "fastact", partial(fa.layer_norm.backward, *arrays)
    yield "PyTorch", partial(backward, dy, x, shape[1:], mean, scale, weight, bias, [True] * 3)


def create_hoisting_calls(shape: tuple, weight_shape: tuple, is_backward: bool) -> LabeledCalls:
    x, weights = create_input(*shape), [create_input(*weight_shape, seed=k) / 4 for k in (1, 2)]
    precomputed = fa.fuse(lambda x, alpha, beta: x + np.sin(x * alpha) ** 2 / beta)
    out = tuple(map(np.empty_like, (x, *weights)))
    for label, function, arguments in (
        ("fastact", fa.fuse(snake_beta), weights),
        ("precomputed", precomputed, np.exp(weights)),
    ):
        if is_backward:
            yield label, partial(function.backward, x, x, *arguments, out=out)
        else:
            yield label, partial(function, x, *arguments, out=out[0])


def create_autograd_calls(shape: tuple, name: str) -> LabeledCalls:
    import torch  # the docs generator imports this module without it

    x = torch.from_numpy(create_input(*shape)).requires_grad_()
    labels = torch.from_numpy(np.random.default_rng(1).integers(shape[1], size=shape[0]))
    functions = {
        "softmax": (fa.softmax, partial(torch.softmax, dim=-1)),
        "cross-entropy": (
            partial(fa.softmax_cross_entropy, labels=labels),
            partial(torch.nn.functional.cross_entropy, target=labels, reduction="none"),
        ),
    }[name]
    dy = torch.from_numpy(create_input(*functions[1](x).shape, seed=1))

    def run_step(function: Callable) -> tuple:
        return (y := function(x)).detach(), *torch.autograd.grad(y, x, dy)

    return zip(("fastact", "PyTorch"), (partial(run_step, each) for each in functions), strict=True)


def create_case(
    name: str, group: str, target: str, create_calls: Callable, shape: tuple, *arguments
) -> Case:
    """A time ratio compares two fastact calls, whose results differ."""
    return Case(
        f"{group}, {name}", partial(create_calls, shape, *arguments), math.prod(shape), target,
        verify=verify_sums if target.startswith("speedup") else None,
        tags={"group": group, "goal": target},
    )  # fmt: skip


def generate_layer_cases(
    name: str, shape: tuple, weight_shape: tuple, has_rows: bool
) -> Iterator[Case]:
    for layer, (_, weight_count) in WEIGHTED_LAYERS.items():
        if has_rows or "norm" not in layer:
            group = f"{layer}, all gradients vs dx" + ("" if has_rows else ", channels")
            target = f"time ratio {1.1 + weight_count / 10:.1f}×"
            yield create_case(
                name, group, target, create_gradient_calls, shape, weight_shape, layer
            )
    for is_backward, mode in enumerate(("forward", "backward")):
        group, target = f"snake_beta {mode} vs precomputed", "time ratio 1.15×"
        yield create_case(
            name, group, target, create_hoisting_calls, shape, weight_shape, is_backward
        )
        if has_rows:
            group, target = (
                f"layer_norm {mode} vs PyTorch",
                f"speedup {1.2 if is_backward else 1.4}×",
            )
            yield create_case(name, group, target, create_layer_norm_calls, shape, is_backward)


def generate_cases(options) -> Iterator[Case]:
    layouts = {f"width {width:,}": ((width,), (width,)) for width in WIDTHS} | CHANNEL_LAYOUTS
    for size_name, size in SIZES.items():
        for layout, (sample_shape, weight_shape) in layouts.items():
            shape = max(size // math.prod(sample_shape), 1), *sample_shape
            has_rows = layout not in CHANNEL_LAYOUTS
            yield from generate_layer_cases(f"{layout}, {size_name}", shape, weight_shape, has_rows)
    for function, size in itertools.product(("softmax", "cross-entropy"), (2**18, 2**21)):
        for length in (8, 64, 1000, 8192, 50_257, 152_000):
            shape, group = (size // length, length), f"{function} through autograd vs PyTorch"
            name = "{:,} × {:,}".format(*shape)
            yield create_case(name, group, "speedup 1.5×", create_autograd_calls, shape, function)


def build_summary(records: list[dict]) -> Table:
    groups = defaultdict(list)
    for record in records:
        groups[record["group"], record["goal"]].append(record)
    rows = []
    for (name, goal), group in groups.items():
        is_speedup, threshold = goal.startswith("speedup"), float(goal.split()[-1][:-1])
        ratios = [record["ratio" if is_speedup else "time_ratio"] for record in group]
        met_count = sum(
            ratio >= threshold if is_speedup else ratio <= threshold for ratio in ratios
        )
        figures = (f"{summarize(ratios):.2f}×" for summarize in (min, statistics.median, max))
        rows.append([name, goal, *figures, f"{met_count} of {len(ratios)}"])
    header = ["cases", "target", "lowest", "median", "highest", "target met"]
    return Table("Summary", header, rows, text_column_count=2)
