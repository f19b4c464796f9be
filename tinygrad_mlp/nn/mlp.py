"""The multi-layer perceptron."""

import itertools
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_mlp.autograd import ops
from tinygrad_mlp.autograd.core.runner import mode
from tinygrad_mlp.autograd.core.tensor import Tensor
from tinygrad_mlp.nn import losses
from tinygrad_mlp.nn.activations import RECTIFIERS, Activation, identity, label, name_of, resolve
from tinygrad_mlp.nn.columns import by_name
from tinygrad_mlp.nn.inference import infer
from tinygrad_mlp.nn.inputs import Array, numeric
from tinygrad_mlp.nn.labels import are_numbers, encode, text_labels
from tinygrad_mlp.nn.layers import Dropout, Linear
from tinygrad_mlp.nn.module import Module, target_columns_of, whole_number
from tinygrad_mlp.nn.serving import Predictor
from tinygrad_mlp.nn.slots import slots_of

_LOSSES = {
    "softmax": losses.cross_entropy,
    "sigmoid": losses.binary_cross_entropy,
    "linear": losses.mse,
    "poisson": losses.poisson,
}
REGRESSION = ("linear", "poisson")


def class_probabilities(scores: Tensor) -> Tensor:
    return ops.softmax_op(scores, axis=(scores.ndim - 1,))


def best_class(scores: Tensor) -> Any:
    return ops.argmax(scores, -1)


def yes_or_no(scores: Tensor) -> Any:
    return ops.astype(scores > 0, np.intp)


_DECISIONS: dict[str, Activation] = {
    "softmax": best_class,
    "sigmoid": yes_or_no,
    "linear": identity,
    "poisson": ops.exp,
}


def usual_head(outputs: int) -> str:
    return "sigmoid" if outputs == 1 else "softmax"


class MLP(Module):
    """`Z[l] = A[l-1] W[l]ᵀ + b[l]` and `A[l] = activation(Z[l])`, from `A[0] = X` with examples as rows.

    `sizes` runs from the features to the outputs. Calling the model gives the scores, the last `Z`.
    `head` says what they mean: "softmax" (classes), "sigmoid" (yes or no, for each output), "linear"
    (regression) or "poisson" (logarithms of mean counts). Left out, it is settled by training: `loss`
    takes it as sigmoid for one output and softmax for several, and a built-in loss in `fit` brings its own.
    With `squash`, the last layer has a sigmoid too, and the loss is `-log Σ y P`.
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
        sizes = [whole_number(size, "Each of sizes") for size in sizes]
        self.head = head or usual_head(sizes[-1])
        self._head_given = self._head_settled = head is not None or bool(squash)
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
        self._loaded = False
        self._predictor = Predictor()
        self._start: int | None = self._fingerprint()

    @property
    def head(self) -> str:
        return self._head

    @head.setter
    def head(self, head: str) -> None:
        if head not in _LOSSES:
            raise ValueError(f"head must be one of {list(_LOSSES)}, not {head!r}.")
        self._head, self._head_given, self._head_settled = head, True, True

    def _settle_head(self, head: str | None) -> None:
        """Training says what the outputs mean, or with None that it cannot tell. A given head stays."""
        if not self._head_given:
            self._head, self._head_settled = head or self._head, head is not None
            if origin := self._cache().get("origin"):
                origin._settle_head(head)

    def with_parameters(self, values: Mapping[str, Tensor]) -> Self:
        twin = super().with_parameters(values)
        twin._cache()["origin"] = self  # whose head its `loss` settles too
        return twin

    def _known_head(self) -> str:
        if not (self._head_settled or self._is_new()):  # random weights have no meaning to get wrong
            raise ValueError(
                "This MLP was made without head= and has not been trained by model.loss or by fit with a "
                "built-in loss, so its outputs may be values or scores. Make it with head='linear' for "
                "values, or 'sigmoid' or 'softmax' for scores, or set model.head now. "
                "model(X) gives the outputs as they are."
            )
        return self._head

    def _is_new(self) -> bool:
        """Whether the weights are still the random ones that it was made with."""
        return self._start is not None and self._start == self._fingerprint()

    def _fingerprint(self) -> int:
        values = (slot.item._value for slot in slots_of(self) if slot.is_parameter)
        return hash(tuple(zlib.crc32(np.ascontiguousarray(x).data) for x in values))

    @property
    def sizes(self) -> list[int]:
        linears = list(self.find(Linear).values()) if set(map(type, self.layers)) != {Linear} else self.layers
        return [linears[0].weight.shape[1], *(layer.weight.shape[0] for layer in linears)]

    @property
    def dtype(self) -> np.dtype[Any]:
        first = self.layers[0]
        return first.weight.dtype if isinstance(first, Linear) else self.parameters()[0].dtype

    @property
    def _takes_sparse(self) -> bool:
        return type(self.layers[0]) is Linear and self.layers[0]._input_scale is None

    def _labels(self) -> Array | None:
        return None if self.classes is None else np.asarray(self.classes)

    def _features(self, X: Any) -> Any:
        return X if self.columns is None else self._matched((X,))[0]

    def _targets(self, y: Any, scores_shape: tuple[int, ...]) -> Any:
        """`y` as the losses take it: columns in the order of training, and each label as its position."""
        y, classes = by_name(y, target_columns_of(self), "y", "target_columns"), self._labels()
        if classes is None or self._head in REGRESSION:
            return y
        if (labels := text_labels(y)) is not None:
            return encode(labels, classes)
        y = y if isinstance(y, Tensor) else numeric(y, "y")
        are_labels = self._head == "sigmoid" or y.shape != scores_shape
        return encode(y, classes) if are_labels and are_numbers(classes) else y

    def layer_outputs(self, X: Any) -> Iterator[tuple[Tensor, Tensor]]:
        """`(Z, A)` of each layer, before dropout. The last `A` is its `Z` itself, unless squashed."""
        A = X if self.columns is None else self._features(X)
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
        if self.classes is not None or self.target_columns is not None:
            y = self._targets(y, scores.shape)
        return self._position_loss(scores, y, sample_weight)

    def _position_loss(self, scores: Tensor, y: Any, sample_weight: Any = None) -> Tensor:
        if self.squash:
            return losses.likelihood_loss(ops.softmax(scores), y, sample_weight=sample_weight)
        loss = _LOSSES[self._head](scores, y, sample_weight=sample_weight)
        if not self._head_settled:
            mode.runner.aside(lambda: self._settle_head(self._head))
        return loss

    def loss(self, X: Any, y: Any, *, sample_weight: Any = None) -> Tensor:
        """The mean cross-entropy, binary cross-entropy, squared error or Poisson loss, as the head has it."""
        scores = self.forward(X if self.columns is None else self._features(X))
        return self.head_loss(scores, y, sample_weight=sample_weight)

    def predict_proba(self, X: Any) -> Array:
        """The softmax or sigmoid of the scores, (rows, outputs), without dropout."""
        head = self._head if self._head_settled else self._known_head()
        if head in REGRESSION:
            raise ValueError(f"A {head} head gives no probabilities. Use predict.")
        X = X if self.columns is None else self._features(X)
        return infer(self, X, class_probabilities if head == "softmax" else ops.sigmoid)

    def predict(self, X: Any) -> Array:
        """Labels, 0 or 1 for each sigmoid output, or values, without dropout. One output gives (rows,)."""
        head = self._head if self._head_settled else self._known_head()
        result = infer(self, X if self.columns is None else self._features(X), _DECISIONS[head])
        if head != "softmax" and result.shape[-1] == 1:
            result = result[..., 0]
        if self.classes is None or head in REGRESSION:
            return result[()] if head == "softmax" else result
        classes = np.asarray(self.classes)
        if isinstance(result, Tensor) and classes.dtype.kind in "fiub":  # as it is inside `jit`
            return Tensor(classes)[result].numpy()
        return classes[result]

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
