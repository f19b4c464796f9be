"""Updates that are more than one plain step."""

import numpy as np
import pytest

import tinygrad_mlp as tm
from tests.check.test_slips import X, Y, loaded, mended

NET = """\
import numpy as np

class Net:
    def __init__(self, rng):
        self.W, self.b = rng.normal(size=(4, 4)), rng.normal(size=4)
        self.first, self.second, self.drift = np.zeros((4, 4)), np.zeros((4, 4)), np.zeros(4)

    def cost(self, X, Y):
        self.out = np.tanh(X @ self.W + self.b)
        return np.sum((self.out - Y) ** 2) / 2

    def train(self, X, Y, lr):
        delta = (self.out - Y) * (1 - self.out ** 2)
        slope = X.T @ delta
"""
UPDATES = {
    "Adam beside a plain step": """\
        self.first = 0.9 * self.first + 0.1 * slope
        self.second = 0.999 * self.second + 0.001 * slope ** 2
        self.W -= lr * self.first / (np.sqrt(self.second) + 1e-8)
        self.b -= lr * delta.sum(axis=0)
""",
    "momentum as a running mean": """\
        self.first = 0.9 * self.first + (1 - 0.9) * slope
        self.drift = 0.9 * self.drift + (1 - 0.9) * delta.sum(axis=0)
        self.W -= lr * self.first
        self.b -= lr * self.drift
""",
    "a running mean with its bias corrected": """\
        beta = 0.9
        self.first = beta * self.first + (1 - beta) * slope
        self.W -= lr * self.first / (1 - beta)
        self.b -= lr * delta.sum(axis=0)
""",
    "a running mean in numbers": """\
        self.first = 0.8 * self.first - 0.2 * lr * slope
        self.W += self.first
        self.b -= lr * delta.sum(axis=0)
""",
}


@pytest.mark.parametrize("update", UPDATES)
def test_the_gradients_are_read_through_it(update, tmp_path):
    def checked(source):
        net = loaded(source, tmp_path)["Net"](np.random.default_rng(1))
        return tm.compare(net.cost, net.train, X, Y, lr=0.1)

    report = checked(NET + UPDATES[update])
    assert report and len(report.rows) == 2, report
    report = checked(source := NET.replace("self.out ** 2)", "self.out)") + UPDATES[update])
    assert report.location.line == 13 and checked(mended(source, report)), report


def test_a_running_mean_that_is_only_kept_excuses_no_factor():
    class Line:
        w, average = np.array([1.0, -2.0]), 0.0

        def cost(self):
            return np.sum(self.w**2)

        def train(self, lr):
            self.average = 0.9 * self.average + 0.1 * self.cost()
            self.w = self.w - lr * self.w

    line = Line()
    assert tm.compare(line.cost, line.train, lr=0.1).cause.kind == "scale"


@pytest.mark.parametrize("update", ["momentum as a running mean", "a running mean in numbers"])
@pytest.mark.parametrize("factor", [2, 5, 10])
def test_a_running_mean_hides_no_factor(update, factor, tmp_path):
    source = NET.replace("delta = (", f"delta = {factor} * (") + UPDATES[update]
    net = loaded(source, tmp_path)["Net"](np.random.default_rng(1))
    report = tm.compare(net.cost, net.train, X, Y, lr=0.1)
    assert (report.location.line, report.cause.kind) == (13, "scale"), report
    assert all(np.allclose(row.hand, factor * row.auto) for row in report.rows)


def test_weights_of_zero_hide_no_mistake_behind_adam(tmp_path):
    source = NET.replace("rng.normal(size=(4, 4)), rng.normal(size=4)", "np.zeros((4, 4)), np.zeros(4)")
    source = source.replace("self.out ** 2)", "self.out)") + UPDATES["Adam beside a plain step"]
    net = loaded(source, tmp_path)["Net"](None)
    assert tm.compare(net.cost, net.train, X, Y, lr=0.1).location.line == 13


def test_no_alternative_is_an_edit_of_an_update_without_its_root(tmp_path):
    update = UPDATES["Adam beside a plain step"].replace("        self.b -= lr * delta.sum(axis=0)\n", "")
    net = loaded(NET.replace("(self.out - Y) * (", "(Y - self.out) * (") + update, tmp_path)["Net"]
    net = net(np.random.default_rng(1))
    report = tm.compare(net.cost, net.train, X, Y, lr=0.1)
    assert report.fix and "sqrt" not in str(report), report
