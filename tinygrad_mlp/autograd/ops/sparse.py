"""A constant sparse matrix of SciPy's, times a Tensor."""

import math
from typing import Any

from tinygrad_mlp.autograd.convert import as_tensor
from tinygrad_mlp.autograd.core.errors import ShapeError
from tinygrad_mlp.autograd.core.op import Op, Value
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.autograd.errors import matmul_mismatch, require
from tinygrad_mlp.autograd.ops.batching import Batch
from tinygrad_mlp.autograd.ops.shapes import moveaxis


def _product(x: Any, entries: Any, rows: Any, columns: Any, height: int) -> Any:
    return require("scipy.sparse", "scipy").coo_matrix((entries, (rows, columns)), (height, len(x))) @ x


def _transposed(
    xp: Any, g: Value, out: Value, x: Value, entries: Value, *places: Value, height: int
) -> Value:
    return xp.sparse_matmul(g, entries, *places[::-1], height=x.shape[0])


def _side_by_side(op: Op, batch: Batch, x: Tensor, *matrix: Any, height: int) -> Tensor:
    members = moveaxis(x, 0, 1)
    product = op(members.reshape(len(members), math.prod(members.shape[1:])), *matrix, height=height)
    return moveaxis(product.reshape(height, *members.shape[1:]), 1, 0)


sparse_matmul = Op("sparse_matmul", _product, [_transposed], kind="other", batch=_side_by_side, selects=True)


def sparse_times(matrix: Any, b: Any) -> Tensor:
    """`matrix @ b`, for a vector or matrix `b`."""
    x, stored = as_tensor(b), matrix.tocoo()
    if stored.ndim != 2 or x.ndim not in (1, 2):
        raise ShapeError(f"A sparse matrix multiplies a vector or a matrix, not {stored.shape} by {x.shape}.")
    if stored.shape[1] != len(x):
        raise ShapeError(matmul_mismatch(stored.shape, x.shape))
    return sparse_matmul(x, stored.data, stored.row, stored.col, height=stored.shape[0])
