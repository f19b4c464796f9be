"""Every way to a gradient or a training step agrees with the hand, and stops agreeing if a rule is broken."""

import dataclasses

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import tinygrad_mlp as tm
from tests.autograd.calls import fewer
from tests.hand.test_against_tape import scales
from tinygrad_mlp import hand
from tinygrad_mlp.autograd.records import ancestors
from tinygrad_mlp.testing.strategies import mlp_problems, probabilities

LABELS = ["integer", "one-hot", "soft"]


@st.composite
def labelled(draw, labels, **settings):
    """A classification problem, and its targets as a user would pass them."""
    problem = draw(mlp_problems(heads=["softmax"], **settings))
    K, m = problem.Y.shape
    y = np.array(draw(st.lists(st.integers(0, K - 1), min_size=m, max_size=m)))
    Y = draw(probabilities((K, m), axis=0)) if labels == "soft" else np.eye(K)[:, y]
    return dataclasses.replace(problem, Y=Y), y if labels == "integer" else Y.T


def by_backward(model, X, y):
    model.loss(X, y).backward()
    return [p.grad for p in model.parameters()]


def by_grad(model, X, y):
    def loss(weights):
        for layer, (W, b) in zip(model.layers, weights, strict=True):
            layer.weight, layer.bias = W, b
        return model.loss(X, y)

    weights = [(layer.weight.numpy(), layer.bias.numpy()) for layer in model.layers]
    return [g for pair in tm.grad(loss)(weights) for g in pair]


def by_jit(backend):
    def compiled(model, X, y):
        step = tm.jit(lambda X, y: by_backward(model, X, y), backend)
        grads = step(X, y)
        assert model.layers[0].weight._link is not None, "the step ran eagerly"
        return grads

    return compiled


def by_fit(backend):
    def moved(model, X, y):
        """One step of plain descent at rate 1, on the whole batch, moves each weight by its gradient."""
        before = [p.numpy() for p in model.parameters()]
        optimizer = tm.optim.SGD(model.parameters(), lr=1.0)
        model.loss(X, y).backward()  # a stale gradient, which must not count
        tm.fit(model, X, y, epochs=1, batch_size=len(X), optimizer=optimizer, backend=backend)
        return [old - p.numpy() for old, p in zip(before, model.parameters(), strict=True)]

    return moved


WAYS = {
    "backward": by_backward,
    "grad": by_grad,
    **{f"jit on {backend}": by_jit(backend) for backend in ("numpy", "native")},
    **{f"fit on {backend}": by_fit(backend) for backend in ("eager", "numpy", "native")},
}


def assert_agrees(way, problem, y):
    by_hand, scale = hand.backward(problem.params, problem.forward(), problem.Y), scales(problem)
    for (name, weight), found in zip(
        problem.params.items(), WAYS[way](problem.model(), problem.X.T, y), strict=True
    ):
        rounding = 4e-16 * np.abs(weight).max() if way.startswith("fit") else 1e-300  # of the weight itself
        error = np.abs(found.reshape(weight.shape) - by_hand[f"d{name}"]).max()
        assert error <= 1e-12 * scale[f"d{name}"] + rounding, f"d{name}"


@pytest.mark.parametrize("labels", LABELS)
@pytest.mark.parametrize("way", WAYS)
def test_each_way_agrees_with_the_hand(way, labels):
    @fewer(5 if "native" in way else 2)
    @given(labelled(labels))
    def agreement(case):
        assert_agrees(way, *case)

    agreement()


def edges(model, X, y):
    """Each rule that a step of this model uses: its op, and the position of the input."""
    nodes = ancestors([model.loss(X, y)._node])
    return list(dict.fromkeys((n.op, i) for n in nodes for i, parent in enumerate(n.parents) if parent))


def breaking(patch, op, position, factor):
    rules = list(op.rules)
    rules[position] = lambda *args, right=rules[position], **params: right(*args, **params) * factor
    patch.setattr(op, "rules", rules)


X, y = np.random.default_rng(0).normal(size=(6, 3)), np.array([0, 1, 2, 0, 1, 1])
DEFAULT_EDGES = edges(tm.MLP([3, 4, 3]), X, y)


def test_a_default_mlp_is_made_of_these_ops():
    steps = [record.op for record in tm.tape(tm.MLP([3, 4, 3]).loss(X, y))]
    assert steps == ["matmul", "add", "sigmoid", "matmul", "add", "log_softmax", "nll"]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("op", "position"), DEFAULT_EDGES, ids=str)
def test_a_rule_that_is_off_by_a_millionth_fails_each_way(op, position, way, monkeypatch):
    @settings(phases=[Phase.generate], max_examples=50, report_multiple_bugs=False)
    @given(labelled("integer", activations=["sigmoid"], squash=False, scales=(1.0,)).filter(has_a_gradient))
    def agreement(case):
        assert_agrees(way, *case)

    breaking(monkeypatch, op, position, 1 + 1e-6)
    with pytest.raises(AssertionError, match=r"^d[Wb]\d"):
        agreement()


def has_a_gradient(case):
    """In a hidden layer, so that every rule has its say."""
    problem = case[0]
    return "W2" in problem.params and hand.backward(problem.params, problem.forward(), problem.Y)["dW1"].any()


@pytest.mark.parametrize(
    ("model", "y"),
    [
        pytest.param(tm.MLP([3, 4, 3], seed=0), y, id="integer labels"),
        pytest.param(tm.MLP([3, 4, 3], "relu", seed=0), np.eye(3)[y], id="one-hot labels"),
        pytest.param(tm.MLP([3, 4, 3], "tanh", seed=0), tm.softmax(X).numpy(), id="soft labels"),
        pytest.param(tm.MLP([3, 4, 3], squash=True, seed=0), y, id="squashed"),
        pytest.param(tm.MLP([3, 4, 1], seed=0), y % 2, id="binary"),
        pytest.param(tm.MLP([3, 4, 1], head="linear", seed=0), X[:, 0], id="regression"),
    ],
)
@pytest.mark.parametrize("factor", [-1, 1.001])
def test_any_broken_rule_on_the_models_tape_fails_compare_mlp(model, y, factor):
    assert tm.compare_mlp(model, X, y).verdict == "pass"
    for op, position in edges(model, X, y):
        with pytest.MonkeyPatch.context() as patch:
            breaking(patch, op, position, factor)
            assert tm.compare_mlp(model, X, y).verdict == "fail", (op, position)


@pytest.mark.parametrize("read", [tm.tape, lambda loss: tm.draw(loss).dot], ids=["tape", "draw"])
@given(data=st.data())
def test_reading_a_tape_changes_no_bit_of_a_gradient(read, data):
    problem, y = data.draw(labelled(data.draw(st.sampled_from(LABELS))))
    unread, model = by_backward(problem.model(), problem.X.T, y), problem.model()
    loss = model.loss(problem.X.T, y)
    read(loss)
    loss.backward()
    assert [p.grad.tobytes() for p in model.parameters()] == [g.tobytes() for g in unread]
