"""What `fit` minimises: the model's own loss, a built-in one or the user's."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_mlp import nn
from tinygrad_mlp.autograd.convert import as_tensor
from tinygrad_mlp.autograd.core.runner import mode
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.nn.activations import name_of
from tinygrad_mlp.nn.inputs import Array
from tinygrad_mlp.nn.losses import weighted_mean

Loss = Callable[..., Any]
Objective = Callable[[Any, Any, Any], Tensor]  # of X, y and the rows' weights or None

# Each built-in loss, and the head that it implies.
_HEADS: dict[Loss, str] = {
    nn.cross_entropy: "softmax",
    nn.likelihood_loss: "softmax",
    nn.binary_cross_entropy: "sigmoid",
    nn.mse: "linear",
    nn.huber: "linear",
    nn.poisson: "poisson",
}
_BY_NAME = {loss.__name__: loss for loss in _HEADS}


def resolve_loss(model: nn.Module, loss: Loss | str | None) -> Loss | None:
    if loss is None and not callable(getattr(model, "loss", None)):
        raise TypeError(
            f"{type(model).__name__} has no loss method. Pass loss=, a function or one of {list(_BY_NAME)}."
        )
    if isinstance(model, nn.MLP) and loss in (nn.likelihood_loss, "likelihood_loss"):
        raise ValueError(
            "likelihood_loss takes probabilities, and an MLP gives scores. Use squash=True with the default "
            "loss, or loss=lambda scores, y: tm.nn.likelihood_loss(tm.softmax(scores), y)."
        )
    if loss is None or callable(loss):
        return loss
    if loss not in _BY_NAME:
        raise ValueError(f"Unknown loss {loss!r}. Pass a function or one of {list(_BY_NAME)}.")
    return _BY_NAME[loss]


def head_of(model: nn.Module, loss: Loss | None) -> str | None:
    """What the outputs mean to this loss, or None if only the user knows."""
    if loss is None:
        if not isinstance(model, nn.MLP) or not (model._head_given or is_built_in(model, loss)):
            return None
        return model.head
    plain = loss.func if isinstance(loss, functools.partial) else loss
    return next((head for known, head in _HEADS.items() if known is plain), None)


def is_built_in(model: nn.Module, loss: Loss | None) -> bool:
    if loss is None:
        return getattr(type(model), "loss", None) is nn.MLP.loss
    return head_of(model, loss) is not None or getattr(loss, "built_in", False)


def ignores_weightless_rows(model: nn.Module, loss: Loss | None) -> bool:
    """Whether it is certain that rows of weight 0 leave a batch's loss as it is."""
    if type(model) is not nn.MLP or any(type(layer) is not nn.Linear for layer in model.layers):
        return False
    return name_of(model.activation) is not None and is_built_in(model, loss)


def overrides(model: nn.Module, *methods: str) -> bool:
    """Whether any of these methods is other than `MLP`'s."""
    return any(
        getattr(getattr(model, name), "__func__", None) is not getattr(nn.MLP, name) for name in methods
    )


def required_arguments(function: Callable[..., Any]) -> int:
    """How many arguments `function` must be given, where `*inputs` counts as none."""
    arguments = inspect.signature(function).parameters.values()
    return sum(a.default is a.empty and a.kind not in (a.VAR_POSITIONAL, a.VAR_KEYWORD) for a in arguments)


def forward_of(model: nn.Module) -> Callable[[Any], Any]:
    """The model as a function of `X`. Several inputs go to a `forward` of one argument as a tuple."""
    if type(model) is nn.MLP or required_arguments(model.forward) == 1:
        return model
    return lambda X: model(*X) if type(X) is tuple else model(X)


class Averaged:
    """A loss function as one weighted mean, whether it averages its rows or returns a loss for each."""

    def __init__(self, function: Loss) -> None:
        self._function = function
        self._takes_weights = "sample_weight" in inspect.signature(function).parameters

    def __call__(self, *arguments: Any, weights: Any) -> Tensor:
        passed = {"sample_weight": weights} if self._takes_weights and weights is not None else {}
        value = self._function(*arguments, **passed)
        if not mode.recording:  # as in validation, where a model built on `grad` gives plain arrays
            value = as_tensor(value)
        if not isinstance(value, Tensor):
            raise TypeError(
                f"The loss must return a Tensor made from the outputs, not {type(value).__name__}."
            )
        if weights is None or passed:
            return value.mean() if value.ndim else value
        if not value.ndim:
            raise ValueError(
                "Weights cannot be applied to a loss that has already averaged its rows. "
                "Return one loss for each row, or give the function a sample_weight argument."
            )
        return weighted_mean(value, weights)


def objective_of(
    model: Any, loss: Loss | None, labels: Array | None, row_shape: tuple[int, ...] | None = None
) -> Objective:
    """The user's code gets the `labels` that the positions in `y` stand for, each row's in `row_shape`."""
    is_own = loss is None and overrides(model, "loss", "head_loss")
    is_squared = (loss is None and not is_own and model.head == "linear") or loss is nn.mse
    averaged, forward = Averaged(model.loss if is_own else loss or model._position_loss), forward_of(model)
    spreads = is_own and required_arguments(model.loss) > 2
    scale = output_scale(model)
    if labels is not None and (is_own or head_of(model, loss) is None):
        given = Tensor(labels, dtype=model.parameters()[0].dtype if labels.dtype.kind == "f" else np.intp)
    else:
        given = None

    def objective(X: Any, y: Any, weights: Any) -> Tensor:
        y = y if row_shape is None else y.reshape(-1, *row_shape)
        y = y if given is None else given[y.astype(np.intp)].numpy()
        if is_own:
            value = averaged(*(X if spreads else [X]), y, weights=weights)
        elif scale is not None and is_squared:  # the gradient is that of the error in standard units
            return averaged(_with_gradient_over(forward(X), scale * scale), y, weights=weights)
        else:
            value = averaged(forward(X), y, weights=weights)
        return value if scale is None else _with_gradient_over(value, scale.mean())

    return objective


def output_scale(model: nn.Module) -> Tensor | None:
    return getattr(model.layers[-1], "_output_scale", None) if isinstance(model, nn.MLP) else None


def _with_gradient_over(x: Tensor, divisor: Tensor) -> Tensor:
    """`x`, with a smaller gradient. Losses keep the user's units, and a learning rate its usual meaning."""
    return x.detach() + (x - x.detach()) / divisor
