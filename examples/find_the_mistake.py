"""One line of this backprop is wrong. `compare` names it, and `derive` shows the whole derivation."""

import numpy as np

import tinygrad_mlp as tm


def sigmoid(z):
    return 1 / (1 + np.exp(-z))


def sigmoid_prime(z):
    return sigmoid(z) * (1 - sigmoid(z))


def forward(W1, b1, W2, b2, X, Y):
    Z1 = W1 @ X + b1
    A1 = sigmoid(Z1)
    Z2 = W2 @ A1 + b2
    P = np.exp(Z2) / np.exp(Z2).sum(axis=0)
    return -np.sum(Y * np.log(P)) / X.shape[1], {"Z1": Z1, "A1": A1, "Z2": Z2, "P": P}


def backward(W1, b1, W2, b2, X, Y):
    _, cache = forward(W1, b1, W2, b2, X, Y)
    dZ2 = (cache["P"] - Y) / X.shape[1]
    dW2 = dZ2 @ cache["A1"].T
    dA1 = W2.T @ dZ2
    dZ1 = dA1 * sigmoid_prime(cache["A1"])
    dW1 = dZ1 @ X.T
    db1 = dZ1.sum(axis=1, keepdims=True)
    return {"dZ2": dZ2, "dW2": dW2, "dA1": dA1, "dZ1": dZ1, "dW1": dW1, "db1": db1}


rng = np.random.default_rng(0)
W1, b1, W2, b2, X = (rng.normal(size=shape) for shape in [(4, 5), (4, 1), (3, 4), (3, 1), (5, 8)])
Y = np.eye(3)[:, rng.integers(3, size=8)]

print(tm.compare(forward, backward, W1, b1, W2, b2, X, Y))
print("\nThe whole derivation:\n")
print(tm.derive(forward, W1, b1, W2, b2, X, Y))
