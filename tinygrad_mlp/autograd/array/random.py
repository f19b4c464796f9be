"""Random numbers made of ops, so that eager and compiled code draw the very same ones."""

import math
import operator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_mlp.autograd import ops
from tinygrad_mlp.autograd.array import writes
from tinygrad_mlp.autograd.convert import as_tensor
from tinygrad_mlp.autograd.core.runner import mode
from tinygrad_mlp.autograd.core.tensor import Tensor

_STEP = 0x9E3779B97F4A7C15  # 2⁶⁴ over the golden ratio: an odd step that visits every state
_APART = 0xD1B54A32D192ED03  # any other odd number, to part the members of a batch
_MOST_CHOICES = 2**48  # the remainder of 64 bits by this favours no number by more than 2⁻¹⁶

Size = int | tuple[int, ...]


class RandomStream:
    """A seeded stream that gives fresh numbers at every call, also inside `jit`.

    Its whole state is the Tensor `state`. Each draw advances it and hashes it with the entry's position.

    >>> stream = RandomStream(seed=0)
    >>> stream.uniform((2, 3)).shape
    (2, 3)
    """

    def __init__(self, seed: Any = None) -> None:
        self.state = Tensor(np.random.default_rng(seed).integers(2**64, size=1, dtype=np.uint64))

    def uniform(self, shape: Size, dtype: DTypeLike = np.float32) -> Tensor:
        """Numbers in [0, 1): multiples of 2⁻²⁴ in float32, and of 2⁻⁵³ in float64."""
        if np.dtype(dtype) == np.float64:
            return as_tensor((self._bits(shape) >> 11).astype(np.int64).astype(np.float64) * 2.0**-53)
        if np.dtype(dtype) != np.float32:
            raise TypeError(f"A stream draws float32 or float64 numbers, not {np.dtype(dtype)}.")
        positions, key = _positions(shape, np.uint32), self._key()
        stride, offset = (key >> 32).astype(np.uint32) | 1, key.astype(np.uint32)
        bits = _mix(positions * stride + offset, (16, 0x7FEB352D), (15, 0x846CA68B), last=16)  # lowbias32
        return ops.reshape((bits >> 8).astype(np.int32).astype(np.float32) * 2.0**-24, shape)

    def normal(self, shape: Size, dtype: DTypeLike = np.float32) -> Tensor:
        """Standard normal numbers, by the Box-Muller transform."""
        radius = ops.sqrt(-2 * ops.log(1 - self.uniform(shape, dtype)))
        return radius * ops.cos(2 * math.pi * self.uniform(shape, dtype))

    def integers(self, low: int, high: int | None = None, shape: Size = ()) -> Tensor:
        """int64 numbers from `low` up to but not including `high`; with one bound, from 0 up to that."""
        low, high = (0, operator.index(low)) if high is None else map(operator.index, (low, high))
        count = high - low
        if not -(2**63) <= low < high <= 2**63:
            raise ValueError(f"integers needs low < high, both within int64, and got {low} and {high}.")
        if count > _MOST_CHOICES and count.bit_count() > 1:
            raise ValueError(f"integers chooses among up to 2**48 numbers, or a power of two, not {count}.")
        bits = self._bits(shape)
        return as_tensor((bits % count if count.bit_count() > 1 else bits & count - 1).astype(np.int64) + low)

    def permutation(self, x: Any) -> Tensor:
        """The numbers below the integer `x`, or the rows of the array `x`, in a random order."""
        if np.ndim(x):
            return as_tensor(x)[self.permutation(len(x))]
        return ops.argsort(self._bits(operator.index(x)), stable=True)

    def _key(self) -> Any:
        """Advance the state, and give this draw's 64 bits. Each member of a batch gets its own."""
        state = self.state.numpy() + _STEP
        writes.assign(self.state, state)
        return _split_mix(state ^ (mode.runner.member() * _APART))

    def _bits(self, shape: Size) -> Tensor:
        """64 random bits for each entry."""
        steps = (_positions(shape, np.uint64) + 1) * np.uint64(_STEP)
        return ops.reshape(_split_mix(steps + self._key()), shape)


def _positions(shape: Size, dtype: DTypeLike) -> Any:
    sides = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
    if min(sides, default=0) < 0 or math.prod(sides) > 2**32:
        raise ValueError(f"One draw gives from 0 to 2**32 numbers, and cannot have shape {shape}.")
    return np.arange(math.prod(sides), dtype=dtype).reshape(sides or 1)


def _split_mix(x: Any) -> Any:
    return _mix(x, (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), last=31)  # SplitMix64


def _mix(x: Any, *rounds: tuple[int, int], last: int) -> Any:
    for shift, factor in rounds:
        x = (x ^ (x >> shift)) * factor
    return x ^ (x >> last)
