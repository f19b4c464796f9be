"""The names of a table's columns, by which a later table is put in the order that a model learned."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np


class Names(list[Any]):
    """Column names as `fit` met them: strings or integers."""

    @property
    def are_positions(self) -> bool:
        """Whether they are 0, 1, 2, ..., as pandas numbers the columns of a table that has no names."""
        return self == list(range(len(self)))


def names_of(table: Any) -> Names | None:
    """The names in a pandas or Polars DataFrame, or an Arrow table."""
    if hasattr(type(table), "column_names"):
        return as_names(table.column_names)
    return as_names(table.columns) if hasattr(type(table), "columns") else None


def as_names(labels: Any) -> Names:
    labels = labels.tolist() if hasattr(labels, "tolist") else labels
    return Names(int(x) if isinstance(x, int | np.integer) else str(x) for x in labels)


def by_name(table: Any, wanted: Sequence[Any] | None, name: str = "X", kept_in: str = "columns") -> Any:
    """The `wanted` columns of `table`, in that order. Where either side has no names, `table` itself."""
    if wanted is None or isinstance(table, np.ndarray):
        return table
    is_row = hasattr(type(table), "iloc") and table.ndim == 1
    given, wanted = as_names(table.index) if is_row else names_of(table), Names(wanted)
    if given is None or given == wanted:
        return table
    counts = Counter(given)
    if (given.are_positions or wanted.are_positions) and counts.keys() != set(wanted):
        return table
    if missing := [column for column in wanted if column not in counts]:
        others = [column for column in given if column not in set(wanted)]
        raise ValueError(
            f"{name} lacks the columns {missing!s:.300}, which the model was trained on."
            + (f" Its other columns are {others!s:.300}." if others else "")
            + f" Add or rename them. To go by position, pass an array or set model.{kept_in} = None."
        )
    if twice := [column for column, n in Counter(wanted).items() if n > 1 or counts[column] > 1]:
        raise ValueError(f"{name} cannot be matched by name, as several columns are called {twice[0]!r}.")
    if not hasattr(type(table), "iloc"):
        return table.select(list(wanted))
    positions = {column: position for position, column in enumerate(given)}
    return table.take([positions[column] for column in wanted], axis=table.ndim - 1)
