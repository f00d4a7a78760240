"""Generate random bodies that slice, index, measure and concatenate, and reduce along any axes.

A body has three stages: it takes views of its arguments, applies the random operations of
random_expressions.py to them, and may concatenate its results.
"""

import random

import numpy as np

from .random_expressions import ELEMENTWISE, Expression, generate_array, generate_shape

# Each table maps a NumPy template to its PyTorch template, or to None if they are the same.
# Tuples of views that have the shape of the body's values, and the length of {v} relative to them.
SLICES = {
    "[{v}]": (None, 1),
    "np.split({v}, 2, axis=-1)": ("{v}.chunk(2, -1)", 2),
    "np.split({v}, 3, axis={v}.ndim - 1)": ("{v}.chunk(3, -1)", 3),
    "{v}[..., : {v}.shape[-1] // 2], {v}[..., {v}.shape[-1] // 2 :]": (None, 2),
    "{v}[..., ::2], {v}[..., 1::2]": (None, 2),
    "{v}[..., 2::3], {v}[..., ::3]": (None, 3),
}
ROTATION = (
    "x, np.concatenate([-np.split(x, 2, -1)[1], np.split(x, 2, -1)[0]], -1)",
    "x, torch.cat([-x.chunk(2, -1)[1], x.chunk(2, -1)[0]], -1)",
)
SUMS = {
    "np.sum({a}, axis={axis}, keepdims={keep})": "{a}.sum({axes}, {keep})",
    "{a}.mean({axis}, keepdims={keep})": "{a}.mean({axes}, {keep})",
    "np.var({a}, {axis}, keepdims={keep})": "{a}.var({axes}, correction=0, keepdim={keep})",
    "np.linalg.norm(abs({a}) + 1, 1, {axis}, {keep})": "(abs({a}) + 1).sum({axes}, {keep})",
}
REDUCTIONS = SUMS | {
    "{a}.max(axis={axis}, keepdims={keep})": "{a}.amax({axes}, {keep})",
    "fa.logsumexp({a}, axis={axis}, keepdims={keep})": "{a}.logsumexp({axes}, {keep})",
}
SOFTMAX = {"fa.softmax({a}, axis={axis})": "({a} - {a}.logsumexp({axes}, True)).exp()"}


class RandomBody:
    """A random body, and arguments for it. `full` names the values that have the full shape."""

    def __init__(self, rng: random.Random):
        self.rng, self.lines, self.torch_lines = rng, [], []
        self.ndim = ndim = rng.randint(1, 4)
        axes = sorted(rng.sample(range(ndim), rng.choice([0, 1, rng.randint(1, ndim)])))
        spellings = [tuple(axes), tuple(axis - ndim for axis in axes)]
        spellings += [None] * (len(axes) == ndim) + axes * (len(axes) == 1)
        self.axes, self.axis, self.is_rotated = (
            tuple(axes),
            rng.choice(spellings),
            rng.random() < 0.2,
        )
        self.values, self.full, self.shape_functions = [], [], {}
        self._add_data()
        for name in ["y", "z"][: rng.randint(1, 2)]:
            rng.choice([self._add_new_axes, self._add_coefficients, self._add_parts])(name)
        if rng.random() < 0.5:
            self._add_value(f"x.shape[{rng.randrange(-ndim, ndim)}] / 64 + x.ndim")
            self.torch_lines.append(
                f"{self.values[-1]} = torch.tensor({self.values[-1]}, dtype=float)"
            )
        for _ in range(rng.randint(1, 5)):
            self._add_operation()
        outputs = self._add_outputs()

        def format_source(lines):
            header = f"def body({', '.join(self.shape_functions)}):"
            return "\n    ".join([header, *lines, f"return {', '.join(outputs)}"])

        sources = format_source(self.lines), format_source(self.torch_lines)
        self.expression = Expression(*sources, list(self.shape_functions), [])

    def _add_value(self, source, torch_source=None, is_full=False):
        name = f"t{len(self.lines)}"
        self.lines.append(f"{name} = {source}")
        self.torch_lines.append(f"{name} = {torch_source or source}")
        self.values.append(name)
        self.full += [name] * is_full
        return name

    def _add_views(self, source, torch_source, count, is_full):
        for k in range(count):
            self._add_value(f"({source})[{k}]", f"({torch_source or source})[{k}]", is_full)

    def _add_slices(self, name, is_full):
        """Return the length of the argument's last axis, relative to that of the values."""
        template = "[{v}]" if self.is_rotated else self.rng.choice(list(SLICES))
        torch_template, factor = SLICES[template]
        sources = template.format(v=name), torch_template and torch_template.format(v=name)
        self._add_views(*sources, min(factor, 2), is_full)
        return factor

    def _add_data(self):
        if self.is_rotated:
            self._add_views(*ROTATION, 2, is_full=True)
        factor = 1 if self.is_rotated else self._add_slices("x", is_full=True)
        self.shape_functions["x"] = lambda shape: (*shape[:-1], shape[-1] * factor)

    def _add_parts(self, name):
        factor, ndim = self._add_slices(name, is_full=False), self.rng.randint(1, self.ndim)
        self.shape_functions[name] = lambda shape: (
            *(self.rng.choice([length, 1]) for length in shape[-ndim:-1]),
            shape[-1] * factor,
        )

    def _add_new_axes(self, name):
        keys = self.rng.choices([":", "None"], k=self.rng.randint(1, self.ndim))
        keys[self.rng.randrange(len(keys))] = ":"
        self._add_value(f"{name}[{', '.join(keys)}]")
        self.shape_functions[name] = lambda shape: [
            length for length, key in zip(shape[-len(keys) :], keys, strict=True) if key == ":"
        ]

    def _add_coefficients(self, name):
        x = f"tanh({self.full[0]})"
        self._add_value(f"{name}[{self.rng.randint(-2, 1)}]")
        torch_source = f"sum(c * torch.{x} ** k for k, c in enumerate({name}.flip(0)))"
        self._add_value(f"np.polyval({name}, np.{x})", torch_source, is_full=True)
        self.shape_functions[name] = lambda shape: (self.rng.randint(2, 4),)

    def _format_reduction(self, table, keep):
        """`np.linalg.norm` of several axes is a matrix norm, so it gets only one."""
        is_one_axis = len(self.axes) == 1
        template = self.rng.choice([each for each in table if is_one_axis or "norm" not in each])
        fields = {
            "a": self.rng.choice(self.full),
            "axis": self.axis,
            "axes": self.axes,
            "keep": keep,
        }
        return template.format(**fields), f"perturb({table[template].format(**fields)})"

    def _add_operation(self):
        rng = self.rng
        if self.axes and rng.random() < 0.4:
            # Only sums can reduce a last axis that is also split.
            is_softmax = not self.is_rotated and rng.random() < 0.2
            table = SOFTMAX if is_softmax else SUMS if self.is_rotated else REDUCTIONS
            self._add_value(*self._format_reduction(table, keep=True), is_softmax)
            return
        template = rng.choice(list(ELEMENTWISE))
        operands = {key: rng.choice(self.values) for key in "abc" if f"{{{key}}}" in template}
        torch_template = ELEMENTWISE[template] or template.replace("np.", "torch.")
        operands["a"] = rng.choice(self.full)
        sources = template.format(**operands), f"perturb({torch_template.format(**operands)})"
        self._add_value(*sources, is_full=True)

    def _add_outputs(self):
        """Return the outputs' names. The first reads every value."""
        rng, total = self.rng, " + ".join(self.values)
        outputs = [self._add_value(total, f"perturb({total})", is_full=True)]
        if not self.is_rotated and rng.random() < 0.5:
            parts = f"[{outputs[0]}, {rng.choice(self.full)}]"
            interleaved = f"stack({parts}, -1).reshape(*x.shape[:-1], -1)"
            outputs[0] = self._add_value(*rng.choice([
                (f"np.concatenate({parts}, axis=-1)", f"torch.cat({parts}, -1)"),
                (f"np.{interleaved}", f"torch.{interleaved}"),
            ]))  # fmt: skip
        if self.axes and rng.random() < 0.4:
            outputs.append(self._add_value(*self._format_reduction(SUMS, rng.random() < 0.5)))
        return outputs

    def generate_arguments(self, dtype) -> list[np.ndarray]:
        *batch_shape, length = (2, 3, 1, *generate_shape(self.rng))[-self.ndim :]
        shape = (*batch_shape, length * (2 if self.is_rotated else 1))
        functions = self.shape_functions.values()
        return [generate_array(self.rng, get_shape(shape), dtype) for get_shape in functions]
