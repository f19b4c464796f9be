"""The Python around a compiled program: hand it the arrays of a call, and dress its results."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_mlp.autograd import ops, tree, writes
from tinygrad_mlp.autograd.errors import TraceError
from tinygrad_mlp.autograd.tape import Node
from tinygrad_mlp.autograd.tensor import Tensor, wrap
from tinygrad_mlp.compiler.arguments import Arguments, Input, entangled
from tinygrad_mlp.compiler.facts import ATOMS, Fact, layout
from tinygrad_mlp.compiler.memory import aligned, is_aligned
from tinygrad_mlp.compiler.neighbours import side_by_side
from tinygrad_mlp.compiler.program import Program, Var
from tinygrad_mlp.compiler.source import Source, as_tuple, indented
from tinygrad_mlp.compiler.standin import StandIn
from tinygrad_mlp.compiler.trace import RunEagerly, Slot, Trace
from tinygrad_mlp.compiler.watch import Watch

MISS = object()  # the call is not one that this entry was made for
EAGER = object()  # the call must run eagerly


def _own(tensors: tuple[Tensor, ...], arguments: tuple[Any, ...]) -> bool:
    """Give each Tensor an array that compiled code may write to. False if an argument shares one."""
    for x in tensors:
        if x._link is None:
            if writes.is_held(x) or not is_aligned(x._value):
                array = aligned(x.shape, x.dtype)
                array[...] = x._value
                x._value = array
            x._link, x._log = writes.OWNED, None
        elif x._link is writes.OPEN:
            if not writes.is_held(x):
                x._link = writes.OWNED
            elif entangled((x,), arguments):
                return False
    return True


def _with_logs(probability: Tensor, logs: Any) -> Tensor:
    probability._log = lambda: wrap(logs)
    return probability


class Entry:
    """Collects the lines before and after the run, and the program's arrays, from a finished trace."""

    def __init__(
        self, source: Source, trace: Trace, arguments: Arguments, watch: Watch, returned: Any
    ) -> None:
        self.program = Program([], trace.builder.values, [], set())
        self.checks: list[Fact] = []
        self.after: list[str] = []
        self.repeatable = True  # whether running the program again is the same as calling the function again
        self._source, self._trace, self._watch = source, trace, watch
        self._before: list[str] = []
        self._arrays: list[str] = []
        self._objects: dict[int, str] = {}  # how to name, in a result, a Tensor that the caller has already
        self._written: list[str] = []
        self._given = [x.local for x in arguments.inputs if x.kind in ("array", "tensor")]
        proxies = {id(x.proxy) for x in arguments.inputs}
        self._slots = [slot for key, slot in trace.slots.items() if key not in proxies]
        reached = (*watch.reach.seen.values(), *(slot.tensor for slot in self._slots))
        self._captured = frozenset(id(x) for x in reached if isinstance(x, Tensor))
        for x in arguments.inputs:
            self._argument(x)
        for array, memory, var in watch.captured.live.values():
            self._given.append(source.name(array))
            self._array(var, source.name(array) + ".T" * (memory is not array))
            self.checks.append(layout(source, array))
        graded = [slot.tensor for slot in self._slots if id(slot.tensor) in trace.grads]
        self._grad_buffers = dict(zip(map(id, graded), side_by_side(graded), strict=True))
        for slot in self._slots:
            self._slot(slot)
        self.repeatable = self.repeatable and not self._written
        self._returned = self._result(returned)

    def _array(self, var: Var, expression: str) -> None:
        self.program.arrays.append(var)
        self._arrays.append(expression)

    def _output(self, value: Var) -> str:
        """A new array at each call, which the program fills with `value`."""
        if value.op is ops.transpose_op:  # as in NumPy, a view, which saves a slow copy
            return f"{self._output(value.args[0])}.transpose({value.params['axes']})"
        name, local = self._source.name, f"r{len(self._arrays)}"
        target = Var(value.shape, value.dtype)
        self._before.append(f"{local} = {name(np.empty)}({value.shape}, {name(value.dtype)})")
        self._array(target, local)
        self.program.stores.append((target, value))
        self.program.fresh.add(target)
        return local

    def _argument(self, x: Input) -> None:
        name, local = self._source.name, x.local
        self._objects[id(x.proxy)] = local
        values = f"{local}._read()" if x.kind == "tensor" else local
        self._array(x.var, f"{name(np.asarray)}({values}, None, 'C')")
        final = self._trace.final(x.proxy)
        if final is not x.var and final.size:
            self._written.append(local)
            result = self._output(final)
            self.after.append(
                f"{local}.data = {result}" if x.kind == "tensor" else f"{local}[...] = {result}"
            )
        if x.kind == "tensor":
            captured = name(self._captured)
            self.checks.append(Fact("which Tensor is passed", f"id({local}) not in {captured}"))
            root = f"getattr({local}._link, 'root', None)"  # if it is a view
            self._before.append(f"if id({root}) in {captured}: return {name(EAGER)}")
            slot = self._trace.slots[id(x.proxy)]
            grad = self._gradient(slot, local)
            if slot.grad_var is not None:
                self._array(slot.grad_var, f"{name(np.asarray)}({local}._grad, None, 'C')")
            if grad is not slot.grad_var or (id(x.proxy) in self._trace.grads and not slot.reads_grad):
                self.after.append(f"{local}._grad = {grad and self._output(grad)}")
                self._written += [] if local in self._written else [local]

    def _gradient(self, slot: Slot, tensor: str) -> Var | None:
        """Guard on whether the Tensor came with a gradient, and find the one that it is left with."""
        x = slot.tensor
        if not x.is_leaf:
            raise TraceError(
                "The function puts a Tensor from outside it on its tape, which a compiled call would not do "
                f"again.\n  {slot.written_at}\nFor a running total, add loss.detach()."
            )
        if x.requires_grad != (slot.before[2] is not None):
            self.after.append(f"{tensor}.requires_grad = {x.requires_grad}")
            self.repeatable = False
        if slot.reads_grad:
            check = f"{tensor}._grad is {'' if slot.grad_var is None else 'not '}None"
            self.checks.append(Fact(f"whether {x.name or 'a Tensor'} has a gradient", check))
        grad = self._trace.grads.get(id(x), (x, None))[1]
        if slot.reads_grad and (grad is None) != (slot.grad_var is None):
            self.repeatable = False
        return None if grad is None else self._trace.final(grad)

    def _slot(self, slot: Slot) -> None:
        name, x = self._source.name, slot.tensor
        tensor = self._objects[id(x)] = name(x)
        self._array(slot.var, f"{tensor}._value")
        if self._trace.final(x) is not slot.var:
            self.program.stores.append((slot.var, self._trace.final(x)))
        grad = self._gradient(slot, tensor)
        if grad is None and id(x) in self._trace.grads:
            self.after.append(f"{tensor}._grad = None")
        if grad is None and slot.grad_var is None:
            return
        # The gradient lives in our buffer. It is lent out read-only, and `.grad` copies it on first use.
        buffer = self.program.fixed[len(self._arrays)] = self._grad_buffers[id(x)]
        lent = buffer.view()
        lent.flags.writeable = False
        home = slot.grad_var or Var(x.shape, x.dtype)
        self._array(home, name(buffer))
        if slot.grad_var is not None:
            self._before.append(
                f"if {tensor}._grad is not {name(lent)}: {name(buffer)}[...] = {tensor}._grad"
            )
        if grad is not None and grad is not home:
            self.program.stores.append((home, grad))
            self.after.append(f"{tensor}._grad = {name(lent)}")

    def _result(self, value: Any) -> str:
        """An expression for what the function returned."""
        name = self._source.name
        if tree.flatten(value)[1] is not None:
            kind = type(value)
            if isinstance(value, dict):
                items = (
                    "{" + "".join(f"{name(key)}: {self._result(item)}, " for key, item in value.items()) + "}"
                )
                return items if kind is dict else f"{name(kind)}({items})"
            items = as_tuple(map(self._result, value))
            return items if kind is tuple else f"list({items})" if kind is list else f"{name(kind)}(*{items})"
        if isinstance(value, Tensor):
            if id(value) not in self._objects:
                pending = self._trace.slot(value) is not None
                self._objects[id(value)] = name(value) if pending else self._tensor(value)
            return self._objects[id(value)]
        if isinstance(value, (*ATOMS, np.dtype)) or id(value) in self._watch.reach.seen:
            return name(value)
        if isinstance(value, np.ndarray):
            return f"{name(value.copy())}.copy()"
        raise TraceError(
            f"The function returns a {type(value).__name__}, which jit cannot rebuild.\n"
            f"  {self._watch.line()}\n"
            "Return Tensors, arrays and numbers, in tuples, lists or dicts."
        )

    def _tensor(self, x: Tensor) -> str:
        name = self._source.name
        value, node = x._read(), x._node
        # The caller may yet call backward() on it, unless this is a step that has done its own.
        if node is not None and (id(x) in self._trace.grads or not self._trace.released):
            raise RunEagerly
        local = self._output(self._trace.var(value))
        if type(value) is float:
            return f"float({local})"
        array = (
            local if isinstance(value, np.ndarray) and (value.ndim or value.dtype != bool) else f"{local}[()]"
        )
        if type(x) is StandIn:
            return array
        spent = None
        if node is not None:
            spent = Node(node.op, None, {}, (), value)
            spent.out = None
        tensor = f"{name(wrap)}({array}, {name(spent)})"
        if x._log is None:
            return tensor
        return f"{name(_with_logs)}({tensor}, {self._output(self._trace.final(x._log()))})"

    def lines(self, run: Callable[..., Any]) -> list[str]:
        name = self._source.name
        slots, given = name(tuple(slot.tensor for slot in self._slots)), as_tuple(self._given)
        lines = [] if self.repeatable else [f"if repeats > 1: return {name(MISS)}"]
        if self._written:
            others = as_tuple(local for local in self._given if local not in self._written)
            captured = name(tuple(x for x in self._watch.reach.seen.values() if isinstance(x, np.ndarray)))
            shared = f"{name(entangled)}({as_tuple(self._written)}, {others} + {slots} + {captured})"
            lines.append(f"if {shared}: return {name(EAGER)}")
        body = []
        if self._slots:
            owned = " and ".join(f"{name(slot.tensor)}._link is {name(writes.OWNED)}" for slot in self._slots)
            body.append(f"if not ({owned}) and not {name(_own)}({slots}, {given}): return {name(EAGER)}")
        body += self._before
        # A failed check has changed nothing yet, so the eager run raises the error as it always would.
        body.append(f"if {name(run)}({as_tuple(self._arrays)}, repeats): return {name(EAGER)}")
        return [
            *lines,
            f"with {name(threading.Lock())}:",
            *indented(body + self.after),
            f"return {self._returned}",
        ]
