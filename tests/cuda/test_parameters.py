"""tests/ops/test_parameters.py, with the `api` of this directory."""

from ..ops.test_parameters import *  # noqa: F403
