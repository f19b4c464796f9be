import numpy as np


def backprop(W, b, X, y):
    out = np.tanh(X @ W + b)
    loss = np.mean((out - y) ** 2)
    delta = 2 * (out - y) * out * (1 - out) / y.size
    return loss, {"dW": X.T @ delta, "db": delta.sum(axis=0)}
