"""Run compilations in background threads, on the cores that the tests leave idle."""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache


class BackgroundExecutor:
    def __init__(self, thread_count):
        self._pool = ThreadPoolExecutor(thread_count) if thread_count else None

    def submit(self, task):
        """Return a function that gets the result, and runs `task` if no thread has started it."""
        future = self._pool.submit(task) if self._pool else Future()
        return cache(lambda: task() if future.cancel() else future.result())

    def shutdown(self):
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
