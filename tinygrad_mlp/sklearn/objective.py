"""scikit-learn's objective: a loss summed over the outputs, plus an L2 term."""

from typing import Any

from tinygrad_mlp import nn
from tinygrad_mlp.autograd import ops
from tinygrad_mlp.autograd.core.runner import mode
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.training.objective import Averaged, Loss


def log_loss(scores: Tensor, y: Any, *, sample_weight: Any = None) -> Tensor:
    """Cross-entropy for class numbers, or the sum of each output's binary cross-entropy."""
    if y.ndim == 1:
        return nn.cross_entropy(scores, y, sample_weight=sample_weight)
    return nn.binary_cross_entropy(scores, y, sample_weight=sample_weight) * scores.shape[1]


def squared_error(scores: Tensor, y: Any, *, sample_weight: Any = None) -> Tensor:
    """Half the sum of each output's squared error."""
    return nn.mse(scores, y, sample_weight=sample_weight) * (0.5 * scores.shape[1])


def poisson(scores: Tensor, y: Any, *, sample_weight: Any = None) -> Tensor:
    """Half the Poisson deviance of the predictions `exp(scores)`."""
    return nn.poisson(scores, y, sample_weight=sample_weight) * scores.shape[1]


LOSSES: dict[str, Loss] = {loss.__name__: loss for loss in (log_loss, squared_error, poisson)}


class Penalised:
    """`loss + alpha / 2 · Σ W² / rows` in training, where `rows` is the batch's weight; else the loss.

    scikit-learn follows the gradient of the squared error summed over the outputs, but reports and stops on
    its mean. `reported` is that factor, which changes the value and not the gradient.
    """

    def __init__(self, model: nn.MLP, loss: Loss, alpha: float, reported: float) -> None:
        self.model, self.reported, self._averaged = model, reported, Averaged(loss)
        self.built_in = loss in LOSSES.values()
        self._alpha = Tensor(alpha) if alpha else None  # a Tensor, so that one program serves every alpha

    def __call__(self, scores: Tensor, y: Any, sample_weight: Any = None) -> Tensor:
        value = self._averaged(scores, y, weights=sample_weight)
        if self.reported != 1:
            value = value + value.detach() * (self.reported - 1)
        if self._alpha is None or not self.model.training:
            return value
        rows = len(scores) if sample_weight is None else sample_weight.sum()
        first, *rest = (ops.square(layer.weight).sum() for layer in self.model.layers)
        alpha: float = mode.runner.as_float(self._alpha)
        return value + sum(rest, first) * (0.5 * alpha / (rows + (rows == 0)))
