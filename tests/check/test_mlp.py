import numpy as np
import pytest
from hypothesis import given

import tinygrad_mlp as tm
from tinygrad_mlp import testing
from tinygrad_mlp.autograd import ops

X, y = np.random.default_rng(0).normal(size=(6, 3)), np.array([0, 1, 2, 0, 1, 1])


@given(testing.mlp_problems(activations=list(tm.hand.ACTIVATIONS)))
def test_hand_and_tape_agree_on_any_network(problem):
    report = tm.compare_mlp(problem.model(), problem.X.T, problem.Y.T)
    report.assert_ok()
    assert report.method == "tape" and not report.unchecked


def test_the_squashed_network_has_every_row():
    report = tm.compare_mlp(tm.MLP([3, 4, 3], squash=True, seed=0), X, y)
    assert [row.name for row in report.rows] == ["dP"] + [f"d{x}{l}" for l in "21" for x in "AZWb"]
    assert max(row.error for row in report.rows) < 1e-14


@pytest.mark.parametrize("name", ["sigmoid_op", "softmax_op", "log_op"])
def test_a_broken_rule_on_the_tape_is_caught(name, monkeypatch):
    monkeypatch.setattr(getattr(ops, name), "rules", [lambda xp, g, *values, **params: g])
    assert tm.compare_mlp(tm.MLP([3, 4, 3], squash=True, seed=0), X, y).verdict == "fail"


def test_a_trained_model_with_dropout_and_string_labels_is_left_as_it_was():
    model, labels = tm.MLP([3, 4, 3], "relu", dropout=0.5, seed=0), np.array(["a", "b", "c"])[y]
    model.classes = np.unique(labels)
    before = model.state_dict()
    tm.compare_mlp(model, X.tolist(), labels).assert_ok()
    assert all(np.array_equal(value, before[key]) for key, value in model.state_dict().items())
    assert all(p.grad is None for p in model.parameters())


def test_refusals():
    with pytest.raises(ValueError, match="Label 3 in row 2"):
        tm.compare_mlp(tm.MLP([3, 3]), X, y + 1)
    with pytest.raises(ValueError, match="no hand formula"):
        tm.compare_mlp(tm.MLP([3, 4, 3], tm.sin), X, y)
    with pytest.raises(TypeError, match="takes an MLP"):
        tm.compare_mlp(tm.nn.Linear(3, 3), X, y)
