"""The Python around a compiled routine: hand it the arrays of a call, and dress its results."""

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from tinygrad_mlp.autograd import ops, tree
from tinygrad_mlp.autograd.array import writes
from tinygrad_mlp.autograd.core.errors import TapeError
from tinygrad_mlp.autograd.core.op import EachInput, Op
from tinygrad_mlp.autograd.core.tape import Node
from tinygrad_mlp.autograd.core.tensor import Tensor, wrap
from tinygrad_mlp.autograd.errors import TraceError
from tinygrad_mlp.autograd.ops.links import Probability, root_of
from tinygrad_mlp.compiler.emitter.neighbours import side_by_side
from tinygrad_mlp.compiler.guards.arguments import entangled
from tinygrad_mlp.compiler.guards.facts import ATOMS, Fact
from tinygrad_mlp.compiler.planning.memory import aligned, is_aligned
from tinygrad_mlp.compiler.routine import Routine
from tinygrad_mlp.compiler.source import as_tuple
from tinygrad_mlp.compiler.tracing import Tracing
from tinygrad_mlp.graph.program import Output, Program, State, Var

MISS = object()  # the call is not one that this entry was made for
UNCOMPILED = object()  # the call must run eagerly


def make_own(tensors: tuple[Tensor, ...], arguments: tuple[Any, ...]) -> bool:
    """Give each Tensor an array that compiled code may write to. False if an argument shares one."""
    for x in tensors:
        if x._link is writes.OPEN:
            if not writes.is_held(x):
                x._link = writes.OWNED
            elif entangled((x,), arguments):
                return False
        elif x._link is not writes.OWNED:
            if writes.is_held(x) or not is_aligned(x._value):
                array = aligned(x.shape, x.dtype)
                array[...] = x._value
                x._value = array
            x._link = writes.OWNED
    return True


def _with_logs(probability: Tensor, logs: Any) -> Tensor:
    probability._link = Probability(lambda: wrap(logs))
    return probability


def _last_record(x: Output, line: str) -> Node:
    """The record of a step's result. Going back through it is an error, never a part of a gradient."""
    assert x.made_by is not None

    def refuse(*_: Any) -> NoReturn:
        raise TapeError(
            f"This comes from a compiled step, which ran its own backward() and kept no tape.\n  {line}\n"
            "Call its backward() inside the jitted function, or compute it outside."
        )

    op = Op(x.made_by.name, refuse, EachInput(refuse), kind="opaque")
    return Node(op, (), {}, [Node(None, (), {}, (), x.var)], x.var)


class Entry:
    """Collects the lines before and after the run, and the program's arrays, from a finished trace."""

    def __init__(self, traced: Tracing, program: Program) -> None:
        source, watch = traced.source, traced.watch
        self.routine = Routine([], program.values, [], set())
        self.checks: list[Fact] = []
        self.after: list[str] = []
        self.repeatable = True  # whether running the routine again is the same as calling the function again
        self._source, self._watch, self._cuts = source, watch, traced.cuts
        self._before: list[str] = []
        self._arrays: list[str] = []
        self._names: dict[State | Output, str] = {}  # how to name, in a result, what the caller has already
        self._written: list[str] = []
        self._given: list[str] = []
        self._tensors = tuple(state.source for state in program.captured)
        reached = (*watch.reach.seen.values(), *self._tensors)
        self._watched_arrays = tuple(watch.arrays())
        self._captured = frozenset(id(x) for x in reached if isinstance(x, Tensor))
        for state, local in zip(program.arguments, traced.arguments.locals, strict=True):
            if state is not None:
                self._argument(state, local)
        for array, memory, var in watch.trace.in_place.values():
            self._given.append(source.name(array))
            self._array(var, source.name(array) + ".T" * (memory is not array))
        graded = [state for state in program.captured if state.has_grad_after]
        self._grad_buffers = dict(zip(graded, side_by_side([x.before for x in graded]), strict=True))
        for state in program.captured:
            self._state(state)
        self.repeatable = self.repeatable and not self._written
        self._returned = self._result(program.structure, enumerate(program.results))

    def _array(self, var: Var, expression: str) -> None:
        self.routine.arrays.append(var)
        self._arrays.append(expression)

    def _output(self, value: Var) -> str:
        """A new array at each call, which the program fills with `value`."""
        if value.op is ops.transpose_op:  # as in NumPy, a view, which saves a slow copy
            return f"{self._output(value.args[0])}.transpose({value.params['axes']})"
        name, local = self._source.name, f"r{len(self._arrays)}"
        target = Var(value.shape, value.dtype)
        self._before.append(f"{local} = {name(np.empty)}({value.shape}, {name(value.dtype)})")
        self._array(target, local)
        self.routine.stores.append((target, value))
        self.routine.fresh.add(target)
        return local

    def _argument(self, x: State, local: str) -> None:
        name, is_tensor = self._source.name, isinstance(x.source, Tensor)
        self._names[x] = local
        self._given += [local] if is_tensor or isinstance(x.source, np.ndarray) else []
        self._array(x.before, f"{name(np.asarray)}({local}{'._read()' * is_tensor}, None, 'C')")
        if x.after is not x.before and x.after.size:
            self._written.append(local)
            self.after.append(f"{local}{'.data' if is_tensor else '[...]'} = {self._output(x.after)}")
        if is_tensor:
            captured = name(self._captured)
            self.checks.append(Fact("which Tensor is passed", f"id({local}) not in {captured}"))
            self._before.append(f"if id({name(root_of)}({local})) in {captured}: return {name(UNCOMPILED)}")
            self._tape_state(x, local)
            if x.grad_before is not None:
                self._array(x.grad_before, f"{name(np.asarray)}({local}._grad, None, 'C')")
            if x.grad_after is not x.grad_before or (x.has_grad_after and not x.reads_grad):
                self.after.append(f"{local}._grad = {x.grad_after and self._output(x.grad_after)}")
                self._written += [] if local in self._written else [local]

    def _tape_state(self, x: State, tensor: str) -> None:
        """Freeze or release the Tensor as the function did, and guard on whether it came with a gradient."""
        if x.requires_grad is not None:
            self.after.append(f"{tensor}.requires_grad = {x.requires_grad}")
            self.repeatable = False
        if x.reads_grad:
            check = f"{tensor}._grad is {'' if x.grad_before is None else 'not '}None"
            self.checks.append(Fact(f"whether {x.source.name or 'a Tensor'} has a gradient", check))
            self.repeatable &= (x.grad_after is None) == (x.grad_before is None)

    def _state(self, x: State) -> None:
        name, grad = self._source.name, x.grad_after
        tensor = self._names[x] = name(x.source)
        self._array(x.before, f"{tensor}._value")
        if x.after is not x.before:
            self.routine.stores.append((x.before, x.after))
        self._tape_state(x, tensor)
        if grad is None and x.has_grad_after:
            self.after.append(f"{tensor}._grad = None")
        if grad is None and x.grad_before is None:
            return
        # The gradient lives in our buffer. It is lent out read-only, and `.grad` copies it on first use.
        buffer = self.routine.fixed[len(self._arrays)] = self._grad_buffers[x]
        lent = buffer.view()
        lent.flags.writeable = False
        home = x.grad_before or Var(x.before.shape, x.before.dtype)
        self._array(home, name(buffer))
        if x.grad_before is not None:
            self._before.append(
                f"if {tensor}._grad is not {name(lent)}: {name(buffer)}[...] = {tensor}._grad"
            )
        if grad is not None and grad is not home:
            self.routine.stores.append((home, grad))
            self.after.append(f"{tensor}._grad = {name(lent)}")

    def _result(self, structure: tree.Structure, leaves: Iterator[Any]) -> str:
        """An expression for what the function returned."""
        if structure is None:
            position, leaf = next(leaves)
            cut = self._cuts.get(position)
            return self._leaf(leaf) if cut is None else f"{self._source.name(cut)}({self._leaf(leaf)})"
        name, (kind, keys, parts) = self._source.name, structure
        items = [self._result(part, leaves) for part in parts]
        if keys is not None:
            pairs = (
                "{" + "".join(f"{name(key)}: {item}, " for key, item in zip(keys, items, strict=True)) + "}"
            )
            return pairs if kind is dict else f"{name(kind)}({pairs})"
        joined = as_tuple(items)
        return joined if kind is tuple else f"list({joined})" if kind is list else f"{name(kind)}(*{joined})"

    def _leaf(self, value: Any) -> str:
        name = self._source.name
        if isinstance(value, Output) and value not in self._names:
            self._names[value] = local = f"y{len(self._names)}"
            return f"({local} := {self._computed(value)})"
        if isinstance(value, State | Output):
            return self._names[value]
        if isinstance(value, (*ATOMS, slice, np.dtype)) or id(value) in self._watch.reach.seen:
            return name(value)
        if isinstance(value, np.ndarray):
            is_view = any(np.may_share_memory(value, array) for array in self._watched_arrays)
            return f"{name(value)}.view()" if is_view else f"{name(value.copy('K'))}.copy('K')"
        raise TraceError(
            f"The function returns a {type(value).__name__}, which jit cannot rebuild.\n"
            f"  {self._watch.line()}\n"
            "Return Tensors, arrays and numbers, in tuples, lists or dicts."
        )

    def _computed(self, x: Output) -> str:
        name, local = self._source.name, self._output(x.var)
        value = {np.ndarray: local, float: f"float({local})", bool: f"bool({local})"}.get(
            x.plain, f"{local}[()]"
        )
        if not x.is_tensor:
            return value
        tensor = f"{name(wrap)}({value}, {name(x.made_by and _last_record(x, self._watch.line()))})"
        return tensor if x.logs is None else f"{name(_with_logs)}({tensor}, {self._output(x.logs)})"

    def lines(self, run: Callable[..., Any]) -> list[str]:
        name = self._source.name
        tensors, given = name(self._tensors), as_tuple(self._given)
        lines = [] if self.repeatable else [f"if repeats > 1: return {name(MISS)}"]
        if self._written:
            others = as_tuple(local for local in self._given if local not in self._written)
            captured = name(self._watched_arrays)
            shared = f"{name(entangled)}({as_tuple(self._written)}, {others} + {tensors} + {captured})"
            lines.append(f"if {shared}: return {name(UNCOMPILED)}")
        if self._tensors:
            owned = " and ".join(f"{name(x)}._link is {name(writes.OWNED)}" for x in self._tensors)
            lines.append(
                f"if not ({owned}) and not {name(make_own)}({tensors}, {given}): return {name(UNCOMPILED)}"
            )
        # A failed check has changed nothing yet, so the eager run raises the error as it always would.
        running = f"if {name(run)}({as_tuple(self._arrays)}, repeats): return {name(UNCOMPILED)}"
        return [*lines, *self._before, running, *self.after, f"return {self._returned}"]
