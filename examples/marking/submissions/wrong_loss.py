import numpy as np


def backprop(W, b, X, y):
    out = np.tanh(X @ W + b)
    loss = np.sum((out - y) ** 2)
    delta = 2 * (out - y) * (1 - out**2) / y.size
    return loss, {"dW": X.T @ delta, "db": delta.sum(axis=0)}
