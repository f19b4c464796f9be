"""Other points than the person's own, at which right code passes too."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from tinygrad_mlp.autograd.convert import same_bytes
from tinygrad_mlp.check.claims import Array
from tinygrad_mlp.check.pair import Pair, Point
from tinygrad_mlp.check.rounding import largest
from tinygrad_mlp.check.spelling import DATA, as_a_target
from tinygrad_mlp.check.truth import Truth

_CLIPPED_GRADIENT = re.compile(r"(?i:clip)\w*\((\w+\.)*(d|g\b|\w*[Gg]rad)")  # larger weights would reach it
_RESCALING = re.compile(r"sqrt|norm\b|abs\(|\*\* ?\(?(0?\.5|1 ?/ ?2)|(?i:clip|rms)")
_EARLIER = re.compile(r"_?(last|old|prev(ious)?)_?", re.I)
_MOST_ARRAYS = 30
_STEADY = 1e-3  # relative


def clips(pair: Pair) -> bool:
    return any(_CLIPPED_GRADIENT.search(statement.text) for statement in pair.program.statements)


def other_examples(pair: Pair) -> Iterator[Point]:
    """As precise as the one that runs start from."""
    for example in pair.examples:
        if not all(np.array_equal(x, pair.start(name)) for name, x in example.items()):
            arrays = {name: x for name, x in example.items() if np.ndim(x)}
            yield {**example, **{n: x.astype(np.result_type(x, pair.start(n))) for n, x in arrays.items()}}


def other_data(truth: Truth) -> Iterator[tuple[Point, Array]]:
    """The inputs moved a little, and other targets if they are one number, or 0s and 1s. With the loss."""
    pair, rng = truth.pair, np.random.default_rng(2)
    claimed = {claim.name for claim in truth.claims}
    data = {n: pair.start(n) for n in truth.reading.quantities.parameters if n not in claimed}
    singles = {n: x for n, x in data.items() if np.size(x) == 1 and as_a_target(n) > 0}
    targets = {n: (1 - x if x in (0, 1) else x / 2) for n, x in singles.items()}
    labels = {n: pair.start(n) for n in pair.entries if n not in claimed and as_a_target(n) > 0}
    targets |= {n: 1 - x for n, x in labels.items() if _are_yes_or_no(x)}
    inputs = {
        n: x + rng.uniform(0.05, 0.2, np.shape(x)) * (largest(np.asarray(x)) or 1)
        for n, x in data.items()
        if DATA.fullmatch(n.rstrip("0123456789")) and as_a_target(n[:1]) <= 0 >= as_a_target(n)
    }
    for point in [{**truth.point, **moved} for moved in (inputs, targets) if moved]:
        with suppress(Exception):  # they may be indices
            yield point, pair.value(point)


def _are_yes_or_no(x: object) -> bool:
    """One for each example, as one-hot rows are not, or a single one."""
    if not isinstance(x, np.ndarray) or x.dtype == bool or x.size != max(x.shape, default=1):
        return False
    return np.array_equal(np.unique(x), [0, 1]) and x.sum() > 1


def elsewhere(given: Truth, example: Point) -> Truth | None:
    """Drawn afresh, so that other units are active, and large enough for activations to bend. If the loss
    needs their signs or their range, or gradients are clipped, each entry moves by a few per cent instead."""
    pair, rng = given.pair, np.random.default_rng(1)
    start = {c.name: np.asarray(pair.start(c.name)) for c in given.claims if not c.intermediate}
    # A scale of ones that gets no gradient would let a wrong power of it pass.
    held = {
        name: np.asarray(pair.start(name))
        for name in given.reading.quantities.parameters
        if name in pair.held
    }
    start |= {name: x for name, x in held.items() if x.size > 1 and np.all(x == 1)}
    is_clipped, copies = clips(pair), _copies_of(pair, start)
    for afresh in (not is_clipped, is_clipped):
        point = dict(example)
        for name, x in start.items():
            least = 0 if is_clipped else 0.5 / math.sqrt(max(x.shape, default=1) + 1)
            size = max(float(np.sqrt(np.mean(x**2.0))), least) or 0.1
            near = x if x.any() else np.full(x.shape, 0.01)
            moved = size * rng.normal(size=x.shape) if afresh else near * rng.uniform(0.95, 1.05, x.shape)
            point[name] = np.asarray(moved, np.result_type(x, 1.0))[()]
        point |= {copy: point[name] for copy, name in copies.items()}
        with suppress(Exception):
            if np.isfinite(pair.value(point)).all():
                return Truth(pair, given.reading, point)
    return None


def _copies_of(pair: Pair, weights: Point) -> dict[str, str]:
    """Momentum may be kept as the last weights, which have to move with them to be at rest."""
    last = [name for name in pair.held if name not in weights and _EARLIER.search(name)]
    return {
        copy: name
        for copy, name in itertools.product(last, weights)
        if np.array_equal(pair.start(copy), weights[name]) and _EARLIER.sub("", copy).lower() == name.lower()
    }


def drift(truths: Sequence[Truth]) -> float:
    """How much the fitted step of the code, as it now stands, differs between these points, if at all.

    With one example and one output, a wrong first step of the backprop only scales all the gradients. Code
    that normalises them, or whose loss is a root or a size of the squared error, may do so too.
    """
    pair, reading = truths[0].pair, truths[0].reading
    if len(reading.free_scales(pair)) != 1:
        return 0
    steps, errors = zip(*(x.fitted_step(reading.claims(pair, x.point)) for x in truths), strict=True)
    is_fitted = all(errors)  # as it is not where all gradients are 0
    if not is_fitted or (share := 1 - min(steps) / max(steps)) < _STEADY + 8 * max(errors):
        return 0
    texts = [pair.expression, *(s.text for s in pair.executed(reading.turns))]
    return 0 if any(map(_RESCALING.search, texts)) else float(share)


def is_on_a_part(truth: Truth) -> bool:
    """Whether the step is the same whatever some rows of the data hold, though the loss reads them."""
    pair, claimed = truth.pair, {claim.name for claim in truth.claims}
    data = [name for name in pair.entries if name not in claimed and np.ndim(pair.start(name))]
    for name in [name for name in data[:_MOST_ARRAYS] if pair.matters(name)]:
        x = pair.start(name)
        for axis, row in itertools.product({0, x.ndim - 1}, (0, 1, -2, -1)):
            with suppress(Exception):  # they may be indices, or too few
                np.moveaxis(other := x.copy(), axis, 0)[row] += 1
                steps = zip(truth.reading.claims(pair, {name: other}), truth.claims, strict=True)
                is_the_same = all(np.array_equal(a.hand, b.hand) for a, b in steps)
                if is_the_same and not same_bytes(pair.value({name: other}), truth.value):
                    return True
    return False
