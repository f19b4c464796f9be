"""`compare_training`: a function that does it all."""

import numpy as np
import pytest

import tinygrad_mlp as tm

rng = np.random.default_rng(0)
X, y = rng.normal(size=(6, 3)), rng.normal(size=(6, 1))


class Net:
    def __init__(self, slope=2):
        self.params, self.slope = {"W": np.full((3, 1), 0.3), "b": np.zeros(1)}, slope

    def predict(self, X):
        self.out = np.tanh(X @ self.params["W"] + self.params["b"])
        return self.out

    def cost(self, X, y):
        return np.sum((self.predict(X) - y) ** 2)

    def step(self, X, y):
        out = self.predict(X)
        loss = np.sum((out - y) ** 2)
        delta = 2 * (out - y) * (1 - out**self.slope)
        grads = {"W": X.T @ delta, "b": delta.sum(axis=0)}
        for key in grads:
            self.params[key] -= 0.1 * grads[key]
        self.predict(X)
        return loss

    def fit(self, X, y, epochs):
        self.predict(X)
        for _ in range(epochs):
            self.step(X, y)


@pytest.mark.parametrize("loss", [None, "self.cost(X, y)"])
@pytest.mark.parametrize(("method", "more"), [("step", {}), ("fit", {"epochs": 10**9})])
def test_every_weight_is_checked_and_put_back(method, more, loss):
    net = Net()
    report = tm.compare_training(getattr(net, method), X, y, loss=loss, lr=0.1, **more)
    assert report and {row.name for row in report.rows} == {"dW", "db"}
    assert np.all(net.params["W"] == 0.3) and not hasattr(net, "out")
    report = tm.compare_training(getattr(Net(slope=3), method), X, y, loss=loss, lr=0.1, **more)
    assert report.verdict == "fail" and report.location.source.startswith("delta =")


def test_weights_that_are_local_and_an_update_that_overwrites():
    def train(X, y):
        W, b = np.full((3, 1), 0.3), np.ones(1)
        for _ in range(100):
            error = X @ W + b - y
            W -= 0.1 * X.T @ error
            b = 0.1 * error.sum(axis=0)

    report = tm.compare_training(train, X, y, loss="np.sum(error**2) / 2", lr=0.1)
    assert report.fix == "b -= 0.1 * error.sum(axis=0)"
    report = tm.compare_training(train, X, y, loss="np.sum(nothing)")
    assert report.verdict == "inconclusive" and "never gives a number" in str(report)


def test_what_is_no_training_function():
    assert "nothing in it updated" in str(report := tm.compare_training(Net().cost, X, y))
    assert report.verdict == "inconclusive"
    with pytest.raises(TypeError, match="needs the source"):
        tm.compare_training(np.tanh, X)
    with pytest.raises(TypeError, match="as text"):
        tm.compare_training(Net().step, X, y, loss=Net().cost)


def test_an_error_in_it_is_raised_and_nothing_is_left_changed():
    def train(W):
        W += 1
        raise KeyError("theirs")

    W = np.zeros(2)
    with pytest.raises(KeyError, match="theirs"):
        tm.compare_training(train, W)
    assert not W.any()
