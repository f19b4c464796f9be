"""One pass over the training rows, with the loop over batches inside compiled code."""

import math
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.errors import TraceError
from tinygrad_mlp.autograd.tensor import Tensor, plain, wrap
from tinygrad_mlp.compiler import jit
from tinygrad_mlp.nn.inputs import Array
from tinygrad_mlp.optim import Optimizer
from tinygrad_mlp.training.data import Examples
from tinygrad_mlp.training.objective import Objective

# Compiled code hears no Ctrl-C and moves no progress bar, so it returns to Python about this often.
_SECONDS_AWAY = 0.1

# Features, targets, weights, and the order in which to visit their rows.
Arrays = tuple[Array, Array, Array | None, Array]


class Loop:
    """The training step of one model, optimiser and objective. It is traced once for each shape of data."""

    def __init__(
        self, objective: Objective, optimizer: Optimizer, bystanders: list[Tensor], backend: Any
    ) -> None:
        cursor, total = Tensor(np.zeros(1, np.intp)), Tensor(np.zeros(1))
        self._cursor, self._total = cursor.data, total.data

        def step(X: Any, y: Any, weights: Any, order: Any, size: int) -> None:
            nonlocal cursor, total
            rows = order[plain(cursor) + np.arange(size)]
            batch, batch_weights = X[rows], None if weights is None else weights[0][rows]
            # As a Tensor the batch is not searched for NaN again.
            loss = objective(
                batch.detach() if isinstance(batch, Tensor) else wrap(batch), y[rows], batch_weights
            )
            if weights is not None:  # a batch of heavy rows counts for more than one of light rows
                loss = loss * (batch_weights.mean() / weights[1])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            for x in bystanders:
                x.grad = None
            cursor += size
            total += loss.detach().astype(np.float64) * size

        self.objective, self._step = objective, step
        self._compiled = None if backend == "eager" else jit(step, backend=backend)
        self._paces: dict[int, int] = {}  # by batch size, the steps that take about `_SECONDS_AWAY`

    def epoch(self, feed: "Feed", order: Array, advance: Callable[[int], object]) -> float:
        """Train on the rows in `order`, telling `advance` how many are done. Returns their mean loss."""
        self._total.fill(0)
        for (X, y, weights, rows), count in feed.blocks(order):
            self._cursor.fill(0)
            data = X, y, None if weights is None else (weights, feed.mean_weight), rows
            steps, rest = divmod(count, feed.batch_size)
            for size, left in ((feed.batch_size, steps), (rest, min(rest, 1))):
                while left:
                    done = self._run(left, data, size)
                    left -= done
                    advance(done * size)
                    if not math.isfinite(self._total[0]):
                        return math.nan
        return float(self._total[0]) / len(order)

    def _run(self, most: int, data: tuple[Any, ...], size: int) -> int:
        if self._compiled is None:
            self._step(*data, size)  # type: ignore[call-arg]
            return 1
        steps, start = min(most, self._paces.get(size, 1)), time.perf_counter()
        try:
            self._compiled.repeat(steps, *data, size)
        except TraceError as error:
            self._compiled = None
            warnings.warn(f"This model cannot be compiled, so fit trains it eagerly. {error}", stacklevel=5)
            return 0
        self._paces[size] = 1 + int(steps * _SECONDS_AWAY / max(time.perf_counter() - start, 1e-6))
        return steps


class Feed:
    """Gives the step its arrays: the data itself where possible, else converted blocks of one fixed shape."""

    def __init__(self, examples: Examples, batch_size: int) -> None:
        self.examples, self.batch_size = examples, min(batch_size, len(examples.rows))
        weights = examples.weights
        self.mean_weight = 1.0 if weights is None else float(weights[examples.rows].mean(dtype=float))
        self._whole = examples.X.whole()

    def blocks(self, order: Array) -> Iterator[tuple[Arrays, int]]:
        """Arrays for the step, each time with the number of rows to use."""
        table, y, weights = self.examples.X, self.examples.y, self.examples.weights
        if self._whole is not None:
            yield (self._whole, y, weights, order), len(order)
            return
        size = min(len(order), max(1, table.block_rows // self.batch_size) * self.batch_size)
        X, in_order = np.zeros((size, *table.shape[1:]), table.dtype), np.arange(size)
        for start in range(0, len(order), size):
            rows = order[start : start + size]
            X[: len(rows)] = table.take(rows)
            padded = np.resize(rows, size)
            yield (X, y[padded], None if weights is None else weights[padded], in_order), len(rows)
