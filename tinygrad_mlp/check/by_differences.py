"""The reference from finite differences."""

import re
from collections.abc import Callable

import numpy as np

from tinygrad_mlp.check.claims import Array, Claim, Gradients
from tinygrad_mlp.check.differences import Differences
from tinygrad_mlp.check.rounding import largest
from tinygrad_mlp.check.verdicts import Reference

_MARGIN = 8  # times the estimated error


def by_layer(claims: list[Claim]) -> list[Claim]:
    """Backward order, as far as names such as `W2` and `layers[1].W` tell it."""
    return sorted(claims, key=lambda claim: [-int(n) for n in re.findall(r"\d+", claim.name)[:1] or [0]])


def by_differences(
    f: Callable[[Gradients], Array], point: Gradients, claims: list[Claim], precision: np.finfo[np.floating]
) -> Reference:
    differences = Differences(f, point)
    reference = Reference({}, precision, max(256 * float(precision.eps), 1e-10))
    room: Gradients = {}
    for claim in claims:
        name = claim.name
        reference.auto[name], error, jump = differences.gradient(name, claim.hand)
        # A single estimate of an error can be small by luck, which the array's median is not.
        slack = _MARGIN * np.maximum(error, np.median(error) if error.size else 0)
        room[name] = np.where(jump > slack, jump / 2, 0)
        reference.slack[name] = slack + room[name]
        # Where several kinks meet, valid slopes can lie outside the two one-sided ones.
        reference.doubt[name] = np.where(room[name] > 0, 8 * largest(room[name]), 0) * (
            np.count_nonzero(jump > slack) > 1
        )
    if not differences.centre.shape and _counts_a_tie_twice(differences, reference, room, claims):
        reference.slack = {name: slack - room[name] for name, slack in reference.slack.items()}
        reference.doubt = {}
    return reference


def _counts_a_tie_twice(
    differences: Differences, reference: Reference, room: Gradients, claims: list[Claim]
) -> bool:
    """Moved together, tied entries stay tied. The function is then smooth, and their shares must add up."""
    together = {name: (width > 0).astype(float) for name, width in room.items() if width.any()}
    fitting = [
        claim for claim in claims if claim.name in together and claim.hand.shape == room[claim.name].shape
    ]
    if not fitting or len(fitting) < len(together):
        return False
    slope = differences.along(together)
    total = sum(np.vdot(claim.hand, together[claim.name]) for claim in fitting)
    tolerance = 1e-4 * max(map(largest, room.values())) + _MARGIN * slope.error
    return bool(abs(slope.jump) <= tolerance < abs(total - slope.value))
