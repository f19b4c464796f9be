"""Try edits of the suspects, the likeliest first, until the gradients pass.

An edit that mends only some of them is kept in mind, and the search goes on from it once the single edits
that are likelier than two have failed.
"""

import heapq
import itertools
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from tinygrad_mlp.check.claims import Claim
from tinygrad_mlp.check.diagnosis.factors import best_factor, simple_fraction
from tinygrad_mlp.check.mending.candidates import Edit, candidates, early_returns
from tinygrad_mlp.check.mending.edits import ROUNDS
from tinygrad_mlp.check.mending.habits import Habits
from tinygrad_mlp.check.mending.judge import Judge, Marks
from tinygrad_mlp.check.mending.parentheses import held, tidy
from tinygrad_mlp.check.mending.repairs import like
from tinygrad_mlp.check.mending.suspects import Suspect, executed, trace

_MOST_EDITS = 8
_ANOTHER_EDIT = 1.5  # what it costs to suppose one more mistake
_DEAREST = 5.0
_DEAREST_OF_SEVERAL = 3.6  # or a chain of unlikely edits would write the formula anew
_FOR_A_BETTER_ONE = 0.7  # seconds, once a fix is found

Found = list[Edit] | None
Feeds = frozenset[str] | None  # the gradients that an edit can change, if that is known


def _cost(edits: list[Edit]) -> float:
    return sum(edit.cost for edit in edits) + _ANOTHER_EDIT * (len(edits) - 1)


class Search:
    """For the edits that mend the code as it now stands, after the `earlier` ones."""

    def __init__(self, judge: Judge, deadline: float, earlier: tuple[Edit, ...] = ()) -> None:
        self.judge, self.deadline, self.earlier = judge, deadline, earlier
        self.program = judge.pair.program
        self.claims = judge.claims()
        self.marks = judge.marks(self.claims)
        self.wrong = {name for name, faults in self.marks.items() if faults}
        self.suspects: list[Suspect] = []
        self._queue: list[tuple[float, int, Callable[[], Found]]] = []
        self._order = itertools.count()
        self._followed: set[tuple[int, ...]] = set()
        self._habits = Habits(self.program)
        self._best: Found = None

    def run(self) -> Found:
        hands = {claim.name: claim.hand for claim in self.claims}
        every = executed(self.judge)
        for suspect in every:
            if suspect.is_forward:  # a wrong value in a cache is rare, and there are many to try
                self._push(2, partial(self._consider, suspect, hands))
            elif self._seconds_left > 0:
                self._consider(suspect, hands)
        for edit in filter(self._may_follow, early_returns(self.program)):
            self._push(edit.cost, partial(self._try, None, edit))
        while self._queue and self._queue[0][0] < self._bar and self._seconds_left > 0:
            found = heapq.heappop(self._queue)[2]()
            if found and _cost(found) < self._bar:
                self._best = found
                self.deadline = min(self.deadline, time.perf_counter() + _FOR_A_BETTER_ONE)
        return self._best

    @property
    def _bar(self) -> float:
        """The cost that a fix has to stay under."""
        return _cost(self._best) if self._best else _DEAREST * (1 + _MOST_EDITS)

    @property
    def _seconds_left(self) -> float:
        return self.deadline - time.perf_counter()

    def _push(self, cost: float, step: Callable[[], Found]) -> None:
        heapq.heappush(self._queue, (cost, next(self._order), step))

    def _consider(self, suspect: Suspect, hands: dict[str, np.ndarray]) -> None:
        trace(suspect, self.judge, hands)
        feeds = suspect.feeds
        if feeds is not None and not feeds & self.wrong and not self._step_is_open(feeds):
            return
        self.suspects.append(suspect)
        doubt = 0.2 if feeds is None else 0.6 * bool(feeds - self.wrong) + 0.8 * bool(self.wrong - feeds)
        doubt = (
            0 if feeds and self._step_is_open(feeds) and feeds == self.marks.keys() - self.wrong else doubt
        )
        for round_, (least, _) in enumerate(ROUNDS[: 1 if suspect.feeds_the_loss else None]):
            cleared = 0.5 * suspect.is_cleared * round_
            self._push(doubt + 0.5 * least + cleared, partial(self._propose, suspect, round_, doubt))

    def _step_is_open(self, feeds: frozenset[str]) -> bool:
        """With a fitted step, the right ones and those that are off by a factor may change places."""
        only_factors = set(self.marks.values()) <= {0, 1}
        return bool(feeds) and only_factors and self.judge.reading.fits_the_step(self.judge.pair)

    def _propose(self, suspect: Suspect, round_: int, doubt: float) -> None:
        for edit in candidates(suspect, round_, self.judge, self._seconds_left):
            cost = doubt + edit.cost + self._habits.cost(edit)
            cost -= 0.3 * any(edit.kind == other.kind for other in self.earlier)
            # A promising edit is tried early, and still has to be the likeliest of those that pass.
            turn = 0.3 + 0.4 * cost if edit.is_promising else cost
            if cost < (_DEAREST_OF_SEVERAL if self.earlier else _DEAREST) and self._may_follow(edit):
                self._push(min(turn, cost), partial(self._try, suspect.feeds, replace(edit, cost=cost)))

    def _may_follow(self, edit: Edit) -> bool:
        """A statement gets a second edit only if one of the two is slight."""
        same = [other for other in self.earlier if other.statement is edit.statement]
        return len(same) < 2 and all(min(other.cost, edit.cost) < 1.7 for other in same)

    def _try(self, feeds: Feeds, edit: Edit) -> Found:
        judge = self.judge
        if edit.cost >= self._bar:
            return None
        try:
            with self.program.editing(edit.texts):
                claims = judge.attempt(judge.claims)
                marks = claims and judge.attempt(partial(judge.marks, claims))
                if claims and marks and not any(marks.values()):
                    edit = replace(edit, cost=edit.cost + judge.oddness_of_the_step(claims))
                    return (
                        [self._as_it_shows(edit, marks)] if edit.cost < self._bar and judge.passes() else None
                    )
        except SyntaxError:
            return None
        if claims and marks and not self._best:
            self._fit_the_constant(feeds, edit, claims)
            self._keep_in_mind(feeds, edit, marks)
        return None

    def _as_it_shows(self, edit: Edit, marks: Marks) -> Edit:
        """The edit, with the kind that the gradients it mends show, if they are only misshapen or scaled."""
        claims = [c for c in self.judge.truth.prepared(self.claims) if marks[c.name] < self.marks[c.name]]
        autos = self.judge.truth.gradients(claims)[0]
        if any(claim.hand.shape != autos[claim.name].shape for claim in claims):
            return edit if edit.kind in ("axis", "transpose") else replace(edit, kind="shape")
        factors = [best_factor(c.hand, autos[c.name]) for c in claims if self.marks[c.name] == 1]
        if claims and len(factors) == len(claims) and (factors[0] < 0 or edit.kind == "derivative"):
            return replace(edit, kind="sign" if factors[0] < 0 else "scale")
        return edit

    def _fit_the_constant(self, feeds: Feeds, edit: Edit, claims: list[Claim]) -> None:
        """Two values of a number that the gradients are linear in give its right value."""
        if edit.constant is None or self.judge.reading.fits_the_step(self.judge.pair):
            return
        before, old, after = edit.constant
        autos = self.judge.truth.gradients(self.claims)[0]
        for was, now in zip(self.claims, claims, strict=True):
            if was.name in self.wrong and was.hand.shape == now.hand.shape == autos[was.name].shape:
                right = old + best_factor(autos[was.name] - was.hand, now.hand - was.hand)
                if (right := simple_fraction(right) or np.nan) == round(right, 4):
                    words = f"`{old}` was written where `{like(old, right)}` belongs"
                    fitted = replace(
                        edit, text=before + held(like(old, right)) + after, words=words, constant=None
                    )
                    self._push(edit.cost, partial(self._try, feeds, fitted))
                return

    def _keep_in_mind(self, feeds: Feeds, edit: Edit, marks: Marks) -> None:
        gain = sum(self.marks.values()) - sum(marks.values())
        spoils = any(
            faults > max(2, self.marks[name]) and self.marks[name] < 3 for name, faults in marks.items()
        )
        if (
            spoils
            or edit.cost > _DEAREST_OF_SEVERAL
            or len(self.earlier) + 1 >= _MOST_EDITS
            or (gain <= 0 and not (gain == 0 and edit.is_promising))
        ):
            return
        has_a_rival = any(s.feeds and s.feeds >= self.wrong and not s.feeds_the_loss for s in self.suspects)
        is_all_it_can = feeds is not None and not any(marks.get(name) for name in feeds)
        another = (
            _ANOTHER_EDIT
            * (has_a_rival or not is_all_it_can)
            * (0.3 if self.earlier else 0.6 if edit.is_promising else 1)
        )
        self._push(edit.cost + another + (gain == 0) - 0.02 * gain, partial(self._go_on_from, edit, marks))

    def _go_on_from(self, edit: Edit, marks: Marks) -> Found:
        outcome = (id(edit.statement), *marks.values())
        if outcome in self._followed or self._best:
            return None
        self._followed.add(outcome)
        edit = replace(edit, text=tidy(edit.text))
        with self.program.editing(edit.texts):
            if not self.judge.attempt(self.judge.truth.has_the_same_loss):
                return None
            share = 0.6 if not self.earlier else 0.9
            deadline = time.perf_counter() + share * self._seconds_left
            rest = Search(self.judge, deadline, (*self.earlier, edit)).run()
        return rest and [self._as_it_shows(edit, marks), *rest]
