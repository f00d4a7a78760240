"""The emulator detects faults injected into the generated source."""

import numpy as np
import pytest

import fastact as fa
from benchmarks.layer_definitions import NORM_EPS, rms_norm
from fastact.accuracy.ulp import DTYPES

from ..ops.test_rows import SoftmaxReference
from ..support import assert_equal, random_normal


def check_relu(cupy, emulator):
    x = random_normal(1001, np.float16)
    for view in (slice(None), slice(1000)):
        assert_equal(cupy.asnumpy(fa.relu(cupy.asarray(x)[view])), np.maximum(x[view], 0))


def create_softmax_check(*shapes, axis=-1, dtype=np.float32):
    def check(cupy, emulator):
        for shape in shapes:
            x = random_normal(shape, dtype)
            SoftmaxReference(x, axis).check_softmax(cupy.asnumpy(fa.softmax(cupy.asarray(x), axis)))

    return check


check_block = create_softmax_check((2, 4096))
check_ragged = create_softmax_check((70, 197), dtype=np.float16)
check_cluster = create_softmax_check((1, 20_000))
check_across = create_softmax_check((70, 64), axis=0)


def check_weight_gradient(cupy, emulator):
    x, dy = random_normal((2, 70, 1500))
    _, actual = rms_norm.backward(*map(cupy.asarray, (dy, x, x[0])))
    expected = dy * x / np.sqrt(np.mean(x * x, -1, float, keepdims=True) + NORM_EPS)
    np.testing.assert_allclose(cupy.asnumpy(actual), expected.sum(0), atol=1e-4)


def check_huge_array(cupy, emulator):
    emulator.max_block_count = 1
    x = cupy.empty(2**31 + 2**20, np.float16)[1:]
    fa.relu(x, out=x)


# The check, the text to replace, its replacement, and the emulator's error message.
WRONG_RESULT = None  # no error: the kernel runs, and the check's assertion fails
FAULTS = {
    "no tail check": (check_relu, "if (index < params.vector_count)", "", "outside the device"),
    "misaligned load": (
        check_relu, "BYTES>>(address + c", "BYTES>>(1 + address + c", "misaligned"),
    "halves swapped": (
        check_relu, "floats_to_float16s(high, low)", "floats_to_float16s(low, high)", WRONG_RESULT),
    "parameters swapped": (
        check_block, "row_count, row_length;", "row_length, row_count;", WRONG_RESULT),
    "32-bit index": (check_huge_array, "Index index = first", "int index = first", "outside the"),
    "no merge barrier": (
        check_block, "synchronize_block();\n            }\n            ++", "}++", WRONG_RESULT),
    "one merge buffer": (check_block, "(1 + parity) * BUFFER_BYTES", "BUFFER_BYTES", WRONG_RESULT),
    "divergent shuffle": (
        check_ragged, "merge_lanes(totals);\n        if",
        "if (threadIdx.x) merge_lanes(totals); if", "diverged"),
    "copies not awaited": (check_ragged, "    wait_for_async_copies();", "", WRONG_RESULT),
    "results copied early": (
        check_ragged, "synchronize_warp();\n            (store", "(store", WRONG_RESULT),
    "staged too far": (
        check_ragged, "head + index * SIZE", "head + 3 * index * SIZE", "outside shared"),
    "span overrun": (
        check_ragged, "last = stop & -VECTOR_BYTES", "last = stop", "outside the device"),
    "cluster not started": (
        check_cluster, "wait_at_cluster_barrier();\n                const", "; const",
        "not running"),
    "entries not awaited": (
        check_cluster, "wait_for_mbarrier(mbarrier, merge_count / 2 % 2);", "", "not running"),
    "too many bytes expected": (
        check_cluster, "(mbarrier, byte_count);", "(mbarrier, byte_count + 8);", "deadlocked"),
    "rows not adjacent": (check_across, "(IS_ACROSS ? ROWS : 1))", "1)", "misaligned"),
    "prefetch past the end": (
        check_weight_gradient, "if (tile.count_visible(0, v) > 0)", "", "outside the device"),
    "column sums not cleared": (
        check_weight_gradient, "[v][j] = {};", "[v][j] = {1.0f};", WRONG_RESULT),
}  # fmt: skip


@pytest.mark.parametrize("check", dict.fromkeys(check for check, *_ in FAULTS.values()))
def test_checks_pass_without_a_fault(emulator, cupy, check):
    check(cupy, emulator)


@pytest.mark.parametrize("name", FAULTS)
def test_injected_fault_is_detected(create_emulator, cupy, name):
    check, original, replacement, message = FAULTS[name]

    def inject_fault(source):
        if original not in source:
            pytest.fail(f"the templates no longer have {original!r}")
        return source.replace(original, replacement)

    with create_emulator(edit=inject_fault).install() as emulator:
        with pytest.raises(RuntimeError if message else AssertionError, match=message):
            check(cupy, emulator)


def test_math_function_needs_no_host_definition(create_emulator, cupy):
    """A new operation that renders as a call of, say, `hypot` runs with no change to hardware.h."""
    with create_emulator(edit=lambda source: source.replace("= mul(", "= hypot(")).install():
        assert_equal(cupy.asnumpy(fa.linear(cupy.asarray(np.float32([3])), 4.0)), [5])
    with create_emulator(edit=lambda source: source.replace("= mul(", "= rhypot(")).install():
        with pytest.raises(RuntimeError, match=r"(?s)rhypot.*undeclared function in .*hardware\.h"):
            fa.linear(cupy.asarray(np.float32([3])), 4.0)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_16_bit_rounding_matches_numpy(emulator, precompilation, cupy, dtype):
    """Multiplication by 1.5 produces ties, subnormals and overflow."""
    x = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        expected = (x.astype(np.float32) * 1.5).astype(dtype)
        assert_equal(cupy.asnumpy(fa.linear(cupy.asarray(x), 1.5)), expected)
