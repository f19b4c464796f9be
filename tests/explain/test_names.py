"""Derivations and pictures under the function's own names."""

import numpy as np
import pytest

import tinygrad_mlp as tm

rng = np.random.default_rng(0)
W, X, labels = rng.normal(size=(4, 3)), rng.normal(size=(5, 4)), np.array([0, 2, 1, 1, 0])
Y = np.eye(3)[labels]


def softmax(z):
    e = np.exp(z - z.max(axis=1, keepdims=True))
    return e / e.sum(axis=1, keepdims=True)


def one_hot_loss(W, X, Y):
    scores = X @ W
    P = softmax(scores)
    cost = -np.sum(Y * np.log(P)) / len(X)
    return cost


def label_loss(W, X, y):
    scores = X @ W
    return -np.log(softmax(scores)[np.arange(5), y]).mean()


def lines(derivation):
    return [line.partition("#")[0].strip() for line in str(derivation).splitlines()]


def backward(derivation):
    exec(derivation.numpy(), found := {})
    return found["backward"]


def test_variables_name_the_lines():
    found = lines(tm.derive(one_hot_loss, W, X, Y))
    assert {"scores = X @ W", "P = softmax(scores, axis=1)", "dW = X.T @ dscores"} <= set(found)
    assert any(line.startswith("cost = ") for line in found)


def test_a_variable_of_a_loop_is_numbered():
    def f(x):
        for _ in range(2):
            x = np.tanh(x)
        return x.sum()

    assert lines(tm.derive(f, W))[:2] == ["x_2 = np.tanh(x)", "x_3 = np.tanh(x_2)"]


@pytest.mark.parametrize(
    ("loss", "targets", "line"),
    [
        (one_hot_loss, Y, "dscores = (P - Y) / 5"),
        (label_loss, labels, "dscores = (softmax(scores, axis=1) - one_hot(y, classes=3)) / 5"),
    ],
)
def test_the_shortcut_holds_at_other_arguments(loss, targets, line):
    derivation = tm.derive(loss, W, X, targets, shortcut=True)
    assert line.replace("softmax(scores, axis=1)", "P") in [x.replace("t1", "P") for x in lines(derivation)]
    expected = X.T @ (softmax(X @ (2 * W)) - Y[::-1]) / 5
    np.testing.assert_allclose(backward(derivation)(2 * W, X, targets[::-1])[0], expected)


def test_the_shortcut_needs_targets_that_sum_to_one():
    assert "P - Y" not in str(tm.derive(one_hot_loss, W, X, 2 * Y, shortcut=True))
    with pytest.raises(ValueError, match="targets sum to 1"):
        backward(tm.derive(one_hot_loss, W, X, Y, shortcut=True))(W, X, 2 * Y)


def test_a_named_probability_gets_the_gradient_of_both_its_logs():
    def loss(W, X, Y):
        A = tm.sigmoid(X @ W)
        return -np.sum(Y * np.log(A) + (1 - Y) * np.log(1 - A)), {"A": A}

    assert "dA = (1 - Y) / (1 - A) - Y / A" in lines(tm.derive(loss, W, X, Y))


def test_draw_takes_a_function():
    dot = tm.draw(one_hot_loss, W, X, Y).dot
    assert "<b>P</b> = softmax" in dot and "<b>scores</b> = matmul" in dot and "<b>W</b>" in dot
    with pytest.raises(ValueError, match="nothing to draw"):
        tm.draw(lambda W: 1.0, W)
