"""From scores to predictions, by `out_activation_`. One function for each, so that programs are shared."""

import functools
from typing import Any

import numpy as np

from tinygrad_mlp import nn
from tinygrad_mlp.autograd import ops
from tinygrad_mlp.nn.activations import Activation

_LINKS: dict[str, Activation] = nn.ACTIVATIONS | {
    "logistic": ops.sigmoid,
    "softmax": ops.softmax,
    "exp": ops.exp,
}


def link_of(name: str) -> Activation:
    if name not in _LINKS:
        raise ValueError(f"out_activation_ must be one of {list(_LINKS)}, not {name!r}.")
    return _LINKS[name]


@functools.cache
def probabilities_by(name: str) -> Activation:
    link = link_of(name)

    def probabilities(scores: Any) -> Any:
        if scores.shape[1] > 1:
            return link(scores)
        signs = np.array([-1, 1], scores.dtype)
        if name == "logistic":  # where 1 - p would lose a small probability
            return ops.sigmoid(scores * signs)
        return link(scores) * signs + (signs < 0)

    return probabilities


@functools.cache
def values_by(name: str) -> Activation:
    link = link_of(name)
    return lambda scores: link(scores)[:, 0] if scores.shape[1] == 1 else link(scores)
