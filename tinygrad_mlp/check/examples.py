"""Later examples of a training loop. Its first is often all zeros, and has only one of the labels."""

import ast
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.convert import same_bytes
from tinygrad_mlp.check.pair import Point
from tinygrad_mlp.check.spelling import spelling
from tinygrad_mlp.check.turn import Turn
from tinygrad_mlp.usercode.effects import only_computes
from tinygrad_mlp.usercode.state import at

_PLAIN = np.ndarray, np.generic, list, tuple, range, dict, str
_ROUNDING = 1e-11  # relative, by which a whole batch in another order may differ
_MOST = 1000  # of the loop's items that are looked at


def later_examples(turn: Turn, loop: Any, variables: Mapping[str, Any]) -> list[Point]:
    """From the first of these ways that gives another loss."""
    items = cache(partial(_items, loop, variables))
    ways = _of_later_turns(turn, loop, items), _rolled(turn), _made_up(turn, loop, items)
    with turn.borrowed():
        for points in ways:
            with suppress(Exception):  # the first example will do
                if found := _telling(turn, points):
                    return found
    return []


def _telling(turn: Turn, points: Iterable[Point]) -> list[Point]:
    weights, found = turn.shifted(list(turn.updates)), []
    first = turn.value(weights)
    for point in points:
        value = turn.value(moved := {**weights, **point})
        if np.isfinite(value) and not np.isclose(value, first, _ROUNDING, 0) and _makes_a_step(turn, moved):
            found.append(point)
    return found


def _places(count: int) -> list[int]:
    return list(dict.fromkeys([count - 1, count // 2, 1])) if count > 1 else []


def _of_later_turns(turn: Turn, loop: Any, items: Callable[[], list[Any]]) -> Iterator[Point]:
    """The loop's variables at its last, its middle and its second turn."""
    yield from (_as_a_point(turn, loop.target, items()[i]) for i in _places(len(items())))


def _rolled(turn: Turn) -> Iterator[Point]:
    """With other rows of the data in the place of the one that a counter or a random number picks."""
    arrays = {name: turn.start(name) for name in turn.held if np.ndim(turn.start(name))}
    arrays = {name: x for name, x in arrays.items() if name not in turn.updates and not _is_a_weight(name)}
    counts = Counter(len(x) for name, x in arrays.items() if turn.matters(name))
    for count in [count for count, times in counts.most_common(1) if times > 1]:  # of inputs and targets
        axes = {name: x.shape.index(count) for name, x in arrays.items() if count in x.shape}
        yield from ({n: np.roll(arrays[n], -i, axis) for n, axis in axes.items()} for i in _places(count))


def _is_a_weight(name: str) -> bool:
    return spelling((name,)).is_a_weight


def _made_up(turn: Turn, loop: Any, items: Callable[[], list[Any]]) -> Iterator[Point]:
    """For a loader: ones, where its variables hold only zeros."""
    if items():
        return
    names = [x.id for x in ast.walk(loop.target) if isinstance(x, ast.Name) and x.id in turn.held]
    yield {
        name: turn.start(name) + 1 for name in names if not np.any(turn.start(name)) and turn.matters(name)
    }


def _items(loop: Any, variables: Mapping[str, Any]) -> list[Any]:
    """None from a loader or an iterator, as going through those again could do anything, or use them up."""
    if not isinstance(loop, ast.For):
        return []
    parts, names = list(ast.walk(loop.iter)), dict(variables)
    if not all(only_computes(x) for x in parts if isinstance(x, ast.Call)):
        return []
    read = [x for x in parts if isinstance(x, ast.Name | ast.Attribute | ast.Subscript)]
    kinds = {type(x) for x in (eval(ast.unparse(x), names) for x in read) if not isinstance(x, _PLAIN)}
    if any(hasattr(kind, "__iter__") or hasattr(kind, "__getitem__") for kind in kinds):
        return []
    return list(itertools.islice(eval(ast.unparse(loop.iter), names), _MOST))


def _as_a_point(turn: Turn, target: ast.expr, item: Any) -> Point:
    bound: dict[str, Any] = {}
    exec(f"{ast.unparse(target)} = item", {"item": item}, bound)
    point = {}
    for name, held in turn.held.items():
        for path in [path for path in held.paths if path[0] == "step0()" and path[1] in bound]:
            value = at(bound, path[1:])
            point[name] = np.array(value).reshape(held.saved.shape) if np.ndim(held.saved) else value
    turn.reset(point)  # a row is a view, so the array that it is part of changes with it
    arrays = {name: held for name, held in turn.held.items() if isinstance(held.value, np.ndarray)}
    return {n: x.value.copy() for n, x in arrays.items() if not same_bytes(x.value, x.saved)} | point


def _makes_a_step(turn: Turn, point: Point) -> bool:
    outcome = turn.run(point)
    return any(turn.changed_at(name, outcome, point) for name in turn.updates)
