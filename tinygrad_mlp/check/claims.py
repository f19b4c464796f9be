"""Which quantity each of a person's gradients belongs to."""

import difflib
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tinygrad_mlp.autograd.convert import as_array
from tinygrad_mlp.autograd.core.op import Shape
from tinygrad_mlp.autograd.errors import UnsupportedError
from tinygrad_mlp.explain.recorded import Entry, Path, endings, entries_of, holds_floats, spelled, with_arrays

Array = NDArray[Any]
Gradients = dict[str, Array]
Leaves = list[tuple[Path, Any]]

_DECORATIONS = [
    re.compile(pattern) for pattern in (r"^d_?", r"^d[A-Za-z]+?_?d_?", r"^g(rad)?_?", r"_?grads?$")
]
_MOST_READINGS = 500


@dataclass(frozen=True, eq=False)
class Claim:
    """A person's gradient for `name`. It is right if it is the true one times one of `factors`."""

    name: str
    hand: Array
    intermediate: bool
    factors: tuple[int, ...] = (1,)
    convention_seen: bool = False  # whether another gradient is right with one of those factors

    @property
    def label(self) -> str:
        return f"d{self.name}"


def is_numeric(value: Any) -> bool:
    return type(value) in (int, float) or (
        hasattr(value, "__array__") and np.asarray(value).dtype.kind in "fiu"
    )


class Quantities:
    """Everything that can have a gradient: the numbers among the arguments, and the named intermediates."""

    def __init__(self, arguments: list[Entry], intermediates: list[Entry], value: Array) -> None:
        self.arguments = {e.name: e for e in arguments if is_numeric(e.value)}
        named = {e.name: e for e in intermediates if holds_floats(e.value) and e.name not in self.arguments}
        self.all = self.arguments | named
        self.value = value
        self._argument_names = list(dict.fromkeys(e.path[0] for e in arguments))
        self._by_ending: dict[str, list[str]] = defaultdict(list)
        for entry in self.all.values():
            for ending in endings(entry.path):
                self._by_ending[ending].append(entry.name)

    def shape(self, name: str) -> Shape:
        return tuple(np.shape(self.all[name].value))

    def readings(self, result: Any) -> list[list[Claim]]:
        """What `hand` may have meant: the reading whose shapes fit best, then the literal one."""
        if result is None:
            raise TypeError("hand must return gradients, and returned None. Is a return missing?")
        if not self.arguments:
            raise TypeError(
                "None of the arguments holds numbers to differentiate. Pass the parameters after the two "
                "functions, as arrays or containers of arrays; other objects count as constants."
            )
        readings, refusals = [], []
        for leaves in itertools.islice(self._placements(result), _MOST_READINGS):
            try:
                readings.append(self._claims(leaves))
            except ValueError as refusal:
                refusals.append(refusal)
                continue
            if not self._misfit(readings[-1]):
                break
        if not readings:
            raise refusals[0]
        best = min(readings, key=self._misfit)
        return [best] if best is readings[0] else [best, readings[0]]

    def _placements(self, result: Any) -> Iterator[Leaves]:
        """Ways to lay `result` over the arguments, the most literal first."""
        entries = list(self.arguments.values())
        floats = [e for e in entries if holds_floats(e.value)]
        sequence = isinstance(result, tuple | list)
        if isinstance(result, dict):
            yield _leaves(result)
        if sequence and len(result) == len(self._argument_names):
            yield _leaves(dict(zip(self._argument_names, result, strict=True)))
        if self._starts_with_the_loss(result):
            yield from self._placements(result[1] if len(result) == 2 else result[1:])
        for pool in (floats, entries):
            names = list(dict.fromkeys(e.path[0] for e in pool))
            if sequence:
                for chosen in itertools.combinations(names, len(result)):
                    yield _leaves(dict(zip(chosen, result, strict=True)))
            for name in names:
                yield _leaves({name: result})
                if sequence and all(isinstance(x, int | float | np.number) for x in result):
                    yield [((name,), result)]
            if sequence and len(flat := _leaves({"": result})) <= len(pool):
                yield [(e.path, value) for e, (_, value) in zip(pool, flat, strict=False)]

    def _starts_with_the_loss(self, result: Any) -> bool:
        first: Any = result[0] if isinstance(result, tuple) and len(result) > 1 else None
        return (
            is_numeric(first)
            and np.size(first) == 1 == self.value.size
            and np.allclose(first, self.value, 1e-6, 0)
        )

    def _claims(self, leaves: Leaves) -> list[Claim]:
        claims: dict[str, Claim] = {}
        for path, value in leaves:
            name = self._find(path)
            if name in claims:
                raise ValueError(f"hand gives two gradients for {name}; the second is {spelled(path)!r}.")
            try:
                gradient = np.array(as_array(with_arrays(value)))
            except UnsupportedError as error:
                raise TypeError(f"hand's {spelled(path)!r} is not an array of real numbers.") from error
            claims[name] = Claim(name, gradient, intermediate=name not in self.arguments)
        if not claims:
            raise ValueError("hand returned no gradient, so there is nothing to check.")
        return list(claims.values())

    def _find(self, path: Path) -> str:
        spellings = [
            [key, *(p.sub("", key) for p in _DECORATIONS)] if isinstance(key, str) else [key] for key in path
        ]
        for start in range(len(path)):
            for keys in itertools.product(*spellings[start:]):
                ending = spelled(keys)
                found = [ending] if ending in self.all else self._by_ending.get(ending, [])
                if len(found) == 1:
                    return found[0]
                if found:
                    raise ValueError(
                        f"hand's {spelled(path)!r} could mean {' or '.join(found)}. Use one of those."
                    )
        known = [f"d{name}" for name in self.all]
        close = difflib.get_close_matches(spelled(path), known, n=1, cutoff=0.7)
        raise ValueError(
            f"hand's {spelled(path)!r} matches no argument and no named intermediate. "
            + (f"Did you mean {close[0]!r}? " if close else "")
            + f"Gradients can be given for {', '.join(list(self.all)[:30])}. "
            'To name an intermediate, have the loss return (value, {"Z1": Z1}).'
        )

    def _misfit(self, claims: list[Claim]) -> int:
        outputs = self.value.shape if self.value.size > 1 else ()
        wanted = [(claim.hand, outputs + self.shape(claim.name)) for claim in claims]
        return sum((hand.shape != shape) + (hand.size != math.prod(shape)) for hand, shape in wanted)


def _leaves(named: dict[Any, Any]) -> Leaves:
    return [(e.path, e.value) for e in entries_of(with_arrays(dict(named))) if e.value is not None]
