"""The examples in the docs and docstrings run, and the generated pages are current."""

import doctest
import re
import textwrap

import numpy as np
import pytest

import fastact as fa
from kernels.tools import write_docs

from .support import ROOT, run_python

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
# Excerpts of the package's own source are shown without their imports.
EXCERPT_IMPORTS = """
from fastact._frontend.definition import *
from fastact._ops.registry import *
from fastact_kernels.ir.graph import *
"""
# An op's body is traced only when the op is called.
CALL_EXCERPTS = """
import numpy
for function in [value for value in globals().values() if isinstance(value, Function)]:
    function.backward(function(numpy.ones(4)), numpy.ones(4))
"""


def extract_examples(page, on_gpu=False):
    """Return the page's code blocks. tests/cuda/test_docs.py runs the ones that import CuPy."""
    text = page.read_text("utf-8")
    blocks = re.findall(r"^ *```(?:python|py)\n(.*?)^ *```", text, re.DOTALL | re.MULTILINE)
    return [textwrap.dedent(block) for block in blocks if ("import cupy" in block) == on_gpu]


@pytest.mark.parametrize("page", list(filter(extract_examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    code = "\n".join(extract_examples(page))
    if re.search(r"^(import|from) torch\b", code, re.MULTILINE):
        pytest.importorskip("torch")
    if re.search("^@(define_activation|define_op)", code, re.MULTILINE):
        code = EXCERPT_IMPORTS + code + CALL_EXCERPTS
    # The checkout stays on sys.path for the example that imports `benchmarks`.
    run_python(f"import os, sys; sys.path.append(os.getcwd()); os.chdir({str(tmp_path)!r})\n{code}")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    links = re.findall(r"(?<!\\)\]\(([^)#:]+)[)#]", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_docstring_examples():
    runner, parser = doctest.DocTestRunner(), doctest.DocTestParser()
    with np.printoptions(precision=3):
        for owner in [fa, *(getattr(fa, name) for name in fa.__all__)]:
            runner.run(parser.get_doctest(owner.__doc__, {"fa": fa, "np": np}, str(owner), None, 0))
    assert runner.tries > 5 and runner.failures == 0


def test_generated_pages_are_current():
    pages = write_docs.generate_pages()
    stale = [path.name for path, text in pages if path.read_text("utf-8") != text]
    assert not stale, "run `python -m kernels.tools.write_docs`"
