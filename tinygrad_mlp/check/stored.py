"""Gradients that `hand` leaves in the person's objects, and whose they are."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tinygrad_mlp.check.claims import Source
from tinygrad_mlp.check.pair import Pair
from tinygrad_mlp.check.returned import Quantities
from tinygrad_mlp.check.spelling import beside, spelling
from tinygrad_mlp.explain.recorded import Path


@dataclass
class Stored:
    """`after` holds the numbers that `hand` leaves, of which it has `written` some."""

    pair: Pair
    quantities: Quantities
    after: dict[Path, Any]
    written: set[Path]
    returns: bool  # whether it also returns something

    def by_name(self) -> list[Source]:
        """Arrays whose names say whose gradients they are, if `hand` wrote any of them."""
        parameters = self.quantities.parameters
        found: dict[str, Source] = {}
        misshapen: list[Source] = []
        for path in sorted(self._others, key=lambda path: (path not in self.written, len(path), str(path))):
            said = spelling(path[2:])
            if said.stems == said.words:
                continue
            about = [name for name in parameters if self._is_gradient(path, name)]
            # A bare `grad` may be the one that came in, and a bare `diff` the loss's own.
            if not said.stems and (self.returns or "diff" in said.words):
                about = [name for name in about if name in self.pair.held]
            same = [name for name in about if np.shape(self.after[path]) == self.quantities.shape(name)]
            about = [n for n in about if self.pair.paths(n)[0][-1] == path[-1]] or about
            if len(names := same or about * self._says_whose(path, about)) == 1:
                found.setdefault(names[0], Source(names[0], path))
            elif len(about) == 1:
                misshapen.append(Source(about[0], path))
        keys = {source.path[-1] for source in found.values()}  # a bare `grad` will do where others have one
        found = {s.name: s for s in misshapen if s.path[-1] in keys and s.path in self.written} | found
        wrote = any(source.path in self.written for source in found.values())
        return [found[name] for name in parameters if name in found and wrote]

    def by_likeness(self, named: list[Source], changed: set[Path]) -> list[Source]:
        """For each series of parameters that `named` leaves, the series of `changed` arrays like it.

        `cost_grad_weights[i]` goes with `weights_matrix[i]` by a word. Failing that, only shapes can tell.
        """
        pair, free = self.pair, changed - {source.path for source in named}
        names = [name for name in self.quantities.parameters if all(name != s.name for s in named)]
        of_path = {pair.paths(name)[0]: name for name in names if self._may_have_one(name)}
        starts = [pair.start(name) for name in self.quantities.parameters]
        fresh = [
            path
            for path in self._others
            if path in free and not any(np.any(x) and np.array_equal(self.after[path], x) for x in starts)
        ]
        found, series = [], _series(fresh)
        for own in _series(of_path):
            shapes = [self.quantities.shape(of_path[path]) for path in own]
            ways = [paths[::k] for paths in series if len(paths) == len(own) for k in (1, -1)[: len(own)]]
            likeness = [self._likeness(paths, own[0], shapes) for paths in ways]
            best = max(likeness, default=(False,) * 3)
            shares_a_word, fits, _ = best
            chosen = [paths for paths, x in zip(ways, likeness, strict=True) if x == best]
            is_of_a_weight = bool(chosen) and spelling(chosen[0][0][-1:]).is_just_a_weight
            is_marked = (shares_a_word or is_of_a_weight) and all(best[1:])
            is_sure = is_marked if named else shares_a_word or (fits and all(shapes))
            if is_sure and len(set(map(frozenset, chosen))) == 1:
                found += [Source(of_path[a], b) for a, b in zip(own, chosen[0], strict=True)]
                series = [paths for paths in series if paths[0] not in chosen[0]]
        return found

    @property
    def _others(self) -> list[Path]:
        own = {path for name in self.quantities.parameters for path in self.pair.paths(name)}
        return [path for path in self.after if path[0] == "held" and path not in own]

    def _may_have_one(self, name: str) -> bool:
        entry = self.quantities.parameters[name]
        if name in self.pair.held:
            return bool(np.ndim(entry.value)) or spelling(entry.path[-1:]).is_just_a_weight
        return self.pair.is_layer and not self.returns

    def _likeness(self, paths: list[Path], own: Path, shapes: list[tuple[int, ...]]) -> tuple[bool, ...]:
        said, other = beside(_unnumbered(paths[0]), _unnumbered(own))
        fits = [np.shape(self.after[path]) for path in paths] == shapes
        return bool(said.stems & other.stems), fits, said.stems != said.words

    def _says_whose(self, path: Path, names: list[str]) -> bool:
        """Whether its name will do where the shape is wrong: `dW` or `grads[0]`, but no bare `grad`."""
        spellings = [beside(path, self.pair.paths(name)[0])[0] for name in names]
        return any(said.stems or said.numbers for said in spellings)

    def _is_gradient(self, path: Path, name: str) -> bool:
        pairs = [beside(path, other) for other in self.pair.paths(name)]
        pairs += [(spelling(path[2:]), spelling(self.pair.entries[name].path))] * (name not in self.pair.held)
        return any(gradient.is_gradient_of(parameter) for gradient, parameter in pairs)


def _unnumbered(path: Path) -> Path:
    return tuple(re.sub(r"\d", "", str(key)) for key in path if not isinstance(key, type))


def _series(paths: Iterable[Path]) -> list[list[Path]]:
    """Grouped by what they are without their numbers, each in the order of those."""
    found: dict[Path, list[Path]] = defaultdict(list)
    for path in sorted(paths, key=lambda path: spelling(path).numbers):
        found[_unnumbered(path)].append(path)
    return list(found.values())
