"""A pass that runs the part of a program whose rows are independent a shard of rows at a time.

A thread takes a shard from its first op to its last, so it waits for no other, and the shard stays in its
cache. Sums over the rows are taken for each shard and then added. The shards depend on shapes alone, so
results do not depend on the number of threads.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tinygrad_mlp.autograd import ops
from tinygrad_mlp.autograd.core.op import Shape
from tinygrad_mlp.autograd.transforms.loops import loop_op, result_op
from tinygrad_mlp.compiler.passes.axes import PRODUCTS, Cut, cuts
from tinygrad_mlp.compiler.routine import Repeat, Routine
from tinygrad_mlp.graph.canonical import Canonical
from tinygrad_mlp.graph.program import Var

_COUNTS = range(16, 1, -2)
_LEAST_CYCLES = 20_000  # of a shard
_CYCLES_PER_SHARED_BYTE = 0.75  # of work that a shard must have, so that what all shards repeat stays small
_LEAST_SHARE = 0.7  # of the work; what is left outside must fetch its rows from every core
_MOST_WASTE = 0.1  # of the work, for padding and copying
# Arrays enter and leave a shard in C order, so these views are made on the side that uses them.
_MADE_IN_PLACE = (ops.transpose_op, ops.broadcast_op)
_MOST_VALUES = 2000  # a longer program is an unrolled loop


def _cycles(value: Var) -> float:
    assert value.op is not None
    if value.op in PRODUCTS:
        return value.size * value.args[0].shape[-1] * value.dtype.itemsize / 96
    is_free = value.op.kind == "view" and len(value.args) == 1
    size = value.args[0].size if value.op.kind == "reduce" else value.size
    return 0 if is_free else size * value.dtype.itemsize / 32


def _behind_view(x: Var, axis: int | None) -> tuple[Var, int | None]:
    """The array that is passed for a piece of `x`, and the axis along which that is cut."""
    if x.op not in _MADE_IN_PLACE:
        return x, axis
    return x.args[0], next((cut.operands[0] for cut in cuts(x) if cut.result == axis), None)


@dataclass
class _Region:
    """The values that can be computed in shards of an axis this long, and those that must wait for them."""

    rows: int
    inside: dict[Var, Cut] = field(default_factory=dict)
    after: set[Var] = field(default_factory=set)

    def add(self, value: Var) -> None:
        waits = any(
            x in self.after or (x in self.inside and self.inside[x].result is None) for x in value.args
        )
        follows = any(x in self.inside for x in value.args)
        starts = value.shape[:1] == (self.rows,) and _cycles(value) > 0
        options = cuts(value) if not waits and (follows or starts) else ()
        cut = next((c for c in options if self._fits(value, c) and (follows or c.result == 0)), None)
        if cut is not None:
            self.inside[value] = cut
        elif waits or follows:
            self.after.add(value)

    def _fits(self, value: Var, cut: Cut) -> bool:
        if cut.result is None and 2 * value.size > sum(x.size for x in value.args):
            return False  # the shards' results would be more to move than the rows are
        pairs = list(zip(value.args, cut.operands, strict=True))
        agrees = all(self.inside[x].result == axis for x, axis in pairs if x in self.inside)
        return agrees and self._divides(value, cut)

    def _divides(self, value: Var, cut: Cut) -> bool:
        pairs = zip((value, *value.args), (cut.result, *cut.operands), strict=True)
        return all(axis is None or x.shape[axis] % self.rows == 0 for x, axis in pairs)

    @property
    def cycles(self) -> float:
        return sum(map(_cycles, self.inside))

    def _is_cheap_to_cut(self, padding: int) -> bool:
        """An operand from outside is copied if it must be padded, or if its pieces are not runs of memory."""
        pairs = (
            pair for value, cut in self.inside.items() for pair in zip(value.args, cut.operands, strict=True)
        )
        sources = {_behind_view(x, axis) for x, axis in pairs if x not in self.inside and x.constant is None}
        copied = [x for x, axis in sources if axis is not None and (padding or math.prod(x.shape[:axis]) > 1)]
        cycles = sum(x.size * x.dtype.itemsize for x in copied) / 16 + self.cycles * padding / self.rows
        return cycles <= _MOST_WASTE * self.cycles

    def shards(self) -> int:
        """How many are best; 0 if they would not pay."""
        in_rows = [value for value, cut in self.inside.items() if cut.result is not None]
        if not any(x.op in PRODUCTS or (x.op and x.op.kind == "reduce") for x in in_rows):
            return 0  # elementwise ops alone fuse into one loop, which threads share as it is
        shared = {value for value, cut in self.inside.items() if cut.result is None}
        for value, cut in self.inside.items():
            if value.op in PRODUCTS:
                shared.update(x for x, axis in zip(value.args, cut.operands, strict=True) if axis is None)
        repeated = sum(x.size * x.dtype.itemsize for x in shared)
        most = self.cycles / max(_LEAST_CYCLES, repeated * _CYCLES_PER_SHARED_BYTE)
        # Two shards gain the most, so each one beyond them must bring twice the work.
        counts = [n for n in _COUNTS if 2 * n - 2 <= most and self._is_cheap_to_cut(-self.rows % n)]
        return max(counts, key=lambda n: n * (1 if self.rows % n else 5), default=0)


def split_into_shards(routine: Routine) -> None:
    values = routine.values
    if len(values) > _MOST_VALUES or any(x.op and x.op.kind == "opaque" for x in values):
        return
    work: Counter[int] = Counter()
    for value in values:
        work[value.shape[0] if value.shape else 1] += int(_cycles(value))
    if work.total() < 2 * _LEAST_CYCLES:
        return
    regions = [_Region(rows) for rows, _ in work.most_common(3) if rows > 1]
    for region in regions:
        for value in values:
            region.add(value)
    best = max((region for region in regions if region.shards()), key=lambda r: r.cycles, default=None)
    if best is not None and best.cycles > _LEAST_SHARE * work.total():
        _Sharding(best).rewrite(routine)


class _Sharding:
    """Builds the routine of one shard, and the ops around it. Rows are padded with copies of the first."""

    def __init__(self, region: _Region) -> None:
        self.region, self.count = region, region.shards()
        self.padding = -region.rows % self.count
        self.rows = (region.rows + self.padding) // self.count
        self.outer, self.inner = Canonical(), Canonical()
        self.pieces: dict[tuple[Var, int | None], Var] = {}
        self.shared: dict[Var, Var] = {}  # each input of the shard, with the operand that it stands for
        self.sliced: dict[Var, Var] = {}

    def rewrite(self, routine: Routine) -> None:
        inside, after = self.region.inside, self.region.after
        used = {x for value in inside for x in value.args}
        for value in [x for x in inside if x.op in _MADE_IN_PLACE and x not in used]:
            after.add(value)
            del inside[value]
        for value, cut in inside.items():
            self.pieces[value, cut.result] = self._computed(value, cut)
        needed = [
            *(x for value in routine.values if value in after for x in value.args),
            *(x for _, x in routine.stores),
        ]
        wanted = [x for x in dict.fromkeys(needed) if x in inside]
        pieces = [self.pieces[x, inside[x].result] for x in wanted]
        rows = [Var(x.shape, x.dtype) for x in pieces]
        step = Routine(
            [*self.shared, *self.sliced, *rows],
            self.inner.values,
            list(zip(rows, pieces, strict=True)),
            set(rows),
        )
        repeat = Repeat(step, self.count, False, [], list(range(len(rows))), len(self.shared), parallel=True)
        operands = (*self.shared.values(), *self.sliced.values())
        loop = self.outer.emit(loop_op, operands, {"repeat": repeat}, (), float)
        new = {}
        for index, (x, row) in enumerate(zip(wanted, rows, strict=True)):
            stack = self.outer.emit(result_op, [loop], {"index": index}, (self.count, *row.shape), x.dtype)
            new[x] = self._joined(stack, x, inside[x].result)
        for value in after:
            value.args = tuple(new.get(x, x) for x in value.args)
        routine.stores = [(target, new.get(x, x)) for target, x in routine.stores]
        before = [x for x in routine.values if x not in inside and x not in after]
        routine.values = [*before, *self.outer.values, *(x for x in routine.values if x in after)]

    def _shape(self, x: Var, axis: int | None) -> Shape:
        return tuple(n // self.region.rows * self.rows if i == axis else n for i, n in enumerate(x.shape))

    def _computed(self, value: Var, cut: Cut) -> Var:
        assert value.op is not None
        args = list(map(self._piece, value.args, cut.operands))
        if cut.result is None and self.padding and value.kind not in ("max", "min"):
            args = list(map(self._without_padding, args, cut.operands))
        shape = self._shape(value, cut.result)
        params = {**value.params, "shape": shape} if "shape" in value.params else value.params
        return self.inner.emit(value.op, args, params, shape, value.dtype)

    def _piece(self, x: Var, axis: int | None) -> Var:
        if (x, axis) not in self.pieces:
            self.pieces[x, axis] = self._brought_in(x, axis)
        return self.pieces[x, axis]

    def _brought_in(self, x: Var, axis: int | None) -> Var:
        shape = self._shape(x, axis)
        if x.constant is not None and (axis is None or not any(np.asarray(x.constant).strides)):
            corner: Any = (*map(slice, shape), ...)
            return self.inner.constant(np.asarray(x.constant)[corner])
        if x.op in _MADE_IN_PLACE and x.args[0].op is not x.op:
            params = {"shape": shape} if x.op is ops.broadcast_op else x.params
            return self.inner.emit(x.op, [self._piece(*_behind_view(x, axis))], params, shape, x.dtype)
        piece = Var(shape, x.dtype)
        if axis is None:
            self.shared[piece] = x
        else:
            self.sliced[piece] = self._stacked(x, axis)
        return piece

    def _without_padding(self, x: Var, axis: int | None) -> Var:
        assert axis is not None
        if x.op is ops.transpose_op:
            masked = self._without_padding(x.args[0], x.params["axes"][axis])
            return self.inner.emit(x.op, [masked], x.params, x.shape, x.dtype)
        shape = (x.shape[axis], *[1] * (len(x.shape) - axis - 1))
        real = np.arange(self.count * shape[0]) < shape[0] // self.rows * self.region.rows
        stack = self.outer.constant(real.reshape(self.count, *shape))
        mask = next((mask for mask, known in self.sliced.items() if known is stack), Var(shape, stack.dtype))
        self.sliced[mask] = stack
        return self.inner.emit(
            ops.where_op, [mask, x, self.inner.constant(x.dtype.type(0))], {}, x.shape, x.dtype
        )

    def _stacked(self, x: Var, axis: int) -> Var:
        """The pieces of `x`, along a new first axis."""
        outer, rows, before = self.outer, self.region.rows, math.prod(x.shape[:axis])
        y = outer.reshape(x, (before, rows, x.size // before // rows))
        if self.padding:
            params = {"axis": 1, "ends": (0, rows, rows + self.padding)}
            shape = (before, rows + self.padding, y.shape[2])
            y = outer.emit(ops.concatenate_op, [y, self._first(y, self.padding)], params, shape, x.dtype)
        y = self._swapped(outer.reshape(y, (before, self.count, self.rows * y.shape[2])))
        return outer.reshape(y, (self.count, *self._shape(x, axis)))

    def _joined(self, stack: Var, x: Var, axis: int | None) -> Var:
        """`x`, from the stack of its pieces."""
        outer = self.outer
        if axis is None:
            combine = ops.sum_op if x.op in PRODUCTS else x.op
            assert combine is not None
            return outer.emit(combine, [stack], {"axis": (0,), "keepdims": False}, x.shape, x.dtype)
        before, rows = math.prod(x.shape[:axis]), self.region.rows
        y = self._swapped(outer.reshape(stack, (self.count, before, stack.size // self.count // before)))
        y = outer.reshape(y, (before, rows + self.padding, x.size // before // rows))
        return outer.reshape(self._first(y, rows), x.shape)

    def _first(self, x: Var, rows: int) -> Var:
        key, shape = (slice(None), slice(rows)), (x.shape[0], rows, x.shape[2])
        return self.outer.emit(ops.getitem_op, [x], {"key": key}, shape, x.dtype)

    def _swapped(self, x: Var) -> Var:
        shape = (x.shape[1], x.shape[0], x.shape[2])
        return self.outer.emit(ops.transpose_op, [x], {"axes": (1, 0, 2)}, shape, x.dtype)
