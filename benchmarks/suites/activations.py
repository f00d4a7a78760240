"""Built-in functions against NumPy/SciPy, PyTorch, JAX, ONNX Runtime and XNNPACK.

The libraries differ widely in accuracy, so results are not required to agree. The report shows each
library's maximum error in ULP on a sample of the case's inputs instead.
"""

import os
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

import numpy as np

import fastact as fa
from fastact.accuracy import ulp
from fastact.accuracy.references import GATES, REFERENCES
from fastact.costs.measure import INSTRUCTION_SETS
from fastact.costs.render import Table
from fastact_kernels.llvm.jit import get_target

from .. import baselines, report
from ..case import Case, LabeledCalls
from .activation_cases import CALL_CONFIGS, WITHOUT_EXPONENTIAL, CallConfig, create_arguments

MIN_SUMMARY_ELEMENTS = 4096  # smaller cases measure call overhead, not kernel speed
MAX_IN_CACHE_ELEMENTS = 2**18
AVX2_ENVIRONMENT = INSTRUCTION_SETS["AVX2"] | {
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}
WITHOUT_ISA_SETTING = ("ONNX Runtime", "XNNPACK")


def add_arguments(parser) -> None:
    parser.add_argument("--avx2", action="store_true", help="restrict every library to AVX2")
    parser.set_defaults(baselines=list(baselines.BASELINE_MODULES))


def configure(options) -> None:
    if not options.avx2:
        return
    instruction_set = get_target().instruction_set
    if instruction_set not in ("AVX2", "AVX-512"):
        raise ValueError(f"--avx2 needs a CPU with AVX2, but this is {options.hardware}")
    if instruction_set == "AVX-512":
        options.baselines = [name for name in options.baselines if name not in WITHOUT_ISA_SETTING]
    os.environ.update(AVX2_ENVIRONMENT)
    options.hardware += ", restricted to AVX2"


def create_calls(config: CallConfig, baseline_names: list[str]) -> LabeledCalls:
    arrays, options = create_arguments(config), dict(config.options)
    function = fa.get(config.name).backward if config.mode == "backward" else fa.get(config.name)
    call = partial(function, *arrays, **options)
    if config.output == "in place":  # repeated calls converge, for GELU to subnormal values
        call = partial(function, x := arrays[0].copy(), out=x)
    elif config.output == "out=":
        call = partial(call, out=call())
    yield "fastact", call
    request = baselines.Request(
        config.name,
        config.mode,
        arrays,
        options,
        fa.get_num_threads(),
        config.output != "allocated",
    )
    for name in baseline_names:
        yield from ((name, call) for call in baselines.create_implementations(name, request))


def has_reference(config: CallConfig) -> bool:
    if config.name == "softmax":
        return config.mode == "value" and not config.options
    return GATES.get(config.name, config.name) in REFERENCES


@lru_cache(1)
def create_error_function(config: CallConfig) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from a result to its ULP errors on a sample of the elements."""
    arrays, is_backward = create_arguments(config), config.mode == "backward"
    dtype = arrays[0].dtype
    if config.name == "softmax":
        x = np.atleast_2d(arrays[0])[:8].astype(np.float64).astype(ulp.get_reference_dtype(dtype))
        gap = x.max(-1, keepdims=True) - x
        y = np.exp(-gap) / np.exp(-gap).sum(-1, keepdims=True)
        # Rounding x - max adds up to `gap` ULP, which softmax's error bound permits.
        ulp_size = ulp.compute_ulp_size(y, ulp.get_compute_dtype(dtype))
        expected = ulp.Expected(y, y, np.nan_to_num(gap, posinf=0) * ulp_size)
        return lambda result: ulp.compute_ulp_errors(np.atleast_2d(result)[:8], expected, dtype)[
            np.isfinite(y)
        ]
    sample_size = 300 if dtype.itemsize == 8 else 30_000  # float64 references are slow
    factors = [array.ravel()[:sample_size] for array in np.broadcast_arrays(*arrays)]
    x = factors.pop(1 if is_backward else 0)  # the rest are dy and a gated unit's `up`
    is_finite, name = np.isfinite(x), GATES.get(config.name, config.name)
    expected = ulp.compute_expected(name, "grad" if is_backward else "value", x[is_finite], dtype)
    for factor in factors:
        expected = expected.scale_by(factor[is_finite])
    return lambda y: ulp.compute_ulp_errors(y.ravel()[: len(x)][is_finite], expected, dtype)


def measure_ulp_error(config: CallConfig, result: Any) -> float:
    return create_error_function(config)(baselines.convert_to_float64(result)).max(initial=0)


def get_ulp_bound(config: CallConfig) -> float:
    if config.name in GATES:
        mode = "gated_backward" if config.mode == "backward" else "gated"
    else:
        mode = "grad" if config.name == "softmax" else config.mode
    return ulp.get_ulp_bound(mode, config.dtype)


def generate_cases(options) -> Iterator[Case]:
    for config in CALL_CONFIGS:
        yield Case(
            str(config),
            partial(create_calls, config, options.baselines),
            config.element_count,
            verify=None,
            measure_ulp_error=partial(measure_ulp_error, config) if has_reference(config) else None,
            ulp_bound=get_ulp_bound(config),
            tags={
                "dtype": config.dtype,
                "elements": config.element_count,
                "exponential": config.name not in WITHOUT_EXPONENTIAL,
            },
            context=partial(np.errstate, all="ignore"),
            uses_all_cpus=config.uses_all_cpus,
        )


def build_summary(records: list[dict]) -> Table:
    def list_speedups(group: list[dict], excluded: str = "") -> list[float]:
        return [
            min(
                v["ratio"] for k, v in record["libraries"].items() if k not in ("fastact", excluded)
            )
            for record in group
        ]

    large = [record for record in records if record["elements"] >= MIN_SUMMARY_ELEMENTS]
    exponential = [record for record in large if record["exponential"]]
    in_cache = [record for record in exponential if record["elements"] <= MAX_IN_CACHE_ELEMENTS]
    groups = {
        "every case from 4,096 elements": list_speedups(large),
        **{
            dtype: list_speedups([record for record in large if record["dtype"] == dtype])
            for dtype in map(str, ulp.DTYPES)
        },
        "without an exponential": list_speedups([r for r in large if not r["exponential"]]),
        "with an exponential": list_speedups(exponential),
        "with an exponential, up to 2¹⁸ elements": list_speedups(in_cache),
        "the same, excluding XNNPACK": list_speedups(in_cache, "XNNPACK"),
    }
    rows = [report.summarize_speedups(name, group) for name, group in groups.items() if group]
    return Table(report.SUMMARY_TITLE, report.SUMMARY_HEADER, rows)
