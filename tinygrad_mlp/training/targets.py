"""Targets, labels and weights, checked against the model's outputs and put as the loss takes them."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tinygrad_mlp.autograd import ops
from tinygrad_mlp.autograd.core.errors import ShapeError
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.nn.columns import Names, by_name, names_of
from tinygrad_mlp.nn.inputs import Array, binary, counts, finite, weights_of, within
from tinygrad_mlp.nn.labels import NEW_CLASSES, are_numbers, class_weights, encode, listed, text_labels
from tinygrad_mlp.nn.mlp import MLP, REGRESSION
from tinygrad_mlp.nn.module import Module, target_columns_of
from tinygrad_mlp.nn.table import Table, is_mapped, stored
from tinygrad_mlp.training.examples import Examples


@dataclass
class Task:
    """What the targets must be, given the `head` that the loss implies and the shape of one row's outputs.

    The first targets that it meets are the training ones, and the model learns their labels and names.
    """

    model: Module
    head: str | None
    outputs: tuple[int, ...] | None
    dtype: np.dtype[Any]
    class_weight: Any
    _is_first: bool = True

    def examples(self, tables: tuple[Table, ...], y: Any, sample_weight: Any, name: str = "y") -> Examples:
        y = by_name(y, target_columns_of(self.model), name, "target_columns")
        columns, labels, numbers = names_of(y), text_labels(y), None
        target = stored(y.numpy() if isinstance(y, Tensor) else y, name) if labels is None else labels
        for X in tables:
            X.load()
            if target.shape[:1] != (len(X),):
                raise ShapeError(
                    f"{X.name} has {len(X)} rows and {name} has shape {target.shape}. They must pair up."
                )
        if self._is_first and columns and len(columns) > 1 and self.model.target_columns is None:
            self.model.target_columns = columns
        if (
            is_mapped(target)
            and target.shape[1:] == self.outputs not in ((), (1,))
            and self.head != "softmax"
        ):
            Table(target, self.dtype, name).load()  # as large as the features, perhaps, so it stays on disk
            self._check_range(target, name)
            dtype = np.dtype(np.intp) if self._keeps_whole(target) else self.dtype
        else:
            if labels is not None:
                target = self._text_positions(labels, name)
            elif (numbers := self._numeric_classes(target)) is not None:
                target = encode(target, numbers, name)
            target = np.ascontiguousarray(self._fitted(target, self.dtype, name, columns))
            dtype = target.dtype
        self._is_first = False
        weights = self._weights(target, sample_weight, self.dtype)
        return Examples(tables, target, dtype, weights, np.arange(len(target)), numbers)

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

    def _text_positions(self, labels: Array, name: str) -> Array:
        classes = self.model._labels()
        if classes is None or classes.dtype == bool:
            if not self._is_first:
                raise ValueError(f"{name} holds string labels, and y does not.")
            classes = np.unique(labels)
            if len(classes) != self.class_count:
                count = self.class_count
                has = "does not choose a class" if count is None else f"has {count} classes"
                raise ValueError(
                    f"{name} holds {len(classes)} string labels, {listed(classes)}, and the model {has}."
                )
            self.model.classes = classes
        self._require_count(classes, self.class_count)
        return encode(labels, classes, name)  # type: ignore[no-any-return]

    def _numeric_classes(self, y: Array) -> Array | None:
        """The labels that these numbers are, unless they are class numbers, probabilities or values."""
        model = self.model
        head = self.head or (model.head if isinstance(model, MLP) and model._head_given else None)
        count = 2 if head == "sigmoid" else self.class_count
        is_one_a_row = self.outputs == (1,) or y.shape[1:] != self.outputs
        if count is None or head in REGRESSION or not (head == "sigmoid" or is_one_a_row):
            return None
        if self._is_first and head is not None:
            self._learn_classes(y, count)
        classes = model._labels()
        if classes is not None and (self.head or are_numbers(classes)):
            self._require_count(classes, count)
        return classes if are_numbers(classes) else None

    def _learn_classes(self, y: Array, count: int) -> None:
        model, known = self.model, self.model._labels()
        if model.classes is not None and (known is None or known.dtype != bool):
            return
        are_positions = y.min() >= 0 and y.max() <= count - 1
        if are_positions:
            model._numbered = True
            if known is not None or y.dtype == bool:
                model.classes = np.array([False, True]) if y.dtype == bool and count == 2 else None
            return
        found = np.unique(finite(y, y.dtype, "y"))
        if len(found) > count or (found != found.round()).any():
            return  # no labels at all, as the check of their range will say
        if len(found) < count or model._numbered:
            if self.head is None:  # only the user's loss knows what it makes of them
                return
            but = (
                "it was trained on class numbers from 0" if len(found) == count else f"it has {count} classes"
            )
            raise ValueError(
                f"y holds the labels {listed(found)}, and the model cannot tell which output is whose: "
                f"{but}. Set model.classes to an array of all labels, in the order of the outputs. "
                "For regression, use head='linear'."
            )
        model.classes = found

    def _require_count(self, classes: Array, count: int | None) -> None:
        if count not in (None, len(classes)):
            raise ValueError(
                f"model.classes names {len(classes)} classes, and the outputs are for {count}. {NEW_CLASSES}"
            )

    def _fitted(self, y: Array, dtype: np.dtype[Any], name: str, columns: Names | None) -> Array:
        """`y` in the one shape and dtype that the loss sees, however the user held it."""
        shape, outputs = y.shape[1:], self.outputs
        if self.head == "softmax" and outputs:
            return _class_targets(y, outputs, dtype, name)
        whole = self._keeps_whole(y)
        y = y.astype(np.intp, copy=False) if whole else finite(y, dtype, name, columns=columns)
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
        classes = self.model._labels()
        names = range(count) if classes is None else classes.tolist()
        by_class = class_weights(self.class_weight, names, np.dtype(float))
        return np.asarray(y @ by_class if soft else by_class[labels])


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
