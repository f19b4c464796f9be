"""Remarks on how a verdict was reached, and on a test point that proves little. They never change it."""

from collections.abc import Iterator

import numpy as np

from tinygrad_mlp.autograd.core.tape import Node
from tinygrad_mlp.check.backward import Backward, inputs_of, is_view, op_name, own_rule
from tinygrad_mlp.check.by_tape import ByTape
from tinygrad_mlp.check.claims import Array, Claim, Gradients
from tinygrad_mlp.check.differences import MOST_PROBES
from tinygrad_mlp.check.report import Row, listed
from tinygrad_mlp.check.rounding import largest
from tinygrad_mlp.check.verdicts import Reference

NOT_REPEATABLE = (
    "The forward is not repeatable: two calls with the same arguments gave different values, as unseeded "
    "dropout does. Draw the random numbers once and pass them in, or seed them inside both functions."
)
NOT_RECORDED = (
    "The forward cannot be recorded ({}), so the reference is extrapolated finite differences. "
    "They cannot check intermediates or replay steps."
)
NOT_SETTLED = "The steps on the tape do not settle the slope here, so this is by finite differences."
BETWEEN_SIDES = "The point lies on a kink, where any slope between the one-sided ones passes."
IN_FLOAT64 = "Your functions were run again in float64, where rounding hides less. These are its figures."
LOSES_DIGITS = "In float64 the same code passes: its formulas are right, but lose too many digits."
_FLAT = 1e-4  # a slope that passes next to nothing


def on_rows(rows: list[Row], value: Array) -> Iterator[str]:
    if carried := [row.name for row in rows if row.remark.startswith("carries")]:
        yield f"The 1/m is in the parameters' gradients and not in {listed(carried)}. That is a convention."
    small = [row for row in rows if row.verdict == "pass" and largest(row.auto) <= row.tolerance]
    if zero := [row.name for row in small if row.auto.size and (row.error > 1e-6 or not row.auto.any())]:
        yield f"{listed(zero)}: the true gradient is zero to rounding, so a wrong factor would not show."
    if not np.isfinite(value).all():
        yield "The loss itself is NaN or infinite here. tm.detect_anomaly() finds the step."


def on_differences(reference: Reference, point: Gradients, rows: list[Row]) -> Iterator[str]:
    if slight := [
        row.name for row in rows if row.verdict == "pass" and 1e-8 < row.error <= reference.relative
    ]:
        yield f"{listed(slight)}: off by so little that rounding, or the ε of a log(p + ε), may explain it."
    if reference.leeway:
        yield BETWEEN_SIDES
    if large := [name for name, x in point.items() if x.size > MOST_PROBES]:
        yield f"The entries of {listed(large)} were probed in {MOST_PROBES:,} groups, not one by one."


def on_tape(tape: ByTape, aside: list[Claim]) -> Iterator[str]:
    if aside:
        yield f"The loss is not computed from {listed([c.name for c in aside])}, so that is not checked."
    if tape.kinks.count and any(reached.any() for reached in tape.kinks.reach().values()):
        yield "The point lies on a kink, where any valid subgradient passes."
    if _batch_of_one(tape.backward):
        yield "The batch has one example, so a missing 1/m or a sum over the wrong axis would not show."
    for node in tape.backward.nodes:
        if op_name(node) in ("sigmoid", "tanh", "relu") and 0 not in node.shape:
            flat = np.mean(own_rule((node, 0), np.ones(node.shape)) < _FLAT)
            if flat > (0.95 if op_name(node) == "relu" else 0.5):
                units = f"{node.name} is" if node.name else f"A {op_name(node)} is"
                yield f"{units} saturated in {flat:.0%} of its entries, so little gradient passes."
                return


def _batch_of_one(backward: Backward) -> bool:
    """Whether each weight matrix is used once, and on a single vector."""
    uses = []
    for node in backward.nodes:
        weights = [_argument_behind(parent) for parent in node.parents]
        if op_name(node) == "matmul" and weights.count(None) == 1:
            data = inputs_of(node)[weights.index(None)]
            inner = inputs_of(node)[0].shape[-1]
            uses.append((next(filter(None, weights)), data.size == inner))
    return bool(uses) and len(dict(uses)) == len(uses) and all(single for _, single in uses)


def _argument_behind(node: Node | None) -> Node | None:
    while node is not None and is_view(node):
        node = node.parents[0]
    return node if op_name(node) == "argument" else None
