"""Statistics of order: quantiles, the median and partitions."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tinygrad_mlp.autograd.convert import as_tensor
from tinygrad_mlp.autograd.core.op import Op
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.autograd.errors import UnsupportedError
from tinygrad_mlp.autograd.ops.batching import along_axes
from tinygrad_mlp.autograd.ops.logic import argsort
from tinygrad_mlp.autograd.ops.rearranging import sort, take_along_axis
from tinygrad_mlp.autograd.ops.reductions import Axis, axes_of, inexact, sum
from tinygrad_mlp.autograd.ops.selection import checked, where
from tinygrad_mlp.autograd.ops.shapes import moveaxis
from tinygrad_mlp.autograd.ops.table import implements

partition_op = Op("partition", np.partition, kind="other", batch=along_axes)


@implements(np.partition)
def partition(a: Any, kth: Any, axis: int | None = -1) -> Tensor:
    """NumPy's very arrangement, which `argpartition` need not repeat. Entries find their places by rank."""
    x = as_tensor(a).reshape(-1) if axis is None else as_tensor(a)
    axis = normalize_axis_index(axis or 0, x.ndim)
    arranged = partition_op(x, kth=tuple(np.ravel(kth).tolist()), axis=axis)
    return take_along_axis(sort(x, axis), argsort(argsort(arranged, axis, stable=True), axis), axis)


def _ranked(x: Tensor, axis: Axis, keepdims: bool) -> Tensor:
    """The entries that go into each result, in order along a new first axis. A NaN comes last."""
    axes = axes_of(x, axis)
    shape = [1 if i in axes else side for i, side in enumerate(x.shape) if keepdims or i not in axes]
    return sort(moveaxis(x, axes, range(len(axes))).reshape(math.prod(x.shape[i] for i in axes), *shape), 0)


def _between(ranked: Tensor, places: Any, last: Any) -> Tensor:
    """The values at these ranks, which may be fractions. `places` has the axes of q before the result's."""
    below = as_tensor(np.floor(places)).astype(np.intp)
    others = np.indices(ranked.shape[1:], sparse=True)
    low, high = ranked[(below, *others)], ranked[(np.minimum(below + 1, last), *others)]
    part = as_tensor(places - below).astype(ranked.dtype)
    if not part.requires_grad:  # an infinite neighbour with no weight must not make a NaN
        high = where(part == 0, 0, high)
    return low * (1 - part) + high * part


def _outside() -> ValueError:
    return ValueError("Quantiles must be in the range [0, 1], and percentiles in [0, 100].")


def _quantile(a: Any, q: Any, axis: Axis, method: str, keepdims: bool, skips_nan: bool) -> Tensor:
    x = as_tensor(a)
    levels = inexact(q).astype(np.float64)
    levels = checked(levels, (levels >= 0) & (levels <= 1), error=_outside)
    ranked = _ranked(x, axis, keepdims)
    n, spread = len(ranked), levels.shape + (1,) * (ranked.ndim - 1)
    if not n or (skips_nan and not x.size):
        return ranked.mean(0)
    last = np.maximum(sum(~np.isnan(ranked), 0) - 1, 0) if skips_nan else n - 1
    if method == "linear" and (isinstance(q, Tensor) or skips_nan or np.asarray(q).dtype.kind == "f"):
        places = levels.reshape(spread) * last
    elif skips_nan or isinstance(q, Tensor):
        raise UnsupportedError(
            f"method={method!r} can be recorded only for a fixed q, and with NaNs counted."
        )
    else:
        places = np.quantile(np.arange(n), q, method=method).reshape(spread)  # type: ignore[call-overload]
    if places.dtype.kind == "i":
        found = ranked[(places, *np.indices(ranked.shape[1:], sparse=True))]
    else:
        # Under jit, a Python float arrives as a Tensor.
        is_number = type(q) in (int, float) or (isinstance(q, Tensor) and not q.ndim)
        weak = is_number or getattr(q, "dtype", None) == ranked.dtype
        found = _between(inexact(ranked).astype(inexact(x).dtype if weak else np.float64), places, last)
    found = found if skips_nan else where(np.isnan(ranked[-1]), ranked[-1], found)
    return found if found.ndim else found[... if keepdims else ()]


def _quantiles_like(function: Any, whole: int, skips_nan: bool) -> None:
    @implements(function)
    def ours(a: Any, q: Any, axis: Axis = None, *, method: str = "linear", keepdims: bool = False) -> Tensor:
        levels = q / whole if type(q) in (int, float) or isinstance(q, Tensor) else np.divide(q, whole)
        return _quantile(a, q if whole == 1 else levels, axis, method, keepdims, skips_nan)


_quantiles_like(np.quantile, 1, False)
_quantiles_like(np.percentile, 100, False)
_quantiles_like(np.nanquantile, 1, True)
_quantiles_like(np.nanpercentile, 100, True)


@implements(np.median)
def median(a: Any, axis: Axis = None, *, keepdims: bool = False) -> Tensor:
    return _quantile(a, 0.5, axis, "linear", keepdims, False)


@implements(np.nanmedian)
def nanmedian(a: Any, axis: Axis = None, *, keepdims: bool = False) -> Tensor:
    return _quantile(a, 0.5, axis, "linear", keepdims, True)
