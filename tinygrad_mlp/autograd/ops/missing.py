"""Reductions that skip NaN. What is skipped gets a gradient of 0."""

from typing import Any

import numpy as np

from tinygrad_mlp.autograd.convert import as_tensor
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.autograd.ops.logic import argmax, argmin
from tinygrad_mlp.autograd.ops.norms import std, var
from tinygrad_mlp.autograd.ops.reductions import Axis, all, cumprod, cumsum, max, mean, min, only, prod, sum
from tinygrad_mlp.autograd.ops.selection import checked, where
from tinygrad_mlp.autograd.ops.table import implements


def _filled(a: Any, neutral: float) -> Tensor:
    x = as_tensor(a)
    return only(x, ~np.isnan(x), neutral) if x.dtype.kind == "f" else x


@implements(np.nansum)
def nansum(a: Any, axis: Axis = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    return sum(_filled(a, 0), axis, dtype, keepdims=keepdims)


@implements(np.nanprod)
def nanprod(a: Any, axis: Axis = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    return prod(_filled(a, 1), axis, dtype, keepdims=keepdims)


implements(np.nancumsum)(lambda a, axis=None, dtype=None: cumsum(_filled(a, 0), axis, dtype))
implements(np.nancumprod)(lambda a, axis=None, dtype=None: cumprod(_filled(a, 1), axis, dtype))


@implements(np.nanmean)
def nanmean(a: Any, axis: Axis = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    return mean(a, axis, dtype, keepdims=keepdims, where=~np.isnan(a))


def _spread_like(function: Any, spread: Any) -> None:
    @implements(function)
    def ours(a: Any, axis: Axis = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Any:
        known = ~np.isnan(a)
        found = spread(a, axis, dtype, ddof=ddof, keepdims=keepdims, where=known)
        return _nan_where(sum(known, axis, keepdims=keepdims) <= ddof, found)


def _extreme_like(function: Any, extreme: Any, neutral: float) -> None:
    @implements(function)
    def ours(a: Any, axis: Axis = None, *, keepdims: bool = False) -> Tensor:
        found = extreme(_filled(a, neutral), axis, keepdims=keepdims)
        return _nan_where(all(np.isnan(a), axis, keepdims=keepdims), found)


def _position_like(function: Any, position: Any, neutral: float) -> None:
    @implements(function)
    def ours(a: Any, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        found = position(_filled(a, neutral), axis, keepdims=keepdims)
        return checked(found, ~all(np.isnan(a), axis, keepdims=keepdims), error=_only_nan)


def _only_nan() -> ValueError:
    return ValueError("There is no position to give where all entries are NaN.")


def _nan_where(mask: Tensor, found: Tensor) -> Tensor:
    marked: Tensor = where(mask, np.nan, found) if found.dtype.kind == "f" else found
    return marked if marked.ndim else marked[()]


_spread_like(np.nanvar, var)
_spread_like(np.nanstd, std)
_extreme_like(np.nanmax, max, -np.inf)
_extreme_like(np.nanmin, min, np.inf)
_position_like(np.nanargmax, argmax, -np.inf)
_position_like(np.nanargmin, argmin, np.inf)
