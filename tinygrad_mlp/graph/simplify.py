"""The simplifier. It goes through values in order, and rewrites each op once its operands are simple.

These rewrites are exact, and suit every reader of a program. A subclass adds those for its own purpose.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from tinygrad_mlp.autograd.core.op import named
from tinygrad_mlp.graph.program import Var


def like(e: Var, op: str, *args: Var, **params: Any) -> Var:
    """Another way to write `e`."""
    return replace(e, op=named(op), args=args, params=params)


def can_stand_for(x: Var, e: Var) -> bool:
    return x.shape == e.shape and x.dtype == e.dtype


class Simplifier:
    """The method `_x(e, *args)` gives a simpler form of a value `e` of op `x`, or None."""

    def __init__(self) -> None:
        self.new: dict[Var, Var] = {}
        self.pinned: set[Var] = set()  # these have names, so others use them whole

    def run(self, values: Iterable[Var]) -> None:
        for old in values:
            self.new[old] = self.rewritten(old)

    def of(self, old: Var) -> Var:
        """The simple form of a value that has had its turn, or of an input."""
        return self.new.get(old, old)

    def rewritten(self, old: Var) -> Var:
        return self.simplified(replace(old, args=tuple(map(self.of, old.args))))

    def simplified(self, e: Var) -> Var:
        rewrite = None if e.op is None or e.op.kind == "opaque" else getattr(self, f"_{e.kind}", None)
        return (rewrite and rewrite(e, *e.args)) or e

    def is_open(self, e: Var, kind: str) -> bool:
        """Whether `e` is made by this op, and may be looked into."""
        return e.kind == kind and e not in self.pinned

    def _unchanged(self, e: Var, x: Var) -> Var | None:
        return x if can_stand_for(x, e) else None

    _copy = _astype = _broadcast_to = _sum = _max = _min = _unchanged

    def _reshape(self, e: Var, x: Var) -> Var | None:
        x = x.args[0] if self.is_open(x, "reshape") else x
        return x if x.shape == e.shape else like(e, "reshape", x, shape=e.shape)

    def _transpose(self, e: Var, x: Var) -> Var:
        axes = e.params["axes"]
        if self.is_open(x, "transpose"):
            x, axes = x.args[0], tuple(x.params["axes"][i] for i in axes)
        return x if axes == tuple(range(len(axes))) else like(e, "transpose", x, axes=axes)

    def _negative(self, e: Var, x: Var) -> Var | None:
        return x.args[0] if self.is_open(x, "negative") else None

    def _without(self, neutral: float, e: Var, kept: Var, other: Var) -> Var | None:
        return kept if other.equals(neutral) and other not in self.pinned and can_stand_for(kept, e) else None

    def _multiply(self, e: Var, a: Var, b: Var) -> Var | None:
        return self._without(1, e, a, b) or self._without(1, e, b, a)

    def _divide(self, e: Var, a: Var, b: Var) -> Var | None:
        return self._without(1, e, a, b)

    def _power(self, e: Var, a: Var, b: Var) -> Var | None:
        return self._without(1, e, a, b)

    def _subtract(self, e: Var, a: Var, b: Var) -> Var | None:  # not so for add: -0.0 + 0 is 0.0
        return self._without(0, e, a, b)

    def _where(self, e: Var, mask: Var, chosen: Var, *other: Var) -> Var | None:
        return self._without(True, e, chosen, mask)

    _gate = _where
