"""The innermost pieces of a matrix product. Each is a function, shared by products of like shape."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.op import Shape
from tinygrad_mlp.compiler.native.ir import Function, Index, Pointer, Value
from tinygrad_mlp.compiler.native.loops import overlapped, runs

_CACHED = 256


@functools.lru_cache(_CACHED)
def outer_tile(
    dtype: np.dtype[Any], shape: Shape, a_strides: Shape, b_stride: int, lanes: int, sparing: bool
) -> Function:
    """`(a, b, tile)`: the contiguous tile becomes `a @ b`. `shape` is (rows, depth, columns)."""
    rows, depth, columns = shape
    function = Function(dtype, dtype, dtype)
    a, b, tile = function.args
    width = min(lanes, columns)
    # The last vector overlaps the one before it rather than reach past the row.
    starts = [min(j, columns - width) for j in range(0, columns, width)]

    def step(k: Index, *totals: Value) -> list[Value]:
        column, row = a.at(k, a_strides[1]), b.at(k, b_stride)
        vectors = [row.at(j).load(width) for j in starts]
        sums = []
        for i in range(rows):
            factor = column.at(i, a_strides[0]).load(width, 0)
            sums += [factor.fma(v, totals[i * len(starts) + j]) for j, v in enumerate(vectors)]
        return sums

    totals = function.loop(0, depth, step, [function.constant(0, dtype, width)] * (rows * len(starts)))
    for n, total in enumerate(totals):
        tile.at(n // len(starts) * columns + starts[n % len(starts)]).store(total)
    if sparing:
        _mend(function, totals, shape, [*a_strides, b_stride, 1, columns, 1])
    return function.finish()


@functools.lru_cache(_CACHED)
def dot_tile(
    dtype: np.dtype[Any], shape: Shape, a_stride: int, b_stride: int, out: Shape, lanes: int, sparing: bool
) -> Function:
    """`(a, b, out)`: the same, for rows of `a` and columns of `b` that are contiguous."""
    rows, depth, columns = shape
    function = Function(dtype, dtype, dtype)
    a, b, result = function.args
    lanes = min(lanes, 1 << (depth - 1).bit_length())
    totals = [function.constant(0, dtype, lanes)] * (rows * columns)
    for start, stop, width in runs(depth, [lanes]):

        def step(k: Index, *totals: Value, width: int = width) -> list[Value]:
            left = [a.at(k).at(i, a_stride).load(width).padded(lanes, 0) for i in range(rows)]
            right = [b.at(k).at(j, b_stride).load(width).padded(lanes, 0) for j in range(columns)]
            return [left[n % rows].fma(right[n // rows], total) for n, total in enumerate(totals)]

        totals = function.loop(start, stop, step, totals, width)
    sums = [_lane_sums(totals[j * rows : (j + 1) * rows]) for j in range(columns)]
    for j, column in enumerate(sums):
        result.at(j, out[1]).store(column, out[0])
    if sparing:
        _mend(function, sums, shape, [a_stride, 1, 1, b_stride, *out])
    return function.finish()


def _lane_sums(vectors: Sequence[Value]) -> Value:
    """One vector with the sum of each of `vectors`. Halving them in pairs shares the shuffles."""
    count, function = len(vectors), vectors[0].function
    if count & (count - 1) or count > vectors[0].lanes:
        return function.pack([v.fold(operator.add) for v in vectors], count)
    run = vectors[0].lanes  # lanes that belong to one sum
    while run > 1:
        pairs = (
            [(x, None) for x in vectors]
            if len(vectors) == 1
            else zip(vectors[::2], vectors[1::2], strict=True)
        )
        low = [i for i in range(vectors[0].lanes * min(len(vectors), 2)) if i % run < run // 2]
        run //= 2
        vectors = [x.shuffle(low, y) + x.shuffle([i + run for i in low], y) for x, y in pairs]
    return vectors[0]


def _mend(function: Function, results: Sequence[Value], shape: Shape, strides: Sequence[int]) -> None:
    """If a result is NaN, work the tile out again with 0 · inf and 0 · NaN as 0."""
    pairs = zip(results[::2], [*results[1::2], results[-1]], strict=False)
    with function.when(functools.reduce(operator.or_, (x.either_nan(y) for x, y in pairs)).any()):
        function.call(_sparing_tile(results[0].dtype), [*function.args, *shape, *strides])


@functools.cache
def _sparing_tile(dtype: np.dtype[Any]) -> Function:
    function = Function(dtype, dtype, dtype, *[None] * 9, cold=True)
    a, b, out, rows, depth, columns, a_row, a_column, b_row, b_column, out_row, out_column = function.args

    def entry(n: Value) -> None:
        i, j = n / columns, n % columns

        def term(k: Value, total: Value) -> list[Value]:
            x, y = a.at(i * a_row + k * a_column).load(), b.at(k * b_row + j * b_column).load()
            return [(x.test("==", 0) | y.test("==", 0)).select(total, x.fma(y, total))]

        out.at(i * out_row + j * out_column).store(
            function.loop(0, depth, term, [function.constant(0, dtype)])[0]
        )

    function.loop(0, rows * columns, entry)
    return function.finish()


@functools.lru_cache(_CACHED)
def packer(dtype: np.dtype[Any], shape: Shape, strides: Shape, lanes: int) -> Function:
    """`(source, out)`: copy a strided matrix into contiguous rows."""
    depth, columns = shape
    function = Function(dtype, dtype)
    source, out = function.args
    side = 1 << (min(lanes, depth, columns).bit_length() - 1)

    def copy_row(k: Index) -> None:
        width = min(lanes, columns) if strides[1] == 1 else 1

        def copy(j: Index) -> None:
            j = overlapped(j, columns, width)
            out.at(k, columns).at(j).store(source.at(k, strides[0]).at(j, strides[1]).load(width))

        function.loop(0, columns, copy, step=width)

    def transpose_strip(j: Index) -> None:
        def transpose(k: Index) -> None:
            top, left = overlapped(k, depth, side), overlapped(j, columns, side)
            corner = source.at(top).at(left, strides[1])
            function.call(
                _transposer(dtype, side), [corner, strides[1], out.at(top, columns).at(left), columns]
            )

        function.loop(0, depth, transpose, step=side)

    if strides[0] == 1 and strides[1] != 1 and side > 1:
        function.loop(0, columns, transpose_strip, step=side)
    else:
        function.loop(0, depth, copy_row)
    return function.finish()


@functools.cache
def _transposer(dtype: np.dtype[Any], side: int) -> Function:
    """`(source, stride, out, stride)`: transpose a square block in registers."""
    function = Function(dtype, None, dtype, None)
    source, source_stride, out, out_stride = function.args

    def lines(pointer: Pointer, stride: Value) -> list[Pointer]:
        result = [pointer]
        while len(result) < side:
            result.append(result[-1].at(stride))
        return result

    def interleave(_: Index, *rows: Value) -> list[Value]:
        """Zip each row with the one half the block below. After log₂(side) rounds, rows are columns."""
        half = side // 2
        first = [i // 2 + i % 2 * side for i in range(side)]
        return [
            x.shuffle(picks, y)
            for x, y in zip(rows[:half], rows[half:], strict=True)
            for picks in (first, [i + half for i in first])
        ]

    # A loop, because LLVM takes longer over shuffles than over anything else.
    rows = [line.load(side) for line in lines(source, source_stride)]
    rows = function.loop(0, side.bit_length() - 1, interleave, rows)
    for line, row in zip(lines(out, out_stride), rows, strict=True):
        line.store(row)
    return function.finish()
