"""Weights that are updated before the backprop has finished with them."""

import numpy as np
import pytest

import tinygrad_mlp as tm
from tests.check.test_slips import X, Y, loaded, mended

LAYERS = """\
import numpy as np

class Layer:
    def __init__(self, W):
        self.W = W

    def forward(self, x):
        self.x, self.out = x, np.tanh(x @ self.W)
        return self.out

    def passed_back(self, delta):
        return delta @ self.W.T

    def learn(self, delta, lr):
        self.W -= lr * self.x.T @ delta

class Net:
    def __init__(self, rng):
        self.layers = [Layer(W) for W in rng.normal(size=(3, 4, 4))]

    def cost(self, X, Y):
        for layer in self.layers:
            X = layer.forward(X)
        self.result = X
        return np.sum((X - Y) ** 2) / 2

    def train(self, X, Y, lr):
        error = self.result - Y
        for layer in self.layers[::-1]:
            delta = error * (1 - layer.out ** 2)
            error = layer.passed_back(delta)
            layer.learn(delta, lr)
"""
BACK, LEARN = "            error = layer.passed_back(delta)\n", "            layer.learn(delta, lr)\n"
CALLED_EARLY = LAYERS.replace(BACK + LEARN, LEARN + BACK)
NO_COPY = LAYERS.replace(
    BACK + LEARN, f"            before = layer.W\n{LEARN}            error = delta @ before.T\n"
)


def checked(source, folder):
    net = loaded(source, folder)["Net"](np.random.default_rng(1))
    return tm.compare(net.cost, net.train, X, Y, lr=0.1)


@pytest.mark.parametrize(
    ("source", "place"), [(CALLED_EARLY, "layer.learn(delta, lr)"), (NO_COPY, "before = layer.W")]
)
def test_an_update_in_another_function(source, place, tmp_path):
    assert checked(LAYERS, tmp_path)
    report = checked(source, tmp_path)
    assert len(report.mistakes) == 1 and report.location.source.startswith(place), report
    assert report.cause.kind == "wrong-operand" and checked(mended(source, report), tmp_path)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [("(1 - layer.out ** 2)", "(1 - layer.out)"), ("passed_back(delta)", "passed_back(error)")],
)
def test_an_early_update_hides_no_second_mistake(right, wrong, tmp_path):
    report = checked(source := CALLED_EARLY.replace(right, wrong), tmp_path)
    assert len(report.mistakes) == 2 and right in mended(source, report), report
    assert checked(mended(source, report), tmp_path)


def test_an_update_in_place_of_weights_that_are_then_handed_on(tmp_path):
    source = """\
import numpy as np

class Net:
    def __init__(self, rng):
        self.Ws = list(rng.normal(size=(2, 4, 4)))

    def cost(self, X, Y):
        self.inputs = [X, X @ self.Ws[0]]
        return np.sum((self.inputs[1] @ self.Ws[1] - Y) ** 2) / 2

    def train(self, X, Y, lr):
        delta, new = self.inputs[1] @ self.Ws[1] - Y, []
        for i in (1, 0):
            W = self.Ws[i]
            if i == 0:
                delta = delta @ self.Ws[1].T
            W -= lr * self.inputs[i].T @ delta
            new.insert(0, W)
        self.Ws = new
"""
    assert checked(source, tmp_path).fix == "W = W - lr * self.inputs[i].T @ delta"
