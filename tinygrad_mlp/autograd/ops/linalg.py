"""Linear algebra on square matrices, and on batches of them."""

from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.autograd.convert import as_tensor
from tinygrad_mlp.autograd.core.op import Op, Value
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.autograd.ops.table import implements

_SINGULAR = "The matrix is singular or nearly so. Add a small multiple of the identity."

solve_op = Op(
    "solve",
    np.linalg.solve,
    [lambda xp, g, out, a, b: -xp.solve(a.mT, g) @ out.mT, lambda xp, g, out, a, b: xp.solve(a.mT, g)],
    kind="matrices",
    hint=_SINGULAR,
)
inv_op = Op(
    "inv", np.linalg.inv, [lambda xp, g, out, a: -out.mT @ g @ out.mT], kind="matrices", hint=_SINGULAR
)
logabsdet = Op(
    "logabsdet",
    lambda a: np.linalg.slogdet(a).logabsdet,
    [lambda xp, g, out, a: g[..., None, None] * xp.inv(a).mT],
    kind="matrices",
    hint=_SINGULAR,
)
det_sign = Op("det_sign", lambda a: np.linalg.slogdet(a).sign, kind="matrices")


def _cholesky_rule(xp: Any, g: Value, L: Value, a: Value) -> Value:
    """With Φ the lower triangle, its diagonal halved: S = L⁻ᵀ Φ(Lᵀ g) L⁻¹, and the gradient is Φ(S + Sᵀ).

    NumPy reads only the lower triangle, so that is where the gradient lies.
    """
    n = L.shape[-1]
    phi = np.tri(n, dtype=L.dtype) - np.eye(n, dtype=L.dtype) / 2
    s = xp.solve(L.mT, xp.solve(L.mT, (L.mT @ g) * phi).mT)
    return (s + s.mT) * phi


cholesky_op = Op("cholesky", np.linalg.cholesky, [_cholesky_rule], kind="matrices", hint=_SINGULAR)


class Slogdet(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


@implements(np.linalg.solve)
def solve(a: Any, b: Any) -> Tensor:
    """The `x` with `a @ x = b`, for `a` of shape (..., n, n) and `b` of shape (n,) or (..., n, k)."""
    right = as_tensor(b)
    return solve_op(a, right[:, None])[..., 0] if right.ndim == 1 else solve_op(a, right)


@implements(np.linalg.inv)
def inv(a: Any) -> Tensor:
    """`a⁻¹`, for `a` of shape (..., n, n)."""
    return inv_op(a)


@implements(np.linalg.slogdet)
def slogdet(a: Any) -> Slogdet:
    """The sign of `det a`, and `log |det a|`."""
    return Slogdet(det_sign(a), logabsdet(a))


@implements(np.linalg.cholesky)
def cholesky(a: Any, *, upper: bool = False) -> Tensor:
    """The lower triangular `L` with `L Lᵀ = a`, or its transpose if `upper`."""
    return cholesky_op(as_tensor(a).mT).mT.copy() if upper else cholesky_op(a)
