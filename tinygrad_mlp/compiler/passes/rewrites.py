"""The simplifier for a back end: which ops it takes whole, and cheaper forms that are equal to rounding."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_mlp.autograd import ops, quick
from tinygrad_mlp.autograd.core.op import Op, named
from tinygrad_mlp.compiler.passes.axes import is_narrow
from tinygrad_mlp.graph.canonical import Canonical
from tinygrad_mlp.graph.program import Var
from tinygrad_mlp.graph.simplify import can_stand_for, like

_SCALINGS = (ops.multiply, ops.divide, ops.negative)
_HIGHEST_POWER = 16  # each factor may add a rounding error
_LONGEST_RULE = 8  # in ops; looking further back would take time with the length of the program


class Rewrites(Canonical):
    def __init__(self, native: bool) -> None:
        super().__init__()
        self._native = native
        self._one_hots: set[Var] = set()  # values whose rows are known to hold one 1, and zeros

    def parts(self, e: Var) -> Callable[..., Any] | None:
        op: Any = e.op
        if op is ops.keep_zero and e.args[1].shape == e.shape and _stays_zero(*e.args):
            return _as_it_is
        if op is ops.keep_zero and self._native and _is_multiple(e.args[1], e.args[0]):
            return _zero_with_g
        if op in _POSITIONS and self._native and e.args[0].size:
            return _POSITIONS[op]
        if op is ops.power and self._native and _is_plain_power(e, *e.args):
            return _raising_to(float(e.args[1].constant))
        is_softmax = op in (ops.softmax_op, ops.log_softmax_op) and e.params["axis"] == (1,)
        if (
            is_softmax
            and not self._native
            and not is_narrow(e.shape)
            and quick.adder(e.shape, e.dtype, (1,)) is not None
        ):
            return None  # NumPy is slow to find the largest of each row, which the forward can mostly skip
        return op.expand if op.expand and self._native else op.forward if op.composite else None

    def rewritten(self, old: Var) -> Var:
        new = super().rewritten(old)
        if old.op is ops.one_hot:
            self._one_hots.add(new)
        return new

    def _again(self, e: Var, op: Op, *args: Var) -> Var:
        return self.emit(op, args, {}, e.shape, e.dtype)

    def _sum(self, e: Var, x: Var) -> Var | None:
        """Each row of one-hot rows times a finite number adds up to that number."""
        if x.op is ops.multiply and x.args[0] in self._one_hots and e.params["axis"] == (len(x.shape) - 1,):
            factor = x.args[1]
            if factor.is_number and np.isfinite(factor.constant) and factor.constant != 0:
                return self.constant(np.broadcast_to(factor.constant, e.shape))
        return super()._sum(e, x)

    def _subtract(self, e: Var, a: Var, b: Var) -> Var | None:
        """`x c - y c` is `(x - y) c`. With only 0 and 1 in `x`, that difference cannot overflow."""
        if a.op is b.op is ops.multiply and a.args[0] in self._one_hots and can_stand_for(a.args[0], e):
            c = a.args[1]
            if c.is_number and 0 < abs(c.constant) <= 1 and b.args[1].equals(c.constant):
                return self._again(e, ops.multiply, self._again(e, ops.subtract, a.args[0], b.args[0]), c)
        return super()._subtract(e, a, b)

    def _solve(self, e: Var, a: Var, b: Var) -> Var | None:
        """A Cholesky factor needs no factorising."""
        last = len(a.shape) - 1
        turned = a.op is ops.transpose_op and a.params["axes"][-2:] == (last, last - 1)
        if (a.args[0] if turned else a).kind != "cholesky":
            return None
        return like(e, "substitute", a, b, lower=not turned)

    def _square(self, e: Var, x: Var) -> Var:
        return self._again(e, ops.multiply, x, x)

    def _power(self, e: Var, a: Var, b: Var) -> Var | None:
        if e.dtype.kind == "i" and b.constant is None and b.op is not ops.checked:
            # NumPy raises on a negative power of an integer, and that must come before any store.
            ok = self.emit(named("greater_equal"), [b, self.constant(b.dtype.type(0))], {}, b.shape, bool)
            return like(
                e, "power", a, self.emit(ops.checked, [b, ok], {"error": ValueError}, b.shape, b.dtype)
            )
        if not can_stand_for(a, e):
            return None
        for exponent in (2, 3, 4):
            if b.equals(exponent):
                lower = self._again(e, ops.power, a, self.constant(np.array(exponent - 1, a.dtype)))
                return self._again(e, ops.multiply, lower, a)
        if b.equals(0.5) or b.equals(-1):
            return self._again(e, ops.sqrt if b.equals(0.5) else ops.reciprocal, a)
        return super()._power(e, a, b)

    def _bitwise_or(self, e: Var, a: Var, b: Var) -> Var | None:
        return self.constant(np.broadcast_to(True, e.shape)) if e.dtype == bool and a.equals(1) else None


def _position(extreme: Callable[..., Any], x: Any, axis: int | None, keepdims: bool = False) -> Any:
    """`argmax` or `argmin` as two reductions: the first place that holds the extreme, or a NaN."""
    axes = range(x.ndim) if axis is None else [axis % x.ndim] if x.ndim else []
    shape = [n if i in axes else 1 for i, n in enumerate(x.shape)]
    numbers = np.arange(np.prod(shape, dtype=int), dtype=np.min_scalar_type(-x.size - 1)).reshape(shape)
    found = (x == extreme(x, tuple(axes), keepdims=True)) | (x != x)
    return np.min(np.where(found, numbers, numbers.size), tuple(axes), keepdims=keepdims)


_POSITIONS = {
    named("argmax"): functools.partial(_position, np.max),
    named("argmin"): functools.partial(_position, np.min),
}


def _is_plain_power(e: Var, x: Var, exponent: Var) -> bool:
    """Whether a few products and a root give it, and `Rewrites._power` has no shorter way."""
    if e.dtype.kind != "f" or not can_stand_for(x, e) or x.weak or not exponent.is_number:
        return False
    n = float(exponent.constant)
    return abs(n) <= _HIGHEST_POWER and (2 * n).is_integer() and n not in (-1, 0, 0.5, 1, 2, 3, 4)


@functools.cache
def _raising_to(exponent: float) -> Callable[..., Any]:
    whole, half = divmod(abs(exponent), 1)

    def power(x: Any, _: Any) -> Any:
        factors = []
        if half:  # unlike sqrt, power takes -0 and -inf for positive
            x = np.where((x < 0) & (x > -np.inf), x, abs(x))
            factors.append(np.sqrt(x) if exponent > 0 else 1 / np.sqrt(x))
        x = x if exponent > 0 else 1 / x
        for bit in reversed(f"{int(whole):b}"):
            factors += [x] * int(bit)
            x = x * x
        return functools.reduce(operator.mul, factors)

    return power


def _as_it_is(g: Any, share: Any) -> Any:
    return share


def _zero_with_g(g: Any, share: Any) -> Any:
    return np.where(g == 0, 0, share)


def _stays_zero(g: Var, share: Var) -> bool:
    """Whether `share` cannot be NaN where `g` is 0, so that `keep_zero(g, share)` has nothing to do."""
    if g.constant is not None and g.constant.all():
        return True
    for _ in range(_LONGEST_RULE):
        if share is g or share.op not in _SCALINGS:
            break
        factors = [a.constant for a in share.args[1:]]
        if not all(c is not None and np.isfinite(c).all() and c.all() for c in factors):
            return False
        share = share.args[0]
    return share is g


def _is_multiple(share: Var, g: Var) -> bool:
    """Whether `share` is `g` times something. Then a test of `g` alone does what `keep_zero` does."""
    for _ in range(_LONGEST_RULE):
        if share is g or share.op not in _SCALINGS:
            break
        share = share.args[0]
    return share is g
