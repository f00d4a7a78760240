"""A subset of the fused-function tests on the GPU path, and NVRTC on the fused examples.

The emulator is slow to compile kernels. FASTACT_ALL_FUSED_TESTS=1 runs all that apply.
"""

import os

import pytest

from benchmarks.fused_examples import EXAMPLES
from fastact._dispatch.specialization import list_specializations
from fastact._dispatch.validation import ValidatedCall
from fastact_kernels.cuda import backend

from ..frontend import test_fuse
from ..frontend.test_fuse import (  # noqa: F401
    test_16_bit_data_is_rounded_once,
    test_built_ins_inside_a_body,
    test_names_do_not_reach_generated_source,
    test_summed_gradients_accumulate_in_higher_precision,
    test_unselected_branch_has_zero_gradient,
    test_zero_times_overflow_has_zero_gradient,
)
from .sass import assert_no_spills, create_jobs

if os.environ.get("FASTACT_ALL_FUSED_TESTS") == "1":
    from ..frontend.test_fuse import *  # noqa: F403
    from ..frontend.test_fuse_random import test_random_expression  # noqa: F401


@pytest.mark.parametrize(
    "example",
    [example for example in EXAMPLES if example.name == "add_rms_norm"],
    ids=lambda example: example.name,
)
def test_example_with_reductions_and_summed_gradients(to_backend, example):
    test_fuse.test_fused_example(to_backend, example, "float32")


def render_call_sources(function, *arguments):
    """Return the source of each kernel that this call would run on a GPU."""
    checked = ValidatedCall(function.schema, function.schema.bind(arguments, {}))
    variant = list_specializations(checked, on_gpu=True)[-1]
    steps = function.dispatcher.get_plan(checked.traced_op, variant).launches
    return [backend.render_source(step.program) for step in steps]


def render_example_sources():
    sources = []
    for example in EXAMPLES:
        arrays = example.create_inputs(4, 8, "bfloat16")
        dy = test_fuse.run_body(example.function, *arrays)
        dy = (arrays[0],) * len(dy) if isinstance(dy, tuple) else arrays[0]
        sources += render_call_sources(example.function, *arrays) + render_call_sources(
            example.function.backward, dy, *arrays
        )
    return sorted(sources)


@pytest.mark.parametrize("job", create_jobs(render_example_sources()))
def test_nvrtc_compiles_the_examples(job, kernels):
    assert_no_spills(job.sources, kernels)
