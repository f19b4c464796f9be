"""Tidies formulas as a person would: no `1 * x`, no `x.T.T`, no broadcast before a product."""

import functools
import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.op import REALS, Shape, named
from tinygrad_mlp.explain.expression import Expr, constant, ordered

_OVERFLOWING = ("exp", "exp2", "expm1", "sinh", "cosh", "solve", "inv", "logabsdet", "cholesky")
_SCALINGS = ("multiply", "divide", "negative")


def simplified(
    roots: Collection[Expr], pinned: Collection[Expr], gradients: Collection[Expr]
) -> dict[Expr, Expr]:
    """Each formula's tidy form. The `pinned` ones have names, so others use them whole."""
    exprs = ordered(roots)
    tidier = Tidier(wary=any(e.kind in ("isnan", "isinf", "isfinite") for e in exprs))
    new: dict[Expr, Expr] = {}
    for old in exprs:
        with np.errstate(all="ignore"):
            new[old] = tidy = tidier.tidy(replace(old, args=tuple(new[arg] for arg in old.args)))
        if old in pinned:
            tidier.pinned.add(tidy)
        if old in gradients:
            tidier.gradients.add(tidy)
    return new


def _like(e: Expr, op: str, *args: Expr, **params: Any) -> Expr:
    """Another way to write `e`."""
    return replace(e, op=named(op), args=args, params=params)


def _spread(x: Expr, shape: Shape) -> Expr:
    if x.shape == shape:
        return x
    value = None if x.value is None else np.broadcast_to(x.value, shape)
    return replace(_like(x, "broadcast_to", x, shape=shape), shape=shape, value=value, name=None)


def _swap(ndim: int) -> Shape:
    return (*range(ndim - 2), ndim - 1, ndim - 2)


def _may_blow_up(e: Expr) -> bool:
    """Whether finite inputs can give this op a NaN or an infinity."""
    if e.op is None or (e.kind == "exp" and e.args[0].kind == "log_softmax"):
        return False
    last = e.args[-1].value
    if e.kind == "divide" and last is not None:
        return not np.all(last)
    if e.kind == "power" and last is not None:
        return bool(np.any((last < 0) | (last % 1 != 0)))
    return e.op.domain != REALS or e.kind in _OVERFLOWING


class Tidier:
    """Rewrites one op whose operands are tidy already. `_x` holds the rewrites of op `x`."""

    def __init__(self, wary: bool) -> None:
        self.wary = wary  # code that tests for NaN expects some in its arguments
        self.pinned: set[Expr] = set()
        self.gradients: set[Expr] = set()

    def tidy(self, e: Expr) -> Expr:
        if e.value is not None and not self._worth_showing(e):
            return self._folded(e)
        if e.op is None:
            e.finite &= not self.wary
            return e
        if e.op.kind == "opaque":
            return e
        if e.value is None:
            e.finite = e.finite and all(map(self._tame, e.args)) and not _may_blow_up(e)
        if e.kind == "keep_zero" and self._tame(e.args[1]):
            return e.args[1]
        if e.op.kind == "elementwise" and e.kind != "checked":
            args = tuple(map(self._unspread, e.args))
            if args != e.args:
                shape = np.broadcast_shapes(*(arg.shape for arg in args))
                value = None if e.value is None else e.op.forward(*(arg.value for arg in args), **e.params)
                return _spread(self.tidy(replace(e, args=args, shape=shape, value=value)), e.shape)
        rewrite = getattr(self, f"_{e.kind}", None)
        return (rewrite(e, *e.args) if rewrite else None) or e

    def _is(self, e: Expr, kind: str) -> bool:
        return e.kind == kind and e not in self.pinned

    def _tame(self, e: Expr) -> bool:
        """Whether zero times `e` is zero. A gradient that is not finite is no use in any case."""
        return e.finite or e in self.gradients

    def _worth_showing(self, e: Expr) -> bool:
        """Of work on constants, show `1 / 8` and `X.T`, but not the making of an index."""
        if e.op is None or e.op.kind == "opaque":
            return False
        if any(arg in self.pinned for arg in e.args):
            return True
        if all(self._unspread(arg).is_number for arg in e.args):
            return e.kind in (*_SCALINGS, "reshape", "broadcast_to") and e.finite and e.dtype == float
        return any(arg.shape and arg.dtype.kind == "f" for arg in e.args)

    def _folded(self, e: Expr) -> Expr:
        array = np.asarray(e.value)
        if e.name is None and array.ndim and array.size and (array == array.flat[0]).all():
            return _spread(constant(array.flat[0]), e.shape)
        return _fraction(e.value) or replace(e, op=None, args=(), params={})

    def _unspread(self, x: Expr) -> Expr:
        """`x` without the steps that broadcasting would take anyway."""
        while self._is(x, "broadcast_to") or (self._is(x, "reshape") and _only_prepends(x)):
            x = x.args[0]
        return x

    def _copy(self, e: Expr, x: Expr) -> Expr:
        return x

    def _astype(self, e: Expr, x: Expr) -> Expr | None:
        return x if x.dtype == e.dtype else None

    def _broadcast_to(self, e: Expr, x: Expr) -> Expr:
        return _spread(self._unspread(x), e.shape)

    def _reshape(self, e: Expr, x: Expr) -> Expr:
        if self._unspread(x).shape == ():
            return _spread(self._unspread(x), e.shape)
        x = x.args[0] if self._is(x, "reshape") else x
        return x if x.shape == e.shape else _like(e, "reshape", x, shape=e.shape)

    def _sum(self, e: Expr, x: Expr) -> Expr | None:
        return x if x.shape == e.shape and x.dtype == e.dtype else None

    def _transpose(self, e: Expr, x: Expr) -> Expr:
        axes = e.params["axes"]
        if self._is(x, "transpose"):
            x, axes = x.args[0], tuple(x.params["axes"][i] for i in axes)
        if axes == tuple(range(len(axes))):
            return x
        if self._is(x, "matmul") and all(len(a.shape) == 2 for a in x.args):
            return _like(e, "matmul", *map(self._flipped, reversed(x.args)))
        return _like(e, "transpose", x, axes=axes)

    def _flipped(self, x: Expr) -> Expr:
        axes = _swap(len(x.shape))
        value = None if x.value is None else x.value.mT
        shape = tuple(x.shape[i] for i in axes)
        flipped = Expr(named("transpose"), (x,), {"axes": axes}, shape, x.dtype, value, self._tame(x))
        return self._transpose(flipped, x) if x.kind == "transpose" else flipped

    def _matmul(self, e: Expr, a: Expr, b: Expr) -> Expr:
        return _like(e, e.kind, a, self._flipped(b) if e.params.get("transposed") else b)

    def _sparing_matmul(self, e: Expr, a: Expr, b: Expr) -> Expr:
        return self._matmul(replace(e, op=named("matmul")) if self._tame(a) and self._tame(b) else e, a, b)

    def _gate(self, e: Expr, mask: Expr, x: Expr) -> Expr:
        return _like(e, "where", mask, x, constant(0))

    def _is_literal(self, e: Expr) -> bool:
        return e.op is None and e.is_number and e not in self.pinned

    def _without_minus(self, e: Expr, depth: int = 4) -> Expr | None:
        """`-e`, if `e` is written with a minus in front."""
        if e.dtype != float or not depth:
            return None
        if self._is(e, "negative"):
            return e.args[0]
        if self._is_literal(e):
            return constant(-e.value) if e.value < 0 else None
        scaled = self._is(e, "multiply") or self._is(e, "divide")
        first = self._without_minus(e.args[0], depth - 1) if scaled else None
        return first and replace(e, args=(first, e.args[1]), value=None if e.value is None else -e.value)

    def _negated(self, x: Expr) -> Expr:
        value = None if x.value is None else -x.value
        negated = Expr(named("negative"), (x,), {}, x.shape, x.dtype, value, self._tame(x))
        return self._negative(negated, x) or negated

    def _negative(self, e: Expr, x: Expr) -> Expr | None:
        if self._is_literal(x):
            return constant(e.value)
        scaled = self._is(x, "multiply") or self._is(x, "divide")
        if scaled and x.args[0].is_number and x.args[0].dtype == float and x not in self.gradients:
            return _like(e, x.kind, self._negated(x.args[0]), x.args[1])
        return self._without_minus(x)

    def _add(self, e: Expr, a: Expr, b: Expr) -> Expr | None:
        if self._is(a, "multiply") and self._is(b, "multiply") and a.args[1] is b.args[1]:
            j, k = a.args[0], b.args[0]
            if self._is_literal(j) and self._is_literal(k) and j.dtype == float and j.equals(k.value):
                return _like(e, "multiply", constant(2 * j.value), a.args[1])  # the two sides of W * W
        for kept, signed in ((a, b), (b, a)):
            if subtracted := self._without_minus(signed):
                return _like(e, "subtract", kept, subtracted)
        return None

    def _divide(self, e: Expr, a: Expr, b: Expr) -> Expr | None:
        if self._is_literal(b) and a.dtype == e.dtype:
            if b.value == 1:
                return a
            if b.value < 0:
                return self.tidy(_like(e, "divide", self._negated(a), constant(-float(b.value))))
        return None

    def _multiply(self, e: Expr, a: Expr, b: Expr) -> Expr | None:
        """`(-1 / m) * y` is `-y / m`."""
        for factor, y in ((a, b), (b, a)):
            divisors: list[Expr] = []
            while self._is(factor, "divide") and len(divisors) < 2:
                factor, divisor = factor.args
                divisors.insert(0, divisor)
            if self._is_literal(y) and e.dtype == float:
                y = constant(float(y.value))
            if self._is_literal(factor) and factor.value in (1, -1) and y.dtype == e.dtype:
                return functools.reduce(_quotient, divisors, y if factor.value == 1 else self._negated(y))
        return None


def _quotient(a: Expr, b: Expr) -> Expr:
    value = None if a.value is None or b.value is None else a.value / b.value
    quotient = Expr(named("divide"), (a, b), {}, np.broadcast_shapes(a.shape, b.shape), a.dtype, value)
    quotient.finite = a.finite and b.finite and not _may_blow_up(quotient)
    return quotient


def _fraction(value: Any) -> Expr | None:
    """`-1 / 6` for the -0.16666666666666666 that Python made of it."""
    if type(value) is not float or len(repr(value)) < 12 or not 1e-9 < abs(value) < 1:
        return None
    fraction = _quotient(constant(math.copysign(1, value)), constant(round(1 / abs(value))))
    return fraction if fraction.value == value else None


def _only_prepends(reshape: Expr) -> bool:
    inner = reshape.args[0].shape
    return reshape.shape == (1,) * (len(reshape.shape) - len(inner)) + inner
