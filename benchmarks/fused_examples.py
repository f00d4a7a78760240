"""Example fused functions and their inputs, shared by the `fused` suite and the tests.

`EXAMPLES` is read from docs/fuse.md, so the documented code is the code that is timed and tested.
"""

import builtins
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

import fastact as fa

DOCS_PAGE = Path(__file__).parents[1] / "docs" / "fuse.md"
# An argument's name determines its shape. Names not listed here have the full shape.
PER_COLUMN_ARGUMENTS = ("weight", "bias", "cos", "sin", "log_alpha", "log_beta", "decay")
PER_ROW_ARGUMENTS = ("sink",)
CONSTANT_ARGUMENTS = ("cos", "sin")
# The mean and standard deviation of the arguments for which the default would be unrealistic.
DISTRIBUTIONS = {"numerator": (0, 0.1), "denominator": (1, 0.1), "step": (0.02, 0.002)}


class FusedExample(NamedTuple):
    function: Any  # the result of `fa.fuse`
    shapes: tuple[tuple[int, ...], ...] = ()  # of the inputs; by default their names decide

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def body(self) -> Any:
        return self.function.__wrapped__

    @property
    def input_names(self) -> list[str]:
        parameters = inspect.signature(self.body).parameters.items()
        return [name for name, parameter in parameters if parameter.default is parameter.empty]

    @property
    def wrt(self) -> tuple[str, ...]:
        """The inputs whose gradients training needs, which are a prefix of `input_names`."""
        return tuple(name for name in self.input_names if name not in CONSTANT_ARGUMENTS)

    def create_inputs(self, row_count: int, column_count: int, dtype: Any) -> list[np.ndarray]:
        """The counts are ignored if the example has `shapes`."""
        defaults = dict.fromkeys(PER_COLUMN_ARGUMENTS, (column_count,))
        defaults |= dict.fromkeys(PER_ROW_ARGUMENTS, (row_count, 1))
        rng, inputs = np.random.default_rng(0), []
        for index, name in enumerate(self.input_names):
            shape = defaults.get(name, (row_count, column_count))
            shape = self.shapes[index] if self.shapes else shape
            mean, std = DISTRIBUTIONS.get(name, (0, 1 if name in defaults else 3))
            inputs.append(rng.normal(mean, std, shape).astype(dtype))
        return inputs

    def rebind_body(self, namespace: Any) -> Callable[..., Any]:
        """Return the body with the globals `np` and `fa` both bound to `namespace`."""
        scope = {"np": namespace, "fa": namespace, "__builtins__": vars(builtins)}
        return FunctionType(self.body.__code__, scope, self.name, self.body.__defaults__)


def _load_documented_examples() -> list[FusedExample]:
    section = DOCS_PAGE.read_text("utf-8").partition("\n## Examples\n")[2].partition("\n## ")[0]
    scope: dict[str, Any] = {"__name__": __name__}
    for block in re.findall(r"^```python\n(.*?)^```", section, re.DOTALL | re.MULTILINE):
        exec(block, scope)
    return [FusedExample(value) for value in scope.values() if hasattr(value, "backward")]


def dynamic_tanh(x, weight, bias, alpha=0.5):
    """DyT, a replacement for a normalisation layer."""
    return weight * np.tanh(alpha * x) + bias


def gated_rms_norm(x, gate, weight, eps=1e-5):
    """The gated norm of Mamba-2."""
    x = x * fa.silu(gate)
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + eps) * weight


def poly_norm(x, eps=1e-6):
    """The mean of three powers, each normalised."""
    total = 0
    for power in (x, x**2, x**3):
        total = total + power / np.sqrt(np.mean(power**2, axis=-1, keepdims=True) + eps)
    return total / 3


def rg_lru(x, state, recurrence_gate, input_gate, decay):
    """One step of Griffin's recurrent unit."""
    log_decay = -8 * fa.softplus(decay) * fa.sigmoid(recurrence_gate)
    input_scale = np.sqrt(1e-6 - np.expm1(2 * log_decay))
    return np.exp(log_decay) * state + input_scale * fa.sigmoid(input_gate) * x


def snake_beta(x, log_alpha, log_beta):
    """The activation of BigVGAN."""
    return x + np.sin(x * np.exp(log_alpha)) ** 2 / (np.exp(log_beta) + 1e-9)


def gru_gate(x, hidden, bias):
    """A GRU's update gate, applied to the hidden state."""
    gate = fa.sigmoid(x + bias)
    return gate * hidden + (1 - gate) * np.tanh(x)


def star_relu(x, weight, bias):
    """The activation of MetaFormer."""
    return weight * np.clip(x, 0.0, 1e30) ** 2 + bias


def gemma_rms_norm(x, residual, weight, eps=1e-6):
    """Gemma's post-norm, with its weight offset by 1."""
    return residual + x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + eps) * (1 + weight)


def acon(x, weight, bias, log_beta):
    """ACON-C, which switches between two learned slopes."""
    difference = (weight - bias) * x
    return difference * fa.sigmoid(np.exp(log_beta) * difference) + bias * x


def layer_norm_silu(x, weight, bias, eps=1e-5):
    """A norm and an activation, as in a diffusion model's residual block."""
    centered = x - np.mean(x, axis=-1, keepdims=True)
    scale = 1 / np.sqrt(np.mean(centered**2, axis=-1, keepdims=True) + eps)
    return fa.silu(centered * scale * weight + bias)


EXAMPLES = _load_documented_examples()
# A held-out set that shows how well the speed generalises. Do not tune kernels on it.
UNTUNED_BODIES = [dynamic_tanh, gated_rms_norm, poly_norm, rg_lru, snake_beta]
UNTUNED_BODIES += [gru_gate, star_relu, gemma_rms_norm, acon, layer_norm_silu]
UNTUNED_EXAMPLES = [FusedExample(fa.fuse(body)) for body in UNTUNED_BODIES]
