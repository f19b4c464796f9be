"""Tidies formulas as a person would: no `1 * x`, no `x.T.T`, no broadcast before a product."""

import functools
import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.core.op import REALS, Op, Shape, named
from tinygrad_mlp.graph import program
from tinygrad_mlp.graph.program import Var, ordered
from tinygrad_mlp.graph.simplify import Simplifier, like

_OVERFLOWING = ("exp", "exp2", "expm1", "sinh", "cosh", "solve", "inv", "logabsdet", "cholesky")
_SCALINGS = ("multiply", "divide", "negative")


def constant(value: Any) -> Var:
    return replace(program.constant(value), finite=bool(np.isfinite(value).all()))


def variable(like: Any) -> Var:
    return replace(constant(like), constant=None)


def reduction(op: Op, x: Var) -> Var:
    """`op` over all the entries of `x`."""
    return Var((), np.dtype(float), op, (x,), {"axis": tuple(range(len(x.shape))), "keepdims": False})


def simplified(roots: Collection[Var], pinned: Collection[Var], gradients: Collection[Var]) -> dict[Var, Var]:
    """Each formula's tidy form. The `pinned` ones have names, so others use them whole."""
    values = ordered(roots)
    tidier = Tidier(pinned, gradients, wary=any(e.kind in ("isnan", "isinf", "isfinite") for e in values))
    with np.errstate(all="ignore"):
        tidier.run(values)
    return tidier.new


def _spread(x: Var, shape: Shape) -> Var:
    if x.shape == shape:
        return x
    value = None if x.constant is None else np.broadcast_to(x.constant, shape)
    return replace(like(x, "broadcast_to", x, shape=shape), shape=shape, constant=value, name=None)


def _swap(ndim: int) -> Shape:
    return (*range(ndim - 2), ndim - 1, ndim - 2)


def _may_blow_up(e: Var) -> bool:
    """Whether finite inputs can give this op a NaN or an infinity."""
    if e.op is None or (e.kind == "exp" and e.args[0].kind == "log_softmax"):
        return False
    last = e.args[-1].constant
    if e.kind == "divide" and last is not None:
        return not np.all(last)
    if e.kind == "power" and last is not None:
        return bool(np.any((last < 0) | (last % 1 != 0)))
    return e.op.domain != REALS or e.kind in _OVERFLOWING


class Tidier(Simplifier):
    def __init__(self, named: Collection[Var], gradients: Collection[Var], wary: bool) -> None:
        super().__init__()
        self.wary = wary  # code that tests for NaN expects some in its arguments
        self.gradients: set[Var] = set()
        self._marks = (named, self.pinned), (gradients, self.gradients)

    def rewritten(self, old: Var) -> Var:
        new = super().rewritten(old)
        for marked, marks in self._marks:
            marks.update([new] if old in marked else [])
        return new

    def simplified(self, e: Var) -> Var:
        if e.constant is not None and not self._worth_showing(e):
            return self._folded(e)
        if e.op is None:
            e.finite &= not self.wary
            return e
        if e.op.kind == "opaque":
            return e
        if e.constant is None:
            e.finite = e.finite and all(map(self._tame, e.args)) and not _may_blow_up(e)
        if e.kind == "keep_zero" and self._tame(e.args[1]):
            return e.args[1]
        if e.op.kind == "elementwise" and e.kind != "checked":
            args = tuple(map(self._unspread, e.args))
            if args != e.args:
                shape = np.broadcast_shapes(*(arg.shape for arg in args))
                value = (
                    None if e.constant is None else e.op.forward(*(arg.constant for arg in args), **e.params)
                )
                return _spread(self.simplified(replace(e, args=args, shape=shape, constant=value)), e.shape)
        return super().simplified(e)

    def _tame(self, e: Var) -> bool:
        """Whether zero times `e` is zero. A gradient that is not finite is no use in any case."""
        return e.finite or e in self.gradients

    def _worth_showing(self, e: Var) -> bool:
        """Of work on constants, show `1 / 8` and `X.T`, but not the making of an index."""
        if e.op is None or e.op.kind == "opaque":
            return False
        if any(arg in self.pinned for arg in e.args):
            return True
        if all(self._unspread(arg).is_number for arg in e.args):
            return e.kind in (*_SCALINGS, "reshape", "broadcast_to") and e.finite and e.dtype == float
        return any(arg.shape and arg.dtype.kind == "f" for arg in e.args)

    def _folded(self, e: Var) -> Var:
        array = np.asarray(e.constant)
        if e.name is None and array.ndim and array.size and (array == array.flat[0]).all():
            return _spread(constant(array.flat[0]), e.shape)
        return _fraction(e.constant) or replace(e, op=None, args=(), params={})

    def _unspread(self, x: Var) -> Var:
        """`x` without the steps that broadcasting would take anyway."""
        while self.is_open(x, "broadcast_to") or (self.is_open(x, "reshape") and _only_prepends(x)):
            x = x.args[0]
        return x

    def _broadcast_to(self, e: Var, x: Var) -> Var:
        return _spread(self._unspread(x), e.shape)

    def _reshape(self, e: Var, x: Var) -> Var | None:
        return (
            _spread(self._unspread(x), e.shape) if self._unspread(x).shape == () else super()._reshape(e, x)
        )

    def _transpose(self, e: Var, x: Var) -> Var:
        e = super()._transpose(e, x)
        x = e.args[0] if self.is_open(e, "transpose") else e
        if x is not e and self.is_open(x, "matmul") and all(len(a.shape) == 2 for a in x.args):
            return like(e, "matmul", *map(self._flipped, reversed(x.args)))
        return e

    def _flipped(self, x: Var) -> Var:
        axes = _swap(len(x.shape))
        value = None if x.constant is None else x.constant.mT
        shape = tuple(x.shape[i] for i in axes)
        flipped = Var(shape, x.dtype, named("transpose"), (x,), {"axes": axes}, value, finite=self._tame(x))
        return self._transpose(flipped, x) if x.kind == "transpose" else flipped

    def _matmul(self, e: Var, a: Var, b: Var) -> Var:
        return like(e, e.kind, a, self._flipped(b) if e.params.get("transposed") else b)

    def _sparing_matmul(self, e: Var, a: Var, b: Var) -> Var:
        return self._matmul(replace(e, op=named("matmul")) if self._tame(a) and self._tame(b) else e, a, b)

    def _gate(self, e: Var, mask: Var, x: Var, *_: Var) -> Var:
        return like(e, "where", mask, x, constant(0))

    def _is_literal(self, e: Var) -> bool:
        return e.op is None and e.is_number and e not in self.pinned

    def _without_minus(self, e: Var, depth: int = 4) -> Var | None:
        """`-e`, if `e` is written with a minus in front."""
        if e.dtype != float or not depth:
            return None
        if self.is_open(e, "negative"):
            return e.args[0]
        if self._is_literal(e):
            return constant(-e.constant) if e.constant < 0 else None
        scaled = self.is_open(e, "multiply") or self.is_open(e, "divide")
        first = self._without_minus(e.args[0], depth - 1) if scaled else None
        return first and replace(
            e, args=(first, e.args[1]), constant=None if e.constant is None else -e.constant
        )

    def _negated(self, x: Var) -> Var:
        value = None if x.constant is None else -x.constant
        negated = Var(x.shape, x.dtype, named("negative"), (x,), {}, value, finite=self._tame(x))
        return self._negative(negated, x) or negated

    def _negative(self, e: Var, x: Var) -> Var | None:
        if self._is_literal(x):
            return constant(e.constant)
        scaled = self.is_open(x, "multiply") or self.is_open(x, "divide")
        if scaled and x.args[0].is_number and x.args[0].dtype == float and x not in self.gradients:
            return like(e, x.kind, self._negated(x.args[0]), x.args[1])
        return self._without_minus(x)

    def _add(self, e: Var, a: Var, b: Var) -> Var | None:
        if self.is_open(a, "multiply") and self.is_open(b, "multiply") and a.args[1] is b.args[1]:
            j, k = a.args[0], b.args[0]
            if self._is_literal(j) and self._is_literal(k) and j.dtype == float and j.equals(k.constant):
                return like(e, "multiply", constant(2 * j.constant), a.args[1])  # the two sides of W * W
        for kept, signed in ((a, b), (b, a)):
            if subtracted := self._without_minus(signed):
                return like(e, "subtract", kept, subtracted)
        return None

    def _divide(self, e: Var, a: Var, b: Var) -> Var | None:
        if self._is_literal(b) and a.dtype == e.dtype and b.constant < 0:
            return self.simplified(like(e, "divide", self._negated(a), constant(-float(b.constant))))
        return super()._divide(e, a, b)

    def _multiply(self, e: Var, a: Var, b: Var) -> Var | None:
        """`(-1 / m) * y` is `-y / m`."""
        for factor, y in ((a, b), (b, a)):
            divisors: list[Var] = []
            while self.is_open(factor, "divide") and len(divisors) < 2:
                factor, divisor = factor.args
                divisors.insert(0, divisor)
            if self._is_literal(y) and e.dtype == float:
                y = constant(float(y.constant))
            if self._is_literal(factor) and factor.constant in (1, -1) and y.dtype == e.dtype:
                return functools.reduce(_quotient, divisors, y if factor.constant == 1 else self._negated(y))
        return None


def _quotient(a: Var, b: Var) -> Var:
    value = None if a.constant is None or b.constant is None else a.constant / b.constant
    quotient = Var(np.broadcast_shapes(a.shape, b.shape), a.dtype, named("divide"), (a, b), {}, value)
    quotient.finite = a.finite and b.finite and not _may_blow_up(quotient)
    return quotient


def _fraction(value: Any) -> Var | None:
    """`-1 / 6` for the -0.16666666666666666 that Python made of it."""
    if type(value) is not float or len(repr(value)) < 12 or not 1e-9 < abs(value) < 1:
        return None
    fraction = _quotient(constant(math.copysign(1, value)), constant(round(1 / abs(value))))
    return fraction if fraction.constant == value else None


def _only_prepends(reshape: Var) -> bool:
    inner = reshape.args[0].shape
    return reshape.shape == (1,) * (len(reshape.shape) - len(inner)) + inner
