"""Kernels that read, write or add rows at positions given by integer arrays. Every position is checked."""

import math

import numpy as np

from tinygrad_mlp.autograd import ops
from tinygrad_mlp.autograd.ops.keys import Key, place_of_arrays
from tinygrad_mlp.compiler.native.body import Kernel
from tinygrad_mlp.compiler.native.ir import F32, I64
from tinygrad_mlp.compiler.native.loops import Addresses, Axis, Nest, axes_of, merged
from tinygrad_mlp.compiler.native.machine import Target
from tinygrad_mlp.compiler.native.tiling import chunks_for
from tinygrad_mlp.compiler.planning.places import Task

_MOST_TERMS = 1 << 15  # more may meet in one float32 entry than it can add up; `add_at` takes doubles


def is_supported(task: Task) -> bool:
    plain = bool not in map(type, task.params["key"]) and all(
        index.dtype.kind in "iu" for index in task.args[1:]
    )
    if task.op is not ops.scatter:
        return plain
    terms = math.prod(np.broadcast_shapes(*(index.shape for index in task.args[1:])))
    return plain and task.out.dtype.kind != "b" and (task.out.dtype != F32 or terms <= _MOST_TERMS)


def _indexed_axes(key: Key, ndim: int) -> list[int]:
    """Where the arrays of `key` apply, among the `ndim` axes that its other parts leave."""
    parts = [part for part in key if type(part) is not int]
    dots = parts.index(...) if ... in parts else len(parts)
    return [i if i < dots else ndim - len(parts) + i for i, part in enumerate(parts) if part is ops.ARRAY]


def write_indexed(kernel: Kernel, task: Task, target: Target) -> None:
    """`picked = whole[key]` for getitem, `whole[key] += picked` for scatter, and `=` for setitem."""
    gathers, key = task.op is ops.getitem_op, task.params["key"]
    given, *arrays = task.args
    whole = given if gathers else task.out
    sliced = whole.viewed(ops.getitem_op, {"key": tuple(slice(None) if p is ops.ARRAY else p for p in key)})
    assert sliced is not None
    indexed = _indexed_axes(key, len(sliced.shape))
    rows = sliced.picked([i for i in range(len(sliced.shape)) if i not in indexed])
    first, count = place_of_arrays(key, len(whole.shape)), np.broadcast_shapes(*(x.shape for x in arrays))
    picked = task.out if gathers else given.stretched((*rows.shape[:first], *count, *rows.shape[first:]))
    outer = range(first, first + len(count))
    starts = picked.picked(outer)
    picked_rows = picked.picked([i for i in range(len(picked.shape)) if i not in outer])
    indices = [index.stretched(starts.shape) for index in arrays]

    function, base, adds = kernel.function, kernel.pointer(sliced), task.op is ops.scatter
    nest = Nest(kernel, axes_of(rows, picked_rows), target.lanes(whole.dtype), repeatable=not adds)

    def move(addresses: Addresses, lanes: int) -> None:
        at = nest.strided(addresses)
        (source, source_stride), (out, stride) = (at[rows], at[picked_rows])[:: 1 if gathers else -1]
        value = source.load(lanes, source_stride).cast(out.dtype)
        out.store(value + out.load(lanes, stride) if adds else value, stride)

    def one_row(addresses: Addresses, lanes: int) -> None:
        row = base
        for index, axis in zip(indices, indexed, strict=True):
            size, i = sliced.shape[axis], addresses[index].load().cast(I64)
            i = (i < 0).select(i + size, i)
            with function.when((i < 0) | (i > size - 1)):
                function.finish(1)
            row = row.at(i, sliced.strides[axis])
        nest.over(nest.kept, {rows: row, picked_rows: addresses[starts]}, move)

    pointers = {place: kernel.pointer(place) for place in (starts, *indices)}
    # Rows that are added to may repeat, so only reading is shared between threads.
    chunks = chunks_for(picked.size * whole.dtype.itemsize / 12) if gathers else 1
    # Of several writes to one row the last must stay, so those go in order.
    axes = [Axis(n, {place: place.strides[i] for place in pointers}) for i, n in enumerate(count) if n > 1]
    nest.over(axes if task.op is ops.setitem_op else merged(axes), pointers, one_row, chunks=chunks)
