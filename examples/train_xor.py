import numpy as np

rng = np.random.default_rng(0)
X, y = np.array([[0, 0], [0, 1], [1, 0], [1, 1]]), np.array([[0], [1], [1], [0]])
W1, W2 = rng.normal(size=(2, 8)), rng.normal(size=(8, 1))

for _ in range(1000):
    hidden = np.tanh(X @ W1)
    out = hidden @ W2
    loss = np.mean((out - y) ** 2)
    dout = 2 * (out - y) / len(X)
    dhidden = dout @ W2.T * (1 - hidden)
    W2 -= 0.1 * hidden.T @ dout
    W1 -= 0.1 * X.T @ dhidden
