"""`compare_training`: a function that does it all."""

import numpy as np
import pytest

import tinygrad_mlp as tm
from tests.depth import slow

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


@pytest.mark.parametrize("loss", [None, pytest.param("self.cost(X, y)", marks=slow)])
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


def test_a_weight_that_has_a_gradient_and_never_moves_fails():
    net = Net()
    net.W, net.b = net.params.values()

    def step(X, y):
        delta = 2 * (net.predict(X) - y) * (1 - net.out**2)
        dW, db = X.T @ delta, delta.sum(axis=0)
        net.W -= 0.1 * dW
        db -= 0.1 * db

    assert tm.compare(net.cost, step, X, y, lr=0.1).first_wrong == "db"


def test_data_that_is_scaled_first_is_not_taken_for_weights():
    def train(X, y):
        X = X / np.abs(X).max()
        W = np.full((3, 1), 0.3)
        for _ in range(2):
            error = X @ W - y
        W -= 0.1 * X.T @ error

    report = tm.compare_training(train, X, y, loss="np.sum(error**2) / 2")
    assert report and [row.name for row in report.rows] == ["dW"]


def test_adagrad_is_checked_by_its_gradients_however_small():
    def train(X, y):
        W, memory = np.full((3, 1), 0.3), np.zeros((3, 1))
        for _ in range(9):
            loss = np.sum((X @ W - y) ** 2) * 1e-6
            dW = 2e-6 * X.T @ (X @ W - y)
            memory += dW * dW
            W -= 0.1 * dW / np.sqrt(memory + 1e-8)
        return loss

    assert "stored gradients were checked" in str(report := tm.compare_training(train, X, y)) and report


def test_weights_that_the_class_holds_and_an_output_called_y():
    class Shared:
        w = np.full((3, 1), 0.3)

        def forward(self, x):
            self.y = x @ self.w
            return self.y

        def backward(self, x, y_pred, y):
            self.w = self.w - 0.1 * x.T @ (y_pred - y)

    net = Shared()
    assert tm.compare((net.forward, "mse"), net.backward, X, y) and vars(net) == {}


def test_an_output_is_not_taken_for_the_loss():
    def train(X):
        W = np.full((3, 1), 0.3)
        for _ in range(3):
            e = np.exp(X @ W)
            W -= 0.1 * X.T @ (e - 1)

    assert "no variable in it looks like their loss" in str(tm.compare_training(train, X))
    net = Net()
    with pytest.raises(TypeError, match="add its loss as a step"):
        tm.compare(net.predict, net.fit, X, y=y)
    with pytest.raises(TypeError, match="mse needs targets"):
        tm.compare((net.predict, "mse"), net.fit, X)


def forward_last(X, y, two):
    W = np.full((3, 1), 0.3)
    out = X @ W
    for _ in range(100):
        W = W - 0.1 * X.T @ (two * out - 2 * y)
        out = X @ W
        loss = np.sum((out - y) ** 2)
    return loss


def one_step_into_new_names(X, y, two):
    w, b = 0.5, 0.2
    miss = w * X[0, 0] + b - y[0, 0]
    loss = miss**2
    w_new = w - 0.1 * two * miss * X[0, 0]
    b_new = b - 0.1 * 2 * miss
    return loss, w_new, b_new


def through_temporaries(X, y, two):
    u, v, total = 0.5, 0.2, 0.0
    for row, target in zip(X, y, strict=True):
        loss = (u * row[0] + v - target[0]) ** 2
        total += loss
        first = u - 0.1 * two * (u * row[0] + v - target[0]) * row[0]
        second = v - 0.1 * 2 * (u * row[0] + v - target[0])
        u = first
        v = second


def with_a_counter_and_validation(X, y, two):
    W, done, history = np.full((3, 1), 0.3), 0, {"loss": []}
    while done < 100:
        done += 1
        train_cost, size = np.sum((X @ W - y) ** 2), len(X)
        W -= 0.1 / done * X.T @ (two * X @ W - 2 * y)
        val_cost = np.sum((2 * X @ W - y) ** 2) / size
        history["loss"].append((train_cost, val_cost))


def with_residual_blocks(X, y, two):
    blocks = [np.eye(3) / 20, np.eye(3) / 30]
    for _ in range(100):
        out, inputs = X, []
        for W in blocks:
            inputs.append(out)
            out = out + out @ W
        g = two * out - 2 * y
        for W, x in zip(blocks[::-1], inputs[::-1], strict=True):
            dW, g = x.T @ g, g + g @ W.T
            W -= 0.1 * dW
        loss = np.sum((out - y) ** 2)
    return loss


def with_data_that_is_recast(X, y, two):
    W = np.full((1, 3), 0.3)
    for row, target in zip(X, y, strict=True):
        row.shape += (1,)
        target = target.astype(np.float32)
        loss = np.sum((W @ row - target) ** 2)
        W -= 0.1 * (two * W @ row - 2 * target) @ row.T
    return loss


@pytest.mark.parametrize(
    "train",
    [
        forward_last,
        one_step_into_new_names,
        through_temporaries,
        with_a_counter_and_validation,
        with_residual_blocks,
        with_data_that_is_recast,
    ],
)
def test_other_ways_to_lay_out_a_turn(train):
    assert (report := tm.compare_training(train, X, y, 2, lr=0.1)), report
    assert (report := tm.compare_training(train, X, y, 3, lr=0.1)).fix, report


def test_a_weight_of_the_class_that_the_object_hides():
    class Model:
        W = np.zeros((3, 1))

        def __init__(self):
            self.W = np.full((3, 1), 0.3)

        def step(self, X, y):
            miss = X @ self.W - y
            self.W = self.W - 0.1 * X.T @ miss

    assert tm.compare_training(Model().step, X, y, loss="np.sum(miss**2) / 2", lr=0.1)


def test_a_running_total_and_a_carried_state_are_no_weights():
    def train(X, y, steps=2):
        W, state = np.full((3, 1), 0.3), np.zeros(1)
        for _ in range(100):
            total, dW, states = 0.0, np.zeros((3, 1)), {}
            for t in range(steps):
                states[t] = X[t] @ W + state / 2
                total += (states[t][0] - y[t, 0]) ** 2
                dW += 2 * np.outer(X[t], states[t] - y[t])
            W -= 0.1 * dW / steps
            state = states[steps - 1]

    report = tm.compare_training(train, X, y, loss="total / steps", lr=0.1)
    assert report and [row.name for row in report.rows] == ["dW"], report


def test_data_that_is_shuffled_after_the_update():
    def train(X, y):
        W = np.full((3, 1), 0.3)
        for _ in range(100):
            out = X @ W
            W -= 0.1 * X.T @ (out - y)
            X, y = X[::-1], y[::-1]

    assert tm.compare_training(train, X, y, loss="np.sum((out - y) ** 2) / 2", lr=0.1)


HIDDEN = np.zeros((6, 1))


def test_a_global_that_a_helper_rebinds_is_shared_with_the_loop():
    def predict(X, W):
        global HIDDEN
        HIDDEN = X @ W
        return np.tanh(HIDDEN)

    def train(X, y):
        W = np.full((3, 1), 0.3)
        for _ in range(3):
            miss = predict(X, W) - y
            W -= 0.1 * X.T @ (miss / np.cosh(HIDDEN) ** 2)

    report = tm.compare_training(train, X, y, loss="np.sum(miss**2) / 2", lr=0.1)
    assert report and not HIDDEN.any(), report


def test_a_local_that_an_inner_function_reads_is_shared_with_the_loop():
    def train(X, y, power):
        def predict():
            return np.tanh(X @ W)

        W = np.full((3, 1), 0.3)
        for _ in range(3):
            out = predict()
            loss = np.sum((out - y) ** 2) / 2
            W = W - 0.1 * X.T @ ((out - y) * (1 - out**power))
        return loss

    assert tm.compare_training(train, X, y, 2, lr=0.1)
    assert tm.compare_training(train, X, y, 3, lr=0.1).fix.startswith("W = W -")


def test_a_loop_that_ends_with_its_forward_is_begun_there():
    report = tm.compare_training(forward_last, X, y, 2, lr=0.1)
    assert report and "the first turn of the loop" in report.notes[0], report


def test_a_variable_called_loss_in_its_derivative_is_not_the_loss():
    def error_derivative(out, y):
        loss = 2 * (out - y)
        return loss

    def train(X, y):
        W, epoch_loss = np.full((3, 1), 0.3), 0
        for x, target in zip(X, y, strict=True):
            out = x @ W
            epoch_loss += np.sum((out - target) ** 2)
            W -= 0.1 * np.outer(x, error_derivative(out, target))

    assert tm.compare_training(train, X, y - 9, lr=0.1)


def test_one_step_into_names_with_a_prefix():
    def once(X, y):
        w1 = np.full((3, 1), 0.3)
        miss = X @ w1 - y
        n_w1 = w1 - 0.1 * X.T @ miss
        return n_w1

    assert tm.compare_training(once, X, y, loss="np.sum(miss**2) / 2", lr=0.1)


def test_no_weight_of_an_update_in_one_statement_goes_unchecked():
    def line(xs, ys, power):
        a, b = 0.3, -0.2
        for x, target in zip(xs, ys, strict=True):
            miss = a * x + b - target
            loss = miss**2 / 2
            next_a, next_b = a - 0.1 * miss * x**power, b - 0.1 * miss
            a, b = next_a, next_b
        return loss

    assert {row.name for row in tm.compare_training(line, X[:, 0], y[:, 0], 1, lr=0.1).rows} == {"da", "db"}
    assert tm.compare_training(line, X[:, 0], y[:, 0], 2, lr=0.1).first_wrong == "da"


def test_a_local_that_an_inner_function_rebinds_is_shared_with_the_loop():
    def train(X, y):
        def predict(W):
            nonlocal hidden
            hidden = X @ W
            return np.tanh(hidden)

        W, hidden = np.full((3, 1), 0.3), np.zeros((6, 1))
        for _ in range(3):
            miss = predict(W) - y
            W -= 0.1 * X.T @ (miss / np.cosh(hidden) ** 2)

    assert tm.compare_training(train, X, y, loss="np.sum(miss**2) / 2", lr=0.1)


def test_the_rate_and_a_count_of_epochs_reach_the_function():
    def fit(X, y, epochs, lr=0.5):
        W = np.ones((3, 1))
        for _ in range(epochs):
            loss = np.sum((X @ W - y) ** 2) / 2
            W -= lr * X.T @ (X @ W - y)
        return loss

    assert tm.compare_training(fit, X, y, lr=0.01)


def test_an_error_that_is_squared_is_the_loss_and_one_that_is_passed_back_is_not():
    def fit(X, y):
        V, W = np.full((3, 2), 0.3), np.array([[0.5], [-1.0]])
        for _ in range(9):
            hidden = X @ V
            total_error = np.sum((hidden @ W - y) ** 2) / 2
            inner_error = (hidden @ W - y) @ W.T
            W -= 0.1 * hidden.T @ (hidden @ W - y)
            V -= 0.1 * X.T @ inner_error
        return total_error

    assert tm.compare_training(fit, X, y, lr=0.1)
