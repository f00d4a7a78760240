"""Process-level behaviour: import cost, the thread pool, the GIL, fork and exit."""

import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import fastact as fa

from ..support import assert_same_bits, random_normal, run_python

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux thread APIs")


def test_import_loads_no_compiler_and_starts_no_thread():
    run_python("""
        import sys, threading, numpy
        def forbid_writes(event, arguments):
            assert not (event == "open" and "w" in str(arguments[1])), arguments
        sys.dont_write_bytecode = True
        sys.addaudithook(forbid_writes)
        import fastact
        expensive = {"numba", "llvmlite", "cupy", "scipy", "torch", "ml_dtypes", "rich", "loky"}
        assert not expensive & set(sys.modules), expensive & set(sys.modules)
        assert threading.active_count() == 1
        assert fastact.sigmoid(0.0) == 0.5
    """, HOME="/nonexistent")  # fmt: skip


@linux_only
@pytest.mark.parametrize(
    ("fastact_value", "openmp_value", "expected"),
    [("3", "5", 3), ("", "5,2", 5), ("", "many", 1), ("", "", 1)],
)
def test_default_thread_count(fastact_value, openmp_value, expected):
    code = """
        import os, fastact
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        print(fastact.get_num_threads())
    """
    output = run_python(code, FASTACT_NUM_THREADS=fastact_value, OMP_NUM_THREADS=openmp_value)
    assert int(output) == expected


def test_invalid_thread_variable_is_named_in_the_error():
    with pytest.raises(AssertionError, match="FASTACT_NUM_THREADS must be from 1"):
        run_python("import fastact; fastact.get_num_threads()", FASTACT_NUM_THREADS="lots")


@pytest.mark.platforms
def test_concurrent_calls_while_pool_is_resized(set_threads):
    x = random_normal((400, 1000))
    calls = [lambda: fa.gelu(x), lambda: fa.softmax(x), lambda: fa.tanh(x[:, ::2])]
    expected = [call() for call in calls]

    def call_and_resize(k):
        if k % 25 == 0:
            set_threads(1 + k % 4)
        assert_same_bits(calls[k % 3](), expected[k % 3])

    with ThreadPoolExecutor(6) as executor:
        list(executor.map(call_and_resize, range(300)))


@pytest.mark.platforms
def test_concurrent_first_calls():
    run_python("""
        import numpy as np, fastact as fa
        from concurrent.futures import ThreadPoolExecutor
        x = np.zeros(2**17, np.float32)
        with ThreadPoolExecutor(8) as executor:
            assert all((y == 0.5).all() for y in executor.map(fa.sigmoid, [x] * 8))
    """)


def test_pool_starts_while_numba_compiles():
    run_python("""
        import numpy as np, fastact as fa
        from numba.core.compiler_lock import global_compiler_lock
        from concurrent.futures import ThreadPoolExecutor
        large, small = np.zeros(2**17, np.float32), np.zeros(3, np.float32)
        fa.set_num_threads(1), fa.relu(small), fa.set_num_threads(2)
        with ThreadPoolExecutor(1) as executor:
            with global_compiler_lock:  # @njit holds this while it starts the pool
                call = executor.submit(fa.relu, large)
                fa.set_num_threads(3)
                assert not fa.gelu(small).any() and not fa.relu(large).any()
            assert not call.result().any()
    """, timeout=60)  # fmt: skip


def test_filling_a_table_starts_no_worker():
    run_python("""
        import threading, numpy as np, fastact as fa
        fa.gelu(np.float16(1)), fa.mish(np.float32(1))
        assert threading.active_count() == 1
    """, FASTACT_NUM_THREADS="2")  # fmt: skip


@pytest.mark.platforms
def test_thread_with_small_stack():
    run_python("""
        import os, threading, numpy as np, fastact as fa
        x, grads = np.zeros((9, 5000))[:, ::2], []
        fa.swiglu.backward(x, x, x)
        size = os.sysconf("SC_THREAD_STACK_MIN") if os.name == "posix" else 0  # 128 KiB on aarch64
        threading.stack_size(max(2**16, size))
        thread = threading.Thread(target=lambda: grads.extend(fa.swiglu.backward(x, x, x)))
        thread.start(), thread.join()
        assert len(grads) == 2
    """)


@pytest.mark.platforms
@linux_only
def test_workers_run_then_block(set_threads):
    set_threads(2)
    x = random_normal(2**22)
    fa.gelu(x)
    (worker,) = [thread for thread in threading.enumerate() if thread.name.startswith("fastact")]
    clock = time.pthread_getcpuclockid(worker.ident)

    def wait_until_idle():
        """Return the worker's CPU time, once that stops increasing."""
        for _ in range(100):
            before = time.clock_gettime_ns(clock)
            time.sleep(0.1)
            if time.clock_gettime_ns(clock) == before:
                return before
        pytest.fail("the worker never went to sleep")

    idle_time = wait_until_idle()
    fa.gelu(x)
    assert wait_until_idle() > idle_time


@pytest.mark.platforms
def test_caller_blocks_until_slow_worker_finishes():
    run_python("""
        import ctypes, threading, time
        from fastact_kernels.cpu import thread_pool

        word, worker_started, finished = ctypes.c_int64, threading.Event(), []

        @ctypes.CFUNCTYPE(None, word, word, word)
        def task(context, start, stop):
            if threading.current_thread() is threading.main_thread():
                worker_started.wait(0.1)
            else:
                worker_started.set()
                time.sleep(1)
            finished.extend(range(start, stop))

        thread_pool.resize(2)
        prototype = ctypes.CFUNCTYPE(None, ctypes.c_void_p, word, word, word)
        parallel_for = prototype(thread_pool._state.parallel_for)
        while not worker_started.is_set():  # a worker that is about to block may miss a job
            finished.clear()
            before = time.thread_time()
            parallel_for(ctypes.cast(task, ctypes.c_void_p), 0, 2, 1)
            assert sorted(finished) == [0, 1]
        assert time.thread_time() - before < 0.3
    """, timeout=120)  # fmt: skip


@pytest.mark.platforms
def test_the_gil_is_released():
    run_python("""
        import sys, threading, numpy as np, fastact as fa
        x = np.zeros((64, 2**16), np.float32)
        for f in (fa.gelu, fa.softmax):
            f(x, out=x)
            go, ran = threading.Event(), []
            threading.Thread(target=lambda: (go.wait(), ran.append(1))).start()
            sys.setswitchinterval(1000)  # the other thread runs only if a call releases the GIL
            go.set()
            assert any(f(x, out=x) is x and ran for _ in range(200))
    """, FASTACT_NUM_THREADS="1")  # fmt: skip


@pytest.mark.platforms
def test_fork_spawn_and_exit(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        """
import atexit, multiprocessing, sys, threading
import numpy as np, fastact as fa

x = np.zeros(2**20, np.float32)

def call_forever():
    while True:
        fa.sigmoid(x)

if __name__ == "__main__":
    atexit.register(lambda: print("at exit", fa.softsign(x + 1).mean()))
    fa.sigmoid(x)
    threading.Thread(target=call_forever, daemon=True).start()
    for method in sys.argv[1:]:
        with multiprocessing.get_context(method).Pool(1) as pool:
            print(method, pool.apply(fa.sigmoid, [x]).mean(), pool.apply(fa.elu.grad, [x]).mean())
"""
    )
    code = "import subprocess, sys; subprocess.run([sys.executable, *sys.argv[1:]], check=True)"
    methods = ["fork", "spawn"] if hasattr(os, "fork") else ["spawn"]
    output = run_python(code, os.fspath(script), *methods, FASTACT_NUM_THREADS="2")
    assert output.splitlines() == [*(f"{method} 0.5 1.0" for method in methods), "at exit 0.5"]
