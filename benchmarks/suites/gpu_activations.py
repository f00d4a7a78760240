"""The GPU check-up's stages that time activations against CuPy and PyTorch, into peers.csv."""

import csv
import sys
from functools import partial
from importlib.util import find_spec
from statistics import median

import cupy
import numpy as np

import fastact as fa
from fastact.costs.gpu import GpuTimer
from fastact.costs.timing import time_interleaved

ELEMENTWISE = ("gelu", "silu", "swiglu", "relu", "sigmoid", "tanh")
ROW_LENGTH = 1024
COLUMNS = ["function", "dtype", "elements", "row", "library", "microseconds"]
COLUMNS += ["GB/s", "share of copy", "time / ours"]


def _generate_inputs(get_element_counts, softmax_rows):
    """Yield (function name, input arrays) for every dtype, size and function."""
    shapes = [(name, ROW_LENGTH) for name in ELEMENTWISE]
    shapes += [("softmax", row_length) for row_length in softmax_rows]
    for dtype in map(np.dtype, ("float16", "float32")):
        values = np.random.default_rng(0).normal(0, 2, 2**16 + 1).astype(dtype)
        for count in get_element_counts(dtype):
            buffers = [cupy.asarray(np.resize(values, count)) for _ in range(2)]
            for name, row_length in shapes:
                inputs = buffers if name == "swiglu" else buffers[:1]
                yield (
                    name,
                    [x[: count - count % row_length].reshape(-1, row_length) for x in inputs],
                )


def _generate_large_inputs(config):
    return _generate_inputs(
        lambda dtype: [config.array_bytes // dtype.itemsize], config.softmax_rows
    )


def _get_cupy_expression(name, xp, expit, erf):
    return {
        "relu": lambda x: xp.maximum(x, 0),
        "sigmoid": lambda x: expit(x),
        "tanh": lambda x: xp.tanh(x),
        "silu": lambda x: x * expit(x),
        "gelu": lambda x: 0.5 * x * (1 + erf(x * 0.5**0.5)),
        "swiglu": lambda gate, up: gate * expit(gate) * up,
    }[name]


def _create_cupy_calls(config, name, inputs):
    """`expit` and `erf` have no float16 loop, so use float32 and cast inside the kernel."""
    xp, special, fuse, convert_array = config.load_array_library()
    inputs, dtype = list(map(convert_array, inputs)), inputs[0].dtype
    if name == "softmax":
        yield "CuPy", partial(special.softmax, *inputs, axis=-1)
        return

    def wrap_eager(ufunc):
        return lambda x: ufunc(x, out=xp.empty_like(x), dtype=np.float32)

    def wrap_fused(ufunc):
        return lambda x: ufunc(x.astype(np.float32)).astype(dtype)

    eager, fusable = (
        _get_cupy_expression(name, xp, wrap(special.expit), wrap(special.erf))
        for wrap in (wrap_eager, wrap_fused)
    )
    yield "CuPy", partial(eager, *inputs)
    yield "cupy.fuse", partial(fuse(kernel_name=f"fused_{name}")(fusable), *inputs)


def _get_torch_function(torch, name):
    functional = torch.nn.functional
    special_cases = {
        "swiglu": lambda gate, up: functional.silu(gate) * up,
        "softmax": partial(torch.softmax, dim=-1),
    }
    return special_cases.get(name) or getattr(functional, name)


def _create_torch_calls(config, name, inputs):
    tensors = list(map(config.convert_to_tensor, inputs))
    yield "PyTorch", partial(_get_torch_function(config.import_torch(), name), *tensors)
    yield "fastact on tensors", partial(fa.get(name), *tensors)


def _create_compiled_calls(config, name, inputs):
    torch = config.import_torch()
    torch.compiler.reset()  # otherwise Dynamo reaches its recompile limit
    function = _get_torch_function(torch, name)
    compiled = torch.compile(lambda *x: function(*x), backend=config.torch_compiler, dynamic=False)
    yield "torch.compile", partial(compiled, *map(config.convert_to_tensor, inputs))


def _fetch_first_row(result):
    return result[0].cpu().numpy() if hasattr(result, "cpu") else cupy.asnumpy(result[0])


def _verify_result(result, fastact_result):
    """The dtype must match too: a wider output would move more bytes than are counted."""
    actual, expected = _fetch_first_row(result), _fetch_first_row(fastact_result)
    assert actual.dtype == expected.dtype, f"returned {actual.dtype}, expected {expected.dtype}"
    np.testing.assert_allclose(actual, expected, rtol=0.02, atol=0.01 * float(abs(expected).max()))


def _measure_csv_rows(gpu, name, inputs, baseline_calls):
    x = inputs[0]
    calls = {
        "copy": gpu.make_copy_call(x, cupy.empty_like(x)),
        "fastact": partial(fa.get(name), *inputs),
    }
    samples = time_interleaved(calls | baseline_calls, 3, gpu.time_calls)
    times = {library: median(seconds) for library, seconds in samples.items()}
    copy_rate = 2 * x.nbytes / times.pop("copy")
    for library, seconds in times.items():
        rate = (len(inputs) + 1) * x.nbytes / seconds
        values = seconds * 1e6, rate / 1e9, rate / copy_rate, seconds / times["fastact"]
        yield [name, x.dtype, x.size, x.shape[1], library, *(f"{v:.4g}" for v in values)]


def _compare_libraries(config, named_inputs, *call_factories):
    """Time fastact and the baselines, which all allocate outputs. Exclude a baseline that fails."""
    gpu, failure_count = GpuTimer(), 0
    with (config.output_directory / "peers.csv").open("a", newline="", buffering=1) as file:
        writer = csv.writer(file)
        if not file.tell():
            writer.writerow(COLUMNS)
        for name, inputs in named_inputs:
            expected, calls = fa.get(name)(*inputs), {}
            pairs = (pair for create in call_factories for pair in create(config, name, inputs))
            for library, call in pairs:
                try:
                    _verify_result(call(), expected)
                    calls[library] = call
                except Exception as error:
                    print(f"{library}, {name}, {expected.dtype}: {error!r}")
                    failure_count += 1
            writer.writerows(_measure_csv_rows(gpu, name, inputs, calls))
    if failure_count:
        sys.exit(f"{failure_count} calls failed or returned a wrong result; see log.txt")


def compare_with_cupy(config):
    _compare_libraries(config, _generate_large_inputs(config), _create_cupy_calls)


def compare_with_torch(config):
    config.import_torch()  # skips the stage if PyTorch cannot use the GPU
    _compare_libraries(config, _generate_large_inputs(config), _create_torch_calls)


def compare_with_torch_compile(config):
    config.import_torch()
    _compare_libraries(config, _generate_large_inputs(config), _create_compiled_calls)


def compare_small_calls(config):
    """Calls run back to back, so this measures host overhead where it exceeds the kernel time."""
    inputs = _generate_inputs(lambda dtype: config.small_elements, [ROW_LENGTH])
    if find_spec("torch"):
        _compare_libraries(config, inputs, _create_cupy_calls, _create_torch_calls)
    else:
        _compare_libraries(config, inputs, _create_cupy_calls)
        print("compared with CuPy only: No module named 'torch'")
