"""Ops that combine the entries along some axes."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import DTypeLike

from tinygrad_mlp.autograd.convert import as_tensor
from tinygrad_mlp.autograd.core.op import Op, Shape, Value
from tinygrad_mlp.autograd.core.tensor import Tensor, apply
from tinygrad_mlp.autograd.ops.arithmetic import divide
from tinygrad_mlp.autograd.ops.batching import along_axes
from tinygrad_mlp.autograd.ops.logic import equal, greater
from tinygrad_mlp.autograd.ops.selection import maximum, minimum, where_op
from tinygrad_mlp.autograd.ops.shapes import concatenate, moveaxis
from tinygrad_mlp.autograd.ops.table import implements
from tinygrad_mlp.autograd.quick import largest, plain_total, running_total

Axis = int | tuple[int, ...] | None


def axes_of(x: Tensor, axis: Axis) -> Shape:
    """`axis` as the sorted tuple of non-negative axes that the ops take."""
    if axis is None:
        return tuple(range(x.ndim))
    if type(axis) is int:
        return (normalize_axis_index(axis, x.ndim),)
    return tuple(sorted(normalize_axis_tuple(axis, x.ndim)))


def _count(x: Value, axis: Shape) -> int:
    return x.size if len(axis) == x.ndim else math.prod([x.shape[i] for i in axis])


def _split_among_ties(xp: Any, g: Value, out: Value, x: Value, axis: Shape, keepdims: bool) -> Value:
    chosen = (x == out) | (x != x)
    return xp.gate(chosen, g / xp.sum(xp.astype(chosen, dtype=g.dtype), axis=axis, keepdims=True))


sum_op = Op("sum", plain_total, [lambda xp, g, out, x, axis, keepdims: g], kind="reduce", keeps_zeros=True)
mean_op = Op(
    "mean",
    lambda x, axis, keepdims: plain_total(x, axis, keepdims) / _count(x, axis),
    [lambda xp, g, out, x, axis, keepdims: g / _count(x, axis)],
    kind="reduce",
    keeps_zeros=True,
    composite=True,
    hint="The mean of no values is NaN. Check for an empty batch.",
)
max_op = Op("max", largest, [_split_among_ties], kind="reduce", selects=True, keeps_zeros=True)
min_op = Op(
    "min",
    lambda x, axis, keepdims: np.minimum.reduce(x, axis=axis, keepdims=keepdims),
    [_split_among_ties],
    kind="reduce",
    selects=True,
    keeps_zeros=True,
)


def _reverse_cumsum(xp: Any, g: Value, out: Value, x: Value, axis: int) -> Value:
    backward = (slice(None),) * axis + (slice(None, None, -1),)
    return xp.cumsum(g[backward], axis=axis)[backward]


cumsum_op = Op("cumsum", running_total, [_reverse_cumsum], kind="other", batch=along_axes, keeps_zeros=True)


def _as(a: Any, dtype: DTypeLike | None) -> Tensor:
    return as_tensor(a) if dtype is None else as_tensor(a).astype(dtype)


def _back_to(dtype: DTypeLike | None, total: Tensor) -> Tensor:
    """Small integers are added up in wide ones, unless a dtype was asked for."""
    return total if dtype is None else total.astype(dtype, copy=False)


def inexact(a: Any, dtype: DTypeLike | None = None) -> Tensor:
    x = _as(a, dtype)
    return x if x.dtype.kind == "f" else x.astype(np.float64)


def reduced(op: Op, x: Tensor, axis: Axis, keepdims: bool) -> Tensor:
    return apply(op, x, axis=axes_of(x, axis), keepdims=bool(keepdims))


def only(x: Tensor, where: Any, neutral: Any) -> Tensor:
    """`x`, with `neutral` in the places that a reduction's `where=` leaves out."""
    if where is True:
        return x
    return where_op(np.broadcast_to(where, x.shape), x, as_tensor(neutral).astype(x.dtype))


def counted(x: Tensor, axis: Axis, keepdims: bool, where: Any) -> Any:
    """How many entries go into each result of a reduction."""
    if where is True:
        return _count(x, axes_of(x, axis))
    return sum(np.broadcast_to(where, x.shape), axis, x.dtype, keepdims=keepdims)


@implements(np.sum)
def sum(
    a: Any, axis: Axis = None, dtype: DTypeLike | None = None, *,
    keepdims: bool = False, initial: Any = None, where: Any = True,
) -> Tensor:  # fmt: skip
    """`Σ a` over `axis`, or over everything.

    >>> sum([[1.0, 2.0], [3.0, 4.0]], axis=0)
    Tensor([4., 6.])
    """
    x = _as(a, dtype)
    result = _back_to(dtype, reduced(sum_op, x if where is True else only(x, where, 0), axis, keepdims))
    return result if initial is None else result + _as(initial, result.dtype)


@implements(np.mean)
def mean(
    a: Any, axis: Axis = None, dtype: DTypeLike | None = None, *, keepdims: bool = False, where: Any = True
) -> Tensor:
    """`Σ a / n` over `axis`, or over everything."""
    x = inexact(a, dtype)
    if where is True:
        return reduced(mean_op, x, axis, keepdims)
    return divide(sum(x, axis, keepdims=keepdims, where=where), counted(x, axis, keepdims, where))


def _extreme(op: Op, a: Any, axis: Axis, keepdims: bool, initial: Any, where: Any) -> Tensor:
    x = as_tensor(a)
    if initial is None:
        if where is not True:
            raise ValueError(
                f"{op.name} with where= also needs initial=, for the places where nothing is left."
            )
        return reduced(op, x, axis, keepdims)
    if not x.size:
        return sum(x, axis, keepdims=keepdims, initial=initial).astype(x.dtype)
    pair = maximum if op is max_op else minimum
    return pair(reduced(op, only(x, where, initial), axis, keepdims), _as(initial, x.dtype))


@implements(np.max, np.amax)
def max(
    a: Any, axis: Axis = None, *, keepdims: bool = False, initial: Any = None, where: Any = True
) -> Tensor:
    """The largest entry over `axis`. Ties share the gradient evenly."""
    return _extreme(max_op, a, axis, keepdims, initial, where)


@implements(np.min, np.amin)
def min(
    a: Any, axis: Axis = None, *, keepdims: bool = False, initial: Any = None, where: Any = True
) -> Tensor:
    """The smallest entry over `axis`. Ties share the gradient evenly."""
    return _extreme(min_op, a, axis, keepdims, initial, where)


@implements(np.count_nonzero)
def count_nonzero(a: Any, axis: Axis = None, *, keepdims: bool = False) -> Tensor:
    return sum(a != 0, axis, keepdims=keepdims)


@implements(np.any)
def any(a: Any, axis: Axis = None, *, keepdims: bool = False) -> Tensor:
    return greater(count_nonzero(a, axis, keepdims=keepdims), 0)


@implements(np.all)
def all(a: Any, axis: Axis = None, *, keepdims: bool = False) -> Tensor:
    return equal(sum(a == 0, axis, keepdims=keepdims), 0)


@implements(np.average)
def average(a: Any, axis: Axis = None, weights: Any = None, *, keepdims: bool = False) -> Tensor:
    if weights is None:
        return mean(a, axis, keepdims=keepdims)
    x = inexact(a)
    w = as_tensor(weights)
    w = w.astype(np.promote_types(x.dtype, w.dtype), copy=False)
    if w.shape != x.shape:
        if not isinstance(axis, int) or w.shape != (x.shape[axis],):
            raise ValueError(f"Weights of shape {w.shape} fit neither shape {x.shape} nor its axis {axis}.")
        w = moveaxis(w.reshape((-1,) + (1,) * (x.ndim - 1)), 0, axis)
    return sum(x * w, axis, keepdims=keepdims) / sum(w, axis, keepdims=keepdims)


@implements(np.cumsum)
def cumsum(a: Any, axis: int | None = None, dtype: DTypeLike | None = None) -> Tensor:
    """`out[i] = a[0] + ... + a[i]` along `axis`, or along the flattened array."""
    x = _as(a, dtype).reshape(-1) if axis is None else _as(a, dtype)
    return _back_to(dtype, apply(cumsum_op, x, axis=normalize_axis_index(axis or 0, x.ndim)))


@implements(np.prod)
def prod(
    a: Any, axis: Axis = None, dtype: DTypeLike | None = None, *, keepdims: bool = False, where: Any = True
) -> Tensor:
    """`Π a` over `axis`, multiplied out in pairs: no rule divides, so zeros are right at every order."""
    x = only(_factors(a, dtype), where, 1)
    axes = axes_of(x, axis)
    shape = [1 if i in axes else n for i, n in enumerate(x.shape) if keepdims or i not in axes]
    rows = moveaxis(x, axes, range(len(axes))).reshape(_count(x, axes), *shape)
    if not len(rows):
        return sum(rows, 0) + 1
    while len(rows) > 1:
        half = len(rows) // 2
        pairs = rows[:half] * rows[half : 2 * half]
        rows = concatenate([pairs, rows[-1:]]) if len(rows) % 2 else pairs
    return rows[0].copy()


@implements(np.cumprod)
def cumprod(a: Any, axis: int | None = None, dtype: DTypeLike | None = None) -> Tensor:
    x = _factors(a, dtype)
    rows = x.reshape(-1) if axis is None else moveaxis(x, axis, 0)
    for doubling in range((len(rows) - 1).bit_length()):
        reach = 1 << doubling
        rows = concatenate([rows[:reach], rows[reach:] * rows[:-reach]])
    return moveaxis(rows, 0, axis or 0).copy()


def _factors(a: Any, dtype: DTypeLike | None) -> Tensor:
    x = as_tensor(a)
    return x.astype(np.prod(np.empty(0, x.dtype), dtype=dtype).dtype, copy=False)
