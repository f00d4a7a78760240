"""The first call loads the compiler. That must survive shutdown, SIGINT, fork and threads."""

import signal
import subprocess
import sys

import pytest

from fastact_kernels.locking import compiler_lock

from ..support import ROOT, run_python

pytestmark = pytest.mark.usefixtures("without_kernel_cache")
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and signals")


@pytest.mark.parametrize(
    "schedule",
    ["atexit.register(run)", "threading.Thread(target=lambda: (time.sleep(0.3), run())).start()"],
    ids=["at exit", "after the main thread"],
)
@pytest.mark.parametrize("thread_count", ["", "2"])
def test_during_interpreter_shutdown(schedule, thread_count):
    code = f"""
        import atexit, threading, time, numpy as np, fastact as fa
        x = np.zeros((100, 1000))
        def run():
            print(fa.sigmoid(x).mean(), fa.softmax(np.ma.array(x[:, :2])).mean())
        {schedule}
    """
    assert run_python(code, FASTACT_NUM_THREADS=thread_count, OMP_NUM_THREADS="") == "0.5 0.5\n"


@posix_only
def test_keyboard_interrupt_at_any_point():
    """Each forked child gets SIGINT after a different number of profiler events."""
    output = run_python("""
        import os, signal, sys, numpy as np, fastact as fa
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        x = np.zeros(2**16, np.float32)

        def call_and_interrupt(event_count):
            def count_down(frame, event, argument):
                nonlocal event_count
                if (event_count := event_count - 1) == 0:
                    signal.raise_signal(signal.SIGINT)
            try:
                sys.setprofile(count_down)
                fa.sigmoid(x)
            except KeyboardInterrupt:
                return True
            finally:
                sys.setprofile(None)
            assert event_count > 0, "the interrupt was lost"
            return False

        for event_count in [3, 40, 300, 3000, 20_000, 60_000, 200_000, 500_000]:
            if not (child := os.fork()):
                print(call_and_interrupt(event_count), flush=True)
                assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
                os._exit(int(fa.sigmoid(x).mean() != 0.5))
            assert os.waitpid(child, 0)[1] == 0, event_count
    """, FASTACT_NUM_THREADS="", OMP_NUM_THREADS="", OPENBLAS_NUM_THREADS="1")  # fmt: skip
    assert output.split().count("True") >= 7


@pytest.mark.platforms
def test_compiler_lock_defers_custom_sigint_handler():
    events = []
    original = signal.signal(signal.SIGINT, lambda *_: events.append("handler"))
    try:
        with compiler_lock():
            signal.raise_signal(signal.SIGINT)
            events.append("work")
    finally:
        signal.signal(signal.SIGINT, original)
    assert events == ["work", "handler"]


@posix_only
@pytest.mark.parametrize("delay", [0.003, 0.03, 0.15])
def test_fork_while_another_thread_compiles(delay):
    run_python(f"""
        import os, signal, threading, time, numpy as np, fastact as fa
        x = np.zeros(2**16, np.float32)
        threading.Thread(target=fa.sigmoid, args=[x]).start()
        time.sleep({delay})
        if not (child := os.fork()):
            signal.alarm(60)
            os._exit(int(fa.sigmoid(x).mean() != 0.5))
        assert os.waitpid(child, 0)[1] == 0
    """)


@pytest.mark.parametrize("delay", [0, 0.02])
def test_while_another_thread_imports_and_uses_numba(delay):
    run_python(f"""
        import time, numpy as np, fastact as fa
        from concurrent.futures import ThreadPoolExecutor
        def call_from_njit():
            import numba
            return numba.njit(lambda x: fa.tanh(x))(0.0)
        with ThreadPoolExecutor(1) as executor:
            result = executor.submit(call_from_njit)
            time.sleep({delay})
            assert fa.sigmoid(0.0) == 0.5 and fa.softmax([0.0]) == 1 and result.result() == 0
    """)


def test_pyinstaller_bundle(tmp_path, monkeypatch):
    bindepend = pytest.importorskip("PyInstaller.depend.bindepend")
    try:
        bindepend.get_python_library_path()
    except bindepend.PythonLibraryNotFoundError:
        pytest.skip("this Python has no shared library, which PyInstaller needs")
    (tmp_path / "frozen.py").write_text(
        "import numpy as np, fastact as fa\n"
        "x = np.zeros((100, 1000), np.float32)\n"
        "print(fa.sigmoid(x).mean(), fa.softmax(np.ma.array(x[:, :2])).mean())\n"
        "print(fa.fuse(lambda x: x + 2)(1.0))\n"
        "from fastact_kernels.cuda.module_builder import read_template\n"
        "print(len(read_template('rows')) > 0)\n"
    )
    command = [sys.executable, "-m", "PyInstaller", "--log-level=ERROR", "frozen.py"]
    command += [f"--paths={ROOT / directory}" for directory in ("src", "kernels")]
    subprocess.run(command, cwd=tmp_path, check=True)
    monkeypatch.setenv("FASTACT_CACHE_DIR", str(tmp_path / "cache"))
    for _ in ("cold", "warm"):
        output = subprocess.check_output([tmp_path / "dist" / "frozen" / "frozen"])
        assert output.split() == [b"0.5", b"0.5", b"3.0", b"True"]
        assert list((tmp_path / "cache").glob("*/*.bin"))
    assert not list(tmp_path.glob("dist/*/*/torch")), "optional dependencies must not be bundled"
