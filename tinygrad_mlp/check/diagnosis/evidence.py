"""When a replay counts as giving the person's numbers."""

import numpy as np

from tinygrad_mlp.check.claims import Array, Claim, Gradients
from tinygrad_mlp.check.rounding import largest
from tinygrad_mlp.check.verdicts import Reference


class Evidence:
    """The person's numbers, and how nearly a replay must give them. Also keeps account of the work left."""

    def __init__(self, claims: list[Claim], reference: Reference, seconds: float) -> None:
        self.claims, self.seconds = claims, seconds
        self.allowed: dict[str, float] = {}
        for claim in claims:
            auto = reference.auto[claim.name]
            allowed = 2 * largest(reference.tolerance(claim.name)) + 8 * reference.relative * largest(
                claim.hand
            )
            verdict = reference.judge(claim).verdict
            if claim.hand.shape == auto.shape and verdict != "pass":
                # To explain a difference is to leave little of it, however small it was.
                gap = largest(claim.hand / reference.factor(claim) - auto) or np.inf
                growth = max(1, largest(claim.hand) / (largest(auto) or np.inf))
                allowed = min(
                    allowed * growth + 1e-9 * min(gap, largest(claim.hand)),
                    (0.03 if verdict == "fail" else 1e-6) * gap,
                )
            self.allowed[claim.name] = allowed

    def distance(self, claim: Claim, result: Array) -> float:
        hand = claim.hand
        if hand.shape != result.shape or (np.isfinite(hand) != np.isfinite(result)).any():
            return np.inf
        return min(largest((hand if k == 1 else hand / k) - result) for k in claim.factors)

    def reproduces(self, claim: Claim, result: Array) -> bool:
        return self.distance(claim, result) <= self.allowed[claim.name] and bool(
            np.isfinite(result).any() or not result.size
        )

    def unexplained(self, results: Gradients) -> list[Claim]:
        return [claim for claim in self.claims if not self.reproduces(claim, results[claim.name])]

    def error(self, results: Gradients) -> float:
        """The worst relative error, leaving out gradients that are nothing but rounding."""
        sizes = {claim: largest(results[claim.name]) for claim in self.claims}
        errors = [
            self.distance(c, results[c.name]) / size
            for c, size in sizes.items()
            if size > self.allowed[c.name]
        ]
        return max(errors, default=0.0)
