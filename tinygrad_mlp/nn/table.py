"""Features of any size and storage, read a block of rows at a time."""

import mmap
from collections.abc import Iterator
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.tensor import Tensor
from tinygrad_mlp.nn.inputs import Array, finite, is_sparse, numeric

_BLOCK_BYTES = 1 << 22
_CONVERTED_BYTES = 1 << 28  # more than this is never copied whole


class Table:
    """An array, memory map, DataFrame, list or sparse matrix whose rows are examples, read as `dtype`."""

    def __init__(self, data: Any, dtype: np.dtype[Any], name: str = "X") -> None:
        self.dtype, self.name = dtype, name
        self.sparse = is_sparse(data)
        if self.sparse:
            self.source = data.tocsr()
        elif isinstance(data, np.memmap):
            self.source = np.asarray(data)  # it may be in the other byte order, which each block undoes
        else:
            self.source = numeric(data.numpy() if isinstance(data, Tensor) else data, name)
        self.shape: tuple[int, ...] = self.source.shape
        if len(self.shape) < 2:
            raise ValueError(
                f"{name} must be a table with one row for each example, and has shape {self.shape}. "
                f"For one feature pass {name}.reshape(-1, 1), and for one example {name}.reshape(1, -1)."
            )
        self.row_bytes = max(1, int(np.prod(self.shape[1:])) * dtype.itemsize)
        self.block_rows = max(1, _BLOCK_BYTES // self.row_bytes)

    def __len__(self) -> int:
        return self.shape[0]

    def take(self, rows: slice | Array) -> Array:
        """These rows, dense, in the dtype that they are stored in."""
        block = self.source[rows]
        return block.toarray() if self.sparse else block  # type: ignore[no-any-return]

    def blocks(self, size: int) -> Iterator[Array]:
        """All rows in order, converted. A value that is not finite is refused."""
        for start in range(0, len(self), size):
            yield finite(self.take(slice(start, start + size)), self.dtype, self.name, start)

    def check(self) -> None:
        """Refuse a value that is not finite."""
        if not self.sparse:
            for _ in self.blocks(self.block_rows):
                pass
        elif not (np.abs(self.source.data) <= np.finfo(self.dtype).max).all():
            entry = np.argmin(np.abs(self.source.data) <= np.finfo(self.dtype).max)
            row = int(np.searchsorted(self.source.indptr, entry, side="right")) - 1
            finite(self.take(slice(row, row + 1)), self.dtype, self.name, row)

    def whole(self) -> Array | None:
        """All rows as one C-ordered array, or None if that would load a file or take much memory."""
        if not self.sparse and self.source.dtype == self.dtype and self.source.flags.c_contiguous:
            return self.source  # type: ignore[no-any-return]
        if len(self) * self.row_bytes > _CONVERTED_BYTES or _is_mapped(self.source):
            return None
        return np.ascontiguousarray(self.take(slice(None)), self.dtype)


def _is_mapped(array: Any) -> bool:
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap)
