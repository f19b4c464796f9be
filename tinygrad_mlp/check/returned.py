"""Which quantity each gradient that `hand` returns belongs to: by position, by key, by name or by shape."""

import copy
import difflib
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.errors import UnsupportedError
from tinygrad_mlp.check.claims import Array, Source, is_numeric
from tinygrad_mlp.check.pair import as_numbers
from tinygrad_mlp.check.parts import Part, is_about, with_and_without_a_loss, without_outputs
from tinygrad_mlp.check.spelling import DATA, as_a_target, spelling
from tinygrad_mlp.explain.recorded import Entry, Path, endings, holds_floats, spelled
from tinygrad_mlp.usercode.state import is_table

_DECORATIONS = [
    re.compile(pattern) for pattern in (r"^d_?", r"^d[A-Za-z]+?_?d_?", r"^g(rad)?_?", r"_?grads?$")
]
_MOST_PLACEMENTS, _MOST_GUESSES = 500, 8


@dataclass
class Placement:
    """One way to read the result. `misfit` counts the shapes that are wrong if it is so."""

    sources: list[Source] = field(default_factory=list)
    misfit: int = 0
    loss: Path | None = None  # where `hand` returns a loss of its own
    unknown: list[str] = field(default_factory=list)
    misfits_the_data: bool = False  # whether such a shape is taken for a gradient of data or of a setting
    is_by_name: bool = False  # whether each part is named as the gradient that it is taken for
    is_called_so: bool = False  # whether each is at least called a gradient
    is_literal: bool = False  # whether it goes by the places of the arguments

    def covers(self, names: set[str]) -> bool:
        return names <= {source.name for source in self.sources}


Pairs = list[tuple[Path, Part]]  # each part with the path of the quantity that it is taken for


class Quantities:
    """Everything that can have a gradient: arguments, held parameters, and the forward's intermediates."""

    def __init__(
        self,
        arguments: list[Entry],
        held: list[Entry],
        named: list[Entry],
        variables: Mapping[str, Any],
        value: Array,
    ) -> None:
        self.arguments = {e.name: e for e in arguments if is_numeric(e.value)}
        self.parameters = self.arguments | {e.name: e for e in held}
        fresh = {e.name: e for e in named if holds_floats(e.value) and e.name not in self.parameters}
        self.all = self.parameters | fresh
        self.variables, self.value = variables, value
        self._argument_names = list(dict.fromkeys(e.path[0] for e in arguments))
        self._by_ending: dict[str, list[str]] = defaultdict(list)
        for entry in self.all.values():
            for ending in endings(entry.path):
                self._by_ending[ending].append(entry.name)

    def without(self, names: Container[str]) -> "Quantities":
        """Without these held parameters."""
        fewer = copy.copy(self)
        fewer.parameters = {n: e for n, e in self.parameters.items() if n in self.arguments or n not in names}
        return fewer

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(np.shape(self.all[name].value if name in self.all else self.variables[name]))

    def placements(
        self, result: Any, variables: Mapping[int, str], forward: list[Array] | None
    ) -> list[Placement]:
        """What `hand` may have meant: the readings whose shapes fit best, then the literal one.

        `forward` holds values that the loss computed on its way; None if it returns only gradients.
        """
        whole = Part.of(result, variables)
        whole = without_outputs(whole, variables, forward, list(self.parameters.values()), self.value)
        found: list[Placement] = []
        refusals: list[ValueError] = []
        for part, loss in with_and_without_a_loss(
            whole, variables, list(self.arguments.values()), self.value
        ):
            try:
                own = self._ways_to_read(part, variables)
            except ValueError as refusal:
                own, refusals = [], [*refusals, refusal]
            found += [replace(placement, loss=loss) for placement in own]
        if forward is None:  # a layer returns the gradients of its inputs, unless its names say otherwise
            found = [p for p in found if p.is_by_name or (p.is_literal and not p.misfit)] or found
        elif self._holds_weights:  # and then the data is no likely guess
            found = [p for p in found if p.is_by_name or not self._is_of_the_data(p)]
        found = [p for p in found if not p.misfits_the_data] or found
        if not found:
            raise refusals[0] if refusals else self._ambiguous()
        fitting = [p for p in found if p.misfit == min(p.misfit for p in found)]
        others = [p for p in found if p.is_literal and p.misfit > fitting[0].misfit and fitting[0].is_literal]
        return list({tuple(p.sources): p for p in [*fitting, *others]}.values())

    @property
    def _holds_weights(self) -> bool:
        return len(self.parameters) > len(self.arguments)

    def _is_of_the_data(self, placement: Placement) -> bool:
        """Whether it gives the data a gradient that does not fit, or that some weight lacks."""
        held = {
            n for n, e in self.parameters.items() if n not in self.arguments and spelling(e.path).is_a_weight
        }
        data = {source.name for source in placement.sources if DATA.fullmatch(source.name)}
        if not data <= self.arguments.keys():  # then the arguments are the weights
            held |= {n for n, e in self.arguments.items() if holds_floats(e.value) and not DATA.fullmatch(n)}
        return placement.misfits_the_data or (bool(data) and not placement.covers(held))

    def _ways_to_read(self, whole: Part, variables: Mapping[int, str]) -> list[Placement]:
        """By the names, if each part has a parameter's. Else by position, and by likely names and shapes."""
        leaves = whole.leaves(variables)
        named = [(e.name, leaf) for leaf in leaves for e in self.parameters.values() if _names_just(leaf, e)]
        meant, refusal = set(dict(named)), None
        try:
            literal = [
                replace(p, is_literal=True) for p in self._by_position(whole, variables) if p.covers(meant)
            ]
        except ValueError as error:
            literal, refusal = [], error
        if len(meant) == len(named) == len(leaves) > 0:
            return [self._placed(dict(named), []), *(p for p in literal if not p.misfit)]
        is_of_data = bool(literal) and any(DATA.fullmatch(source.name) for source in literal[0].sources)
        if literal and not (self._holds_weights or literal[0].misfit or is_of_data):
            return literal
        guessed = self.by_name_or_shape(leaves)
        if whole.path and len(leaves) > 1 and all(isinstance(x.value, float) for x in leaves):
            as_entries = self.by_name_or_shape([whole._replace(value=list(whole.value))])
            guessed += [p for p in as_entries if not p.misfit]
        if refusal and not (guessed and (self._holds_weights or guessed[0].is_by_name)):
            raise refusal
        if is_of_data and not self._holds_weights and any(p.is_by_name for p in guessed):
            literal = []  # their names say otherwise
        return [p for p in guessed if p.covers(meant)] + literal or guessed

    def _ambiguous(self) -> ValueError:
        return ValueError(
            "It is not clear whose gradients hand returns. Return them as a dict, with keys among "
            f"{', '.join(f'd{name}' for name in list(self.parameters)[:30])}."
        )

    def _by_position(self, whole: Part, variables: Mapping[int, str]) -> list[Placement]:
        found, refusals = [], []
        for pairs in itertools.islice(self._laid_over_the_arguments(whole), _MOST_PLACEMENTS):
            try:
                found.append(self._placement(pairs, variables))
            except ValueError as refusal:
                refusals.append(refusal)
                continue
            if not found[-1].misfit and not any(DATA.fullmatch(s.name) for s in found[-1].sources[:1]):
                break
        if refusals and not found:
            raise refusals[0]
        if not found:
            return []
        best = min(found, key=lambda placement: placement.misfit)
        # A gradient of the wrong shape may happen to fit the data.
        weighty = [p for p in found if not any(DATA.fullmatch(source.name) for source in p.sources)]
        return (
            [best, *weighty[:1], found[0]]
            if best.misfit == 0
            else [min(weighty or [best], key=lambda p: p.misfit), found[0]]
        )

    def _laid_over_the_arguments(self, whole: Part) -> Iterator[Pairs]:
        """The most literal ways first."""
        entries, items = list(self.arguments.values()), whole.inside()
        sequence = isinstance(whole.value, tuple | list)
        if isinstance(whole.value, dict):
            yield [pair for item in items for pair in _under(item.path[-1], item)]
        if sequence and len(items) == len(self._argument_names):
            yield [
                pair
                for name, item in zip(self._argument_names, items, strict=True)
                for pair in _under(name, item)
            ]
        for pool in ([e for e in entries if holds_floats(e.value)], entries):
            names = list(dict.fromkeys(e.path[0] for e in pool))
            for chosen in itertools.combinations(names, len(items)) if sequence else ():
                yield [pair for name, item in zip(chosen, items, strict=True) for pair in _under(name, item)]
            for name in names:
                yield _under(name, whole)
                if (
                    sequence
                    and whole.path
                    and all(isinstance(x, int | float | np.number) for x in whole.value)
                ):
                    yield [((name,), whole)]
            if sequence and len(flat := whole.leaves()) <= len(pool):
                yield [(e.path, leaf) for e, leaf in zip(pool, flat, strict=False)]

    def _placement(self, pairs: Pairs, variables: Mapping[int, str]) -> Placement:
        found: dict[str, Part] = {}
        unknown: dict[str, Part] = {}
        for path, part in pairs:
            if (name := self._find(path) or self._owner_of(variables.get(id(part.value), ""))) is None:
                unknown[spelled(path)] = part
            elif found.setdefault(name, part) is not part:
                raise ValueError(f"hand gives two gradients for {name}; the second is {spelled(path)!r}.")
        if any(part.path[-1:] != (name,) for name, part in found.items()):
            # Among keys such as "dZ1", an "A0" is the value itself.
            found = {n: part for n, part in found.items() if n in self.parameters or part.path[-1:] != (n,)}
        left = [f"d{name}" for name in self.all if name not in found]
        shapes = {
            self.shape(name) for name in self.parameters if name not in found and not DATA.fullmatch(name)
        }
        for key, part in unknown.items():
            close = difflib.get_close_matches(key.rpartition(".")[2], left, n=1, cutoff=0.7)
            # A count may stand beside them, or the dA2 of a loop's second turn, which has no variable.
            if (
                close
                or not found
                or key.endswith("]")
                or (
                    spelling(part.path[-1:]).is_just_a_weight and getattr(part.value, "shape", None) in shapes
                )
                or any(key == e.path[0] for e in self.arguments.values())
            ):
                raise ValueError(
                    f"hand's {key!r} matches no argument and no named intermediate. "
                    + (f"Did you mean {close[0]!r}? " if close else "")
                    + f"Gradients can be given for {', '.join(list(self.all)[:30])}."
                )
        if not found:
            raise ValueError("hand returned no gradient, so there is nothing to check.")
        return self._placed(found, list(unknown))

    def _owner_of(self, variable: str) -> str | None:
        """A key "dW" may hold a variable `dgamma`."""
        bare = [pattern.sub("", variable) for pattern in _DECORATIONS]
        return next((name for name in bare if name != variable and name in self.parameters), None)

    def _placed(self, found: Mapping[str, Part], unknown: list[str]) -> Placement:
        misfit, of_the_data, outputs = 0, False, self.value.shape if self.value.size > 1 else ()
        for name, part in found.items():
            try:
                hand, shape = as_numbers(part.value), outputs + self.shape(name)
            except UnsupportedError as error:
                raise TypeError(f"hand's gradient for {name} is not an array of real numbers.") from error
            misfit += (hand.shape != shape) + (hand.size != math.prod(shape))
            of_the_data |= hand.size != math.prod(shape) and bool(DATA.fullmatch(name) or not shape)
        sources = [Source(name, part.path, name not in self.parameters) for name, part in found.items()]
        by_name = all(name in self.all and is_about(part, self.all[name]) for name, part in found.items())
        placement = Placement(
            sources, misfit, unknown=unknown, misfits_the_data=of_the_data, is_by_name=by_name
        )
        return replace(placement, is_called_so=all(part.is_called_a_gradient for part in found.values()))

    def _find(self, path: Path) -> str | None:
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
        return next((key for key in spellings[-1][1:] if key != path[-1] and key in self.variables), None)

    def _skips_about(self, placement: Placement) -> bool:
        """Whether it goes through the layers neither from the first nor from the last."""
        layers = [spelling(self.all[source.name].path).numbers[:1] for source in placement.sources]
        return sorted(layers) not in (layers, layers[::-1])

    def by_name_or_shape(self, leaves: list[Part]) -> list[Placement]:
        """By their names where those tell. Else by shape: in order, from the last layer back, or anyhow."""
        if not leaves or not all(is_numeric(leaf.value) or is_table(leaf.value) for leaf in leaves):
            return []
        pool = [e for e in self.parameters.values() if holds_floats(e.value) or e.name not in self.arguments]
        about = [[e for e in pool if is_about(leaf, e)] for leaf in leaves]
        # A gradient of the wrong shape may happen to fit the data, or a setting.
        weights = [e for e in pool if np.ndim(e.value) and not DATA.fullmatch(e.name)]
        pool = weights if len(weights) >= len(leaves) else pool
        shaped = [[e for e in pool if np.shape(e.value) == np.shape(leaf.value)] for leaf in leaves]
        sized = [[e for e in pool if np.size(e.value) == np.size(leaf.value)] for leaf in leaves]
        likeliest = [
            [e for e in same if e in named] or named or same or like or pool
            for named, same, like in zip(about, shaped, sized, strict=True)
        ]
        found = [self._placed(chosen, []) for chosen in _choices(leaves, likeliest)]
        found.sort(key=self._skips_about)
        if not self._holds_weights and not all(about):  # arguments have an order, unless the shapes are plain
            return [placement for placement in found if not placement.misfit and len(leaves) > 1]
        if self._holds_weights and not any(placement.misfit == 0 for placement in found):
            found += [self._placed(chosen, []) for chosen in _choices(leaves, shaped)]
        return found


def _names_just(leaf: Part, entry: Entry) -> bool:
    """Whether it is called `dW1`, or has the key "W1", where that is the entry's own name.

    A `dy` is more often the output's gradient than that of the targets `y`.
    """
    said, name = str(leaf.label[-1]) if leaf.label else "", entry.path[-1]
    is_a_key = leaf.path[-1:] == (name,)
    is_decorated = any(name == p.sub("", said) != said for p in _DECORATIONS)
    return name == entry.name and (is_a_key or ((is_decorated or said == name) and as_a_target(name) <= 0))


def _choices(leaves: list[Part], candidates: list[list[Entry]]) -> Iterator[dict[str, Part]]:
    """Ways to give each leaf a candidate of its own. Those with the fewest choose first."""
    order = sorted(range(len(leaves)), key=lambda i: len(candidates[i]))

    def extended(chosen: dict[int, str], direction: int) -> Iterator[dict[int, str]]:
        if len(chosen) == len(leaves):
            yield chosen
            return
        i = order[len(chosen)]
        for entry in candidates[i][::direction]:
            if entry.name not in chosen.values() and next(work) < _MOST_PLACEMENTS + len(leaves):
                yield from extended(chosen | {i: entry.name}, direction)

    work = itertools.count()
    forward, backward = extended({}, 1), extended({}, -1)
    ways = itertools.chain(itertools.islice(forward, 1), itertools.islice(backward, 1), forward)
    for chosen in itertools.islice(ways, _MOST_GUESSES):
        yield {chosen[i]: leaf for i, leaf in enumerate(leaves)}


def _under(name: Any, part: Part) -> Pairs:
    """The leaves of `part`, as the gradient of `name` and of what is inside that."""
    if not isinstance(part.value, dict | list | tuple) or (
        is_table(part.value) and holds_floats(np.array(part.value))
    ):
        return [] if part.value is None else [((name,), part)]
    return [((name, *path), leaf) for item in part.inside() for path, leaf in _under(item.path[-1], item)]
