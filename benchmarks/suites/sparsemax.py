"""sparsemax against a sort-based NumPy version, and its time per element as rows get longer."""

from collections.abc import Iterator
from functools import partial

import fastact as fa
from fastact.costs.textbook import NUMPY_FORWARD_EXPRESSIONS

from ..case import Case, LabeledCalls, create_input

ELEMENT_COUNT = 1_000_000
BASE_LENGTH = 1000


def create_sort_calls(row_count: int, dtype: str, scale: float) -> LabeledCalls:
    x = (scale * create_input(row_count, BASE_LENGTH)).astype(dtype)
    yield "fastact", partial(fa.sparsemax, x)
    yield "NumPy, sorting", partial(NUMPY_FORWARD_EXPRESSIONS["sparsemax"], x)


def create_length_calls(length: int) -> LabeledCalls:
    x = create_input(ELEMENT_COUNT)
    yield "fastact", partial(fa.sparsemax, x.reshape(-1, length))
    yield f"rows of {BASE_LENGTH}", partial(fa.sparsemax, x.reshape(-1, BASE_LENGTH))


def generate_cases(options) -> Iterator[Case]:
    # A smaller standard deviation gives a larger support, and more iterations.
    for row_count, dtype, deviation in [
        (64, "float32", 2), (1000, "float32", 2), (1000, "float32", 1), (1000, "float32", 0.1),
        (1000, "float64", 1),
    ]:  # fmt: skip
        yield Case(
            f"{row_count} x {BASE_LENGTH} {dtype}, standard deviation {deviation}",
            partial(create_sort_calls, row_count, dtype, deviation / 2),
            row_count * BASE_LENGTH,
            target="speedup ≥ 10",
        )
    for length in (100, 10_000, 100_000, ELEMENT_COUNT):
        yield Case(
            f"rows of {length} against rows of {BASE_LENGTH}",
            partial(create_length_calls, length),
            ELEMENT_COUNT,
            target="time ratio near 1",
            verify=None,
        )
