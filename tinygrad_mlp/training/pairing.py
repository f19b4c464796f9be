"""Keeps the user's loss from broadcasting (n,) against (n, 1), which pairs each output with every target."""

from typing import Any

import numpy as np

from tinygrad_mlp.autograd import tree
from tinygrad_mlp.autograd.core.errors import ShapeError
from tinygrad_mlp.autograd.core.runner import switched
from tinygrad_mlp.autograd.core.tape import Node
from tinygrad_mlp.autograd.records import ancestors
from tinygrad_mlp.nn import Module
from tinygrad_mlp.nn.inputs import Array
from tinygrad_mlp.training.examples import Examples
from tinygrad_mlp.training.objective import Loss, Objective, is_built_in, objective_of

# Two sizes, so that another axis of the same length is not taken for the rows.
TRIAL_ROWS = (7, 11)


def pairing_shape(model: Module, loss: Loss | None, examples: Examples) -> tuple[int, ...] | None:
    """None if the loss pairs rows up as it is, or else the shape of one row's target with which it does."""
    if is_built_in(model, loss):
        return None
    crossing = _crossing(objective_of(model, loss, examples.labels), examples)
    if crossing is None:
        return None
    if examples.y.shape[1:] in ((), (1,)):
        other = (1,) if examples.y.ndim == 1 else ()
        if (
            _crossing(objective_of(model, loss, examples.labels, other), examples, if_it_fails=crossing)
            is None
        ):
            return other
    raise ShapeError(
        f"The loss combines each row with every other: on {TRIAL_ROWS[-1]} rows, {crossing}. "
        "Give both the same shape, with .ravel() or [:, None]. If you do mean all pairs, "
        "write out both axes: a[:, None] - b[None, :]."
    )


def _crossing(objective: Objective, examples: Examples, if_it_fails: str | None = None) -> str | None:
    """In words, the op by which the loss crosses the rows, if there is one."""
    for rows in TRIAL_ROWS:
        nodes, others = _two_tapes(objective, examples, rows)
        if nodes is None or others is None:
            return if_it_fails
        twins = others if len(others) == len(nodes) else [None] * len(nodes)  # the loss may branch on y
        crossings = (_crossed_by(node, twin, rows) for node, twin in zip(nodes, twins, strict=True))
        found = next(filter(None, crossings), None)
        if found is None:
            break
    return found


def _two_tapes(objective: Objective, examples: Examples, count: int) -> list[list[Node] | None]:
    """The loss on `count` rows, and again with their targets in reverse, which shows what comes from `y`."""
    rows = examples.rows[np.linspace(0, len(examples.rows) - 1, count).astype(np.intp)]
    column = examples.y[(examples.rows, *[0] * (examples.y.ndim - 1))]
    rows[[0, -1]] = examples.rows[[column.argmin(), column.argmax()]]  # so that even a rare label moves
    X, y, _ = examples.take(rows)
    try:
        return [tape_of(objective, X, targets) for targets in (y, y[::-1].copy())]
    except Exception:  # it may need a real batch, or else the first step says why
        return [None, None]


def tape_of(objective: Objective, X: Any, y: Any) -> list[Node]:
    with switched(recording=True), np.errstate(all="ignore"):
        node = objective(X, y, None)._current_node()
    return [] if node is None else ancestors([node])


def _crossed_by(node: Node, twin: Node | None, rows: int) -> str | None:
    """`twin` is the same op under other targets, so an operand that differs there comes from them."""
    if node.op is None or node.shape.count(rows) < 2:
        return None
    columns, others = _columns(node, rows), [] if twin is None else _columns(twin, rows)
    if len({x.ndim for x in columns}) < 2:
        return None
    if others and all(map(_same_values, columns, others)):
        return None
    if all(_same_values(x, same[0]) for same in (columns, others) for x in same):
        return None  # one thing against itself is all pairs on purpose
    shapes = sorted({x.shape for x in columns})
    return f"{node.op.name} broadcasts {' against '.join(map(str, shapes))} to {node.shape}"


def _columns(node: Node, rows: int) -> list[Array]:
    operands = tree.flatten([node.inputs, dict(node.params)])[0]  # indices are among the params
    return [x for x in operands if isinstance(x, np.ndarray) and x.size == rows]


def _same_values(a: Array, b: Array) -> bool:
    return np.array_equal(a.ravel(), b.ravel(), equal_nan=a.dtype.kind == b.dtype.kind == "f")
