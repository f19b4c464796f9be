"""Whole Jacobians: the backward pass under `vmap`, on many rows of the identity at once."""

import math
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.convert import as_tensor
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.autograd.errors import UnsupportedError
from tinygrad_mlp.autograd.transforms.batching import over_members
from tinygrad_mlp.autograd.transforms.loops import loop_op, result_op
from tinygrad_mlp.autograd.transforms.recording import Recording, result_of

MOST_ENTRIES = 1 << 31
_FEW_ROWS = 4  # with no more than this, a Jacobian is quickest one backward pass at a time
_ELEMENTS_PER_PASS = 1 << 23  # intermediate values held at once; a larger job goes in several passes


def jacobians(run: Recording) -> list[list[Any]]:
    """The Jacobian of each output by each input, from whichever side has fewer entries."""
    n_in, n_out = sum(math.prod(node.shape) for node in run.inputs), sum(x.size for x in run.outputs)
    if n_in * n_out > MOST_ENTRIES:
        size = n_in * n_out * max(node.dtype.itemsize for node in run.inputs) / 1e9
        raise UnsupportedError(
            f"These derivatives would be {n_out:,} by {n_in:,} entries, {size:,.0f} GB, and the limit is "
            f"{MOST_ENTRIES:,} entries. For products with them, use hvp, vjp or jvp; for the derivatives of "
            "each example by itself, vmap."
        )
    ops = {node.op for node in run.active} - {loop_op, result_op}
    custom = any(op is not None and op.kind == "opaque" for op in ops)  # which may have no second derivative
    if n_out <= 4 * n_in + 32 or custom:
        return [_rows(run, i) for i in range(len(run.outputs))]
    flipped = run.transposed()
    columns = [_rows(flipped, j) for j in range(len(run.inputs))]
    return [
        [
            np.moveaxis(column[i], range(x.ndim), range(-x.ndim, 0)).astype(x.dtype, copy=False)
            for x, column in zip(flipped.outputs, columns, strict=True)
        ]
        for i in range(len(run.outputs))
    ]


def _rows(run: Recording, which: int) -> list[Any]:
    """For each input, the Jacobian of output `which`, with shape output + input."""
    out = run.outputs[which]

    def pull(rows: list[Any]) -> list[Any]:
        return run.pull([rows[0] if i == which else None for i in range(len(run.outputs))])

    if not out.shape:
        return pull([np.ones((), out.dtype)])
    if 0 < out.size <= _FEW_ROWS:
        pulled = [pull([row.reshape(out.shape)]) for row in np.eye(out.size, dtype=out.dtype)]
        return [np.stack(rows).reshape(out.shape + rows[0].shape) for rows in zip(*pulled, strict=True)]
    width = max(1, _ELEMENTS_PER_PASS // max(1, out.size + sum(math.prod(node.shape) for node in run.active)))
    stacks = [_Rows(out.size) for _ in run.inputs]
    for first in range(0, max(out.size, 1), width):
        count = min(width, out.size - first)
        basis = as_tensor(np.eye(count, out.size, first, out.dtype).reshape(count, *out.shape))
        batch, blocks = over_members(pull, [basis], [True], count)
        for stack, block in zip(stacks, map(batch.spread, blocks, batch.mapped), strict=True):
            stack.add(first, result_of(block, run.nested))
    return [
        stack.whole().reshape(out.shape + node.shape) for stack, node in zip(stacks, run.inputs, strict=True)
    ]


class _Rows:
    """Blocks of rows, joined. Arrays go straight into the whole, so that memory holds it only once."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._blocks: list[Any] = []

    def add(self, first: int, block: Any) -> None:
        if isinstance(block, Tensor) or len(block) == self._count:
            self._blocks.append(block)
            return
        self._blocks = self._blocks or [np.empty((self._count, *block.shape[1:]), block.dtype)]
        self._blocks[0][first : first + len(block)] = block

    def whole(self) -> Any:
        return self._blocks[0] if len(self._blocks) == 1 else np.concatenate(self._blocks)
