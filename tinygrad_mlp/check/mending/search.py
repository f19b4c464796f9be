"""Try edits of the suspects, the likeliest first, until the gradients pass.

An edit that mends only some of them opens a stage of its own, whose edits wait in the same queue. If no fix
turns up soon, the search leaps: the stage of the best such edits goes ahead of all others.
"""

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tinygrad_mlp.check.claims import Claim
from tinygrad_mlp.check.diagnosis.factors import best_factor, simple_fraction
from tinygrad_mlp.check.mending.agenda import Agenda, Step
from tinygrad_mlp.check.mending.candidates import at_the_source, candidates
from tinygrad_mlp.check.mending.early import with_late_updates
from tinygrad_mlp.check.mending.edits import ANEW, ROUNDS
from tinygrad_mlp.check.mending.gains import Gains
from tinygrad_mlp.check.mending.habits import Habits
from tinygrad_mlp.check.mending.judge import IN_PART, Judge, Marks, spoils
from tinygrad_mlp.check.mending.oddness import oddness
from tinygrad_mlp.check.mending.order import into_their_loops, out_of_their_loops
from tinygrad_mlp.check.mending.parentheses import tidy
from tinygrad_mlp.check.mending.statements import Edit, of_the_statement, other_targets, texts_of
from tinygrad_mlp.check.mending.suspects import Suspect, executed, trace
from tinygrad_mlp.usercode.source import Statement

_MOST_EDITS = 8
_ANOTHER_EDIT = 1.5  # what it costs to suppose one more mistake
_DEAREST = 5.0
_DEAREST_OF_SEVERAL = 3.6  # or a chain of unlikely edits would write the formula anew
_FOR_A_BETTER_ONE = 0.7  # seconds at least, once a fix of one edit is found

_RIVALS = 1.2  # how much dearer a fix may be that leaves the code less odd
_AS_LIKELY = 0.7  # how much dearer, with its oddness, a fix at another line may be and still be shown
_MOST_SHOWN = 3  # of those
_LEANING = 1.5  # what it costs to pass on the person's data alone
_FOR_ONE_SITE = 0.15  # of the time that is left, as it may call something slow
_FOR_A_PROPOSAL = 1.4  # how much more a site's doubt counts, as its edits take long to screen
_AT_THE_FRONT = 0.75  # the turn at which the first steps that go astray are written anew
_FOR_THE_UPDATES = 2.0  # seconds at most, to see whether some come too early
_PAST_AN_EARLY_UPDATE = 1.0  # how much longer the edits wait that leave such an update as it is
_FIRST_LEAP, _NEXT_LEAP = 2.0, 0.25  # seconds in which a fix, or a better gain, may still turn up
_HEAD_START = 0.4  # of a stage that is leapt to, over the one before
_FOR_A_LEAP, _FALLING_BACK = 1.5, 0.8  # the seconds that it has to find more, and its delay after them
_LEAST = 1.0  # about what the likeliest edits cost

Feeds = frozenset[str] | None  # the gradients that an edit can change, if that is known


def _cost(edits: Sequence[Edit]) -> float:
    return sum(edit.cost for edit in edits) + _ANOTHER_EDIT * (len(edits) - 1)


class Search:
    """For the likeliest edits with which the code passes."""

    def __init__(self, judge: Judge, deadline: float) -> None:
        self.judge, self.deadline = judge, deadline
        self.passed: list[tuple[float, list[Edit]]] = []
        self.late: list[Edit] = []  # of updates that come too early, which is so whatever else is wrong
        self.bar = math.inf  # the cost that a fix has to stay under
        self.habits = Habits(judge.pair.program)
        self.followed: set[tuple[Any, ...]] = set()
        self.agenda, self._began = Agenda[Stage](), time.perf_counter()
        self.first = self._furthest = Stage(self, (), 0)
        self.gains = Gains(judge, self.first.wrong)
        self._next_leap = self._began + _FIRST_LEAP

    def run(self) -> list[list[Edit]]:
        """The likeliest fix, and then those at other lines that are nearly as likely."""
        late = self.late = with_late_updates(self.judge, self._has_room_after)
        if late:
            self.first.delay = _PAST_AN_EARLY_UPDATE
            with self.judge.pair.program.editing(texts_of(late)):
                stage = Stage(self, tuple(late), 0)
                if stage.wrong:
                    stage.begin()
                elif self.judge.passes():
                    return [late]
        self.first.begin()
        for stage, step in self.agenda.steps(lambda turn: turn < self.bar and self.seconds_left > 0):
            with self.judge.pair.program.editing(stage.texts):
                step()
            if not self.passed and time.perf_counter() > self._next_leap:
                self._leap()
        return self._best_and_rivals() if self.passed else []

    def _leap(self) -> None:
        """Take the likeliest edits that mend more gradients for granted, and look for the next mistake."""
        if gain := self.gains.leaving_less_than(len(self._furthest.wrong)):
            with self.judge.pair.program.editing(texts_of(gain.tidied)):
                self._furthest = Stage(self, gain.tidied, min(self._furthest.delay, 0) - _HEAD_START)
                self._furthest.begin()
            self._next_leap = time.perf_counter() + _NEXT_LEAP
        elif self._furthest.delay < 0 and time.perf_counter() > self._next_leap + _FOR_A_LEAP:
            self.agenda.put_off(lambda stage: stage.delay < 0, _FALLING_BACK - self._furthest.delay)
            self._furthest.delay = _FALLING_BACK

    def _best_and_rivals(self) -> list[list[Edit]]:
        ranked = sorted(self.passed, key=lambda fix: fix[0])
        least, best = ranked[0]
        found: dict[frozenset[Statement], list[Edit]] = {}
        for cost, edits in ranked:
            places = frozenset(edit.statement for edit in edits)
            # Nearly any mend can also be made a line further on, so that says less.
            margin = _AS_LIKELY / (1 + (edits[0].statement.line > best[0].statement.line))
            if cost <= least + margin and not any(places >= other for other in found):
                found[places] = edits
        return list(found.values())[: 1 + _MOST_SHOWN]

    def _has_room_after(self, edits: list[Edit]) -> bool:
        return len(edits) < _MOST_EDITS and time.perf_counter() < self._began + _FOR_THE_UPDATES

    def accept(self, edits: list[Edit]) -> None:
        """They have passed."""
        with self.judge.pair.program.editing(texts_of(replace(x, text=tidy(x.text)) for x in edits)):
            self.passed.append((_cost(edits) + oddness(self.judge), edits))
        # The same mend at another place is the likeliest rival, and time is short now.
        self.agenda.bring_forward({edit.kind for edit in edits}, _RIVALS)
        self.bar = min(self.bar, _cost(edits) + _RIVALS)
        now = time.perf_counter()
        seconds = _FOR_A_BETTER_ONE * len(edits) ** 1.5 * (3 if edits[-1].cost > ROUNDS[ANEW][0] else 1)
        self.deadline = min(self.deadline, now + max(seconds, now - self._began))

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.perf_counter()


class Stage:
    """The code with the `earlier` edits made. Its own edits wait `delay` longer than they cost."""

    def __init__(self, search: Search, earlier: tuple[Edit, ...], delay: float) -> None:
        self.search, self.judge, self.earlier, self.delay = search, search.judge, earlier, delay
        self.program = self.judge.pair.program
        self.texts = texts_of(earlier)
        self.claims = self.judge.claims()
        self.marks = self.judge.marks(self.claims)
        self.wrong = frozenset(name for name, faults in self.marks.items() if faults)
        self._right = {n: x for n, x in self.judge.right_entries(self.claims).items() if n in self.wrong}
        self._may_be_fed = self.wrong | self.judge.zero_gradients
        self._limit = _DEAREST_OF_SEVERAL if any(edit.origin for edit in earlier) else _DEAREST
        self.suspects: list[Suspect] = []
        self._turned: list[float] = []
        self._feeds: dict[Statement, Feeds] = {}  # of whole values

    def begin(self) -> None:
        every = executed(self.judge)
        self._turned = sorted(s.turned for s in every if s.turned < math.inf)
        first = {suspect.site.statement: i for i, suspect in reversed(list(enumerate(every)))}
        for suspect in sorted(every, key=lambda s: (first[s.site.statement], not s.site.is_value)):
            if suspect.is_forward:  # a wrong value in a cache is rare, and there are many to try
                self._push(2, partial(self._consider, suspect))
            elif self.search.seconds_left > 0:
                self._consider(suspect)
        # What these mend feeds no gradient yet, so no nudge can find it.
        lost = [edit for s in every if s.site.is_value and not s.is_forward for edit in other_targets(s.site)]
        for edit in filter(
            self._may_follow, [*out_of_their_loops(self.program), *into_their_loops(self.program), *lost]
        ):
            self._push(edit.cost, partial(self._try, None, edit))

    def _push(self, cost: float, step: Step, kind: str = "", is_long: bool = False) -> None:
        self.search.agenda.add(self.delay + cost, self, step, kind, is_long)

    def _is_hopeless(self, cost: float) -> bool:
        """Whether a last edit of this cost would lose to the best fix so far."""
        return _cost(self.earlier) + _ANOTHER_EDIT + cost >= self.search.bar

    @property
    def _dearest(self) -> float:
        return min(self._limit, self.search.bar - _cost(self.earlier) - _ANOTHER_EDIT)

    def _consider(self, suspect: Suspect) -> None:
        trace(suspect, self.judge, self.claims, self._right)
        if suspect.site.is_value:
            self._feeds[suspect.site.statement] = suspect.feeds
        elif suspect.feeds is None:  # an index cannot be nudged, and reaches what its statement does
            suspect.feeds = self._feeds.get(suspect.site.statement) or None
        feeds = suspect.feeds
        if feeds is not None and not feeds & self.wrong and not self._step_is_open(feeds):
            return
        self.suspects.append(suspect)
        doubt = self._doubt_of(suspect)
        if sum(other.site.statement is suspect.site.statement for other in self.suspects) == 1:
            self._queue(suspect, of_the_statement(suspect.site), doubt)
        astray = [s for s in self.suspects if s.goes_astray and s.feeds and s.feeds >= self.wrong]
        is_first = suspect in astray[:2] or suspect.turned in self._turned[:1]
        for round_, (least, _) in enumerate(ROUNDS[: 1 if suspect.feeds_the_loss else None]):
            # The later rounds are long, and seldom needed where the value has a meaning as it is.
            has_a_meaning = suspect.is_cleared or suspect.has_a_forward_value
            turn = _FOR_A_PROPOSAL * doubt + (0.3 * doubt + 0.5 * has_a_meaning) * bool(round_)
            turn += least * (0.5 if round_ < ANEW else 0.6)
            turn = min(turn, _AT_THE_FRONT) if is_first and round_ <= ANEW else turn
            self._push(turn, partial(self._propose, suspect, round_, doubt), is_long=round_ > 0)

    def _doubt_of(self, suspect: Suspect) -> float:
        """That the mistake is here. Rounded from a fit to planted mistakes, but for the cost of `turned`."""
        feeds = suspect.feeds
        doubt = 0.6 * suspect.spills + 0.8 * suspect.feeds_the_loss + 0.2 * (not suspect.site.is_value)
        doubt += 0.7 * (suspect.turned in self._turned[1:])  # it was right until another went wrong
        doubt += 0.3 * suspect.has_a_forward_value + 0.4 * suspect.is_blank
        if feeds is None:
            return doubt + 0.6
        if self._step_is_open(feeds) and feeds == self.marks.keys() - self.wrong:
            return doubt
        # What also feeds a right gradient can be at fault only if it is run for each of them in turn.
        shared = 0.7 if suspect.runs > 1 else 1.5
        return doubt + shared * bool(feeds - self._may_be_fed) + 1.0 * bool(self.wrong - feeds)

    def _step_is_open(self, feeds: frozenset[str]) -> bool:
        """With a fitted step, the right ones and those that are off by a factor may change places."""
        only_factors = set(self.marks.values()) <= {0, 1}
        return bool(feeds) and only_factors and self.judge.reading.fits_the_step(self.judge.pair)

    def _propose(self, suspect: Suspect, round_: int, doubt: float) -> None:
        if self._is_hopeless(0.5 * doubt + ROUNDS[round_][0] - _LEAST / 2):
            return
        seconds = self.search.seconds_left * _FOR_ONE_SITE
        edits = candidates(suspect, round_, self.judge, seconds, self._dearest + _LEAST / 2)
        self._queue(suspect, edits, doubt)

    def _queue(self, suspect: Suspect, edits: Iterable[Edit], doubt: float) -> None:
        place = 1e-3 * self.suspects.index(suspect)  # of equals, the first wrong step is told
        for edit in edits:
            cost = edit.cost + place - 0.3 * any(edit.kind == other.kind for other in self.earlier)
            # A promising edit is tried at once, and still has to be the likeliest of those that pass.
            turn = 0.1 * (cost + doubt) if edit.is_promising else cost + doubt + edit.doubt
            if cost < self._dearest + _LEAST / 2 and turn < self._limit:
                self._push(turn, partial(self._weigh, suspect.feeds, edit, cost), edit.kind)

    def _weigh(self, feeds: Feeds, edit: Edit, cost: float) -> None:
        """Most edits never have their turn, so what takes time to know is left until then."""
        if (cost := cost + self.search.habits.cost(edit)) < self._dearest and self._may_follow(edit):
            needed = [x.prepared for x in self.earlier if x.statement is edit.statement and x.prepared]
            self._try(feeds, replace(edit, cost=cost, prepared=next(iter(needed), edit.prepared)))

    def _may_follow(self, edit: Edit) -> bool:
        """A statement gets a second edit only if one of the two is slight."""
        same = [other for other in self.earlier if other.statement is edit.statement]
        if any(map(edit.clashes_with, self.earlier)):
            return False
        return len(same) < 2 and all(min(other.cost, edit.cost) < 1.7 for other in same)

    def _try(self, feeds: Feeds, edit: Edit) -> None:
        judge, rivals = self.judge, [e[-1] for _, e in self.search.passed if tuple(e[:-1]) == self.earlier]
        if self._is_hopeless(edit.cost) or any(
            x.statement is edit.statement and x.cost <= edit.cost for x in rivals
        ):
            return
        try:
            with self.program.editing(edit.texts):
                claims = judge.attempt(judge.claims)
                marks = claims and judge.attempt(partial(judge.marks, claims))
                if claims and marks and not any(marks.values()):
                    edit = replace(edit, cost=edit.cost + judge.oddness_of_the_step(claims))
                    if not self._is_hopeless(edit.cost) and judge.passes():
                        if judge.leans_on_the_data():
                            edit = replace(edit, cost=edit.cost + _LEANING, leans=True)
                        self.search.accept([*self.earlier, edit])
                        for rival in at_the_source(edit, self.suspects):
                            self._push(0, partial(self._weigh, None, rival, rival.cost))
                    return
        except SyntaxError:
            return
        if claims and marks:
            self._fit_the_constant(feeds, edit, claims)
            self._keep_in_mind(feeds, edit, marks)

    def _fit_the_constant(self, feeds: Feeds, edit: Edit, claims: list[Claim]) -> None:
        """Two values of a number that the gradients are linear in give its right value."""
        if edit.constant is None or self.judge.reading.fits_the_step(self.judge.pair):
            return
        old = edit.constant[1]
        autos = self.judge.truth.gradients(self.claims)[0]
        for was, now in zip(*map(self.judge.truth.prepared, (self.claims, claims)), strict=True):
            if was.name in self.wrong and was.hand.shape == now.hand.shape == autos[was.name].shape:
                right = old + best_factor(autos[was.name] - was.hand, now.hand - was.hand)
                is_spelled_out = round(old, 3) != old  # then their right one may be no simple number either
                simple = simple_fraction(right) or np.nan
                right = simple if simple == round(simple, 4) else right if is_spelled_out else np.nan
                if np.isfinite(right):
                    fitted = edit.with_constant(right)
                    is_odd = 4 * right % 1 != 0 or (abs(right) > 3 * abs(old) > 0)  # it may hide a count
                    self._push(edit.cost, partial(self._try, feeds, replace(fitted, cost=edit.cost + is_odd)))
                return

    def _keep_in_mind(self, feeds: Feeds, edit: Edit, marks: Marks) -> None:
        gain = sum(self.marks.values()) - sum(marks.values())
        if (
            spoils(self.marks, marks)
            or edit.cost > _DEAREST_OF_SEVERAL
            or len(self.earlier) + 1 >= _MOST_EDITS
            or (gain <= 0 and not (gain == 0 and edit.is_promising))
        ):
            return
        if (wrong := frozenset(name for name, faults in marks.items() if faults)) < self.wrong:
            self.search.gains.add((*self.earlier, edit), wrong)
        rivals = [s for s in self.suspects if s.feeds and s.feeds >= self.wrong and not s.feeds_the_loss]
        has_a_rival = any(s.feeds == self.wrong or s.runs > 1 for s in rivals)
        is_all_it_can = feeds is not None and not any(marks.get(name) for name in feeds)
        is_a_part = any(marks[name] == IN_PART < self.marks[name] for name in self.wrong)
        another = (
            _ANOTHER_EDIT
            * (has_a_rival or not is_all_it_can)
            * (0.3 if self.earlier or is_a_part else 0.6 if edit.is_promising else 1)
        )
        turn = edit.cost * (0.5 if is_all_it_can else 1) + another + (gain == 0) - 0.02 * gain
        self._push(turn, partial(self._go_on_from, edit, marks, turn))

    def _go_on_from(self, edit: Edit, marks: Marks, turn: float) -> None:
        outcome = (frozenset(other.statement for other in [*self.earlier, edit]), *marks.values())
        if outcome in self.search.followed or self._is_hopeless(edit.cost + _ANOTHER_EDIT + _LEAST / 2):
            return
        self.search.followed.add(outcome)
        edit = replace(edit, text=tidy(edit.text))
        with self.program.editing(edit.texts):
            if self.judge.attempt(self.judge.truth.has_the_same_loss):
                Stage(self.search, (*self.earlier, edit), self.delay + max(turn - _LEAST, 0)).begin()
