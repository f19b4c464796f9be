"""Ops that combine the entries along some axes."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import DTypeLike

from tinygrad_mlp.autograd.errors import UnsupportedError
from tinygrad_mlp.autograd.mode import mode
from tinygrad_mlp.autograd.namespace import TENSORS
from tinygrad_mlp.autograd.op import Op, Shape, Value
from tinygrad_mlp.autograd.ops.arithmetic import power, square
from tinygrad_mlp.autograd.ops.logic import equal, greater
from tinygrad_mlp.autograd.ops.selection import where_op
from tinygrad_mlp.autograd.ops.shapes import concatenate, moveaxis
from tinygrad_mlp.autograd.ops.table import implements
from tinygrad_mlp.autograd.quick import largest
from tinygrad_mlp.autograd.tensor import Tensor, apply, as_tensor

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


def total(x: Value, axis: Shape, keepdims: Any) -> Value:
    """NumPy's own sum, so that users' code gives the same bits on Tensors as on arrays."""
    return np.add.reduce(x, axis=axis, keepdims=keepdims)


def _split_among_ties(xp: Any, g: Value, out: Value, x: Value, axis: Shape, keepdims: bool) -> Value:
    chosen = (x == out) | (x != x)
    return xp.gate(chosen, g / xp.sum(xp.astype(chosen, dtype=g.dtype), axis=axis, keepdims=True))


sum_op = Op("sum", total, [lambda xp, g, out, x, axis, keepdims: g], kind="reduce", keeps_zeros=True)
mean_op = Op(
    "mean",
    lambda x, axis, keepdims: total(x, axis, keepdims) / _count(x, axis),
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
# At 0 the slope could be any direction; it is taken as 0, which is right for the squared norm too.
norm_op = Op(
    "norm",
    lambda x, axis, keepdims: np.sqrt(total(x * x, axis, keepdims)),
    [lambda xp, g, out, x, axis, keepdims: g * (x / (out + (out == 0)))],
    kind="reduce",
    composite=True,
)


def _reverse_cumsum(xp: Any, g: Value, out: Value, x: Value, axis: int) -> Value:
    backward = (slice(None),) * axis + (slice(None, None, -1),)
    return xp.cumsum(g[backward], axis=axis)[backward]


cumsum_op = Op("cumsum", np.cumsum, [_reverse_cumsum], kind="other", keeps_zeros=True)


def _reduce(op: Op, a: Any, axis: Axis, keepdims: bool, dtype: DTypeLike | None = None) -> Tensor:
    x = as_tensor(a) if dtype is None else as_tensor(a).astype(dtype)
    return apply(op, x, axis=axes_of(x, axis), keepdims=bool(keepdims))


def _inexact(a: Any, dtype: DTypeLike | None = None) -> Tensor:
    x = as_tensor(a) if dtype is None else as_tensor(a).astype(dtype)
    return x if x.dtype.kind == "f" else x.astype(np.float64)


@implements(np.sum)
def sum(a: Any, axis: Axis = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> Tensor:
    return _reduce(sum_op, a, axis, keepdims, dtype)


@implements(np.mean)
def mean(a: Any, axis: Axis = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> Tensor:
    return _reduce(mean_op, _inexact(a, dtype), axis, keepdims)


@implements(np.max, np.amax)
def max(a: Any, axis: Axis = None, *, keepdims: bool = False) -> Tensor:
    return _reduce(max_op, a, axis, keepdims)


@implements(np.min, np.amin)
def min(a: Any, axis: Axis = None, *, keepdims: bool = False) -> Tensor:
    return _reduce(min_op, a, axis, keepdims)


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
    x, w = as_tensor(a), as_tensor(weights)
    if w.shape != x.shape:
        if not isinstance(axis, int) or w.shape != (x.shape[axis],):
            raise ValueError(f"Weights of shape {w.shape} fit neither shape {x.shape} nor its axis {axis}.")
        w = moveaxis(w.reshape((-1,) + (1,) * (x.ndim - 1)), 0, axis)
    return sum(x * w, axis, keepdims=keepdims) / sum(w, axis, keepdims=keepdims)


def _deviations(a: Any, axis: Axis, dtype: DTypeLike | None, ddof: float) -> tuple[Tensor, float]:
    x = _inexact(a, dtype)
    return x - mean(x, axis, keepdims=True), float(np.maximum(_count(x, axes_of(x, axis)) - ddof, 0))


@implements(np.var)
def var(
    a: Any, axis: Axis = None, dtype: DTypeLike | None = None, *, ddof: float = 0, keepdims: bool = False
) -> Tensor:
    deviations, freedom = _deviations(a, axis, dtype, ddof)
    return sum(deviations * deviations, axis, keepdims=keepdims) / freedom


@implements(np.std)
def std(
    a: Any, axis: Axis = None, dtype: DTypeLike | None = None, *, ddof: float = 0, keepdims: bool = False
) -> Tensor:
    deviations, freedom = _deviations(a, axis, dtype, ddof)
    return _reduce(norm_op, deviations / math.sqrt(freedom), axis, keepdims)


@implements(np.linalg.norm)
def norm(x: Any, ord: float | str | None = None, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """`np.linalg.norm`: any vector norm, or the Frobenius norm. Its gradient at 0 is 0."""
    x = _inexact(x)
    vector = len(axes_of(x, axis)) == 1
    if ord is None or ord == (2 if vector else "fro"):
        return _reduce(norm_op, x, axis, keepdims)
    if not vector or isinstance(ord, str):
        raise UnsupportedError(f"norm with ord={ord!r} over these axes cannot be recorded. See custom_op.")
    if math.isinf(ord):
        return _reduce(max_op if ord > 0 else min_op, abs(x), axis, keepdims)
    if ord == 0:
        return count_nonzero(x, axis, keepdims=keepdims).astype(x.dtype)
    powers = sum(abs(x) ** ord, axis, keepdims=keepdims)
    return power(where_op(powers == 0, 0, powers), 1 / ord)


def raised(a: Any, b: Any) -> Tensor:
    """`a ** b`. A norm has a corner at 0 and its square has none, so there the square is taken as `Σ x²`."""
    result = apply(power, a, b)
    norm = result._node and result._node.parents[0]
    if not (norm and norm.op is norm_op and type(b) in (int, float) and b == 2) or norm.released:
        return result
    if not mode.differentiating or (mode.trace is None and np.all(a._read())):  # a trace cannot look
        return result
    (x,) = TENSORS.saved(norm)[1]
    squares = sum_op(square(x), **norm.params)
    return squares if mode.trace is not None else where_op(a == 0, squares, result)[()].copy()


@implements(np.cumsum)
def cumsum(a: Any, axis: int | None = None, dtype: DTypeLike | None = None) -> Tensor:
    x = as_tensor(a) if dtype is None else as_tensor(a).astype(dtype)
    x = x.reshape(-1) if axis is None else x
    return apply(cumsum_op, x, axis=normalize_axis_index(axis or 0, x.ndim))


@implements(np.prod)
def prod(a: Any, axis: Axis = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> Tensor:
    """`np.prod`, multiplied out in pairs: no rule divides, so zeros are right at every order."""
    x = _factors(a, dtype)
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
