"""`scan` under a trace: its step is traced by itself, and the loop is kept whole.

An op that does not depend on the step goes to the trace around the loop, and so runs once.
"""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from tinygrad_mlp.autograd import ops
from tinygrad_mlp.autograd.array.backward import TENSORS
from tinygrad_mlp.autograd.array.eager import EAGER
from tinygrad_mlp.autograd.convert import as_tensor, same_bytes
from tinygrad_mlp.autograd.core.op import Op
from tinygrad_mlp.autograd.core.runner import mode
from tinygrad_mlp.autograd.core.tape import Node, Parents
from tinygrad_mlp.autograd.core.tensor import Tensor, wrap
from tinygrad_mlp.autograd.errors import TraceError, user_line
from tinygrad_mlp.autograd.transforms.loops import Scan, is_number, loop_op, result_op
from tinygrad_mlp.autograd.transforms.owning import Owning
from tinygrad_mlp.autograd.transforms.recording import fresh_record, is_recorded
from tinygrad_mlp.graph.body import Body
from tinygrad_mlp.graph.program import Var, constant, ordered, variable
from tinygrad_mlp.graph.tracer import Tracer

_MOST_TRACES = 6
_LEAKED = Var((), np.dtype(float))


class Staging(Tracer):
    """A tracer that keeps loops whole."""

    guessed = False  # whether any value is a guess: to trace a loop, one step of it is enough
    _next_notice = 20_000  # ops

    def var(self, value: Any) -> Var:
        if (var := super().var(value)) is _LEAKED:
            raise TraceError(
                f"A value from inside a step of scan is used after it.\n  {user_line()}\n"
                "Return it from the step, as y or in the carry."
            )
        return var

    def note(self, op: Op, args: Sequence[Var], params: Mapping[str, Any], out: Any) -> Var:
        if len(self.values) >= self._next_notice:
            self._next_notice *= 2
            warnings.warn(
                f"jit is still working, and has traced {len(self.values):,} operations. A Python loop is "
                f"unrolled, so compiling takes time in proportion to its length.\n  {user_line()}\n"
                "Written with tm.scan, a loop compiles as quickly as one step.",
                stacklevel=1,
            )
        return super().note(op, args, params, out)

    def evaluate(
        self, runner: Any, op: Op, values: Sequence[Any], params: Mapping[str, Any], parents: Parents
    ) -> Any:
        """Have `runner` run the op. Of a guess only the shape counts, so it must neither warn nor fail."""
        if not self.guessed:
            return super().evaluate(runner, op, values, params, parents)
        with np.errstate(all="ignore"):
            try:
                return super().evaluate(runner, op, values, params, parents)
            except Exception:  # if the true values fail too, the compiled call finds that out
                with suppress(Exception):
                    others = [x if is_number(x) or self.is_fixed(x) else _harmless(op, x) for x in values]
                    return super().evaluate(runner, op, others, params, parents)
                raise

    def is_fixed(self, value: Any) -> bool:
        return self.var(value).constant is not None

    def scan(self, job: Scan) -> list[Any]:
        """Trace the step until nothing new shows: the carries' dtypes and tape, and what it writes to."""
        if job.length < 2:
            return job.unrolled()
        carries, earlier = job.carries, None
        state: list[Tensor] = []
        taped = job.pure or any(map(is_recorded, (*job.carries, *job.xs)))
        for _ in range(_MOST_TRACES):
            step = _Step(job, carries, state, taped)
            for value in step.known_values():
                self.know(value, _LEAKED)
            written = [x for x in step.outlived(lambda x: True) if not any(x is known for known in state)]
            if any(x._node is not None for x in written):
                return job.unrolled()
            if written or any(map(is_number, carries)) or step.records_carry > taped:
                pairs = zip(carries, step.body.results, strict=False)
                carries = [as_tensor(x).astype(var.dtype) if is_number(x) else x for x, var in pairs]
                state += written
                taped |= step.records_carry
            elif job.pure or (earlier is not None and step.is_like(earlier)):
                return _finished(step, job, carries, state)
            else:
                earlier = step
        raise TraceError(
            f"The function given to scan does something else each time that it is called.\n  {user_line()}\n"
            "Keep a counter in the carry, and draw random numbers from a tm.RandomStream or pass them as xs."
        )

    def run_loop(self, loop: Body, values: Sequence[Any], parents: Parents) -> list[Any]:
        self.guessed = True
        args = tuple(map(self.operand, values, parents))
        self.values.append(record := Var((), np.dtype(float), loop_op, args, {"loop": loop}))
        results = []
        for index, example in enumerate(loop.examples):
            out = (
                example if index < loop.carry_count else np.repeat(np.asarray(example)[None], loop.length, 0)
            )
            self.values.append(var := Var(out.shape, out.dtype, result_op, (record,), {"index": index}))
            results.append(self.bind(out, var if out.size else constant(out)))
        return results

    def operand(self, value: Any, parent: Node | None) -> Var:
        return self.var(value)


def _harmless(op: Op, like: Any) -> Any:
    """A value in place of `like` that an op will hardly refuse: true, index 0, or a regular matrix."""
    values = np.full_like(like, like.dtype.kind in "bf", subok=False)
    if op.kind == "matrices" and values.ndim > 1:
        values *= np.eye(*values.shape[-2:], dtype=values.dtype)
    return values[()]


def _finished(step: "_Step", job: Scan, carries: list[Any], state: list[Tensor]) -> list[Any]:
    results = step.body([*map(as_tensor, (*carries, *state, *job.xs)), *step.shared()])
    count = len(carries)
    for x, last in zip(state, results[count:], strict=False):
        mode.runner.write(x, last._read())
    return [*results[:count], *results[count + len(state) : len(results) - step.body.carry_count]]


class _Step(Owning, Staging):
    """One run of a step. `state` are Tensors from outside that it writes to, which are carried too.

    If `taped`, its inputs are on a tape, so that it shows where it lets gradients through.
    """

    guessed = True  # even a true first step stands for all the others

    transform, varies = "a compiled scan", "from step to step"
    find, own_array = Tracer.find, Tracer.as_array

    def __init__(self, job: Scan, carries: list[Any], state: list[Tensor], taped: bool) -> None:
        super().__init__()
        self._meets_tape = taped
        self._captured: dict[tuple[int, Node | None], tuple[Any, Node | None, Var]] = {}
        self._stops: dict[Var, Var] = {}
        starts = [x if is_number(x) else as_tensor(x)._read() for x in (*carries, *state)]
        firsts = [as_tensor(x)._read()[-1 if job.reverse else 0] for x in job.xs]
        inputs = list(map(variable, (*(np.zeros(()) if is_number(x) else x for x in starts), *firsts)))
        with self:
            given = [
                x if is_number(x) else self._input(x, var, taped)
                for x, var in zip((*starts, *firsts), inputs, strict=True)
            ]
            for x, now in zip(state, given[len(carries) :], strict=False):
                self.write(x, now._value)
            found = list(map(as_tensor, job.step(given[: len(carries)], given[len(starts) :])))
            found[len(carries) : len(carries)] = state
            examples = [x._read() for x in found]
            results = [self.operand(value, x._node) for value, x in zip(examples, found, strict=True)]
        self.records_carry = mode.recording and any(x._node for x in found[: len(carries)])
        self.body = Body(
            *(len(starts), len(firsts), job.length, job.reverse),
            inputs=[*inputs, *(var for *_, var in self._captured.values())],
            values=self.values,
            results=[*results, *inputs[: len(starts)]],
            stops=set(self._stops.values()),
            examples=[np.array(x)[()] for x in (*examples, *starts) if not is_number(x)],
        )

    def _input(self, value: Any, var: Var, taped: bool) -> Tensor:
        value = self.bind(np.array(value)[()], var)
        return wrap(
            value, fresh_record(value) if taped and mode.recording and value.dtype.kind == "f" else None
        )

    def shared(self) -> list[Any]:
        """The values from outside that the step used, each on its tape if a gradient can reach it."""
        reached = set(ordered(self.body.results, self.body.stops))
        pairs = ((value, node if var in reached else None) for value, node, var in self._captured.values())
        return [TENSORS.operand(*pair) for pair in pairs]

    def is_like(self, other: "_Step") -> bool:
        mine, theirs = ([np.asarray(x) for x, *_ in step._captured.values()] for step in (self, other))
        same_values = len(mine) == len(theirs) and all(map(same_bytes, mine, theirs))
        return same_values and list(self.body.outline()) == list(other.body.outline())

    def operand(self, value: Any, parent: Node | None) -> Var:
        parent = parent if mode.recording else None
        if self.find(value) is not None:
            var = self.var(value)
            if (
                parent is not None
                or not self._meets_tape
                or var.dtype.kind != "f"
                or var.constant is not None
            ):
                return var
            if var not in self._stops:
                self._stops[var] = self.note(ops.copy_op, [var], {}, value)
            return self._stops[var]
        if is_number(value) and self.inner.plain(value) is value:
            return constant(value)
        self._meets_tape |= parent is not None
        return self._captured.setdefault((id(value), parent), (value, parent, variable(value)))[2]

    def is_fixed(self, value: Any) -> bool:
        """A back end may trust an index that no step changes."""
        return value.dtype.kind in "iu" and self.find(value) is None

    def _is_invariant(self, values: Sequence[Any]) -> bool:
        return all(self.find(value) is None for value in values)

    def run(self, op: Op, values: Sequence[Any], params: Mapping[str, Any], parents: Parents) -> Any:
        if self._is_invariant(values) and op.kind != "opaque":
            return self.inner.run(op, values, params, parents)
        self.show_mode()
        out = self.evaluate(EAGER, op, values, params, parents)
        return self.bind(out, self.note(op, list(map(self.operand, values, parents)), params, out))

    def run_loop(self, loop: Body, values: Sequence[Any], parents: Parents) -> list[Any]:
        if self._is_invariant(values):
            return self.inner.run_loop(loop, values, parents)  # type: ignore[no-any-return]
        return super().run_loop(loop, values, parents)

    def as_array(self, value: Any) -> Any:
        return self.inner.as_array(value) if self.find(value) is None else super().as_array(value)
