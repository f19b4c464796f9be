"""Examples checked against the model before training starts."""

import inspect
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tinygrad_mlp.autograd import ops
from tinygrad_mlp.autograd.array.recording import no_grad
from tinygrad_mlp.autograd.core.errors import ShapeError
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.nn.inputs import (
    NEW_CLASSES,
    Array,
    binary,
    counts,
    encode,
    finite,
    text_labels,
    weights_of,
    within,
)
from tinygrad_mlp.nn.mlp import MLP, REGRESSION
from tinygrad_mlp.nn.module import Module, labels_of
from tinygrad_mlp.nn.table import Table, as_input, is_mapped, stored
from tinygrad_mlp.training.objective import Loss, head_of


@dataclass(frozen=True)
class Examples:
    """The `rows` of some features, targets and weights. The targets are read as `y_dtype`."""

    X: Table
    y: Array
    y_dtype: np.dtype[Any]
    weights: Array | None
    rows: Array

    def targets(self, rows: Array) -> Array:
        return self.y[rows].astype(self.y_dtype, copy=False)

    def whole(self) -> Any:
        """The features in one piece, if they and the targets need no converting block by block."""
        return self.X.whole if self.y.dtype == self.y_dtype and self.y.flags.c_contiguous else None

    def take(self, rows: Array) -> tuple[Any, Array, Array | None]:
        """Features as the model takes them, targets and weights."""
        X = as_input(self.X.take(rows).astype(self.X.dtype, copy=False))
        return X, self.targets(rows), None if self.weights is None else self.weights[rows]

    def blocks(self) -> Iterator[tuple[Any, Array, Array | None]]:
        size = self.X.block_rows
        return (self.take(self.rows[start : start + size]) for start in range(0, len(self.rows), size))

    def subset(self, rows: Array, name: str) -> "Examples":
        if not len(rows) or (self.weights is not None and not self.weights[rows].any()):
            raise ValueError(f"No {name} rows are left, or all have a sample weight of zero.")
        return replace(self, rows=rows)


@dataclass
class Task:
    """What the targets must be, given the `head` that the loss implies and the shape of one row's outputs."""

    head: str | None
    outputs: tuple[int, ...] | None
    dtype: np.dtype[Any]
    classes: Array | None
    class_weight: Any

    def examples(self, X: Table, y: Any, sample_weight: Any, name: str = "y") -> Examples:
        X.load()
        labels = text_labels(y)
        target = stored(y.numpy() if isinstance(y, Tensor) else y, name) if labels is None else labels
        if target.shape[:1] != (len(X),):
            raise ShapeError(
                f"{X.name} has {len(X)} rows and {name} has shape {target.shape}. They must pair up."
            )
        if labels is not None:
            target = self._encoded(labels, name)
        if is_mapped(target) and target.shape[1:] == self.outputs != () and self.head != "softmax":
            Table(target, self.dtype, name).load()  # as large as the features, perhaps, so it stays on disk
            self._check_range(target, name)
            dtype = np.dtype(np.intp) if self._keeps_whole(target) else self.dtype
        else:
            target = np.ascontiguousarray(self._fitted(target, self.dtype, name))
            dtype = target.dtype
        return Examples(X, target, dtype, self._weights(target, sample_weight, self.dtype), np.arange(len(X)))

    def _keeps_whole(self, y: Array) -> bool:
        """The user's loss gets integers as they are, since it may index with them."""
        return self.head is None and y.dtype.kind != "f"

    def _check_range(self, y: Array, name: str) -> None:
        if self.head == "sigmoid":
            binary(y, name)
        elif self.head == "poisson":
            counts(y, name)

    @property
    def class_count(self) -> int | None:
        """How many classes the outputs choose among, if they can be read that way."""
        if self.outputs is None or self.head in REGRESSION:
            return None
        if self.outputs in ((), (1,)):
            return 2
        return None if self.head == "sigmoid" else max(self.outputs[-1], 2)

    def _encoded(self, labels: Array, name: str) -> Array:
        if self.classes is None:
            self.classes = np.unique(labels)
            if len(self.classes) != self.class_count:
                has = (
                    "does not choose a class"
                    if self.class_count is None
                    else f"has {self.class_count} classes"
                )
                found = np.array2string(self.classes, separator=", ", threshold=20)
                raise ValueError(
                    f"{name} holds {len(self.classes)} string labels, {found}, and the model {has}."
                )
        elif self.class_count not in (None, len(self.classes)):
            raise ValueError(
                f"model.classes names {len(self.classes)} classes, and the outputs are for "
                f"{self.class_count}. {NEW_CLASSES}"
            )
        return encode(labels, self.classes, name)

    def _fitted(self, y: Array, dtype: np.dtype[Any], name: str) -> Array:
        """`y` in the one shape and dtype that the loss sees, however the user held it."""
        shape, outputs = y.shape[1:], self.outputs
        if self.head == "softmax" and outputs:
            return _class_targets(y, outputs, dtype, name)
        whole = self._keeps_whole(y)
        y = y.astype(np.intp, copy=False) if whole else finite(y, dtype, name)
        self._check_range(y, name)
        if outputs is not None and (outputs == (*shape, 1) or shape == (*outputs, 1)):
            return y.reshape(len(y), *outputs)
        if self.head is not None and shape != outputs:
            raise ShapeError(f"Each row has outputs of shape {outputs}, and {name} has shape {y.shape}.")
        return y[:, 0] if whole and shape == (1,) and outputs != shape else y

    def _weights(self, y: Array, sample_weight: Any, dtype: np.dtype[Any]) -> Array | None:
        if sample_weight is None and self.class_weight is None:
            return None
        weights = np.ones(len(y), dtype)
        if sample_weight is not None:
            weights = weights_of(sample_weight, len(y), dtype, "sample_weight")
        if self.class_weight is not None:
            weights = weights * self._class_weights(y, weights).astype(dtype)
        if not weights.any():
            raise ValueError("Every row has a weight of zero, so there is nothing to learn from.")
        return np.ascontiguousarray(weights)

    def _class_weights(self, y: Array, weights: Array) -> Array:
        """Each row's weight by its class. "balanced" is settled by the first rows seen, the training ones."""
        count = self.class_count
        soft = y.shape[1:] == (count,)
        if count is None or not (soft or (y.size == len(y) and np.isin(y, np.arange(count)).all())):
            raise ValueError("class_weight needs one class for each row. Use sample_weight here.")
        labels = y if soft else y.reshape(-1).astype(np.intp)
        if isinstance(self.class_weight, str):
            if self.class_weight != "balanced":
                raise ValueError(f"class_weight is 'balanced', a dict or a list, not {self.class_weight!r}.")
            totals = weights @ y if soft else np.bincount(labels, weights, count)
            self.class_weight = totals.mean() / np.where(totals > 0, totals, totals.mean() or 1)
        elif isinstance(self.class_weight, Mapping):
            names = list(range(count)) if self.classes is None else self.classes.tolist()
            if unknown := [label for label in self.class_weight if label not in names]:
                raise ValueError(f"class_weight names {unknown}, and the classes are {names}.")
            self.class_weight = [self.class_weight.get(label, 1.0) for label in names]
        by_class = weights_of(self.class_weight, count, np.dtype(float), "class_weight")
        return np.asarray(y @ by_class if soft else by_class[labels])

    def split(self, examples: Examples, validation: Any) -> tuple[Examples, Examples | None]:
        """The training rows and the validation rows."""
        if validation is None:
            return examples, None
        if isinstance(validation, tuple | list) and len(validation) in (2, 3) and np.iterable(validation[0]):
            X = _features(validation[0], self.dtype, "The validation X", examples.X.takes_sparse)
            if examples.X.dtype != self.dtype:
                X.keep_integers()
            if X.shape[1:] != examples.X.shape[1:]:
                raise ShapeError(f"The validation X has shape {X.shape}, and X has {examples.X.shape}.")
            weights = validation[2] if len(validation) == 3 else None
            return examples, self.examples(X, validation[1], weights, "The validation y")
        held = np.zeros(len(examples.rows), bool)
        if isinstance(validation, float | np.floating) and 0 < validation < 1:
            held[self._held_out(examples.y, float(validation))] = True
        elif isinstance(validation, np.ndarray) and validation.ndim == 1 and validation.dtype.kind in "iub":
            held[_row_numbers(validation, len(held))] = True
        else:
            raise ValueError(
                "validation is a fraction between 0 and 1, an array of row numbers, or (X, y) "
                f"with optional weights. Got {validation!r:.80}."
            )
        return examples.subset(examples.rows[~held], "training"), examples.subset(
            examples.rows[held], "validation"
        )

    def _held_out(self, y: Array, fraction: float) -> Array:
        # The seed is fixed so that no later call trains on rows that an earlier one validated on.
        order = np.random.default_rng(0).permutation(len(y))
        if self.class_count is not None and y.size == len(y):
            # Evenly spaced picks then keep each class's share.
            order = order[np.argsort(y.reshape(-1)[order], kind="stable")]
        count = max(1, round(fraction * len(y)))
        return order.take((2 * np.arange(count) + 1) * len(y) // (2 * count))


def take_in(
    model: Module, loss: Loss | None, dtype: np.dtype[Any], X: Any, y: Any, sample_weight: Any = None,
    class_weight: Any = None, validation: Any = None,
) -> tuple[Task, Examples, Examples | None]:  # fmt: skip
    """The user's data, converted and checked once: the training rows, and any validation rows."""
    table = _features(X, dtype, takes_sparse=type(model) is MLP)
    outputs = _output_shape(model, table) if loss is not None or _maps_features(model) else None
    task = Task(head_of(model, loss), outputs, dtype, labels_of(model), class_weight)
    return task, *task.split(task.examples(table, y, sample_weight), validation)


def _features(X: Any, dtype: np.dtype[Any], name: str = "X", takes_sparse: bool = False) -> Table:
    if isinstance(X, list | tuple) and not X:
        X = np.empty((0, 0))
    table = Table(X, dtype, name, takes_sparse)
    if not len(table):
        raise ValueError(f"{name} has no rows.")
    if table.rounds_integers():
        table.keep_integers()
    return table


def _row_numbers(validation: Array, rows: int) -> Array:
    if validation.dtype.kind == "b":
        if len(validation) != rows:
            raise ShapeError(f"validation is a mask of {len(validation)} entries, and X has {rows} rows.")
    elif (outside := validation[(validation < -rows) | (validation >= rows)]).size:
        raise ValueError(f"validation names row {outside[0]}, and X has rows 0 to {rows - 1}.")
    return validation


def _class_targets(y: Array, outputs: tuple[int, ...], dtype: np.dtype[Any], name: str) -> Array:
    *each, count = outputs
    if y.shape[1:] == outputs:
        y = np.asarray(within(finite(y, dtype, name), math.inf, name, "A probability cannot be negative."))
        for row, *_ in np.argwhere(abs(y.sum(axis=-1) - 1) > 0.02)[:1]:
            raise ValueError(
                f"Row {row} of {name} sums to {y[row].sum(axis=-1)}, but class probabilities sum to 1. "
                "For several labels a row use head='sigmoid', and for regression head='linear'."
            )
        return y
    if y.shape[1:] not in (tuple(each), (*each, 1)):
        raise ShapeError(
            f"{name} has shape {y.shape}. It needs a label or {count} probabilities for each row."
        )
    y = y.reshape(len(y), *each)
    if y.dtype.kind == "f" or y.min() < 0 or y.max() >= count:
        for first in np.flatnonzero(~np.isin(y, np.arange(count)))[:1]:
            ops.one_hot(y.reshape(-1)[: first + 1], classes=count, dtype=dtype)  # names the label and its row
    return y.astype(np.intp, copy=False)


def _maps_features(model: Module) -> bool:
    """Whether `model(X)` is a valid call. A model with its own `loss` need not offer it."""
    if type(model) is MLP:
        return True
    arguments = inspect.signature(model.forward).parameters.values()
    required = [
        a for a in arguments if a.default is a.empty and a.kind not in (a.VAR_POSITIONAL, a.VAR_KEYWORD)
    ]
    return type(model).forward is not Module.forward and len(required) <= 1


def _output_shape(model: Module, X: Table) -> tuple[int, ...] | None:
    """The shape of one row's outputs. Finding it also shows whether the model takes these features."""
    try:
        with no_grad():
            outputs = model(as_input(next(X.blocks(2)).copy()))
    except (IndexError, TypeError):
        if not X.keep_integers():  # which a model that indexes with its features needs
            raise
        return _output_shape(model, X)
    return outputs.shape[1:] if isinstance(outputs, Tensor | np.ndarray) else None
