"""Kernels for matrix products: loops over tiles, with the ops that follow the product run on each tile."""

from tinygrad_mlp.autograd import ops
from tinygrad_mlp.compiler.native import tiles, tiling
from tinygrad_mlp.compiler.native.body import Body, Kernel, ceil_div, cost, is_repeatable, spread
from tinygrad_mlp.compiler.native.ir import Index, Pointer
from tinygrad_mlp.compiler.native.loops import overlapped
from tinygrad_mlp.compiler.native.machine import Target
from tinygrad_mlp.compiler.places import Task
from tinygrad_mlp.compiler.schedule import Step

_CYCLES_PER_CHUNK = 6000  # less than this is not worth moving to another core's cache
_MOST_CHUNKS = 16


def _chunks(cycles: float) -> int:
    """A power of two, which splits evenly over the usual numbers of cores."""
    return 1 << max(int(min(cycles / _CYCLES_PER_CHUNK, _MOST_CHUNKS)).bit_length() - 1, 0)


def write_dot(kernel: Kernel, task: Task, target: Target) -> None:
    plan = tiling.best_dot(task, target)
    assert plan is not None
    _, a, b = tiling.orientations(task)[plan.flipped]
    out = task.out.T if plan.flipped else task.out
    (m, k), n = a.shape, b.shape[1]
    shape, sparing = (plan.rows, k, plan.columns), task.op is ops.sparing_matmul
    tile = tiles.dot_tile(
        a.dtype, shape, a.strides[0], b.strides[1], out.strides, target.lanes(a.dtype), sparing
    )
    function, left, right, result = kernel.function, *map(kernel.pointer, (a, b, out))

    def rows(i: Index) -> None:
        def columns(j: Index) -> None:
            top, side = overlapped(i, m, plan.rows), overlapped(j, n, plan.columns)
            corner = result.at(top, out.strides[0]).at(side, out.strides[1])
            function.call(tile, [left.at(top, a.strides[0]), right.at(side, b.strides[1]), corner])

        function.loop(0, n, columns, step=plan.columns)

    # Where two chunks overlap, both write the same numbers.
    function.loop(*kernel.share(m, _chunks(plan.cycles), plan.rows), rows, step=plan.rows)


class _Outer:
    """For each panel of B's columns: pack it if need be, then go down A's rows a tile at a time."""

    def __init__(self, kernel: Kernel, step: Step, target: Target) -> None:
        task = step.head
        assert task is not None
        self.kernel = kernel
        self.product = task.out.core()
        self.body = Body(self.kernel, step.body, step.kept, [self.product])
        present = [n != 1 for n in task.out.shape]
        full = {
            p: p._replace(shape=task.out.shape, strides=spread(p.strides, present))
            for p in self.body.pointers
        }
        self.plan = tiling.best_outer(task, list(full.values()), target)
        self.strides = {p: (x.T if self.plan.flipped else x).strides for p, x in full.items()}
        _, self.a, self.b = tiling.orientations(task)[self.plan.flipped]
        self.sparing = task.op is ops.sparing_matmul
        self.cores = target.cores
        self.lanes = target.lanes(self.a.dtype)
        self.tile = self.kernel.function.local(self.plan.rows * self.plan.columns, self.a.dtype)
        self.left, self.right = self.kernel.pointer(self.a), self.kernel.pointer(self.b)

    def write(self) -> None:
        kernel, plan = self.kernel, self.plan
        m, n = self.a.shape[0], self.b.shape[1]
        wanted = _chunks(plan.cycles + m * ceil_div(n, self.lanes) * cost(self.body.tasks) / 2)
        panels, tile_rows = ceil_div(n, plan.columns), ceil_div(m, plan.rows)
        # Threads divide the longer side, so that the operand they all read is the smaller one. The unit of
        # work is a band of rows in one panel; each packs its own panel, so bands are kept few.
        by_rows = m >= n or panels < min(wanted, self.cores)
        most = self.cores if by_rows or not plan.packed else 1
        band = ceil_div(tile_rows, min(wanted, most, tile_rows)) * plan.rows
        bands = ceil_div(m, band)

        def unit(u: Index) -> None:
            if bands == 1:
                self._panel(u * plan.columns, 0, m)
                return
            u = kernel.function.index(u)
            which, panel = (u / panels, u % panels) if by_rows else (u % bands, u / bands)
            self._panel(panel * plan.columns, which * band, (which * band + band).at_most(m))

        kernel.function.loop(*kernel.share(panels * bands, panels * bands if wanted > 1 else 1), unit)

    def _panel(self, j: Index, top: Index, bottom: Index) -> None:
        function, plan, a, b = self.kernel.function, self.plan, self.a, self.b
        (m, k), n = a.shape, b.shape[1]
        first_column = overlapped(j, n, plan.columns)
        panel, stride = self.right.at(first_column, b.strides[1]), b.strides[0]
        if plan.packed:
            packed = self.kernel.scratch(k * plan.columns, b.dtype)
            function.call(tiles.packer(b.dtype, (k, plan.columns), b.strides, self.lanes), [panel, packed])
            panel, stride = packed, plan.columns
        multiply = tiles.outer_tile(
            a.dtype, (plan.rows, k, plan.columns), a.strides, stride, self.lanes, self.sparing
        )

        def one_tile(i: Index) -> None:
            first_row = overlapped(i, m, plan.rows)
            function.call(multiply, [self.left.at(first_row, a.strides[0]), panel, self.tile])
            # An overlapping tile finishes only its new entries, since what follows may update in place.
            origin = self.tile.at(first_row, -plan.columns).at(first_column, -1)
            function.loop(i, first_row + plan.rows, lambda row: self._finish(origin, row, j, first_column))

        function.loop(top, bottom, one_tile, step=plan.rows)

    def _finish(self, origin: Pointer, row: Index, start: Index, first_column: Index) -> None:
        """Run the fused ops on one row of the tile, from column `start`."""
        function, columns, n = self.kernel.function, self.plan.columns, self.b.shape[1]
        products = origin.at(row, columns)
        rows = {
            place: pointer.at(row, self.strides[place][0]) for place, pointer in self.body.pointers.items()
        }

        def point(j: Index, lanes: int) -> None:
            at = {
                place: (p.at(j, self.strides[place][1]), self.strides[place][1]) for place, p in rows.items()
            }
            self.body.run(at, lanes, {self.product: products.at(j).load(lanes)})

        stop, tail = first_column + columns, n % self.lanes
        if n > self.lanes and is_repeatable(self.body):
            function.loop(
                start, stop, lambda j: point(overlapped(j, n, self.lanes), self.lanes), step=self.lanes
            )
            return
        if isinstance(start, int) and isinstance(stop, int):
            function.loop(start, stop - tail, lambda j: point(j, self.lanes), step=self.lanes)
            if tail:
                point(n - tail, tail)
            return
        whole_vectors = function.index(stop).at_most(n - tail)
        with function.when(whole_vectors > start):
            function.loop(start, whole_vectors, lambda j: point(j, self.lanes), step=self.lanes)
        if tail:
            with function.when(function.index(start) > n - tail - columns):
                point(n - tail, tail)


def write_outer(kernel: Kernel, step: Step, target: Target) -> None:
    _Outer(kernel, step, target).write()
