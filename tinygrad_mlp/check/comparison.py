"""`compare`: hand against auto."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.autograd import tree
from tinygrad_mlp.check import notes
from tinygrad_mlp.check.pair import Function, Pair, in_float64, precision_of
from tinygrad_mlp.check.report import Report
from tinygrad_mlp.check.reporting import report_on
from tinygrad_mlp.explain.recorded import with_arrays

_SEARCH_SECONDS = 6.0


def compare(loss: Function, hand: Function, *args: Any) -> Report:
    """Check the gradients that `hand(*args)` returns against those of `loss(*args)`, both in plain NumPy.

    `loss` returns a scalar, or `(scalar, {"Z1": Z1, ...})` to name intermediates. `hand` returns one array,
    a tuple in argument order, the arguments' own structure, or a dict keyed `W1` or `dW1`. Each gradient has
    the shape of its quantity; if `loss` returns a vector it is a Jacobian, of shape
    `result.shape + quantity.shape`. Both functions get copies of the arguments.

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
        report = _best_reading(Pair(loss, hand, args), seconds)
        if precision_of(tree.flatten(args)[0]).bits == 64:
            return report
        try:
            again = Pair(loss, hand, tree.map_leaves(in_float64, args))
        except Exception:  # code that insists on its own dtype
            return report
        return _weighed(report, _best_reading(again, seconds))


def _best_reading(pair: Pair, seconds: float) -> Report:
    reports = []
    for claims in pair.readings:
        reports.append(report_on(pair, claims, seconds))
        if reports[-1].verdict == "pass":
            break
    # Of two failures, the literal reading is the one to tell if a mistake explains it.
    explained = [report for report in reports[::-1] if report.match is not None]
    return min([*explained, *reports], key=lambda report: sum(row.verdict != "pass" for row in report.rows))


def _weighed(coarse: Report, sharp: Report) -> Report:
    """Choose between the reports at the user's precision and in float64, where rounding hides far less."""
    worst, sharp_worst = (max((row.error for row in report.rows), default=0.0) for report in (coarse, sharp))
    repeated = sharp_worst <= 10 * worst + 1e-5  # not so if `hand` adds to its earlier result
    # Without a cause, a tiny difference may only be float32 inside the person's code.
    slight = sharp.verdict == "pass" or (sharp.cause is None and sharp_worst < 1e-5)
    if sharp.verdict == "inconclusive" or not repeated or (coarse.verdict == "pass" and slight):
        return coarse
    # Differences give no estimate of the person's own rounding, so there only a NaN or an infinity stands.
    ruinous = worst > (1e-2 if coarse.method == "tape" else 2)
    if (coarse.verdict, sharp.verdict) == ("fail", "pass") and ruinous:
        coarse.notes.append(notes.LOSES_DIGITS)
        return coarse
    sharp.notes.append(notes.IN_FLOAT64)
    return sharp
