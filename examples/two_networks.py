"""Two networks, each trained by the hand-derived formulas and by the tape. Examples are columns."""

import numpy as np

import tinygrad_mlp as tm

rng = np.random.default_rng(0)
X = rng.normal(size=(3, 60))


def sigmoid_layers(params):
    A = X
    for l in range(1, len(params) // 2 + 1):
        A = tm.sigmoid(params[f"W{l}"] @ A + params[f"b{l}"])
    return A


def binary_loss(params, Y):
    """One sigmoid output, with binary cross-entropy."""
    A = sigmoid_layers(params)
    return -(Y * tm.log(A) + (1 - Y) * tm.log(1 - A)).mean()


def softmax_loss(params, Y):
    """A sigmoid on every layer, then a softmax, and J = -log Σ y P."""
    P = tm.softmax(sigmoid_layers(params), axis=0)
    return -tm.log((Y * P).sum(axis=0)).mean()


def train_both_ways(sizes, loss, Y, **head):
    start = {}
    for l in range(1, len(sizes)):
        start[f"W{l}"], start[f"b{l}"] = rng.normal(size=(sizes[l], sizes[l - 1])), np.zeros((sizes[l], 1))
    by_hand = by_tape = start
    for _ in range(300):
        cache = tm.hand.forward(by_hand, X, **head)
        by_hand = tm.hand.update(by_hand, tm.hand.backward(by_hand, cache, Y), lr=1.0)
        grads = tm.grad(loss)(by_tape, Y)
        by_tape = {name: by_tape[name] - grads[name] for name in by_tape}
    gap = max(np.abs(by_hand[name] - by_tape[name]).max() for name in start)
    before, after = loss(start, Y).item(), loss(by_tape, Y).item()
    print(f"{sizes}: loss {before:.3f} -> {after:.3f}; the two sets of weights differ by {gap:.0e}")


train_both_ways([3, 4, 1], binary_loss, (X[:1] > X[1:2]).astype(float), head="sigmoid")
train_both_ways([3, 5, 4, 3], softmax_loss, np.eye(3)[:, X.argmax(axis=0)], head="softmax", squash=True)
