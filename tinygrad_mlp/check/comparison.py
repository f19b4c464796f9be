"""`compare`: run a person's two functions, find the reference, and put the report together."""

import copy
import dataclasses
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tinygrad_mlp.autograd import tree
from tinygrad_mlp.autograd.convert import as_array, same_bytes
from tinygrad_mlp.check import notes
from tinygrad_mlp.check.by_differences import by_differences, by_layer
from tinygrad_mlp.check.by_tape import ByTape, recorded
from tinygrad_mlp.check.claims import Array, Claim, Gradients, Quantities
from tinygrad_mlp.check.diagnosis import diagnose
from tinygrad_mlp.check.differences import MOST_PROBES
from tinygrad_mlp.check.report import Cause, Report, Row, listed
from tinygrad_mlp.explain.recorded import (
    Run,
    entries_of,
    entries_of_call,
    holds_floats,
    split_result,
    with_arrays,
)

Function = Callable[..., Any]
_SEARCH_SECONDS = 6.0
_MOST_ENTRIES_TO_CONFIRM = 200
MOST_JACOBIAN_ROWS, MOST_JACOBIAN_ENTRIES = 10_000, 25_000_000


def compare(loss: Function, hand: Function, *args: Any) -> Report:
    """Check the gradients that `hand(*args)` returns against those of `loss(*args)`, both in plain NumPy.

    `loss` returns a scalar, or `(scalar, {"Z1": Z1, ...})` to name intermediates. `hand` returns one array, a tuple
    in argument order, the arguments' own structure, or a dict keyed `W1` or `dW1`. Each gradient has the shape of its
    quantity; if `loss` returns a vector, it is a Jacobian, of shape `result.shape + quantity.shape`.
    Both functions get copies of the arguments.

    >>> def loss(z):
    ...     return np.sum(np.tanh(z))
    >>> report = compare(loss, lambda z: 1 - z**2, np.array([0.5, -1.0, 2.0]))
    >>> report.verdict, report.first_wrong, report.cause.kind
    ('fail', 'dz', 'activation')
    """
    if not (callable(loss) and callable(hand)):
        raise TypeError("compare takes two functions and then their arguments: compare(loss, hand, W, X, y).")
    return examine(loss, hand, args, _SEARCH_SECONDS)


def examine(loss: Function, hand: Function, args: Sequence[Any], seconds: float) -> Report:
    """`compare`, with about `seconds` of work allowed in the search for a cause."""
    args = with_arrays(tuple(args))
    with np.errstate(all="ignore"):
        report = _Comparison(loss, hand, args, seconds).report()
        if _precision(tree.flatten(args)[0]).bits == 64:
            return report
        try:
            sharper = _Comparison(loss, hand, tree.map_leaves(_in_float64, args), seconds).report()
        except Exception:  # code that insists on its own dtype
            return report
        return _weighed(report, sharper)


def _in_float64(value: Any) -> Any:
    return value.astype(np.float64) if hasattr(value, "astype") and holds_floats(value) else value


def _precision(values: Sequence[Any]) -> np.finfo[np.floating]:
    """That of the coarsest floats among `values`."""
    dtypes = [np.asarray(value).dtype for value in values if holds_floats(value)]
    return np.finfo(min([np.dtype(np.float64), *dtypes], key=lambda dtype: dtype.itemsize))


def _weighed(coarse: Report, sharp: Report) -> Report:
    """Choose between the reports at the user's precision and in float64, where rounding hides far less."""
    worst, sharp_worst = (max((row.error for row in report.rows), default=0.0) for report in (coarse, sharp))
    if (
        sharp.verdict == "inconclusive" or sharp_worst > 10 * worst + 1e-5
    ):  # the second run is no repeat of the first
        return coarse
    if sharp.verdict == "fail":
        # Without a cause, a tiny difference may only be float32 inside the person's code.
        if coarse.verdict == "pass" and sharp.cause is None and sharp_worst < 1e-5:
            return coarse
    elif coarse.verdict == "pass":
        return coarse
    elif coarse.verdict == "fail" and worst > (1e-2 if coarse.method == "tape" else 2):
        coarse.notes.append(
            "In float64 the same code passes: its formulas are right, but lose too many digits."
        )
        return coarse
    sharp.notes.append(
        "Your functions were run again in float64, where rounding hides less. These are its figures."
    )
    return sharp


class _Comparison:
    def __init__(self, loss: Function, hand: Function, args: tuple[Any, ...], seconds: float) -> None:
        self.loss, self.args, self.seconds = loss, args, seconds
        self.entries = entries_of_call(loss, args)
        self.value, intermediates = self._run(args)
        self.quantities = Quantities(self.entries, entries_of(with_arrays(dict(intermediates))), self.value)
        # Straight after the plain forward, since it may have left a cache for `hand` to read.
        self.readings = self.quantities.readings(hand(*_copied(args)))

    def _run(self, args: Sequence[Any]) -> tuple[Array, dict[Any, Any]]:
        value, intermediates = split_result(self.loss(*_copied(args)))
        return np.array(as_array(with_arrays(value)), np.float64), intermediates

    def report(self) -> Report:
        reports = []
        for claims in self.readings:
            reports.append(self._check([self._as_jacobian(claim) for claim in claims]))
            if reports[-1].verdict == "pass":
                break
        # Of two failures, the literal reading is the one to tell if a mistake explains it.
        explained = [report for report in reports[::-1] if report.match is not None]
        return min(
            [*explained, *reports], key=lambda report: sum(row.verdict != "pass" for row in report.rows)
        )

    def _as_jacobian(self, claim: Claim) -> Claim:
        """A Jacobian may come as a matrix, outputs by inputs, and that of an elementwise function as its diagonal."""
        out, shape, hand = self.value, self.quantities.shape(claim.name), claim.hand
        inputs = int(np.prod(shape))
        if out.size == 1:
            fits = hand.shape == out.shape + shape
            return dataclasses.replace(claim, hand=hand.reshape(shape)) if fits else claim
        if not 0 < out.size <= MOST_JACOBIAN_ROWS or out.size * inputs > MOST_JACOBIAN_ENTRIES:
            raise ValueError(
                f"The function returns shape {out.shape}, so {claim.label} is a Jacobian of {out.size:,} by {inputs:,}. "
                f"The limits are 1 to {MOST_JACOBIAN_ROWS:,} rows and {MOST_JACOBIAN_ENTRIES:,} entries. "
                "Return a scalar, or use smaller inputs."
            )
        if hand.shape == shape == out.shape:
            hand = np.diagflat(hand)
        fits = hand.shape == (out.size, inputs)
        return dataclasses.replace(claim, hand=hand.reshape(out.shape + shape)) if fits else claim

    def _check(self, claims: list[Claim]) -> Report:
        run, obstacle = None, ""
        try:
            run = recorded(self.loss, self.args, self.quantities, claims)
        except Exception as error:  # it ran on arrays, so whatever it raises is about Tensors
            obstacle = _first_sentence(error)
        # This run also leaves arrays, not Tensors, in any cache that the forward keeps.
        if not same_bytes(self._run(self.args)[0], self.value):
            return self._not_repeatable(claims)
        precision = _precision([*(entry.value for entry in self.entries), *(claim.hand for claim in claims)])
        report = (
            self._by_differences(claims, precision, obstacle)
            if run is None
            else self._by_tape(run, claims, precision)
        )
        checked = {row.name for row in report.rows}
        wanted = [name for name, e in self.quantities.all.items() if holds_floats(e.value)]
        report.unchecked = [name for name in wanted if f"d{name}" not in checked]
        report.notes += notes.on_rows(report.rows)
        if not np.isfinite(self.value).all():
            report.notes.append(
                "The loss itself is NaN or infinite here. tm.detect_anomaly() finds the step."
            )
        return report

    def _not_repeatable(self, claims: list[Claim]) -> Report:
        note = (
            "The forward is not repeatable: two calls with the same arguments gave different values, as unseeded "
            "dropout does. Draw the random numbers once and pass them in, or seed them inside both functions."
        )
        blanks = [(claim, np.full(claim.hand.shape, np.nan)) for claim in claims]
        rows = [
            Row(c.label, "inconclusive", np.nan, c.hand, auto, auto == 0, "not repeatable")
            for c, auto in blanks
        ]
        return Report(rows, "none", notes=[note])

    def _by_tape(self, run: Run, claims: list[Claim], precision: np.finfo[np.floating]) -> Report:
        used = set(run.nodes)
        aside = [claim for claim in claims if claim.intermediate and run.named.get(claim.name) not in used]
        tape = ByTape(run, [claim for claim in claims if claim not in aside], precision)
        report = Report(
            [tape.reference.judge(claim) for claim in tape.claims], "tape", jacobian=self.value.size > 1
        )
        diagnose(report, tape.claims, tape.reference, tape, self.seconds)
        if aside:
            report.notes.append(
                f"The loss is not computed from {listed([c.name for c in aside])}, so no gradient is checked there."
            )
        if carried := [row.name for row in report.rows if row.remark.startswith("carries")]:
            report.notes.append(
                f"The 1/m is carried by the parameters' gradients and not by {listed(carried)}. That is a convention."
            )
        if tape.kinks.count and any(reached.any() for reached in tape.kinks.reach().values()):
            report.notes.append("The point lies on a kink, where any valid subgradient passes.")
        report.notes += notes.on_tape(tape.backward)
        if _needs_a_witness(report, claims, tape):
            witness = self._by_differences(claims, precision, "")
            # On kinks that it can see, the tape is the stricter judge.
            if (
                witness.verdict != "fail"
                and not (witness.notes and tape.kinks.count)
                and report.verdict != witness.verdict
            ):
                witness.notes.append(
                    "The steps on the tape do not settle the slope here, so this is by finite differences."
                )
                return witness
        return report

    def _by_differences(self, claims: list[Claim], precision: np.finfo[np.floating], obstacle: str) -> Report:
        arguments = by_layer([claim for claim in claims if not claim.intermediate])
        structure = tree.flatten(self.args)[1]
        point = {c.name: np.array(self.quantities.all[c.name].value, np.float64) for c in arguments}

        def value_at(point: Gradients) -> Array:
            leaves = [point[e.name][()] if e.name in point else _in_float64(e.value) for e in self.entries]
            value = self._run(tree.unflatten(structure, leaves))[0]
            return value if value.size > 1 else value.reshape(())

        reference = by_differences(value_at, point, arguments, precision)
        self._run(self.args)
        report = Report(
            list(map(reference.judge, arguments)), "finite differences", jacobian=self.value.size > 1
        )
        diagnose(report, arguments, reference, None, self.seconds)
        if reference.tie_counted_twice and report.verdict == "fail":
            text = "the shares of tied entries do not add up to the slope that they have together."
            report.cause, report.match = Cause("tie", text), None
        if obstacle:
            report.notes.append(
                f"The forward cannot be recorded ({obstacle}), so the reference is extrapolated finite differences. "
                "They cannot check intermediates or replay steps."
            )
        if reference.leeway:
            report.notes.append(
                "The point lies on a kink, where any slope between the one-sided ones passes."
            )
        if large := [name for name, x in point.items() if x.size > MOST_PROBES]:
            report.notes.append(
                f"The entries of {listed(large)} were probed in {MOST_PROBES:,} groups, not one by one."
            )
        return report


def _needs_a_witness(report: Report, claims: list[Claim], tape: ByTape) -> bool:
    """Whether the chain rule itself may mislead here.

    At 0, `sign(x) * log1p(|x|)` has a slope that its steps do not give, and a kink made by a constant mask or by
    sorting does not show on the tape.
    """
    if any(c.intermediate for c in claims) or sum(c.hand.size for c in claims) > _MOST_ENTRIES_TO_CONFIRM:
        return False
    if report.verdict == "fail":
        return max(row.error for row in report.rows) > 1e-6 and (
            tape.kinks.count > 0 or tape.kinks.may_be_hidden()
        )
    return any(np.isnan(row.auto).any() for row in report.rows)


def _first_sentence(error: Exception) -> str:
    """Of the error, with the user's line that raised it."""
    ours = Path(__file__).parents[1], Path(np.__file__).parent
    frames = [
        f
        for f in traceback.extract_tb(error.__traceback__)
        if f.line and not any(map(Path(f.filename).is_relative_to, ours))
    ]
    return (str(error).split(". ")[0].rstrip(".") or repr(error)) + (
        f", at `{frames[-1].line:.100}`" if frames else ""
    )


def _copied(args: Sequence[Any]) -> Any:
    """Leaf by leaf, so that an array given twice becomes two arrays, as it is two quantities."""
    return tree.map_leaves(copy.deepcopy, tuple(args))
