"""Narrowing: which of the person's expressions could have spoiled the gradients that are wrong.

No dataflow is analysed. Each expression is nudged in a run of its own, and the gradients that move are the
ones that it feeds. An expression whose value is a true gradient is cleared, but for its scale.
"""

import ast
import itertools
import math
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from tinygrad_mlp.check.claims import Array, Claim
from tinygrad_mlp.check.mending.judge import Judge
from tinygrad_mlp.check.mending.scope import numbers_of
from tinygrad_mlp.check.mending.sites import Site, sites_of, watched
from tinygrad_mlp.usercode.effects import callee

_ROUNDING = 1e-9  # a smaller value may be all that is left of a sum that cancels
_SAMPLES = 6  # of a site's values that are held against the true gradients


@dataclass(eq=False)
class Suspect:
    site: Site
    runs: int = 0
    known: dict[int, bool] = field(default_factory=dict)  # by run: whether its value is a right one
    feeds: frozenset[str] | None = None  # None if it could not be nudged
    feeds_the_loss: bool = False
    spills: bool = False  # whether it also feeds the right entries of a wrong gradient
    wanted: float | None = None  # for a single number, the value that would mend all that it feeds
    has_a_forward_value: bool = False  # whether its value is one that the forward has too
    turned: float = math.inf  # when it first gave a wrong value after a right one
    is_forward: bool = False  # whether it runs only while the loss is computed

    @property
    def is_cleared(self) -> bool:
        return bool(self.known) and all(self.known.values())

    @property
    def is_blank(self) -> bool:
        """Whether it only makes room, as for a sum."""
        node = self.site.node
        return isinstance(node, ast.Call) and callee(node).startswith(("zeros", "empty"))

    @property
    def goes_astray(self) -> bool:
        """Whether it works out an array that is no gradient, no slope and no value of the forward."""
        computes = self.site.is_value and isinstance(self.site.node, ast.BinOp | ast.Call)
        is_of_the_backprop = not (self.is_forward or self.feeds_the_loss or self.has_a_forward_value)
        return computes and is_of_the_backprop and not all(self.known.values())

    @property
    def telling_runs(self) -> set[int]:
        """Where a mend shows best: as long as what comes in is right, so about where its value goes wrong."""
        wrong = next((run for run, is_known in self.known.items() if not is_known), None)
        right = [run for run in self.known if wrong is None or run < wrong]
        return {right[-1], wrong or right[0]} if right else {1 if self.known else self.runs, self.runs}


def executed(judge: Judge) -> list[Suspect]:
    """The sites that a run passes, in the order in which it first does."""
    program = judge.pair.program
    sites = [site for statement in program.statements for site in sites_of(program, statement)]
    seen: dict[Site, Suspect] = {}
    in_the_loss: dict[Site, int] = defaultdict(int)

    clock = itertools.count()

    def note(site: Site, value: Any) -> Any:
        suspect = seen.setdefault(site, Suspect(site))
        suspect.runs += 1
        if len(suspect.known) < _SAMPLES and (x := numbers_of(value)) is not None and x.size > 1 and x.any():
            match, adds = judge.known.gradients.match(x), isinstance(site.tree, ast.AugAssign)
            suspect.known[suspect.runs] = bool(
                match and (adds or not match.is_a_share)
            ) or judge.known.is_a_slope(site.as_a_slope(x))
            suspect.has_a_forward_value |= judge.known.is_a_value(x) and not site.is_named_for_a_gradient
            if any(suspect.known.values()) and not suspect.known[suspect.runs]:
                suspect.turned = min(suspect.turned, next(clock))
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


def trace(suspect: Suspect, judge: Judge, before: list[Claim], right: dict[str, Array]) -> None:
    """Find what the suspect feeds. `right` marks the entries that are right already."""
    if isinstance(suspect.site.tree, ast.Expr) and suspect.site.is_value:  # it gives its result by `out=`
        return
    nudged: list[Array] = []

    def nudge(value: Any) -> Any:
        if (x := numbers_of(value)) is None or (
            x.dtype.kind in "iu" and not x.ndim and not suspect.site.is_value
        ):
            return value
        nudged.extend([x.copy()] * bool(x.size))
        if x.dtype == bool:
            return not value if isinstance(value, bool) else ~value
        size = float(np.abs(x).max(initial=0))
        size = size if size > _ROUNDING else 1
        if (
            x.dtype.kind == "f" and x.size > 1 and isinstance(value, np.ndarray)
        ):  # unevenly, or a maximum would stay put
            return value + size * np.sin(np.arange(1, x.size + 1) * 2.4).reshape(x.shape).astype(x.dtype)
        if x.dtype.kind == "f":
            return value * 1.25 + 0.125 * size
        if suspect.site.is_value:
            return value + 1
        return np.roll(value, 1)

    with judge.pair.program.changed(watched({suspect.site: nudge})):
        claims = judge.attempt(judge.claims)
        same_loss = judge.attempt(judge.truth.has_the_same_loss)
    if claims is not None and nudged:
        pairs = list(zip(before, claims, strict=True))
        suspect.feeds = frozenset(
            a.name for a, b in pairs if not np.array_equal(a.hand, b.hand, equal_nan=True)
        )
        alike = [(a, b) for a, b in pairs if a.name in right and a.hand.shape == b.hand.shape]
        suspect.spills = any(np.mean((a.hand != b.hand)[right[a.name]]) > 0.5 for a, b in alike)
        is_one_number = suspect.runs == 1 == nudged[0].size and nudged[0].dtype.kind == "f"
        if suspect.feeds and is_one_number and not judge.only_drifts:
            was = nudged[0].item()
            share = judge.share_of_the_way(before, claims, suspect.feeds)
            suspect.wanted = was + share * float(np.sum(nudge(nudged[0][()])) - was)
    suspect.feeds_the_loss = same_loss is False or (same_loss is None and bool(nudged))
