"""Compiled prediction, for a built-in model that has been asked often enough for compiling to pay."""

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
_LONE_CALL_ROWS = 1_000_000  # which pay for loading the compiler too
_BLOCK_ROWS = 2048  # enough for threads to share every op
_MOST_OWN_SIZES = 16
_IGNORED = NO_PART_OF_A_PROGRAM | {"training"}
_DTYPES = frozenset(map(np.dtype, "?bBhHiIlLqQfd"))
_PREDICTING = Predicting(EAGER)  # a new one would look up each of its methods again

Head = Callable[[Tensor], Tensor]


def outputs(model: Module, X: Any, head: Head) -> Tensor:
    with switched(False, _PREDICTING if mode.runner is EAGER else Predicting(mode.runner)):
        return head(model(X))


class Predictor(Cache):
    """Decides when to compile. Programs take the weights as they are at each call."""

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
        return self._other_size(model, X, head, None if values is None else programs)

    def _other_size(self, model: Module, X: Array, head: Head, programs: "_Programs | None") -> Array | None:
        rows = len(X)
        is_steady, self._last_rows = rows == self._last_rows or rows >= _LONE_CALL_ROWS, rows
        if (self._lost >= _COMPILING_COST or rows >= _LONE_CALL_ROWS) and X.size and X.dtype in _DTYPES:
            self._lost = 0
            programs = self._programs = programs or _programs_of(model)
            if programs is not None:
                with suppress(ShapeError):  # the eager call says so of `X` itself
                    programs.add(model, X, head, is_steady)
        if programs is not None and rows:
            if (result := programs.by_blocks(model, X, head, _even_sizes(rows))) is not None:
                return result
            if (result := programs.by_blocks(model, X, head, _binary_sizes(rows))) is not None:
                self._lost += is_steady * (_CALL_COST + rows) // 4
                return result
        self._lost += _CALL_COST + rows
        return None


class _Programs:
    """Those of one outline of the model, by the head and by a block's shape and dtype."""

    def __init__(self, outline: Any) -> None:
        self.outline, self.values = outline, outline.values
        self.shelves: dict[tuple[Any, ...], Any] = {}

    def _shelf(self, X: Array, head: Head, size: int) -> Any:
        shelf = self.shelves.get((head, (size, X.shape[1]), X.dtype))
        return shelf if shelf is not None and shelf.idle else None

    def add(self, model: Module, X: Array, head: Head, is_steady: bool) -> None:
        """Compile one block that `X` lacks: of its own size if that keeps coming, else a power of two."""
        from tinygrad_mlp.compiler import installed, reuse

        own_sizes = sum(shape[0].bit_count() > 1 for _, shape, _ in list(self.shelves))
        sizes = (_even_sizes if is_steady and own_sizes < _MOST_OWN_SIZES else _binary_sizes)(len(X))
        for size in [size for size in sizes if self._shelf(X, head, size) is None][:1]:
            key, block = (head, (size, X.shape[1]), X.dtype), np.zeros((size, X.shape[1]), X.dtype)
            self.shelves[key] = reuse.shelf_for(
                key, self.outline, lambda x: outputs(model, x, head), (block,), installed.has_native()
            )

    def by_blocks(self, model: Module, X: Array, head: Head, sizes: tuple[int, int]) -> Array | None:
        """Blocks of the first size, and for any rows left, one of the second that reaches back over them."""
        (size, last), rows, values = sizes, len(X), self.values(model)
        usual, final = self._shelf(X, head, size), self._shelf(X, head, last)
        if usual is None or final is None or values is None:
            return None
        result = np.empty((rows, *usual.result.shape[1:]), usual.result.dtype)
        for start in range(0, rows, size):
            shelf, cut = (
                (usual, slice(start, start + size)) if start + size < rows else (final, slice(-last, None))
            )
            if not shelf.run((np.asarray(X[cut], None, "C"), *values, result[cut]), 1):
                return None
        return result


def _programs_of(model: Module) -> _Programs | None:
    """None if any part is the user's code, which might look at other rows or do more than compute."""
    from tinygrad_mlp.compiler.outline import outline_of

    outline = outline_of(model, _IGNORED)
    return None if outline is None else _Programs(outline)


def _even_sizes(rows: int) -> tuple[int, int]:
    count = -(-rows // _BLOCK_ROWS)
    size = -(-rows // count)
    return size, size


def _binary_sizes(rows: int) -> tuple[int, int]:
    size = min(1 << rows.bit_length() - 1, _BLOCK_ROWS)
    return size, 1 << ((rows - 1) % size).bit_length()
