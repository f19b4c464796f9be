"""Quicker spellings of NumPy calls that are slow on the arrays of a small network.

Each equals the plain call to rounding, and is the plain call for a Tensor, so the compiler sees that one.
"""

from typing import Any

import numpy as np

# NumPy reduces a matrix row by row, at a fixed cost a row, which BLAS does not have.
_LONGEST_SUM = 1024
_ONES = {np.dtype(kind): np.ones(_LONGEST_SUM, kind) for kind in "fd"}
_SMALL_PRODUCT = 4096  # above this, `dot` loses more by clearing its result than it saves in the call

# A tape is freed all at once, and glibc would hand its pages back, to fault them in again at the next step.
# Having seen one large block freed, it keeps up to twice that much. The block itself is never touched.
np.empty(24 << 20, np.uint8)


def total(x: Any, axis: tuple[int, ...], keepdims: Any) -> Any:
    if type(x) is np.ndarray and x.ndim == 2 and len(axis) == 1:
        n, ones = x.shape[axis[0]], _ONES.get(x.dtype)
        if ones is not None and n <= _LONGEST_SUM:
            if axis[0]:
                return x.dot(ones[:n, None] if keepdims else ones[:n])
            return (ones[None, :n] if keepdims else ones[:n]).dot(x)
    return np.add.reduce(x, axis=axis, keepdims=keepdims)


def largest(x: Any, axis: tuple[int, ...], keepdims: Any) -> Any:
    if type(x) is np.ndarray and axis == (1,) and x.ndim == 2 and x.shape[1] <= 16 < len(x):
        top = np.maximum.reduce(x.T.copy())
        return top[:, None] if keepdims else top
    return np.maximum.reduce(x, axis=axis, keepdims=keepdims)


def positive_part(x: Any) -> Any:
    if type(x) is np.ndarray and x.size > 256 and x.dtype in _ONES and x.flags.c_contiguous:
        zeros = np.zeros(x.shape, x.dtype)  # against a scalar, `maximum` takes one entry at a time
        return np.maximum(x, zeros, out=zeros)
    return np.maximum(x, 0)


def product(a: Any, b: Any, transposed: bool = False) -> Any:
    if transposed:
        b = b.mT
    matrices = type(a) is type(b) is np.ndarray and a.ndim == b.ndim == 2
    if matrices and len(b) > 1 and a.size + b.size < _SMALL_PRODUCT:  # `dot` takes a lone 0 times NaN as 0
        return a.dot(b)
    return np.matmul(a, b)


def broadcast_copy(x: Any, shape: tuple[int, ...]) -> Any:
    """Filling an array is quicker than np.broadcast_to, and so are the ops that read it."""
    out = np.empty(shape, x.dtype)
    out[...] = x
    return out
