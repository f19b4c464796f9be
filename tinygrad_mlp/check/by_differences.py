"""The reference from finite differences."""

import re

import numpy as np

from tinygrad_mlp.check.claims import Claim, Gradients
from tinygrad_mlp.check.differences import Differences
from tinygrad_mlp.check.rounding import HARMLESS_ERROR, largest
from tinygrad_mlp.check.verdicts import Precision, Reference, noise_of

_MARGIN = 8  # times the estimated error


def by_layer(claims: list[Claim]) -> list[Claim]:
    """Backward order, as far as names such as `W2` and `layers[1].W` tell it."""
    return sorted(claims, key=lambda claim: [-int(n) for n in re.findall(r"\d+", claim.name)[:1] or [0]])


def by_differences(differences: Differences, claims: list[Claim], precision: Precision) -> Reference:
    reference = Reference({}, precision, max(256 * float(precision.eps), 1e-10), noise_of(claims))
    for claim in claims:
        name = claim.name
        reference.auto[name], error, jump = differences.gradient(name, claim.hand)
        # A single estimate of an error can be small by luck, which the array's median is not.
        reference.slack[name] = _MARGIN * np.maximum(error, np.median(error) if error.size else 0)
        if (kinked := jump > reference.slack[name] + 1e-9 * largest(reference.auto[name])).any():
            reference.leeway[name] = kinked * jump / 2
    reference.relative = max(reference.relative, _room_for_an_epsilon(reference, claims))
    if all(reference.agrees(claim, 1) for claim in claims) and _counts_a_tie_twice(
        differences, reference.leeway, claims
    ):
        reference.leeway, reference.tie_counted_twice = {}, True
    elif sum(map(np.count_nonzero, reference.leeway.values())) > 1:
        # Where several kinks meet, valid slopes can lie outside the two one-sided ones.
        reference.doubt = {name: (x > 0) * 8 * largest(x) for name, x in reference.leeway.items()}
    return reference


def _room_for_an_epsilon(reference: Reference, claims: list[Claim]) -> float:
    """The 1e-9 of a `log(p + 1e-9)` cannot be taken out of a forward that is not on the tape.

    But it moves every gradient, so the one that agrees best shows how much it can matter.
    """
    errors = [reference.judge(claim).error for claim in claims if reference.auto[claim.name].any()]
    return min(1000 * min(errors, default=0.0), HARMLESS_ERROR / 10)


def _counts_a_tie_twice(differences: Differences, leeway: Gradients, claims: list[Claim]) -> bool:
    """Moved together, tied entries stay tied. The function is then smooth, and their shares must add up."""
    together = {name: (x > 0).astype(float) for name, x in leeway.items()}
    hands = {claim.name: claim.hand for claim in claims}
    if not together or differences.centre.shape or any(hands[n].shape != x.shape for n, x in leeway.items()):
        return False
    slope = differences.along(together)
    total = sum(np.vdot(hands[name], direction) for name, direction in together.items())
    tolerance = 1e-4 * max(map(largest, leeway.values())) + _MARGIN * slope.error
    return bool(abs(slope.jump) <= tolerance < abs(total - slope.value))
