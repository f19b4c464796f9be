"""Runs the user's loss on a few rows, twice with other targets, which shows what in it comes from `y`."""

from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.autograd.core.runner import switched
from tinygrad_mlp.autograd.core.tape import Node
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.autograd.records import ancestors
from tinygrad_mlp.nn.losses import listening
from tinygrad_mlp.training.data import Examples
from tinygrad_mlp.training.objective import Objective


class Run(NamedTuple):
    X: Any
    calls: list[tuple[str, Any, Any]]  # the head, scores and targets of each built-in loss that was called
    nodes: list[Node] | None  # None if it failed: it may need a real batch, or else the first step says why


def try_twice(objective: Objective, examples: Examples, count: int) -> tuple[Run, Run]:
    """Both runs have the same `count` rows of features, and the second has their targets in reverse."""
    rows = examples.rows[np.linspace(0, len(examples.rows) - 1, count).astype(np.intp)]
    column = examples.y[(examples.rows, *[0] * (examples.y.ndim - 1))]
    rows[[0, -1]] = examples.rows[[column.argmin(), column.argmax()]]  # so that even a rare label moves
    X, y, _ = examples.take(rows)
    return _run(objective, X, y), _run(objective, X, y[::-1].copy())


def _run(objective: Objective, X: Any, y: Any) -> Run:
    calls: list[tuple[str, Any, Any]] = []
    listening.calls = calls
    try:
        return Run(X, calls, tape_of(objective, X, y))
    except Exception:
        return Run(X, calls, None)
    finally:
        listening.calls = None


def tape_of(objective: Objective, X: Any, y: Any) -> list[Node]:
    with switched(recording=True), np.errstate(all="ignore"):
        node = objective(X, y, None)._current_node()
    return [] if node is None else ancestors([node])


def same_values(a: Any, b: Any) -> bool:
    """Whether two arrays or Tensors hold the same numbers in the same order, whatever their shapes."""
    a, b = (np.ravel(x.numpy() if isinstance(x, Tensor) else x) for x in (a, b))
    return np.array_equal(a, b, equal_nan=a.dtype.kind == b.dtype.kind == "f")
