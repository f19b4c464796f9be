"""Elementwise arithmetic and the elementary functions."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_mlp.autograd.convert import as_array, as_tensor
from tinygrad_mlp.autograd.core.op import POSITIVE, UNIT, Op, Value
from tinygrad_mlp.autograd.core.tensor import Tensor, apply
from tinygrad_mlp.autograd.errors import LOG_DOMAIN
from tinygrad_mlp.autograd.ops.odds import moved
from tinygrad_mlp.autograd.ops.table import implements

_ZERO_DIVISOR = "Keep the divisor away from 0, for example by adding a small epsilon."
_UNIT_DOMAIN = "Clip the input to just inside (-1, 1)."

subtract = Op(
    "subtract",
    np.subtract,
    [lambda xp, g, out, a, b: g, lambda xp, g, out, a, b: -g],
    keeps_zeros=True,
    doc="`a - b`, entry by entry.",
)
negative = Op(
    "negative", np.negative, [lambda xp, g, out, x: -g], keeps_zeros=True, doc="`-x`, entry by entry."
)
multiply = Op(
    "multiply",
    np.multiply,
    [lambda xp, g, out, a, b: g * b, lambda xp, g, out, a, b: g * a],
    doc="`a * b`, entry by entry.",
)
# -g a / b² would underflow or overflow in b² long before the answer does.
divide = Op(
    "divide",
    np.divide,
    [lambda xp, g, out, a, b: g / b, lambda xp, g, out, a, b: -g * out / b],
    domain=POSITIVE,
    hint=_ZERO_DIVISOR,
    doc="`a / b`, entry by entry.",
)
remainder = Op(
    "remainder",
    np.remainder,
    [lambda xp, g, out, a, b: g, lambda xp, g, out, a, b: -g * xp.floor_divide(a, b)],
    domain=POSITIVE,
    hint=_ZERO_DIVISOR,
)


def _power_by_base(xp: Any, g: Value, out: Value, a: Value, b: Value) -> Value:
    if type(b) is int or type(b) is float:
        return None if b == 0 else g * b * (a if b == 2 else a ** (b - 1))
    # At 0⁰ the slope is 0 · 0⁻¹. Lifting the exponent there makes it the 0 that it is.
    return g * b * a ** (b - 1.0 + ((a == 0) & (b == 0)))


power = Op(
    "power",
    np.power,
    [_power_by_base, lambda xp, g, out, a, b: g * out * xp.log(a + (a == 0))],
    domain=POSITIVE,
    hint="A fractional power needs a positive base, and a negative power a non-zero one.",
    doc="`aᵇ`, entry by entry.",
)
square = Op("square", np.square, [lambda xp, g, out, x: g * 2 * x], doc="`x²`, entry by entry.")
reciprocal = Op(
    "reciprocal",
    np.reciprocal,
    [lambda xp, g, out, x: -g * out * out],
    domain=POSITIVE,
    hint=_ZERO_DIVISOR,
    doc="`1 / x`, entry by entry.",
)
sqrt = Op(
    "sqrt",
    np.sqrt,
    [lambda xp, g, out, x: g / (2 * out)],
    domain=POSITIVE,
    hint="sqrt needs input of 0 or more, and its slope at 0 is infinite. Use sqrt(x + epsilon), or norm.",
    doc="`√x`, entry by entry.",
)
cbrt = Op("cbrt", np.cbrt, [lambda xp, g, out, x: g / (3 * out * out)], domain=POSITIVE)

exp = Op(
    "exp",
    np.exp,
    [lambda xp, g, out, x: g * out],
    hint="exp overflowed. Subtract the maximum first, or use softmax, logsumexp, sigmoid or softplus.",
    doc="`eˣ`, entry by entry.",
)
exp2 = Op("exp2", np.exp2, [lambda xp, g, out, x: g * out * math.log(2)])
expm1 = Op(
    "expm1", np.expm1, [lambda xp, g, out, x: g * xp.exp(x)], doc="`eˣ - 1`, entry by entry. Accurate near 0."
)
log2_op = Op(
    "log2",
    np.log2,
    [lambda xp, g, out, x: g / (x * math.log(2))],
    domain=POSITIVE,
    hint=LOG_DOMAIN,
)
log10_op = Op(
    "log10",
    np.log10,
    [lambda xp, g, out, x: g / (x * math.log(10))],
    domain=POSITIVE,
    hint=LOG_DOMAIN,
)
log1p_op = Op(
    "log1p",
    np.log1p,
    [lambda xp, g, out, x: g / (1 + x)],
    domain=UNIT,
    hint=LOG_DOMAIN,
)

sin = Op("sin", np.sin, [lambda xp, g, out, x: g * xp.cos(x)], doc="`sin x`, entry by entry.")
cos = Op("cos", np.cos, [lambda xp, g, out, x: -g * xp.sin(x)], doc="`cos x`, entry by entry.")
tan = Op(
    "tan",
    np.tan,
    [lambda xp, g, out, x: g * (1 + out * out)],
    domain=UNIT,
    doc="`sin x / cos x`, entry by entry.",
)
arcsin = Op(
    "arcsin",
    np.arcsin,
    [lambda xp, g, out, x: g / xp.sqrt((1 - x) * (1 + x))],
    domain=UNIT,
    hint=_UNIT_DOMAIN,
)
arccos = Op(
    "arccos",
    np.arccos,
    [lambda xp, g, out, x: -g / xp.sqrt((1 - x) * (1 + x))],
    domain=UNIT,
    hint=_UNIT_DOMAIN,
)
arctan = Op("arctan", np.arctan, [lambda xp, g, out, x: g / (1 + x * x)])
arctan2 = Op(
    "arctan2",
    np.arctan2,
    [
        lambda xp, g, out, y, x: g * (x / xp.hypot(x, y)) / xp.hypot(x, y),
        lambda xp, g, out, y, x: -g * (y / xp.hypot(x, y)) / xp.hypot(x, y),
    ],
    domain=POSITIVE,
)
sinh = Op("sinh", np.sinh, [lambda xp, g, out, x: g * xp.cosh(x)], doc="`(eˣ - e⁻ˣ) / 2`, entry by entry.")
cosh = Op("cosh", np.cosh, [lambda xp, g, out, x: g * xp.sinh(x)], doc="`(eˣ + e⁻ˣ) / 2`, entry by entry.")
tanh = Op(
    "tanh",
    np.tanh,
    [lambda xp, g, out, z: g * (1 - out * out)],
    doc="`(eᶻ - e⁻ᶻ) / (eᶻ + e⁻ᶻ)`, entry by entry.",
)
arcsinh = Op("arcsinh", np.arcsinh, [lambda xp, g, out, x: g / xp.hypot(x, 1)])
arccosh = Op(
    "arccosh", np.arccosh, [lambda xp, g, out, x: g / (xp.sqrt(x - 1) * xp.sqrt(x + 1))], domain=(1.2, 4.0)
)
arctanh = Op(
    "arctanh", np.arctanh, [lambda xp, g, out, x: g / ((1 - x) * (1 + x))], domain=UNIT, hint=_UNIT_DOMAIN
)


def _cast(x: Any, dtype: np.dtype[Any]) -> Any:
    return dtype.type(x) if type(x) in (int, float) else x.astype(dtype, copy=False)


# The walk casts every gradient to its input's dtype, which is all that a cast's rule would do.
astype_op = Op("astype", _cast, [lambda xp, g, out, x, dtype: g], keeps_zeros=True)
# Values never change, so only the layout calls for a real copy: it decides whether a reshape is a view.
copy_op = Op(
    "copy", lambda x: x if x.flags.c_contiguous else x.copy(), [lambda xp, g, out, x: g], keeps_zeros=True
)


@implements(np.astype)
def astype(x: Any, dtype: DTypeLike, copy: bool = True) -> Tensor:
    x, dtype = as_tensor(x), as_array(np.empty(0, dtype)).dtype
    if dtype == x.dtype and not copy:
        return x  # type: ignore[no-any-return]
    return apply(astype_op, x if dtype.kind == "f" else x.detach(), dtype=dtype)


@implements(np.copy)
def _array_copy(a: Tensor, order: str = "K") -> Tensor:
    return copy(a if a.ndim else a[...], order)  # unlike the method, this makes an array of a scalar


def copy(a: Any, order: str = "K") -> Tensor:
    x = as_tensor(a)
    if order == "F" or (order != "C" and x._read().flags.fnc):
        return moved(copy_op, x.T).T
    return moved(copy_op, x)


def positive(x: Any) -> Tensor:
    return copy(x if np.ndim(x) else x[()])


def deg2rad(x: Any) -> Tensor:
    return multiply(x, math.pi / 180)


def rad2deg(x: Any) -> Tensor:
    return multiply(x, 180 / math.pi)
