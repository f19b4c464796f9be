"""The simplifier for programs that are to be run: constants fold, repeats merge, and every cast is an op."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tinygrad_mlp.autograd import ops
from tinygrad_mlp.autograd.array.eager import EAGER
from tinygrad_mlp.autograd.core.op import Op, Shape
from tinygrad_mlp.autograd.core.runner import switched
from tinygrad_mlp.autograd.transforms.loops import loop_op
from tinygrad_mlp.graph.body import Body
from tinygrad_mlp.graph.program import Program, Var
from tinygrad_mlp.graph.simplify import Simplifier
from tinygrad_mlp.graph.tracer import Tracer


class Canonical(Simplifier):
    """Collects the new ops in `values`. Its products are of matrices, and its elementwise ops do not cast."""

    def __init__(self) -> None:
        super().__init__()
        self.values: list[Var] = []
        self._seen: dict[Any, Var] = {}
        self._traces: dict[Any, tuple[list[Var], list[Var], Var]] = {}

    def program(self, program: Program) -> Program:
        with np.errstate(all="ignore"):
            self.run(program.values)
        return program.rewritten(self.of, self.values)

    def parts(self, e: Var) -> Callable[..., Any] | None:
        """A function on Tensors to put in the place of this op, if it is not to stay whole."""
        return None

    def of(self, old: Var) -> Var:
        if old not in self.new and old.constant is not None:
            self.new[old] = self.constant(old.constant)
        return super().of(old)

    def rewritten(self, old: Var) -> Var:
        op, args = old.op, [self.of(arg) for arg in old.args]
        assert op is not None
        if op is loop_op:
            return self.emit(op, args, {"loop": self._body(old.params["loop"], args)}, (), old.dtype)
        if (parts := self.parts(Var(old.shape, old.dtype, op, tuple(args), old.params))) is not None:
            return self.cast(self._expanded(parts, old, args), old.dtype)
        if op.kind == "elementwise":
            args = [self.cast(a, t) for a, t in zip(args, _loop_dtypes(op, old), strict=True)]
        if op in (ops.matmul_op, ops.sparing_matmul):
            a, b = (self.cast(x, old.dtype) for x in args)
            return self.product(op, a, self.swap(b) if old.params.get("transposed") else b, old.shape)
        return self.emit(op, args, old.params, old.shape, old.dtype)

    def _body(self, body: Body, operands: list[Var]) -> Body:
        inside = copy.copy(self)
        Canonical.__init__(inside)
        first: dict[Var, Var] = {}  # of the inputs that stand for each shared operand
        for var, given in zip(body.parts(body.inputs)[2], body.parts(operands)[2], strict=True):
            is_known = given.constant is not None
            inside.new[var] = inside.constant(given.constant) if is_known else first.setdefault(given, var)
        inside.run(body.values)
        return replace(body, values=inside.values, results=list(map(inside.of, body.results)), stops=set())

    def _expanded(self, parts: Callable[..., Any], old: Var, args: list[Var]) -> Var:
        """The ops that `parts` runs. Operands of like kind share one trace of it."""
        pairs = list(zip(old.args, args, strict=True))
        kinds = [(x.shape, x.dtype, x.weak, x.constant is not None and new) for x, new in pairs]
        key = (old.op, parts, repr(old.params), *kinds)
        if key not in self._traces:
            inputs = [Var(x.shape, x.dtype, constant=x.constant, weak=x.weak) for x in old.args]
            with switched(runner=EAGER, recording=False), Tracer() as tracer:
                result = parts(*(_example(tracer, x) for x in inputs), **old.params)
                self._traces[key] = inputs, tracer.values, tracer.var(result._read())
        inputs, values, var = self._traces[key]
        self.new.update(zip(inputs, args, strict=True))
        self.run(values)
        return self.of(var)

    def constant(self, value: Any) -> Var:
        array = np.asarray(value)
        if not array.ndim:
            key: Any = (), array.dtype, array.tobytes()
            array = array.copy()
        elif array.size and (not any(array.strides) or _uniform(array)):
            one = np.array(array.flat[0])
            key = array.shape, array.dtype, one.tobytes()
            array = np.lib.stride_tricks.as_strided(one, array.shape, (0,) * array.ndim)
        else:
            memory = array.__array_interface__["data"], array.strides
            key = array.shape, array.dtype, array.tobytes() if array.nbytes <= 4096 else memory
        return self._seen.setdefault(key, Var(array.shape, array.dtype, constant=array))

    def emit(self, op: Op, args: Sequence[Var], params: Mapping[str, Any], shape: Shape, dtype: Any) -> Var:
        """The value of `op` on values that are simple already."""
        if op.kind != "opaque" and all(a.constant is not None for a in args):
            return self.constant(op.forward(*(a.constant for a in args), **params))
        e = self.simplified(Var(shape, np.dtype(dtype), op, tuple(args), params))
        if e.op is None:
            return e
        key = e if e.op.kind == "opaque" else (e.op, *e.args, repr(e.params))
        if key not in self._seen:
            self._seen[key] = e
            self.values.append(e)
        return self._seen[key]

    def cast(self, x: Var, dtype: np.dtype[Any] | None) -> Var:
        if dtype is None or dtype == x.dtype:
            return x
        return self.emit(ops.astype_op, [x], {"dtype": dtype}, x.shape, dtype)

    def reshape(self, x: Var, shape: Shape) -> Var:
        return x if x.shape == shape else self.emit(ops.reshape_op, [x], {"shape": shape}, shape, x.dtype)

    def swap(self, x: Var) -> Var:
        axes = (*range(len(x.shape) - 2), len(x.shape) - 1, len(x.shape) - 2)
        return self.emit(ops.transpose_op, [x], {"axes": axes}, tuple(x.shape[i] for i in axes), x.dtype)

    def product(self, op: Op, a: Var, b: Var, shape: Shape) -> Var:
        """A product of matrices, whatever vectors and axes of length 1 it came with."""
        a = self.reshape(a, (1, *a.shape)) if len(a.shape) == 1 else a
        b = self.reshape(b, (*b.shape, 1)) if len(b.shape) == 1 else b
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        if all(n == 1 for n in batch):
            a, b, batch = self.reshape(a, a.shape[-2:]), self.reshape(b, b.shape[-2:]), ()
        return self.reshape(self.emit(op, [a, b], {}, (*batch, a.shape[-2], b.shape[-1]), a.dtype), shape)

    def _sum(self, e: Var, x: Var) -> Var | None:
        return self.reshape(self.cast(x, e.dtype), e.shape) if x.size == e.size else None

    _max = _min = _sum


def _example(tracer: Tracer, var: Var) -> Any:
    """An operand that means `var`. Only its shape and dtype count, unless it is a constant."""
    value = np.zeros(var.shape, var.dtype) if var.constant is None else var.constant
    if var.weak:
        value = np.asarray(value).item()
    return value if var.weak and var.constant is not None else tracer.xp.operand(tracer.bind(value, var))


def _uniform(array: np.ndarray[Any, Any]) -> bool:
    first = array.flat[0]
    if first != array.flat[-1] or not (array == first).all():
        return False
    return bool(first != 0 or (np.signbit(array) == np.signbit(first)).all())


def _loop_dtypes(op: Op, e: Var) -> Sequence[np.dtype[Any] | None]:
    """The dtype to which NumPy brings each input of an elementwise op; None leaves it as it is."""
    if op is ops.where_op or op is ops.gate:
        return None, *[e.dtype] * (len(e.args) - 1)
    if not isinstance(op.forward, np.ufunc):
        return [None] * len(e.args)
    loop = _resolved(
        op.forward, tuple((float if x.dtype == float else int) if x.weak else x.dtype for x in e.args)
    )
    # Comparisons accept a Python integer that the other side's dtype cannot hold.
    for x, t in zip(e.args, loop, strict=True):
        whole = type(x.constant) is int and t.kind in "iu"
        if t.kind == "O" or (whole and not np.iinfo(t).min <= x.constant <= np.iinfo(t).max):
            return [None] * len(e.args)
    return loop


@functools.cache
def _resolved(ufunc: np.ufunc, dtypes: tuple[Any, ...]) -> tuple[np.dtype[Any], ...]:
    return ufunc.resolve_dtypes((*dtypes, None))[:-1]
