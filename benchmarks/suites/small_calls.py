"""Per-call overhead on small arrays. Arguments change between calls, so no cache can hide it."""

import ctypes
import itertools
import pickle
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import numpy as np
import pandas as pd
import scipy.special
import torch
from torch.nn import functional as F

import fastact as fa
from fastact import special
from fastact_kernels.cuda import device
from fastact_kernels.llvm.builder import compile_function

from ..case import Case

ROUND_COUNT = 21
rng = np.random.default_rng(0)
sample_normal = partial(rng.standard_normal, dtype=np.float32)
cupy_row_lengths = itertools.cycle(range(1, 4000))


def convert_for_torch(arguments: tuple) -> tuple:
    return torch.as_tensor(arguments[0]), *arguments[1:]


def run_forward_and_backward(function: Callable, x: torch.Tensor, dy: torch.Tensor) -> None:
    function(x).backward(dy)


def create_autograd_arguments(_index: int) -> tuple:
    x, dy = torch.from_numpy(sample_normal((2, 32, 64)))
    return x.requires_grad_(), dy


# Each baseline's function, and the function that converts the subject's arguments for it.
BASELINES = {
    "torch.softmax": (torch.softmax, convert_for_torch),
    "torch.tanh": (torch.tanh, convert_for_torch),
    "torch.tanh's": (partial(run_forward_and_backward, torch.tanh), tuple),
    **{f"F.{n}": (getattr(F, n), convert_for_torch) for n in ("leaky_relu", "elu", "silu")},
    "np.tanh": (np.tanh, tuple),
    "np.tanh of 4": (np.tanh, lambda _: (sample_normal(4),)),
    "SciPy": (scipy.special.expit, tuple),
    "apply with SciPy": (lambda x: x.apply(scipy.special.expit), tuple),
}


class CallSequence(NamedTuple):
    """Calls of `function` on `create_arguments(index)`, for each index from 1 to `length`."""

    function: Callable
    create_arguments: Callable[[int], tuple]
    length: int

    def __call__(self) -> float:
        """Run the sequence, and return the seconds per call, excluding argument creation."""
        function = self.function
        argument_lists = [self.create_arguments(index + 1) for index in range(self.length)]
        start = time.perf_counter()
        for arguments in argument_lists:
            function(*arguments)
        return (time.perf_counter() - start) / self.length


@cache
def create_driver_stub():
    """Return a CUDA driver whose functions are native no-ops. Compiled code keeps their address."""
    compiled = compile_function("stub", 0, lambda _: None)
    return_success = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(compiled.address)
    return type("Driver", (), {"__getattr__": lambda *_: return_success, "owner": compiled})()


@contextmanager
def stub_gpu() -> Iterator[None]:
    """Back every CuPy array with one block of host memory, and make kernel launches no-ops."""
    import cupy
    from cupy import cuda

    host, driver = np.empty(2**20, np.uint8), create_driver_stub()
    block = cuda.MemoryPointer(cuda.UnownedMemory(host.ctypes.data, host.size, host, 0), 0)
    kernel, properties = SimpleNamespace(kernel=SimpleNamespace(ptr=0)), {"major": 9}
    with (
        mock.patch.multiple(cuda.runtime, getDevice=int, getDeviceProperties=lambda _: properties),
        mock.patch.multiple(cuda, Device=mock.MagicMock(), get_current_stream=int),
        mock.patch.object(cuda.driver, "occupancyMaxActiveBlocksPerMultiprocessor", lambda *_: 1),
        mock.patch.object(cupy, "RawModule", lambda **_: mock.Mock(get_function=lambda _: kernel)),
        mock.patch.multiple(device, load_driver=lambda: driver, get_limits=lambda _: device.H100),
        cuda.using_allocator(dict.fromkeys(range(2**18), block).get),
    ):
        yield


def create_case(name, target, function, baseline_name, create_arguments, length=1500, **fields):
    """`create_arguments(index)` returns the arguments of one call of `function`."""
    baseline, convert_arguments = BASELINES[baseline_name]
    calls = [
        ("subject", CallSequence(function, create_arguments, length)),
        (
            "baseline",
            CallSequence(baseline, lambda k: convert_arguments(create_arguments(k)), length),
        ),
    ]
    fields |= {"verify": None, "clock": lambda sequence, repeat_count: sequence() * repeat_count}
    return Case(f"{name} vs {baseline_name}", calls.copy, target=f"time ratio {target}×", **fields)


def create_cupy_arguments(argument_count: int, _index: int) -> tuple:
    import cupy

    return (cupy.ndarray((12, next(cupy_row_lengths)), np.float16),) * argument_count


def generate_cases(options) -> Iterator[Case]:
    scores, matrix, x = sample_normal(12 * 1500), sample_normal((16, 4000)), sample_normal(256)
    series = (lambda _: (pd.Series(rng.normal(size=100)),)), 100
    yield from itertools.starmap(create_case, [
        ("softmax on (12, 1, n), n from 1 to 1,500", 1, fa.softmax, "torch.softmax",
         lambda n: (scores[: 12 * n].reshape(12, 1, n), -1)),
        ("leaky_relu, a new slope", 1, fa.leaky_relu, "F.leaky_relu", lambda _: (x, rng.random())),
        ("elu, a new alpha", 1, fa.elu, "F.elu", lambda _: (x, rng.random())),
        ("silu of slices with new strides", 1, fa.silu, "F.silu",
         lambda k: (matrix[:: 1 + k % 5, k : k + 40 * (1 + k % 7) : 1 + k % 7],)),
        ("silu of a CPU tensor, 1 × 1,536", 1, fa.silu, "F.silu",
         lambda _: (torch.from_numpy(sample_normal((1, 1536))),), 100),
        ("tanh of a CPU tensor, 64 elements", 1, fa.tanh, "torch.tanh",
         lambda _: (torch.from_numpy(sample_normal(64)),), 500),
        ("tanh's forward and backward of a CPU tensor, 32 × 64", 1.4,
         partial(run_forward_and_backward, fa.tanh), "torch.tanh's", create_autograd_arguments,
         100),
        *((f"{f.name} of 64 elements", 1.2, f, "np.tanh", lambda _: (sample_normal(64),))
          for f in (fa.tanh, fa.gelu, fa.softmax)),
        ("tanh of 1 to 127 elements", 1.2, fa.tanh, "np.tanh",
         lambda _: (sample_normal(rng.integers(1, 128)),)),
        ("tanh of 200 unpickled elements", 2, fa.tanh, "np.tanh",
         lambda _: (pickle.loads(pickle.dumps(sample_normal(200))),)),
        ("sigmoid of a Series", 1.25, fa.sigmoid, "SciPy", *series),
        ("Series.apply(expit)", 3, lambda x: x.apply(special.expit), "apply with SciPy", *series),
        ("expit of a float", 3, special.expit, "SciPy", lambda _: (rng.random(),)),
        ("expit of an int", 3, special.expit, "SciPy", lambda _: (int(rng.integers(-9, 9)),)),
        ("expit of a list of 5", 3, special.expit, "SciPy", lambda _: (rng.random(5).tolist(),)),
    ])  # fmt: skip
    for function, argument_count in ((fa.gelu, 1), (fa.softmax, 1), (fa.swiglu.backward, 3)):
        name = f"{function.name} of CuPy arrays, launch stubbed"
        create_arguments = partial(create_cupy_arguments, argument_count)
        yield create_case(name, 10, function, "np.tanh of 4", create_arguments, context=stub_gpu)
