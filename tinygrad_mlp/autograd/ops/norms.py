"""Lengths and spreads."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike

from tinygrad_mlp.autograd import quick
from tinygrad_mlp.autograd.core.op import Op, Shape, Value
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.autograd.ops.arithmetic import divide, power
from tinygrad_mlp.autograd.ops.corners import any_heading, share_of_length
from tinygrad_mlp.autograd.ops.reductions import (
    Axis,
    count_nonzero,
    counted,
    inexact,
    max,
    mean,
    min,
    only,
    reduced,
    sum,
)
from tinygrad_mlp.autograd.ops.selection import where_op
from tinygrad_mlp.autograd.ops.shapes import expand_dims, moveaxis
from tinygrad_mlp.autograd.ops.spectra import spectrum
from tinygrad_mlp.autograd.ops.table import implements

_SHORT = 1024  # up to here, a dot product is as accurate as a sum
_TINY = 1e-15  # below this length, squares may have lost digits in float32


def _rescaled_length(x: Value, axis: Shape, keepdims: bool) -> Value:
    """Where the squares leave the dtype's range, a power of two brings them back, and changes no digit."""
    limits, squares = np.finfo(x.dtype), quick.plain_total(x * x, axis, True)
    boost = x.dtype.type(2) ** int(0.7 * limits.maxexp)
    scale = np.where(squares == np.inf, 1 / boost, np.where(squares < limits.tiny / limits.eps, boost, 1))
    length = np.sqrt(quick.plain_total(np.square(x * scale), axis, keepdims))
    return length / scale.reshape(length.shape)


def _length(x: Value, axis: Shape, keepdims: bool) -> Value:
    if len(axis) == x.ndim and x.size <= _SHORT:
        length = np.sqrt(quick.flat_dot(x, x))
        if _TINY < length < math.inf:
            return np.array(length, ndmin=x.ndim) if keepdims and x.ndim else length
    with np.errstate(over="ignore", under="ignore"):
        length = np.sqrt(quick.plain_total(x * x, axis, keepdims))
        is_safe = (
            length.size and length.item(length.argmin()) > _TINY and length.item(length.argmax()) < math.inf
        )
        return length if is_safe else _rescaled_length(x, axis, keepdims)


def _length_rule(xp: Any, g: Value, out: Value, x: Value, axis: Shape, keepdims: bool) -> Value:
    return share_of_length(xp, g, out, x / (out + (out == 0)), lambda: any_heading(x))


norm_op = Op("norm", _length, [_length_rule], kind="reduce", expand=_rescaled_length)


def _deviations(x: Tensor, axis: Axis, ddof: float, where: Any) -> tuple[Tensor, Any]:
    """The differences from the mean, and their degrees of freedom with the reduced axes kept."""
    freedom = np.maximum(counted(x, axis, True, where) - ddof, 0)
    deviations = only(x - mean(x, axis, keepdims=True, where=where), where, 0)
    return deviations, float(freedom) if where is True else freedom


@implements(np.var)
def var(
    a: Any, axis: Axis = None, dtype: DTypeLike | None = None, *,
    ddof: float = 0, keepdims: bool = False, where: Any = True, correction: float | None = None,
) -> Tensor:  # fmt: skip
    """`Σ (a - mean)² / (n - ddof)` over `axis`. `correction` is another name for `ddof`."""
    deviations, freedom = _deviations(inexact(a, dtype), axis, correction or ddof, where)
    squares = sum(deviations * deviations, axis, keepdims=keepdims)
    return divide(squares, freedom if where is True else freedom.reshape(squares.shape))


@implements(np.std)
def std(
    a: Any, axis: Axis = None, dtype: DTypeLike | None = None, *,
    ddof: float = 0, keepdims: bool = False, where: Any = True, correction: float | None = None,
) -> Tensor:  # fmt: skip
    """`√var`. Its gradient is 0 where all entries are equal."""
    deviations, freedom = _deviations(inexact(a, dtype), axis, correction or ddof, where)
    if where is True and not freedom:
        return divide(reduced(norm_op, deviations, axis, keepdims), 0.0)
    return reduced(norm_op, deviations / freedom**0.5, axis, keepdims)


@implements(np.linalg.norm)
def norm(x: Any, ord: float | str | None = None, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """`(Σ |x|ᵖ)^(1/p)` with p = `ord`, or any of NumPy's matrix norms. Its gradient at 0 is 0."""
    x = inexact(x)
    axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    if ord is None or (ord == "fro" and len(axes) != 1):
        return reduced(norm_op, x, axes, keepdims)
    if len(axes) == 1 and not isinstance(ord, str):
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)
    if len(axes) != 2 or ord not in ("nuc", 1, -1, 2, -2, math.inf, -math.inf):
        raise ValueError(f"There is no norm with ord={ord!r} over {len(axes)} axes.")
    if isinstance(ord, str) or abs(ord) == 2:
        s = spectrum(moveaxis(x, axes, (-2, -1)), summed=ord == "nuc")
        found = sum(s, -1) if isinstance(ord, str) or not s.shape[-1] else s[..., 0 if ord > 0 else -1].copy()
        return expand_dims(found, axes) if keepdims else found if found.ndim else found[()]
    sums = sum(abs(x), axes[0] if abs(ord) == 1 else axes[1], keepdims=True)
    return _extreme(sums, ord, axes, keepdims)


@implements(np.linalg.vector_norm)
def vector_norm(x: Any, *, axis: Axis = None, keepdims: bool = False, ord: float = 2) -> Tensor:
    x = inexact(x)
    if ord == 2:
        return reduced(norm_op, x, axis, keepdims)
    if math.isinf(ord):
        return _extreme(abs(x), ord, axis, keepdims)
    if ord == 0:
        return count_nonzero(x, axis, keepdims=keepdims).astype(x.dtype)
    if ord == 1:
        return sum(abs(x), axis, keepdims=keepdims)
    # Any constant unit gives the same norm. In this one no power overflows, and not all of them vanish.
    unit = _extreme(abs(x.detach()), ord, axis, True)
    unit = where_op((unit > 0) & (unit < np.inf), unit, 1)
    powers = sum(abs(x / unit) ** ord, axis, keepdims=keepdims)
    return power(where_op(powers == 0, 0, powers), 1 / ord) * unit.reshape(powers.shape)


def _extreme(sizes: Tensor, ord: float, axis: Axis, keepdims: bool) -> Tensor:
    if ord < 0:
        return min(sizes, axis, keepdims=keepdims)
    return max(sizes, axis, keepdims=keepdims, initial=None if sizes.size else 0)


implements(np.linalg.matrix_norm)(lambda x, *, keepdims=False, ord="fro": norm(x, ord, (-2, -1), keepdims))
