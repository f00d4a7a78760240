import atexit
import gc
import os
import platform
import re
import shutil
import sys
import tempfile
from importlib.metadata import version

import pytest
from hypothesis import HealthCheck, settings

import fastact
from fastact._dispatch import dispatcher
from fastact._dispatch.function import Function
from fastact._dispatch.lowering import build_plan
from fastact._ops.registry import REGISTRY
from fastact_kernels.cpu import decompose
from fastact_kernels.ir import program
from fastact_kernels.llvm.jit import get_target

# One temporary kernel cache per run, which xdist workers and subprocesses inherit.
if "FASTACT_TEST_CACHE_DIR" not in os.environ:
    os.environ["FASTACT_TEST_CACHE_DIR"] = tempfile.mkdtemp(prefix="fastact-")
    atexit.register(shutil.rmtree, os.environ["FASTACT_TEST_CACHE_DIR"], ignore_errors=True)
os.environ["FASTACT_CACHE_DIR"] = os.environ["FASTACT_TEST_CACHE_DIR"]
# In a subprocess, idle OpenBLAS threads spin for 2**4 cycles instead of about 0.1 s.
os.environ["OPENBLAS_THREAD_TIMEOUT"] = "4"

# Deterministic, and without deadlines, because an example may have to compile its kernel.
settings.register_profile(
    "fastact",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("fastact")


# Compilation creates many cyclic objects. With the defaults, collecting takes a tenth of the run.
gc.set_threshold(100_000)


def pytest_addoption(parser):
    parser.addoption(
        "--fail-on-skip",
        metavar="REGEX",
        help="fail a test or file that is skipped for a reason that matches REGEX",
    )


def fail_forbidden_skip(report, config):
    pattern = config.getoption("fail_on_skip")
    if pattern and report.skipped and not hasattr(report, "wasxfail"):
        *_, reason = report.longrepr
        if re.search(pattern, reason):
            report.outcome, report.longrepr = "failed", f"--fail-on-skip matches {reason!r}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return fail_forbidden_skip((yield), item.config)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return fail_forbidden_skip((yield), collector.config)


def pytest_ignore_collect(collection_path, config):
    """With `-m platforms`, skip files without that mark: they may import PyTorch or Dask."""
    if config.getoption("markexpr") == "platforms":
        if collection_path.is_dir():
            return collection_path.name == "cuda" or None  # its conftest.py may import CuPy
        text = collection_path.read_bytes()
        return None if re.search(rb"mark\.platforms|@for_each_name_and_dtype", text) else True


def pytest_report_header():
    suffix = "t" * ("free-threading" in sys.version)
    versions = [
        f"{platform.system()} {platform.machine()} ({get_target().instruction_set})",
        f"Python {platform.python_version()}{suffix}",
        *(f"{n} {version(n)}" for n in ("numpy", "numba", "llvmlite", "loky", "msgspec", "rich")),
    ]
    return f"versions: {', '.join(versions)}"


@pytest.fixture
def api():
    """The package under test. tests/cuda overrides this to run the same tests on the GPU path."""
    return fastact


@pytest.fixture
def set_threads():
    """`set_num_threads`, with the thread count restored after the test."""
    original = fastact.get_num_threads()
    yield fastact.set_num_threads
    fastact.set_num_threads(original)


@pytest.fixture
def clear_call_caches():
    """Discard the built-in functions' dispatchers and programs, before and after the test."""

    def clear_caches():
        for function in REGISTRY.values():
            for variant in (function, *vars(function).values()):
                if isinstance(variant, Function):
                    variant._dispatcher, variant._call = None, variant._call_slow_path
        program._programs.clear()

    clear_caches()
    yield
    clear_caches()


@pytest.fixture
def without_tables(clear_call_caches, monkeypatch):
    """Make the CPU use each composite op's default decomposition, as a GPU does."""
    monkeypatch.setattr(decompose, "USE_TABLES", False)


@pytest.fixture
def without_kernel_cache(monkeypatch):
    """For tests that patch code generation, which no cache key covers, or need it to run."""
    monkeypatch.setenv("FASTACT_CACHE_DIR", "")


@pytest.fixture
def to_backend():
    """Wrap a fused function for the back end under test. tests/cuda overrides this, like `api`."""
    return lambda function: function


@pytest.fixture
def record_plans(monkeypatch):
    """Return a function that makes a call, and returns the execution plans that were built."""

    def record(call):
        plans = []

        def build_and_record(*args):
            plans.append(build_plan(*args))
            return plans[-1]

        with monkeypatch.context() as patch:
            patch.setattr(dispatcher, "build_plan", build_and_record)
            call()
        return plans

    return record
