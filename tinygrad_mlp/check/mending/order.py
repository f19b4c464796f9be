"""Edits of when a statement runs: moved down its block, into a loop or out of one."""

import ast
import itertools
import re
from collections.abc import Iterator

from tinygrad_mlp.check.mending.sites import Site
from tinygrad_mlp.check.mending.statements import Edit
from tinygrad_mlp.check.updates import is_a_step
from tinygrad_mlp.usercode.source import Program, Statement


def out_of_their_loops(program: Program) -> Iterator[Edit]:
    """A `return`, a division or an update that is indented into a loop."""
    after_loops = {end.holder[end.key - 1]: after for end, after in _ends_of_loops(program)}
    for statement in program.statements:
        if (place := after_loops.get(statement.node)) is None:
            continue
        text, inside = program.text(statement), f"is inside the loop at line {place.line}, so"
        if isinstance(statement.node, ast.Return):
            words = f"the `return` {inside} that makes only one turn"
            yield Edit(statement, text, 0.5, "missing-path", words, moved_to=place)
        elif is_a_step(statement.node) or re.match(r"(.+?) *= *\1 */", text):
            kind = "scale" if re.search(r"[*/]=|= *[\w.]+ */", text) else "other"
            yield Edit(
                statement, text, 1.2, kind, f"`{text}` {inside} it is done at every turn", moved_to=place
            )


def into_their_loops(program: Program) -> Iterator[Edit]:
    """Steps that follow a loop and use its variables, so that only its last turn counts."""
    for end, after in _ends_of_loops(program):
        loop, steps = after.holder[after.key - 1], _steps_after(after)
        variables = assigned_in(loop)
        for count, step in enumerate(steps, 1):
            if variables.isdisjoint(re.findall(r"\w+", step.text)):
                break
            words = f"`{steps[0].text}` stands after the loop at line {loop.lineno}, so it is done only once"
            along = tuple(steps[1:count])
            yield Edit(steps[0], steps[0].text, 1.2, "missing-path", words, moved_to=end, along=along)


def _ends_of_loops(program: Program) -> list[tuple[Statement, Statement]]:
    return [places for unit in program.functions for places in unit.ends_of_loops]


def _steps_after(place: Statement) -> list[Statement]:
    """The updates that come next in its block, with nothing between them."""
    later = {s.key: s for s in place.unit.statements if s.holder is place.holder and is_a_step(s.node)}
    keys = itertools.count(place.key + 1, 2)
    return [later[key] for key in itertools.takewhile(later.__contains__, keys)]


def moves(site: Site) -> Iterator[Edit]:
    """An update, or any new value for a variable, belongs after the last use of the old one."""
    if site.target is not None and (is_a_step(site.tree) or _is_given_a_new_value(site)):
        name = site.source(site.target)
        root = re.escape(re.split(r"[^\w.]", name)[0] or name)
        used = re.compile(rf"(?<![\w.]){root}(?!\w)")
        yield from moves_past(site.statement, site.text, name, used, 0.5 * (not is_a_step(site.tree)))


def moves_past(
    statement: Statement, text: str, name: str, used: re.Pattern[str], dearer: float
) -> Iterator[Edit]:
    """The statement, which changes `name`, below each later one of its block in which that is `used`."""
    # One update may take several statements, as `w[0] -= ...` and then `w[1] -= ...`.
    along = tuple(itertools.takewhile(lambda s: used.match(s.text), _steps_after(statement.later()[0])))
    read = {x.id for x in ast.walk(statement.node) if isinstance(x, ast.Name) and not used.match(x.id)}
    for place in statement.later()[1:]:
        if is_a_step(statement.node) and not read.isdisjoint(assigned_in(place.holder[place.key - 1])):
            return  # further down it would be another step
        words = f"`{name}` is changed before line {place.line} has used its old value"
        if used.search(place.text) and place.text.startswith("return"):
            last = [
                s for s in statement.unit.statements if s.holder is place.holder and s.key == place.key - 1
            ]
            yield from (Edit(statement, text, 0.9 + dearer, "wrong-operand", words, returned=s) for s in last)
        elif used.search(place.text):
            yield Edit(statement, text, 0.75 + dearer, "wrong-operand", words, moved_to=place)
            if along and along[-1].key < place.key - 1:
                yield Edit(statement, text, 0.9, "wrong-operand", words, moved_to=place, along=along)


def _is_given_a_new_value(site: Site) -> bool:
    """Whether its variable had one before: in its own formula, or from an earlier line."""
    name, line = getattr(site.target, "id", None), site.statement.line
    uses = [x for x in site.statement.unit.nodes if isinstance(x, ast.Name) and x.id == name]
    return sum(x.lineno <= line for x in uses) > 1


def assigned_in(node: ast.AST) -> set[str]:
    return {x.id for x in ast.walk(node) if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)}
