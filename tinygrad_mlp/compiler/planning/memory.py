"""Plans memory: results go straight to where they are stored, and temporaries share room."""

import itertools
import math
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tinygrad_mlp.autograd import ops
from tinygrad_mlp.autograd.core.op import Shape
from tinygrad_mlp.compiler.passes.liveness import can_fail
from tinygrad_mlp.compiler.planning.places import Buffer, Place, Task, address
from tinygrad_mlp.compiler.planning.schedule import Step

CACHE_LINE = 64


def aligned(shape: Shape, dtype: np.dtype[Any]) -> NDArray[Any]:
    """An array that starts on a cache line. Views of it refer to it, as they would to one that NumPy made."""
    memory = _Raw(math.prod(shape) * dtype.itemsize + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -address(memory) % CACHE_LINE)


def in_lines(size: int) -> int:
    """So many bytes, rounded up to whole cache lines."""
    return -(-size // CACHE_LINE) * CACHE_LINE


def is_aligned(array: Any) -> bool:
    """Whether `aligned` made this very array."""
    return type(array.base) is _Raw


class _Raw(np.ndarray[Any, Any]):
    """A view's `base` skips arrays that do not own their memory, but not as far as one of another type."""


class _Uses:
    """When each buffer is read and written, in step numbers."""

    def __init__(self, steps: list[Step]) -> None:
        self.reads: dict[Buffer, list[tuple[int, Task]]] = defaultdict(list)
        self.writes: dict[Buffer, list[tuple[int, Task]]] = defaultdict(list)
        self.last_failure = -1
        for index, step in enumerate(steps):
            for task in step.tasks:
                for buffer in task.written:
                    self.writes[buffer].append((index, task))
                for place in task.args:
                    self.reads[place.buffer].append((index, task))
                if can_fail(task.op, task.params):
                    self.last_failure = index

    def last(self, buffer: Buffer) -> int:
        return max(uses[-1][0] for uses in (self.reads[buffer], self.writes[buffer]) if uses)


def plan(steps: list[Step], fresh: set[int]) -> list[Step]:
    """Give every temporary its memory. Returns the steps that are still needed."""
    uses = _Uses(steps)
    steps_left = [step for step in steps if not _stored_directly(step, steps, uses, fresh)]
    uses = _Uses(steps_left)
    for index, step in enumerate(steps_left):
        if step.kind == "numpy" and step.head is not None:
            _reuse_input(index, step.head, uses)
    _allocate(steps_left)
    return steps_left


def _laid_like(a: Place, b: Place) -> bool:
    """Whether `a` is all of a temporary, in the same order as `b`."""
    same = a.core()[1:] == b.core()[1:] and a.dtype == b.dtype and a.buffer.size == b.buffer.size == a.size
    return same and a.buffer.temporary and a.buffer.alias is None


def _stored_directly(step: Step, steps: list[Step], uses: _Uses, fresh: set[int]) -> bool:
    """Drop a step that only copies a temporary to the caller's array, by putting the temporary there."""
    task = step.tasks[0]
    target = task.out
    if len(step.tasks) > 1 or task.op is not ops.copy_op or target.buffer.temporary:
        return False

    def can_move(source: Place) -> bool:
        if not _laid_like(source, target):
            return False
        start, writer = uses.writes[source.buffer][0]
        in_place = writer.op.kind == "elementwise" and all(
            arg == writer.out._replace(buffer=target.buffer)
            for arg in writer.args
            if arg.buffer is target.buffer
        )
        later = itertools.takewhile(lambda use: use[0] >= start, reversed(uses.reads[target.buffer]))
        if any(not (reader is writer and in_place) for _, reader in later):
            return False
        return start > uses.last_failure or target.buffer.position in fresh

    def input_to_move(start: int, writer: Task) -> Place | None:
        """A chain of elementwise calls then runs in place, and one that passes its input on does nothing."""
        passed = _passed_through(writer)
        chained = writer.args if steps[start].kind == "numpy" and writer.op.kind == "elementwise" else []
        alike = (x for x in (chained if passed is None else [passed]) if _laid_like(x, writer.out))
        return next((x for x in alike if len(uses.reads[x.buffer]) == 1 and can_move(x)), None)

    if not can_move(task.args[0]):
        return False
    source: Place | None = task.args[0]
    while source is not None:
        source.buffer.alias = target.buffer
        source = input_to_move(*uses.writes[source.buffer][0])
    return True


def _passed_through(task: Task) -> Place | None:
    return task.args[0] if task.op is ops.flush else task.args[1] if task.op is ops.keep_zero else None


def _reuse_input(index: int, task: Task, uses: _Uses) -> None:
    """Let an elementwise op overwrite an input that nothing needs afterwards."""
    out = task.out.buffer
    if task.op.kind != "elementwise" or not out.temporary or out.alias or len(uses.writes[out]) > 1:
        return
    if out.size == 1:  # NumPy takes a slower path for a scalar that is both input and output
        return
    passed = _passed_through(task)
    for arg in task.args if passed is None else [passed]:
        home = arg.buffer.home
        alone = all(other == arg for other in task.args if other.buffer is arg.buffer)
        if alone and uses.last(arg.buffer) == index and _laid_like(arg._replace(buffer=home), task.out):
            out.alias = home
            return


def _allocate(steps: list[Step]) -> None:
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    kept = {buffer.home for step in steps for buffer in step.kept}
    for index, step in enumerate(steps):
        for task in step.tasks:
            for place in (*task.args, task.out):
                if place.buffer.home.temporary and place.buffer.home in kept:
                    first.setdefault(place.buffer.home, index)
                    last[place.buffer.home] = index
    events = sorted(
        [(i, 0, n, b) for n, (b, i) in enumerate(first.items())]
        + [(i, 1, n, b) for n, (b, i) in enumerate(last.items())]
    )
    free: dict[int, list[int]] = defaultdict(list)  # by size; the last one freed is the warmest
    offsets: dict[Buffer, int] = {}
    total = 0
    for index, ends, _, buffer in events:
        size = in_lines(buffer.size * buffer.dtype.itemsize)
        if ends:
            free[size].append(offsets[buffer])
            steps[index].freed.append(buffer)
        elif free[size]:
            offsets[buffer] = free[size].pop()
        else:
            offsets[buffer], total = total, total + size
    arena = aligned((total,), np.dtype(np.uint8))
    for buffer, offset in offsets.items():
        buffer.array = np.ndarray(buffer.size, buffer.dtype, arena, offset)
