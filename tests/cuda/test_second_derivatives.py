"""Some cases of tests/accuracy/test_second_derivatives.py and tests/ir/test_jvp.py, on a GPU."""

import pytest

import fastact as fa
from fastact.accuracy.array_references import ARRAY_REFERENCES
from fastact.accuracy.ulp import DTYPES

from ..accuracy.test_second_derivatives import check_bound
from ..ir.test_jvp import check_jvp


@pytest.mark.parametrize(
    ("name", "dtype"), [*zip(["tanh", "gelu_tanh", "mish", "silu"], DTYPES, strict=True)], ids=str
)
def test_bound(to_backend, name, dtype):
    check_bound(name, dtype, to_backend)


def test_double_backward_of_a_row_function(to_backend):
    reference, (arguments, *_) = ARRAY_REFERENCES["softmax"]
    check_jvp(fa.softmax, reference, arguments, wrap=to_backend)
