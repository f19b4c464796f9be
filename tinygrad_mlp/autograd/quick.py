"""Quicker spellings of NumPy calls that are slow on the arrays of a small network.

Each equals the plain call to rounding, and is the plain call for a Tensor, so the compiler sees that one.
The choice of a spelling depends on shapes alone: ops ask at each call, and emitted code asks once.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

Shape = tuple[int, ...]

# NumPy reduces a matrix row by row, at a fixed cost a row, which BLAS does not have. But BLAS adds in
# sequence, which loses digits on a long axis.
_LONGEST_SUM = 1024
_PAIRED = 4096  # older NumPy adds in pairs within blocks of at least this, and the blocks in sequence
_BLAS = {np.dtype(np.float32), np.dtype(np.float64)}
_SHORT_ROW = 16
_MODERATE = 40.0  # exp(-2 · 40) / _LONGEST_SUM is still a normal float32
_DEEPEST_PRODUCT, _STRETCH = 1 << 15, 1 << 12
_SMALL_PRODUCT = 16384  # above this, `dot` loses more by clearing its result than it saves in the call

# np.vdot, which never warns, without the look for overrides that takes as long as a small product.
flat_dot = getattr(np.vdot, "__wrapped__", np.vdot)


def keep_freed_pages() -> None:
    """A tape is freed all at once, and glibc would hand its pages back, to fault them in at the next step.

    Having seen one large block freed, it keeps up to twice that much. The block itself is never touched.
    """
    np.empty(24 << 20, np.uint8)


@functools.lru_cache(maxsize=256)
def adder(shape: Shape, dtype: np.dtype[Any], axis: Shape) -> Any:
    """The ones to multiply such a matrix by for its sums along `axis`, or None if that is no good way."""
    if len(shape) != 2 or len(axis) != 1 or 0 in shape or dtype not in _BLAS or shape[axis[0]] > _LONGEST_SUM:
        return None
    return np.ones(shape[axis[0]], dtype)


def needs_doubles(dtype: np.dtype[Any], terms: int) -> bool:
    """Whether adding so many numbers one after another would lose digits: a million float32 lose 1%."""
    return terms > _LONGEST_SUM and dtype.char in "ef"


def plain_total(x: Any, axis: Shape, keepdims: Any) -> Any:
    """NumPy's own sum, to the bit, wherever that is accurate. It adds in pairs only along a run of memory."""
    if type(x) is np.ndarray and x.size > _LONGEST_SUM:
        in_sequence = list(axis)
        for last in reversed(range(x.ndim if x.flags.c_contiguous else 0)):
            if last not in axis:
                break
            in_sequence.remove(last)
        blocks = math.prod(x.shape[i] for i in axis) // _PAIRED
        if needs_doubles(x.dtype, max(blocks, math.prod(x.shape[i] for i in in_sequence))):
            return np.add.reduce(x, axis, np.float64, keepdims=keepdims).astype(x.dtype)
    return np.add.reduce(x, axis=axis, keepdims=keepdims)


def running_total(x: Any, axis: int) -> Any:
    if needs_doubles(x.dtype, x.shape[axis]):
        return np.cumsum(x, axis, np.float64).astype(x.dtype)
    return np.cumsum(x, axis)


def total(x: Any, axis: Shape, keepdims: Any) -> Any:
    ones = adder(x.shape, x.dtype, axis) if type(x) is np.ndarray else None
    if ones is None:
        return plain_total(x, axis, keepdims)
    if axis[0]:
        return x.dot(ones)[:, None] if keepdims else x.dot(ones)
    return ones.dot(x)[None] if keepdims else ones.dot(x)


def largest(x: Any, axis: Shape, keepdims: Any) -> Any:
    if type(x) is np.ndarray and axis == (1,) and x.ndim == 2 and x.shape[1] <= _SHORT_ROW < len(x):
        top = np.maximum.reduce(x.T.copy())
        return top[:, None] if keepdims else top
    return np.maximum.reduce(x, axis=axis, keepdims=keepdims)


def small_softmax(z: Any, axis: Shape) -> Any:
    """The softmax along the rows of a matrix of scores too moderate to need a shift; for any others, None."""
    ones = adder(z.shape, z.dtype, axis) if type(z) is np.ndarray and axis == (1,) else None
    if ones is None:
        return None
    flat = z.ravel("K")
    if not (flat.item(flat.argmin()) > -_MODERATE and flat.item(flat.argmax()) < _MODERATE):
        return None
    e = np.exp(z)
    e /= e.dot(ones)[:, None]
    return e


def positive_part(x: Any) -> Any:
    if type(x) is np.ndarray and x.size > 256 and x.dtype in _BLAS and x.flags.c_contiguous:
        zeros = np.zeros(x.shape, x.dtype)  # against a scalar, `maximum` takes one entry at a time
        return np.maximum(x, zeros, out=zeros)
    return np.maximum(x, 0)


@functools.lru_cache(maxsize=256)
def multiplier(a: Shape, b: Shape, b_by_columns: bool) -> Callable[..., Any]:
    """The quickest `function(a, b, out=None)` for the product of arrays of these shapes."""
    if a and a[-1] > _DEEPEST_PRODUCT and b[-2:][:1] == a[-1:]:
        return _in_stretches
    if len(a) != 2 or len(b) != 2 or (1, 1) in (a, b):  # `dot` takes a lone 0 times NaN as 0
        return np.matmul
    (rows, depth), columns = a, b[1]
    if b_by_columns and 1 < rows <= min(48, columns // 4) and rows * depth * columns > 1e6:
        return _turned
    # matmul has no BLAS for an outer product.
    return np.ndarray.dot if rows * columns < _SMALL_PRODUCT or depth == 1 else np.matmul


def _in_stretches(a: Any, b: Any, out: Any = None) -> Any:
    """A product over so many terms that BLAS, adding them in sequence, would lose digits in float32."""
    if np.result_type(a, b) != np.float32:
        return np.matmul(a, b, out)
    total = np.float64(0)
    for start in range(0, a.shape[-1], _STRETCH):
        part = slice(start, start + _STRETCH)
        total = total + a[..., part] @ (b[part] if b.ndim == 1 else b[..., part, :])
    return np.positive(total, out, dtype=np.float32)


def _turned(a: Any, b: Any, out: Any = None) -> Any:
    """`x @ w.T` as `(w @ x.T).T`: for a few rows, OpenBLAS packs `w.T` too slowly."""
    return np.positive(np.matmul(b.T, a.T).T, out, order="C")


def product(a: Any, b: Any, transposed: bool = False) -> Any:
    if transposed:
        b = b.mT
    return multiplier(a.shape, b.shape, b.flags.f_contiguous)(a, b)


def broadcast_copy(x: Any, shape: Shape) -> Any:
    """Filling an array is quicker than np.broadcast_to, and so are the ops that read it."""
    out = np.empty(shape, x.dtype)
    out[...] = x
    return out
