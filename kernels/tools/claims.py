"""Test textbook claims about the cost of activations against saved `fastact bench` results."""

import math
import statistics
from collections.abc import Callable

from fastact.costs.measure import CORE_FUNCTIONS
from fastact.costs.render import MISSING, Table
from fastact.costs.results import FASTACT, Results
from fastact.costs.tables import Configuration, CostIndex

SIMD = Configuration("float32", "cpu", 1, "cache", FASTACT)
LIBM = SIMD._replace(implementation="libm")
FLOAT16 = SIMD._replace(dtype="float16")
OUT_OF_CACHE = SIMD._replace(size="memory")
GPU = OUT_OF_CACHE._replace(device="cuda")
GPU_L2 = GPU._replace(size="cache")
GPU_L2_FLOAT16 = GPU_L2._replace(dtype="float16")
IMPLEMENTATIONS = {"libm": LIBM, "NumPy": SIMD._replace(implementation="NumPy"), "fastact": SIMD}
PIECEWISE_LINEAR = ("identity", "linear", "step", "relu", "leaky_relu")

type Ratio = Callable[[CostIndex], float | None]  # None if a cost was not measured


def divide_costs(top: tuple[Configuration, str], bottom: tuple[Configuration, str]) -> Ratio:
    """Each argument is (configuration, function name)."""

    def compute_ratio(costs: CostIndex) -> float | None:
        numerator, denominator = costs.get_relative_cost(*top), costs.get_relative_cost(*bottom)
        return numerator and denominator and numerator / denominator

    return compute_ratio


def compare_ops(config: Configuration, name: str, baseline: str = "identity") -> Ratio:
    return divide_costs((config, name), (config, baseline))


def compare_sigmoid(config: Configuration, baseline: Configuration) -> Ratio:
    return divide_costs((config, "sigmoid"), (baseline, "sigmoid"))


def compare_smooth_with_relu(config: Configuration) -> Ratio:
    def compute_ratio(costs: CostIndex) -> float | None:
        names = (name for name in CORE_FUNCTIONS if name not in PIECEWISE_LINEAR)
        ratios = [r for name in names if (r := compare_ops(config, name, "relu")(costs))]
        return statistics.geometric_mean(ratios) if ratios else None

    return compute_ratio


def expand_claim(claim: str, low: float, high: float, compare, *names: str) -> list:
    """Return one entry of CLAIMS per implementation."""
    return [
        (f"{claim} ({label})", low, high, compare(config, *names))
        for label, config in IMPLEMENTATIONS.items()
    ]


# (claim, low, high, ratio): the claim holds if low <= ratio <= high.
CLAIMS: list[tuple[str, float, float, Ratio]] = [
    *expand_claim("ReLU costs 1× identity", 0.67, 1.5, compare_ops, "relu"),
    *expand_claim("sigmoid costs about 10× identity", 5, 20, compare_ops, "sigmoid"),
    *expand_claim("tanh costs about 10× identity", 5, 20, compare_ops, "tanh"),
    *expand_claim("SiLU is a little under tanh-GELU", 0.67, 1, compare_ops, "silu", "gelu_tanh"),
    ("SiLU is a little under exact GELU (fastact)", 0.67, 1, compare_ops(SIMD, "silu", "gelu")),
    *expand_claim("softsign costs more than tanh", 1, math.inf, compare_ops, "softsign", "tanh"),
    *expand_claim("ReLU is 6× faster than the smooth ones", 4, 9, compare_smooth_with_relu),
    ("vectors narrow sigmoid's gap", 0, 0.9, compare_sigmoid(SIMD, LIBM)),
    ("FP16 narrows it further", 0, 0.9, compare_sigmoid(FLOAT16, SIMD)),
    ("so does leaving the cache", 0, 0.9, compare_sigmoid(OUT_OF_CACHE, SIMD)),
    ("on a GPU sigmoid costs 1× identity (in DRAM)", 0.67, 1.5, compare_ops(GPU, "sigmoid")),
    ("on a GPU sigmoid costs 1× identity (in L2)", 0.67, 1.5, compare_ops(GPU_L2, "sigmoid")),
    (
        "on a GPU FP16 narrows sigmoid's gap (in L2)",
        0,
        0.9,
        compare_sigmoid(GPU_L2_FLOAT16, GPU_L2),
    ),
    ("tanh by one exponential beats two", 0, 0.9, compare_ops(SIMD, "tanh", "tanh_two_exp")),
]


def build_claims_table(machines: dict[str, Results]) -> Table:
    def format_verdict(ratio: float | None, low: float, high: float) -> str:
        return f"{ratio:.2f}: {'holds' if low <= ratio <= high else 'no'}" if ratio else MISSING

    def format_range(low: float, high: float) -> str:
        if high == math.inf:
            return f"over {low}"
        return f"{low} to {high}" if low else f"under {high}"

    indexes = [CostIndex(results) for results in machines.values()]
    rows = [
        [claim, format_range(low, high), *(format_verdict(ratio(i), low, high) for i in indexes)]
        for claim, low, high, ratio in CLAIMS
    ]
    versions = ", ".join(f"{name} {file.versions[FASTACT]}" for name, file in machines.items())
    header, note = ["claim", "holds if the ratio is", *machines], f"fastact versions: {versions}."
    return Table("", header, rows, note, text_column_count=2)
