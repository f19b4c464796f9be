"""Points to look again at, when the person's own could hide a mistake."""

from collections.abc import Iterator

import numpy as np

from tinygrad_mlp.check import notes
from tinygrad_mlp.check.pair import Pair, Point
from tinygrad_mlp.check.report import Report, listed
from tinygrad_mlp.check.spelling import spelling


def second_looks(pair: Pair, passed: Report) -> Iterator[tuple[Point, list[str]]]:
    """Each with the notes that say why a failure is shown there."""
    moved, said = _away_from_zero(pair, passed), []
    if moved:
        said = [notes.AWAY_FROM_ZERO.format(listed(list(moved)))]
        yield moved, said
    for example in pair.examples:
        yield {**moved, **example}, [notes.LATER_EXAMPLE, *said]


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
