"""Losses. Each takes the model's outputs first and the targets second, and returns a mean.

With `sample_weight`, one number a row, the mean is `Σ w loss / Σ w`.
"""

import math
from typing import Any

import numpy as np

from tinygrad_mlp.autograd import ops
from tinygrad_mlp.autograd.convert import as_tensor
from tinygrad_mlp.autograd.core.errors import ShapeError
from tinygrad_mlp.autograd.core.tensor import Tensor, apply
from tinygrad_mlp.autograd.ops.links import logs_of
from tinygrad_mlp.nn.inputs import binary, counts, floats, numeric, weights_of
from tinygrad_mlp.nn.labels import class_weights


def cross_entropy(
    scores: Any, y: Any, *, sample_weight: Any = None, class_weight: Any = None, label_smoothing: float = 0.0
) -> Tensor:
    """`-Σ y log softmax(scores)`, averaged over the rows of (n, classes) scores.

    `y` holds n class indices or (n, classes) probabilities. `label_smoothing` spreads that share of each
    target evenly over the classes. `class_weight` weighs each class's term, and the mean is then taken over
    the weights of the rows' own classes.

    >>> round(cross_entropy([[0.0, 0.0]], [1]).item(), 4)  # log 2
    0.6931
    """
    z = _outputs(scores)
    target = hard = _distribution(z, y)
    shape = z.shape
    classes = shape[-1]
    if label_smoothing:
        if not 0 < label_smoothing <= 1:
            raise ValueError(f"label_smoothing must lie between 0 and 1, not {label_smoothing}.")
        target = target * (1 - float(label_smoothing)) + float(label_smoothing) / classes
    log_p = apply(ops.log_softmax_op, z, axis=(len(shape) - 1,))
    if sample_weight is None and class_weight is None:
        return apply(ops.nll, log_p, target, count=z.size // classes)
    weights: Any = 1.0
    if sample_weight is not None:
        weights = _row_weights(sample_weight, z)
    if class_weight is not None:
        weights = weights * class_weights(class_weight, range(classes), z.dtype)
    return ops.divide(ops.nll(log_p, target * weights, count=1), _nonzero((hard * weights).sum()))


def likelihood_loss(P: Any, y: Any, *, sample_weight: Any = None) -> Tensor:
    """`-log Σ y P` on (n, classes) probabilities, averaged. For one-hot `y` it equals the cross-entropy.

    >>> round(likelihood_loss([[0.5, 0.5]], [1]).item(), 4)
    0.6931
    """
    p = _outputs(P)
    target = _distribution(p, y)
    likelihood = (p * target).sum(axis=-1)
    logs = logs_of(p)  # where a softmax underflowed, the same sum is taken in log space
    in_log_space = logs and (lambda: ops.logsumexp(logs() + _log_or_mask(target), axis=-1))
    return weighted_mean(-ops.log_from(likelihood, in_log_space), sample_weight)


def binary_cross_entropy(scores: Any, y: Any, *, sample_weight: Any = None) -> Tensor:
    """`-y log σ(z) - (1 - y) log(1 - σ(z))`, averaged over all scores `z`; `y` has their shape.

    >>> round(binary_cross_entropy([[0.0]], [1]).item(), 4)
    0.6931
    """
    z = _outputs(scores)
    target = binary(_paired(z, y), "y")
    return weighted_mean(ops.softplus(z) - z * target, sample_weight)


def mse(predictions: Any, y: Any, *, sample_weight: Any = None) -> Tensor:
    """`(prediction - y)²`, averaged over all entries. Shapes (n, 1) and (n,) are paired row by row.

    >>> mse([[1.0], [3.0]], [1.0, 1.0]).item()
    2.0
    """
    p = _outputs(predictions)
    return weighted_mean(ops.square(p - _paired(p, y)), sample_weight)


def huber(predictions: Any, y: Any, *, delta: float = 1.0, sample_weight: Any = None) -> Tensor:
    """`e² / 2` for errors `e` up to `delta` and `delta (|e| - delta / 2)` beyond, averaged over all entries.

    >>> huber([0.5, 3.0], [0.0, 0.0]).item()
    1.3125
    """
    if not delta > 0:
        raise ValueError(f"delta must be positive, not {delta}.")
    p = _outputs(predictions)
    error = p - _paired(p, y)
    clipped = ops.clip(error, -float(delta), float(delta))
    return weighted_mean(clipped * (error - 0.5 * clipped), sample_weight)


def poisson(scores: Any, y: Any, *, sample_weight: Any = None) -> Tensor:
    """`y log(y / μ) - y + μ`, half the Poisson deviance of the means `μ = exp(scores)`, averaged.

    >>> poisson([0.0, 0.0], [1, 0]).item()
    0.5
    """
    z = _outputs(scores)
    target = counts(_paired(z, y), "y")
    return weighted_mean(ops.xlogy(target, target) - z * target - target + ops.exp(z), sample_weight)


def weighted_mean(losses: Tensor, sample_weight: Any = None) -> Tensor:
    """The mean of all entries, with each row counted as often as its weight says."""
    if sample_weight is None:
        return ops.mean(losses)
    weights = _row_weights(sample_weight, losses)
    return ops.divide(ops.mean(losses * weights), _nonzero(weights.mean()))


def _outputs(outputs: Any) -> Tensor:
    z = outputs if type(outputs) is Tensor else as_tensor(outputs)
    if not z._value.size:
        raise ValueError(f"A loss needs at least one row, and the outputs have shape {z.shape}.")
    return z if z._value.dtype.kind == "f" else ops.astype(z, np.float64)


def _paired(outputs: Tensor, y: Any) -> Any:
    target = floats(y, outputs.dtype, "y")
    if target.shape == outputs.shape:
        return target
    if outputs.shape != (*target.shape, 1) and target.shape != (*outputs.shape, 1):
        raise ShapeError(
            f"Outputs of shape {outputs.shape} do not pair up with targets of shape {target.shape}. "
            "Give one target for each row and output."
        )
    return target.reshape(outputs.shape)


def _distribution(z: Tensor, y: Any) -> Any:
    """Labels or probabilities, as probabilities in the shape of `z`."""
    shape = z.shape
    if not shape or shape[-1] == 1:
        raise ShapeError(
            f"Outputs of shape {shape} have one class, whose probability is always 1. "
            "Use binary_cross_entropy, or an output for each class."
        )
    y = y if isinstance(y, Tensor) else numeric(y, "y")
    if y.shape == shape:
        return floats(y, z.dtype, "y")
    if y.shape != shape[:-1]:
        if y.shape != (*shape[:-1], 1):
            raise ShapeError(
                f"Outputs of shape {shape} need labels of shape {shape[:-1]} or as many probabilities, "
                f"and y has shape {y.shape}."
            )
        y = y.reshape(shape[:-1])
    return ops.one_hot(y, classes=shape[-1], dtype=z.dtype)


def _row_weights(given: Any, like: Tensor) -> Any:
    rows = len(like) if like.ndim else 1
    return weights_of(given, rows, like.dtype, "sample_weight").reshape((rows,) + (1,) * (like.ndim - 1))


def _nonzero(total: Any) -> Any:
    """A batch with no weight at all has loss 0, not 0 / 0."""
    return total + (total == 0)


def _log_or_mask(target: Any) -> Tensor:
    present = target > 0
    return ops.where_op(present, ops.log(ops.where_op(present, target, 1.0)), -math.inf)
