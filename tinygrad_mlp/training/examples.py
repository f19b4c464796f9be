"""Checked examples, and the ways to read their rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tinygrad_mlp.nn.inputs import Array
from tinygrad_mlp.nn.table import Table, as_input


@dataclass(frozen=True)
class Examples:
    """The `rows` of a table for each input, of targets and of weights. The targets are read as `y_dtype`."""

    tables: tuple[Table, ...]
    y: Array
    y_dtype: np.dtype[Any]
    weights: Array | None
    rows: Array
    labels: Array | None = None  # the user's numeric labels, if `y` holds positions among them

    @property
    def block_rows(self) -> int:
        return min(table.block_rows for table in self.tables)

    def targets(self, rows: Array) -> Array:
        return self.y[rows].astype(self.y_dtype, copy=False)

    def whole(self) -> tuple[Any, ...] | None:
        """Each table in one piece, if neither they nor the targets need converting block by block."""
        ready = self.y.dtype == self.y_dtype and self.y.flags.c_contiguous
        parts = tuple(table.whole for table in self.tables)
        return parts if ready and all(part is not None for part in parts) else None

    def take(self, rows: Array) -> tuple[Any, Array, Array | None]:
        """Features as the model takes them, targets and weights."""
        X = as_inputs([table.take(rows).astype(table.dtype, copy=False) for table in self.tables])
        return X, self.targets(rows), None if self.weights is None else self.weights[rows]

    def blocks(self) -> Iterator[tuple[Any, Array, Array | None]]:
        size = self.block_rows
        return (self.take(self.rows[start : start + size]) for start in range(0, len(self.rows), size))

    def subset(self, rows: Array, name: str) -> "Examples":
        if not len(rows) or (self.weights is not None and not self.weights[rows].any()):
            raise ValueError(f"No {name} rows are left, or all have a sample weight of zero.")
        return replace(self, rows=rows)


def as_inputs(blocks: Sequence[Any]) -> Any:
    """One Tensor, or a tuple of them if the model has several inputs."""
    return as_input(blocks[0]) if len(blocks) == 1 else tuple([as_input(block) for block in blocks])
