"""exp, log, tanh and their kin on vectors, within 4 ulp, with NaN, infinities and subnormals right."""

import functools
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


_FORMATS = {F32: _Format(I32, 23, 127, (-104, 89), 5, 4), F64: _Format(I64, 52, 1023, (-746, 710), 10, 10)}


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Even and odd powers apart, which halves the chain of dependent operations."""

    def horner(y: Value, terms: Sequence[float]) -> Value:
        total = y.like(terms[-1])
        for coefficient in terms[-2::-1]:
            total = total.fma(y, coefficient)
        return total

    square = x * x
    return horner(square, coefficients[1::2]).fma(x, horner(square, coefficients[::2]))


@functools.cache
def economised(series: tuple[float, ...], terms: int, reach: float) -> list[float]:
    """A shorter power series for |x| ≤ `reach`. Each term past `terms` is folded into the lower ones, by
    taking away the multiple of a Chebyshev polynomial that cancels it."""
    size, left = len(series), np.array(series)
    chebyshev = [np.eye(size)[0], np.eye(size)[1] / reach]
    while len(chebyshev) < size:
        chebyshev.append(np.roll(chebyshev[-1], 1) * 2 / reach - chebyshev[-2])
    for k in reversed(range(terms, size)):
        left -= left[k] / chebyshev[k][k] * chebyshev[k]
    return left[:terms].tolist()  # type: ignore[no-any-return]


def nearest_integer(x: Value, factor: float, offset: int = 0) -> tuple[Value, Value]:
    """The whole number n nearest to `x * factor`, and an integer that ends in the bits of n + offset."""
    form = _FORMATS[x.dtype]
    rounder = 1.5 * 2.0**form.mantissa + offset  # adding it leaves the nearest integer in the low bits
    shifted = x.fma(factor, rounder)
    return shifted - rounder, shifted.bits_as(form.integer)


def _reduced(x: Value, offset: int, rate: int = 1, flattens: bool = False) -> tuple[Value, Value]:
    """With rate x = n ln 2 + r and |r| ≤ ln 2 / 2: an integer that ends in the bits of n + offset, and
    (exp(r) - 1) / rate."""
    n, bits = nearest_integer(x, rate / math.log(2), offset)
    # The error of ln 2 in one part grows with n, which does not show in a function that flattens out.
    r = n.fma(-math.log(2) / rate, x) if flattens else n.fma(-_LN2_LOW / rate, n.fma(-_LN2_HIGH / rate, x))
    terms = _FORMATS[x.dtype].exp_terms
    tail = economised(tuple(1 / math.factorial(k + 2) for k in range(terms + 2)), terms, math.log(2) / 2)
    return bits, polynomial(r, [c * rate ** (k + 1) for k, c in enumerate(tail)]).fma(r * r, r)


def _with_exponent(bits: Value, dtype: np.dtype[Any]) -> Value:
    """2ⁿ, from an integer that ends in the bits of n + bias."""
    power: Value = bits << _FORMATS[dtype].mantissa
    return power.bits_as(dtype)


def exp(x: Value) -> Value:
    form = _FORMATS[x.dtype]
    bits, rest = _reduced(x.at_least(form.exp_range[0]).at_most(form.exp_range[1]), 2 * form.bias)
    # 2ⁿ in two factors, as it may not fit in one where the result is subnormal or nearly overflows.
    half = bits >> 1
    first = _with_exponent(half, x.dtype)
    return rest.fma(first, first) * _with_exponent(bits - half, x.dtype)


def expm1(x: Value) -> Value:
    form = _FORMATS[x.dtype]
    bits, rest = _reduced(x.at_least(-40).at_most(form.exp_range[1]), form.bias - 1)
    half = _with_exponent(bits, x.dtype)
    return x.test("==", 0).select(x, half.test("==", 0.5).select(rest, rest.fma(half, half - 0.5) * 2))


def tanh(x: Value) -> Value:
    bits, rest = _reduced(x.intrinsic("fabs").at_most(20), _FORMATS[x.dtype].bias, rate=2, flattens=True)
    scale = _with_exponent(bits, x.dtype)
    grown = rest.fma(scale, scale.fma(0.5, -0.5))  # (exp(2|x|) - 1) / 2
    size: Value = grown / (grown + 1)
    return size.intrinsic("copysign", x)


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
    tail = polynomial(z, [2 / (2 * k + 1) for k in range(1, form.log_terms + 1)]).fma(z, -f)
    result = exponent.fma(_LN2_HIGH, s.fma(tail, exponent * _LN2_LOW) + f)
    unusual = x.test("==", 0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, unusual)


def log1p(x: Value) -> Value:
    u = x + 1
    lost = ((u > 0) & (u < math.inf)).select((x - (u - 1)) / u, 0)  # what rounding 1 + x dropped
    return u.test("==", 1).select(x, log(u) + lost)


def logaddexp(a: Value, b: Value) -> Value:
    gap = a.test("==", b).select(0, (a - b).intrinsic("fabs"))  # equal infinities have no difference
    return a.at_least(b) + log1p(exp(-gap))
