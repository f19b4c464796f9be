"""From claims to a report: by the tape where the forward can be recorded, by differences where not."""

import traceback
from pathlib import Path

import numpy as np

from tinygrad_mlp.check import notes
from tinygrad_mlp.check.by_differences import by_differences, by_layer
from tinygrad_mlp.check.by_tape import ByTape, recorded
from tinygrad_mlp.check.claims import Claim
from tinygrad_mlp.check.diagnosis import diagnose
from tinygrad_mlp.check.pair import Pair
from tinygrad_mlp.check.report import Cause, Report, Row
from tinygrad_mlp.explain.recorded import Run, holds_floats

_MOST_ENTRIES_FOR_A_WITNESS = 200


def report_on(pair: Pair, claims: list[Claim], seconds: float) -> Report:
    run, obstacle = None, ""
    try:
        run = recorded(pair.loss, pair.args, pair.quantities, claims)
    except Exception as error:  # it ran on arrays, so whatever it raises is about Tensors
        obstacle = _briefly(error)
    if not pair.repeats():
        return Report([_unjudged(claim) for claim in claims], "none", notes=[notes.NOT_REPEATABLE])
    if run is None:
        report = _by_differences(pair, claims, seconds)
        report.notes.insert(0, notes.NOT_RECORDED.format(obstacle))
    else:
        report = _by_tape(pair, run, claims, seconds)
    checked = {row.name for row in report.rows}
    floats = [name for name, entry in pair.quantities.all.items() if holds_floats(entry.value)]
    report.unchecked = [name for name in floats if f"d{name}" not in checked]
    report.jacobian = pair.value.size > 1
    report.notes += notes.on_rows(report.rows, pair.value)
    return report


def _unjudged(claim: Claim) -> Row:
    unknown, none = np.full(claim.hand.shape, np.nan), np.zeros(claim.hand.shape, bool)
    return Row(claim.label, "inconclusive", np.nan, claim.hand, unknown, none, "not repeatable")


def _briefly(error: Exception) -> str:
    """The error's first sentence, and the user's line that raised it."""
    ours = Path(__file__).parents[1], Path(np.__file__).parent
    frames = traceback.extract_tb(error.__traceback__)
    lines = [f.line for f in frames if f.line and not any(map(Path(f.filename).is_relative_to, ours))]
    sentence = str(error).split(". ")[0].rstrip(".") or repr(error)
    return f"{sentence}, at `{lines[-1]:.100}`" if lines else sentence


def _by_tape(pair: Pair, run: Run, claims: list[Claim], seconds: float) -> Report:
    used = set(run.nodes)
    aside = [claim for claim in claims if claim.intermediate and run.named.get(claim.name) not in used]
    tape = ByTape(run, [claim for claim in claims if claim not in aside], pair.precision(claims))
    report = Report(list(map(tape.reference.judge, tape.claims)), "tape")
    diagnose(report, tape.claims, tape.reference, tape, seconds)
    if _needs_a_witness(report, claims, tape):
        witness = _by_differences(pair, claims, 0)
        overruled = notes.BETWEEN_SIDES in witness.notes and tape.kinks.count  # the tape judges those better
        if witness.verdict not in ("fail", report.verdict) and not overruled:
            witness.notes.append(notes.NOT_SETTLED)
            return witness
    report.notes += notes.on_tape(tape, aside)
    return report


def _needs_a_witness(report: Report, claims: list[Claim], tape: ByTape) -> bool:
    """Whether the chain rule itself may mislead here.

    At 0, `sign(x) * log1p(|x|)` has a slope that its steps do not give, and a kink made by a constant
    mask or by sorting does not show on the tape.
    """
    if any(c.intermediate for c in claims) or sum(c.hand.size for c in claims) > _MOST_ENTRIES_FOR_A_WITNESS:
        return False
    if report.verdict != "fail":
        return any(np.isnan(row.auto).any() for row in report.rows)
    large = max(row.error for row in report.rows) > 1e-6
    return large and (tape.kinks.count > 0 or tape.kinks.may_be_hidden())


def _by_differences(pair: Pair, claims: list[Claim], seconds: float) -> Report:
    arguments = by_layer([claim for claim in claims if not claim.intermediate])
    point = {claim.name: np.array(pair.quantities.all[claim.name].value, np.float64) for claim in arguments}
    reference = by_differences(pair.value_at, point, arguments, pair.precision(claims))
    pair.repeats()
    report = Report(list(map(reference.judge, arguments)), "finite differences")
    diagnose(report, arguments, reference, None, seconds)
    if reference.tie_counted_twice and report.verdict == "fail":
        text = "the shares of tied entries do not add up to the slope that they have together."
        report.cause, report.match = Cause("tie", text), None
    report.notes += notes.on_differences(reference, point, report.rows)
    return report
