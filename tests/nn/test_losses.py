import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tinygrad_mlp as tm
from tinygrad_mlp import nn

sizes = st.tuples(st.integers(1, 6), st.integers(2, 5), st.integers(0, 2**32))


def softmax(z):
    return np.exp(z) / np.exp(z).sum(axis=1, keepdims=True)


@given(sizes, st.sampled_from([0.0, 0.2]))
def test_cross_entropy_and_its_gradient_follow_the_formula(case, smoothing):
    n, k, seed = case
    rng = np.random.default_rng(seed)
    z, labels, w = rng.normal(size=(n, k)), rng.integers(k, size=n), rng.uniform(0.1, 2, n)
    target = np.eye(k)[labels] * (1 - smoothing) + smoothing / k
    for y in (labels, labels[:, None], labels.astype(float).tolist(), np.eye(k)[labels]):
        value, grad = tm.value_and_grad(nn.cross_entropy)(z, y, sample_weight=w, label_smoothing=smoothing)
        assert value == pytest.approx(np.average(-(target * np.log(softmax(z))).sum(axis=1), weights=w))
        np.testing.assert_allclose(grad, (softmax(z) - target) * w[:, None] / w.sum(), atol=1e-14)


@given(sizes)
def test_likelihood_differs_from_cross_entropy_on_soft_targets(case):
    n, k, seed = case
    z, y = np.random.default_rng(seed).normal(size=(2, n, k))
    P, y = softmax(z), softmax(y)
    assert nn.likelihood_loss(P, y).item() == pytest.approx(-np.log((P * y).sum(axis=1)).mean())
    assert nn.likelihood_loss(P, y).item() < nn.cross_entropy(z, y).item()


@pytest.mark.parametrize(
    ("loss", "formula"),
    [
        (nn.mse, lambda z, y: (z - y) ** 2),
        (nn.huber, lambda z, y: np.where(abs(z - y) < 1, (z - y) ** 2 / 2, abs(z - y) - 0.5)),
        (nn.binary_cross_entropy, lambda z, y: y * np.log(1 + np.exp(-z)) + (1 - y) * np.log(1 + np.exp(z))),
    ],
)
def test_entrywise_losses_pair_rows_and_weigh_them(loss, formula):
    rng = np.random.default_rng(0)
    z, y, w = 2 * rng.normal(size=(7, 3)), rng.random((7, 3)), rng.random(7)
    assert loss(z, y).item() == pytest.approx(formula(z, y).mean())
    assert loss(z, y, sample_weight=w).item() == pytest.approx(
        np.average(formula(z, y).mean(axis=1), weights=w)
    )
    column = formula(z[:, 0], y[:, 0]).mean()
    assert loss(z[:, :1], y[:, 0]).item() == loss(z[:, 0], y[:, :1]).item() == pytest.approx(column)
    assert loss(z, y, sample_weight=np.zeros(7)).item() == 0
    with pytest.raises(tm.ShapeError, match="pair up"):
        loss(z, y[:, 0])


def test_extreme_scores_stay_finite():
    assert nn.cross_entropy([[1000.0, -1000.0, -np.inf]], [1]).item() == 2000
    assert nn.binary_cross_entropy([800.0, -800.0], [0, 0]).item() == 400
    value, grad = tm.value_and_grad(lambda z: nn.likelihood_loss(tm.softmax(z), [1]))(np.array([[1e3, -1e3]]))
    assert (value, grad.tolist()) == (2000, [[1, -1]])


def test_second_derivatives_at_zero():
    assert tm.hessian(nn.binary_cross_entropy)(np.zeros(1), [1]).item() == 0.25
    assert tm.hessian(nn.mse)(np.zeros(1), [0]).item() == 2
    assert tm.hessian(nn.huber)(np.zeros(1), [0]).item() == 1


@pytest.mark.parametrize("label", [3, -1, 1.5, np.nan])
def test_a_bad_label_is_named_with_its_row(label):
    with pytest.raises(ValueError, match=f"{label} in row 1"):
        nn.cross_entropy(np.zeros((2, 3)), [0, label])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.binary_cross_entropy([0.0, 0.0], [1, -1]), "-1 in row 1"),
        (lambda: nn.mse([0.0, 0.0], [1, np.nan]), "NaN in row 1"),
        (lambda: nn.mse([0.0], [1], sample_weight=[-1]), "negative"),
        (lambda: nn.cross_entropy([[0.0], [1.0]], [0, 0]), "binary_cross_entropy"),
        (lambda: nn.cross_entropy([[0.0, 1.0]], [0], class_weight=[1]), "needs 2 numbers"),
        (lambda: nn.cross_entropy(np.zeros((0, 2)), []), "at least one row"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
