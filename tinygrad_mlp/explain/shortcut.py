"""`P - Y`: a cross-entropy behind a softmax as textbooks write it, in place of its two literal steps."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from tinygrad_mlp.autograd import ops
from tinygrad_mlp.autograd.array.eager import EAGER
from tinygrad_mlp.autograd.core.runner import switched
from tinygrad_mlp.autograd.core.tape import Node
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.explain.symbols import Formulas
from tinygrad_mlp.graph.program import Var

_CHAINS = [  # from the loss back to the scores
    ("nll", "log", "softmax"),
    ("nll", "log_softmax"),
    ("log", "getitem", "softmax"),
    ("getitem", "log", "softmax"),
    ("getitem", "log_softmax"),
]


def take_shortcuts(xp: Formulas, gradients: dict[Node, Var]) -> set[Node]:
    """Rewrite the gradient of the scores of each such loss. Returns the records that it no longer passes."""
    bypassed: set[Node] = set()
    for *chain, scores in _chains(list(xp.values)):
        weight = gradients[chain[0]].constant
        if weight is None or np.ptp(weight):
            continue
        with switched(runner=EAGER, recording=False), xp.symbols:
            if (formula := _p_minus_y(xp, chain, float(np.ravel(weight)[0]))) is not None:
                # In place, so that the formulas further back follow.
                new, old = xp.symbols.var(formula._value), gradients[scores]
                old.op, old.args, old.params = new.op, new.args, new.params
                bypassed.update(chain)
    return bypassed


def _chains(nodes: list[Node]) -> Iterator[list[Node]]:
    """Those whose records lead nowhere else, each with the scores at its end."""
    uses = Counter(parent for node in nodes for parent in node.parents)
    for node, names in ((node, names) for node in nodes for names in _CHAINS):
        chain = [node]
        for name in names:
            op, parents = chain[-1].op, chain[-1].parents
            if op is not None and op.name == name and parents[0] is not None and uses[parents[0]] == 1:
                chain.append(parents[0])
        if len(chain) > len(names):
            yield chain


def _p_minus_y(xp: Formulas, chain: list[Node], weight: float) -> Tensor | None:
    last, (out, (scores,)) = chain[-1], xp.saved(chain[-1])
    axis = last.params["axis"]
    P = out if last.op and last.op.name == "softmax" else ops.softmax(scores, axis=axis)
    if picking := next((node for node in chain if node.op is ops.getitem_op), None):
        Y, count = _one_hot(xp, picking, axis), -1 / weight
    else:
        Y, count = xp.saved(chain[0])[1][1], chain[0].params["count"] / weight
        if xp.symbols.var(Y._value).kind == "one_hot":
            return _divided(P - Y, count)
        is_whole = np.max(np.abs(np.sum(Y, axis) - 1)) < 1e-9
        if not is_whole._value:
            return None
        xp.symbols.guard(xp.symbols.var(is_whole._value), True, "The test that the targets sum to 1")
    return None if Y is None else _divided(P - Y, count)


def _divided(x: Tensor, count: float) -> Tensor:
    count = round(count) if abs(count - round(count)) < 1e-9 else count
    return x if count == 1 else x / count


def _one_hot(xp: Formulas, picking: Node, axis: tuple[int, ...]) -> Tensor | None:
    """For `P[rows, y]`, or `P[y, columns]`."""
    table, *indices = xp.saved(picking)[1]
    if table.ndim != 2 or len(indices) != 2 or len(axis) != 1:
        return None
    labels, examples = indices[axis[0]], indices[1 - axis[0]]
    if labels.shape != examples.shape or not np.array_equal(
        examples._value, np.arange(table.shape[1 - axis[0]])
    ):
        return None
    Y: Tensor = ops.one_hot(labels, classes=table.shape[axis[0]], dtype=table.dtype)
    return Y if axis[0] else Y.T
