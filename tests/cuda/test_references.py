"""The comparison of the built-ins with `ARRAY_REFERENCES`, on the GPU path."""

from ..accuracy.test_references import test_value_and_backward_match_the_reference  # noqa: F401
