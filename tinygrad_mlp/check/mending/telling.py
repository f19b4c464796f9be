"""Run the search, and write the line, the fix and the cause into the report."""

import ast
import re
import warnings

from tinygrad_mlp.check import notes
from tinygrad_mlp.check.mending.candidates import waiting_at
from tinygrad_mlp.check.mending.holes import holes
from tinygrad_mlp.check.mending.judge import Judge
from tinygrad_mlp.check.mending.parentheses import tidy
from tinygrad_mlp.check.mending.scope import Scope
from tinygrad_mlp.check.mending.search import Search, Stage
from tinygrad_mlp.check.mending.sites import Site, last_word
from tinygrad_mlp.check.mending.statements import Edit
from tinygrad_mlp.check.report import Cause, Location, Mistake, Report
from tinygrad_mlp.check.truth import Truth
from tinygrad_mlp.check.updates import is_a_step
from tinygrad_mlp.usercode.effects import callee, reaches_outside
from tinygrad_mlp.usercode.source import Statement

# For each kind of edit, the kinds of the tape's stories that may be a deeper way to say the same.
_DEEPER = {
    "activation": ("activation", "softmax", "derivative"),
    "derivative": ("activation", "softmax", "derivative", "loss", "tie", "epsilon"),
    "loss": ("activation", "softmax", "loss", "epsilon"),
    "wrong-operand": ("activation",),
    "missing-path": ("missing-path", "activation", "softmax", "tie", "epsilon"),
    "axis": ("softmax",),
}
_OPENINGS = {
    "activation": "the activation's derivative is wrong: ",
    "axis": "a sum runs over the wrong axis: ",
    "derivative": "a derivative is wrong: ",
    "epsilon": "an epsilon is on one side only: ",
    "loss": "the loss's derivative is wrong: ",
    "missing-path": "a path of the gradient is missing, or does not exist: ",
    "scale": "the gradient is off by a factor: ",
    "shape": "the gradient has the wrong shape: ",
    "sign": "a sign is wrong: ",
    "softmax": "the softmax's gradient is wrong: ",
    "transpose": "a transpose is wrong: ",
    "wrong-operand": "the wrong value is used: ",
}
_OMISSION = re.compile(r"left out|lacks|lost|ignored|was not|did not|only one")


def mend(report: Report, truth: Truth, deadline: float) -> None:
    """`deadline` is on the clock of `time.perf_counter`."""
    program = truth.pair.program
    if not program.functions or report.first_wrong == "loss":
        return
    if outside := [s for s in truth.pair.executed(truth.reading.turns) if reaches_outside(s.node)]:
        report.notes.append(notes.REACHES_OUTSIDE.format(outside[0].line))
        return
    try:
        with warnings.catch_warnings(action="ignore"):  # which would be about our edits
            search = Search(Judge(truth), deadline)
            edits = search.run() if search.first.wrong else None
    except Exception as error:  # their code may fail at another point, and the verdict stands
        report.notes.append(notes.SEARCH_FAILED.format(error))
        return
    if edits:
        _with_a_fix(report, edits)
    else:
        _without_a_fix(report, search.first)


def _with_a_fix(report: Report, edits: list[Edit]) -> None:
    story = report.cause if report.match is not None and report.changes == 1 else None
    is_one_kind = len({edit.kind for edit in edits}) == 1
    by_statement: dict[Statement, list[Edit]] = {}
    for edit in sorted(edits, key=lambda edit: edit.kind == "shape"):  # wrong numbers matter more
        by_statement.setdefault(edit.statement, []).append(edit)
    for own in by_statement.values():
        words = "; and ".join(_sentence(edit) for edit in own) + "."
        cause = Cause(own[0].kind, words)
        if story and is_one_kind and len(own) == 1 and not (own[0].moved_to or own[0].returned):
            cause = _deeper(cause, story, own[0], len(edits) == 1)
        if cause.text == words and not words.startswith(("the activation", "the softmax", "only the")):
            cause = Cause(cause.kind, _OPENINGS.get(cause.kind, "") + words)
        location, fix = _shown(own[-1])
        report.mistakes.append(Mistake(location, fix, cause))
    report.cause, report.match = report.mistakes[0].cause, None
    report.notes = [note for note in report.notes if not notes.is_a_guess(note)]


def _deeper(cause: Cause, story: Cause, edit: Edit, is_alone: bool) -> Cause:
    """The tape's story, if the edit bears it out. Several can give the same numbers, and the code decides."""
    if "result is multiplied by" in story.text:  # their 1/m may only stand elsewhere
        return cause
    if "was updated" in story.text and is_alone:  # the edit only takes the update back
        return story
    shrinks = len(tidy(edit.text)) < len(edit.statement.text)
    if story.kind in _DEEPER.get(cause.kind, ()) and not (shrinks and _OMISSION.search(story.text)):
        return story if is_alone else Cause(story.kind, cause.text)
    return cause


def _sentence(edit: Edit) -> str:
    words = re.sub("\x01(.*?)\x01", lambda new: tidy(new[1]), edit.words, flags=re.DOTALL)
    return re.sub(r"(?<=\() ", "", re.sub(r"\s+", " ", words))


def _shown(edit: Edit) -> tuple[Location, str]:
    statement, other = edit.statement, edit.returned or edit.moved_to
    if other is None:
        return _location(statement), statement.shown(tidy(edit.text))
    first, last = statement.node, other.node
    if last.lineno < first.lineno:  # out of the loop that starts there
        fix = statement.shown()
        source = " " * (first.col_offset - last.col_offset) + fix
        return Location(statement.unit.file, statement.line, source, last.col_offset), fix
    lines = [line.rstrip() for line in statement.unit.lines[first.lineno - 1 : last.end_lineno]]
    if edit.returned:
        indent, texts = lines[0][: first.col_offset], edit.texts
        mended = [texts[statement], *lines[: last.lineno - first.lineno], indent + texts[other]]
    else:
        count = first.end_lineno - first.lineno + 1
        mended = [*lines[count:], *lines[:count]]
    location = Location(statement.unit.file, statement.line, "\n".join(lines).strip(), first.col_offset)
    return location, "\n".join(mended).strip()


def _location(statement: Statement) -> Location:
    line = statement.unit.lines[statement.line - 1]
    return Location(statement.unit.file, statement.line, statement.shown(), len(line) - len(line.lstrip()))


def _without_a_fix(report: Report, stage: Stage) -> None:
    # An involved story can match the numbers and not be so. Had it been, an edit would have borne it out.
    story = report.cause if report.match is not None else None
    is_involved = story and (
        report.changes > 1 or story.kind == "wrong-operand" or "multiplied by" in story.text
    )
    if is_involved and any(_computes(suspect.site) for suspect in stage.suspects):
        report.cause, report.match, report.right = None, None, None
    if (statement := _the_one_left(stage)) is not None:
        report.mistakes.append(Mistake(_location(statement), None, report.cause))


def _the_one_left(stage: Stage) -> Statement | None:
    """The one statement that feeds just the wrong gradients, and makes a wrong value out of right ones."""
    exact = [s for s in stage.suspects if s.feeds == stage.wrong and not s.feeds_the_loss]
    last_cleared = max((i for i, suspect in enumerate(exact) if suspect.is_cleared), default=-1)
    computing = [s for s in exact[last_cleared + 1 :] if _computes(s.site)]
    computing = [s for s in computing if not is_a_step(s.site.tree) or s is computing[0]]
    if len({s.site.statement for s in computing}) != 1:
        return None
    are_right: list[bool] = []

    def look(scope: Scope, value: object) -> None:
        known, inputs = scope.known, [h.value for h in holes(computing[0].site, scope) if last_word(h.node)]
        arrays = [x for x in inputs if x is not None and x.size > 1]
        matches = [(known.gradients.match(x), known.is_a_value(x)) for x in arrays]
        are_right.append(
            bool(arrays) and all(is_a_value or (x and not x.is_a_share) for x, is_a_value in matches)
        )

    waiting_at(computing[0], stage.judge, look)
    return computing[0].site.statement if any(are_right[:1]) else None


def _is_blank(node: ast.expr) -> bool:
    is_fresh = isinstance(node, ast.Call) and callee(node).startswith(("zeros", "empty", "copy", "len"))
    return is_fresh or isinstance(node, ast.Constant)


def _computes(site: Site) -> bool:
    has_arithmetic = any(isinstance(part, ast.BinOp | ast.Call) for part in ast.walk(site.node))
    return isinstance(site.tree, ast.AugAssign) or (has_arithmetic and not _is_blank(site.node))
