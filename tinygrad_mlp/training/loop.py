"""One pass over the training rows, with the loop over batches inside compiled code."""

import math
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.autograd.errors import TraceError
from tinygrad_mlp.compiler import jit
from tinygrad_mlp.compiler.reuse import SharedStep
from tinygrad_mlp.nn.inputs import Array
from tinygrad_mlp.nn.module import NO_PART_OF_A_PROGRAM
from tinygrad_mlp.optim import Optimizer
from tinygrad_mlp.training.examples import Examples, as_inputs
from tinygrad_mlp.training.objective import Objective

# Compiled code hears no Ctrl-C and moves no progress bar, so it returns to Python about this often.
_SECONDS_AWAY = 0.1
_MOST_BYTES_ROUNDED_UP = 1 << 22  # beside training on more data, compiling costs little
_IGNORED = NO_PART_OF_A_PROGRAM | {"epoch", "seed"}


class Block(NamedTuple):
    """Rows in memory, as the step takes them."""

    inputs: tuple[Array, ...]
    y: Array
    order: Array
    weights: Array | None
    mean_weight: float | None
    end: Array | None  # if a short batch is filled up with rows of weight 0: where the real rows end


class Feed:
    """Makes an epoch's blocks: the data itself where possible, else converted pieces of one fixed shape."""

    def __init__(self, examples: Examples, batch_size: int, may_pad: bool) -> None:
        rows, weights = examples.rows, examples.weights
        self.examples, self.batch_size = examples, min(batch_size, len(rows))
        # A short last batch needs a program of its own, which costs more than a few wasted rows.
        self._pads = may_pad and 0 < -len(rows) % self.batch_size <= len(rows) / 8
        self._mean_weight = None if weights is None else float(weights[rows].mean(dtype=float))
        self._whole: Block | None = None
        if (inputs := examples.whole()) is not None:
            whole = Block(inputs, examples.y, rows.copy(), weights, self._mean_weight, self._end(rows))
            is_dense = not examples.tables[0].sparse
            is_small = is_dense and sum(x.nbytes for x in (*inputs, examples.y)) <= _MOST_BYTES_ROUNDED_UP
            self._whole = _rounded_up(whole) if is_small else whole

    def blocks(self, order: Array) -> Iterator[tuple[Block, int]]:
        """Each block, with the number of its rows to use."""
        tables, weights = self.examples.tables, self.examples.weights
        if self._whole is not None:
            self._whole.order[: len(order)] = order
            yield self._whole, len(order)
            return
        size = min(len(order), max(1, self.examples.block_rows // self.batch_size) * self.batch_size)
        X, in_order = tuple(np.zeros((size, *t.shape[1:]), t.dtype) for t in tables), np.arange(size)
        for start in range(0, len(order), size):
            rows = order[start : start + size]
            for part, table in zip(X, tables, strict=True):
                part[: len(rows)] = table.take(rows)
            full = np.resize(rows, size)
            some = None if weights is None else weights[full]
            yield (
                Block(X, self.examples.targets(full), in_order, some, self._mean_weight, self._end(rows)),
                len(rows),
            )

    def _end(self, rows: Array) -> Array | None:
        return np.array([len(rows)]) if self._pads else None


def _rounded_up(block: Block) -> Block:
    """With unused rows up to a power of two, so that the folds of a cross-validation share a program."""
    rows = 1 << (len(block.y) - 1).bit_length()

    def longer(x: Any) -> Array:
        room = np.zeros((rows, *x.shape[1:]), x.dtype)
        room[: len(x)] = x
        return room

    weights = None if block.weights is None else longer(block.weights)
    return Block(tuple(map(longer, block.inputs)), longer(block.y), longer(block.order), weights, *block[4:])


class Loop:
    """The training step of one model, optimiser and objective. It is traced once for each shape of data.

    One that is `built_in`, with a model and an optimiser that are too, shares its programs with its like.
    """

    def __init__(
        self, objective: Objective, optimizer: Optimizer, idle: list[Tensor], backend: Any, built_in: bool
    ) -> None:
        cursor, total = self._counters = Tensor(np.zeros(1, np.intp)), Tensor(np.zeros(1))

        def step(block: Block, size: int) -> None:
            nonlocal cursor, total
            loss, rows = _batch_loss(objective, block, cursor.numpy() + np.arange(size))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            for x in idle:
                x.grad = None
            cursor += size
            total += loss.detach().astype(np.float64) * rows

        self.objective, self._step = objective, step
        self._compiled = None if backend == "eager" else jit(step, backend=backend)
        self._shared = None
        if built_in and self._compiled is not None:
            self._shared = SharedStep(step, _IGNORED, native=self._compiled.backend == "native")
        self._paces: dict[int, int] = {}  # by batch size, the steps that take about `_SECONDS_AWAY`

    def epoch(self, feed: Feed, order: Array, advance: Callable[[int], object]) -> float:
        """Train on the rows in `order`, telling `advance` how many are done. Returns their mean loss."""
        # No record holds the counters' arrays, so they are used directly: `.data` costs more than a step.
        cursor, total = self._counters
        total._value.fill(0)
        for block, left in feed.blocks(order):
            cursor._value.fill(0)
            while left:
                size = min(left, feed.batch_size) if block.end is None else feed.batch_size
                steps = left // size if block.end is None else -(-left // size)
                done = min(left, self._run(steps, block, size) * size)
                left -= done
                advance(done)
                if not math.isfinite(total._value[0]):
                    return math.nan
        return float(total._value[0]) / len(order)

    def _run(self, most: int, block: Block, size: int) -> int:
        """Take up to `most` steps, and say how many."""
        cursor, start = self._counters[0], time.perf_counter()
        steps, before = min(most, self._paces.get(size, 1)), cursor._value.item()
        if self._shared is not None and self._shared.is_built_in():
            self._shared.repeat(steps, block, size)
        elif self._compiled is not None:
            self._shared = None
            try:
                self._compiled.repeat(steps, block, size)
            except TraceError as error:
                self._compiled = None
                warnings.warn(
                    f"This model cannot be compiled, so fit trains it eagerly. {error}", stacklevel=5
                )
        if cursor._value.item() == before:
            self._step(block, size)
            return 1
        self._paces[size] = 1 + int(steps * _SECONDS_AWAY / max(time.perf_counter() - start, 1e-6))
        return int(cursor._value.item() - before) // size


def _batch_loss(objective: Objective, block: Block, positions: Any) -> tuple[Tensor, Any]:
    """The loss on the rows at these positions of the order, and the number of real ones among them."""
    count: Any = len(positions)
    weights: Any = None
    if block.end is not None:
        weights = (positions < block.end).astype(block.inputs[0].dtype)
        positions, count = np.minimum(positions, block.end - 1), weights.sum()
    rows = block.order[positions]
    if block.weights is not None:
        weights = block.weights[rows] if weights is None else block.weights[rows] * weights
    loss = objective(as_inputs([X[rows] for X in block.inputs]), block.y[rows], weights)
    if block.weights is not None:  # a batch of heavy rows counts for more than one of light rows
        loss = loss * (weights.sum() / (count * block.mean_weight))
    return loss, count
