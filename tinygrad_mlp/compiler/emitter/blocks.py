"""The NumPy back end's stand-in for fusion: a run of elementwise ops on large arrays goes a block at a time.

Each block passes through all the ops while it is in the cache.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

from tinygrad_mlp.compiler.planning.memory import CACHE_LINE, aligned
from tinygrad_mlp.compiler.planning.places import Buffer, Place, Task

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


def count_uses(tasks: Iterable[Task]) -> Counter[Buffer]:
    return Counter(place.buffer.home for task in tasks for place in (*task.args, task.out))


def in_blocks(tasks: list[Task], uses: Counter[Buffer]) -> Iterator[Task]:
    """`uses` counts those of the whole program."""
    for _, group in itertools.groupby(tasks, _layout):
        run = list(group)
        yield from run if len(run) < 3 else _blocks(run, uses)


def _blocks(run: list[Task], uses: Counter[Buffer]) -> Iterator[Task]:
    size = run[0].out.size
    count = min(round(size * max(task.out.dtype.itemsize for task in run) / _BLOCK_BYTES), _MOST_BLOCKS)
    block = -(-size // (max(count, 1) * CACHE_LINE)) * CACHE_LINE  # equal ones, each as aligned as the first
    # A temporary that lives only in this run needs room for one block. The first few get their own.
    inside = [
        buffer for buffer, count in count_uses(run).items() if buffer.temporary and count == uses[buffer]
    ]
    rooms = {
        b: Buffer(block, b.dtype, array=aligned((block,), b.dtype)) for b in inside[:4] if b.size == size
    }

    def cut(place: Place, start: int) -> Place:
        if not any(place.strides):
            return place.picked([])
        room = rooms.get(place.buffer.home)
        return Place(room or place.buffer, 0 if room else start, (min(block, size - start),), (1,))

    for start in range(0, size, block):
        for task in run:
            yield replace(
                task, args=[cut(x, start) for x in task.operands()], out=cut(task.out.core(), start)
            )
