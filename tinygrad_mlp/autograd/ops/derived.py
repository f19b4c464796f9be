"""More of everyday NumPy, spelled with the other ops. Reached only through NumPy's own names."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.autograd import tree
from tinygrad_mlp.autograd.convert import as_tensor
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.autograd.ops.arithmetic import divide, multiply
from tinygrad_mlp.autograd.ops.linalg import inv
from tinygrad_mlp.autograd.ops.primitives import add
from tinygrad_mlp.autograd.ops.probability import log, log1p
from tinygrad_mlp.autograd.ops.products import dot, matmul
from tinygrad_mlp.autograd.ops.rearranging import diff, pad, sort, take
from tinygrad_mlp.autograd.ops.reductions import Axis, axes_of, count_nonzero, max, min, sum
from tinygrad_mlp.autograd.ops.selection import maximum, minimum, where
from tinygrad_mlp.autograd.ops.shapes import atleast_2d, broadcast_to, concatenate, moveaxis, reshape, stack
from tinygrad_mlp.autograd.ops.table import implements

implements(np.real)(lambda val: val)


def logit(p: Any) -> Tensor:
    return log(p) - log1p(-p)


def vecdot(a: Any, b: Any) -> Tensor:
    if np.shape(a)[-1:] != np.shape(b)[-1:]:
        raise ValueError(f"vecdot needs last axes of one length, not shapes {np.shape(a)} and {np.shape(b)}.")
    terms = multiply(a, b)
    return sum(terms, -1, terms.dtype)


def _without_nan(a: Any, b: Any) -> tuple[Tensor, Tensor]:
    return where(np.isnan(a), b, a), where(np.isnan(b), a, b)


def fmax(a: Any, b: Any) -> Tensor:
    return maximum(*_without_nan(a, b))


def fmin(a: Any, b: Any) -> Tensor:
    return minimum(*_without_nan(a, b))


@implements(np.select)
def select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Any:
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        default = where(condition, choice, default)
    return default


@implements(np.block)
def block(arrays: Any) -> Tensor:
    def depth(part: Any) -> int:
        return 1 + depth(part[0]) if isinstance(part, list) else 0

    def joined(part: Any, axis: int) -> Tensor:
        if not axis:
            return reshape(part, (1,) * (ndim - np.ndim(part)) + np.shape(part))
        return concatenate([joined(item, axis + 1) for item in part], axis)

    ndim = np.max([depth(arrays), *map(np.ndim, tree.flatten(arrays)[0])])
    return joined(arrays, -depth(arrays)).copy()


@implements(np.broadcast_arrays)
def broadcast_arrays(*args: Any) -> tuple[Tensor, ...]:
    shape = np.broadcast_shapes(*map(np.shape, args))
    return tuple(broadcast_to(x, shape) for x in args)


@implements(np.meshgrid)
def meshgrid(*xi: Any, indexing: str = "xy") -> tuple[Tensor, ...]:
    grids = np.meshgrid(*(np.arange(np.size(x)) for x in xi), indexing=indexing)  # type: ignore[call-overload]
    return tuple(take(x, grid) for x, grid in zip(xi, grids, strict=True))


@implements(np.ptp)
def ptp(a: Any, axis: Axis = None, *, keepdims: bool = False) -> Tensor:
    return max(a, axis, keepdims=keepdims) - min(a, axis, keepdims=keepdims)


@implements(np.nansum)
def nansum(a: Any, axis: Axis = None, *, keepdims: bool = False) -> Tensor:
    return sum(where(np.isnan(a), 0, a), axis, keepdims=keepdims)


@implements(np.nanmean)
def nanmean(a: Any, axis: Axis = None, *, keepdims: bool = False) -> Tensor:
    total = nansum(a, axis, keepdims=keepdims)
    return total / count_nonzero(~np.isnan(a), axis, keepdims=keepdims).astype(total.dtype)


@implements(np.median)
def median(a: Tensor, axis: Axis = None, *, keepdims: bool = False) -> Tensor:
    axes = axes_of(a, axis)
    n = math.prod(a.shape[i] for i in axes)
    shape = [1 if i in axes else side for i, side in enumerate(a.shape) if keepdims or i not in axes]
    ranked = sort(moveaxis(a, axes, range(len(axes))).reshape(n, *shape), 0)
    middle = ranked[(n - 1) // 2 : n // 2 + 1].mean(0)
    return add(middle, where(np.isnan(ranked[-1]), ranked[-1], 0)) if n else middle  # a NaN sorts last


@implements(np.cov)
def cov(m: Any, *, rowvar: bool = True, bias: bool = False, ddof: int | None = None) -> Tensor:
    rows = atleast_2d(m if rowvar else m.T).astype(np.float64)
    centred = rows - rows.mean(1, keepdims=True)
    freedom = np.maximum(rows.shape[1] - (int(not bias) if ddof is None else ddof), 0)
    return divide(matmul(centred, centred.T), freedom).squeeze()


@implements(np.trapezoid)
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Tensor:
    heights = moveaxis(y, axis, -1)
    widths = dx if x is None else diff(x if np.ndim(x) == 1 else moveaxis(x, axis, -1))
    return sum((heights[..., 1:] + heights[..., :-1]) * widths / 2.0, -1)


@implements(np.polyval)
def polyval(p: Any, x: Any) -> Tensor:
    x = as_tensor(x)
    value = as_tensor(np.zeros(x.shape, x.dtype))
    for coefficient in p if isinstance(p, list | tuple) else as_tensor(p):
        value = value * x + as_tensor(coefficient)
    return value


@implements(np.cross, np.linalg.cross)
def cross(a: Any, b: Any) -> Tensor:
    x, y = as_tensor(a), as_tensor(b)
    if x.shape[-1:] != (3,) or y.shape[-1:] != (3,):
        raise ValueError(f"cross needs vectors of length 3, not shapes {x.shape} and {y.shape}.")
    return stack([x[..., i] * y[..., j] - x[..., j] * y[..., i] for i, j in ((1, 2), (2, 0), (0, 1))], -1)


@implements(np.kron)
def kron(a: Any, b: Any) -> Tensor:
    ndim = np.maximum(np.ndim(a), np.ndim(b))
    left, right = ((1,) * (ndim - np.ndim(x)) + np.shape(x) for x in (a, b))
    outer = reshape(a, [n for side in left for n in (side, 1)])
    inner = reshape(b, [n for side in right for n in (1, side)])
    return (outer * inner).reshape([m * n for m, n in zip(left, right, strict=True)]).copy()


@implements(np.convolve)
def convolve(a: Any, v: Any, mode: str = "full") -> Tensor:
    short, long = sorted((as_tensor(a), as_tensor(v)), key=len)
    m, n = len(short), len(long)
    starts = {"full": (0, n + m - 1), "same": ((m - 1) // 2, (m - 1) // 2 + n), "valid": (m - 1, n)}
    if mode not in starts or short.ndim != 1 or long.ndim != 1 or not m:
        raise ValueError(f"convolve takes two non-empty vectors and a mode out of {', '.join(starts)}.")
    windows = np.arange(*starts[mode])[:, None] + np.arange(m)
    entries = pad(long, m - 1)[windows]
    if mode == "valid":
        return matmul(entries, short[::-1])
    inside = (windows >= m - 1) & (windows < n + m - 1)  # the padding must not meet a NaN or an infinity
    return vecdot(entries, where(inside, short[::-1], np.zeros((), short.dtype)))


@implements(np.linalg.multi_dot)
def multi_dot(arrays: Sequence[Any]) -> Tensor:
    return as_tensor(functools.reduce(dot, arrays))


@implements(np.linalg.matrix_power)
def matrix_power(a: Tensor, n: int) -> Tensor:
    if n < 0:
        return matrix_power(inv(a), -n)
    if n == 0:
        return as_tensor(np.linalg.matrix_power(np.zeros(a.shape, a.dtype), 0))
    if n == 1:
        return a
    even = matrix_power(a @ a, n // 2)
    return even @ a if n % 2 else even


@implements(np.delete)
def delete(arr: Any, obj: Any, axis: int | None = None) -> Tensor:
    return take(arr, np.delete(np.arange(np.size(arr, axis)), obj), axis)


@implements(np.fill_diagonal)
def fill_diagonal(a: Tensor, val: Any) -> None:
    places = np.zeros(a.shape, bool)
    np.fill_diagonal(places, True)
    index = np.nonzero(places)
    a[index] = reshape(val, -1)[np.arange(len(index[0])) % np.size(val)]
