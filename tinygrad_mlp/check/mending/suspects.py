"""Narrowing: which of the person's expressions could have spoiled the gradients that are wrong.

No dataflow is analysed. Each expression is nudged in a run of its own, and the gradients that move are the
ones that it feeds. An expression whose value is a true gradient is cleared, but for its scale.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from tinygrad_mlp.check.claims import Array
from tinygrad_mlp.check.mending.judge import Judge, Match
from tinygrad_mlp.check.mending.scope import numbers_of
from tinygrad_mlp.check.mending.sites import Site, sites_of, watched

_SAMPLES = 6  # of a site's values that are held against the true gradients


@dataclass(eq=False)
class Suspect:
    site: Site
    runs: int = 0
    matches: list[Match | None] = field(default_factory=list)
    feeds: frozenset[str] | None = None  # None if it could not be nudged
    feeds_the_loss: bool = False
    is_forward: bool = False  # whether it runs only while the loss is computed

    @property
    def is_cleared(self) -> bool:
        return bool(self.matches) and all(self.matches)


def executed(judge: Judge) -> list[Suspect]:
    """The sites that a run passes, in the order in which it first does."""
    program = judge.pair.program
    sites = [site for statement in program.statements for site in sites_of(program, statement)]
    seen: dict[Site, Suspect] = {}
    in_the_loss: dict[Site, int] = defaultdict(int)

    def note(site: Site, value: Any) -> Any:
        suspect = seen.setdefault(site, Suspect(site))
        suspect.runs += 1
        if len(suspect.matches) < _SAMPLES and (x := numbers_of(value)) is not None and x.any():
            suspect.matches.append(judge.match(x))
        return value

    with program.changed(watched({site: partial(note, site) for site in sites})):
        if not judge.pair.is_joint and not judge.reading.alone:
            judge.pair.forward(judge.point)
            in_the_loss |= {site: suspect.runs for site, suspect in seen.items()}
            seen.clear()
        judge.claims()
    for site, suspect in seen.items():
        suspect.is_forward = suspect.runs <= in_the_loss[site]
    return list(seen.values())


def trace(suspect: Suspect, judge: Judge, hands: dict[str, Array]) -> None:
    """Find what the suspect feeds."""
    nudged = []

    def nudge(value: Any) -> Any:
        if (x := numbers_of(value)) is None or (
            x.dtype.kind in "iu" and not x.ndim and not suspect.site.is_value
        ):
            return value
        nudged.append(True)
        if x.dtype == bool:
            return not value if isinstance(value, bool) else ~value
        if x.dtype.kind == "f" and isinstance(
            value, np.ndarray
        ):  # unevenly, or a maximum would stay where it is
            return value + (float(np.abs(x).max(initial=0)) or 1) * np.sin(
                np.arange(1, x.size + 1) * 2.4
            ).reshape(x.shape).astype(x.dtype)
        if x.dtype.kind == "f" or suspect.site.is_value:
            return (
                value + 1
                if x.dtype.kind != "f"
                else value * 1.25 + 0.125 * (float(np.abs(x).max(initial=0)) or 1)
            )
        return np.roll(value, 1)

    with judge.pair.program.changed(watched({suspect.site: nudge})):
        claims = judge.attempt(judge.claims)
        same_loss = judge.attempt(judge.truth.has_the_same_loss)
    if claims is not None and nudged:
        moved = [c.name for c in claims if not np.array_equal(c.hand, hands[c.name], equal_nan=True)]
        suspect.feeds = frozenset(moved)
    suspect.feeds_the_loss = same_loss is False or (same_loss is None and bool(nudged))
