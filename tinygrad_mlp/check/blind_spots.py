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
    """Small random values for the weights that are all 0, unless only biases are."""
    start = {row.name[1:]: pair.start(row.name[1:]) for row in passed.rows if row.name[1:] in pair.entries}
    blank = {name: x for name, x in start.items() if spelling((name,)).is_a_weight and not np.any(x)}
    if all("b" in spelling((name,)).stems for name in blank):
        return {}
    rng = np.random.default_rng(0)
    return {
        name: (0.1 * rng.normal(size=np.shape(x))).astype(np.result_type(x, 1.0))[()]
        for name, x in blank.items()
    }
