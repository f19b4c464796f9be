"""The kernel of a `scan`: a loop that calls the kernels of its step."""

from tinygrad_mlp.compiler.native.body import Kernel
from tinygrad_mlp.compiler.native.ir import I64, Index, Pointer
from tinygrad_mlp.compiler.planning.places import Place, Task
from tinygrad_mlp.compiler.routine import Repeat


def write_repeat(kernel: Kernel, task: Task) -> None:
    repeat: Repeat = task.params["repeat"]
    function = kernel.function
    calls: list[tuple[Kernel, Pointer]] = []
    moving: list[tuple[Pointer, Pointer, int]] = []  # a cell of a table, its first row, and the rows' stride
    for inner in repeat.kernels:
        table = function.local(len(inner.operands), I64)
        calls.append((inner, table))
        kernel.scratch_bytes = max(kernel.scratch_bytes, inner.scratch_bytes)
        for cell, (buffer, offset) in enumerate(inner.operands):
            place = Place(buffer, 0, (), ()) if buffer.position is None else task.args[buffer.position]
            start = kernel.pointer(place).at(offset)
            if buffer.position is not None and buffer.position >= repeat.first_moving:
                moving.append((table.at(cell), start, place.strides[0]))
            else:
                table.at(cell).point_to(start)

    def step(i: Index) -> None:
        row = repeat.length - 1 - i if repeat.reverse else i
        for cell, start, stride in moving:
            cell.point_to(start.at(row, stride))
        for inner, table in calls:
            with function.when(function.call(inner.function, [table, 0, function.args[2]]) > 0):
                function.finish(1)

    function.loop(0, repeat.length, step)
