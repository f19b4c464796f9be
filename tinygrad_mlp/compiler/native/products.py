"""Kernels for matrix products: loops over tiles, with the ops that follow the product run on each tile."""

import functools
import math
from collections.abc import Callable

from tinygrad_mlp.autograd import ops
from tinygrad_mlp.compiler.native import tiles, tiling
from tinygrad_mlp.compiler.native.body import Body, Kernel, Span, ceil_div, cost, is_repeatable, span, spread
from tinygrad_mlp.compiler.native.ir import Index, Pointer
from tinygrad_mlp.compiler.native.loops import overlapped
from tinygrad_mlp.compiler.native.machine import Target
from tinygrad_mlp.compiler.native.members import matrix, member, unravelled
from tinygrad_mlp.compiler.planning.places import Place, Task
from tinygrad_mlp.compiler.planning.schedule import Step

_NEAR_BYTES = 8 << 10  # a small part of the first cache
_FAR_BYTES = 256 << 10  # results this large are not in a core's own cache when their turn comes


def write_dot(kernel: Kernel, task: Task, target: Target) -> None:
    plan = tiling.best_dot(task, target)
    assert plan is not None
    _, a, b = tiling.orientations(task)[plan.flipped]
    out = matrix(task.out).T if plan.flipped else matrix(task.out)
    (m, k), n = a.shape, b.shape[1]
    shape, sparing = (plan.rows, k, plan.columns), task.op is ops.sparing_matmul
    tile = tiles.dot_tile(
        a.dtype, shape, a.strides[0], b.strides[1], out.strides, target.lanes(a.dtype), sparing
    )
    places = [*task.args[:: -1 if plan.flipped else 1], task.out]
    function, starts = kernel.function, list(map(kernel.pointer, places))
    strips = (*task.out.shape[:-2], ceil_div(m, plan.rows))

    def strip(number: Index) -> None:
        *index, i = unravelled(number, strips)
        left, right, result = (member(start, x, index) for start, x in zip(starts, places, strict=True))
        top = overlapped(i * plan.rows, m, plan.rows)

        def columns(j: Index) -> None:
            side = overlapped(j, n, plan.columns)
            corner = result.at(top, out.strides[0]).at(side, out.strides[1])
            function.call(tile, [left.at(top, a.strides[0]), right.at(side, b.strides[1]), corner])

        function.loop(0, n, columns, step=plan.columns)

    # Where two chunks overlap, both write the same numbers.
    chunks = tiling.chunks_for(plan.cycles * math.prod(strips[:-1]))
    function.loop(*kernel.share(math.prod(strips), chunks), strip)


def write_outer(kernel: Kernel, step: Step, target: Target) -> None:
    _Outer(kernel, step, target).write()


class _Outer:
    """For each block of the result: pack its panels of B's columns if need be, then go tile by tile."""

    def __init__(self, kernel: Kernel, step: Step, target: Target) -> None:
        task = step.head
        assert task is not None
        self.kernel = kernel
        self.product = task.out.core()
        self.body = Body(self.kernel, step.body, step.kept, [self.product])
        present = [n != 1 for n in task.out.shape]
        self.full = {
            p: p._replace(shape=task.out.shape, strides=spread(p.strides, present))
            for p in self.body.pointers
        }
        self.plan = plan = tiling.best_outer(task, list(map(matrix, self.full.values())), target)
        self.strides = {p: (matrix(x).T if plan.flipped else matrix(x)).strides for p, x in self.full.items()}
        _, self.a, self.b = tiling.orientations(task)[plan.flipped]
        self.sparing = task.op is ops.sparing_matmul
        self.lanes = target.lanes(self.a.dtype)
        m, n = self.a.shape[0], self.b.shape[1]
        cycles = plan.cycles + m * ceil_div(n, self.lanes) * cost(step.body) / 2
        in_place = not is_repeatable(self.body)
        self.batch = task.out.shape[:-2]
        self.chunks = tiling.chunks_for(cycles * math.prod(self.batch))
        wanted = ceil_div(self.chunks, math.prod(self.batch))
        self.blocks = tiling.blocks(plan, self.a, self.b, in_place, wanted, target.cores)
        self.bytes = m * n * self.a.dtype.itemsize
        # The fused ops run on each tile in turn, or on a small result at once, which keeps their loop busier.
        self.at_once = self.bytes <= _NEAR_BYTES and self.blocks.rows >= m and self.blocks.columns >= n
        self.held = (m, n) if self.at_once else (plan.rows, plan.columns)
        self.products = self.kernel.function.local(self.held[0] * self.held[1], self.a.dtype)
        self.factors = [(kernel.pointer(x), x) for x in task.args[:: -1 if plan.flipped else 1]]

    def write(self) -> None:
        blocks, m, n = self.blocks, self.a.shape[0], self.b.shape[1]
        down, across = ceil_div(m, blocks.rows), ceil_div(n, blocks.columns)

        units = (*self.batch, *((down, across) if blocks.by_rows else (across, down)))

        def block(number: Index) -> None:
            *index, outer, inner = unravelled(number, units)
            self.left, self.right = (member(start, x, index) for start, x in self.factors)
            self.pointers = {p: member(start, self.full[p], index) for p, start in self.body.pointers.items()}
            i, j = (outer, inner) if blocks.by_rows else (inner, outer)
            self._block(span(i, blocks.rows, m), span(j, blocks.columns, n))

        count = math.prod(units)
        chunks = self.chunks if self.batch or self.chunks == 1 else count
        self.kernel.function.loop(*self.kernel.share(count, chunks), block)

    def _block(self, rows: Span, columns: Span) -> None:
        function, plan, a, b = self.kernel.function, self.plan, self.a, self.b
        (m, k), n = a.shape, b.shape[1]
        packed = self.kernel.scratch(k * self.blocks.columns * plan.packed, b.dtype).at(columns[0], -k)
        shape, stride = (plan.rows, k, plan.columns), plan.columns if plan.packed else b.strides[0]
        direct = self._only_stored_in()
        apart = self.held[1] if direct is None else self.strides[direct][0]
        multiply = tiles.outer_tile(a.dtype, shape, a.strides, stride, apart, self.lanes, self.sparing)

        def each_panel(visit: Callable[[Index], None]) -> None:
            if self.blocks.columns == plan.columns:
                visit(columns[0])
            else:
                function.loop(*columns, visit, step=plan.columns)

        def pack(j: Index) -> None:
            source = self.right.at(overlapped(j, n, plan.columns), b.strides[1])
            packer = tiles.packer(b.dtype, (k, plan.columns), b.strides, self.lanes)
            function.call(packer, [source, packed.at(j, k)])

        def one_tile(i: Index, j: Index) -> None:
            first_row, first_column = overlapped(i, m, plan.rows), overlapped(j, n, plan.columns)
            if self.bytes >= _FAR_BYTES:
                self._prefetch(first_row, first_column)
            panel = packed.at(j, k) if plan.packed else self.right.at(first_column, b.strides[1])
            origin = self.products if direct is None else self.pointers[direct]
            in_turn = direct is None and not self.at_once
            tile = origin if in_turn else origin.at(first_row, apart).at(first_column)
            function.call(multiply, [self.left.at(first_row, a.strides[0]), panel, tile])
            if in_turn:
                # An overlapping tile finishes only its new entries, since what follows may update in place.
                corner = tile.at(first_row, -apart).at(first_column, -1)
                function.loop(
                    i, first_row + plan.rows, lambda row: self._finish(corner, row, j, first_column)
                )

        if plan.packed:
            each_panel(pack)
        function.loop(*rows, lambda i: each_panel(functools.partial(one_tile, i)), step=plan.rows)
        if direct is None and self.at_once:
            function.loop(0, m, lambda row: self._finish(self.products, row, 0, 0))

    def _only_stored_in(self) -> Place | None:
        """Where the product goes, if that is all that happens to it and tiles can go there as they are."""
        body = self.body
        if body.loads or len(body.stores) != 1 or self.strides[body.stores[0]][1] != 1:
            return None
        copied = all(task.op is ops.copy_op and task.operands() == [self.product] for task in body.tasks)
        return body.stores[0] if copied else None

    def _prefetch(self, row: Index, column: Index) -> None:
        """Fetch what the fused ops need of a tile, while it is multiplied."""
        for place, pointer in self.pointers.items():
            down, across = self.strides[place]
            if down and across == 1:
                fetch = tiles.prefetcher(
                    place.dtype, self.plan.rows, self.plan.columns, place in self.body.stores
                )
                self.kernel.function.call(fetch, [pointer.at(row, down).at(column), down])

    def _finish(self, origin: Pointer, row: Index, start: Index, first_column: Index) -> None:
        """Run the fused ops on one row of the held products, from column `start`."""
        function, columns, n, width = self.kernel.function, self.held[1], self.b.shape[1], self.lanes
        products = origin.at(row, columns)
        rows = {place: pointer.at(row, self.strides[place][0]) for place, pointer in self.pointers.items()}

        def point(j: Index, lanes: int = width) -> None:
            at = {
                place: (p.at(j, self.strides[place][1]), self.strides[place][1]) for place, p in rows.items()
            }
            self.body.run(at, lanes, {self.product: products.at(j).load(lanes)})

        stop, tail = first_column + columns, n % width
        if columns >= width and (is_repeatable(self.body) or n % columns == 0 == tail):
            function.loop(
                0, columns, lambda j: point(first_column + overlapped(j, columns, width)), step=width
            )
        elif columns == n:
            function.loop(0, n - tail, point, step=width)
            if tail:
                point(n - tail, tail)
        else:
            whole_vectors = function.index(stop).at_most(n - tail)
            with function.when(whole_vectors > start):
                function.loop(start, whole_vectors, point, step=width)
            if tail:
                with function.when(function.index(start) > n - tail - columns):
                    point(n - tail, tail)
