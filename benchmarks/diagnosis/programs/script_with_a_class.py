"""A script whose loop is in a method, takes one example at a time, and measures the loss after the update."""

import numpy as np


class Model:
    def __init__(self):
        rng = np.random.default_rng(0)
        self.V, self.c = rng.normal(size=(5, 3)), rng.normal(size=5)
        self.u = rng.normal(size=5)

    def predict(self, x):
        self.z = self.V @ x + self.c
        self.h = np.where(self.z > 0, self.z, 0.1 * self.z)
        return self.u @ self.h

    def backward(self, x, miss, lr):
        # backward
        dz = 2 * miss * self.u * np.where(self.z > 0, 1, 0.1)
        self.u -= lr * 2 * miss * self.h
        self.V -= lr * np.outer(dz, x)
        self.c -= lr * dz
        # end

    def fit(self, X, y):
        losses = []
        for _ in range(100):
            for x, target in zip(X, y, strict=True):
                self.backward(x, self.predict(x) - target, 0.01)
                losses.append((self.predict(x) - target) ** 2)
        return losses


if __name__ == "__main__":
    data = np.random.default_rng(1).normal(size=(20, 3))
    print(Model().fit(data, np.sin(data).sum(axis=1))[-1])
