"""These tests run on the GPU if there is one, and otherwise on the host emulator."""

import os
import shutil
from importlib.util import find_spec

import pytest

import fastact
from fastact_kernels.cuda import device

from . import sass
from .background import BackgroundExecutor
from .catalogue import list_elementwise_sources

_IS_XDIST_WORKER = "PYTEST_XDIST_WORKER" in os.environ


def require_dependency(is_present, description):
    if not is_present:
        pytest.skip(f"the CUDA tests need {description}")  # .ci/run matches this text


@pytest.fixture(scope="session")
def background():
    executor = BackgroundExecutor(0 if _IS_XDIST_WORKER else max(1, fastact.get_num_threads() - 1))
    yield executor
    executor.shutdown()


@pytest.fixture(scope="session")
def cupy():
    require_dependency(find_spec("cupy"), "CuPy, from the cuda-test extra")
    import cupy

    return cupy


@pytest.fixture(scope="session")
def has_gpu(cupy):
    return not device.describe_current_gpu().startswith("none")


@pytest.fixture(scope="session")
def create_emulator(cupy, tmp_path_factory):
    require_dependency(shutil.which("g++"), "g++")
    from .emulator import Emulator
    from .emulator.compiler import HostCompiler

    base = tmp_path_factory.getbasetemp()
    directory = (base.parent if _IS_XDIST_WORKER else base) / "host-kernels"  # workers share it
    return lambda **options: Emulator(HostCompiler(directory, **options))


@pytest.fixture(scope="session")
def shared_emulator(create_emulator):
    return create_emulator()


@pytest.fixture
def emulator(shared_emulator):
    """The emulator, even where there is a GPU."""
    with shared_emulator.install():
        yield shared_emulator


@pytest.fixture(scope="session")
def compilations(request, background):
    """NVRTC's results by job. The jobs of all selected tests start in the background."""
    callspecs = (getattr(item, "callspec", None) for item in request.session.items)
    jobs = [callspec.params.get("job") for callspec in callspecs if callspec]
    jobs = [job for job in jobs if isinstance(job, sass.NvrtcJob) and not sass.find_missing_tool()]
    return {job: background.submit(job.compile) for job in jobs}


@pytest.fixture
def nvrtc():
    tool = sass.find_missing_tool()
    require_dependency(not tool, f"{tool}, from the cuda-test extra")


@pytest.fixture
def kernels(job, nvrtc, compilations):
    return compilations[job]()


@pytest.fixture(scope="session")
def precompilation(request, cupy, has_gpu, background):
    if has_gpu:  # this fills CuPy's disk cache
        for source in list_elementwise_sources():
            background.submit(cupy.RawModule(code=source, options=device.COMPILER_OPTIONS).compile)
    else:
        compiler = request.getfixturevalue("shared_emulator").compiler
        compiler.register_batches(list_elementwise_sources())
    request.getfixturevalue("compilations")


@pytest.fixture
def gpu(request, has_gpu, precompilation):
    """The emulator, or None on a real GPU."""
    return None if has_gpu else request.getfixturevalue("emulator")


@pytest.fixture
def api(gpu):
    from .mirror import Mirror

    return Mirror()


@pytest.fixture
def emulated_api(emulator, precompilation):
    """`api` on the emulator, even where there is a GPU."""
    from .mirror import Mirror

    return Mirror()


@pytest.fixture
def to_backend(request, has_gpu):
    from .mirror import Mirror

    if not has_gpu:  # the `gpu` fixture would render every built-in
        request.getfixturevalue("emulator")
    return Mirror
