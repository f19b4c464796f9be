"""Later examples of a training loop. Its first is often all zeros, and has only one of the labels."""

import ast
import itertools
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.convert import same_bytes
from tinygrad_mlp.check.pair import Point
from tinygrad_mlp.check.turn import Turn
from tinygrad_mlp.usercode.effects import only_computes
from tinygrad_mlp.usercode.state import at

_PLAIN = np.ndarray, np.generic, list, tuple, range, dict, str
_MOST = 1000  # of the loop's items that are looked at


def later_examples(turn: Turn, loop: Any, variables: Mapping[str, Any]) -> list[Point]:
    """The loop's variables at its last, its middle and its second turn, where those give another loss."""
    found = []
    with turn.borrowed(), suppress(Exception):  # the first example will do
        if len(items := _items(loop, variables)) < 2:
            return []
        weights = turn.shifted(list(turn.updates))
        first = turn.value(weights)
        for i in dict.fromkeys([len(items) - 1, len(items) // 2, 1]):
            point = _as_a_point(turn, loop.target, items[i])
            value = turn.value(moved := {**weights, **point})
            if np.isfinite(value) and value != first and _makes_a_step(turn, moved):
                found.append(point)
    return found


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
