"""Weights that are updated before the backprop has finished with them.

In right code it makes no difference if an update comes later, or is hidden from a reader by a copy. So an
edit of that kind which changes any gradient has found a mistake, whatever else is wrong.
"""

import ast
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial

import numpy as np

from tinygrad_mlp.check.claims import Claim
from tinygrad_mlp.check.mending.holes import SIGNS
from tinygrad_mlp.check.mending.judge import Judge, spoils
from tinygrad_mlp.check.mending.order import moves_past
from tinygrad_mlp.check.mending.parentheses import held
from tinygrad_mlp.check.mending.sites import Site, last_word
from tinygrad_mlp.check.mending.statements import KEPT, Edit, as_a_copy, texts_of
from tinygrad_mlp.check.updates import is_a_step
from tinygrad_mlp.usercode.effects import callee
from tinygrad_mlp.usercode.source import Program, Statement

_PLACES = 12  # that are tried for a copy
_READ_LATE = "`{}` is read after line {} has changed it, where its old value belongs"
_INDEX = r"\[[^\[\]]*\]"
_WEIGHTS = re.compile(rf"([\w.]+)(?:({_INDEX})(\.[\w.]+)?)?")  # `W`, `self.W[i]` or `layers[i].W`


def with_late_updates(judge: Judge, goes_on: Callable[[list[Edit]], bool]) -> list[Edit]:
    """The edits after which nothing reads an updated weight: at each turn, the one that mends most."""
    program, made = judge.pair.program, list[Edit]()
    updates = list(dict.fromkeys([*judge.reading.updates, *_entry_by_entry(judge)]))
    left = sorted(_edits(program, updates), key=lambda edit: edit.cost)
    claims = judge.claims()
    while left and any((marks := judge.marks(claims)).values()):
        tried = {edit: _claims_with(judge, [*made, edit]) for edit in left if goes_on(made)}
        changing = {edit: new for edit, new in tried.items() if new and _differ(new, claims)}
        after = {edit: judge.attempt(partial(judge.marks, new)) for edit, new in changing.items()}
        faults = {edit: sum(new.values()) for edit, new in after.items() if new and not spoils(marks, new)}
        if not faults:
            break
        made.append(best := min(faults, key=faults.__getitem__))
        left, claims = [edit for edit in left if not edit.clashes_with(best)], changing[best]
    return made


def _entry_by_entry(judge: Judge) -> list[Statement]:
    """The updates of weights that are lists, which no assignment is seen to give a value."""
    words = {key for source in judge.reading.sources if source.is_update for key in source.path}
    steps = [statement for statement in judge.pair.program.statements if is_a_step(statement.node)]
    return [statement for statement in steps if last_word(_site_of(statement).target) in words]


def _claims_with(judge: Judge, edits: list[Edit]) -> list[Claim] | None:
    with suppress(SyntaxError), judge.pair.program.editing(texts_of(edits)):
        return judge.attempt(judge.claims) if judge.attempt(judge.truth.has_the_same_loss) else None
    return None


def _differ(new: list[Claim], old: list[Claim]) -> bool:
    """But for a step that is lost, as it is where the copy is handed on in place of the new weights."""
    pairs = [(a.hand, b.hand) for a, b in zip(new, old, strict=True)]
    is_whole = all(a.shape == b.shape and a.any() >= b.any() for a, b in pairs)
    return is_whole and not all(np.array_equal(a, b, equal_nan=True) for a, b in pairs)


def _edits(program: Program, updates: Iterable[Statement]) -> Iterator[Edit]:
    for update in updates:
        if not (word := last_word(_site_of(update).target)):
            continue
        reading = _functions_with(program, lambda s, word=word: word in _words(s.node) and s not in updates)  # type: ignore[misc]
        updating = _functions_with(program, [update].__contains__)
        used = re.compile(rf"(?<![\w])(?:self\.)?({'|'.join(map(re.escape, [word, *reading]))})(?!\w)")
        for alias in [s for s in program.statements if last_word(getattr(s.node, "value", None)) == word]:
            yield from as_a_copy(_site_of(alias), 1.2)
        yield from _into_a_new_array(update)
        yield from _from_its_own_copy(update, word, [s for s in program.statements if s not in updates])
        for statement in [update, *(s for s in program.statements if _calls(s.node, updating))]:
            if not (statement.is_header or isinstance(statement.node, ast.Return)):
                yield from moves_past(statement, statement.text, word, used, 0)
                yield from _from_a_copy(statement, word, reading - updating)


def _into_a_new_array(update: Statement) -> Iterator[Edit]:
    """`w -= step` changes the array wherever else it is held, and `w = w - step` does not."""
    if isinstance(update.node, ast.AugAssign) and (sign := SIGNS.get(type(update.node.op))):
        site = _site_of(update)
        name = site.source(site.target)
        words = f"`{sign}=` changes `{name}` in place, and a later step needs its old value"
        new = f"{name} = {name} {sign} {held(site.source(site.node))}"
        yield Edit(update, new, 1.25, "wrong-operand", words)


def _site_of(statement: Statement) -> Site:
    return Site(statement, statement.text, tree := statement.parsed(), tree.value, 0)


def _functions_with(program: Program, test: Callable[[Statement], bool]) -> set[str]:
    """The names of those that have such a statement, or call one that does."""
    found: set[str] = set()
    while more := {s.unit.name for s in program.statements if test(s) or _calls(s.node, found)} - found:
        found |= more
    return found


def _calls(node: ast.AST, names: set[str]) -> bool:
    return any(isinstance(x, ast.Call) and callee(x) in names for x in ast.walk(node))


def _words(node: ast.AST) -> set[str]:
    return set(map(last_word, ast.walk(node)))


def _from_a_copy(update: Statement, word: str, reading: set[str]) -> Iterator[Edit]:
    """Where an update cannot be moved, the steps after it can read what was worked out before it."""
    simple = [s for s in update.unit.statements if not s.is_header]
    readers = [
        s for s in simple if s is not update and not (is_a_step(s.node) or isinstance(s.node, ast.Assert))
    ]
    words = _READ_LATE.format(word, update.line)
    for before in _before(update)[:_PLACES]:
        for reader in [s for s in readers if s.line > before.line]:
            for new, copy in _with_a_copy(reader, word, reading):
                yield Edit(reader, new, 1.3, "wrong-operand", words, prepared=(before, copy))


def _from_its_own_copy(update: Statement, word: str, others: list[Statement]) -> Iterator[Edit]:
    """A neuron can keep the weights that it had, for the neurons before it to read."""
    if not (owner := re.match(rf"(\w+)\.{re.escape(word)}\b", update.text)):
        return
    theirs, copy = (
        rf"(?<![\w.])(?!{owner[1]}\.)(\w+)\.{re.escape(word)}\b",
        f"{owner[1]}.old_{word} = {owner[0]}.copy()",
    )
    for reader in [s for s in others if not s.is_header and re.search(theirs, s.text)]:
        new, words = re.sub(theirs, rf"\1.old_{word}", reader.text), _READ_LATE.format(word, update.line)
        for before in _before(update)[:4]:
            yield Edit(reader, new, 1.35, "wrong-operand", words, prepared=(before, copy))


def _before(update: Statement) -> list[Statement]:
    """The statements before it in the blocks around it, the nearest first."""
    simple = [s for s in update.unit.statements if not s.is_header]
    return [s for s in simple if s.line < update.line <= s.holder[-1].end_lineno][::-1]


def _with_a_copy(reader: Statement, word: str, reading: set[str]) -> Iterator[tuple[str, str]]:
    """Its new text, and the statement that makes the copy."""
    site, name = _site_of(reader), f"old_{word}"
    for node in ast.walk(site.node):
        text = site.source(node) if isinstance(node, ast.expr) else ""
        if last_word(node) == word and (found := _WEIGHTS.fullmatch(text)):
            root, index, attribute = found.groups("")
            use = rf"(?<![\w.]){re.escape(root)}({_INDEX * bool(index)}){re.escape(attribute)}(?!\w|\.shape)"
            new = re.sub(use, rf"{name}\1", reader.text)
            if index:
                has_numpy = any("np." in statement.text for statement in reader.unit.statements)
                copy = f"np.copy(x{attribute})" if has_numpy else f"x{attribute}.copy()"
                yield new, f"{name} = [{copy} for x in {root}]"
                yield new, f"{name} = {{key: {copy} for key, x in {root}.items()}}"
            else:
                yield new, f"{name} = {root}.copy()"
        elif isinstance(node, ast.ListComp) and word in _words(node):
            yield reader.text.replace(text, name), f"{name} = np.array({text})"
        elif isinstance(node, ast.Call) and callee(node) in reading and text != reader.text:
            yield reader.text.replace(text, KEPT), f"{KEPT} = {text}"
