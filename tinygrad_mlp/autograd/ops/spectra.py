"""Eigenvalues of symmetric matrices, singular values, and their vectors.

Where values repeat, their vectors are any basis of a subspace. A derivative is given if it does not depend on
that choice, and refused otherwise. The ops hold the values as a matrix of one row.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.autograd.core.op import Shape, Value
from tinygrad_mlp.autograd.core.runner import mode
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.autograd.ops.factors import (
    completed,
    factor_op,
    factors,
    largest_entry,
    matrices,
    noise,
    slack,
    symmetrised,
    undefined,
)
from tinygrad_mlp.autograd.ops.table import implements

Uses = Callable[[], Value] | None  # behind a selection, gives a matrix that is 0 at the entries left out


def _repeated_values() -> np.linalg.LinAlgError:
    return undefined(
        "it needs to tell apart repeated eigenvalues or singular values, or their vectors",
        "Start from a matrix whose values differ, or use a function that needs no factors: "
        "trace, slogdet, solve, pinv or expm.",
    )


def _zero_value() -> np.linalg.LinAlgError:
    return undefined(
        "it passes through a singular value of 0, which has a corner there, or through its vector",
        "Use only the leading values and vectors, or start from a matrix of full rank.",
    )


def _equal(xp: Any, values: Value) -> Value:
    """Which pairs of values are the same but for rounding."""
    return xp.absolute(values - values.mT) <= noise(xp, values)


def _inverse(xp: Any, x: Value, without: Value) -> Value:
    return xp.gate(~without, 1 / xp.where(without, 1, x))


def _even_handed(xp: Any, g: Value, values: Value) -> Value:
    """`g`, provided that equal values get equal gradients, as nearly as from a smooth function."""
    size = largest_entry(xp, values)
    apart = xp.absolute(values - values.mT) / (size + (size == 0))
    uneven = xp.absolute(g - g.mT) > slack(xp, g) + 100 * apart
    return xp.checked(g, ~(_equal(xp, values) & uneven), error=_repeated_values)


def _distinct(xp: Any, g: Value, values: Value, uses: Uses) -> Value:
    """`g`, provided that no vector of a repeated value is used.

    A gradient of 0 would prove nothing: `V log(w) Vᵀ` gives that where `w` is 1, and still needs the vectors.
    """
    repeated = _equal(xp, values) & ~np.eye(values.shape[-1], dtype=bool)
    if uses is not None and (isinstance(repeated, Tensor) or repeated.any()):
        repeated = repeated & (xp.sum(uses(), axis=(g.ndim - 2,), keepdims=True) != 0)
    return xp.checked(g, ~repeated, error=_repeated_values)


def _weighted(xp: Any, left: Value, g: Value, right: Value, uses: Uses) -> Value:
    """`left diag(g) rightᵀ`. The next derivative must see that it leaves out the vectors of unused values."""
    if uses is not None and mode.recording:
        used = uses() != 0
        left, right = xp.gate(used, left), xp.gate(used, right)
    return (left * g) @ right.mT


def _eigenvalue_rule(
    xp: Any, g: Value, w: Value, fixed: Value, a: Value, v: Value, uses: Uses = None
) -> Value:
    v = xp.eigenvectors(v, a, fixed)
    return _weighted(xp, v, _even_handed(xp, g, w), v, uses)


def _eigenvector_rule(
    xp: Any, g: Value, v: Value, fixed: Value, a: Value, w: Value, uses: Uses = None
) -> Value:
    w = xp.eigenvalues(w, a, fixed)
    turn = v.mT @ _distinct(xp, g, w, uses)
    share = v @ (turn * _inverse(xp, w - w.mT, _equal(xp, w))) @ v.mT
    return (share + share.mT) / 2


def _singular_value_rule(
    xp: Any, g: Value, s: Value, fixed: Value, a: Value, u: Value, v: Value, summed: bool, uses: Uses = None
) -> Value:
    """At a matrix of zeros the slope is 0, as that of any norm is."""
    g = xp.gate(s[..., :1] != 0, g)
    at_corner = (s <= noise(xp, s)) & (xp.absolute(g) > slack(xp, g))
    g = xp.checked(_even_handed(xp, g, s), ~at_corner, error=_zero_value)
    left = xp.singular_vectors(u, a, fixed, v, summed=summed)
    return _weighted(xp, left, g, xp.singular_vectors(v, a.mT, fixed, u, summed=summed), uses)


def _singular_vector_rule(
    xp: Any, g: Value, u: Value, fixed: Value, a: Value, s: Value, v: Value, summed: bool, uses: Uses = None
) -> Value:
    """For the left vectors. The right ones are the left ones of `aᵀ`.

    The gradient of the `summed` values is `U Vᵀ`, which is the same in any basis, so it may use them all.
    """
    right = xp.singular_vectors(v, a.mT, s, fixed, summed=False)
    s = xp.singular_values(s, a, fixed, v, summed=False)
    zero, tall = s <= noise(xp, s), u.shape[-2] > u.shape[-1]
    lost = zero & (xp.absolute(g) > slack(xp, g)) & tall
    g = xp.checked(g if summed else _distinct(xp, g, s, uses), ~(lost | (s[..., :1] == 0)), error=_zero_value)
    turn = u.mT @ g
    weights = _inverse(xp, s - s.mT, _equal(xp, s)) + _inverse(xp, s + s.mT, zero & zero.mT)
    share = u @ ((turn - turn.mT) * weights / 2)
    return (share + (g - u @ turn) * _inverse(xp, s, zero) if tall else share) @ right.mT


eigenvalues = factor_op("eigenvalues", _eigenvalue_rule)
eigenvectors = factor_op("eigenvectors", _eigenvector_rule)
singular_values = factor_op("singular_values", _singular_value_rule)
singular_vectors = factor_op("singular_vectors", _singular_vector_rule)


class Eigh(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class SVD(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


@implements(np.linalg.eigh)
def eigh(a: Any, UPLO: str = "L") -> Eigh:
    x = matrices(a, square=True)
    n = x.shape[-1]
    w, v = factors(x, [(1, n), (n, n)], by="eigh", UPLO=UPLO)
    if n:
        symmetric = symmetrised(x, UPLO)
        w, v = eigenvalues(w, symmetric, v), eigenvectors(v, symmetric, w)
    return Eigh(w[..., 0, :].copy(), v.copy())


@implements(np.linalg.eigvalsh)
def eigvalsh(a: Any, UPLO: str = "L") -> Tensor:
    return eigh(a, UPLO).eigenvalues


def _singular_factors(x: Tensor, full: bool) -> list[Tensor]:
    (m, n), k = x.shape[-2:], min(x.shape[-2:])
    shapes: list[Shape] = [(m, m), (1, k), (n, n)] if full else [(m, k), (1, k), (k, n)]
    return factors(x, shapes, by="svd", full_matrices=full)


def spectrum(a: Any, summed: bool = False) -> Tensor:
    """The singular values. If they are only to be `summed`, more derivatives exist where they repeat."""
    x = matrices(a)
    u, s, vh = _singular_factors(x, False)
    return (singular_values(s, x, u, vh.mT, summed=summed) if s.size else s)[..., 0, :].copy()


implements(np.linalg.svdvals)(lambda x: spectrum(x))


@implements(np.linalg.svd)
def svd(a: Any, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False) -> Any:
    x = symmetrised(matrices(a, square=True)) if hermitian else matrices(a)
    if not compute_uv:
        return spectrum(x)
    whole_u, s, whole_vh = _singular_factors(x, bool(full_matrices))
    if not s.size:
        return SVD(whole_u, s[..., 0, :], whole_vh)
    u, v = whole_u[..., : s.shape[-1]], whole_vh.mT[..., : s.shape[-1]]
    return SVD(
        completed(singular_vectors(u, x, s, v, summed=False), whole_u).copy(),
        singular_values(s, x, u, v, summed=False)[..., 0, :].copy(),
        completed(singular_vectors(v, x.mT, s, u, summed=False), whole_vh.mT).mT.copy(),
    )
