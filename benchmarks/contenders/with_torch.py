"""PyTorch, with its fused optimisers."""

from itertools import pairwise
from typing import Any

import torch
from torch import nn

from benchmarks import functions
from benchmarks.worker import Trial
from benchmarks.workloads import Workload

ACTIVATIONS = {"sigmoid": nn.Sigmoid, "relu": nn.ReLU, "tanh": nn.Tanh}


def eager(w: Workload, epochs: int, threads: int | None = None, compiled: bool = False) -> Trial:
    if threads:
        torch.set_num_threads(threads)
    parts = [part for n in pairwise(w.layers) for part in (nn.Linear(*n), ACTIVATIONS[w.activation]())]
    model = nn.Sequential(*parts[:-1])
    optimizer_type = torch.optim.SGD if w.optimizer == "sgd" else torch.optim.Adam
    optimizer = optimizer_type(model.parameters(), lr=w.lr, fused=True)
    batches = w.minibatches(torch.from_numpy)

    def plain_loss(X: Any, y: Any) -> Any:
        return nn.functional.cross_entropy(model(X), y)

    loss = (
        torch.compile(plain_loss, dynamic=False, options={"compile_threads": 1}) if compiled else plain_loss
    )

    def reset() -> None:
        optimizer.state.clear()
        for p, start in zip(model.parameters(), w.weights(), strict=True):
            p.data.copy_(torch.from_numpy(start.T))

    def train(epochs: int) -> None:
        for X, y in batches * epochs:
            optimizer.zero_grad()
            loss(X, y).backward()
            optimizer.step()

    return w.trial(epochs, train, reset, lambda: [p.detach().numpy().T for p in model.parameters()])


def chain(n_ops: int, size: int) -> Trial:
    f = functions.chain(torch, n_ops)
    x = torch.tensor(functions.point(size), requires_grad=True)

    def gradient() -> Any:
        x.grad = None
        f(x).backward()
        return x.grad.numpy()

    return Trial(gradient, steps=n_ops)


def gradcheck(w: Workload) -> Trial:
    [(X, y)] = w.minibatches(torch.from_numpy)
    params = [torch.tensor(p, requires_grad=True) for p in w.weights()]
    activation = getattr(torch, w.activation)

    def loss(W1: Any, b1: Any, W2: Any, b2: Any) -> Any:
        return nn.functional.cross_entropy(activation(X @ W1 + b1) @ W2 + b2, y)

    return Trial(lambda: torch.autograd.gradcheck(loss, params))
