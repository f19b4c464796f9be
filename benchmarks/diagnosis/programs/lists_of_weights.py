"""Weights in lists, a loop over the layers, and an update by rebinding."""

import numpy as np


def tanh_prime(a):
    # backward
    return 1.0 - a**2
    # end


class Perceptron:
    def __init__(self, sizes, rng):
        self.weights = [rng.normal(size=shape) / 2 for shape in zip(sizes[1:], sizes, strict=False)]
        self.biases = [np.zeros((n, 1)) for n in sizes[1:]]

    def activations(self, X):
        found = [X]
        for w, b in zip(self.weights, self.biases, strict=True):
            found.append(np.tanh(w @ found[-1] + b))
        return found

    def error(self, X, Y):
        return np.sum((self.activations(X)[-1] - Y) ** 2) / (2 * X.shape[1])

    def learn(self, X, Y, eta):
        a, n = self.activations(X), X.shape[1]
        nabla_w, nabla_b = [], []
        # backward
        delta = (a[-1] - Y) * tanh_prime(a[-1])
        for l in range(len(self.weights) - 1, -1, -1):
            nabla_w.insert(0, delta @ a[l].T)
            nabla_b.insert(0, np.sum(delta, axis=1, keepdims=True))
            delta = (self.weights[l].T @ delta) * tanh_prime(a[l])
        self.weights = [w - eta / n * g for w, g in zip(self.weights, nabla_w, strict=True)]
        self.biases = [b - eta / n * g for b, g in zip(self.biases, nabla_b, strict=True)]
        # end


def check(tm, rng):
    net = Perceptron([3, 4, 4, 2], rng)
    return tm.compare(net.error, net.learn, rng.normal(size=(3, 6)), rng.normal(size=(2, 6)), lr=0.05)
