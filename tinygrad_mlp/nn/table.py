"""Features of any size and storage, read a block of rows at a time."""

import math
import mmap
from collections.abc import Iterator
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.core.tensor import Tensor, wrap
from tinygrad_mlp.nn.columns import names_of
from tinygrad_mlp.nn.inputs import Array, finite, is_sparse, numeric

_BLOCK_BYTES = 1 << 22
_CONVERTED_BYTES = 1 << 28  # more than this is never copied whole
_SPARSE_BLOCK_ROWS = 8192


class Table:
    """An array, memory map, DataFrame, list or sparse matrix whose rows are examples, read as `dtype`.

    Sparse rows are made dense, unless they are wide and nearly empty and the model `takes_sparse`.
    """

    def __init__(
        self,
        data: Any,
        dtype: np.dtype[Any],
        name: str = "X",
        takes_sparse: bool = False,
        may_be_column: bool = False,
    ) -> None:
        self.dtype, self.name, self.takes_sparse = dtype, name, takes_sparse
        self.columns = names_of(data)
        if is_sparse(data):
            self._source = data.tocsr()
        else:
            self._source = stored(data.numpy() if isinstance(data, Tensor) else data, name)
        self.shape: tuple[int, ...] = self._source.shape
        if len(self.shape) < (1 if may_be_column else 2):
            raise ValueError(
                f"{name} must be a table with one row for each example, and has shape {self.shape}. "
                f"For one feature pass {name}.reshape(-1, 1), and for one example {name}.reshape(1, -1)."
            )
        self.whole: Any = None  # after `load`, all rows as `dtype` and in C order, if they can be had
        width = math.prod(self.shape[1:])
        self.sparse = (
            takes_sparse and is_sparse(data) and width >= 1000 and data.nnz < len(self) * width / 100
        )

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def _row_bytes(self) -> int:
        return max(1, math.prod(self.shape[1:]) * self.dtype.itemsize)

    @property
    def block_rows(self) -> int:
        return _SPARSE_BLOCK_ROWS if self.sparse else max(1, _BLOCK_BYTES // self._row_bytes)

    def keep_integers(self) -> bool:
        """If the features are integers that are read as floats, read them as integers and say so."""
        given = self._source.dtype
        if given.kind not in "iu" or self.dtype.kind != "f":
            return False
        self.dtype = np.dtype(np.int64 if np.can_cast(given, np.int64) else np.uint64)
        return True

    def rounds_integers(self) -> bool:
        """Whether the features are integers, and some too large for `dtype` to hold exactly."""
        source, exact = self._source, 2 ** (np.finfo(self.dtype).nmant + 1)
        wide = source.dtype.kind in "iu" and np.iinfo(source.dtype).max > exact
        return bool(wide and source.size and (source.max() > exact or source.min() < -exact))

    def take(self, rows: slice | Array) -> Any:
        """These rows, in the dtype that they are stored in."""
        block = self._source[rows]
        return block.toarray() if is_sparse(block) and not self.sparse else block

    def blocks(self, size: int) -> Iterator[Any]:
        """All rows in order, converted. A value that is not finite is refused."""
        for start in range(0, len(self), size):
            yield finite(self.take(slice(start, start + size)), self.dtype, self.name, start, self.columns)

    def load(self) -> None:
        """Refuse a value that is not finite, and convert all rows now unless that would take much memory."""
        source = self._source
        if is_sparse(source):
            source = finite(source, self.dtype, self.name)
        ready = self.sparse or (
            not is_sparse(source) and source.dtype == self.dtype and source.flags.c_contiguous
        )
        if is_mapped(source) or not (ready or len(self) * self._row_bytes <= _CONVERTED_BYTES):
            for _ in self.blocks(self.block_rows):
                pass
            self.whole = source if ready else None
        elif self.sparse:
            self._source = self.whole = source
        else:
            self._source = self.whole = np.ascontiguousarray(next(self.blocks(len(self))))


def stored(data: Any, name: str) -> Array:
    """`numeric`, but a memory map stays one even in the other byte order, which each block then undoes."""
    if is_mapped(data) and data.dtype.kind in "fiub" and not hasattr(data, "mask"):
        return np.asarray(data)
    return numeric(data, name)


def as_input(block: Any) -> Any:
    """Checked rows as a model takes them. As a Tensor they are not copied or searched for NaN again."""
    if isinstance(block, Tensor):
        return block.detach()
    return block if is_sparse(block) else wrap(block)


def is_mapped(array: Any) -> bool:
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap)
