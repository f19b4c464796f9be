"""`compare`: hand against auto."""

import math
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from tinygrad_mlp.check import notes
from tinygrad_mlp.check.adaptive import ROOT, averaged, without_roots
from tinygrad_mlp.check.blind_spots import second_looks
from tinygrad_mlp.check.calls import Function
from tinygrad_mlp.check.claims import Claim
from tinygrad_mlp.check.mending import mend
from tinygrad_mlp.check.pair import Pair, as_numbers, in_float64, precision_of
from tinygrad_mlp.check.points import drift, elsewhere, is_on_a_part
from tinygrad_mlp.check.reading import Reader, Reading, is_the_same_row, parameters_left
from tinygrad_mlp.check.report import Cause, Mistake, Report, Row, listed
from tinygrad_mlp.check.rounding import largest
from tinygrad_mlp.check.standard import StandardLoss
from tinygrad_mlp.check.truth import Truth, unjudged
from tinygrad_mlp.check.untrained import why_not_all
from tinygrad_mlp.usercode.state import at

SEARCH_SECONDS = 9.0
_FOR_A_SUM = 1.0  # seconds to see whether a step on a part of the data was meant to add up all of it
_SLIGHT = 1e-6  # a relative difference that is called a mistake only if an edit mends it
_UNRELATED = 0.6  # an unlikeness at which a guess may be what is wrong
_SHARE_OF_THE_TAPE = 0.06  # of those seconds, where there is code to edit as well

Finding = tuple[Report, Truth | None]


def compare(
    loss: Function | tuple[Function | str, ...],
    hand: Function | tuple[Function, ...],
    *args: Any,
    lr: float | None = None,
    **named: Any,
) -> Report:
    """Check the backprop in `hand` against `loss`. If it is wrong, find the line, the cause and a fix.

    They may be functions or methods, one function that does both, or tuples of steps that run in order, as
    `(forward, loss_of_the_output)`. The last step of a loss may be "mse", "cross_entropy" or
    "binary_cross_entropy". `hand` may return its gradients, store them, or only update the weights; `lr` is
    then the step that it takes. The weights may be among the arguments, or held by objects, closures or
    globals. All of that is as it was afterwards.

    >>> def loss(z):
    ...     return np.sum(np.tanh(z))
    >>> def hand(z):
    ...     a = np.tanh(z)
    ...     return 1 - z**2
    >>> report = compare(loss, hand, np.array([0.5, -1.0, 2.0]))
    >>> report.verdict, report.cause.kind, report.fix
    ('fail', 'activation', 'return 1 - a**2')
    """
    steps: list[Any] = list(loss) if isinstance(loss, tuple) else [loss]
    if len(steps) > 1 and isinstance(steps[-1], str):
        steps[-1] = StandardLoss(steps[-1])
        loss = tuple(steps)
    if not (
        steps and hand != () and all(map(callable, [*steps, *(hand if isinstance(hand, tuple) else [hand])]))
    ):
        raise TypeError("compare takes two functions and then their arguments: compare(loss, hand, W, X, y).")
    return examine(Pair(loss, hand, args, checked_rate(lr), named), SEARCH_SECONDS)


def checked_rate(lr: float | None) -> float | None:
    if lr is not None and not 0 < lr < math.inf:
        raise ValueError(f"lr is the size of the step that your code takes, a number above 0. Got {lr}.")
    return lr


def examine(pair: Pair, seconds: float, mending: bool = True) -> Report:
    """The report on `pair`, with about `seconds` allowed in the search for a cause and a fix."""
    deadline = time.perf_counter() + seconds if mending else None
    with pair.borrowed():
        pair.choose_lists_or_arrays()
        pair.let_it_build()
        if pair.lr is not None:
            pair.shares, unknown = averaged(pair.program, _steps(pair), pair.lr)
            pair.rescaled = unknown, notes.AVERAGED
        report = _with_second_looks(pair, seconds, deadline)
        if pair.steps.error and not (report or (report.fix and unlikeness(report) < _UNRELATED)):
            raise pair.steps.error  # the values that it could run on were not the ones that it wants
        if notes.ADAPTIVE not in report.notes:
            return report
        plain, names = without_roots(pair.program, _steps(pair))
        pair.rescaled = names, notes.WITHOUT_ROOTS
        with pair.program.editing(plain):
            second = _with_second_looks(pair, seconds, deadline)
        # It is not their update any more, so only a fix of something else shows that the mistake is theirs.
        second.alternatives = list(filter(_spare_the_roots, second.alternatives))
        return second if second or (second.fix and _spare_the_roots(second.mistakes)) else report


def _spare_the_roots(mistakes: list[Mistake]) -> bool:
    return not any(ROOT.search(mistake.location.source) for mistake in mistakes)


def _with_second_looks(pair: Pair, seconds: float, deadline: float | None) -> Report:
    """A difference that shows only away from the person's own point is a mistake if a fix bears it out."""
    report = _judged(pair, seconds, deadline)
    if not (report and seconds and deadline and pair.program.functions):
        return report
    for point, said, cause in second_looks(pair, report):
        with suppress(Exception), pair.starting_from(point):  # the code may need its zeros
            beside = _judged(pair, seconds, deadline)
            is_clipped = beside.cause is not None and beside.cause.kind == "clipping"  # as it is meant to be
            if beside.verdict == "fail" and not is_clipped:
                wrong = listed([row.name for row in beside.rows if row.verdict == "fail"])
                if not beside.fix and cause:
                    beside = Report(beside.rows, beside.method, cause=cause)
                elif not beside.fix:
                    beside = in_doubt(beside, notes.UNMENDED.format(wrong))
                beside.notes += said
                return beside
            if beside and not any(note.endswith(notes.ZERO_GRADIENT) for note in beside.notes):
                report.notes = [note for note in report.notes if not note.endswith(notes.ZERO_GRADIENT)]
    return report


def in_doubt(failed: Report, why: str) -> Report:
    rows = [replace(row, verdict="inconclusive") if row.verdict == "fail" else row for row in failed.rows]
    return Report(rows, failed.method, notes=[why])


def _steps(pair: Pair) -> Callable[[], list[Claim]]:
    """What gives the steps of the code as it then stands. The code is read only once that is called."""

    @cache
    def updates() -> Reading:
        reading = next(Reader(pair).readings())[0]
        return replace(reading, sources=[source for source in reading.sources if source.is_update])

    return lambda: updates().claims(pair)


def _judged(pair: Pair, seconds: float, deadline: float | None) -> Report:
    """Without a deadline, no edits are tried."""
    on_the_tape = seconds * (_SHARE_OF_THE_TAPE if pair.program.functions and deadline else 1)
    report, truth = _with_the_best_guesses(pair, on_the_tape)
    if truth is not None and report and (share := _drift(truth)):
        rows = [replace(row, verdict="fail", error=share, remark=notes.OFF_TOGETHER) for row in report.rows]
        report = Report(rows, report.method, notes=[notes.DRIFTS], unchecked=report.unchecked)
        if seconds and deadline:
            mend(report, truth, deadline)
        return report if report.fix else in_doubt(report, notes.DRIFTS)
    if truth is None or report.verdict != "fail":
        return report
    # Any other fix than a `+=` may only turn a step on a mini-batch into one on all the data.
    is_a_batch = truth.reading.turns is not None and is_on_a_part(truth)
    if seconds and deadline:
        now = time.perf_counter()
        mend(report, truth, now + _FOR_A_SUM if is_a_batch else max(deadline, now + seconds / 2))
    if report.fix and (not is_a_batch or _adds_up(report.mistakes[0])):
        return report
    if truth.reading.turns is not None:
        return unjudged(truth.claims, notes.SEVERAL_STEPS)
    is_slight = max(row.error for row in report.rows) < _SLIGHT
    if is_slight and deadline and truth.pair.program.functions:
        return unjudged(truth.claims, notes.SLIGHT.format(max(row.error for row in report.rows)))
    misfits = sum(row.hand.size != row.auto.size for row in report.rows)
    if truth.reading.is_a_guess and misfits > (truth.reading.is_literal or len(report.rows) > 1):
        return unjudged(truth.claims, notes.WHOSE)
    if (guesses := _guesses(pair, truth.reading)) and not report.cause and unlikeness(report) > _UNRELATED:
        return unjudged(truth.claims, notes.on_a_misreading(guesses))
    return report


def _adds_up(mistake: Mistake) -> bool:
    return "+=" in (mistake.fix or "") and "+=" not in mistake.location.source


def _drift(truth: Truth) -> float:
    with suppress(Exception):  # the code may not run at another point
        if truth.reading.fits_the_step(truth.pair) and (other := elsewhere(truth, {})):
            return drift([truth, other]) if other.report(other.claims, 0) else 0
    return 0


def _guesses(pair: Pair, reading: Reading) -> list[str]:
    return pair.steps.guesses * (len(pair.losses + pair.hands) > 2) + reading.guesses


def _with_the_best_guesses(pair: Pair, seconds: float) -> Finding:
    """Where a parameter's name did not say what it wants, the numbers do: another value is kept if it
    brings the gradients much nearer."""
    best = _at_every_precision(pair, seconds)
    for plan, name, offer in pair.steps.other_guesses():
        if best[0]:
            break
        kept, plan[name] = plan[name], offer
        with suppress(Exception):  # it cannot run on that
            other = _at_every_precision(pair, seconds)
            if other[0] or unlikeness(other[0]) < unlikeness(best[0]) / 2 - _SLIGHT:
                best, kept = other, offer
        plan[name] = kept
    return best


def unlikeness(report: Report) -> float:
    """From 0 if each gradient is a multiple of the true one, to 1 if none has anything to do with it."""

    def of(row: Row) -> float:
        hand, auto = np.ravel(row.hand), np.ravel(row.auto)
        size = np.linalg.norm(hand) * np.linalg.norm(auto)
        cosine = hand @ auto / size if hand.size == auto.size and 0 < size < math.inf else 0
        return 0 if row.verdict == "pass" else 1 - abs(float(cosine))

    return float(np.mean(list(map(of, report.rows)) or 1))


def _at_every_precision(pair: Pair, seconds: float) -> Finding:
    coarse = _best_finding(pair, seconds)
    if coarse[1] is None or precision_of(map(pair.start, coarse[1].reading.quantities.parameters)).bits == 64:
        return coarse
    before = dict(pair.base)
    try:
        pair.base = {
            n: in_float64(pair.start(n)) for n in pair.entries if precision_of([pair.start(n)]).bits < 64
        }
        pair.base = before | pair.base
        sharp = _best_finding(pair, seconds)
        if _is_sharper(coarse[0], sharp[0]):
            sharp[0].notes.append(notes.IN_FLOAT64)
            return sharp
    except Exception:  # code that insists on its own dtype
        pass
    pair.base = before
    return coarse


def _best_finding(pair: Pair, seconds: float) -> Finding:
    """The first reading that passes, or else the one by which least is wrong."""
    best = []
    for readings in Reader(pair).readings():
        found = []
        for reading in readings:
            found.append(_finding(pair, reading, seconds))
            if found[-1][0].verdict == "pass":
                return found[-1]
        # Of two failures, the literal reading is the one to tell if a mistake explains it.
        explained = [finding for finding in found[::-1] if finding[0].match is not None and len(found) == 2]
        explained.sort(key=lambda finding: not (finding[1] and finding[1].reading.is_literal))
        best.append(min([*explained, *found], key=lambda finding: _share_wrong(finding[0].rows)))
    return min(best, key=_distance)


def _distance(finding: Finding) -> tuple[float, ...]:
    """A convention counts only if some gradient bears it out."""
    rows, has_a_convention = finding[0].rows, finding[1] is not None and finding[1].reading.means[1] > 1
    return _share_wrong(rows), has_a_convention, unlikeness(finding[0])


def _share_wrong(rows: Iterable[Row]) -> float:
    return float(np.mean([row.verdict != "pass" for row in rows] or 1))


def _finding(pair: Pair, reading: Reading, seconds: float) -> Finding:
    truth = Truth(pair, reading)
    if why := _obstacle(truth):
        return unjudged(truth.claims, why), None
    report = truth.report(truth.claims, seconds)
    rows = [row for row in report.rows if is_the_same_row(row.hand.shape, row.shape)]
    if any(largest(row.hand - row.auto) <= 1e-4 * largest(row.auto) for row in rows):
        names, said = frozenset(row.name[1:] for row in rows), [*reading.notes, notes.on_bare_rows(rows)]
        return _finding(pair, replace(reading, as_rows=names | reading.as_rows, notes=said), seconds)
    _check_their_loss(report, truth)
    left = parameters_left(reading, {row.name for row in report.rows}, pair)
    report.unchecked = [entry.name for entry in left]
    if report and (why := why_not_all(pair, truth.reading.sources, left)):
        return unjudged(truth.claims, why), None
    report.jacobian = truth.value.size > 1
    report.notes += [*reading.notes, *notes.on_rows(report.rows, truth.value)]
    fitted = notes.NO_SCALE if pair.has_no_scale else notes.STEP_FITTED
    report.notes += [pair.rescaled[1] if pair.rescaled[0] else fitted] * reading.fits_the_step(pair)
    if report.verdict == "fail":
        report.notes += notes.on_guesses(_guesses(pair, reading))
    return report, truth


def _obstacle(truth: Truth) -> str | None:
    """Why the person's numbers can be called neither right nor wrong, if that is so."""
    pair, reading = truth.pair, truth.reading
    claims = [claim for claim in truth.claims if not claim.intermediate and claim.hand.size]
    if not truth.has_the_same_loss():
        return notes.NOT_REPEATABLE
    if claims and np.isfinite(truth.value).all() and not any(pair.matters(claim.name) for claim in claims):
        return notes.on_a_constant_loss([claim.name for claim in claims])
    if reading.fits_the_step(pair) and sum(claim.hand.size for claim in truth.claims) == 1:
        return notes.ONE_NUMBER
    return reading.obstacle


def _check_their_loss(report: Report, truth: Truth) -> None:
    pair, path = truth.pair, truth.reading.loss
    if path is None or pair.is_joint:
        return
    theirs = as_numbers(at(pair.run(alone=truth.reading.alone), path)).astype(float).reshape(())
    ours = truth.value.reshape(())
    if not np.isclose(theirs, ours, max(1e-5, 1000 * float(truth.precision.eps)), 1e-12, equal_nan=True):
        error = float(abs(theirs - ours) / max(abs(theirs), abs(ours)))
        report.rows.insert(0, Row("loss", "fail", error, theirs, ours, np.ones((), bool)))
        text = f"the loss differs: hand returns {theirs:.9g}, and the loss function gives {ours:.9g}."
        report.cause, report.match, report.right = Cause("loss", text), None, None


def _is_sharper(coarse: Report, sharp: Report) -> bool:
    """Choose between the reports at the user's precision and in float64, where rounding hides far less."""
    worst, sharp_worst = (max((row.error for row in report.rows), default=0.0) for report in (coarse, sharp))
    repeated = sharp_worst <= 10 * worst + 1e-5  # not so if `hand` adds to its earlier result
    # Without a cause, a tiny difference may only be float32 inside the person's code.
    slight = sharp.verdict == "pass" or (sharp.cause is None and sharp_worst < 1e-5)
    if sharp.verdict == "inconclusive" or not repeated or (coarse.verdict == "pass" and slight):
        return False
    # Differences give no estimate of the person's own rounding, so there only a NaN or an infinity stands.
    ruinous = worst > (1e-2 if coarse.method == "tape" else 2)
    if (coarse.verdict, sharp.verdict) == ("fail", "pass") and ruinous:
        coarse.notes.append(notes.LOSES_DIGITS)
        return False
    return True
