"""Ops that choose between values. What they do not choose contributes exactly 0."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.convert import as_tensor
from tinygrad_mlp.autograd.core.op import Op, Value
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.autograd.errors import UnsupportedError
from tinygrad_mlp.autograd.ops.batching import looped, passing
from tinygrad_mlp.autograd.ops.table import implements

_NUMBERS = (int, float)
_BITS: dict[Any, Any] = {np.dtype(np.float32): np.dtype(np.int32), np.dtype(np.float64): np.dtype(np.int64)}


def _gate(mask: Any, x: Any) -> Any:
    # np.where branches on every entry. Multiplying the bits by 0 or 1 does not, and 0 · inf stays 0.
    bits = _BITS.get(getattr(x, "dtype", None))
    if bits is None or x.size < 16:
        return np.where(mask, x, 0)
    if np.shape(mask) != x.shape:
        return (x.view(bits) * mask).view(x.dtype)
    kept = mask.astype(bits)
    kept *= x.view(bits)
    return kept.view(x.dtype)


gate = Op(
    "gate",
    _gate,
    [lambda xp, g, out, mask, x: None, lambda xp, g, out, mask, x: xp.gate(mask, g)],
    selects=True,
    keeps_zeros=True,
    expand=lambda mask, x: np.where(mask, x, 0),
    doc="`x` where the boolean `mask` holds, and 0 elsewhere.",
)
where_op = Op(
    "where",
    np.where,
    [
        lambda xp, g, out, mask, a, b: None,
        lambda xp, g, out, mask, a, b: xp.gate(mask, g),
        lambda xp, g, out, mask, a, b: xp.gate(~mask, g),
    ],
    selects=True,
    keeps_zeros=True,
)


def _share(xp: Any, g: Value, loses: Value, ties: Value) -> Value:
    return xp.gate(~loses, xp.where(ties, g * 0.5, g))


maximum = Op(
    "maximum",
    np.maximum,
    [
        lambda xp, g, out, a, b: _share(xp, g, a < b, a == b),
        lambda xp, g, out, a, b: _share(xp, g, b < a, a == b),
    ],
    selects=True,
    keeps_zeros=True,
    doc="`max(a, b)`, entry by entry. A tie splits the gradient evenly.",
)
minimum = Op(
    "minimum",
    np.minimum,
    [
        lambda xp, g, out, a, b: _share(xp, g, a > b, a == b),
        lambda xp, g, out, a, b: _share(xp, g, b > a, a == b),
    ],
    selects=True,
    keeps_zeros=True,
    doc="`min(a, b)`, entry by entry. A tie splits the gradient evenly.",
)


def _nearly_subnormal(x: Value, due: Value = True) -> Value:
    return np.abs(x) < np.finfo(x.dtype).tiny * 2**24 * due


flush = Op(
    "flush",
    lambda x, due: _gate(~_nearly_subnormal(x), x) if due else x,
    batch=looped,
    expand=lambda x, due: np.where(_nearly_subnormal(x, due), 0, x),
    doc="`x`, with nearly subnormal entries set to 0 if the scalar `due` is true. Subnormals are slow.",
)


def _checked(x: Any, ok: Any, error: Callable[[], Exception]) -> Any:
    if not np.all(ok):
        raise error()
    return x


checked = Op(
    "checked",
    _checked,
    [lambda xp, g, out, x, ok, error: g],
    batch=passing,
    keeps_zeros=True,
    doc="`x`, provided that the mask `ok` holds everywhere: a check that compiles.",
)


@implements(np.where)
def where(condition: Any, x: Any = None, y: Any = None) -> Any:
    """`x` where `condition` holds, else `y`. The other one gets a gradient of exactly 0."""
    if x is None and y is None:
        return np.nonzero(condition)
    if x is None or y is None:
        raise ValueError("where needs both x and y, or neither.")
    mask = as_tensor(condition)
    return where_op(mask if mask.dtype == bool else mask != 0, x, y)


@implements(np.clip)
def clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Tensor:
    """`minimum(maximum(a, a_min), a_max)`. Either bound may be None."""
    if (a_min is not None and min is not None) or (a_max is not None and max is not None):
        raise UnsupportedError("clip was given the same bound under both of its names.")
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    x = as_tensor(a)
    if x.dtype.kind in "iu":  # a Python integer may lie beyond the dtype
        low = None if type(low) is int and low <= np.iinfo(x.dtype).min else low
        high = None if type(high) is int and high >= np.iinfo(x.dtype).max else high
    raised = x.copy() if low is None else maximum(x, low)
    clipped = raised if high is None else minimum(raised, high)
    apart = low is None or high is None or (type(low) in _NUMBERS and type(high) in _NUMBERS and low != high)
    if apart or not clipped.requires_grad:
        return clipped
    pinned = where_op((x == low) & (x == high), high, clipped)  # between equal bounds, `a` has no say
    return pinned if pinned.ndim else pinned[()]


@implements(np.nan_to_num)
def nan_to_num(
    x: Any, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    if x.dtype.kind != "f":
        return as_tensor(x).copy()
    largest = float(np.finfo(x.dtype).max)
    finite = where(x == np.inf, largest if posinf is None else posinf, x)
    finite = where(x == -np.inf, -largest if neginf is None else neginf, finite)
    finite = where_op(x != x, nan, finite)
    return finite if finite.ndim else finite[()]


@implements(np.tril)
def tril(m: Any, k: int = 0) -> Tensor:
    return where_op(np.tril(np.ones(m.shape[-2:], bool), k), m, np.zeros((), m.dtype))


@implements(np.triu)
def triu(m: Any, k: int = 0) -> Tensor:
    return where_op(np.triu(np.ones(m.shape[-2:], bool), k), m, np.zeros((), m.dtype))
