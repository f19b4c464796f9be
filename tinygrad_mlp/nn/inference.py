"""A model's outputs as an array: no tape, no dropout, and a block of rows at a time."""

from typing import Any

import numpy as np

from tinygrad_mlp.autograd.mode import no_grad
from tinygrad_mlp.nn.activations import Activation, identity
from tinygrad_mlp.nn.inputs import Array, numeric
from tinygrad_mlp.nn.layers import predicting
from tinygrad_mlp.nn.module import Module


def infer(model: Module, X: Any, dtype: np.dtype[Any], head: Activation = identity) -> Array:
    before, predicting.now = predicting.now, True
    try:
        with no_grad():
            return head(model(numeric(X, "X"))).numpy()
    finally:
        predicting.now = before
