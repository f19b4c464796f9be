"""Mistakes made on a finished gradient, which nothing further back depends on: shape, axes, size."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tinygrad_mlp.check.backward import is_view, op_name
from tinygrad_mlp.check.claims import Array, Claim, Gradients
from tinygrad_mlp.check.diagnosis.factors import best_factor, factor_in_words, simple_fraction
from tinygrad_mlp.check.diagnosis.sites import Scene, Site
from tinygrad_mlp.check.rounding import largest


class Mishandling(NamedTuple):
    """`result` is what the person would have got. `text` may use {d}, {has} and {due}: a name, two shapes."""

    kind: str
    text: str
    result: Array


def of_layout(claim: Claim, auto: Array, scene: Scene | None) -> Iterator[Mishandling]:
    hand = claim.hand
    shapes = "{d} has shape {has} in place of {due}"
    sites = [] if scene is None else _sites_behind_views(scene, claim)
    is_matrix = any(site.step == "matmul" for site in sites) or sum(side > 1 for side in auto.shape) > 1
    if auto.ndim > 1 and is_matrix:
        yield Mishandling("transpose", "{d} is transposed", auto.mT)
    if hand.size == auto.size and hand.shape != auto.shape:
        yield Mishandling("shape", f"{shapes}, with the right numbers in it", auto.reshape(hand.shape))
    if is_matrix and auto.ndim == 2 and hand.size == auto.size:
        yield Mishandling("transpose", "{d} is its transpose, reshaped to fit", auto.T.reshape(hand.shape))
    if hand.shape == auto.shape and not hand.any():
        return
    terms = _terms(sites)
    for axes, total, scaled in () if terms is None else _sums(terms, hand):
        if not axes:
            yield Mishandling(
                "shape", f"{shapes}: it was never summed over the axis that was broadcast{scaled}", total
            )
        elif not _is_multiple(total, auto):
            which = (
                "everything"
                if len(axes) == sites[0].out.ndim
                else f"the wrong axis, {', '.join(map(str, axes))}"
            )
            yield Mishandling("axis", f"{{d}} was summed over {which}{scaled}", total)
    for axes, total, scaled in _sums(auto, hand) if hand.shape != auto.shape else ():
        if total.size == auto.size and not any(auto.shape[axis] > 1 for axis in axes):
            yield Mishandling("shape", shapes + scaled, total)
        elif axes and is_matrix:
            text = f"{shapes}: it is collapsed to a vector, where the outer product belongs{scaled}"
            yield Mishandling("shape", text, total)
        elif axes:
            yield Mishandling("axis", f"{{d}} was summed over everything{scaled}", total)


def of_values(claim: Claim, autos: Gradients, counts: set[int]) -> Iterator[Mishandling]:
    hand, auto = claim.hand, autos[claim.name]
    for name, other in autos.items():
        if name != claim.name and other.any():
            yield Mishandling("wrong-operand", f"{{d}} holds the gradient of {_literal(name)}", other)
    if hand.shape != auto.shape or not hand.any():
        return
    for axes in (
        [*((axis,) for axis in range(auto.ndim)), (0, 1), (-2, -1)] if auto.ndim > 1 else [(0,)] * auto.ndim
    ):
        yield Mishandling("transpose", "{d} is reversed, as when a kernel is flipped", np.flip(auto, axes))
    fitted = best_factor(hand, auto)
    for t in (simple_fraction(fitted), fitted if np.count_nonzero(auto) > 2 else None):
        if t and 1e-9 < abs(t - 1) < np.inf:
            yield Mishandling(*factor_in_words("{d}", t, counts), t * auto)
    limit = largest(hand)
    if len(np.unique(np.abs(auto[np.abs(hand) == limit]))) > 1:  # one entry at any size could be a clip
        yield Mishandling("clipping", f"{{d}} was clipped to ±{limit:g}", np.clip(auto, -limit, limit))


def _is_multiple(x: Array, of: Array) -> bool:
    """Whether `x` is `of` but for its shape and a factor other than 0."""
    if x.size != of.size:
        return False
    fit = best_factor(x.ravel(), of.ravel()) * of.ravel()
    return largest(x.ravel() - fit) < 1e-9 * largest(fit)


def _literal(name: str) -> str:
    return name.replace("{", "{{").replace("}", "}}")


def _sites_behind_views(scene: Scene, claim: Claim) -> list[Site]:
    consumers = scene.backward.consumers
    edges, found = list(consumers[scene.backward.node_of[claim.name]]), []
    while edges:
        edge = edges.pop()
        if is_view(edge[0]) or (
            op_name(edge[0]) == "getitem" and Site(scene, edge).out.size == Site(scene, edge).x.size
        ):
            edges += consumers[edge[0]]
        else:
            found.append(Site(scene, edge))
    return found


def _terms(sites: list[Site]) -> Array | None:
    """The gradient of a broadcast operand, before the sum that undoes the broadcasting."""
    stretched = [s for s in sites if s.is_elementwise and s.x.size < s.out.size and s.scene.gradients]
    if len({site.out.shape for site in stretched}) != 1:
        return None
    return np.asarray(sum(site.right(site.scene.gradients[site.node]) for site in stretched))


def _sums(terms: Array, hand: Array) -> Iterator[tuple[tuple[int, ...], Array, str]]:
    """The sums and means of `terms` that can take the shape of `hand`, with words for any factor."""
    for count in range(terms.ndim + 1):
        for axes in itertools.combinations(range(terms.ndim), count):
            total = terms.sum(axes)
            if total.size in (1, hand.size) and hand.size:
                total = np.broadcast_to(total.reshape(hand.shape if total.size > 1 else ()), hand.shape)
                yield axes, total, ""
                if t := simple_fraction(best_factor(hand, total)):
                    yield axes, t * total, f", and it is multiplied by {t:.6g}"
