"""Runs a list of kernels in one call from Python.

One small native function serves every program: the program is a table that it reads. It takes the addresses
of a call's arrays from the array objects themselves each time, so no pointer outlives the memory behind it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.compiler.native import cpython, machine, threads
from tinygrad_mlp.compiler.native.body import Kernel
from tinygrad_mlp.compiler.native.ir import I64, Function, Index, Value
from tinygrad_mlp.compiler.native.pacing import Paced
from tinygrad_mlp.compiler.planning.memory import aligned, in_lines
from tinygrad_mlp.compiler.planning.places import address

# The table's header. A patch is (operand's address, array's position, byte offset).
# A step is (kernel, operands, chunks).
_PATCHES, _PATCH_COUNT, _STEPS, _STEP_COUNT, _SCRATCH, _SCRATCH_BYTES, _THREADS, _POOL, _DISPATCHER = range(9)


@functools.cache
def _interpreter() -> Function:
    """`(table, arrays, repeats)`: returns 1 if a check failed."""
    function = Function(I64, I64, None)
    table, arrays, repeats = function.args
    scratch, thread_count = table.at(_SCRATCH).follow(), table.at(_THREADS).load()

    def patch(i: Index) -> None:
        row = table.at(_PATCHES).follow().at(i, 3)
        data = cpython.data_of_item(arrays, row.at(1).load())
        row.follow().store(data.load() + row.at(2).load())

    def step(i: Index) -> None:
        row = table.at(_STEPS).follow().at(i, 3)
        chunks = row.at(2).load()
        status = function.local(1, I64)
        status.store(function.index(-1))
        with function.when((chunks > 1) & (thread_count > 1)):
            job = [
                thread_count,
                row.load(),
                row.at(1).load(),
                chunks,
                table.at(_SCRATCH).load(),
                table.at(_SCRATCH_BYTES).load(),
            ]
            status.store(function.call(table.at(_DISPATCHER).follow(), [table.at(_POOL).follow(), *job]))

        def alone(chunk: Index, failed: Value) -> list[Value]:
            return [failed | function.call(row.follow(), [row.at(1).follow(), chunk, scratch])]

        with function.when(status.load() < 0):
            status.store(function.loop(0, chunks, alone, [function.index(0)])[0])
        with function.when(status.load() > 0):
            function.finish(1)

    with function.when(table.at(_PATCH_COUNT).load() > 0):
        function.loop(0, table.at(_PATCH_COUNT).load(), patch)
    function.loop(0, repeats, lambda _: function.loop(0, table.at(_STEP_COUNT).load(), step))
    return function.finish()


def interpreter() -> Function:
    return cpython.entry_point(_interpreter())


def segment(kernels: Sequence[Kernel], code: dict[str, machine.Code], threaded: bool) -> Callable[..., Any]:
    """`run(arrays, repeats)` for these kernels in order."""
    operands = np.zeros(sum(len(kernel.operands) for kernel in kernels), I64)
    patches, steps, cell = [], [], 0
    start = address(operands)
    for kernel in kernels:
        steps.append((code[kernel.function.name].address, start + 8 * cell, kernel.chunks))
        for buffer, offset in kernel.operands:
            if buffer.array is None:
                patches.append((start + 8 * cell, buffer.position, offset * buffer.dtype.itemsize))
            else:
                operands[cell] = address(buffer.array) + offset * buffer.dtype.itemsize
            cell += 1

    pool = threads.pool() if threaded and any(kernel.chunks > 1 for kernel in kernels) else None
    scratch_bytes = in_lines(max(kernel.scratch_bytes for kernel in kernels))
    scratch = aligned((scratch_bytes * (pool.most if pool else 1),), np.dtype(np.uint8))
    patch_rows, step_rows = np.array(patches, I64), np.array(steps, I64)
    header = [
        address(patch_rows),
        len(patches),
        address(step_rows),
        len(steps),
        address(scratch),
        scratch_bytes,
        1,
    ]
    table = np.array(header + ([pool.address, pool.dispatcher.address] if pool else []), I64)

    memory = [buffer.array for kernel in kernels for buffer, _ in kernel.operands]
    owned = table, code, operands, patch_rows, step_rows, scratch, memory
    run = cpython.builtin(code[interpreter().name].address, owned)
    return run if pool is None else Paced(run, table[_THREADS : _THREADS + 1], pool.threads)
