"""Which axis of a matrix its loops should run along, and along which an op can be done in pieces."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from tinygrad_mlp.autograd import ops
from tinygrad_mlp.autograd.core.op import Shape
from tinygrad_mlp.graph.program import Var

PRODUCTS = (ops.matmul_op, ops.sparing_matmul)
SHORT_ROW = 16


def is_narrow(shape: Shape) -> bool:
    """Whether it is a tall matrix with short rows. It is kept by columns, so loops run along the batch."""
    return len(shape) == 2 and shape[0] >= 8 and 1 < shape[1] < min(SHORT_ROW, shape[0])


class Cut(NamedTuple):
    """The op on pieces of its operands, where None means a whole one, gives that piece of the result.

    With None for `result`, the axis is one that the op reduces, and the pieces' results must be combined.
    """

    result: int | None
    operands: list[int | None]


def cuts(value: Var) -> Iterator[Cut]:
    op, args, params, axes = value.op, value.args, value.params, range(len(value.shape))
    assert op is not None
    if op is ops.checked and args[1].shape != value.shape:
        return
    if op.kind == "elementwise" or op is ops.broadcast_op:
        yield from (_broadcast(value, axis) for axis in axes)
    elif op.kind == "reduce":
        kept = [i for i in range(len(args[0].shape)) if params["keepdims"] or i not in params["axis"]]
        yield from (Cut(axis, [i]) for axis, i in enumerate(kept) if i not in params["axis"])
        yield from (Cut(None, [i]) for i in params["axis"] if op.name in ("sum", "max", "min"))
    elif op in PRODUCTS:
        a, b = (len(x.shape) for x in args)
        yield from (_broadcast(value, axis) for axis in axes[:-2])
        yield from (Cut(axes[-2], [a - 2, None]), Cut(axes[-1], [None, b - 1]), Cut(None, [a - 1, b - 2]))
    elif op is ops.transpose_op:
        yield from (Cut(axis, [i]) for axis, i in enumerate(params["axes"]))
    elif op is ops.reshape_op:
        before = _long_axes(args[0].shape)
        yield from (Cut(axis, [before[n]]) for n, axis in _long_axes(value.shape).items() if n in before)
    elif op in (ops.concatenate_op, ops.cumsum_op):
        yield from (Cut(axis, [axis] * len(args)) for axis in axes if axis != params["axis"])
    elif op is ops.getitem_op and params["key"] == (ops.ARRAY,) and args[1].dtype != bool:
        yield from (Cut(axis, [None, axis]) for axis in range(len(args[1].shape)))
    elif op is ops.getitem_op and len(args) == 1:
        yield from (Cut(part, [whole]) for whole, part in _untouched(params["key"], len(args[0].shape)))
    elif op is ops.scatter and len(args) == 1:
        yield from (Cut(whole, [part]) for whole, part in _untouched(params["key"], len(value.shape)))


def _broadcast(value: Var, axis: int) -> Cut:
    own = [(x, axis - len(value.shape) + len(x.shape)) for x in value.args]
    return Cut(axis, [i if i >= 0 and x.shape[i] > 1 else None for x, i in own])


def _long_axes(shape: Shape) -> dict[int, int]:
    """Each by the number of entries in the axes before it, which a reshape keeps."""
    return {math.prod(shape[:axis]): axis for axis, n in enumerate(shape) if n > 1}


def _untouched(key: tuple[object, ...], ndim: int) -> Iterator[tuple[int, int]]:
    """The axes that a basic index takes whole: where each is in the array, and where in what is picked."""
    if bool in map(type, key):
        return
    dots = key.index(...) if ... in key else len(key)
    skipped = ndim - sum(part is not None and part is not ... for part in key)
    whole = picked = 0
    for part in (*key[:dots], *[slice(None)] * skipped, *key[dots + 1 :]):
        if part == slice(None):
            yield whole, picked
        whole, picked = whole + (part is not None), picked + (type(part) is not int)
