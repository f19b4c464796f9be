"""Edits with which some of the wrong gradients pass, while others are left."""

import math
import re
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tinygrad_mlp.check.mending.edits import ROUNDS
from tinygrad_mlp.check.mending.judge import Judge
from tinygrad_mlp.check.mending.oddness import oddness
from tinygrad_mlp.check.mending.parentheses import tidy
from tinygrad_mlp.check.mending.statements import Edit, texts_of

_DEAREST = 2.7  # dearer edits can write a last step anew, wherever the mistake is
_AN_EDIT, _A_GRADIENT = 0.5, 2.5  # what each edit costs beyond its own, and each gradient that is left wrong
_CALLED = re.compile(r"(\w+)\(")
_MANY = 6  # gradients. More than these count for no more together
_LOOKED_AT = 6  # of the cheapest gains


@dataclass(eq=False)
class Gain:
    judge: Judge
    edits: tuple[Edit, ...]
    mended: frozenset[str]
    left: int

    @property
    def cost(self) -> float:
        left = self.left * min(1, _MANY / (self.left + len(self.mended)))
        return sum(edit.cost + _AN_EDIT for edit in self.edits) + _A_GRADIENT * left

    @cached_property
    def oddness(self) -> float:
        """Infinite unless the loss is as it was, and the gain holds at every point."""
        with self.judge.pair.program.editing(texts_of(self.tidied)):
            return oddness(self.judge) if self.judge.passes(self.mended) else math.inf

    @cached_property
    def tidied(self) -> tuple[Edit, ...]:
        return tuple(replace(edit, text=tidy(edit.text)) for edit in self.edits)

    @property
    def is_telling(self) -> bool:
        own = [edit for edit in self.edits if edit.origin]
        return bool(own) and all(map(self._is_in_its_place, own))

    def _is_in_its_place(self, edit: Edit) -> bool:
        """It makes its own value a true one. A sign or a factor could go on any line; a function whose call
        is taken out may be what is wrong; and what is added to a line in a loop may suit only one turn."""
        assert edit.origin
        suspect, _, change = edit.origin
        if not edit.is_promising or edit.kind in ("sign", "scale"):
            return False
        before, after = (set(_CALLED.findall(text)) for text in (edit.statement.text, edit.text))
        loses_a_call = any(not hasattr(np, name) for name in before - after)
        return not loses_a_call and (suspect.runs == 1 or (change.cost < ROUNDS[1][0] and after <= before))


class Gains:
    def __init__(self, judge: Judge, wrong: frozenset[str]) -> None:
        self.judge, self.wrong = judge, wrong
        self._every: list[Gain] = []

    def add(self, edits: tuple[Edit, ...], wrong: frozenset[str]) -> None:
        if wrong < self.wrong and edits[-1].cost <= _DEAREST:
            self._every.append(Gain(self.judge, edits, self.wrong - wrong, len(wrong)))

    def leaving_less_than(self, count: int) -> Gain | None:
        return _likeliest([gain for gain in self._every if gain.left < count])

    def to_tell(self) -> Gain | None:
        """The likeliest, as far as it says where the mistakes are."""
        best = _likeliest(self._every)
        starts = [gain for gain in self._every if best and _starts(best.edits, gain.edits)]
        return _likeliest([gain for gain in starts if gain.is_telling])


def _starts(whole: tuple[Edit, ...], part: tuple[Edit, ...]) -> bool:
    return [edit.statement for edit in part] == [edit.statement for edit in whole[: len(part)]]


def _likeliest(gains: list[Gain]) -> Gain | None:
    cheapest = sorted(gains, key=lambda gain: gain.cost)[:_LOOKED_AT]
    return min((x for x in cheapest if x.oddness < math.inf), key=lambda x: x.cost + x.oddness, default=None)
