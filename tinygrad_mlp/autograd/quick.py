"""Quicker spellings of NumPy calls that are slow on the arrays of a small network.

Each equals the plain call to rounding, and is the plain call for a Tensor, so the compiler sees that one.
"""

import contextvars
import functools
from typing import Any

import numpy as np

# NumPy reduces a matrix row by row, at a fixed cost a row, which BLAS does not have.
_LONGEST_SUM = 1024
_BLAS = {np.dtype(np.float32), np.dtype(np.float64)}
_SHORT_ROW = 16
MOST_UNIT_ROWS = 256
_MODERATE = 40.0  # exp(-2 · 40) / _LONGEST_SUM is still a normal float32
SMALL_PRODUCT = 4096  # above this, `dot` loses more by clearing its result than it saves in the call

# A tape is freed all at once, and glibc would hand its pages back, to fault them in again at the next step.
# Having seen one large block freed, it keeps up to twice that much. The block itself is never touched.
np.empty(24 << 20, np.uint8)


# np.vdot, which never warns, without the look for overrides that takes as long as a small product.
flat_dot = getattr(np.vdot, "__wrapped__", np.vdot)

# NumPy keeps what `errstate` sets in one context variable. Giving it a ready value is much quicker.
QUIET = contextvars.Context()
QUIET.run(np.seterr, all="ignore")
((ERRORS, IGNORED),) = QUIET.items()


@functools.lru_cache(maxsize=256)
def constant(value: float, shape: Any, dtype: np.dtype[Any]) -> Any:
    """A small, read-only array of one value. With shape (), NumPy takes it quicker than a Python number."""
    array = np.full(shape, value, dtype)
    array.flags.writeable = False
    return array


@functools.lru_cache(maxsize=16)
def unit_rows(size: int, dtype: np.dtype[Any]) -> Any:
    """Picking these by label is the quickest way to one-hot rows."""
    return np.eye(size, dtype=dtype)


def column_sums(x: Any) -> Any:
    n = len(x)
    return constant(1, n, x.dtype).dot(x) if n <= _LONGEST_SUM else np.add.reduce(x)


def total(x: Any, axis: tuple[int, ...], keepdims: Any) -> Any:
    if type(x) is np.ndarray and x.ndim == 2 and len(axis) == 1 and x.dtype in _BLAS:
        if axis[0]:
            return column_sums(x.T)[:, None] if keepdims else column_sums(x.T)
        return column_sums(x)[None] if keepdims else column_sums(x)
    return np.add.reduce(x, axis=axis, keepdims=keepdims)


@functools.lru_cache(maxsize=256)
def row_adder(shape: tuple[int, ...], dtype: np.dtype[Any], axis: tuple[int, ...], spread: bool) -> Any:
    """What to multiply such a matrix by for its rows' totals, or None if that is no good way to get them."""
    if axis != (1,) or len(shape) != 2 or 0 in shape or shape[1] > _LONGEST_SUM or dtype not in _BLAS:
        return None
    return constant(1, (shape[1], shape[1] if spread and shape[1] <= _SHORT_ROW else 1), dtype)


def is_moderate(z: Any) -> Any:
    """Whether these scores need no shift by their largest before `exp`."""
    return z.item(z.argmin()) > -_MODERATE and z.item(z.argmax()) < _MODERATE


def small_softmax(z: Any, axis: tuple[int, ...], spread: bool = False) -> Any:
    """The softmax along the rows of a matrix of moderate scores; for any others, None.

    `spread` saves a broadcast by adding up a short row for each column. Equal scores may then round apart.
    """
    adder = row_adder(z.shape, z.dtype, axis, spread) if type(z) is np.ndarray else None
    if adder is None or not is_moderate(z):
        return None
    e = np.exp(z)
    return e / e.dot(adder)


def largest(x: Any, axis: tuple[int, ...], keepdims: Any) -> Any:
    if type(x) is np.ndarray and axis == (1,) and x.ndim == 2 and x.shape[1] <= _SHORT_ROW < len(x):
        top = np.maximum.reduce(x.T.copy())
        return top[:, None] if keepdims else top
    return np.maximum.reduce(x, axis=axis, keepdims=keepdims)


def positive_part(x: Any) -> Any:
    if type(x) is np.ndarray and x.size > 256 and x.dtype in _BLAS and x.flags.c_contiguous:
        zeros = np.zeros(x.shape, x.dtype)  # against a scalar, `maximum` takes one entry at a time
        return np.maximum(x, zeros, out=zeros)
    return np.maximum(x, 0)


def product(a: Any, b: Any, transposed: bool = False) -> Any:
    if transposed:
        b = b.mT
    if a.ndim == 2 == b.ndim and a.size > 1 < b.size:  # `dot` takes a lone 0 times NaN as 0
        if a.size + b.size < SMALL_PRODUCT or len(b) == 1:  # matmul has no BLAS for an outer product
            return a.dot(b)
        if b.flags.f_contiguous and is_quicker_turned(len(a), *b.shape):
            return np.matmul(b.T, a.T).T.copy()
    return np.matmul(a, b)


def is_quicker_turned(rows: int, depth: int, columns: int) -> bool:
    """Whether `x @ w.T` is best done as `(w @ x.T).T`: for a few rows, OpenBLAS packs `w.T` too slowly."""
    return 1 < rows <= min(48, columns // 4) and rows * depth * columns > 1e6


def broadcast_copy(x: Any, shape: tuple[int, ...]) -> Any:
    """Filling an array is quicker than np.broadcast_to, and so are the ops that read it."""
    out = np.empty(shape, x.dtype)
    out[...] = x
    return out
