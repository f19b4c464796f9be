"""Traces take turns, since one borrows Tensors and lays wires. However a turn ends, it gives all back."""

import contextvars
import functools
import gc
import importlib
import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from tinygrad_mlp.autograd.core.runner import mode

T = TypeVar("T")

_LONGEST_BUILD = 30  # seconds that a fork will wait
_lock, _building = threading.RLock(), threading.RLock()
_open: dict["Turn", int] = {}  # and their threads


class Turn:
    def __init__(self) -> None:
        self._chores: list[Callable[[], object]] = []
        self.is_interrupted = False

    def at_end(self, chore: Callable[[], object]) -> None:
        """Have `chore` done when the turn ends. It must bear being done twice."""
        self._chores.append(chore)

    def _end(self) -> None:
        while self._chores:
            self._chores[-1]()
            self._chores.pop()

    def _hear_interrupts(self) -> None:
        """Python drops a KeyboardInterrupt that comes up in a finaliser or a weak reference's callback."""

        def interrupt(*_: Any) -> None:
            self.is_interrupted = True
            raise KeyboardInterrupt

        is_default = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if is_default and threading.current_thread() is threading.main_thread():
            self.at_end(lambda: signal.signal(signal.SIGINT, signal.default_int_handler))
            signal.signal(signal.SIGINT, interrupt)

    def _run(self, work: Callable[["Turn"], T]) -> T:
        runner, recording = mode.runner, mode.recording
        self.at_end(lambda: _open.pop(self, None))
        _open[self] = threading.get_ident()
        self._hear_interrupts()
        if gc.isenabled():  # a trace makes many objects and next to no garbage
            self.at_end(gc.enable)
            gc.disable()
        try:
            # In a copy of the context, an `np.errstate` that is cut short is not left in force.
            return contextvars.copy_context().run(work, self)
        finally:
            mode.runner, mode.recording = runner, recording
            self._end()


def take_turn(work: Callable[[Turn], T]) -> T:
    turn = Turn()
    with _lock:
        try:
            return turn._run(work)
        finally:
            turn._end()  # once more, in case it was the ending that was interrupted
            if turn.is_interrupted:
                raise KeyboardInterrupt


def without_forks(build: Callable[[], T], native: bool) -> T:
    """A fork waits for `build`, since the child would wait for ever on the imports and locks that it holds.

    It cannot wait for a whole turn: the user's function may be waiting for the thread that forks.
    """
    with _building:
        _make_forks_wait(native)
        return build()


@functools.cache
def _make_forks_wait(native: bool) -> None:
    if native:  # the latest hook runs first, and a fork must not hold LLVM's lock while it waits
        importlib.import_module("tinygrad_mlp.compiler.native.machine")
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lambda: _building.acquire(timeout=_LONGEST_BUILD), after_in_parent=_go_on)


def _go_on() -> None:
    with suppress(RuntimeError):  # the fork did not get the lock
        _building.release()


def _after_fork() -> None:
    """The child has only the thread that forked, so nobody there would end another thread's turn."""
    global _lock, _building
    for turn, thread in list(_open.items())[::-1]:
        if thread != threading.get_ident():
            turn._end()
    _lock, _building = threading.RLock(), threading.RLock()


_make_forks_wait(False)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
