"""Train with each example's gradient clipped by itself, as differentially private SGD begins by doing."""

import numpy as np

import tinygrad_mlp as tm

LIMIT = 1.0
rng = np.random.default_rng(0)
X = rng.normal(size=(256, 2))
y = (X[:, 0] * X[:, 1] > 0).astype(int)

model = tm.MLP([2, 32, 2], "tanh", seed=0)
optimizer = tm.optim.Adam(model.parameters(), lr=0.02)
of_each_example = tm.vmap(tm.grad(lambda m, x, label: m.loss(x, label)), in_axes=(None, 0, 0))


def clipped(X, y):
    grads = of_each_example(model, X, y)
    norms = np.sqrt(sum(np.sum(g.reshape(len(X), -1) ** 2, axis=1) for g in grads.values()))
    shares = LIMIT / np.maximum(norms, LIMIT) / len(X)
    return {name: np.tensordot(shares, g, 1) for name, g in grads.items()}


@tm.jit
def step(X, y):
    grads = clipped(X, y)
    for name, parameter in model.named_parameters():
        parameter.grad = grads[name]
    optimizer.step()


step.repeat(300, X, y)
accuracy = np.mean(model.predict(X) == y)
print(f"accuracy {accuracy:.1%}")
