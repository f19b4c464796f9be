"""Time contenders side by side: a process each, answers compared first, rounds interleaved."""

import multiprocessing
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from benchmarks.worker import Start, serve

PATIENCE_SECONDS = 180

# A child of the small fork server does not inherit this process's peak memory, as a spawned one would.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([])


@dataclass
class Contender:
    """`builder` is "module.function" in `contenders/`, and is called with `args`. Results gather here."""

    name: str
    builder: str
    args: tuple[Any, ...] = ()
    starts: list[Start] = field(default_factory=list)
    times: list[float] = field(default_factory=list)
    failure: str | None = None


class Process:
    """A worker, which holds one trial at a time."""

    def __init__(self) -> None:
        self.pipe, far_end = _CONTEXT.Pipe()
        self.child = _CONTEXT.Process(target=serve, args=(far_end,), daemon=True)
        self.child.start()

    def start(self, contender: Contender) -> None:
        self._ask(contender, (contender.builder, contender.args), contender.starts)

    def time(self, contender: Contender) -> None:
        self._ask(contender, None, contender.times)

    def stop(self) -> None:
        self.pipe.close()
        self.child.join(timeout=2)
        self.child.kill()
        self.child.join()

    def _ask(self, contender: Contender, request: Any, results: list[Any]) -> None:
        if contender.failure:
            return
        try:
            self.pipe.send(request)
            answered = self.pipe.poll(PATIENCE_SECONDS)
            reply = self.pipe.recv() if answered else f"no answer in {PATIENCE_SECONDS} s"
        except (EOFError, ConnectionError):
            reply = "its process died"
        if isinstance(reply, str):
            contender.failure = reply
            self.stop()
        else:
            results.append(reply)


_processes: dict[str, Process] = {}


def _process_of(contender: Contender) -> Process:
    if contender.name not in _processes or not _processes[contender.name].child.is_alive():
        _processes[contender.name] = Process()
    return _processes[contender.name]


def stop_all() -> None:
    while _processes:
        _processes.popitem()[1].stop()


def agree(contenders: Sequence[Contender], tolerance: float | None) -> None:
    """Start each contender, and fail those further than `tolerance` from the last, in relative 2-norm.

    With None for `tolerance` the answers are not compared.
    """
    for contender in contenders:
        _process_of(contender).start(contender)
    _compare_answers(contenders, tolerance)


def race(contenders: Sequence[Contender], rounds: int, tolerance: float | None) -> None:
    """Check the answers, warm up for one round, then time `rounds` rounds of each contender in turn."""
    agree(contenders, tolerance)
    for _ in range(1 + rounds):
        for contender in contenders:
            _process_of(contender).time(contender)
    for contender in contenders:
        del contender.times[:1]


def race_cold(contenders: Sequence[Contender], rounds: int, tolerance: float | None) -> None:
    """Like `race`, but each round is the first call of a fresh process."""
    for _ in range(rounds):
        for contender in contenders:
            process = Process()
            process.start(contender)
            process.stop()
    _compare_answers(contenders, tolerance)
    for contender in contenders:
        contender.times = [start.first_call for start in contender.starts]


def _compare_answers(contenders: Sequence[Contender], tolerance: float | None) -> None:
    if tolerance is None:
        return
    running = [contender for contender in contenders if not contender.failure]
    for contender in running[:-1]:
        answer, expected = contender.starts[0].answer, running[-1].starts[0].answer
        if answer.shape != expected.shape:
            contender.failure = f"shape {answer.shape}, where {running[-1].name} gives {expected.shape}"
        elif not (gap := np.linalg.norm(answer - expected) / np.linalg.norm(expected)) <= tolerance:
            contender.failure = f"differs from {running[-1].name} by {gap:.1e}"
