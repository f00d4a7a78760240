"""Behaviour specific to the CUDA back end: its loops, devices, streams and very large arrays."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastact as fa
from fastact.accuracy.references import REFERENCES
from fastact.accuracy.ulp import DTYPES, sample_inputs
from fastact_kernels.cuda import device

from ..cpu.test_layouts import shapes, views
from ..ops.test_rows import SoftmaxReference, check_all_modes
from ..support import assert_equal, assert_same_bits, for_each_dtype, random_normal, run_python

SPLIT_LENGTH = 400_000  # more float32 elements than a cluster holds


def pop_loops(emulator):
    """Return the names of the loops launched since the last call."""
    names = [
        name.rpartition("_")[2] + "+parts" * (grid[1:] > (1,)) for name, grid in emulator.launches
    ]
    emulator.launches.clear()
    return names


@pytest.mark.parametrize("dtype", DTYPES[2:], ids=str)
def test_float32_and_float64_match_the_cpu_bitwise(api, dtype, without_tables):
    x = sample_inputs(dtype, 2000)
    for name in REFERENCES:
        assert_equal(api.get(name)(x), fa.get(name)(x))


def test_16_bit_division_by_a_parameter_of_any_magnitude(api):
    x = np.array([-2, 0, 2], DTYPES[1])
    assert_equal(api.celu(x, alpha=3e38), x)
    assert_equal(api.celu.grad(x, alpha=1e-40), [0, 1, 1])


def test_common_layouts_use_the_vectorized_loop(emulator, emulated_api):
    x = random_normal((4, 6, 64), np.float16)
    emulated_api.gelu(x)
    emulated_api.gelu(x.T)
    emulated_api.swiglu(x[..., :32], x[..., 32:])
    emulated_api.glu(x)
    emulated_api.prelu(x, random_normal(64))
    emulated_api.prelu(x, random_normal((6, 1)))
    assert pop_loops(emulator) == ["vectorized"] * 6
    for view in (x[..., 1:9], x[..., ::2], x[..., :7], np.broadcast_to(x[0, 0, :1], (64,))):
        emulated_api.gelu(view)
    assert pop_loops(emulator) == ["strided"] * 4


@pytest.mark.parametrize("shape", [(2**18 + 5,), (2**12, 67)])
def test_a_large_ragged_array_has_a_launch_for_its_tail(api, gpu, shape):
    buffer = random_normal((*shape[:-1], shape[-1] + 5), np.float32)
    x, out = buffer[..., :-5], np.zeros_like(buffer)
    api.relu(x, out=out[..., :-5])
    assert_equal(out[..., :-5], np.maximum(x, 0))
    assert not out[..., -5:].any()
    assert not gpu or pop_loops(gpu) == ["vectorized", "strided"]


def test_interleaved_operands_use_the_vectorized_loop(api, gpu):
    x, dy = random_normal((5, 64), np.float16), random_normal((5, 32), np.float16, seed=1)
    for halves in (np.s_[:, ::2], np.s_[:, 1::2]), (np.s_[:, 1::2], np.s_[:, ::2]):
        views, dx = [x[half] for half in halves], np.zeros_like(x)
        copies = [view.copy() for view in views]
        assert_same_bits(api.swiglu(*views), api.swiglu(*copies))
        api.swiglu.backward(dy, *views, out=tuple(dx[half] for half in halves))
        assert_same_bits([dx[half] for half in halves], api.swiglu.backward(dy, *copies))
    assert not gpu or pop_loops(gpu) == ["vectorized"] * 8
    # These are not pairs: they are a vector apart, or start between two vectors.
    for gate, up in (x[:, :-8:2], x[:, 8::2]), (x[:, 1:-7:2], x[:, 2:-6:2]):
        assert_same_bits(api.swiglu(gate, up), api.swiglu(gate.copy(), up.copy()))


@pytest.mark.parametrize(
    ("shape", "axis", "major", "expected"),
    [
        ((300, 5), -1, 9, ["warp"]),  # a thread for each row
        ((21, 300), 0, 9, ["block"]),  # neighbouring threads on neighbouring rows
        ((9, 37), -1, 9, ["warp"]),  # several rows in a warp, which start anywhere
        ((2, 2500), -1, 9, ["block"]),
        ((5, 3, 50), (0, 2), 9, ["warp"]),
        ((2, 20_001), -1, 9, ["cluster"]),
        ((2, 30_001), -1, 8, ["streamed+parts"] * 3),
        ((2100, 3), 0, 9, ["streamed+parts"] * 3),
    ],
    ids=str,
)
def test_every_row_loop(emulator, emulated_api, shape, axis, major, expected):
    emulator.properties["major"] = major
    x = random_normal(shape)
    emulated_api.softmax(x, axis)
    assert pop_loops(emulator) == expected
    check_all_modes(
        emulated_api, x, axis=axis, mask=random_normal(shape, seed=1) > -2, causal=axis == -1
    )
    SoftmaxReference(x, axis).check_logsumexp(emulated_api.logsumexp(x, axis, keepdims=True))


@for_each_dtype
def test_vocabulary_rows_in_place(api, dtype):
    x = random_normal((2, 50_257), dtype)
    rows = SoftmaxReference(x)
    rows.check_softmax(api.softmax(x, out=x))


def test_a_split_row_finds_its_first_maximum(api):
    x = np.zeros(SPLIT_LENGTH, np.float32)
    x[[70_001, 320_000]] = 1
    assert np.flatnonzero(api.maxout.backward(np.float32([1]), x, len(x))) == [70_001]


def test_gpus_before_sm_80(create_emulator):
    from .mirror import Mirror

    api, x = Mirror(), sample_inputs(DTYPES[1], 0)
    with create_emulator(architecture=75).install() as emulator:
        emulator.properties["major"] = 7
        assert_same_bits(api.linear(x, 0.3), fa.linear(x, 0.3))
        assert np.isnan(api.relu(np.float32([np.nan])))
        x = random_normal((3, 300), np.float16)
        SoftmaxReference(x).check_softmax(api.softmax(x))


def test_unsupported_gpu_raises_with_its_name(emulator, emulated_api, monkeypatch):
    import cupy

    emulator.properties |= {"name": b"Tesla P100", "major": 6}
    with pytest.raises(
        RuntimeError, match=r"sm_70 or later, and device 0 is Tesla P100 \(sm_60\)$"
    ):
        emulated_api.relu(random_normal(3))
    emulator.properties |= {"name": b"MI300X", "major": 9}
    monkeypatch.setattr(cupy.cuda.runtime, "is_hip", True)
    with pytest.raises(RuntimeError, match=r"NVIDIA GPU .* is MI300X \(ROCm\)$"):
        emulated_api.softmax(random_normal(3))


def test_unaligned_arrays(api):
    x, out = np.zeros(2 * 160 * 4 + 1, np.uint8)[1:].view(np.float32).reshape(2, 4, 40)
    x[...] = random_normal(x.shape)
    assert_same_bits(api.gelu(x, out=out), api.gelu(x.copy()))
    SoftmaxReference(x).check_softmax(api.softmax(x, out=out))


@given(st.data(), shapes.filter(len), st.sampled_from([1, 2, 3]))
def test_maxout_splits_any_view_without_a_copy(api, data, shape, pieces):
    axis = data.draw(st.integers(0, len(shape) - 1))
    input_shape = (*shape[:axis], shape[axis] * pieces, *shape[axis + 1 :])
    dy, x = data.draw(views(shape, np.float32)), data.draw(views(input_shape, np.float32))
    out = data.draw(views(input_shape, np.float32, may_broadcast=False))
    api.maxout.backward(dy, x, pieces, axis, out=out)
    assert_equal(out, fa.maxout.backward(dy, x, pieces, axis))


def test_many_axes(api):
    x = random_normal((2,) * 11 + (4,))[..., ::2].transpose(*range(0, 12, 2), *range(1, 12, 2))
    out = np.empty(x.shape, x.dtype)
    assert_equal(api.relu(x, out=out), np.maximum(x, 0))
    SoftmaxReference(x, (0, 2, 4, 7, 9)).check_softmax(api.softmax(x, (0, 2, 4, 7, 9), out=out))


def test_scalar_operands(api):
    x = random_normal((3, 40))
    assert_same_bits(api.swiglu(x, 0.3), api.swiglu(x, np.full_like(x, 0.3)))
    assert_same_bits(api.swiglu(np.int8(-3), x), api.swiglu(np.full_like(x, -3), x))
    assert_equal(api.softmax(x, mask=False), np.zeros_like(x))
    assert_same_bits(api.logsumexp.backward(2.0, x), 2 * api.softmax(x))
    assert_same_bits(api.prelu(x, 0.25), api.leaky_relu(x, 0.25))


def test_new_shapes_and_parameters_compile_no_elementwise_kernel(emulator, emulated_api):
    for k, shape in enumerate([(8, 8), (3, 1001), (1, 70_000), (2, 3, 5), (1,)]):
        emulated_api.elu(random_normal(shape)[..., :: k + 1], alpha=k + 0.5)
    assert len(emulator.compiled_sources) == 1


def test_a_row_kernel_serves_a_bucket_of_lengths(emulator, emulated_api):
    for k, length in enumerate(range(2056, 4097, 120)):
        emulated_api.softmax(random_normal((k + 1, length), np.float16), scale=k + 0.5)
    assert len(emulator.compiled_sources) == 1


def test_call_runs_on_the_device_of_its_arrays(emulator, cupy):
    x = random_normal((1, SPLIT_LENGTH))
    with cupy.cuda.Device(1):
        on_device_1 = cupy.asarray(x)
    for result in (fa.swiglu(on_device_1, 2.0), fa.softmax(on_device_1)):
        assert result.device.id == 1
    assert emulator.current_device == 0
    with pytest.raises(TypeError, match="up is on GPU 0 but the data is on GPU 1"):
        fa.swiglu(on_device_1, cupy.asarray(x))


def test_mixed_devices_and_overlapping_outputs_are_rejected(gpu, cupy):
    x = cupy.asarray(random_normal((4, 8)))
    with pytest.raises(TypeError, match="up is on the CPU but the data is on GPU 0"):
        fa.swiglu(x, random_normal((4, 8)))
    with pytest.raises(TypeError, match="out is on the CPU"):
        fa.tanh(x, out=random_normal((4, 8)))
    with pytest.raises(ValueError, match="writeable"):
        fa.tanh(x, out=cupy.broadcast_to(x[0], x.shape))
    half, both = x[:, :4], cupy.empty_like(x)
    fa.swiglu.backward(half, half, half, out=(both[:, :4], both[:, 4:]))
    with pytest.raises(ValueError, match="must not overlap"):
        fa.swiglu.backward(half, half, half, out=(both[:, :4], both[:, 3:7]))


def test_overlap_is_detected_through_unowned_memory(gpu, cupy):
    values = random_normal(5000)
    x = cupy.asarray(values)
    buffer = cupy.cuda.UnownedMemory(x.data.ptr, x.nbytes, x, x.device.id)
    alias = cupy.ndarray(x.shape, x.dtype, cupy.cuda.MemoryPointer(buffer, 0))
    fa.identity(x[:-1], out=alias[1:])
    assert_equal(cupy.asnumpy(x)[1:], values[:-1])


def run_pipeline(x, out):
    """Covers a scalar operand, an allocated output, a split row, and `out`."""
    return fa.softmax(fa.swiglu(x, 2.0), out=out)


def test_calls_on_separate_streams(gpu, cupy):
    values, streams, results = random_normal((2, 1, SPLIT_LENGTH)), [], []
    for row in values:
        with cupy.cuda.Stream(non_blocking=True) as stream:
            x = cupy.asarray(row)
            results.append(run_pipeline(x, x))
        streams.append(stream)
    for row, stream, result in zip(values, streams, results, strict=True):
        stream.synchronize()
        np.testing.assert_allclose(
            cupy.asnumpy(result), run_pipeline(row, None), rtol=1e-6, atol=1e-35
        )


def test_graph_capture(gpu, cupy):
    before, after = random_normal((2, 1, SPLIT_LENGTH))
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, out = cupy.asarray(before), cupy.asarray(before)
        run_pipeline(x, out)  # compiles, and fills the memory pool
        stream.begin_capture()
        run_pipeline(x, out)
        graph = stream.end_capture()
        fa.identity(cupy.asarray(after), out=x)
        graph.launch(stream)
        stream.synchronize()
        np.testing.assert_allclose(
            cupy.asnumpy(out), run_pipeline(after, None), rtol=1e-6, atol=1e-35
        )


def test_past_2_to_the_31_elements(gpu, cupy):
    if gpu:
        gpu.max_block_count = 8
    x, end = cupy.empty(2**31 + 2**24, np.float16), random_normal((8, 256), np.float16)
    rows = x.reshape(-1, 256)

    def run_on_last_rows(function, view):
        fa.identity(cupy.asarray(end), out=rows[-8:])
        function(view, out=view)
        return cupy.asnumpy(rows[-8:])

    assert_equal(run_on_last_rows(fa.relu, x), np.maximum(end, 0))
    assert_equal(run_on_last_rows(fa.relu, rows[:, 1:])[:, 1:], np.maximum(end, 0)[:, 1:])
    SoftmaxReference(end).check_softmax(run_on_last_rows(fa.softmax, rows))


def test_describe_names_the_gpu(emulator):
    assert device.describe_current_gpu().startswith(
        "host emulator (sm_90, 8 GiB, device 0 of 2, CuPy "
    )


def test_describe_reports_why_there_is_no_gpu(emulator, cupy, monkeypatch):
    def raise_no_device():
        raise cupy.cuda.runtime.CUDARuntimeError(100)

    with monkeypatch.context() as patch:
        patch.setattr(cupy.cuda, "runtime", SimpleNamespace(**vars(cupy.cuda.runtime)))
        cupy.cuda.runtime.getDeviceCount = raise_no_device
        assert "no usable device (cudaErrorNoDevice" in device.describe_current_gpu()
        cupy.cuda.runtime.driverGetVersion = lambda: 0
        assert device.describe_current_gpu() == "none: no NVIDIA driver was found"


def test_source_and_describe_need_no_cupy():
    printed = run_python(
        """
        import sys
        sys.modules["cupy"] = None
        import numpy as np
        import fastact as fa
        from fastact_kernels.cuda import backend, device
        program = fa.softmax.dispatcher.get_default_program(np.dtype("f"))
        print(device.describe_current_gpu(), backend.render_source(program))
        """,
        PYTHONUTF8="1",
    )
    assert printed.startswith("none: CuPy is not installed")
    assert re.search(r"fastact_softmax_value_float32_\w+_block\(", printed)
