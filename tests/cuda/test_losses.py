"""tests/accuracy/test_losses.py, with the `api` of this directory."""

from ..accuracy.test_losses import *  # noqa: F403
