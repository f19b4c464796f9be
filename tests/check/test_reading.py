"""Right code is not failed for how it hands its gradients over, and a mistake does not hide a weight."""

import numpy as np
import pytest

import tinygrad_mlp as tm

rng = np.random.default_rng(0)
A, B, X, y = rng.normal(size=(4, 3, 3))
c = rng.normal(size=3)


def loss(A, B, c, X, y):
    return np.sum((X @ A @ B + c - y) ** 2) / 2


def names(report):
    assert report, report
    return sorted(row.name for row in report.rows)


def test_names_outrank_the_order_of_the_arguments():
    def backward(A, B, c, X, y):
        d = X @ A @ B + c - y
        dB, dA = (X @ A).T @ d, X.T @ d @ B.T
        return dB, dA

    assert names(tm.compare(loss, backward, A, B, c, X, y)) == ["dA", "dB"]


def test_plain_shapes_outrank_it_too():
    def cost(A, narrow, X, y):
        return np.sum((X @ A @ narrow - y) ** 2) / 2

    def hand(A, narrow, X, y):
        d = X @ A @ narrow - y
        return (X @ A).T @ d, X.T @ d @ narrow.T

    assert names(tm.compare(cost, hand, A, B[:, :2], np.r_[X, X[:2]], np.r_[y, y[:2]][:, :2])) == [
        "dA",
        "dnarrow",
    ]


def test_counts_states_and_second_losses_beside_the_gradients():
    def both(A, B, c, X, y):
        d = X @ A @ B + c - y
        J, rmse = np.sum(d**2) / 2, np.sqrt(np.mean(d**2))
        dA, dB = X.T @ d @ B.T, (X @ A).T @ d
        last = d[-1] + 1
        return J, rmse, dA, dB, last

    def keyed(A, B, c, X, y):
        d = X @ A @ B + c - y
        return {"dA": X.T @ d @ B.T, "dc": d.sum(axis=0), "rows": len(X)}

    assert names(tm.compare(both, both, A, B, c, X, y)) == ["dA", "dB"]
    assert names(tm.compare(loss, keyed, A, B, c, X, y)) == ["dA", "dc"]


def test_a_value_of_the_forward_among_the_keys_is_no_gradient():
    def forward(A, X):
        return np.sum((H1 := X @ A) ** 2), {"H0": X, "H1": H1}

    def backward(A, X, cache):
        return {"H0": X, "dH1": 2 * cache["H1"], "dA": 2 * X.T @ cache["H1"]}

    assert names(tm.compare(forward, backward, A, X)) == ["dA", "dH1"]


def test_a_misshapen_gradient_is_not_taken_for_that_of_a_setting():
    def both(W, X, reg):
        dW = np.sum(2 * X.T @ X @ W)
        return np.sum((X @ W) ** 2) + reg * np.sum(W), dW

    assert tm.compare(both, both, A, X, 0.0).first_wrong == "dW"


class Scale:
    def __init__(self):
        self.gain = c.copy()

    def forward(self, x):
        self.x = x
        return x * self.gain

    def backward(self, incoming):
        self.grad = incoming
        self.slope_gain = np.sum(incoming * self.x, axis=0)
        return incoming * self.gain


def test_a_stored_incoming_gradient_and_a_name_with_another_prefix():
    layer = Scale()
    assert names(tm.compare_layer(layer.forward, layer.backward, X)) == ["dgain", "dx"]


def test_a_layers_cache_may_have_any_name():
    assert tm.compare_layer(
        lambda x, w: (x @ w, (x, w)), lambda dy, mem: (dy @ mem[1].T, mem[0].T @ dy), X, A
    )


def test_a_weight_that_is_rebound_with_no_step_fails():
    class Layer:
        def __init__(self):
            self.W = A.copy()

        def forward(self, x):
            return x @ self.W

        def backward(self, dout):
            self.W = np.subtract(self.W, 0)
            return dout @ self.W.T

    layer = Layer()
    assert tm.compare_layer(layer.forward, layer.backward, X).first_wrong == "dW"


def test_a_misshapen_bare_grad_counts_where_its_neighbours_have_one():
    weights = [{"value": A.copy(), "grad": None}, {"value": c.copy(), "grad": None}]

    def miss(X):
        return X @ weights[0]["value"] + weights[1]["value"]

    def backward(X):
        weights[0]["grad"], weights[1]["grad"] = X.T @ miss(X), miss(X).sum(axis=1)

    assert not tm.compare(lambda X: np.sum(miss(X) ** 2) / 2, backward, np.r_[X, y])


@pytest.mark.parametrize("power", [2, 3])
def test_adam_is_checked_through_its_update(power):
    state = {"m": np.zeros((3, 3)), "v": np.zeros((3, 3))}

    def step(W, X):
        out = np.tanh(X @ W)
        g = X.T @ (1 - out**power)
        state["m"], state["v"] = 0.9 * state["m"] + 0.1 * g, 0.999 * state["v"] + 0.001 * g**2
        change = 0.01 * (state["m"] / 0.1) / (np.sqrt(state["v"] / 0.001) + 1e-8)
        W -= change

    report = tm.compare(lambda W, X: np.sum(np.tanh(X @ W)), step, A, X, lr=0.01)
    assert report if power == 2 else report.location.source.startswith("g = ") and report.fix


def test_dy_is_not_taken_for_the_gradient_of_the_targets():
    def backward(out, y):
        dy = 2 * (out - y)
        return dy

    assert names(tm.compare(lambda out, y: np.sum((out - y) ** 2), backward, A, y)) == ["dout"]


def test_one_function_for_each_gradient():
    def grad_A(A, B, c, X, y):
        return X.T @ (X @ A @ B + c - y) @ B

    def grad_c(A, B, c, X, y):
        return np.sum(X @ A @ B + c - y, axis=0)

    report = tm.compare(loss, (grad_A, grad_c), A=A, B=B, c=c, X=X, y=y)
    assert report.first_wrong == "dA" and report.fix.endswith("@ B.T")
    unnamed = (lambda u, v: u, lambda u, v: u)
    assert tm.compare(lambda u, v: u @ v, unnamed, c, c + 1).first_wrong == "du"


def test_arrays_that_fit_nothing_are_not_called_wrong():
    report = tm.compare(loss, lambda *_: (np.ones(5), np.ones(7)), A, B, c, X, y)
    assert report.verdict == "inconclusive" and "Return the gradients as a dict" in str(report)


def test_a_tiny_epsilon_of_the_backprop_alone_passes_and_a_large_one_does_not():
    def gradient(p, eps):
        return (1 + eps) / np.sqrt(p) / 2

    assert tm.compare(lambda p, eps: np.sum(np.sqrt(p)), gradient, np.abs(A), 1e-8)
    assert not tm.compare(lambda p, eps: np.sum(np.sqrt(p)), gradient, np.abs(A), 1e-3)


def test_float32_inside_the_code_and_a_difference_too_slight_to_place():
    def through_float32(W):
        return (np.exp(W) / 3).astype(np.float32).astype(np.float64)

    assert tm.compare(lambda W: np.sum(np.exp(W)) / 3, through_float32, A)
    assert tm.compare(lambda W: np.sum(np.exp(W)) / 3, lambda W: np.exp(W) * float(np.float32(1 / 3)), A)
    report = tm.compare(
        lambda W: np.sum(np.exp(W) + np.sort(W)[::-1] ** 3 / 10**8), lambda W: np.exp(W), np.abs(A)
    )
    assert report.verdict == "inconclusive" and "no edit mends that" in str(report)


def test_a_velocity_or_an_accuracy_that_is_returned_too():
    def backward(W, X):
        gradients = (X.T @ X @ W["A"], 0 * W["B"] + 1)
        return gradients

    def update(W, gradients, velocity, lr):
        for key, g in zip(W, gradients, strict=True):
            velocity[key] = 0.9 * velocity[key] - lr * g
            W[key] = W[key] + velocity[key]
        return W, velocity

    def cost(W, X):
        return np.sum((X @ W["A"]) ** 2) / 2 + np.sum(W["B"])

    def both(W, X, reg=0.5):
        dW = X.T @ X @ W + reg
        return np.sum((X @ W) ** 2) / 2 + reg * np.sum(W), dW, np.mean(X @ W > 0)

    rest = {"A": 0 * A, "B": 0 * B}
    assert (
        len(names(tm.compare(cost, (backward, update), W={"A": A, "B": B}, X=X, velocity=rest, lr=0.1))) == 2
    )
    assert names(tm.compare(both, both, A, X)) == ["dW"]


def test_an_epsilon_that_is_written_into_the_one():
    assert tm.compare(lambda p: -np.sum(np.log(1.00001 - p)), lambda p: 1 / (1 - p), np.abs(np.tanh(A)))


def test_a_guess_an_entropy_and_the_gradients_of_intermediates_are_passed_over():
    def backward(A, B, c, X, y):
        guess = X @ A @ B + c
        g_out = guess - y
        g_A, g_B, entropy = X.T @ g_out @ B.T, (X @ A).T @ g_out, np.sum(np.abs(guess))
        g_c = g_out.sum(axis=0)
        return g_A, g_B, g_c, g_out, guess, entropy

    assert names(tm.compare(loss, backward, A, B, c, X[:2], y[:2])) == ["dA", "dB", "dc"]


def test_a_loss_of_y_and_capital_y_and_a_cache_beside_an_accuracy():
    def forward(W, X):
        return X @ W, (X, W)

    def squared(y, Y):
        return np.sum((y - Y) ** 2), np.mean(y > Y)

    def backward(out, Y, cache):
        X, W = cache
        return {"dW": 2 * X.T @ (X @ W - Y)}

    assert names(tm.compare((forward, squared), backward, W=A, X=X, Y=y)) == ["dW"]


class Dense:
    def __init__(self, count):
        self.W, self.b, self.count = A.copy(), np.zeros((1, 3)), count

    def forward(self, x):
        self.x = x
        return x @ self.W + self.b

    def backward(self, dout):
        self.dW, self.db = self.x.T @ dout / self.count, dout.sum(axis=0, keepdims=True) / self.count
        return dout @ self.W.T

    def back(self, dout):
        return dout @ self.W.T


def test_a_layer_may_keep_the_mean_in_its_weights_gradients():
    batch, mean, neither = np.r_[X, y], Dense(6), Dense(4)
    assert "carry a 1/6" in str(report := tm.compare_layer(mean.forward, mean.backward, batch)) and report
    assert not tm.compare_layer(neither.forward, neither.backward, batch)


def test_what_a_layer_returns_is_its_inputs_though_a_bias_has_that_shape():
    layer = Dense(1)
    assert names(tm.compare_layer(layer.forward, layer.back, X[:1])) == ["dx"]


def test_a_fitted_step_does_not_excuse_a_returned_gradient():
    def both(W, X):
        loss, grad = np.mean((X @ W) ** 2), 2 * X.T @ X @ W
        W -= grad
        return loss, grad

    assert tm.compare(both, both, A, X).cause.kind == "scale"


def joined(x):
    return x + [1.0]  # noqa: RUF005


def appended(x):
    x.append(1.0)
    return x


@pytest.mark.parametrize("with_a_one", [joined, appended])
def test_lists_stay_lists_for_code_that_needs_them(with_a_one):
    def cost(w, x):
        return sum(a * b for a, b in zip(w, with_a_one(x), strict=False)) ** 2

    def slopes(w, x):
        x = with_a_one(x)
        out = sum(a * b for a, b in zip(w, x, strict=False))
        return [out * b for b in x]

    w, x = [0.5, -1.0, 2.0], [3.0, 4.0]
    report = tm.compare(cost, slopes, w, x)
    assert report.method == "tape" and report.cause.kind == "scale"
    assert report.rows[0].auto.tolist() == [-3, -4, -1]
    assert x == [3.0, 4.0]


def test_lists_become_arrays_for_code_that_runs_on_both():
    assert tm.compare(lambda w: np.dot(w, w), lambda w: 2 * w, [0.5, -1.0])


def test_data_that_is_shuffled_in_place_is_no_weight():
    class Line:
        def __init__(self):
            self.w, self.points = np.ones(3), np.random.default_rng(3).normal(size=(6, 3))

        def cost(self):
            return np.sum((self.points @ self.w) ** 2)

        def step(self, lr):
            np.random.default_rng(0).shuffle(self.points)
            self.w -= lr * 2 * self.points.T @ self.points @ self.w

    line = Line()
    assert (report := tm.compare(line.cost, line.step, lr=0.1)) and len(report.rows) == 1, report


def test_a_weight_without_a_gradient_beside_a_bias_with_one_is_no_pass():
    class Line:
        def __init__(self):
            self.W, self.b, self.x = np.ones((3, 2)), np.ones(2), np.arange(12.0).reshape(4, 3)

        def cost(self):
            return np.sum((self.x @ self.W + self.b) ** 2)

        def backward(self):
            self.db = 2 * (self.x @ self.W + self.b).sum(axis=0)

    line = Line()
    report = tm.compare(line.cost, line.backward)
    assert report.verdict == "inconclusive" and "W got none" in str(report), report


class Cell:
    def __init__(self):
        self.Wh, self.h, self.states = np.full((3, 3), 0.3) - np.eye(3), np.full(3, 0.2), []

    def cost(self, x):
        self.states.append(self.h)
        self.new = np.tanh(self.h @ self.Wh + x)
        return np.sum(self.new**2) / 2

    def backward(self, x, factor):
        self.dWh = factor * np.outer(self.states[-1], self.new * (1 - self.new**2))
        self.h = self.new


@pytest.mark.parametrize("factor", [1, 2])
def test_a_state_that_is_carried_on_is_no_update(factor):
    cell = Cell()
    report = tm.compare(cell.cost, cell.backward, np.array([0.1, -0.4, 0.7]), factor=factor)
    assert [(row.name, row.verdict) for row in report.rows] == [("dWh", "pass" if factor == 1 else "fail")]
