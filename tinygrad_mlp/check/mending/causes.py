"""Why the code was wrong, told from the edits that mend it."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

import numpy as np

from tinygrad_mlp.check.claims import Claim
from tinygrad_mlp.check.diagnosis.factors import best_factor, simple_fraction
from tinygrad_mlp.check.mending.candidates import waiting_at
from tinygrad_mlp.check.mending.holes import Change, Hole, holes
from tinygrad_mlp.check.mending.judge import Judge, Marks
from tinygrad_mlp.check.mending.kinds import (
    GARBLED,
    factor_of,
    first_gradient,
    is_about_a_slope,
    is_of_a_product,
    kind_of,
    spells_a_slope,
)
from tinygrad_mlp.check.mending.parentheses import tidy
from tinygrad_mlp.check.mending.passages import arrivals, passage
from tinygrad_mlp.check.mending.scope import Scope
from tinygrad_mlp.check.mending.statements import Edit
from tinygrad_mlp.check.pair import Point
from tinygrad_mlp.check.report import Cause
from tinygrad_mlp.check.spelling import as_a_target
from tinygrad_mlp.usercode.source import Statement

T = TypeVar("T")

OTHER = "other"

_OPENINGS = {
    "activation": "the activation's derivative is wrong: ",
    "axis": "a sum runs over the wrong axis: ",
    "derivative": "a derivative is wrong: ",
    "epsilon": "an epsilon is not the forward's: ",
    "loss": "the loss's derivative is wrong: ",
    "missing-path": "a path of the gradient is missing, or does not exist: ",
    "scale": "the gradient is off by a factor: ",
    "shape": "the gradient has the wrong shape: ",
    "sign": "a sign is wrong: ",
    "softmax": "the softmax's gradient is wrong: ",
    "transpose": "a transpose is wrong: ",
    "wrong-operand": "the wrong value is used: ",
}
_OF_A_STEP = ("activation", "softmax", "loss")
_DEEPER = ("activation", "softmax", "derivative", "missing-path", "tie", "epsilon")  # in the tape's words
_ONE_OFF_THE_LABEL = re.compile(r".+\] *-= *1\.?0?")
_OMISSION = re.compile(r"left out|lacks|lost|ignored|was not|did not|only one")


def causes(judge: Judge, edits: list[Edit], story: Cause | None) -> Iterator[tuple[Edit, Cause]]:
    """For each statement, its last edit and its cause. `story` is the tape's, if it gives their numbers."""
    texts: dict[Statement, str] = {}
    by_statement: dict[Statement, list[_Mend]] = {}
    for edit in edits:
        with judge.pair.program.editing(texts):
            by_statement.setdefault(edit.statement, []).append(_Mend(judge, edit))
        texts |= edit.texts
    for mends in by_statement.values():
        found = [mend.cause(story, is_alone=len(edits) == 1) for mend in mends]
        if all(mend.stands_alone for mend in mends[:-1]):
            found.sort(key=lambda cause: cause.kind == "shape")  # wrong numbers matter more
            yield mends[-1].edit, Cause(found[0].kind, "; and ".join(cause.text for cause in found) + ".")
        else:
            kind = found[-1].kind if found[-1].kind in _OF_A_STEP else OTHER
            yield mends[-1].edit, Cause(kind, _OPENINGS.get(kind, "") + "this step needs another formula.")


class _Mend:
    """An edit, and what the code does without it and with it."""

    def __init__(self, judge: Judge, edit: Edit) -> None:
        self.judge, self.edit = judge, edit
        claims = judge.claims()
        self.before, wrong = judge.marks(claims), arrivals(judge)
        with judge.pair.program.editing(edit.texts):
            self.after, mended = judge.marks(judge.claims()), arrivals(judge)
        self.factor = _common_factor(judge, claims, self.before, self.after)
        self.kinds, self.lost = self._seen(kind_of), self._seen(first_gradient)
        if {"scale", "sign"} & {*self.kinds} and edit.kind != "sign" and not self._is_a_fixed_factor():
            self.kinds = [GARBLED if edit.kind == "scale" else edit.kind]
        kept = {node for nodes in wrong for node in nodes}
        self.lost += [nodes for nodes in mended if kept.isdisjoint(nodes)]
        self.passage = passage(judge, next(filter(None, self.lost), []), mended)

    def _seen(self, look: Callable[[Hole, Change], T], point: Point | None = None) -> list[T]:
        """What `look` finds at the edit's place, at each telling run."""
        found: list[T] = []
        if self.edit.origin:
            suspect, number, change = self.edit.origin

            def visit(scope: Scope, _: object) -> None:
                found.append(look(list(holes(suspect.site, scope))[number], change))

            # Of a site with single numbers, the first run as well as the last.
            known = suspect.known or {1: True, suspect.runs: True}
            waiting_at(replace(suspect, known=known), self.judge, visit, point)
        return found

    def _is_a_fixed_factor(self) -> bool:
        """Any two single numbers are multiples of each other, but not by the same one at every point."""
        truths = [*self.judge.truths, *self.judge.on_other_data]
        # A count that is left out may differ from layer to layer.
        factors = [self._seen(factor_of, x.point)[: 1 if self.edit.kind == "scale" else None] for x in truths]
        return bool(np.allclose(every := [t for found in factors for t in found if t], every[:1], 1e-5, 0))

    @property
    def stands_alone(self) -> bool:
        """Whether it leaves no more than a factor or a shape. If not, it was only a way to the next edit."""
        return any(faults < self.before[name] and faults <= 2 for name, faults in self.after.items())

    def cause(self, story: Cause | None, is_alone: bool) -> Cause:
        story = story if story and _bears_out(self.edit, story) else None
        if story and is_alone and "was updated" in story.text:  # the edit only takes the update back
            return Cause(story.kind, story.text.removesuffix("."))
        kind, words = self._kind(story.kind if story else ""), _sentence(self.edit)
        if story and is_alone and story.kind == kind and kind in _DEEPER:
            return Cause(kind, story.text.removesuffix("."))
        is_placed = kind != GARBLED or self.passage.kind  # or else it may be the update that is wrong
        if is_placed and not words.startswith(("the activation", "the softmax", "only the")):
            words = _OPENINGS.get(kind, "") + words
        line = self.passage.line if kind == self.passage.kind else ""
        return Cause(kind, f"{words} ({line})" if line else words)

    def _kind(self, told: str) -> str:
        """From three witnesses: what the edit does to the values, its passage, and what the tape `told`."""
        ranked = sorted(self.kinds, key=lambda x: (x != "activation", x in (self.edit.kind, GARBLED)))
        kind, place = next(iter(ranked), self.edit.kind), self.passage.kind
        if self.factor < 0 or (self.factor and kind in (GARBLED, "missing-path")):
            return "sign" if self.factor < 0 else "scale"
        if kind == "wrong-operand" and told == GARBLED:
            return OTHER  # the other variable may only happen to hold what was lost
        if kind == GARBLED and told in ("tie", "epsilon"):
            return told
        if self.edit.origin and self.edit.origin[2].is_anew:  # it says nothing of what was there
            is_another_loss = place == "softmax" != told and _has_the_targets(self.edit.statement.text)
            is_placed = place in ("loss", "softmax") or place == kind == "activation"
            return "loss" if is_another_loss else place if is_placed else told or OTHER
        if kind == told != GARBLED:
            return kind
        is_respelled = spells_a_slope(tidy(self.edit.text)) != spells_a_slope(self.edit.statement.text)
        if (
            kind in (GARBLED, "activation")
            and is_respelled
            and place != "softmax"
            and "/" not in self.edit.words
        ):
            return "activation"
        if place == "softmax":
            return place if kind in (GARBLED, "activation", "scale", "missing-path") else kind
        if place == "loss":
            return self._at_the_loss(kind, told)
        if kind == GARBLED and told in ("activation", "softmax"):
            return told
        if place == "activation":
            return self._at_an_activation(kind, told)
        if kind == GARBLED and any(
            self._seen(lambda hole, _: hole.in_a_slope and not hole.scope.known.slopes.rows)
        ):
            return "activation"  # of a form that the tape does not know for one
        if kind != GARBLED or place or told == GARBLED or self._is_of_a_product:
            return kind
        return told if told == "missing-path" else OTHER

    @property
    def _is_of_a_product(self) -> bool:
        """An edit of a whole statement has this kind only for `/=` in place of `*=`."""
        return not self.edit.origin or any(self._seen(is_of_a_product))

    def _at_an_activation(self, kind: str, told: str) -> str:
        if kind == GARBLED and self._is_of_a_product and not any(self._seen(lambda h, _: h.in_a_slope)):
            return kind
        if kind == GARBLED:
            return "activation" if self.edit.kind != "scale" and any(self._seen(is_about_a_slope)) else OTHER
        if kind in ("sign", "scale") or (kind, told) == ("missing-path", "activation"):
            return "activation"
        return kind

    def _at_the_loss(self, kind: str, told: str) -> str:
        """The last activation is often differentiated with the loss, and a slope too many is its mistake."""
        if "activation" in (kind, told) and kind in (GARBLED, "activation") and _shrinks(self.edit):
            return "activation"
        if kind == self.edit.kind == "activation" and "was left out" in self.edit.words:
            return kind
        if kind == "missing-path" and len(self.kinds) > 1 and not _has_the_targets(self.edit.text):
            return kind  # the step serves the other layers too
        if kind == GARBLED and _ONE_OFF_THE_LABEL.fullmatch(tidy(self.edit.text)):
            return "softmax"
        if kind in (GARBLED, "missing-path"):
            return "loss" if _has_the_targets(self.edit.text) or not self.passage.has_a_curve else OTHER
        is_in_doubt = kind == "activation" or (kind == "scale" and self.edit.kind == GARBLED)
        return OTHER if is_in_doubt and told not in (kind, "missing-path") else kind


def _has_the_targets(text: str) -> bool:
    return any(as_a_target(word) > 0 for word in re.findall(r"\w+", text))


def _shrinks(edit: Edit) -> bool:
    return len(tidy(edit.text)) < len(edit.statement.text)


def _bears_out(edit: Edit, story: Cause) -> bool:
    """Several stories can give the same numbers, and the code decides."""
    is_moved = edit.moved_to or edit.returned or edit.prepared
    # With a factor to spare, their 1/m may only stand elsewhere.
    return not (
        is_moved
        or "result is multiplied by" in story.text
        or (_OMISSION.search(story.text) if _shrinks(edit) else "that the loss does not have" in story.text)
    )


def _common_factor(judge: Judge, claims: list[Claim], before: Marks, after: Marks) -> float:
    """The simple fraction that all the mended gradients were off by; 0 if there is none."""
    claims = [c for c in judge.truth.prepared(claims) if after[c.name] < before[c.name]]
    autos = judge.truth.gradients(claims)[0]
    if any(c.hand.shape != autos[c.name].shape or c.hand.size < 2 or before[c.name] != 1 for c in claims):
        return 0
    factors = [best_factor(c.hand, autos[c.name]) for c in claims]
    simple = simple_fraction(factors[0]) if factors else None
    return simple if simple and np.allclose(factors, simple, 1e-6, 0) else 0


def _sentence(edit: Edit) -> str:
    words = re.sub("\x01(.*?)\x01", lambda new: tidy(new[1]), edit.words, flags=re.DOTALL)
    return re.sub(r"(?<=\() ", "", re.sub(r"\s+", " ", words))
