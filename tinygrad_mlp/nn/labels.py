"""Class labels as users hold them, and their positions among a model's outputs."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_mlp.autograd import ops
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.nn.inputs import Array, is_sparse, place, weights_of

NEW_CLASSES = "To train on other classes, as after replacing the last layer, set model.classes = None."


def text_labels(y: Any) -> Array | None:
    """`y` as an array of strings if it holds any, else None."""
    if isinstance(y, Tensor) or is_sparse(y):
        return None
    labels = y if isinstance(y, np.ndarray) else np.asarray(y, None if hasattr(y, "shape") else object)
    if labels.dtype.kind in "US":
        return labels.astype(str, copy=False)
    if labels.dtype.kind not in "OT" or not any(
        issubclass(kind, str) for kind in set(map(type, labels.flat))
    ):
        return None
    for index, label in np.ndenumerate(labels):
        if not isinstance(label, str):
            raise ValueError(
                f"y holds {label!r} in {place(index)}, among string labels. Label or drop that row."
            )
    return np.array(labels.tolist(), str)


def are_numbers(classes: Array | None) -> bool:
    """Whether a number in `y` is one of these labels. Beside strings or bools, it is a position."""
    return classes is not None and classes.dtype.kind in "iuf"


def listed(classes: Array) -> str:
    return np.array2string(classes, separator=", ", threshold=20)


def encode(labels: Any, classes: Array, name: str = "y") -> Any:
    """The position of each label among `classes`."""
    if isinstance(labels, Tensor):
        hits = labels[..., None] == classes
        error = functools.partial(ValueError, f"{name} holds an unknown label. The classes are {classes}.")
        return ops.checked((hits * np.arange(len(classes))).sum(-1), hits.sum(-1) > 0, error=error)
    order = np.argsort(classes)
    positions = order.take(np.searchsorted(classes[order], labels), mode="clip")
    for index in np.argwhere(classes[positions] != labels)[:1]:
        raise ValueError(
            f"{name} holds the unknown label {labels.item(*index)!r} in {place(index[:1])}. "
            f"The classes are {listed(classes)}. {NEW_CLASSES}"
        )
    return np.asarray(positions)


def class_weights(given: Any, labels: Sequence[Any], dtype: np.dtype[Any]) -> Any:
    """A weight for each of `labels`. A dict or a pandas Series is read by label, and a list by position."""
    if hasattr(given, "items"):
        by_label = dict(given.items())
        if unknown := [label for label in by_label if label not in labels]:
            raise ValueError(f"class_weight names {unknown}, and the classes are {list(labels)}.")
        given = [by_label.get(label, 1.0) for label in labels]
    return weights_of(given, len(labels), dtype, "class_weight")
