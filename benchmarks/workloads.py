"""Training workloads, with the data and starting weights that every contender shares."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from benchmarks.worker import Trial

MOMENTUM = 0.9
WEIGHT_DECAY = 0.01


@dataclass(frozen=True)
class Workload:
    """One network and how it is trained.

    `model` is "mlp", "residual" (each inner layer adds `act(linear(layer_norm(h)))` to `h`) or "physics"
    (the output is `u + Σ ∂u/∂x` of an MLP `u`). `loss` is a head's name, or "custom" for a pseudo-Huber loss.
    """

    layers: tuple[int, ...]
    batch: int
    activation: str
    optimizer: str
    loss: str = "softmax"
    model: str = "mlp"
    dtype: str = "float32"
    dropout: float = 0.0
    shuffle: bool = False
    ragged: int = 0  # rows in a last, shorter batch
    batches: int | None = None  # full batches in an epoch; by default fewer for heavier steps

    @property
    def lr(self) -> float:
        """Small enough that no drawn network diverges, however wide it is and however small its batch."""
        if self.optimizer.startswith("adam"):
            return 1e-3
        return min(1e-2, 0.02 * min(self.batch, 10) / sum(self.layers))

    @property
    def flops(self) -> int:
        """Of one step's matrix products. The first layer passes no gradient back."""
        sizes = [n_in * n_out for n_in, n_out in pairwise(self.layers)]
        return 2 * self.batch * (3 * sum(sizes) - sizes[0]) * (2 if self.model == "physics" else 1)

    @property
    def rows(self) -> int:
        return self.batch * (self.batches or int(np.clip(1e10 / self.flops, 8, 100))) + self.ragged

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.rows // self.batch)

    @property
    def tolerance(self) -> float:
        """On an epoch's change of the weights. Adam and ReLU's kink magnify rounding from step to step."""
        return 2e-2 if self.dtype == "float32" else 1e-6

    def epochs_lasting(self, seconds: float) -> int:
        """A job's length, from a fixed guess at a step's cost, so that it is the same for every contender."""
        step = 2.5e-6 * (len(self.layers) - 1) + self.flops / 1e11
        return max(1, round(seconds / step / self.steps_per_epoch))

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        """Normal inputs, and targets from a noisy linear teacher."""
        rng = np.random.default_rng(0)
        n_in, n_out = self.layers[0], self.layers[-1]
        X = rng.standard_normal((self.rows, n_in), self.dtype)
        scores = X @ rng.standard_normal((n_in, n_out), self.dtype) / n_in**0.5
        scores += rng.standard_normal(scores.shape, self.dtype) / 2
        if self.loss == "softmax":
            return X, scores.argmax(axis=1)
        return X, (scores > 0).astype(self.dtype) if self.loss == "sigmoid" else scores

    def minibatches(self, convert: Callable[[np.ndarray], Any] = np.asarray) -> list[tuple[Any, Any]]:
        X, y = self.data()
        cuts = [slice(i, i + self.batch) for i in range(0, self.rows, self.batch)]
        return [(convert(X[cut]), convert(y[cut])) for cut in cuts]

    def weights(self) -> list[np.ndarray]:
        """W1, b1, W2, b2, ..., each W as (n_in, n_out)."""
        rng = np.random.default_rng(1)
        arrays = []
        for n_in, n_out in pairwise(self.layers):
            arrays += [rng.normal(0, n_in**-0.5, (n_in, n_out)), rng.normal(0, 0.1, n_out)]
        return [array.astype(self.dtype) for array in arrays]

    def trial(
        self,
        epochs: int,
        train: Callable[[int], Any],
        reset: Callable[[], Any],
        weights: Callable[[], Iterable[Any]],
    ) -> Trial:
        """Time `train(epochs)` from the starting weights. The answer is what one epoch does to them."""
        start = np.concatenate(self.weights(), axis=None)

        def change() -> np.ndarray:
            train(1)
            return np.concatenate([np.asarray(w) for w in weights()], axis=None) - start

        reset()
        return Trial(lambda: train(epochs), change, reset, epochs * self.steps_per_epoch)

    def __str__(self) -> str:
        words = ["-".join(map(str, self.layers)), f"batch {self.batch}", self.activation, self.optimizer]
        words += [self.loss, self.dtype]
        words += [self.model] * (self.model != "mlp") + ["dropout"] * bool(self.dropout)
        words += ["shuffled"] * self.shuffle + ["ragged"] * bool(self.ragged)
        return ", ".join(words)


STANDARD = {
    "tiny": Workload((3, 4, 2), 8, "sigmoid", "sgd"),
    "digits": Workload((64, 32, 10), 32, "sigmoid", "sgd"),
    "tabular": Workload((30, 100, 2), 200, "relu", "adam"),
    "deep": Workload((20, *[32] * 8, 5), 32, "tanh", "adam"),
    "mnist": Workload((784, 128, 10), 64, "relu", "adam"),
    "wide": Workload((784, 512, 512, 10), 256, "relu", "adam"),
}


def chosen(names: list[str] | None) -> dict[str, Workload]:
    return {name: w for name, w in STANDARD.items() if not names or name in names}
