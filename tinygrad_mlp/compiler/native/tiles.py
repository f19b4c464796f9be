"""The innermost pieces of a matrix product. Each is a function, shared by products of like shape."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.core.op import Shape
from tinygrad_mlp.compiler.native.ir import F32, Function, Index, Value
from tinygrad_mlp.compiler.native.loops import overlapped, runs
from tinygrad_mlp.compiler.planning.memory import CACHE_LINE

_CACHED = 256
_LONGEST_RUN = 4096
_PIECE_BYTES = 16  # wider vectors are made of such pieces, and shuffles within them are the quick ones


@functools.lru_cache(_CACHED)
def outer_tile(
    dtype: np.dtype[Any], shape: Shape, a_strides: Shape, b_stride: int, out: int, lanes: int, sparing: bool
) -> Function:
    """`(a, b, tile)`: the tile, with rows `out` apart, becomes `a @ b`. `shape` is (rows, depth, columns)."""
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

    totals = _summed(0, depth, 1, step, [function.constant(0, dtype, width)] * (rows * len(starts)))
    for n, total in enumerate(totals):
        tile.at(n // len(starts) * out + starts[n % len(starts)]).store(total)
    if sparing:
        _mend(function, totals, shape, [*a_strides, b_stride, 1, out, 1])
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

        totals = _summed(start, stop, width, step, totals)
    sums = [_lane_sums(totals[j * rows : (j + 1) * rows]) for j in range(columns)]
    for j, column in enumerate(sums):
        result.at(j, out[1]).store(column, out[0])
    if sparing:
        _mend(function, sums, shape, [a_stride, 1, 1, b_stride, *out])
    return function.finish()


def _summed(start: int, stop: int, stride: int, step: Callable[..., Any], totals: list[Value]) -> list[Value]:
    """The loop along the inner axis. A long one is added up in blocks, or float32 would lose its digits."""
    function, terms = totals[0].function, (stop - start) // stride
    if terms <= _LONGEST_RUN or totals[0].dtype != F32:
        return function.loop(start, stop, step, totals, stride)
    length = stride * math.isqrt(terms)

    def block(first: Value, *sums: Value) -> list[Value]:
        parts = function.loop(first, (first + length).at_most(stop), step, [x.like(0) for x in sums], stride)
        return [x + part for x, part in zip(sums, parts, strict=True)]

    return function.loop(start, stop, block, totals, length)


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
            return [x.fma_sparing(y, total)]

        out.at(i * out_row + j * out_column).store(
            function.loop(0, depth, term, [function.constant(0, dtype)])[0]
        )

    function.loop(0, rows * columns, entry)
    return function.finish()


@functools.lru_cache(_CACHED)
def prefetcher(dtype: np.dtype[Any], rows: int, columns: int, writing: bool) -> Function:
    """`(tile, stride)`: start to bring a tile into the cache. Its first line came with the tile before."""
    function = Function(dtype, None)
    row, stride = function.args
    for _ in range(rows):
        for j in range(columns - 1, -1, -CACHE_LINE // dtype.itemsize):
            row.at(j).prefetch(writing)
        row = row.at(stride)
    return function.finish()


@functools.lru_cache(_CACHED)
def packer(dtype: np.dtype[Any], shape: Shape, strides: Shape, lanes: int) -> Function:
    """`(source, out)`: copy a strided matrix into contiguous rows."""
    depth, columns = shape
    function = Function(dtype, dtype)
    source, out = function.args
    width = 1 << (min(lanes, columns).bit_length() - 1)
    height = 1 << (min(_PIECE_BYTES // dtype.itemsize, depth, width).bit_length() - 1)

    def copy_row(k: Index) -> None:
        width = min(lanes, columns) if strides[1] == 1 else 1

        def copy(j: Index) -> None:
            j = overlapped(j, columns, width)
            out.at(k, columns).at(j).store(source.at(k, strides[0]).at(j, strides[1]).load(width))

        function.loop(0, columns, copy, step=width)

    def transpose_strip(j: Index) -> None:
        left = overlapped(j, columns, width)
        function.call(
            _transposer(dtype, height, width),
            [source.at(left, strides[1]), strides[1], out.at(left), columns, depth],
        )

    if strides[0] == 1 and strides[1] != 1 and height > 1:
        function.loop(0, columns, transpose_strip, step=width)
    else:
        function.loop(0, depth, copy_row)
    return function.finish()


@functools.cache
def _transposer(dtype: np.dtype[Any], height: int, width: int) -> Function:
    """`(source, stride, out, stride, length)`: `width` rows become columns, `height` entries at a time.

    Vectors are put together from short pieces as they are loaded, so that no shuffle crosses between pieces.
    """
    function = Function(dtype, None, dtype, None, None)
    source, source_stride, out, out_stride, length = function.args
    lines = [source.at(source_stride * i) for i in range(width)]
    zipped = [i - i % height + i % height // 2 + i % 2 * width for i in range(width)]

    def block(k: Value) -> None:
        k = k.at_most(length - height)
        rows = [_joined([line.at(k).load(height) for line in lines[i::height]]) for i in range(height)]
        # Zip each row with the one half the block below. After log₂(height) rounds, rows are columns.
        for _ in range(height.bit_length() - 1):
            pairs = zip(rows[: height // 2], rows[height // 2 :], strict=True)
            rows = [x.shuffle([i + skip for i in zipped], y) for x, y in pairs for skip in (0, height // 2)]
        line = out.at(k * out_stride)
        for row in rows:
            line.store(row)
            line = line.at(out_stride)

    function.loop(0, length, block, step=height)
    return function.finish()


def _joined(pieces: Sequence[Value]) -> Value:
    if len(pieces) == 1:
        return pieces[0]
    left, right = _joined(pieces[: len(pieces) // 2]), _joined(pieces[len(pieces) // 2 :])
    return left.shuffle(range(2 * left.lanes), right)
