"""A script, whose loss is only computed now and then."""

import numpy as np

np.random.seed(3)
X = np.random.randn(12, 2)
y = (X[:, 0] * X[:, 1] > 0).astype(int)
W1, b1 = 0.5 * np.random.randn(2, 8), np.zeros((1, 8))
W2, b2 = 0.5 * np.random.randn(8, 2), np.zeros((1, 2))
step_size, reg, examples = 0.5, 0.01, len(X)

for i in range(2000):
    hidden = np.maximum(0, X.dot(W1) + b1)
    scores = hidden.dot(W2) + b2
    exp_scores = np.exp(scores)
    probs = exp_scores / np.sum(exp_scores, axis=1, keepdims=True)
    if i % 500 == 0:
        data_loss = -np.sum(np.log(probs[range(examples), y])) / examples
        loss = data_loss + 0.5 * reg * (np.sum(W1 * W1) + np.sum(W2 * W2))
        print(f"{i}: {loss:.4f}")
    # backward
    dscores = probs
    dscores[range(examples), y] -= 1
    dscores /= examples
    dW2 = hidden.T.dot(dscores) + reg * W2
    db2 = np.sum(dscores, axis=0, keepdims=True)
    dhidden = dscores.dot(W2.T)
    dhidden[hidden <= 0] = 0
    dW1 = X.T.dot(dhidden) + reg * W1
    db1 = np.sum(dhidden, axis=0, keepdims=True)
    W1 += -step_size * dW1
    b1 += -step_size * db1
    W2 += -step_size * dW2
    b2 += -step_size * db2
    # end
