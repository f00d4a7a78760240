"""The GPU check-up's `layers` stage: fastact against PyTorch, torch.compile and Liger-Kernel.

Worker processes compile disjoint subsets of the layers in parallel. After a barrier they time them
under a lock, one at a time, and append to layers.csv. In every library, "training" is a forward and
a backward pass through autograd.
"""

import csv
import multiprocessing
import os
import re
import sys
from functools import partial
from importlib.util import find_spec
from statistics import median

from fastact.costs.timing import time_interleaved

from ..layer_definitions import LAYERS, NORM_EPS

COLUMNS = ["layer", "dtype", "mode", "library", "microseconds", "share of copy", "time / ours"]
COLUMNS += ["error"]
MAX_ERROR = 0.02  # relative L2 error; a bfloat16 baseline rounds after every operation
_QUEUE_FILL_CYCLES = 1_500_000  # per call; the GPU spins this long while the host enqueues


def _get_liger_function(layer, is_training):
    from liger_kernel import ops

    def cross_entropy(logits, labels):
        reduction = "sum" if is_training else "none"
        arguments = logits, labels, None, -100, 0.0, 0.0, reduction
        return ops.LigerCrossEntropyFunction.apply(*arguments)[0]

    return {
        "rms_norm": lambda *arguments: ops.LigerRMSNormFunction.apply(*arguments, NORM_EPS),
        "layer_norm": lambda *arguments: ops.LigerLayerNormFunction.apply(*arguments, 1e-5),
        "swiglu": ops.LigerSiLUMulFunction.apply,
        "geglu": ops.LigerGELUMulFunction.apply,
        "dynamic_tanh": ops.LigerDyTFunction.apply,
        "softmax": ops.LigerSoftmaxFunction.apply,
        "cross_entropy": cross_entropy,
    }.get(layer.name)


class LayerComparison:
    """One layer in one mode. Each library gets its own arguments, because some overwrite them."""

    def __init__(self, config, layer, is_training):
        torch = self.torch = config.import_torch()
        self.config, self.layer, self.is_training = config, layer, is_training
        self.mode = "training" if is_training else "forward"
        self.has_labels = "labels" in layer.other_arguments
        self.dtype = getattr(torch, config.layer_dtype)
        self.functions = {
            "fastact": self._wrap_function(partial(layer.function, **dict(layer.options))),
            "PyTorch": self._wrap_function(partial(layer.reference, torch)),
        }
        eager = self.functions["PyTorch"]
        compiled = torch.compile(eager, backend=config.torch_compiler, dynamic=False)
        self.functions["torch.compile"] = compiled
        has_liger = config.torch_device == "cuda" and find_spec("liger_kernel")
        if has_liger and (liger := _get_liger_function(layer, is_training)):
            self.functions["Liger-Kernel"] = liger

    def _wrap_function(self, function):
        """Return a plain function for torch.compile. In training, it sums a per-row loss."""
        if self.is_training and self.has_labels:
            return lambda *arguments: function(*arguments).sum()
        return lambda *arguments: function(*arguments)

    def create_arguments(self, dtype):
        """Return the layer's arguments and dy. Every call returns the same values."""
        torch, layer, device = self.torch, self.layer, self.config.torch_device
        generator = torch.Generator(device).manual_seed(0)
        shapes = layer.get_shapes(self.config.layer_elements)

        def sample_normal(shape, scale=1.0):
            values = torch.randn(shape, generator=generator, device=device) * scale
            return values.to(self.dtype).to(dtype)

        arguments = [sample_normal(shapes[0], 2.0), *map(sample_normal, shapes[1:])]
        if layer.is_interleaved:
            arguments = list(torch.stack(arguments, -1).unbind(-1))
        dy = sample_normal(shapes[0])
        if self.has_labels:
            arguments[1] = torch.randint(
                shapes[0][1], shapes[1], generator=generator, device=device
            )
            dy = torch.ones((), dtype=dtype, device=device)
        for argument in arguments:
            argument.requires_grad_(self.is_training and argument.is_floating_point())
        return arguments, dy

    def run_pass(self, function, arguments, dy):
        """Return a tuple of the output or, in training, of the gradients."""
        result = function(*arguments)
        if not self.is_training:
            return (result,)
        return self.torch.autograd.grad(result, [a for a in arguments if a.requires_grad], dy)

    def prepare_calls(self):
        """Return {library: (call, error)}, without the baselines that fail or are inaccurate."""
        float32_arguments = self.create_arguments(self.torch.float32)
        expected = self.run_pass(self.functions["PyTorch"], *float32_arguments)
        calls = {}
        for library, function in list(self.functions.items()):
            call = partial(self.run_pass, function, *self.create_arguments(self.dtype))
            try:
                pairs = list(zip(call(), expected, strict=True))
                error = max(float((y - y_true).norm() / y_true.norm()) for y, y_true in pairs)
                if not error <= MAX_ERROR:
                    raise ValueError(f"relative error {error:.2g} exceeds MAX_ERROR={MAX_ERROR}")
                calls[library] = call, error
            except Exception as failure:
                if library == "fastact":
                    raise
                print(f"excluding {library} from {self.layer.label} {self.mode}: {failure!s:.200}")
                del self.functions[library]
        return calls

    def count_bytes(self):
        """Return the minimum memory traffic: each full-size array once per pass that uses it."""
        layer, shape = self.layer, self.layer.get_shapes(self.config.layer_elements)[0]
        input_count = 1 + layer.other_arguments.count("data")
        output_count = 0 if self.has_labels else 1
        array_count = input_count + output_count
        if self.is_training:  # read dy and the inputs, and write the gradients
            array_count += output_count + 2 * input_count
        return array_count * self.torch.Size(shape).numel() * self.dtype.itemsize

    def measure_csv_rows(self):
        torch, prepared = self.torch, self.prepare_calls()
        source = torch.ones(self.config.layer_elements, device=self.config.torch_device)
        calls = {"copy": partial(torch.empty_like(source).copy_, source)}
        calls |= {library: call for library, (call, _) in prepared.items()}
        clock = self.config.layer_clock or partial(time_on_device, torch)
        times = time_interleaved(calls, 3, clock)
        times = {library: median(samples) for library, samples in times.items()}
        minimum_seconds = self.count_bytes() / (2 * source.nbytes) * times.pop("copy")
        for library, seconds in times.items():
            values = seconds * 1e6, minimum_seconds / seconds, seconds / times["fastact"]
            yield [
                self.layer.label, self.config.layer_dtype, self.mode, library,
                *(f"{value:.4g}" for value in values), f"{prepared[library][1]:.1e}",
            ]  # fmt: skip


def time_on_device(torch, call, repeat_count):
    """Return the GPU seconds for the calls. Host time counts only if a call synchronises."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(_QUEUE_FILL_CYCLES * (repeat_count + 1))
    call()  # warms the cache for the first timed call
    start.record()
    for _ in range(repeat_count):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000


def open_csv(config, mode):
    return (config.output_directory / "layers.csv").open(mode, newline="", encoding="utf-8")


def run_worker(config, keys, barrier, lock):
    """Compile and then time the comparisons in `keys`, a list of (layer index, is_training)."""
    try:
        torch = config.import_torch()
        torch._dynamo.config.recompile_limit = 2 * len(LAYERS)
        comparisons = [
            LayerComparison(config, LAYERS[index], is_training) for index, is_training in keys
        ]
        for comparison in comparisons:
            comparison.prepare_calls()
            torch.cuda.empty_cache()
    finally:
        barrier.wait()
    for comparison in comparisons:
        with lock, open_csv(config, "a") as file:
            csv.writer(file).writerows(comparison.measure_csv_rows())
            torch.cuda.empty_cache()


def time_layers(config):
    config.import_torch()
    with open_csv(config, "w") as file:
        csv.writer(file).writerow(COLUMNS)
    indices = [k for k, layer in enumerate(LAYERS) if re.search(config.layer_pattern, layer.label)]
    keys = [(index, is_training) for is_training in (True, False) for index in indices]
    context = multiprocessing.get_context("spawn")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # the workers occupy all cores
    worker_count = min(config.layer_workers, len(keys))
    barrier, lock = context.Barrier(worker_count), context.Lock()
    if worker_count == 1:
        return run_worker(config, keys, barrier, lock)
    workers = [
        context.Process(target=run_worker, args=(config, keys[k::worker_count], barrier, lock))
        for k in range(worker_count)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    if failure_count := sum(worker.exitcode != 0 for worker in workers):
        sys.exit(f"{failure_count} of {worker_count} workers failed; see log.txt")
