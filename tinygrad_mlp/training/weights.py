"""A model's state, kept for going back to, after divergence or for early stopping."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.nn.inputs import Array, is_finite
from tinygrad_mlp.nn.module import Module, whole_number
from tinygrad_mlp.nn.slots import Slot, buffers_of, put
from tinygrad_mlp.training.history import History


def flatten(tensors: Sequence[Tensor]) -> Array:
    return np.concatenate([x._value for x in tensors], axis=None)


def unflatten(tensors: Sequence[Tensor], values: Array) -> None:
    ends = np.cumsum([x.size for x in tensors])
    for x, part in zip(tensors, np.split(values, ends[:-1]), strict=True):
        x.data[...] = part.reshape(x.shape)


@dataclass
class EarlyStopping:
    """The lowest value so far, the state that gave it, and the epochs since one fell by at least `tol`."""

    lowest: float = math.inf
    best: Any = None
    stalled: int = 0

    def observe(self, value: float, state: Any = None, tol: float = math.ulp(0)) -> None:
        self.stalled = 0 if self.lowest - value >= tol else self.stalled + 1
        if value < self.lowest:
            self.lowest, self.best = value, state


class _Snapshot(NamedTuple):
    weights: Array
    buffers: list[tuple[Slot, Array]]


class Keeper:
    """Keeps the last finite state and, given a `patience`, the one with the lowest validation loss."""

    def __init__(self, model: Module, parameters: Sequence[Tensor], patience: int | None) -> None:
        self._model, self._parameters = model, parameters
        self._patience = (
            10 if patience is True else whole_number(patience, "early_stopping") if patience else None
        )
        self._stopping = EarlyStopping()
        self._has_buffers = True  # or may get some in the first epoch
        self._last = self._snapshot()
        if not is_finite(self._last.weights):
            raise ValueError(
                "The model's weights hold NaN or infinity before training. Start from a new model."
            )

    def _snapshot(self) -> _Snapshot:
        buffers = [(slot, slot.read()) for slot in buffers_of(self._model)] if self._has_buffers else []
        return _Snapshot(flatten(self._parameters), buffers)

    def keep_if_finite(self) -> bool:
        now = self._snapshot()
        if not is_finite(now.weights):
            return False
        self._last, self._has_buffers = now, bool(now.buffers)
        return True

    def has_stalled(self, history: History) -> bool:
        if self._patience is None:
            return False
        self._stopping.observe(history.val_loss[-1], self._last)
        if not self._stopping.stalled:
            history.best_epoch = len(history.val_loss) - 1
        return self._stopping.stalled >= self._patience

    def restore_last(self) -> None:
        self._restore(self._last)

    def restore_best(self) -> None:
        if self._stopping.best is not None:
            self._restore(self._stopping.best)

    def _restore(self, snapshot: _Snapshot) -> None:
        unflatten(self._parameters, snapshot.weights)
        for slot, values in snapshot.buffers:
            if not isinstance(slot.holder, tuple):  # training may have put a new object in its place
                put(slot.holder, slot.key, slot.item)
            slot.write(values)
