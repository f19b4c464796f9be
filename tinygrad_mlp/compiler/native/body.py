"""What all kernels share: their signature, and the fused tasks that they run at each point of their loops."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.core.op import Shape
from tinygrad_mlp.compiler.native.elementwise import COSTLY, form_of
from tinygrad_mlp.compiler.native.ir import I64, Function, Index, Pointer, Value
from tinygrad_mlp.compiler.planning.places import Buffer, Place, Task

Span = tuple[Index, Index]


class Kernel:
    """`kernel(operands, chunk, scratch)` does one of `chunks` independent parts; 1 means a failed check.

    `operands` is a table of addresses, so steps that differ only in their buffers share their code.
    """

    def __init__(self, splits: bool) -> None:
        self.function = Function(I64, None, I64)
        self._splits = splits
        self.operands: list[tuple[Buffer, int]] = []
        self.chunks = 1
        self.scratch_bytes = 0
        self._pointers: dict[tuple[Buffer, int], Pointer] = {}

    @property
    def chunk(self) -> Index:
        return self.function.args[1] if self.chunks > 1 else 0

    def pointer(self, place: Place) -> Pointer:
        """Call it outside loops and branches the first time."""
        key = place.buffer.home, place.offset
        if key not in self._pointers:
            self._pointers[key] = self.function.args[0].at(len(self.operands)).follow(place.dtype)
            self.operands.append(key)
        return self._pointers[key]

    def scratch(self, count: int, dtype: np.dtype[Any]) -> Pointer:
        """Room that only the running thread uses."""
        self.scratch_bytes = max(self.scratch_bytes, count * dtype.itemsize)
        return self.function.args[2].to(dtype)  # type: ignore[no-any-return]

    def share(self, total: int, chunks: int, multiple: int = 1) -> Span:
        """Split `range(total)` into about `chunks` parts, and give this call's."""
        size = ceil_div(ceil_div(total, chunks if self._splits else 1), multiple) * multiple
        self.chunks = ceil_div(total, size) if total else 1
        return span(self.chunk, size, total)


def span(number: Any, size: int, total: int) -> Span:
    """Where part `number` starts and stops, among the parts of this size."""
    if size >= total:
        return 0, total
    start = number * size
    return start, (start + size).at_most(total)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def cost(tasks: Sequence[Task]) -> int:
    """Roughly, vector instructions for each point."""
    return sum(
        20 if task.op.name in COSTLY else 8 if task.op.name in ("divide", "sqrt") else 1 for task in tasks
    )


class Body:
    """Tasks of one shape. Values pass between them in registers; `loads` and `stores` touch memory."""

    def __init__(
        self, kernel: Kernel, tasks: Sequence[Task], kept: set[Buffer], given: Sequence[Place] = ()
    ) -> None:
        self.tasks = tasks
        self._operands = [task.operands() for task in tasks]
        made = [*given, *(task.out.core() for task in tasks if task.op.kind != "reduce")]
        held = {
            place for place in made if place.buffer.temporary
        }  # a caller's array is read before it is replaced
        read = dict.fromkeys(place for places in self._operands for place in places if place not in held)
        self.loads = [place for place in read if any(place.strides)]
        self.stores = [place for place in made if place.buffer in kept]
        self._function = kernel.function
        # Other constants are read from memory, so that a changed setting finds its kernels compiled already.
        self._fixed = {place: place.number for place in read if is_whole(place.number)}
        self._scalars = {
            place: kernel.pointer(place).load()
            for place in read
            if not any(place.strides) and place not in self._fixed
        }
        self.pointers = {place: kernel.pointer(place) for place in self.loads + self.stores}

    def run(
        self, at: dict[Place, tuple[Pointer, int]], lanes: int, given: dict[Place, Value] | None = None
    ) -> dict[Task, Value]:
        """One point, given each place's address and stride between lanes. Returns what is to be reduced."""
        values = dict(given or {})
        values.update(
            {place: self._function.constant(x, place.dtype, lanes) for place, x in self._fixed.items()}
        )
        values.update({place: x.splat(lanes) for place, x in self._scalars.items()})
        values.update(
            {place: at[place][0].load(lanes, at[place][1]) for place in self.loads if place not in values}
        )
        reduced = {}
        for task, operands in zip(self.tasks, self._operands, strict=True):
            if task.op.kind == "reduce":
                reduced[task] = values[operands[0]]
            else:
                form = form_of(task)
                assert form is not None
                values[task.out.core()] = form(*(values[place] for place in operands)).cast(task.out.dtype)
        for place in self.stores:  # after all loads, so a result may replace an input
            at[place][0].store(values[place], at[place][1])
        return reduced


def is_whole(number: Any) -> bool:
    return number is not None and float(number).is_integer()


def is_repeatable(*bodies: Body) -> bool:
    """Whether running a point again changes nothing: nothing that is written is also read."""
    written = {place.buffer.home for body in bodies for place in body.stores}
    return not any(place.buffer.home in written for body in bodies for place in body.loads)


def spread(strides: Shape, present: Sequence[bool]) -> Shape:
    """Strides over more axes: 0 along those that are not `present`."""
    remaining = iter(strides)
    return tuple(next(remaining) if here else 0 for here in present)
