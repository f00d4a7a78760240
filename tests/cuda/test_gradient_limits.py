"""tests/ir/test_gradient_limits.py, with the `api` of this directory."""

from ..ir.test_gradient_limits import *  # noqa: F403
