"""Points to look again at, when the person's own could hide a mistake."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from tinygrad_mlp.check import notes
from tinygrad_mlp.check.losses import ERROR
from tinygrad_mlp.check.pair import Pair, Point, as_numbers_at
from tinygrad_mlp.check.report import Cause, Report, listed
from tinygrad_mlp.check.spelling import LOSS, spelling
from tinygrad_mlp.explain.recorded import holds_floats

_DOUBLED = 1e-4  # relative


class Look(NamedTuple):
    point: Point
    notes: list[str]  # that say why a failure is shown there
    cause: Cause | None = None  # that is certain if there is one, with or without a fix


def second_looks(pair: Pair, passed: Report) -> Iterator[Look]:
    moved, said = _away_from_zero(pair, passed), []
    if moved:
        said = [notes.AWAY_FROM_ZERO.format(listed(list(moved)))]
        yield Look(moved, said)
    for example in pair.examples:
        yield Look({**moved, **example}, [notes.LATER_EXAMPLE, *said])
    weights = [row.name[1:] for row in passed.rows if row.name[1:] in pair.entries]
    if pair.is_a_loop and (sums := _running_sums(pair, weights)):
        rng = np.random.default_rng(0)
        starts = {name: pair.start(name) for name in weights}
        later = {name: x + 0.1 * rng.normal(size=np.shape(x)) for name, x in starts.items()}
        text = f"nothing sets {listed(list(sums))} back to 0, so each step holds all the earlier gradients."
        yield Look({**later, **sums}, [notes.LATER_TURN], Cause("missing-path", text))


def _running_sums(pair: Pair, weights: list[str]) -> Point:
    """What a turn leaves behind that doubles in the same turn again, as its step does. Momentum adds less."""

    def changes(point: Point) -> Point:
        outcome = pair.run(point)
        paths = {name: pair.changed_at(name, outcome) for name in pair.held}
        found = {name: as_numbers_at(outcome, path) for name, path in paths.items() if path}
        return {name: x[()] for name, x in found.items() if holds_floats(x)}

    def is_doubled(name: str) -> bool:
        once, twice = (x.get(name, pair.start(name)) - pair.start(name) for x in (first, second))
        return bool(np.linalg.norm(twice - 2 * once) < _DOUBLED * np.linalg.norm(once))

    with suppress(Exception):  # it cannot run from there
        first = changes({})
        zeros = [name for name in first if name not in weights and not np.any(pair.start(name))]
        zeros = [name for name in zeros if not (LOSS.fullmatch(name) or ERROR.fullmatch(name))]
        second = changes({name: first[name] for name in zeros})
        if any(map(is_doubled, weights)):
            return {name: first[name] for name in zeros if is_doubled(name)}
    return {}


def _away_from_zero(pair: Pair, passed: Report) -> Point:
    """Small random values for the weights that are all 0; if only biases are, where they make a kink. If a
    weight's gradient is all 0, as behind units that are off, random values for all of them."""
    rows = {row.name[1:]: row for row in passed.rows if row.name[1:] in pair.entries}
    weights = {name: pair.start(name) for name in rows if spelling((name,)).is_a_weight}
    matrices = [name for name in weights if "b" not in spelling((name,)).stems]
    telling = weights if matrices and notes.ON_A_KINK in passed.notes else matrices
    if any(not np.any(weights[name]) for name in telling):
        weights, size = {name: x for name, x in weights.items() if not np.any(x)}, 0.1
    elif any(not rows[name].auto.any() for name in matrices):
        size = 0.5
    else:
        return {}
    rng = np.random.default_rng(0)
    return {
        name: (size * rng.normal(size=np.shape(x))).astype(np.result_type(x, 1.0))[()]
        for name, x in weights.items()
    }
