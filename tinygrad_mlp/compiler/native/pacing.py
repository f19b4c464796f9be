"""Decides by the clock whether a program gains from threads.

That depends on which caches the cores share and on what else is running, and both change. The results are the
same either way, so the program now and then takes a few steps the other way, and keeps whichever is quicker.
"""

from collections.abc import Callable
from time import perf_counter
from typing import Any

from numpy.typing import NDArray

_STAY, _WARM_UP, _TRIAL = range(3)  # the phases of a round; warming up only refills the caches
_WARM_UP_STEPS, _TRIAL_STEPS = 2, 4
_SHORTEST_STAY, _LONGEST_STAY = 32, 1024


class Paced:
    """`run(arrays, repeats)`, with `threads[0]` set to 1 or to what `allowed()` says."""

    def __init__(self, run: Callable[..., Any], threads: NDArray[Any], allowed: Callable[[], int]) -> None:
        self._run, self._threads, self._allowed = run, threads, allowed
        self._together = True
        self._stay = _SHORTEST_STAY
        self._phase, self._left = _STAY, self._stay
        self._seconds = [0.0] * 3
        self._in_doubt = False

    def __call__(self, arrays: tuple[Any, ...], repeats: int) -> Any:
        allowed = self._allowed()
        while repeats:
            steps = min(repeats, self._left)
            self._threads[0] = allowed if self._together == (self._phase == _STAY) else 1
            start = perf_counter()
            if self._run(arrays, steps):
                return True
            self._seconds[self._phase] += perf_counter() - start
            repeats, self._left = repeats - steps, self._left - steps
            if not self._left:
                self._phase = self._judge() if self._phase == _TRIAL else self._phase + 1
                self._left = (self._stay, _WARM_UP_STEPS, _TRIAL_STEPS)[self._phase]
        return False

    def _judge(self) -> int:
        """End a trial, and give the next phase."""
        usual, other = self._seconds[_STAY] / self._stay, self._seconds[_TRIAL] / _TRIAL_STEPS
        won, self._seconds[_TRIAL] = other < 0.97 * usual, 0.0
        self._in_doubt = won and not self._in_doubt
        if self._in_doubt:  # a few steps can be lucky, so the other way has to win twice in a row
            return _TRIAL
        if won:
            self._together, self._stay = not self._together, _SHORTEST_STAY
        else:  # after a clear result, another trial soon would only cost
            self._stay = min((8 if other > 1.3 * usual else 2) * self._stay, _LONGEST_STAY)
        self._seconds[_STAY] = 0.0
        return _STAY
