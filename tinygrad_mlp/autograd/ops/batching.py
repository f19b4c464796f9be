"""How ops run on a whole batch at once. An op names its way in `batch=`, unless its kind says it.

Each way is `way(op, batch, *operands, **params)`. The operands that `batch.mapped` marks have the members
along a new first axis, and so has the result.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.autograd.convert import as_tensor
from tinygrad_mlp.autograd.core.op import Op, Shape
from tinygrad_mlp.autograd.core.tensor import Tensor


class Batch(NamedTuple):
    size: int
    mapped: Sequence[bool]

    def spread(self, x: Any, mapped: bool) -> Any:
        """`x`, repeated for each member if they share it."""
        return x if mapped else np.broadcast_to(as_tensor(x), (self.size, *np.shape(x)))


def padded(x: Tensor, ndim: int) -> Tensor:
    """A batch whose members have `ndim` axes, by the 1s that broadcasting would put in front of each."""
    return x if x.ndim > ndim else x.reshape(len(x), *[1] * (ndim + 1 - x.ndim), *x.shape[1:])


def broadcasting(op: Op, batch: Batch, *operands: Any, **params: Any) -> Tensor:
    """For an op that broadcasts over leading axes."""
    sizes = [getattr(x, "ndim", 0) - mapped for x, mapped in zip(operands, batch.mapped, strict=True)]
    ndim, lined_up = max(sizes), list(operands)
    for i, size in enumerate(sizes):
        if size < ndim and batch.mapped[i]:
            lined_up[i] = padded(operands[i], ndim)
    result = op(*lined_up, **params)
    # An elementwise op may hand back an operand that the members share.
    return batch.spread(result, op.kind != "elementwise" or result.ndim > ndim)  # type: ignore[no-any-return]


def along_axes(op: Op, batch: Batch, x: Tensor, axis: Any, **params: Any) -> Tensor:
    """For an op that works along `axis`: a number, several, or None for a flattened array."""
    if axis is None or (x.ndim == 1 and axis != ()):
        result = op(x.reshape(batch.size, math.prod(x.shape[1:])), axis=1, **params)
        return result.reshape(batch.size, *[1] * (x.ndim - 1)) if params.get("keepdims") else result
    shifted = tuple(i + 1 for i in axis) if isinstance(axis, tuple) else axis + (axis >= 0)
    return op(x, axis=shifted, **params)


def looped(op: Op, batch: Batch, *operands: Any, **params: Any) -> Tensor:
    """For any op: one member at a time."""
    pairs = list(zip(operands, batch.mapped, strict=True))
    if not batch.size:  # a member of ones shows the shape of the result
        one = op(*(np.ones(x.shape[1:], x.dtype) if mapped else x for x, mapped in pairs), **params)
        return one[None][:0]
    members = [op(*(x[i] if mapped else x for x, mapped in pairs), **params) for i in range(batch.size)]
    return np.stack(members)  # type: ignore[return-value]


BY_KIND = {"elementwise": broadcasting, "matrices": broadcasting, "reduce": along_axes}


def passing(op: Op, batch: Batch, x: Any, *others: Any, **params: Any) -> Tensor:
    """For an op that hands back its first operand, after a look at the others."""
    return op(batch.spread(x, batch.mapped[0]), *others, **params)


def reshaping(op: Op, batch: Batch, x: Tensor, shape: Shape) -> Tensor:
    member = np.broadcast_to(False, x.shape[1:]).reshape(shape).shape if min(shape, default=0) < 0 else shape
    return op(x, shape=(batch.size, *member))


def transposing(op: Op, batch: Batch, x: Tensor, axes: Shape) -> Tensor:
    return op(x, axes=(0, *(i + 1 for i in axes)))


def stretching(op: Op, batch: Batch, x: Tensor, shape: Shape) -> Tensor:
    return op(padded(x, len(shape)), shape=(batch.size, *shape))


def joining(op: Op, batch: Batch, *pieces: Any, axis: int, **params: Any) -> Tensor:
    return op(*map(batch.spread, pieces, batch.mapped), axis=axis + 1, **params)


def multiplying(op: Op, batch: Batch, a: Tensor, b: Tensor, transposed: bool = False) -> Tensor:
    """A matrix product. A shared matrix meets the rows of all the members in one large product."""
    (left, right), b = batch.mapped, b.mT if transposed else b
    a_ndim, b_ndim = a.ndim - left, b.ndim - right
    if not right and b_ndim <= 2 and a_ndim and b_ndim:
        if a.ndim == 2:
            return op(a, b)
        rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
        return op(rows, b).reshape(*a.shape[:-1], *b.shape[1:])
    if not left and a_ndim <= 2 and 0 < b_ndim <= 2:
        flipped = multiplying(op, Batch(batch.size, (True, False)), b.mT if b_ndim == 2 else b, a.T)
        return flipped.mT if a_ndim == b_ndim == 2 else flipped
    a, b = a[..., None, :] if a_ndim == 1 else a, b[..., None] if b_ndim == 1 else b
    product = broadcasting(op, batch, a, b)
    return product[..., 0 if a_ndim == 1 else slice(None), 0 if b_ndim == 1 else slice(None)]
