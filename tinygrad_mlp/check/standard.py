"""The usual losses by name, for code that has a backprop and no loss of its own."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_mlp.autograd import ops
from tinygrad_mlp.autograd.convert import as_array
from tinygrad_mlp.autograd.transforms.derivatives import grad
from tinygrad_mlp.check.claims import Array
from tinygrad_mlp.explain.recorded import with_arrays

_Formula = Callable[[Any, Array], Any]


class StandardLoss:
    """Summed over everything. How to read the output is settled by the first that it sees."""

    def __init__(self, name: str) -> None:
        if name not in _FORMULAS:
            raise ValueError(f"A loss by name is one of {', '.join(map(repr, _FORMULAS))}. Got {name!r}.")
        self.__name__ = name
        self.factors = [1.0]  # that a mean or a half would put before it
        self._formula: _Formula | None = None

    def __call__(self, output: Any, targets: Any) -> Any:
        output = np.stack(output) if isinstance(output, list) else output
        if self._formula is None:
            values = as_array(output)
            self._formula = _FORMULAS[self.__name__](values, _like(values, targets))
            counts = dict.fromkeys([1, *values.shape, values.size])
            self.factors = [k / count for k in (1, 2)[: 1 + (self.__name__ == "mse")] for count in counts]
        return self._formula(output, _like(output, targets))

    def gradient(self, output: Any, targets: Any) -> Any:
        return grad(lambda x: self(x, targets))(as_array(output))

    def error(self, output: Any, targets: Any) -> Any:
        """Which many backprops start from, as it holds the slope of a last softmax or sigmoid too."""
        return output - _like(output, targets)


def _like(output: Any, targets: Any) -> Array:
    """The targets in the output's layout; class numbers as one-hot."""
    shape, targets = np.shape(output), as_array(with_arrays(targets))
    sides = [side for side in shape if side > 1]
    if list(targets.squeeze().shape) in (sides, sides[::-1]):
        return np.reshape(targets if list(targets.squeeze().shape) == sides else targets.T, shape)
    for axis in reversed(range(len(shape))):
        classes = np.arange(shape[axis])
        if targets.size * shape[axis] == np.size(output) and np.isin(targets, classes).all():
            labels = targets.reshape(shape[:axis] + shape[axis + 1 :])
            return np.asarray(np.moveaxis(labels[..., None] == classes, -1, axis), float)
    raise ValueError(f"Targets of shape {targets.shape} do not go with an output of shape {shape}.")


def _squared_error(output: Array, targets: Array) -> _Formula:
    return lambda out, y: np.sum((out - y) ** 2) / 2


def _cross_entropy(output: Array, targets: Array) -> _Formula:
    axes = [axis for axis in reversed(range(output.ndim)) if np.allclose(targets.sum(axis), 1)]
    axes = [axis for axis in axes if output.shape[axis] > 1]
    is_probability = _are_probabilities(output)
    if is_probability and any(np.allclose(output.sum(axis), 1, 1e-4) for axis in axes):
        return lambda p, y: -np.sum(y[y != 0] * np.log(p[y != 0]))
    if is_probability or not axes:
        raise ValueError(
            '"cross_entropy" needs scores, or probabilities that sum to 1, and one class for each example. '
            'For sigmoid outputs, use "binary_cross_entropy".'
        )
    return lambda z, y: -np.sum(y * ops.log_softmax(z, axis=axes[0]))


def _binary_cross_entropy(output: Array, targets: Array) -> _Formula:
    if _are_probabilities(output):
        return lambda p, y: -np.sum(y * np.log(p) + (1 - y) * np.log(1 - p))
    return lambda z, y: np.sum(np.logaddexp(0, z) - y * z)


def _are_probabilities(output: Array) -> bool:
    return bool(np.all((output >= 0) & (output <= 1)))


_FORMULAS = {
    "mse": _squared_error,
    "cross_entropy": _cross_entropy,
    "binary_cross_entropy": _binary_cross_entropy,
}
