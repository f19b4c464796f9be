"""Eigenvalues of symmetric matrices, singular values, and their vectors.

Where values repeat, their vectors are any basis of a subspace. A derivative is given if it does not depend on
that choice, and refused otherwise. The ops hold the values as a matrix of one row.
"""

from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.autograd.core.op import Value
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.autograd.ops.factors import (
    completed,
    factor_op,
    factors,
    largest_entry,
    matrices,
    noise,
    slack,
    undefined,
)
from tinygrad_mlp.autograd.ops.selection import where_op
from tinygrad_mlp.autograd.ops.table import implements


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
    apart = xp.absolute(values - values.mT) * 100
    uneven = (xp.absolute(g - g.mT) - slack(xp, g)) * largest_entry(xp, values) > apart
    uneven = uneven | ((apart == 0) & (xp.absolute(g - g.mT) > slack(xp, g)))
    return xp.checked(g, ~(_equal(xp, values) & uneven), error=_repeated_values)


def _unmixed(xp: Any, g: Value, vectors: Value, values: Value) -> Value:
    """`g`, provided that it does not turn the vectors of equal values toward each other."""
    if values.shape[-1] == 1:
        return g
    equal, others = _equal(xp, values), ~np.eye(values.shape[-1], dtype=bool)
    mixes = equal & others & (xp.absolute(vectors.mT @ g) > slack(xp, g))
    # If all are equal, even a gradient of 0 proves nothing: think of `V log(w) Vᵀ` at the identity.
    return xp.checked(g, ~(mixes | equal[..., :1, -1:]), error=_repeated_values)


def _eigenvalue_rule(xp: Any, g: Value, w: Value, fixed: Value, a: Value, v: Value) -> Value:
    v = xp.eigenvectors(v, a, fixed)
    return (v * _even_handed(xp, g, w)) @ v.mT


def _eigenvector_rule(xp: Any, g: Value, v: Value, fixed: Value, a: Value, w: Value) -> Value:
    w = xp.eigenvalues(w, a, fixed)
    share = v @ ((v.mT @ _unmixed(xp, g, v, w)) * _inverse(xp, w - w.mT, _equal(xp, w))) @ v.mT
    return (share + share.mT) / 2


def _singular_value_rule(
    xp: Any, g: Value, s: Value, fixed: Value, a: Value, u: Value, v: Value, summed: bool
) -> Value:
    """At a matrix of zeros the slope is 0, as that of any norm is."""
    g = xp.gate(s[..., :1] != 0, g)
    at_corner = (s <= noise(xp, s)) & (xp.absolute(g) > slack(xp, g))
    g = xp.checked(_even_handed(xp, g, s), ~at_corner, error=_zero_value)
    left = xp.singular_vectors(u, a, fixed, v, summed=summed)
    return (left * g) @ xp.singular_vectors(v, a.mT, fixed, u, summed=summed).mT


def _singular_vector_rule(
    xp: Any, g: Value, u: Value, fixed: Value, a: Value, s: Value, v: Value, summed: bool
) -> Value:
    """For the left vectors. The right ones are the left ones of `aᵀ`.

    The gradient of the `summed` values is `U Vᵀ`, which is the same in any basis, so it needs no check.
    """
    s, v = (
        xp.singular_values(s, a, fixed, v, summed=False),
        xp.singular_vectors(v, a.mT, s, fixed, summed=summed),
    )
    zero, tall = s <= noise(xp, s), u.shape[-2] > u.shape[-1]
    g = g if summed else _unmixed(xp, g, u, s)
    lost = zero & (xp.absolute(g) > slack(xp, g)) & tall
    g = xp.checked(g, ~(lost | (s[..., :1] == 0)), error=_zero_value)
    turn = u.mT @ g
    weights = _inverse(xp, s - s.mT, _equal(xp, s)) + _inverse(xp, s + s.mT, zero & zero.mT)
    share = u @ ((turn - turn.mT) * weights / 2)
    return (share + (g - u @ turn) * _inverse(xp, s, zero) if tall else share) @ v.mT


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
    """NumPy reads one triangle, so that is where the gradient lies."""
    x = matrices(a, square=True)
    n = x.shape[-1]
    w, v = factors(x, [(1, n), (n, n)], by="eigh", UPLO=UPLO)
    if n:
        lower = np.tri(n, dtype=bool)
        symmetric = where_op(lower if UPLO.upper() == "L" else lower.T, x, x.mT)
        w, v = eigenvalues(w, symmetric, v), eigenvectors(v, symmetric, w)
    return Eigh(w[..., 0, :].copy(), v.copy())


@implements(np.linalg.eigvalsh)
def eigvalsh(a: Any, UPLO: str = "L") -> Tensor:
    return eigh(a, UPLO).eigenvalues


def _singular_factors(x: Tensor, full: bool) -> list[Tensor]:
    (m, n), k = x.shape[-2:], min(x.shape[-2:])
    shapes = [(m, m), (1, k), (n, n)] if full else [(m, k), (1, k), (k, n)]
    return factors(x, list(shapes), by="svd", full_matrices=full)


def spectrum(a: Any, summed: bool = False) -> Tensor:
    """The singular values. If they are only to be `summed`, more derivatives exist where they repeat."""
    x = matrices(a)
    u, s, vh = _singular_factors(x, False)
    return (singular_values(s, x, u, vh.mT, summed=summed) if s.size else s)[..., 0, :].copy()


implements(np.linalg.svdvals)(lambda x: spectrum(x))


@implements(np.linalg.svd)
def svd(a: Any, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    if not compute_uv:
        return spectrum(a)
    x = matrices(a)
    whole_u, s, whole_vh = _singular_factors(x, bool(full_matrices))
    if not s.size:
        return SVD(whole_u, s[..., 0, :], whole_vh)
    u, v = whole_u[..., : s.shape[-1]], whole_vh.mT[..., : s.shape[-1]]
    return SVD(
        completed(singular_vectors(u, x, s, v, summed=False), whole_u).copy(),
        singular_values(s, x, u, v, summed=False)[..., 0, :].copy(),
        completed(singular_vectors(v, x.mT, s, u, summed=False), whole_vh.mT).mT.copy(),
    )
