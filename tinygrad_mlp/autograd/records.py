"""Reading a tape: what lies behind a record or after it, and its ops run again."""

from collections.abc import Callable, Iterable, Mapping
from operator import attrgetter
from typing import Any

from tinygrad_mlp.autograd.core.op import Op, Value
from tinygrad_mlp.autograd.core.tape import Node


def ancestors(roots: Iterable[Node], since: int = -1) -> list[Node]:
    """The roots and the nodes behind them, in execution order, leaving out those older than `since`."""
    found = {root for root in roots if root.seq > since}
    stack = list(found)
    while stack:
        for parent in stack.pop().parents:
            if parent is not None and parent not in found and parent.seq > since:
                found.add(parent)
                stack.append(parent)
    return sorted(found, key=attrgetter("seq"))


def descendants(sources: Iterable[Node], nodes: Iterable[Node]) -> set[Node]:
    """The sources, and those of `nodes` (in execution order) that were computed from them."""
    reached = set(sources)
    for node in nodes:
        if not reached.isdisjoint(node.parents):
            reached.add(node)
    return reached


def operands(node: Node) -> list[Any]:
    """What a record was made from: other records, and constants."""
    return [
        x if parent is None else parent for x, parent in zip(node.inputs or (), node.parents, strict=True)
    ]


def value_of(x: Any) -> Value:
    """What a record made, or a constant itself."""
    return x.out if isinstance(x, Node) else x


def new_record(op: Op, *made_from: Any, **params: Any) -> Node:
    """The record of `op` on records and constants."""
    inputs = list(map(value_of, made_from))
    parents = [x if isinstance(x, Node) else None for x in made_from]
    return Node(op, inputs, params, parents, op.forward(*inputs, **params))


def replay(
    nodes: Iterable[Node], given: Mapping[Node, Any], step: Callable[[Node, list[Any]], Any]
) -> dict[Node, Any]:
    """What each record becomes: `step(node, operands)`, on what its operands became, unless it is `given`."""
    new = dict(given)
    for node in nodes:
        if node not in new:
            new[node] = step(node, [new.get(x, x) if isinstance(x, Node) else x for x in operands(node)])
    return new
