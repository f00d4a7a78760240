"""tests/ops/test_rows.py, with the `api` of this directory."""

from ..ops.test_rows import *  # noqa: F403
