"""What runs inside a contender's process: build one trial, then time it on request."""

import importlib
import resource
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

ROUND_SECONDS = 0.03


@dataclass
class Trial:
    """`call` is timed, and does `steps` units of work. `reset` runs before each call, off the clock.

    `answer` is run once, first of all, and gives what contenders must agree on. By default it is `call`.
    """

    call: Callable[[], Any]
    answer: Callable[[], Any] | None = None
    reset: Callable[[], Any] | None = None
    steps: int = 1


@dataclass
class Start:
    """How a trial began. `setup` covers imports and data, and `peak` is the process's, in bytes."""

    answer: np.ndarray
    setup: float
    first_call: float
    peak: int


def serve(pipe: Connection) -> None:
    """Answer `(builder, args)` with a `Start`, None with a round's seconds per step, or say why not."""
    while True:
        try:
            request = pipe.recv()
        except EOFError:
            return
        try:
            if request is not None:
                trial, reply = _start(*request)
            else:
                reply = _round(trial)
        except Exception as error:
            traceback.print_exc(limit=-3)
            reply = f"{type(error).__name__}: {error}"
        _wait_until_idle()
        pipe.send(reply)


def _start(builder: str, args: tuple[Any, ...]) -> tuple[Trial, Start]:
    began = time.perf_counter()
    module, function = builder.split(".")
    trial = getattr(importlib.import_module(f"benchmarks.contenders.{module}"), function)(*args)
    built = time.perf_counter()
    answer = (trial.answer or trial.call)()
    first_call = time.perf_counter() - built
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return trial, Start(np.asarray(answer, np.float64), built - began, first_call, peak)


def _round(trial: Trial) -> float:
    spent, calls, call = 0.0, 0, trial.call
    while spent < ROUND_SECONDS:
        if trial.reset:
            trial.reset()
        repeats = 1 if trial.reset else 1 + calls // 2
        began = time.perf_counter()
        for _ in range(repeats):
            call()
        spent += time.perf_counter() - began
        calls += repeats
    return spent / calls / trial.steps


def _wait_until_idle() -> None:
    """Thread pools spin for a while after their work, which would take a core from the next contender."""
    for _ in range(50):
        used = time.process_time()
        time.sleep(0.012)
        if time.process_time() - used < 0.002:
            return
