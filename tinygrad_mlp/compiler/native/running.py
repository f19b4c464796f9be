"""The kernel of `cumsum`."""

from tinygrad_mlp.autograd import quick
from tinygrad_mlp.compiler.native.body import Kernel
from tinygrad_mlp.compiler.native.ir import F64, Index, Value
from tinygrad_mlp.compiler.native.loops import Addresses, Nest, axes_of
from tinygrad_mlp.compiler.native.machine import Target
from tinygrad_mlp.compiler.native.tiling import chunks_for
from tinygrad_mlp.compiler.planning.places import Task


def write_cumsum(kernel: Kernel, task: Task, target: Target) -> None:
    x, axis, function = task.args[0], task.params["axis"], kernel.function
    source, out = (place.picked([i for i in range(len(x.shape)) if i != axis]) for place in (x, task.out))
    dtype = F64 if quick.needs_doubles(out.dtype, x.shape[axis]) else out.dtype
    nest = Nest(kernel, axes_of(source, out), target.lanes(dtype), repeatable=True)

    def line(addresses: Addresses, lanes: int) -> None:
        (terms, apart), (totals, stride) = map(nest.strided(addresses).get, (source, out))  # type: ignore[misc]

        def add(i: Index, total: Value) -> list[Value]:
            total = total + terms.at(i, x.strides[axis]).load(lanes, apart).cast(dtype)
            totals.at(i, task.out.strides[axis]).store(total.cast(out.dtype), stride)
            return [total]

        function.loop(0, x.shape[axis], add, [function.constant(-0.0, dtype, lanes)])

    nest.over(
        nest.kept, {place: kernel.pointer(place) for place in (source, out)}, line, chunks=chunks_for(x.size)
    )
