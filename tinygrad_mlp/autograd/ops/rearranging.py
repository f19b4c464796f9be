"""NumPy's rearranging functions, spelled with indexing and the shape ops. None needs a rule of its own."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tinygrad_mlp.autograd.convert import as_tensor
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.autograd.errors import UnsupportedError
from tinygrad_mlp.autograd.ops.indexing import getitem, scatter
from tinygrad_mlp.autograd.ops.links import view
from tinygrad_mlp.autograd.ops.logic import argsort
from tinygrad_mlp.autograd.ops.shapes import (
    broadcast_to,
    concatenate,
    moveaxis,
    reshape,
    reshape_op,
    swapaxes,
)
from tinygrad_mlp.autograd.ops.table import implements


def _along(x: Tensor, axis: int, index: Any) -> Tensor:
    return getitem(x, (slice(None),) * normalize_axis_index(axis, x.ndim) + (index,))


def _flat_unless(a: Any, axis: int | None) -> tuple[Tensor, int]:
    return (reshape(a, -1), 0) if axis is None else (as_tensor(a), axis)


@implements(np.take)
def take(a: Any, indices: Any, axis: int | None = None, *, mode: str = "raise") -> Tensor:
    (x, axis), index = _flat_unless(a, axis), as_tensor(indices)
    index = index.astype(np.intp) if index.dtype == bool else index
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"take's mode is 'raise', 'wrap' or 'clip', not {mode!r}.")
    if mode != "raise":
        index = index % x.shape[axis] if mode == "wrap" else index.clip(0, x.shape[axis] - 1)
    taken = _along(x, axis, index)
    return taken.copy() if axis else taken  # indexing a later axis leaves C order


def _index_along(x: Tensor, axis: int, indices: Any) -> tuple[Any, ...]:
    if np.ndim(indices) != x.ndim:
        raise ValueError(f"Indices along an axis need {x.ndim} axes, not shape {np.shape(indices)}.")
    index: list[Any] = list(np.indices(x.shape, sparse=True))
    index[axis] = indices
    return tuple(index)


@implements(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Tensor:
    x, axis = _flat_unless(arr, axis)
    return getitem(x, _index_along(x, axis, indices))


@implements(np.put_along_axis)
def put_along_axis(arr: Any, indices: Any, values: Any, axis: int | None) -> None:
    places = np.unravel_index(indices, arr.shape) if axis is None else _index_along(arr, axis, indices)
    arr[places] = values


@implements(np.sort)
def sort(a: Any, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Tensor:
    return take_along_axis(a, argsort(a, axis, stable=True), axis)


@implements(np.flip)
def flip(m: Any, axis: Any = None) -> Tensor:
    x = as_tensor(m)
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim)
    return getitem(x, tuple(slice(None, None, -1 if i in axes else 1) for i in range(x.ndim)))


implements(np.flipud)(lambda m: flip(m, 0))
implements(np.fliplr)(lambda m: flip(m, 1))


@implements(np.rot90)
def rot90(m: Any, k: int = 1, axes: Any = (0, 1)) -> Tensor:
    x = as_tensor(m)
    first, second = normalize_axis_tuple(axes, x.ndim)
    turned = flip(x, ((), second, (first, second), first)[k % 4])
    return swapaxes(turned, first, second) if k % 2 else turned


@implements(np.roll)
def roll(a: Any, shift: Any, axis: Any = None) -> Tensor:
    x = as_tensor(a)
    if axis is None:
        return roll(x.reshape(-1), shift, 0).reshape(x.shape)
    for by, along in np.broadcast(shift, axis):
        cut = -int(by) % max(x.shape[along], 1)
        x = concatenate([_along(x, along, slice(cut, None)), _along(x, along, slice(cut))], int(along))
    return x.copy()


@implements(np.repeat)
def repeat(a: Any, repeats: Any, axis: int | None = None) -> Tensor:
    x, axis = _flat_unless(a, axis)
    after = normalize_axis_index(axis, x.ndim) + 1
    if np.ndim(repeats):
        return take(x, np.repeat(np.arange(x.shape[axis]), np.asarray(repeats)), axis)
    head, tail = x.shape[:after], x.shape[after:]
    spread = broadcast_to(x.reshape(*head, 1, *tail), (*head, repeats, *tail))
    return spread.reshape(*head[:-1], head[-1] * repeats, *tail).copy()


@implements(np.tile)
def tile(A: Any, reps: Any) -> Tensor:
    x, counts = as_tensor(A), [int(n) for n in np.ravel(reps)]
    counts = [1] * (x.ndim - len(counts)) + counts
    pairs = list(zip(counts, (1,) * (len(counts) - x.ndim) + x.shape, strict=True))
    spaced = x.reshape([n for _, side in pairs for n in (1, side)])
    spread = broadcast_to(spaced, [n for pair in pairs for n in pair])
    return spread.reshape([count * side for count, side in pairs]).copy()


@implements(np.pad)
def pad(array: Any, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0) -> Tensor:
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise UnsupportedError(f"pad with mode={mode!r} cannot be recorded. See custom_op.")
    x = as_tensor(array)
    fills = broadcast_to(as_tensor(constant_values).astype(x.dtype), (x.ndim, 2))
    for axis, widths in enumerate(np.broadcast_to(pad_width, (x.ndim, 2))):
        if mode != "constant":
            x = take(x, np.pad(np.arange(x.shape[axis]), widths, mode), axis)
        elif widths.any():
            before, after = (
                broadcast_to(fills[axis, side], (*x.shape[:axis], widths[side], *x.shape[axis + 1 :]))
                for side in (0, 1)
            )
            x = concatenate([before, x, after], axis)
    return x.copy()


@implements(np.diff)
def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Tensor:
    x = as_tensor(a)
    if n < 0:
        raise ValueError(f"diff needs an order of 0 or more, not {n}.")
    if n and (prepend is not None or append is not None):
        edge = list(x.shape)
        edge[axis] = 1
        pieces = [p if np.ndim(p) else broadcast_to(p, edge) for p in (prepend, x, append) if p is not None]
        x = concatenate(pieces, axis)
    for _ in range(n):
        later, earlier = _along(x, axis, slice(1, None)), _along(x, axis, slice(-1))
        x = later ^ earlier if x.dtype == bool else later - earlier
    return x


def _splitting_like(function: Callable[..., Any]) -> Callable[..., list[Tensor]]:
    def ours(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
        x = as_tensor(ary)
        runs = function(np.arange(x.shape[axis]), np.asarray(indices_or_sections)[()])
        return [_along(x, axis, slice(run[0], run[-1] + 1) if len(run) else slice(0)) for run in runs]

    return implements(function)(ours)


split, array_split = _splitting_like(np.split), _splitting_like(np.array_split)
implements(np.vsplit)(lambda ary, indices_or_sections: split(ary, indices_or_sections, 0))
implements(np.hsplit)(lambda ary, indices_or_sections: split(ary, indices_or_sections, int(ary.ndim > 1)))
implements(np.dsplit)(lambda ary, indices_or_sections: split(ary, indices_or_sections, 2))


@implements(np.unstack)
def unstack(x: Any, *, axis: int = 0) -> tuple[Tensor, ...]:
    return tuple(moveaxis(x, axis, 0))


@implements(np.diagonal)
def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    x = moveaxis(a, (axis1, axis2), (-2, -1))
    rows, columns = x.shape[-2:]
    top, left = max(-offset, 0), max(offset, 0)
    length = max(min(rows - top, columns - left), 0)
    if length == 1:  # the one diagonal that can be contiguous, which a reshape that copies would hide
        steps = x[..., top, left : left + 1]
    else:
        start = top * columns + left
        flat = view(reshape_op, x, even_if_copied=True, shape=(*x.shape[:-2], rows * columns))
        steps = flat[..., start : start + length * (columns + 1) : columns + 1]
    return broadcast_to(steps, steps.shape)  # read-only, as NumPy's is


@implements(np.diag)
def diag(v: Any, k: int = 0) -> Tensor:
    x = as_tensor(v)
    if x.ndim == 2:
        return diagonal(x, k)
    if x.ndim != 1:
        raise ValueError(f"diag takes a vector or a matrix, not shape {x.shape}.")
    side = len(x) + abs(k)
    start = k if k >= 0 else -k * side
    places = slice(start, start + len(x) * (side + 1), side + 1)
    return scatter(x, key=(places,), shape=(side * side,)).reshape(side, side)


implements(np.diagflat)(lambda v, k=0: diag(reshape(v, -1), k))
