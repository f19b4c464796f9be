"""Code that the safety checks in `fit` must let through, beside the mistakes that they must still catch."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_mlp as tm
from tests.training.problem import NAMES, X, fit, mlp, trained, weights, y
from tinygrad_mlp import nn

BINARY, REAL = (X[:, 0] > 0) * 1, X[:, 0]


class Decayed(tm.MLP):
    def loss(self, X, y):
        return super().loss(X, y) + 1e-3 * sum((p * p).sum() for p in self.parameters())


def squares(p, y):
    return (p - y) ** 2


def test_a_loss_built_on_the_heads_own_keeps_the_head():
    model = Decayed([4, 5, 1], seed=0)
    fit(model, X, BINARY)
    assert set(model.predict(X)) <= {0, 1}
    model = mlp(1)
    assert_allclose(trained(X, BINARY, model, loss=model.head_loss), trained(X, BINARY, mlp(1)), atol=1e-6)
    fit(model, X, BINARY, loss=lambda z, y: model.head_loss(2 * z, y))
    assert_array_equal(model.predict(X), model(X).numpy()[:, 0] > 0)


@pytest.mark.parametrize("target", [REAL, abs(REAL) / 4])
@pytest.mark.parametrize("kind", [tm.MLP, Decayed])
def test_real_targets_need_a_linear_head(kind, target):
    model = kind([4, 5, 1], seed=0)
    before = weights(model)
    with pytest.raises(ValueError, match="head='linear'"):
        fit(model, X, target)
    assert (model.head, model.training) == ("sigmoid", True)
    assert_array_equal(weights(model), before)


def test_a_fit_that_fails_in_its_first_epoch_leaves_the_model_as_it_was():
    def loss(z, y):
        if len(y) == 10:  # the last batch
            raise ValueError("too few")
        return nn.mse(z, y)

    model = mlp(1)
    with pytest.raises(ValueError, match="too few"):
        fit(model, X, NAMES[BINARY], loss=loss, backend="eager")
    assert (model.head, model.classes) == ("sigmoid", None)
    assert_array_equal(weights(model), weights(mlp(1)))


def test_an_unsettled_head_has_no_accuracy_and_can_be_settled_later():
    model = mlp(1)
    with pytest.raises(ValueError, match=r"accuracy needs.*model\.head"):
        fit(model, X, BINARY, loss=squares, metrics=["accuracy"])
    fit(model, X, BINARY, loss=squares)
    fit(model, X, BINARY)
    assert_array_equal(model.predict(X), model(X).numpy()[:, 0] > 0)


@pytest.mark.parametrize(("target", "middle"), [(BINARY, 0.5), (2 * BINARY - 1, 0)])
def test_the_accuracy_of_values_splits_between_the_labels(target, middle):
    model = mlp(1)
    history = fit(model, X, target, loss="mse", metrics=["accuracy"])
    assert history.metrics["accuracy"][-1] == np.mean((model.predict(X) > middle) == BINARY)


def test_bookkeeping_is_no_divergence_and_scalars_are_not_rolled_back():
    def note(epoch, history):
        model.precision, model.recalls = np.float64("nan"), np.full(3, np.nan)
        model.last_epoch = np.float64(epoch)

    model = mlp()
    model.precision, model.recalls = np.float64(0), np.zeros(3)
    history = fit(model, X, y, epochs=50, validation=(X, (y + 1) % 3), early_stopping=2, callback=note)
    assert model.last_epoch == len(history.loss) - 1 > history.best_epoch


def test_a_model_may_keep_its_own_state():
    model = mlp()
    model.best = model.state_dict()
    fit(model, X, y)
    model.load_state_dict(model.best)
    assert_array_equal(model(X).numpy(), mlp()(X).numpy())


def test_a_state_can_be_differentiated_like_any_dict():
    state = mlp().state_dict()
    assert_allclose(tm.grad(lambda s: (s["0.weight"] ** 2).sum())(state)["0.weight"], 2 * state["0.weight"])


def test_only_parameters_must_match_in_a_state():
    model, fresh = mlp(), mlp(seed=1)
    model.accuracy, model.h = (model.predict(X) == y).mean(), model(X).detach()
    fresh.load_state_dict(model.state_dict())
    assert_array_equal(fresh(X).numpy(), fresh.h.numpy())
    assert not hasattr(fresh, "accuracy")
    with pytest.raises(ValueError, match=r"adds \['bias'\]"):
        nn.Linear(2, 2, bias=False).load_state_dict(nn.Linear(2, 2).state_dict())
    with pytest.raises(ValueError, match=r"adds \['4.weight"):
        fresh.load_state_dict(tm.MLP([4, 8, 3, 3]).state_dict())


@pytest.mark.parametrize(
    "pairs",
    [
        lambda o, y: np.outer(o[:, 0], o[:, 1]),
        lambda o, y: np.subtract.outer(o[:, 0], o[:, 0]),
        lambda o, y: np.subtract.outer(o[:, 0] - y, o[:, 0] - y),
        lambda o, y: (o @ o.T)[np.arange(len(y))[:, None], np.arange(len(y))],
        lambda o, y: (q := (o * o).sum(1))[:, None] + q - 2 * o @ o.T,
    ],
)
def test_all_pairs_of_outputs_are_allowed(pairs):
    model = mlp()
    history = fit(model, X, y, loss=lambda o, y: np.mean(pairs(o, y) ** 2), validation=(X, y))
    assert history.val_loss[-1] == pytest.approx(np.mean(pairs(model(X).numpy(), y) ** 2), rel=1e-4)


def test_outputs_against_all_targets_are_noticed_with_one_rare_label():
    with pytest.raises(tm.ShapeError, match="every other"):
        fit(mlp(1), X, np.arange(90) == 40, loss=lambda p, y: (p - y.ravel()) ** 2)


@pytest.mark.parametrize("frozen", [False, True])
def test_the_optimiser_may_hold_a_tensor_of_the_loss(frozen):
    model, T = mlp().freeze(frozen), tm.Tensor(1.0, requires_grad=True)
    optimizer = tm.optim.Adam([T] if frozen else [*model.layers[-1].parameters(), T])
    fit(model, X, y, optimizer=optimizer, loss=lambda z, y: nn.cross_entropy(z / T, y))
    assert T.item() != 1
    assert_array_equal(weights(model.layers[0]), weights(mlp().layers[0]))


def test_an_unused_optimiser_from_before_a_new_layer_is_refused():
    model = mlp()
    optimizer = tm.optim.Adam(model.parameters())
    model.layers[-1] = nn.Linear(8, 3)
    with pytest.raises(ValueError, match="change of layers"):
        fit(model, X, y, optimizer=optimizer)


@pytest.mark.parametrize("names", [["x", "y", "z"], ["ant", "cat"]])
def test_stale_classes_say_how_to_reset_them(names):
    model, labels = mlp(), np.array(names)[y % len(names)]
    fit(model, X, NAMES[y])
    model.layers[-1] = nn.Linear(8, len(names))
    with pytest.raises(ValueError, match=r"model\.classes = None"):
        fit(model, X, labels)
    model.classes = None
    fit(model, X, labels)
    assert model.classes.tolist() == names
