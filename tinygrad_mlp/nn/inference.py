"""A model's outputs as an array: no tape, no dropout, and a block of rows at a time."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.array.eager import EAGER
from tinygrad_mlp.autograd.core.runner import mode, switched
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.autograd.errors import TraceError
from tinygrad_mlp.nn.activations import Activation
from tinygrad_mlp.nn.columns import names_of
from tinygrad_mlp.nn.inputs import Array, is_sparse
from tinygrad_mlp.nn.layers import Predicting
from tinygrad_mlp.nn.module import Module
from tinygrad_mlp.nn.table import Table, as_input, stored

_BLOCK_ROWS = 512  # few enough for a block's activations to stay in the cache
_COMPILED_BLOCK_ROWS = 2048  # enough for threads to share every op
_COMPILED_FROM_ROWS = 50_000


def infer(model: Module, X: Any, dtype: np.dtype[Any], head: Activation, takes_sparse: bool) -> Array:
    """`head(model(X))` for a model that starts with `Linear`, on one example or a table of any size."""

    def predict(block: Any) -> Tensor:
        with switched(recording=False), Predicting():
            return head(model(block)).detach()

    if mode.runner is not EAGER:  # whatever is stacked on it must see each op
        return predict(X).numpy()
    if type(X) is not np.ndarray and not is_sparse(X) and not names_of(X):
        with switched(recording=False):
            X = stored(X, "X")
    if len(X.shape) < 2 or X.shape[0] <= _BLOCK_ROWS:
        return predict(X).numpy()
    table = Table(X, dtype, takes_sparse=takes_sparse)
    if len(table) >= _COMPILED_FROM_ROWS and not table.sparse:
        from tinygrad_mlp.compiler import jit

        with suppress(TraceError):  # the user's activation looks at values, and works eagerly
            compiled = model._cache().setdefault(f"infer {id(getattr(head, '__func__', head))}", jit(predict))
            return _by_blocks(compiled, table, same_size=True)
    return _by_blocks(predict, table, same_size=False)


def _by_blocks(function: Callable[[Any], Tensor], table: Table, same_size: bool) -> Array:
    most = _COMPILED_BLOCK_ROWS if same_size else _BLOCK_ROWS
    size, parts = table.block_rows if table.sparse else min(most, table.block_rows), []
    for block in table.blocks(size):
        rows = block.shape[0]
        filled = np.resize(block, (size, *block.shape[1:])) if same_size and rows < size else block
        parts.append(function(as_input(filled))._read()[:rows])
    return np.concatenate(parts)
