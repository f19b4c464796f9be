"""Where a person's gradients are once `hand` has run: returned, stored, or only in an update."""

import math
from collections import Counter
from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, is_dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from tinygrad_mlp.check import notes, updates
from tinygrad_mlp.check.adaptive import is_adaptive
from tinygrad_mlp.check.claims import Array, Claim, Source, is_numeric
from tinygrad_mlp.check.pair import AS_GIVEN, Pair, Point, as_numbers, as_numbers_at, named_by
from tinygrad_mlp.check.returned import Placement, Quantities
from tinygrad_mlp.check.spelling import LOSS, OPTIMISER_STATE, spelling
from tinygrad_mlp.check.stored import Stored
from tinygrad_mlp.check.untrained import has_an_unused_step
from tinygrad_mlp.explain.recorded import Entry, Path, entries_of, holds_floats, spelled, with_arrays
from tinygrad_mlp.usercode.names import Assignment, listening
from tinygrad_mlp.usercode.source import Clock, Statement, Stop
from tinygrad_mlp.usercode.state import State, at, is_number, parts

_MOST_ROWS, _MOST_ENTRIES = 10_000, 25_000_000  # of a Jacobian
_MOST_HELD = 400  # arrays and numbers for which it is tried whether the loss reads them
_PATIENCE = 1.0  # seconds, after which a `hand` that has changed the weights is taken to be training


@dataclass
class Reading:
    """One way to understand `hand`. See `Pair.run` for `alone` and `turns`."""

    quantities: Quantities
    sources: list[Source]
    loss: Path | None = None  # where it returns a loss of its own
    notes: list[str] = field(default_factory=list)
    obstacle: str | None = None  # why its numbers cannot be judged
    is_a_guess: bool = False  # whether their names do not say whose gradients they return
    is_literal: bool = False  # whether they are taken in the order of the arguments
    guesses: list[str] = field(default_factory=list)  # in words, what else rests on no name
    updates: tuple[Statement, ...] = ()  # that give the weights their step
    alone: bool = False
    turns: int | None = None
    as_rows: frozenset[str] = frozenset()  # gradients for which (n,) and (1, n) are the same
    means: tuple[frozenset[str], int] = frozenset(), 1  # gradients that are means over so many examples

    def claims(self, pair: Pair, point: Point = AS_GIVEN) -> list[Claim]:
        outcome, (names, m) = pair.run_for(self.turns, point, self.alone), self.means
        claims = [self._claim(pair, point, s, as_numbers(at(outcome, s.path))) for s in self.sources]
        return [replace(c, hand=m * c.hand, noise=m * c.noise) if c.name in names else c for c in claims]

    def free_scales(self, pair: Pair) -> list[frozenset[str]]:
        """The groups of gradients that each share a factor which is not known."""
        unknown = {s.name for s in self.sources if pair.has_no_scale or (s.is_update and pair.lr is None)}
        rescaled = pair.rescaled[0] & {s.name for s in self.sources if s.is_update}
        return list(filter(None, [rescaled, frozenset(unknown - rescaled)]))

    def fits_the_step(self, pair: Pair) -> bool:
        return bool(self.free_scales(pair))

    def _claim(self, pair: Pair, point: Point, source: Source, found: Array) -> Claim:
        if source.is_update:
            lr = pair.lr and pair.lr * pair.shares.get(source.name, 1)
            return updates.claim_from(source.name, pair.start(source.name, point), found, lr)
        if source.name in self.as_rows and is_the_same_row(
            found.shape, shape := self.quantities.shape(source.name)
        ):
            found = found.reshape(shape)
        return Claim(source.name, self._as_jacobian(source.name, found), source.intermediate)

    def _as_jacobian(self, name: str, hand: Array) -> Array:
        """A Jacobian may come as a matrix, outputs by inputs; an elementwise function's, as its diagonal."""
        out, shape = self.quantities.value, self.quantities.shape(name)
        inputs = math.prod(shape)
        if out.size == 1:
            return hand.reshape(shape) if hand.shape == out.shape + shape else hand
        if not 0 < out.size <= _MOST_ROWS or out.size * inputs > _MOST_ENTRIES:
            raise ValueError(
                f"The function returns shape {out.shape}, so d{name} is a Jacobian of {out.size:,} by "
                f"{inputs:,}. The limits are 1 to {_MOST_ROWS:,} rows and {_MOST_ENTRIES:,} entries. "
                "Return a scalar, or use smaller inputs."
            )
        hand = np.diagflat(hand) if hand.shape == shape == out.shape else hand
        return hand.reshape(out.shape + shape) if hand.shape == (out.size, inputs) else hand


def is_the_same_row(has: tuple[int, ...], due: tuple[int, ...]) -> bool:
    """Whether they differ only in leading axes of 1, so that no broadcast can mix their entries up."""
    short, long = sorted((has, due), key=len)
    return len(short) < len(long) and (1,) * (len(long) - len(short)) + short == long


class Reader:
    """Runs the two functions once, and looks at what they did."""

    def __init__(self, pair: Pair) -> None:
        self.pair = pair
        heard: list[Assignment] = []
        with listening(pair.program, heard.append):
            value, results = pair.forward()
        value, counts = np.array(as_numbers(value), float), Counter(assigned.name for assigned in heard)
        variables = {a.name: a.value for a in heard if counts[a.name] == 1 and is_number(a.value)}
        ends = [i for i, a in enumerate(heard) if LOSS.fullmatch(a.name)] if pair.is_joint else [len(heard)]
        self._forward_values = [a.value for a in heard[: max(ends, default=0)] if is_number(a.value)]
        self._forward_values = list(map(np.array, self._forward_values[-_MOST_HELD:]))
        named = [] if pair.is_joint else entries_of(with_arrays(dict(named_by(results))))
        self._caches = set() if pair.is_joint else {name for name in pair.held if self._is_rewritten(name)}
        self._cleared: list[str] = []  # stored gradients that held something else than 0
        self._watch_hand()
        pair.steps.refuse_idle_keywords()
        self.quantities = Quantities(pair.arguments, self._held_parameters(), named, variables, value)

    def _watch_hand(self) -> None:
        """Note its `result`, the numbers there are `after` it, and what it has `written` and `changed`."""
        pair = self.pair
        before = {} if pair.is_joint else _numbers({"held": pair.state.roots})
        self._variables: dict[int, Assignment] = {}
        steps: dict[int, Assignment] = {}
        self._shapes: set[tuple[str, Any]] = set()  # that its variables have had

        def hear(assigned: Assignment) -> None:
            updates.hear(self._variables, steps, assigned)
            self._shapes.add((assigned.name, getattr(assigned.value, "shape", None)))

        with listening(pair.program, hear):
            self.is_endless = not self._finishes()
        self.after = _numbers({key: pair.outcome[key] for key in ("held", "arguments")})
        held = {path for path in self.after if path[0] == "held"}
        same = {path for path in held & before.keys() if np.array_equal(before[path][1], self.after[path][1])}
        self.written = held - {path for path in same if self.after[path][0] is before[path][0]}
        self._fresh = held - same
        self._steps = updates.stepped(pair, steps)
        changed = {name: path for name, (path, _) in self._steps.items()}
        changed |= {name: path for name in pair.entries if (path := pair.changed_at(name, pair.outcome))}
        names = [name for name in pair.entries if name in changed and name not in self._caches]
        self.changed = {name: changed[name] for name in names if not LOSS.fullmatch(name)}
        self.changed = {name: path for name, path in self.changed.items() if not self._is_shuffled(name)}
        self.result = _frozen(pair.outcome["returned"], self._variables)

    def _is_shuffled(self, name: str) -> bool:
        """Whether it only has its own numbers in another order, or those of an item beside it in a list."""
        pair, path = self.pair, self.pair.entries[name].path
        if not is_numeric(now := as_numbers_at(pair.outcome, self.changed[name])):  # `[0] * n`, now filled
            return False
        now = np.sort(now, None)
        beside = [e for e in pair.entries.values() if _without_places(e.path) == _without_places(path)]
        starts = (np.sort(pair.start(e.name), None) for e in beside if np.size(e.value) == now.size)
        return name not in self._steps and any(np.array_equal(now, x) for x in starts)

    def _held_parameters(self) -> list[Entry]:
        """What is held, and read by the loss. A bias may be a whole number until its first update."""
        pair = self.pair
        floats = [name for name in pair.held if holds_floats(pair.start(name)) or name in self.changed]
        floats = [name for name in floats if name not in self._caches]
        likeliest = set(sorted(floats, key=lambda name: name not in self.changed)[:_MOST_HELD])
        return [pair.entries[name] for name in floats if name in likeliest and pair.matters(name)]

    def _is_rewritten(self, name: str) -> bool:
        """Whether the loss put something else there: a cache, or the state of a recurrence."""
        pair, outcome = self.pair, {"held": self.pair.state.roots}
        with suppress(LookupError):
            rebound = name not in pair.base and at(outcome, pair.paths(name)[0]) is not pair.held[name].value
            return rebound or pair.changed_at(name, outcome) is not None
        return True

    def _finishes(self) -> bool:
        pair = self.pair
        with suppress(Stop), Clock.limited(_PATIENCE):
            pair.run()
            return True
        changed = [
            name for name in pair.entries if name not in self._caches and pair.changed_at(name, pair.outcome)
        ]
        if any(map(pair.matters, changed)):
            pair.run_for(updates.first_step(pair, [name for name in changed if pair.matters(name)]))
            return False
        pair.run()
        return True

    def readings(self) -> Iterator[list[Reading]]:
        """The likely readings, and then the same for a `hand` that does not follow the loss."""
        found = self._readings()
        yield found
        yield from ([reading] for reading in self._with_a_mean(found[0]))
        with suppress(Exception):  # it needs the loss's cache
            if self._reads_a_cache(found[0]):
                return
            alone = [replace(reading, alone=True) for reading in found]
            pairs = zip(found[-1].claims(self.pair), alone[-1].claims(self.pair), strict=True)
            if not all(np.array_equal(a.hand, b.hand, equal_nan=True) for a, b in pairs):
                yield alone

    def _with_a_mean(self, reading: Reading) -> list[Reading]:
        """Many layers divide their weights' gradients by the batch size, for a loss whose own does not."""
        pair = self.pair
        first = next(iter(self.quantities.arguments.values()), None)
        own = frozenset(
            s.name for s in reading.sources if first and s.name != first.name and not s.intermediate
        )
        if not (pair.is_layer and first and 1 < len(own) < len(reading.sources)):
            return []
        shape = np.shape(first.value)
        sizes = dict.fromkeys(m for m in (*shape[:1], *shape[-1:]) if m > 1 and len(shape) > 1)
        said = "The weights' gradients carry a 1/{} that the input's does not. That is a convention."
        return [replace(reading, means=(own, m), notes=[*reading.notes, said.format(m)]) for m in sizes]

    def _reads_a_cache(self, reading: Reading) -> bool:
        """Whether `hand` on its own would use what some earlier forward has left."""
        pair = self.pair
        stale = {
            n: pair.start(n) * np.nan
            for n in self._caches
            if holds_floats(pair.start(n)) and not pair.matters(n)
        }
        return bool(stale) and any(
            np.isnan(c.hand).any() for c in replace(reading, alone=True).claims(pair, stale)
        )

    def _readings(self) -> list[Reading]:
        pair, quantities = self.pair, self.quantities
        if not quantities.parameters:
            raise TypeError(
                "The loss reads no numbers that could have a gradient. Pass the parameters after the two "
                "functions, or pass methods of the object that holds them."
            )
        after = {path: saved for path, (_, saved) in self.after.items()}
        left = Stored(pair, quantities, after, self.written, returns=self.result is not None)
        updated, stored = self._updates(), left.by_name()
        updated = [] if self._is_carried_on(updated, stored) else updated
        if updated and quantities.value.size > 1 and self.result is None:
            raise TypeError(
                f"The loss returned shape {quantities.value.shape}, and an update follows one number. If "
                'that is the output, add its loss as a step: compare((forward, "mse"), train, X, y).'
            )
        may_be_unnamed = not updated and (stored or self.result is None or pair.is_layer)
        guessed = left.by_likeness(stored, self._fresh) if may_be_unnamed else []
        stored += guessed
        self._forget_leftovers(updated, stored)
        is_the_loss = is_numeric(self.result) and np.array_equal(self.result, quantities.value)
        # What a step returns may be an output or a log.
        if any(source.name in pair.held for source in updated) or (updated and is_the_loss):
            return list(map(self._with_the_returned, self._of_an_update(updated, stored)))
        if stepped := self._returned_updates():
            stepped += [source for source in updated if all(source.name != s.name for s in stepped)]
            return [*self._of_an_update(stepped, stored), *self._as_returned(self._placements())]
        of_the_update = self._of_an_update(updated, stored) if updated else []
        try:
            placements = self._placements()
        except (ValueError, TypeError):
            if not (updated or stored):
                raise
            placements = []
        if updated:  # it wrote to its arguments, and may return gradients or a loss
            fitting = [p for p in placements if not p.misfit]
            # A step that is fitted would excuse a factor in gradients that are there to be seen.
            is_seen = any(p.is_called_so for p in fitting) and pair.lr is None
            return [*self._as_returned(fitting), *of_the_update * (not is_seen)]
        if stored and not any(self._has_parameters(placement, len(stored)) for placement in placements):
            said = [f"{spelled(source.path[2:])} was taken for d{source.name}" for source in guessed]
            return [
                self._with_the_returned(
                    Reading(quantities, stored, notes=notes.on_cleared(self._cleared), guesses=said)
                )
            ]
        return self._as_returned(placements)

    def _updates(self) -> list[Source]:
        """Of the parameters that `hand` changed, those that are not views of another."""
        names = list(filter(self._is_parameter, self.changed))
        views = self.pair.views_among(names)
        paths = {name: self.changed[name] for name in names if name not in views}
        is_an_update = paths or any(map(self._is_rebound, self.quantities.parameters))
        inner = self.pair.views_among(self.quantities.parameters)
        wholes = [name for name in self.quantities.parameters if name not in inner]
        for name in filter(self._is_left_behind, wholes) if is_an_update else ():
            paths.setdefault(name, self.changed.get(name, self.pair.paths(name)[0]))
        return [Source(name, path, is_update=True) for name, path in paths.items()]

    def _is_carried_on(self, updated: list[Source], stored: list[Source]) -> bool:
        """Whether all that changed is the state of a recurrence, and the weights' gradients are stored."""
        names = {source.name for source in updated}
        paths = [self.pair.entries[name].path for name in names]
        has_a_step = names & self._steps.keys() or any(spelling(path[-2:]).is_a_weight for path in paths)
        return not has_a_step and any(source.name not in names for source in stored)

    def _is_rebound(self, name: str) -> bool:
        """Whether `hand` put another array in a weight's place, even if with a step of 0."""
        path = self.pair.paths(name)[0]
        is_ours = self.pair.is_joint or name in self.pair.base  # then every run has another array there
        return path in self.written and not is_ours and spelling(path[-2:]).is_a_weight

    def _is_left_behind(self, name: str) -> bool:
        """Whether it is a weight that `hand` overwrites or has a gradient for, and so meant to step too."""
        entry = self.quantities.parameters[name]
        own = spelling(tuple(key for key in entry.path if isinstance(key, str))[-1:])
        if has_an_unused_step(self.pair, entry, self._variables.values()):
            return self.pair.matters(name)
        if not own.is_a_weight or np.ndim(entry.value) == 0 or getattr(entry.value, "base", None) is not None:
            return False
        alike = [other for other, shape in self._shapes if shape == np.shape(entry.value)]
        alike += [name for name in self.changed if np.size(self.pair.start(name)) == np.size(entry.value)]
        said = [spelling((name.partition("[")[0],)) for name in alike]
        is_meant = (
            name in self.changed
            or self._is_rebound(name)
            or (own.stems == {"w"} and self._has_a_bias_that_moved(entry, own.numbers))
            or any(x.stems and x.is_gradient_of(own) for x in said)
        )
        return is_meant and self.pair.matters(name)

    def _has_a_bias_that_moved(self, weight: Entry, numbers: tuple[int, ...]) -> bool:
        """Many leave their biases as they are, and hardly anyone trains a bias alone."""
        beside_it = [e for n in self.changed if (e := self.pair.entries[n]).path[:-1] == weight.path[:-1]]
        return any(spelling(e.path[-1:]) == (frozenset("b"), numbers) for e in beside_it)

    def _as_returned(self, placements: list[Placement]) -> list[Reading]:
        def is_ignored(p: Placement) -> bool:
            return not p.misfit and not any(s.intermediate or self.pair.matters(s.name) for s in p.sources)

        # Gradients that fit arguments which the loss ignores are not quietly taken for something else.
        placements = list(filter(is_ignored, placements))[:1] or placements
        for p in placements if self.pair.has_no_scale else ():  # an intermediate may have a scale of its own
            p.sources = [source for source in p.sources if not source.intermediate]
        return [
            Reading(
                self.quantities,
                p.sources,
                p.loss,
                notes.on_unknown(p.unknown),
                is_a_guess=not p.is_by_name,
                is_literal=p.is_literal,
            )
            for p in placements
        ]

    def _has_parameters(self, placement: Placement, stored: int) -> bool:
        """Whether what is returned stands for the held weights, rather than so many `stored` gradients."""
        held = sum(source.name in self.pair.held for source in placement.sources)
        if placement.is_by_name:
            return held >= (stored if placement.misfit else 1)
        return held >= stored and not placement.misfit

    def _is_parameter(self, name: str) -> bool:
        return name in self.quantities.parameters and self.pair.is_trained(name) and self.pair.matters(name)

    def _names(self) -> dict[int, str]:
        return {key: assigned.name for key, assigned in self._variables.items()}

    def _placements(self, taken: Container[str] = ()) -> list[Placement]:
        only_the_loss = self.pair.is_joint and is_numeric(self.result)
        if self.result is None or only_the_loss:
            raise TypeError(
                f"hand returned {'only the loss' if only_the_loss else 'None'}, stored no gradient under a "
                "name such as dW, and changed nothing that the loss reads. Is a return missing? If the "
                "gradients have other names, pass a function that calls it and returns them: {'dW': ...}."
            )
        return self.quantities.without(taken).placements(
            self.result, self._names(), None if self.pair.is_layer else self._forward_values
        )

    def _with_the_returned(self, reading: Reading) -> Reading:
        """A layer returns the gradients of its inputs, besides what it does about its own parameters."""
        with suppress(ValueError, TypeError):
            if self.pair.is_layer:
                taken = {source.name for source in reading.sources}
                whole = self._placements()[0]  # it may return what it has stored or applied
                placement = whole if whole.is_by_name and not whole.misfit else self._placements(taken)[0]
                more = [source for source in placement.sources if source.name not in taken]
                return replace(reading, sources=[*more, *reading.sources])
        return reading

    def _forget_leftovers(self, updated: list[Source], stored: list[Source]) -> None:
        """Momentum, and sums of earlier gradients, start from 0."""
        pair, paths = self.pair, {source.path for source in stored}
        shapes = {self.quantities.shape(source.name) for source in updated}
        for name, path in self.changed.items():
            start = pair.start(name)
            carried = np.shape(start) in shapes and any(
                OPTIMISER_STATE.fullmatch(str(key)) for key in path[2:]
            )
            is_left = name not in self.quantities.parameters and name not in pair.chosen
            if is_left and np.ndim(start) and (carried or path in paths):
                pair.base[name] = np.zeros_like(start)
                self._cleared += [name] * bool(np.any(start) and path in paths)

    def _returned_updates(self) -> list[Source]:
        """The parameters after a step, if that is what `hand` returns."""
        pair, names = self.pair, self._names()
        with suppress(ValueError, TypeError):
            placement, returned = self._placements()[0], {"returned": self.result}
            sources = [source for source in placement.sources if not source.intermediate]
            sources = [s for s in sources if pair.matters(s.name)] or sources  # not a velocity beside them

            def variables(path: Path) -> Path:
                holders = [at(returned, path[: i + 1]) for i in range(len(path))]
                return tuple(names[id(x)] for x in holders if id(x) in names)

            triples = [
                (pair.entries[s.name], as_numbers(at(returned, s.path)), variables(s.path)) for s in sources
            ]
            if triples and not pair.is_layer and updates.are_new_values(triples, pair.lr):
                return [replace(source, is_update=True) for source in sources]
        return []

    def _of_an_update(self, sources: list[Source], stored: list[Source]) -> list[Reading]:
        pair = self.pair
        turns = updates.first_step(pair, [s.name for s in sources if s.path[0] != "returned"])
        written = [self._steps[s.name][1] for s in sources if s.name in self._steps]
        is_cut = turns is not None
        whole = Reading(self.quantities, sources, updates=tuple(dict.fromkeys(written)))
        first = replace(whole, notes=[notes.FIRST_STEP] * is_cut, turns=turns)
        fitting = [c for c in first.claims(pair) if c.hand.shape == self.quantities.shape(c.name)]
        if fitting and is_adaptive(pair.program, fitting, written):
            stored = [source for source in stored if source.name in {step.name for step in sources}]
            if len(stored) < len(sources):
                return [replace(first, obstacle=notes.ADAPTIVE)]
            return [replace(first, sources=stored, notes=[notes.ADAPTIVE_AND_STORED])]
        return [first, whole][: 1 + (is_cut and not self.is_endless)]


def _without_places(path: Path) -> Path:
    return tuple(key if isinstance(key, str) else None for key in path)


def _numbers(roots: dict[str, Any]) -> dict[Path, tuple[Any, Any]]:
    """The numbers and arrays behind `roots`, each with a copy of it."""
    return {path: (held.value, held.saved) for held in State(roots).held for path in held.paths}


def _frozen(x: Any, variables: dict[int, Assignment]) -> Any:
    """A copy that the next run cannot change, whose parts keep their names."""
    if is_dataclass(x) or isinstance(x, dict | SimpleNamespace):
        new: Any = {key: _frozen(item, variables) for key, item in parts(x).items()}
    elif isinstance(x, list | tuple):
        items = [_frozen(item, variables) for item in x]
        new = items if isinstance(x, list) else tuple.__new__(type(x), items)
    else:
        new = x.copy() if isinstance(x, np.ndarray) else x
    if id(x) in variables and x is not None:
        variables[id(new)] = replace(variables[id(x)], value=(x, new))
    return new


def parameters_left(reading: Reading, checked: set[str], pair: Pair) -> list[Entry]:
    """The floats that the loss reads or names, and that no row covers."""
    entries = [
        e for e in reading.quantities.all.values() if holds_floats(e.value) and f"d{e.name}" not in checked
    ]
    return [
        e
        for e in entries
        if np.ndim(e.value) or e.name not in pair.held or spelling(e.path[-1:]).is_just_a_weight
    ]
