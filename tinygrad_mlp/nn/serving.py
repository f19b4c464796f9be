"""Compiled prediction, for a built-in model that has been asked often enough for compiling to pay."""

import functools
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.array.eager import EAGER
from tinygrad_mlp.autograd.core.errors import ShapeError
from tinygrad_mlp.autograd.core.runner import mode, switched
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.nn.inputs import Array
from tinygrad_mlp.nn.layers import Predicting
from tinygrad_mlp.nn.module import NO_PART_OF_A_PROGRAM, Cache, Module

# Time is counted in eager rows, not by the clock, so that a script gives the same bits at every run.
_CALL_COST = 200
_COMPILING_COST = 100_000
_COMPILED_SPEEDUP = 4
_LONE_CALL_ROWS = 1_000_000  # which pay for loading the compiler too
_BLOCK_ROWS = 2048  # enough for threads to share every op
_BLOCK_ENTRIES = 1 << 21
_MOST_OWN_SIZES = 16
_IGNORED = NO_PART_OF_A_PROGRAM | {"training"}
_DTYPES = frozenset(map(np.dtype, "?bBhHiIlLqQfd"))
_PREDICTING = Predicting(EAGER)  # a new one would look up each of its methods again

Head = Callable[[Tensor], Tensor]
# The rows of a batch's blocks, and of its last one, which reaches back over rows that are done already.
Cover = tuple[int, int]


def outputs(model: Module, X: Any, head: Head) -> Tensor:
    with switched(False, _PREDICTING if mode.runner is EAGER else Predicting(mode.runner)):
        return head(model(X))


class Predictor(Cache):
    """Decides what to compile, and when. Programs take the weights as they are at each call.

    A batch size that keeps coming gets its own program. Others share those of the powers of two.
    """

    def __init__(self) -> None:
        self._programs: _Programs | None = None
        self._lost = 0  # for want of a program, since the last one was made
        self._last_rows = 0

    def predict(self, model: Module, X: Array, head: Head) -> Array | None:
        """`outputs` of a matrix, or None if the call is to be eager, as one with a bad row is."""
        programs, values = self._programs, None
        if programs is not None and (values := programs.values(model)) is not None:
            shelf = programs.shelves.get((head, X.shape, X.dtype))
            if shelf is not None and shelf.idle:
                result = np.empty(shelf.result.shape, shelf.result.dtype)
                return result if shelf.run((np.asarray(X, None, "C"), *values, result), 1) else None
        return self._without_own_program(model, X, head, values) if X.size else None

    def _without_own_program(self, model: Module, X: Array, head: Head, values: Any) -> Array | None:
        rows, programs = len(X), None if values is None else self._programs
        is_long = rows >= _LONE_CALL_ROWS
        is_steady, self._last_rows = is_long or rows == self._last_rows, rows
        is_due = (is_long or self._lost >= _COMPILING_COST) and X.dtype in _DTYPES
        if is_due and programs is None:
            programs = self._programs = _programs_of(model)
            self._lost, values = 0, programs and programs.values(model)
        if programs is not None and values is not None:
            even, binary, _ = covers = _covers(*X.shape)
            wanted = even if is_steady and programs.own_sizes < _MOST_OWN_SIZES else binary
            if is_due and programs.add(model, X, head, wanted):
                self._lost = 0
            for cover in covers:
                if (shelves := programs.find(X, head, cover)) is not None:
                    self._lost += 0 if cover in (even, wanted) else _waste(rows, cover, is_steady)
                    return _by_blocks(X, values, cover, shelves)
        self._lost += _CALL_COST + rows
        return None


class _Programs:
    """Those of one outline of the model, by the head and by a block's shape and dtype."""

    def __init__(self, outline: Any) -> None:
        self._outline, self.values = outline, outline.values
        self.shelves: dict[tuple[Any, ...], Any] = {}
        self.own_sizes = 0  # how many are not powers of two

    def find(self, X: Array, head: Head, sizes: Cover) -> list[Any] | None:
        """The shelf for each size, if all have a program that no other thread is running."""
        found = []
        for size in sizes:
            shelf = self.shelves.get((head, (size, X.shape[1]), X.dtype))
            if shelf is None or not shelf.idle:
                return None
            found.append(shelf)
        return found

    def add(self, model: Module, X: Array, head: Head, sizes: Cover) -> bool:
        """Compile the first of these sizes that is lacking, if any is."""
        from tinygrad_mlp.compiler import installed, reuse

        size = next((size for size in sizes if not self.find(X, head, (size, size))), None)
        if size is not None:
            block = np.zeros((size, X.shape[1]), X.dtype)
            key, f = (head, block.shape, block.dtype), lambda x: outputs(model, x, head)
            with suppress(ShapeError):  # the eager call says so of `X` itself
                self.shelves[key] = reuse.shelf_for(key, self._outline, f, (block,), installed.has_native())
                self.own_sizes += size.bit_count() > 1
        return size is not None


def _programs_of(model: Module) -> _Programs | None:
    """None if any part is the user's code, which might look at other rows or do more than compute."""
    from tinygrad_mlp.compiler.outline import outline_of

    outline = outline_of(model, _IGNORED)
    return None if outline is None else _Programs(outline)


@functools.lru_cache(maxsize=1024)
def _covers(rows: int, columns: int) -> tuple[Cover, Cover, Cover]:
    """The best first: equal blocks, powers of two, and one power of two."""
    most = max(1, min(_BLOCK_ROWS, _BLOCK_ENTRIES // columns))
    even, power = math.ceil(rows / math.ceil(rows / most)), 1 << min(rows, most).bit_length() - 1
    return (even, even), (power, 1 << ((rows - 1) % power).bit_length()), (power, power)


def _waste(rows: int, cover: Cover, is_steady: bool) -> int:
    """What a better cover would save: the rows that are done twice and, at a steady size, a second call."""
    size, last = cover
    return (last - 1 - (rows - 1) % size + is_steady * _CALL_COST) // _COMPILED_SPEEDUP


def _by_blocks(X: Array, values: Any, cover: Cover, shelves: list[Any]) -> Array | None:
    (size, last), (usual, final), rows = cover, shelves, len(X)
    result = np.empty((rows, *usual.result.shape[1:]), usual.result.dtype)
    for end in range(size, rows + size, size):
        shelf, cut = (usual, slice(end - size, end)) if end < rows else (final, slice(-last, None))
        if not shelf.run((np.asarray(X[cut], None, "C"), *values, result[cut]), 1):
            return None
    return result
