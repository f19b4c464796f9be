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


def weights(model):
    return np.concatenate(list(model.state_dict().values()), axis=None)


def trained(X=X, y=y, model=None, **settings):
    model = model or mlp()
    fit(model, X, y, **settings)
    return weights(model)
