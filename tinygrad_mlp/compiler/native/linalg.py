"""Kernels for small solves and factorisations. As in NumPy, they work in float64.

Where rounding would decide whether a matrix is singular, a kernel fails, and NumPy is asked instead.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tinygrad_mlp.autograd.core.op import Shape
from tinygrad_mlp.compiler.native import elementary, factors
from tinygrad_mlp.compiler.native.body import Kernel
from tinygrad_mlp.compiler.native.ir import F64, I64, Function, Index, Pointer, Value
from tinygrad_mlp.compiler.native.machine import Target
from tinygrad_mlp.compiler.native.members import member, unravelled
from tinygrad_mlp.compiler.native.tiling import chunks_for
from tinygrad_mlp.compiler.planning.places import Task

_LARGEST = 384  # past this, LAPACK's blocks beat rows that have left the cache
Entries = Callable[[Value, Value], Value]


def is_supported(task: Task) -> bool:
    floats = all(place.dtype.kind == "f" for place in (task.out, *task.args))
    return hasattr(_Matrices, f"write_{task.op.name}") and floats and task.args[0].shape[-1] <= _LARGEST


def write_matrices(kernel: Kernel, task: Task, target: Target) -> None:
    _Matrices(kernel, task, target).write()


class _Matrices:
    """For each member: copy its matrix into scratch, factorise it, and write the result panel by panel."""

    def __init__(self, kernel: Kernel, task: Task, target: Target) -> None:
        self.kernel, self.function, self.task = kernel, kernel.function, task
        self.n = n = task.args[0].shape[-1]
        self.out_axes = 0 if task.op.name in ("logabsdet", "det_sign") else 2
        self.columns = task.out.shape[-1] if self.out_axes else 1
        self.width, self.right = (factors.width_for(size, target.lanes(F64)) for size in (n, self.columns))
        square = n * self.width.padded
        self.first = kernel.scratch(2 * square + n * self.right.panel + n + 1, F64)
        self.second, self.panel = self.first.at(square), self.first.at(2 * square)
        self.order = self.panel.at(n * self.right.panel).to(I64)
        self.starts = [kernel.pointer(place) for place in (*task.args, task.out)]

    def write(self) -> None:
        task, n = self.task, self.n
        batch = task.out.shape[: len(task.out.shape) - self.out_axes]
        # With nothing to factorise, the panels are independent, and threads may share them.
        shape = (*batch, self.right.panels if task.op.name == "substitute" else 1)

        def unit(number: Index) -> None:
            *index, self.part = unravelled(number, shape)
            self.given = [member(start, x, index) for start, x in zip(self.starts, task.args, strict=False)]
            self.out = member(self.starts[-1], task.out, index, self.out_axes)
            getattr(self, f"write_{task.op.name}")()

        cycles = math.prod(batch) * n * n * (4 + self.columns / self.width.lanes)
        self.function.loop(*self.kernel.share(math.prod(shape), chunks_for(cycles)), unit)

    def write_cholesky(self) -> None:
        self._fill(self.first, self.width.padded, self.n, lambda i, j: self._read(0, j, i))
        self._call(factors.cholesky(self.n, self.width), self.first)
        factor = self.first.at
        self._emit(0, self.n, lambda i, j: (j > i).select(0, factor(j, self.width.padded).at(i).load()))

    def write_solve(self) -> None:
        self._solve(lambda i, j: self._read(1, i, j))

    def write_substitute(self) -> None:
        a, padded = self.task.args[0], self.width.padded
        triangle, strides = self.given[0], a.strides[-2:]
        if a.dtype != F64:
            self._fill(self.first, padded, self.n, lambda i, j: self._read(0, i, j))
            triangle, strides = self.first, (padded, 1)
        triangles = [(triangle, strides, self.task.params["lower"])]
        self._substitute(self.part, lambda i, j: self._read(1, i, j), triangles)

    def write_inv(self) -> None:
        self._solve(lambda i, j: i.test("==", j).cast(F64))

    def write_logabsdet(self) -> None:
        total = self._over_pivots(0, lambda total, x: total + elementary.log(x.intrinsic("fabs")))
        self.out.store(total.cast(self.out.dtype))

    def write_det_sign(self) -> None:
        sign = self._over_pivots(1, lambda sign, x: (x < 0).select(-sign, sign))
        odd = (self.order.at(self.n).load() & 1) > 0
        self.out.store(odd.select(-sign, sign).cast(self.out.dtype))

    def _over_pivots(self, start: float, combine: Callable[[Value, Value], Value]) -> Value:
        self._factorise()
        pivot, first = self.first.at, self.function.constant(start, F64)
        return self.function.loop(
            0, self.n, lambda i, so_far: [combine(so_far, pivot(i, self.width.padded + 1).load())], [first]
        )[0]

    def _factorise(self) -> None:
        function, padded = self.function, self.width.padded
        self._fill(self.first, padded, self.n, lambda i, j: self._read(0, i, j))
        self._fill(self.second, padded, self.n, lambda i, j: self._read(0, j, i))
        function.loop(0, self.n, lambda i: self.order.at(i).store(function.index(i)))
        self.order.at(self.n).store(function.index(0))
        self._call(factors.lu(self.n, self.width), self.first, self.second, self.order)

    def _solve(self, right: Entries) -> None:
        self._factorise()
        padded = self.width.padded
        triangles = [(self.second, (1, padded), True), (self.first, (padded, 1), False)]
        self.function.loop(
            0,
            self.right.panels,
            lambda part: self._substitute(part, lambda i, j: right(self.order.at(i).load(), j), triangles),
        )

    def _substitute(
        self, part: Index, right: Entries, triangles: Sequence[tuple[Pointer, Shape, bool]]
    ) -> None:
        """One panel of the result. A triangle comes with its strides, and whether it is a lower one."""
        size, last = self.right.panel, self.n - 1
        start = part * size
        count = (
            self.columns
            if self.right.panels == 1
            else self.function.index(self.columns - start).at_most(size)
        )
        self._fill(self.panel, size, count, lambda i, j: right(i, j + start))
        for t, (down, across), lower in triangles:
            way, corner = (1, 0) if lower else (-1, last)
            b, t = self.panel.at(corner, size), t.at(corner, down + across)
            self._call(factors.substitution(self.right), b, self.n, way, t, way * down, way * across)
        self._emit(start, count, lambda i, j: self.panel.at(i, size).at(j).load())

    def _read(self, position: int, i: Index, j: Index) -> Value:
        down, across = self.task.args[position].strides[-2:]
        return self.given[position].at(i, down).at(j, across).load().cast(F64)

    def _fill(self, room: Pointer, padded: int, columns: Index, entries: Entries) -> None:
        """Rows of scratch. Their padding is cleared, as subnormal numbers left there would be slow."""
        function, zeros = self.function, self.function.constant(0, F64, math.gcd(padded, self.width.lanes))
        function.loop(0, self.n * padded, lambda i: room.at(i).store(zeros), step=zeros.lanes)
        self._each(columns, lambda i, j: room.at(i, padded).at(j).store(entries(i, j)))

    def _emit(self, start: Index, columns: Index, entries: Entries) -> None:
        down, across = self.task.out.strides[-2:]
        out = self.out.at(start, across)
        self._each(columns, lambda i, j: out.at(i, down).at(j, across).store(entries(i, j).cast(out.dtype)))

    def _each(self, columns: Index, visit: Callable[[Value, Value], None]) -> None:
        loop, index = self.function.loop, self.function.index
        loop(0, self.n, lambda i: loop(0, columns, lambda j: visit(index(i), index(j))))

    def _call(self, callee: Function, *args: Any) -> None:
        with self.function.when(self.function.call(callee, args) > 0):
            self.function.finish(1)
