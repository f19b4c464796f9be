"""Gives a new MLP the means and deviations of data that it could not learn from as they are."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.nn import MLP, Linear, Module
from tinygrad_mlp.nn.inputs import Array
from tinygrad_mlp.nn.mlp import REGRESSION
from tinygrad_mlp.training.examples import Examples
from tinygrad_mlp.training.objective import overrides

_BEFORE_THE_LAYERS = ("__call__", "forward", "layer_outputs", "loss")  # where the user's code may change X
_LARGE = 4.0  # a column's root mean square
_NARROW = 0.25  # from a column's least value to its greatest
_ROWS_TO_TELL_NARROW = 8  # fewer may lie close together by chance


def standardize_model(model: Module, examples: Examples, wanted: bool | None) -> tuple[str, ...]:
    """Set the scales that are wanted or needed, and say which of "X" and "y" the model now standardises."""
    if not isinstance(wanted, bool | np.bool | None):
        raise ValueError(f"standardize is True, False or None, not {wanted!r}.")
    if not (isinstance(model, MLP) and all(map(_takes_scales, (model.layers[0], model.layers[-1])))):
        if wanted:
            raise ValueError(
                "standardize=True is for an MLP whose first and last layers are Linear, with biases. "
                "Start another model with tm.nn.BatchNorm, or scale its data yourself."
            )
        return ()
    is_new = wanted is None and not model._loaded and model._is_new()
    if wanted or (is_new and not overrides(model, *_BEFORE_THE_LAYERS)):
        _scale_features(model.layers[0], examples, bool(wanted))
        if model._head_settled and model.head in REGRESSION:
            _scale_targets(model.layers[-1], model.head, examples, bool(wanted))
    scales = {"X": model.layers[0]._input_scale, "y": model.layers[-1]._output_scale}
    done = tuple(name for name, scale in scales.items() if scale is not None)
    if done and wanted is not None and not wanted:
        raise ValueError(
            f"This model's weights were trained on standardised {' and '.join(done)}. "
            "Leave out standardize= to carry on, or start from a new model."
        )
    return done


def _takes_scales(layer: Any) -> bool:
    return type(layer) is Linear and layer.bias is not None


def _scale_features(layer: Linear, examples: Examples, forced: bool) -> None:
    table = examples.tables[0]
    if layer._input_scale is not None or table.sparse:  # centring would fill a sparse matrix
        return
    columns = _Columns(lambda rows: table.take(rows).astype(layer.weight.dtype, copy=False), examples)
    if (moments := columns.moments() if forced else columns.moments_if_far_from_unit()) is not None:
        layer._input_mean, layer._input_scale = (Tensor(x, dtype=layer.weight.dtype) for x in moments)


def _scale_targets(layer: Linear, head: str, examples: Examples, forced: bool) -> None:
    outputs = len(layer.weight)
    if layer._output_scale is not None or examples.y.shape[1:] != (*examples.tables[0].shape[1:-1], outputs):
        return
    columns = _Columns(examples.targets, examples)
    if (moments := columns.moments() if forced else columns.moments_if_far_from_unit()) is None:
        return
    mean, scale = moments
    if head == "poisson":  # its outputs are logarithms, which need only to start in the right place
        mean, scale = np.log(np.where(mean > 0, mean, 1)), np.ones(outputs)
    layer._output_mean, layer._output_scale = (Tensor(x, dtype=layer.weight.dtype) for x in (mean, scale))


@dataclass
class _Columns:
    """Statistics along the last axis of what `take` gives for the training rows, a block at a time."""

    take: Callable[[Array], Array]
    examples: Examples

    def __post_init__(self) -> None:
        rows, weights = self.examples.rows, self.examples.weights
        self._rows = rows if weights is None else rows[weights[rows] > 0]
        lows, highs = zip(*((x.min(axis=0), x.max(axis=0)) for x, _ in self._blocks()), strict=True)
        self._low, self._high = np.min(lows, axis=0).astype(float), np.max(highs, axis=0).astype(float)

    def _blocks(self) -> Iterator[tuple[Array, Array]]:
        given = self.examples.weights
        for rows in np.array_split(self._rows, math.ceil(len(self._rows) / self.examples.block_rows)):
            block = self.take(rows)
            block = block.reshape(-1, block.shape[-1])
            weights = np.ones(len(rows)) if given is None else given[rows].astype(float)
            yield block, weights.repeat(len(block) // len(rows))

    def moments(self) -> tuple[Array, Array]:
        """Each column's mean and standard deviation. That of a constant column counts as 1."""
        span = np.where(self._high > self._low, self._high - self._low, 1)
        total, first, second = 0.0, 0.0, 0.0
        for block, weights in self._blocks():
            unit = (block - self._low) / span  # from 0 to 1, so that squares neither overflow nor cancel
            total += weights.sum()
            first += np.einsum("i,ij->j", weights, unit)
            second += np.einsum("i,ij,ij->j", weights, unit, unit)
        variance = second / total - (first / total) ** 2
        return self._low + span * first / total, span * np.sqrt(np.where(variance > 0, variance, 1))

    def moments_if_far_from_unit(self) -> tuple[Array, Array] | None:
        low, high = self._low, self._high
        if low.min() >= 0 and _NARROW < high.max() <= 1:  # pixels and the like, of which some are rarely lit
            return None
        narrow = len(self._rows) >= _ROWS_TO_TELL_NARROW and ((low < high) & (high - low < _NARROW)).any()
        if not narrow and max(-low.min(), high.max()) <= _LARGE:
            return None
        mean, scale = self.moments()
        return (mean, scale) if narrow or (np.hypot(mean, scale * (low < high)) > _LARGE).any() else None
