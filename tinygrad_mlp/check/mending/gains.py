"""Edits with which some of the wrong gradients pass, while others are left."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from tinygrad_mlp.check.mending.judge import Judge
from tinygrad_mlp.check.mending.oddness import oddness
from tinygrad_mlp.check.mending.parentheses import tidy
from tinygrad_mlp.check.mending.statements import Edit, texts_of

_DEAREST = 2.7  # dearer edits can write a last step anew, wherever the mistake is
_AN_EDIT, _A_GRADIENT = 0.5, 2.5  # what each edit costs beyond its own, and each gradient that is left wrong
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
        """Whether each edit makes its own value a true one. A sign or a factor could go on any line."""
        own = [edit for edit in self.edits if edit.origin]
        return bool(own) and all(edit.is_promising and edit.kind not in ("sign", "scale") for edit in own)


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
