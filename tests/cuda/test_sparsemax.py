"""The back-end tests of tests/ops/test_sparsemax.py, with the `api` of this directory."""

from ..ops.test_sparsemax import (  # noqa: F401
    test_error_bound,
    test_iteration_stops_at_the_limit,
    test_result_is_independent_of_batch_and_layout,
    test_special_values,
    test_ties_offsets_and_slow_convergence,
)
