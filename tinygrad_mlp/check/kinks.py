"""Kinks: where a step has a range of valid slopes, find those that a person's gradients use, if any do.

Every tied entry gets a number `t` in [0, 1], and each `t` gives a valid slope. Shares of a tie always sum
to 1.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.core.tape import Node
from tinygrad_mlp.check.backward import Backward, Edge, Edits, Share, inputs_of, op_name, own_rule
from tinygrad_mlp.check.claims import Array, Gradients
from tinygrad_mlp.check.rounding import largest

_USUAL = (None, 0.0, 1.0, 0.5)  # None is the tape's own choice
_MOST_MIXTURES = 64
_NEWTON_STEPS = 10
_MOST_PAIRS = 1_000_000  # of equal entries in one sort
_SECONDS = 10.0
_MOST_ENTRIES = 2e7  # in the Jacobian by the ties


@dataclass(frozen=True)
class Kink:
    """`slopes(t)` gives the slope by each input of `node`, valid where `tied` holds."""

    node: Node
    tied: Array
    slopes: Callable[[Array], list[Any]]

    def edits(self, t: Any) -> dict[Edge, Share]:
        def share(edge: Edge, slope: Any, g: Array) -> Any:
            return np.where(self.tied, g * slope, own_rule(edge, g))

        slopes = enumerate(self.slopes(np.broadcast_to(t, self.tied.shape)))
        return {(self.node, i): partial(share, (self.node, i), slope) for i, slope in slopes}


@dataclass(frozen=True)
class TiedSort:
    """Equal entries may stand in any order, or a mixture of orders.

    `places` and `sources` list the pairs of equal entries, as flat indices into the result. `t` is the part
    of the source's gradient that the place gets. A single `t` mixes NumPy's order with its reverse.
    """

    node: Node
    places: Array
    sources: Array
    reverse: Array

    @property
    def tied(self) -> Array:
        return np.ones(len(self.places), bool)

    def edits(self, t: Any) -> dict[Edge, Share]:
        parts = t if np.ndim(t) else t * self.reverse + (1 - t) * (self.places == self.sources)

        def share(g: Array) -> Any:
            mixed = g.flatten()
            mixed[self.places] = 0
            np.add.at(mixed, self.places, parts * g.ravel()[self.sources])
            return own_rule((self.node, 0), mixed.reshape(g.shape))

        return {(self.node, 0): share}

    def imbalance(self, t: Array) -> Array:
        """Zero if each entry gives one whole share and gets one."""
        return np.concatenate([np.bincount(i, t)[np.unique(i)] - 1 for i in (self.places, self.sources)])


def _tied_sort(node: Node) -> TiedSort | None:
    """On the tape a sort is an indexing, by the order that a stable argsort gives."""
    x, *indices = inputs_of(node)
    for axis, index in enumerate(indices if len(indices) == x.ndim and x.shape == node.shape else ()):
        if np.array_equal(index, np.argsort(x, axis, stable=True)):
            flat = np.moveaxis(np.arange(x.size).reshape(x.shape), axis, -1)
            starts = np.diff(np.sort(x, axis).ravel()[flat], prepend=np.nan) != 0
            runs = [run for run in np.split(flat.ravel(), np.flatnonzero(starts)) if len(run) > 1]
            if 0 < sum(len(run) ** 2 for run in runs) <= _MOST_PAIRS:
                pairs = [
                    (run.repeat(len(run)), np.tile(run, len(run)), np.eye(len(run))[::-1].ravel())
                    for run in runs
                ]
                return TiedSort(node, *map(np.concatenate, zip(*pairs, strict=True)))
    return None


def slope_below_zero(node: Node) -> float | None:
    """The `leak` of `z * np.where(z > 0, 1, leak)`, whose second factor is a constant on the tape."""
    if op_name(node) != "multiply" or None not in node.parents:
        return None
    factor, z = inputs_of(node) if node.parents[0] is None else inputs_of(node)[::-1]
    if np.shape(factor) != z.shape or not (z < 0).any() or not (z > 0).any():
        return None
    leak = float(factor[z < 0][0])
    fits = (factor == np.where(z > 0, 1, leak)) | ((z == 0) & (factor == 1))
    return leak if leak != 1 and fits.all() else None


def _kink_at(node: Node, eps: float) -> Kink | TiedSort | None:
    name, inputs = op_name(node), inputs_of(node)
    computed = [parent.out for parent in node.parents if parent is not None and parent.op is not None]

    def meet(a: Any, b: Any) -> Array:  # as far as the person's precision can tell
        close: Array = np.abs(a - b) <= 8 * eps * max(map(largest, computed), default=0)
        return np.broadcast_to(close, node.shape) if name == "where" else close

    if name == "relu":
        return Kink(node, meet(inputs[0], 0), lambda t: [t])
    if name == "absolute":
        return Kink(node, meet(inputs[0], 0), lambda t: [2 * t - 1])
    if name in ("maximum", "minimum"):
        return Kink(node, meet(*inputs), lambda t: [t, 1 - t])
    if name == "where":
        return Kink(node, meet(*inputs[1:]), lambda t: [0, t, 1 - t])
    if name in ("max", "min"):
        axis = node.params["axis"]
        best = meet(inputs[0], getattr(np, name)(inputs[0], axis, keepdims=True))
        tied = best & (best.sum(axis, keepdims=True) > 1)
        return Kink(node, tied, lambda t: [_shares_of_one(t, tied, axis)])
    if name == "norm":
        length = partial(np.linalg.vector_norm, axis=node.params["axis"], keepdims=True)
        tied = np.broadcast_to(length(inputs[0]) == 0, inputs[0].shape)
        return Kink(node, tied, lambda t: [(2 * t - 1) / np.maximum(1, length(2 * t - 1))])
    if name == "getitem":
        return _tied_sort(node)
    if (leak := slope_below_zero(node)) is not None:
        z = inputs[node.parents[0] is None]
        return Kink(node, meet(z, 0), lambda t: [leak + t * (1 - leak)] * 2)
    return None


def _shares_of_one(t: Array, tied: Array, axis: tuple[int, ...]) -> Array:
    """Along `axis`, each tied entry takes the part `t` of what is left, and the last takes the rest."""
    ends = range(-len(axis), 0)
    moved = np.moveaxis(tied, axis, ends)
    members = moved.reshape(*moved.shape[: -len(axis)], -1)
    last = members & (members.cumsum(-1) == members.sum(-1, keepdims=True))
    taken = np.where(last, 1, np.moveaxis(t, axis, ends).reshape(members.shape) * members)
    left = np.concatenate([np.ones_like(taken[..., :1]), np.cumprod(1 - taken, -1)[..., :-1]], -1)
    return np.asarray(np.moveaxis((taken * left).reshape(moved.shape), ends, axis))


class Kinks:
    """The kinks that a run sits on."""

    def __init__(self, backward: Backward, eps: float) -> None:
        self.backward = backward
        found = (_kink_at(node, eps) for node in backward.nodes if 0 not in node.shape)
        self.all = [kink for kink in found if kink is not None and kink.tied.any()]
        self.count = sum(int(kink.tied.sum()) for kink in self.all)

    def may_be_hidden(self) -> bool:
        """Whether a 0 meets a constant factor, or an index picks among equal values."""
        for node in self.backward.nodes:
            x = next((parent.out for parent in node.parents if parent is not None), None)
            if x is not None and None in node.parents:
                if op_name(node) == "multiply" and not x.all():
                    return True
                if op_name(node) == "getitem" and len(np.unique(x)) < x.size:
                    return True
        return False

    def at(self, t: Any) -> Edits:
        """The rules for one `t` in every tie, or for a vector with one each."""
        edits: dict[Edge, Share] = {}
        for kink, own in self._apart(t):
            spread = np.zeros(kink.tied.shape)
            spread[kink.tied] = own
            edits |= kink.edits(spread)
        return edits

    def _apart(self, t: Any) -> Iterator[tuple[Kink | TiedSort, Array]]:
        ends = np.cumsum([kink.tied.sum() for kink in self.all], dtype=int)
        return zip(self.all, np.split(np.broadcast_to(t, self.count), ends), strict=False)

    def _imbalance(self, t: Array) -> Array:
        sorts = [kink.imbalance(own) for kink, own in self._apart(t) if isinstance(kink, TiedSort)]
        return np.concatenate([[], *sorts])

    def usual(self) -> Iterator[Edits]:
        """The conventions that people follow, such as `z > 0` or `z >= 0`: one for each kind of op."""
        names = sorted({op_name(kink.node) for kink in self.all})
        mixtures = itertools.islice(itertools.product(_USUAL, repeat=len(names)), _MOST_MIXTURES)
        for choice in dict.fromkeys([*((t,) * len(names) for t in _USUAL), *mixtures]):
            chosen = [(kink, choice[names.index(op_name(kink.node))]) for kink in self.all]
            yield {edge: rule for kink, t in chosen if t is not None for edge, rule in kink.edits(t).items()}

    def reach(self) -> Gradients:
        """Which entries of each gradient depend on the choice of slopes."""
        rng = np.random.default_rng(0)
        one, other = (self.backward.gradients(self.at(rng.random(self.count))) for _ in range(2))
        return {name: np.abs(one[name] - other[name]) > 1e-14 * largest(one[name]) for name in one}

    def fit(self, misses: Callable[[Gradients], Array]) -> Edits | None:
        """The slopes that make `misses` smallest, by Gauss-Newton. None if there are too many ties to try."""

        def residual(t: Array) -> Array:
            return np.concatenate([misses(self.backward.gradients(self.at(t))), self._imbalance(t)])

        t = np.full(self.count, 0.5)
        now = residual(t)
        seconds = self.count * (3 * self.backward.seconds + 1e-9 * self.count**2 * now.size / _NEWTON_STEPS)
        if seconds * _NEWTON_STEPS > _SECONDS or self.count * now.size > _MOST_ENTRIES:
            return None
        for _ in range(_NEWTON_STEPS):
            J = np.column_stack([(residual(t + 1e-6 * unit) - now) / 1e-6 for unit in np.eye(self.count)])
            t = t + _bounded_least_squares(J, -now, -t, 1 - t)
            before, now = now, residual(t)
            if largest(now - before) <= 1e-15 + 1e-6 * largest(now):
                break
        return self.at(t) if largest(self._imbalance(t)) < 1e-7 else {}


def _bounded_least_squares(A: Array, b: Array, low: Array, high: Array) -> Array:
    """The `x` between `low` ≤ 0 and `high` ≥ 0 that brings `A x` nearest to `b`, by an active set."""
    x, free = np.zeros(len(low)), np.ones(len(low), bool)
    for _ in range(3 * len(x) + 10):
        step = np.zeros(len(x))
        step[free] = np.linalg.lstsq(A[:, free], b - A @ x, rcond=1e-8)[0]
        room = np.where(step == 0, np.inf, (np.where(step > 0, high, low) - x) / step)
        x += min(room.min(), 1) * step
        if room.min() < 1:
            free &= room > room.min()
            continue
        inward = (A.T @ (b - A @ x)) * np.where(x - low < high - x, 1, -1) * ~free
        if inward.max() <= 1e-15:
            break
        free[inward.argmax()] = True
    return x
