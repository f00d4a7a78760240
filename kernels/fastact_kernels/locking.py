"""The global lock for one-time work, such as importing the compiler or compiling a kernel.

It protects that work from other threads, from `fork` and from `KeyboardInterrupt`.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

_lock = threading.RLock()

# Make fork wait for the lock. Otherwise a child would inherit half-initialised state.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


@contextmanager
def compiler_lock() -> Iterator[None]:
    """Hold the reentrant global lock, and defer the SIGINT handler until it is released."""
    handler: Any = signal.getsignal(signal.SIGINT)
    defers_sigint = callable(handler) and threading.current_thread() is threading.main_thread()
    interrupted_frames = []
    if defers_sigint:
        signal.signal(signal.SIGINT, lambda _, frame: interrupted_frames.append(frame))
    try:
        with _lock:
            yield
    finally:
        if defers_sigint:
            signal.signal(signal.SIGINT, handler)
        if interrupted_frames:
            handler(signal.SIGINT, interrupted_frames[0])


def locked_cache[*Args, Result](function: Callable[[*Args], Result]) -> Callable[[*Args], Result]:
    """Like `functools.cache`, but a miss calls `function` under `compiler_lock`, exactly once."""
    results: dict[tuple[*Args], Result] = {}

    @wraps(function)
    def get_result(*args: *Args) -> Result:
        if args not in results:
            with compiler_lock():
                if args not in results:
                    results[args] = function(*args)
        return results[args]

    return get_result
