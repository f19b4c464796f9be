"""Kernels for fused elementwise ops and reductions: a nest of loops, one of which runs on vectors."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tinygrad_mlp.compiler.native.body import Body, Kernel, cost, is_repeatable, spread
from tinygrad_mlp.compiler.native.elementwise import COSTLY, form_of, identity_of
from tinygrad_mlp.compiler.native.ir import F32, F64, Index, Pointer, Value
from tinygrad_mlp.compiler.native.machine import Target
from tinygrad_mlp.compiler.native.tiling import chunks_for
from tinygrad_mlp.compiler.passes.axes import SHORT_ROW
from tinygrad_mlp.compiler.planning.places import Place, Task
from tinygrad_mlp.compiler.planning.schedule import Step

_TALL = 512  # rows
# Longer float32 sums than this, for each lane, are added in float64. NumPy keeps them accurate by pairing.
_LONG_SUM = 512

Addresses = dict[Place, Pointer]


@dataclass
class Axis:
    size: int
    strides: dict[Place, int]
    reduced: bool = False

    def advance(self, addresses: Addresses, index: Index) -> Addresses:
        return {place: pointer.at(index, self.strides[place]) for place, pointer in addresses.items()}

    def awkwardness(self, lanes: int) -> float:
        """Roughly, instructions for each entry if this is the axis that runs on vectors."""
        scattered = sum(stride not in (0, 1) for stride in self.strides.values())
        return scattered + (len(self.strides) + 4 * self.reduced) * math.ceil(self.size / lanes) / self.size


def merged(axes: Sequence[Axis]) -> list[Axis]:
    """Largest strides outermost, and two axes made one wherever every place runs straight through both."""
    result: list[Axis] = []
    for axis in sorted(axes, key=lambda a: (a.reduced, -sum(map(abs, a.strides.values())))):
        outer = result[-1] if result and result[-1].reduced == axis.reduced else None
        if outer and all(
            outer.strides[place] == axis.size * stride for place, stride in axis.strides.items()
        ):
            result[-1] = Axis(outer.size * axis.size, axis.strides, axis.reduced)
        else:
            result.append(axis)
    return result


def axes_of(*places: Place) -> list[Axis]:
    """The loops over places of one shape."""
    sizes = places[0].shape
    return merged([Axis(n, {p: p.strides[i] for p in places}) for i, n in enumerate(sizes) if n != 1])


def lanes_for(target: Target, tasks: Sequence[Task]) -> int:
    dtypes = {place.dtype for task in tasks for place in (task.out, *task.args)}
    return target.lanes(F64 if F64 in dtypes else F32)


def runs(size: int, widths: Sequence[int]) -> list[tuple[int, int, int]]:
    """`range(size)` as (start, stop, width) for each width in turn, and then one vector of what is left."""
    result, start = [], 0
    for width in widths:
        stop = start + (size - start) // width * width
        result += [(start, stop, width)] * (stop > start)
        start = stop
    return result + [(start, size, size - start)] * (size > start)


def overlapped(start: Index, total: int, size: int) -> Index:
    """Where a block begins, if the last one is moved back to end with the axis."""
    if isinstance(start, int):
        return min(start, total - size)
    return start.at_most(total - size) if total % size else start


class Nest:
    """Loops over `axes`: the kept ones outside, the reduced ones inside, `vector` usually last of its kind.

    Where doing a point twice is harmless (`repeatable`), the last vector overlaps the one before. Otherwise
    the loop's body is written a second time, for the few entries that are left.
    """

    def __init__(
        self, kernel: Kernel, axes: Sequence[Axis], lanes: int, repeatable: bool, unroll: int = 1
    ) -> None:
        self.kernel, self.repeatable = kernel, repeatable
        self.vector = min(reversed(axes), key=lambda axis: axis.awkwardness(lanes), default=None)
        ordered = sorted(axes, key=lambda axis: axis is self.vector)
        self.kept = [axis for axis in ordered if not axis.reduced]
        self.reduced = [axis for axis in ordered if axis.reduced]
        # A tall, narrow array goes by rows, so that each thread stays with the rows that it has made.
        others = math.prod(axis.size for axis in self.kept[:-1])
        if self.kept and self.kept[-1] is self.vector and others < SHORT_ROW and self.vector.size >= _TALL:
            self.kept.insert(0, self.kept.pop())
        size = self.vector.size if self.vector else 1
        self.widths = [lanes * unroll, lanes] if size >= lanes * unroll else [lanes]

    def strided(self, addresses: Addresses) -> dict[Place, tuple[Pointer, int]]:
        return {
            place: (p, self.vector.strides[place] if self.vector else 0) for place, p in addresses.items()
        }

    def over(
        self,
        axes: Sequence[Axis],
        addresses: Addresses,
        point: Callable[..., Any],
        lanes: int = 1,
        carried: Sequence[Value] = (),
        chunks: int = 1,
    ) -> Any:
        """`carried = point(addresses, lanes, *carried)` at each point. `chunks` splits the outermost loop."""
        if not axes:
            return point(addresses, lanes, *carried)
        axis, function = axes[0], self.kernel.function
        widths = self.widths if axis is self.vector else [1]
        overlaps = self.repeatable and not axis.reduced and axis.size > widths[0]
        for start, stop, width in [(0, axis.size, widths[0])] if overlaps else runs(axis.size, widths):

            def inner(i: Index, *values: Value, width: int = width) -> Any:
                i = overlapped(i, axis.size, width) if overlaps else i
                return self.over(axes[1:], axis.advance(addresses, i), point, max(lanes, width), values)

            if chunks > 1 and start == 0:
                function.loop(*self.kernel.share(stop, chunks, width), inner, step=width)
            elif chunks > 1:
                with function.when(function.index(self.kernel.chunk).test("==", self.kernel.chunks - 1)):
                    function.loop(start, stop, inner, step=width)
            else:
                carried = function.loop(start, stop, inner, carried, width)
        return carried


def write_loop(kernel: Kernel, step: Step, target: Target) -> None:
    reductions = [task for task in step.body if task.op.kind == "reduce"]
    body = Body(kernel, step.body, step.kept)
    after = Body(kernel, step.after, step.kept, [task.out.core() for task in reductions])
    kept = [i not in (step.axes or ()) for i in range(len(step.shape))]
    strides = {place: place.strides for place in body.pointers}
    strides.update({place: spread(place.strides, kept) for place in after.pointers})
    axes = [Axis(n, {p: s[i] for p, s in strides.items()}, not kept[i]) for i, n in enumerate(step.shape)]
    lanes = lanes_for(target, step.tasks)
    work = math.prod(step.shape) * (cost(step.body) + 2 * len(body.pointers)) // lanes
    # A light reduction waits on its own last addition, so several vectors go side by side.
    light = bool(reductions) and cost(step.tasks) < 12 and math.prod(step.shape) >= 128 * lanes
    # So does a long chain of instructions, such as exp's.
    if any(task.op.name in COSTLY for task in step.body) and math.prod(step.shape) >= 32 * lanes:
        lanes *= 2
    nest = Nest(kernel, merged(axes), lanes, is_repeatable(body, after), 4 if light else 1)

    def point(addresses: Addresses, lanes: int) -> None:
        if reductions:
            after.run(nest.strided(addresses), lanes, _reduce(nest, body, reductions, addresses, lanes))
        else:
            body.run(nest.strided(addresses), lanes)

    def row(addresses: Addresses, _: int) -> None:
        """What is the same all along a row is read once."""
        along = nest.kept[-1]
        same = {place: addresses[place].load() for place in body.loads if not along.strides[place]}
        nest.over(
            [along],
            addresses,
            lambda at, n: body.run(nest.strided(at), n, {p: x.splat(n) for p, x in same.items()}),
        )

    by_rows = not reductions and len(nest.kept) > 1 and nest.kept[-1] is nest.vector
    outer, visit = (nest.kept[:-1], row) if by_rows else (nest.kept, point)
    nest.over(outer, body.pointers | after.pointers, visit, chunks=chunks_for(work))


def _reduce(
    nest: Nest, body: Body, tasks: list[Task], addresses: Addresses, lanes: int
) -> dict[Place, Value]:
    """The inner loops: run `body` along the reduced axes, and give each reduction's result."""
    across = nest.vector is not None and nest.vector.reduced  # the lanes are combined at the end
    if nest.vector is not None and across:
        lanes = min(nest.widths[0], 1 << (nest.vector.size - 1).bit_length())
    terms = math.prod(axis.size for axis in nest.reduced) // (lanes if across else 1)
    forms: list[Any] = [form_of(task) for task in tasks]

    def dtype_of(task: Task) -> np.dtype[Any]:
        return (
            F64 if task.out.dtype == F32 and task.op.name == "sum" and terms > _LONG_SUM else task.out.dtype
        )

    def point(addresses: Addresses, width: int, *totals: Value) -> list[Value]:
        found = body.run(nest.strided(addresses), width)
        return [
            form(total, found[task].cast(total.dtype).padded(lanes, identity_of(task)))
            for form, task, total in zip(forms, tasks, totals, strict=True)
        ]

    start = [nest.kernel.function.constant(identity_of(task), dtype_of(task), lanes) for task in tasks]
    inside = {place: addresses[place] for place in body.pointers}
    totals = nest.over(nest.reduced, inside, point, 1 if across else lanes, start)
    return {
        task.out.core(): (total.fold(form) if across else total).cast(task.out.dtype)
        for form, task, total in zip(forms, tasks, totals, strict=True)
    }
