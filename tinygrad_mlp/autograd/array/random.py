"""Random numbers made of ops, so that eager and compiled code draw the very same ones."""

import math
from typing import Any

import numpy as np

from tinygrad_mlp.autograd import ops
from tinygrad_mlp.autograd.array import writes
from tinygrad_mlp.autograd.core.runner import mode
from tinygrad_mlp.autograd.core.tensor import Tensor

_STEP = 0x9E3779B97F4A7C15  # 2⁶⁴ over the golden ratio: an odd step that visits every state
_APART = 0xD1B54A32D192ED03  # any other odd number, to part the members of a batch


class RandomStream:
    """A seeded stream that gives fresh numbers at every call, also inside `jit`.

    Its whole state is the Tensor `state`. Each draw advances it and hashes it with the entry's position.

    >>> stream = RandomStream(seed=0)
    >>> stream.uniform((2, 3)).shape
    (2, 3)
    """

    def __init__(self, seed: Any = None) -> None:
        self.state = Tensor(np.random.default_rng(seed).integers(2**64, size=1, dtype=np.uint64))

    def uniform(self, shape: int | tuple[int, ...]) -> Tensor:
        """float32 numbers in [0, 1), multiples of 2⁻²⁴."""
        shape = (shape,) if isinstance(shape, int) else tuple(shape)
        if math.prod(shape) > 2**32:
            raise ValueError(f"One draw is limited to 2**32 numbers, and shape {shape} asks for more.")
        state = self.state.numpy() + _STEP
        writes.assign(self.state, state)
        key = _mix(
            state ^ (mode.runner.member() * _APART),
            (30, 0xBF58476D1CE4E5B9),
            (27, 0x94D049BB133111EB),
            last=31,
        )  # SplitMix64
        stride, offset = (key >> 32).astype(np.uint32) | 1, key.astype(np.uint32)
        counters = np.arange(math.prod(shape), dtype=np.uint32).reshape(shape or 1) * stride + offset
        bits = _mix(counters, (16, 0x7FEB352D), (15, 0x846CA68B), last=16)  # lowbias32
        return ops.reshape((bits >> 8).astype(np.int32).astype(np.float32) * 2.0**-24, shape)

    def normal(self, shape: int | tuple[int, ...]) -> Tensor:
        """Standard normal float32 numbers, by the Box-Muller transform."""
        radius = ops.sqrt(-2 * ops.log(1 - self.uniform(shape)))
        return radius * ops.cos(2 * math.pi * self.uniform(shape))


def _mix(x: Any, *rounds: tuple[int, int], last: int) -> Any:
    for shift, factor in rounds:
        x = (x ^ (x >> shift)) * factor
    return x ^ (x >> last)
