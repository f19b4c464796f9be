"""No false story: cases in which a checker is tempted to one."""

import numpy as np
import pytest

import tinygrad_mlp as tm
from benchmarks.diagnosis.scoring import by_numbers

both_ways = pytest.mark.parametrize("compare", [tm.compare, by_numbers], ids=["with source", "without"])


def drawn(seed, *shapes):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=shape) for shape in shapes]


def loss(W1, W2, X, y):
    return np.mean((np.tanh(X @ W1) @ W2 - y) ** 2)


def gradients(W1, W2, X, y, power=2):
    a = np.tanh(X @ W1)
    d = 2 * (a @ W2 - y) / y.size
    return X.T @ (d @ W2.T * (1 - a**power)), a.T @ d


SHAPES = (3, 4), (4, 2), (5, 3), (5, 2)


def test_a_report_is_true_only_if_it_passes():
    assert tm.compare(np.sum, np.ones_like, np.ones(2))
    assert not tm.compare(np.sum, np.zeros_like, np.ones(2))
    assert not tm.compare(lambda x: np.sum(np.sqrt(x)), np.ones_like, -np.ones(2))


@pytest.mark.parametrize("lr", [1e-4, 1e-6])
@pytest.mark.parametrize(("power", "first_wrong"), [(2, None), (4, "dW1")])
def test_gradients_recovered_from_an_update(lr, power, first_wrong):
    def hand(W1, W2, X, y):
        return [
            (W - (W - lr * g)) / lr for W, g in zip((W1, W2), gradients(W1, W2, X, y, power), strict=True)
        ]

    reports = [by_numbers(loss, hand, *drawn(seed, *SHAPES)) for seed in range(8)]
    assert {(report.first_wrong, report.rows[0].verdict) for report in reports} == {(first_wrong, "pass")}


def test_another_loss_value():
    report = tm.compare(lambda w: np.sum(w**2), lambda w: (np.mean(w**2), 2 * w), np.array([1.0, 2.0]))
    assert (report.first_wrong, report.cause.kind) == ("loss", "loss")
    assert "hand returns 2.5, and the loss function gives 5" in str(report)


@both_ways
def test_a_shape_and_a_factor(compare):
    def hand(b, X):
        d = 2 * (X + b)
        db = d.sum(axis=0)
        return db

    report = compare(lambda b, X: np.sum((X + b) ** 2) / len(X), hand, *drawn(0, (1, 3), (4, 3)))
    if report.fix:
        assert report.fix == "db = d.mean(axis=0, keepdims=True)"
        assert report.cause.kind == "scale" and "wrong shape" in report.cause.text
    else:
        assert report.cause.kind == "shape" and "multiplied by 4" in report.cause.text
    assert "everything" not in str(report)


def test_where_causes_give_the_same_numbers_the_code_decides():
    def softmax(z):
        return np.exp(z) / np.exp(z).sum(axis=1, keepdims=True)

    def binary(z, y):
        p = softmax(z)
        return -np.sum(y * np.log(p) + (1 - y) * np.log(1 - p))

    def hand(z, y):
        p = softmax(z)
        dp = -y / p + (1 - y) / (1 - p)
        dz = dp * p * (1 - p)
        return dz

    report = tm.compare(binary, hand, drawn(0, (4, 3))[0], np.eye(3)[[0, 1, 2, 0]])
    assert report.location.source == "dz = dp * p * (1 - p)" and "only the diagonal" in report.cause.text


def test_one_entry_of_a_jacobian():
    def residuals(x):
        return np.array([10 * (x[1] - x[0] ** 2), 1 - x[0]])

    def jacobian(x):
        return np.array([[-10 * x[0], 10], [-1, 0]])

    report = tm.compare(residuals, jacobian, np.array([2.0, 1.0]))
    assert (report.cause.kind, report.fix) == ("scale", "return np.array([[-20 * x[0], 10], [-1, 0]])")
    assert "clipped" not in str(by_numbers(residuals, jacobian, np.array([2.0, 1.0])))


@both_ways
def test_a_factor_that_is_not_m(compare):
    def hand(W, X):
        return 4 * X.T @ (2 * X @ W) / len(X)

    report = compare(lambda W, X: np.sum((X @ W) ** 2) / len(X), hand, *drawn(0, (4, 2), (3, 4)))
    assert report.cause.kind == "scale" and "1/m" not in report.cause.text


@pytest.mark.parametrize("convert", [lambda x: x, lambda x: x.__array__()], ids=["tape", "differences"])
def test_a_smooth_network_is_on_no_kink(convert):
    for seed in range(6):
        report = tm.compare(lambda W1, *rest: loss(convert(W1), *rest), gradients, *drawn(seed, *SHAPES))
        assert report and "kink" not in str(report)


def test_no_cause_means_no_right_line():
    report = by_numbers(lambda w: np.sum(np.tanh(w)), np.cosh, drawn(0, 5)[0])
    assert (report.verdict, report.cause, report.right) == ("fail", None, None)


def test_a_stub_and_a_loss_that_ignores_its_arguments():
    def stub(W):
        return 0.0, np.zeros_like(W)

    (W,) = drawn(0, 3)
    for report in (tm.compare(stub, stub, W), tm.compare(lambda w: np.sum(W**2), lambda w: 2 * w, W)):
        assert report.verdict == "inconclusive" and "does not depend on" in str(report)


@pytest.mark.parametrize("epsilon", [1e-7, 1e-5])
def test_an_epsilon_before_a_log_is_no_mistake_and_hides_none(epsilon):
    def softmax(z):
        return np.exp(z) / np.exp(z).sum()

    def guarded(z, y):
        return -np.sum(y * np.log(softmax(z) + epsilon))

    for seed in range(5):
        args = 5 * drawn(seed, 4)[0], np.eye(4)[0]
        assert tm.compare(guarded, lambda z, y: softmax(z) - y, *args)
    assert not by_numbers(guarded, lambda z, y: softmax(z) - 1.001 * y, *args)
    assert "without the small epsilon" in str(
        tm.compare(guarded, lambda z, y: softmax(z) - y, -9.0 * args[1], args[1])
    )


def test_the_gradient_of_a_single_number_is_not_taken_for_a_loss():
    report = by_numbers(lambda a, w: a * np.sum(w), lambda a, w: (w.mean(), a + 0 * w), 2.0, np.arange(3.0))
    assert report.first_wrong == "da"
