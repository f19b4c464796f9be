"""Steps on a handful of numbers, written out entry by entry so that they pass through registers.

Code such as `np.stack([y[1], -y[0]])` moves between single numbers and short vectors at every line. Through
memory, each move would stall the processor for longer than the arithmetic takes.
"""

import functools
import itertools
import math
from collections.abc import Sequence

from tinygrad_mlp.autograd import ops
from tinygrad_mlp.autograd.core.op import Shape
from tinygrad_mlp.compiler.native.body import Kernel, is_whole
from tinygrad_mlp.compiler.native.elementwise import COSTLY, form_of, identity_of
from tinygrad_mlp.compiler.native.ir import Value
from tinygrad_mlp.compiler.passes.axes import PRODUCTS
from tinygrad_mlp.compiler.planning.places import Buffer, Place, Task, padding
from tinygrad_mlp.compiler.planning.schedule import Step

_MOST_ENTRIES, _MOST_TERMS = 6, 27


def is_scalar(step: Step) -> bool:
    size, head = math.prod(step.shape), step.head
    if size > _MOST_ENTRIES or (size > 1 and any(task.op.name in COSTLY for task in step.tasks)):
        return False
    return head is None or (head.op in PRODUCTS and size * head.args[0].shape[-1] <= _MOST_TERMS)


@functools.lru_cache(1024)
def _offsets(shape: Shape, strides: Shape) -> list[int]:
    """Those of an array's entries, in C order."""
    steps = ([i * stride for i in range(n)] for n, stride in zip(shape, strides, strict=True))
    return list(map(sum, itertools.product(*steps)))


def write_scalars(kernel: Kernel, steps: Sequence[Step]) -> None:
    registers = _Registers(kernel)
    for step in steps:
        for task in step.tasks:
            compute = _product if task.op in PRODUCTS else _reduction if task.op.kind == "reduce" else _each
            registers.write(task.out, compute(task, registers))
    kept = {buffer.home for step in steps for buffer in step.kept}
    registers.store(kept.difference(*(step.freed for step in steps)))


class _Registers:
    """The entries that have been read or computed. Nothing is stored until all is read."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self._known: dict[tuple[Buffer, int], Value] = {}
        self._written: dict[tuple[Buffer, int], Place] = {}

    def read(self, place: Place) -> list[Value]:
        if is_whole(place.number):
            number = self.kernel.function.constant(place.number, place.dtype)
            return [self._known.setdefault((place.buffer, 0), number)] * place.size
        home, values = place.buffer.home, []
        for offset in _offsets(place.shape, place.strides):
            key = home, place.offset + offset
            if key not in self._known:
                self._known[key] = self.kernel.pointer(place).at(offset).load()
            values.append(self._known[key])
        return values

    def write(self, place: Place, values: list[Value]) -> None:
        for offset, value in zip(_offsets(place.shape, place.strides), values, strict=True):
            key = place.buffer.home, place.offset + offset
            self._known[key], self._written[key] = value.cast(place.dtype), place

    def store(self, needed: set[Buffer]) -> None:
        for (home, offset), place in self._written.items():
            if home in needed:
                self.kernel.pointer(place).at(offset - place.offset).store(self._known[home, offset])


def _each(task: Task, registers: _Registers) -> list[Value]:
    form = form_of(task)
    assert form is not None
    operands = [registers.read(x.stretched(task.out.shape)) for x in task.args]
    if task.op is ops.add:
        zero = registers.read(padding(task.out.dtype))[0]
        return [b if a is zero else a if b is zero else form(a, b) for a, b in zip(*operands, strict=True)]
    return list(map(form, *operands))


def _reduction(task: Task, registers: _Registers) -> list[Value]:
    x, form, axes = task.args[0], form_of(task), task.params["axis"]
    assert form is not None
    terms = registers.read(x.picked([*(i for i in range(len(x.shape)) if i not in axes), *axes]))
    start, count = (
        registers.kernel.function.constant(identity_of(task), task.out.dtype),
        x.size // task.out.size,
    )
    rows = (terms[i : i + count] for i in range(0, x.size, count))
    return [functools.reduce(form, (term.cast(start.dtype) for term in row), start) for row in rows]


def _product(task: Task, registers: _Registers) -> list[Value]:
    a, b = task.args
    *batch, m, n = task.out.shape
    depth = a.shape[-1]
    # Both as (..., m, n, depth).
    left = a._replace(shape=(*a.shape[:-1], 1, depth), strides=(*a.strides[:-1], 0, a.strides[-1]))
    right = b._replace(shape=(*b.shape[:-2], 1, n, depth), strides=(*b.strides[:-2], 0, *b.strides[:-3:-1]))
    pairs = zip(*(registers.read(x.stretched((*batch, m, n, depth))) for x in (left, right)), strict=True)
    add = Value.fma_sparing if task.op is ops.sparing_matmul else Value.fma
    totals = [registers.kernel.function.constant(0, a.dtype)] * task.out.size
    for i, (x, y) in enumerate(pairs):
        totals[i // depth] = add(x, y, totals[i // depth])
    return totals
