"""Gradients that show only in an update of the weights."""

import ast
import dataclasses
import itertools
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.check.calls import parameters_of, settings
from tinygrad_mlp.check.claims import Array, Claim, is_numeric
from tinygrad_mlp.check.pair import Pair, as_numbers_at
from tinygrad_mlp.check.rounding import largest
from tinygrad_mlp.check.spelling import RATE, spelling
from tinygrad_mlp.explain.recorded import Entry, Path, holds_floats
from tinygrad_mlp.usercode.names import Assignment
from tinygrad_mlp.usercode.source import Statement, Stop
from tinygrad_mlp.usercode.state import at

_NEARLY = 1e-4
_MOST_TURNS = 20_000  # of loops, in which a second step is looked for


class _Fit(NamedTuple):
    step: float
    error: float  # relative
    is_telling: bool


def claim_from(name: str, before: Any, after: Array, lr: float | None) -> Claim:
    """The gradient that a step implies. Storing the new weights has rounded it to their last digit."""
    before = np.asarray(before)
    if after.size == before.size == 1:  # `b -= lr * delta` makes a number into an array of one
        after = after.reshape(before.shape)
    eps = float(np.finfo(np.result_type(after, 1.0)).eps)
    with suppress(ValueError):  # not if the step has changed the shape
        step = before.astype(after.dtype if after.dtype.kind == "f" else float) - after
        noise = 4 * eps * max(largest(before), largest(after))
        return Claim(name, np.asarray(step / (lr or 1)), False, noise=noise / (lr or 1))
    return Claim(name, after, False)


def fitted_step(
    claims: list[Claim], pairs: list[tuple[Array, Array]], likely: list[float]
) -> tuple[float, float]:
    """The size of step that makes most of the claims right, and its relative error.

    `pairs` holds each claim's numbers and the true ones. They are in backward order, since a mistake spoils
    what comes after it. Between equals, a step that is among the `likely` ones wins.
    """
    fits, guesses, rounding = [], [], []
    for claim, pair in zip(claims, pairs, strict=True):
        hand, auto = map(np.ravel, pair)
        if auto.size != hand.size or not largest(auto) or not largest(hand):
            continue
        large = np.abs(auto) >= 0.3 * largest(auto)
        step = float(np.median(hand[large] / auto[large]))
        error = 4 * claim.noise / largest(hand) + 8 * float(np.finfo(hand.dtype).eps)
        rounding.append(error)
        guesses.append(largest(hand) / largest(auto))
        # Most entries, as a few may sit on kinks.
        misfit = float(np.quantile(np.abs(hand - step * auto), 0.8)) / largest(hand)
        if step and misfit <= _NEARLY + error:
            fits.append(_Fit(abs(step), max(error, min(misfit, _NEARLY)), bool(np.count_nonzero(auto) > 1)))
    # A single number fits any step, so it is heard only if nothing else speaks.
    telling = [fit for fit in fits if fit.is_telling] or (fits if len(fits) == len(guesses) else [])
    if not telling:
        return next(iter(likely), guesses[0] if guesses else 1.0), 0.0

    def alike(fit: _Fit) -> list[_Fit]:
        return [
            other for other in fits if abs(other.step / fit.step - 1) <= 1e-9 + 4 * (fit.error + other.error)
        ]

    best = max(telling, key=lambda fit: (len(alike(fit)), any(np.isclose(fit.step, likely, _NEARLY, 0))))
    sharpest = min(alike(best), key=lambda fit: (not fit.is_telling, fit.error))
    return sharpest.step, min(sharpest.error, max(rounding))


def per_step(claim: Claim, step: float, error: float) -> Claim:
    noise = claim.noise + error * largest(claim.hand)
    return dataclasses.replace(claim, hand=np.asarray(claim.hand / step), noise=noise / step)


def rates_in(pair: Pair) -> list[float]:
    """The numbers that the person's code calls a learning rate."""
    named = [
        e.value for e in pair.entries.values() if RATE.fullmatch(str(e.path[-1])) and not np.ndim(e.value)
    ]
    every = [p for f in pair.hands for p in parameters_of(f) or ()]
    parameters = [p for p in every if RATE.fullmatch(p.name) and p.name not in pair.names]
    passed = [settings([p], None).get(p.name, p.default) for p in parameters]
    assigned = [s.node for s in pair.program.statements if isinstance(s.node, ast.Assign)]
    named += [getattr(x.value, "value", None) for x in assigned if RATE.fullmatch(ast.unparse(x.targets[0]))]
    return [float(rate) for rate in [*passed, *named] if is_numeric(rate) and rate > 0]


def are_new_values(returned: list[tuple[Entry, Array, Path]], lr: float | None) -> bool:
    """Whether these are the parameters after a step: by their variables, or as they lie near the old ones."""
    said = [(entry, spelling(variable)) for entry, _, variable in returned]
    if any(words.stems != words.words for _, words in said):  # named as gradients
        return False
    own_names = all(words.words and words.words <= spelling(entry.path).words for entry, words in said)
    own_names |= all(variable[:1] == entry.path[:1] for entry, _, variable in returned)
    if lr is not None or own_names or any(np.shape(entry.value) != new.shape for entry, new, _ in returned):
        return lr is not None or own_names
    old = np.concatenate([np.ravel(entry.value) for entry, _, _ in returned])
    new = np.concatenate([value.ravel() for _, value, _ in returned])
    step, size = np.linalg.norm(new - old), np.linalg.norm(old)
    sideways = abs(np.vdot(new - old, old)) < 0.99 * step * size
    return bool(old.size >= 4 and sideways and step < 0.3 * size)


@lru_cache(maxsize=1024)
def is_a_step(node: Any) -> bool:
    """Whether it is written as one: `W -= ...`, `W = W - ...`, `np.add.at(W, ...)` or `Ws = [W - ...]`."""
    if isinstance(node, ast.AugAssign):
        return getattr(node.target, "attr", "") != "shape"
    if renamed_by_a_step(node) or (isinstance(node, ast.Expr) and ".at(" in ast.unparse(node)):
        return True
    value: Any
    targets, value = (
        {ast.unparse(target) for target in getattr(node, "targets", ())},
        getattr(node, "value", None),
    )
    if isinstance(value, ast.ListComp):
        return any(ast.unparse(part) in targets for part in ast.walk(value.generators[0].iter))
    parts = (
        [value.left, value.right]
        if isinstance(getattr(value, "op", None), ast.Add | ast.Sub)
        else [value] * bool(targets)
    )
    return any(ast.unparse(part) in targets for part in parts if part)


def renamed_by_a_step(node: Any) -> tuple[str, str] | None:
    """The old name and the new, in `w1_new = w1 - lr * dw1`."""
    match node:
        case ast.Assign([ast.Name(new)], ast.BinOp(ast.Name(old), ast.Add() | ast.Sub())):
            was, now = spelling((old,)), spelling((new,))
            is_alike = was == now or (was.is_just_a_weight and now.stems == now.words and "_" in new)
            is_renamed = old in new and old != new and is_alike
            return (old, new) if is_renamed else None
    return None


def hear(last: dict[int, Assignment], steps: dict[int, Assignment], assigned: Assignment) -> None:
    """Note the last assignment of each value, by its id, and the last that is written as a step."""
    last[id(assigned.value)] = assigned
    if is_a_step(assigned.statement.node):
        steps[id(assigned.value)] = assigned


def stepped(pair: Pair, assignments: Mapping[int, Assignment]) -> dict[str, tuple[Path, Statement]]:
    """The entries that the last run gave a step, even of 0. Assignments go by their values' ids."""
    found = {}
    for name in pair.entries:
        for path in pair.paths(name):
            with suppress(LookupError, TypeError):
                statement = assignments[id(value := at(pair.outcome, path))].statement
                if holds_floats(value):
                    found[name] = path, statement
    return found


def first_step(pair: Pair, names: list[str]) -> int | None:
    """After how many turns of its loops `hand` has made one step, if it goes on to move a weight again."""
    last = {name: np.array(pair.start(name), float) for name in names}
    moved = {name: np.zeros(x.shape, bool) for name, x in last.items()}
    turns, found = itertools.count(), {"latest": 0, "again": 0}

    def look() -> None:
        turn, now = next(turns), {name: _current(pair, name) for name in names}
        fresh = {name: x != last[name] for name, x in now.items() if x.shape == last[name].shape}
        if any((mask & moved[name]).any() for name, mask in fresh.items()):
            found["again"] = 1
        if found["again"] or turn > _MOST_TURNS:
            raise Stop
        for name, mask in fresh.items():
            found["latest"] = turn if mask.any() else found["latest"]
            moved[name], last[name] = moved[name] | mask, now[name]

    with suppress(Stop):
        pair.run(on_turn=look)
        look()
    return found["latest"] if found["again"] else None


def _current(pair: Pair, name: str) -> Array:
    """Nothing while it is out of its place, as when a list is popped and filled again."""
    found = as_numbers_at(pair.outcome, pair.changed_at(name, pair.outcome) or pair.paths(name)[0])
    return np.empty(0) if found is None else found
