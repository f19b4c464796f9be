"""Activations by name."""

from collections.abc import Callable
from typing import Any

from tinygrad_mlp.autograd import ops
from tinygrad_mlp.autograd.convert import as_tensor
from tinygrad_mlp.autograd.core.tensor import Tensor

Activation = Callable[[Any], Tensor]


def identity(z: Any) -> Tensor:
    return as_tensor(z)


ACTIVATIONS: dict[str, Activation] = {
    "sigmoid": ops.sigmoid,
    "tanh": ops.tanh,
    "relu": ops.relu,
    "leaky_relu": ops.leaky_relu,
    "elu": ops.elu,
    "gelu": ops.gelu,
    "silu": ops.silu,
    "softplus": ops.softplus,
    "identity": identity,
}
# These pass about half of their input, so the weights before them start larger.
RECTIFIERS = ("relu", "leaky_relu", "elu", "gelu", "silu", "softplus")


def resolve(activation: str | Activation) -> Activation:
    if isinstance(activation, type):
        raise TypeError(f"{activation.__name__} is a class. Pass an instance: {activation.__name__}(...).")
    if callable(activation):
        return activation
    if not isinstance(activation, str) or activation not in ACTIVATIONS:
        raise ValueError(f"Unknown activation {activation!r}. Pass a function or one of {list(ACTIVATIONS)}.")
    return ACTIVATIONS[activation]


def name_of(function: object) -> str | None:
    """The name of a built-in activation, or None for the user's own."""
    return next((name for name, known in ACTIVATIONS.items() if known is function), None)


def label(function: object) -> str:
    """What to call any activation in a summary."""
    return name_of(function) or getattr(function, "__name__", None) or repr(function)
