"""Defining a function is enough: no other module needs to know its name."""

import dask.array as da
import numba
import numpy as np
import pandas as pd
import pytest

from fastact._frontend.definition import Axes, Data, Out, Parameter
from fastact._ops.registry import define_activation, define_op, require_positive
from fastact_kernels.composites import mathematical
from fastact_kernels.ir.graph import apply_op, row_length, row_sum
from fastact_kernels.ir.ops import Op

from ..support import random_normal

X = random_normal((4, 6), float)


@define_op("", "", "", register=False, constraints=(require_positive("eps"),))
def rms_norm(
    x: Data, axis: Axes = -1, eps: Parameter = 1e-3, gain: Parameter = 1.0, *, out: Out = None
):
    return gain * x / mathematical.SQRT(row_sum(x * x) / row_length(x) + eps)


def test_new_row_function_supports_containers_and_njit():
    expected = 2 * X / np.sqrt((X * X).mean(0) + 0.5)
    np.testing.assert_allclose(rms_norm(X, 0, 0.5, 2.0), expected)
    np.testing.assert_allclose(rms_norm(pd.DataFrame(X), "index", 0.5, 2.0), expected)
    np.testing.assert_allclose(numba.njit(lambda x: rms_norm(x, 0, 0.5, 2.0))(X), expected)
    lazy = rms_norm(da.from_array(X, 2), 0, 0.5, 2.0)
    assert lazy.shape == X.shape
    np.testing.assert_allclose(lazy.compute(), expected)
    with pytest.raises(ValueError, match="rms_norm: eps must be positive"):
        rms_norm(X, eps=0)


def test_new_row_function_supports_autograd():
    torch = pytest.importorskip("torch")
    assert torch.autograd.gradcheck(
        lambda x: rms_norm(x, 0, 0.5, 2.0), torch.tensor(X).requires_grad_()
    )


def test_backend_error_names_the_unsupported_operation():
    from fastact_kernels.cuda import backend

    @define_activation("", "", "", register=False)
    def unsupported(x: Data, *, out: Out = None):
        return apply_op(Op.LIBM_CALL, x, payload="cbrt")

    with pytest.raises(NotImplementedError, match=r"CPU back end cannot lower .* 'libm_call'"):
        unsupported(X)
    with pytest.raises(NotImplementedError, match="CUDA back end lacks the operation 'libm_call'"):
        backend.render_source(unsupported.dispatcher.get_default_program(X.dtype))
