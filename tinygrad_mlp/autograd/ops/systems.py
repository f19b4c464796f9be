"""Triangular systems and least squares."""

from typing import Any

import numpy as np

from tinygrad_mlp.autograd.convert import as_tensor
from tinygrad_mlp.autograd.core.errors import ShapeError
from tinygrad_mlp.autograd.core.op import Op, Value
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.autograd.errors import UnsupportedError, user_line
from tinygrad_mlp.autograd.ops.factors import largest_entry, matrices, noise, slack, symmetrised, undefined
from tinygrad_mlp.autograd.ops.selection import checked, where_op
from tinygrad_mlp.autograd.ops.spectra import spectrum
from tinygrad_mlp.autograd.ops.table import implements

_BLOCK = 48  # up to this side, a general solver costs less than splitting again


def _substitute(a: Any, b: Any, lower: bool) -> Any:
    """NumPy has no triangular solver. Its general one finds nothing to eliminate in an upper triangle."""
    n = a.shape[-1]
    if n <= _BLOCK:
        order = slice(None, None, -1 if lower else 1)
        return np.linalg.solve(np.triu(a[..., order, order]), b[..., order, :])[..., order, :]
    first, then = (slice(n // 2), slice(n // 2, n))[:: 1 if lower else -1]
    known = _substitute(a[..., first, first], b[..., first, :], lower)
    rest = _substitute(a[..., then, then], b[..., then, :] - a[..., then, first] @ known, lower)
    return np.concatenate([known, rest] if lower else [rest, known], -2)


def _by_right_side(xp: Any, g: Value, out: Value, a: Value, b: Value, lower: bool) -> Value:
    return xp.substitute(a.mT, g, lower=not lower)


def _by_triangle(xp: Any, g: Value, out: Value, a: Value, b: Value, lower: bool) -> Value:
    read = np.tri(a.shape[-1], dtype=bool)
    return xp.gate(read if lower else read.T, -_by_right_side(xp, g, out, a, b, lower) @ out.mT)


substitute = Op("substitute", _substitute, [_by_triangle, _by_right_side], kind="matrices")


def solve_triangular(
    a: Any, b: Any, trans: int | str = 0, lower: bool = False, unit_diagonal: bool = False,
    overwrite_b: bool = False, check_finite: bool = True,
) -> Tensor:  # fmt: skip
    """The `x` with `a @ x = b`, or `a.T @ x = b` if `trans`, from one triangle of `a`, as in `scipy.linalg`.

    `a` has shape (..., n, n), and `b` (n,) or (..., n, k). Nothing is overwritten, and a NaN passes through.

    >>> solve_triangular([[2.0, 0.0], [1.0, 1.0]], [2.0, 3.0], lower=True)
    Tensor([1., 2.])
    """
    x, right = matrices(a, square=True), as_tensor(b)
    if trans not in (0, 1, 2, "N", "T", "C"):
        raise ValueError(f"trans is 0 or 'N' for a, and 1 or 'T' for its transpose, not {trans!r}.")
    if right.shape[-2:][:1] != x.shape[-1:]:
        raise ShapeError(f"A system of shape {x.shape} does not fit a right side of shape {right.shape}.")
    if unit_diagonal:
        x = where_op(np.eye(x.shape[-1], dtype=bool), 1, x)
    if trans not in (0, "N"):
        x, lower = x.mT, not lower
    solution = substitute(x, right[:, None] if right.ndim == 1 else right, lower=bool(lower))
    return solution[..., 0] if right.ndim == 1 else solution


def cho_solve(
    c_and_lower: tuple[Any, bool], b: Any, overwrite_b: bool = False, check_finite: bool = True
) -> Tensor:
    """The `x` with `a @ x = b`, given `(c, lower)` for a Cholesky factor `c` of `a`, as in `scipy.linalg`.

    >>> cho_solve((np.linalg.cholesky([[4.0, 2.0], [2.0, 2.0]]), True), [6.0, 4.0])
    Tensor([1., 1.])
    """
    if not isinstance(c_and_lower, tuple | list) or len(c_and_lower) != 2 or np.ndim(c_and_lower[1]):
        raise TypeError("cho_solve takes a pair first: cho_solve((np.linalg.cholesky(a), True), b).")
    (c, lower), right = c_and_lower, as_tensor(b)
    halfway = solve_triangular(c, right[:, None] if right.ndim == 1 else right, int(not lower), lower)
    solution = solve_triangular(c, halfway, int(bool(lower)), lower)
    return solution[..., 0] if right.ndim == 1 else solution


def _truncated() -> np.linalg.LinAlgError:
    return undefined(
        "the cutoff of pinv or lstsq drops singular values that are not 0",
        "Leave rcond as it is, or truncate the factors of np.linalg.svd yourself.",
    )


def _pinv_rule(xp: Any, g: Value, p: Value, a: Value, rcond: float) -> Value:
    """Golub and Pereyra's, for a rank that stays as it is. It forms no matrix larger than the tall `a`."""
    kept = p @ a
    condition = largest_entry(xp, a) * largest_entry(xp, p) * a.shape[-2]
    allowed = slack(xp, a) + noise(xp, a) * condition
    g = xp.checked(g, ~(xp.absolute(a - a @ kept) > allowed), error=_truncated)
    by_columns, by_rows = g.mT @ (p @ p.mT), p.mT @ (p @ g.mT)
    return by_columns - a @ (p @ by_columns) + by_rows - by_rows @ kept - p.mT @ (g @ p.mT)


pinv_op = Op("pinv", np.linalg.pinv, [_pinv_rule], kind="matrices")


def _default_cutoff(a: Tensor) -> float:
    return max(a.shape[-2:]) * float(np.finfo(a.dtype).eps)


@implements(np.linalg.pinv)
def pinv(a: Any, rcond: float | None = None, hermitian: bool = False, *, rtol: Any = 1e-15) -> Tensor:
    x = symmetrised(matrices(a, square=True)) if hermitian else matrices(a)
    cutoff = float(rcond if rcond is not None else _default_cutoff(x) if rtol is None else rtol)
    if not x.size:
        return x.mT.copy()
    return pinv_op(x, rcond=cutoff) if x.shape[-2] >= x.shape[-1] else pinv_op(x.mT, rcond=cutoff).mT.copy()


def _rank_changed() -> UnsupportedError:
    return UnsupportedError(
        "Under jit, vmap or scan, lstsq needs independent columns: its residuals change shape otherwise."
        f"\n  {user_line()}\nWrite np.linalg.pinv(a) @ b."
    )


@implements(np.linalg.lstsq)
def lstsq(a: Any, b: Any, rcond: float | None = None) -> tuple[Tensor, Tensor, Any, Tensor]:
    x, right = matrices(a), as_tensor(b)
    if x.ndim != 2 or right.ndim not in (1, 2) or len(right) != len(x):
        raise np.linalg.LinAlgError(
            f"lstsq needs shapes (m, n) and (m,) or (m, k), not {x.shape} and {right.shape}."
        )
    dtype = np.float32 if x.dtype == right.dtype == np.float32 else np.float64
    x, right = x.astype(np.float64), right.astype(np.float64)  # as NumPy does
    cutoff = _default_cutoff(x) if rcond is None else rcond if 0 <= rcond < 1 else 2.0**-53
    solution, s = pinv(x, cutoff) @ right, spectrum(x)
    rank = np.sum(s > cutoff * s[:1], dtype=np.int32)
    residuals = np.square(right - x @ solution).sum(0).reshape(-1)
    if len(x) > x.shape[1] and isinstance(rank, Tensor):
        residuals = checked(residuals, rank == x.shape[1], error=_rank_changed)
    elif not len(x) > x.shape[1] == rank:
        residuals = residuals[:0]
    return solution.astype(dtype), residuals.astype(dtype), rank, s.astype(dtype)
