"""The five ops that make an MLP: matmul, add, sigmoid, softmax and log."""

from typing import Any

import numpy as np

from tinygrad_mlp.autograd import quick
from tinygrad_mlp.autograd.core.op import POSITIVE, Op, Shape, Value
from tinygrad_mlp.autograd.errors import ALL_MASKED, LOG_DOMAIN, matmul_mismatch
from tinygrad_mlp.autograd.ops.batching import along_axes, multiplying


def _by_left(xp: Any, g: Value, out: Value, a: Value, b: Value, transposed: bool = False) -> Value:
    """`g bᵀ`."""
    if b.ndim == 1:
        return xp.matmul(g[..., None], b[None]) if a.ndim > 1 else xp.multiply(g, b)
    return xp.matmul(g, b, transposed=not transposed)


def _by_right(xp: Any, g: Value, out: Value, a: Value, b: Value, transposed: bool = False) -> Value:
    """`aᵀ g`."""
    if b.ndim == 1:
        return xp.matmul(g, a) if a.ndim > 1 else xp.multiply(g, a)
    if a.ndim == 1:
        a, g = a[None], g[None]
    return xp.matmul(g.mT, a) if transposed else xp.matmul(a.mT, g)


# With `transposed`, the second operand is stored as its transpose: a layer's `x @ W.T` in one record.
matmul_op = Op(
    "matmul", quick.product, [_by_left, _by_right], kind="other", batch=multiplying, explain=matmul_mismatch
)

add = Op(
    "add",
    np.add,
    [lambda xp, g, out, a, b: g, lambda xp, g, out, a, b: g],
    keeps_zeros=True,
    doc="`a + b`, with NumPy's broadcasting.",
)

# σ(40) is already 1 in float64. NumPy takes these numbers quicker as arrays.
_CEILING_AND_ONE: dict[Any, Any] = {np.dtype(kind): (np.array(40, kind), np.array(1, kind)) for kind in "fd"}


def _sigmoid(z: Value) -> Value:
    ceiling, one = _CEILING_AND_ONE.get(getattr(z, "dtype", None), (40.0, 1.0))
    e = np.exp(np.minimum(z, ceiling))
    return e / (one + e)


sigmoid_op = Op("sigmoid", _sigmoid, [lambda xp, g, out, z: g * out * (1 - out)], composite=True)


def _softmax(z: Value, axis: Shape) -> Value:
    if (p := quick.small_softmax(z, axis)) is not None:
        return p
    e = np.exp(z - quick.largest(z, axis, True))
    return e / quick.total(e, axis, True)


# The rule is the Jacobian `diag(P) - P Pᵀ` times `g`, without forming it.
softmax_op = Op(
    "softmax",
    _softmax,
    [lambda xp, g, out, z, axis: out * (g - xp.sum(g * out, axis=axis, keepdims=True))],
    kind="other",
    composite=True,
    batch=along_axes,
    hint=ALL_MASKED,
)

log_op = Op("log", np.log, [lambda xp, g, out, x: g / x], domain=POSITIVE, hint=LOG_DOMAIN)
