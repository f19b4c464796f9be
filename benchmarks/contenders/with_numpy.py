"""NumPy alone: backpropagation written by hand, a step's bare products, and loops against vectorised code."""

from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.worker import Trial
from benchmarks.workloads import Workload

Arrays = list[np.ndarray]

# Each activation, and its slope in terms of its output.
ACTIVATIONS: dict[str, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    "sigmoid": (lambda z: 1 / (1 + np.exp(-z)), lambda a: a * (1 - a)),
    "relu": (lambda z: np.maximum(z, 0), lambda a: a > 0),
    "tanh": (np.tanh, lambda a: 1 - a * a),
}


def training(w: Workload, epochs: int, gradients: Callable[[Arrays, Any, Any], tuple[Any, Arrays]]) -> Trial:
    """SGD or Adam in place, on the `(loss, gradients)` of `gradients(params, X, y)`."""
    batches, params = w.minibatches(), w.weights()
    means, squares = [np.zeros_like(p) for p in params], [np.zeros_like(p) for p in params]
    lr = w.lr

    def reset() -> None:
        for p, m, v, start in zip(params, means, squares, w.weights(), strict=True):
            p[...], m[...], v[...] = start, 0, 0

    def train(epochs: int) -> None:
        for t, (X, y) in enumerate(batches * epochs, start=1):
            _, grads = gradients(params, X, y)
            for p, g, m, v in zip(params, grads, means, squares, strict=True):
                if w.optimizer == "sgd":
                    p -= lr * g
                    continue
                m *= 0.9
                m += 0.1 * g
                v *= 0.999
                v += 0.001 * g * g
                p -= lr / (1 - 0.9**t) * m / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)

    return w.trial(epochs, train, reset, lambda: params)


def by_hand(w: Workload, epochs: int) -> Trial:
    activation, slope = ACTIVATIONS[w.activation]
    rows = np.arange(w.batch)

    def gradients(params: Arrays, X: Any, y: Any) -> tuple[Any, Arrays]:
        inputs = [X]
        for i in range(0, len(params) - 2, 2):
            inputs.append(activation(inputs[-1] @ params[i] + params[i + 1]))
        Z = inputs[-1] @ params[-2] + params[-1]
        dZ = np.exp(Z - Z.max(axis=1, keepdims=True))
        dZ /= dZ.sum(axis=1, keepdims=True)
        loss = -np.log(dZ[rows, y]).mean()
        dZ[rows, y] -= 1
        dZ /= len(X)
        grads: Arrays = []
        for layer in reversed(range(len(inputs))):
            grads[:0] = inputs[layer].T @ dZ, dZ.sum(axis=0)
            if layer:
                dZ = (dZ @ params[2 * layer].T) * slope(inputs[layer])
        return loss, grads

    return training(w, epochs, gradients)


def products(w: Workload) -> Trial:
    """The matrix products of one step and nothing else, into buffers made beforehand."""
    triples = []
    for layer, W in enumerate(w.weights()[::2]):
        A, dZ = (np.ones((w.batch, n), w.dtype) for n in W.shape)
        pairs = [(A, W), (A.T, dZ)] + [(dZ, W.T)] * (layer > 0)
        triples += [(a, b, a @ b) for a, b in pairs]
    return Trial(lambda: [np.dot(*triple) for triple in triples], answer=lambda: 1)


def forward(w: Workload, unit: str) -> Trial:
    """A forward pass that takes one `unit` at a time: a "neuron", an "example" or the "batch"."""
    [(X, _)] = w.minibatches()
    params, (activation, _) = w.weights(), ACTIVATIONS[w.activation]
    layers = [(W.T.copy(), b) for W, b in zip(params[::2], params[1::2], strict=True)]

    def through(a: Any) -> Any:
        for W, b in layers:
            if unit == "neuron":
                a = np.array([activation(w_j @ a + b_j) for w_j, b_j in zip(W, b, strict=True)])
            else:
                a = activation(a @ W.T + b)
        return a

    return Trial(lambda: through(X) if unit == "batch" else np.array([through(x) for x in X]))
