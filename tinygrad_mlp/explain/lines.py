"""Decides which formulas get a line of their own, and under what name."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from tinygrad_mlp.explain.simplify import simplified
from tinygrad_mlp.graph.program import Var, ordered

_OPS_PER_LINE = 12


@dataclass(frozen=True)
class Line:
    """`name = expr`, or a bare call if it has no name. With `repeats`, `expr` has an earlier name too."""

    name: str | None
    expr: Var
    repeats: bool = False


@dataclass(frozen=True)
class Quantity:
    """A value and its gradient. Those with a name are shown; the rest only where a formula needs it."""

    name: str | None
    value: Var
    gradient: Var | None = None
    gradient_name: str | None = None
    hint: str | None = None  # what to call it if it has no name and needs a line


class Working:
    """The lines that compute the named quantities, which come in forward order, and then their gradients.

    `given` formulas have a name and need no line. `fresh(stem)` makes a name that is not yet in use.
    """

    def __init__(
        self,
        quantities: Sequence[Quantity],
        given: Mapping[Var, str],
        fresh: Callable[[str], str],
        guards: Sequence[Var] = (),
    ) -> None:
        forward = [(q.name, q.value) for q in quantities if q.name]
        backward = [(q.gradient_name, q.gradient) for q in quantities[::-1] if q.gradient_name and q.gradient]
        pinned = {*given, *(e for _, e in forward + backward)}
        every = [e for q in quantities for e in (q.value, q.gradient) if e]
        new = simplified([*given, *guards, *every], pinned, {q.gradient for q in quantities if q.gradient})

        self.names = {new[e]: name for e, name in given.items()}
        self._given = set(self.names)
        self._fresh = fresh
        self._hints = {new[q.value]: q.hint for q in quantities if q.hint}
        self._wanted: dict[Var, list[str]] = {}
        for name, e in forward + backward:
            if name != self.names.get(new[e]):
                self._wanted.setdefault(new[e], []).append(name)
        first, last = [new[e] for e in (*guards, *(e for _, e in forward))], [new[e] for _, e in backward]
        self._value_of = {new[q.gradient]: new[q.value] for q in quantities if q.gradient}
        self._own_line = self._choose_lines(ordered(first + last, self._given))
        self._counts: Counter[str] = Counter()
        self._done: set[Var] = set()

        values = [new[q.value] for q in quantities if new[q.value] in self._own_line]
        self.forward = self._lines([*first[: len(guards)], *values, *first], {name for name, _ in forward})
        steps = [
            new[q.gradient] for q in quantities[::-1] if q.gradient and new[q.gradient] in self._own_line
        ]
        self.backward = self._lines(steps + last, {name for name, _ in backward}, gradients=True)

    def _choose_lines(self, exprs: Sequence[Var]) -> set[Var]:
        """What is named, used twice, or too long to stand inside another line."""
        uses = Counter(arg for e in exprs if e not in self._given for arg in e.args)
        present = set(exprs) - self._given
        chosen = set(self._wanted)
        for g, x in self._value_of.items():  # t3 and dt3 come together
            unnamed = {g, x} <= present and g not in self._wanted and x.op and g.constant is None
            if unnamed and (uses[g] > 1 or (uses[x] > 1 and x.kind != "log")) and not _is_brief(x):
                chosen |= {g, x}
        size: dict[Var, int] = {}
        for e in exprs:
            size[e] = 0 if e.op is None or e in self._given else 1 + sum(size[arg] for arg in e.args)
            captured = e.op is None and e.constant is not None and (e.shape or e.name) and e in present
            shared = size[e] and uses[e] > 1 and not (size[e] <= 2 and _is_brief(e))
            if captured or shared or size[e] > _OPS_PER_LINE or e.kind == "expect":
                chosen.add(e)
            if e in chosen:
                size[e] = 0
        return chosen

    def _lines(self, roots: Sequence[Var], names: Collection[str], gradients: bool = False) -> list[Line]:
        lines = []
        for e in ordered(roots, self._given):
            wanted = [name for name in self._wanted.get(e, ()) if name in names]
            if e in self._own_line and e not in self.names and e not in self._done:
                self._done.add(e)
                if e.kind != "expect":
                    self.names[e] = wanted.pop(0) if wanted else self._invent(e, gradients)
                lines.append(Line(self.names.get(e), e))
            lines += [Line(name, e, repeats=True) for name in wanted]
        return lines

    def _invent(self, e: Var, gradients: bool) -> str:
        if name := self._hints.get(e) or (e.name if e.op is None else None):
            return self._fresh(name)
        if gradients and self._value_of.get(e) in self.names:
            return self._fresh("d" + self.names[self._value_of[e]])
        stem = "c" if e.op is None else "t"
        self._counts[stem] += 1
        return self._fresh(f"{stem}{self._counts[stem]}")


def _is_brief(e: Var) -> bool:
    """`X.T` and `1 - A` are clearer said twice than named."""
    complement = e.kind == "subtract" and e.args[0].is_number
    return complement or e.is_number or e.kind in ("transpose", "broadcast_to")


class Names:
    """Hands out each name once."""

    def __init__(self, taken: Collection[str], spell: Callable[[str], str] = str) -> None:
        self._taken = set(taken)
        self._spell = spell
        self._clashes: Counter[str] = Counter()

    def fresh(self, wanted: str) -> str:
        name = stem = self._spell(wanted)
        while name in self._taken:
            self._clashes[stem] += 1
            name = f"{stem}_{self._clashes[stem] + 1}"
        self._taken.add(name)
        return name
