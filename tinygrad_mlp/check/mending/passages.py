"""Which steps of the forward a mistake lies on the way back through.

The true gradients that the person's code arrives at are noted, with the mistake and without. The passage runs
from the first that the mistake loses, forward to the nearest others.
"""

import ast
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tinygrad_mlp.autograd.core.tape import Node
from tinygrad_mlp.check.backward import is_view, op_name
from tinygrad_mlp.check.diagnosis.names import Names
from tinygrad_mlp.check.diagnosis.sites import ACTIVATIONS
from tinygrad_mlp.check.mending.judge import Judge
from tinygrad_mlp.check.mending.scope import numbers_of
from tinygrad_mlp.usercode.names import listening, telling_names
from tinygrad_mlp.usercode.source import call

_MOST_VALUES = 5000  # that are looked up in one run
_CURVES = (*ACTIVATIONS, "function")
_SOFTMAXES = ("softmax", "log_softmax", "logsumexp")
_WITHOUT_A_RULE = ("add", "getitem", "setitem", "concatenate", "stack", "negative")

Arrival = list[Node]  # the records that share one gradient, in forward order


@dataclass(frozen=True)
class Passage:
    """`kind` is that of a wrong rule in it, if it holds one sort of step. `line` is that step's."""

    kind: str = ""
    line: str = ""
    has_a_curve: bool = False


class _Hearing(ast.NodeTransformer):
    def __init__(self, hook: Callable[[Any], Any]) -> None:
        self.hook = hook

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        node.left, node.right = call(self.hook, node.left), call(self.hook, node.right)
        return call(self.hook, node)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        node.args = [x if isinstance(x, ast.Starred) else call(self.hook, x) for x in node.args]
        return call(self.hook, node)


def arrivals(judge: Judge) -> list[Arrival]:
    """The true gradients that the code, as it now stands, works out or is given."""
    program, found, turns = judge.pair.program, dict[Node, Arrival](), iter(range(1, _MOST_VALUES))

    def note(value: Any) -> Any:
        x = numbers_of(value)
        if (
            x is not None
            and x.dtype.kind == "f"
            and next(turns, 0)
            and (nodes := judge.known.records_with(x))
        ):
            found.setdefault(nodes[-1], nodes)
        return value

    trees = {s: telling_names(s, _Hearing(note).visit(program.parsed(s))) for s in program.statements}
    with listening(program, lambda assigned: note(assigned.value)), program.changed(trees):
        judge.attempt(judge.claims)
    return list(found.values())


def passage(judge: Judge, lost: Arrival, mended: list[Arrival]) -> Passage:
    if (backward := judge.known.with_curves) is None or not lost:
        return Passage()
    others = {node for nodes in mended for node in nodes} - set(lost)
    found, stack = set[Node](), lost[-1:]
    while stack:
        users = {user for user, _ in backward.consumers[stack.pop()]} - found
        found |= users
        stack += users - others
    steps = [node for node in backward.nodes if node in found and not is_view(node)]
    ruled = [node for node in steps if op_name(node) not in _WITHOUT_A_RULE]
    ops = set(map(op_name, ruled))
    is_at_the_end = (backward.run.root in found or "log" in ops) and not judge.pair.is_layer
    layers = [node for node in backward.nodes if _is_a_layer(node)]
    if not steps or not found.isdisjoint(layers):
        kind = "derivative" if ops == {"matmul"} else ""
    elif softmaxes := [node for node in ruled if op_name(node) in _SOFTMAXES]:
        kind, ruled = "softmax", softmaxes
    elif ops and ops <= set(_CURVES):
        kind = "activation"
    elif is_at_the_end and found.isdisjoint(backward.before(layers)):
        kind, ruled = "loss", steps[-1:]
    else:
        kind = "" if ops & set(_CURVES) else "derivative"
    lines = {Names(backward).line_of(node) for node in ruled[:3]} if kind else set()
    return Passage(kind, lines.pop() if len(lines) == 1 else "", not ops.isdisjoint(_CURVES))


def _is_a_layer(node: Node) -> bool:
    """A matrix product, but for the `error @ error` of a loss."""
    return op_name(node) == "matmul" and (
        math.prod(node.shape) > 1 or "argument" in map(op_name, node.parents)
    )
