"""The hand formulas on their own, against loops and finite differences. No tape is involved."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given

from tests.autograd.calls import assert_close, finite_jacobian
from tinygrad_mlp import hand
from tinygrad_mlp.testing.strategies import mlp_problems

PARAMS = {"W1": np.ones((2, 3)), "b1": np.zeros((2, 1))}
X = np.ones((3, 4))


def gradients(problem):
    return hand.backward(problem.params, problem.forward(), problem.Y)


@given(mlp_problems(activations=["sigmoid"], squash=True))
def test_neuron_by_neuron_agrees_with_the_whole_batch(problem):
    cache, (_, m) = problem.forward(), problem.X.shape
    dW = {name: np.zeros_like(value) for name, value in problem.params.items()}
    for example in range(m):
        layers, y = [list(problem.X[:, example])], problem.Y[:, example]
        for l in range(1, cache.depth + 1):
            W, b = problem.params[f"W{l}"], problem.params[f"b{l}"]
            layers.append(
                [1 / (1 + math.exp(-(w @ layers[-1] + bias))) for w, (bias,) in zip(W, b, strict=True)]
            )
        P = [math.exp(a) / sum(map(math.exp, layers[-1])) for a in layers[-1]]
        assert_close(cache["P"][:, example], P)

        classes = range(len(P))
        dA = [sum(-y[i] / (y @ P) * P[i] * ((i == j) - P[j]) for i in classes) / m for j in classes]
        for l in range(cache.depth, 0, -1):
            dZ = [da * a * (1 - a) for da, a in zip(dA, layers[l], strict=True)]
            for j, dz in enumerate(dZ):
                dW[f"b{l}"][j] += dz
                dW[f"W{l}"][j] += [dz * a for a in layers[l - 1]]
            dA = [outgoing @ dZ for outgoing in problem.params[f"W{l}"].T]
    for name, gradient in dW.items():
        assert_close(gradients(problem)[f"d{name}"], gradient, 1e-11)


@given(mlp_problems(scales=(1.0, 0.01)))
def test_example_by_example_agrees_with_the_whole_batch(problem):
    singles = [replace(problem, X=problem.X[:, [i]], Y=problem.Y[:, [i]]) for i in range(problem.X.shape[1])]
    losses = [hand.loss(single.forward(), single.Y) for single in singles]
    assert hand.loss(problem.forward(), problem.Y) == pytest.approx(np.mean(losses))
    assert_close(problem.forward()["P"], np.hstack([single.forward()["P"] for single in singles]))
    for name in problem.params:
        assert_close(gradients(problem)[f"d{name}"], np.mean([gradients(s)[f"d{name}"] for s in singles], 0))


@given(mlp_problems(activations=["sigmoid", "tanh", "identity", "softplus", "silu", "gelu"], scales=(1.0,)))
def test_finite_differences_agree(problem):
    for name, value in {**problem.params, "A0": problem.X}.items():

        def loss(entries, name=name, shape=value.shape):
            changed = {**problem.params, "A0": problem.X, name: entries.reshape(shape)}
            return hand.loss(replace(problem, X=changed.pop("A0"), params=changed).forward(), problem.Y)

        expected = finite_jacobian(loss, value.ravel()).reshape(value.shape)
        assert_close(gradients(problem)[f"d{name}"], expected, 1e-6 * (1 + loss(value)))


def test_a_squashed_network_cannot_be_sure():
    params = {"W1": np.zeros((3, 1)), "b1": np.array([[800.0], [-800.0], [-800.0]])}
    cache = hand.forward(params, [[0.0]], squash=True)
    assert cache["P"].max() == pytest.approx(math.e / (math.e + 2))
    assert hand.loss(cache, [[1], [0], [0]]) == pytest.approx(math.log(1 + 2 / math.e))


@pytest.mark.parametrize(("head", "loss", "dZ"), [("softmax", 2000, [1, -1]), ("sigmoid", 1000, [0.5, -0.5])])
@pytest.mark.filterwarnings("error")
def test_saturated_heads_keep_their_loss_and_gradient(head, loss, dZ):
    params, Y = {"W1": [[1000], [-1000]], "b1": [[0], [0]]}, [[0], [1]]
    cache = hand.forward(params, [[1]], head)
    grads = hand.backward(params, cache, Y)
    assert hand.loss(cache, Y) == loss
    assert grads["dZ1"].ravel().tolist() == dZ
    assert not np.isnan(grads["dP"]).any()


@pytest.mark.parametrize("head", ["softmax", "sigmoid", "linear"])
def test_results_are_float32_for_float32_and_share_no_memory(head):
    params, x = {name: value.astype(np.float32) for name, value in PARAMS.items()}, X.astype(np.float32)
    cache = hand.forward(params, x, head)
    grads = hand.backward(params, cache, np.eye(2, 4))
    assert [*cache, *grads] == ["A0", "Z1", "A1", "P", "dP", "dA1", "dZ1", "dW1", "db1", "dA0"]
    arrays = [x, *params.values(), *cache.values(), *grads.values(), *hand.update(params, grads).values()]
    assert {array.dtype for array in arrays} == {np.dtype(np.float32)}
    assert not any(np.shares_memory(a, b) for i, a in enumerate(arrays) for b in arrays[:i])


def test_the_plainest_update_has_a_step_of_one():
    assert hand.update({"W1": [[3]]}, {"dW1": [[2]]}) == {"W1": [[1]]}


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: hand.forward(PARAMS, X.T), "columns of X"),
        (lambda: hand.forward(PARAMS, X[:, 0]), "columns of X"),
        (lambda: hand.forward(PARAMS, X[:, :0]), "at least one"),
        (lambda: hand.forward({**PARAMS, "W1": np.ones(3)}, X), r"\(n_out, n_in\)"),
        (lambda: hand.forward({**PARAMS, "b1": np.zeros(2)}, X), r"column of shape \(2, 1\)"),
        (lambda: hand.forward({**PARAMS, "W3": X}, X), "keys W1, b1"),
        (lambda: hand.forward({}, X), "keys W1, b1"),
        (lambda: hand.forward(PARAMS, X, head="max"), "head='max'"),
        (lambda: hand.forward(PARAMS, X, activation="step"), "activation='step'"),
        (lambda: hand.forward(PARAMS, X, "linear", squash=True), "before a softmax"),
        (lambda: hand.backward(PARAMS, hand.forward(PARAMS, X), [0, 1, 1, 0]), "class labels"),
        (lambda: hand.loss(dict(hand.forward(PARAMS, X)), np.ones((2, 4))), "cache that forward returned"),
        (lambda: hand.update(PARAMS, {"dW1": np.ones((2, 3)), "db1": np.ones(2)}), r"db1 has shape \(2,\)"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake()
