"""One line of this network's training is wrong. `compare` mends it, and `derive` shows every step."""

import numpy as np

import tinygrad_mlp as tm


def sigmoid(z):
    return 1 / (1 + np.exp(-z))


def sigmoid_prime(z):
    return sigmoid(z) * (1 - sigmoid(z))


def cross_entropy(W1, W2, X, Y):
    Z1 = X @ W1
    A1 = sigmoid(Z1)
    Z2 = A1 @ W2
    P = np.exp(Z2) / np.exp(Z2).sum(axis=1, keepdims=True)
    return -np.sum(Y * np.log(P)) / len(X), (Z1, A1, P)


class Network:
    def __init__(self, rng):
        self.W1, self.W2 = rng.normal(size=(5, 4)), rng.normal(size=(4, 3))

    def cost(self, X, Y):
        loss, (self.Z1, self.A1, self.P) = cross_entropy(self.W1, self.W2, X, Y)
        return loss

    def train(self, X, Y, lr):
        self.cost(X, Y)
        dZ2 = (self.P - Y) / len(X)
        dZ1 = dZ2 @ self.W2.T * sigmoid_prime(self.A1)
        self.W2 -= lr * self.A1.T @ dZ2
        self.W1 -= lr * X.T @ dZ1


rng = np.random.default_rng(0)
net, X, Y = Network(rng), rng.normal(size=(8, 5)), np.eye(3)[rng.integers(3, size=8)]

print(tm.compare(net.cost, net.train, X, Y, lr=0.1))
print("\nThe whole derivation:\n")
print(tm.derive(lambda W1, W2, X, Y: cross_entropy(W1, W2, X, Y)[0], net.W1, net.W2, X, Y, shortcut=True))
