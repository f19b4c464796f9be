"""The steps that a search has yet to take, each at its turn."""

import heapq
import itertools
import time
from collections.abc import Callable, Container, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")
Step = Callable[[], None]

_FREE = 0.15  # seconds that long steps may take beyond what the short ones have
_A_SECOND, _MOST = 3.0, 0.9  # how much later their turns then come for each further second, and at most


class Agenda(Generic[T]):
    """Screening a site's rarer edits takes as long as some hundreds of tries. So that a likely try does not
    wait behind many of those, they fall back as they use up time."""

    def __init__(self) -> None:
        self._short: list[tuple[float, int, T, Step, str]] = []
        self._long: list[tuple[float, int, T, Step, str]] = []
        self._order = itertools.count()

    def add(self, turn: float, owner: T, step: Step, kind: str, is_long: bool) -> None:
        heapq.heappush(self._long if is_long else self._short, (turn, next(self._order), owner, step, kind))

    def bring_forward(self, kinds: Container[str], by: float) -> None:
        """Once for each step."""
        self._short[:] = [(turn - by * (kind in kinds), *rest, "") for turn, *rest, kind in self._short]  # type: ignore[misc]
        heapq.heapify(self._short)

    def put_off(self, is_its: Callable[[T], bool], by: float) -> None:
        for heap in (self._short, self._long):
            heap[:] = [(turn + by * is_its(owner), i, owner, *rest) for turn, i, owner, *rest in heap]  # type: ignore[misc]
            heapq.heapify(heap)

    def steps(self, is_due: Callable[[float], bool]) -> Iterator[tuple[T, Step]]:
        """While any is due. Each is timed until the next is asked for."""
        lead = -_FREE
        while heaps := [heap for heap in (self._short, self._long) if heap and is_due(heap[0][0])]:
            later = min(max(_A_SECOND * lead, 0), _MOST)
            heap = min(heaps, key=lambda heap: heap[0][0] + later * (heap is self._long))
            began = time.perf_counter()
            yield heapq.heappop(heap)[2:4]
            lead += (time.perf_counter() - began) * (1 if heap is self._long else -1)
            lead = max(lead, -_FREE)
