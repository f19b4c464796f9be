"""The kernel of a `Repeat`: a loop that calls the kernels of its step."""

import functools

import numpy as np

from tinygrad_mlp.compiler.native.body import Kernel
from tinygrad_mlp.compiler.native.ir import I64, Index, Pointer
from tinygrad_mlp.compiler.planning.memory import in_lines
from tinygrad_mlp.compiler.planning.places import Buffer, Place, Task, address
from tinygrad_mlp.compiler.routine import Repeat


def write_repeat(kernel: Kernel, task: Task) -> None:
    repeat: Repeat = task.params["repeat"]
    function, own = kernel.function, _in_scratch(kernel, repeat)
    calls: list[tuple[Kernel, Pointer]] = []
    moving: list[tuple[Pointer, Pointer, int]] = []  # a cell of a table, its first row, and the rows' stride
    for inner in repeat.kernels:
        table = function.local(len(inner.operands), I64)
        calls.append((inner, table))
        for cell, (buffer, offset) in enumerate(inner.operands):
            place = Place(buffer, 0, (), ()) if buffer.position is None else task.args[buffer.position]
            start = (own.get(buffer) or kernel.pointer(place)).at(offset)
            if buffer.position is not None and buffer.position >= repeat.first_moving:
                moving.append((table.at(cell), start, place.strides[0]))
            else:
                table.at(cell).point_to(start)

    def call(inner: Kernel, table: Pointer, chunk: Index) -> None:
        with function.when(function.call(inner.function, [table, chunk, function.args[2]]) > 0):
            function.finish(1)

    def step(i: Index) -> None:
        row = repeat.length - 1 - i if repeat.reverse else i
        for cell, start, stride in moving:
            cell.point_to(start.at(row, stride))
        for inner, table in calls:
            function.loop(0, inner.chunks, functools.partial(call, inner, table))

    function.loop(*kernel.share(repeat.length, repeat.length if repeat.parallel else 1), step)


def _in_scratch(kernel: Kernel, repeat: Repeat) -> dict[Buffer, Pointer]:
    """Steps that run side by side keep their temporaries in the thread's scratch, after their kernels'."""
    used = in_lines(max((inner.scratch_bytes for inner in repeat.kernels), default=0))
    buffers = (buffer for inner in repeat.kernels for buffer, _ in inner.operands if repeat.parallel)
    starts = {x: address(x.array) for x in buffers if x.temporary and x.array is not None}
    first = min(starts.values(), default=0)
    size = max((start - first + x.size * x.dtype.itemsize for x, start in starts.items()), default=0)
    scratch = kernel.scratch(used + size, np.dtype(np.uint8))
    return {x: scratch.at(used + start - first).to(x.dtype) for x, start in starts.items()}
