"""The tape, and the backward walk over it."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from heapq import heappop, heappush
from typing import Any

import numpy as np

from tinygrad_mlp.autograd.core.errors import TapeError
from tinygrad_mlp.autograd.core.op import REGISTRY, Op, Rules, Shape, Value

tick = itertools.count().__next__


class Node:
    """One record of the tape: an op, the values it saw and made, and the records that made its inputs.

    A leaf has no op. Nodes point only backward, so a tape goes as soon as its last Tensor does.
    """

    __slots__ = ("dtype", "inputs", "line", "name", "op", "out", "owner", "params", "parents", "seq", "shape")

    def __init__(
        self,
        op: Op | None,
        inputs: Sequence[Any] | None,
        params: Mapping[str, Any],
        parents: Sequence["Node | None"],
        out: Any,
    ) -> None:
        self.op = op
        self.inputs = inputs
        self.params = params
        self.parents = parents  # None for an input that is a constant
        self.out = None if op is None else out
        self.shape: Shape = out.shape
        self.dtype = out.dtype
        self.seq = tick()
        self.owner: Any = None  # a weak reference to the Tensor whose `.grad` this node fills
        self.name: str | None = None  # the user's name and line, where they are known
        self.line: str | None = None

    def release(self) -> None:
        """Let the saved values go."""
        if self.op is not None:
            self.inputs = self.out = None

    @property
    def released(self) -> bool:
        return self.inputs is None


Parents = Sequence[Node | None]
Shares = list[tuple[Node, Value]]
Pull = Callable[..., Shares]  # `pull` with its `xp` given, or a wrapper around that
Walk = Iterator[tuple[Node, Value]]


def walk(seeds: Mapping[Node, Value], pull: Pull, add: Callable[[Node, Value, Value], Value]) -> Walk:
    """Yield each record behind `seeds` with its finished gradient, newest first."""
    pending = dict(seeds)
    heap = sorted((-node.seq, node) for node in pending)
    while heap:
        node = heappop(heap)[1]
        g = pending.pop(node)
        for parent, share in pull(node, g) if node.op else ():
            if parent not in pending:
                heappush(heap, (-parent.seq, parent))
            pending[parent] = add(parent, pending.get(parent), share)
        yield node, g


def add(node: Node, total: Value, share: Value) -> Value:
    """A value that was used several times gets the sum of its shares."""
    return share if total is None else total + share


def pull(xp: Any, node: Node, g: Value, rules: Rules | None = None) -> Shares:
    """The chain rule at one record: each parent's share of `g`, by the op's own rules unless given others."""
    op: Any = node.op
    if node.inputs is None:
        raise TapeError(
            f"An earlier backward() released the values that this {op.name} saved. To go through a graph "
            "twice, call the first backward(retain_graph=True), or add the losses and call it once."
        )
    rules, params = rules or op.rules, node.params
    out, inputs = xp.saved(node)
    if op.kind == "reduce" and node.shape and not params["keepdims"]:
        kept = tuple(1 if i in params["axis"] else n for i, n in enumerate(inputs[0].shape))
        g, out = xp.reshape(g, shape=kept), xp.reshape(out, shape=kept)
    shares = []
    for position, parent in enumerate(node.parents):
        if parent is None or (share := rules[position](xp, g, out, *inputs, **params)) is None:
            continue
        if share.shape != (shape := parent.shape):
            share = xp.broadcast_to(share, shape=shape) if op.kind == "reduce" else _sum_to(xp, share, shape)
        if share.dtype != parent.dtype:
            share = xp.astype(share, dtype=parent.dtype)
        shares.append((parent, share))
    return shares


def _sum_to(xp: Any, g: Value, shape: Shape) -> Value:
    """Undo broadcasting: an input that was stretched along an axis gets the sum along it."""
    added = g.ndim - len(shape)
    if g.shape[added:] == shape:
        return xp.sum(g, axis=tuple(range(added)), keepdims=False)
    stretched = tuple(i for i, n in enumerate(g.shape) if i < added or shape[i - added] != n)
    g = xp.sum(g, axis=stretched, keepdims=True)
    return xp.reshape(g, shape=shape) if added else g


class Arrays:
    """The `xp` of a plain backward pass: `xp.name` is the forward of that op, or else NumPy's function."""

    def __getattr__(self, name: str) -> Any:
        forwards = [op.forward for op in REGISTRY if op.name == name]
        found = vars(self)[name] = forwards[0] if forwards else getattr(np, name)
        return found

    @staticmethod
    def operand(value: Any) -> Value:
        """A Tensor's value, as rules compute with it."""
        return value

    @staticmethod
    def saved(node: Node) -> tuple[Value, Any]:
        return node.out, node.inputs
