"""Functions that are sampled on a grid: spacing, interpolating, differencing, integrating and filtering."""

import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view as numpy_windows

from tinygrad_mlp.autograd.convert import as_tensor
from tinygrad_mlp.autograd.core.op import Op
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.autograd.errors import UnsupportedError, user_line
from tinygrad_mlp.autograd.ops.batching import Batch, looped
from tinygrad_mlp.autograd.ops.indexing import added_at
from tinygrad_mlp.autograd.ops.links import view
from tinygrad_mlp.autograd.ops.logic import argsort
from tinygrad_mlp.autograd.ops.products import matmul, vecdot
from tinygrad_mlp.autograd.ops.rearranging import diff, pad
from tinygrad_mlp.autograd.ops.reductions import inexact, sum
from tinygrad_mlp.autograd.ops.selection import checked, where
from tinygrad_mlp.autograd.ops.shapes import atleast_1d, broadcast_to, concatenate, moveaxis, reshape_op
from tinygrad_mlp.autograd.ops.table import implements


@implements(np.linspace)
def linspace(
    start: Any, stop: Any, num: int = 50, endpoint: bool = True, retstep: bool = False, dtype: Any = None,
    axis: int = 0,
) -> Any:  # fmt: skip
    if operator.index(num) < 0:
        raise ValueError(f"linspace needs 0 or more points, not {num}.")
    ends = [x if type(x) in (int, float) else as_tensor(x) for x in (start, stop)]
    common = np.result_type(*ends, 1.0)
    first, last = (as_tensor(x).astype(common) for x in ends)
    gaps, span = num - 1 if endpoint else num, last - first
    counts = np.arange(num, dtype=common).reshape(-1, *[1] * span.ndim)
    points = counts * (span / max(gaps, 1)) + first
    if endpoint and num > 1:
        points = where(counts == gaps, last, points)
    points = moveaxis(points, 0, axis)
    if dtype is not None:
        points = (np.floor(points) if np.dtype(dtype).kind in "iu" else points).astype(dtype)
    return (points, span / gaps if gaps > 0 else np.nan) if retstep else points


def _searching(op: Op, batch: Batch, a: Tensor, v: Tensor, side: str) -> Tensor:
    return looped(op, batch, a, v, side=side) if batch.mapped[0] else op(a, v, side=side)


searchsorted_op = Op("searchsorted", np.searchsorted, kind="other", batch=_searching)
implements(np.searchsorted)(lambda a, v, side="left": searchsorted_op(as_tensor(a), as_tensor(v), side=side))


@implements(np.interp)
def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None) -> Tensor:
    """At a knot, the slope is that of the segment to its right; at the last one, of the last segment."""
    at, knots, heights = (as_tensor(v).astype(np.float64) for v in (x, xp, fp))
    if knots.ndim != 1 or knots.shape != heights.shape or not knots.size:
        raise ValueError(
            f"interp needs xp and fp of one length, not shapes {knots.shape} and {heights.shape}."
        )
    if period is not None:
        at, knots, left, right = at % abs(period), knots % abs(period), None, None
        order = argsort(knots)
        knots, heights = knots[order], heights[order]
        knots = concatenate([knots[-1:] - abs(period), knots, knots[:1] + abs(period)])
        heights = concatenate([heights[-1:], heights, heights[:1]])
    after = (searchsorted_op(knots, at, side="right")).clip(1, len(knots) - 1)
    (x0, x1), (f0, f1) = ((v[after - 1], v[after]) for v in (knots, heights))
    with np.errstate(invalid="ignore"):
        found = f0 + (f1 - f0) / where(x1 == x0, 1, x1 - x0) * (at - x0)
    # On a knot the answer is its height, even if the next is NaN or the last knot comes twice.
    found = where((at == x0) & np.isnan(found), f0, found)
    found = where((at == x1) & (np.isnan(found) | (x1 == x0)), f1, found)
    found = where(at < knots[0], heights[0] if left is None else left, found)
    found = where(at > knots[-1], heights[-1] if right is None else right, found)
    return found if found.ndim else found[()]  # type: ignore[no-any-return]


def _slopes(f: Tensor, spacing: Any, edge_order: int) -> Tensor:
    """Along the first axis: the slope of the parabola through each point and its neighbours."""
    if len(f) <= edge_order:
        raise ValueError(f"gradient needs at least {edge_order + 1} points along an axis, and got {len(f)}.")
    if np.shape(spacing) not in ((), (len(f),)):
        raise ValueError(f"A spacing is one number or {len(f)} coordinates, not shape {np.shape(spacing)}.")
    if np.ndim(spacing):
        h = diff(inexact(spacing)).reshape(-1, *[1] * (f.ndim - 1))
        chords = (f[1:] - f[:-1]) / h
        bends = (chords[1:] - chords[:-1]) / (h[1:] + h[:-1])
        middle, outward = chords[:-1] + bends * h[:-1], (bends[:1] * h[:1], bends[-1:] * h[-1:])
    else:
        chords = (f[1:] - f[:-1]) / spacing
        middle = (f[2:] - f[:-2]) / spacing / 2
        outward = (chords[1:2] - chords[:1]) / 2, (chords[-1:] - chords[-2:-1]) / 2
    first, last = chords[:1], chords[-1:]
    if edge_order == 2:
        first, last = first - outward[0], last + outward[1]
    return concatenate([first, middle, last], dtype=f.dtype)


@implements(np.gradient)
def gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Any:
    x = inexact(f)
    axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    spacings = (
        (varargs or (1.0,)) * len(axes) if len(varargs) < 2 and not np.ndim((*varargs, 0)[0]) else varargs
    )
    if len(spacings) != len(axes) or edge_order not in (1, 2):
        raise ValueError("gradient takes one spacing, or one for each axis, and an edge_order of 1 or 2.")
    found = [
        moveaxis(_slopes(moveaxis(x, along, 0), spacing, edge_order), 0, along).copy()
        for along, spacing in zip(axes, spacings, strict=True)
    ]
    return found[0] if len(found) == 1 else tuple(found)


@implements(np.trapezoid)
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Tensor:
    heights = moveaxis(y, axis, -1)
    widths = dx if x is None else diff(x if np.ndim(x) == 1 else moveaxis(x, axis, -1))
    return sum((heights[..., 1:] + heights[..., :-1]) * widths / 2.0, -1)


def _windows(x: Tensor, width: int) -> Tensor:
    """`out[..., i, j] = x[..., i + j]`. Copies of `x`, read in rows one entry too long, slide by one each."""
    *others, n = x.shape
    short, long = sorted((width, n - width + 1))
    if short == 1:
        return x[..., None] if width == 1 else x[..., None, :]
    copies = broadcast_to(x[..., None, :], (*others, short + 1, n))
    flat = view(reshape_op, copies, even_if_copied=True, shape=(*others, (short + 1) * n))
    rows = view(reshape_op, flat[..., : short * (n + 1)], even_if_copied=True, shape=(*others, short, n + 1))
    return rows[..., :long].mT if short == width else rows[..., :long]


@implements(numpy_windows)
def sliding_window_view(x: Any, window_shape: Any, axis: Any = None) -> Tensor:
    found = as_tensor(x)
    shape = numpy_windows(np.broadcast_to(False, found.shape), window_shape, axis).shape  # NumPy judges them
    axes = normalize_axis_tuple(range(found.ndim) if axis is None else axis, found.ndim, allow_duplicate=True)
    for along, width in zip(axes, shape[found.ndim :], strict=True):
        found = moveaxis(_windows(moveaxis(found, along, -1), width), -2, along)
    return broadcast_to(found, shape)  # read-only, as NumPy's is


def _convolved(a: Tensor, v: Tensor, mode: str, late: bool = False) -> Tensor:
    """If the middle part cannot be centred, it starts half a step early, or `late`."""
    if mode not in ("full", "same", "valid") or a.ndim != 1 or v.ndim != 1 or not (a.size and v.size):
        raise ValueError("Expected two non-empty vectors, and a mode out of full, same and valid.")
    short, long = sorted((a, v), key=len)
    m, n = len(short), len(long)
    if mode == "valid":
        return matmul(_windows(long, m), short[::-1])
    middle = (m - 1 + late) // 2
    rows = slice(None) if mode == "full" else slice(middle, middle + n)
    inside = numpy_windows(np.pad(np.ones(n, bool), m - 1), m)[rows]
    weights = where(inside, short[::-1], np.zeros((), short.dtype))  # the padding must not meet a NaN
    return vecdot(_windows(pad(long, m - 1), m)[rows], weights)


@implements(np.convolve)
def convolve(a: Any, v: Any, mode: str = "full") -> Tensor:
    return _convolved(atleast_1d(a), atleast_1d(v), mode)


@implements(np.correlate)
def correlate(a: Any, v: Any, mode: str = "valid") -> Tensor:
    x, kernel = atleast_1d(a), atleast_1d(v)
    return _convolved(x, kernel[::-1], mode, late=len(kernel) > len(x))


def _no_such_bin() -> UnsupportedError:
    return UnsupportedError(
        "bincount needs whole numbers from 0 up. Under jit, vmap or scan they must be below minlength=, "
        f"since the length of the result cannot depend on them.\n  {user_line()}"
    )


@implements(np.bincount)
def bincount(x: Any, weights: Any = None, minlength: int = 0) -> Tensor:
    bins = as_tensor(x)
    if (
        bins.ndim != 1
        or (bins.size and bins.dtype.kind == "f")
        or (weights is not None and np.shape(weights) != bins.shape)
    ):
        raise ValueError("bincount needs a vector of integers, and weights of the same length.")
    bins = bins.astype(np.intp)
    if isinstance(x, Tensor) and isinstance(fits := (x >= 0) & (x < minlength), Tensor):  # they may change
        bins, length = checked(bins, fits, error=_no_such_bin), minlength
    else:
        length = len(np.bincount(np.asarray(x, np.intp), minlength=minlength))
    total = as_tensor(np.zeros(length, np.intp if weights is None else np.float64))
    return added_at(total, bins, 1 if weights is None else weights)
