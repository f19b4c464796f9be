"""Time `compare` against `torch.autograd.gradcheck` in its default mode, on 10,000 parameters."""

import timeit

import numpy as np
import torch

import tinygrad_mlp as tm


def loss(W1, b1, W2, b2, X, Y):
    A1 = 1 / (1 + np.exp(-(X @ W1 + b1)))
    Z2 = A1 @ W2 + b2
    E = np.exp(Z2 - Z2.max(axis=1, keepdims=True))
    return -np.sum(Y * np.log(E / E.sum(axis=1, keepdims=True))) / len(X)


def hand(W1, b1, W2, b2, X, Y, slope=lambda A: A * (1 - A)):
    A1 = 1 / (1 + np.exp(-(X @ W1 + b1)))
    E = np.exp(A1 @ W2 + b2)
    dZ2 = (E / E.sum(axis=1, keepdims=True) - Y) / len(X)
    dZ1 = dZ2 @ W2.T * slope(A1)
    return X.T @ dZ1, dZ1.sum(axis=0), A1.T @ dZ2, dZ2.sum(axis=0)


def main():
    rng = np.random.default_rng(0)
    params = [0.1 * rng.normal(size=shape) for shape in ((100, 90), 90, (90, 10), 10)]
    X, Y = rng.normal(size=(32, 100)), np.eye(10)[rng.integers(10, size=32)]
    tensors, tX, tY = [torch.tensor(p, requires_grad=True) for p in params], torch.tensor(X), torch.tensor(Y)

    def torch_loss(W1, b1, W2, b2):
        return torch.nn.functional.cross_entropy(torch.sigmoid(tX @ W1 + b1) @ W2 + b2, tY)

    def right():
        tm.compare(loss, hand, *params, X, Y).assert_ok()

    def wrong():
        assert tm.compare(loss, lambda *a: hand(*a, lambda A: 1 - A**2), *params, X, Y).cause

    theirs = min(timeit.repeat(lambda: torch.autograd.gradcheck(torch_loss, tensors), number=1, repeat=3))
    print(f"{sum(p.size for p in params):,} parameters, batch {len(X)}\ngradcheck: {theirs * 1e3:.0f} ms")
    for label, run in (("right gradients", right), ("a mistake, with its diagnosis", wrong)):
        ours = min(timeit.repeat(run, number=1, repeat=3))
        print(f"compare, {label}: {ours * 1e3:.1f} ms, {theirs / ours:.0f} times as fast")


if __name__ == "__main__":
    main()
