"""exp, log, tanh and their kin on vectors, within 4 ulp, with NaN, infinities and subnormals right."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.compiler.native.ir import F32, F64, I32, I64, Value

# ln 2 in two parts. The first has few enough digits that its product with any exponent is exact.
_LN2_HIGH = 0.693145751953125
_LN2_LOW = 1.4286068203094173e-06


class _Format(NamedTuple):
    integer: np.dtype[Any]
    mantissa: int
    bias: int
    exp_range: tuple[float, float]  # outside it, exp is 0 or inf
    exp_terms: int
    log_terms: int


_FORMATS = {F32: _Format(I32, 23, 127, (-104, 89), 7, 4), F64: _Format(I64, 52, 1023, (-746, 710), 13, 10)}


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Even and odd powers apart, which halves the chain of dependent operations."""

    def horner(y: Value, terms: Sequence[float]) -> Value:
        total = y.like(terms[-1])
        for coefficient in terms[-2::-1]:
            total = total.fma(y, coefficient)
        return total

    square = x * x
    return horner(square, coefficients[1::2]).fma(x, horner(square, coefficients[::2]))


def _reduced(x: Value) -> tuple[Value, Value]:
    """With x = n ln 2 + r and |r| ≤ ln 2 / 2: the integer n, and exp(r) - 1 from its Taylor series."""
    form = _FORMATS[x.dtype]
    rounder = x.like(1.5 * 2.0**form.mantissa)  # adding it leaves the nearest integer in the low bits
    shifted = x.fma(1 / math.log(2), rounder)
    n = shifted - rounder
    r = n.fma(-_LN2_LOW, n.fma(-_LN2_HIGH, x))
    series = _polynomial(r, [1 / math.factorial(k) for k in range(2, form.exp_terms + 1)])
    return shifted.bits_as(form.integer) - rounder.bits_as(form.integer), series.fma(r * r, r)


def _two_to(n: Value, dtype: np.dtype[Any]) -> Value:
    form = _FORMATS[dtype]
    power: Value = (n + form.bias) << form.mantissa
    return power.bits_as(dtype)


def exp(x: Value) -> Value:
    low, high = _FORMATS[x.dtype].exp_range
    n, rest = _reduced(x.at_least(low).at_most(high))
    # 2ⁿ in two factors, as it may not fit in one where the result is subnormal or nearly overflows.
    half = n >> 1
    first = _two_to(half, x.dtype)
    return rest.fma(first, first) * _two_to(n - half, x.dtype)


def expm1(x: Value) -> Value:
    n, rest = _reduced(x.at_least(-40).at_most(_FORMATS[x.dtype].exp_range[1]))
    half = _two_to(n - 1, x.dtype)
    return x.test("==", 0).select(x, n.test("==", 0).select(rest, rest.fma(half, half - 0.5) * 2))


def tanh(x: Value) -> Value:
    form, size = _FORMATS[x.dtype], x.intrinsic("fabs").at_most(20)
    # As in `_reduced`, for 2|x| and with everything halved. The error of ln 2 in one part grows with n,
    # but far more slowly than tanh flattens. The low bits of `shifted` are the exponent of 2ⁿ.
    rounder = 1.5 * 2.0**form.mantissa + form.bias
    shifted = size.fma(2 / math.log(2), rounder)
    r = (shifted - rounder).fma(-math.log(2) / 2, size)
    series = _polynomial(r, [2 ** (k - 1) / math.factorial(k) for k in range(2, form.exp_terms + 1)])
    scale = (shifted.bits_as(form.integer) << form.mantissa).bits_as(x.dtype)
    grown = series.fma(r * r, r).fma(scale, scale.fma(0.5, -0.5))  # (exp(2|x|) - 1) / 2
    result: Value = grown / (grown + 1)
    return result.intrinsic("copysign", x)


def log(x: Value) -> Value:
    form = _FORMATS[x.dtype]
    subnormal = x < np.finfo(x.dtype).tiny
    bits = subnormal.select(x * 2.0**form.mantissa, x).bits_as(form.integer)
    # x = 2ᵉ (1 + f), with 1 + f between √½ and √2.
    e = (bits - x.like(math.sqrt(0.5)).bits_as(form.integer)) >> form.mantissa
    f = (bits - (e << form.mantissa)).bits_as(x.dtype) - 1
    exponent = subnormal.select(e - form.mantissa, e).cast(I32).cast(x.dtype)
    # log(1 + f) = 2 atanh(s) with s = f / (2 + f), and 2s = f - s f keeps the leading term exact.
    s = f / (f + 2)
    z = s * s
    tail = _polynomial(z, [2 / (2 * k + 1) for k in range(1, form.log_terms + 1)]).fma(z, -f)
    result = exponent.fma(_LN2_HIGH, s.fma(tail, exponent * _LN2_LOW) + f)
    unusual = x.test("==", 0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, unusual)


def log1p(x: Value) -> Value:
    u = x + 1
    lost = ((u > 0) & (u < math.inf)).select((x - (u - 1)) / u, 0)  # what rounding 1 + x dropped
    return u.test("==", 1).select(x, log(u) + lost)
