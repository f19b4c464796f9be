"""Which entries a result uses at all, as against those whose gradient only happens to be 0.

`sqrt(x)[1]` does not use `x[0]`, but `(sqrt(x) ** 2)[0]` does, and at 0 both give `sqrt` a gradient of 0. So
where an infinite slope makes it matter, a second walk goes over the records that the first has passed. It
carries a count of uses, which selections cut off and no slope can cancel.
"""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.core.op import EachInput, Op, Rules, Value
from tinygrad_mlp.autograd.core.runner import switched
from tinygrad_mlp.autograd.core.tape import Node, Pull, Shares, Walk, walk
from tinygrad_mlp.autograd.ops.corners import corner

Saved = dict[Node, tuple[Any, Any]]  # inputs and results, which the first walk may have released since


class Usage:
    """`usage(node)` is 0 at the entries that are left out. Ask for records in the order of the first walk."""

    def __init__(self, pull: Pull, seeds: Mapping[Node, Value], saved: Saved) -> None:
        self._pull, self._seeds, self._saved = pull, seeds, saved
        self._walk: Walk | None = None

    def __call__(self, wanted: Node) -> Value:
        with switched(recording=False):
            if self._walk is None:
                starts = {n: (g != 0).astype(n.dtype) if n.shape else _all(n) for n, g in self._seeds.items()}
                self._walk = walk(starts, partial(_passed_on, self._pull, self._saved), _add)
            return next(uses for node, uses in self._walk if node is wanted)


def uses_of(pull: Pull, starts: Mapping[Node, Value], nodes: Iterable[Node]) -> dict[Node, Value]:
    """The second walk by itself, over records that still hold their values."""
    saved = {node: (node.inputs, node.out) for node in nodes}
    with switched(recording=False):
        return dict(walk(starts, partial(_passed_on, pull, saved), _add))


def _passed_on(pull: Pull, saved: Saved, node: Node, uses: Value) -> Shares:
    if node not in saved or (rules := _rules(node)) is None:
        weight = uses.sum() if node in saved else 1  # ahead of every selection, all is used
        return [(parent, _all(parent) * weight) for parent in node.parents if parent is not None]
    now, (node.inputs, node.out) = (node.inputs, node.out), saved[node]
    try:
        return pull(node, uses, rules)
    finally:
        node.inputs, node.out = now


def _all(node: Node) -> Any:
    return np.ones(node.shape, node.dtype)


def _add(node: Node, total: Value, share: Value) -> Value:
    share = np.asarray(share) if isinstance(share, tuple) else share  # that of an index is sparse
    return share if total is None else total + share


def is_a_loop(op: Op) -> bool:
    return op.kind == "opaque" and op.keeps_zeros


def rules_with(op: Any, **options: Any) -> Rules:
    return EachInput(lambda position, *args, **params: op.rules[position](*args, **options, **params))


def _rules(node: Node) -> Rules | None:
    """How an op passes uses on to its inputs. None stands for all entries, if any of its own is used."""
    op: Any = node.op
    own: Rules = op.rules
    if is_a_loop(op):  # which has this walk go through each step
        return rules_with(op, counting=True)
    if op.name in ("matmul", "sparing_matmul"):
        return EachInput(_by_product)
    if op is corner or (op.kind in ("elementwise", "reduce") and not op.selects):
        return EachInput(lambda position, xp, uses, *values, **params: uses)
    if op.name in ("softmax", "log_softmax"):
        return [_along_axis]
    return own if op.keeps_zeros else None


def _along_axis(xp: Any, uses: Value, out: Value, z: Value, axis: Any) -> Value:
    return xp.broadcast_to(xp.sum(uses, axis=axis, keepdims=True), shape=z.shape)


def _by_product(
    position: int, xp: Any, uses: Value, out: Value, a: Value, b: Value, transposed: bool = False
) -> Value:
    """An entry of the result uses a row of `a` and a column of `b`."""
    uses = uses[..., None] if b.ndim == 1 else uses
    uses = uses[..., None, :] if a.ndim == 1 else uses
    lines = xp.sum(uses, axis=(uses.ndim - 1 - position,), keepdims=True)
    lines = lines.mT if position and (transposed or b.ndim == 1) else lines
    own = (a, b)[position].shape[-2:]
    return xp.broadcast_to(lines, shape=lines.shape[:-2] + (1,) * (2 - len(own)) + own)
