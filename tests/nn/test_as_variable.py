"""A model as the variable of `grad` and its family."""

import numpy as np
import pytest

import tinygrad_mlp as tm
from tests.autograd.calls import assert_close
from tinygrad_mlp import hand

rng = np.random.default_rng(0)
X, y = rng.normal(size=(6, 3)), np.array([0, 1, 1, 0, 1, 0])
WAYS = pytest.mark.parametrize("way", [lambda f: f, tm.jit], ids=["eager", "compiled"])


@pytest.fixture
def model():
    return tm.MLP([3, 4, 2], dtype="float64", seed=0)


def by_hand(model, X, y):
    values = [p.numpy() for p in model.parameters()]
    params = {name: x.reshape(len(x), -1) for name, x in zip(["W1", "b1", "W2", "b2"], values, strict=True)}
    grads = hand.backward(params, hand.forward(params, X.T), np.eye(2)[y].T)
    pairs = zip(model.named_parameters(), params, strict=True)
    return {path: grads[f"d{name}"].reshape(p.shape) for (path, p), name in pairs}


def assert_same(found, expected, tolerance=1e-12):
    assert list(found) == list(expected)
    for name, gradient in expected.items():
        assert type(found[name]) is np.ndarray
        assert_close(found[name], gradient, tolerance)


@WAYS
def test_the_gradient_is_a_dict_by_name_and_the_model_is_left_alone(model, way):
    gradient, parameters = way(tm.grad(lambda m, X, y: m.loss(X, y))), model.parameters()
    for _ in range(2):
        assert_same(gradient(model, X, y), by_hand(model, X, y))
        assert all(
            p is q and p.grad is None and p.is_leaf
            for p, q in zip(model.parameters(), parameters, strict=True)
        )
        parameters[0].data[...] *= 2


@WAYS
def test_the_gradient_of_each_example_is_one_line(model, way):
    each = way(tm.vmap(tm.grad(lambda m, x, y: m.loss(x, y)), (None, 0, 0)))(model, X, y)
    for i in range(len(X)):
        assert_same({name: g[i] for name, g in each.items()}, by_hand(model, X[i : i + 1], y[i : i + 1]))


def test_the_rest_of_the_family(model):
    def loss(m):
        return m.loss(X, y)

    gradient, state = by_hand(model, X, y), model.state_dict()
    v = {name: np.cos(x) for name, x in state.items()}
    assert_same(tm.vjp(loss, model)[1](1.0)[0], gradient)
    assert_close(tm.jvp(loss, (model,), (v,))[1], sum(np.sum(gradient[name] * v[name]) for name in v))
    assert_close(tm.jacobian(lambda m: m(X))(model)["2.bias"], np.broadcast_to(np.eye(2), (6, 2, 2)))

    product, hessian = tm.hvp(loss, model, v), tm.hessian(loss)(model)
    assert_same(product, {a: sum(np.tensordot(hessian[a][b], v[b], v[b].ndim) for b in v) for a in v})
    ends = []
    for step in 1e-6, -1e-6:
        model.load_state_dict({name: x + step * v[name] for name, x in state.items()})
        ends.append(by_hand(model, X, y))
    assert_same(product, {name: (ends[0][name] - ends[1][name]) / 2e-6 for name in v}, 1e-8)


def test_shared_and_frozen_parameters_a_penalty_and_a_model_in_a_container():
    class Twice(tm.nn.Module):
        def __init__(self):
            self.scale, self.shift = tm.Tensor(3.0, True), tm.Tensor(1.0, True)
            self.both = [self.scale, self.shift]

        def forward(self, x):
            return x * self.scale * self.both[0] + self.shift

    model = Twice()
    model.freeze()
    found = tm.grad(lambda p: p["m"](p["x"]) + sum(w**2 for w in p["m"].parameters()))({"m": model, "x": 2.0})
    assert found == {"m": {"scale": 12 + 6, "shift": 1 + 2}, "x": 9}


def test_dropout_draws_a_new_mask_for_each_gradient():
    model = tm.MLP([3, 40, 2], dropout=0.5, seed=0)
    first, second = (tm.grad(lambda m: m.loss(X[:1], y[:1]))(model)["0.bias"] == 0 for _ in range(2))
    assert first.any() and not np.array_equal(first, second)


def test_an_optimiser_takes_a_dict_of_tensors(model):
    expected = {name: model.state_dict()[name] - g for name, g in by_hand(model, X, y).items()}
    optimizer = tm.optim.SGD(dict(model.named_parameters()), lr=1.0)
    model.loss(X, y).backward()
    optimizer.step()
    assert_same(model.state_dict(), expected)


def test_a_function_that_ignores_its_argument_for_the_model_itself_is_refused(model):
    for point in model, model.parameters():
        with pytest.raises(tm.TapeError, match="by another way"):
            tm.grad(lambda _: model.loss(X, y))(point)
