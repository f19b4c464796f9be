"""Kernels that read or add rows at positions given by integer arrays. Every position is checked."""

from tinygrad_mlp.autograd import ops
from tinygrad_mlp.compiler.native.body import Kernel
from tinygrad_mlp.compiler.native.ir import I64
from tinygrad_mlp.compiler.native.loops import Addresses, Axis, Nest, merged
from tinygrad_mlp.compiler.native.machine import Target
from tinygrad_mlp.compiler.native.tiling import chunks_for
from tinygrad_mlp.compiler.planning.places import Place, Task


def is_supported(task: Task) -> bool:
    key = task.params["key"]
    plain = all(part is ops.ARRAY or isinstance(part, slice) for part in key)
    return plain and all(index.dtype.kind in "iu" for index in task.args[1:]) and task.out.dtype.kind != "b"


def write_indexed(kernel: Kernel, task: Task, target: Target) -> None:
    """`picked = whole[key]` for getitem, and `whole[key] += picked` for scatter."""
    gathers, key = task.op is ops.getitem_op, task.params["key"]
    whole, picked = (task.args[0], task.out) if gathers else (task.out, task.args[0])
    sliced = whole.viewed(ops.getitem_op, {"key": tuple(slice(None) if p is ops.ARRAY else p for p in key)})
    assert sliced is not None
    indexed = [i for i, part in enumerate(key) if part is ops.ARRAY]
    rows = sliced.picked([i for i in range(len(sliced.shape)) if i not in indexed])
    # NumPy puts the index's axes where the arrays stood if those are neighbours, and first otherwise.
    first = indexed[0] if indexed[-1] - indexed[0] < len(indexed) else 0
    outer = range(first, first + len(picked.shape) - len(rows.shape))
    starts = picked.picked(outer)
    picked_rows = picked.picked([i for i in range(len(picked.shape)) if i not in outer])
    indices = [index.stretched(starts.shape) for index in task.args[1:]]

    function, base = kernel.function, kernel.pointer(sliced)
    nest = Nest(kernel, _axes(rows, picked_rows), target.lanes(whole.dtype), repeatable=gathers)

    def move(addresses: Addresses, lanes: int) -> None:
        at = nest.strided(addresses)
        (source, source_stride), (out, stride) = (at[rows], at[picked_rows])[:: 1 if gathers else -1]
        value = source.load(lanes, source_stride)
        out.store(value if gathers else value + out.load(lanes, stride), stride)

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
    nest.over(_axes(starts, *indices), pointers, one_row, chunks=chunks)


def _axes(*places: Place) -> list[Axis]:
    sizes = places[0].shape
    return merged([Axis(n, {p: p.strides[i] for p in places}) for i, n in enumerate(sizes) if n != 1])
