"""Cholesky's and the LU factorisation, and substitution, on matrices of float64 with padded rows.

All three are made of one move, `_Rows.less`. They return 1 at a pivot so small that rounding decides it.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.compiler.native.body import ceil_div
from tinygrad_mlp.compiler.native.ir import F64, Function, Index, Pointer, Value

_MOST_VECTORS = 6
_ROUNDING = 4 * float(np.finfo(F64).eps)


class Width(NamedTuple):
    """A row, as `panels` of `vectors` each. The sums for one panel stay in registers."""

    panels: int
    vectors: int
    lanes: int

    @property
    def panel(self) -> int:
        return self.vectors * self.lanes

    @property
    def padded(self) -> int:
        return self.panels * self.panel


def width_for(columns: int, lanes: int) -> Width:
    lanes = min(lanes, 1 << (columns - 1).bit_length())
    panels = ceil_div(columns, lanes * _MOST_VECTORS)
    return Width(panels, ceil_div(columns, lanes * panels), lanes)


class _Rows(NamedTuple):
    start: Pointer
    width: Width
    direction: Value | None = None  # 1, or -1 if the rows are counted backward

    def entry(self, i: Index, j: Index) -> Pointer:
        return self.start.at(i if self.direction is None else self.direction * i, self.width.padded).at(j)

    def load(self, i: Index, j: Index) -> list[Value]:
        row, lanes = self.entry(i, j), self.width.lanes
        return [row.at(v * lanes).load(lanes) for v in range(self.width.vectors)]

    def store(self, i: Index, j: Index, vectors: list[Value]) -> None:
        row = self.entry(i, j)
        for v, vector in enumerate(vectors):
            row.at(v * self.width.lanes).store(vector)

    def panels(self, column: Any, visit: Callable[[Index], None]) -> None:
        """Go through the panels from the one that holds this column."""
        size = self.width.panel
        self.start.function.loop(
            column // size * size if self.width.panels > 1 else 0, self.width.padded, visit, step=size
        )

    def less(
        self, i: Index, j: Index, factor: Callable[[Index], Pointer], rows: tuple[Index, Index]
    ) -> list[Value]:
        """A panel of row `i`, less `factor(k)` times that of each row `k` in a range."""

        def step(k: Index, *totals: Value) -> list[Value]:
            scale = -factor(k).load(self.width.lanes, 0)
            return [scale.fma(x, total) for x, total in zip(self.load(k, j), totals, strict=True)]

        return self.start.function.loop_if_any(*rows, step, self.load(i, j))

    def eliminate(self, i: Index, factors: "_Rows") -> None:
        """From its diagonal on, row `i` loses each row above, times that row of column `i` of `factors`."""
        self.panels(i, lambda j: self.store(i, j, self.less(i, j, lambda k: factors.entry(k, i), (0, i))))

    def divide(self, i: Index, divisor: Value) -> None:
        spread = divisor.splat(self.width.lanes)
        self.panels(i, lambda j: self.store(i, j, [x / spread for x in self.load(i, j)]))

    def swap(self, i: Index, other: Index) -> None:
        def panel(j: Index) -> None:
            first, second = self.load(i, j), self.load(other, j)
            self.store(i, j, second)
            self.store(other, j, first)

        self.panels(0, panel)


def _give_up_unless_clear(pivot: Value, lost: Value, n: int) -> None:
    """`lost` is the size of what cancelled to leave `pivot`."""
    with pivot.function.when(~((pivot > lost * (n * _ROUNDING)) & (pivot < math.inf))):
        pivot.function.finish(1)


@functools.lru_cache(64)
def cholesky(n: int, width: Width) -> Function:
    """`(a)`: the upper triangle becomes the U with Uᵀ U = a."""
    function = Function(F64)
    a = _Rows(function.args[0], width)

    def row(i: Index) -> None:
        before = a.entry(i, i).load()
        a.eliminate(i, a)
        _give_up_unless_clear(square := a.entry(i, i).load(), before, n)
        a.divide(i, square.intrinsic("sqrt"))

    function.loop(0, n, row)
    return function.finish()


@functools.lru_cache(64)
def lu(n: int, width: Width) -> Function:
    """`(a, aᵀ, order)`: their upper triangles become U and Lᵀ, with L U = a[order], and 1 on L's diagonal.

    `order` starts as 0 to n - 1, and is followed by a word that counts the exchanges.
    """
    function = Function(F64, F64, np.dtype(np.int64))
    upper, lower, order = _Rows(function.args[0], width), _Rows(function.args[1], width), function.args[2]

    def exchange(a: Pointer, b: Pointer) -> None:
        first, second = a.load(), b.load()
        a.store(second)
        b.store(first)

    def step(i: Index) -> None:
        def larger(j: Index, best: Value, where: Value) -> list[Value]:
            size = lower.entry(i, j).load().intrinsic("fabs")
            return [(wins := size > best).select(size, best), wins.select(function.index(j), where)]

        def add(k: Index, total: Value) -> list[Value]:
            return [total + upper.entry(k, i).load().intrinsic("fabs")]

        lower.eliminate(i, upper)
        zero = function.constant(0, F64)
        size, row = function.loop(i, n, larger, [zero, function.index(i)])
        _give_up_unless_clear(size, function.loop_if_any(0, i, add, [zero])[0], n)
        with function.when(row > i):
            upper.swap(i, row)
            function.loop(0, n, lambda k: exchange(lower.entry(k, i), lower.entry(k, row)))
            exchange(order.at(i), order.at(row))
            order.at(n).store(order.at(n).load() + 1)
        lower.divide(i, lower.entry(i, i).load())
        upper.eliminate(i, lower)

    function.loop(0, n, step)
    return function.finish()


@functools.lru_cache(64)
def substitution(width: Width) -> Function:
    """`(b, n, direction, t, t's strides)`: one panel of `n` rows becomes t⁻¹ b, for a lower triangular `t`.

    With -1 for `direction`, and negative strides, `b` and `t` point to their last rows, and `t` is upper.
    """
    function = Function(F64, None, None, F64, None, None)
    start, n, direction, t, down, across = function.args
    b = _Rows(start, width._replace(panels=1), direction)

    def row(i: Value) -> None:
        line = t.at(i * down)
        diagonal = line.at(i * across).load()
        with function.when(~(diagonal.intrinsic("fabs") > 0)):
            function.finish(1)
        rest = b.less(i, 0, lambda k: line.at(k * across), (0, i))
        b.store(i, 0, [x / diagonal.splat(width.lanes) for x in rest])

    function.loop(0, n, row)
    return function.finish()
