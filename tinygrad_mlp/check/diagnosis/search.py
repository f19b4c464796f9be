"""Replay the backward pass with one thing changed at a time, until it gives the person's numbers.

Each round takes the first gradient that is still wrong and keeps the change that mends it and most of the
rest.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.records import value_of
from tinygrad_mlp.check.backward import Backward, Edge, Edits, Share, op_name
from tinygrad_mlp.check.claims import Array, Claim, Gradients
from tinygrad_mlp.check.diagnosis import mishandling
from tinygrad_mlp.check.diagnosis.catalogue import MISTAKES, Slips
from tinygrad_mlp.check.diagnosis.evidence import Evidence
from tinygrad_mlp.check.diagnosis.factors import best_factor, simple_fraction
from tinygrad_mlp.check.diagnosis.sites import Fitted, Rules, Scene, Site, Slip

_MOST_KINDS_OF_MISTAKE = 3
_SMALL_SHARE = 1 / 8

Mistake = Callable[[Site], Slips]
Proposal = list[tuple[Site, Any]]  # one Slip or Fitted, at one site or at many


@dataclass
class Change:
    """A mistake that mends the claims in `mends`, the first of them in backward order first."""

    kind: str
    text: str
    sites: list[Site] = field(default_factory=list)
    used: Any = None
    edits: Edits = field(default_factory=dict)
    results: Gradients = field(default_factory=dict)  # gradients that were mishandled once finished
    due: tuple[int, ...] = ()  # the shape that such a gradient should have had
    mends: list[Claim] = field(default_factory=list)
    mistake: Mistake | None = None
    rivals: list["Change"] = field(default_factory=list)  # of other kinds, giving the same numbers

    @property
    def site(self) -> Site | None:
        """The one to speak of. The first and last steps of a loop are often special cases."""
        return self.sites[len(self.sites) // 2] if self.sites else None


class Search:
    """One attempt to explain the evidence, on one form of the tape, or on bare gradients without one."""

    def __init__(self, evidence: Evidence, backward: Backward | None, edits: Edits, autos: Gradients) -> None:
        self.evidence, self.backward, self.edits = evidence, backward, dict(edits)
        self.autos = autos if backward is None else backward.gradients(edits)
        self.mishandled: Gradients = {}
        self.changes: list[Change] = []
        self.wrong = evidence.unexplained(self.autos)

    @property
    def results(self) -> Gradients:
        return self.autos | self.mishandled

    def run(self) -> bool:
        """Whether the changes that it finds reproduce every number."""
        while self.wrong:
            change = self._best_change()
            if (
                change is None
                or len({(c.kind, c.mistake) for c in [*self.changes, change]}) > _MOST_KINDS_OF_MISTAKE
            ):
                return False
            self.changes.append(change)
            self.edits |= change.edits
            self.mishandled |= change.results
            self.autos = self.autos if self.backward is None else self.backward.gradients(self.edits)
            self.wrong = self.evidence.unexplained(self.results)
        return True

    def _best_change(self) -> Change | None:
        best: Change | None = None
        found = []
        for change in self._changes_that_mend(self.wrong[0]):
            if change is None:  # what follows is less likely, and is tried only for want of anything else
                if best is not None:
                    break
            elif mends := self._mended_by(change):
                change.mends = mends
                found.append(change)
                best = max(best or change, change, key=lambda c: len(c.mends))
                if best is change and self._settles(change):
                    break
        if best is not None and _says_little(self.wrong[0]):
            # Any array of zeros, used in place of another, would give zeros.
            found = [c for c in found if c.used is None or value_of(c.used).any()]
            kinds = {c.kind: c for c in reversed(found) if c.mends == best.mends and c.kind != best.kind}
            best.rivals = list(kinds.values())[::-1]
        return best

    def _mended_by(self, change: Change) -> list[Claim]:
        """Nothing, unless the first wrong claim is among them and no right one is spoiled."""
        autos = self.autos
        if self.backward and change.edits:
            autos = self.backward.gradients(self.edits | dict(change.edits))
        left = self.evidence.unexplained(autos | self.mishandled | change.results)
        useful = self.wrong[0] not in left and set(left) <= set(self.wrong)
        return [claim for claim in self.wrong if claim not in left] if useful else []

    def _settles(self, change: Change) -> bool:
        """Whether there is no need to look further: it mends everything, or repeats the last mistake."""
        if self.changes and change.text == self.changes[-1].text:
            return len(change.mends) >= min(len(self.changes[-1].mends), len(self.wrong))
        return change.mends == self.wrong and not _says_little(self.wrong[0])

    def _changes_that_mend(self, claim: Claim) -> Iterator[Change | None]:
        auto = self.autos[claim.name]
        scene = None if self.backward is None else Scene(self.backward, dict(self.edits))
        yield from self._mishandlings(claim, mishandling.of_layout(claim, auto, scene))
        if scene is not None and claim.hand.shape == auto.shape:
            trials = _Trials(self.evidence, scene, claim)
            right = [c for c in self.evidence.claims if c not in self.wrong and self.autos[c.name].any()]
            # A mistake spoils all that lies behind it, so sites with a right gradient behind them come last.
            vouched = scene.backward.after(scene.backward.node_of[c.name] for c in right)
            likely = [site for site in trials.sites if site.parent not in vouched]
            again = [change.mistake for change in self.changes if change.mistake]
            for sites in (likely, trials.sites)[: 1 + (len(likely) < len(trials.sites))]:
                for mistake in dict.fromkeys([*again, *MISTAKES]):
                    yield from trials.of(mistake, sites)
                yield None
                yield from trials.of_the_postponed()
                yield None
                yield from trials.with_a_factor()
                yield None
        counts = set() if self.backward is None else self.backward.divisors
        yield from self._mishandlings(claim, mishandling.of_values(claim, self.autos, counts))

    def _mishandlings(self, claim: Claim, found: Iterator[mishandling.Mishandling]) -> Iterator[Change]:
        for kind, text, result in found:
            if self.evidence.reproduces(claim, result):
                yield Change(kind, text, results={claim.name: result}, due=self.autos[claim.name].shape)


class _Trials:
    """Wrong rules, tried on one claim with a walk that goes no further than it must."""

    def __init__(self, evidence: Evidence, scene: Scene, claim: Claim) -> None:
        self.evidence, self.scene, self.claim = evidence, scene, claim
        backward = scene.backward
        self.target = backward.node_of[claim.name]
        self.within = backward.after([self.target])
        self.sites = [
            Site(scene, edge)
            for node in backward.nodes
            if node in self.within
            for edge in backward.consumers[node]
        ]
        self.postponed: list[tuple[Mistake, Proposal]] = []
        self.proportional: list[tuple[Change, Array]] = []

    def of(self, mistake: Mistake, sites: list[Site]) -> Iterator[Change]:
        for proposal, share in self._proposals(mistake, sites):
            if share >= _SMALL_SHARE:
                yield from self._tried(mistake, proposal)
            else:
                self.postponed.append((mistake, proposal))

    def of_the_postponed(self) -> Iterator[Change]:
        """Slips at a few sites out of many alike. On a long tape they would use up the work that there is."""
        postponed, self.postponed = self.postponed, []
        for mistake, proposal in postponed:
            yield from self._tried(mistake, proposal)

    def _tried(self, mistake: Mistake, proposal: Proposal) -> Iterator[Change]:
        if self.evidence.seconds > 0:
            # A wrong rule whose shapes do not fit could not have been run by the person either.
            with suppress(ValueError, IndexError):
                for change in (self._fit if isinstance(proposal[0][1], Fitted) else self._try)(proposal):
                    change.mistake = mistake
                    yield change

    def _proposals(self, mistake: Mistake, sites: list[Site]) -> Iterator[tuple[Proposal, float]]:
        """Each slip alone, then at all like sites, as in a loop; with its share of its role's sites."""
        by_role: dict[Hashable, Proposal] = defaultdict(list)
        groups: dict[Hashable, Proposal] = defaultdict(list)
        role_of: dict[int, Hashable] = {}
        singles = []
        for site in sites:
            for slip in mistake(site) if self.evidence.seconds > 0 else ():
                self.evidence.seconds -= 1e-5 + 2e-9 * site.out.size
                label = (slip.key, getattr(slip, "text", None), site.step)
                role = role_of[id(slip)] = (*label, site.position, site.parent.op is None)
                marks = [self.scene.landmarks[node][1] for node in (site.parent, site.node)]
                singles.append([(site, slip)])
                by_role[role].append((site, slip))
                for alike in (
                    label,
                    (role, op_name(site.parent), site.x.shape),
                    (role, marks[0]),
                    (role, *marks),
                ):
                    groups[alike].append((site, slip))
        proposals = [*singles, *by_role.values(), *groups.values()]
        for proposal in {
            tuple(id(slip) for _, slip in proposal): proposal for proposal in proposals
        }.values():
            yield proposal, len(proposal) / len(by_role[role_of[id(proposal[0][1])]])

    def _result(self, edits: Edits) -> Array:
        self.evidence.seconds -= self.scene.backward.seconds + 1e-8 * self.claim.hand.size
        return self.scene.backward.pull({**self.scene.edits, **edits}, [self.target], self.within)[
            self.target
        ]

    def _try(self, proposal: Proposal) -> Iterator[Change]:
        slip: Slip = proposal[len(proposal) // 2][1]
        edits = _edits([(site, slip.rules) for site, slip in proposal])
        change = Change(slip.kind, slip.text, [site for site, _ in proposal], slip.used, edits)
        result = self._result(edits)
        if self.evidence.reproduces(self.claim, result):
            yield change
        elif (t := simple_fraction(best_factor(self.claim.hand, result))) and self.evidence.reproduces(
            self.claim, t * result
        ):
            self.proportional.append((change, result))

    def _fit(self, proposal: Proposal) -> Iterator[Change]:
        fitted: Fitted = proposal[0][1]

        def edits(t: float) -> Edits:
            return _edits([(site, slip.rules(t)) for site, slip in proposal])

        start = self._result(edits(0))
        unit = self._result(edits(1)) - start
        fits = [best_factor(self.claim.hand / factor - start, unit) for factor in self.claim.factors]
        guesses = [
            t
            for fit in fits
            for t in (simple_fraction(fit), None if fitted.simple or np.count_nonzero(unit) < 3 else fit)
        ]
        tries = [
            t for t in guesses if t is not None and self.evidence.reproduces(self.claim, start + t * unit)
        ]
        if (
            fitted.simple and len(proposal) > 1
        ):  # along a chain of sites the factors multiply, and no line fits
            tries += [0.0, -1.0]
        for t in dict.fromkeys(tries):
            words = fitted.words(t)
            if words and self.evidence.reproduces(self.claim, self._result(edits(t))):
                yield Change(*words, [site for site, _ in proposal], edits=edits(t))

    def with_a_factor(self) -> Iterator[Change]:
        """Slips that gave the person's numbers but for a simple factor."""
        while self.proportional:
            change, result = self.proportional.pop(0)
            for factor in self.claim.factors:
                if t := simple_fraction(best_factor(self.claim.hand / factor, result)):
                    edits = {edge: _scaled(rule, t) for edge, rule in change.edits.items()}
                    text = f"{change.text}, and the result is multiplied by {t:.6g}"
                    yield Change(change.kind, text, change.sites, change.used, edits, mistake=change.mistake)


def _says_little(claim: Claim) -> bool:
    """Zeros, or a single number, fit many mistakes."""
    return int(np.count_nonzero(claim.hand)) < 2


def _edits(rules: list[tuple[Site, Rules]]) -> dict[Edge, Share]:
    return {
        edge: rule
        for site, own in rules
        for edge, rule in ({site.edge: own} if callable(own) else own).items()
    }


def _scaled(rule: Share, t: float) -> Share:
    return lambda g: None if (share := rule(g)) is None else t * share
