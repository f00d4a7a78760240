"""The call configurations of the `activations` suite, and their input arrays.

The list has every common function at one size, then variations of four representative functions.
"""

import math
from dataclasses import dataclass, replace
from functools import cache, lru_cache

import numpy as np

import fastact as fa
from fastact.costs.calls import lookup_dtype

# A fixed list, so that the suite's geometric mean is comparable between versions.
FUNCTIONS = (
    "identity", "linear", "step", "sigmoid", "tanh", "softsign", "relu", "leaky_relu", "elu",
    "softplus", "gelu", "gelu_tanh", "silu", "swish", "log_sigmoid", "mish", "selu", "celu",
    "relu6", "hard_swish", "hard_tanh", "hard_sigmoid", "squared_relu", "swiglu", "geglu", "reglu",
    "softmax", "log_softmax", "logsumexp", "prelu", "glu", "maxout",
)  # fmt: skip
WITHOUT_EXPONENTIAL = {
    "identity", "linear", "step", "relu", "leaky_relu", "relu6", "hard_tanh", "prelu",
    "hard_sigmoid", "hard_swish", "squared_relu", "softsign", "reglu", "maxout",
}  # fmt: skip
REPRESENTATIVE_FUNCTIONS = ("relu", "sigmoid", "gelu", "softmax")


@dataclass(frozen=True)
class CallConfig:
    name: str
    mode: str = "value"  # or "backward"
    dtype: str = "float32"
    layout: str = "contiguous"
    distribution: str = "normal 2"  # the number is the standard deviation
    output: str = "out="  # or "allocated", or "in place"
    shape: tuple[int, ...] = (256, 1024)
    uses_all_cpus: bool = False
    options: tuple[tuple[str, object], ...] = ()

    def __str__(self) -> str:
        """The function's name and every non-default field. Result files identify a case by it."""
        fields = self.mode, self.dtype, self.layout, self.distribution, self.output
        defaults = vars(CallConfig("")).values()
        parts = [self.name, *(value for value in fields if value not in defaults)]
        if self.shape != CallConfig.shape:
            parts.append("×".join(map(str, self.shape)))
        if self.uses_all_cpus:
            parts.append("all threads")
        return ", ".join(parts + [f"{key}={value:g}" for key, value in self.options])

    @property
    def element_count(self) -> int:
        return math.prod(self.shape)


@lru_cache(1)
def create_arguments(config: CallConfig) -> list[np.ndarray]:
    rng, dtype = np.random.default_rng(0), lookup_dtype(config.dtype)

    def sample_normal(shape):
        return rng.standard_normal(shape, np.float32).astype(dtype)

    x = _sample_values(config.distribution, config.shape, rng).astype(dtype)
    arrays = [_apply_layout(x, config.layout)]
    if config.name in ("swiglu", "geglu", "reglu", "prelu"):
        arrays.append(sample_normal(config.shape[-1] if config.name == "prelu" else config.shape))
    if config.mode == "backward":
        shape = fa.get(config.name)(*arrays).shape
        arrays.insert(0, sample_normal(shape[-1] if config.layout == "broadcast dy" else shape))
    return arrays


def _sample_values(distribution: str, shape: tuple, rng: np.random.Generator) -> np.ndarray:
    x = rng.standard_normal(shape, np.float32)
    match distribution.split():
        case ["normal", standard_deviation]:
            return x * int(standard_deviation)
        case ["negative", "tail"]:
            return rng.uniform(-100, -5, shape)
        case ["GPT-2"]:
            return np.resize(_record_gpt2_gelu_inputs(), shape)
        case ["masked"]:
            return np.where(rng.random(shape) < 0.5, -np.inf, x)
        case ["NaN"]:
            return np.where(rng.random(shape) < 0.1, np.nan, x)
        case ["subnormal"]:
            return x * 1e-40
    raise ValueError(f"unknown distribution {distribution!r}")


@cache
def _record_gpt2_gelu_inputs() -> np.ndarray:
    from ..workloads import gpt2, layers, pretrained

    def record_input(x, bias, out):
        inputs.append(x + bias)
        layers.NUMPY_LAYERS.bias_gelu_tanh(x, bias, out)

    checkpoint, inputs = pretrained.load_checkpoint(gpt2.MODEL), []
    model = gpt2.GPT2(checkpoint, layers.NUMPY_LAYERS._replace(bias_gelu_tanh=record_input))
    model.compute_logits(checkpoint.tokenizer.encode(pretrained.PROMPT).ids, 0)
    return np.concatenate(inputs)


def _apply_layout(x: np.ndarray, layout: str) -> np.ndarray:
    if layout == "transposed":
        return np.asfortranarray(x)
    if layout == "column slice":
        return np.tile(x, 4)[:, : x.shape[1]]
    if layout == "step 2":
        return x.repeat(2, axis=-1)[..., ::2]
    return x


def _list_variations(base: CallConfig) -> list[CallConfig]:
    shapes = [(1,), (64,), (4, 1024), (5, 1001), (64, 1024), (101, 997), (1024, 1024)]
    distributions = ["normal 1", "normal 8", "negative tail", "NaN", "subnormal", "GPT-2"]
    return [
        *(replace(base, shape=shape) for shape in (*shapes, (2**15, 1024))),
        *(replace(base, output=output) for output in ("allocated", "in place")),
        *(replace(base, layout=layout) for layout in ("transposed", "column slice", "step 2")),
        replace(base, layout="column slice", shape=(2**16, 4)),
        *(replace(base, distribution=distribution) for distribution in distributions),
        *(replace(base, uses_all_cpus=True, shape=(length, 1024)) for length in (256, 4096)),
    ]


CALL_CONFIGS = [
    *(
        CallConfig(name, mode, dtype)
        for dtype in ("float32", "float64", "float16", "bfloat16")
        for mode in ("value", "backward")
        for name in FUNCTIONS
    ),
    *(config for name in REPRESENTATIVE_FUNCTIONS for config in _list_variations(CallConfig(name))),
    *(CallConfig(name, "backward", layout="broadcast dy") for name in ("relu", "gelu")),
    CallConfig("tanh", distribution="subnormal"),
    CallConfig("softmax", distribution="masked"),
    *(CallConfig("softmax", shape=(2**18 // n, n)) for n in (2, 10, 100, 513, 50_257)),
    CallConfig("softmax", shape=(1, 2**24)),
    CallConfig("softmax", options=(("axis", 0),)),
    CallConfig("softmax", shape=(2**18 // 10, 10), options=(("axis", 0),)),
    CallConfig("softmax", shape=(16, 128, 128), options=(("axis", 1),)),
    CallConfig("softmax", shape=(12, 512, 512), options=(("scale", 0.125), ("causal", True))),
]
