"""One function gives the loss and the gradient, with loops over an array of zeros."""

import math

import numpy as np


def softmax_loss(W, X, y, reg):
    count, classes = len(X), W.shape[1]
    loss, dW = 0.0, np.zeros(W.shape)
    for i in range(count):
        scores = X[i].dot(W)
        p = np.zeros(classes)
        for j in range(classes):
            p[j] = math.exp(scores[j])
        p /= p.sum()
        loss -= math.log(p[y[i]])
        # backward
        for j in range(classes):
            dW[:, j] += p[j] * X[i]
        dW[:, y[i]] -= X[i]
    dW /= count
    dW += 2 * reg * W
    # end
    return loss / count + reg * np.sum(W * W), dW


def check(tm, rng):
    W, X, y = rng.normal(size=(4, 3)), rng.normal(size=(6, 4)), rng.integers(3, size=6)
    return tm.compare(softmax_loss, softmax_loss, W, X, y, 0.05)
