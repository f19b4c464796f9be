"""The reference from the tape: allow for rounding, kinks and conventions."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial

import numpy as np

from tinygrad_mlp.check import rounding
from tinygrad_mlp.check.backward import Backward, Edits
from tinygrad_mlp.check.claims import Array, Claim, Gradients
from tinygrad_mlp.check.kinks import Kinks
from tinygrad_mlp.check.verdicts import Precision, Reference, noise_of
from tinygrad_mlp.explain.recorded import Run
from tinygrad_mlp.explain.steps import in_steps


class ByTape:
    """Claims held against one recorded run. `claims` are in backward order, with their allowed factors."""

    def __init__(self, run: Run, claims: list[Claim], precision: Precision) -> None:
        self.literal = run
        self.backward = backward = Backward(in_steps(run), claims)
        self.given = backward.in_order(claims)
        if any(node.dtype == np.float32 for node in backward.nodes):
            precision = max(precision, np.finfo(np.float32), key=lambda p: float(p.eps))
        self.eps = float(precision.eps)
        # A plain running sum of n terms loses about √n roundings.
        longest = max((side for node in backward.nodes for side in node.shape), default=1)
        relative = self.eps * max(32, 4 * math.sqrt(longest))
        self.reference = Reference(backward.gradients({}), precision, relative, noise_of(claims))
        self.kinks = Kinks(backward, self.eps)
        self.slopes: Edits = {}
        self.claims = self._with_factors()
        if self.failing():  # most right answers are close enough without the dearer allowances
            self._allow_for_rounding()
            self._choose_slopes()

    def failing(self) -> list[Claim]:
        return [c for c in self.claims if not self.reference.agrees(c, self.reference.factor(c))]

    def _use(self, slopes: Edits) -> int:
        self.slopes, self.reference.auto = slopes, self.backward.gradients(slopes)
        self.claims = self._with_factors()
        return len(self.failing())

    def _allow_for_rounding(self) -> None:
        slack = self.reference.slack = rounding.spread(self.backward, self.kinks.at(0.6), self.eps)
        # Nobody differentiates the 1e-12 in log(p + 1e-12).
        if bare := rounding.without_guards(self.literal, rounding.HARMLESS_GUARD):
            for name, g in Backward(in_steps(bare), self.given).gradients({}).items():
                auto = self.reference.auto[name]
                effect = rounding.largest(g - auto)
                slack[name] += 2 * effect if effect <= rounding.HARMLESS_ERROR * rounding.largest(auto) else 0

    def _choose_slopes(self) -> None:
        choices = self.kinks.usual()
        usual = min(choices, key=self._use) if self.kinks.count else next(choices)
        if not self._use(usual) or not self.kinks.count:
            return
        reach = self.kinks.reach()
        rows = [(self.reference.judge(claim), reach[claim.name]) for claim in self.failing()]
        if any(np.isinf(row.error) or (row.wrong & ~reached).any() for row, reached in rows):
            return  # no choice of slopes could mend those entries
        sizes = {name: rounding.largest(g) for name, g in self.backward.gradients(self.kinks.at(0.6)).items()}
        fitted = self.kinks.fit(self._misses(sizes))
        if fitted is None:
            self.reference.doubt = {name: np.where(reached, np.inf, 0) for name, reached in reach.items()}
            return
        # Where two small slopes multiply, the fit finds them only to about the square root of the rounding.
        self.reference.leeway = {name: 1e-7 * sizes[name] * reached for name, reached in reach.items()}
        if self._use(fitted):
            self.reference.leeway = {}
            self._use(usual)

    def _misses(self, typical: dict[str, float]) -> Callable[[Gradients], Array]:
        """How far gradients lie from the claims, as one vector in which every claim counts the same."""
        hands = {claim.name: claim.hand / self.reference.factor(claim) for claim in self.claims}
        sizes = {name: max(rounding.largest(hand), typical[name]) or 1.0 for name, hand in hands.items()}
        return lambda auto: np.nan_to_num(
            np.concatenate([np.ravel(auto[n] - h) / sizes[n] for n, h in hands.items()])
        )

    def _with_factors(self) -> list[Claim]:
        """Let intermediates be m times too large, for people who divide by m in dW rather than in dZ.

        That ends where an intermediate already has the 1/m, and does not hold if the parameters lack it too.
        """
        reference, backward = self.reference, self.backward
        telling = [claim for claim in self.given if reference.auto[claim.name].any()]
        right = [claim for claim in telling if reference.agrees(claim, 1)]
        if len(right) == len(telling):
            return self.given
        shapes = [backward.node_of[claim.name].shape for claim in self.given if claim.intermediate]
        counts = [m for m in sorted(backward.counts) if m in backward.divisors or all(m in s for s in shapes)]
        arguments = [claim for claim in telling if not claim.intermediate]
        if not any(claim in right for claim in arguments):
            counts = [m for m in counts if not any(reference.agrees(claim, m) for claim in arguments)]
        divided = backward.before(backward.node_of[claim.name] for claim in right if claim.intermediate)
        free = [c for c in self.given if c.intermediate and backward.node_of[c.name] not in divided]
        seen = [m for m in counts if any(reference.agrees(claim, m) for claim in free if claim in telling)]
        allow = partial(dataclasses.replace, factors=(1, *(seen or counts)), convention_seen=bool(seen))
        return [allow(claim) if claim in free else claim for claim in self.given]
