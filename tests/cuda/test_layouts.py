"""tests/cpu/test_layouts.py, with the `api` of this directory."""

from ..cpu.test_layouts import *  # noqa: F403
