"""A small problem that the training tests share."""

import functools

import numpy as np

import tinygrad_mlp as tm

X = np.random.default_rng(0).integers(-3, 4, size=(90, 4)).astype(np.float32)
y = X[:, :3].argmax(axis=1)
NAMES = np.array(["ant", "bee", "cat"])

# Tests about `fit` rather than about a back end use the one that starts quickest.
fit = functools.partial(tm.fit, epochs=3, batch_size=16, seed=0, backend="numpy")


def mlp(outputs=3, **settings):
    return tm.MLP([4, 8, outputs], "tanh", **{"seed": 0} | settings)


class Centred(tm.nn.Module):
    """Keeps a running mean, as batch normalisation does, in one of the ways that users write it."""

    def __init__(self, kind):
        self.first, self.last, self.kind = tm.nn.Linear(4, 4, seed=0), tm.nn.Linear(4, 1, seed=1), kind
        self.mean = np.zeros(4, np.float32) if kind == "array" else tm.Tensor(np.zeros(4, np.float32))

    def forward(self, x):
        h = self.first(x)
        if not self.training:
            return self.last(h - self.mean)
        mean = 0.9 * self.mean + 0.1 * h.mean(0).detach()
        if self.kind == "in place":
            self.mean.data = mean
        else:
            self.mean = mean.numpy() if self.kind == "array" else mean
        return self.last(h - h.mean(0))


def weights(model):
    return np.concatenate(list(model.state_dict().values()), axis=None)


def trained(X=X, y=y, model=None, **settings):
    model = model or mlp()
    fit(model, X, y, **settings)
    return weights(model)


class Mixed(tm.nn.Module):
    """Takes numbers and a category's code."""

    def __init__(self):
        self.norm, self.embedding = tm.nn.BatchNorm(4), tm.nn.Embedding(3, 2, seed=0)
        self.last = tm.nn.Linear(6, 3, seed=1)

    def forward(self, numbers, codes):
        return self.last(np.concatenate([self.norm(numbers), self.embedding(codes)], axis=1))
