"""Activation functions, in forms that neither overflow nor warn."""

import math
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.convert import as_tensor
from tinygrad_mlp.autograd.core.op import Op, Value
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.autograd.ops.arithmetic import expm1, multiply
from tinygrad_mlp.autograd.ops.primitives import sigmoid_op
from tinygrad_mlp.autograd.ops.selection import where_op
from tinygrad_mlp.autograd.quick import positive_part

relu = Op(
    "relu",
    positive_part,
    [lambda xp, g, out, z: xp.gate(out > 0, g)],
    selects=True,
    keeps_zeros=True,
    composite=True,
    doc="`max(z, 0)`, with slope 0 at 0.",
)
softplus = Op(
    "softplus",
    lambda z: np.maximum(z, 0.0) + np.log1p(np.exp(-1.0 * np.abs(z))),  # a plain minus would wrap uint8
    [lambda xp, g, out, z: g * xp.sigmoid(z)],
    composite=True,
    doc="`log(1 + exp(z))`, without overflow.",
)


def _is_finite_number(x: Value) -> bool:
    return type(x) in (int, float) and math.isfinite(x)


def _weight(xp: Any, a: Value, b: Value) -> Value:
    """exp(a) / (exp(a) + exp(b)); a half where both are the same infinity."""
    if _is_finite_number(a) or _is_finite_number(b):
        return xp.sigmoid(a - b)
    return xp.sigmoid(xp.gate((a != b) | xp.isfinite(a), a - b))


logaddexp = Op(
    "logaddexp",
    np.logaddexp,
    [lambda xp, g, out, a, b: g * _weight(xp, a, b), lambda xp, g, out, a, b: g * _weight(xp, b, a)],
    doc="`log(eᵃ + eᵇ)`, entry by entry. It does not overflow.",
)

# exp(x²) erfc(x) / t as a polynomial in 2t - 1, with t = 1 / (1 + x/4), highest power first:
# Chebyshev fits on 0 ≤ x ≤ 28 (mpmath.chebyfit), with errors below 9e-8 and 8e-18.
_ERFC_32 = (
    -0.0001716642344331813, 0.001394923957060481, 0.006870572576996642, 0.019147814129298463,
    0.04338282522816522, 0.08270429769492263, 0.13523334832827985, 0.19330278802629494,
    0.2441362789573135, 0.27399890446567626,
)  # fmt: skip
_ERFC_64 = (
    8.067829460360013e-10, -3.7259917892483226e-09, -2.5740993736038563e-09, 3.184635173762259e-08,
    2.166866699985898e-08, -2.130569977339063e-07, -3.578543304308493e-07, 1.1748155194913865e-06,
    4.71592064316985e-06, -9.09342023654446e-07, -4.420336948109079e-05, -0.00011376302125718655,
    7.023973952789697e-05, 0.001528013889375186, 0.006592513333278706, 0.019095378729629117,
    0.04350273431005013, 0.0827128969693933, 0.135213457828308, 0.19330217556631132,
    0.2441371822702205, 0.27399891525012277,
)  # fmt: skip


def _normal_cdf(z: Value) -> Value:
    x = np.minimum(np.abs(z), 39.5)
    t = 1.0 / (1.0 + x * (0.25 / math.sqrt(2)))
    u = 2.0 * t - 1.0
    series, *rest = _ERFC_32 if x.dtype == np.float32 else _ERFC_64
    for coefficient in rest:
        series = series * u + coefficient
    tail = 0.5 * t * series * np.exp(-0.5 * x * x)
    cdf = np.where(z < 0, tail, 1.0 - tail)
    return cdf if cdf.ndim else cdf[()]


normal_cdf = Op(
    "normal_cdf",
    _normal_cdf,
    [lambda xp, g, out, z: g * xp.exp(-0.5 * z * z) * (1 / math.sqrt(2 * math.pi))],
    composite=True,
    doc="Φ(z), the standard normal distribution function.",
)


def leaky_relu(z: Any, negative_slope: float = 0.01) -> Tensor:
    """`z` where it is positive, else `negative_slope * z`."""
    z = as_tensor(z)
    return where_op(z > 0, z, z * negative_slope)


def elu(z: Any, alpha: float = 1.0) -> Tensor:
    """`z` where it is positive, else `alpha * (exp(z) - 1)`."""
    z = as_tensor(z)
    positive = z > 0
    return where_op(positive, z, alpha * expm1(where_op(positive, 0.0, z)))


def gelu(z: Any) -> Tensor:
    """`z Φ(z)`, the exact form."""
    return multiply(z, normal_cdf(z))


def silu(z: Any) -> Tensor:
    """`z σ(z)`."""
    return multiply(z, sigmoid_op(z))
