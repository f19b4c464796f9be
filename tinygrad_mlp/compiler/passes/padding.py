"""A pass that makes the gradient of sliced code, such as `x[1:] - x[:-1]`, one loop.

The gradient of a slice is an array padded with zeros. Rather than write out each padded array and add them,
the sum is split where the padding begins and ends, and each stretch is computed straight from the inputs.
"""

import functools
import itertools

import numpy as np

from tinygrad_mlp.autograd import ops
from tinygrad_mlp.compiler.routine import Routine
from tinygrad_mlp.graph.canonical import Canonical
from tinygrad_mlp.graph.program import Var

_LARGE = 8192  # smaller arrays stay in the cache, where more kernels would cost more than more passes
_MOST_STRETCHES = 5
_DEEPEST = 48  # ops recomputed behind each stretch
_RECOMPUTED = {
    "add",
    "subtract",
    "multiply",
    "negative",
    "where",
    "equal",
    "not_equal",
    "bitwise_and",
    "bitwise_or",
}

Edges = frozenset[tuple[int, int]]  # (axis, position)


def _run(value: Var) -> tuple[int, int, int] | None:
    """(axis, start, stop), if `value` is a getitem or scatter of an unbroken run along one axis."""
    if value.op not in (ops.getitem_op, ops.scatter) or not all(
        isinstance(p, slice) for p in value.params["key"]
    ):
        return None
    full = value.shape if value.op is ops.scatter else value.args[0].shape
    ranges = [range(n)[part] for n, part in zip(full, value.params["key"], strict=False)]
    cut = [(axis, r) for axis, r in enumerate(ranges) if r != range(full[axis])]
    if len(cut) != 1 or cut[0][1].step != 1 or not cut[0][1]:
        return None
    return cut[0][0], cut[0][1].start, cut[0][1].stop


def _recomputed(value: Var) -> bool:
    return value.op is not None and value.op.kind == "elementwise" and value.op.name in _RECOMPUTED


def split_at_padding(routine: Routine) -> None:
    edges: dict[Var, Edges] = {}
    for value in routine.values:
        run = _run(value) if value.op is ops.scatter and value.size >= _LARGE else None
        if run is not None:
            edges[value] = frozenset((run[0], end) for end in (0, *run[1:], value.shape[run[0]]))
        elif _recomputed(value) and (
            found := [edges[a] for a in value.args if a in edges and a.shape == value.shape]
        ):
            edges[value] = frozenset().union(*found)
    if not edges:
        return
    needed_whole = {arg for value in routine.values if value not in edges for arg in value.args}
    needed_whole.update(value for _, value in routine.stores)

    builder = Canonical()

    @functools.cache
    def stretch(value: Var, axis: int, start: int, stop: int, depth: int) -> Var:
        """`value[start:stop]` along `axis`, with the slicing pushed as near to the inputs as pays."""
        shape = (*value.shape[:axis], stop - start, *value.shape[axis + 1 :])
        run = _run(value)
        if run is not None and run[0] == axis and depth:
            if value.op is ops.getitem_op:
                return stretch(value.args[0], axis, start + run[1], stop + run[1], depth - 1)
            if run[1] <= start and stop <= run[2]:
                return stretch(value.args[0], axis, start - run[1], stop - run[1], depth - 1)
            if stop <= run[1] or run[2] <= start:
                return builder.constant(np.broadcast_to(np.zeros((), value.dtype), shape))
        if _recomputed(value) and depth:
            assert value.op is not None
            args = []
            for arg in value.args:
                own = axis - len(shape) + len(arg.shape)
                args.append(
                    arg if own < 0 or arg.shape[own] == 1 else stretch(arg, own, start, stop, depth - 1)
                )
            terms = [arg for arg in args if not arg.equals(0)]
            if value.op is ops.add and len(terms) == 1 and terms[0].shape == shape:  # the other is padding
                return terms[0]
            return builder.emit(value.op, args, value.params, shape, value.dtype)
        key = (*[slice(None)] * axis, slice(start, stop))
        return builder.emit(ops.getitem_op, [value], {"key": key}, shape, value.dtype)

    for value in routine.values:
        cuts = sorted(edges.get(value, ())) if value in needed_whole and value.op is not ops.scatter else []
        if cuts and cuts[0][0] == cuts[-1][0] and len(cuts) <= _MOST_STRETCHES + 1:
            axis, ends = cuts[0][0], tuple(end for _, end in cuts)
            pieces = tuple(stretch(value, axis, *pair, _DEEPEST) for pair in itertools.pairwise(ends))
            value.op, value.args, value.params = ops.concatenate_op, pieces, {"axis": axis, "ends": ends}
        builder.values.append(value)
    routine.values = builder.values
