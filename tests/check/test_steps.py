"""A loss or a backprop in several steps, losses by name, and keywords."""

import numpy as np
import pytest

import tinygrad_mlp as tm

rng = np.random.default_rng(0)
X, Y = rng.normal(size=(5, 3)), rng.normal(size=(5, 2))
LABELS = np.array([0, 1, 1, 0, 1])
ONE_HOT = np.eye(2)[LABELS]
W0, b0 = rng.normal(size=(3, 2)), rng.normal(size=2)


def names(report):
    report.assert_ok()
    return sorted(row.name for row in report.rows)


def forward(X, params):
    Z = X @ params["W"] + params["b"]
    A = np.tanh(Z)
    cache = {"Z": Z, "A": A}
    return cache, A


def cost(Y, A):
    return np.sum((A - Y) ** 2) / 2 + np.sum(A * np.abs(Y)) + np.sum(Y)


def backward(cache, Y, X):
    dZ = (cache["A"] - Y + np.abs(Y)) * (1 - cache["A"] ** 2)
    grads = {"dW": X.T @ dZ, "db": dZ.sum(axis=0)}
    return grads


def update(parameters, grads, learning_rate):
    return {key: parameters[key] - learning_rate * grads["d" + key] for key in parameters}


def test_functions_get_their_values_by_name_and_by_role():
    params = {"W": W0, "b": b0}
    assert names(tm.compare((forward, cost), backward, X, params, Y)) == ["dW", "db"]
    assert names(tm.compare((forward, cost), (backward, update), Y=Y, params=params, X=X, lr=0.1)) == [
        "dW",
        "db",
    ]


def test_a_keyword_that_nothing_takes_is_refused():
    with pytest.raises(TypeError, match="None of your functions takes reg"):
        tm.compare((forward, cost), backward, X, {"W": W0, "b": b0}, Y, reg=0.1)
    with pytest.raises(TypeError, match="X was given both by position and by name"):
        tm.compare(forward, backward, X, X=X)


class Dense:
    def __init__(self, W):
        self.W = W.copy()

    def forward(self, x, training=False):
        self.x = x
        return x @ self.W * (2 if training else 1)

    def backward(self, grad):
        self.dW = self.x.T @ grad
        return grad @ self.W.T


class Squares:
    def forward(self, x, y):
        return np.sum((x - y) ** 2)

    def backward(self, x, y):
        return 2 * (x - y)


def test_layers_hand_their_outputs_and_gradients_on():
    first, second, loss = Dense(W0), Dense(W0[:2]), Squares()
    forwards, backwards = (first.forward, second.forward, loss.forward), (second.backward, first.backward)
    assert names(tm.compare(forwards, (loss.backward, *backwards), X, Y)) == ["dDense1.W", "dDense2.W"]
    with pytest.raises(TypeError, match="needs the incoming gradient, grad"):
        tm.compare(forwards, backwards, X, Y)


def test_a_criterion_may_return_its_gradient():
    def squares(scores, y):
        loss, dscores = np.sum((scores - y) ** 2), 2 * (scores - y)
        return loss, dscores

    layer = Dense(W0)
    assert "dW" in names(tm.compare((layer.forward, squares), layer.backward, X, Y))


def test_an_output_that_is_only_stored():
    class Net:
        W = W0.copy()

        def run(self, inputs):
            self.kept = inputs
            self.guess = inputs @ self.W

        def gradient(self, wanted):
            return self.kept.T @ (self.guess - wanted)

    net = Net()
    assert names(tm.compare((net.run, "mse"), net.gradient, X, Y)) == ["dW"]


def softmax(z):
    return np.exp(z) / np.exp(z).sum(axis=1, keepdims=True)


def sigmoid(z):
    return 1 / (1 + np.exp(-z))


@pytest.mark.parametrize(
    "targets", [ONE_HOT, LABELS, ONE_HOT.T.tolist()], ids=["one-hot", "labels", "columns"]
)
@pytest.mark.parametrize(
    ("name", "head", "squashed"),
    [
        ("mse", np.positive, np.positive),
        ("cross_entropy", softmax, softmax),
        ("cross_entropy", np.positive, softmax),
        ("binary_cross_entropy", sigmoid, sigmoid),
        ("binary_cross_entropy", np.positive, sigmoid),
    ],
)
def test_a_loss_by_name_at_any_scale(name, head, squashed, targets):
    def predict(W, b, X):
        return head(X @ W + b)

    def gradients(W, b, X):
        error = (squashed(X @ W + b) - ONE_HOT) / 7
        return X.T @ error, error.sum(axis=0)

    report = tm.compare((predict, name), gradients, W0, b0, X, targets)
    assert names(report) == ["dW", "db"] and "common to all gradients went unchecked" in str(report)


def test_a_loss_by_name_shows_a_factor_that_is_not_common():
    def gradients(W, b, X, y):
        error = X @ W + b - y
        return X.T @ error / len(X), error.sum(axis=0)

    assert tm.compare((lambda W, b, X: X @ W + b, "mse"), gradients, W0, b0, X, Y).cause.kind == "scale"


@pytest.mark.parametrize(
    ("name", "targets", "message"),
    [
        ("hinge", ONE_HOT, "one of 'mse'"),
        ("cross_entropy", ONE_HOT, "For sigmoid outputs"),
        ("mse", np.ones(4), r"shape \(4,\) do not go with"),
    ],
)
def test_a_loss_by_name_that_does_not_fit(name, targets, message):
    with pytest.raises(ValueError, match=message):
        tm.compare((lambda W, X: sigmoid(X @ W), name), lambda W, X: W, W0, X, targets)


def test_an_argument_that_the_object_holds_too_is_the_same_weights():
    class Net:
        def __init__(self):
            self.params = {"W": W0.copy()}

        def predict(self, X):
            return X @ self.params["W"]

        def backward(self, X, y):
            return {"W": 2 * X.T @ (self.predict(X) - y) + 2 * self.params["W"]}

    def penalised(output, y, params):
        return np.sum((output - y) ** 2) + np.sum(params["W"] ** 2)

    net = Net()
    assert names(tm.compare((net.predict, penalised), net.backward, X=X, y=Y, params=net.params)) == ["dW"]


@pytest.mark.parametrize("factor", [1, 3])
def test_weights_that_the_first_forward_makes(factor):
    class Scale:
        gamma = None

        def forward(self, x):
            if self.gamma is None:
                self.gamma = np.ones((1, x.shape[1]))
            self.x = x
            return self.gamma * x

        def backward(self, dout):
            self.dgamma = factor * np.sum(dout * self.x, axis=0, keepdims=True)
            return dout * self.gamma

    layer = Scale()
    report = tm.compare_layer(layer.forward, layer.backward, X)
    assert {row.name for row in report.rows} == {"dgamma", "dx"} and bool(report) == (factor == 1)
    assert vars(layer) == {}


def test_a_layer_with_an_output_that_gets_no_gradient():
    def cell(x, W):
        y = np.exp(x)
        h = np.tanh(x @ W)
        cache = x, W, h
        return y, h, cache

    def cell_backward(dh, cache):
        x, W, h = cache
        return (dh * (1 - h**2)) @ W.T, x.T @ (dh * (1 - h**2))

    assert names(tm.compare_layer(cell, cell_backward, X, W=W0)) == ["dW", "dx"]


def test_a_single_number_is_not_taken_for_the_targets():
    def forward(X, W, t):
        return X @ W / t

    def cost(out, target):
        return np.sum((out - target) ** 2) / 2

    def backward(X, out, target, t):
        dW = X.T @ (out - target) / t
        return dW

    inputs, W, labels = np.random.default_rng(0).normal(size=(3, 4, 4))
    assert tm.compare((forward, cost), backward, X=inputs, W=W, labels=labels, t=2.0)
    assert tm.compare((forward, cost), backward, X=inputs, W=W, y=labels, t=2.0)  # `t` sounds more like them
