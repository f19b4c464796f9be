"""Extrapolated finite differences with an error estimate, for a forward that the tape cannot record."""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from tinygrad_mlp.check.claims import Array, Gradients
from tinygrad_mlp.check.rounding import largest

MOST_PROBES = 200  # for one array; beyond that, its entries are probed in groups
_FIRST_STEP = 2.0**-9  # of the size of the array's entries
_SMALLEST_LEVEL = 10  # steps are powers of 4


class Slope(NamedTuple):
    value: Array
    truncation: float
    rounding: float
    jump: Array  # the slope on the right less that on the left: 0 except on a kink

    @property
    def error(self) -> float:
        return self.truncation + self.rounding


class Differences:
    """Slopes of `f`, which takes the arrays that `point` holds by name."""

    def __init__(self, f: Callable[[Gradients], Array], point: Gradients) -> None:
        self.f, self.point = f, point
        self.centre = f(point)
        self._probed: dict[str, _Probes] = {}
        rng = np.random.default_rng(0)

        def nearby(size: float) -> Array:
            return f({name: x * (1 + size * rng.uniform(-1, 1, x.shape)) for name, x in point.items()})

        # Code that works in float32 inside shows itself by results that float32 can hold.
        single = all(np.array_equal(y, y.astype(np.float32)) for y in (nearby(1e-3), nearby(1e-3)))
        self.eps = float(np.finfo(np.float32 if single and self.centre.any() else np.float64).eps)
        self.noise = max(largest(nearby(2 * self.eps) - self.centre) for _ in range(3))

    def along(self, direction: Gradients) -> Slope:
        """The slope in this direction, at the step where truncation and rounding are least together."""
        size = max(largest(self.point[name] * v) for name, v in direction.items())
        scale = max(size, *(float(np.abs(self.point[name]).mean()) for name in direction)) or 1.0
        first = 2.0 ** math.floor(math.log2(scale * _FIRST_STEP))

        @cache
        def sample(level: int) -> tuple[Array, Array, float]:
            h = first / 4.0**level
            up, down = (
                self.f(self.point | {name: self.point[name] + step * v for name, v in direction.items()})
                for step in (h, -h)
            )
            bend = (up + down - 2 * self.centre) / h
            noise = max(self.noise, self.eps * largest(up), self.eps * size * largest(bend))
            return (up - down) / (2 * h), bend, noise / h

        def estimate(level: int) -> Slope:
            (d0, b0, _), (d1, b1, _), (d2, b2, rounding) = map(sample, range(level, level + 3))
            coarse, fine = d1 + (d1 - d0) / 15, d2 + (d2 - d1) / 15
            jump = (16 * (4 * b2 - b1) - (4 * b1 - b0)) / 45
            truncation = float(np.nan_to_num(np.abs(fine - coarse).max(), nan=np.inf))
            return Slope(fine + (fine - coarse) / 255, truncation, rounding, jump)

        level, tried = 0, [estimate(0)]
        if tried[0].truncation > 4 * tried[0].rounding:
            while (
                tried[-1].truncation > 4 * tried[-1].rounding
                and level < _SMALLEST_LEVEL
                and not _sharp(tried[-1])
            ):
                tried.append(estimate(level := level + 1))
        else:
            while (
                tried[-1].truncation <= 4 * tried[-1].rounding
                and not _sharp(tried[-1])
                and first / 4.0**level < max(scale, 1) / 8
            ):
                tried.append(estimate(level := level - 1))
        return min(tried, key=lambda slope: slope.error)

    def _probes(self, name: str) -> "_Probes":
        if name not in self._probed:
            x = self.point[name]
            count = min(x.size, MOST_PROBES)
            groups = np.arange(x.size) * count // max(x.size, 1)
            weights = np.random.default_rng(0).uniform(0.5, 1, x.size) if count < x.size else np.ones(x.size)
            slopes = [self.along({name: (weights * (groups == i)).reshape(x.shape)}) for i in range(count)]
            columns = [[s.value, np.full(self.centre.shape, s.error), np.abs(s.jump)] for s in slopes]
            table = np.moveaxis(np.reshape(columns, (count, 3, *self.centre.shape)), 0, -1)
            self._probed[name] = _Probes(groups, weights, *table)
        return self._probed[name]

    def probed(self, name: str, hand: Array) -> tuple[Array, Array]:
        """What `hand` says that the probes of one array should give, and what they gave."""
        probes = self._probes(name)
        if hand.size != self.centre.size * len(probes.groups):
            return np.zeros(probes.values.shape), probes.values
        return probes.summed(
            np.nan_to_num(hand.reshape(*self.centre.shape, -1)) * probes.weights
        ), probes.values

    def gradient(self, name: str, hand: Array) -> tuple[Array, Array, Array]:
        """The slopes by one array, their errors, and the jumps at kinks.

        In a large array, a group of entries is probed at once, in a random direction. The result is then
        `hand` with each group moved just far enough to agree with its probe.
        """
        probes, full = self._probes(name), self.centre.shape + self.point[name].shape
        groups, weights = probes.groups, probes.weights
        value = probes.values
        if len(groups) > MOST_PROBES:
            claimed, true = self.probed(name, hand)
            value = ((true - claimed) / probes.summed(weights**2))[..., groups] * weights
            value += np.nan_to_num(hand.reshape(value.shape)) if hand.size == value.size else 0
        return (
            value.reshape(full),
            probes.errors[..., groups].reshape(full),
            probes.jumps[..., groups].reshape(full),
        )


class _Probes(NamedTuple):
    """Each entry's group and its weight in that group's direction; and what was found for each group."""

    groups: Array
    weights: Array
    values: Array
    errors: Array
    jumps: Array

    def summed(self, x: Array) -> Array:
        starts = np.flatnonzero(np.diff(self.groups, prepend=-1))
        return np.add.reduceat(x, starts, axis=-1) if starts.size else x


def _sharp(slope: Slope) -> bool:
    return slope.error <= 1e-10 * largest(slope.value)
