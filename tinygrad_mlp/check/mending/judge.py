"""How near an edited copy of the person's code comes to the truth."""

import math
import time
from collections.abc import Callable, Collection, Container
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import TypeVar

import numpy as np

from tinygrad_mlp.autograd.convert import same_bytes
from tinygrad_mlp.check.claims import Array, Claim
from tinygrad_mlp.check.diagnosis.factors import best_factor
from tinygrad_mlp.check.mending.known import Known
from tinygrad_mlp.check.points import clips, drift, elsewhere, other_data, other_examples
from tinygrad_mlp.check.reading import is_the_same_row
from tinygrad_mlp.check.rounding import largest
from tinygrad_mlp.check.truth import Truth
from tinygrad_mlp.usercode.source import Clock, Stop

T = TypeVar("T")
Marks = dict[str, int]  # for each gradient, how many things are wrong with it

_CLOSE = 1e-7, 2e-5  # relative, for slight mistakes and gross ones. If nearer, the full comparison is asked
_A_MULTIPLE = 1e-4  # relative, at most
_DRIFTING = 2.0
_A_PART = 0.15  # of a gradient's entries
IN_PART = 4  # the mark of a gradient that is far off, with such a part right
_EXCUSING = 0.05  # seconds for the full comparison to see that a tiny difference is harmless


class Judge:
    """Judges at a random point, where a wrong edit seldom passes, unless the mistake hides there."""

    def __init__(self, given: Truth) -> None:
        given = _with_bare_rows(given)
        self.pair, self.reading = given.pair, given.reading
        began = time.perf_counter()
        self.reading.claims(self.pair)
        self._patience = 0.2 + 20 * (time.perf_counter() - began)
        self._examples = [] if clips(self.pair) else list(other_examples(self.pair))
        self.truths = [*filter(None, [elsewhere(given, next(iter(self._examples), {}))]), given]
        reports = [truth.report(truth.claims, 0) for truth in self.truths[:-1]]
        self.truth = self.truths[0] if reports and reports[0].verdict == "fail" else given
        rows = (reports[0] if self.truth is not given else given.report(given.claims, 0)).rows
        errors = [row.error for row in rows if row.verdict == "fail" and row.error > 0]
        self.only_drifts = not any(row.verdict == "fail" for row in rows)
        self._close = float(np.clip(min(errors, default=0) / 100, *_CLOSE))
        self._on_other_examples = [
            Truth(self.pair, self.reading, {**self.truths[0].point, **x}) for x in self._examples[1:]
        ]
        self.point, self.known = self.truth.point, Known(self.truth)
        self._losses_on_other_data = list(other_data(self.truth))
        assert self.truth.reference is not None
        reference = self.truth.reference
        shapes = {name: auto.shape for name, auto in reference.auto.items()}
        self.has_a_wrong_shape = any(c.hand.shape != shapes.get(c.name, c.hand.shape) for c in given.claims)
        self._allowed = {name: 2 * largest(reference.tolerance(name)) for name in reference.auto}
        self.zero_gradients = {
            name for name, x in reference.auto.items() if largest(x) <= self._allowed[name]
        }

    def attempt(self, run: Callable[[], T]) -> T | None:
        """None if the edited code raises, exits or takes too long."""
        with suppress(Exception, SystemExit, Stop), Clock.limited(self._patience):
            return run()
        return None

    def claims(self) -> list[Claim]:
        return self.reading.claims(self.pair, self.point)

    def marks(self, claims: list[Claim]) -> Marks:
        claims = self.truth.prepared(claims)
        versions = self.truth.gradients(claims)
        marks = {c.name: min(self._faults(c, autos[c.name]) for autos in versions) for c in claims}
        is_off = self.only_drifts and not any(marks.values()) and self._drift()
        return dict.fromkeys(marks, 1) if is_off else marks

    def right_entries(self, claims: list[Claim]) -> dict[str, Array]:
        """Of the wrong gradients that have many right entries, as weights that are laid out in one row do."""
        claims, found = self.truth.prepared(claims), {}
        autos = self.truth.gradients(claims)[0]
        for claim in [claim for claim in claims if claim.hand.shape == autos[claim.name].shape]:
            found[claim.name] = np.isclose(claim.hand, autos[claim.name], self._close, 0) & (claim.hand != 0)
        return {name: mask for name, mask in found.items() if _A_PART < np.mean(mask) < 1}

    def _faults(self, claim: Claim, auto: Array) -> int:
        """0 if it is right, 1 for a factor or a shape, 2 for both, 3 if it is near, and more if it is not."""
        hand, misshapen = claim.hand, claim.hand.shape != auto.shape
        if hand.size != auto.size:
            return 7
        allowed = self._close * largest(auto) + self._allowed[claim.name] + 2 * claim.noise
        hand, auto = hand.ravel(), auto.ravel()
        if np.abs(hand - auto).max(initial=0) <= allowed:
            return misshapen
        t = best_factor(hand, auto)
        # Numbers that are next to nothing are within rounding of a small enough multiple of anything.
        leeway = t and min(allowed * max(1, 1 / abs(t)), max(allowed, _A_MULTIPLE * largest(auto)))
        if hand.size > 1 and t and np.abs(hand / t - auto).max() <= leeway:
            is_convention = claim.intermediate and t > 1 and abs(t - round(t)) < 1e-6
            return misshapen + (not is_convention)
        is_far = largest(hand - auto) > 0.03 * largest(auto) or np.isnan(t)
        in_part = np.mean((np.abs(hand - auto) <= allowed) & (np.abs(auto) > allowed)) > _A_PART
        return misshapen + (3 if not is_far else IN_PART if in_part else 5)

    def share_of_the_way(self, before: list[Claim], after: list[Claim], names: Container[str]) -> float:
        """How far from `before` to `after` these gradients are nearest the truth; NaN if misshapen."""
        step = self.truth.fitted_step(before)[0] if self.reading.fits_the_step(self.pair) else 1
        autos = self.truth.gradients(before)[0]
        pairs = [(a, b) for a, b in zip(before, after, strict=True) if a.name in names and a.name in autos]
        if not pairs or any(not a.hand.shape == b.hand.shape == autos[a.name].shape for a, b in pairs):
            return math.nan
        missing = np.concatenate([np.ravel(step * autos[a.name] - a.hand) for a, _ in pairs])
        return best_factor(missing, np.concatenate([np.ravel(b.hand - a.hand) for a, b in pairs]))

    def oddness_of_the_step(self, claims: list[Claim]) -> float:
        """A cost for how far a fitted step is from any rate in the code, and for one that is not steady."""
        if not self.reading.fits_the_step(self.pair):
            return 0
        step = self.truth.fitted_step(claims)[0]
        gaps = [abs(math.log2(step / rate)) for rate in self.truth.rates]
        cost = 0.15 * min(*gaps, 3) if gaps else 0.04 * max(0, 4 + math.log10(step))
        return cost + _DRIFTING * bool(self.attempt(self._drift))

    def _drift(self) -> float:
        return drift(self._on_the_same_data)

    @cached_property
    def _on_the_same_data(self) -> list[Truth]:
        """Another batch may have another size."""
        given = self.truths[-1]
        return [*filter(None, [elsewhere(given, {})]), given] if self._examples else self.truths

    @cached_property
    def on_other_data(self) -> list[Truth]:
        found = []
        for point, _ in self._losses_on_other_data:
            with suppress(Exception):  # the backprop may need the data as it is
                found.append(Truth(self.pair, self.reading, point))
        return found

    def leans_on_the_data(self) -> bool:
        """Whether the code as it now stands fails on other data, as `x` for `x**2` passes on 0s and 1s."""
        return any(self.attempt(partial(self._passes_at, truth)) is False for truth in self.on_other_data)

    def _passes_at(self, truth: Truth, only: Collection[str] = ()) -> bool:
        claims = self.reading.claims(self.pair, truth.point)
        if not truth.has_the_same_loss():
            return False
        if not only:
            return bool(truth.report(claims, _EXCUSING))
        labels = {claim.label for claim in claims if claim.name in only}
        return all(row.verdict == "pass" for row in truth.report(claims, 0).rows if row.name in labels)

    def passes(self, only: Collection[str] = ()) -> bool:
        """Whether the code as it now stands has the loss it had, and passes at every point: in full, or
        `only` for these gradients."""
        with suppress(Exception, Stop):
            if not all(same_bytes(self.pair.value(x), loss) for x, loss in self._losses_on_other_data):
                return False
            truths = [*self.truths, *self._on_other_examples]
            return len(self.truths) > 1 and all(self._passes_at(truth, only) for truth in truths)
        return False


def spoils(before: Marks, after: Marks) -> bool:
    """Whether a gradient that was right but for a factor or a shape is now worse than that."""
    return any(faults > 2 >= before[name] for name, faults in after.items())


def _with_bare_rows(given: Truth) -> Truth:
    """A gradient of shape (n,) for (1, n) passes once its numbers are right, so only those need mending.

    Where it is the only one, and just off by a factor, the shape is told as well.
    """
    reading, autos = given.reading, given.gradients(given.claims)[0]
    bare = [c for c in given.claims if c.name in autos and is_the_same_row(c.hand.shape, autos[c.name].shape)]
    pairs = {c.name: (c.hand.ravel(), autos[c.name].ravel()) for c in bare}
    rows = {
        name
        for name, (hand, auto) in pairs.items()
        if len(pairs) > 1 or not np.allclose(hand, best_factor(hand, auto) * auto)
    }
    return Truth(given.pair, replace(reading, as_rows=reading.as_rows | rows), given.point) if rows else given
