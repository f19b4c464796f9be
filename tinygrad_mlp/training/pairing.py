"""Keeps the user's loss from broadcasting (n,) against (n, 1), which pairs each row with every other."""

import numpy as np

from tinygrad_mlp.autograd import tree
from tinygrad_mlp.autograd.errors import ShapeError
from tinygrad_mlp.autograd.mode import switched
from tinygrad_mlp.autograd.tape import Node, ancestors
from tinygrad_mlp.nn import Module
from tinygrad_mlp.training.data import Examples
from tinygrad_mlp.training.objective import Loss, Objective, is_built_in, objective_of

# Two sizes, so that another axis of the same length is not taken for the rows.
_TRIAL_ROWS = (7, 11)


def pairing_shape(model: Module, loss: Loss | None, examples: Examples) -> tuple[int, ...] | None:
    """None if the loss pairs rows up as it is, or else the shape of one row's target with which it does."""
    if is_built_in(model, loss):
        return None
    crossing = _crossing(objective_of(model, loss), examples)
    if crossing is None:
        return None
    if examples.y.shape[1:] in ((), (1,)):
        other = (1,) if examples.y.ndim == 1 else ()
        if _crossing(objective_of(model, loss, other), examples, if_it_fails=crossing) is None:
            return other
    raise ShapeError(
        f"The loss combines each row with every other: on {_TRIAL_ROWS[-1]} rows, {crossing}. "
        "Give both the same shape, with .ravel() or [:, None]. If you do mean all pairs, "
        "write out both axes: a[:, None] - b[None, :]."
    )


def _crossing(objective: Objective, examples: Examples, if_it_fails: str | None = None) -> str | None:
    """In words, the op by which the loss crosses the rows, if there is one."""
    for rows in _TRIAL_ROWS:
        X, y, _ = examples.take(np.resize(examples.rows[:rows], rows))
        try:
            with switched(recording=True), np.errstate(all="ignore"):
                nodes = ancestors([objective(X, y, None)._recorded_node("fit")])
        except Exception:  # it may need a real batch; if it is at fault, the first step says how
            return if_it_fails
        found = next(filter(None, (_crossed_by(node, rows) for node in nodes)), None)
        if found is None:
            break
    return found


def _crossed_by(node: Node, rows: int) -> str | None:
    if node.op is None or node.shape.count(rows) < 2:
        return None
    operands = tree.flatten([node.inputs, dict(node.params)])[0]  # indices are among the params
    columns = sorted({x.shape for x in operands if isinstance(x, np.ndarray) and x.size == rows})
    if len(set(map(len, columns))) < 2:
        return None
    return f"{node.op.name} broadcasts {' against '.join(map(str, columns))} to {node.shape}"
