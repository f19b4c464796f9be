"""Edits that print a step from the tape's own rules, in the person's variables."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.core.tape import Node
from tinygrad_mlp.autograd.errors import UnsupportedError
from tinygrad_mlp.check.backward import Backward
from tinygrad_mlp.check.claims import Array
from tinygrad_mlp.check.mending.holes import Change, Changes, Hole
from tinygrad_mlp.check.mending.scope import Scope, once_for_a_scope
from tinygrad_mlp.explain.printer import NumpyPrinter
from tinygrad_mlp.explain.simplify import constant, simplified, variable
from tinygrad_mlp.explain.symbols import Formulas, Symbols
from tinygrad_mlp.graph.program import Var
from tinygrad_mlp.usercode.source import Clock

_LONGEST_TAPE, _LONGEST_TEXT, _MOST_FACTORS = 200, 200, 4
_UNNAMED = "?"
_NUMBER = re.compile(r"(?<![\w.=])\d+\.?\d*(e-?\d+)?")
_CANCELLED = re.compile(r"(?<![\w.])(?<!/ )(\d+) / \1 \* ")  # their factor m, and the 1/m of a mean
_PLAIN = (0, 1, 2, 3, 0.5, 1.5)  # numbers that a rule may hold at any size of the arrays


def from_the_tape(h: Hole) -> Changes:
    for text, shape in _formulas(h.scope) if h.above is None and h.is_number else ():
        if h.value is not None and (shape == h.value.shape or not h.value.ndim):
            cost = 3 + len(text) / _LONGEST_TEXT + 0.4 * _is_at_another_scale(h, text)
            yield Change(text, cost, "derivative", is_anew=True)


def _is_at_another_scale(h: Hole, text: str) -> bool:
    """Where the step is fitted, any scale passes. The one to write is that of what stood there."""
    old, new = h.value, h.scope.numbers(text)
    if old is None or new is None or old.shape != new.shape:
        return False
    return not 0.4 < np.linalg.norm(new) / np.linalg.norm(old * 1.0) < 2.5


@once_for_a_scope
def _formulas(scope: Scope) -> list[tuple[str, tuple[int, ...]]]:
    """Of each true gradient that can be written here, at each scale that the person may keep them at."""
    steps = scope.known.steps
    if steps is None or len(steps.nodes) > _LONGEST_TAPE or not scope.np:
        return []
    matches = [scope.known.gradients.match(x) for x in scope.arrays.values() if not scope.known.is_a_value(x)]
    factors = [float(f"{match.factor:.9g}") for match in matches if match]
    found: dict[str, tuple[int, ...]] = {}
    true = steps.pull({}, steps.nodes)
    for factor in list(dict.fromkeys([*factors, 1, *steps.divisors, -1]))[:_MOST_FACTORS]:
        with suppress(UnsupportedError):  # a custom op hides its rule
            found |= dict(_at_a_scale(scope, steps, true, factor))
    return list(found.items())


def _at_a_scale(
    scope: Scope, steps: Backward, true: dict[Node, Array], factor: float
) -> Iterator[tuple[str, tuple[int, ...]]]:
    symbols, root = Symbols(), steps.run.root
    assert root is not None
    called = {node: _spelling(scope, node.out) for node in steps.nodes}
    leaves = {node: variable(node.out) for node in steps.nodes if called[node] or node.op is None}
    names = {e: called[node] or _UNNAMED for node, e in leaves.items()}
    names |= {symbols.var(x): text for text, x in _constants(scope, steps.nodes).items()}
    xp = Formulas(symbols, leaves, [root]).for_reading()
    gradients = xp.gradients(root, constant(np.full(root.shape, float(factor))), steps.nodes)
    held = {g: _spelling(scope, factor * true[node]) for node, g in gradients.items() if node is not root}
    names |= {g: text for g, text in held.items() if text}
    for e in names:
        e.op, e.args = None, ()
    new = simplified([*names, *held], names, held)
    printer = _Printer({new[e]: text for e, text in names.items()})
    for g in [new[g] for g in held if g not in names and (g.shape or g.constant is None)]:
        Clock.look()
        with suppress(_Unwritable):
            text = _NUMBER.sub(
                lambda number: _as_a_variable(scope, number[0]), _CANCELLED.sub("", printer.use(g))
            )
            yield text.replace("np.", scope.np), g.shape


class _Unwritable(Exception):
    pass


class _Printer(NumpyPrinter):
    """Refuses what the person could not run, or what holds only for arrays of these sizes."""

    def use(self, e: Var, level: int = 0) -> str:
        if e not in self.names and e.shape and e.kind in ("reshape", "broadcast_to", "getitem", None, ""):
            raise _Unwritable
        text = super().use(e, level)
        if len(text) > _LONGEST_TEXT or _UNNAMED in text or "np.array(" in text or self.helpers:
            self.helpers.clear()
            raise _Unwritable
        return text


def _spelling(scope: Scope, value: Any) -> str:
    """The shortest for this value; in a loop, one that follows its turns."""
    alike = [
        (text, x) for text, x in scope.values.items() if x.shape == np.shape(value) and x.dtype.kind == "f"
    ]
    equal = [text for text, x in alike if np.allclose(x, value, 1e-9, 0)]
    return min(equal, key=lambda x: (not scope.follows_the_loop(x), len(x)), default="")


def _constants(scope: Scope, nodes: list[Node]) -> dict[str, Array]:
    """Such as the targets, and what the forward made of them before they met the tape."""
    spelled = {f"(1 - {text})": 1 - x for text, x in scope.arrays.items() if x.dtype.kind in "fi"}
    spelled |= {f"(-{text})": -x for text, x in scope.arrays.items() if x.dtype.kind in "fi"}
    used = [
        x for node in nodes for x, parent in zip(node.inputs or (), node.parents, strict=False) if not parent
    ]
    every = [(text, x) for text, y in (spelled | scope.arrays).items() for x in used if np.array_equal(x, y)]
    return dict(sorted(every, key=lambda pair: -len(pair[0])))


def _as_a_variable(scope: Scope, number: str) -> str:
    if float(number) in _PLAIN:
        return number
    for text, x in (scope.counts | scope.scalars).items():
        for spelling, value in ((text, x), (f"(1 / {text})", x and 1 / x), (f"(2 / {text})", x and 2 / x)):
            if np.isclose(float(number), value, 1e-9, 0):
                return spelling
    if float(number) not in scope.written:
        raise _Unwritable
    return number
