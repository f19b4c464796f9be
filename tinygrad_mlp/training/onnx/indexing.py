"""NumPy's indexing in ONNX: slices first, then the arrays, and last the axes that the index adds or drops."""

from typing import Any

import numpy as np

from tinygrad_mlp.autograd.errors import UnsupportedError
from tinygrad_mlp.autograd.ops.keys import ARRAY, full_key
from tinygrad_mlp.graph.program import Var
from tinygrad_mlp.training.onnx.builder import Builder, Twin

_END = 2**62


def getitem(b: Builder, e: Twin, x: str, *_: str) -> str:
    return b.reshape(_picked(b, e, x, len(e.first.args[0].shape), e.args[1:]), e.shapes)


def setitem(b: Builder, e: Twin, x: str, values: str, *_: str) -> str:
    return _written(b, e, x, values, e.args[2:], "none")


def scatter(b: Builder, e: Twin, values: str, *_: str) -> str:
    return _written(b, e, b.expand(b.array(0, e.first.dtype), e.shapes), values, e.args[1:], "add")


def _written(b: Builder, e: Twin, x: str, values: str, arrays: list[Twin], reduction: str) -> str:
    """Indexing the positions shows where in the flattened array each value goes."""
    shapes = [_indexed_shape(var, [array[i] for array in arrays]) for i, var in enumerate(e)]
    where = _picked(b, e, b.positions(e), len(e.first.shape), arrays)
    values = b.expand(b.cast(values, e.first.dtype), shapes)
    flat = [b.node("Reshape", name, b.integers([-1])) for name in (x, where, values)]
    return b.reshape(b.node("ScatterElements", *flat, reduction=reduction), e.shapes)


def _indexed_shape(x: Var, arrays: list[Var]) -> tuple[int, ...]:
    key = full_key(x.params["key"], tuple(np.zeros(array.shape, int) for array in arrays))
    return np.broadcast_to(False, x.shape)[key].shape


def _picked(b: Builder, e: Twin, x: str, ndim: int, arrays: list[Twin]) -> str:
    """The entries of `x[key]` in their order, whatever the axes of length 1."""
    if any(array.first.dtype == bool for array in arrays) or bool in map(type, e.first.params["key"]):
        raise UnsupportedError("This boolean index has no ONNX form. Use np.where, or an index of integers.")
    keys = [_by_axis(var.params["key"], ndim) for var in e]
    if cut := [axis for axis, part in enumerate(keys[0]) if part not in (ARRAY, slice(None))]:
        bounds = np.array([[_bounds(key[axis]) for axis in cut] for key in keys])
        start, stop, step = (b.by_rows(list(bounds[..., i])) for i in range(3))
        x = b.node("Slice", x, start, stop, b.integers(cut), step)
    if not arrays:
        return x
    axes = [axis for axis, part in enumerate(keys[0]) if part == ARRAY]
    # The arrays' axes stay in their place, unless a slice stands between them or the integers beside them.
    picking = [i for i, part in enumerate(e.first.params["key"]) if part == ARRAY or isinstance(part, int)]
    before = axes[0] if picking[-1] - picking[0] < len(picking) else 0
    indices = [b.cast(b.name(array), np.int64) for array in arrays]
    if len(axes) == 1 and before == axes[0]:
        return b.node("Gather", x, indices[0], axis=before)
    shapes = [np.broadcast_shapes(*(array[i].shape for array in arrays)) for i in range(2)]
    columns = [b.node("Reshape", b.expand(index, shapes), b.integers([-1, 1])) for index in indices]
    rest = [axis for axis in range(ndim) if axis not in axes]
    x = b.node("GatherND", b.node("Transpose", x, perm=axes + rest), b.node("Concat", *columns, axis=1))
    return b.node("Transpose", x, perm=[*range(1, before + 1), 0, *range(before + 1, len(rest) + 1)])


def _by_axis(key: tuple[Any, ...], ndim: int) -> list[Any]:
    parts = [part for part in key if part is not None]
    at = parts.index(...) if ... in parts else len(parts)
    head, tail = parts[:at], parts[at + 1 :]
    return [*head, *[slice(None)] * (ndim - len(head) - len(tail)), *tail]


def _bounds(part: int | slice) -> tuple[int, int, int]:
    if isinstance(part, int):
        return part, part + 1 or _END, 1
    step = part.step or 1
    first, last = (0, _END) if step > 0 else (_END, -_END)
    return first if part.start is None else part.start, last if part.stop is None else part.stop, step
