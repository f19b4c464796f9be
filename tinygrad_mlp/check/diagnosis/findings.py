"""Run the search on each form of the tape, and write what it found into the report."""

import itertools
from collections.abc import Iterator

import numpy as np

from tinygrad_mlp.check.backward import Backward
from tinygrad_mlp.check.by_tape import ByTape
from tinygrad_mlp.check.claims import Claim
from tinygrad_mlp.check.diagnosis.curves import with_curves
from tinygrad_mlp.check.diagnosis.evidence import Evidence
from tinygrad_mlp.check.diagnosis.names import Names
from tinygrad_mlp.check.diagnosis.remedy import right_line
from tinygrad_mlp.check.diagnosis.search import Change, Search
from tinygrad_mlp.check.diagnosis.wording import story
from tinygrad_mlp.check.report import Cause, Report, listed
from tinygrad_mlp.check.rounding import HARMLESS_ERROR, largest, without_guards
from tinygrad_mlp.check.verdicts import Reference
from tinygrad_mlp.explain.steps import in_steps

_LARGEST_GUARD = 1e-3
_LOST_DIGITS = 1e-10


def diagnose(
    report: Report, claims: list[Claim], reference: Reference, tape: ByTape | None, seconds: float
) -> None:
    """Fill in the cause, the right formula and what follows from what. `claims` go with the report's rows."""
    suspects = [row for row in report.rows if row.verdict != "pass" and np.isfinite(row.auto).any()]
    if not suspects or not seconds:
        return
    evidence = Evidence(claims, reference, seconds)
    tape = tape and _without_idle_guards(tape, evidence)
    names = Names(tape.backward) if tape else None
    failed, changes = [], []
    for search in _searches(evidence, reference, tape):
        if search.run() and search.changes:
            changes = search.changes
            break
        failed.append(search)
    if excuse := _excuse(changes, max(row.error or np.inf for row in suspects), names):
        report.notes.append(f"Too slight to count: {excuse}")
        for row in suspects:
            row.verdict, row.wrong = "pass", np.zeros(row.shape, bool)
        return
    if changes:
        _with_a_cause(report, changes, evidence.error(search.results), names)
        for row in suspects:
            row.verdict, row.remark = "fail", row.remark if row.verdict == "fail" else ""
    else:
        _without_a_cause(report, evidence, failed, names)
    if wrong := [claim for claim, row in zip(claims, report.rows, strict=True) if row.verdict == "fail"]:
        _mark_followers(report, wrong, changes, tape)
        report.right = right_line(names, wrong[0], changes[0]) if names and report.match is not None else None


def _without_idle_guards(tape: ByTape, evidence: Evidence) -> ByTape:
    """An epsilon or a clip that moves no gradient would only clutter the cause and the right formula."""
    if bare := without_guards(tape.literal, _LARGEST_GUARD):
        guarded, plain = tape.backward.gradients({}), Backward(in_steps(bare), tape.given).gradients({})
        effects = {name: plain[name] - g for name, g in guarded.items()}
        if all(np.isfinite(x).all() and largest(x) <= evidence.allowed[n] / 2 for n, x in effects.items()):
            return ByTape(bare, tape.given, tape.reference.precision)
    return tape


def _excuse(changes: list[Change], error: float, names: Names | None) -> str | None:
    """Why a difference is no mistake, if it is none."""
    if changes:
        harmless = error <= HARMLESS_ERROR / 10 and all(change.kind == "epsilon" for change in changes)
        return story(changes, names) if harmless else None
    if error <= _LOST_DIGITS:
        return (
            f"a difference of {error:.0e}, which no known mistake explains. The formula may lose some digits."
        )
    return None


def _searches(evidence: Evidence, reference: Reference, tape: ByTape | None) -> Iterator[Search]:
    """The tape in the largest steps first, since that is how people differentiate; op by op last."""
    if tape is None:
        yield Search(evidence, None, {}, reference.auto)
        return
    claims, unguarded = evidence.claims, []
    if bare := without_guards(tape.literal, _LARGEST_GUARD):
        search = Search(evidence, Backward(in_steps(bare), claims), {}, {})
        mended = [claim for claim in evidence.unexplained(reference.auto) if claim not in search.wrong]
        text = "the small epsilon that the forward adds, or clips to, was ignored"
        search.changes += [Change("epsilon", text, mends=mended)] if mended else []
        unguarded.append(search)
    yield from (search for search in unguarded if not search.wrong)
    if folded := with_curves(tape.backward.run):
        yield Search(evidence, Backward(folded, claims), {}, {})
    for slopes in [tape.slopes, *itertools.islice(tape.kinks.usual(), 4 if tape.kinks.count else 0)]:
        yield Search(evidence, tape.backward, slopes, {})
    yield from unguarded
    if len(tape.literal.nodes) > len(tape.backward.nodes):
        yield Search(evidence, Backward(tape.literal, claims), {}, {})


def _with_a_cause(report: Report, changes: list[Change], match: float, names: Names | None) -> None:
    first = changes[0]
    if first.rivals and not first.mends[0].hand.any():
        stories = " Or ".join(story([change], names) for change in (first, *first.rivals))
        report.notes.append(f"{first.mends[0].label} is all zeros, which several mistakes give: {stories}")
        return
    report.cause = Cause(first.kind, story(changes, names))
    report.match, report.changes = match, len({change.text for change in changes})
    if first.rivals:
        stories = " Or ".join(story([change], names) for change in first.rivals)
        report.notes.append(f"One number fits several mistakes. It could also be that {stories}")


def _without_a_cause(report: Report, evidence: Evidence, failed: list[Search], names: Names | None) -> None:
    first = next((row for row in report.rows if row.verdict == "fail"), None)
    if first is not None and first.hand.shape != first.shape:  # seen, not inferred
        report.cause = Cause("shape", f"{first.name} has shape {first.hand.shape} in place of {first.shape}.")
    nearest = min(failed, key=lambda search: len(search.wrong))
    if found := [change for change in nearest.changes if change.mends]:
        left = listed([claim.label for claim in nearest.wrong])
        report.notes.append(
            f"This would explain {found[0].mends[0].label}, but not {left}: {story(found, names)}"
        )
    if evidence.seconds <= 0:
        report.notes.append("The search for a cause reached its limit. Try a smaller network or batch.")


def _mark_followers(report: Report, wrong: list[Claim], changes: list[Change], tape: ByTape | None) -> None:
    """A wrong gradient follows from one that it is computed from, or that the same change mends."""
    source = {claim.label: change.mends[0].label for change in changes for claim in change.mends[1:]}
    for claim in wrong:
        if tape and claim.intermediate and claim.label not in source:
            behind = tape.backward.before([tape.backward.node_of[claim.name]])
            later = wrong[wrong.index(claim) + 1 :]
            source |= {c.label: claim.label for c in later if tape.backward.node_of[c.name] in behind}
    for row in report.rows:
        row.follows = source.get(row.name) if row.verdict == "fail" else None
