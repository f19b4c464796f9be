"""A model's state, kept for going back to, after divergence or for early stopping."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.nn.inputs import Array, is_finite
from tinygrad_mlp.nn.module import Module, count
from tinygrad_mlp.nn.slots import Slot, buffers_of, put
from tinygrad_mlp.training.history import History


def flatten(tensors: Sequence[Tensor]) -> Array:
    return np.concatenate([x._value for x in tensors], axis=None)


def unflatten(tensors: Sequence[Tensor], values: Array) -> None:
    ends = np.cumsum([x.size for x in tensors])
    for x, part in zip(tensors, np.split(values, ends[:-1]), strict=True):
        x.data[...] = part.reshape(x.shape)


class _Snapshot(NamedTuple):
    weights: Array
    buffers: list[tuple[Slot, Array]]


class Keeper:
    """Keeps the last finite state and, given a `patience`, the one with the lowest validation loss."""

    def __init__(self, model: Module, parameters: Sequence[Tensor], patience: int | None) -> None:
        self._model, self._parameters = model, parameters
        self._patience = 10 if patience is True else count(patience, "early_stopping") if patience else None
        self._lowest = math.inf
        self._best: _Snapshot | None = None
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
        epoch = len(history.val_loss) - 1
        if history.val_loss[epoch] < self._lowest:
            self._lowest, self._best, history.best_epoch = history.val_loss[epoch], self._last, epoch
        return epoch - (history.best_epoch or 0) >= self._patience

    def restore_last(self) -> None:
        self._restore(self._last)

    def restore_best(self) -> None:
        if self._best is not None:
            self._restore(self._best)

    def _restore(self, snapshot: _Snapshot) -> None:
        unflatten(self._parameters, snapshot.weights)
        for slot, values in snapshot.buffers:
            if not isinstance(slot.holder, tuple):  # training may have put a new object in its place
                put(slot.holder, slot.key, slot.item)
            slot.write(values)
