"""Run the search, and write the line, the fix and the cause into the report."""

import ast
import re
from collections.abc import Iterable
from dataclasses import replace

from tinygrad_mlp.check import notes
from tinygrad_mlp.check.mending.causes import causes
from tinygrad_mlp.check.mending.judge import Judge
from tinygrad_mlp.check.mending.parentheses import tidy
from tinygrad_mlp.check.mending.scope import ACTIVATION
from tinygrad_mlp.check.mending.search import Search, Stage
from tinygrad_mlp.check.mending.sites import Site
from tinygrad_mlp.check.mending.statements import Edit
from tinygrad_mlp.check.report import Cause, Location, Mistake, Report
from tinygrad_mlp.check.truth import Truth
from tinygrad_mlp.usercode.effects import callee, reaches_outside
from tinygrad_mlp.usercode.source import Program, Statement

# The kinds of story that say what the numbers are, or that hardly any other mistake gives.
_OF_THE_NUMBERS = ("scale", "sign", "shape", "axis", "softmax", "tie", "epsilon")
_FOR_A_STORY = 0.1  # seconds


def mend(report: Report, truth: Truth, deadline: float) -> None:
    """`deadline` is on the clock of `time.perf_counter`."""
    program = truth.pair.program
    if not program.functions or report.first_wrong == "loss":
        return
    if outside := [s for s in truth.pair.executed(truth.reading.turns) if reaches_outside(s.node)]:
        report.notes.append(notes.REACHES_OUTSIDE.format(outside[0].line))
        return
    try:
        search = Search(Judge(truth), deadline)
        is_flat = search.judge.zero_gradients >= search.first.marks.keys()  # then any way to 0 passes
        fixes = search.run() if search.first.wrong and not is_flat else []
        story = report.cause if report.match is not None and report.changes == 1 else None
        told = [_one_after_another(causes(search.judge, edits, story)) for edits in fixes]
        gain = None if told else search.gains.to_tell()
        some = [] if told else list(gain.edits) if gain else search.late[:1]
        certain = _one_after_another(causes(search.judge, some, None))
    except Exception as error:  # their code may fail at another point, and the verdict stands
        report.notes.append(notes.SEARCH_FAILED.format(error))
        return
    if told:
        report.mistakes, *report.alternatives = told
        report.cause, report.match = report.mistakes[0].cause, None
        report.notes = [note for note in report.notes if not notes.is_a_guess(note)]
        report.notes += [notes.LEANS] * fixes[0][-1].leans + _on_the_callers(fixes[0][0], report, program)
    elif certain:
        report.mistakes = [replace(mistake, fix=None, partial_fix=mistake.fix) for mistake in certain]
        report.cause, report.match, report.right = report.mistakes[0].cause, None, None
        report.mended = [claim.label for claim in truth.claims if gain and claim.name in gain.mended]
        report.notes = [note for note in report.notes if not notes.is_a_guess(note)]
    else:
        _without_a_fix(report, search.first)


def _on_the_callers(edit: Edit, report: Report, program: Program) -> list[str]:
    """A slope's function and its calls may disagree on whether it takes the input or the output."""
    name = edit.statement.unit.name
    calls = [(s.line, x) for s in program.statements for x in ast.walk(s.node) if isinstance(x, ast.Call)]
    lines = sorted({line for line, x in calls if callee(x) == name})
    is_a_mismatch = report.cause and re.search("at its output|with its input", report.cause.text)
    is_of_the_slope = ACTIVATION.search(name) and not report.alternatives
    return [notes.on_callers(name, lines)] if lines and is_a_mismatch and is_of_the_slope else []


def _one_after_another(explained: Iterable[tuple[Edit, Cause]]) -> list[Mistake]:
    """A statement is moved last, past lines as the other fixes have left them."""
    told = sorted(explained, key=lambda pair: pair[1].kind == "shape")  # wrong numbers matter more
    every = [edit for edit, _ in told]
    found: list[Mistake] = []
    for edit, cause in sorted(told, key=lambda pair: bool(_passed_by(pair[0], every))):
        location, fix = _shown(edit)
        for inner, mended in map(_shown, _passed_by(edit, every)):
            location = replace(location, source=location.source.replace(inner.source, mended, 1))
            fix = fix.replace(inner.source, mended, 1)
        found += [Mistake(location, fix, cause), *(x for x in _prepared(edit) if x not in found)]
    return found


def _passed_by(edit: Edit, every: list[Edit]) -> list[Edit]:
    beside = [x for x in every if x is not edit and x.statement.unit is edit.statement.unit]
    return [x for x in beside if x.statement.line in edit.lines[1:]]


def _shown(edit: Edit) -> tuple[Location, str]:
    statement, other = edit.statement, edit.returned or edit.moved_to
    if other is None:
        return _location(statement), statement.shown(tidy(edit.text))
    first, last = statement.node, other.node
    if last.col_offset > first.col_offset and last.lineno < first.lineno:  # into the loop that ends there
        lines = statement.unit.lines[first.lineno - 1 : [statement, *edit.along][-1].node.end_lineno]
        more = statement.unit.lines[last.lineno - 1][first.col_offset : last.col_offset]
        source = "".join(lines).strip()
        return replace(_location(statement), source=source), more + source.replace("\n", f"\n{more}")
    if last.lineno < first.lineno:  # out of the loop that starts there
        fix = statement.shown()
        source = " " * (first.col_offset - last.col_offset) + fix
        return Location(statement.unit.file, statement.line, source, last.col_offset), fix
    lines = [line.rstrip() for line in statement.unit.lines[first.lineno - 1 : last.end_lineno]]
    if edit.returned:
        indent, texts = lines[0][: first.col_offset], edit.texts
        mended = [texts[statement], *lines[: last.lineno - first.lineno], indent + texts[other]]
    else:
        count = [statement, *edit.along][-1].node.end_lineno - first.lineno + 1
        mended = [*lines[count:], *lines[:count]]
    location = Location(statement.unit.file, statement.line, "\n".join(lines).strip(), first.col_offset)
    return location, "\n".join(mended).strip()


def _prepared(edit: Edit) -> list[Mistake]:
    """The new statement that the edit needs, as a change with no cause of its own."""
    if edit.prepared is None:
        return []
    location = _location(edit.prepared[0])
    return [Mistake(location, f"{location.source}\n{' ' * location.column}{edit.prepared[1]}", None)]


def _location(statement: Statement) -> Location:
    line = statement.unit.lines[statement.line - 1]
    return Location(statement.unit.file, statement.line, statement.shown(), len(line) - len(line.lstrip()))


def _without_a_fix(report: Report, stage: Stage) -> None:
    """A story can give their numbers and not be so. Had it been, an edit would have borne it out."""
    story = report.cause if report.match is not None else None
    is_a_fact = (
        story
        and (story.kind in _OF_THE_NUMBERS or "was updated" in story.text)
        and report.changes == 1
        and not re.search(r"multipli\w+ by|the share of", story.text)
        and _fits_other_examples(story, stage.judge)
    )
    if story and not is_a_fact and any(_computes(suspect.site) for suspect in stage.suspects):
        report.cause, report.match, report.right = None, None, None
        report.notes.append(notes.NOT_BORNE_OUT.format(story.text))


def _fits_other_examples(story: Cause, judge: Judge) -> bool:
    """For a target of 0, an error that leaves the target out is right, or has the wrong sign."""
    if not judge.pair.examples:
        return True
    other = judge.attempt(lambda: judge.truths[0].report(judge.truths[0].claims, _FOR_A_STORY).cause)
    return other is not None and other.kind == story.kind


def _is_blank(node: ast.expr) -> bool:
    is_fresh = isinstance(node, ast.Call) and callee(node).startswith(("zeros", "empty", "copy", "len"))
    return is_fresh or isinstance(node, ast.Constant)


def _computes(site: Site) -> bool:
    has_arithmetic = any(isinstance(part, ast.BinOp | ast.Call) for part in ast.walk(site.node))
    return isinstance(site.tree, ast.AugAssign) or (has_arithmetic and not _is_blank(site.node))
