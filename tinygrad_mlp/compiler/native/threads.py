"""Worker threads that take chunks of a kernel beside the calling thread.

The caller never waits for a worker to wake: it takes whatever chunks are left, so results do not depend on
the number of threads. A worker polls for about 0.1 ms after its last chunk, then sleeps on one of
CPython's locks, which are portable and need no GIL.
"""

import ctypes
import functools
import os
import threading
from contextlib import suppress
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from tinygrad_mlp.compiler.native import cpython, limits, machine
from tinygrad_mlp.compiler.native.ir import I32, I64, Function, Index, Value
from tinygrad_mlp.compiler.planning.memory import aligned
from tinygrad_mlp.compiler.planning.places import address

_POLLS = 4000
# The pool is an array of words. The first cache line describes the job; each thread then has its own.
_OPEN, _KERNEL, _OPERANDS, _CHUNKS, _SCRATCH, _SCRATCH_BYTES, _THREADS, _JOBS = range(8)
_BUSY, _ACTIVE, _FAILED = 8, 16, 17
_SEATS, _SEAT = 24, 8
_NEXT, _ASLEEP, _LOCK, _POOL, _NUMBER, _ID = range(6)
_current_core = (
    getattr(ctypes.PyDLL(None), "sched_getcpu", None) if hasattr(os, "sched_setaffinity") else None
)


def _pause(function: Function) -> None:
    if llvm.get_process_triple().startswith("x86"):
        function.call("llvm.x86.sse2.pause", [], None)


@functools.cache
def _take_chunks() -> Function:
    """`(pool, number)`: a thread's own share first, which keeps its data in its cache, then the others'."""
    function = Function(I64, None, cold=True)
    pool, number = function.args
    threads, chunks = pool.at(_THREADS).load(), pool.at(_CHUNKS).load()
    scratch = pool.at(_SCRATCH).follow(np.dtype(np.uint8)).at(number * pool.at(_SCRATCH_BYTES).load())

    def share(turn: Value) -> None:
        owner = (number + turn) % threads
        counter, end = pool.at(_SEATS + _NEXT).at(owner, _SEAT), (owner + 1) * chunks / threads

        def take() -> tuple[Value, list[Value]]:
            chunk = counter.atomic("add", 1)
            with function.when(chunk < end):
                failed = function.call(
                    pool.at(_KERNEL).follow(), [pool.at(_OPERANDS).follow(), chunk, scratch]
                )
                with function.when(failed > 0):
                    pool.at(_FAILED).atomic("or", 1)
            return chunk + 1 < end, []

        function.repeat([], take)

    function.loop(0, threads, share)
    return function.finish()


@functools.cache
def _worker() -> Function:
    function = Function(I64, cold=True)
    (seat,) = function.args
    pool, number = seat.at(_POOL).follow(), seat.at(_NUMBER).load()
    if _current_core:
        own = function.call(cpython.function_named(function, "PyThread_get_thread_native_id"), [])
        seat.at(_ID).atomic("xchg", own)

    def poll(done: Value, idle: Value) -> tuple[Value, list[Value]]:
        job = pool.at(_OPEN).atomic_load()
        new = (job > done) & (number < pool.at(_THREADS).atomic_load())
        with function.when(new):
            pool.at(_ACTIVE).atomic("add", 1)
            # The caller waits for active workers, so a job that is still open now stays valid.
            still_open = pool.at(_OPEN).atomic_load().test("==", job)
            with function.when(still_open & (number < pool.at(_THREADS).atomic_load())):
                function.call(_take_chunks(), [pool, number])
            pool.at(_ACTIVE).atomic("add", -1)
        tired = idle > _POLLS
        with function.when(tired):
            seat.at(_ASLEEP).atomic("xchg", 1)
            wait = function.constant(1, I32)
            function.call(
                cpython.function_named(function, "PyThread_acquire_lock"),
                [seat.at(_LOCK).follow(), wait],
                I32,
            )
        _pause(function)
        return job > -1, [new.select(job, done), (new | tired).select(0, idle + 1)]

    function.repeat([function.index(0)] * 2, poll)
    return function.finish()


@functools.cache
def _dispatcher() -> Function:
    """`(pool, threads, kernel, operands, chunks, scratch, its bytes)`: run all chunks; -1 if busy."""
    function = Function(I64, *[None] * 6, cold=True)
    pool, threads, kernel, operands, chunks, scratch, scratch_bytes = function.args
    with function.when(pool.at(_BUSY).atomic("xchg", 1) > 0):
        function.finish(-1)
    threads = threads.at_most(chunks)
    job = pool.at(_JOBS).load() + 1
    fields = {
        _KERNEL: kernel,
        _OPERANDS: operands,
        _CHUNKS: chunks,
        _SCRATCH: scratch,
        _SCRATCH_BYTES: scratch_bytes,
    }
    for field, value in {**fields, _THREADS: threads, _JOBS: job}.items():
        pool.at(field).store(value)
    seats = pool.at(_SEATS)
    function.loop(0, threads, lambda t: seats.at(t, _SEAT).at(_NEXT).store(t * chunks / threads))
    pool.at(_OPEN).atomic("xchg", job)

    def wake(t: Index) -> None:
        seat = seats.at(t, _SEAT)
        with function.when(seat.at(_ASLEEP).atomic_load() > 0):
            seat.at(_ASLEEP).atomic("xchg", 0)
            function.call(
                cpython.function_named(function, "PyThread_release_lock"), [seat.at(_LOCK).follow()], None
            )

    def wait() -> tuple[Value, list[Value]]:
        _pause(function)
        return pool.at(_ACTIVE).atomic_load() > 0, []

    function.loop(1, threads, wake)
    function.call(_take_chunks(), [pool, 0])
    pool.at(_OPEN).atomic("xchg", 0)
    function.repeat([], wait)
    failed = pool.at(_FAILED).atomic("xchg", 0)
    pool.at(_BUSY).atomic("xchg", 0)
    return function.finish(failed)


class Pool:
    """The process's workers. They start when first wanted, and a forked child starts its own."""

    def __init__(self) -> None:
        self._worker, self.dispatcher = machine.load([_worker(), _dispatcher()]).values()
        self._words = aligned((_SEATS + limits.MOST_THREADS * _SEAT,), I64)
        self.address = address(self._words)
        self.most, self._blas = limits.standing(), limits.changing()
        self._forget_workers()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_workers)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # workers outlive the interpreter's clean-up

    def _forget_workers(self) -> None:
        self._words[:] = 0
        self._started = 1
        self._avoided: int | None = None
        self._starting = threading.Lock()

    def threads(self) -> int:
        """How many may work now: no more than NumPy's BLAS may use, so the same limits govern both."""
        wanted: int = min([self.most, *(count() for count in self._blas)])
        if wanted > self._started:
            with self._starting:
                while self._started < wanted:
                    self._start(self._started)
                    self._started += 1
                self._avoided = None
        if wanted > 1 and _current_core and (core := _current_core()) != self._avoided:
            self._avoid(core)
        return wanted

    def _avoid(self, core: int) -> None:
        """In a virtual machine Linux may wake a worker on the caller's core, and be slow to move it."""
        workers = self._words[_SEATS + _ID :: _SEAT][1 : self._started].tolist()
        self._avoided = core if all(workers) else None  # a new one has yet to say who it is
        for worker in filter(None, workers):
            with suppress(OSError):  # there is no other core, or no right to choose
                os.sched_setaffinity(worker, os.sched_getaffinity(0) - {core})

    def _start(self, number: int) -> None:
        def api(name: str, *args: int) -> Any:
            signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, *[ctypes.c_void_p] * len(args))
            return signature((name, ctypes.pythonapi))(*args)

        seat = self._words[_SEATS + number * _SEAT :]
        lock = api("PyThread_allocate_lock")
        api("PyThread_acquire_lock", lock, 1)
        seat[[_LOCK, _POOL, _NUMBER]] = lock, self.address, number
        api("PyThread_start_new_thread", self._worker.address, address(seat))


pool = functools.cache(Pool)
