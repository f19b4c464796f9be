"""An object holds the weights, and a method returns the gradients."""

import numpy as np


class Regressor:
    def __init__(self, rng):
        self.W1 = rng.normal(size=(3, 5))
        self.W2 = rng.normal(size=(5, 1))
        self.decay = 0.03

    def sigmoid(self, z):
        return 1 / (1 + np.exp(-z))

    def sigmoid_prime(self, z):
        # backward
        return np.exp(-z) / (1 + np.exp(-z)) ** 2
        # end

    def forward(self, X):
        self.z2 = X.dot(self.W1)
        self.a2 = self.sigmoid(self.z2)
        self.z3 = self.a2.dot(self.W2)
        return self.sigmoid(self.z3)

    def cost(self, X, y):
        penalty = self.decay / 2 * (np.sum(self.W1**2) + np.sum(self.W2**2))
        return float(0.5 * np.sum((y - self.forward(X)) ** 2) / len(X) + penalty)

    def cost_prime(self, X, y):
        guess = self.forward(X)
        # backward
        delta3 = np.multiply(-(y - guess), self.sigmoid_prime(self.z3))
        dJdW2 = np.dot(self.a2.T, delta3) / X.shape[0] + self.decay * self.W2
        delta2 = np.dot(delta3, self.W2.T) * self.sigmoid_prime(self.z2)
        dJdW1 = np.dot(X.T, delta2) / X.shape[0] + self.decay * self.W1
        # end
        return dJdW1, dJdW2


def check(tm, rng):
    net = Regressor(rng)
    return tm.compare(net.cost, net.cost_prime, rng.normal(size=(7, 3)), rng.random((7, 1)))
