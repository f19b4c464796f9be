"""The matrix exponential, by scaling and squaring."""

import math
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.core.op import Op, Value
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.autograd.ops.factors import largest_entry, matrices

# The numerator of the Padé approximant of degree 13 to exp, which is exact in float64 out to `_REACH`.
_PADE = [math.comb(13, k) / math.perm(26, k) for k in range(14)]
_REACH = 4.25


def _halvings(a: Any) -> Any:
    """How often to halve each matrix. The norms of its powers ask for fewer than its own, and lose less."""
    unit = np.maximum(np.abs(a).max((-2, -1), keepdims=True), 1)
    square = (a / unit) @ (a / unit)
    fourth = square @ square
    roots = [
        np.linalg.matrix_norm(x, ord=1, keepdims=True) ** (1 / k)
        for x, k in [(fourth, 4), (fourth @ square, 6)]
    ]
    return np.maximum(np.frexp(np.maximum(*roots) * unit / _REACH)[1], 0)


def _expm(a: Any) -> Any:
    """SciPy's would do, but its BLAS is a second one, whose threads fight with NumPy's at every call."""
    finite = np.isfinite(a).all((-2, -1), keepdims=True)
    x = np.where(finite, a, 0).astype(np.float64)
    halvings, eye = _halvings(x), np.eye(a.shape[-1])
    x = np.ldexp(x, -halvings)
    square, even, odd = x @ x, _PADE[12] * eye, _PADE[13] * eye
    for k in range(10, -1, -2):
        even, odd = even @ square + _PADE[k] * eye, odd @ square + _PADE[k + 1] * eye
    odd = odd @ x
    power = np.linalg.solve(even - odd, even + odd)
    for done in range(halvings.max(initial=0)):
        due = (halvings > done)[..., 0, 0]
        power[due] = power[due] @ power[due]
    return np.where(finite, power, np.nan).astype(a.dtype)


def _expm_rule(xp: Any, g: Value, out: Value, a: Value) -> Value:
    """The upper right block of the exponential of `[[aᵀ, g], [0, aᵀ]]`. A large `g` would cost it digits."""
    n, size = a.shape[-1], largest_entry(xp, g)
    unit = xp.exp2(xp.floor(xp.log2(xp.where(size > 0, size, 1))))  # a constant, as floor has no gradient
    join = {"axis": a.ndim - 1, "ends": (0, n, 2 * n)}
    top, bottom = (
        xp.concatenate(a.mT, g / unit, **join),
        xp.concatenate(np.zeros(a.shape, a.dtype), a.mT, **join),
    )
    return xp.expm(xp.concatenate(top, bottom, **join | {"axis": a.ndim - 2}))[..., :n, n:] * unit


expm_op = Op("expm", _expm, [_expm_rule], kind="matrices")


def expm(A: Any) -> Tensor:
    """The matrix exponential `I + A + A²/2 + ...`, for `A` of shape (..., n, n).

    >>> expm([[0.0, 1.0], [0.0, 0.0]])
    Tensor([[1., 1.],
            [0., 1.]])
    """
    x = matrices(A, square=True)
    return expm_op(x) if x.size else x.copy()
