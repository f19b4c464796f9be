"""Remarks on a test point that proves little. They never change a verdict."""

from collections.abc import Iterator

import numpy as np

from tinygrad_mlp.autograd.tape import Node
from tinygrad_mlp.check.backward import Backward, inputs_of, is_view, op_name, own_rule
from tinygrad_mlp.check.report import Row, listed
from tinygrad_mlp.check.rounding import largest

_FLAT = 1e-4  # a slope that passes next to nothing


def on_rows(rows: list[Row]) -> Iterator[str]:
    if zero := [row.name for row in rows if row.auto.size and largest(row.auto) <= row.tolerance]:
        yield f"{listed(zero)}: the true gradient is zero here, to rounding, so a wrong factor or sign would not show."


def on_tape(backward: Backward) -> Iterator[str]:
    if _batch_of_one(backward):
        yield "The batch has one example, so a missing 1/m or a sum over the wrong axis would not show."
    for node in backward.nodes:
        if op_name(node) in ("sigmoid", "tanh", "relu") and 0 not in node.shape:
            flat = np.mean(own_rule((node, 0), np.ones(node.shape)) < _FLAT)
            if flat > (0.95 if op_name(node) == "relu" else 0.5):
                where = f" that makes {node.name}" if node.name else ""
                yield (
                    f"The {op_name(node)}{where} is saturated in {flat:.0%} of its entries, so little gradient "
                    "passes to be checked. Try smaller weights."
                )
                return


def _batch_of_one(backward: Backward) -> bool:
    """Whether each weight matrix is used once, and on a single vector."""
    uses = []
    for node in backward.nodes:
        weights = [_argument_behind(parent) for parent in node.parents]
        if op_name(node) == "matmul" and weights.count(None) == 1:
            data = inputs_of(node)[weights.index(None)]
            inner = inputs_of(node)[0].shape[-1]
            uses.append((next(filter(None, weights)), data.size == inner))
    return bool(uses) and len(dict(uses)) == len(uses) and all(single for _, single in uses)


def _argument_behind(node: Node | None) -> Node | None:
    while node is not None and is_view(node):
        node = node.parents[0]
    return node if op_name(node) == "argument" else None
