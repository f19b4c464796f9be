"""Builds a program's values, simplifying each as it comes: constants fold, repeats merge, casts show."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.autograd import ops
from tinygrad_mlp.autograd.op import Op, Shape
from tinygrad_mlp.compiler.places import address
from tinygrad_mlp.compiler.program import Var

_RIGHT_IDENTITY = {"multiply": 1, "divide": 1, "power": 1, "subtract": 0}  # not add: -0.0 + 0 is 0.0


class Builder:
    def __init__(self) -> None:
        self.values: list[Var] = []
        self.one_hots: set[Var] = set()  # values whose rows are known to hold one 1, and zeros
        self._seen: dict[Any, Var] = {}

    def constant(self, value: Any) -> Var:
        array = np.asarray(value)
        if array.size and (not any(array.strides) or _uniform(array)):
            one = np.array(array.flat[0])
            key = array.shape, array.dtype, one.tobytes()
            array = np.lib.stride_tricks.as_strided(one, array.shape, (0,) * array.ndim)
        else:
            identity: Any = array.tobytes() if array.nbytes <= 4096 else (address(array), array.strides)
            key = array.shape, array.dtype, identity
        return self._seen.setdefault(key, Var(array.shape, array.dtype, constant=array))

    def emit(self, op: Op, args: Sequence[Var], params: Mapping[str, Any], shape: Shape, dtype: Any) -> Var:
        if op.kind != "opaque" and all(a.constant is not None for a in args):
            return self.constant(op.forward(*(a.constant for a in args), **params))
        out = Var(shape, np.dtype(dtype), op, tuple(args), params)
        simpler = self._rewritten(out)
        if simpler is not None:
            return simpler
        key = (op, *args, repr(params)) if op.kind != "opaque" else out
        if self._seen.setdefault(key, out) is out:
            self.values.append(out)
        return self._seen[key]

    def traced(self, op: Op, args: Sequence[Var], values: Sequence[Any], params: Any, out: Any) -> Var:
        """The value of an op that ran on `values`, in which a Python number adapts to the other dtypes."""
        if op.kind == "elementwise":
            args = [self.cast(a, t) for a, t in zip(args, _loop_dtypes(op, values, out.dtype), strict=True)]
        if op in (ops.matmul_op, ops.sparing_matmul):
            a, b = (self.cast(x, out.dtype) for x in args)
            return self.product(op, a, self.swap(b) if params.get("transposed") else b, out.shape)
        if op is ops.reshape_op:
            return self.reshape(args[0], out.shape)
        return self.emit(op, args, params, out.shape, out.dtype)

    def cast(self, x: Var, dtype: np.dtype[Any] | None) -> Var:
        return x if dtype is None else self.emit(ops.astype_op, [x], {"dtype": dtype}, x.shape, dtype)

    def reshape(self, x: Var, shape: Shape) -> Var:
        return self.emit(ops.reshape_op, [x], {"shape": shape}, shape, x.dtype)

    def transpose(self, x: Var, axes: Sequence[int]) -> Var:
        return self.emit(
            ops.transpose_op, [x], {"axes": tuple(axes)}, tuple(x.shape[i] for i in axes), x.dtype
        )

    def swap(self, x: Var) -> Var:
        n = len(x.shape)
        return self.transpose(x, (*range(n - 2), n - 1, n - 2))

    def product(self, op: Op, a: Var, b: Var, shape: Shape) -> Var:
        """A product of matrices, whatever vectors and axes of length 1 it came with."""
        a = self.reshape(a, (1, *a.shape)) if len(a.shape) == 1 else a
        b = self.reshape(b, (*b.shape, 1)) if len(b.shape) == 1 else b
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        if all(n == 1 for n in batch):
            a, b, batch = self.reshape(a, a.shape[-2:]), self.reshape(b, b.shape[-2:]), ()
        return self.reshape(self.emit(op, [a, b], {}, (*batch, a.shape[-2], b.shape[-1]), a.dtype), shape)

    def _rewritten(self, out: Var) -> Var | None:
        """A simpler value that is equal to `out` bit for bit, or to rounding where it says so."""
        assert out.op is not None
        if out.op.kind == "opaque":
            return None
        name, x, last = out.op.name, out.args[0], out.args[-1]

        def like(v: Var) -> bool:
            return v.shape == out.shape and v.dtype == out.dtype

        def again(op: Op, *args: Var) -> Var:
            return self.emit(op, args, {}, out.shape, out.dtype)

        if name in ("copy", "astype", "reshape", "broadcast_to") and like(x):
            return x
        if name == "reshape" and x.op is ops.reshape_op:
            return self.reshape(x.args[0], out.shape)
        if name == "transpose":
            axes = out.params["axes"]
            if x.op is ops.transpose_op:
                return self.transpose(x.args[0], [x.params["axes"][i] for i in axes])
            return x if list(axes) == sorted(axes) else None
        if name in ("sum", "max", "min") and x.size == out.size:
            return self.reshape(self.cast(x, out.dtype), out.shape)
        if name == "sum" and out.params["axis"] == (len(x.shape) - 1,) and (c := self._scale_of_one_hot(x)):
            return self.constant(np.broadcast_to(c.constant, out.shape))  # type: ignore[arg-type]
        if name == "subtract" and like(x) and (c := self._scale_of_one_hot(x)) and last.op is ops.multiply:
            factor = last.args[1].constant  # c Y - c P is the gradient of a cross-entropy
            if factor is not None and (factor == c.constant).all() and like(last.args[0]):
                return again(ops.multiply, again(ops.subtract, x.args[0], last.args[0]), c)  # to rounding
        if name in _RIGHT_IDENTITY and last.is_number(_RIGHT_IDENTITY[name]) and like(x):
            return x
        if name == "multiply" and x.is_number(1) and like(last):
            return last
        if name == "negative" and x.op is ops.negative:
            return x.args[0]
        if name == "square":
            return again(ops.multiply, x, x)
        if name == "power" and like(x):  # to rounding
            for exponent in (2, 3, 4):
                if last.is_number(exponent):
                    lower = self.constant(np.array(exponent - 1, x.dtype))
                    return again(ops.multiply, again(ops.power, x, lower), x)
            if last.is_number(0.5):
                return again(ops.sqrt, x)
            if last.is_number(-1):
                return again(ops.reciprocal, x)
        if name == "bitwise_or" and out.dtype == bool and x.is_number(1):
            return self.constant(np.broadcast_to(True, out.shape))
        if name in ("where", "gate") and x.is_number(1) and like(out.args[1]):
            return out.args[1]
        return None

    def _scale_of_one_hot(self, x: Var) -> Var | None:
        """`c`, if `x` is one-hot rows times one finite constant `c`."""
        if x.op is not ops.multiply or x.args[0] not in self.one_hots or x.args[1].shape:
            return None
        c = x.args[1]
        return c if c.constant is not None and np.isfinite(c.constant) and c.constant != 0 else None


def stays_zero(g: Var, share: Var) -> bool:
    """Whether `share` cannot be NaN where `g` is 0, so that `keep_zero(g, share)` has nothing to do."""
    if g.constant is not None and g.constant.all():
        return True
    while share.op in (ops.multiply, ops.divide, ops.negative) and share is not g:
        factors = [a.constant for a in share.args[1:]]
        if not all(c is not None and np.isfinite(c).all() and c.all() for c in factors):
            return False
        share = share.args[0]
    return share is g


def is_multiple(share: Var, g: Var) -> bool:
    """Whether `share` is `g` times something. Then a test of `g` alone does what `keep_zero` does."""
    while share is not g and share.op in (ops.multiply, ops.divide, ops.negative):
        share = share.args[0]
    return share is g


def _uniform(array: np.ndarray[Any, Any]) -> bool:
    first = array.flat[0]
    if first != array.flat[-1] or not (array == first).all():
        return False
    return bool(first != 0 or (np.signbit(array) == np.signbit(first)).all())


def _loop_dtypes(op: Op, values: Sequence[Any], out: np.dtype[Any]) -> Sequence[np.dtype[Any] | None]:
    """The dtype to which NumPy brings each input of an elementwise op; None leaves it as it is."""
    if op is ops.where_op or op is ops.gate:
        return None, *[out] * (len(values) - 1)
    if not isinstance(op.forward, np.ufunc):
        return [None] * len(values)
    given: Any = tuple(type(v) if type(v) in (int, float) else v.dtype for v in values)
    loop = _resolved(op.forward, given)
    # Comparisons accept a Python integer that the other side's dtype cannot hold.
    if any(type(v) is int and t.kind in "iu" and not np.iinfo(t).min <= v <= np.iinfo(t).max
           for v, t in zip(values, loop, strict=True)) or any(t.kind == "O" for t in loop):  # fmt: skip
        return [None] * len(values)
    return loop


@functools.cache
def _resolved(ufunc: np.ufunc, dtypes: tuple[Any, ...]) -> tuple[np.dtype[Any], ...]:
    return ufunc.resolve_dtypes((*dtypes, None))[:-1]
