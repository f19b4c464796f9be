"""The tape, and the backward walk over it."""

import itertools
from collections.abc import Container, Iterable, Mapping, Sequence
from heapq import heappop, heappush
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from tinygrad_mlp.autograd.anomaly import check_gradient
from tinygrad_mlp.autograd.errors import TapeError
from tinygrad_mlp.autograd.mode import mode

if TYPE_CHECKING:
    from tinygrad_mlp.autograd.op import Op, Rules, Shape, Value

tick = itertools.count().__next__


class Node:
    """One record of the tape: an op, the values it saw and made, and the records that made its inputs.

    A leaf has no op. `inputs` is None once a backward pass has released the values. Nodes point only
    backward, and weakly at a Tensor, so a tape goes as soon as its last Tensor does.
    """

    __slots__ = ("dtype", "inputs", "line", "name", "op", "out", "owner", "params", "parents", "seq", "shape")

    def __init__(
        self,
        op: "Op | None",
        inputs: Sequence[Any] | None,
        params: Mapping[str, Any],
        parents: Sequence["Node | None"],
        out: Any,
    ) -> None:
        self.op = op
        self.inputs = inputs
        self.params = params
        self.parents = parents
        self.out = None if op is None else out
        self.shape: Shape = out.shape
        self.dtype = out.dtype
        self.seq: float = tick()
        self.name: str | None = None
        self.owner: Any = None  # a weak reference to the Tensor whose `.grad` this node fills
        self.line: str | None = None  # the user's line, known under `detect_anomaly`

    @property
    def released(self) -> bool:
        return self.inputs is None


def ancestors(roots: Iterable[Node], since: float = -1) -> list[Node]:
    """The roots and the nodes behind them, in execution order, leaving out those older than `since`."""
    found = {root for root in roots if root.seq > since}
    stack = list(found)
    while stack:
        node = stack.pop()
        if node.op is not None and node.op.fused is not None:
            node.op.fused.split(node)
        for parent in node.parents:
            if parent is not None and parent not in found and parent.seq > since:
                found.add(parent)
                stack.append(parent)
    return sorted(found, key=attrgetter("seq"))


def walk(
    seeds: Mapping[Node, "Value"],
    xp: Any,
    *,
    release: bool = False,
    keep: Container[Node] = (),
    within: Container[Node] | None = None,
    replace: Mapping[Node, "Rules"] | None = None,
) -> dict[Node, "Value"]:
    """Carry gradients from `seeds` back along the tape, newest record first.

    `xp` is `ARRAYS` for plain numbers or `TENSORS` to record the pass itself. Returns the gradients of the
    leaves and of nodes that have an owner or are in `keep`; they may share memory. `within` confines it,
    `release` lets saved values go as it passes them, and `replace` gives some records other rules.
    """
    pending = dict(seeds)
    heap: list[tuple[float, Node]] = []  # the records in `pending`; its leaves only collect
    # Behind a selection a zero gradient means "not used" and must stay 0, even against an infinite slope.
    selected: set[Node | None] = set()
    for node in pending:
        if node.op is not None:
            heappush(heap, (-node.seq, node))
        if node.shape:
            selected.add(node)
    private: set[Node] = set()  # whose pending gradient nothing else refers to
    anomaly, records = mode.anomaly, xp.records
    in_place = not (records or replace or anomaly)
    grads = {}
    while heap:
        node = heappop(heap)[1]
        g = pending.pop(node)
        if node.owner is not None or node in keep:
            grads[node] = g
        op: Any = node.op
        if node.inputs is None:
            raise TapeError(
                f"An earlier backward() released the values that this {op.name} saved. To go through a graph "
                "twice, call the first backward(retain_graph=True), or add the losses and call it once."
            )
        masked = node in selected
        if op.fused is not None and not in_place:
            op.fused.split(node)
            op = node.op
        elif op.fused is not None:  # it gives all its shares at once, ready to add
            if masked or op.selects:
                selected.update(node.parents)
            for parent, share in zip(node.parents, op.fused.shares(g, node, masked)):  # noqa: B905
                if parent in pending:
                    pending[parent] = pending[parent] + share
                elif parent is not None:
                    pending[parent] = share
                    if parent.op is not None:
                        heappush(heap, (-parent.seq, parent))
            if release:
                node.inputs = node.out = None
            continue

        out, inputs = xp.saved(node) if records else (node.out, node.inputs)
        rules = replace[node] if replace and node in replace else (masked and op.selected_rules) or op.rules
        params, reduces = node.params, op.kind == "reduce"
        if reduces and node.shape and not params["keepdims"]:
            kept = tuple(1 if i in params["axis"] else n for i, n in enumerate(inputs[0].shape))
            g, out = xp.reshape(g, shape=kept), xp.reshape(out, shape=kept)
        arguments = (xp, g, out, *inputs)
        for position, parent in enumerate(node.parents):
            if parent is None or (within is not None and parent not in within):
                continue
            # Indexing in a loop would otherwise make a whole array of zeros for each element.
            if op.add_into is not None and in_place and parent.shape:
                if parent in private:
                    op.add_into(pending[parent], g, *inputs[1:], **params)
                    continue
                private.add(parent)
            share = rules[position](*arguments, **params) if params else rules[position](*arguments)
            if share is None:
                continue
            if masked and not (op.keeps_zeros or op.selected_rules) and (reduces or share.shape == g.shape):
                share = xp.keep_zero(g, share)
            shape = parent.shape
            if share.shape != shape:
                share = xp.broadcast_to(share, shape=shape) if reduces else _sum_to(xp, share, shape)
            if share.dtype is not parent.dtype:
                share = xp.astype(share, dtype=parent.dtype)
            if masked or op.selects:
                selected.add(parent)
            if parent in pending:
                share = pending[parent] + share
            elif parent.op is not None:
                heappush(heap, (-parent.seq, parent))
            pending[parent] = share
            if anomaly:
                check_gradient(node, position, share)
        if release:
            node.inputs = node.out = None
    return grads | pending if grads else pending


def _sum_to(xp: Any, g: "Value", shape: "Shape") -> "Value":
    """Undo broadcasting: an input that was stretched along an axis gets the sum along it."""
    added = g.ndim - len(shape)
    if g.shape[added:] == shape:
        return xp.sum(g, axis=(0,) if added == 1 else tuple(range(added)), keepdims=False)
    stretched = tuple(i for i, n in enumerate(g.shape) if i < added or shape[i - added] != n)
    g = xp.sum(g, axis=stretched, keepdims=True)
    return xp.reshape(g, shape=shape) if added else g
