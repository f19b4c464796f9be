"""`trace`: run a function once, and get its `Program`. Every Tensor is afterwards as it was before.

A Tensor that was there before the trace is state, which the program reads and writes at each call.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tinygrad_mlp.autograd import ops, tree
from tinygrad_mlp.autograd.array.writes import laid_out_like
from tinygrad_mlp.autograd.core.op import Op, Value
from tinygrad_mlp.autograd.core.runner import switched
from tinygrad_mlp.autograd.core.tape import Node, Parents, Pull, Walk
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.autograd.errors import TraceError, user_line
from tinygrad_mlp.autograd.ops.links import View, logs_of, view
from tinygrad_mlp.graph.program import Output, Program, State, Var, constant, variable
from tinygrad_mlp.graph.staging import Staging
from tinygrad_mlp.graph.standin import StandIn, real_type, stand_in

_LOOKING = "Choose with np.where(condition, a, b), or return the value and look at it outside the function."
_INTO_ARRAYS = (
    "Build arrays with np.stack, add with `total = total + x`, fill np.zeros_like(x), "
    "and pass in as arguments the arrays that you index or update."
)
_MOST_RESTARTS = 200


class Restart(BaseException):
    """Abandon this trace, call `prepare`, and trace again. No `except Exception` of the user's stops it."""

    def __init__(self, prepare: Callable[[], object]) -> None:
        self.prepare = prepare


class RunEagerly(BaseException):
    """The call is right only as eager code: it extends an outer tape, say, or takes a DataFrame."""


def trace(f: Callable[..., Any], args: Sequence[Any], runner: Callable[[], "Trace"] | None = None) -> Program:
    """The program of `f(*args)`, whose inputs are the arrays, floats and Tensors among the arguments.

    It raises `TraceError` where Python looks at a value, and `RunEagerly` where no program could stand for
    the call. `runner` makes a subclass of `Trace` to use.

    >>> [var.kind for var in trace(lambda x: np.exp(x).sum(), [np.ones(3)]).values]
    ['exp', 'sum']
    """
    for _ in range(_MOST_RESTARTS):
        try:
            with (runner or Trace)() as tracer:
                return tracer.program(f, tuple(args))
        except Restart as restart:
            restart.prepare()
    raise RunEagerly("it has something new to set up at each call")


def is_input(x: Any) -> bool:
    """Whether a program reads such an argument at each call."""
    return isinstance(x, Tensor | float | np.floating) or type(x) in (np.ndarray, np.memmap)


@dataclass
class _Borrowed:
    """A Tensor from outside, or the proxy for an argument, and how to put it back."""

    tensor: Tensor
    state: State
    value: Any  # stands for `state.before`
    fields: tuple[Any, Any, Node | None]
    written_at: str = ""


class Trace(Staging):
    def __init__(self) -> None:
        super().__init__()
        self.objection: BaseException | None = None  # stands even if the function catches it
        self.borrowed: dict[int, _Borrowed] = {}
        self.overwritten: list[Var] = []  # what Tensors held when they were written to
        self._grads: dict[int, tuple[Tensor, Tensor | None]] = {}
        self._seeds: Mapping[Node, Value] = {}  # of the latest walk
        self._stepped = False  # whether a backward() has let its tape go

    def __exit__(self, *error: object) -> None:
        super().__exit__()
        self.put_back()

    def put_back(self) -> None:
        """Leave each Tensor from outside as it was found."""
        for borrowed in self.borrowed.values():
            x = borrowed.tensor
            if self.find(x._value) or x._node is not borrowed.fields[2]:
                x._value, x._link, x._node = borrowed.fields
                if x._node is not None:
                    x._node.owner = weakref.ref(x)

    def program(self, f: Callable[..., Any], args: tuple[Any, ...]) -> Program:
        leaves, structure = tree.flatten(args)
        proxies = [self.proxy(position, leaf) for position, leaf in enumerate(leaves)]
        arguments = [self._argument(*pair) for pair in zip(proxies, leaves, strict=True)]
        returned = f(*tree.unflatten(structure, proxies))
        if self.objection is not None:
            raise self.objection
        given = {id(x): state for x, state in zip(proxies, arguments, strict=True) if state}
        results, structure = tree.flatten(returned)
        tensors = {id(x): x for x in results if isinstance(x, Tensor)}  # one that comes twice is one result
        outputs = {key: given.get(key) or self._output(x) for key, x in tensors.items()}
        results = [outputs.get(id(x), x) for x in results]
        for x, state in zip(proxies, arguments, strict=True):
            if state is not None:
                state.after = self.var(x._read())
        for borrowed in self.borrowed.values():
            self._settle(borrowed)
        captured = [borrowed.state for key, borrowed in self.borrowed.items() if key not in given]
        return Program(arguments, captured, self.values, results, structure)

    def proxy(self, position: int, x: Any) -> Any:
        """What the function gets for this leaf of its arguments. A fixed one, it gets as it is."""
        if isinstance(x, Tensor):
            with switched(runner=self.inner):
                if not x.is_leaf or logs_of(x):
                    raise RunEagerly("an argument is still tied to the ops that made it")
                proxy = x.detach()
                proxy.name, proxy.requires_grad, proxy._grad = x.name, x.requires_grad, x._grad
            return proxy
        if not is_input(x):
            return x
        return stand_in(self._input(np.asarray(x) if isinstance(x, np.ndarray) else x)[0])

    def _argument(self, proxy: Any, source: Any) -> State | None:
        if proxy is source:
            return None
        if (borrowed := self.borrow(proxy)) is not None:
            borrowed.state.source = source
            return borrowed.state
        var = self.var(proxy._value) if proxy.size else variable(source)
        return State(source, var, var)

    def _input(self, value: Any) -> tuple[Any, Var]:
        var = variable(value)
        return self.bind(value, var if var.size else constant(value)), var

    def borrow(self, x: Tensor) -> _Borrowed | None:
        """How `x` was found, or None if it was made during the trace."""
        if id(x) not in self.borrowed and self.find(x._value) is None:
            if isinstance(x._link, View) or not x.is_leaf or logs_of(x):
                raise RunEagerly("it uses a Tensor that is still tied to the ops that made it")
            value, var = self._input(x._value)
            self.borrowed[id(x)] = _Borrowed(x, State(x, var, var), value, (x._value, x._link, x._node))
        return self.borrowed.get(id(x))

    def _settle(self, borrowed: _Borrowed) -> None:
        """Note what the function has left in a Tensor."""
        x, state = borrowed.tensor, borrowed.state
        if not x.is_leaf:
            raise TraceError(
                "The function puts a Tensor from outside it on its tape, which a compiled call would not do "
                f"again.\n  {borrowed.written_at}\nFor a running total, add loss.detach()."
            )
        state.after = self.var(x._read())
        if x.requires_grad != (borrowed.fields[2] is not None):
            state.requires_grad = x.requires_grad
        if id(x) in self._grads:
            grad = self._grads[id(x)][1]
            state.has_grad_after, state.grad_after = True, None if grad is None else self.var(grad._read())

    def _output(self, x: Tensor) -> Output | State:
        if (borrowed := self.borrow(x)) is not None:
            return borrowed.state
        value, node, logs = x._read(), x._node, logs_of(x)
        # The caller may yet call backward() on it, unless this is a step that has done its own.
        if node is not None and (id(x) in self._grads or not self._stepped):
            raise RunEagerly("its result is still on a tape")
        plain = next((kind for kind in (np.ndarray, float, bool) if real_type(x) is kind), np.generic)
        with switched(recording=False), np.errstate(all="ignore"):
            logs_var = logs and self.var(logs()._read())
        return Output(self.var(value), plain, type(x) is not StandIn, node.op if node else None, logs_var)

    def object_to(self, objection: BaseException) -> None:
        if self.objection is None or type(self.objection) is RunEagerly:
            self.objection = objection

    # The rest is what a runner is asked.

    def run(self, op: Op, values: Sequence[Any], params: Mapping[str, Any], parents: Parents) -> Any:
        try:
            return super().run(op, values, params, parents)
        except Exception as error:  # if the function carries on, it has branched on the values
            if self.guessed and not isinstance(error, TraceError):
                raise RunEagerly(f"{op.name} failed on what was guessed for the result of a scan") from None
            self.object_to(RunEagerly(f"it catches an error that {op.name} raised"))
            raise

    def walk(self, seeds: Mapping[Node, Value], pull: Pull) -> Walk:
        self._seeds = seeds
        return self.inner.walk(seeds, pull)  # type: ignore[no-any-return]

    def new(self, data: Any, dtype: Any, requires_grad: bool = False) -> Any:
        return self._adopt(self.inner.new(data, dtype, requires_grad))

    def constant(self, data: Any, kept: bool) -> Any:
        value = self.inner.constant(data, True)
        return self._adopt(value) if isinstance(value, np.ndarray) else value

    def _adopt(self, value: Any) -> Any:
        """Mark a value as the trace's own, so that a Tensor around it is not taken for state."""
        return value if self.find(value) else self.bind(value, constant(value))

    def read(self, x: Tensor) -> Any:
        if isinstance(x._link, View):
            return x._link.read(x)
        return x._value if self.find(x._value) else self.borrow(x).value  # type: ignore[union-attr]

    def write(self, x: Tensor, value: Any) -> None:
        if (borrowed := self.borrow(x)) is not None:
            borrowed.written_at = user_line()
        old, new = self.read(x), self.as_array(value)
        self.overwritten.append(self.var(old))
        x._value, x._link = self.bind(laid_out_like(old, new), self.var(new)), None

    def expose(self, x: Tensor) -> Tensor:
        """An unrecorded view of all of `x`."""
        with switched(recording=False):
            data = view(ops.copy_op, x)
        if not isinstance(data._value, np.ndarray):
            return self.plain(data._value, copy=True)  # type: ignore[no-any-return]
        data.__class__ = StandIn
        return data

    def grad(self, x: Tensor) -> Tensor | None:
        if id(x) not in self._grads:
            grad, borrowed = None, self.borrow(x)
            if borrowed is not None:
                borrowed.state.reads_grad = True
                if x._grad is not None:
                    value, borrowed.state.grad_before = self._input(x._grad)
                    grad = stand_in(value)
            self._grads[id(x)] = x, grad
        return self._grads[id(x)][1]

    def set_grad(self, x: Tensor, grad: Tensor | None) -> None:
        self.borrow(x)
        self._stepped |= grad is not None and any(node.released for node in self._seeds)
        self._grads[id(x)] = x, None if grad is None else self.plain(grad._read(), copy=True)

    def look(self, value: Any, use: str) -> None:
        if self.var(value).constant is None:
            advice = _INTO_ARRAYS if "NumPy array" in use else _LOOKING
            error = TraceError(
                f"{use} needs values that change from call to call, so jit cannot compile it.\n"
                f"  {user_line()}\n{advice}"
            )
            self.object_to(error)
            raise error

    def aside(self, chore: Callable[[], object]) -> None:
        raise Restart(chore)
