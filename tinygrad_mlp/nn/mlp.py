"""The multi-layer perceptron."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_mlp.autograd import ops
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.nn import losses
from tinygrad_mlp.nn.activations import RECTIFIERS, Activation, identity, label, name_of, resolve
from tinygrad_mlp.nn.inference import infer
from tinygrad_mlp.nn.inputs import Array, encode, text_labels
from tinygrad_mlp.nn.layers import Dropout, Linear
from tinygrad_mlp.nn.module import Module, count

_LOSSES = {
    "softmax": losses.cross_entropy,
    "sigmoid": losses.binary_cross_entropy,
    "linear": losses.mse,
    "poisson": losses.poisson,
}
REGRESSION = ("linear", "poisson")
UNKNOWN = "unknown"  # the head after a loss and targets that fit more than one


def _usual_head(outputs: int) -> str:
    return "sigmoid" if outputs == 1 else "softmax"


class MLP(Module):
    """`Z[l] = A[l-1] W[l]ᵀ + b[l]` and `A[l] = activation(Z[l])`, from `A[0] = X` with examples as rows.

    `sizes` runs from the features to the outputs. Calling the model gives the scores, the last `Z`.
    `head` says what they mean: "softmax" (classes), "sigmoid" (yes or no, for each output), "linear"
    (regression) or "poisson" (logarithms of mean counts). It is sigmoid for one output and softmax for
    several, unless given. With `squash`, the last layer has a sigmoid too, and the loss is `-log Σ y P`.
    `dropout` follows every hidden layer.

    >>> model = MLP([3, 4, 2], seed=0)
    >>> model.loss(np.ones((5, 3)), [0, 1, 1, 0, 1]).backward()
    >>> model.layers[0].weight.grad.shape
    (4, 3)
    """

    def __init__(
        self,
        sizes: Sequence[int],
        activation: str | Activation = "sigmoid",
        head: str | None = None,
        squash: bool = False,
        dropout: float = 0.0,
        dtype: DTypeLike = "float32",
        seed: Any = None,
    ) -> None:
        if np.ndim(sizes) != 1 or len(sizes) < 2:
            raise ValueError(f"sizes lists the features, any hidden layers and the outputs. Got {sizes!r}.")
        sizes = [count(size, "Each of sizes") for size in sizes]
        self.head = head or _usual_head(sizes[-1])
        self.head_is_guess = head is None and not squash  # `fit` may then put it right from the loss
        if self.head == "softmax" and sizes[-1] == 1:
            raise ValueError("A softmax of one output is always 1. Use head='sigmoid', or an output a class.")
        if squash and self.head != "softmax":
            raise ValueError(f"squash puts a sigmoid before a softmax, and this head is {self.head}.")
        self.squash = bool(squash)
        self.activation = resolve(activation)
        name, rng = name_of(self.activation), np.random.default_rng(seed)
        self.layers: list[Linear] = []
        for l, (n_in, n_out) in enumerate(itertools.pairwise(sizes), start=1):
            hidden = l < len(sizes) - 1
            init = "he" if hidden and name in RECTIFIERS else "glorot"
            gain = 4.0 if hidden and l > 1 and name == "sigmoid" else 1.0  # its slope is a quarter at most
            layer = Linear(n_in, n_out, init=init, gain=gain, dtype=dtype, seed=rng)
            for x in layer.parameters():
                x.name = f"{x.name}{l}"
            self.layers.append(layer)
        self.dropout = Dropout(dropout, seed=rng) if dropout else None

    @property
    def head(self) -> str:
        return self._head

    @head.setter
    def head(self, head: str) -> None:
        if head not in (*_LOSSES, UNKNOWN):
            raise ValueError(f"head must be one of {list(_LOSSES)}, not {head!r}.")
        self._head, self.head_is_guess = head, False

    @property
    def loss_head(self) -> str:
        """The head whose loss `loss` is. While the head is unknown, it is guessed as in a new model."""
        return _usual_head(self.sizes[-1]) if self._head == UNKNOWN else self._head

    def known_head(self) -> str:
        if self._head == UNKNOWN:
            raise ValueError(
                "This MLP was trained with your own loss on targets from 0 to 1, so its outputs may be "
                "values or scores. Set model.head = 'linear' for values, or 'sigmoid' or 'softmax' for "
                "scores. model(X) gives them as they are."
            )
        return self._head

    @property
    def sizes(self) -> list[int]:
        return [self.layers[0].weight.shape[1], *(layer.weight.shape[0] for layer in self.layers)]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.layers[0].weight.dtype

    def layer_outputs(self, X: Any) -> Iterator[tuple[Tensor, Tensor]]:
        """`(Z, A)` of each layer, before dropout. The last `A` is its `Z` itself, unless squashed."""
        A = X
        for layer in self.layers[:-1]:
            Z = layer(A)
            A = self.activation(Z)
            yield Z, A
            if self.dropout is not None:
                A = self.dropout(A)
        Z = self.layers[-1](A)
        yield Z, ops.sigmoid(Z) if self.squash else Z

    def forward(self, X: Any) -> Tensor:
        for _, A in self.layer_outputs(X):
            scores = A
        return scores

    def head_loss(self, scores: Tensor, y: Any, *, sample_weight: Any = None) -> Tensor:
        """The head's loss on scores that the model gave."""
        if self.squash:
            return losses.likelihood_loss(ops.softmax(scores), y, sample_weight=sample_weight)
        head = self.loss_head
        losses.announce(head, self, y)  # whatever was done to the scores, the loss depends on this head
        return _LOSSES[head](scores, y, sample_weight=sample_weight)

    def loss(self, X: Any, y: Any, *, sample_weight: Any = None) -> Tensor:
        """The mean cross-entropy, binary cross-entropy, squared error or Poisson loss, as the head has it."""
        if self.classes is not None and (labels := text_labels(y)) is not None:
            y = encode(labels, self.classes)
        return self.head_loss(self.forward(X), y, sample_weight=sample_weight)

    def predict_proba(self, X: Any) -> Array:
        """The softmax or sigmoid of the scores, (rows, outputs), without dropout."""
        if self.known_head() in REGRESSION:
            raise ValueError(f"A {self.head} head gives no probabilities. Use predict.")
        return infer(self, X, self.dtype, ops.softmax if self.head == "softmax" else ops.sigmoid)

    def predict(self, X: Any) -> Array:
        """Labels, 0 or 1 for each sigmoid output, or values, without dropout. One output gives (rows,)."""
        result = infer(self, X, self.dtype, ops.exp if self.known_head() == "poisson" else identity)
        if self.head not in REGRESSION:
            result = result.argmax(axis=-1) if self.head == "softmax" else (result > 0).astype(np.intp)
        if self.head != "softmax" and result.shape[-1] == 1:
            result = result[..., 0]
        return result if self.classes is None or self.head in REGRESSION else self.classes[result]

    def _members(self) -> Iterable[tuple[Any, Any]]:
        # Numbered as in the Sequential that does the same, so that PyTorch's takes the state as it is.
        places = itertools.count(0, 2 if self.dropout is None else 3)
        return [*zip(places, self.layers, strict=False), *super()._members()]

    def settings(self) -> dict[str, Any]:
        return {
            "sizes": self.sizes,
            "activation": label(self.activation),
            "head": self.head,
            "squash": self.squash,
            "dropout": 0.0 if self.dropout is None else self.dropout.p,
            "dtype": self.dtype.name,
        }
