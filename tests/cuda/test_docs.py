"""The docs' examples that need a GPU run."""

import numpy as np
import pytest

from ..test_docs import PAGES, extract_examples


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if extract_examples(page, on_gpu=True)],
    ids=lambda page: page.name,
)
def test_gpu_examples_run(page, request, cupy, has_gpu, monkeypatch):
    if not has_gpu:  # the emulator runs our kernels, but not CuPy's own
        request.getfixturevalue("emulator")
        monkeypatch.setattr(cupy, "linspace", lambda *a, **k: cupy.asarray(np.linspace(*a, **k)))
    exec("\n".join(extract_examples(page, on_gpu=True)), {})
