"""Watches a function run on real values, and writes down its ops. The engine calls these methods.

Tape values never change, so an array's identity says which value of the program it is. Tensors that existed
before the trace become slots, which the program reads and writes at every call; the trace's own writes to
them are taken back at its end.
"""

import sys
import weakref
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from tinygrad_mlp.autograd import ops, quick, writes
from tinygrad_mlp.autograd.convert import snapshot
from tinygrad_mlp.autograd.errors import TraceError, user_line
from tinygrad_mlp.autograd.mode import switched
from tinygrad_mlp.autograd.namespace import TENSORS
from tinygrad_mlp.autograd.op import Op
from tinygrad_mlp.autograd.tape import Node, walk
from tinygrad_mlp.autograd.tensor import Tensor, as_tensor, wrap
from tinygrad_mlp.compiler.program import Var
from tinygrad_mlp.compiler.simplify import Builder, is_multiple, stays_zero
from tinygrad_mlp.compiler.standin import StandIn, stand_in

_CONSTANTS = "captured arrays are constants"
_SOFTMAXES = (ops.softmax_op, ops.log_softmax_op)
_LOOKING = "Choose with np.where(condition, a, b), or return the value and look at it outside the function."
_INTO_ARRAYS = (
    "Build arrays with np.stack, add with `total = total + x`, fill np.zeros_like(x), "
    "and pass in as arguments the arrays that you index or update."
)


class Restart(BaseException):
    """Abandon this trace, call `prepare`, and trace again. No `except Exception` of the user's stops it."""

    def __init__(self, prepare: Callable[[], object]) -> None:
        self.prepare = prepare


class RunEagerly(BaseException):
    """The call is right only as eager code: it extends an outer tape, say, or takes a DataFrame."""


@dataclass
class Slot:
    """A Tensor from outside, or the proxy for an argument, as it was when the trace met it."""

    tensor: Tensor
    value: Any
    var: Var
    before: tuple[Any, ...]
    written_at: str = ""
    reads_grad: bool = False
    grad_var: Var | None = None


class Trace:
    def __init__(self, native: bool, pinned: set[Any]) -> None:
        self.builder = Builder()
        self.slots: dict[int, Slot] = {}
        self.grads: dict[int, tuple[Tensor, Tensor | None]] = {}
        self.proxied: set[int] = set()  # Tensor arguments, which the function sees only through proxies
        self.from_floats: dict[Var, set[str]] = {}  # values that depend on nothing but these float arguments
        self.objection: BaseException | None = None  # stands even if the function catches it
        self.released = False  # whether a backward pass has let its tape go
        self.hook: Any = None  # the profile hook of the watch, while that may be taken off for a moment
        self.find_live: Callable[[Any], Any] = lambda array: None  # see `captured`
        self.native = native
        self._live: set[Var] = set()  # those arrays, and views of them
        self._pinned = pinned
        self._known: dict[int, tuple[Any, Var]] = {}

    def bind(self, value: Any, var: Var) -> Any:
        """A new object with this value, which from now on means `var`."""
        if isinstance(value, np.ndarray):
            value = value.view()
        elif isinstance(value, np.bool):  # there are only two of these
            value = np.asarray(value)
        else:
            value = type(value)(np.asarray(value))
        # An array is forgotten when it goes, so tracing takes no more memory than an eager call.
        key, known = id(value), self._known
        held = weakref.ref(value, lambda _: known.pop(key)) if isinstance(value, np.ndarray) else value
        known[key] = held, var
        return value

    def input(self, value: Any) -> tuple[Any, Var]:
        var = Var(np.shape(value), np.result_type(value))
        return self.bind(value, var if var.size else self.builder.constant(value)), var

    def var(self, value: Any) -> Var:
        known = self._known.get(id(value))
        return self.builder.constant(value) if known is None else known[1]

    def adopt(self, value: Any) -> Any:
        """A constant, or a value that the trace has made already."""
        return value if id(value) in self._known else self.bind(value, self.builder.constant(value))

    def capture(self, array: Any) -> Any:
        """A user's array, safe from later writes: a constant, unless it can be read in place at each call."""
        live = None if _CONSTANTS in self._pinned else self.find_live(array)
        if live is None:
            return self.adopt(snapshot(array))
        same = (array.shape, array.strides) == (live.memory.shape, live.memory.strides)
        var = live.var if same else self.builder.transpose(live.var, range(array.ndim)[::-1])
        self._live.add(var)
        return self.bind(snapshot(array), var)

    def as_array(self, value: Any) -> Any:
        return self.bind(np.asarray(value), self.var(value))

    def as_float(self, x: Tensor) -> Tensor:
        value = x._read()
        return stand_in(self.bind(float(value), self.builder.cast(self.var(value), np.dtype(float))))

    def stand_in(self, value: Any, array: bool = False) -> Tensor:
        return stand_in(self.as_array(value) if array else value)

    def number(self, value: Any) -> Any:
        return stand_in(value) if id(value) in self._known else value

    def record(self, op: Op, values: Sequence[Any], params: Mapping[str, Any], out: Any) -> Any:
        if self.hook is None or sys.getprofile() is not self.hook:
            return self._record(op, values, params, out)
        sys.setprofile(None)  # only our own code runs here, and being watched would double its time
        try:
            return self._record(op, values, params, out)
        finally:
            sys.setprofile(self.hook)

    def _record(self, op: Op, values: Sequence[Any], params: Mapping[str, Any], out: Any) -> Any:
        args = [self.var(value) for value in values]
        parts = op.expand if op.expand and self.native else op.forward if op.composite else None
        if (
            not self.native
            and op in _SOFTMAXES
            and quick.row_adder(out.shape, out.dtype, params["axis"], False) is not None
        ):
            parts = None  # the NumPy back end has quicker calls for the whole
        if op.kind != "opaque" and (not out.size or all(arg.constant is not None for arg in args)):
            var = self.builder.constant(out)
        elif op is ops.keep_zero and args[1].shape == out.shape and stays_zero(*args):
            var = args[1]
        elif op is ops.keep_zero and self.native and is_multiple(args[1], args[0]):
            var = self._expanded(lambda g, share: np.where(g == 0, 0, share), values, {}, out)
        elif parts is not None:
            var = self._expanded(parts, values, params, out)
        else:
            var = self.builder.traced(op, args, values, params, out)
        if op is ops.one_hot:
            self.builder.one_hots.add(var)
        varying = [arg for arg in args if arg.constant is None]
        if varying and self._live.issuperset(varying):
            if op.kind != "view" and op is not ops.copy_op:  # as a constant, it needs working out only once
                self.restart(lambda: self._pinned.add(_CONSTANTS))
            self._live.add(var)
        if all(arg in self.from_floats for arg in varying) and op.kind != "opaque":
            self.from_floats[var] = {local for arg in varying for local in self.from_floats[arg]}
        return self.bind(out, var)

    def _expanded(self, parts: Any, values: Sequence[Any], params: Mapping[str, Any], out: Any) -> Var:
        with switched(recording=False), np.errstate(all="ignore"):
            result = parts(
                *(self.number(v) if type(v) in (int, float) else wrap(v) for v in values), **params
            )
        return self.builder.cast(self.var(result._read()), out.dtype)

    def require_constant(self, value: Any, use: str) -> None:
        var = self.var(value)
        if var.constant is not None:
            return
        if var in self.from_floats:
            self.restart(lambda: self._pinned.update(self.from_floats[var]))
        if self._live:  # the value may come from nothing but those arrays and float arguments
            self.restart(lambda: self._pinned.add(_CONSTANTS))
        advice = _INTO_ARRAYS if "NumPy array" in use else _LOOKING
        error = TraceError(
            f"{use} needs values that change from call to call, so jit cannot compile it.\n"
            f"  {user_line()}\n{advice}"
        )
        self.object_to(error)
        raise error

    def object_to(self, objection: BaseException) -> None:
        if self.objection is None or isinstance(self.objection, RunEagerly):
            self.objection = objection

    def restart(self, prepare: Callable[[], object]) -> NoReturn:
        raise Restart(prepare)

    def restart_once(self, reason: str) -> None:
        if reason not in self._pinned:
            self.object_to(Restart(lambda: self._pinned.add(reason)))

    def pin_tensors(self, among: Container[int] | None = None) -> None:
        """The function can tell Tensor arguments by their identity, so it must get them and not proxies."""
        found = {key for key in self.proxied if among is None or key in among}
        if found:
            self.object_to(Restart(lambda: self._pinned.update(found)))

    def slot(self, x: Tensor) -> Slot | None:
        """The slot of `x`, or None if `x` was made during the trace."""
        slot = self.slots.get(id(x))
        if slot is None and id(x._value) not in self._known:
            if id(x) in self.proxied:  # an argument that is also captured: it must be one slot, not two
                self.restart(lambda: self._pinned.add(id(x)))
            if isinstance(x._link, writes.View) or not x.is_leaf:
                raise RunEagerly
            slot = self.slots[id(x)] = Slot(x, *self.input(x._value), (x._value, x._link, x._node, x._log))
        return slot

    def read(self, x: Tensor) -> Any:
        if id(x._value) in self._known:
            return x._value
        slot = self.slot(x)
        assert slot is not None
        if x._log is not None:  # its scores belong to another time
            raise RunEagerly
        return slot.value

    def before_write(self, x: Tensor) -> None:
        slot = self.slot(x)
        if slot is not None:
            slot.written_at = user_line()

    def expose(self, x: Tensor) -> Tensor:
        """`x.data`: an unrecorded view of all of `x`."""
        with switched(recording=False):
            data = writes.view(ops.copy_op, x)
        if not isinstance(data._value, np.ndarray):
            return self.stand_in(data._value, array=True)
        data.__class__ = StandIn
        return data

    def expose_grad(self, x: Tensor) -> Tensor | None:
        if id(x) not in self.grads:
            grad, slot = None, self.slot(x)
            if slot is not None:
                slot.reads_grad = True
                if x._grad is not None:
                    value, slot.grad_var = self.input(x._grad)
                    grad = stand_in(value)
            self.grads[id(x)] = x, grad
        return self.grads[id(x)][1]

    def set_grad(self, x: Tensor, grad: Any) -> None:
        self.slot(x)
        if grad is not None:
            grad = self.stand_in(as_tensor(grad).detach().astype(x.dtype)._value, array=True)
        self.grads[id(x)] = x, grad

    def backward(self, node: Node, grad: Any, retain_graph: bool) -> None:
        self.released |= not retain_graph
        with switched(recording=False), np.errstate(all="ignore"):
            seed = as_tensor(np.ones(node.shape) if grad is None else grad).astype(node.dtype)
            for record, g in walk({node: seed}, TENSORS, release=not retain_graph).items():
                owner = record.owner and record.owner()
                if owner is not None:
                    earlier = self.expose_grad(owner)
                    self.set_grad(owner, g if earlier is None else earlier + g)

    def final(self, x: Tensor) -> Var:
        return self.var(self.read(x))

    def undo(self) -> None:
        for slot in self.slots.values():
            x = slot.tensor
            if id(x._value) in self._known or x._node is not slot.before[2]:
                x._value, x._link, x._node, x._log = slot.before
                if x._node is not None:
                    x.retain_grad()
