"""Some tests of tests/ops/test_loss_options.py, with the `api` of this directory."""

from ..ops.test_loss_options import (  # noqa: F401
    test_mean_of_no_rows_is_nan_with_a_zero_gradient,
    test_sigmoid_loss,
    test_softmax_loss,
)
