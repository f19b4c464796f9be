"""The whole job on the UCI handwritten digits: the tape, hand against auto, and training in native code.

The data are by E. Alpaydin and C. Kaynak (UCI Machine Learning Repository), as scikit-learn ships them.
"""

import time

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import tinygrad_mlp as tm

pixels, labels = load_digits(return_X_y=True)
X, X_test, y, y_test = train_test_split(pixels / 16, labels, test_size=0.25, stratify=labels, random_state=0)

print("1. The tape of a 64-32-10 network with sigmoids, a softmax and a log, on 8 digits\n")
textbook = tm.MLP([64, 32, 10], squash=True, dtype="float64", seed=0)
print(tm.tape(textbook.loss(X[:8], y[:8])))

print("\n2. The hand-derived gradients against the tape's\n")
report = tm.compare_mlp(textbook, X[:8], y[:8])
print(report)
report.assert_ok()

print("\n3. The softmax Jacobian at the scores (1, 2, 0.5)\n")
scores = np.array([1.0, 2.0, 0.5])
by_hand = tm.hand.softmax_jacobian(tm.hand.softmax(scores))
by_tape = tm.jacobian(tm.softmax)(scores)
print(f"by hand, diag(P) - P P^T\n{by_hand}\nby tape\n{by_tape}")
print(f"largest difference: {np.abs(by_hand - by_tape).max():.0e}")

print(f"\n4. Training on {len(X)} digits, compiled to native code\n")
model = tm.MLP([64, 32, 10], seed=0)
optimizer = tm.optim.Adam(model.parameters(), lr=0.01)
start = time.perf_counter()
history = tm.fit(model, X, y, epochs=100, batch_size=32, optimizer=optimizer, seed=0, backend="native")
seconds = time.perf_counter() - start
print(f"loss: {history.loss[0]:.3f} in the first epoch, {history.loss[-1]:.3f} in the last")
print(f"test accuracy: {np.mean(model.predict(X_test) == y_test):.1%} on {len(X_test)} held-out digits")
print(f"time: {seconds:.2f} s for {len(history.loss)} epochs, compiling included")
