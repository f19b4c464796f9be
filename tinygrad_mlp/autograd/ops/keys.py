"""An index as the indexing ops hold it, and the same index into each member of a batch.

The arrays in an index are inputs of the op, so that they are saved and traced like any other. `key` is the
index with `ARRAY` in their places.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.autograd.convert import as_tensor
from tinygrad_mlp.autograd.core.op import Op, Shape
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.autograd.ops.batching import Batch, looped, padded

ARRAY = "array"
Key = tuple[Any, ...]


def full_key(key: Key, arrays: Sequence[Any]) -> Key:
    if not arrays:
        return key
    remaining = iter(arrays)
    return tuple([next(remaining) if part is ARRAY else part for part in key])


class _Batched(NamedTuple):
    """An index into a batch. What it picks has the axes of its arrays first; members have them at `own`."""

    key: Key
    arrays: list[Any]
    own: range

    def as_picked(self, members: Any) -> Any:
        return np.moveaxis(members, self.own, range(1, len(self.own) + 1))

    def as_members(self, picked: Any) -> Any:
        return np.moveaxis(picked, range(1, len(self.own) + 1), self.own)


def _batched(batch: Batch, ndim: int, key: Key, given: Sequence[Tensor]) -> _Batched:
    if not given:
        return _Batched((slice(None), *key), [], range(0))
    parts: list[Any] = []
    arrays: list[tuple[Tensor, bool]] = []
    remaining = zip(given, batch.mapped[-len(given) :], strict=True)
    for part in key:
        x, mapped = next(remaining) if part is ARRAY else (None, False)
        found = [] if x is None else [x] if x.dtype != bool else list(map(as_tensor, np.nonzero(x)))
        parts += [ARRAY] * len(found) or [part]
        arrays += [(index, mapped) for index in found]
    depth = max(x.ndim - mapped for x, mapped in arrays)
    members = np.arange(batch.size).reshape(-1, *[1] * depth)
    start = 1 + place_of_arrays(parts, ndim)
    indices = [padded(x, depth) if mapped else x for x, mapped in arrays]
    return _Batched((ARRAY, *parts), [members, *indices], range(start, start + depth))


def place_of_arrays(parts: Sequence[Any], ndim: int) -> int:
    """NumPy puts their axes where they stood if they, and any integers, are neighbours; else first."""
    picking = [i for i, part in enumerate(parts) if part is ARRAY or type(part) is int]
    if picking[-1] - picking[0] >= len(picking):
        return 0
    skipped = ndim - sum(part is not None and part is not ... for part in parts)
    return sum(skipped if part is ... else 1 for part in parts[: picking[0]])


def _has_flag(key: Key, arrays: Sequence[Tensor]) -> bool:
    """A lone True or False adds an axis by rules of its own, and is too rare to batch."""
    return bool in map(type, key) or any(x.dtype == bool and not x.ndim for x in arrays)


def picking(op: Op, batch: Batch, x: Tensor, *arrays: Tensor, key: Key) -> Tensor:
    if _has_flag(key, arrays):
        return looped(op, batch, x, *arrays, key=key)
    index = _batched(batch, x.ndim - batch.mapped[0], key, arrays)
    if batch.mapped[0]:
        return index.as_members(op(x, *index.arrays, key=index.key))  # type: ignore[no-any-return]
    # One table serves all, so its gradient is not kept apart for each member.
    picked: Any = op(x, *index.arrays[1:], key=index.key[1:])
    return np.moveaxis(picked, index.own.start - 1, 0)  # type: ignore[no-any-return]


def scattering(op: Op, batch: Batch, g: Tensor, *arrays: Tensor, key: Key, shape: Shape) -> Tensor:
    if _has_flag(key, arrays):
        return looped(op, batch, g, *arrays, key=key, shape=shape)
    index = _batched(batch, len(shape), key, arrays)
    picked = index.as_picked(batch.spread(g, batch.mapped[0]))
    return op(picked, *index.arrays, key=index.key, shape=(batch.size, *shape))


def writing(op: Op, batch: Batch, x: Tensor, values: Any, *arrays: Tensor, key: Key) -> Tensor:
    if _has_flag(key, arrays):
        return looped(op, batch, x, values, *arrays, key=key)
    x = batch.spread(x, batch.mapped[0])
    index = _batched(batch, x.ndim - 1, key, arrays)
    if np.ndim(values):
        blanks = [np.zeros((0,) * array.ndim, int) for array in index.arrays]
        ndim = np.broadcast_to(False, x.shape)[full_key(index.key, blanks)].ndim
        values = index.as_picked(padded(values if batch.mapped[1] else values[None], ndim - 1))
    return op(x, values, *index.arrays, key=index.key)
