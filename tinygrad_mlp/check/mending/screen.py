"""The edits of one site, tried on its value before any of them costs a run."""

import ast
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from tinygrad_mlp.check.claims import Array
from tinygrad_mlp.check.diagnosis.factors import best_factor
from tinygrad_mlp.check.mending.edits import ROUNDS, Family
from tinygrad_mlp.check.mending.holes import Change, Hole, holes, is_reference, operands_of
from tinygrad_mlp.check.mending.judge import Judge
from tinygrad_mlp.check.mending.known import is_exact
from tinygrad_mlp.check.mending.parentheses import held, runnable
from tinygrad_mlp.check.mending.repairs import everywhere, other_variable, part_removed
from tinygrad_mlp.check.mending.scope import Scope, numbers_of
from tinygrad_mlp.check.mending.statements import Edit
from tinygrad_mlp.check.mending.suspects import Suspect
from tinygrad_mlp.check.spelling import RATE, as_a_target
from tinygrad_mlp.check.updates import is_a_step
from tinygrad_mlp.usercode.effects import callee, only_computes
from tinygrad_mlp.usercode.source import Clock

_LARGEST_EXPONENT = 16
_TAKING_SIZES = ("eye", "identity", "zeros", "ones", "empty", "full", "arange", "tile", "repeat", "pad")
_WORD = re.compile(r"[A-Za-z_]\w*|\d*\.\d+")
_MARKS = str.maketrans("", "", " \t\n\x02\x03")
_SPELLINGS = 4  # of one value, that are tried at once
_FAR_FETCHED = 2.65  # a dearer edit has to give a true gradient


class Screen:
    """Drops the edits that cannot run or change nothing, and weighs the rest by the value that they give."""

    def __init__(self, suspect: Suspect, scope: Scope, judge: Judge, value: Any) -> None:
        self.suspect, self.site, self.scope, self.judge = suspect, suspect.site, scope, judge
        self.old = None if (x := numbers_of(value)) is None else x.copy()
        self.match = None if self.old is None else judge.known.gradients.match(self.old)
        self.holes = list(holes(self.site, scope))
        self.is_a_step = is_a_step(self.site.tree) and not self.site.adds_up_a_gradient
        self.is_a_slope = self.old is not None and judge.known.is_a_slope(self.site.as_a_slope(self.old))
        self._was_a_value = self.old is not None and self._is_a_value(self.old)
        self._had_a_rate = self._has_a_rate(self.site.text)
        self.values = Counter([] if self.old is None else [_print_of(self.old)])

    def edits(self, round_: int, dearest: float) -> Iterator[Edit]:
        families: list[Family] = (
            [other_variable] * (not round_) if self.site.is_written_into else ROUNDS[round_][1]
        )
        changes = [pair for pair in self._changes(families) if pair[1].cost < dearest]
        changes += [(self.holes[0], c) for c in everywhere(self.holes[0], changes)] if changes else []
        if self.suspect.feeds_the_loss and self.old is not None:  # only a sign can leave the loss as it is
            changes = [(h, c) for h, c in changes if c.kind == "sign"]
        text, seen = self.site.text, set[str]()
        may_grow = "**" in text or any(map(_may_take_a_size, ast.walk(self.site.node)))
        removals = [(h, c) for h in self.holes * (part_removed in families) for c in part_removed(h)]
        removals = [(h, c) for h, c in removals if _targets_in(h.text) <= _targets_in(c.new)]  # 0 this time
        plainest = {
            _print_of(x): pair for pair in removals[::-1] if (x := self._value_with(*pair)) is not None
        }
        for hole, change in sorted(changes, key=lambda pair: pair[1].cost):
            Clock.look()
            if (new := self._text_with(hole, change)) in seen or _bare(change.new) == _bare(hole.text):
                continue
            seen.add(new)
            if may_grow and _is_too_large(hole, change.new):
                continue
            try:
                value = self._evaluated(hole, change)
            except Exception:  # the person could not have run that either
                continue
            if _cancels(hole, change.new):
                continue
            # `x + 0` and `a * (1 / a)` are ways to take a part out, and nobody would write them.
            removal = None if value is None or (hole, change) in removals else plainest.get(_print_of(value))
            if removal and _is_padded(hole, change):
                if self.suspect.runs > 1:  # it may be equal at this visit alone
                    yield self._edit(hole, change, new, 0.3 * (change.kind != "sign"), doubt=0.3)
                hole, change = removal[0], removal[1]._replace(cost=min(change.cost, removal[1].cost))
                new = self._text_with(hole, change)
            a, b = self.site.span(hole.node)
            if (edit := self._weighed(hole, change, new, value)) is None:
                continue
            number = None if hole.value is None or change.number is None else hole.value.item()
            is_next = number is not None and change.number == number + 1
            yield (
                replace(edit, constant=(text[:a], number, text[b:]))
                if is_next and number is not None
                else edit
            )

    def _changes(self, families: list[Family]) -> Iterator[tuple[Hole, Change]]:
        for hole, family in itertools.product(self.holes, families):
            Clock.look()
            yield from ((hole, change) for change in family(hole))

    def _text_with(self, hole: Hole, change: Change) -> str:
        a, b = self.site.span(hole.node)
        return self.site.text[:a] + held(change.new) + self.site.text[b:]

    def _evaluated(self, hole: Hole, change: Change) -> Array | None:
        new, (start, end) = self._text_with(hole, change), self.site.span(self.site.node)
        return numbers_of(self.scope.value(runnable(new[start : len(new) - len(self.site.text) + end])))

    def _value_with(self, hole: Hole, change: Change) -> Array | None:
        with suppress(Exception):
            return self._evaluated(hole, change)
        return None

    def _edit(self, hole: Hole, change: Change, text: str, dearer: float = 0, **more: Any) -> Edit:
        cost = change.cost + dearer + 0.5 * self.site.is_written_into + 0.5 * self.suspect.is_forward
        cost += 0.3 * (self.is_a_step and change.kind == "shape") + 0.8 * self._sets_the_rate
        cost += 0.5 * (hole.is_handed_on and change.kind != "wrong-operand") + 0.2 * (not self.site.is_value)
        cost += 0.5 * (self.site.is_value and isinstance(self.site.target, ast.Tuple))  # it only hands on
        is_a_count = self.old is not None and self.old.dtype.kind == "i" and hole.above is None
        is_as_meant = self.suspect.has_a_forward_value or (
            is_a_count and not isinstance(hole.node, ast.Constant)
        )
        cost += 0.7 * (is_as_meant and change.kind in ("scale", "sign") and hole.text in change.new)
        cost += 0.7 * (change.kind == "sign" and self.site.name in ("m", "n", "N"))  # no count is negative
        is_a_rise = hole.in_a_slope and hole.value is not None and hole.value.min(initial=0) >= 0
        cost += 0.6 * (is_a_rise and change.kind == "sign" and change.new.startswith("-"))
        cost += 0.6 * (not self.is_a_step and not self._had_a_rate and self._has_a_rate(change.new))
        return Edit(
            self.site.statement,
            text,
            cost,
            change.kind,
            change.words_for(hole.text),
            origin=(self.suspect, self.holes.index(hole), change),
            **more,
        )

    @property
    def _sets_the_rate(self) -> bool:
        lr = self.judge.pair.lr
        is_the_number = self.site.is_value and lr is not None and getattr(self.site.node, "value", None) == lr
        return is_the_number or bool(RATE.fullmatch(self.site.name))

    def _has_a_rate(self, text: str) -> bool:
        """A learning rate, by name or as a number. It belongs in the update."""
        return any(RATE.fullmatch(word) or word == repr(self.judge.pair.lr) for word in _WORD.findall(text))

    def _restores(self, change: Change, value: Array) -> bool:
        """Whether a formula now gives a value of the forward, or one over it, as it is worked out again."""
        is_a_repair = change.cost < ROUNDS[1][0] and change.kind in ("derivative", "epsilon")
        return is_a_repair and not self._was_a_value and self._is_a_value(value)

    def _is_a_value(self, x: Array) -> bool:
        return x.size > 1 and any(map(self.judge.known.is_a_value, (x, 1 / x)))

    def _takes_its_name(self, hole: Hole, change: Change) -> bool:
        """As from `W2 = params["b2"]` to `W2 = params["W2"]`."""
        name = self.site.name
        return bool(name) and change.kind == "wrong-operand" and hole.above is None and name in change.new

    def _weighed(self, hole: Hole, change: Change, text: str, value: Array | None) -> Edit | None:
        old, known, tree = self.old, self.judge.known, self.site.tree
        if old is None or self.site.is_written_into:
            return self._edit(hole, change, text)
        if value is None or (value.size > 64 * max(old.size, 4096)):
            return None
        match = known.gradients.match(value)
        is_a_new_slope = not self.is_a_slope and known.is_a_slope(self.site.as_a_slope(value))
        is_a_gradient = (
            known.is_complete and value.size > 1 and not (self.is_a_step and isinstance(tree, ast.Assign))
        )
        if change.cost > _FAR_FETCHED and is_a_gradient and not (match or is_a_new_slope):
            return None
        is_repeated = (mark := _print_of(value)) in self.values
        self.values[mark] += 1
        t = best_factor(value.ravel() * 1.0, old.ravel() * 1.0) if value.shape == old.shape else 0
        is_multiple = bool(t) and old.size > 1 and abs(t - 1) > 1e-9 and _is_near(value, t * old)
        # Two variables may be equal on their data alone.
        is_another_name = change.kind == "wrong-operand" and not np.array_equal(value, old)
        is_all_there_is = self.suspect.runs == 1 and not (
            self.judge.pair.examples and change.cost < ROUNDS[1][0]
        )
        if (is_repeated and is_all_there_is and not is_another_name) or (
            self.suspect.feeds_the_loss and not (is_multiple and t == -1)
        ):
            return None
        cost = 0.3 * (change.new.startswith("-") and not is_multiple and old.size > 1)
        # `a + (1 - a)` is no way to write 1.
        cost += 1.5 * (value.size > 1 and "ones" not in text and _is_all_ones(value))
        if self.match and self.suspect.is_cleared:  # it was right, if perhaps at a scale of their own
            cost += (0.8 if is_exact(self.match) else 0.5) * (match is None)
            cost += 0.2 * (match is not None and match.is_scaled > self.match.is_scaled)
        if self._was_a_value and self.site.is_value and not self.site.adds_up_a_gradient:
            cost += 0.4 * (not self.is_a_step and not self._is_a_value(value))  # and was meant to be
        cost += 0.6 * (old.dtype.kind == "i" and not old.ndim and value.ndim > 0 and bool(self.site.name))
        doubt = 0.7 * is_repeated  # it may differ at another visit
        if self.suspect.wanted is not None and value.size == 1:
            is_promising = math.isclose(value.item(), self.suspect.wanted, rel_tol=1e-5)
            doubt += 0.8 * (not is_promising)
        elif match:
            is_new = not self.match or match.number != self.match.number or value.shape != old.shape
            is_now_exact = is_exact(match) and not is_exact(self.match)
            is_turned = self.match is not None and self.match.factor < 0 < match.factor and t == -1
            is_promising = is_new or is_now_exact or is_turned
        elif is_a_new_slope or self._takes_its_name(hole, change) or self._restores(change, value):
            is_promising = True
        else:
            is_promising = False
            is_reshaped = value.shape != old.shape and not isinstance(tree, ast.AugAssign)
            doubt += (
                is_reshaped * (0.3 if self.judge.has_a_wrong_shape else 0.6) + 0.8 * self.suspect.is_cleared
            )
        is_promising &= self.values[mark] <= _SPELLINGS
        return self._edit(hole, change, text, cost, doubt=doubt, is_promising=is_promising)


def _is_padded(hole: Hole, change: Change) -> bool:
    """Whether it may be equal to a removal at every visit, as another index or variable may not."""
    if is_reference(hole.node) and not hole.is_index and change.kind == "wrong-operand":
        return hole.text in hole.scope.counts and hole.scope.scalars.get(change.new) == 1
    return not hole.is_index or isinstance(hole.parent, ast.BinOp if change.new == "0" else ast.Slice)


def _targets_in(text: str) -> set[str]:
    return {word for word in _WORD.findall(text) if as_a_target(word) > 0}


def _is_near(x: Array, y: Array) -> bool:
    return bool(np.abs(x - y).max() <= 1e-10 * np.abs(y).max())


def _is_all_ones(x: Array) -> bool:
    return bool(abs(x.item(0) - 1) < 1e-10) and _is_near(x * 1.0, np.ones(x.shape))


def _is_too_large(hole: Hole, new: str) -> bool:
    """No clock can stop `10 ** epochs`, which Python works out digit by digit, or `np.eye(W.size)`."""
    while parent := hole.above:
        if parent.operator is ast.Pow and parent.node.right is hole.node:
            x = hole.scope.numbers(runnable(new))
            return x is None or bool(np.any(np.abs(x * 1.0) > _LARGEST_EXPONENT))
        if _may_take_a_size(parent.node) and (hole.value is None or hole.value.dtype.kind != "f"):
            return _largest_size(hole, new) > 2 * max(hole.scope.longest_side, _largest_size(hole, hole.text))
        hole, new = parent, parent.with_part(hole.node, held(new))
    return False


def _may_take_a_size(node: ast.AST) -> bool:
    """The person's own functions may, as `one_hot(y, n)` does."""
    return isinstance(node, ast.Call) and (callee(node) in _TAKING_SIZES or not only_computes(node))


def _largest_size(hole: Hole, text: str) -> float:
    """A fraction in place of a whole number may be a stride, which the size is divided by."""
    with suppress(Exception):  # then the edit cannot run either
        x = np.abs(hole.scope.value(runnable(text)))
        if x.dtype.kind in "iu":
            return float(x.max())
        return max(float(x), 1 / float(x)) if hole.value is not None else 0
    return 0


def _cancels(hole: Hole, new: str) -> bool:
    """Whether `new` in its place makes an `a - a`, an `a / a` or a `return a, a`, which nobody means."""
    items = getattr(getattr(hole.site.tree, "value", None), "elts", ())
    if (hole.node in items and new in map(hole.site.source, items)) or re.fullmatch(
        r"([\w.]+)[-/]\1", _bare(new)
    ):
        return True
    while (parent := hole.above) and re.search("[-/]|divide", hole.site.text):
        if parent.operator in (ast.Sub, ast.Div) or "divide(" in parent.text[:16]:
            others = [hole.site.source(x) for x in operands_of(parent.node) if x is not hole.node]
            if _bare(new).lstrip("-") in map(_bare, others):
                return True
        hole, new = parent, parent.with_part(hole.node, new)
    return False


def _print_of(x: Array) -> tuple[Any, ...]:
    """Equal for values that differ only by rounding, most of the time."""
    some = x.ravel()[:: 1 + x.size // 64]
    return x.shape, x.dtype.kind, np.float32(x.sum()).tobytes(), some.astype(np.float32).tobytes()


def _bare(text: str) -> str:
    return text.translate(_MARKS)
