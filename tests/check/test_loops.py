"""Training loops whose weights and loss have to be told from what lies beside them."""

import numpy as np
import pytest

import tinygrad_mlp as tm
from tests.check.test_slips import loaded, mended

rng = np.random.default_rng(0)
X, Y = rng.normal(size=(4, 2)).tolist(), rng.normal(size=(4, 2)).tolist()
LISTS = """\
import math

def train(X, Y):
    V, W = [[0.4, -0.7], [0.9, 0.2]], [[0.3, -0.5], [0.8, 0.6]]
    error, total = [0.0, 0.0], 0.0
    for x, y in zip(X, Y):
        h = [math.tanh(V[j][0] * x[0] + V[j][1] * x[1]) for j in range(2)]
        for k in range(2):
            error[k] = W[k][0] * h[0] + W[k][1] * h[1] - y[k]
            total = total + error[k] ** 2 / 2
        for j in range(2):
            back = sum(error[k] * W[k][j] for k in range(2)) * (1 - h[j] ** 2)
            for i in range(2):
                V[j][i] -= 0.1 * back * x[i]
        for k in range(2):
            for j in range(2):
                W[k][j] -= 0.1 * error[k] * h[j]
"""
_lines = LISTS.splitlines(keepends=True)
UNITS = """\
import numpy as np

class Unit:
    def __init__(self, *weights):
        self.w = np.array(weights)

def cost_prime(out, y):
    return out - y

def train(X, Y):
    first, second = [Unit(-9.0, 0.1), Unit(-8.0, -0.3)], [Unit(0.5, -0.4)]
    for unit in second:
        unit.seen = []
    err, kept = 0, [0] * 2
    for x, y in zip(np.abs(X), Y):
        z = np.array([unit.w @ x for unit in first])
        h = np.where(z > 0, z, 0)
        out = second[0].w @ h
        kept[0], kept[1] = h, out
        err += (out - y[0]) ** 2 / 2
        error = cost_prime(out, y[0])
        back = error * second[0].w * (z > 0)
        second[0].w -= 0.1 * error * h
        for unit, delta in zip(first, back):
            unit.w -= 0.1 * delta * x
"""


def checked(source, folder):
    return tm.compare_training(loaded(source, folder)["train"], X, Y, lr=0.1)


@pytest.mark.parametrize(
    ("source", "kind"),
    [
        (LISTS.replace("W[k][j] for k", "W[j][k] for k"), "transpose"),
        ("".join([*_lines[:10], *_lines[14:], *_lines[10:14]]), "wrong-operand"),
    ],
    ids=["counters that change places", "an early update"],
)
def test_weights_in_lists(source, kind, tmp_path):
    report = checked(source, tmp_path)
    assert report.cause.kind == kind and "`total` as the loss" in str(report), report
    assert checked(mended(source, report), tmp_path)


def test_an_input_that_gains_a_bias_entry_is_no_weight(tmp_path):
    report = checked(LISTS.replace("        h = [", "        x += [1.0]\n        h = ["), tmp_path)
    assert report and {row.name for row in report.rows} == {"dV", "dW"}, report


def test_weights_behind_units_that_are_off_are_checked(tmp_path):
    report = checked(UNITS, tmp_path)
    assert report and len(report.rows) == 3 and "`err` as the loss" in str(report), report
    assert not any("unit" in row.name for row in report.rows)
    assert checked(UNITS.replace("(z > 0)\n", "(z > 0) / 2\n"), tmp_path).location.line == 22


def test_the_loss_is_taken_after_the_last_word_on_the_output():
    def train(X, Y):
        w, a = np.array([0.5, 0.25]), [None]
        for x, y in zip(X, Y, strict=True):
            z = w @ x
            a[0] = np.maximum(z, 0)
            a[0] = z
            w -= 0.1 * (a[0] - y) * x

    data = np.array([[1.0, 2.0], [-3.0, 1.0]]), np.array([2.0, 1.0])
    assert tm.compare_training(train, *data, loss="(a[0] - y) ** 2 / 2", lr=0.1)


def test_a_gradient_that_is_clipped_only_for_later_examples_passes():
    def train(X, Y):
        w = np.array([0.5, 0.25])
        for x, y in zip(X, Y, strict=True):
            loss = (w @ x - y) ** 2 / 2  # noqa: F841
            grad = np.clip((w @ x - y) * x, -1, 1)
            w -= 0.1 * grad

    assert tm.compare_training(train, np.array([[0.1, 0.2], [9.0, 7.0]]), np.ones(2), lr=0.1)


NEURONS = """\
import math

class Neuron:
    def __init__(self, weights):
        self.weights = weights

    def fire(self, inputs):
        self.inputs = inputs
        self.out = math.tanh(self.weights[0] * inputs[0] + self.weights[1] * inputs[1])
        return self.out

    def learn(self, pull):
        self.delta = pull * (1 - self.out**2)
        for i in range(2):
            self.weights[i] -= 0.1 * self.delta * self.inputs[i]

def fill(outputs, neurons, inputs):
    for i, neuron in enumerate(neurons):
        outputs[i] = neuron.fire(inputs)

def train(X, Y):
    table = [[0.4, -0.7], [0.9, 0.2]]
    hidden, last = [Neuron(row) for row in table], Neuron([0.3, -0.5])
    h, p = [0.0, 0.0], [0.0]
    for x, y in zip(X, Y):
        fill(h, hidden, x)
        fill(p, [last], h)
        last.learn(p[0] - y[0])
        for j in range(len(table)):
            hidden[j].learn(last.delta * last.weights[j])
"""


def test_a_neuron_keeps_the_weights_that_the_ones_before_it_need(tmp_path):
    def of_the_neurons(source):
        train = loaded(source, tmp_path)["train"]
        return tm.compare_training(train, X, Y, loss="(p[0] - y[0]) ** 2 / 2", lr=0.1)

    report = of_the_neurons(NEURONS)
    assert (report.location.line, report.cause.kind) == (30, "wrong-operand"), report
    assert of_the_neurons(mended(NEURONS, report))


def test_a_weight_whose_step_is_worked_out_and_never_taken_fails():
    def train(X, Y):
        w1, w2 = np.array([[0.4, -0.7], [0.9, 0.2]]), np.array([0.3, -0.5])
        for _ in range(3):
            h = np.tanh(X @ w1)
            loss = np.sum((h @ w2 - Y) ** 2) / 2  # noqa: F841
            delta_w2 = h.T @ (h @ w2 - Y)
            w1 -= 0.1 * X.T @ (np.outer(h @ w2 - Y, w2) * (1 - h**2))
            last_step = delta_w2  # noqa: F841

    report = tm.compare_training(train, np.array(X), np.array(Y)[:, 0], lr=0.1)
    assert report.first_wrong == "dw2", report


@pytest.mark.parametrize(
    "out", ["w @ hidden", "w.dot(hidden)", "sum(w * hidden)", "-sum(0 * w - hidden) + (w - 1) @ hidden"]
)
def test_a_list_beside_an_array_stays_on_the_tape(out, tmp_path):
    source = f"""\
import numpy as np

def loss(w, v):
    hidden = [np.tanh(x) for x in v]
    return {out}
"""
    report = tm.compare(
        loaded(source, tmp_path)["loss"],
        lambda w, v: (np.tanh(v), w / np.cosh(v) ** 2),
        np.array([0.3, -2.0]),
        np.array([0.5, 1.5]),
    )
    assert report and report.method == "tape", report
