"""Backprop as people write it, given untouched."""

import functools
import math
from dataclasses import dataclass

import numpy as np
import pytest

import tinygrad_mlp as tm
from benchmarks.diagnosis.chosen import planted
from benchmarks.diagnosis.lines import PROGRAMS, checked, score
from tests.depth import slow

rng = np.random.default_rng(0)
X, y = rng.normal(size=(6, 3)), rng.normal(size=(6, 2))
W0, b0 = rng.normal(size=(3, 2)), rng.normal(size=2)


@pytest.mark.parametrize("path", sorted(PROGRAMS.glob("*.py")), ids=lambda path: path.stem)
def test_each_program_passes_and_its_first_mistake_is_mended(path, tmp_path):
    right = checked(source := path.read_text(), str(tmp_path))
    assert right and right.method == ("finite differences" if path.stem == "convolution" else "tape")
    marks, _, report = score(next(planted(path.stem, source)), right, str(tmp_path))
    assert all(marks.values()), report


class Linear:
    def __init__(self):
        self.W, self.b = W0.copy(), b0.copy()

    def predict(self, X):
        return X @ self.W + self.b

    def cost(self, X, y):
        return np.sum((self.predict(X) - y) ** 2) / 2

    def gradients(self, X, y):
        error = self.predict(X) - y
        return X.T @ error, error.sum(0)

    def train(self, X, y, lr=0.01, epochs=50):
        for _ in range(epochs):
            dW, db = self.gradients(X, y)
            self.W -= lr * dW
            self.b -= lr * db


def names(report):
    report.assert_ok()
    return [row.name for row in report.rows]


def test_the_object_may_be_an_argument():
    assert names(tm.compare(Linear.cost, Linear.gradients, Linear(), X, y)) == ["dW", "db"]


def test_a_forward_and_a_loss_of_its_output():
    def squared_error(y_true, y_pred):
        return np.sum((y_pred - y_true) ** 2) / 2 + np.sum(y_true)

    def backward(X, y, output):
        return X.T @ (output - y), np.sum(output - y, axis=0)

    assert names(tm.compare((Linear().predict, squared_error), backward, X, y)) == ["dW", "db"]


def test_arguments_and_the_forwards_results_go_by_name():
    def forward(X, y, W):
        hidden = np.tanh(X @ W)
        error = hidden - y
        loss = np.sum(error**2) / 2
        return hidden, loss, error

    def backward(error, hidden, X):
        return {"dW": X.T @ (error * (1 - hidden**2))}

    assert names(tm.compare(forward, backward, X, y, W0)) == ["dW"]
    with pytest.raises(TypeError, match="needs momentum, and nothing was given"):
        tm.compare(Linear().cost, lambda X, y, momentum: None, X, y)


@pytest.mark.parametrize("lr", [None, 0.1, 1e-6])
def test_an_update_is_checked_with_or_without_its_step(lr):
    net = Linear()
    report = tm.compare(net.cost, net.train, X, y, lr=lr)
    assert names(report) == ["dW", "db"]
    assert ("common to all gradients went unchecked" in str(report)) == (lr is None)
    np.testing.assert_allclose(report.rows[0].hand, X.T @ (X @ W0 + b0 - y), rtol=1e-6)


def test_a_given_step_shows_a_common_factor():
    net = Linear()

    def step(X, y):
        dW, db = net.gradients(X, y)
        net.W, net.b = net.W - 0.2 * dW, net.b - 0.2 * db

    assert tm.compare(net.cost, step, X, y) and not tm.compare(net.cost, step, X, y, lr=0.1)
    with pytest.raises(ValueError, match="above 0"):
        tm.compare(net.cost, step, X, y, lr=-0.2)


def test_an_update_by_zero_is_not_overlooked():
    net = Linear()

    def step(X, y):
        dW, db = net.gradients(X, y)
        net.W -= 0.1 * dW
        net.b -= 0.1 * (db - db)

    assert tm.compare(net.cost, step, X, y).first_wrong == "db"


def test_of_several_steps_the_first_is_checked():
    net = Linear()

    def for_ever(X, y):
        while True:
            net.train(X, y, epochs=1)

    def by_example(X, y):
        for i in range(len(X)):
            net.train(X[i : i + 1], y[i : i + 1], epochs=1)

    assert "stopped after the first" in str(report := tm.compare(net.cost, for_ever, X, y)) and report
    assert tm.compare(net.cost, by_example, X[:1], y[:1])


def test_momentum_starts_from_rest_and_adam_is_run_without_its_root():
    net = Linear()
    net.velocity, net.b.flags.writeable = np.ones((3, 2)), False

    def with_momentum(X, y):
        net.velocity = 0.9 * net.velocity - 0.1 * net.gradients(X, y)[0]
        net.W += net.velocity

    def adam(X, y, keep=False):
        dW = net.gradients(X, y)[0]
        net.W -= 0.1 * dW / (np.sqrt(dW**2) + 1e-8)
        net.dW = dW if keep else None

    assert tm.compare(net.cost, with_momentum, X, y, lr=0.1).unchecked == ["X", "y", "b"]
    assert tm.compare(net.cost, with_momentum, X, y, lr=0.1)

    def by_signs(X, y):
        net.W -= 0.1 * np.sign(net.gradients(X, y)[0])

    assert "1 for its square root" in str(report := tm.compare(net.cost, adam, X, y)) and report
    assert tm.compare(net.cost, by_signs, X, y).verdict == "inconclusive"
    assert names(tm.compare(net.cost, functools.partial(adam, keep=True), X, y)) == ["dW"]


@pytest.mark.parametrize("key", ["dW", "grad_W", "W_grad", "dJdW", "weights_gradient"])
def test_stored_gradients_are_found_by_name_and_start_from_zero(key):
    net = Linear()
    setattr(net, key, np.ones((3, 2)))

    def backward(X, y):
        vars(net)[key] += net.gradients(X, y)[0]

    assert names(tm.compare(net.cost, backward, X, y)) == ["dW"]


def test_parameter_objects_with_slots_and_views_of_one_vector():
    @dataclass(slots=True)
    class Parameter:
        value: np.ndarray
        grad: np.ndarray | None = None

    flat = W0.ravel().copy()
    weight = Parameter(flat.reshape(3, 2))

    def backward():
        weight.grad = 2 * weight.value

    assert names(tm.compare(lambda: np.sum(weight.value**2), backward)) == ["dvalue"]

    def step():
        flat[:] -= 0.1 * 2 * flat

    assert tm.compare(lambda: np.sum(weight.value**2), step, lr=0.1)


def test_dropout_and_a_carried_state_are_the_same_for_both_functions():
    class Noisy:
        w, h = b0.copy(), np.ones(2)

        def cost(self):
            self.mask, self.before = np.random.rand(2) + 0.5, self.h
            self.h = np.tanh(self.w * self.before)
            return np.sum(self.mask * self.h)

        def from_the_cache(self):
            return {"dw": self.mask * (1 - self.h**2) * self.before}

        def afresh(self):
            self.cost()
            return self.from_the_cache()

    net = Noisy()
    assert tm.compare(net.cost, net.from_the_cache) and tm.compare(net.cost, net.afresh)


def test_float32_weights_in_an_object():
    net = Linear()
    net.W, net.b = np.float32(W0), np.float32(b0)
    assert tm.compare(net.cost, net.train, np.float32(X), np.float32(y), lr=0.01)
    assert net.W.dtype == np.float32


def filled(w):
    out = np.zeros(2)
    out[0] += w[0] ** 2
    out[1] = w[1] ** 2
    return out.sum()


def resized(w):
    column = w * w
    column.resize(2, 1)
    return column.sum()


def asserted(w):
    cost = float(np.sum(w**2))
    assert isinstance(cost, float)
    return 2 * cost - cost


@pytest.mark.parametrize(
    "loss",
    [
        filled,
        resized,
        asserted,
        lambda w: np.eye(2).dot(w).dot(w),
        lambda w: np.array([w[0], w[1]]) @ np.asarray(w),
        lambda w: math.exp(math.log(w[0] ** 2 + w[1] ** 2)),
        lambda w: np.sum([v * v for v in w.tolist()]).item(),
        lambda w: np.vectorize(lambda v: v * v)(np.r_[w, 0.0]).sum(),
    ],
)
def test_plain_numpy_stays_on_the_tape(loss):
    report = tm.compare(loss, lambda w: 2 * w, b0)
    assert (report.verdict, report.method) == ("pass", "tape")


def test_layers_with_several_outputs_and_with_none_to_weigh():
    def cell(x, c):
        return np.tanh(x + c), x * c, (x, c)

    def cell_backward(dh, dc, cache):
        x, c = cache
        return (dz := dh / np.cosh(x + c) ** 2) + dc * c, dz + dc * x

    class Criterion:
        def forward(self, scores, targets):
            self.error = scores - targets
            return np.mean(self.error**2)

        def backward(self):
            return 2 * self.error / self.error.size

    criterion = Criterion()
    assert sorted(names(tm.compare_layer(cell, cell_backward, X, X + 1))) == ["dc", "dx"]
    assert names(tm.compare_layer(criterion.forward, criterion.backward, y, y + 1)) == ["dscores"]
    with pytest.raises(TypeError, match="takes no gradient of the output"):
        tm.compare_layer(np.tanh, lambda: None, X)


def test_a_hand_that_does_nothing_is_told_what_would_do():
    with pytest.raises(TypeError, match="stored no gradient"):
        tm.compare(Linear().cost, lambda X, y: None, X, y)


def test_a_call_that_saves_for_the_backward_pass_is_not_taken_for_output():
    class Square:
        def save_for_backward(self, x):
            self.x = x

        def forward(self, x):
            self.save_for_backward(x)
            return x * x

        def backward(self, dout):
            return 2 * dout * self.x

    layer = Square()
    assert tm.compare_layer(layer.forward, layer.backward, b0)


def test_the_loss_and_the_gradient_in_a_list():
    def cost(w, size, decay):
        return [decay * np.sum(w[:size] ** 2), 2 * decay * w * (np.arange(len(w)) < size)]

    report = tm.compare(cost, cost, np.array([1.0, 2.0, 3.0]), 2, 0.5)
    assert report and names(report) == ["dw"]


def test_a_gradient_stored_under_its_parameters_name_with_an_underscore():
    class Model:
        def cost(self):
            return np.sum(self.w**3)

        def backward(self):
            self.w_ = 3 * self.w**2

        def remember(self):
            self.w_ = self.w.copy()

    model = Model()
    model.w = np.array([0.5, 2.0])
    assert tm.compare(model.cost, model.backward)
    with pytest.raises(TypeError, match="pass a function that calls it"):
        tm.compare(model.cost, model.remember)


@pytest.mark.parametrize("returned", [lambda net: [], lambda net: (net.predict(X), net.cost(X, y))])
@pytest.mark.parametrize("factor", [1, 2])
def test_what_a_training_step_returns_is_not_taken_for_updated_data(returned, factor):
    net = Linear()

    def step(X, y):
        dW, db = net.gradients(X, y)
        net.W -= 0.1 * dW
        net.b -= 0.1 * factor * db
        return returned(net)

    report = tm.compare(net.cost, step, X, y, lr=0.1)
    assert {row.name for row in report.rows} == {"dW", "db"}
    assert report.first_wrong == (None if factor == 1 else "db")


def test_a_last_state_that_is_returned_after_the_gradients_is_not_one():
    U, V = rng.normal(size=(2, 2, 2))

    def run(start):
        hs = {0: start}
        hs[1] = np.tanh(U @ hs[0])
        loss = np.sum(V @ hs[1])
        dV = np.outer(np.ones(2), hs[1])
        dU = np.outer(V.sum(0) * (1 - hs[1] ** 2), hs[0])
        return loss, dU, dV, hs[1]

    assert sorted(names(tm.compare(run, run, b0))) == ["dU", "dV"]


@slow
def test_a_statement_that_only_joins_gradients_is_not_blamed():
    def cost(theta):
        u, v = theta[:3], theta[3:]
        return np.sum(u**2) + np.sum(np.cumprod(u)) + np.sum(v**2)

    def gradient(theta):
        du = 2 * theta[:3]
        dv = 2 * theta[3:]
        grad = np.concatenate([du.reshape(3), dv.reshape(2)])
        return grad

    report = tm.compare(cost, gradient, np.array([0.3, -1.2, 0.7, 2.0, 1.1]))
    assert report.verdict == "fail" and (report.location is None or "du = " in report.location.source)
