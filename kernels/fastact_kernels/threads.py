"""The thread count of the CPU back end. Importing this module loads no compiler."""

import operator
import os
from collections.abc import Callable

from .locking import compiler_lock

MAX_THREADS = 1024
CHUNK_ELEMENTS = 2**14  # the smallest unit of work that a thread claims
MIN_PARALLEL_ELEMENTS = 2 * CHUNK_ELEMENTS
_thread_count: int | None = None
# Called with each new count. Generated code cannot call get_num_threads, so the pool subscribes.
listeners: set[Callable[[int], None]] = set()


def set_num_threads(n: int) -> None:
    """Use up to `n` threads for large calls from now on. Other libraries are not affected."""
    global _thread_count
    if not hasattr(n, "__index__") or isinstance(n, bool):
        raise TypeError(f"set_num_threads: n must be an integer, got {n!r}")
    if not 1 <= operator.index(n) <= MAX_THREADS:
        raise ValueError(f"set_num_threads: n must be from 1 to {MAX_THREADS}, got {n}")
    _thread_count = operator.index(n)
    for listener in tuple(listeners):
        listener(_thread_count)


def get_num_threads() -> int:
    """Return the maximum number of threads that a call uses.

    The default is FASTACT_NUM_THREADS, else OMP_NUM_THREADS, else the number of CPUs that this
    process may use, given its affinity and its container's quota.
    """
    global _thread_count
    if _thread_count is None:
        _thread_count = _get_default_thread_count()
    return _thread_count


def _get_default_thread_count() -> int:
    if value := os.environ.get("FASTACT_NUM_THREADS", "").strip():
        if not (value.isdecimal() and 1 <= int(value) <= MAX_THREADS):
            raise ValueError(f"FASTACT_NUM_THREADS must be from 1 to {MAX_THREADS}, got {value!r}")
        return int(value)
    # OpenMP allows one count per nesting level. Leave an invalid value for OpenMP to report.
    outermost = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if outermost.isdecimal() and int(outermost) > 0:
        return min(int(outermost), MAX_THREADS)
    with compiler_lock():
        try:
            from loky import cpu_count
        except RuntimeError:  # the interpreter is shutting down, so start no threads
            return 1
        return min(int(cpu_count()), MAX_THREADS)
