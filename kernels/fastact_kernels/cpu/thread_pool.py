"""The thread pool: a parallel for loop, implemented in generated code.

A job is `task(context, start, stop)` over an index range that is divided into chunks. The calling
thread, number 0, claims chunks from the front and workers claim them from the back. The caller
therefore never waits for a worker to wake up, and repeated calls find their data in the same core's
cache. An idle worker spins briefly and then blocks. Workers never need the GIL.

One job runs at a time. A concurrent caller runs its job serially, and one worker sits idle for it.
"""

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ..llvm import cpython_abi as cpython
from ..llvm.builder import I32, I64, WORD_BYTES, Builder, Int, Variable, native_function
from ..llvm.structs import Arena, Field, InlineArray, Struct
from ..llvm.symbols import Symbol, define_symbol
from ..locking import compiler_lock
from ..threads import MAX_THREADS, get_num_threads, listeners
from .codegen.intrinsics import CACHE_LINE_BYTES, emit_pause

CHUNKS_PER_THREAD = 16
SPIN_ITERATIONS = 4000


class _PoolState(Struct):
    parallel_for = Field()  # the address of `_parallel_for`, or 0 while there are no usable workers
    thread_count = Field()  # including the caller
    is_ready = Field()  # 0 while large calls must go through `ensure_started`
    is_stopping = Field()
    is_busy = Field()
    # The current job.
    task = Field()
    context = Field()
    index_count = Field()
    chunk_size = Field()
    unfinished_chunk_count = Field()
    # Workers poll the next two fields, so padding gives them their own cache line.
    _padding_before = InlineArray(CACHE_LINE_BYTES // WORD_BYTES)
    unclaimed_chunks = Field()  # a range, packed as start << 32 | stop
    serial_caller_count = Field()  # callers that found the pool busy
    _padding_after = InlineArray(CACHE_LINE_BYTES // WORD_BYTES)
    is_asleep = InlineArray(MAX_THREADS)
    wake_locks = InlineArray(MAX_THREADS)  # normally held; releasing one wakes its thread


_state = cpython.make_immortal(Arena()).new_struct(_PoolState)  # workers still run during exit
_STATE_SYMBOL = define_symbol("thread_pool", lambda: _state.address)
READY_FLAG_ADDRESS = _state.address + _PoolState.is_ready.offset
_workers: list[threading.Thread] = []
_disable_count = 0  # active `disable_threading` blocks
_ThreadFunction = ctypes.CFUNCTYPE(None, ctypes.c_int64)
# CPython's locks are a portable way to block, and need no GIL.
_allocate_lock = ctypes.PYFUNCTYPE(ctypes.c_int64)(("PyThread_allocate_lock", ctypes.pythonapi))


class _PoolEmitter(_PoolState):
    """The pool's state in generated code. Plain attribute accesses are not atomic."""

    def __init__(self, builder: Builder) -> None:
        self.builder, self.address = builder, builder.to_int(_STATE_SYMBOL)

    def load_atomic(self, field: Field) -> Int:
        pointer = self.builder.to_pointer(self.address + field.offset, I64)
        return self.builder.to_int(self.builder.ir.load_atomic(pointer, "seq_cst", WORD_BYTES))

    def update_atomic(self, op: str, field: Field, value: Int | int, index: Int | int = 0) -> Int:
        """Apply `op`, which is "xchg" or "add", and return the previous value."""
        builder = self.builder
        pointer = builder.to_pointer(self.address + field.offset + index * WORD_BYTES, I64)
        return builder.to_int(builder.ir.atomic_rmw(op, pointer, builder.to_llvm(value), "seq_cst"))

    def can_run(self, thread: Int) -> Int:
        """Whether `thread` can work without exceeding the thread count."""
        is_caller, serial_count = thread.equals(0), self.load_atomic(_PoolState.serial_caller_count)
        return is_caller | (thread + serial_count < self.thread_count)

    def can_claim(self, thread: Int, unclaimed: Int) -> Int:
        return (unclaimed.lshr(32) < (unclaimed & 0xFFFFFFFF)) & self.can_run(thread)

    def wait_for_wake(self, thread: Int) -> None:
        """Block with no timeout, because the shortest one on Windows lasts over a millisecond."""
        cpython.call(self.builder, "PyThread_acquire_lock", self.wake_locks[thread], I32(1))

    def wake_thread(self, thread: Int) -> None:
        with self.builder.if_then(thread < self.thread_count):
            was_asleep = self.update_atomic("xchg", _PoolState.is_asleep, 0, thread)
            with self.builder.if_then(was_asleep.not_equals(0)):
                cpython.call(self.builder, "PyThread_release_lock", self.wake_locks[thread])

    def run_chunks(self, thread: Int) -> None:
        """Wake two workers, as in a binary tree, then run chunks until all are claimed."""
        builder = self.builder
        for child in (thread * 2 + 1, thread * 2 + 2):
            with builder.if_then(self.can_run(child)):
                self.wake_thread(child)
        unclaimed = Variable(builder, self.load_atomic(_PoolState.unclaimed_chunks))
        with builder.while_loop(lambda: self.can_claim(thread, unclaimed.get())):
            old, is_caller = unclaimed.get(), thread.equals(0)
            new = old + builder.select(is_caller, 1 << 32, -1)
            pointer = builder.to_pointer(self.address + _PoolState.unclaimed_chunks.offset, I64)
            exchange = builder.ir.cmpxchg(pointer, old.value, new.value, "seq_cst")
            # The job cannot end while a claimed chunk is unfinished, so its fields are stable.
            with builder.if_then(builder.to_int(builder.ir.extract_value(exchange, 1))):
                start = builder.select(is_caller, old.lshr(32), new & 0xFFFFFFFF) * self.chunk_size
                stop = builder.min(start + self.chunk_size, self.index_count)
                builder.call(self.task, self.context, start, stop)
                remaining = self.update_atomic("add", _PoolState.unfinished_chunk_count, -1)
                with builder.if_then(remaining.equals(1)):  # this was the last chunk
                    self.wake_thread(builder.to_int(0))
            unclaimed.set(self.load_atomic(_PoolState.unclaimed_chunks))


@native_function
def _parallel_for(builder: Builder, task: Int, context: Int, count: Int, grain_size: Int) -> None:
    pool, caller = _PoolEmitter(builder), builder.to_int(0)

    def run_parallel() -> None:
        grain_count = count.udiv(grain_size * pool.thread_count * CHUNKS_PER_THREAD) + 1
        chunk_size = grain_count * grain_size
        chunk_count = (count + chunk_size - 1).udiv(chunk_size)
        pool.set(task=task, context=context, index_count=count, chunk_size=chunk_size)
        pool.unfinished_chunk_count = chunk_count
        pool.update_atomic("xchg", _PoolState.unclaimed_chunks, chunk_count)
        pool.run_chunks(caller)
        spin_count = Variable(builder, 0)
        with builder.while_loop(lambda: pool.load_atomic(_PoolState.unfinished_chunk_count) > 0):
            emit_pause(builder)
            spin_count.set(spin_count + 1)
            # Yield this core, in case a worker was preempted in the middle of its chunk.
            with builder.if_then(spin_count > SPIN_ITERATIONS):
                pool.update_atomic("xchg", _PoolState.is_asleep, 1, caller)
                # The last chunk may have finished before is_asleep was set.
                with builder.if_then(pool.load_atomic(_PoolState.unfinished_chunk_count).equals(0)):
                    pool.wake_thread(caller)
                pool.wait_for_wake(caller)
        pool.update_atomic("xchg", _PoolState.is_busy, 0)

    def run_serial() -> None:
        pool.update_atomic("add", _PoolState.serial_caller_count, 1)
        builder.call(task, context, 0, count)
        pool.update_atomic("add", _PoolState.serial_caller_count, -1)

    was_idle = pool.update_atomic("xchg", _PoolState.is_busy, 1).equals(0)
    builder.if_else(was_idle, run_parallel, run_serial)


@native_function
def _run_worker_loop(builder: Builder, thread: Int) -> None:
    pool, spin_count = _PoolEmitter(builder), Variable(builder, 0)

    def run_chunks() -> None:
        pool.run_chunks(thread)
        spin_count.set(0)

    def wait_for_job() -> None:
        emit_pause(builder)
        spin_count.set(spin_count + 1)
        # A job that arrives just before is_asleep is set runs without this worker: a benign race.
        with builder.if_then(spin_count > SPIN_ITERATIONS):
            pool.update_atomic("xchg", _PoolState.is_asleep, 1, thread)
            pool.wait_for_wake(thread)
            spin_count.set(0)

    with builder.while_loop(lambda: pool.load_atomic(_PoolState.is_stopping).equals(0)):
        can_claim = pool.can_claim(thread, pool.load_atomic(_PoolState.unclaimed_chunks))
        builder.if_else(can_claim, run_chunks, wait_for_job)


@native_function
def _wake_thread(builder: Builder, thread: Int) -> None:
    _PoolEmitter(builder).wake_thread(thread)


def emit_parallel_for(
    builder: Builder, task: Int | Symbol, context: Int, count: Int, grain_size: Int | int
) -> None:
    """Run `task(context, start, stop)` over `range(count)`, in multiples of `grain_size`.

    It runs serially if there are no workers, or if `count` is under two grains.
    """
    parallel_for = _PoolEmitter(builder).load_atomic(_PoolState.parallel_for)
    builder.if_else(
        parallel_for.not_equals(0) & (count >= builder.to_int(grain_size) * 2),
        lambda: builder.call(parallel_for, task, context, count, grain_size),
        lambda: builder.call(task, context, 0, count),
    )


def emit_thread_count(builder: Builder) -> Int:
    """Return the number of threads that a job would use now."""
    pool = _PoolEmitter(builder)
    has_workers = pool.load_atomic(_PoolState.parallel_for).not_equals(0)
    return builder.select(has_workers, pool.thread_count, 1)


def _stop_workers() -> None:
    _state.parallel_for, _state.is_stopping = 0, 1
    for index, worker in enumerate(_workers, 1):
        while worker.is_alive():
            _ThreadFunction(_wake_thread.address)(index)
            worker.join(0.001)
    _workers.clear()
    _state.is_stopping = 0


def resize(thread_count: int) -> None:
    """Restart the pool with `thread_count` − 1 workers, unless threading is disabled."""
    if thread_count == _state.thread_count:
        return
    with compiler_lock():
        if thread_count == _state.thread_count or _disable_count:
            return
        _stop_workers()
        _state.thread_count = thread_count
        if thread_count == 1:
            return
        for index in range(thread_count):
            if not _state.wake_locks[index]:
                _state.wake_locks[index] = lock = _allocate_lock()
                ctypes.pythonapi.PyThread_acquire_lock(ctypes.c_void_p(lock), 0)
        worker_loop = _ThreadFunction(_run_worker_loop.address)
        _state.parallel_for = _parallel_for.address
        for index in range(1, thread_count):
            worker = threading.Thread(None, worker_loop, f"fastact-{index}", (index,), daemon=True)
            try:
                worker.start()
            except RuntimeError:  # a thread limit was reached, or the interpreter is shutting down
                break
            _workers.append(worker)


def _apply_thread_count(thread_count: int) -> None:
    resize(thread_count)
    _state.is_ready = _state.thread_count == thread_count


def ensure_started() -> None:
    """Start the pool, and resize it on every `set_num_threads`, as later calls bypass Python."""
    if not _state.is_ready:
        listeners.add(_apply_thread_count)
        _apply_thread_count(get_num_threads())


@contextmanager
def disable_threading() -> Iterator[None]:
    """While any thread is inside this block, all calls run serially and no worker starts."""
    global _disable_count
    with compiler_lock():
        _disable_count += 1
        _state.parallel_for = 0
    try:
        yield
    finally:
        with compiler_lock():
            _disable_count = max(0, _disable_count - 1)  # a fork inside the block resets the count
            if _workers and not _disable_count:
                _state.parallel_for = _parallel_for.address


def _reset_after_fork() -> None:
    """A forked child inherits no threads. Its first large call starts new workers."""
    global _disable_count
    _disable_count = 0
    ctypes.memset(_state.address, 0, _PoolState.SIZE)
    _workers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
