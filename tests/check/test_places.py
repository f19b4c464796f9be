"""Of the places that could take a mend, the one where the mistake was made; and its kind."""

import runpy
import sys

import numpy as np
import pytest

import tinygrad_mlp as tm
from tests.check import test_slips as slips
from tinygrad_mlp.check.mending.scope import Scope
from tinygrad_mlp.usercode.source import Program

SOURCE = """\
import numpy as np

def slope(a):
    return a * (1 - a)

def cost(params, X, y):
    cache = {"A0": X}
    for l in (1, 2, 3):
        cache["Z" + str(l)] = cache["A" + str(l - 1)] @ params["W" + str(l)]
        cache["A" + str(l)] = 1 / (1 + np.exp(-cache["Z" + str(l)]))
    loss = np.sum((cache["A3"] - y) ** 2) / len(X)
    return loss, cache

def backward(params, cache, y):
    m = len(y)
    dA = 2 * (cache["A3"] - y) / m
    grads = {}
    for l in (3, 2, 1):
        W = params["W" + str(l)]
        dZ = dA * slope(cache["A" + str(l)])
        dW = cache["A" + str(l - 1)].T @ dZ
        grads["W" + str(l)] = dW
        dA = dZ @ W.T
    return grads
"""
rng = np.random.default_rng(0)
PARAMS = {f"W{l}": rng.normal(size=(4, 4)) for l in (1, 2, 3)}
X, y = rng.normal(size=(2, 6, 4))


@pytest.mark.parametrize(
    ("right", "wrong", "kind"),
    [
        ("return a * (1 - a)", "return 1 - a", "activation"),
        ("return a * (1 - a)", "return a / (1 - a)", "activation"),
        ('dZ = dA * slope(cache["A" + str(l)])', "dZ = dA", "activation"),
        ('dA * slope(cache["A" + str(l)])', "dA * slope(dA)", "activation wrong-operand"),
        ('dA * slope(cache["A" + str(l)])', 'dA * slope(cache["Z" + str(l)])', "activation"),
        ('dW = cache["A" + str(l - 1)].T @ dZ', 'dW = dZ.T @ cache["A" + str(l - 1)]', "transpose"),
        ('dW = cache["A" + str(l - 1)].T @ dZ', "dW = W", "other"),
        ("- y) / m", "- y) / m / m", "scale"),
        ("- y) / m", "- y) * m", "scale"),
        ('2 * (cache["A3"] - y)', '2 * np.abs(cache["A3"] - y)', "loss"),
    ],
)
def test_the_line_that_was_changed_is_named(right, wrong, kind, tmp_path):
    (path := tmp_path / "net.py").write_text(source := SOURCE.replace(right, wrong))
    program = runpy.run_path(str(path))
    report = tm.compare(program["cost"], program["backward"], PARAMS, X, y)
    assert report.fix and wrong in source.splitlines()[report.location.line - 1], report
    assert report.cause.kind in kind.split(), report


def test_a_slope_that_writes_into_its_argument_spoils_no_other_edit():
    def slope(z):
        z[z > 0], z[z <= 0] = 1, 0
        return z

    def hand(w, x):
        z = w * x
        other = z + 1
        g = slope(other) * x
        return g

    report = tm.compare(lambda w, x: np.sum(np.maximum(w * x, 0)), hand, X[0] / 3, X[1])
    assert report.fix in ("g = slope(z) * x", "other = z")


def test_a_function_on_trial_leaves_the_arrays_in_scope_as_they_were():
    def slope(a):
        a *= 1 - a
        return a

    a, program = np.array([0.5, 0.25]), Program([slope])
    scope = Scope(sys._getframe(), next(iter(program.functions)), program, None)
    assert scope.value("slope(a)").tolist() == [0.25, 0.1875] and a.tolist() == [0.5, 0.25]


def test_a_missing_slope_belongs_in_the_step_that_does_nothing():
    def hand(W, X):
        h = np.tanh(X @ W)
        u = 2 * h @ W.T @ W
        v = u
        return X.T @ v + 2 * (h @ W.T).T @ h

    report = tm.compare(lambda W, X: np.sum((np.tanh(X @ W) @ W.T) ** 2), hand, PARAMS["W1"] / 2, X)
    assert report.fix == "v = u * (1 - h ** 2)"


def test_gradients_laid_out_by_columns():
    def hand(theta):
        A, B = theta[:6].reshape(2, 3), theta[6:].reshape(3, 2)
        return np.concatenate((np.ravel(2 * A, order="F"), np.ravel(3 * B**2, order="F")))

    report = tm.compare(lambda theta: np.sum(theta[:6] ** 2) + np.sum(theta[6:] ** 3), hand, X.ravel()[:12])
    assert (report.cause.kind, report.fix) == (
        "transpose",
        "return np.concatenate((np.ravel(2 * A), np.ravel(3 * B**2)))",
    )


def test_two_mistakes_in_a_network_of_single_numbers():
    def loss(u, v, w):
        return (w * np.tanh(u) + w * w * np.sin(v)) ** 2 / 2

    def hand(u, v, w):
        a, b = np.tanh(u), np.sin(v)
        error = w * a + w * w * b
        da = error + w
        db = error + w * w
        return da * (1 - a**2), db * np.cos(v), error * (a + 2 * w * b)

    report = tm.compare(loss, hand, 0.3, -0.8, 1.7)
    assert sorted(mistake.fix.partition(" =")[0] for mistake in report.mistakes) == ["da", "db"]


def test_a_bare_row_passes_with_a_note_and_a_bare_column_does_not():
    def loss(b):
        return np.sum(b**2)

    report = tm.compare(loss, lambda b: 2 * b.ravel(), X[:1])
    assert report and "db has shape (4,) for (1, 4)" in str(report)
    assert tm.compare(loss, lambda b: 2 * b.ravel(), X[:, :1]).cause.kind == "shape"


def test_a_misshapen_gradient_stays_with_its_weight():
    class Net:
        def __init__(self):
            self.W, self.b, self.rate = PARAMS["W1"].copy(), np.ones(4), 0.5

        def cost(self, x):
            return self.rate * np.sum((x @ self.W + self.b) ** 2)

        def gradients(self, x):
            d = 2 * self.rate * (x @ self.W + self.b)
            return [x.T @ d, d.sum()]

    net = Net()
    report = tm.compare(net.cost, net.gradients, X)
    assert (report.first_wrong, report.fix) == ("db", "return [x.T @ d, d.sum(axis=0)]")


def test_an_output_of_any_name_is_no_gradient():
    def run(U, start):
        carry = np.tanh(U @ start)
        loss = np.sum(carry)
        dU = np.outer(1 - carry**2, start)
        return loss, dU, carry

    report = tm.compare(run, run, PARAMS["W1"], X[0])
    assert report and [row.name for row in report.rows] == ["dU"]


def test_a_step_that_returns_its_loss_gives_no_gradient_of_an_index():
    def loss(i, E):
        return np.sum(E[i] ** 2)

    def step(i, E):
        before = loss(i, E)
        E[i] -= 0.1 * 2 * E[i]
        return before

    assert tm.compare(loss, step, 2, X, lr=0.1)


def test_no_edit_reads_past_the_end_of_an_array():
    def windows(x, count):
        return np.lib.stride_tricks.as_strided(x, (count, 2), x.strides * 2)

    def hand(w, x):
        far, count = 10**7, len(x) - 1
        return np.sum(windows(x, count), axis=0) * np.exp(w) + 0 * far

    report = tm.compare(lambda w, x: np.sum((x[:-1] * w[0] + x[1:] * w[1]) ** 2), hand, X[0, :2], X[1])
    assert report.verdict == "fail"
    with pytest.raises(ValueError, match="past the end"):
        tm.compare(lambda w: w @ w, lambda w: windows(w, 10**7).sum(axis=0), X[0, :2])


def test_an_update_before_the_return_that_reads_the_weight(tmp_path):
    source = """\
class Dense:
    def forward(self, x):
        self.x = x
        return x @ self.W

    def backward(self, dout):
        self.W -= 0.5 * self.x.T @ dout
        self.calls = 1
        return dout @ self.W.T
"""

    def checked(text):
        (path := tmp_path / f"layer{len(text)}.py").write_text(text)
        layer = runpy.run_path(str(path))["Dense"]()
        layer.W = PARAMS["W1"].copy()
        return tm.compare_layer(layer.forward, layer.backward, X, lr=0.5)

    report = checked(source)
    assert (report.location.line, report.cause.kind) == (7, "wrong-operand")
    assert checked(source.replace(report.location.source, report.fix))


STATES = """\
import numpy as np

def cost(W, X, Y):
    hs = [np.full(4, 0.1)]
    for x in X:
        hs.append(np.tanh(hs[-1] @ W + x))
    return sum(np.sum((h - y) ** 2) / 2 for h, y in zip(hs[1:], Y)), hs

def backward(W, Y, hs):
    dW, carried = np.zeros((4, 4)), np.zeros(4)
    for t in range(len(Y), 0, -1):
        dh = hs[t] - Y[t - 1] + carried
        dz = (1 - hs[t] ** 2) * dh
        dW += np.outer(hs[t - 1], dz)
        carried = W @ dz
    return dW
"""


@pytest.mark.parametrize(
    ("right", "wrong", "line", "kind"),
    [(" + carried", "", 12, "missing-path"), ("hs[t - 1]", "hs[1 - t]", 14, "wrong-operand")],
)
def test_a_slip_in_a_recurrence(right, wrong, line, kind, tmp_path):
    own = slips.loaded(STATES.replace(right, wrong), tmp_path)
    report = tm.compare(own["cost"], own["backward"], 0.3 * slips.X[:4], slips.X, slips.Y)
    assert (report.location.line, report.cause.kind) == (line, kind), report
