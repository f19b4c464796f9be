"""Weights as one vector: kept for going back to, after divergence or for early stopping."""

import math
from collections.abc import Sequence

import numpy as np

from tinygrad_mlp.autograd.tensor import Tensor
from tinygrad_mlp.nn.inputs import Array
from tinygrad_mlp.nn.module import count
from tinygrad_mlp.training.history import History


def flatten(tensors: Sequence[Tensor]) -> Array:
    return np.concatenate([x._value for x in tensors], axis=None)


def unflatten(tensors: Sequence[Tensor], values: Array) -> None:
    ends = np.cumsum([x.size for x in tensors])
    for x, part in zip(tensors, np.split(values, ends[:-1]), strict=True):
        x.data[...] = part.reshape(x.shape)


class Keeper:
    """Keeps the last finite weights and, given a `patience`, those with the lowest validation loss."""

    def __init__(self, tensors: Sequence[Tensor], patience: int | None) -> None:
        self._tensors = tensors
        self._patience = 10 if patience is True else count(patience, "early_stopping") if patience else None
        self._lowest = math.inf
        self._best: Array | None = None
        if not self.keep_if_finite():
            raise ValueError(
                "The model's weights hold NaN or infinity before training. Start from a new model."
            )

    def keep_if_finite(self) -> bool:
        values = flatten(self._tensors)
        finite = bool(np.isfinite(values).all())
        if finite:
            self._last = values
        return finite

    def has_stalled(self, history: History) -> bool:
        if self._patience is None:
            return False
        epoch = len(history.val_loss) - 1
        if history.val_loss[epoch] < self._lowest:
            self._lowest, self._best, history.best_epoch = history.val_loss[epoch], self._last, epoch
        return epoch - (history.best_epoch or 0) >= self._patience

    def restore_last(self) -> None:
        unflatten(self._tensors, self._last)

    def restore_best(self) -> None:
        if self._best is not None:
            unflatten(self._tensors, self._best)
