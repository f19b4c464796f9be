"""A loop, as a runner gets it from `scan`: to run step by step, or to keep whole as one record."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from tinygrad_mlp.autograd.convert import as_tensor
from tinygrad_mlp.autograd.core.op import EachInput, Op, Value
from tinygrad_mlp.autograd.core.runner import mode
from tinygrad_mlp.autograd.core.tape import Node
from tinygrad_mlp.autograd.core.tensor import Tensor, wrap
from tinygrad_mlp.autograd.quick import needs_doubles
from tinygrad_mlp.autograd.transforms.recording import Recording

T = TypeVar("T")


def is_number(x: Any) -> bool:
    """Whether it is a Python number, or stands in for one."""
    return type(x._value if isinstance(x, Tensor) else x) in (bool, int, float)


@dataclass
class Scan:
    """`step(carries, slices)` gives the next carries, then the entries of the results that are stacked."""

    step: Callable[[list[Any], list[Any]], list[Any]]
    carries: list[Any]
    xs: list[Any]
    length: int
    reverse: bool = False
    pure: bool = False  # the step is ours, and is known to do the same each time

    def unrolled(self) -> list[Any]:
        """The last carries, then the stacked results. A step may write to what it is given."""
        carries, count = self.carries, len(self.carries)
        if not self.length:  # a step on ones shows the shapes
            found = self.step(
                list(map(_apart, carries)), [np.ones(x.shape[1:], x.dtype)[()] for x in self.xs]
            )
            return [*carries, *(np.empty((0, *y.shape), y.dtype) for y in found[count:])]
        rows = []
        for i in range(self.length)[:: -1 if self.reverse else 1]:
            found = self.step(list(map(_apart, carries)), [_apart(x[i]) for x in self.xs])
            carries = found[:count]
            rows.append(list(map(_apart, found[count:])))
        if self.length > 1 and any(map(is_number, self.carries)):  # they had no dtype in the first step
            rows[0] = [x if x.dtype == y.dtype else x.astype(y.dtype) for x, y in zip(*rows[:2], strict=True)]
        return [*carries, *map(np.stack, zip(*(rows[::-1] if self.reverse else rows), strict=True))]


def _apart(x: Any) -> Any:
    return x if is_number(x) else x.copy() if x.ndim else x[()]


@dataclass(eq=False)
class Loop:
    """A loop whose step depends on nothing but its operands: the carries, the slices, then shared values.

    The step's results end with the carries that it was given, which the backward pass starts from.
    """

    carry_count: int
    slice_count: int
    length: int
    reverse: bool

    def step(self, operands: list[Any]) -> list[Any]:
        raise NotImplementedError

    def affected(self, marked: Sequence[bool]) -> list[bool]:
        """Which results depend, through any number of steps, on the marked operands."""
        raise NotImplementedError

    def needs_uses(self) -> bool:
        """Whether a step has to tell a gradient that is 0 by chance from one of something unused."""
        raise NotImplementedError

    def parts(self, operands: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        a, b = self.carry_count, self.carry_count + self.slice_count
        return list(operands[:a]), list(operands[a:b]), list(operands[b:])

    def __call__(self, operands: Sequence[Any]) -> list[Tensor]:
        """Have the runner run it, and record it. One record stands for the loop, and one for each result."""
        values = [x._read() for x in operands]
        parents = [x._node if mode.recording else None for x in operands]
        results = mode.runner.run_loop(self, values, parents)
        if not any(parents):
            return list(map(wrap, results))
        record = Node(loop_op, values, {"loop": self, "results": results}, parents, np.zeros(()))
        return [_result(record, i) for i in range(len(results))]


def _result(record: Node, index: int) -> Tensor:
    value = record.params["results"][index]
    return wrap(
        value,
        Node(result_op, [record.out], {"index": index}, [record], value) if value.dtype.kind == "f" else None,
    )


class _Gradients:
    """The gradient of a loop's record: those of its results, by index. One backward loop serves all."""

    shape, dtype = (), np.dtype(float)

    def __init__(self, known: dict[int, Value]) -> None:
        self.known = known
        self.shares: dict[int, Value] | None = None

    def __add__(self, other: "_Gradients") -> "_Gradients":
        both = {i: g + other.known[i] for i, g in self.known.items() if i in other.known}
        return _Gradients(self.known | other.known | both)


def _share(
    position: int,
    xp: Any,
    g: _Gradients,
    out: Tensor,
    *operands: Value,
    loop: Loop,
    counting: bool = False,
    uses: Callable[[], _Gradients] | None = None,
    **params: Any,
) -> Value:
    if g.shares is None:
        assert out._node is not None
        used = uses().known if uses and loop.needs_uses() else None
        g.shares = _backward(out._node, operands, g.known, counting, used)
    return g.shares[position]


def _backward(
    record: Node,
    operands: Sequence[Value],
    known: dict[int, Value],
    counting: bool,
    used: dict[int, Value] | None,
) -> dict[int, Value]:
    """A loop the other way. Each step runs again from its saved carries, and pulls the gradients through.

    If `counting`, they are no gradients, but say which entries are used.
    With `used`, that is carried along beside the gradients.
    """
    loop: Loop = record.params["loop"]
    count, total = loop.carry_count, len(record.params["results"])
    carries, xs, shared = loop.parts(range(len(operands)))
    carried = [i for i in carries if operands[i].dtype.kind == "f"]
    sliced, summed = ([i for i in positions if record.parents[i] is not None] for positions in (xs, shared))
    varied, stacked = [*carried, *summed, *sliced], [i for i in known if i >= count]
    saved = [*(_result(record, total - count + i) for i in carries), *(operands[i] for i in xs)]

    def step(state: list[Any], slices: list[Any]) -> list[Any]:
        given = [*slices[: len(saved)], *(operands[i] for i in shared)]
        state, marks = state[: len(starts)], [*state[len(starts) :], *slices[len(saved) + len(stacked) :]]

        def again(point: list[Any]) -> list[Any]:
            moved = dict(zip(varied, point, strict=True))
            results = loop.step([moved.get(i, x) for i, x in enumerate(given)])
            for i, mark in zip((*carried, *stacked), marks, strict=False):
                results[i] = _marked(results[i], mark)
            # With an axis, a gradient counts as selecting: a step that nothing used contributes exactly 0.
            return [results[i][None] for i in (*carried, *stacked)]

        seeds = [g[None] for g in (*state[: len(carried)], *slices[len(saved) :][: len(stacked)])]
        run = Recording(again, [given[i] for i in varied])
        passed = [x != 0 for x in run.uses(seeds)[: len(carried)]] if marks else []
        found = run.uses(seeds) if counting else run.pull(seeds, last=True)
        for i in range(len(carried), len(state)):
            found[i] = found[i] + state[i]
        return [*found[: len(state)], *passed, *found[len(state) :]]

    def marks_of(indices: list[int]) -> list[Tensor]:
        results = record.params["results"]
        return (
            [] if used is None else [as_tensor(used.get(i, np.zeros(results[i].shape))) != 0 for i in indices]
        )

    def zeros(i: int, terms: int = 1) -> Tensor:
        x = operands[i]
        return as_tensor(np.zeros(x.shape, float if needs_doubles(x.dtype, terms) else x.dtype))

    starts = [as_tensor(known[i]) if i in known else zeros(i) for i in carried]
    starts += [zeros(i, loop.length) for i in summed]
    first = marks_of(carried)
    sequences = [*saved, *(known[i] for i in stacked), *marks_of(stacked)]
    found = mode.runner.scan(Scan(step, starts + first, sequences, loop.length, not loop.reverse, pure=True))
    return dict(zip(varied, [*found[: len(starts)], *found[len(starts) + len(first) :]], strict=True))


def _marked(x: Tensor, used: Tensor) -> Tensor:
    """`x`, of which the `used` entries count as used, whatever their gradient."""
    if x._node is None:
        return x
    value = x._read()
    return wrap(value, Node(_mark_op, [value], {"used": used}, [x._node], value))


def _past_a_mark(
    xp: Any, g: Value, out: Value, x: Value, used: Tensor, counting: bool = False, **_: Any
) -> Value:
    return used.astype(x.dtype) if counting else g


def _only_compiled(*values: Any, **params: Any) -> Any:
    raise NotImplementedError("A loop that was kept whole is run by a back end.")


loop_op = Op("scan", _only_compiled, EachInput(_share), kind="opaque", selects=True, keeps_zeros=True)
_mark_op = Op("mark", _only_compiled, [_past_a_mark], kind="opaque", selects=True, keeps_zeros=True)
result_op = Op(
    "scan_result",
    _only_compiled,
    [lambda xp, g, out, loop, index, **_: _Gradients({index: g})],
    kind="opaque",
    selects=True,
    keeps_zeros=True,
)
