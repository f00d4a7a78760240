"""Kernels issue few enough instructions, and read little enough, to run at memory speed.

The counts come from tracing the SASS, and are per input element.
"""

import pytest

import fastact as fa
from benchmarks.layer_definitions import LAYERS
from fastact.accuracy.ulp import DTYPES

from .sass import assert_no_spills
from .work import (
    SOFTMAX_LENGTHS,
    collect_sources,
    compile_kernels,
    create_layer_call,
    create_row_call,
    register_batches,
    trace_layer,
    trace_rows,
)

pytestmark = pytest.mark.usefixtures("nvrtc", "batched_compilation")

F16, BF16, F32, _ = DTYPES
BUDGET = 10  # instructions for each byte that must move
LAYERS_BY_LABEL = {layer.label: layer for layer in LAYERS}
# A bfloat16 layer, whether it runs backward, and the bytes that it must read and write.
LAYER_CASES = [
    *(
        (f"{name} 4096", is_backward, 4 if is_backward else 2, 2)
        for name in ("rms_norm", "layer_norm", "bias_gelu", "dynamic_tanh", "telu")
        for is_backward in (False, True)
    ),
    ("capped_softmax 2048", False, 2, 2),
    ("cross_entropy 128256", True, 2, 2),
    ("interleaved_swiglu 2048", False, 2, 1),
    ("prelu 64×56×56", True, 4, 2),
    ("softmax 8", False, 2, 2),
    ("softmax 33", False, 2, 2),
    ("softmax 152000", False, 2, 2),
    ("softmax_axis_1 150×4096", False, 2, 2),
]
SOFTMAX_CASES = [*((F16, length) for length in SOFTMAX_LENGTHS), (BF16, 1024), (BF16, 131_072)]
RAGGED_LENGTHS = [129, 197, 1025]
FLOAT32_LENGTHS = [5, 128, 4096, 131_072]
MAXOUT_PIECES = [2, 3, 4, 5, 8]


def generate_layer_calls():
    for label, is_backward, *_ in LAYER_CASES:
        yield create_layer_call(LAYERS_BY_LABEL[label], is_backward)[0]


def generate_traced_calls():
    """Yield the calls that the tests trace, in their order. Any other is compiled on its own."""
    yield from generate_layer_calls()
    for dtype, length in SOFTMAX_CASES:
        for options in ({}, {"scale": 0.3}):
            yield create_row_call(fa.softmax, dtype, length, **options)[0]
    for dtype, lengths in (F16, RAGGED_LENGTHS), (F32, FLOAT32_LENGTHS):
        for length in lengths:
            yield create_row_call(fa.softmax, dtype, length)[0]
    for pieces in MAXOUT_PIECES:
        yield create_row_call(fa.maxout, F16, 240, pieces=pieces)[0]


@pytest.fixture(scope="module")
def batched_compilation(shared_emulator):
    with shared_emulator.install():
        register_batches(collect_sources(shared_emulator, generate_traced_calls()))


@pytest.fixture
def count_work(emulator):
    return lambda *arguments, **options: trace_rows(emulator, *arguments, **options)


@pytest.mark.parametrize(("label", "is_backward", "read_bytes", "written_bytes"), LAYER_CASES)
def test_layer_is_within_its_budget(emulator, label, is_backward, read_bytes, written_bytes):
    work = trace_layer(emulator, LAYERS_BY_LABEL[label], is_backward)
    assert 10 < work.instructions < BUDGET * (read_bytes + written_bytes)
    assert work.read_bytes == pytest.approx(read_bytes, rel=0.01)
    # Partial column sums take up to a sixteenth of one input.
    assert 0.99 * written_bytes < work.written_bytes < written_bytes + 0.13 * is_backward + 0.01


@pytest.mark.parametrize("architecture", [80, 89, 90, 120])
def test_layers_do_not_spill(emulator, architecture):
    emulator.properties["major"] = architecture // 10
    emulator.properties["sharedMemPerBlockOptin"] = 1024 * {80: 163, 90: 227}.get(architecture, 99)
    sources = collect_sources(emulator, generate_layer_calls())
    assert len(sources) >= len(LAYER_CASES)
    register_batches(sources, architecture)
    for source in sources:
        assert_no_spills([source], compile_kernels(source, architecture))


@pytest.mark.parametrize(("dtype", "length"), SOFTMAX_CASES, ids=str)
def test_16_bit_softmax(count_work, dtype, length):
    plain, scaled = (
        count_work(fa.softmax, dtype, length),
        count_work(fa.softmax, dtype, length, scale=0.3),
    )
    assert 10 < plain.instructions < scaled.instructions - 1
    assert scaled.instructions < 4 * BUDGET
    assert plain.in_float64 < 0.4
    # The second also shows that the tracer followed every loop to its end.
    assert plain.read_bytes == pytest.approx(2, rel=0.02)
    assert plain.written_bytes == pytest.approx(2, rel=0.02)


@pytest.mark.parametrize("length", RAGGED_LENGTHS)
def test_16_bit_softmax_of_ragged_rows(count_work, length):
    work = count_work(fa.softmax, F16, length)
    assert work[2:] == pytest.approx((2, 2), rel=0.001)
    assert work.instructions < 4 * BUDGET


@pytest.mark.parametrize(
    ("function", "rows", "reads"),
    [(fa.softmax, 2, 2), (fa.log_softmax, 512, 2), (fa.logsumexp, 2, 1)],
)
def test_reads_of_streamed_16_bit_rows(count_work, emulator, function, rows, reads):
    """Without clusters. Two rows are split, into parts of one size."""
    emulator.properties["major"] = 8
    assert count_work(function, F16, 18 * 2**15, rows).read_bytes == pytest.approx(
        2 * reads, rel=0.02
    )


@pytest.mark.parametrize("length", FLOAT32_LENGTHS)
def test_float32_sums_seldom_use_float64(count_work, length):
    """Adding each term in float64 takes two such instructions."""
    work = count_work(fa.softmax, F32, length)
    assert work.in_float64 < 0.6
    assert work[2:] == pytest.approx((4, 4), rel=0.02)


def test_resident_row_stays_in_registers(count_work, emulator):
    count_work(fa.softmax, F16, 1024)
    (kernel,) = compile_kernels(emulator.compiled_sources[0]).values()
    assert "LDG.E.128" in kernel.code
    assert "STS" not in kernel.code


@pytest.mark.parametrize("pieces", MAXOUT_PIECES)
def test_maxout(count_work, pieces):
    work = count_work(fa.maxout, F16, 240, pieces=pieces)
    assert work[2:] == pytest.approx((2, 2 / pieces), rel=0.02)
    assert work.instructions < BUDGET * (2 + 2 / pieces)
