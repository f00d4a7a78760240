"""The stages of the GPU check-up. gpu_checkup.py runs this module in a subprocess for each one.

A stage imports its own dependencies, so that a missing package skips only that stage.
"""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from .gpu_checkup import SKIPPED_STATUS


class StageSkipped(Exception):
    """The stage cannot run on this machine."""


def load_cupy():
    """Return the array module, its special functions, its `fuse`, and an array converter."""
    cupy = import_module("cupy")
    return cupy, import_module("cupyx.scipy.special"), cupy.fuse, lambda array: array


def convert_to_tensor(array):
    return import_module("torch").from_dlpack(array)


@dataclass
class CheckupConfig:
    """The defaults are for a real GPU. tests/cuda overrides them to run on the emulator."""

    output_directory: Path
    bench_options: tuple[str, ...] = ()
    bench_sizes: tuple[str, ...] = ("cache", "memory")
    array_bytes: int = 2**29
    small_elements: tuple[int, ...] = (2**10, 2**16, 2**20)
    softmax_rows: tuple[int, ...] = (128, 1024, 4096, 32_768, 50_257, 131_072)
    load_array_library: Callable = load_cupy
    convert_to_tensor: Callable = convert_to_tensor
    torch_device: str = "cuda"
    torch_compiler: str = "inductor"
    layer_dtype: str = "bfloat16"
    layer_elements: int = 2**27
    layer_pattern: str = ""
    layer_workers: int = min(os.cpu_count() or 1, 12)  # each uses up to 5 GB of GPU memory
    layer_clock: Callable | None = None

    def import_torch(self):
        torch = import_module("torch")
        if self.torch_device == "cuda" and not torch.cuda.is_available():
            raise StageSkipped("this PyTorch cannot use the GPU")
        return torch


def require_gpu():
    from fastact_kernels.cuda.device import describe_current_gpu

    if (gpu := describe_current_gpu()).startswith("none"):
        raise StageSkipped(f"GPU: {gpu}")
    return gpu


def run_tests(path, config):
    for package in ("pytest", "hypothesis", "ml_dtypes", "mpmath", "numba", "scipy"):
        if not find_spec(package):  # pytest would report a failure, not a skip
            raise StageSkipped(f"No module named {package!r}")
    # exec, so that pytest receives the timeout's SIGINT and prints the stage's last line.
    options = ["-q", "--tb=short", "--maxfail=20"]
    os.execv(sys.executable, [sys.executable, "-m", "pytest", *options, path])


def check_torch_round_trip(config):
    import fastact as fa

    torch = config.import_torch()
    side_stream = torch.cuda.Stream() if config.torch_device == "cuda" else None
    for stream in (None, side_stream):
        for dtype in (torch.float16, torch.bfloat16, torch.float32):
            with torch.cuda.stream(stream):
                x = torch.randn(300, 1000, device=config.torch_device).to(dtype)
                expected = torch.nn.functional.silu(x.double()).to(dtype)
                torch.testing.assert_close(fa.silu(x), expected)
                assert fa.silu(x, out=x) is x
                torch.testing.assert_close(x, expected)


def check_openmax(config):
    """OpenMax calls CuPy's own operations, so only a real GPU tests it fully."""
    import cupy
    import numpy as np

    import fastact as fa

    *_, convert_array = config.load_array_library()
    labels = np.arange(600) % 6
    logits = np.random.default_rng(0).normal(size=(600, 6)) + 5 * np.eye(6)[labels]
    model = fa.OpenMax().fit(logits, labels)
    on_device = convert_array(cupy.asarray(logits))
    actual = cupy.asnumpy(model.predict_proba(on_device))
    np.testing.assert_allclose(actual, model.predict_proba(logits), rtol=1e-6, atol=1e-9)
    np.testing.assert_array_equal(cupy.asnumpy(model.predict(on_device)), model.predict(logits))


def measure_costs(name, dtypes, config):
    """Run `fastact bench`, on data in L2 and in device memory."""
    from fastact import cli

    for module_name in ("fastact.costs.measure", "fastact.costs.render"):
        import_module(module_name)  # the command would report a missing package as a failure
    path = config.output_directory / f"{name}.json"
    options = ["--device", "cuda", "--dtype", *dtypes, "--sizes", *config.bench_sizes]
    if status := cli.main(
        ["bench", *options, "--full", "--json", str(path), *config.bench_options]
    ):
        sys.exit(status)
    print(f"saved {path.name}")


def import_and_run(module_name, function_name, config):
    getattr(import_module(f"benchmarks.suites.{module_name}"), function_name)(config)


STAGES = {
    "gpu": lambda config: print(require_gpu()),
    "layers": partial(import_and_run, "gpu_layers", "time_layers"),
    "torch": partial(import_and_run, "gpu_activations", "compare_with_torch"),
    "torch-compile": partial(import_and_run, "gpu_activations", "compare_with_torch_compile"),
    "cupy": partial(import_and_run, "gpu_activations", "compare_with_cupy"),
    "small-calls": partial(import_and_run, "gpu_activations", "compare_small_calls"),
    "round-trip": check_torch_round_trip,
    "openmax": check_openmax,
    "costs": partial(measure_costs, "costs", ["float32", "float16"]),
    "costs-bfloat16": partial(measure_costs, "costs-bfloat16", ["bfloat16"]),
    **{
        f"test-{name}": partial(run_tests, f"tests/cuda/test_{name}.py")
        for name in ("backend", "accuracy", "rows", "layouts")
    },
}


def run_named_stage(name, output_directory):
    config = CheckupConfig(Path(output_directory))
    try:
        require_gpu()  # without one, the tests would pass on the emulator
        STAGES[name](config)
    except (StageSkipped, ModuleNotFoundError) as reason:
        print(reason)
        sys.exit(SKIPPED_STATUS)


if __name__ == "__main__":
    run_named_stage(*sys.argv[1:])
