"""From a suspect to whole edited statements, made while the running code waits there."""

import ast
import itertools
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from tinygrad_mlp.check.mending.judge import Judge
from tinygrad_mlp.check.mending.order import moves
from tinygrad_mlp.check.mending.parentheses import held
from tinygrad_mlp.check.mending.scope import Scope
from tinygrad_mlp.check.mending.screen import Screen
from tinygrad_mlp.check.mending.sites import watched
from tinygrad_mlp.check.mending.statements import Edit
from tinygrad_mlp.check.mending.suspects import Suspect
from tinygrad_mlp.check.pair import Point
from tinygrad_mlp.check.updates import is_a_step
from tinygrad_mlp.usercode.source import Clock, Stop


def candidates(suspect: Suspect, round_: int, judge: Judge, seconds: float, dearest: float) -> list[Edit]:
    """The site's edits of this round that cost less than `dearest`, made while the code waits there."""
    is_first = round_ == 0 == suspect.site.number
    found: dict[str, Edit] = {}

    def screen(scope: Scope, value: Any) -> None:
        with suppress(Stop), Clock.limited(seconds / len(suspect.telling_runs)):
            for edit in Screen(suspect, scope, judge, value).edits(round_, dearest):
                # One by one, so that they are kept when time is up.
                found[edit.text] = min(found.get(edit.text, edit), edit, key=_rank)

    with Clock.limited(1.5 * seconds):
        waiting_at(suspect, judge, screen)
    return [*found.values(), *(moves(suspect.site) if is_first else ())]


def at_the_source(edit: Edit, suspects: list[Suspect]) -> Iterator[Edit]:
    """An edit that makes something of a variable, made where that variable is set."""
    if edit.origin is None or is_a_step(edit.statement.node):
        return
    change, statement = edit.origin[2], edit.statement
    for suspect in [s for s in suspects if s.site.is_value and isinstance(s.site.tree, ast.Assign)]:
        site = suspect.site
        name, old, (start, end) = site.source(site.target), site.source(site.node), site.span(site.node)
        parts = re.split(rf"(?<![\w.]){re.escape(name)}(?!\w)", change.new)
        is_before = site.statement.unit is statement.unit and site.statement.line < statement.line
        is_before &= not (suspect.has_a_forward_value or suspect.feeds_the_loss)
        if is_before and len(parts) == 2 and edit.text.replace(held(change.new), name) == statement.text:
            new = change._replace(new=held(old).join(parts))
            text = site.text[:start] + held(new.new) + site.text[end:]
            yield Edit(site.statement, text, new.cost, new.kind, new.words_for(old), origin=(suspect, 0, new))


def waiting_at(
    suspect: Suspect, judge: Judge, look: Callable[[Scope, Any], None], point: Point | None = None
) -> None:
    """Run the code, and call `look` with the scope and the site's value at each of its telling runs."""
    site, visits, runs = suspect.site, itertools.count(1), suspect.telling_runs
    busy = threading.Lock()  # the site's own function may be called on trial

    def visit(value: Any) -> Any:
        if busy.locked() or (run := next(visits)) not in runs:
            return value
        with busy, Clock.calling(lambda: None):  # a loop in a function on trial is no turn of theirs
            look(Scope(sys._getframe(1), site.statement.unit, judge.pair.program, judge.known), value)
        if run == max(runs):
            raise Stop
        return value

    # Calling the person's functions on trial can raise anything, and other sites are still worth a look.
    with suppress(Stop, Exception), judge.pair.program.changed(watched({site: visit})):
        judge.reading.claims(judge.pair, judge.point if point is None else point)


def _rank(edit: Edit) -> tuple[bool, float]:
    return not edit.is_promising, edit.cost + edit.doubt
