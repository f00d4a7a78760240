"""Generate random bodies for `fa.fuse`, with arguments and an equivalent PyTorch function."""

import random
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy.special
import torch
from torch.nn import functional

import fastact as fa

# Maps a NumPy template to its PyTorch template, or to None if replacing `np.` by `torch.` suffices.
# Arguments stay inside each domain, because the tests of single operations cover the rest.
ELEMENTWISE = {
    **dict.fromkeys(["{a} + {b}", "{a} - {b}", "{a} * {b}", "{a} / (abs({b}) + 0.5)", "-{a}"]),
    **dict.fromkeys(["2 - {a}", "{a} * 0.3", "{a} / 3", "abs({a})", "{a} ** 2", "{a} ** 3"]),
    **dict.fromkeys(["(abs({a}) + 0.5) ** -0.5", "(abs({a}) + 0.5) ** -2", "2 ** np.sin({a})"]),
    **dict.fromkeys(["({a} > {b}) * {c}", "({a} == {b}) + {c}", "({a} != {b}) * {c}"]),
    **dict.fromkeys(["np.where({a} >= 0.25, {b}, {c})", "np.where({a} < {b}, {c}, 1.5)"]),
    "np.where(({a} > 0) & ~({b} <= 1) | np.isnan({c}), {c}, {a})": None,
    "np.clip({a}, -1, 0.5)": None,
    # PyTorch's backward pass raises for some shapes of the bounds.
    "np.clip({a}, {b}, {c})": "torch.clip(*torch.broadcast_tensors({a}, {b}, {c}))",
    **{f"np.{name}({{a}}, {{b}})": None for name in ("maximum", "minimum", "logaddexp")},
    **{
        f"np.{name}({{a}})": None
        for name in ("sign", "floor", "square", "exp", "exp2", "expm1", "tanh", "sin", "cos")
    },
    **dict.fromkeys(["np.arctan({a})", "np.arcsinh({a})", "np.log1p(abs({a}))"]),
    **{f"np.{name}(abs({{a}}) + 0.25)": None for name in ("sqrt", "log", "reciprocal")},
    "np.copysign({a}, {b} - 0.1)": None,
    "np.rint({a})": "torch.round({a})",
    **{f"np.{name}({{a}})": None for name in ("round", "ceil", "trunc", "sinh", "cosh")},
    **dict.fromkeys(["np.arctanh(0.9 * np.sin({a}))", "np.log2(abs({a}) + 0.25)"]),
    "np.hypot({a}, abs({b}) + 0.5)": None,
    "np.heaviside({a} - 0.1, 0.5) * {b}": "({a} > 0.1) * {b}",
    "scipy.special.xlogy({a}, abs({b}) + 0.25)": "torch.xlogy({a}, abs({b}) + 0.25)",
    "{a} * fa.stop_gradient({b})": "{a} * {b}.detach()",
    "np.power(abs({a}) + 0.5, np.sin({b}))": "(abs({a}) + 0.5) ** torch.sin({b})",
    **{
        f"scipy.special.{name}({{a}})": f"torch.special.{name}({{a}})"
        for name in ("erf", "erfc", "ndtr", "log_ndtr", "expit")
    },
    **{
        f"fa.{name}({{a}})": f"functional.{name}({{a}})"
        for name in ("relu", "gelu", "silu", "mish", "elu", "softsign", "leaky_relu")
    },
    "fa.swiglu({a}, {b})": "functional.silu({a}) * {b}",
    "fa.swish({a}, {b})": "{a} * torch.sigmoid({a} * {b})",
}
REDUCTIONS = {
    "np.sum({a}, axis=-1, keepdims={keep})": "{a}.sum(-1, {keep})",
    "{a}.mean(-1, keepdims={keep})": "{a}.mean(-1, {keep})",
    "np.var({a}, axis=-1, keepdims={keep})": "{a}.var(-1, correction=0, keepdim={keep})",
    "{a}.max(axis=-1, keepdims={keep})": "{a}.amax(-1, {keep})",
    "np.min({a}, -1, keepdims={keep})": "{a}.amin(-1, {keep})",
    "fa.logsumexp({a}, axis=-1, keepdims={keep})": "{a}.logsumexp(-1, {keep})",
}
ROW_OPERATIONS = REDUCTIONS | {
    "fa.softmax({a})": "{a}.softmax(-1)",
    "fa.softmax({a}, scale=0.5)": "({a} * 0.5).softmax(-1)",
    "fa.log_softmax({a})": "{a}.log_softmax(-1)",
}


class Expression(NamedTuple):
    source: str  # of a function `body`
    torch_source: str  # the same, with `perturb` applied to each operation
    data: list[str]
    parameters: list[str]

    def compile_body(self):
        names = {"np": np, "scipy": scipy, "fa": fa}
        exec(self.source, names)
        return names["body"]

    def compile_torch_body(self, perturb):
        names = {"torch": torch, "functional": functional, "perturb": perturb}
        exec(self.torch_source, names)
        return names["body"]


def generate_expression(rng: random.Random, has_reductions: bool) -> Expression:
    data, parameters = ["x", "y", "z"][: rng.randint(1, 3)], ["p", "q"][: rng.randint(0, 2)]
    values, unused = data + parameters, data + parameters
    array_names = set(data)  # a parameter may be a number, which has no last axis
    lines, torch_lines = [], []

    def choose_operand(candidates):
        """Prefer unused values, so that the body has little dead code."""
        unused_candidates = [name for name in unused if name in candidates]
        name = rng.choice(
            unused_candidates if unused_candidates and rng.random() < 0.7 else candidates
        )
        if name in unused:
            unused.remove(name)
        return name

    def add_operation(table, keep=True):
        template, name = rng.choice(list(table)), f"t{len(lines)}"
        candidates = [v for v in values if table is ELEMENTWISE or v in array_names]
        operands = {key: choose_operand(candidates) for key in "abc" if f"{{{key}}}" in template}
        torch_template = table[template] or template.replace("np.", "torch.")
        lines.append(f"{name} = {template.format(keep=keep, **operands)}")
        torch_lines.append(f"{name} = perturb({torch_template.format(keep=keep, **operands)})")
        if keep:
            values.append(name)
            unused.append(name)
        if array_names & set(operands.values()):
            array_names.add(name)
        return name

    for _ in range(rng.randint(1, 8)):
        last = add_operation(
            ROW_OPERATIONS if has_reductions and rng.random() < 0.35 else ELEMENTWISE
        )
    outputs = [last, *(choose_operand(values) for _ in range(rng.choice([0, 0, 1, 2])))]
    if has_reductions and rng.random() < 0.3:
        outputs[-1] = add_operation(REDUCTIONS, keep=False)

    def format_source(steps):
        header = f"def body({', '.join(data + [f'{name}=0.5' for name in parameters])}):"
        return "\n    ".join([header, *steps, f"return {', '.join(outputs)}"])

    return Expression(format_source(lines), format_source(torch_lines), data, parameters)


def generate_shape(rng: random.Random) -> tuple[int, ...]:
    batch_shape = rng.choices([1, 2, 3, 5], k=rng.randint(0, 3))
    return *batch_shape, rng.choice([1, 2, 7, 33, 70, 200])


def generate_array(rng: random.Random, shape, dtype) -> np.ndarray:
    """Return an array whose axes may be permuted, strided or reversed."""
    order, steps = list(range(len(shape))), [1] * len(shape)
    if rng.random() < 0.5:
        rng.shuffle(order)
        steps = rng.choices([1, 2, -1], k=len(shape))
    generator = np.random.default_rng(rng.getrandbits(32))
    base = generator.normal(0, 1.5, [shape[k] * abs(steps[k]) for k in order]).astype(dtype)
    return base.transpose(np.argsort(order))[(*(slice(None, None, step) for step in steps), ...)]


def generate_operand(rng: random.Random, broadcast_shape, dtype) -> np.ndarray:
    """Return an array that broadcasts to `broadcast_shape`."""
    shape = broadcast_shape
    if broadcast_shape and rng.random() < 0.5:
        shape = [rng.choice([length, length, 1]) for length in broadcast_shape]
        shape = shape[rng.randrange(len(broadcast_shape)) :]
    return generate_array(rng, shape, dtype)


def generate_arguments(rng: random.Random, expression: Expression, dtype) -> list:
    array = partial(generate_operand, rng, generate_shape(rng), dtype)

    def generate_parameter():
        return array() if rng.random() < 0.5 else rng.randint(-40, 40) / 16 + 1 / 64

    return [
        *(array() for _ in expression.data),
        *(generate_parameter() for _ in expression.parameters),
    ]
