"""Pass, fail or inconclusive, for one gradient against its reference."""

from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from tinygrad_mlp.check.claims import Array, Claim, Gradients
from tinygrad_mlp.check.report import Row, Verdict
from tinygrad_mlp.check.rounding import largest

Precision: TypeAlias = "np.finfo[np.floating]"  # quoted, as NumPy 2.1 cannot subscript it


def noise_of(claims: list[Claim]) -> dict[str, float]:
    return {claim.name: claim.noise for claim in claims}


@dataclass
class Reference:
    """The true gradients, and how far from them a right answer may lie.

    Each entry is allowed `relative` times the largest in its gradient, plus the claim's `noise`, its own
    `slack` for rounding and its `leeway` at a kink. A further `doubt` is room in which the reference cannot
    tell right from wrong.
    """

    auto: Gradients
    precision: Precision
    relative: float
    noise: dict[str, float] = field(default_factory=dict)
    slack: Gradients = field(default_factory=dict)
    leeway: Gradients = field(default_factory=dict)
    doubt: Gradients = field(default_factory=dict)
    tie_counted_twice: bool = False

    def tolerance(self, name: str) -> Array:
        # A gradient that is 0 throughout has no size of its own, and other algebra may leave rounding.
        scale = largest(self.auto[name]) or max(map(largest, self.auto.values()))
        floor = self.relative * scale + float(self.precision.tiny / self.precision.eps)
        return np.asarray(
            floor + self.noise.get(name, 0.0) + self.slack.get(name, 0.0) + self.leeway.get(name, 0.0)
        )

    def agrees(self, claim: Claim, factor: int) -> bool:
        fits = claim.hand.shape == self.auto[claim.name].shape
        return fits and not (self._distance(claim, factor) > self.tolerance(claim.name)).any()

    def factor(self, claim: Claim) -> int:
        """Of the factors that the claim may carry, the one that brings it nearest."""
        if len(claim.factors) == 1 or claim.hand.shape != self.auto[claim.name].shape:
            return claim.factors[0]
        return min(claim.factors, key=lambda k: largest(claim.hand - k * self.auto[claim.name]))

    def _distance(self, claim: Claim, factor: int) -> Array:
        """Entry by entry; NaN where the reference has no finite answer to hold the claim to."""
        auto, hand = self.auto[claim.name], claim.hand.astype(np.float64) / factor
        distance = np.abs(hand - auto)
        if np.isfinite(distance).all():
            return np.asarray(distance)
        distance = np.where(np.isnan(hand), np.inf, distance)
        return np.where(hand == auto, 0, np.where(np.isfinite(auto), distance, np.nan))

    def judge(self, claim: Claim) -> Row:
        auto, hand = self.auto[claim.name], claim.hand
        if hand.shape != auto.shape:
            everywhere = np.ones(auto.shape, bool)
            return Row(claim.label, "fail", np.inf, hand, auto, everywhere, f"has shape {hand.shape}")
        factor = self.factor(claim)
        if not claim.convention_seen and not self.agrees(claim, factor):
            factor = 1
        distance, tolerance = self._distance(claim, factor), self.tolerance(claim.name)
        wrong = (distance > tolerance + self.doubt.get(claim.name, 0.0)) | np.isinf(distance)
        worst = float(np.fmax.reduce(distance, None, initial=0.0))
        scale = max(largest(auto), largest(hand) / factor)
        verdict: Verdict = "inconclusive"
        if wrong.any():
            verdict, remark = "fail", "holds NaN or infinity" if np.isinf(worst) else ""
        elif np.isnan(distance).any():
            remark = "the reference is not finite here"
        elif (distance > tolerance).any():
            remark = "depends on the slopes chosen at kinks"
        elif (
            worst > np.sqrt(self.precision.eps) and worst > 0.01 * scale and not self._is_precise(claim.name)
        ):
            remark = "rounding is as large as the difference"
        else:
            verdict, remark = "pass", f"carries a factor {factor}" if factor != 1 else ""
        error = worst / scale if 0 < worst < np.inf else worst
        return Row(
            claim.label, verdict, error, hand, auto * factor, wrong, remark, largest(tolerance) * factor
        )

    def _is_precise(self, name: str) -> bool:
        rounding = self.slack.get(name, 0.0) + self.noise.get(name, 0.0)
        return bool(np.all(rounding <= 0.01 * largest(self.auto[name])))
