"""A function that returns the new weights."""

import numpy as np


def cross_entropy(w, b, features, labels):
    p = 1 / (1 + np.exp(-(features @ w + b)))
    return -np.mean(labels * np.log(p) + (1 - labels) * np.log(1 - p))


def descend(w, b, features, labels, alpha):
    p = 1 / (1 + np.exp(-(features @ w + b)))
    # backward
    residual = p - labels
    w = w - alpha * (features.T @ residual) / len(labels)
    b = b - alpha * np.mean(residual)
    # end
    return w, b


def check(tm, rng):
    data = rng.normal(size=(9, 4)), rng.integers(2, size=9)
    return tm.compare(cross_entropy, descend, rng.normal(size=4), 0.0, *data, lr=0.2)
