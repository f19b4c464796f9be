"""Losses and metrics over whole sets of rows."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.core.errors import ShapeError
from tinygrad_mlp.nn.inputs import Array
from tinygrad_mlp.training.examples import Examples
from tinygrad_mlp.training.objective import Objective

Metric = Callable[[Array, Array], Any]


def accuracy(scores: Array, y: Array) -> float:
    """The share of rows whose largest score is their class's."""
    if scores.size == len(scores):
        return binary_accuracy(scores, y)
    return float(np.mean(scores.argmax(axis=-1) == (y.argmax(axis=-1) if y.shape == scores.shape else y)))


def binary_accuracy(scores: Array, y: Array) -> float:
    """The share of scores on their label's side of 0."""
    return float(np.mean((scores > 0) == (y > 0.5)))


def _value_accuracy(predictions: Array, y: Array) -> float:
    """One output that is fitted to the labels 0 and 1, or to -1 and 1, is split half way between them."""
    return accuracy(predictions - (0.5 if y.min() >= 0 else 0), y)


def mae(predictions: Array, y: Array) -> float:
    """The mean absolute error."""
    return float(np.abs(_errors(predictions, y)).mean())


def r2(predictions: Array, y: Array) -> float:
    """The share of the targets' variance that is explained, averaged over the outputs."""
    error, spread = np.square(_errors(predictions, y)).mean(axis=0), y.var(axis=0)
    return float(np.mean(np.where(spread > 0, 1 - error / np.where(spread > 0, spread, 1), error == 0)))


def _errors(predictions: Array, y: Array) -> Array:
    if predictions.shape != y.shape:
        raise ShapeError(
            f"mae and r2 need a target for each output, but got shapes {predictions.shape} and {y.shape}. "
            "Use accuracy for classes, or your own function of (outputs, y)."
        )
    return np.asarray(predictions - y)


def resolve_metrics(metrics: Any, head: str | None, unsettled: bool = False) -> dict[str, Metric]:
    known: dict[str, Metric] = {
        "accuracy": {"sigmoid": binary_accuracy, "linear": _value_accuracy}.get(head or "", accuracy),
        "mae": mae,
        "r2": r2,
    }
    if head == "poisson":
        known |= {"mae": lambda z, y: mae(np.exp(z), y), "r2": lambda z, y: r2(np.exp(z), y)}
    if not isinstance(metrics, Mapping):
        listed = [metrics] if isinstance(metrics, str) or not isinstance(metrics, Iterable) else metrics
        metrics = {}
        for metric in listed:
            name = getattr(metric, "__name__", str(metric))
            metrics[f"{name} {len(metrics) + 1}" if name in metrics else name] = metric
    for metric in metrics.values():
        if not callable(metric) and metric not in known:
            raise ValueError(
                f"Unknown metric {metric!r}. Pass a function of (outputs, y) or one of {list(known)}."
            )
        if metric == "accuracy" and unsettled:
            raise ValueError(
                "accuracy needs to know whether the outputs are scores or values, and your loss does not "
                "tell. Set model.head = 'sigmoid' or 'softmax' for scores, or pass your own metric."
            )
    return {name: metric if callable(metric) else known[metric] for name, metric in metrics.items()}


def mean_loss(objective: Objective, examples: Examples) -> float:
    total = count = 0.0
    for X, y, weights in examples.blocks():
        share = len(y) if weights is None else float(weights.sum())
        total += objective(X, y, weights).item() * share
        count += share
    return total / count


def record(
    curves: dict[str, list[float]],
    metrics: Mapping[str, Metric],
    forward: Callable[[Any], Any],
    examples: Examples,
) -> None:
    """Add each metric's value on these rows to its curve."""
    if metrics:
        outputs = np.concatenate([np.asarray(forward(X)) for X, _, _ in examples.blocks()])
        for name, metric in metrics.items():
            curves.setdefault(name, []).append(float(metric(outputs, examples.targets(examples.rows))))
