"""Edits that write a step anew, for when too little of it is left to repair.

From the person's values that are true gradients, one operation at a time is tried with each other value in
scope. A result is kept, and built on, only if it is a true gradient too.
"""

import itertools
import operator
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from tinygrad_mlp.check.claims import Array
from tinygrad_mlp.check.mending.additions import slopes_at
from tinygrad_mlp.check.mending.holes import Change, Changes, Hole
from tinygrad_mlp.check.mending.layouts import matrix_factors
from tinygrad_mlp.check.mending.parentheses import held, runnable
from tinygrad_mlp.check.mending.scope import Scope, once_for_a_scope
from tinygrad_mlp.check.spelling import INCOMING
from tinygrad_mlp.check.updates import is_a_step
from tinygrad_mlp.usercode.source import Clock

_MOST_STEPS, _MOST_VALUES, _SPELLINGS = 4, 60, 2
_LARGEST = 1_000_000  # entries of a product

Values = dict[str, Array]


def written_anew(h: Hole) -> Changes:
    if not h.is_number or h.value is None or (h.above is not None and not h.value.ndim and not h.room):
        return
    scope, text = h.scope, held(h.text)
    for route, steps in _routes(scope).items():
        cost = 3.3 + 0.15 * steps + 0.1 * (h.above is not None)
        lacks = f"`{{old}}` lacks the term `\x01{route}\x01`"
        kind = "missing-path" if h.text in route else "derivative"
        yield Change(route, cost, kind, is_anew=h.text not in route)
        product = f"{held(route)} * {text}" if h.value.ndim else f"{text} * {held(route)}"
        yield Change(product, cost - 0.2, "missing-path", lacks.replace("term", "factor"))
        for count in [*list(scope.counts)[:3], *[h.text] * (h.value.dtype.kind == "i" and not h.value.ndim)]:
            is_anew = h.text not in route and h.text != count
            yield Change(
                f"{held(route)} / {count}",
                cost + 0.3 * (h.text != count),
                kind if is_anew else "missing-path",
                is_anew=is_anew,
            )
        if is_a_step(h.site.tree) and h.above is None:
            means = ["", *(f" / {count}" for count in list(scope.counts)[:3])]
            for rate, per in itertools.product(scope.rates, means):
                yield Change(f"{rate} * {held(route)}{per}", cost + 0.1 * bool(per), "missing-path")
        if h.is_product or matrix_factors(h):
            scaled = [f"{held(route)} / {count}" for count in scope.counts if h.is_product]
            scaled += [f"{name} * {held(route)}" for name in scope.scalars if h.is_product]
            for term, sign in itertools.product([held(route), *scaled], "+-"):
                yield Change(f"{text} {sign} {term}", cost + 0.2 * (term in scaled), "missing-path", lacks)


@once_for_a_scope
def _routes(scope: Scope) -> dict[str, int]:
    """Spellings of true gradients, each with its number of operations."""
    known = scope.known
    # A single number is a multiple of any other, so only its name can say that it is a gradient.
    every = list((scope.arrays | scope.differences).items())
    every.sort(key=lambda pair: (pair[0] not in scope.unread, not scope.follows_the_loop(pair[0])))
    values = dict([(text, x) for text, x in every if x.size > 1 or INCOMING.fullmatch(text)][:_MOST_VALUES])
    floats = {text: x for text, x in values.items() if x.dtype.kind == "f"}
    spelled = {text: scope.numbers(text) for name in floats for text, _ in slopes_at(scope, name)}
    slopes = {text: x for text, x in spelled.items() if x is not None and known.slopes.match(x)}
    errors = {
        f"{a} - {b}": x - y
        for (a, x), (b, y) in itertools.permutations(values.items(), 2)
        if _are_alike(x, y)
    }
    found: dict[str, int] = {}
    uses: Counter[Any] = Counter()

    def kept(results: Iterator[tuple[str, Array]], steps: int) -> Values:
        fresh: Values = {}
        earlier = set(uses)
        for text, x in results:
            match = known.gradients.match(x)
            if match and (key := (match.number, x.shape, match.is_scaled)) not in earlier:
                uses[key] += 1
                fresh |= {text: x} if uses[key] <= _SPELLINGS or not steps else {}
        found.update(dict.fromkeys(fresh, steps))
        return fresh

    # A probability is its own gradient where the target is 0.
    own = [(text, x) for text, x in floats.items() if INCOMING.fullmatch(text) or not known.is_a_value(x)]
    latest = kept(iter(own), 0) | kept(iter(errors.items()), 1)
    latest |= {text: x for text, x in floats.items() if x.size == 1 or not known.is_complete}
    for steps in range(1, _MOST_STEPS + 1):
        latest = kept((x for item in latest.items() for x in _steps(scope, *item, values, slopes)), steps)
    return found


def _are_alike(x: Array, y: Array) -> bool:
    return x.shape == y.shape and x.dtype.kind == "f"


def _steps(scope: Scope, name: str, g: Array, values: Values, slopes: Values) -> Iterator[tuple[str, Array]]:
    """What one step of a backprop may make of the gradient `g`."""
    Clock.look()
    name, tries = held(name), list[tuple[str, Callable[..., Any], Any, Any]]()
    product = f"{scope.np}dot({{}}, {{}})" if scope.has_the_word("dot") and scope.np else "{} @ {}"
    for text, x in (slopes | values).items():
        tries += [(f"{name} * {text}", operator.mul, g, x)] * (
            g.size * x.size <= _LARGEST or g.shape == x.shape
        )
    for text, x in values.items():
        tries += [(f"{name} / {text}", operator.truediv, g, x)] * (x.size <= g.size)
        for (a, left), (b, right) in itertools.permutations([(name, g), (text, x)]):
            if {left.ndim, right.ndim} - {1, 2} or max(left.shape) * max(right.shape) > _LARGEST:
                continue
            tries += [(product.format(a, b), np.dot, left, right)]
            tries += [(product.format(f"{a}.T", b), np.dot, left.T, right)] * (left.ndim == 2)
            tries += [(product.format(a, f"{b}.T"), np.dot, left, right.T)] * (right.ndim == 2)
            tries += [(f"{scope.np}outer({a}, {b})", np.outer, left, right)] * (left.ndim == right.ndim == 1)
    for text, function, left, right in tries:
        with suppress(ValueError):  # their shapes do not fit
            yield text, np.asarray(function(left, right))
    for options in scope.sums(g.ndim):
        text = f"{scope.np}sum({name}{options})"
        if (total := scope.numbers(runnable(text))) is not None:
            yield text, total
