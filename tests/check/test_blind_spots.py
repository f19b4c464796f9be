"""Wrong training code whose first step, or what there is of it, lies along the gradient."""

import numpy as np
import pytest

import tinygrad_mlp as tm
from tests.check.test_slips import loaded, mended

rng = np.random.default_rng(0)
X, Y = rng.normal(size=(5, 2)), np.array([1.0, 0, 0, 1, 1])
ONE_AT_A_TIME = """\
import numpy as np

def train(X, Y):
    W1, w2 = np.array([[0.3, -0.8, 0.5], [0.9, 0.1, -0.4]]), np.array([0.7, -0.2, 0.6])
    b, dW1, dw2 = np.zeros(3), 0, 0
    for x, y in zip(X, Y):
        h = np.tanh(x @ W1 + b)
        out = 1 / (1 + np.exp(-h @ w2))
        loss = (out - y) ** 2
        delta = (out - y) * out * (1 - out)
        back = delta * w2 * (1 - h**2)
        dw2 = delta * h
        dW1 = np.outer(x, back)
        w2 -= 0.5 * dw2
        W1 -= 0.5 * dW1
        b -= 0.5 * back
"""
SUMMING = """\
import numpy as np

def train(X, Y):
    w, dw = np.array([0.3, -0.8]), np.zeros(2)
    for epoch in range(3):
        loss = 0
        for x, y in zip(X, Y):
            loss += (x @ w - y) ** 2
            dw += 2 * (x @ w - y) * x
        w -= 0.1 * dw
        dw[:] = 0
"""


@pytest.fixture
def check(tmp_path):
    return lambda source, **more: tm.compare_training(loaded(source, tmp_path)["train"], X, Y, **more)


def test_a_factor_of_all_gradients_has_to_be_the_same_at_other_weights(check):
    assert check(ONE_AT_A_TIME)
    source = ONE_AT_A_TIME.replace(" * out * (1 - out)", "")
    report = check(source)
    assert report.verdict == "fail" and report.cause.kind == "activation"
    assert mended(source, report) == ONE_AT_A_TIME


def test_a_step_may_be_normalised(check):
    assert check(SUMMING.replace("0.1 * dw", "0.1 * dw / np.linalg.norm(dw)"))


def test_gradients_that_are_all_0_at_other_weights_fit_any_step():
    w, x = np.array([-0.5, 0.5]), np.array([-1.0, 0.1])

    def train(w, x):
        w -= 0.3 * (np.maximum(w @ x, 0) - 2) * (w @ x > 0) * x

    assert tm.compare(lambda w, x: (np.maximum(w @ x, 0) - 2) ** 2, train, w, x)


def test_a_sum_of_gradients_that_is_never_set_back(check, monkeypatch):
    source = ONE_AT_A_TIME.replace("dW1 = np.outer", "dW1 += np.outer")
    assert mended(source, check(source)) == ONE_AT_A_TIME
    assert check(SUMMING, lr=0.1)
    monkeypatch.setattr("tinygrad_mlp.check.choosing.SEARCH_SECONDS", 0.5)
    report = check(SUMMING.replace("dw[:] = 0", "pass"), lr=0.1)
    assert report.verdict == "fail" and report.cause.text.startswith("nothing sets dw back to 0")


@pytest.mark.parametrize(
    "step",
    ["dw2 = 0.9 * dw2 + delta * h", "dw2, old = delta * h + old, delta * h"],
    ids=["decay", "two steps"],
)
def test_momentum_is_no_such_sum(check, step):
    assert check(ONE_AT_A_TIME.replace("dw2 = delta * h", step).replace("    for", "    old = 0\n    for"))


def test_a_bias_that_is_never_trained_has_to_be_read_only(check):
    source = ONE_AT_A_TIME.replace("b -= 0.5 * back", "pass")
    report = check(source)
    assert report.verdict == "inconclusive" and "reads b, for which no step" in str(report)
    report = check(source.replace("    for", "    b.flags.writeable = False\n    for"))
    assert report and "b" in report.unchecked


def test_a_step_that_goes_to_a_variable_which_nothing_reads(check, monkeypatch):
    monkeypatch.setattr("tinygrad_mlp.check.choosing.SEARCH_SECONDS", 0.5)
    source = ONE_AT_A_TIME.replace("w2 -= 0.5 * dw2", "nuevos = w2 - 0.5 * cambio").replace("dw2", "cambio")
    report = check(source.replace("w2", "pesos"))
    assert [row.name for row in report.rows if row.verdict == "fail"] == ["dpesos"]


def test_a_threshold_whose_step_is_passed_and_not_taken():
    class Unit:
        weights, threshold = np.array([0.3, -0.8]), 0.4

        def cost(self, x, y):
            return (x @ self.weights - self.threshold - y) ** 2 / 2

        def update(self, delta_weights, delta_threshold):
            self.weights = self.weights + delta_weights

        def train(self, x, y):
            error = y - (x @ self.weights - self.threshold)
            self.update(0.1 * error * x, -0.1 * error)

    unit = Unit()
    assert "threshold, for which no step" in str(tm.compare(unit.cost, unit.train, X[0], 1.0, lr=0.1))


def test_layers_that_make_their_weights_in_the_first_turn():
    class Layer:
        def forward(self, x):
            if not hasattr(self, "weights"):
                self.weights = np.linspace(-1, 1, len(x))
            return x @ self.weights

    def train(layer, X, Y):
        for x, y in zip(X, Y, strict=True):
            error = layer.forward(x) - y
            layer.weights = layer.weights - 0.1 * error * x

    layer = Layer()
    assert tm.compare_training(train, layer, X, Y, loss="error**2 / 2", lr=0.1) and not vars(layer)


def test_an_inner_loop_that_trains_only_some_weights_leaves_the_verdict_to_the_outer(check):
    source = """\
import numpy as np

def train(X, Y):
    w, b = np.array([0.3, -0.8]), np.full(5, 0.1)
    for epoch in range(3):
        for again in range(1):
            loss = np.sum((X @ w + b - Y) ** 2) / 2
            error = X @ w + b - Y
            w -= 0.1 * X.T @ error
        b -= 0.1 * error
"""
    report = check(source, lr=0.1)
    assert report and {row.name for row in report.rows} == {"dw", "db"}, report


def test_momentum_that_is_kept_as_the_last_weights_is_no_mistake(tmp_path):
    right = """\
import numpy as np

class Net:
    def __init__(self):
        self.w, self.w_last = np.array([0.3, -0.8]), np.array([0.3, -0.8])

    def cost(self, X, Y):
        return np.sum((X @ self.w - Y) ** 2) / 2

    def train(self, X, Y):
        error = X @ self.w - Y
        self.w, self.w_last = self.w - 0.1 * X.T @ error + 0.9 * (self.w - self.w_last), self.w
"""
    net = loaded(source := right.replace("error = X @ self.w -", "error = X @ self.w +"), tmp_path)["Net"]()
    assert mended(source, tm.compare(net.cost, net.train, X, Y, lr=0.1)) == right
