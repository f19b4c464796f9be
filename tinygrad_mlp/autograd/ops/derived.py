"""More of everyday NumPy, spelled with the other ops. Reached only through NumPy's own names."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.autograd import tree
from tinygrad_mlp.autograd.convert import as_tensor
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.autograd.ops.activations import logaddexp
from tinygrad_mlp.autograd.ops.arithmetic import divide, multiply, sin, square
from tinygrad_mlp.autograd.ops.linalg import inv
from tinygrad_mlp.autograd.ops.probability import log, log1p
from tinygrad_mlp.autograd.ops.products import dot, matmul
from tinygrad_mlp.autograd.ops.rearranging import take
from tinygrad_mlp.autograd.ops.reductions import Axis, cumprod, max, min
from tinygrad_mlp.autograd.ops.selection import maximum, minimum, where
from tinygrad_mlp.autograd.ops.shapes import atleast_2d, broadcast_to, concatenate, moveaxis, reshape, stack
from tinygrad_mlp.autograd.ops.table import implements

_SINC_SERIES = [(-1) ** k / math.factorial(2 * k + 1) for k in range(8, -1, -1)]

implements(np.real)(lambda val: val)


def logit(p: Any) -> Tensor:
    return log(p) - log1p(-p)


def logaddexp2(a: Any, b: Any) -> Tensor:
    return logaddexp(a * math.log(2), b * math.log(2)) / math.log(2)


@implements(np.sinc)
def sinc(x: Any) -> Tensor:
    """Near 0 by its series, as the derivatives of `sin(y) / y` lose all their digits there."""
    y = multiply(x, math.pi)
    near = (y > -0.5) & (y < 0.5)
    series, far = polyval(_SINC_SERIES, square(where(near, y, 0))), where(near, 1, y)
    found: Tensor = where(near, series, sin(far) / far).astype(y.dtype)
    return found if found.ndim else found[()]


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


@implements(np.cov)
def cov(m: Any, *, rowvar: bool = True, bias: bool = False, ddof: int | None = None) -> Tensor:
    rows = atleast_2d(m if rowvar else m.T).astype(np.float64)
    centred = rows - rows.mean(1, keepdims=True)
    freedom = np.maximum(rows.shape[1] - (int(not bias) if ddof is None else ddof), 0)
    return divide(matmul(centred, centred.T), freedom).squeeze()


@implements(np.polyval)
def polyval(p: Any, x: Any) -> Tensor:
    x = as_tensor(x)
    value = as_tensor(np.zeros(x.shape, x.dtype))
    for coefficient in p if isinstance(p, list | tuple) else as_tensor(p):
        value = value * x + as_tensor(coefficient)
    return value


@implements(np.vander)
def vander(x: Any, N: int | None = None, increasing: bool = False) -> Tensor:
    if np.ndim(x) != 1:
        raise ValueError(f"vander takes a vector, not shape {np.shape(x)}.")
    column = as_tensor(x).astype(np.promote_types(x.dtype, int))[:, None]
    powers = cumprod(where(np.arange(len(x) if N is None else N) == 0, 1, column), 1)
    return powers if increasing else powers[:, ::-1].copy()


@implements(np.apply_along_axis)
def apply_along_axis(func1d: Any, axis: int, arr: Any, *args: Any, **kwargs: Any) -> Tensor:
    """A loop, as NumPy's is, so the function may look at values. `vmap` is quicker."""
    x = moveaxis(arr, axis, -1)
    results = stack([func1d(x[at], *args, **kwargs) for at in np.ndindex(x.shape[:-1])])
    own, start = results.shape[1:], axis % x.ndim
    results = results.reshape(x.shape[:-1] + own)
    return moveaxis(results, range(x.ndim - 1, results.ndim), range(start, start + len(own)))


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


def _positions(obj: Any) -> Any:
    """NumPy would hand a Tensor straight back to us."""
    return np.asarray(obj) if isinstance(obj, Tensor) else obj


@implements(np.delete)
def delete(arr: Any, obj: Any, axis: int | None = None) -> Tensor:
    return take(arr, np.delete(np.arange(np.size(arr, axis)), _positions(obj)), axis)


@implements(np.insert)
def insert(arr: Any, obj: Any, values: Any, axis: int | None = None) -> Tensor:
    """NumPy inserts the positions of the entries, which says where each comes from."""
    x, new = as_tensor(arr), as_tensor(values)
    old, added = np.arange(x.size).reshape(x.shape), np.arange(x.size, x.size + new.size).reshape(new.shape)
    if new.requires_grad and x.dtype.kind != "f":
        raise TypeError(f"Inserting into {x.dtype} values would drop the gradient. Make them floats.")
    return take(concatenate([x, new.astype(x.dtype)], None), np.insert(old, _positions(obj), added, axis))


@implements(np.fill_diagonal)
def fill_diagonal(a: Tensor, val: Any) -> None:
    places = np.zeros(a.shape, bool)
    np.fill_diagonal(places, True)
    index = np.nonzero(places)
    a[index] = reshape(val, -1)[np.arange(len(index[0])) % np.size(val)]
