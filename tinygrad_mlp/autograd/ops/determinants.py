"""The determinant. It is a polynomial, so its derivatives of every order exist at singular matrices too."""

import contextlib
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.core.op import Op, Value
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.autograd.ops.table import implements


def _products_of_others(s: Any) -> Any:
    """For each entry of a row, the product of the others, found without dividing."""
    ones = np.ones_like(s[..., :1])
    before = np.cumprod(np.concatenate([ones, s[..., :-1]], -1), -1)
    after = np.cumprod(np.concatenate([ones, s[..., :0:-1]], -1), -1)
    return before * after[..., ::-1]


def _diagonalised(a: Any) -> tuple[Any, Any, Any, Any, Any]:
    """`a = 2 ** units * (u diag(s) vt)`, and what turns the cofactors of `u diag(s) vt` into those of `a`.

    The units keep small rows and columns accurate beside large ones.
    """
    finite = np.isfinite(a).all((-2, -1), keepdims=True)
    a = np.where(finite, a, 0).astype(np.float64)
    rows = np.frexp(np.abs(a).max(-1, keepdims=True))[1]
    columns = np.frexp(np.abs(np.ldexp(a, -rows)).max(-2, keepdims=True))[1]
    u, s, vt = np.linalg.svd(np.ldexp(a, -rows - columns))
    sign = np.where(finite, np.sign(np.linalg.det(u @ vt))[..., None, None], np.nan)
    volume = (rows + columns.mT).sum(-2, keepdims=True)
    return rows + columns, u, s, vt, np.ldexp(sign, volume - rows - columns)


def _cofactors(a: Any) -> Any:
    with contextlib.suppress(np.linalg.LinAlgError):
        determinant = np.linalg.det(a)[..., None, None]
        by_inverse = determinant * np.linalg.inv(a).mT
        if (np.abs(determinant) >= np.finfo(a.dtype).tiny).all() and np.isfinite(by_inverse).all():
            return by_inverse
    _, u, s, vt, back = _diagonalised(a)
    return ((u * _products_of_others(s)[..., None, :]) @ vt * back).astype(a.dtype)


def _cofactor_slopes(a: Any, e: Any) -> Any:
    """The derivative of the cofactors along `e`. For a diagonal matrix, it leaves out two factors."""
    if not a.size:
        return a * e
    units, u, s, vt, back = _diagonalised(a)
    eye = np.eye(a.shape[-1])
    pairs = _products_of_others(np.where(eye, 1, s[..., None, :])) * (1 - eye)
    turned = u.mT @ np.ldexp(e, -units) @ vt.mT
    slopes = eye * (pairs @ np.diagonal(turned, 0, -2, -1)[..., None]) - pairs * turned.mT
    return (u @ slopes @ vt * back).astype(np.result_type(a, e))


def _third_derivative(xp: Any, g: Value, out: Value, a: Value, e: Value) -> Value:
    """A determinant is linear in each row, so its slope along `g` is a sum with each row replaced."""
    replaced = np.eye(a.shape[-1], dtype=bool)[:, :, None]
    a, e, g = (x[..., None, :, :] for x in (a, e, g))
    slopes = xp.cofactor_slopes(xp.where(replaced, g, a), xp.gate(~replaced, e))
    return xp.sum(xp.gate(~replaced, slopes), axis=(slopes.ndim - 3,), keepdims=False)


det_op = Op(
    "det", np.linalg.det, [lambda xp, g, out, a: g[..., None, None] * xp.cofactors(a)], kind="matrices"
)
cofactors = Op("cofactors", _cofactors, [lambda xp, g, out, a: xp.cofactor_slopes(a, g)], kind="matrices")
cofactor_slopes = Op(
    "cofactor_slopes",
    _cofactor_slopes,
    [_third_derivative, lambda xp, g, out, a, e: xp.cofactor_slopes(a, g)],
    kind="matrices",
)


@implements(np.linalg.det)
def det(a: Any) -> Tensor:
    """The determinant of `a`, of shape (..., n, n). Its gradient is the matrix of cofactors."""
    return det_op(a)
