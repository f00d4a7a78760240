"""Cases that compare a model using fastact with the same model in plain NumPy."""

from collections.abc import Callable, Iterator
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from fastact.costs.timing import time_calls

from ..case import Case


class TimedMatmul:
    """`np.matmul`, accumulating its elapsed time in `seconds`."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def __call__(self, a: np.ndarray, b: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        start = perf_counter()
        product = np.matmul(a, b, out)
        self.seconds += perf_counter() - start
        return product


def _time_outside_matmul(call: partial, repeat_count: int) -> float:
    matmul = call.args[0].matmul
    matmul.seconds = 0.0
    return time_calls(call, repeat_count) - matmul.seconds


def generate_model_cases(
    name: str, prepare: Callable[[], tuple[list, Callable[[Any], Any]]], verify: Callable
) -> Iterator[Case]:
    """Yield one case for the whole model, and one for its time outside matrix products.

    `prepare()` returns ([fastact model, NumPy model], run), and `run(model)` is timed. Each model
    must compute its matrix products with its `matmul` attribute, a `TimedMatmul`.
    """

    def create_calls():
        (fastact_model, numpy_model), run = prepare()
        return [("fastact", partial(run, fastact_model)), ("NumPy", partial(run, numpy_model))]

    yield Case(name, create_calls, verify=verify)
    name, target = f"{name}, outside matmul", "time ratio 0.25×"
    yield Case(name, create_calls, target=target, verify=verify, clock=_time_outside_matmul)
