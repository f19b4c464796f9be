"""Small gradients lie side by side in one array, so the NumPy back end can scale them all in one call."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from tinygrad_mlp.autograd import ops
from tinygrad_mlp.compiler.planning.memory import CACHE_LINE, aligned
from tinygrad_mlp.compiler.planning.places import Buffer, Place, Task, address, whole

_SMALL = 4096  # entries; on more, a call's own cost no longer counts


def side_by_side(likes: Sequence[Any]) -> list[NDArray[Any]]:
    """Arrays with the shapes and dtypes of `likes`. The small ones of a dtype are parts of one array."""
    arrays: dict[int, NDArray[Any]] = {}
    for dtype in {x.dtype for x in likes}:
        small = [i for i, x in enumerate(likes) if x.dtype == dtype and x.size <= _SMALL]
        line = CACHE_LINE // dtype.itemsize
        starts = list(itertools.accumulate((-(-likes[i].size // line) * line for i in small), initial=0))
        shared = aligned((starts[-1],), dtype)
        shared[:] = 0
        for i, start in zip(small, starts, strict=False):
            arrays[i] = shared[start : start + likes[i].size].reshape(likes[i].shape)
    return [arrays[i] if i in arrays else aligned(x.shape, x.dtype) for i, x in enumerate(likes)]


def scale_together(tasks: list[Task], fixed: Mapping[int, NDArray[Any]]) -> list[Task]:
    """Join products of neighbours with one number. `fixed` is `Routine.fixed`."""
    writes = Counter(task.out.buffer for task in tasks)
    written = {task.out.buffer: index for index, task in enumerate(tasks)}
    groups: dict[tuple[int, Place], list[tuple[int, NDArray[Any]]]] = defaultdict(list)
    for index, task in enumerate(tasks):
        out = task.out
        if (
            task.op is not ops.multiply
            or not out.buffer.temporary
            or out.buffer.alias
            or writes[out.buffer] > 1
        ):
            continue
        factor, x = sorted(task.args, key=lambda place: len(place.shape))
        array = fixed.get(x.buffer.home.position)  # type: ignore[arg-type]
        if array is None or factor.shape or not (factor.dtype == x.dtype == out.dtype):
            continue
        if x == whole(x.buffer, array.shape) and out == whole(out.buffer, array.shape):
            group = groups[id(array.base), factor]
            ready = not group or written.get(x.buffer, -1) < group[0][0]  # by the time the first one is
            if ready and not any(array is other for _, other in group):  # each result needs its own place
                group.append((index, array))

    joined: list[Task | None] = list(tasks)
    for (_, factor), group in groups.items():
        if len(group) < 2:
            continue
        shared: Any = group[0][1].base
        starts = [(address(array) - address(shared)) // shared.itemsize for _, array in group]
        end = max(start + array.size for start, (_, array) in zip(starts, group, strict=True))
        if end - min(starts) > 2 * sum(array.size + CACHE_LINE for _, array in group):
            continue  # mostly other arrays lie between them
        results = aligned(shared.shape, shared.dtype)
        for start, (index, array) in zip(starts, group, strict=True):
            tasks[index].out.buffer.array, joined[index] = results[start : start + array.size], None
        source, out = (_run_of(memory[min(starts) : end]) for memory in (shared, results))
        joined[group[0][0]] = Task(ops.multiply, [source, factor], out)
    return [task for task in joined if task is not None]


def _run_of(memory: NDArray[Any]) -> Place:
    return whole(Buffer(memory.size, memory.dtype, array=memory), memory.shape)
