"""Remarks on how a verdict was reached, and on a test point that proves little. They never change it."""

from collections.abc import Iterator

import numpy as np

from tinygrad_mlp.autograd.core.tape import Node
from tinygrad_mlp.check.backward import Backward, inputs_of, is_view, op_name, own_rule
from tinygrad_mlp.check.by_tape import ByTape
from tinygrad_mlp.check.claims import Array, Claim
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
ON_A_KINK = "The point lies on a kink, where any valid subgradient passes."
ZERO_GRADIENT = "the true gradient is zero to rounding, so a wrong factor would not show."
BETWEEN_SIDES = "The point lies on a kink, where any slope between the one-sided ones passes."
IN_FLOAT64 = "Your functions were run again in float64, where rounding hides less. These are its figures."
LOSES_DIGITS = "In float64 the same code passes: its formulas are right, but lose too many digits."
WITHOUT_EPSILON = "Your gradients are those of the loss without the small epsilon that it adds or clips to."
STEP_FITTED = (
    "The step was fitted to your update, so a factor common to all gradients went unchecked. Pass lr."
)
NO_SCALE = "A loss by name may be a sum or a mean, so a factor common to all gradients went unchecked."
ONE_NUMBER = "An update of one number fits any gradient of its sign. Pass the step as lr."
FIRST_STEP = "Your code makes several steps. It was stopped after the first."
SEVERAL_STEPS = (
    "Your code makes several steps, and the first is not along the gradient of this loss, as it would not be "
    "for a part of the batch. Pass the function that makes one step, or one example only."
)
SLIGHT = (
    "The gradients differ by {:.0e} of their size, and no edit mends that. It may be a small epsilon or a "
    "rounded constant."
)
WHOSE = (
    "What is returned does not fit the parameters that it was taken for. Return the gradients as a dict, "
    "with keys such as 'dW'."
)
ONLY_SOME = "The other gradients are right, but"
SKIPPED = (
    f"{ONLY_SOME} {{}} got none, and no step. Does a loop end a layer early? To check "
    "only some of the weights, pass those as arguments."
)
UNTRAINED = (
    f"{ONLY_SOME} the loss also reads {{}}, for which no step was found. If that is meant, "
    "say so by making each read-only, as with `b.flags.writeable = False`."
)
_GIVE_IT = 'Say what the loss is, as in --loss "np.mean((out - y)**2)".'
A_USUAL_LOSS = (
    "The code works out no loss that it descends, so that is the nearest of the usual ones. A factor common "
    "to all gradients went unchecked."
)
NO_USUAL_LOSS = f"The gradients are not those of a usual loss, and no plain slip explains that. {_GIVE_IT}"
NO_LOSS = f"The gradients are not those of `{{}}`, which may only be there to be looked at. {_GIVE_IT}"
NOT_OF_THIS_LOSS = (
    "The gradients are not those of `{}`, and no plain slip explains that. It may not be their loss."
)
RIGHT_FOR = 'They are right for another loss. If you meant that one, say so: --loss "{}"'
LATER_TURN = "The loop's first turn starts from sums of 0, so these figures are for a later one."
DRIFTS = (
    "Your gradients point the right way, but the factor that they share changes with the weights, as no "
    "learning rate does. With one example and one output, that is how a wrong first step shows."
)
OFF_TOGETHER = "by a factor that is not fixed"
ADAPTIVE = (
    "The update scales each weight's step, as Adam's first does, so it hides the gradients. Pass the "
    "function that computes them, or store them under names such as dW."
)
WITHOUT_ROOTS = (
    "The update is an adaptive one, such as Adam's. It was run with 1 for its square root, so a factor "
    "common to all gradients went unchecked."
)
AVERAGED = (
    "The update follows a running mean, whose first step may or may not be as long as lr says. So a factor "
    "common to all gradients went unchecked."
)
LATER_EXAMPLE = "The loop's first example shows no difference, so these figures are for a later one."
UNMENDED = "{} passed at your own point and not at another, and no edit mends that."
LEANS = "That fix passes on your data, but not on all other inputs and targets. Read it before you take it."
AWAY_FROM_ZERO = "Zeros hide the difference at your point, so these figures are for random values of {}."
ADAPTIVE_AND_STORED = (
    "The update is an adaptive one, such as Adam's. The stored gradients were checked, not it."
)
REACHES_OUTSIDE = "No edits were tried, since line {} may write a file or start a program."
NOT_BORNE_OUT = "Your numbers would fit this, but no edit of your code bore it out: {}"
SEARCH_FAILED = "The search for a fix was stopped by {!r}."
_IF_NOT = "If that is not so, pass keywords, and return or store the gradients under names such as dW."
_GUESSES = ("This would explain", "One number fits", "The search for a cause")
_FLAT = 1e-4  # a slope that passes next to nothing


def is_a_guess(note: str) -> bool:
    """Whether the note is about causes that the numbers alone left open."""
    return note.startswith(_GUESSES) or "several mistakes give" in note


def on_a_constant_loss(names: list[str]) -> str:
    return (
        f"The loss does not depend on {listed(names)}. It may be a stub, or read its own copy of them; "
        "then leave them out of the arguments, and they will be found where it reads them."
    )


def on_callers(name: str, lines: list[int]) -> str:
    places = f"line{'s' * (len(lines) > 1)} {listed(list(map(str, lines)))}"
    return f"If `{name}` is meant as it stands, the mistake is in what it is given, at {places}."


def on_unknown(keys: list[str]) -> list[str]:
    return [f"Nothing in the forward goes with {listed(keys)}, so that is not checked."] * bool(keys)


def on_guesses(guesses: list[str]) -> list[str]:
    return [f"Going by names and shapes, {listed(guesses)}. {_IF_NOT}"] * bool(guesses)


def on_a_misreading(guesses: list[str]) -> str:
    return f"Your numbers bear no likeness to the gradients, and no edit mends them. {on_guesses(guesses)[0]}"


def on_cleared(names: list[str]) -> list[str]:
    return [f"{listed(names)}: set to 0 before the backprop, as an earlier one may have left them."] * bool(
        names
    )


def on_bare_rows(rows: list[Row]) -> str:
    shapes = [f"{row.name} has shape {row.hand.shape} for {row.shape}" for row in rows]
    is_wider = any(row.hand.ndim > len(row.shape) for row in rows)
    effect = (
        "gives the same numbers, though `-=` refuses an axis too many"
        if is_wider
        else "broadcasts that to the same"
    )
    return f"{listed(shapes)}. An update {effect}."


def on_aside(aside: list[Claim]) -> list[str]:
    names = listed([claim.name for claim in aside])
    return [f"The loss is not computed from {names}, so that is not checked."] * bool(aside)


def on_rows(rows: list[Row], value: Array) -> Iterator[str]:
    if carried := [row.name for row in rows if row.remark.startswith("carries")]:
        yield f"The 1/m is in the parameters' gradients and not in {listed(carried)}. That is a convention."
    small = [row for row in rows if row.verdict == "pass" and largest(row.auto) <= row.tolerance]
    if zero := [row.name for row in small if row.auto.size and (row.error > 1e-6 or not row.auto.any())]:
        yield f"{listed(zero)}: {ZERO_GRADIENT}"
    if not np.isfinite(value).all():
        yield "The loss itself is NaN or infinite here. tm.detect_anomaly() finds the step."


def on_differences(reference: Reference, rows: list[Row]) -> Iterator[str]:
    if slight := [
        row.name for row in rows if row.verdict == "pass" and 1e-8 < row.error <= reference.relative
    ]:
        yield f"{listed(slight)}: off by so little that rounding, or the ε of a log(p + ε), may explain it."
    # A smaller jump is more likely the error of its estimate.
    if any(largest(x) > 1e-5 * largest(reference.auto[name]) for name, x in reference.leeway.items()):
        yield BETWEEN_SIDES
    if large := [row.name for row in rows if row.auto.size > MOST_PROBES]:
        yield f"The entries of {listed(large)} were probed in {MOST_PROBES:,} groups, not one by one."


def on_tape(tape: ByTape) -> Iterator[str]:
    if tape.kinks.count and any(reached.any() for reached in tape.kinks.reach().values()):
        yield ON_A_KINK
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
