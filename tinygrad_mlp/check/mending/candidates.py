"""From a suspect to whole edited statements, screened in the running code and ranked."""

import ast
import itertools
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tinygrad_mlp.check.claims import Array
from tinygrad_mlp.check.diagnosis.factors import best_factor
from tinygrad_mlp.check.mending.edits import ROUNDS
from tinygrad_mlp.check.mending.holes import SIGNS, Change, Hole, holes
from tinygrad_mlp.check.mending.judge import Judge
from tinygrad_mlp.check.mending.parentheses import held, runnable
from tinygrad_mlp.check.mending.repairs import other_variable
from tinygrad_mlp.check.mending.scope import Scope, numbers_of
from tinygrad_mlp.check.mending.sites import Site, watched
from tinygrad_mlp.check.mending.suspects import Suspect
from tinygrad_mlp.check.updates import is_a_step
from tinygrad_mlp.usercode.source import Clock, Program, Statement, Stop


@dataclass(frozen=True, eq=False)
class Edit:
    """`statement` with `text` in its place; or with `moved_to`, further down its block or after its loop."""

    statement: Statement
    text: str
    cost: float
    kind: str
    words: str
    moved_to: Statement | None = None
    is_promising: bool = False  # whether it turns the value into a true gradient
    constant: tuple[str, float, str] | None = None  # a number that it raises by 1, between its texts

    @property
    def texts(self) -> dict[Statement, str]:
        text = runnable(self.text)
        return {self.statement: "pass", self.moved_to: text} if self.moved_to else {self.statement: text}


def candidates(suspect: Suspect, round_: int, judge: Judge, seconds: float) -> list[Edit]:
    """The site's edits of this round, made while the code waits at its last visit there."""
    site, visits = suspect.site, itertools.count(1)
    found = list(_of_the_statement(site)) if round_ == 0 and site.number == 0 else []

    def visit(value: Any) -> Any:
        if next(visits) != suspect.runs:
            return value
        scope = Scope(sys._getframe(1), site.statement.unit, judge.pair.program)
        for edit in _Screen(suspect, scope, judge, value).edits(round_):
            found.append(edit)  # one by one, so that they are kept when time is up
        raise Stop

    # Calling the person's functions on trial can raise anything, and other sites are still worth a look.
    with (
        suppress(Stop, Exception),
        Clock.limited(seconds),
        judge.pair.program.changed(watched({site: visit})),
    ):
        judge.claims()
    return found


class _Screen:
    """Drops the edits that cannot run or change nothing, and weighs the rest by the value that they give."""

    def __init__(self, suspect: Suspect, scope: Scope, judge: Judge, value: Any) -> None:
        self.suspect, self.site, self.scope, self.judge = suspect, suspect.site, scope, judge
        self.old = None if (x := numbers_of(value)) is None else x.copy()
        self.match = None if self.old is None else judge.match(self.old)
        self.values: set[tuple[Any, ...]] = set() if self.old is None else {_print_of(self.old)}

    def edits(self, round_: int) -> Iterator[Edit]:
        families = [other_variable] * (not round_) if self.site.is_written_into else ROUNDS[round_][1]
        changes = [(h, c) for h in holes(self.site, self.scope) for f in families for c in f(h)]
        start, end = self.site.span(self.site.node)
        text, seen = self.site.text, {_bare(self.site.text)}
        for hole, change in sorted(changes, key=lambda pair: pair[1].cost):
            Clock.look()
            a, b = self.site.span(hole.node)
            new = text[:a] + held(change.new) + text[b:]
            if _bare(change.new) == _bare(hole.text) or new in seen:
                continue
            seen.add(new)
            try:
                value = numbers_of(self.scope.value(runnable(new[start : len(new) - len(text) + end])))
            except Exception:  # the person could not have run that either
                continue
            edit = self._edit(hole, change, new)
            if (
                change.number is not None
                and hole.value is not None
                and change.number == hole.value.item() + 1
            ):
                edit = replace(edit, constant=(text[:a], hole.value.item(), text[b:]))
            if (
                weighed := edit
                if self.old is None or self.site.is_written_into
                else self._weighed(edit, value)
            ):
                yield weighed

    def _edit(self, hole: Hole, change: Change, text: str) -> Edit:
        kind = _kind(hole, change)
        words = change.words.replace("{old}", hole.text).replace("{new}", "\x01" + change.new + "\x01")
        # Where a value is only handed on, as in `return dW`, people mend it at the line that made it.
        # But `dz = da`, which gives it a new name, is just where a factor would have been.
        is_bare = isinstance(self.site.node, ast.Name) and change.kind != "wrong-operand"
        is_renamed = is_bare and isinstance(self.site.target, ast.Name) and change.kind != "shape"
        is_handed_on = (is_bare and not is_renamed) or (is_a_step(self.site.tree) and change.kind == "shape")
        cost = change.cost + 0.3 * is_handed_on - 0.1 * is_renamed + 0.5 * self.site.is_written_into
        return Edit(self.site.statement, text, cost, kind, words)

    def _weighed(self, edit: Edit, value: Array | None) -> Edit | None:
        old, cost = self.old, edit.cost
        assert old is not None
        if value is None or (value.size > 64 * max(old.size, 4096)):
            return None
        if (mark := _print_of(value)) in self.values:
            if self.suspect.runs == 1:
                return None
            cost += 0.7  # it may differ at another visit
        self.values.add(mark)
        match = self.judge.match(value)
        t = best_factor(value.ravel() * 1.0, old.ravel() * 1.0) if value.shape == old.shape else 0
        is_multiple = bool(t) and old.size > 1 and abs(t - 1) > 1e-9 and np.allclose(value, t * old, 1e-10, 0)
        if self.suspect.feeds_the_loss and not (is_multiple and t == -1):
            return None
        if is_multiple and (t < 0 or edit.kind == "derivative"):
            edit = replace(edit, kind="sign" if t < 0 else "scale")
        if value.shape != old.shape and not match and not isinstance(self.site.tree, ast.AugAssign):
            cost += 0.3 if self.judge.has_a_wrong_shape else 1
        if not match:
            return replace(edit, cost=cost + 1.5 * self.suspect.is_cleared)
        is_new = not self.match or match.number != self.match.number or value.shape != old.shape
        is_exact = _is_one(match.factor) and not (self.match and _is_one(self.match.factor))
        cost += 0.25 * bool(self.match and not is_new and _is_one(self.match.factor))
        return replace(edit, cost=cost - 0.1 * is_new - 0.1 * is_exact, is_promising=is_new or is_exact)


def _kind(hole: Hole, change: Change) -> str:
    """The change's own, unless the place where it is made says more."""
    if hole.is_index or change.kind not in ("derivative", "wrong-operand", "missing-path", "sign"):
        return change.kind
    around, operator = (hole.above.text, hole.above.operator) if hole.above else ("", None)
    if added := re.search(r"lacks the \w+ `(.*)`", change.words):
        return (
            "activation"
            if hole.in_a_slope
            and (hole.above or added[1] in hole.text)
            and operator not in (ast.Mult, ast.Div)
            else change.kind
        )
    is_complemented = hole.operator and re.search(
        rf"1(\.0?)? ?- ?{re.escape(hole.site.source(hole.node.right))}\b", around
    )
    if hole.in_a_slope or is_complemented or (change.number == 1 and operator is ast.Sub):
        return "activation"
    if operator not in (ast.Mult, ast.Div) or hole.value is None or hole.value.ndim:
        return change.kind
    is_another_count = hole.value.dtype.kind == "i" and change.new in hole.scope.scalars
    return "scale" if change.kind == "derivative" or is_another_count else change.kind


def _is_one(factor: float) -> bool:
    return abs(factor - 1) < 1e-6


def _print_of(x: Array) -> tuple[Any, ...]:
    """Equal for values that differ only by rounding, most of the time."""
    some = x.ravel()[:: 1 + x.size // 64]
    return x.shape, x.dtype.kind, np.float32(x.sum()).tobytes(), some.astype(np.float32).tobytes()


def _bare(text: str) -> str:
    return re.sub(r"[\s\x02\x03]", "", text)


def _of_the_statement(site: Site) -> Iterator[Edit]:
    statement, tree, text = site.statement, site.tree, site.text
    if not isinstance(tree, ast.Assign | ast.AugAssign):
        return
    target = site.target
    name, gap = site.source(target), slice(site.span(target)[1], site.span(tree.value)[0])
    was = SIGNS.get(type(getattr(tree, "op", None)), "") + "="  # type: ignore[arg-type]
    for sign in ("=", "+=", "-=", "*=", "/=") if not isinstance(target, ast.Tuple) else ():
        kind = {"+=-=": "sign", "-=+=": "sign", "*=/=": "scale", "/=*=": "scale"}.get(
            was + sign, "missing-path"
        )
        words = f"`{name}` is overwritten with `=` where `{sign}` belongs" if was == "=" else None
        new = text[: gap.start] + text[gap].replace(was, sign, 1) + text[gap.stop :]
        if sign != was:
            cost = 0.9 if kind != "missing-path" or "+=" in (was, sign) else 1.1
            yield Edit(statement, new, cost, kind, words or f"`{was}` was written where `{sign}` belongs")
    for a, b in itertools.combinations(getattr(target, "elts", ()), 2):
        (i, j), (k, l) = site.span(a), site.span(b)
        new = text[:i] + text[k:l] + text[j:k] + text[i:j] + text[l:]
        yield Edit(statement, new, 1.3, "wrong-operand", f"`{text[i:j]}` and `{text[k:l]}` change places")
    if columns := re.search(r"\[(?::,\s*)?(\w+)\]$", name):
        new = f"{name[: columns.start()]}[range(len({columns[1]})), {columns[1]}]{text[gap.start :]}"
        yield Edit(
            statement, new, 1.3, "wrong-operand", f"`{name}` picks more than one entry for each example"
        )
    if was == "+=" and isinstance(target, ast.Subscript) and ":" not in name:
        parts = site.source(target.value), held(site.source(target.slice)), site.source(tree.value)
        new = f"np.add.at({', '.join(parts)})"
        yield Edit(
            statement, new, 1.4, "missing-path", "an index that occurs twice gets only one share from `+=`"
        )
    if was != "=" or name in site.source(tree.value) or isinstance(target, ast.Subscript):
        kind = "scale" if was in ("*=", "/=") else "missing-path"
        yield Edit(statement, "pass", 1.35, kind, f"the step `{text}` does not belong")
    if is_a_step(tree):
        yield from _moves(site, target)


def early_returns(program: Program) -> Iterator[Edit]:
    """A `return` that is indented into a loop."""
    for statement in program.statements:
        if isinstance(statement.node, ast.Return) and (
            place := statement.unit.after_loops.get(statement.node)
        ):
            words = f"the `return` is inside the loop at line {place.line}, so that makes only one turn"
            yield Edit(statement, program.text(statement), 0.5, "missing-path", words, moved_to=place)


def _moves(site: Site, target: ast.expr) -> Iterator[Edit]:
    """An update belongs after the last use of the old value."""
    name, statement = site.source(target), site.statement
    root = re.match(r"[\w.]*", name)
    used = re.compile(rf"(?<![\w.]){re.escape(root[0] if root else name)}(?!\w)")
    for place in statement.later()[1:]:
        if used.search(place.text) and not place.text.startswith("return"):
            words = f"`{name}` is changed before line {place.line} has used its old value"
            yield Edit(statement, site.text, 0.75, "wrong-operand", words, moved_to=place)
