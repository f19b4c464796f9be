"""Ops that move entries around without changing them."""

import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import DTypeLike

from tinygrad_mlp.autograd.convert import as_tensor
from tinygrad_mlp.autograd.core.op import EachInput, Op, Shape, Value
from tinygrad_mlp.autograd.core.tensor import Tensor, apply
from tinygrad_mlp.autograd.errors import UnsupportedError
from tinygrad_mlp.autograd.ops.batching import joining, reshaping, stretching, transposing
from tinygrad_mlp.autograd.ops.links import view
from tinygrad_mlp.autograd.ops.odds import linked_view
from tinygrad_mlp.autograd.ops.table import implements

# Each rule is handed all the inputs of its record, so one record of n pieces would take n² steps.
_PIECES_PER_RECORD = 128

reshape_op = Op(
    "reshape",
    lambda x, shape: x.reshape(shape),
    [lambda xp, g, out, x, shape: xp.reshape(g, shape=x.shape)],
    batch=reshaping,
    kind="view",
    keeps_zeros=True,
    explain=lambda old, shape: f"Cannot reshape {old}, which has {math.prod(old)} entries, to {shape}.",
)
transpose_op = Op(
    "transpose",
    lambda x, axes: x.transpose(axes),
    [lambda xp, g, out, x, axes: xp.transpose(g, axes=tuple(map(axes.index, range(len(axes)))))],
    batch=transposing,
    kind="view",
    keeps_zeros=True,
)
broadcast_op = Op(
    "broadcast_to",
    np.broadcast_to,
    [lambda xp, g, out, x, shape: g],
    batch=stretching,
    kind="view",
    keeps_zeros=True,
    explain=lambda old, shape: (
        f"Cannot broadcast {old} to {shape}: from the right, sizes must be equal or 1."
    ),
)


def _piece(position: int, xp: Any, g: Value, out: Value, *inputs: Value, axis: int, ends: Shape) -> Value:
    return g[(slice(None),) * axis + (slice(ends[position], ends[position + 1]),)]


concatenate_op = Op(
    "concatenate",
    lambda *pieces, axis, ends: np.concatenate(pieces, axis),
    EachInput(_piece),
    batch=joining,
    kind="other",
    keeps_zeros=True,
    explain=lambda *shapes, axis, ends: (
        f"Cannot join shapes {', '.join(map(str, dict.fromkeys(shapes)))} along axis {axis}: "
        "they must agree on every other axis."
    ),
)


implements(np.shape)(lambda a: a.shape)
implements(np.ndim)(lambda a: a.ndim)
implements(np.size)(lambda a, axis=None: np.size(np.broadcast_to(False, a.shape), axis))


def _as_shape(shape: Any) -> Shape:
    several = type(shape) is not int and np.iterable(shape)  # asking an int would cost an exception
    return tuple(map(operator.index, shape if several else [shape]))


@implements(np.reshape)
def reshape(a: Any, shape: Any, order: str = "C", *, copy: bool | None = None) -> Tensor:
    if order == "F":
        return transpose(reshape(transpose(a), _as_shape(shape)[::-1], copy=copy))
    if order != "C":
        raise UnsupportedError(f"order={order!r} depends on memory layout. Use 'C' or 'F'.")
    x = as_tensor(a)
    if copy is False:
        np.reshape(x._read(), shape, copy=False)  # NumPy judges whether that can be done
    shaped = (view if x._link is None else linked_view)(reshape_op, x, shape=_as_shape(shape))
    return shaped.copy() if copy else shaped


@implements(np.transpose)
def transpose(a: Any, axes: Sequence[int] | None = None) -> Tensor:
    x = as_tensor(a)
    order = tuple(range(x.ndim))[::-1] if axes is None else normalize_axis_tuple(axes, x.ndim)
    return view(transpose_op, x, axes=order)


@implements(np.broadcast_to)
def broadcast_to(array: Any, shape: Any) -> Tensor:
    return view(broadcast_op, as_tensor(array), shape=_as_shape(shape))


@implements(np.ravel)
def ravel(a: Any, order: str = "C") -> Tensor:
    x = as_tensor(a)
    flat = reshape(x, -1, order)
    # Unlike reshape, NumPy's ravel copies whatever is not contiguous.
    flags = np.asarray(x._read()).flags
    return flat if (flags.c_contiguous if order == "C" else flags.f_contiguous) else flat.copy()


@implements(np.swapaxes)
def swapaxes(a: Any, axis1: int, axis2: int) -> Tensor:
    x = as_tensor(a)
    order = list(range(x.ndim))
    i, j = normalize_axis_index(axis1, x.ndim), normalize_axis_index(axis2, x.ndim)
    order[i], order[j] = j, i
    return view(transpose_op, x, axes=tuple(order))


@implements(np.matrix_transpose, np.linalg.matrix_transpose)
def matrix_transpose(x: Any) -> Tensor:
    return swapaxes(x, -1, -2)


@implements(np.moveaxis)
def moveaxis(a: Any, source: Any, destination: Any) -> Tensor:
    # An array whose side i has length i shows where NumPy sends each axis.
    return transpose(a, np.moveaxis(np.empty(range(np.ndim(a))), source, destination).shape)


def _reshaping_like(function: Any) -> Any:
    """Ours for a NumPy function that only adds or drops axes of length 1."""

    def ours(a: Any, axis: Any = None) -> Tensor:
        return reshape(a, function(np.broadcast_to(False, np.shape(a)), axis).shape)

    return implements(function)(ours)


def _padding_like(function: Any) -> Any:
    def ours(*arrays: Any) -> Any:
        shaped = tuple(reshape(a, function(np.broadcast_to(False, np.shape(a))).shape) for a in arrays)
        return shaped[0] if len(shaped) == 1 else shaped

    return implements(function)(ours)


squeeze, expand_dims = _reshaping_like(np.squeeze), _reshaping_like(np.expand_dims)
atleast_1d, atleast_2d, atleast_3d = map(_padding_like, (np.atleast_1d, np.atleast_2d, np.atleast_3d))


@implements(np.concatenate)
def concatenate(arrays: Iterable[Any], axis: int | None = 0, *, dtype: DTypeLike | None = None) -> Tensor:
    pieces = [as_tensor(a) if axis is not None else reshape(a, -1) for a in arrays]
    if not pieces or len({x.ndim for x in pieces}) > 1 or not pieces[0].ndim:
        found = list(dict.fromkeys(x.shape for x in pieces))
        raise ValueError(f"concatenate needs arrays with the same number of axes, at least one; got {found}.")
    along = normalize_axis_index(axis or 0, pieces[0].ndim)
    while len(pieces) > _PIECES_PER_RECORD:
        starts = range(0, len(pieces), _PIECES_PER_RECORD)
        pieces = [_join(pieces[i : i + _PIECES_PER_RECORD], along) for i in starts]
    joined = _join(pieces, along)
    return joined if dtype is None else joined.astype(dtype)


def _join(pieces: Sequence[Tensor], axis: int) -> Tensor:
    ends = (0, *itertools.accumulate(x.shape[axis] for x in pieces))
    return apply(concatenate_op, *pieces, axis=axis, ends=ends)


@implements(np.stack)
def stack(arrays: Iterable[Any], axis: int = 0, *, dtype: DTypeLike | None = None) -> Tensor:
    pieces = [as_tensor(a) for a in arrays]
    if len({x.shape for x in pieces}) != 1:
        raise ValueError(
            f"stack needs arrays of one shape; got {list(dict.fromkeys(x.shape for x in pieces))}."
        )
    shape = list(pieces[0].shape)
    shape.insert(normalize_axis_index(axis, len(shape) + 1), 1)
    return concatenate([apply(reshape_op, x, shape=tuple(shape)) for x in pieces], axis, dtype=dtype)


@implements(np.vstack)
def vstack(tup: Iterable[Any]) -> Tensor:
    return concatenate(map(atleast_2d, tup), 0)


@implements(np.hstack)
def hstack(tup: Iterable[Any]) -> Tensor:
    pieces = [atleast_1d(a) for a in tup]
    return concatenate(pieces, 0 if pieces[0].ndim == 1 else 1)


@implements(np.dstack)
def dstack(tup: Iterable[Any]) -> Tensor:
    return concatenate(map(atleast_3d, tup), 2)


@implements(np.column_stack)
def column_stack(tup: Iterable[Any]) -> Tensor:
    return concatenate([reshape(a, (-1, 1)) if np.ndim(a) < 2 else a for a in tup], 1)


@implements(np.append)
def append(arr: Any, values: Any, axis: int | None = None) -> Tensor:
    return concatenate([arr, values], axis)
