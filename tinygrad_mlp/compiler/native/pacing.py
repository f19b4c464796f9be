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
                if self._phase == _TRIAL:
                    self._judge()
                self._phase = (self._phase + 1) % 3
                self._left = (self._stay, _WARM_UP_STEPS, _TRIAL_STEPS)[self._phase]
        return False

    def _judge(self) -> None:
        usual, other = self._seconds[_STAY] / self._stay, self._seconds[_TRIAL] / _TRIAL_STEPS
        if other < 0.97 * usual:
            self._together, self._stay = not self._together, _SHORTEST_STAY
        elif other > 1.3 * usual and self._together:  # so clear that another trial soon would only cost
            self._stay = min(8 * self._stay, _LONGEST_STAY)
        else:  # threads are tried again sooner, as a passing disturbance may have lost them this trial
            self._stay = min(2 * self._stay, _LONGEST_STAY)
        self._seconds = [0.0] * 3
