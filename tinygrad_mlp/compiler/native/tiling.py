"""Chooses how to compute a matrix product, from estimates in cycles. Nothing here writes code.

"outer": a tile of the result stays in registers, and grows by a column of A times a row of B at each step.
B's rows must be contiguous, or else are packed so. "dot": each entry is a dot product along contiguous
vectors, which suits results only a few entries wide. Either can compute the transposed product instead.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from tinygrad_mlp.compiler.native.body import ceil_div
from tinygrad_mlp.compiler.native.machine import Target
from tinygrad_mlp.compiler.native.members import matrix
from tinygrad_mlp.compiler.planning.places import Place, Task

# Past these, BLAS wins: it also splits the inner axis to fit the caches.
_BLAS_FLOPS = 2e9
_BLAS_DEPTH = 4096
_PANEL_BYTES = 16 << 10  # half of the first cache
_CYCLES_PER_CHUNK = 6000  # less than this is not worth moving to another core's cache
_MOST_CHUNKS = 16


class Tiling(NamedTuple):
    cycles: float
    flipped: bool  # computes Bᵀ Aᵀ
    rows: int
    columns: int
    packed: bool


class Blocks(NamedTuple):
    """The units of work of an outer product, each some whole tiles."""

    rows: int
    columns: int
    by_rows: bool  # the order in which they are numbered, and so how threads divide them


def suits_blas(task: Task) -> bool:
    (m, k), n = task.args[0].shape[-2:], task.out.shape[-1]
    return 2 * m * k * n > _BLAS_FLOPS or (k > _BLAS_DEPTH and m * n > 1024)


def orientations(task: Task) -> list[tuple[bool, Place, Place]]:
    a, b = map(matrix, task.args)
    return [(False, a, b), (True, b.T, a.T)]


def best_outer(task: Task, touched: Sequence[Place], target: Target) -> Tiling:
    """`touched` are the places, shaped like the result, that are read or written with each tile."""
    options = []
    for flipped, a, b in orientations(task):
        (m, k), n, lanes = a.shape, b.shape[1], target.lanes(b.dtype)
        cycles, rows, columns = _best_tile(m, k, n, lanes, target.registers)
        contiguous = b.strides[1] == 1 or n == 1
        # Rows far apart are worth packing when they are reused and do not stay in the first cache.
        crowded = m > 4 * rows and columns < n and k * abs(b.strides[0]) * b.dtype.itemsize > _PANEL_BYTES
        packing = 1 / lanes if contiguous else 4 / min(lanes, k, n) if b.strides[0] == 1 else 1.5
        packed = crowded or not contiguous
        scattered = sum(place.strides[0 if flipped else 1] not in (0, 1) for place in touched) if n > 1 else 0
        cycles += packed * packing * k * n + scattered * m * n + 2 * len(touched) * m * ceil_div(n, lanes)
        options.append(Tiling(cycles, flipped, rows, columns, packed))
    return min(options)


@functools.cache
def _best_tile(m: int, k: int, n: int, lanes: int, registers: int) -> tuple[float, int, int]:
    options = []
    # A single row uses each vector of B once, so those take no registers.
    for vectors in range(1, min(ceil_div(n, lanes), 12 if m == 1 else registers // 4) + 1):
        most = max(1, min(m, 12, (registers - vectors - 1) // vectors))
        for rows in range(max(1, most // 2), most + 1):
            columns = min(n, vectors * lanes)
            # Two multiply-adds and two loads a cycle, and four cycles before a sum can be added to again.
            step = max(rows * vectors / 2, (rows + vectors) / 2, 4) + (rows + 2 * vectors) / 8
            options.append(
                (
                    ceil_div(m, rows) * ceil_div(n, columns) * (k * step + rows * (vectors + 1) + 10),
                    rows,
                    columns,
                )
            )
    return min(options)


def chunks_for(cycles: float) -> int:
    """A power of two, which splits evenly over the usual numbers of cores."""
    return 1 << max(int(min(cycles / _CYCLES_PER_CHUNK, _MOST_CHUNKS)).bit_length() - 1, 0)


def blocks(plan: Tiling, a: Place, b: Place, in_place: bool, wanted: int, cores: int) -> Blocks:
    """`wanted` is the number of pieces that threads could use."""
    (m, k), n = a.shape, b.shape[1]
    tile_rows, panels = ceil_div(m, plan.rows), ceil_div(n, plan.columns)
    # Threads divide the longer side, so that the operand they all read is the smaller one. A weight that is
    # updated in place is divided as it lies in memory, which gives each the part that it reads going forward.
    by_rows = not plan.flipped if in_place else m >= n
    by_rows = (by_rows and tile_rows >= 2 * cores) or panels < min(wanted, cores)
    # As many panels as stay in the first cache together.
    fitting = min(_PANEL_BYTES // (k * plan.columns * b.dtype.itemsize), panels // (1 if by_rows else wanted))
    across = ceil_div(panels, max(fitting, 1))
    # Each block packs its own panels, so those that pack are kept tall.
    down = (cores if by_rows else 1) if plan.packed else wanted if across == 1 else cores
    rows = ceil_div(tile_rows, min(wanted, down, tile_rows)) * plan.rows
    return Blocks(rows, ceil_div(panels, across) * plan.columns, by_rows)


def best_dot(task: Task, target: Target) -> Tiling | None:
    a, b = map(matrix, task.args)
    (m, k), n = a.shape, b.shape[1]
    if a.strides[1] != 1 or b.strides[0] != 1 or k == 1:
        return None
    flipped = m < n
    m, n = max(m, n), min(m, n)
    columns = ceil_div(n, ceil_div(n, 4 if target.registers > 16 else 2))
    rows = min(m, 8 // columns if columns < 3 else 4)
    steps = ceil_div(k, target.lanes(a.dtype)) * (max(rows * columns, rows + columns, 8) / 2 + 1)
    return Tiling(
        ceil_div(m, rows) * ceil_div(n, columns) * (steps + 3.5 * rows * columns),
        flipped,
        rows,
        columns,
        False,
    )


def prefers_dot(task: Task, target: Target) -> bool:
    dot = best_dot(task, target)
    return dot is not None and dot.cycles < best_outer(task, [matrix(task.out)], target).cycles
