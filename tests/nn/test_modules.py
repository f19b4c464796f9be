import copy
import dataclasses
import logging
import pickle

import numpy as np
import pytest

import tinygrad_mlp as tm
from tinygrad_mlp import nn

X = np.random.default_rng(0).normal(size=(6, 3))


def sigmoid(z):
    return 1 / (1 + np.exp(-z))


def test_the_squashed_network_is_sigmoid_layers_then_softmax():
    model, y = tm.MLP([3, 4, 5], squash=True, dtype="float64", seed=0), np.arange(6) % 5
    A = X
    for layer in model.layers:
        A = sigmoid(A @ layer.weight.data.T + layer.bias.data)
    P = np.exp(A) / np.exp(A).sum(axis=1, keepdims=True)
    np.testing.assert_allclose(model(X).numpy(), A)
    np.testing.assert_allclose(model.predict_proba(X), P)
    assert model.loss(X, y).item() == pytest.approx(-np.log(P[np.arange(6), y]).mean())
    assert {"matmul", "add", "sigmoid", "softmax", "log"} <= {
        record.op for record in tm.tape(model.loss(X, y))
    }


def test_the_head_picks_the_predictions():
    for sizes, head, shape in [([3, 1], None, (6,)), ([3, 2], "sigmoid", (6, 2))]:
        model = tm.MLP(sizes, head=head, seed=0)
        assert model.predict(X).shape == shape
        np.testing.assert_array_equal(model.predict(X), (model.predict_proba(X) > 0.5).reshape(shape))
    linear = tm.MLP([3, 1], head="linear", seed=0)
    np.testing.assert_array_equal(linear.predict(X), linear(X).numpy()[:, 0])
    with pytest.raises(ValueError, match="no probabilities"):
        linear.predict_proba(X)


@pytest.mark.parametrize("rows", [0, 1, 5, 1000, 50_001])
def test_predictions_are_the_same_at_any_number_of_rows(rows):
    model, many = (
        tm.MLP([3, 40, 4], "relu", dropout=0.5, seed=0),
        np.random.default_rng(1).normal(size=(rows, 3)),
    )
    (W1, b1), (W2, b2) = ((layer.weight.data, layer.bias.data) for layer in model.layers)
    scores = np.exp(np.maximum(many @ W1.T + b1, 0) @ W2.T + b2)
    for _ in range(3):
        np.testing.assert_allclose(
            model.predict_proba(many), scores / scores.sum(axis=1, keepdims=True), atol=1e-5
        )
    assert model.training
    assert model.predict(X[0]) == model.predict(X)[0]


@pytest.mark.parametrize("call", ["forward", "predict", "predict_proba"])
@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([[0, 0, 0], [0, 0, np.nan]], "NaN in row 1, column 2"),
        ([[0, -np.inf, 0]], "-inf in row 0, column 1"),
        ([[0, 1e300, 0]], "too large for float32"),
        ([[0, 0, 0], [0, None, 0]], "None in row 1, column 1"),
        ([[0, 0, 0], [0, "a", 0]], "'a' in row 1, column 1"),
        ([[0, 0, 0], [0, 0]], "row 1 has 2"),
        (X.T, r"takes 3 features.*X\.T"),
    ],
)
def test_bad_features_are_named(call, data, message):
    with pytest.raises(ValueError, match=message):
        getattr(tm.MLP([3, 2]), call)(data)


def test_a_compiled_step_refuses_nan_too():
    step = tm.jit(tm.no_grad()(tm.MLP([3, 2])), backend="numpy")
    step(X)
    with pytest.raises(ValueError, match="X holds NaN"):
        step(X * np.nan)


@pytest.mark.parametrize(
    "settings",
    [
        {"sizes": [3]},
        {"sizes": [3, 0]},
        {"sizes": [3, 2.5]},
        {"activation": "rellu"},
        {"head": "soft"},
        {"sizes": [3, 1], "head": "softmax"},
        {"head": "linear", "squash": True},
        {"dropout": 1.0},
        {"dtype": "int32"},
    ],
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(ValueError):
        tm.MLP(**{"sizes": [3, 2]} | settings)


@pytest.mark.parametrize("activation", ["relu", "tanh", "sigmoid"])
def test_the_start_lets_gradients_through_a_deep_network(activation):
    model, rng = tm.MLP([64] * 9 + [4], activation, seed=0), np.random.default_rng(0)
    model.loss(rng.normal(size=(64, 64)), rng.integers(4, size=64)).backward()
    first, last = (np.linalg.norm(model.layers[i].weight.grad) for i in (0, -2))
    assert 0.02 < first / last < 50


def test_dropout_keeps_the_mean_and_follows_its_seed():
    ones, dropout = np.ones((200, 100), np.float32), nn.Dropout(0.25, seed=0)
    first, second = dropout(ones).numpy(), dropout(ones).numpy()
    assert set(first.flat) == {0, np.float32(1 / 0.75)}
    assert first.mean() == pytest.approx(1, abs=0.02)
    assert (first != second).any()
    np.testing.assert_array_equal(nn.Dropout(0.25, seed=0)(ones).numpy(), first)
    np.testing.assert_array_equal(nn.Sequential(dropout).eval()(ones).numpy(), ones)


def test_layers_work_on_the_last_axis():
    x, linear = np.random.default_rng(0).normal(size=(2, 4, 3)), nn.Linear(3, 5, dtype="float64")
    np.testing.assert_allclose(linear(x).numpy(), x @ linear.weight.data.T)
    expected = (x - x.mean(axis=-1, keepdims=True)) / np.sqrt(x.var(axis=-1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(nn.LayerNorm(3, dtype="float64")(x).numpy(), expected)


class Tied(nn.Module):
    def __init__(self):
        self.blocks = {"twice": [nn.Linear(3, 3)] * 2}
        self.out = nn.Linear(3, 3)
        self.out.weight = self.blocks["twice"][0].weight
        self.itself = self


def test_shared_parameters_count_once_and_frozen_ones_show():
    model = Tied()
    assert list(model.state_dict()) == ["blocks.twice.0.weight", "blocks.twice.0.bias", "out.bias"]
    model.blocks["twice"][0].freeze()
    assert model.summary().count("frozen") == 2
    assert model.summary().endswith("15 parameters, 3 trainable")
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert twin.out.weight is twin.blocks["twice"][1].weight is not model.out.weight


@dataclasses.dataclass(frozen=True, slots=True)
class Holder:
    w: tm.Tensor
    mean: tm.Tensor


class Holding(nn.Module):
    def __init__(self):
        self.held = Holder(tm.Tensor([1.0], requires_grad=True), tm.Tensor([2.0]))
        self.data, self.log = np.ones(2), logging.getLogger()
        self.optimizer = tm.optim.Adam([self.held.w])


def test_freezing_tells_parameters_from_buffers():
    model = copy.deepcopy(nn.Sequential(Holding()).freeze())
    assert list(model.state_dict()) == ["0.held.w", "0.held.mean", "0.data"]
    assert [path for path, _ in model.named_parameters()] == ["0.held.w"]
    held = model[0].freeze(False).held
    assert held.w.requires_grad and not held.mean.requires_grad


def test_loading_resizes_buffers_and_leaves_the_users_arrays_alone():
    model = Holding()
    data = model.data
    model.load_state_dict({"held.w": [3.0], "held.mean": [4.0, 5.0], "data": [6.0, 7.0]})
    assert (model.held.mean.data.tolist(), model.data.tolist(), data.tolist()) == ([4, 5], [6, 7], [1, 1])


@pytest.mark.parametrize("backend", ["numpy", None])
def test_predictions_and_copies_of_the_state_compile(backend):
    model, target = (tm.MLP([3, 4, 2], head="softmax", dropout=0.5, seed=seed) for seed in (0, 1))

    def step(X):
        target.load_state_dict(model.state_dict())
        return target.predict(X), target.predict_proba(X)

    compiled = tm.jit(step, backend)
    for data in (X, -X):
        model.layers[0].weight.data *= 2
        labels, P = compiled(data)
        np.testing.assert_array_equal(labels, model.predict(data))
        np.testing.assert_allclose(P, model.predict_proba(data), rtol=1e-5)


def test_a_state_loads_whole_or_not_at_all():
    model, other = (tm.MLP([3, 4, 2], head="softmax", seed=seed) for seed in (0, 1))
    before = model.predict_proba(X)
    with pytest.raises(tm.ShapeError, match=r"2\.weight"):
        model.load_state_dict(tm.MLP([3, 4, 5]).state_dict())
    with pytest.raises(ValueError, match="another architecture"):
        model.load_state_dict({})
    np.testing.assert_array_equal(model.predict_proba(X), before)
    model.load_state_dict(other.state_dict())
    np.testing.assert_array_equal(model.predict_proba(X), other.predict_proba(X))


def test_batch_normalisation_uses_the_batch_and_then_its_running_statistics():
    layer = nn.BatchNorm(3, momentum=0.25, dtype="float64")
    np.testing.assert_allclose(layer(X).numpy(), (X - X.mean(0)) / np.sqrt(X.var(0) + 1e-5))
    expected = (X - X.mean(0) / 4) / np.sqrt(0.75 + X.var(0, ddof=1) / 4 + 1e-5)
    np.testing.assert_allclose(layer(X[:1]).numpy(), expected[:1])
    model = tm.MLP([3, 3, 3], layer, "linear")
    model.predict(X)  # which must not move them
    np.testing.assert_allclose(layer.eval()(X).numpy(), expected)


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: tm.jit(tm.no_grad()(f))])
def test_an_embedding_takes_only_its_codes(wrap):
    layer = nn.Embedding(3, 2, seed=0)
    look_up = wrap(layer)
    for dtype in (int, float):
        np.testing.assert_array_equal(look_up(np.array([2, 0], dtype)).numpy(), layer.weight.numpy()[[2, 0]])
    for code in (-1, 3, 0.5, np.nan):
        with pytest.raises(ValueError, match="codes 0 to 2"):
            look_up(np.array([0, code]))
