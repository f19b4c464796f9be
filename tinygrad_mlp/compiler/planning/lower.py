"""Gives each value a place. Views become strides, and ops that only move entries become copies."""

from typing import Any

import numpy as np

from tinygrad_mlp.autograd import ops
from tinygrad_mlp.autograd.transforms.loops import loop_op, result_op
from tinygrad_mlp.compiler.passes.axes import is_narrow
from tinygrad_mlp.compiler.planning.places import Buffer, Place, Task, padding, whole
from tinygrad_mlp.compiler.routine import Repeat, Routine
from tinygrad_mlp.graph.program import Var


def lower(routine: Routine, native: bool) -> tuple[list[Task], list[Task]]:
    """The tasks that compute the values, and the copies that store them."""
    lowering = _Lowering(routine, native)
    for value in routine.values:
        lowering.places[value] = lowering.compute(value)
    stored = {lowering.places[target].buffer for target, _ in routine.stores}
    stores = []
    for target, value in routine.stores:
        source = lowering.place(value)
        if source.buffer in stored:  # another store may overwrite it first
            source = lowering.copied(source)
        if source.size:
            stores.append(Task(ops.copy_op, [source], lowering.places[target]))
    return lowering.tasks, stores


def _is_basic(key: tuple[Any, ...]) -> bool:
    return not any(part is ops.ARRAY or isinstance(part, bool) for part in key)


def _constant(array: Any) -> Place:
    if array.size and not any(array.strides):
        memory = np.array(array.flat[:1])
        return whole(Buffer(1, array.dtype, constant=True, array=memory), ()).stretched(array.shape)
    by_columns = is_narrow(array.shape) or (array.flags.f_contiguous and not array.flags.c_contiguous)
    memory = array.ravel("F" if by_columns else "C")
    return whole(Buffer(array.size, array.dtype, constant=True, array=memory), array.shape, by_columns)


class _Lowering:
    def __init__(self, routine: Routine, native: bool) -> None:
        self.native = native
        self.tasks: list[Task] = []
        self.results: dict[Var, dict[int, Place]] = {}  # of each loop
        self.made: dict[Buffer, Place] = {}
        self.places = {
            var: whole(Buffer(var.size, var.dtype, position), var.shape)
            for position, var in enumerate(routine.arrays)
        }
        # What is flattened next must lie by rows, or it would have to be copied.
        self.by_rows = {v.args[0] for v in routine.values if v.op is ops.reshape_op and len(v.shape) < 2}
        self.by_rows.update(value for _, value in routine.stores)

    def place(self, var: Var) -> Place:
        if var not in self.places:
            self.places[var] = _constant(var.constant)
        return self.places[var]

    def copied(self, source: Place) -> Place:
        out = whole(Buffer(source.size, source.dtype), source.shape)
        self.copy(source, out)
        return out

    def copy(self, source: Place, out: Place | None) -> None:
        assert out is not None
        # A flattened result is copied in the shape that it was made in, so that the copy can join its loop.
        made = self.made.get(source.buffer)
        if made and made == whole(made.buffer, made.shape) and source == whole(made.buffer, (out.size,)):
            shaped = out.viewed(ops.reshape_op, {"shape": made.shape}) if made.size == out.size else None
            source, out = (made, shaped) if shaped else (source, out)
        if out.size:
            self.tasks.append(
                Task(ops.copy_op if source.dtype == out.dtype else ops.astype_op, [source], out)
            )

    def repeat(self, value: Var, args: list[Place]) -> Place:
        """A loop's step takes its arrays in C order, and changes the carries in place."""
        repeat: Repeat = value.params["repeat"]
        count, rows = len(repeat.carried), repeat.step.arrays[len(args) :]
        carries = [self.copied(x) for x in args[:count]]
        given = [x if x.strides == whole(x.buffer, x.shape).strides else self.copied(x) for x in args[count:]]
        stacks = [whole(Buffer(repeat.length * x.size, x.dtype), (repeat.length, *x.shape)) for x in rows]
        self.results[value] = dict(zip(repeat.carried + repeat.stacked, carries + stacks, strict=True))
        done = whole(Buffer(1, np.dtype(bool)), ())
        self.tasks.append(Task(loop_op, carries + given + stacks, done, value.params, carries + stacks))
        return done

    def compute(self, value: Var) -> Place:
        op, params = value.op, value.params
        assert op is not None
        args = [self.place(arg) for arg in value.args]
        if op is loop_op:
            return self.repeat(value, args)
        if op is result_op:
            return self.results[value.args[0]][params["index"]]
        if op.kind == "view" and _is_basic(params.get("key", ())):
            view = args[0].viewed(op, params) or self.copied(args[0]).viewed(op, params)
            assert view is not None
            return view
        if op is ops.checked:  # the values pass through as they are; only the condition is read
            ok = args[1]
            if params.get("finite"):
                self.tasks.append(Task(op, [ok, ok], whole(Buffer(1, np.dtype(bool)), ()), params))
                return args[0]
            self.tasks.append(Task(op, [ok, ok], whole(Buffer(ok.size, ok.dtype), ok.shape), params))
            return args[0]
        by_columns = is_narrow(value.shape) and value not in self.by_rows
        out = whole(Buffer(value.size, value.dtype), value.shape, by_columns)

        self.made[out.buffer] = out

        def part(key: tuple[Any, ...]) -> Place | None:
            return out.viewed(ops.getitem_op, {"key": key})

        if op is ops.concatenate_op and (self.native or len(args) < 4):
            ends, before = params["ends"], (slice(None),) * params["axis"]
            for piece, start, stop in zip(args, ends, ends[1:], strict=False):
                self.copy(piece, part((*before, slice(start, stop))))
        elif op is ops.setitem_op:
            self.copy(args[0], out)
            if _is_basic(params["key"]):
                self.copy(args[1], part(params["key"]))
            else:
                self.tasks.append(Task(op, args[1:], out, params))  # writes over what is there
        elif op is ops.scatter:
            filled = part(params["key"]) if _is_basic(params["key"]) else None
            for gap in _gaps(out, filled):
                self.copy(padding(value.dtype), gap)
            if filled is None:
                self.tasks.append(Task(op, args, out, params))  # adds to what is there
            else:
                self.copy(args[0], filled)
        else:
            self.tasks.append(Task(op, args, out, params))
        return out


def _gaps(out: Place, filled: Place | None) -> list[Place]:
    """Places that cover what `filled` leaves of `out`: only the two ends, where it is one unbroken run."""
    if filled is None or not filled.dense:
        return [out]
    end = filled.offset + filled.size
    return [Place(out.buffer, 0, (filled.offset,), (1,)), Place(out.buffer, end, (out.size - end,), (1,))]
