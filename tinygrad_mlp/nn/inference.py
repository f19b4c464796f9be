"""A model's outputs as an array: no tape, no dropout, and a block of rows at a time."""

from typing import Any

import numpy as np

from tinygrad_mlp.autograd.array.eager import EAGER
from tinygrad_mlp.autograd.core.runner import mode, switched
from tinygrad_mlp.nn.columns import names_of
from tinygrad_mlp.nn.inputs import Array, is_sparse
from tinygrad_mlp.nn.serving import Head, outputs
from tinygrad_mlp.nn.table import Table, as_input, stored

_BLOCK_ROWS = 512  # few enough for a block's activations to stay in the cache


def infer(model: Any, X: Any, head: Head) -> Array:
    """`head(model(X))` for an MLP, on one example or a table of any size."""
    if mode.runner is not EAGER:  # whatever is stacked on it must see each op
        return outputs(model, X, head).numpy()
    if type(X) is not np.ndarray:
        if is_sparse(X) or names_of(X):
            return _eagerly(model, X, head)
        with switched(recording=False):
            X = stored(X, "X")
    result: Array | None = None
    if X.ndim == 2:
        result = model._predictor.predict(model, X, head)
    elif X.ndim == 1 and (result := model._predictor.predict(model, X[None], head)) is not None:
        result = result[0, ...]
    return _eagerly(model, X, head) if result is None else result


def _eagerly(model: Any, X: Any, head: Head) -> Array:
    if len(X.shape) < 2 or X.shape[0] <= _BLOCK_ROWS:
        return outputs(model, X, head).numpy()
    table = Table(X, model.dtype, takes_sparse=model._takes_sparse)
    size = table.block_rows if table.sparse else min(_BLOCK_ROWS, table.block_rows)
    return np.concatenate([outputs(model, as_input(block), head)._read() for block in table.blocks(size)])
