"""Decides by the clock whether a program gains from threads.

That depends on which caches the cores share and on what else is running, and both change. The results are the
same either way, so the program now and then takes a few steps the other way, and keeps whichever is quicker.
"""

from collections.abc import Callable
from time import perf_counter
from typing import Any

from numpy.typing import NDArray

_WARM_UP, _TRIAL = 2, 4  # steps; the first ones after a switch only refill the caches
_SHORTEST_STAY, _LONGEST_STAY = 128, 1024


class Paced:
    """`run(arrays, repeats)`, with `threads[0]` set to 1 or to what `allowed()` says."""

    def __init__(self, run: Callable[..., Any], threads: NDArray[Any], allowed: Callable[[], int]) -> None:
        self._run, self._threads, self._allowed = run, threads, allowed
        self._together, self._in_doubt = True, False
        self._stay = _SHORTEST_STAY
        # Each round: stay, time the usual way, warm up the other way, time it.
        self._phase, self._left = 0, 32
        self._seconds = [0.0] * 4

    def __call__(self, arrays: tuple[Any, ...], repeats: int) -> Any:
        allowed = self._allowed()
        while repeats:
            steps = min(repeats, self._left)
            self._threads[0] = allowed if self._together == (self._phase < 2) else 1
            start = perf_counter()
            if self._run(arrays, steps):
                return True
            self._seconds[self._phase] += perf_counter() - start
            repeats, self._left = repeats - steps, self._left - steps
            if not self._left:
                self._advance()
        return False

    def _advance(self) -> None:
        self._phase = (self._phase + 1) % 4
        if self._phase == 0:
            ratio, self._seconds = self._seconds[3] / max(self._seconds[1], 1e-12), [0.0] * 4
            if ratio < 0.97 and self._in_doubt:
                self._together, self._stay = not self._together, _SHORTEST_STAY
            elif ratio >= 0.97:  # after a clear result, another trial soon would only cost
                self._stay = min((8 if ratio > 1.3 else 2) * self._stay, _LONGEST_STAY)
            # One interruption can decide a trial, so the other way has to win twice in a row.
            self._in_doubt = ratio < 0.97 and not self._in_doubt
        self._left = (_TRIAL if self._in_doubt else self._stay, _TRIAL, _WARM_UP, _TRIAL)[self._phase]
