"""The report on a turn of training whose loss the person did not give.

What a script calls its loss or its error is often only there to be printed, and many have none. So the usual
losses of its outputs and targets are heard too.
"""

import re
from collections.abc import Container

import numpy as np

from tinygrad_mlp.check import notes
from tinygrad_mlp.check.comparison import SEARCH_SECONDS, examine, in_doubt, unlikeness
from tinygrad_mlp.check.losses import is_plainly_a_loss
from tinygrad_mlp.check.report import Mistake, Report
from tinygrad_mlp.check.spelling import LOSS, as_a_target
from tinygrad_mlp.check.turn import Turn

# The kinds of cause that are a mistake whichever loss was meant. Others may only show that it is another.
_UNDER_ANY_LOSS = {"activation", "axis", "derivative", "scale", "shape", "sign", "transpose", "wrong-operand"}
# The kinds that lead from the gradients of a usual loss to those of a loss that is right as it is written.
_BETWEEN_LOSSES = {"activation", "derivative", "missing-path", "scale", "softmax", "wrong-operand"}
_RARER = 4  # how much nearer than the squared error a cross-entropy has to come
_TO_BEAR_OUT = 3.0  # seconds for a fix of gradients that are right for a usual loss


def on_a_likely_loss(turn: Turn) -> Report:
    """Afterwards, `turn.expression` is the loss that the report is for."""
    first = examine(turn, 0, mending=False)
    # A count of errors has no slope.
    turn.has_its_own_loss &= bool(first) or any(row.auto.any() for row in first.rows)
    if turn.has_its_own_loss and _is_climbed(turn, first) and turn.take(f"-({turn.expression})"):
        first = examine(turn, 0, mending=False)
    if first and turn.has_its_own_loss:
        return examine(turn, SEARCH_SECONDS)
    own, glances = turn.expression, {loss: _glance(turn, loss) for loss in turn.usual_losses}
    nearest = min(glances, key=lambda loss: _distance(glances[loss], "log(" in loss), default="")
    is_right = bool(nearest and glances[nearest])
    if nearest and not turn.has_its_own_loss and (is_right or not first):
        return _on_a_usual_loss(turn, nearest)
    turn.take(own)
    if first.verdict == "fail" and not turn.has_its_own_loss:
        return in_doubt(first, notes.NO_LOSS.format(own))
    report = examine(turn, _TO_BEAR_OUT if is_right else SEARCH_SECONDS)
    is_a_guess = not (report.cause or is_plainly_a_loss(own) or any(x.verdict == "pass" for x in report.rows))
    if is_right or is_a_guess or any(map(_loses_the_targets, report.mistakes)):
        kinds = {"activation"} if notes.DRIFTS in report.notes else _BETWEEN_LOSSES  # as for a perplexity
        report = _unless_borne_out(report, kinds, notes.NOT_OF_THIS_LOSS.format(own))
        if is_right and report.verdict == "inconclusive" and not LOSS.fullmatch(own):  # just an `error`
            return _on_a_usual_loss(turn, nearest)
        report.notes += [notes.RIGHT_FOR.format(nearest)] * (is_right and not report)
    return report


def _is_climbed(turn: Turn, report: Report) -> bool:
    """As a log-likelihood is, which is below 0."""
    along = sum(np.vdot(row.hand, row.auto) for row in report.rows if row.hand.shape == row.shape)
    with turn.borrowed():
        return bool(along < 0 and turn.value() < 0)


def _glance(turn: Turn, loss: str) -> Report:
    """With the step fitted, as a usual loss has no scale; and off weights of 0, where they are all alike."""
    lr, turn.lr = turn.lr, None
    turn.take(loss)
    with turn.starting_from(turn.shifted(turn.written())):
        report, turn.lr = examine(turn, 0, mending=False), lr
    return report


def _distance(report: Report, is_rarer: bool) -> tuple[float, ...]:
    wrong = sum(row.verdict == "fail" for row in report.rows)
    return wrong, not report, round(unlikeness(report), 6) * (_RARER if is_rarer else 1)


def _on_a_usual_loss(turn: Turn, loss: str) -> Report:
    turn.lr = None
    turn.take(loss)
    report = _unless_borne_out(examine(turn, SEARCH_SECONDS), _UNDER_ANY_LOSS, notes.NO_USUAL_LOSS)
    report.notes = [notes.A_USUAL_LOSS, *(note for note in report.notes if note != notes.STEP_FITTED)]
    return report


def _unless_borne_out(report: Report, kinds: Container[str], why: str) -> Report:
    is_borne_out = report.fix and all(_is_a_slip(mistake, kinds) for mistake in report.mistakes)
    return report if report.verdict != "fail" or is_borne_out else in_doubt(report, why)


def _is_a_slip(mistake: Mistake, kinds: Container[str]) -> bool:
    """And no way to another loss, as a fix is that takes an error's sign."""
    is_another_loss = _loses_the_targets(mistake) or "sign(" in f"{mistake.location.source} {mistake.fix}"
    kind = mistake.cause.kind if mistake.cause else ""
    # What a fix takes out may be a penalty, and what it puts in was lost.
    was_lost = kind in ("", "missing-path") and len(mistake.fix or "") >= len(mistake.location.source)
    old, new = (sorted(re.findall(r"\w+", text or "")) for text in (mistake.location.source, mistake.fix))
    return not is_another_loss and (was_lost or kind in kinds or (kind == "other" and old == new))


def _loses_the_targets(mistake: Mistake) -> bool:
    def has_them(text: str | None) -> bool:
        return any(as_a_target(x) > 0 for x in re.findall(r"\w+", text or "") if x not in ("t", "True"))

    return has_them(mistake.location.source) and not has_them(mistake.fix or mistake.partial_fix)
