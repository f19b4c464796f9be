"""The NumPy back end's stand-in for fusion: a run of elementwise ops on large arrays goes a block at a time.

Each block passes through all the ops while it is in the cache.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from tinygrad_mlp.compiler.places import Place, Task

_BLOCK_BYTES = 1 << 17
_MOST_BLOCKS = 16  # they are written out one by one


def _layout(task: Task) -> object:
    """What tasks must share to go in blocks together; the task itself if it cannot."""
    out = task.out
    if task.op.kind != "elementwise" or out.size * 4 < 2 * _BLOCK_BYTES or out.size != out.buffer.size:
        return task
    fits = all(
        not any(x.strides) or (x.strides == out.core().strides and x.size == x.buffer.size)
        for x in task.operands()
    )
    return out.core()[2:] if fits and out.dense else task


def in_blocks(tasks: list[Task]) -> Iterator[Task]:
    for _, group in itertools.groupby(tasks, _layout):
        run = list(group)
        if len(run) < 3:
            yield from run
            continue
        size = run[0].out.size
        block = max(_BLOCK_BYTES // max(task.out.dtype.itemsize for task in run), -(-size // _MOST_BLOCKS))
        for start in range(0, size, block):
            count = min(block, size - start)
            for task in run:
                args = [_cut(x, start, count) for x in task.operands()]
                yield replace(task, args=args, out=_cut(task.out.core(), start, count))


def _cut(place: Place, start: int, count: int) -> Place:
    return Place(place.buffer, start, (count,), (1,)) if any(place.strides) else place.picked([])
