"""A model's outputs as an array: no tape, no dropout, and a block of rows at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.errors import TraceError
from tinygrad_mlp.autograd.mode import mode
from tinygrad_mlp.autograd.tensor import Tensor
from tinygrad_mlp.nn.activations import Activation, identity
from tinygrad_mlp.nn.inputs import Array, is_sparse
from tinygrad_mlp.nn.layers import predicting
from tinygrad_mlp.nn.module import Module
from tinygrad_mlp.nn.table import Table, as_input, stored

_BLOCK_ROWS = 512  # few enough for a block's activations to stay in the cache
_COMPILED_BLOCK_ROWS = 2048  # enough for threads to share every op
_COMPILED_FROM_ROWS = 50_000


def infer(model: Module, X: Any, dtype: np.dtype[Any], head: Activation = identity) -> Array:
    """`head(model(X))` for a model that starts with `Linear`, on one example or a table of any size."""
    before = predicting.now, mode.recording
    predicting.now, mode.recording = True, False
    try:
        if mode.trace is not None:
            return head(model(X)).numpy()
        X = X if type(X) is np.ndarray or is_sparse(X) else stored(X, "X")
        if X.ndim < 2 or X.shape[0] <= _BLOCK_ROWS:
            return head(model(X)).numpy()
        table = Table(X, dtype, takes_sparse=True)
        if len(table) >= _COMPILED_FROM_ROWS and not table.sparse:
            try:
                return _by_blocks(_compiled(model, head), table, same_size=True)
            except TraceError:
                pass  # the user's activation looks at values, and works eagerly
        return _by_blocks(lambda block: head(model(block)), table, same_size=False)
    finally:
        predicting.now, mode.recording = before


def _compiled(model: Module, head: Activation) -> Any:
    from tinygrad_mlp.compiler import jit

    return model._compiled().setdefault(f"infer {id(head)}", jit(lambda block: head(model(block)).detach()))


def _by_blocks(function: Callable[[Any], Tensor], table: Table, same_size: bool) -> Array:
    most = _COMPILED_BLOCK_ROWS if same_size else _BLOCK_ROWS
    size, parts = table.block_rows if table.sparse else min(most, table.block_rows), []
    for block in table.blocks(size):
        rows = block.shape[0]
        filled = np.resize(block, (size, *block.shape[1:])) if same_size and rows < size else block
        parts.append(function(as_input(filled))._read()[:rows])
    return np.concatenate(parts)
