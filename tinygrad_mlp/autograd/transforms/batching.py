"""Whole Jacobians in one pass: a recorded linear map, run again on many vectors at once.

The vectors lie along a new last axis, which leaves axis numbers and every kind of index as they were.
"""

import math
from collections.abc import Collection, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from tinygrad_mlp.autograd import ops
from tinygrad_mlp.autograd.array.backward import TENSORS
from tinygrad_mlp.autograd.convert import as_tensor
from tinygrad_mlp.autograd.core.tape import Node
from tinygrad_mlp.autograd.core.tensor import Tensor

# Intermediate values held at once; a larger job goes in several passes.
_ELEMENTS_PER_PASS = 1 << 23


def replay_on_basis(start: Node, active: Collection[Node], outputs: Sequence[Tensor]) -> list[Tensor]:
    """The matrices of the linear map that the `active` records compute, each of shape start + output."""
    nodes = sorted(active, key=attrgetter("seq"))[1:]
    size = math.prod(start.shape)
    width = max(1, _ELEMENTS_PER_PASS // max(1, size + sum(math.prod(node.shape) for node in nodes)))
    blocks: list[list[Any]] = [[] for _ in outputs]
    for first in range(0, max(size, 1), width):
        count = min(width, size - first)
        basis = np.eye(size, count, -first, start.dtype)
        values = {start: Tensor(basis.reshape(*start.shape, count))}
        for node in nodes:
            values[node] = _replay(node, list(map(values.get, node.parents)), count)  # type: ignore[arg-type]
        for block, x in zip(blocks, outputs, strict=True):
            found = values.get(x._node)  # type: ignore[arg-type]
            block.append(
                np.zeros((count, *x.shape), x.dtype)
                if found is None
                else ops.transpose(found, (-1, *range(x.ndim)))
            )
    return [
        ops.reshape_op(block[0] if len(block) == 1 else ops.concatenate(block), shape=start.shape + x.shape)
        for block, x in zip(blocks, outputs, strict=True)
    ]


def _replay(node: Node, batched: Sequence[Tensor | None], count: int) -> Tensor:
    op, params = node.op, dict(node.params)
    assert op is not None
    saved = node.inputs or ()

    def widened(position: int) -> Any:
        if batched[position] is not None:
            return batched[position]
        x = TENSORS.operand(saved[position], node.parents[position])
        return ops.reshape_op(x, shape=(*x.shape, 1)) if isinstance(x, Tensor) and x.ndim else x

    if op.kind == "elementwise":
        result, shape = op(*map(widened, range(len(saved))), **params), (*node.shape, count)
        return result if result.shape == shape else ops.broadcast_to(result, shape)  # it passed a 0 through
    inputs = list(map(TENSORS.operand, saved, node.parents))
    if op in (ops.matmul_op, ops.sparing_matmul) and inputs[1].ndim > 1:
        return _product(node, inputs, batched, count)
    if "key" in params and any(part is ... for part in params["key"]):
        params["key"] = (*params["key"], slice(None))
    if "shape" in params:
        params["shape"] = (*params["shape"], count)
    if "axes" in params:
        params["axes"] = (*params["axes"], len(params["axes"]))
    if op is ops.setitem_op:
        target, values = map(widened, range(2))
        return op(ops.broadcast_to(target, (*node.shape, count)), values, *inputs[2:], **params)
    if op.kind in ("reduce", "view") or op in (ops.scatter, ops.cumsum_op):
        return op(batched[0], *inputs[1:], **params)
    columns = [
        op(*(x if b is None else b[..., i] for x, b in zip(inputs, batched, strict=True)), **node.params)
        for i in range(count)
    ]
    return ops.stack(columns, axis=-1) if count else as_tensor(np.zeros((*node.shape, 0), node.dtype))


def _product(node: Node, inputs: Sequence[Any], batched: Sequence[Tensor | None], count: int) -> Tensor:
    """One larger product, with the new axis folded into the rows or columns of its operand."""
    assert node.op is not None
    a, b = inputs  # the map is linear, so only one of them is batched
    transposed = node.params.get("transposed", False)
    if batched[0] is not None and (a.ndim, b.ndim) == (1, 2):  # the vectors are a matrix's columns already
        return node.op(b if transposed else ops.transpose_op(b, axes=(1, 0)), batched[0])
    if batched[1] is not None:
        right = ops.swapaxes(batched[1], -2, -3) if transposed else batched[1]
        right = right.reshape(*right.shape[:-2], right.shape[-2] * count)
        return ops.reshape_op(node.op(a, right), shape=(*node.shape, count))
    left = ops.swapaxes(batched[0], -1, -2)
    if a.ndim > 1:
        left = left.reshape(*a.shape[:-2], a.shape[-2] * count, a.shape[-1])
    product = node.op(left, b, **node.params)
    return ops.swapaxes(product.reshape(*node.shape[:-1], count, node.shape[-1]), -1, -2)
