"""A model's outputs as an array: no tape, no dropout, and a block of rows at a time."""

from typing import Any

import numpy as np

from tinygrad_mlp.autograd.mode import mode
from tinygrad_mlp.autograd.tensor import wrap
from tinygrad_mlp.nn.activations import Activation, identity
from tinygrad_mlp.nn.inputs import Array, is_sparse, numeric
from tinygrad_mlp.nn.layers import predicting
from tinygrad_mlp.nn.module import Module
from tinygrad_mlp.nn.table import Table

_ROWS = 512  # so that a block's activations stay in the cache


def infer(model: Module, X: Any, dtype: np.dtype[Any], head: Activation = identity) -> Array:
    """`head(model(X))`, for one example or a table of any size."""
    X = X if type(X) is np.ndarray or is_sparse(X) else numeric(X, "X")
    before = predicting.now, mode.recording
    predicting.now, mode.recording = True, False
    try:
        if X.ndim < 2 or X.shape[0] <= _ROWS:
            return head(model(X)).numpy()
        table = Table(X, dtype)
        return np.concatenate(
            [head(model(wrap(b))).numpy() for b in table.blocks(min(_ROWS, table.block_rows))]
        )
    finally:
        predicting.now, mode.recording = before
