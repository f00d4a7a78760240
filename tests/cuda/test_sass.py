"""NVRTC compiles every kernel without spills, with 128-bit accesses and few instructions."""

import re
from dataclasses import replace

import numpy as np
import pytest

from fastact.accuracy.ulp import DTYPES
from fastact_kernels.cuda import backend

from .catalogue import get_program, list_16_bit_unary_programs, list_programs, list_sources
from .sass import NvrtcJob, assert_no_spills, count_instructions_per_element, create_jobs

F16, BF16, F32, F64 = DTYPES


def render_builtin(name, dtype, **options):
    return backend.render_source(get_program(name, dtype, at_defaults=False, **options))


def render_with_inputs(name, dtype, /, **changes):
    plain = get_program(name, dtype)
    return backend.render_source(
        replace(plain, inputs=tuple(operand._replace(**changes) for operand in plain.inputs))
    )


PROGRAMS_BY_SOURCE = dict(zip(list_sources(), list_programs(), strict=True))
UNARY_16_BIT = set(map(backend.render_source, list_16_bit_unary_programs()))
# snake's counts are mostly its branch for huge angles, which other inputs skip.
LARGER_BUDGETS = {"xielu_value": 40, "snake_value": 190, "snake_grad": 150}
ARCHITECTURE_SAMPLE = [
    render_builtin("gelu", F16),
    render_builtin("swiglu.backward", BF16),
    render_builtin("softplus.backward", F32),
    render_builtin("tanh", F64),
    render_builtin("softmax", BF16),
]
MIXED_TYPE_SOURCES = [
    *(render_with_inputs("identity", F64, dtype=np.dtype(char)) for char in "?bhilBHIL"),
    render_with_inputs("reglu", F32, dtype=BF16, is_aligned=False),
    *(
        render_builtin("softmax", dtype, mask=mask_type)
        for dtype, mask_type in [(F16, bool), (F64, bool), (F32, float)]
    ),
    render_builtin("log_softmax.backward", BF16, mask=float),
]


def for_each_job(*jobs):
    return pytest.mark.parametrize(
        "job", jobs, ids=[f"sm_{job.architecture}-{k}" for k, job in enumerate(jobs)]
    )


@for_each_job(
    *create_jobs(list_sources()),
    *(job for sm in (75, 80, 89, 100, 120) for job in create_jobs(ARCHITECTURE_SAMPLE, sm)),
)
def test_kernels_use_wide_accesses_and_few_instructions(job, kernels):
    assert_no_spills(job.sources, kernels)
    sources_by_kernel = {
        name: source for source in job.sources for name in re.findall(r"\n(fastact_\w+)\(", source)
    }
    for name, kernel in kernels.items():
        accesses = re.findall(r" (LDG|LDGSTS|STG)\.(\S+)", kernel.code)
        wide = {opcode for opcode, options in accesses if "128" in options}
        narrow = {opcode for opcode, options in accesses if "128" not in options}
        source = sources_by_kernel[name]
        if not name.endswith("_strided"):
            assert wide - {"STG"}, name
            assert "STG" in wide or not PROGRAMS_BY_SOURCE[source].results, name
        has_table = "static const Real table" in source  # for huge angles
        if name.endswith("_vectorized") and not has_table:
            assert not narrow, name
    if job.architecture == 90:
        counts = count_instructions_per_element(kernels)
        assert len(counts) == len(UNARY_16_BIT.intersection(job.sources))
        for (name, dtype), count in counts.items():
            assert 4 < count < LARGER_BUDGETS.get(name, 40 if name.endswith("_grad") else 30), (
                name,
                dtype,
            )


def test_source_is_ascii():
    """CuPy writes it to a file in the locale's encoding."""
    assert all(source.isascii() for source in list_sources())


@for_each_job(*create_jobs(MIXED_TYPE_SOURCES))
def test_kernels_for_masks_integers_and_unaligned_arrays(job, kernels):
    assert_no_spills(job.sources, kernels)


@for_each_job(NvrtcJob((render_builtin("elu.backward", F32),), options=()))
def test_source_compiles_without_options(job, kernels):
    assert_no_spills(job.sources, kernels)


@for_each_job(NvrtcJob((render_builtin("hard_swish.backward", F32),)))
def test_cupy_options_neither_flush_nor_contract(job, kernels):
    code = next(kernel.code for name, kernel in kernels.items() if name.endswith("_vectorized"))
    assert "FTZ" not in code
    assert code.count("FFMA") == 4  # one explicit fma for each of four elements
