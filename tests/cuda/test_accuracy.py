"""tests/accuracy/test_accuracy.py, with the `api` of this directory."""

from ..accuracy.test_accuracy import *  # noqa: F403
