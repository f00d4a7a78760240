"""The generated docstrings and type stubs, as `help`, mypy and pyright see them."""

import inspect
import pydoc
import re
import runpy
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import fastact as fa
from fastact._frontend import error_bounds
from kernels.tools import reference, stub

from ..support import ROOT, random_normal, run_python

PROGRAM = ROOT / "tests" / "data" / "typed_program.py"
MODE_NAMES = "grad", "value_and_grad", "backward", "backward_from_output"
ACCURACY_PAGE = (ROOT / "docs" / "accuracy.md").read_text("utf-8")


def render_help(function):
    """Return the output of `help`, on one line."""
    return " ".join(pydoc.plain(pydoc.render_doc(function)).split())


def assert_help_covers(function):
    text = render_help(function)
    assert f"{function.name}{inspect.signature(function)}" in text
    assert all(f"- `{name}`: " in text for name in inspect.signature(function).parameters)
    for mode in MODE_NAMES:
        assert (f"`{function.name}.{mode}(" in text) == hasattr(function, mode)
        if hasattr(function, mode):
            assert_help_covers(getattr(function, mode))


@pytest.mark.parametrize("name", fa.names())
def test_help_of_a_builtin(name):
    function = getattr(fa, name)
    assert_help_covers(function)
    assert f"Value: {function.summary.definition}" in render_help(function)
    assert "Error: " in render_help(function)
    assert "no bound" not in render_help(function), "pass `error_description` to `define_op`"


def test_help_includes_constraints_and_paper():
    assert "`beta`: a number; it must be positive" in render_help(fa.softplus)
    assert "must not be negative" in render_help(fa.elu.backward_from_output)
    assert "must not be negative" not in render_help(fa.elu)
    assert "Paper: Hendrycks and Gimpel" in render_help(fa.gelu) and "Paper" not in render_help(
        fa.tanh
    )
    assert "erf(x, /, out=None" in render_help(fa.special.erf) and "4 ULP" in render_help(
        fa.special.erf
    )


def test_help_of_a_fused_function():
    @fa.fuse
    def biased(x, bias, gain=1.0):
        """User-written text."""
        return gain * (x + bias)

    assert_help_covers(biased)
    assert_help_covers(fa.fuse(lambda x: x))
    assert "User-written text." in render_help(
        biased
    ) and "the gradients of x and bias" in render_help(biased)


def test_importing_and_calling_build_no_docstring():
    run_python("""
        import sys, fastact as fa
        fa.gelu(1.0), fa.special.expit(1.0), fa.fuse(lambda x: 2 * x)(1.0)
        assert "fastact._frontend.docstrings" not in sys.modules
    """)


def test_error_bounds_match_the_accuracy_page():
    bounds, bound_16_bit = error_bounds.ULP_BOUNDS, error_bounds.ULP_BOUND_16_BIT
    gated = f"{bounds['gated']} / {bounds['gated_backward']}"
    assert f"| float32, float64 | {bounds['value']} | {bounds['grad']} | {gated} |" in ACCURACY_PAGE
    assert (
        f"| float16, bfloat16 | {bound_16_bit} | {bound_16_bit} | {bound_16_bit} |" in ACCURACY_PAGE
    )
    assert "6 ULP for the value and 10 for derivatives" in render_help(fa.swiglu)
    for name in ("softmax", "log_softmax", "logsumexp"):
        stated = re.search(rf"\| {name} \| (\d+(?: \+ d)?)[;,]", ACCURACY_PAGE)[1]
        assert f"within {stated} ULP" in render_help(getattr(fa, name))


@pytest.mark.parametrize(
    "exception",
    [error_bounds.DERIVATIVE_CROSSES_ZERO, error_bounds.INNER_ARGUMENT, error_bounds.TERMS_CANCEL],
)
def test_function_cites_each_tolerance_exception_that_names_it(exception):
    number, topic = exception
    paragraph = re.search(rf"^{number}\. (.*?)^\d\. ", ACCURACY_PAGE, re.DOTALL | re.MULTILINE)[1]
    named = set(re.findall(r"[\w-]+", paragraph)) & set(fa.names()) - {
        "step"
    }  # also an English word
    assert named
    assert [name for name in named if f"{number} ({topic})" not in render_help(fa.get(name))] == []


@pytest.mark.parametrize("generator", [reference, stub], ids=["reference", "stub"])
def test_generated_file_is_current(generator):
    is_current = generator.PATH.read_text("utf-8") == generator.generate_text()
    assert is_current, "run `python -m kernels.tools.write_docs`"


def run_type_checker(*command, cwd):
    process = subprocess.run([*command, PROGRAM], capture_output=True, text=True, cwd=cwd)
    assert process.returncode == 0, process.stdout + process.stderr


def test_mypy_on_a_user_program(tmp_path):
    pytest.importorskip("mypy")
    run_type_checker(
        sys.executable, "-m", "mypy", "--strict", cwd=tmp_path
    )  # without this project's config


@pytest.mark.skipif(not shutil.which("pyright"), reason="pyright is not on the PATH")
def test_pyright_on_a_user_program(tmp_path):
    run_type_checker(shutil.which("pyright"), "--pythonpath", sys.executable, cwd=tmp_path)


def test_calls_that_type_check_also_run():
    program, x = runpy.run_path(str(PROGRAM)), random_normal((3, 4))
    program["check_array_results"](x, x.copy(), np.arange(3))
    program["check_other_data_types"](x, np.ma.array(x, mask=x > 0), pd.DataFrame(x))
