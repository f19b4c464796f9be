"""Makes `predict` agree with the loss, where the user left the MLP's head to be guessed from its size."""

from typing import Any

import numpy as np

from tinygrad_mlp.nn import MLP
from tinygrad_mlp.nn.inputs import Array, text_labels
from tinygrad_mlp.nn.mlp import UNKNOWN
from tinygrad_mlp.training.data import Examples
from tinygrad_mlp.training.objective import Loss, Objective, head_of
from tinygrad_mlp.training.trial import Run, same_values, try_twice


def head_for(model: MLP, loss: Loss | None, objective: Objective, examples: Examples, given_y: Any) -> str:
    """The head that the model is to have when it trains with this loss."""
    if not model.head_is_guess:
        return model.head
    y, head = examples.y, head_of(model, loss)
    if head is None:
        first, second = try_twice(objective, examples, 7)
        if not any(scores is model for _, scores, _ in first.calls):
            named = text_labels(given_y) is not None
            return _head_for_calls(model, first, second) or _head_for_targets(y, model.sizes[-1], named)
    elif loss is not None:
        return head
    if model.loss_head == "sigmoid" and ((y > 0) & (y < 1)).any():
        raise ValueError(
            "y holds values between 0 and 1. Make the MLP with head='linear' to predict such values, "
            "or with head='sigmoid' if they are the probabilities of a class."
        )
    return model.loss_head


def _head_for_calls(model: MLP, first: Run, second: Run) -> str | None:
    """The head of the built-in losses that compared the outputs, as they are, with something made from y."""
    heads = {
        head
        for (head, scores, y), (_, _, other_y) in zip(first.calls, second.calls, strict=False)
        if not same_values(y, other_y) and same_values(scores, model(first.X))
    }
    return heads.pop() if len(heads) == 1 else None


def _head_for_targets(y: Array, outputs: int, named: bool) -> str:
    """What the targets alone tell about the outputs. `named` says that they were string labels."""
    if outputs > 1 and y.size == len(y):
        return "softmax" if np.isin(y, np.arange(outputs)).all() else "linear"
    if named and outputs == 1:
        return "sigmoid"
    if y.min() < 0 or y.max() > 1:
        return "linear"
    one_hot = y.shape[1:] == (outputs,) and np.isin(y, (0, 1)).all() and (y.sum(axis=1) == 1).all()
    return "softmax" if outputs > 1 and one_hot else UNKNOWN
