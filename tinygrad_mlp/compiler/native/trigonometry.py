"""The circular functions and their inverses on vectors, within 4 ulp over their whole range."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.compiler.native import libm
from tinygrad_mlp.compiler.native.elementary import economised, nearest_integer, polynomial
from tinygrad_mlp.compiler.native.ir import F32, F64, Value

_HALF_PI, _POINT = (
    0x1_921FB544_42D18469_898CC517_01B839A2_52049C11_14CF98E8,
    192,
)  # and the bits after its point
_TAN_EIGHTH = math.tan(math.pi / 8)


class _Format(NamedTuple):
    turn_bits: int  # angles of more quarter turns than these bits count go to the C library
    parts: int  # of π/2: enough for the angle that lies nearest to one of its multiples
    sin_terms: int
    cos_terms: int
    arctan_terms: int


_FORMATS = {F32: _Format(12, 5, 3, 4, 5), F64: _Format(20, 4, 6, 7, 11)}


@functools.cache
def _half_pi(dtype: np.dtype[Any]) -> list[float]:
    """π/2 in parts. All but the last are short enough that their product with a count of turns is exact."""
    form, rest, parts = _FORMATS[dtype], _HALF_PI, []
    for _ in range(form.parts - 1):
        unit = 1 << (rest.bit_length() - (np.finfo(dtype).nmant + 1 - form.turn_bits))
        parts.append(rest // unit * unit)
        rest %= unit
    return [math.ldexp(part, -_POINT) for part in (*parts, rest)]


def _even_series(square: Value, term: Callable[[int], float], terms: int, reach: float) -> Value:
    """Σ term(k) x²ᵏ from k = 1, for |x| ≤ `reach`, from the square of x."""
    coefficients = [0.0 if n % 2 else term(n // 2 + 1) for n in range(4 * terms)]
    return polynomial(square, economised(tuple(coefficients), 2 * terms, reach)[::2]) * square


def _circular(name: str, x: Value, pick: Callable[[Value, Value, Value], Value]) -> Value:
    """`pick(n, sin r, cos r)`, where x = n π/2 + r and |r| ≤ π/4."""
    form, r = _FORMATS[x.dtype], x
    turns, bits = nearest_integer(x, 2 / math.pi)
    for part in _half_pi(x.dtype):
        r = turns.fma(-part, r)
    square, reach = r * r, math.pi / 4
    tail = _even_series(square, lambda k: (-1) ** k / math.factorial(2 * k + 1), form.sin_terms, reach)
    sin = r.fma(tail, r).intrinsic("copysign", r)  # the sum would lose the sign of a zero
    cos = 1 + _even_series(square, lambda k: (-1) ** k / math.factorial(2 * k), form.cos_terms, reach)
    near, far = pick(bits, sin, cos), x.intrinsic("fabs") > 2.0**form.turn_bits
    return x.function.rarely(far.any(), lambda: far.select(libm.call(name, x), near), near)


def _sine(turns: Value, sin: Value, cos: Value) -> Value:
    size = (turns & 1).test("==", 0).select(sin, cos)
    sign: Value = (turns & 2) << (8 * size.dtype.itemsize - 2)
    return (size.bits_as(turns.dtype) ^ sign).bits_as(size.dtype)


def _tangent(turns: Value, sin: Value, cos: Value) -> Value:
    even = (turns & 1).test("==", 0)
    return even.select(sin, -cos) / even.select(cos, sin)


def sin(x: Value) -> Value:
    return _circular("sin", x, _sine)


def cos(x: Value) -> Value:
    return _circular("cos", x, lambda turns, *pair: _sine(turns + 1, *pair))


def tan(x: Value) -> Value:
    return _circular("tan", x, _tangent)


def arctan2(y: Value, x: Value) -> Value:
    height, width = y.intrinsic("fabs"), x.intrinsic("fabs")
    steep = height > width
    slope = steep.select(width, height) / steep.select(height, width)
    slope = height.test("==", width).select((height > 0).cast(x.dtype), slope)  # 0 / 0 and inf / inf
    # Past an eighth of a half turn, the angle is measured from the diagonal.
    high = slope > _TAN_EIGHTH
    t = high.select((slope - 1) / (slope + 1), slope)
    series = _even_series(
        t * t, lambda k: (-1) ** k / (2 * k + 1), _FORMATS[x.dtype].arctan_terms, _TAN_EIGHTH
    )
    angle = t.fma(series, t) + high.select(t.like(math.pi / 4), 0)
    angle = steep.select(math.pi / 2 - angle, angle)
    leftward = x.like(1).intrinsic("copysign", x) < 0
    return leftward.select(math.pi - angle, angle).intrinsic("copysign", y)


def arctan(x: Value) -> Value:
    return arctan2(x, x.like(1))


def _other_leg(x: Value) -> Value:
    return ((1 - x) * (1 + x)).intrinsic("sqrt")


def arcsin(x: Value) -> Value:
    return arctan2(x, _other_leg(x))


def arccos(x: Value) -> Value:
    return arctan2(_other_leg(x), x)
