"""tinygrad_mlp, through its public names only."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

import tinygrad_mlp as tm
from benchmarks import functions, models
from benchmarks.worker import Trial
from benchmarks.workloads import MOMENTUM, WEIGHT_DECAY, Workload

OPTIMIZERS = {
    "sgd": tm.optim.SGD,
    "momentum": partial(tm.optim.SGD, momentum=MOMENTUM),
    "nesterov": partial(tm.optim.SGD, momentum=MOMENTUM, nesterov=True),
    "adam": tm.optim.Adam,
    "adamw": partial(tm.optim.AdamW, weight_decay=WEIGHT_DECAY),
}
LOSSES = {
    "softmax": tm.nn.cross_entropy,
    "sigmoid": tm.nn.binary_cross_entropy,
    "linear": tm.nn.mse,
    "custom": lambda z, y: tm.mean(tm.sqrt(1 + (z - y) ** 2) - 1),
}


class Residual(tm.nn.Module):
    def __init__(self, w: Workload) -> None:
        self.layers = [tm.nn.Linear(*sizes, dtype=w.dtype) for sizes in pairwise(w.layers)]
        self.norms = [tm.nn.LayerNorm(n, dtype=w.dtype) for n in w.layers[2:-1]]
        self.activation = tm.nn.ACTIVATIONS[w.activation]

    def forward(self, X: Any) -> Any:
        h = self.activation(self.layers[0](X))
        for norm, layer in zip(self.norms, self.layers[1:-1], strict=True):
            h = h + self.activation(layer(norm(h)))
        return self.layers[-1](h)


class Physics(tm.nn.Module):
    def __init__(self, w: Workload) -> None:
        self.u = _mlp(w)

    def forward(self, X: Any) -> Any:
        u, pull = tm.vjp(self.u, X)
        return u + pull(np.ones(u.shape, u.dtype))[0].sum(axis=1, keepdims=True)


def _mlp(w: Workload) -> Any:
    head = "linear" if w.loss == "custom" else w.loss
    return tm.MLP(w.layers, w.activation, head, dropout=w.dropout, dtype=w.dtype, seed=0)


def _training(w: Workload, epochs: int, trainer: Callable[[Any, Any], Callable[[int], Any]]) -> Trial:
    model = {"mlp": _mlp, "residual": Residual, "physics": Physics}[w.model](w)
    params = model.parameters()[: 2 * len(w.layers) - 2]
    for p, start in zip(params, w.weights(), strict=True):
        p.data[...] = start.T
    optimizer = OPTIMIZERS[w.optimizer](model.parameters(), lr=w.lr)
    model_state, optimizer_state = model.state_dict(), optimizer.state_dict()

    def reset() -> None:
        model.load_state_dict(model_state)
        optimizer.load_state_dict(optimizer_state)

    return w.trial(epochs, trainer(model, optimizer), reset, lambda: [p.numpy().T for p in params])


def fit(w: Workload, epochs: int) -> Trial:
    X, y = w.data()
    loss = LOSSES[w.loss] if w.model != "mlp" or w.loss == "custom" else None
    settings = {"batch_size": w.batch, "loss": loss, "shuffle": w.shuffle, "backend": "native"}

    def trainer(model: Any, optimizer: Any) -> Callable[[int], Any]:
        return lambda epochs: tm.fit(
            model, X, y, epochs=epochs, optimizer=optimizer, progress=False, **settings
        )

    return _training(w, epochs, trainer)


def loop(w: Workload, epochs: int, backend: str | None = None) -> Trial:
    """A step called from a Python loop: compiled by `backend`, or eager without one."""
    batches, criterion = w.minibatches(), LOSSES[w.loss]

    def trainer(model: Any, optimizer: Any) -> Callable[[int], Any]:
        def eager_step(X: Any, y: Any) -> Any:
            optimizer.zero_grad()
            loss = criterion(model(X), y)
            loss.backward()
            optimizer.step()
            return loss

        step = tm.jit(eager_step, backend=backend) if backend else eager_step

        def train(epochs: int) -> None:
            for X, y in batches * epochs:
                step(X, y)

        return train

    return _training(w, epochs, trainer)


def derivative(transform: str, function: str, n: int, compiled: bool) -> Trial:
    f, args = functions.problem(np, transform, function, n)
    derived = partial(tm.hvp, f) if transform == "hvp" else getattr(tm, transform)(f)
    return Trial(partial(tm.jit(derived, backend="native") if compiled else derived, *args))


def program(name: str, seed: int, large: bool) -> Trial:
    lower = partial(tm.solve_triangular, lower=True)
    (f, args), _ = models.problem(
        models.Library(np, tm.grad, tm.vmap, tm.scan, tm.softmax, lower), name, seed, large
    )
    call = partial(tm.jit(f, backend="native"), *args)
    return Trial(call, lambda: models.joined(call()))


def scipy_gradient(n: int) -> Trial:
    from benchmarks.minimizing import replay  # SciPy stays out of the memory figures

    return replay(tm.jit(tm.value_and_grad(functions.rosenbrock(np, n)), backend="native"), n)


def chain(n_ops: int, size: int) -> Trial:
    f, x = functions.chain(tm, n_ops), tm.Tensor(functions.point(size), requires_grad=True)

    def gradient() -> Any:
        x.grad = None
        f(x).backward()
        return x.grad

    return Trial(gradient, steps=n_ops)


def compiled_chain(n_ops: int, size: int) -> Trial:
    return Trial(partial(tm.jit(functions.chain(tm, n_ops)), functions.point(size)))


def compare(w: Workload, mistaken: bool) -> Trial:
    [(X, y)] = w.minibatches()

    def loss(W1: Any, b1: Any, W2: Any, b2: Any) -> Any:
        return tm.nn.cross_entropy(tm.sigmoid(X @ W1 + b1) @ W2 + b2, y)

    def hand(W1: Any, b1: Any, W2: Any, b2: Any) -> Any:
        A1 = 1 / (1 + np.exp(-(X @ W1 + b1)))
        E = np.exp(A1 @ W2 + b2)
        dZ2 = (E / E.sum(axis=1, keepdims=True) - np.eye(len(b2))[y]) / len(X)
        dZ1 = dZ2 @ W2.T * (1 - A1**2 if mistaken else A1 * (1 - A1))
        return X.T @ dZ1, dZ1.sum(axis=0), A1.T @ dZ2, dZ2.sum(axis=0)

    def is_judged_rightly() -> bool:
        report = tm.compare(loss, hand, *params)
        return report.cause.kind == "activation" if mistaken else report.verdict == "pass"

    params = w.weights()
    return Trial(is_judged_rightly)
